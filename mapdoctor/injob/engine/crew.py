"""An operation's workers as processes: starts them, listens to them, and ends those that hang or run out of time."""

import contextlib
import os
import selectors
import signal
import socket
import time
from collections.abc import Iterator
from typing import Any

import multiprocess
import multiprocess.util

from mapdoctor.injob.engine import cargo, messages, spool
from mapdoctor.injob.engine.forkserver import client, shipping
from mapdoctor.injob.engine.messages import CALLING, LOADING, OLDEST, PHASE, POSITION, STOP, TICKS, Channel, Lost
from mapdoctor.injob.engine.worker import Briefing, worker
from mapdoctor.injob.probe.operations import Operation
from mapdoctor.wire import events, limits
from mapdoctor.wire.enums import Action, EndReason
from mapdoctor.wire.errors import HangError
from mapdoctor.wire.mailbox import Replace

SERVER = "server"  # ours, as opposed to the "forkserver" of multiprocess, which a job may have chosen
_CHECK_SECONDS = 0.2
_EXIT_SECONDS = 2.0  # for a worker's own threads and finalizers
_LOAD_SECONDS = 600.0
_LONGEST_TICK = 0.5  # a longer one means that the job was suspended, which is no row's fault


class Worker:
    def __init__(self, process: Any, method: str, channel: Channel, slots: Any) -> None:
        self.process, self.method, self.channel, self.slots = process, method, channel, slots
        self.pid: int = process.pid
        self.task: Any = None
        self.spent = False  # it is no longer as a new worker would be, so it gets no other task
        self.keeps_shard = False  # its function has state, so its piece cannot be cut
        self.oom_kills = limits.oom_kills()
        self._mark: object = None
        self._still = 0.0

    def begin(self, task: Any) -> None:
        self.task, self._mark = task, None
        self.slots[PHASE], self.slots[STOP] = LOADING, getattr(task, "stop", 0)
        self.slots[POSITION] = self.slots[OLDEST] = getattr(task, "start", 0)
        with contextlib.suppress(OSError):  # a death is noticed with the others
            self.channel.send(task)

    def seconds_still(self, tick: float) -> float:
        """For how long it has been in the same call, or in the same phase outside one."""
        shape = getattr(self.task, "shape", None)
        mark = (self.slots[PHASE], self.slots[OLDEST if shape and shape.is_async else POSITION], self.slots[TICKS])
        self._mark, self._still = mark, self._still + tick if mark == self._mark else 0.0
        return self._still


