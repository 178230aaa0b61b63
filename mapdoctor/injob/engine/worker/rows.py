"""Runs stock's own loop over some rows of a shard, with no pool, supervisor or file."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from mapdoctor.injob.engine import stock
from mapdoctor.injob.engine.plan.ledger import Shape
from mapdoctor.injob.engine.plan.messages import Activity
from mapdoctor.injob.engine.store.journal import SOMETIMES_NONE, UnsplittableError
from mapdoctor.injob.engine.store.results import Calls
from mapdoctor.injob.engine.worker import channel
from mapdoctor.injob.engine.worker.channel import ACTIVITY, OLDEST, ROW, TICKS, Slots

Loop = Callable[..., Iterator[Any]]  # stock's `_map_single`, or the same with heartbeats


class Collector:
    """What `_map_single` writes to. It only collects."""

    def __init__(self) -> None:
        self.settings: dict[str, Any] = {}
        self.finalized = False
        self.values: dict[str, list[Any]] = {method: [] for method in stock.WRITER_METHODS}
        self.keywords: dict[str, Any] = {}
        self.write = self.values["write"].append
        self.write_row = self.values["write_row"].append
        self.write_table = self.values["write_table"].append

    def open(self, settings: dict[str, Any]) -> "Collector":
        self.settings = settings
        return self

    def write_batch(self, batch: Any, **keywords: Any) -> None:
        self.values["write_batch"].append(batch)
        self.keywords = keywords

    def finalize(self) -> None:
        self.finalized = True

    def __enter__(self) -> "Collector":
        return self

    def __exit__(self, *error: object) -> None:
        pass


class RowRunner:
    """Calls the function on stretches of one shard. `slots` show which call is under way."""

    def __init__(
        self, job: stock.Job, shape: Shape, slots: Slots = None, loop: Loop | None = None, ticks: bool = False
    ) -> None:
        self.slots = channel.map_slots(None) if slots is None else slots
        self.shape = shape
        self.failed_rows: range | None = None
        self.raising_call: range | None = None  # if the last run ended because the function or decoding raised
        self.allows_mixed_results = True
        self._job, self._loop, self._ticks = job, loop or stock.map_single(), ticks
        self._arrow = stock.as_arrow(job)

    def inputs(self, rows: range, step: int) -> Iterator[Any]:
        return stock.inputs(self._arrow, rows, step if self._job["batched"] else None)

    def run(self, rows: range, step: int, tables: Iterator[Any], collector: Collector) -> Iterator[bool]:
        """Yields False now and then, and True after the last call, while the supervisor still sees a running task."""
        function = self._job["function"]
        results_were_none: set[bool] = set()
        if self.shape.is_async:
            function = self._tracked(function, rows, step, results_were_none)
        elif self._ticks:
            function = stock.wrap_predicate(function, self._ticking)
        job = stock.job_for(self._job, function, rows, step, tables)
        self.slots[ROW] = self.slots[OLDEST] = rows.start
        collector.finalized, self.failed_rows, self.raising_call = False, None, None
        with stock.writer_replaced(job, collector.open), contextlib.closing(self._loop(**job)) as items:  # type: ignore[type-var]
            try:
                for _, done, _ in items:
                    if done or collector.finalized:  # what follows would load the file that we did not write
                        break
                    yield False
            except Exception as error:
                if not self.allows_mixed_results and (len(results_were_none) > 1 or stock.lacked_a_writer(error)):
                    raise UnsplittableError(SOMETIMES_NONE) from None
                place = stock.raising_call(error) if self.slots[ACTIVITY] == Activity.CALLING else None
                if place is not None and not _follows_an_interrupt(error):
                    self.raising_call = rows[place : place + step]
                    if self.shape.is_async:  # several calls may have raised, and this exception is of only one
                        self.failed_rows = self.raising_call
                if self.slots[ACTIVITY] == Activity.CALLING and self.failed_rows is None:
                    inside, first = stock.filtered_row(error), self.slots[ROW]
                    batch = range(first, min(first + step, rows.stop))
                    self.failed_rows = batch if inside is None else batch[inside : inside + 1]
                raise
            if len(results_were_none) > 1 and not self.allows_mixed_results:
                raise UnsplittableError(SOMETIMES_NONE)
            yield True

    def _ticking(self, predicate: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            self.slots[TICKS] += 1
            return predicate(*args, **kwargs)

        return call

    def _tracked(self, function: Any, rows: range, step: int, results_were_none: set[bool]) -> Any:
        """Rows are handed out ahead of an async function, so only it can tell which call is late or has raised."""
        starts, under_way = iter(rows[::step]), dict[int, None]()

        async def call(*args: Any, **kwargs: Any) -> Any:
            row = next(starts)
            under_way[row] = None
            try:
                result = await function(*args, **kwargs)
            except Exception:
                self.failed_rows = self.failed_rows or range(row, min(row + step, rows.stop))
                raise
            del under_way[row]
            self.slots[OLDEST] = next(iter(under_way), self.slots[ROW])
            results_were_none.add(result is None)
            return result

        return call


def _follows_an_interrupt(error: BaseException | None) -> bool:
    """Code that cleans up after Ctrl-C may raise an exception of its own."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, KeyboardInterrupt):
            return True
        seen.add(id(error))
        error = error.__context__
    return False


def run_rows(runner: RowRunner, rows: range, step: int | None = None) -> Calls:
    """The function's results for these rows, as stock would hand them to its writer. By default in one call."""
    step, collector = step or len(rows), Collector()
    for _ in runner.run(rows, step, runner.inputs(rows, step), collector):
        pass
    method = next((method for method, values in collector.values.items() if values), "nothing")
    return Calls(collector.settings, method, collector.values.get(method, []), collector.keywords)


def stretches(rows: range, dropped: tuple[int, ...]) -> Iterator[range]:
    """The rows, less the dropped ones."""
    start = rows.start
    for stop in (*(row for row in dropped if row in rows), rows.stop):
        if start < stop:
            yield range(start, stop)
        start = stop + 1
