"""When lost time is worth a finding."""

from mapdoctor.record.run import Operation

LEAST_SECONDS = 1.5  # a smaller loss is not worth a finding
PAUSED_SHARE = 0.1  # of an operation's time; after longer pauses, its timings say little
_HARMLESS_PAUSE_SECONDS = 0.5
_MOST_REPEATS = 5


def no_deadlock(operation: Operation) -> list[str]:
    """Slow work looks like a fork deadlock only where workers were forked."""
    forked = any(worker.spawned and worker.spawned.method == "fork" for worker in operation.workers)
    return ["this is no fork deadlock, and forkserver will not help"] if forked else []


def is_timed(operation: Operation) -> bool:
    """Whether its timings say something about the job, and not about a pause or mapdoctor's late arrival."""
    return operation.paused < max(_HARMLESS_PAUSE_SECONDS, PAUSED_SHARE * operation.seconds) and not operation.inferred


def matters(operation: Operation, lost: float, share: float, seconds: float = LEAST_SECONDS) -> bool:
    """A finding needs both a share of the operation and some seconds."""
    needed = seconds * (2 if operation.running else 1)  # An early loss may still even out.
    return is_timed(operation) and lost >= needed and lost >= share * operation.seconds


def adds_up(operation: Operation, lost: float, share: float) -> bool:
    """For a cost that each call from the same line pays again, so that fewer seconds in one are enough."""
    return matters(operation, lost, share, LEAST_SECONDS / min(operation.repeat, _MOST_REPEATS))
