"""The life of a worker: load the user's code, then do one task after another."""

import contextlib
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mapdoctor.injob.engine import journal, stock
from mapdoctor.injob.engine.join import join
from mapdoctor.injob.engine.messages import (
    CALLING,
    JOINING,
    PHASE,
    Channel,
    Done,
    Irregular,
    Job,
    Join,
    Piece,
    Progress,
    Stateful,
    Trial,
    map_slots,
)
from mapdoctor.injob.engine.piece import Caller, PieceRun, run_trial
from mapdoctor.injob.engine.raised import Raised
from mapdoctor.injob.engine.state import StateWatch
from mapdoctor.injob.probe.operations import OperationRef
from mapdoctor.injob.probe.tasks import Assigned
from mapdoctor.wire import kernel


@dataclass
class Briefing:
    operation_ref: OperationRef
    slots: str  # the path of the shared numbers
    spool: str
    load: Callable[[], tuple[Any, Any]]  # gives the user's code and the jobs
    environment: dict[str, str]
    parent: int | None = None  # its pid, if the worker is its direct child


def worker(connection: socket.socket, briefing: Briefing | None = None) -> None:
    kernel.die_with_parent()
    channel = Channel(connection)
    briefing = briefing or channel.receive()
    if briefing is None or briefing.parent not in (None, os.getppid()):
        return
    # Ctrl-C reaches the whole group, and what follows is for the parent to say. SIG_IGN would outlive an exec.
    signal.signal(signal.SIGINT, lambda *_: None)
    os.environ.update(briefing.environment)
    stock.keep_one_event_loop()
    tasks, pid = _Tasks(channel, briefing), os.getpid()
    while (task := channel.receive()) is not None:
        reply = tasks.perform(task)
        if os.getpid() != pid:  # the user's function forked, and its child came back here
            os._exit(0)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        channel.send(reply)


def _peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class _Tasks:
    def __init__(self, channel: Channel, briefing: Briefing) -> None:
        self._channel, self._briefing = channel, briefing
        self._slots = map_slots(briefing.slots)
        self._loaded: tuple[Any, Any] | None = None
        self._state: StateWatch | None = None
        self._caller: Caller | None = None
        self._memory_before = 0

    def perform(self, task: Piece | Trial | Join | Job) -> object:
        self._caller = None
        try:
            if self._loaded is None:
                self._loaded = self._briefing.load()
                self._memory_before = _peak_memory()
            if isinstance(task, Job):
                return Done(self._build(self._loaded[0][0], self._loaded[0][1][task.index]))
            self._map(task, *self._loaded)
            return Done(memory=_peak_memory() - self._memory_before)
        except Irregular as reason:
            return reason
        except Exception as error:
            return self._failure(task, error)

    def _map(self, task: Piece | Trial | Join, code: dict[str, Any], jobs: list[stock.Job]) -> None:
        operation_ref, spool = self._briefing.operation_ref, self._briefing.spool
        if isinstance(task, Join):
            self._slots[PHASE] = JOINING
            join(spool, task)
            return
        job = jobs[task.shape.index] | code
        self._caller = Caller(operation_ref, job, self._slots)
        if isinstance(task, Trial):
            run_trial(self._caller, task)
            return
        if self._state is None:
            roots = None if operation_ref.options.assume_stateless else stock.user_objects(job)
            self._state = StateWatch(roots, lambda what: self._channel.send(Stateful(what)))
        PieceRun(self._caller, spool, task, self._state).run()

    def _build(self, generate: Any, job: dict[str, Any]) -> Any:
        self._slots[PHASE] = CALLING
        result = None
        for item in Assigned(self._briefing.operation_ref, generate)(**job):
            if item[1]:
                result = item
            else:
                self._channel.send(Progress(item[2]))
        return result

    def _failure(self, task: Piece | Trial | Join | Job, error: Exception) -> Raised:
        rows = self._caller.failed_rows if self._caller else None
        if isinstance(task, Job):
            return Raised(error)
        if self._state:
            self._state.is_unchanged()  # if it has moved, the error may come of the split
        if rows:
            return Raised(error, range(task.shape.offset + rows.start, task.shape.offset + rows.stop))
        return Raised(journal.explained(error, self._briefing.spool))
