"""The few numbers in shared memory through which a parent follows a worker's task, and cuts it short."""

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
