"""Counts the workers lost at each place, and words the errors for when retrying has not helped."""

from mapdoctor.injob.engine.messages import CALLING, JOINING, LOADING, WRITING, Lost
from mapdoctor.injob.engine.raised import describe
from mapdoctor.wire.errors import BadRowError, MapdoctorError

_DOING = {
    LOADING: "while loading the function",
    CALLING: "while running",
    WRITING: "while writing results",
    JOINING: "while joining pieces",
}


class Strikes:
    def __init__(self) -> None:
        self._lost: list[tuple[int, range]] = []

    def add(self, phase: int, rows: range = range(1)) -> int:
        """How many workers have now been lost in this phase on any of these rows."""
        self._lost.append((phase, rows))
        return sum(phase == when and _overlap(rows, where) for when, where in self._lost)

    def forgive(self, phase: int, rows: range = range(1)) -> None:
        self._lost = [(when, where) for when, where in self._lost if when != phase or not _overlap(rows, where)]


def _overlap(first: range, second: range) -> bool:
    return first.start < second.stop and second.start < first.stop


def replacement(lost: Lost, phase: int, rows: range | None) -> str:
    where = f"on {describe(rows)}" if rows and phase == CALLING else _DOING[phase]
    return f"a worker {lost.how} {where}, and was replaced"


def _tries(count: int) -> str:
    return f" ({count} tries)" if count > 1 else ""


def bad_row(lost: Lost, row: int) -> BadRowError:
    remedy = "mend or remove that row, or drop such rows with --on-bad-row skip"
    return BadRowError(f"row {row} is a bad row: its worker {lost.how}", remedy, row)


def bad_batch(lost: Lost, rows: range) -> BadRowError:
    return BadRowError(
        f"the worker on {describe(rows)} {lost.how}, but each of these rows passes alone, so none can be dropped",
        "pass a smaller batch_size" + (", or raise --row-timeout" if lost.timed_out else ""),
        rows.start,
    )


def all_rows_bad(lost: Lost, count: int) -> MapdoctorError:
    return MapdoctorError(
        f"no row has passed, and on a shard's first {count} the worker {lost.how}, so the rows are not at fault",
        "see the report for what the function waits for or dies of" + (", or raise --row-timeout" * lost.timed_out),
    )


def hopeless(lost: Lost, phase: int, what: str, tries: int) -> MapdoctorError:
    remedy = "run it once without num_proc to see the fault in the main process"
    if lost.out_of_memory:
        remedy = "lower num_proc or writer_batch_size, or give the job more memory"
    return MapdoctorError(f"the worker for {what} {lost.how} {_DOING[phase]}{_tries(tries)}", remedy)
