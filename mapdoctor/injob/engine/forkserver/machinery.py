"""Objects that belong to one process. Those that hold no data are made anew, as they were before their first use."""

import asyncio
import concurrent.futures
import functools
import io
import mmap
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

from mapdoctor.injob.engine.reach import CACHED_FUNCTION, LOCKS, is_users, lineage

_NATIVE = {"ctypes.CDLL", "_ctypes.Array", "_ctypes.Structure", "_ctypes.Union", "_ctypes._Pointer", "ctypes.c_void_p"}
_NATIVE |= {"_ctypes.CFuncPtr", "_ctypes.PyCFuncPtr"}
_THREAD_POOLS = ("multiprocessing.pool.ThreadPool", "multiprocess.pool.ThreadPool")


class Native(Exception):
    """Only the code that made this object can make it again."""


class Unfaithful(Exception):
    """This object is data that another process cannot have. The argument says what it is."""


def is_native(value: Any) -> bool:
    return not _NATIVE.isdisjoint(lineage(type(value)))


def reduce(value: Any, note: Callable[[str], None]) -> Any:
    """How to pickle a piece of machinery, or NotImplemented for anything else."""
    kind = type(value)
    family = lineage(kind)
    if kind in LOCKS:
        note("locks were made anew, unlocked")
        return _from_threading, (LOCKS[kind],)
    if kind is threading.Condition:
        return kind, (value._lock,)
    if kind is threading.Semaphore or kind is threading.BoundedSemaphore:
        note("semaphores were made anew")
        return kind, (getattr(value, "_initial_value", None) or max(1, value._value),)
    if isinstance(value, threading.local):
        return _local, (kind,), dict(value.__dict__), None, None, _update
    if isinstance(value, threading.Thread):
        note(f'the thread "{value.name}" was left behind')
        return threading.Thread, (None, None, value.name)
    if kind is concurrent.futures.ThreadPoolExecutor and hasattr(value, "_initializer"):
        note("thread pools were made anew")
        return kind, (value._max_workers, value._thread_name_prefix, value._initializer, value._initargs)
    if not family.isdisjoint(_THREAD_POOLS):
        note("thread pools were made anew")
        return kind, (value._processes, value._initializer, value._initargs)
    if isinstance(value, asyncio.AbstractEventLoop):
        note("event loops were made anew")
        return _loop, (value.is_running() and getattr(value, "_thread_id", None) != threading.get_ident(),)
    if kind is CACHED_FUNCTION and is_users(getattr(value.__wrapped__, "__globals__", {})):
        return _cached, (value.__wrapped__, value.cache_parameters())
    if "tqdm.std.tqdm" in family:
        note("progress bars were left behind")
        return _silent_bar, ()
    for name in ("stdout", "stderr", "__stdout__", "__stderr__"):
        if value is getattr(sys, name):
            return _stream, (name,)
    if isinstance(value, io.IOBase | mmap.mmap) and kind not in (io.StringIO, io.BytesIO):
        raise Unfaithful("an open file")
    if kind in (types.GeneratorType, types.CoroutineType):
        raise Unfaithful("a generator that is under way")
    if is_native(value):
        raise Native
    return NotImplemented


def _from_threading(name: str) -> Any:
    return getattr(threading, name)()


def _local(kind: Any) -> Any:
    return kind.__new__(kind)


def _update(target: Any, attributes: dict[str, Any]) -> None:
    target.__dict__.update(attributes)


def _loop(in_background: bool) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    if in_background:
        threading.Thread(target=loop.run_forever, name="event loop", daemon=True).start()
    return loop


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _silent_bar() -> Any:
    return sys.modules["tqdm"].tqdm(disable=True)


def _stream(name: str) -> Any:
    return getattr(sys, name)
