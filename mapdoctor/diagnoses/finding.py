"""A finding, and the long explanation of its kind."""

from dataclasses import dataclass, field

from mapdoctor.record.run import Operation
from mapdoctor.wire.frames import Frame

SEVERITIES = ("error", "warning", "note")


@dataclass
class Finding:
    kind: str
    severity: str
    confidence: str  # "proved" or "likely"
    headline: str
    where: Frame | None
    evidence: list[str]
    fix: str
    rows: list[int] = field(default_factory=list)
    batch: tuple[int, int] | None = None
    seconds_lost: float = 0.0
    stacks: dict[str, list[Frame]] = field(default_factory=dict)  # shown where the cause is unknown or needs them

    # Filled in for every finding by `diagnose`.
    source: str | None = None  # the text of the line at `where`
    operations: list[Operation] = field(default_factory=list)

    # For the supervisor, and for sorting out chains of causes.
    hang: bool = False  # the job waits on it now, and will not go on
    pids: list[int] = field(default_factory=list)  # the processes that are stuck
    fork_at_fault: bool = False
    curable: bool = True  # false where the fork server would hang in the same way
    explains: tuple[str, ...] = ()  # kinds that are mere symptoms of this one, in the same operation

    @property
    def key(self) -> tuple[object, ...]:
        """The same for one cause, however many workers or maps from one line share it."""
        site = self.operations[0].site if self.operations else None
        return (self.kind, site or self.where)


@dataclass(frozen=True)
class Explanation:
    """What `mapdoctor explain` and the docs say of a kind. Text in backticks is code."""

    group: str  # CANNOT_FINISH, TOO_SLOW or NOTES
    summary: str
    meaning: str
    detection: str
    fix: str


CANNOT_FINISH = "Cannot finish"
TOO_SLOW = "Too slow or too large"
NOTES = "What mapdoctor did or advises"
