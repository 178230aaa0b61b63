"""Hooks around streaming maps and filters. Each pass over one is an operation with a single task."""

import atexit
import functools
import inspect
import itertools
import sys
import traceback
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from mapdoctor.injob.probe import captured, forks, measures, operations, state
from mapdoctor.injob.probe.operations import Operation
from mapdoctor.injob.probe.tasks import Task
from mapdoctor.injob.probe.tracebacks import hide_own_frames, own_frames_hidden
from mapdoctor.wire import events
from mapdoctor.wire.enums import OperationKind
from mapdoctor.wire.frames import Frame
from mapdoctor.wire.heartbeat import ASIDE, YIELDED
from mapdoctor.wire.unmocked import os

_MOST_OPEN = 64  # passes that are watched at once, since each heartbeat takes one of the job's descriptors
_MOST_CONSUMER_FRAMES = 40
# Where each function was handed to `map`. Iterables are copied freely, but keep their function.
_declared: "weakref.WeakKeyDictionary[Any, list[Frame]]" = weakref.WeakKeyDictionary()
_open: dict[Task, Operation] = {}  # the passes that have not ended. They hold nothing of the job's


def install(probe: state.Probe, datasets: Any) -> None:
    module = datasets.iterable_dataset
    for iterable in (module.MappedExamplesIterable, module.FilteredExamplesIterable):
        for name in ("_iter", "_iter_arrow"):
            # Newer filters inherit the map's loop, and only pass its output on.
            if iterable is module.MappedExamplesIterable or not issubclass(iterable, module.MappedExamplesIterable):
                probe.patches.wrap(iterable, name, functools.partial(_streamed, probe))
    for name in ("map", "filter"):
        probe.patches.wrap(module.IterableDataset, name, functools.partial(_noting_call, probe))


def _noting_call(probe: state.Probe, original: Any) -> Any:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        function = args[1] if len(args) > 1 else kwargs.get("function")
        if inspect.isfunction(function) or isinstance(function, functools.partial):
            with probe.guard():
                _declared[function] = operations.user_callers(probe)
        with own_frames_hidden:
            return original(*args, **kwargs)

    return wrapper


def _streamed(probe: state.Probe, original: Any) -> Any:
    def wrapper(iterable: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        watched = None
        if state.active is probe:
            with probe.guard():
                watched = _watch(probe, iterable)
        if watched is None:
            with own_frames_hidden:
                yield from original(iterable, *args, **kwargs)
            return
        operation, task, view = watched
        if operation.replay:
            from mapdoctor.injob.replay import investigation, subjects

            def run_with(function: Any) -> Iterator[Any]:
                view.function = function
                return iter(original(view, *args, **kwargs))

            investigation.run(operation, functools.partial(subjects.StreamSubject, iterable, run_with))
        slots = task.slots
        task.start()
        _open[task] = operation
        try:
            for item in original(view, *args, **kwargs):
                slots[ASIDE] = YIELDED  # the consumer's time is not the map's
                yield item
                slots[ASIDE] = 0.0
        except BaseException as error:
            hide_own_frames()
            if not sys.is_finalizing():
                _end(task, None if isinstance(error, GeneratorExit) else error)
            raise
        _end(task, None)

    return wrapper


def _end(task: Task, error: BaseException | None) -> None:
    if operation := _open.pop(task, None):
        task.end(error)
        operation.end(error)


def _end_half_read() -> None:
    """Also a pass that is in the middle of a row: at exit, Python freezes the daemon thread that reads it."""
    for task in list(_open):
        _end(task, None)


@functools.cache
def _end_half_read_at_exit(pid: int) -> None:
    """Once in each process. A forked worker skips `atexit`, but runs the finalizers of the package that started it."""
    atexit.register(_end_half_read)
    for package in ("multiprocessing", "multiprocess"):
        if util := sys.modules.get(f"{package}.util"):
            util.Finalize(None, _end_half_read, exitpriority=0)


def _watch(probe: state.Probe, iterable: Any) -> tuple[Operation, Task, Any] | None:
    function = getattr(iterable, "mask_function", iterable.function)
    inner = function.func if isinstance(function, functools.partial) else function
    if str(getattr(inner, "__module__", "")).startswith("datasets."):
        return None  # renaming a column and the like
    if len(_open) >= _MOST_OPEN:
        probe.mailbox.emit(events.Limitation(f"only {_MOST_OPEN} streams are watched at once, and more were open"))
        return None
    _end_half_read_at_exit(os.getpid())
    operation = Operation(probe, OperationKind.STREAM)
    if inspect.isfunction(function) or isinstance(function, functools.partial):
        operation.callers = _declared.get(function, operation.callers)
    operation.announce(
        function=captured.name_of(function),
        definition=captured.definition_of(function),
        batch_size=max(0, iterable.batch_size or 0) if iterable.batched else None,
        fixed_arguments=captured.fixed_arguments(function, iterable.fn_kwargs),
        skipped=_rows_skipped_later(iterable),
        is_async=inspect.iscoroutinefunction(function),
        sample=measures.order_digest(iterable),
        loader_worker=getattr(measures.loader_worker(), "id", None),
    )
    task = Task(probe, operation.operation_ref, step=0 if iterable.batched else 1)
    timed = task.timed(iterable.function, _batch_rows if iterable.batched else None)
    # A twin that shares all state but the function, so that the user's object pickles and hashes as before.
    view = object.__new__(_twin_class(iterable.__class__))
    view.__dict__ = iterable.__dict__
    view.function = timed
    return operation, task, view


def _rows_skipped_later(iterable: Any) -> int:
    """The steps that consume this pass are the callers of its first row. A `skip` may be among them."""
    module = sys.modules["datasets"].iterable_dataset
    for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe()), _MOST_CONSUMER_FRAMES):
        if frame.f_globals is not vars(module):
            continue
        step = forks.locals_of(frame).get("self")
        if isinstance(step, module.FilteredExamplesIterable):
            return 0  # Which rows are skipped then depends on the result of this pass.
        if isinstance(step, module.SkipExamplesIterable) and not isinstance(iterable, module.FilteredExamplesIterable):
            return max(0, int(step.n) - int((step._state_dict or {}).get("skipped", 0)))
    return 0


@functools.cache
def _twin_class(kind: type) -> Any:
    return type(kind.__name__, (kind,), {"__slots__": ("function",)})


def _batch_rows(batch: Any) -> int:
    column = next(iter(batch.values()), ()) if isinstance(batch, Mapping) else batch
    return len(column) if hasattr(column, "__len__") else 1
