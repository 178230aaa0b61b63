"""What a process has in use that a fork does not carry over: accelerators, and the threads of native libraries."""

import contextlib
import sys
from collections.abc import Collection

from mapdoctor.wire.events import InUse
from mapdoctor.wire.unmocked import open, os

_ACCELERATORS = ("/dev/nvidia", "/dev/kfd", "/dev/accel", "/dev/dxg")
_MOST_ENTRIES = 512  # of each folder in /proc, to keep a fork cheap


def of_process(pid: int, python_threads: Collection[int | None] = ()) -> InUse:
    """`pid` is this process, or the one that has just forked it and so has the same modules and descriptors."""
    numba = getattr(sys.modules.get("numba.np.ufunc.parallel"), "__dict__", {})
    uses_openmp = sys.platform == "linux" and numba.get("_threading_layer") == "omp"
    return InUse(_devices(), _native_threads(pid, python_threads), uses_openmp)


def _entries(folder: str) -> list[str]:
    try:
        return list(os.listdir(folder)[:_MOST_ENTRIES])
    except OSError:
        return []


def _devices() -> list[str]:
    found = set()
    for descriptor in _entries("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if (target := os.readlink(f"/proc/self/fd/{descriptor}")).startswith(_ACCELERATORS):
                found.add(target)
    return sorted(found)


def _native_threads(pid: int, python_threads: Collection[int | None]) -> list[str]:
    names = set()
    for tid in _entries(f"/proc/{pid}/task"):
        if int(tid) not in python_threads:
            with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{tid}/comm", "rb") as file:
                names.add(file.read().decode(errors="replace").rstrip("\n-_0123456789"))
    return sorted(names)
