"""Which rows of a shard are done, under way or still to do. Pure. Rows count from the start of the shard."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise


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


@dataclass(eq=False)
class Claim:
    """Rows [start, stop), which the piece `name` has done or is doing."""

    name: str
    start: int
    stop: int
    done: bool = False


@dataclass
class Ledger:
    shape: Shape
    claims: list[Claim] = field(default_factory=list)
    cuts: set[int] = field(default_factory=set)  # no new piece spans one of these

    def add(self, claim: Claim) -> None:
        self.claims.append(claim)
        self.claims.sort(key=lambda each: each.start)

    def extend(self, claim: Claim, stop: int) -> list[Claim]:
        """Set where a claim ends. Later claims that it now overlaps are void, and are returned."""
        claim.stop = stop
        void = [each for each in self.claims if each is not claim and claim.start <= each.start < stop]
        self.claims = [each for each in self.claims if each not in void and each.start < each.stop]
        return void

    def holes(self) -> Iterator[range]:
        """The unclaimed rows, in order."""
        position = 0
        for claim in (*self.claims, Claim("", self.shape.rows, self.shape.rows)):
            if position < claim.start:
                inner = sorted(cut for cut in self.cuts if position < cut < claim.start)
                yield from (range(*pair) for pair in pairwise([position, *inner, claim.start]))
            position = claim.stop

    def prefix(self) -> list[Claim]:
        """The finished claims that follow each other from the first row on."""
        found: list[Claim] = []
        for claim in self.claims:
            if not claim.done or claim.start != (found[-1].stop if found else 0):
                break
            found.append(claim)
        return found

    @property
    def done_to(self) -> int:
        return max((claim.stop for claim in self.prefix()), default=0)

    @property
    def complete(self) -> bool:
        return self.done_to == self.shape.rows
