"""The Linux-only calls that both sides need. Elsewhere they do nothing."""

import contextlib
import signal
import sys

_SET_PDEATHSIG, _SET_CHILD_SUBREAPER, _SET_PTRACER = 1, 36, 0x59616D61


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        with contextlib.suppress(ImportError, OSError, AttributeError):
            import ctypes

            ctypes.CDLL(None).prctl(option, *(ctypes.c_ulong(each) for each in (value, 0, 0, 0)))


def allow_tracing_by(pid: int) -> None:
    """Under Yama only ancestors may read a process, and py-spy is a child of the job's sibling."""
    _prctl(_SET_PTRACER, pid)


def adopt_orphans() -> None:
    _prctl(_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_SET_PDEATHSIG, signal.SIGKILL)


def caught_signals(pid: int | str) -> set[int]:
    """The signals for which a process has a handler, in Python or in C."""
    with contextlib.suppress(OSError, ValueError), open(f"/proc/{pid}/status", "rb") as status:
        for line in status:
            if line.startswith(b"SigCgt:"):
                mask = int(line.split()[1], 16)
                return {bit + 1 for bit in range(64) if mask >> bit & 1}
    return set()
