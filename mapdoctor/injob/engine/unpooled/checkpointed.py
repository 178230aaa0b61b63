"""Runs stock's own loop once in the main process, and saves the finished write groups on the way.

Rows are saved only while the function's state stays the same. It may differ from the state before the first call, as
when a model is loaded on first use. So a resume makes the first call as any run would, and only then decides: it goes
on after the saved rows if the state is theirs, and with the second call if not.
"""

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import Any

from mapdoctor.injob.engine import resume, stock
from mapdoctor.injob.engine.mapping import why_not_unchanged
from mapdoctor.injob.engine.plan.book import REMOTE
from mapdoctor.injob.engine.plan.ledger import Shape
from mapdoctor.injob.engine.plan.messages import Done, Ended, Raised, Sample, Task
from mapdoctor.injob.engine.store import journal, results
from mapdoctor.injob.engine.store.checkpoint import Checkpoint
from mapdoctor.injob.engine.store.journal import PartKind, Span
from mapdoctor.injob.engine.store.publish import publish
from mapdoctor.injob.engine.survey import for_unpooled, survey
from mapdoctor.injob.engine.unpooled.saver import Saver
from mapdoctor.injob.engine.worker.rows import RowRunner, run_rows
from mapdoctor.injob.engine.worker.tasks import Workload
from mapdoctor.injob.engine.worker.tracker import Tracker
from mapdoctor.injob.probe.operations import Operation
from mapdoctor.injob.probe.tasks import Assigned
from mapdoctor.injob.usercode import identity
from mapdoctor.wire.enums import Action
from mapdoctor.wire.state import INITIAL, Answer, State

_WORK_PER_COMMIT = 250  # times what the last commit took, with its look at the state
_LONGEST_PAUSE = 0.9  # seconds between commits, unless they are so costly that they would take over 2.5% of the time
_LEAST_WORK_PER_COMMIT = 40


