"""A clock for deadlines, which stands still while the job is suspended or frozen."""

import time

_LONGEST_GAP = 2.0  # between two readings of a loop that is awake


class Stopwatch:
    """For a loop that reads it several times a second."""

    def __init__(self, longest_gap: float = _LONGEST_GAP) -> None:
        self._longest_gap = longest_gap
        self._read, self._seconds = time.monotonic(), 0.0

    def lap(self) -> float:
        """The seconds since the last reading."""
        now = time.monotonic()
        gap, self._read = min(now - self._read, self._longest_gap), now
        self._seconds += gap
        return gap

    def seconds(self) -> float:
        self.lap()
        return self._seconds
