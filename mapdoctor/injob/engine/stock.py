"""Everything that the engine knows of `datasets`' private names. They are found by feature, not by version.

A *job* is the keywords that `Dataset.map` made for one shard. Those that are not named here are passed on untouched.
"""

import contextlib
import copy
import functools
import inspect
import itertools
import operator
import os
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

import datasets
import pyarrow as pa
from datasets import arrow_dataset

from mapdoctor.injob.engine.plan.ledger import Shape
from mapdoctor.injob.probe.patches import Overlay, Patches
from mapdoctor.injob.usercode.walk import FUNCTION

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


def map_single() -> Any:
    return arrow_dataset.Dataset._map_single


def unwatched_loop() -> Any:
    return inspect.unwrap(arrow_dataset.Dataset._map_single)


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


def raising_call(error: BaseException) -> int | None:
    """The first row, counted from the loop's start, of the call whose function or decoding raised. None otherwise."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_globals is vars(arrow_dataset)]
    names = [frame.f_code.co_name for frame in frames]
    if "validate_function_output" in names or "prepare_outputs" in names:
        return None
    calls = (frame for frame, name in zip(frames, names) if "apply_function" in name)
    indices = next((frame.f_locals.get("indices") for frame in calls), None)
    return indices[0] if isinstance(indices, list) else indices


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
        **{str(name): value for name, value in (job["fn_kwargs"] or {}).items()},
        FUNCTION: function.args[0] if _is_filter(function) else function,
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


def arguments_of(job: Job) -> str:
    """A fingerprint that the user chose does not cover them."""
    settings = {name: value for name, value in job.items() if name not in ("shard", "function", "fn_kwargs")}
    shard, function = job["shard"], job["function"]
    of_filter = function.args[1:] if _is_filter(function) else ()
    return str((settings | {"cache_file_name": job_name(job)}, len(shard), shard.format["type"], of_filter))


def is_named_by_its_fingerprint(job: Job) -> bool:
    """Whether the cache file's name covers the function, as far as `datasets` looks into it."""
    return job_name(job).startswith(f"cache-{job['new_fingerprint'].partition('_')[0]}")


def run_calls_one_by_one() -> None:
    datasets.config.MAX_NUM_RUNNING_ASYNC_MAP_FUNCTIONS_IN_PARALLEL = 1


def keep_one_event_loop() -> None:
    """Each run of stock's loop would make its own, and a semaphore or a session stays bound to the first."""
    if module := getattr(arrow_dataset, "asyncio", None):
        arrow_dataset.asyncio = Overlay(module, new_event_loop=functools.cache(module.new_event_loop))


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


_collectors: dict[int, Callable[[dict[str, Any]], Any]] = {}  # by the id of a job's fingerprint


def hook_writer(patches: Patches) -> None:
    if not hasattr(arrow_dataset.ArrowWriter, "is_mapdoctors"):
        patches.set(arrow_dataset, "ArrowWriter", _writer_hook(arrow_dataset.ArrowWriter))


def _writer_hook(real: type) -> type:
    """Takes the place of `ArrowWriter`. Every map but the engine's own runs gets the real one."""

    def choose(_: type, *args: Any, **settings: Any) -> Any:
        if make := _collectors.get(id(settings.get("fingerprint"))):
            return make({name: value for name, value in settings.items() if name != "stream"})
        return real(*args, **settings)

    return type(real.__name__, (real,), {"__new__": choose, "is_mapdoctors": True})


@contextlib.contextmanager
def writer_replaced(job: Job, make: Callable[[dict[str, Any]], Any]) -> Iterator[None]:
    """`make` gets the settings of this job's writer."""
    hook_writer(Patches())  # for a worker that was not forked from the job
    _collectors[id(job["new_fingerprint"])] = make
    try:
        yield
    finally:
        _collectors.pop(id(job["new_fingerprint"]), None)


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


def holds_rows(writer: Any) -> bool:
    """Whether some rows wait for the rest of their write group."""
    return bool(writer.current_examples or writer.current_rows)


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


def own_fingerprint(fingerprint: str, deviations: list[int | str]) -> str:
    """For a result that is not stock's. A deviation is a dropped row, or a digest of rows that may differ."""
    rows, digests = (sorted(each for each in deviations if type(each) is kind) for kind in (int, str))
    return str(datasets.fingerprint.Hasher.hash((fingerprint, "without rows", rows, *digests)))


def first_examples(generate: Any, job: Job, count: int) -> list[Any]:
    """Of a builder's job, whose `generate` is bound to the builder."""
    owner = generate.__self__
    is_arrow = isinstance(owner, datasets.ArrowBasedBuilder)
    arguments = {name: copy.copy(each) if isinstance(each, list) else each for name, each in job["gen_kwargs"].items()}
    items = (owner._generate_tables if is_arrow else owner._generate_examples)(**arguments)
    return [each[1].slice(0, count).to_pylist() if is_arrow else each[1] for each in itertools.islice(items, count)]


def builders_objects(generate: Any, jobs: list[Job]) -> dict[str, Any]:
    owner = generate.__self__
    function = getattr(owner.config, "generator", None) or type(owner)
    if function is type(owner) and function.__module__.startswith("datasets."):
        return {FUNCTION: function}  # a packaged builder, which has none of the user's code
    own = {} if type(owner).__module__.startswith("datasets.") else vars(owner)
    return {FUNCTION: function, "the builder": own, "gen_kwargs": [job["gen_kwargs"] for job in jobs]}
