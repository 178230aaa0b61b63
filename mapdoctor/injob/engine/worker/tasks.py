"""Does one task after another, in a worker or in the main process."""

import contextlib
import functools
import os
import resource
import sys
from collections.abc import Callable, Generator
from dataclasses import dataclass, field, replace
from typing import Any

from mapdoctor.injob.engine import stock
from mapdoctor.injob.engine.plan.builds import Build
from mapdoctor.injob.engine.plan.ledger import Shape
from mapdoctor.injob.engine.plan.messages import (
    Activity,
    Copy,
    Describe,
    Done,
    Encode,
    Ended,
    Join,
    JoinTask,
    Outcome,
    Piece,
    Raised,
    Reply,
    RowByRowRetry,
    Sample,
    Search,
    StateSeen,
    Task,
    Unsplittable,
    WarmUpFailed,
)
from mapdoctor.injob.engine.store import journal, results, segments
from mapdoctor.injob.engine.store.join import join
from mapdoctor.injob.engine.store.journal import UnsplittableError
from mapdoctor.injob.engine.store.pieces import saved_in
from mapdoctor.injob.engine.worker import builds
from mapdoctor.injob.engine.worker.channel import ACTIVITY, Slots
from mapdoctor.injob.engine.worker.piece import PieceRun
from mapdoctor.injob.engine.worker.raised import SentError
from mapdoctor.injob.engine.worker.rows import RowRunner, run_rows, stretches
from mapdoctor.injob.engine.worker.search import RowSearch
from mapdoctor.injob.engine.worker.tracker import Tracker, TrackerConfig, Tracking
from mapdoctor.injob.probe import state as probe_state
from mapdoctor.injob.probe.operations import OperationRef
from mapdoctor.injob.probe.tasks import Assigned
from mapdoctor.injob.usercode import identity, tripwires
from mapdoctor.wire import events
from mapdoctor.wire.enums import Action
from mapdoctor.wire.state import INITIAL


@dataclass
class Workload:
    """`code` holds the user's objects: a map's function and keywords, or a builder's method and jobs."""

    code: dict[str, Any]
    jobs: list[stock.Job]

    @property
    def roots(self) -> dict[str, Any]:
        if "generate" in self.code:
            return stock.builders_objects(self.code["generate"], self.code["jobs"])
        return stock.user_objects(self.jobs[0] | self.code)


@dataclass(frozen=True)
class WorkerConfig:
    operation: OperationRef
    folder: str  # of the pieces; a builder has none
    tracker: TrackerConfig = field(default_factory=TrackerConfig)
    environment: dict[str, str] = field(default_factory=dict)


