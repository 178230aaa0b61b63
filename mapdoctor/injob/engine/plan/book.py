"""The coordinator's books: its shards, its workers, and the commands that it has yet to give."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from mapdoctor.injob.engine.plan.ledger import Claim, Mark, Saved, Shape
from mapdoctor.injob.engine.plan.messages import (
    Command,
    Cut,
    Forget,
    Join,
    Note,
    Piece,
    Position,
    Retire,
    RowByRowRetry,
    Run,
)
from mapdoctor.injob.engine.plan.shard import Shard, ShardState
from mapdoctor.wire.enums import Action
from mapdoctor.wire.state import INITIAL, Answer, State

ShardTask = Piece | RowByRowRetry | Join
_NAMES_IN_A_NOTE = 3
REMOTE = "r"  # ends the name of a piece whose worker may outlive its loss, and even its run


@dataclass(frozen=True)
class Rules:
    workers: int
    retries: int = 2
    skips_bad_rows: bool = False
    splits: bool = True
    warms_up: bool = True  # whether a new worker may repeat a shard's first call, to get into its state
    look_seconds: float = 0.0  # what one look at the function's state costs
    name: str = "a"  # makes the names of pieces differ from those of earlier runs
    skip_errors: int = 0  # how many rows that raise may be dropped
    in_process: bool = False  # every worker is the job's own process, so a lost state cannot be had again
    remote: bool = False  # workers are on a cluster, whose size changes, and from which news comes late


@dataclass(eq=False)
class Worker:
    number: int
    state: State = INITIAL  # while it is idle
    task: ShardTask | None = None
    claim: Claim | None = None  # of its piece
    is_discarded: bool = False  # its task no longer counts, and it stops after the present call
    position: Position = Position()  # noqa: RUF009


class Book:
    def __init__(self, shapes: Sequence[Shape], rules: Rules) -> None:
        self.rules = rules
        self.shards = [Shard(shape) for shape in shapes]
        self.workers: dict[int, Worker] = {}
        self.commands: list[Command] = []
        self.splits = rules.splits and (rules.workers > 1 or rules.remote)
        self.starts = 0  # tasks handed out so far
        self._numbers, self._names = itertools.count(), itertools.count()
        self._said: set[str] = set()
        for shard in self.shards:
            shard.can_warm_up = rules.warms_up

    @property
    def busy(self) -> list[Worker]:
        return [each for each in self.workers.values() if each.task is not None]

    @property
    def idle(self) -> list[Worker]:
        return [each for each in self.workers.values() if each.task is None]

    def idle_in(self, state: State) -> Worker | None:
        return next((each for each in self.idle if each.state == state), None)

    def working_on(self, shard: Shard) -> list[Worker]:
        return [each for each in self.busy if each.task and each.task.shape is shard.shape and not each.is_discarded]

    def new_name(self, shard: Shard) -> str:
        return f"{shard.shape.rank}-{self.rules.name}{next(self._names)}{REMOTE if self.rules.remote else ''}"

    def start(self, task: ShardTask, worker: Worker | None, claim: Claim | None = None) -> Worker:
        """Without a worker, a new one takes the place of an idle one."""
        if worker is None:
            self._make_room()
            worker = Worker(next(self._numbers))
            self.workers[worker.number] = worker
        row = 0 if isinstance(task, Join) else task.start
        worker.task, worker.claim, worker.is_discarded = task, claim, False
        worker.position = Position(row=row, oldest=row)
        self.starts += 1
        self.commands.append(Run(worker.number, task))
        return worker

    def _make_room(self) -> None:
        """One machine can run a worker more than its limit. A cluster has no slot for one, so another has to go."""
        excess = len(self.workers) + 1 - self.rules.workers
        for worker in self.spare()[:excess] if excess > 0 else ():
            self.retire(worker)
        while self.rules.remote and len(self.workers) >= self.rules.workers:
            worker = max(self.workers.values(), key=lambda each: (not each.task, each.is_discarded, each.number))
            if worker.task and worker.claim and not worker.is_discarded:
                self.discard(self.shards[worker.task.shape.index], [worker.claim])
            self.retire(worker)

    def start_rows(self, shard: Shard, rows: range, state: State) -> Worker:
        """Start a piece in this state, or the row by row retry if the rows begin with a failed batch."""
        worker = self.idle_in(state) if not shard.plain else None
        warm_up_to = state if worker is None and state != INITIAL else None
        dropped = tuple(sorted(shard.dropped))
        if shard.suspects and (shard.plain or rows.start == shard.suspects.batch.start):
            shard.state = ShardState.RETRYING
            start, stop = max(rows.start, shard.suspects.start), shard.suspects.batch.stop
            retry = RowByRowRetry(shard.shape, start, stop, dropped, warm_up_to, shard.suspects.search)
            return self.start(retry, worker)
        claim = Claim(self.new_name(shard), rows.start, rows.stop, state)
        shard.ledger.add(claim)
        piece = Piece(claim.name, shard.shape, rows.start, rows.stop, dropped, shard.plain, warm_up_to, self.splits)
        piece = replace(piece, errors=tuple(sorted(shard.errors.items())), syncs=self.rules.remote)
        return self.start(piece, worker, claim)

    def spare(self) -> list[Worker]:
        """The idle workers, less those that alone hold the state from which a shard must go on."""
        needed = {self.idle_in(each.ledger.front.state) for each in self.shards if self._awaits_its_state(each)}
        return [each for each in self.idle if each not in needed]

    @staticmethod
    def _awaits_its_state(shard: Shard) -> bool:
        front = shard.ledger.front
        return front.state != INITIAL and any(hole.start == front.row for hole in shard.ledger.holes())

    def retire(self, worker: Worker) -> None:
        del self.workers[worker.number]
        self.commands.append(Retire(worker.number))

    def discard(self, shard: Shard, claims: Iterable[Claim]) -> None:
        """A running piece is never killed for this: its call may hold a lock that the other workers share."""
        for claim in list(claims):
            shard.ledger.claims.remove(claim)
            worker = next((each for each in self.busy if each.claim is claim), None)
            self.note(Action.DISCARDED, shard, range(claim.start, claim.stop), worker)
            if worker:
                worker.is_discarded = True
                self.commands.append(Cut(worker.number, 0))
            else:
                self.commands.append(Forget(claim.name))
        for worker in self.working_on(shard):
            kept = {each.name for each in shard.ledger.claims}
            if isinstance(worker.task, Join) and any(name not in kept for name, _ in worker.task.pieces):
                worker.is_discarded = True

    def roll_back(self, shard: Shard, to: Mark) -> None:
        """Give up the rows after a point from which the shard can go on."""
        self.discard(shard, [each for each in shard.ledger.claims if each.start >= to.row])
        for claim in shard.ledger.claims:
            if claim.saved and claim.stop > to.row:
                marks = tuple(mark for mark in claim.saved.marks if mark.row <= to.row)
                claim.stop, claim.saved = to.row, Saved(marks)
                self.commands.append(Forget(claim.name, len(marks)))
        shard.trend.latest = to.state

    def note(self, action: Action, shard: Shard, rows: range, worker: Worker | None = None, detail: str = "") -> None:
        place = shard.shape.in_dataset(rows) if rows else range(0)
        self.commands.append(Note(action, place, worker.number if worker else None, detail))

    def stop_splitting(self) -> None:
        """From now on each shard's rows run in order."""
        self.splits = False
        for shard in self.shards:
            shard.ledger.cuts.clear()

    def explain(self, why: str, remedy: str = "") -> None:
        """Say once why work was not moved."""
        if why not in self._said:
            self._said.add(why)
            self.commands.append(Note(Action.UNSPLIT, detail=why, remedy=remedy))

    def explain_state(self, state: State, names: Sequence[str]) -> None:
        if self.rules.splits and not self._said and (state.problem or names):
            self.explain(*why_state_forbids(state, names))


def why_state_forbids(state: State, names: Sequence[str]) -> tuple[str, str]:
    """A sentence, and what to do about it."""
    if state.answer is Answer.CANNOT_TELL:
        names, why = list(state.changes), f"mapdoctor cannot tell whether the function keeps state: {state.problem}"
    else:
        more = f" and {len(names) - _NAMES_IN_A_NOTE} more" if len(names) > _NAMES_IN_A_NOTE else ""
        why = f"the function changes {', '.join(f'`{name}`' for name in names[:_NAMES_IN_A_NOTE])}{more}"
    can_be_named = 0 < len(names) <= _NAMES_IN_A_NOTE and all(x.replace(".", "_").isidentifier() for x in names)
    option = f"--ignore-state {','.join(names)}" if can_be_named else "--assume-stateless"
    return why, f"pass {option} if no result depends on what earlier rows did to it, as with a memo or statistics"
