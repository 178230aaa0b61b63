"""How a parent and a worker on one machine talk: messages on a socket, and a few numbers in shared memory."""

import pickle
import socket
import struct
from typing import Any

from mapdoctor.injob.engine.plan.messages import Activity, Piece, Position, RowByRowRetry, Task
from mapdoctor.wire import heartbeat

# Indices of the shared numbers. Rows count from the start of the shard.
STOP = 0  # the parent lowers it to take rows away from a running piece
STATE_WANTED = 1  # the parent sets it, and the worker reports its state between two calls
ROW = 2  # the first row of the latest call
OLDEST = 3  # of an async function: the first row of the oldest call under way
TICKS = 4  # calls of a filter's predicate, of which one call of the mapped function makes many
ACTIVITY = 5
_SLOT_BYTES = 6 * 8
LENGTH = struct.Struct("Q")

Slots = Any  # a memoryview of integers


def map_slots(path: str | None, create: bool = False) -> Slots:
    """Without a path they are private to this process."""
    return memoryview(heartbeat.map_file(path, _SLOT_BYTES, create) if path else bytearray(_SLOT_BYTES)).cast("q")


def begin(slots: Slots, task: Task) -> None:
    rows = range(task.start, task.stop) if isinstance(task, Piece | RowByRowRetry) else range(0)
    slots[ACTIVITY], slots[STOP], slots[ROW], slots[OLDEST] = Activity.LOADING, rows.stop, rows.start, rows.start
    slots[STATE_WANTED] = isinstance(task, Piece) and task.reports_state


def position_of(slots: Slots, task: Task) -> Position:
    is_async = isinstance(task, Piece | RowByRowRetry) and task.shape.is_async
    return Position(Activity(slots[ACTIVITY]), slots[ROW], slots[OLDEST if is_async else ROW])


class Channel:
    """Reading never waits for the rest of a message, because its sender may be stopped or stuck."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)  # whatever socket.setdefaulttimeout says
        self.socket = connection
        self.ended = False
        self._received = bytearray()

    def send(self, message: object) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self.socket.sendall(LENGTH.pack(len(data)) + data, getattr(socket, "MSG_NOSIGNAL", 0))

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
        held = len(self._received) - LENGTH.size
        return held >= 0 and held >= LENGTH.unpack_from(self._received)[0]

    def _take(self) -> Any:
        end = LENGTH.size + LENGTH.unpack_from(self._received)[0]
        data = self._received[LENGTH.size : end]
        del self._received[:end]
        return pickle.loads(data)
