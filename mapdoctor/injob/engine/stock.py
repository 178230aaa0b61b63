"""Everything that `rebalance` knows of `datasets`' private names. They are found by feature, not by version.

A *job* is the keywords that `Dataset.map` made for one shard. Those that are not named here are passed on untouched.
"""

import contextlib
import copy
import functools
import inspect
import operator
import os
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

import datasets
import pyarrow as pa
from datasets import arrow_dataset, builder

from mapdoctor.injob.engine.ledger import Shape
from mapdoctor.injob.probe.patches import Patches

Job = dict[str, Any]
WRITER_METHODS = ("write", "write_row", "write_batch", "write_table")
_JOB_KEYS = ("shard", "function", "fn_kwargs", "batched", "batch_size", "cache_file_name", "new_fingerprint")
_MASKS = ("get_indices_from_mask_function", "async_get_indices_from_mask_function")
_STEPS_PER_FILTER_SHARD = 64


def missing_name() -> str | None:
    """The first thing that this version of `datasets` lacks, if any."""
    methods = (*WRITER_METHODS, "write_examples_on_file", "write_rows_on_file", "finalize")
    for name in ("iflatmap_unordered", "Dataset._map_single", *(f"ArrowWriter.{method}" for method in methods)):
        try:
            operator.attrgetter(name)(arrow_dataset)
        except AttributeError:
            return name
    writer = arrow_dataset.ArrowWriter(stream=pa.BufferOutputStream())
    single = inspect.unwrap(arrow_dataset.Dataset._map_single).__code__
    inner = [each for each in single.co_consts if isinstance(each, types.CodeType)]
    expected = (
        (("_schema", "_features", "pa_writer", "writer_batch_size"), vars(writer)),
        ((*_JOB_KEYS, "offset", "rank"), single.co_varnames),
        (("with_format", "ArrowWriter"), {name for code in (single, *inner) for name in code.co_names}),
        (("Pool",), {*vars(arrow_dataset), *dir(getattr(arrow_dataset, "mp", None))}),
    )
    return next((name for names, present in expected for name in names if name not in present), None)


