"""Hooks that time what `datasets` does around the user's function: gathering, decoding, encoding and writing."""

import functools
from typing import Any

from mapdoctor.injob.adapters.datasets import storage
from mapdoctor.injob.probe import state
from mapdoctor.injob.probe.tasks import Task, here
from mapdoctor.injob.probe.tracebacks import hide_own_frames
from mapdoctor.wire.heartbeat import ASIDE, CALLS, DECODE_SECONDS, DECODING, DONE, ENTERED, WRITE_SECONDS, WRITING
from mapdoctor.wire.unmocked import time

_WRITES = ("write_batch", "write_table", "write_examples_on_file", "write_rows_on_file", "finalize")


def install(probe: state.Probe, datasets: Any) -> None:
    wrap, writers = probe.patches.wrap, datasets.arrow_writer
    for name in _WRITES:
        wrap(writers.ArrowWriter, name, _timed_write)
    wrap(writers.OptimizedTypedSequence, "__init__", _naming_column)
    wrap(writers.OptimizedTypedSequence, "__arrow_array__", _timed_encoding)
    wrap(datasets.formatting.formatting.LazyBatch, "format", _timed_decoding)
    wrap(datasets.formatting.formatting.LazyRow, "format", functools.partial(_timed_decoding, is_per_row=True))
    wrap(datasets.arrow_dataset, "query_table", _timed_gathering)


def choose_row_costs(task: Task, shard: Any) -> None:
    """Each row is timed only where rows are dear enough not to notice."""
    task.times_rows = bool(set(storage.column_kinds(shard._info.features).values()) - {"text", "other"})
    task.times_gathering = storage.has_mapping(shard)


def _timed_write(original: Any) -> Any:
    clock = time.monotonic

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        task = here.task
        try:
            # A write inside a write is counted already, and one inside the function is the function's own.
            if task is None or (slots := task.slots)[ASIDE] or (slots[ENTERED] and not task.is_async) or not args:
                return original(*args, **kwargs)
            started = clock()
            task.between_calls()
            slots[ASIDE] = WRITING
            try:
                return original(*args, **kwargs)
            finally:
                now = clock()
                slots[WRITE_SECONDS] += now - started
                slots[ASIDE] = 0.0
                task.costs.written = getattr(args[0], "_num_bytes", 0)
                if task.counts_writes:
                    slots[CALLS], slots[DONE] = slots[CALLS] + 1, float(getattr(args[0], "_num_examples", 0))
                if now >= task.costs_due:
                    task.send_costs()
        except BaseException:
            hide_own_frames()
            raise

    return wrapper


def _naming_column(original: Any) -> Any:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
        try:
            original(self, *args, **kwargs)
        except BaseException:
            hide_own_frames()
            raise
        self._column_name = kwargs.get("col")

    return wrapper


def _timed_encoding(original: Any) -> Any:
    clock = time.monotonic

    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        task, column = here.task, getattr(self, "_column_name", None)
        try:
            if task is None or not isinstance(column, str) or task.slots[ASIDE] != WRITING:
                return original(self, *args, **kwargs)
            costs, started = task.costs, clock()
            if column not in costs.returned:
                costs.returned[column] = _type_of_values(getattr(self, "data", None))
                task.send_costs()
            try:
                return original(self, *args, **kwargs)
            finally:
                costs.encode[column] = costs.encode.get(column, 0.0) + clock() - started
        except BaseException:
            hide_own_frames()
            raise

    return wrapper


def _type_of_values(values: Any) -> str:
    """For example "list of list of float"."""
    names: list[str] = []
    while isinstance(values, list | tuple) and values and len(names) < 6:
        values = values[0]
        kind = type(values)
        names.append("PIL image" if kind.__module__.startswith("PIL.") else kind.__name__)
    return " of ".join(names) or type(values).__name__


def _timed_decoding(original: Any, is_per_row: bool = False) -> Any:
    clock = time.monotonic

    def wrapper(self: Any, key: Any) -> Any:
        task = here.task
        try:
            if task is None or (is_per_row and not task.times_rows) or task.slots[ASIDE] or not task.in_function:
                return original(self, key)
            slots, started = task.slots, clock()
            slots[ASIDE] = DECODING
            try:
                return original(self, key)
            finally:
                seconds, decode = clock() - started, task.costs.decode
                slots[DECODE_SECONDS] += seconds
                slots[ASIDE] = 0.0
                decode[key] = decode.get(key, 0.0) + seconds
        except BaseException:
            hide_own_frames()
            raise

    return wrapper


def _timed_gathering(original: Any) -> Any:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        task = here.task
        try:
            if task is None or not task.times_gathering or task.in_function:
                return original(*args, **kwargs)
            started = time.monotonic()
            table = original(*args, **kwargs)
            task.costs.gather += time.monotonic() - started
            return table
        except BaseException:
            hide_own_frames()
            raise

    return wrapper
