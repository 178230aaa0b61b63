"""Which rows of a shard are done, under way or still to do. Rows count from the start of the shard."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from mapdoctor.wire.state import INITIAL, State


@dataclass(frozen=True)
class Shape:
    """How stock `datasets` goes through one shard."""

    index: int  # among the shards that this map runs
    rank: int
    offset: int  # of its first row in the dataset
    rows: int  # without a dropped last batch
    step: int  # rows per call of the function; a shard is cut only between calls
    group: int  # rows whose results are encoded together; a multiple of `step`
    is_async: bool = False
    merges: bool = False  # a filter that runs in smaller steps than stock, whose groups are put together again

    def call_at(self, row: int) -> range:
        first = row - row % self.step
        return range(first, min(first + self.step, self.rows))

    def group_at(self, row: int) -> range:
        first = row - row % self.group
        return range(first, min(first + self.group, self.rows))

    def in_dataset(self, rows: range) -> range:
        return range(self.offset + rows.start, self.offset + rows.stop)


class Mark(NamedTuple):
    """A point between two rows, and the function's state there."""

    row: int
    state: State


@dataclass(frozen=True)
class Saved:
    """What a piece's journal holds."""

    marks: tuple[Mark, ...] = ()  # where each of its spans ends
    is_encoded: bool = False  # nothing in it waits for a join
    has_schema: bool = False  # it has told the shard's other pieces the schema
    dropped: tuple[int, ...] = ()
    errors: tuple[tuple[int, str], ...] = ()  # the dropped rows that raised, each with the type of its exception


@dataclass(eq=False)
class Claim:
    """Rows [start, stop), which the piece `name` has done or is doing."""

    name: str
    start: int
    stop: int
    began: State = INITIAL
    saved: Saved | None = None  # None while it runs


@dataclass
class Ledger:
    shape: Shape
    claims: list[Claim] = field(default_factory=list)
    cuts: set[int] = field(default_factory=set)  # no new piece spans one of these, while work is moved
    fences: set[int] = field(default_factory=set)  # the same for good, around calls that lost their worker

    def add(self, claim: Claim) -> None:
        self.claims.append(claim)
        self.claims.sort(key=lambda each: each.start)

    def overlapping(self, claim: Claim) -> list[Claim]:
        return [each for each in self.claims if each is not claim and claim.start <= each.start < claim.stop]

    def holes(self) -> Iterator[range]:
        """The unclaimed rows, in order."""
        position = 0
        for claim in (*self.claims, Claim("", self.shape.rows, self.shape.rows)):
            if position < claim.start:
                inner = sorted(cut for cut in self.cuts | self.fences if position < cut < claim.start)
                yield from (range(*pair) for pair in pairwise([position, *inner, claim.start]))
            position = claim.stop

    def accepted(self) -> list[Claim]:
        """The finished claims that count. Each began at the row and in the state at which the one before it ended."""
        found, front = [], Mark(0, INITIAL)
        for claim in self.claims:
            if claim.saved is None or Mark(claim.start, claim.began) != front:
                break
            found.append(claim)
            front = claim.saved.marks[-1]
        return found

    def marks(self) -> list[Mark]:
        """Every point from which the shard could go on, in order."""
        return [Mark(0, INITIAL), *(mark for claim in self.accepted() if claim.saved for mark in claim.saved.marks)]

    @property
    def front(self) -> Mark:
        """Where the accepted rows end. A piece that starts here is in turn, and any later one is ahead of its turn."""
        accepted = self.accepted()
        return accepted[-1].saved.marks[-1] if accepted and accepted[-1].saved else Mark(0, INITIAL)

    def is_in_turn(self, claim: Claim) -> bool:
        return Mark(claim.start, claim.began) == self.front
