"""Takes over where `datasets` would start a pool. `map` itself is left alone, and with it fingerprints and caching."""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Iterator
from typing import Any

from mapdoctor.injob.engine import building, mapping, stock
from mapdoctor.injob.probe import operations
from mapdoctor.injob.probe.operations import Operation
from mapdoctor.injob.probe.patches import Patches
from mapdoctor.wire import events
from mapdoctor.wire.enums import Action


class _Call(threading.local):
    """What passes between the user's call of map or filter and the pool inside it."""

    may_resume = True
    dropped: list[int] | None = None


_call = _Call()


def install(patches: Patches) -> None:
    if name := stock.missing_name():
        why = f"datasets {sys.modules['datasets'].__version__} has no {name}, so stock datasets ran the map"
        stock.hook_pools(patches, lambda real: real, functools.partial(_declining, why))
        return
    stock.hook_pools(patches, _deferring, _flat_map)
    stock.hook_unpooled(patches, _notice_unpooled)
    for method in ("map", "filter"):
        patches.wrap(sys.modules["datasets"].Dataset, method, _marking_dropped_rows)


def _rebalanced() -> Operation | None:
    operation = operations.current()
    wanted = operation and operation.options.rebalance and operation.kind in ("map", "filter", "build")
    return operation if wanted else None


def _leave_to_stock(operation: Operation, why: str, remedy: str) -> None:
    operation.mailbox.emit(events.Rebalanced(operation.id, Action.STOCK, detail=why, remedy=remedy))


def _declining(why: str, original: Any) -> Any:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if operation := _rebalanced():
            _leave_to_stock(operation, why, "upgrade mapdoctor")
        return original(*args, **kwargs)

    return wrapper


def _notice_unpooled() -> None:
    operation = _rebalanced()
    if operation and (operation.options.row_timeout or operation.options.on_bad_row == "skip"):
        why = "the map ran in the main process, where a bad row cannot be stopped or dropped"
        _leave_to_stock(operation, why, "pass num_proc=2 or more")


class _DeferredPool:
    """Starts no process, unless it turns out that the work is not ours."""

    def __init__(self, make: Any, size: int) -> None:
        self.size = size
        self.exits = contextlib.ExitStack()
        self._make = make
        self._real: Any = None

    def real(self) -> Any:
        self._real = self._real or self.exits.enter_context(self._make(self.size))
        return self._real

    def close(self) -> None:
        if self._real:
            self._real.close()

    def join(self) -> None:
        if self._real:
            self._real.join()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real(), name)

    def __enter__(self) -> "_DeferredPool":
        return self

    def __exit__(self, *error: Any) -> None:
        self.exits.__exit__(*error)


def _deferring(real: Any) -> Any:
    def make(*args: Any, **kwargs: Any) -> Any:
        is_plain = len(args) == 1 and not kwargs and hasattr(args[0], "__index__") and args[0] > 0
        return _DeferredPool(real, int(args[0])) if is_plain and _rebalanced() else real(*args, **kwargs)

    return make


def _flat_map(original: Any) -> Any:
    def wrapper(pool: Any, func: Any, *, kwargs_iterable: Any, **more: Any) -> Iterator[Any]:
        if not isinstance(pool, _DeferredPool):
            return original(pool, func, kwargs_iterable=kwargs_iterable, **more)
        operation, jobs = _rebalanced(), list(kwargs_iterable)
        if operation and jobs and not more and func is stock.map_single() and _call.dropped is not None:
            results = mapping.run(operation, pool.size, jobs, _call.may_resume, _call.dropped)
        elif operation and not more and stock.is_builders_job(func):
            results = building.run(operation, pool.size, func, jobs)
        else:
            if operation:
                _leave_to_stock(operation, "datasets used its pool in a way that mapdoctor does not know", "")
            results = original(pool.real(), func, kwargs_iterable=jobs, **more)
        pool.exits.callback(results.close)  # Ctrl-C may come while it is suspended
        return results

    return wrapper


def _marking_dropped_rows(original: Any) -> Any:
    signature = inspect.signature(original)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        outer = _call.dropped, _call.may_resume
        dropped = _call.dropped = []
        with contextlib.suppress(TypeError):  # stock raises its own
            _call.may_resume = signature.bind(*args, **kwargs).arguments.get("load_from_cache_file") is not False
        try:
            result = original(*args, **kwargs)
        finally:
            _call.dropped, _call.may_resume = outer
        if dropped:
            stock.mark_incomplete(result, dropped)
            if _call.dropped is not None:  # the filter that made this map
                _call.dropped += dropped
        return result

    return wrapper
