"""Chooses what runs next: the rows that are in turn, and work that may go ahead of its turn."""

from dataclasses import dataclass

import numpy as np

from mapdoctor.injob.engine.plan import schedule
from mapdoctor.injob.engine.plan.book import REMOTE, Book, ShardTask, Worker
from mapdoctor.injob.engine.plan.messages import Activity, AskState, Cut, Join, Piece
from mapdoctor.injob.engine.plan.schedule import Giant, Running, Weights
from mapdoctor.injob.engine.plan.shard import Shard, ShardState
from mapdoctor.wire.enums import Action
from mapdoctor.wire.state import INITIAL, Answer, State

_PACE_SECONDS = 0.25  # a pace is taken over one or two stretches this long
_FIRST_PACE_SECONDS = 0.03
_GROWTH_MARGIN = 1.5
_MAX_LOOK_SECONDS_FOR_GIANTS = 0.1  # each giant costs two looks at the state
_LOOKS_PER_MOVE = 20  # a move has to save the time of this many
_FIRST_CALL_SECONDS = 0.5  # for which workers are kept free for giants that wait for their shard's first call
_PATIENCE_SECONDS = 10.0  # for which rows that are in turn wait behind others, which may wait for their state


@dataclass
class _Pace:
    older: tuple[float, int]  # a time, and the position then
    newer: tuple[float, int]


