"""Which rank waits in which collective of `torch.distributed`, and which rank has finished."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from mapdoctor.diagnoses.analysis import stacks, stalls
from mapdoctor.record.roles import is_user_file, own_frames, user_frame
from mapdoctor.record.run import Operation, Process, Run
from mapdoctor.wire.enums import OperationKind
from mapdoctor.wire.events import Uncaught
from mapdoctor.wire.frames import Frame

_WAKING_SECONDS = 1.0  # A rank may be seen to wake before the signal or the exception that woke it is heard of.
_MOST_NAMED = 4  # ranks


@dataclass(frozen=True)
class Wait:
    collective: str
    stack: list[Frame]
    since: float  # like every time in this module, on the clock that all nodes share

    @property
    def line(self) -> Frame | None:
        return user_frame(self.stack)

    @property
    def place(self) -> str:
        return f"in {self.collective}" + (f" at {self.line.place}" if self.line else "")


@dataclass(frozen=True)
class Rank:
    run: Run
    process: Process

    @property
    def number(self) -> int:
        return self.process.rank or 0

    @property
    def uncaught(self) -> Uncaught | None:
        return next((each for each in self.run.uncaught if each.pid == self.process.pid), None)

    def wait_at(self, moment: float) -> Wait | None:
        standstill, end = self.process.standstill, self.process.moved or self.process.gone
        if standstill is None or (end and self.run.clock(end.t) < moment - _WAKING_SECONDS):
            return None
        if end and not (self.run.signalled or self.process.gone or self.uncaught):
            return None
        return self._wait(standstill.stack, standstill.since)

    def broken_wait(self) -> Wait | None:
        """The collective that raised because it timed out or lost its connection."""
        uncaught = self.uncaught
        if uncaught and {"by peer", "timed out"} & set(uncaught.failure.mentions):
            return self._wait(uncaught.failure.stack, uncaught.t)
        return None

    def has_finished(self, moment: float) -> bool:
        """It will call no more collectives, and not because it has failed."""
        process = self.process
        if self.uncaught or (process.exited and process.exited.status and not process.exited.requested):
            return False
        if process.left:
            return self.run.clock(process.left.t) <= moment
        if process.exited and not process.exited.status:
            return True
        stack = process.standstill.stack if process.standstill and not process.moved else []
        return stacks.has_frame(stack, "/threading.py", "_shutdown") or stacks.has_frame(
            stack, "/util.py", "_exit_function"
        )

    def _wait(self, stack: list[Frame], since: float) -> Wait | None:
        stack = own_frames(stack)
        name = collective_of(stack, self.run.statement(stack[-1]) if stack else "")
        return Wait(name, stack, self.run.clock(since)) if name else None


def collective_of(stack: Sequence[Frame], statement: str = "") -> str | None:
    """The collective in which a sleeping thread waits. `statement` is the source of the innermost frame."""
    if not stack:
        return None
    innermost = stack[-1]
    if is_user_file(innermost.file):
        # The handle of an asynchronous collective is native, so it has no frame. Python's own waits all have one.
        return "wait()" if re.search(r"(?<!\bos)\.wait\(", statement) else None
    if "/torch/autograd/" in innermost.file:
        return "backward"
    if innermost.file.endswith("/torch/nn/parallel/distributed.py"):
        return "DistributedDataParallel" + ("'s forward" if stacks.has_frame(stack, innermost.file, "forward") else "")
    if innermost.file.endswith(("/distributed_c10d.py", "/torch/distributed/c10d_logger.py")):
        called = [frame.function for frame in stack if frame.file.endswith("/distributed_c10d.py")]
        return called[0] if called else None
    if innermost.file.endswith("/torch/distributed/utils.py") and stacks.has_frame(stack, "/parallel/distributed.py"):
        return "DistributedDataParallel"
    return None


def ranks_of(runs: Sequence[Run]) -> list[Rank]:
    """The ranks of the latest process group, by number. Empty where two groups run side by side."""
    found = [
        Rank(run, process)
        for run in runs
        for process in run.processes.values()
        if process.joined or (not process.checked_in and stalls.is_rank(run, process))
    ]
    joined = {each: each.run.clock(each.process.joined.t) for each in found if each.process.joined}
    newest = max(joined.values(), default=0.0)
    current = []
    for rank in found:
        end = rank.process.exited or rank.process.gone or rank.process.left
        is_replaced = any(other.number == rank.number and at > joined.get(rank, at) for other, at in joined.items())
        if not (end and (is_replaced or rank.run.clock(end.t) < newest - _WAKING_SECONDS)):
            current.append(rank)
    if len({each.number for each in current}) < len(current):
        return []
    return sorted(current, key=lambda each: each.number)


def last_moment(runs: Sequence[Run]) -> float:
    """Now, or when the job was stopped."""
    stopped = [run.clock(run.signalled.t) for run in runs if run.signalled]
    return min(stopped, default=max(run.clock(run.now) for run in runs))


def amount_read(rank: Rank) -> tuple[int, str] | None:
    """How many batches or rows it has had from the loader or the stream that it has read most from."""
    for kind in (OperationKind.LOADER, OperationKind.STREAM):
        totals: Counter[tuple[object, str]] = Counter()
        for each in rank.run.operations.values():
            if each.process is rank.process and each.kind is kind and each.is_counted:
                amount, unit = _amount(each)
                totals[each.site, unit] += amount
        for (_, unit), amount in totals.most_common(1):
            return amount, unit
    return None


def _amount(operation: Operation) -> tuple[int, str]:
    size = operation.started.batch_size
    if operation.loop:
        return operation.loop.batches, "batches"
    if operation.kind is OperationKind.LOADER and size:
        return math.ceil(operation.rows_done_by_tasks / size), "batches"
    return operation.rows_done_by_tasks, "rows"


def waiting_for(runs: Sequence[Run], operation: Operation) -> list[str]:
    """Evidence for the finding of a stuck operation: the other ranks that it holds up."""
    if operation.succeeded or operation.process.rank is None:
        return []
    moment = last_moment(runs)
    waits = [(each, each.wait_at(moment)) for each in ranks_of(runs) if each.process is not operation.process]
    return [f"rank {rank.number} waits for this {wait.place}" for rank, wait in waits if wait][:_MOST_NAMED]
