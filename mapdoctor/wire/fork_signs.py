"""The signs that a library has failed because it was forked. The engine and the diagnosis read them alike."""

import signal
from collections.abc import Collection

from mapdoctor.wire.events import Failure, InUse

# Other types, such as KeyError and OSError, mostly quote the user's data or paths, which may hold any word.
_REFUSALS = ("RuntimeError", "AssertionError")


def is_about_cuda(failure: Failure) -> bool:
    """Whether its message says that CUDA could not be initialized."""
    return {"cuda", "initializ"} <= set(failure.mentions)


def exception_blames_fork(failure: Failure, devices: Collection[str]) -> bool:
    """`devices` are the accelerators that the parent had open."""
    if is_about_cuda(failure):
        return "fork" in failure.mentions or bool(devices)
    return "fork" in failure.mentions and failure.type in _REFUSALS


def ended_by_numba(status: int | None, in_use: InUse) -> bool:
    """numba sends SIGTERM to a forked process that enters a parallel loop, if its parent has used GNU OpenMP."""
    return status == -signal.SIGTERM and in_use.numba_openmp