class TaskRunner:
    def __init__(
        self,
        config: WorkerConfig,
        load: Callable[[], Workload],
        slots: Slots,
        send: Callable[[Reply], None],
        in_worker: bool,
    ) -> None:
        self._config, self._load, self._slots, self._send, self._in_worker = config, load, slots, send, in_worker
        self._workload: Workload | None = None
        self._tracker: Tracker | None = None
        self._runner: RowRunner | None = None
        self._work: PieceRun | RowSearch | None = None
        self._memory_before = 0

    def perform(self, task: Task) -> Generator[None, None, Ended]:
        """Yields now and then, so that a caller in the main process can show progress."""
        self._runner = self._work = None
        try:
            if self._workload is None:
                self._workload = self._load()
                self._memory_before = _peak_memory()
            outcome = yield from self._perform(task, self._workload)
        except UnsplittableError as error:
            outcome = Unsplittable(str(error))
        except (Exception, tripwires.Tripped) as error:
            outcome = self._failure(error)
        # One parent could not read the journals of a whole cluster as quickly as they are written.
        saved = saved_in(self._config.folder, task.name) if isinstance(task, Piece) and task.syncs else None
        return Ended(outcome, self._tracker.state if self._tracker else INITIAL, saved)

    def close(self) -> None:
        if self._tracker:
            self._tracker.close()

    def _perform(self, task: Task, workload: Workload) -> Generator[None, None, Outcome]:
        if isinstance(task, Describe):
            return Done(identity.of_copy(workload.roots))
        if isinstance(task, JoinTask):
            self._slots[ACTIVITY] = Activity.JOINING
            return Done(_join(self._config.folder, task))
        if isinstance(task, Build):
            track = functools.partial(self._track, workload)
            return Done((yield from builds.perform(task, workload.code, self._config, self._slots, self._send, track)))
        elif isinstance(task, Sample):
            return Done(self._sample(task, workload))
        elif isinstance(task, RowByRowRetry):
            if task.warm_up_to and not self._warm_up(task, workload, self._track(workload)):
                return WarmUpFailed()
            if task.search is Search.FATAL_ROW:
                self._retry(task, workload)
            else:
                tracker = self._track(workload)
                self._work = RowSearch(self._runner_for(task.shape, workload), task, tracker, self._discard_last_call)
                return Done(self._work.run())
        else:
            tracker = self._track(workload, task.plain)
            if task.warm_up_to and not self._warm_up(task, workload, tracker):
                return WarmUpFailed()
            runner = self._runner_for(task.shape, workload)
            self._work = PieceRun(runner, self._config.folder, task, tracker, lambda x: self._send(StateSeen(x)))
            yield from self._work.run(bool(self._config.operation.options.skip_errors), self._in_worker)
        return Done(memory=_peak_memory() - self._memory_before)

    def _discard_last_call(self) -> None:
        if probe := probe_state.active:
            probe.mailbox.emit(events.Rebalanced(self._config.operation.op, Action.DISCARDED, pid=os.getpid()))

    def _track(self, workload: Workload, is_plain: bool = False) -> Tracker:
        if self._tracker is None:
            config = self._config.tracker
            if is_plain and self._in_worker:  # it gets no tripwires, so it is just like one of stock's
                config = replace(config, tracking=Tracking.NEVER_TELL)
            self._tracker = Tracker(workload.roots, config, self._in_worker)
        return self._tracker

    def _runner_for(self, shape: Shape, workload: Workload) -> RowRunner:
        operation = self._config.operation
        loop = Assigned(operation, stock.map_single(), shape.rank)
        job = workload.jobs[shape.index] | workload.code
        self._runner = RowRunner(job, shape, self._slots, loop, ticks=bool(operation.options.row_timeout))
        return self._runner

    def _warm_up(self, piece: Piece | RowByRowRetry, workload: Workload, tracker: Tracker) -> bool:
        shape = piece.shape
        calls = (shape.call_at(row) for row in range(0, shape.rows, shape.step))
        rows = next((rows for call in calls for rows in stretches(call, piece.dropped)), None)
        self._slots[ACTIVITY] = Activity.WARMING_UP
        if rows:
            with contextlib.suppress(Exception):  # the state tells whether it served
                run_rows(self._runner_for(shape, workload), rows)
        return tracker.look() == piece.warm_up_to

    def _retry(self, task: RowByRowRetry, workload: Workload) -> None:
        stock.run_calls_one_by_one()
        runner = self._runner_for(task.shape, workload)
        for row in (row for rows in stretches(range(task.start, task.stop), task.dropped) for row in rows):
            self._slots[ACTIVITY] = Activity.CALLING
            with contextlib.suppress(Exception):  # a function may refuse a batch of one
                run_rows(runner, range(row, row + 1))

    def _sample(self, task: Sample, workload: Workload) -> list[bytes | None]:
        tracker, found = self._track(workload), list[bytes | None]()
        for shape, rows, state in task.calls:
            if state is not None and state != tracker.state:
                found.append(None)
                continue
            self._slots[ACTIVITY] = Activity.CALLING
            found.append(bytes(results.pickled(run_rows(self._runner_for(shape, workload), rows))))
            self._slots[ACTIVITY] = Activity.WRITING
            tracker.look()
        return found

    def _failure(self, error: BaseException) -> Outcome:
        if name := tripwires.behind(error):
            return Unsplittable(f"the function uses `{name}` without naming it, and its state cannot be read", name)
        rows = self._runner.failed_rows if self._runner else None
        if rows is None and self._config.folder and isinstance(error, Exception):
            error = journal.explained(error, os.path.dirname(self._config.folder))
        row_error = self._work.row_error if self._work else None
        return Raised(SentError(error) if self._in_worker else error, rows, row_error)


def _join(folder: str, task: JoinTask) -> Any:
    match task:
        case Join():
            return join(folder, task)
        case Encode():
            return segments.encode(folder, task)
        case Copy():
            return segments.copy(folder, task)
    return segments.seal(folder, task)


def _peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
