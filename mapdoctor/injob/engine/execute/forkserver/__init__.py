"""Workers forked from a clean server, which has none of the job's threads and locks.

The job's script is never run again. Its code and data are sent by value, as they are in memory.
"""


class NotTransferable(Exception):
    """The argument says why the fork server cannot stand in for this process."""


class Differs(NotTransferable):
    """The function or its results are not the same there."""