class Crew:
    def __init__(self, operation: Operation, size: int, code: Any, jobs: Any, roots: dict[str, Any]) -> None:
        """`code` holds the user's objects, and `roots` names them."""
        self.size = size
        self.workers: list[Worker] = []
        self.scratch = spool.scratch()
        self.spool = self.scratch.folder
        self.environment: dict[str, str] = {}
        self._operation, self._options = operation, operation.options
        self._code, self._jobs, self._roots = code, jobs, roots
        chosen = {"auto": multiprocess.get_start_method(allow_none=True) or "fork", "fork": "fork"}
        self._method = chosen.get(self._options.start_method, SERVER)
        self._load: cargo.Load | None = None
        self._libraries: list[str] = []
        self._leaving: list[tuple[Any, float]] = []
        self._selector = selectors.PollSelector() if hasattr(selectors, "PollSelector") else selectors.SelectSelector()
        self._listened = self._checked = time.monotonic()

    def note(self, action: str, rows: range = range(0), **details: Any) -> None:
        self._operation.mailbox.emit(
            events.Rebalanced(self._operation.id, Action(action), rows.start, rows.stop, **details)
        )

    @property
    def busy(self) -> list[Worker]:
        return [each for each in self.workers if each.task is not None]

    def assign(self, task: Any) -> Worker:
        chosen = next((each for each in self.workers if each.task is None), None) or self._start()
        chosen.begin(task)
        return chosen

    def _start(self) -> Worker:
        path = os.path.join(self.scratch.folder, f"slots-{os.urandom(6).hex()}")
        slots = messages.map_slots(path, create=True)
        self._load = self._load or self._pack()
        briefing = Briefing(self._operation.operation_ref, path, self.spool, self._load, self.environment)
        ours, theirs = socket.socketpair()
        with theirs:
            multiprocess.util.register_after_fork(ours, socket.socket.close)
            if self._method == SERVER:
                process = client.start_worker(self._operation, self._libraries, theirs)
                with contextlib.suppress(OSError):
                    Channel(ours).send(briefing)
            else:
                briefing.parent = None if self._method == "forkserver" else os.getpid()
                context = multiprocess.get_context(self._method)
                process = context.Process(target=worker, args=(theirs, briefing), daemon=True)
                process.start()
        self.workers.append(started := Worker(process, self._method, Channel(ours), slots))
        self._selector.register(ours, selectors.EVENT_READ, started)
        return started

    def _pack(self) -> cargo.Load:
        if self._method == "fork":
            return cargo.for_fork(self._code, self._jobs)
        if self._method != SERVER:
            return cargo.for_spawn(self._code, self._jobs, self.scratch.folder)
        shipment = shipping.pack(self._code, self._jobs, self._roots, self.scratch.folder)
        if self._options.start_method == "forkserver":
            self.note("forkserver", detail="every worker was started from a clean fork server")
        for sentence in shipment.notes:
            self.note("rebuilt", detail=sentence)
        self._libraries = shipment.libraries
        return shipment.load

    def listen(self, seconds: float) -> Iterator[tuple[Worker, Any]]:
        """What the workers have to say, waiting this long at most. A worker that is `Lost` has left the crew."""
        timeout = self._options.row_timeout
        ready = [key.data for key, _ in self._selector.select(min(seconds, timeout / 4) if timeout else seconds)]
        now = time.monotonic()
        tick, self._listened = min(now - self._listened, _LONGEST_TICK), now
        if thorough := now - self._checked >= _CHECK_SECONDS:
            self._checked = now
            self._reap()
        for each in list(self.workers):
            if each in ready:
                for message in each.channel.arrived():
                    if each in self.workers:
                        yield each, message
            if each in self.workers and (lost := self._examine(each, tick, thorough)):
                self.kill(each)
                if each.task is not None:
                    yield each, lost

    def _examine(self, each: Worker, tick: float, thorough: bool) -> Lost | None:
        if each.channel.ended:
            each.process.join(_EXIT_SECONDS)
        if each.channel.ended or (thorough and each.process.exitcode is not None):
            status = each.process.exitcode
            for_memory = status == -signal.SIGKILL and (each.oom_kills is None or limits.oom_kills() != each.oom_kills)
            return Lost(_ending(status, for_memory), out_of_memory=for_memory)
        if each.task is None:
            return None
        still, phase, timeout = each.seconds_still(tick), each.slots[PHASE], self._options.row_timeout
        if timeout and phase == CALLING and still > timeout and not isinstance(each.task, messages.Job):
            return Lost(f"ran past the row timeout of {timeout:g} s", timed_out=True)
        if phase == LOADING and still > max(_LOAD_SECONDS, self._options.stall_after or 0):
            return Lost("hung")
        if thorough and (order := self._operation.mailbox.fetch(Replace, each.pid)):
            self._operation.mailbox.discard(Replace.__name__, each.pid)
            if order.reason is EndReason.FORK_USERS_THREAD:
                raise HangError("the function needs a thread that no worker has")
            cured = order.reason.is_fork_fault and each.method == "fork" and self._options.start_method == "auto"
            if cured and self._method != SERVER:
                self._leave_fork()
            return Lost("hung", blameless=cured)
        return None

    def _leave_fork(self) -> None:
        self._method, self._load = SERVER, None
        self.note("forkserver", detail="fork was at fault, so the remaining work ran from a clean fork server")
        for each in list(self.workers):
            each.spent = True
        self.dismiss_idle()

    def release(self, each: Worker) -> None:
        """Its task is over."""
        each.task = None
        if each.spent:
            self._dismiss(each)

    def dismiss_idle(self) -> None:
        for each in [each for each in self.workers if each.task is None]:
            self._dismiss(each)

    def _dismiss(self, each: Worker) -> None:
        with contextlib.suppress(OSError):
            each.channel.send(None)
        self._part_with(each)

    def kill(self, each: Worker) -> None:
        """Afterwards it writes no more, so its files can be read."""
        _kill(each.process)
        self._part_with(each)

    def _part_with(self, each: Worker) -> None:
        self._leaving.append((each.process, time.monotonic() + _EXIT_SECONDS))
        self.workers.remove(each)
        self._selector.unregister(each.channel.socket)
        each.channel.socket.close()

    def _reap(self, wait: bool = False) -> None:
        for process, deadline in self._leaving:
            while wait and process.exitcode is None and time.monotonic() < deadline:
                time.sleep(0.002)
            if time.monotonic() >= deadline:
                _kill(process)
        self._leaving = [entry for entry in self._leaving if entry[0].exitcode is None]

    def close(self) -> None:
        try:
            self.dismiss_idle()
            for each in self.busy:
                self.kill(each)
            self._reap(wait=True)
        finally:
            for process in (*(each.process for each in self.workers), *(entry[0] for entry in self._leaving)):
                process.kill()
            self._selector.close()
            self.scratch.close()


def _kill(process: Any) -> None:
    """With whatever it started. No milder signal is tried: a worker has its parent's handlers."""
    if process.exitcode is not None:
        return
    import psutil

    children = []
    with contextlib.suppress(psutil.Error, OSError):
        children = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for child in children:
        with contextlib.suppress(psutil.Error):
            child.kill()
    process.join(_EXIT_SECONDS)


def _ending(status: int | None, for_memory: bool) -> str:
    if status is None:
        return "closed its connection"
    if status >= 0:
        return f"exited with status {status}"
    name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
    return f"was killed by {name}" + (", probably for memory" if for_memory else "")
