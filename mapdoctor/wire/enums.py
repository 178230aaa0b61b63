"""The closed sets of words that cross between processes. Their values are stored in records, so they never change."""

import enum


class Word(str, enum.Enum):
    """An enum that prints and is stored as its value, like `enum.StrEnum` of Python 3.11."""

    def __str__(self) -> str:
        return str(self.value)


class Action(Word):
    """One thing that the engine did or declined to do. Rows are `[start, stop)` of the event."""

    MOVED = "moved"  # the rows went to an idle worker
    GIANT = "giant"  # the rows ran first, because they are so large
    REPLACED = "replaced"  # worker `pid` died, hung or timed out, and its rows are retried
    DISCARDED = "discarded"  # the latest task of worker `pid` does not count, so neither does its exception or death
    DROPPED = "dropped"  # the row was left out as a bad row
    OVERDUE = "overdue"  # the row ran past the row timeout, which ended the operation
    RESUMED = "resumed"  # the rows came from a checkpoint
    NOT_RESUMED = "not-resumed"  # there was a checkpoint, and `detail` says why it was not used
    UNSPLIT = "unsplit"  # shards stay whole, and `detail` says why
    REFORKED = "reforked"  # the remaining work runs in workers that were forked later
    FORK_SERVER = "forkserver"  # the remaining work runs from the fork server
    IN_PROCESS = "in-process"  # the remaining work runs in the main process
    PASSED_OVER = "passed-over"  # a way to start workers was not taken, and `detail` says why
    REBUILT = "rebuilt"  # a lock or a thread pool was made anew for the fork server
    OWN_FINGERPRINT = "own-fingerprint"  # the result may differ from stock's, and `detail` says why
    STOCK = "stock"  # stock `datasets` ran this operation, and `detail` says why


class EndReason(Word):
    """Why the supervisor orders a running call to be ended. There are no other reasons."""

    DEADLOCK = "deadlock"  # proved, and not shown to be caused by fork
    FORK_LOCK = "fork-lock"  # fork copied a lock as taken
    FORK_THREADS = "fork-threads"  # fork left a library's threads behind
    FORK_USERS_THREAD = "fork-users-thread"  # fork left a thread of the user's behind, which no new process has
    STALL_LIMIT = "stall-limit"  # no progress for the `stall_after` that the user set
    MEMORY = "memory"  # memory is about to run out, and this worker has the most

    @property
    def is_fork_fault(self) -> bool:
        return self in (EndReason.FORK_LOCK, EndReason.FORK_THREADS, EndReason.FORK_USERS_THREAD)
