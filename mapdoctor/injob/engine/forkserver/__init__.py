"""Workers forked from a clean server, which has none of the job's threads and locks.

The job's script is never run again. Its code and data are carried over as they are in memory, machinery is made anew,
and what can be neither is an error.
"""
