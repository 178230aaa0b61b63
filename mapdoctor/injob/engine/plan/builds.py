"""The tasks of a builder's workers, and what they say while they work."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Build:
    """Run one of a builder's jobs, or only return digests of its first examples."""

    index: int
    sample: bool = False


@dataclass(frozen=True)
class Progress:
    """Of a builder's job."""

    rows: int
