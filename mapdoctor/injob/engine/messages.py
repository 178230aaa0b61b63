"""What a parent and its workers tell each other: messages on a socket, and a few numbers in shared memory."""

import mmap
import pickle
import socket
import struct
from dataclasses import dataclass
from typing import Any

from mapdoctor.injob.engine.ledger import Shape

# Indices of the shared numbers. Rows count from the start of the shard.
STOP = 0  # the parent lowers it to take rows away from a running piece
POSITION = 1  # the first row of the latest call
OLDEST = 2  # of an async function: the first row of the oldest call under way
TICKS = 3  # calls of a filter's predicate, of which one call of the mapped function makes many
PHASE = 4
_SLOT_BYTES = 5 * 8

LOADING, CALLING, WRITING, JOINING = range(4)
_LENGTH = struct.Struct("Q")


def map_slots(path: str, create: bool = False) -> Any:
    with open(path, "xb+" if create else "rb+", buffering=0) as file:
        if create:
            file.write(bytes(_SLOT_BYTES))
        return memoryview(mmap.mmap(file.fileno(), _SLOT_BYTES)).cast("q")


@dataclass
class Piece:
    """Run the function over rows [start, stop) of a shard, into the journal `name`."""

    name: str
    shape: Shape
    start: int
    stop: int
    dropped: list[int]
    plain: bool = False  # the whole shard, with every result passed straight to the writer


@dataclass
class Trial:
    """Call the function on each of these rows alone, to see which one is bad. The results are thrown away."""

    shape: Shape
    start: int
    stop: int
    dropped: list[int]


@dataclass
class Join:
    """Make one Arrow stream of these pieces, or only work out its schema."""

    name: str
    shape: Shape
    pieces: list[str]
    schema_only: bool = False


@dataclass
class Job:
    """Run one of a builder's jobs."""

    index: int


@dataclass
class Done:
    result: Any = None
    memory: int = 0  # how far the worker's peak lies above what it held before the task


@dataclass
class Progress:
    rows: int


@dataclass
class Stateful:
    """The function changed something that it may read again. The piece now runs on to the end of its shard."""

    what: str


class Irregular(Exception):
    """This shard's results cannot be put together from pieces. The argument says why."""


@dataclass
class Lost:
    """Made in the parent, for a worker that is gone."""

    how: str  # completes "the worker ..."
    timed_out: bool = False
    out_of_memory: bool = False
    blameless: bool = False  # fork was at fault, and is used no more


class Channel:
    """Reading never waits for the rest of a message, because its sender may be stopped or stuck."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)  # whatever socket.setdefaulttimeout says
        self.socket = connection
        self.ended = False
        self._received = bytearray()

    def send(self, message: object) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self.socket.sendall(_LENGTH.pack(len(data)) + data, getattr(socket, "MSG_NOSIGNAL", 0))

    def receive(self) -> Any:
        """The next message, or None once the other end is closed."""
        while not self._has_message():
            if not self._read(0):
                return None
        return self._take()

    def arrived(self) -> list[Any]:
        while self._read(socket.MSG_DONTWAIT):
            pass
        messages = []
        while self._has_message():
            messages.append(self._take())
        return messages

    def _read(self, flags: int) -> bool:
        try:
            data = self.socket.recv(1 << 16, flags)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        self._received += data
        self.ended = not data
        return bool(data)

    def _has_message(self) -> bool:
        held = len(self._received) - _LENGTH.size
        return held >= 0 and held >= _LENGTH.unpack_from(self._received)[0]

    def _take(self) -> Any:
        end = _LENGTH.size + _LENGTH.unpack_from(self._received)[0]
        data = self._received[_LENGTH.size : end]
        del self._received[:end]
        return pickle.loads(data)
