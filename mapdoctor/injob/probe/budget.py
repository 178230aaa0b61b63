"""How much time and memory the probe may use for what it computes inside the job. What does not fit is left out."""

from mapdoctor.wire.unmocked import time

SECONDS = 5.0  # for each of an operation's two computations: its row sizes, and the digests of its function's values
MEASURED_ROWS = 100_000_000
HASHED_BYTES = 4 << 20  # of all the values that are hashed one by one
SAMPLED_ROW_BYTES = 100_000  # a larger row of the output is known only by its size
WALKED_BYTES = 1 << 20  # of the outline of what the function reaches
CAPTURED_VALUES = 60


class OverBudget(Exception):
    pass


class Deadline:
    """It is checked between steps, since a step cannot be stopped. The limits on size keep each step short."""

    def __init__(self) -> None:
        self._end = time.monotonic() + SECONDS

    @property
    def has_passed(self) -> bool:
        return time.monotonic() >= self._end

    def check(self) -> None:
        if self.has_passed:
            raise OverBudget
