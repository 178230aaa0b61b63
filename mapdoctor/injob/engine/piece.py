"""In a worker: runs stock's own loop over a range of a shard, through a gate that can end it between any two calls.

Every piece starts with the function's state as it was before any row. A piece that leaves it so could have been
followed by any other. One that does not keeps the rest of its shard, so the result is that of one run through it.
"""

import bisect
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from mapdoctor.injob.engine import stock
from mapdoctor.injob.engine.messages import (
    CALLING,
    OLDEST,
    PHASE,
    POSITION,
    STOP,
    TICKS,
    WRITING,
    Irregular,
    Piece,
    Trial,
)
from mapdoctor.injob.engine.recorder import SOMETIMES_NONE, PlainRecorder, Recorder, Writer
from mapdoctor.injob.engine.state import StateWatch
from mapdoctor.injob.probe.operations import OperationRef
from mapdoctor.injob.probe.tasks import Assigned

_WORK_PER_COMMIT = 40  # times what the last commit took, with its look at the state
_LONGEST_PAUSE = 1.0  # seconds between commits, to which a long run slows so that its journal stays short


class Caller:
    """Calls the function on stretches of one shard."""

    def __init__(self, operation_ref: OperationRef, job: stock.Job, slots: Any) -> None:
        self.slots = slots
        self.failed_rows: range | None = None
        self._operation_ref, self._job = operation_ref, job
        self._arrow = stock.as_arrow(job)

    def inputs(self, rows: range, step: int) -> Iterator[Any]:
        return stock.inputs(self._arrow, rows, step if self._job["batched"] else None)

    def call(
        self, task: Piece | Trial, rows: range, step: int, gate: Iterator[Any], writer: Writer, then: Callable[[], None]
    ) -> None:
        """`then` runs after the last call, while the supervisor still sees a running task."""
        function = self._job["function"]
        if task.shape.is_async:
            function = self._tracked(function, rows, step, lenient=isinstance(task, Trial) or task.plain)
        elif self._operation_ref.options.row_timeout:
            function = stock.wrap_predicate(function, self._ticking)
        job = stock.job_for(self._job, function, rows, step, gate)
        self.slots[POSITION] = self.slots[OLDEST] = rows.start
        writer.finalized, self.failed_rows = False, None
        with stock.writer_replaced(job, writer.open):
            items = Assigned(self._operation_ref, stock.map_single(), task.shape.rank)(**job)
            with contextlib.closing(items):  # type: ignore[type-var]
                try:
                    for _, done, _ in items:
                        if done or writer.finalized:  # what follows would load the file that we did not write
                            break
                except Exception as error:
                    if self.slots[PHASE] == CALLING and self.failed_rows is None:
                        inside, first = stock.filtered_row(error), self.slots[POSITION]
                        batch = range(first, min(first + step, rows.stop))
                        self.failed_rows = batch if inside is None else batch[inside : inside + 1]
                    raise
                self.slots[PHASE] = WRITING
                then()

    def _ticking(self, predicate: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            self.slots[TICKS] += 1
            return predicate(*args, **kwargs)

        return call

    def _tracked(self, function: Any, rows: range, step: int, lenient: bool) -> Any:
        """The gate runs ahead of an async function, so it cannot tell which call is late, raised or gave None."""
        starts, under_way, outcomes = iter(rows[::step]), dict[int, None](), set()

        async def call(*args: Any, **kwargs: Any) -> Any:
            row = next(starts)
            under_way[row] = None
            try:
                result = await function(*args, **kwargs)
            except Exception:
                self.failed_rows = self.failed_rows or range(row, min(row + step, rows.stop))
                raise
            del under_way[row]
            self.slots[OLDEST] = next(iter(under_way), self.slots[POSITION])
            outcomes.add(result is None)
            if len(outcomes) > 1 and not lenient:
                raise Irregular(SOMETIMES_NONE)
            return result

        return call


def _stretches(rows: range, dropped: list[int]) -> Iterator[range]:
    start = rows.start
    for stop in (*(row for row in dropped if row in rows), rows.stop):
        if start < stop:
            yield range(start, stop)
        start = stop + 1


def run_trial(caller: Caller, trial: Trial) -> None:
    def gate(rows: range) -> Iterator[Any]:
        for row, table in zip(rows, caller.inputs(rows, 1)):
            caller.slots[POSITION] = caller.slots[OLDEST] = row
            caller.slots[PHASE] = CALLING
            yield table

    stock.run_calls_one_by_one()
    for rows in _stretches(range(trial.start, trial.stop), trial.dropped):
        while rows:
            with contextlib.suppress(Exception):  # a function may refuse a batch of one
                caller.call(trial, rows, 1, gate(rows), Writer(), lambda: None)
            rows = range(caller.slots[POSITION] + 1, rows.stop)


class PieceRun:
    def __init__(self, caller: Caller, folder: str, piece: Piece, state: StateWatch) -> None:
        self._caller, self._slots, self._piece, self._shape, self._state = (
            caller,
            caller.slots,
            piece,
            piece.shape,
            state,
        )
        self._recorder = PlainRecorder(folder, piece, caller.slots) if piece.plain else Recorder(folder, piece)
        self._position = self._expected_to = piece.start  # the next row to hand out
        self._calls = 0  # since `_expected_to`
        self._ended = False
        self._started = time.monotonic()
        self._commit_due = self._started + _WORK_PER_COMMIT * state.seconds

    @property
    def _keeps_shard(self) -> bool:
        return self._piece.plain or self._state.moved

    @property
    def _stop(self) -> int:
        return self._shape.rows if self._keeps_shard else int(self._slots[STOP])

    def run(self) -> None:
        with contextlib.closing(self._recorder):
            try:
                while not self._ended:
                    self._run_some()
            except AttributeError as error:
                if stock.lacked_a_writer(error) and not self._piece.plain:
                    raise Irregular(SOMETIMES_NONE) from None
                raise

    def _run_some(self) -> None:
        shape, dropped, writer = self._shape, self._piece.dropped, self._recorder.writer
        bad = dropped[bisect.bisect_left(dropped, self._position) :][:1]
        spoiled = shape.call_at(bad[0]) if bad else range(shape.rows, shape.rows)
        if self._position < spoiled.start:
            rows = range(self._position, min(max(self._stop, self._position + 1), spoiled.start))
            rows = range(rows.start, shape.call_at(rows.stop - 1).stop)
            self._caller.call(self._piece, rows, shape.step, self._gate(rows), writer, self._settle)
            return
        for rows in _stretches(spoiled, dropped):
            self._calls += 1
            self._slots[PHASE] = CALLING
            self._caller.call(self._piece, rows, len(rows), self._caller.inputs(rows, len(rows)), writer, lambda: None)
        self._position = spoiled.stop
        self._settle()

    def _gate(self, rows: range) -> Iterator[Any]:
        slots, step = self._slots, self._shape.step
        tables = self._caller.inputs(rows, step)
        while self._position < rows.stop:
            stop = min(self._shape.group_at(self._position).stop, rows.stop)
            slots[PHASE] = CALLING
            for row, table in zip(range(self._position, stop, step), tables):
                slots[POSITION] = row
                if row >= slots[STOP] and row > rows.start and not self._keeps_shard:
                    return
                self._position = row + step
                self._calls += 1
                yield table
            if stop == rows.stop:
                return
            self._end_group(settled=not self._shape.is_async)

    def _expect(self) -> None:
        if self._position > self._expected_to:
            self._recorder.expect(self._position, self._calls)
            self._expected_to, self._calls = self._position, 0

    def _end_group(self, settled: bool) -> None:
        self._slots[PHASE] = WRITING
        self._expect()
        self._recorder.store(settled)
        if not self._keeps_shard and (now := time.monotonic()) >= self._commit_due and self._state.is_unchanged():
            self._recorder.commit()
            later = time.monotonic()
            pause = max(_WORK_PER_COMMIT * (later - now), min(_LONGEST_PAUSE, (later - self._started) / 1000))
            self._commit_due = later + pause

    def _settle(self) -> None:
        """Between two runs of stock's loop: end the piece here if that is asked for, and safe."""
        self._slots[PHASE] = WRITING
        self._position = min(self._position, self._shape.rows)
        if self._position >= self._stop and (self._state.is_unchanged() or self._position == self._shape.rows):
            self._expect()
            self._recorder.store(settled=True)
            self._recorder.commit()
            self._ended = True
        elif self._position % self._shape.group == 0:
            self._end_group(settled=True)
