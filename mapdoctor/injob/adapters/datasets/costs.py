"""Hooks that time what `datasets` does around the user's function: gathering, decoding, encoding and writing."""

import sys
import time
from collections.abc import Iterator
from typing import Any

from mapdoctor.injob.adapters.datasets import storage
from mapdoctor.injob.probe import state
from mapdoctor.injob.probe.patches import Patches
from mapdoctor.injob.probe.tasks import here
from mapdoctor.wire.heartbeat import ASIDE, CALLS, DECODE_SECONDS, DECODING, DONE, ENTERED, WRITE_SECONDS, WRITING

_WRITES = ("write_batch", "write_table", "write_examples_on_file", "write_rows_on_file", "finalize")


def install(probe: state.Probe, datasets: Any) -> None:
    wrap, writers = probe.patches.wrap, datasets.arrow_writer
    for name in _WRITES:
        wrap(writers.ArrowWriter, name, _timed_write)
    wrap(writers.OptimizedTypedSequence, "__init__", _naming_column)
    wrap(writers.OptimizedTypedSequence, "__arrow_array__", _timed_encoding)
    wrap(datasets.formatting.formatting.LazyBatch, "format", _timed_decoding)


def with_row_costs(shard: Any, items: Iterator[Any]) -> Iterator[Any]:
    """Add the hooks that run on every row, but only where rows are dear enough not to notice."""
    patches, datasets = Patches(), sys.modules["datasets"]
    if probe := state.active:
        with probe.guard():
            if set(storage.column_kinds(shard._info.features).values()) - {"text", "other"}:
                patches.wrap(datasets.formatting.formatting.LazyRow, "format", _timed_decoding)
            if storage.has_mapping(shard):
                patches.wrap(datasets.arrow_dataset, "query_table", _timed_gathering)
    try:
        yield from items
    finally:
        patches.undo()


def _timed_write(original: Any) -> Any:
    def wrapper(writer: Any, *args: Any, **kwargs: Any) -> Any:
        task = here.task
        # A write inside a write is counted already, and one inside the function is the function's own.
        if task is None or task.slots[ASIDE] or (task.slots[ENTERED] and not task.is_async):
            return original(writer, *args, **kwargs)
        slots, started = task.slots, time.monotonic()
        task.between_calls()
        slots[ASIDE] = WRITING
        try:
            return original(writer, *args, **kwargs)
        finally:
            slots[WRITE_SECONDS] += time.monotonic() - started
            slots[ASIDE] = 0.0
            task.costs.written = getattr(writer, "_num_bytes", 0)
            if task.counts_writes:
                slots[CALLS], slots[DONE] = slots[CALLS] + 1, float(getattr(writer, "_num_examples", 0))
            task.send_costs()

    return wrapper


def _naming_column(original: Any) -> Any:
    def wrapper(sequence: Any, *args: Any, **kwargs: Any) -> None:
        original(sequence, *args, **kwargs)
        sequence._column_name = kwargs.get("col")

    return wrapper


def _timed_encoding(original: Any) -> Any:
    def wrapper(sequence: Any, *args: Any, **kwargs: Any) -> Any:
        task, column = here.task, getattr(sequence, "_column_name", None)
        if task is None or not isinstance(column, str) or task.slots[ASIDE] != WRITING:
            return original(sequence, *args, **kwargs)
        costs, started = task.costs, time.monotonic()
        if column not in costs.returned:
            costs.returned[column] = _type_of_values(getattr(sequence, "data", None))
            task.send_costs()
        try:
            return original(sequence, *args, **kwargs)
        finally:
            costs.encode[column] = costs.encode.get(column, 0.0) + time.monotonic() - started

    return wrapper


def _type_of_values(values: Any) -> str:
    """For example "list of list of float"."""
    names: list[str] = []
    while isinstance(values, list | tuple) and values and len(names) < 6:
        values = values[0]
        kind = type(values)
        names.append("PIL image" if kind.__module__.startswith("PIL.") else kind.__name__)
    return " of ".join(names) or type(values).__name__


def _timed_decoding(original: Any) -> Any:
    def wrapper(row: Any, column: Any) -> Any:
        task = here.task
        if task is None or task.slots[ASIDE] or not task.in_function:
            return original(row, column)
        slots, started = task.slots, time.monotonic()
        slots[ASIDE] = DECODING
        try:
            return original(row, column)
        finally:
            seconds = time.monotonic() - started
            slots[DECODE_SECONDS] += seconds
            slots[ASIDE] = 0.0
            task.costs.decode[column] = task.costs.decode.get(column, 0.0) + seconds

    return wrapper


def _timed_gathering(original: Any) -> Any:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        started = time.monotonic()
        table = original(*args, **kwargs)
        if (task := here.task) and not task.in_function:
            task.costs.gather += time.monotonic() - started
        return table

    return wrapper
