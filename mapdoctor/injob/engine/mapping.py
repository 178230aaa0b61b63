"""Runs one map or filter in the parent: hands out tasks, and answers what the workers report."""

import contextlib
import os
import time
from collections.abc import Generator
from typing import Any

from mapdoctor.injob import sizes as arrow_sizes
from mapdoctor.injob.engine import faults, journal, resume, spool, stock
from mapdoctor.injob.engine.crew import Crew, Worker
from mapdoctor.injob.engine.dispatch import Dispatcher
from mapdoctor.injob.engine.ledger import Claim
from mapdoctor.injob.engine.messages import (
    CALLING,
    LOADING,
    OLDEST,
    PHASE,
    POSITION,
    WRITING,
    Irregular,
    Join,
    Lost,
    Piece,
    Stateful,
    Trial,
)
from mapdoctor.injob.engine.raised import Raised
from mapdoctor.injob.engine.shards import Shard
from mapdoctor.injob.probe.operations import Operation

_MOST_ROWS_TO_WEIGH = 50_000_000  # above this the sizes cost more than they can save
_BUSY_SECONDS, _IDLE_SECONDS = 0.1, 0.02  # between looks at the workers
_DOUBT_SECONDS = 1.0
_MOST_BAD_FIRST_ROWS = 8
_PROMISE = "pass --assume-stateless if no result depends on {}"


def run(
    operation: Operation, workers: int, jobs: list[stock.Job], may_resume: bool, dropped: list[int]
) -> Generator[Any, None, None]:
    """Yields what stock's pool would. The rows that were left out are added to `dropped`."""
    code = {name: jobs[0][name] for name in ("function", "fn_kwargs")}
    bare = [{name: value for name, value in job.items() if name not in code} for job in jobs]
    crew = Crew(operation, workers, code, bare, stock.user_objects(jobs[0]))
    crew.environment["TOKENIZERS_PARALLELISM"] = "false"
    pieces, finished = crew.scratch, False
    try:
        if target := stock.cache_file(jobs[0]):
            crew.spool = target = os.path.abspath(target)
            os.makedirs(os.path.dirname(target), exist_ok=True)
            key = resume.key(operation, jobs[0]) if may_resume else None
            pieces = spool.checkpoint(os.path.dirname(target), stock.job_name(jobs[0]), key)
            crew.spool = pieces.folder
        shards = [Shard(index, job, pieces) for index, job in enumerate(jobs)]
        yield from _Map(operation, crew, shards, pieces).work()
        operation.collected()
        crew.dismiss_idle()
        # Only now, so that a rerun with other code finds no cache file of this one.
        results = [shard.publish() for shard in shards]
        finished = True
    except OSError as error:
        if error.__cause__ is None and (clear := journal.explained(error, crew.spool)) is not error:
            raise clear from None
        raise
    finally:
        with contextlib.ExitStack() as stack:
            if pieces is not crew.scratch:
                stack.callback(pieces.close, finished)
            crew.close()
    model = next((result for result in results if result is not None), jobs[0]["shard"])
    for shard, result in zip(shards, results):
        dropped += shard.rows_left_out
        yield shard.job.get("rank"), True, model.select([]) if result is None else result


