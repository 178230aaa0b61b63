"""The program that a lease starts on a node of a cluster: the agent, with a supervisor beside it."""

import contextlib
import gc
import os
import signal
from multiprocessing.connection import Connection

from mapdoctor.injob.engine.execute.cluster import agent
from mapdoctor.injob.engine.execute.forkserver.server import preload
from mapdoctor.injob.probe import session
from mapdoctor.supervisor import process
from mapdoctor.wire import events
from mapdoctor.wire.enums import EntryPoint
from mapdoctor.wire.errors import MapdoctorError
from mapdoctor.wire.mailbox import Mailbox, Settings


class _Supervision:
    def __init__(self, supervisor: process.SupervisorProcess, mailbox: Mailbox) -> None:
        self._supervisor, self._mailbox = supervisor, mailbox
        self._has_begun = False

    def begin(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._supervisor.supervise(self._mailbox)

    def settle(self, seconds: float) -> None:
        if self._has_begun:
            self._mailbox.emit(events.BlockEnded(name := os.urandom(4).hex()))
            self._supervisor.wait_for(self._mailbox, name, seconds)


def main(descriptor: int, libraries: list[str]) -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    preload(libraries)
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    with contextlib.ExitStack() as cleanup:
        supervisor = cleanup.enter_context(contextlib.closing(process.SupervisorProcess(lazily=True)))
        settings = Settings(EntryPoint.WATCH, os.getpid(), "", helpers=[supervisor.pid], is_node=True)
        try:
            mailbox = process.open_mailbox(settings)
        except MapdoctorError as error:
            connection.send(("unfit", ["start", error.message]))
            return
        cleanup.callback(process.remove_mailbox, mailbox)
        probe = session.start(mailbox.folder)
        assert probe
        gc.freeze()
        gc.enable()
        agent.serve(connection, probe, _Supervision(supervisor, mailbox))
    os._exit(0)  # Libraries that were only imported have nothing to clean up.
