"""This user's processes that look like `datasets` jobs. They are only listed: none is traced or signalled."""

import contextlib
import os
import shlex
import time
from collections import Counter
from typing import NamedTuple

import psutil

from mapdoctor.supervisor.collect import procfs, tree


class Job(NamedTuple):
    pid: int
    age: float  # seconds
    children: int  # the workers of its pools, and their helpers
    command: str


class _Python(NamedTuple):
    parent: int
    started: float
    words: list[str]


def find() -> list[Job]:
    """The oldest first. A pool's workers are counted with the process that started them."""
    processes = _arrow_users()

    def main_of(pid: int) -> int:
        process, parent = processes[pid], processes.get(processes[pid].parent)
        is_worker = parent and (process.words == parent.words or _is_spawned(process.words))
        return main_of(process.parent) if is_worker else pid

    members = Counter(main_of(pid) for pid, process in processes.items() if not _is_tracker(process.words))
    jobs = []
    for pid, count in members.items():
        program, *arguments = processes[pid].words
        command = shlex.join([os.path.basename(program), *arguments])
        jobs.append(Job(pid, max(0.0, time.time() - processes[pid].started), count - 1, command))
    return sorted(jobs, key=lambda job: -job.age)


def _is_spawned(words: list[str]) -> bool:
    return any(word.startswith("from multiprocess") for word in words)


def _is_tracker(words: list[str]) -> bool:
    return _is_spawned(words) and any("resource_tracker" in word for word in words)


def _arrow_users() -> dict[int, _Python]:
    """Those that have loaded Arrow or torch. Without /proc that cannot be seen, so every Python process counts."""
    has_maps = os.path.exists("/proc/self/maps")
    found = {}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.pid == os.getpid() or process.uids().real != os.getuid() or not tree.is_python(process):
                continue
            is_likely = not has_maps or any(procfs.has_mapped(process.pid, name) for name in ("libarrow", "libtorch"))
            if (words := process.cmdline()) and is_likely:
                found[process.pid] = _Python(process.ppid(), process.create_time(), words)
    return found
