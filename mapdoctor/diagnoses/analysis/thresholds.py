"""When lost time is worth a word."""

from mapdoctor.record.run import Operation

NO_DEADLOCK = "this is no fork deadlock, and forkserver will not help"


def is_timed(operation: Operation) -> bool:
    """Whether its timings say something about the job, and not about a pause or mapdoctor's late arrival."""
    return operation.paused < max(0.5, 0.1 * operation.seconds) and not operation.inferred


def matters(operation: Operation, lost: float, share: float, seconds: float = 1.5) -> bool:
    """A finding needs both a share of the operation and some seconds. While it runs, more: it may yet even out."""
    needed = seconds * (2 if operation.running else 1)
    return is_timed(operation) and lost >= needed and lost >= share * operation.seconds


def adds_up(operation: Operation, lost: float, share: float) -> bool:
    """For a cost that each call from the same line pays again, so that fewer seconds in one are enough."""
    return matters(operation, lost, share, 1.5 / min(operation.repeat, 5))
