"""A task's heartbeat: a small mapped file that the worker stores into and the supervisor reads.

A store costs tens of nanoseconds and needs no thread, lock or system call.
"""

import mmap
import struct
from collections.abc import Sequence
from typing import NamedTuple

from mapdoctor.wire import debug
from mapdoctor.wire.enums import Phase
from mapdoctor.wire.unmocked import os

# Indices of the doubles at the start of the file.
CALLS = 0  # finished calls of the user's function, plus UNDER_WAY during one that is not timed
ENTERED = 1  # when the running call began if it is timed, or 0
FUNCTION_SECONDS = 2
ASIDE = 3  # DECODING, WRITING or YIELDED while the task does that, or 0
DECODE_SECONDS = 4
WRITE_SECONDS = 5
DONE = 6  # finished rows, for tasks whose calls vary in size
ROW = 7  # the running row plus one, for tasks that have many under way
LINE = 8  # at which that row's coroutine is suspended, since it is then on no stack
LAST_TIMED = 9  # when the last timed call ended
_SLOTS = struct.Struct("10d")

UNDER_WAY = 0.5
DECODING, WRITING, YIELDED = 1.0, 2.0, 3.0
_PHASES = {DECODING: Phase.DECODE, WRITING: Phase.WRITE, YIELDED: Phase.YIELDED}
PREVIEW_BYTES = 448
_SIZE = _SLOTS.size + PREVIEW_BYTES


class Heartbeat:
    """The worker's end. Without a path, or where the file cannot be made, it beats into private memory."""

    def __init__(self, path: str | None) -> None:
        self._memory = _map(path) or bytearray(_SIZE)
        self.slots = memoryview(self._memory)[: _SLOTS.size].cast("d")

    def show(self, preview: str) -> None:
        self._memory[_SLOTS.size :] = preview.encode(errors="replace")[:PREVIEW_BYTES].ljust(PREVIEW_BYTES, b"\0")


def map_file(path: str, size: int, create: bool) -> mmap.mmap:
    descriptor = os.open(path, os.O_RDWR | (os.O_CREAT | os.O_EXCL if create else 0), 0o600)
    try:
        if create:
            os.write(descriptor, bytes(size))  # real blocks: a store into a hole on a full disk is a SIGBUS
        return mmap.mmap(descriptor, size)
    finally:
        os.close(descriptor)


def _map(path: str | None) -> mmap.mmap | None:
    with debug.ignoring("making a heartbeat file", OSError, ValueError):
        return map_file(path, _SIZE, create=True) if path else None
    return None


class HeartbeatReading(NamedTuple):
    calls: float = 0.0
    entered: float = 0.0
    function_seconds: float = 0.0
    aside: float = 0.0
    decode_seconds: float = 0.0
    write_seconds: float = 0.0
    done: float = 0.0
    row: float = 0.0
    line: float = 0.0
    preview: str = ""

    @classmethod
    def of(cls, slots: Sequence[float], preview: str = "") -> "HeartbeatReading":
        reading = cls._make((*slots[:LAST_TIMED], preview))
        return (
            reading._replace(calls=reading.calls - UNDER_WAY, entered=slots[LAST_TIMED])
            if reading.calls % 1
            else reading
        )

    @property
    def phase(self) -> Phase:
        return _PHASES.get(self.aside) or (Phase.FUNCTION if self.entered else Phase.READ)

    def rows_done(self, step: int, rows: int | None) -> int:
        done = int(self.calls * step if step else self.done)
        return done if rows is None else min(done, rows)

    def running_row(self, step: int, rows: int | None) -> int:
        """The first row of the running call, counted from the task's start."""
        return int(self.row) - 1 if self.row else self.rows_done(step, rows)

    def seconds_in_function(self, now: float) -> float:
        running = now - self.entered if self.entered and self.aside != DECODING else 0.0
        return max(0.0, self.function_seconds + running - self.decode_seconds)


def read(path: str) -> HeartbeatReading | None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return None
    try:
        data = os.read(descriptor, _SIZE)
    finally:
        os.close(descriptor)
    if len(data) < _SIZE:
        return None
    return HeartbeatReading.of(_SLOTS.unpack_from(data), data[_SLOTS.size :].rstrip(b"\0").decode(errors="ignore"))