class _Map:
    def __init__(self, operation: Operation, crew: Crew, shards: list[Shard], pieces: spool.Spool) -> None:
        self._operation, self._options, self._crew = operation, operation.options, crew
        self._shards, self._spool = shards, pieces
        self._reasons: set[str] = set()
        self._has_state = False
        self._doubted: tuple[Raised, Shard, float] | None = None  # an error, and until when it is held back
        self._by_rank = stock.takes_rank(shards[0].job) and not self._options.assume_stateless
        if self._by_rank:
            why = "the function takes its rank, and a process may keep what it chose by it, such as a device"
            self._stay_whole(why, _PROMISE.format("which process runs a row"))
        elif all(1 < shard.shape.rows <= shard.shape.step for shard in shards):
            self._stay_whole("each shard is one batch, and a batch is never split", "pass a smaller batch_size")
        for shard in shards:
            self._resume(shard)
        rows, splits = len(operation.dataset), crew.size > 1 and not self._by_rank
        self._sizes = arrow_sizes.row_sizes(operation.dataset) if splits and rows <= _MOST_ROWS_TO_WEIGH else None
        self._dispatcher = Dispatcher(crew, shards, rows, self._sizes, splits)

    def _stay_whole(self, why: str, remedy: str = "") -> None:
        if why not in self._reasons:
            self._reasons.add(why)
            self._crew.note("unsplit", detail=why, remedy=remedy)

    def _resume(self, shard: Shard) -> None:
        shard.resume(with_dropped=self._options.on_bad_row == "skip")
        for claim in shard.ledger.claims:
            self._crew.note("resumed", shard.in_dataset(range(claim.start, claim.stop)))
        for row in shard.dropped:
            detail = "an earlier run found it to be a bad row"
            self._crew.note("dropped", shard.in_dataset(range(row, row + 1)), detail=detail)

    def work(self) -> Generator[Any, None, None]:
        crew, shown = self._crew, 0
        while any(shard.result is None for shard in self._shards):
            self._resolve_doubt()
            self._dispatcher.observe(halt=self._doubted is not None)
            while len(crew.busy) < crew.size and (task := self._dispatcher.next_task()):
                worker = crew.assign(task)
                worker.spent |= isinstance(task, Trial) or (self._by_rank and isinstance(task, Piece))
            if self._operation.shards is None:
                self._operation.dispatched(len(self._shards), self._sizes)
                self._sizes = None
            could_steal = self._dispatcher.splits and len(crew.busy) < crew.size
            for worker, message in crew.listen(_IDLE_SECONDS if could_steal else _BUSY_SECONDS):
                self._answer(worker, self._shards[worker.task.shape.index], message)
            if (done := self._rows_done()) > shown:
                yield None, False, done - shown
                shown = done
        for worker in crew.busy:  # a trial whose rows got through in the end
            crew.kill(worker)
        if (done := self._rows_done()) > shown:
            yield None, False, done - shown

    def _rows_done(self) -> int:
        done = sum(claim.stop - claim.start for shard in self._shards for claim in shard.ledger.claims if claim.done)
        running = [worker for worker in self._crew.busy if isinstance(worker.task, Piece)]
        return done + sum(
            each.slots[OLDEST if each.task.shape.is_async else POSITION] - each.task.start for each in running
        )

    def _answer(self, worker: Worker, shard: Shard, message: Any) -> None:
        task = worker.task
        if isinstance(message, Stateful):
            self._on_state(worker, shard, message)
            return
        if not isinstance(message, Lost):
            worker.spent |= isinstance(message, Irregular | Raised)
            self._crew.release(worker)
            shard.strikes.forgive(LOADING)
        if isinstance(message, Raised):
            self._on_raised(task, shard, message)
        if isinstance(task, Piece):
            self._dispatcher.ended(task, getattr(message, "memory", None))
            self._throw_away(shard.settle(task))
        else:
            shard.in_hand = False
        if isinstance(message, Irregular):
            self._on_irregular(shard, message)
        elif isinstance(message, Lost):
            self._on_lost(worker, shard, message)
        elif isinstance(task, Join) and not task.schema_only:
            shard.joined(task)
        elif isinstance(task, Trial):
            self._end_trial(shard)

    def _on_raised(self, task: Piece | Trial | Join, shard: Shard, raised: Raised) -> None:
        """A piece that ran ahead of its turn may lack state that earlier rows set up, which stock would have."""
        if not isinstance(task, Piece) or task.start <= shard.ledger.done_to:
            raise raised.rebuild()
        if not self._has_state and not self._doubted:
            self._doubted = raised, shard, time.monotonic() + _DOUBT_SECONDS
            self._dispatcher.stop_splitting()

    def _resolve_doubt(self) -> None:
        """If the shard's first rows show state, the rows run again in their turn. If not, the error stands."""
        if self._has_state:
            self._doubted = None
        elif self._doubted and (self._doubted[1].ledger.done_to or time.monotonic() > self._doubted[2]):
            raise self._doubted[0].rebuild()

    def _throw_away(self, claims: list[Claim]) -> None:
        for claim in claims:
            for worker in self._crew.busy:
                if isinstance(worker.task, Piece) and worker.task.name == claim.name:
                    self._crew.kill(worker)
                    self._dispatcher.ended(worker.task, None)
            self._spool.discard(claim.name)

    def _on_state(self, worker: Worker, shard: Shard, message: Stateful) -> None:
        if not self._has_state and self._crew.size > 1 and not self._by_rank:
            self._stay_whole(f"the function {message.what}", _PROMISE.format("that, as with a memo or a lazy load"))
        self._has_state = True
        self._dispatcher.stop_splitting()
        worker.spent, piece = True, worker.task
        if not isinstance(piece, Piece):
            return
        if piece.start == shard.ledger.done_to:
            worker.keeps_shard = True
            self._throw_away(shard.ledger.extend(shard.claim_of(piece), shard.shape.rows))
        else:  # the rows before it will most likely change the state too
            self._crew.kill(worker)
            self._dispatcher.ended(piece, None)
            self._throw_away(shard.settle(piece))

    def _on_irregular(self, shard: Shard, reason: Irregular) -> None:
        self._stay_whole(str(reason))
        self._dispatcher.stop_splitting()
        for worker in self._crew.busy:
            if isinstance(worker.task, Join) and worker.task.shape == shard.shape:
                self._crew.kill(worker)
                shard.in_hand = False
        claims, shard.ledger.claims, shard.plain, shard.result = shard.ledger.claims, [], True, None
        self._throw_away(claims)

    def _on_lost(self, worker: Worker, shard: Shard, lost: Lost) -> None:
        task, phase, shape = worker.task, worker.slots[PHASE], shard.shape
        call = shape.call_at(worker.slots[POSITION])
        if isinstance(task, Trial):
            call = range(worker.slots[POSITION], worker.slots[POSITION] + 1)
        elif shape.is_async:  # the oldest call is the one that is late, but any of them may have been fatal
            oldest = shape.call_at(worker.slots[OLDEST])
            call = oldest if lost.timed_out else range(oldest.start, call.stop)
        rows = shard.in_dataset(call) if phase == CALLING else range(0)
        self._crew.note("replaced", rows, pid=worker.pid, detail=faults.replacement(lost, phase, rows))
        if lost.blameless:
            return
        if phase != CALLING:
            tries = shard.strikes.add(phase, shape.group_at(call.start) if phase == WRITING else range(1))
            if tries > self._options.retries:
                raise faults.hopeless(lost, phase, f"shard {shape.rank}", tries)
        elif isinstance(task, Trial):
            self._condemn(shard, call.start, lost)
            shard.suspects, shard.charge = range(call.stop, task.stop) or None, None
        elif lost.timed_out or shard.strikes.add(phase, call) > self._options.retries:
            shard.strikes.forgive(phase, call)
            self._accuse(shard, task, call, lost)
        if isinstance(task, Piece) and phase in (CALLING, WRITING):
            fatal = call if phase == CALLING else shape.group_at(call.start)
            self._dispatcher.isolate(shard, fatal, alone=lost.out_of_memory)

    def _accuse(self, shard: Shard, piece: Piece, call: range, lost: Lost) -> None:
        if any(row in call and row not in piece.dropped for row in shard.dropped):
            return  # the piece began before that row was dropped
        if len(call) == 1:
            self._condemn(shard, call.start, lost)
        elif shard.suspects is None:  # else it will fail again, and have its trial then
            shard.suspects, shard.charge = call, (lost, call)

    def _end_trial(self, shard: Shard) -> None:
        if shard.charge:
            raise faults.bad_batch(shard.charge[0], shard.in_dataset(shard.charge[1]))
        shard.suspects = None

    def _condemn(self, shard: Shard, row: int, lost: Lost) -> None:
        rows = shard.in_dataset(range(row, row + 1))
        if self._options.on_bad_row != "skip":
            if lost.timed_out:  # a death or a hang is a finding already
                self._crew.note("overdue", rows, detail=lost.how)
            raise faults.bad_row(lost, rows.start)
        shard.dropped.append(row)
        none_passed = self._rows_done() <= sum(len(each.dropped) for each in self._shards)
        if none_passed and {*range(_MOST_BAD_FIRST_ROWS)} <= {*shard.dropped}:
            raise faults.all_rows_bad(lost, _MOST_BAD_FIRST_ROWS)
        self._crew.note("dropped", rows, detail=f"its worker {lost.how}")
