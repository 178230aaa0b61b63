"""Hooks around the per-shard generators, which run in a worker or, without a pool, in the parent.

The user's function is wrapped only here, after the fingerprint is made.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from mapdoctor.injob.adapters.datasets import costs, storage
from mapdoctor.injob.probe import operations, state, tasks
from mapdoctor.injob.probe.tasks import Task
from mapdoctor.wire.enums import Action

Begin = Callable[..., Task]


def install(probe: state.Probe, datasets: Any) -> None:
    wrap = probe.patches.wrap
    wrap(datasets.Dataset, "_map_single", functools.partial(_shard, probe, _map_shard))
    wrap(datasets.Dataset, "_save_to_disk_single", functools.partial(_shard, probe, _save_shard))
    for builder in (datasets.GeneratorBasedBuilder, datasets.ArrowBasedBuilder):
        wrap(builder, "_prepare_split_single", functools.partial(_shard, probe, _build_shard))


def _shard(probe: state.Probe, watch: Callable[..., Iterator[Any]], original: Any) -> Any:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        assignment, operation = tasks.here.assignment, operations.current()
        owner = assignment or operation
        if owner and state.active is probe:

            def begin(shard: int | None, **details: Any) -> Task:
                if assignment and assignment.shard is not None:
                    shard = assignment.shard
                return Task(probe, owner.operation_ref, shard=shard or 0, **details)

            with probe.guard():
                if operation and not assignment:
                    operation.begin()
                    _notice_unpooled(operation)
                return watch(begin, original, *args, **kwargs)
        return original(*args, **kwargs)

    return wrapper


def _notice_unpooled(operation: operations.Operation) -> None:
    options = operation.options
    if operation.wants_engine and operation.kind.is_transform and (options.row_timeout or options.on_bad_row == "skip"):
        why = "the map ran in the main process, where a bad row cannot be stopped or dropped"
        operation.note(Action.STOCK, detail=why, remedy="pass num_proc=2 or more")


def _map_shard(begin: Begin, original: Any, **kwargs: Any) -> Iterator[Any]:
    shard, function = kwargs["shard"], kwargs["function"]
    rows, step = len(shard), 1
    if kwargs.get("batched"):
        step = int(kwargs["batch_size"]) if (kwargs.get("batch_size") or 0) > 0 else rows
        rows -= rows % step if kwargs.get("drop_last_batch") else 0
    is_row_filter = (
        isinstance(function, functools.partial)
        and getattr(function.func, "__name__", "") == "get_indices_from_mask_function"
        and not function.args[1]
    )
    task = begin(kwargs.get("rank"), start=kwargs.get("offset", 0), rows=rows, step=1 if is_row_filter else step)
    if is_row_filter:
        predicate, *settings = function.args
        counted = task.counted(predicate, one_argument=not any(settings[:4]) and not kwargs.get("fn_kwargs"))
        masks = functools.partial(_on_plain_columns(function.func), counted, *settings, **function.keywords)
        kwargs["function"] = task.timed_batches(masks, count=False)
    else:
        more_arguments = any(map(kwargs.get, ("with_indices", "with_rank", "input_columns", "fn_kwargs")))
        kwargs["function"] = task.timed(function, is_plain=not more_arguments and storage.is_read_lazily(shard))
    return costs.with_row_costs(shard, task.run(original(**kwargs)))


def _on_plain_columns(masks: Any) -> Any:
    """A filter's loop reads every column of a lazy batch for each row. A dict is quicker, which pays for the count."""
    lazy = sys.modules["datasets"].formatting.formatting.LazyBatch

    def call(*args: Any, **kwargs: Any) -> Any:
        return masks(*(dict(each) if type(each) is lazy else each for each in args), **kwargs)

    return call


def _save_shard(begin: Begin, original: Any, **kwargs: Any) -> Iterator[Any]:
    task = begin(kwargs.get("job_id"), rows=len(kwargs["shard"]), step=0)
    task.counts_writes = True
    return costs.with_row_costs(kwargs["shard"], task.run(original(**kwargs)))


def _build_shard(begin: Begin, original: Any, builder: Any, **kwargs: Any) -> Iterator[Any]:
    tables = "ArrowBased" in original.__qualname__
    name = "_generate_tables" if tables else "_generate_examples"
    task = begin(kwargs.get("job_id"), step=0 if tables else 1, inputs=storage.input_files(kwargs["gen_kwargs"]))
    generate = getattr(builder, name)

    def watched(*args: Any, **gen_kwargs: Any) -> Any:
        del vars(builder)[name]  # at once, so that the builder pickles as before
        return task.generated(generate(*args, **gen_kwargs), tables)

    def run() -> Iterator[Any]:
        if inspect.ismethod(generate) and name not in vars(builder):
            vars(builder)[name] = watched
        yield from original(builder, **kwargs)

    return task.run(run())
