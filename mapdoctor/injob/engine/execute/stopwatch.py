"""A clock for deadlines, which stands still while the job is suspended or frozen."""

import time

_LONGEST_GAP = 2.0  # between two readings of a loop that is awake


class Stopwatch:
    """For a loop that reads it several times a second."""

    def __init__(self) -> None:
        self._read, self._seconds = time.monotonic(), 0.0

    def seconds(self) -> float:
        now = time.monotonic()
        self._seconds += min(now - self._read, _LONGEST_GAP)
        self._read = now
        return self._seconds
