"""Moves rows on a cluster, where positions and cuts come late, and a move costs a round trip.

Halving would take many rounds, and the last of them would come too late. So it works out the level: the time that every
slot would need if the remaining work were shared equally. Free slots take what lies above it, all at once.
"""

import math
from collections import deque
from itertools import pairwise

from mapdoctor.injob.engine.plan import schedule
from mapdoctor.injob.engine.plan.book import Book, Worker
from mapdoctor.injob.engine.plan.guessing import state_for
from mapdoctor.injob.engine.plan.messages import Activity, Piece
from mapdoctor.injob.engine.plan.schedule import Weights
from mapdoctor.injob.engine.plan.shard import ShardState
from mapdoctor.wire.enums import Action

_USUAL_LAG, _LONGEST_LAG = 0.3, 0.5  # seconds, of a position or a cut
_LEAST_LEVEL = 0.5  # seconds of work that a piece keeps, so that its cut arrives in time
_MOVE_SECONDS = 0.07  # from the end of one piece to the first call of the next
_LEAST_SECONDS = 0.1  # above the level
_LEAST_SHARE = 0.005  # of the time so far: less is the jitter of even work
_SAMPLE_SECONDS, _SAMPLES = 0.5, 8  # a pace is taken over this many positions, which lie at least so far apart
_FIRST_PACE_SECONDS = 0.6
_LEAST_BITE = 1 / 8  # of a piece that is far above the level, whose pace may be that of one slow call


class _Progress:
    """When a piece was seen where. Places are weights from the start of the dataset."""

    def __init__(self, now: float, pace: float | None) -> None:
        self.row = -1
        self._expected_pace, self._began = pace, now
        self._samples: deque[tuple[float, float]] = deque(maxlen=_SAMPLES)
        self._since = self._place = self._call = 0.0

    def add(self, now: float, row: int, place: float, call: float) -> None:
        """`call` is the weight of the call that begins there."""
        self.row, self._since, self._place, self._call = row, now, place, call
        if not self._samples or now - self._samples[-1][0] >= _SAMPLE_SECONDS:
            self._samples.append((now, place))

    def outlook(self, now: float, start: float, stop: float) -> tuple[float, float] | None:
        """The seconds that are left by now, and the seconds per weight."""
        pace = self._measured_pace(now) or self._expected_pace
        if pace is None:
            return None
        if not self._samples:
            return pace * (stop - start) + _MOVE_SECONDS - min(now - self._began, 2 * _LONGEST_LAG), pace
        unseen = min(now - self._since + _USUAL_LAG, pace * self._call + _LONGEST_LAG)
        return pace * (stop - self._place) - unseen, pace

    def _measured_pace(self, now: float) -> float | None:
        if not self._samples:
            return None
        time, place = self._samples[0]
        at_least = (now - _LONGEST_LAG - time) / (self._place + self._call - place)  # since no later call was seen
        seconds = self._since - time
        if self._expected_pace and now - time < _SAMPLES * _SAMPLE_SECONDS:
            # The lags blur a short stretch, so the pace of the piece that it came from holds until it is refuted.
            expected = self._expected_pace * (self._place - place)
            if abs(expected - seconds) < _LONGEST_LAG and at_least < self._expected_pace:
                return None
        if seconds >= _FIRST_PACE_SECONDS and self._place > place:
            return max(at_least, seconds / (self._place - place))
        return at_least if now - time >= _FIRST_PACE_SECONDS + _LONGEST_LAG else None


class Leveler:
    def __init__(self, book: Book, weights: Weights) -> None:
        self._book, self._weights = book, weights
        self._progress: dict[Worker, _Progress] = {}

    def ended(self, worker: Worker) -> None:
        self._progress.pop(worker, None)

    def measure(self, now: float) -> None:
        for worker in self._book.busy:
            progress, (activity, row, _) = self._progress.get(worker), worker.position
            if (progress and progress.row == row) or not isinstance(worker.task, Piece):
                continue
            if activity in (Activity.CALLING, Activity.WRITING):
                shape = worker.task.shape
                progress = progress or self._progress.setdefault(worker, _Progress(now, None))
                place = self._weights.before(shape, row)
                progress.add(now, row, place, self._weights.before(shape, shape.call_at(row).stop) - place)

    def move(self, now: float, elapsed: float, least: float) -> None:
        """A move has to save `least` seconds."""
        book, before, pieces = self._book, self._weights.before, []
        for worker, progress in self._progress.items():
            if (claim := worker.claim) and worker.task and not worker.is_discarded:
                shape = worker.task.shape
                if outlook := progress.outlook(now, before(shape, claim.start), before(shape, claim.stop)):
                    pieces.append((max(0.0, outlook[0]), outlook[1], worker))
        work = sum(seconds for seconds, _, _ in pieces) + book.free_slots * _MOVE_SECONDS
        level = max(work / (len(pieces) + book.free_slots), _LEAST_LEVEL, least)
        limit = level + max(least, _LEAST_SECONDS, _LEAST_SHARE * elapsed)
        for seconds, pace, worker in sorted((each for each in pieces if each[0] > limit), key=lambda each: -each[0]):
            if not book.free_slots:
                break
            if worker.is_cuttable:
                share = level - _MOVE_SECONDS
                taken = min(seconds - level, max(book.free_slots * share, _LEAST_BITE * seconds))
                self._take(worker, now, pace, taken, max(share, taken / book.free_slots))

    def _take(self, victim: Worker, now: float, pace: float, seconds: float, share: float) -> None:
        """Take this much work from the end of a piece, in parts of `share` seconds and one with what is left over."""
        assert victim.task and victim.claim
        book, shape, stop = self._book, victim.task.shape, victim.claim.stop
        shard, rows = book.shards[shape.index], range(victim.row + shape.step, stop)
        count = max(1, math.ceil((seconds - _LEAST_SECONDS) / share))
        end, slack = self._weights.before(shape, stop), max(_LEAST_SECONDS / 2, share / 100) / pace
        places = [end - min(seconds, share * number) / pace for number in range(count, 0, -1)]
        cuts = schedule.cuts_near(shape, rows, places, slack, self._weights)
        if not cuts or shard.state is not ShardState.RUNNING:
            return
        if state_for(book, shard, range(cuts[0], stop)) is None:
            book.ask_state(victim, now)
            return
        book.cut(victim, cuts[0])
        book.note(Action.MOVED, shard, range(cuts[0], stop), victim)
        for part in (range(*pair) for pair in pairwise([*cuts, stop])):
            if book.free_slots and (state := state_for(book, shard, part)) is not None:
                self._progress[book.start_rows(shard, part, state)] = _Progress(now, pace)
