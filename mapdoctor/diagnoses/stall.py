"""The facts about a process that stands still. The supervisor's policy reads these, and never a finding."""

import enum
from dataclasses import dataclass

from mapdoctor.record.run import Operation
from mapdoctor.wire.enums import EndReason


class Limit(enum.Enum):
    """Who chose the time after which a stall counts as a hang."""

    DEFAULT = enum.auto()
    USER = enum.auto()


@dataclass(frozen=True)
class ForkFault:
    """What fork did to a worker."""

    reason: EndReason
    holder: int | None = None  # the native id of the parent's thread that held the lock at the fork
    mutex: int = 0  # the lock's address, if it is a pthread mutex with a known owner
    certain: bool = True  # the evidence names this fault, and does not merely fit it


@dataclass(frozen=True)
class Stall:
    pid: int
    operation: Operation | None
    kind: str | None  # of the finding that tells people about it; None for a discarded task, which gets no finding
    proved: bool = False  # the wait can never end by itself
    limit: Limit | None = None  # the limit that it has outlasted, if any
    fork_fault: ForkFault | None = None

    @property
    def is_fault_of_fork(self) -> bool:
        return self.fork_fault is not None and self.fork_fault.certain

    @property
    def is_hang(self) -> bool:
        """Whether to stop waiting. Under `rebalance`, a fault of fork is enough, since its cure loses nothing."""
        can_be_cured = self.operation is not None and self.operation.started.options.rebalance
        return self.proved or self.limit is not None or (self.is_fault_of_fork and can_be_cured)
