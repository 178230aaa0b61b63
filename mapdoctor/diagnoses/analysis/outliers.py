"""Calls that take far longer than the others, and the rows in them that are far larger."""

from dataclasses import dataclass

from mapdoctor.diagnoses.analysis import stalls, timing, units
from mapdoctor.record.run import Operation, Task
from mapdoctor.wire.enums import Phase
from mapdoctor.wire.events import Peak

OVERSIZED_RATIO = 10  # times the median row
_SHARE_OF_BATCH = 0.1  # In a batch, an oversized row is also at least this share of an ordinary batch.
_SHARE_OF_LARGEST = 0.25  # Beside a much larger row, a row is not what makes the call slow.
_EARLY_ROWS = 8
_SLOW_RATIO = 10  # times a typical call
_SLOW_RATIO_IF_OVERSIZED = 3


@dataclass
class Outlier:
    task: Task
    row: int
    rows: int
    seconds: float
    running: bool
    peaks: list[Peak]


def median_bytes(operation: Operation) -> int:
    return max(1, operation.sizes.median) if operation.sizes else 1


def oversized_between(operation: Operation, start: int, stop: int) -> list[Peak]:
    """The oversized rows of the call on rows [start, stop), largest first. Every diagnosis uses this definition."""
    median = median_bytes(operation)
    least = median * max(OVERSIZED_RATIO, (stop - start) * _SHARE_OF_BATCH)
    peaks = [peak for peak in timing.peaks_between(operation, start, stop) if peak.bytes >= least]
    return [peak for peak in peaks if peak.bytes >= _SHARE_OF_LARGEST * peaks[0].bytes]


def oversized_in(operation: Operation, task: Task) -> list[Peak]:
    """Of the task's running or last call."""
    rows, batch = stalls.call_of(operation, task)
    return oversized_between(operation, *(batch or (rows[0], rows[0] + 1))) if rows or batch else []


def size_against_median(operation: Operation, peak: Peak) -> str:
    median = median_bytes(operation)
    against = f"{units.times(peak.bytes / median)} the median row ({units.size(median)})"
    return f'row {peak.row} is {units.size(peak.bytes)}, most of it in column "{peak.column}": {against}'


def find(operation: Operation) -> list[Outlier]:
    """Slowest first. A slow first call counts only if its row is oversized, or the other workers' was quick."""
    typical = timing.typical_call(operation)
    finished_calls = sum(task.progress.calls for task in operation.tasks)
    found = []
    for task in operation.tasks:
        if task.discarded:
            continue
        calls = [(call.row, call.rows, call.seconds, False) for call in task.slow_calls]
        if task.last and task.last.phase == Phase.FUNCTION and (quiet := stalls.quiet_of(task)):
            _, batch = stalls.call_of(operation, task)
            calls.append((task.last.row, batch[1] - batch[0] if batch else 1, quiet, True))
        for row, rows, seconds, running in calls:
            peaks = oversized_between(operation, row, row + rows)
            ratio = _SLOW_RATIO_IF_OVERSIZED if peaks else _SLOW_RATIO
            other_calls = finished_calls if running else finished_calls - 1
            if typical is None or other_calls <= 0:  # There is no time to compare with, so only the sizes can tell.
                whole = timing.bytes_between(operation, row, row + rows) or 0
                is_slow = sum(peak.bytes for peak in peaks) > whole / 2 > 0
            else:
                is_slow = seconds >= ratio * typical
            if is_slow and (peaks or not _warms_up(operation, task, row)):
                found.append(Outlier(task, row, rows, seconds, running, peaks))
    return sorted(found, key=lambda outlier: -outlier.seconds)


def _is_first(operation: Operation, task: Task, row: int) -> bool:
    """Whether this is a worker's first slow call, and an early one. The very first rows may not need the model."""
    is_early = row - task.started.start < _EARLY_ROWS and not any(call.row < row for call in task.slow_calls)
    return is_early and task is timing.lanes(operation)[task.worker][0]


def _warms_up(operation: Operation, task: Task, row: int) -> bool:
    if not _is_first(operation, task, row):
        return False
    others = [tasks[0] for tasks in timing.lanes(operation).values() if tasks[0] is not task]
    slow_too = [
        other
        for other in others
        if not other.progress.calls or any(_is_first(operation, other, call.row) for call in other.slow_calls)
    ]
    return 2 * len(slow_too) >= len(others)


def time_lost(operation: Operation, outliers: list[Outlier]) -> float:
    """How much sooner the operation would end without these calls."""
    spent: dict[int, float] = {}
    for outlier in outliers:
        spent[outlier.task.worker] = spent.get(outlier.task.worker, 0.0) + outlier.seconds
    busy = {worker: sum(task.seconds for task in tasks) for worker, tasks in timing.lanes(operation).items()}
    if operation.running:
        return max(spent.values(), default=0.0)
    return max(busy.values(), default=0) - max((busy[each] - spent.get(each, 0.0) for each in busy), default=0)
