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
from mapdoctor.wire.mailbox import Settings

_SETTLING_SECONDS = 1.0


def main(descriptor: int, libraries: list[str]) -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    preload(libraries)
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    with contextlib.ExitStack() as cleanup:
        supervisor = cleanup.enter_context(contextlib.closing(process.SupervisorProcess()))
        settings = Settings(EntryPoint.WATCH, os.getpid(), "", helpers=[supervisor.pid], is_node=True)
        try:
            mailbox = process.open_mailbox(settings)
        except MapdoctorError as error:
            connection.send(("unfit", ["start", error.message]))
            return
        cleanup.callback(process.remove_mailbox, mailbox)
        supervisor.supervise(mailbox)
        probe = session.start(mailbox.folder)
        assert probe

        def settle() -> None:
            mailbox.emit(events.BlockEnded(name := os.urandom(4).hex()))
            supervisor.wait_for(mailbox, name, _SETTLING_SECONDS)

        gc.freeze()
        gc.enable()
        agent.serve(connection, probe, settle)
    os._exit(0)  # Libraries that were only imported have nothing to clean up.