class Dispatcher:
    def __init__(self, book: Book, rows: int, sizes: np.ndarray | None) -> None:
        self._book = book
        self._weights = Weights(rows, sizes)
        self._started: float | None = None
        self._last_start = (0, 0.0)  # how many tasks had been started, and since when
        self._paces: dict[Piece, _Pace] = {}
        self._giants: list[Giant] = []
        self._running_giants: dict[Piece, Giant] = {}
        self._growth: float | None = None
        self._alone: Worker | None = None
        self._probed: list[Shard] = []  # whose first call runs before their giants
        if book.splits and sizes is not None and book.rules.look_seconds < _MAX_LOOK_SECONDS_FOR_GIANTS:
            shapes = [shard.shape for shard in book.shards]
            giants = schedule.giants(shapes, sizes, max(1, book.rules.workers))
            self._giants = [each for each in giants if self._cut_out(each)]
        for shard in book.shards:
            starts = [giant.rows.start for giant in self._giants if giant.shard == shard.shape.index]
            if starts and 0 not in starts:
                # The first call shows in which state giants must begin. They cost too much to run on a blind guess.
                shard.ledger.cuts.add(shard.shape.step)
                self._probed.append(shard)

    def _cut_out(self, giant: Giant) -> bool:
        shard = self._book.shards[giant.shard]
        if len(giant.rows) == shard.shape.rows:
            return False
        shard.ledger.cuts.update((giant.rows.start, giant.rows.stop))
        if giant.rows.start < shard.shape.group:
            shard.ledger.cuts.add(shard.shape.group)  # so that the schema is known as soon as it can be
        return True

    def ended(self, worker: Worker, task: ShardTask, memory: int | None) -> None:
        if isinstance(task, Piece):
            self._paces.pop(task, None)
            if (giant := self._running_giants.pop(task, None)) and memory is not None:
                self._growth = max(self._growth or 0, _GROWTH_MARGIN * memory / giant.bytes)
        if worker is self._alone:
            self._alone = None

    def dispatch(self, now: float, free_memory: int) -> None:
        book = self._book
        self._started = now if self._started is None else self._started
        self._measure_paces(now)
        if book.rules.workers and not self._alone and not self._run_alone(now):
            self._fill_workers(now, free_memory)
            self._check_doubtful_guesses()
        if (excess := len(book.workers) - book.rules.workers) > 0:
            for worker in book.spare()[:excess]:
                book.retire(worker)
        if book.starts != self._last_start[0]:
            self._last_start = (book.starts, now)

    def _fill_workers(self, now: float, free_memory: int) -> None:
        book = self._book
        for shard, rows in self._in_turn():  # first, so that no worker that holds a shard's state gets other work
            state = shard.ledger.front.state
            if (state != INITIAL and book.idle_in(state)) or (self._awaits_first_call(shard) and self._has_room()):
                book.start_rows(shard, rows, state)
        if now - (self._started or 0) < _FIRST_CALL_SECONDS and any(map(self._awaits_first_call, self._probed)):
            return
        while self._has_room():
            if not (self._start_chore() or self._start_unclaimed(free_memory) or self._steal(now)):
                break
        if self._is_held_up(now):
            self._force_a_start(now)

    def _force_a_start(self, now: float) -> None:
        """Start what is sure to count without a free slot, since the others may wait for ever for state that they lack.

        On a cluster that kills a worker, so guesses are first asked to stop, which saves their rows.
        """
        book, in_turn = self._book, self._in_turn()
        is_patient = book.rules.remote and now - self._last_start[1] < 2 * _PATIENCE_SECONDS
        if is_patient and not any(each.is_discarded for each in book.busy):
            for worker in self._cuttable()[book.rules.workers - 1 :] if in_turn else ():
                assert worker.task
                self._cut(worker, self._row_of(worker) + worker.task.shape.step)
        elif not self._start_chore():
            for shard, rows in in_turn[:1]:
                book.start_rows(shard, rows, shard.ledger.front.state)

    def _has_room(self) -> bool:
        return len(self._book.busy) < self._book.rules.workers

    def _awaits_first_call(self, shard: Shard) -> bool:
        return shard in self._probed and self._book.splits and shard.ledger.front.row == 0

    def _is_held_up(self, now: float) -> bool:
        """Whether nothing has started for a long time, and nothing that runs is sure to count."""
        return now - self._last_start[1] > _PATIENCE_SECONDS and not any(map(self._is_useful, self._book.busy))

    def _check_doubtful_guesses(self) -> None:
        """Once the rows in turn leave the initial state too, the pieces that began in it can be stopped."""
        for worker in self._cuttable():
            assert worker.task
            shard = self._book.shards[worker.task.shape.index]
            if shard.changes_by is not None and shard.trend.latest == INITIAL and self._is_useful(worker):
                self._book.commands.append(AskState(worker.number))

    def _is_useful(self, worker: Worker) -> bool:
        """Whether its task is sure to count."""
        if worker.is_discarded or worker.task is None:
            return False
        return worker.claim is None or self._book.shards[worker.task.shape.index].ledger.is_in_turn(worker.claim)

    def _holes(self, shard: Shard) -> list[range]:
        if shard.state is not ShardState.RUNNING:
            return []
        if shard.plain:
            return [] if shard.ledger.claims else [range(shard.shape.rows)]
        return list(shard.ledger.holes())

    def _in_turn(self) -> list[tuple[Shard, range]]:
        holes = ((shard, hole) for shard in self._book.shards for hole in self._holes(shard)[:1])
        return [(shard, hole) for shard, hole in holes if hole.start == shard.ledger.front.row]

    def _run_alone(self, now: float) -> bool:
        """A call that ran out of memory gets all of it. The others stop after their present calls."""
        book = self._book
        waiting = [(shard, rows) for shard, rows in self._in_turn() if rows.start in shard.only_alone]
        if not waiting:
            return False
        for worker in self._cuttable():
            assert worker.task
            self._cut(worker, self._row_of(worker) + worker.task.shape.step)
        if all(each.is_discarded for each in book.busy) or self._is_held_up(now):
            shard, rows = waiting[0]
            self._alone = book.start_rows(shard, rows, shard.ledger.front.state)
            for worker in book.spare():
                book.retire(worker)
        return True

    def _start_chore(self) -> bool:
        """Join a shard, or find its schema."""
        book = self._book
        for shard in book.shards:
            if shard.state is ShardState.DONE or any(each.claim is None for each in book.working_on(shard)):
                continue
            is_whole = shard.state is ShardState.JOINING
            if is_whole or (not shard.has_schema and shard.ledger.front.row >= shard.shape.group):
                shard.has_schema = True
                pieces = tuple((claim.name, claim.stop) for claim in shard.ledger.accepted())
                in_place = not (book.rules.remote or pieces[0][0].endswith(REMOTE))
                join = Join(book.new_name(shard), shard.shape, pieces, not is_whole, in_place)
                book.start(join, next(iter(book.spare()), None))
                return True
        return False

    def _state_for(self, shard: Shard, rows: range) -> State | None:
        """The state in which these rows should begin. None if they must wait for the rows before them."""
        book, front, trend = self._book, shard.ledger.front, shard.trend
        if rows.start == front.row:
            return None if rows.start in shard.only_alone else front.state
        if not book.splits or self._awaits_first_call(shard) or any(row in rows for row in shard.only_in_turn):
            return None
        if trend.latest == INITIAL and shard.changes_by is not None and rows.start >= shard.changes_by:
            return None
        has_worker = trend.latest == INITIAL or book.idle_in(trend.latest)
        if trend.latest.answer is not Answer.CANNOT_TELL and (has_worker or (trend.is_steady and shard.can_warm_up)):
            return trend.latest
        if trend.moving or trend.is_steady:
            book.explain_state(trend.latest, trend.moving or trend.latest.differences(INITIAL))
        return None

    def _start_unclaimed(self, free_memory: int) -> bool:
        book = self._book
        holes = [(shard, rows) for shard in book.shards for rows in self._holes(shard)]
        ready = {(shard.shape.index, rows): self._state_for(shard, rows) for shard, rows in holes}
        ready = {hole: state for hole, state in ready.items() if state is not None}
        giants = [each for each in self._giants if book.splits and (each.shard, each.rows) in ready]
        running = list(self._running_giants.values())
        if giants and schedule.fits(giants[0], running, free_memory, self._growth):
            shard, rows = book.shards[giants[0].shard], giants[0].rows
            worker = book.start_rows(shard, rows, ready[giants[0].shard, rows] or INITIAL)
            if isinstance(worker.task, Piece):
                self._running_giants[worker.task] = giants[0]
            book.note(Action.GIANT, shard, rows)
            return True
        held_back = {(each.shard, each.rows) for each in giants}
        if not (others := [hole for hole in ready if hole not in held_back]):
            return False
        index, rows = min(others, key=self._urgency)
        book.start_rows(book.shards[index], rows, ready[index, rows] or INITIAL)
        return True

    def _urgency(self, hole: tuple[int, range]) -> tuple[float, float]:
        """With giants, a shard's first write group goes first, since it settles the schema. Then the heaviest."""
        shard, rows = self._book.shards[hole[0]], hole[1]
        if self._giants and not shard.only_in_turn:
            return rows.start >= shard.shape.group, -self._weights.of(shard.shape, rows.start, rows.stop)
        return -(rows.start == shard.ledger.front.row), rows.start

    def _cuttable(self) -> list[Worker]:
        pieces = (each for each in self._book.busy if isinstance(each.task, Piece) and not each.task.plain)
        starting = (Activity.LOADING, Activity.WARMING_UP)
        return [each for each in pieces if not each.is_discarded and each.position.activity not in starting]

    @staticmethod
    def _row_of(worker: Worker) -> int:
        assert worker.task
        return worker.task.shape.call_at(worker.position.row).start

    def _measure_paces(self, now: float) -> None:
        for worker in self._cuttable():
            assert isinstance(worker.task, Piece)
            row = self._row_of(worker)
            pace = self._paces.setdefault(worker.task, _Pace((now, row), (now, row)))
            if now - pace.newer[0] > _PACE_SECONDS and row > pace.newer[1]:
                pace.older, pace.newer = pace.newer, (now, row)

    def _steal(self, now: float) -> bool:
        """Give an idle worker the back half of the piece that has the most time left."""
        book, victims, running = self._book, [], []
        for worker in self._cuttable() if book.splits else ():
            assert isinstance(worker.task, Piece) and worker.claim
            shape, row, pace = worker.task.shape, self._row_of(worker), self._paces.get(worker.task)
            if pace and now - pace.older[0] >= _FIRST_PACE_SECONDS:
                covered = self._weights.of(shape, pace.older[1], row + shape.step)
                victims.append(worker)
                running.append(Running(shape, row, worker.claim.stop, (now - pace.older[0]) / covered))
        least = _LOOKS_PER_MOVE * book.rules.look_seconds
        while move := schedule.best_move(running, self._weights, now - (self._started or now), least):
            victim, piece = victims.pop(move.victim), running.pop(move.victim)
            shard, rows = book.shards[piece.shape.index], range(move.cut, piece.stop)
            if shard.state is not ShardState.RUNNING:
                continue
            if (state := self._state_for(shard, rows)) is None:
                book.commands.append(AskState(victim.number))
                continue
            self._cut(victim, move.cut)
            book.note(Action.MOVED, shard, rows, victim)
            book.start_rows(shard, rows, state)
            return True
        return False

    def _cut(self, worker: Worker, stop: int) -> None:
        """If the worker has already gone past `stop`, its journal tells, and what overlaps it is thrown away."""
        assert worker.claim
        if stop < worker.claim.stop:
            worker.claim.stop = stop
            self._book.commands.append(Cut(worker.number, stop))
