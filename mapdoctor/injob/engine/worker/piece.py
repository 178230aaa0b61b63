"""Runs one piece into its journal, through a gate that can end it between any two calls."""

import bisect
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from mapdoctor.injob.engine.plan.messages import Activity, Piece, RowError
from mapdoctor.injob.engine.store.journal import UnsplittableError
from mapdoctor.injob.engine.worker.channel import ACTIVITY, ROW, STATE_WANTED, STOP
from mapdoctor.injob.engine.worker.piece_writer import PieceWriter, PlainPieceWriter
from mapdoctor.injob.engine.worker.rows import RowRunner, stretches
from mapdoctor.injob.engine.worker.tracker import Tracker
from mapdoctor.wire.state import Answer, State

_WORK_PER_COMMIT = 40  # times what the last commit took, with its look at the state
_LONGEST_PAUSE = 1.0  # seconds between commits, to which a long run slows so that its journal stays short


class PieceRun:
    def __init__(
        self, runner: RowRunner, folder: str, piece: Piece, tracker: Tracker, report: Callable[[State], None]
    ) -> None:
        self._runner, self._slots, self._piece, self._shape = runner, runner.slots, piece, piece.shape
        self._tracker, self._report = tracker, report
        self._began = self._saved_state = tracker.state  # the second is the state after the last saved row
        self._writer = PieceWriter(folder, piece, self._began)
        if piece.plain:
            self._writer = PlainPieceWriter(folder, piece, self._began, runner.slots)
        runner.allows_mixed_results = piece.plain
        self._position = self._expected_to = piece.start  # the next row to hand out
        self._calls = 0  # since `_expected_to`
        self._ended = False
        self._unsplittable: UnsplittableError | None = None
        self._started = time.monotonic()
        self._commit_due = self._started + _WORK_PER_COMMIT * tracker.look_seconds
        self._inputs = tracker.inputs_for_a_new_piece()
        self.row_error: RowError | None = None

    def run(self, skips_errors: bool = False, in_worker: bool = True) -> Iterator[None]:
        """Yields now and then, so that a caller in the main process can show progress."""
        with contextlib.closing(self._writer):
            try:
                yield from self._run()
            except Exception as error:
                if skips_errors and (call := self._runner.raising_call):
                    self.row_error = self._save_before(call, type(error).__name__, in_worker)
                elif in_worker and (call := self._runner.raising_call):  # for a resume, once the bug is fixed
                    failed_rows = self._runner.failed_rows
                    with contextlib.suppress(Exception):  # the job must see its own error
                        self._save_before(call, type(error).__name__, in_worker)
                    self._runner.failed_rows = failed_rows
                raise

    def _run(self) -> Iterator[None]:
        shape, dropped = self._shape, self._piece.dropped
        while not self._ended:
            bad = dropped[bisect.bisect_left(dropped, self._position) :][:1]
            spoiled = shape.call_at(bad[0]) if bad else range(shape.rows, shape.rows)
            if self._position < spoiled.start:
                yield from self._run_to(min(max(self._slots[STOP], self._position + 1), spoiled.start))
            else:
                self._run_around_dropped_rows(spoiled)

    def _save_before(self, call: range, error_type: str, in_worker: bool) -> RowError:
        """Save the rows before a call that raised, if the state after them is known, so that they do not run again."""
        failed_rows, self._runner.failed_rows = self._runner.failed_rows, None  # a fault from here on is not the call's
        self._slots[ACTIVITY] = Activity.WRITING
        state = self._tracker.look()
        kept_state = state == self._saved_state and state.answer is not Answer.CANNOT_TELL
        is_whole_call = call == self._shape.call_at(call.start)
        # The main process cannot start again. It goes on in the state that the failed row left, as after an `except`.
        goes_on = kept_state or (not in_worker and len(call) == 1)
        saves = goes_on and is_whole_call and not (self._shape.is_async or self._piece.plain)
        if saves:
            self._position, self._calls = call.start, self._calls - 1
            self._expect()
            self._writer.store(settled=True)
            self._writer.commit(state if kept_state else State.unknown(), self._inputs)
        self._runner.failed_rows = failed_rows
        return RowError(error_type, kept_state, saves)

    def _run_to(self, stop: int) -> Iterator[None]:
        rows = range(self._position, self._shape.call_at(stop - 1).stop)
        with contextlib.closing(
            self._runner.run(rows, self._shape.step, self._gate(rows), self._writer.collector)
        ) as run:  # type: ignore[type-var]
            for is_last in run:
                if is_last:
                    self._settle()
                yield

    def _run_around_dropped_rows(self, call: range) -> None:
        runner = self._runner
        for rows in stretches(call, self._piece.dropped):
            self._calls += 1
            self._slots[ACTIVITY] = Activity.CALLING
            for _ in runner.run(rows, len(rows), runner.inputs(rows, len(rows)), self._writer.collector):
                pass
        self._position = call.stop
        self._settle()

    def _gate(self, rows: range) -> Iterator[Any]:
        slots, step, calling = self._slots, self._shape.step, int(Activity.CALLING)
        tables = self._runner.inputs(rows, step)
        while self._position < rows.stop:
            stop = min(self._shape.group_at(self._position).stop, rows.stop)
            slots[ACTIVITY] = calling
            for row, table in zip(range(self._position, stop, step), tables):
                slots[ROW] = row
                if (row >= slots[STOP] or slots[STATE_WANTED]) and row > rows.start:
                    if row >= slots[STOP]:
                        return
                    self._report_state()
                self._position = row + step
                self._calls += 1
                yield table
            if stop == rows.stop:
                return
            try:
                self._end_group(settled=not self._shape.is_async)
            except UnsplittableError as error:  # it would pass through stock's loop as if the function had raised it
                self._unsplittable = error
                return

    def _report_state(self) -> None:
        if self._shape.is_async:  # other calls are under way, so the state is that of no row
            self._slots[STATE_WANTED] = False
        elif self._tracker.can_afford_a_look():
            self._slots[STATE_WANTED], self._slots[ACTIVITY] = False, Activity.WRITING
            self._report(self._tracker.look())
            self._slots[ACTIVITY] = Activity.CALLING

    def _expect(self) -> None:
        if self._position > self._expected_to:
            self._writer.expect(self._position, self._calls)
            self._expected_to, self._calls = self._position, 0

    def _end_group(self, settled: bool) -> None:
        self._slots[ACTIVITY] = Activity.WRITING
        self._expect()
        self._writer.store(settled)
        if self._piece.plain or (now := time.monotonic()) < self._commit_due:
            return
        state = self._tracker.look()
        # While calls are under way, only a state that has not moved at all is also the state at the last stored row.
        if state.answer is not Answer.CANNOT_TELL and (settled or state == self._began):
            self._writer.commit(state, self._inputs)
            self._saved_state = state
        later = time.monotonic()
        pause = max(_WORK_PER_COMMIT * (later - now), min(_LONGEST_PAUSE, (later - self._started) / 1000))
        self._commit_due = later + pause

    def _settle(self) -> None:
        """Between two runs of stock's loop: end the piece here if that is asked for."""
        if self._unsplittable:
            raise self._unsplittable
        self._slots[ACTIVITY] = Activity.WRITING
        self._position = min(self._position, self._shape.rows)
        is_last = self._position == self._shape.rows
        if self._position >= self._slots[STOP]:
            self._ended = True
            self._expect()
            self._writer.store(settled=True)
            state = self._tracker.look_unless_costly() if is_last else self._tracker.look()
            if is_last or not self._piece.plain:
                self._writer.commit(state, self._inputs)
        elif self._position % self._shape.group == 0:
            self._end_group(settled=True)
