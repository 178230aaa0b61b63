"""Chooses what an idle worker of a map does next, from what the running ones show and the pure schedule."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mapdoctor.injob.engine import schedule
from mapdoctor.injob.engine.crew import Crew, Worker
from mapdoctor.injob.engine.messages import LOADING, PHASE, POSITION, STOP, Join, Piece, Trial
from mapdoctor.injob.engine.schedule import Giant, Running, Weights
from mapdoctor.injob.engine.shards import Shard
from mapdoctor.wire import limits

_PACE_SECONDS = 0.25  # a pace is taken over one or two stretches this long
_FIRST_PACE_SECONDS = 0.03
_GROWTH_MARGIN = 1.5


@dataclass
class _Pace:
    older: tuple[float, int]  # a time, and the position then
    newer: tuple[float, int]


class Dispatcher:
    def __init__(self, crew: Crew, shards: Sequence[Shard], rows: int, sizes: np.ndarray | None, splits: bool) -> None:
        self.splits = splits
        self._crew, self._shards = crew, shards
        self._weights = Weights(rows, sizes)
        self._started = time.monotonic()
        self._paces: dict[str, _Pace] = {}
        self._giants: list[Giant] = []
        self._running_giants: dict[str, Giant] = {}
        self._growth: float | None = None
        self._lonely: list[tuple[Shard, range]] = []  # calls that were killed for memory
        self._alone: Piece | None = None
        if splits and sizes is not None:
            shapes = [shard.shape for shard in shards]
            self._giants = [each for each in schedule.giants(shapes, sizes, crew.size) if self._cut_out(each)]

    def _cut_out(self, giant: Giant) -> bool:
        shard = self._shards[giant.shard]
        if len(giant.rows) == shard.shape.rows:
            return False
        shard.ledger.cuts.update((giant.rows.start, giant.rows.stop))
        if giant.rows.start < shard.shape.group:
            shard.ledger.cuts.add(shard.shape.group)  # so that the schema is known as soon as it can be
        return True

    def stop_splitting(self) -> None:
        """From now on each shard's rows run in order."""
        self.splits, self._giants = False, []
        for shard in self._shards:
            shard.ledger.cuts.clear()

    def isolate(self, shard: Shard, rows: range, alone: bool) -> None:
        """Let the rows before a fatal call be saved, and give that call all the memory if it lacked some."""
        if self.splits and not shard.plain:
            shard.ledger.cuts.update((rows.start, rows.stop) if alone else (rows.start,))
        if alone:
            self._lonely.append((shard, rows))

    def ended(self, piece: Piece, memory: int | None) -> None:
        self._paces.pop(piece.name, None)
        if (giant := self._running_giants.pop(piece.name, None)) and memory is not None:
            self._growth = max(self._growth or 0, _GROWTH_MARGIN * memory / giant.bytes)
        if piece is self._alone:
            self._alone = None

    def next_task(self) -> Piece | Join | Trial | None:
        if self._alone:
            return None
        while self._lonely:
            if self._crew.busy:
                return None
            shard, rows = self._lonely.pop()
            if holes := [hole for hole in self._open_holes(shard) if hole.start <= rows.start]:
                self._crew.dismiss_idle()
                self._alone = shard.piece(holes[-1])
                return self._alone
        for shard in self._shards:
            if chore := shard.chore():
                shard.in_hand = True
                return chore
        return self._unclaimed() or (self._stolen() if self.splits else None)

    def _open_holes(self, shard: Shard) -> list[range]:
        if shard.suspects or shard.result is not None:
            return []
        if shard.plain:
            return [] if shard.ledger.claims or shard.in_hand else [range(shard.shape.rows)]
        return [hole for hole in shard.ledger.holes() if self.splits or hole.start == shard.ledger.done_to]

    def _unclaimed(self) -> Piece | None:
        holes = [(shard.shape.index, hole) for shard in self._shards for hole in self._open_holes(shard)]
        unclaimed = set(holes)
        waiting = [giant for giant in self._giants if (giant.shard, giant.rows) in unclaimed]
        running = list(self._running_giants.values())
        if waiting and schedule.fits(waiting[0], running, limits.memory().available, self._growth):
            shard = self._shards[waiting[0].shard]
            piece = shard.piece(waiting[0].rows)
            self._running_giants[piece.name] = waiting[0]
            self._crew.note("giant", shard.in_dataset(waiting[0].rows))
            return piece
        held_back = {(giant.shard, giant.rows) for giant in waiting}
        if not (holes := [hole for hole in holes if hole not in held_back]):
            return None
        index, rows = min(holes, key=self._urgency) if self._giants else min(holes, key=lambda hole: hole[1].start)
        return self._shards[index].piece(rows)

    def _urgency(self, hole: tuple[int, range]) -> tuple[bool, float]:
        """A shard's first write group goes first, since it settles the schema. Then the heaviest."""
        shape, rows = self._shards[hole[0]].shape, hole[1]
        return rows.start >= shape.group, -self._weights.of(shape, rows.start, rows.stop)

    def observe(self, halt: bool) -> None:
        """Note how far each piece has come. On `halt`, or if a call waits to run alone, end each after its call."""
        now = time.monotonic()
        for worker in self._cuttable():
            piece, position = worker.task, self._position(worker)
            pace = self._paces.setdefault(piece.name, _Pace((now, position), (now, position)))
            if now - pace.newer[0] > _PACE_SECONDS and position > pace.newer[1]:
                pace.older, pace.newer = pace.newer, (now, position)
            if halt or (self._lonely and piece is not self._alone):
                self._cut(worker, position + piece.shape.step)

    def _cuttable(self) -> list[Worker]:
        pieces = (worker for worker in self._crew.busy if isinstance(worker.task, Piece) and not worker.keeps_shard)
        return [worker for worker in pieces if not worker.task.plain and worker.slots[PHASE] != LOADING]

    @staticmethod
    def _position(worker: Worker) -> int:
        return int(worker.task.shape.call_at(worker.slots[POSITION]).start)

    def _stolen(self) -> Piece | None:
        now, victims, running = time.monotonic(), [], []
        for worker in self._cuttable():
            shape, position, pace = worker.task.shape, self._position(worker), self._paces.get(worker.task.name)
            if pace and now - pace.older[0] >= _FIRST_PACE_SECONDS:
                covered = self._weights.of(shape, pace.older[1], position + shape.step)
                victims.append(worker)
                running.append(Running(shape, position, worker.slots[STOP], (now - pace.older[0]) / covered))
        if not (move := schedule.best_move(running, self._weights, now - self._started)):
            return None
        victim = victims[move.victim]
        if not (rows := self._cut(victim, move.cut)):
            return None
        shard = self._shards[victim.task.shape.index]
        self._crew.note("moved", shard.in_dataset(rows), pid=victim.pid)
        return shard.piece(rows)

    def _cut(self, worker: Worker, cut: int) -> range:
        """End a piece at `cut`, or as soon after as its worker still can. Returns the rows set free.

        Should the worker slip past even so, its journal tells, and the piece that overlaps it is thrown away.
        """
        shape = worker.task.shape
        claim = self._shards[shape.index].claim_of(worker.task)
        while cut < worker.slots[STOP]:
            worker.slots[STOP] = cut
            if (position := self._position(worker)) < cut:
                freed, claim.stop = range(cut, claim.stop), cut
                return freed
            worker.slots[STOP], cut = claim.stop, position + 2 * shape.step
        return range(0)