class CheckpointedMap:
    _checkpoint: Checkpoint
    _tracker: Tracker
    _saver: Saver

    def __init__(self, operation: Operation, job: stock.Job, shape: Shape) -> None:
        self._operation, self._job, self._shape = operation, job, shape
        if shape.merges:  # a pool would run this filter in smaller steps than stock
            self._shape = replace(shape, step=shape.group, merges=False)
        self._steady = INITIAL  # the state in which the saved rows left the function
        self._on_trial: resume.Pieces = {}  # saved rows that are not checked yet
        self._accepted: resume.Pieces = {}
        self._is_saving, self._commit_due = True, 0.0
        self._shown = 0

    def run(self, plain: Callable[[], Iterator[Any]]) -> Generator[Any, None, None]:
        if not self._prepare():
            yield from plain()
            return
        is_finished = False
        try:
            result = yield from self._map()
            is_finished = True
        finally:
            self._tracker.close()
            self._checkpoint.close(is_finished)
        yield self._job.get("rank"), True, result

    def _prepare(self) -> bool:
        operation, job = self._operation, self._job
        workload = Workload({}, [job])
        found = survey(operation, workload, 1, wants_key=True)
        if found.key is None:
            why, remedy = found.obstacle or ("no checkpoint is kept", "")
            operation.note(Action.STOCK, detail=why, remedy=remedy)
            return False
        parent = os.path.dirname(os.path.abspath(job["cache_file_name"]))
        try:
            os.makedirs(parent, exist_ok=True)
            self._checkpoint = checkpoint = Checkpoint(parent, found.key, operation.options.resume)
        except OSError:  # stock raises its own error, if the function gives it something to write
            return False
        self._on_trial = self._recover()
        if checkpoint.refusal:
            resume.refuse(operation, checkpoint, checkpoint.refusal, checkpoint.is_editable)
        elif not self._on_trial:
            checkpoint.give_back()
        self._tracker = Tracker(workload.roots, for_unpooled(found.tracker), in_worker=False)
        self._inputs = self._tracker.inputs_for_a_new_piece()
        return True

    def _map(self) -> Generator[Any, None, Any]:
        shape, result = self._shape, None
        if self._on_trial and shape.is_async:  # its first call does not run alone
            self._try_saved_rows()
        if not self._accepted:
            result = yield from self._run_piece(f"{shape.rank}-{os.urandom(4).hex()}", [])
        for name, spans in self._accepted.items():
            journal.shorten(self._checkpoint.store.folder, name, len(spans))
            self._checkpoint.store.keep_only(shape.rank, self._accepted)
            yield shape.rank, False, spans[-1].stop - self._shown
            try:
                return (yield from self._run_piece(name, spans))
            except AttributeError as error:
                if stock.lacked_a_writer(error):  # None for the first new row, and stock makes its writer only there
                    self._checkpoint.withdraw()
                raise
        return result

    def _run_piece(self, name: str, spans: list[Span]) -> Generator[Any, None, Any]:
        """Returns the dataset, or None if the piece was given up for the saved rows."""
        self._saver = saver = Saver(self._checkpoint.store.folder, name, spans, self._commit)
        shape, function = self._shape, self._job["function"]
        rows = range(saver.saved_rows, shape.rows)
        if not rows:
            return self._published(spans)
        tables = stock.inputs(stock.as_arrow(self._job), rows, shape.step if self._job["batched"] else None)
        if shape.is_async:
            function = self._counting_results(function, rows)
        else:
            tables = itertools.chain.from_iterable(self._groups(tables, rows))
        job = stock.job_for(self._job, function, rows, shape.step, tables)
        loop: Any = Assigned(self._operation.operation_ref, stock.map_single(), shape.rank)(**job)
        with contextlib.closing(saver), stock.writer_replaced(job, saver.open), contextlib.closing(loop):
            for item in loop:
                if item[1]:
                    break
                self._shown += item[2]
                yield item
                if saver.is_finalized:  # what follows would load the file that stock did not write
                    break
            if self._accepted and not spans:
                self._operation.note(Action.DISCARDED, pid=os.getpid())
                return None
            if not saver.is_finalized:  # the function returned None
                return self._job["shard"]
            saver.mark(shape.rows)
            saver.commit(State.unknown(), b"")
        return self._published(saver.spans)

    def _published(self, spans: list[Span]) -> Any:
        deviations: list[int | str] = []
        if self._checkpoint.edit:
            deviations.append(identity.digest([part.extent.digest for part in journal.parts_of(spans)]))
        self._operation.deviations += deviations
        return publish(self._checkpoint.store.folder, self._job, spans, deviations)

    def _groups(self, tables: Iterator[Any], rows: range) -> Iterator[Iterator[Any]]:
        """The inputs, a write group at a time. Stock asks for the next when it has written all results so far."""
        shape = self._shape
        row = rows.start
        if self._on_trial:
            yield itertools.islice(tables, 1)
            if self._try_saved_rows():
                return
            row += shape.step
        while row < rows.stop:
            if row > rows.start and row % shape.group == 0:
                self._end_group(row)
            stop = min(row - row % shape.group + shape.group, rows.stop)
            yield itertools.islice(tables, -((row - stop) // shape.step))
            row = stop

    def _counting_results(self, function: Any, rows: range) -> Any:
        """Rows are handed out ahead of an async function, so only its writes tell which rows are done."""
        row = rows.start

        def after_write() -> None:
            nonlocal row
            row += self._shape.step
            if row % self._shape.group == 0 and row < rows.stop:
                self._end_group(row)

        async def call(*args: Any, **kwargs: Any) -> Any:
            result = await function(*args, **kwargs)
            self._is_saving &= result is not None
            return result

        self._saver.after_write = after_write
        return call

    def _end_group(self, row: int) -> None:
        self._saver.mark(row)
        if (started := time.monotonic()) >= self._commit_due:
            self._commit()
            self._checkpoint.store.show_life()
            cost = time.monotonic() - started
            pause = max(_LEAST_WORK_PER_COMMIT * cost, min(_LONGEST_PAUSE, _WORK_PER_COMMIT * cost))
            self._commit_due = started + pause

    def _commit(self) -> None:
        if not self._is_saving or self._on_trial or not self._saver.can_commit:
            return
        state, spans = self._tracker.look(), self._saver.spans
        steady = self._steady if spans else (INITIAL if self._shape.is_async else state)
        if state == steady and state.answer is not Answer.CANNOT_TELL:
            self._steady = state
            self._saver.commit(state, self._inputs())
            return
        self._is_saving = False
        why = f"{why_not_unchanged(state, steady)}, so no checkpoint is kept from row {self._saver.saved_rows} on"
        remedy = "pass --ignore-state NAME if neither a result nor the rest of the job depends on that variable"
        self._operation.note(Action.STOCK, detail=why, remedy=remedy)

    def _recover(self) -> resume.Pieces:
        return _usable(
            self._checkpoint.store.pieces_of(self._shape.rank, self._shape.rows, lambda span: not span.dropped)
        )

    def _try_saved_rows(self) -> bool:
        checkpoint, state = self._checkpoint, self._tracker.look()
        while saved := self._on_trial:
            [spans] = saved.values()
            self._on_trial = {}
            if state != State(spans[-1].ended):
                resume.refuse(self._operation, checkpoint, "the function keeps state")
            elif resume.verify(self._operation, checkpoint, [self._shape], [saved], self._sample, state):
                self._accepted, self._steady = saved, state
                return True
            if checkpoint.take_another():
                self._on_trial = self._recover()
                if not self._on_trial:
                    checkpoint.give_back()
        return False

    def _sample(self, task: Task) -> Ended:
        assert isinstance(task, Sample)
        before = self._tracker.state
        # These calls are no task of their own, since the map's task is still open.
        runner = RowRunner(self._job, self._shape, loop=stock.unwatched_loop())
        try:
            ended = Ended(Done([bytes(results.pickled(run_rows(runner, call.rows))) for call in task.calls]))
        except Exception as error:
            ended = Ended(Raised(error))
        if self._tracker.look() != before:
            raise resume.spoiled_by_check(self._checkpoint)
        return ended


def _usable(saved: resume.Pieces) -> resume.Pieces:
    """The first rows, as far as they lie encoded in one file and left the function in one state."""
    for name, spans in saved.items():
        if name.endswith(REMOTE):  # its worker may still write to that file
            continue

        def fits(span: Span, file: str = name + journal.ARROWS, state: str = spans[0].ended) -> bool:
            data = [part for part in span.parts if part.kind is not PartKind.HEADER]
            return span.ended == state and all(x.kind is PartKind.ARROW and x.extent.file == file for x in data)

        kept = list(itertools.takewhile(fits, spans))
        if kept and kept[0].start == 0 and [part.kind for part in kept[0].parts[:1]] == [PartKind.HEADER]:
            return {name: kept}
    return {}