class _Overlay:
    """A module with some names replaced, for one importer only."""

    def __init__(self, module: Any, **names: Any) -> None:
        vars(self).update(names, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def hook_pools(patches: Patches, pool: Callable[[Any], Any], flat_map: Callable[[Any], Any]) -> None:
    for module in (arrow_dataset, builder):
        if hasattr(module, "iflatmap_unordered"):
            patches.wrap(module, "iflatmap_unordered", flat_map)
            if hasattr(module, "Pool"):
                patches.set(module, "Pool", pool(module.Pool))
            elif hasattr(module, "mp"):
                patches.set(module, "mp", _Overlay(module.mp, Pool=pool(module.mp.Pool)))


def hook_unpooled(patches: Patches, notice: Callable[[], None]) -> None:
    def wrap(original: Any) -> Any:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            notice()
            return original(*args, **kwargs)

        return wrapper

    if hasattr(arrow_dataset.Dataset, "_map_single"):
        patches.wrap(arrow_dataset.Dataset, "_map_single", wrap)


def map_single() -> Any:
    return arrow_dataset.Dataset._map_single


def is_builders_job(function: Any) -> bool:
    return getattr(function, "__name__", "") == "_prepare_split_single"


def _is_filter(function: Any) -> bool:
    return isinstance(function, functools.partial) and getattr(function.func, "__name__", "") in _MASKS


def _is_row_filter(function: Any) -> bool:
    return _is_filter(function) and not function.args[1] and not inspect.iscoroutinefunction(function)


def wrap_predicate(function: Any, wrap: Callable[[Any], Any]) -> Any:
    """Wrap what a filter calls for each row of a batch. Other functions stay as they are."""
    if not _is_row_filter(function):
        return function
    return functools.partial(function.func, wrap(function.args[0]), *function.args[1:], **function.keywords)


def filtered_row(error: BaseException) -> int | None:
    """The row of the batch on which a filter's predicate raised."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_name == _MASKS[0])
    return next((frame.f_locals.get("i") for frame in frames), None)


def lacked_a_writer(error: BaseException) -> bool:
    """A function returned None for a range's first row, for which no writer is made, and a result for a later one."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return isinstance(error, AttributeError) and frames[-1].f_code.co_name == "_map_single"


def takes_rank(job: Job) -> bool:
    function = job["function"]
    return bool(function.args[3] if _is_filter(function) else job.get("with_rank"))


def user_objects(job: Job) -> dict[str, Any]:
    """All through which the user's code runs, by what to call it."""
    function = job["function"]
    return {
        "the function": function.args[0] if _is_filter(function) else function,
        **{f"`{name}`": value for name, value in (job["fn_kwargs"] or {}).items()},
        "the dataset's transform": job["shard"]._format_kwargs,
    }


def shape_of(index: int, job: Job) -> Shape:
    shard, function = job["shard"], job["function"]
    rows, merges = len(shard), False
    if job["batched"]:
        step = group = int(job["batch_size"]) if (job["batch_size"] or 0) > 0 else max(rows, 1)
        rows -= rows % step if job.get("drop_last_batch") else 0
        if _is_row_filter(function) and shard._format_type is None:  # a format may depend on the whole batch
            largest = min(max(1, rows // _STEPS_PER_FILTER_SHARD), group)
            step = largest if group >= rows else next(n for n in range(largest, 0, -1) if group % n == 0)
            group += -group % step
            merges = step != group
    else:
        features = shard.features if job.get("features") is None else job["features"]
        settings = {"features": features, "writer_batch_size": job.get("writer_batch_size")}
        size = arrow_dataset.ArrowWriter(stream=pa.BufferOutputStream(), **settings).writer_batch_size
        step, group = 1, max(1, int(size or rows))
    is_async = inspect.iscoroutinefunction(function)
    return Shape(index, job.get("rank") or 0, job.get("offset", 0), rows, step, group, is_async, merges)


def cache_file(job: Job) -> str | None:
    return None if job.get("keep_in_memory") else job["cache_file_name"]


def job_name(job: Job) -> str:
    return os.path.basename(job["cache_file_name"])


def identity(job: Job, dataset: Any) -> list[Any]:
    """The input and the arguments. A fingerprint that the user chose covers neither."""
    settings = {name: value for name, value in job.items() if name not in ("shard", "function", "fn_kwargs")}
    settings["cache_file_name"] = job_name(job)
    return [datasets.__version__, pa.__version__, dataset._fingerprint, len(job["shard"]), str(settings)]


def run_calls_one_by_one() -> None:
    datasets.config.MAX_NUM_RUNNING_ASYNC_MAP_FUNCTIONS_IN_PARALLEL = 1


def keep_one_event_loop() -> None:
    """Each run of stock's loop would make its own, and a semaphore or a session stays bound to the first."""
    if module := getattr(arrow_dataset, "asyncio", None):
        arrow_dataset.asyncio = _Overlay(module, new_event_loop=functools.cache(module.new_event_loop))


def as_arrow(job: Job) -> Any:
    return job["shard"].with_format("arrow")


def inputs(arrow_shard: Any, rows: range, batch_size: int | None) -> Iterator[Any]:
    """The Arrow tables that stock would make of these rows."""
    part = copy.copy(arrow_shard)  # `select` would hash, and copy the features
    name = "_data" if part._indices is None else "_indices"
    if len(rows) < len(part):
        setattr(part, name, getattr(part, name).slice(rows.start, len(rows)))
    return iter(part) if batch_size is None else part.iter(batch_size)


class _Stretch:
    """Stands in for a shard. `_map_single` reads its rows only through `with_format`, so it gets ours."""

    def __init__(self, shard: Any, rows: int, tables: Iterator[Any]) -> None:
        vars(self).update(vars(shard), _shard=shard, _tables=tables, num_rows=rows)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._shard, name)

    def __len__(self) -> int:
        return int(self.num_rows)

    def with_format(self, *args: Any, **kwargs: Any) -> "_Stretch":
        return self

    def iter(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        return self._tables

    __iter__ = iter


def job_for(job: Job, function: Any, rows: range, step: int, tables: Iterator[Any]) -> Job:
    """The keywords to map only these rows of a shard, and to write no file."""
    changed = {"batch_size": step, "drop_last_batch": False} if job["batched"] else {}
    shard, offset = _Stretch(job["shard"], len(rows), tables), job.get("offset", 0) + rows.start
    return {**job, **changed, "shard": shard, "function": function, "offset": offset, "cache_file_name": None}


@contextlib.contextmanager
def writer_replaced(job: Job, make: Callable[[dict[str, Any]], Any]) -> Iterator[None]:
    """`make` gets the settings of this job's writer. A map inside the user's function keeps its own."""

    def choose(_: type, *args: Any, **settings: Any) -> Any:
        if settings.get("fingerprint") is not job["new_fingerprint"]:
            return real(*args, **settings)
        return make({name: value for name, value in settings.items() if name != "stream"})

    real = arrow_dataset.ArrowWriter
    arrow_dataset.ArrowWriter = type(real.__name__, (real,), {"__new__": choose})
    try:
        yield
    finally:
        arrow_dataset.ArrowWriter = real


def new_writer(settings: dict[str, Any], stream: Any, header: tuple[Any, Any] | None) -> Any:
    """A writer that infers its types from its first write, or one that has already done so and found `header`."""
    writer = datasets.arrow_writer.ArrowWriter(stream=stream, **settings)
    if header:
        writer._schema, writer._features = header
        writer.pa_writer = pa.RecordBatchStreamWriter(stream, writer._schema)
    return writer


def flush(writer: Any) -> None:
    writer.write_rows_on_file()
    writer.write_examples_on_file()


def header_of(writer: Any) -> tuple[Any, Any] | None:
    """The schema and the features, once the writer has settled on them."""
    return None if writer._schema is None else (writer._schema, writer._features)


def expected_schema(writer: Any) -> pa.Schema:
    return writer.schema or pa.schema([])


def merge_masks(results: list[Any]) -> Any:
    return {"indices": [index for result in results for index in result["indices"]]}


def load_result(job: Job, features: Any, source: str | pa.Buffer) -> Any:
    shard = job["shard"]
    info = shard.info.copy()
    info.features = features
    if hasattr(info, "task_templates"):
        info.task_templates = None
    load = datasets.Dataset.from_file if isinstance(source, str) else datasets.Dataset.from_buffer
    return load(source, info=info, split=shard.split)


def own_fingerprint(fingerprint: str, dropped: list[int]) -> str:
    return str(datasets.fingerprint.Hasher.hash((fingerprint, "without rows", sorted(dropped))))


def mark_incomplete(dataset: Any, dropped: list[int]) -> None:
    dataset._fingerprint = own_fingerprint(dataset._fingerprint, dropped)
