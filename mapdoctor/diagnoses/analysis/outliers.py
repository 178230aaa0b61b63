"""Calls that take far longer than the others, and the rows in them that are far larger."""

from dataclasses import dataclass

from mapdoctor.diagnoses.analysis import stalls, timing, units
from mapdoctor.record.run import Operation, Task
from mapdoctor.wire.enums import Phase
from mapdoctor.wire.events import Peak

OVERSIZED_RATIO = 10
_EARLY_ROWS = 8
_SLOW_RATIO = 10
_SLOW_RATIO_WITH_GIANT = 3


@dataclass
class Outlier:
    task: Task
    row: int
    rows: int
    seconds: float
    running: bool
    peaks: list[Peak]


def oversized_between(operation: Operation, start: int, stop: int) -> list[Peak]:
    """The oversized rows of a call, if they outweigh a tenth of an ordinary call."""
    median = max(1, operation.sizes.median) if operation.sizes else 1
    least = median * max(OVERSIZED_RATIO, (stop - start) / 10)
    peaks = [peak for peak in timing.peaks_between(operation, start, stop) if peak.bytes >= least]
    return [peak for peak in peaks if peak.bytes * 4 >= peaks[0].bytes]


def oversized_in(operation: Operation, task: Task) -> list[Peak]:
    """Of the task's running or last call."""
    rows, batch = stalls.call_of(operation, task)
    return oversized_between(operation, *(batch or (rows[0], rows[0] + 1))) if rows or batch else []


def size_against_median(operation: Operation, peak: Peak) -> str:
    median = max(1, operation.sizes.median) if operation.sizes else 1
    against = f"{units.times(peak.bytes / median)} the median row ({units.size(median)})"
    return f'row {peak.row} is {units.size(peak.bytes)}, most of it in column "{peak.column}": {against}'


def find(operation: Operation) -> list[Outlier]:
    """Slowest first. A slow first call counts only if its row is oversized, or the other workers' was quick."""
    typical = timing.typical_call(operation)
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
            ratio = _SLOW_RATIO_WITH_GIANT if peaks else _SLOW_RATIO
            if typical is None or sum(each.progress.calls for each in operation.tasks) <= (not running):
                whole = timing.bytes_between(operation, row, row + rows) or 0
                is_slow = sum(peak.bytes for peak in peaks) > whole / 2 > 0
            else:
                is_slow = seconds >= ratio * typical
            if is_slow and (peaks or not _warms_up(operation, task, row)):
                found.append(Outlier(task, row, rows, seconds, running, peaks))
    return sorted(found, key=lambda outlier: -outlier.seconds)


def _is_first(operation: Operation, task: Task, row: int) -> bool:
    """The first few rows may be empty, or need no model."""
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
