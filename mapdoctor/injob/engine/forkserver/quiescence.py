"""Waits for the job's other threads to finish what they are changing, so that no half-made data is carried over.

Such a thread is often the very reason for leaving fork: it held a lock, or was importing a module.
"""

import contextlib
import dis
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from mapdoctor.injob.engine.forkserver.settings import MUTATORS
from mapdoctor.injob.engine.reach import Reach, user_modules
from mapdoctor.injob.probe.forks import named_values
from mapdoctor.injob.probe.libraries import is_user_file
from mapdoctor.wire.errors import MapdoctorError

_WHILE_UNCHANGED, _WHILE_CHANGING = 5.0, 60.0  # seconds to wait
_STORES = ("STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")


def _frames(innermost: FrameType) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(innermost)]


def _refusal(what: str) -> MapdoctorError:
    return MapdoctorError(
        f"the function's data cannot be carried to the fork server: after {_WHILE_CHANGING:.0f} s, {what}",
        "let that thread finish before calling map",
    )


def await_imports() -> None:
    own = [frame.f_globals for frame in _frames(sys._getframe())]
    deadline = time.monotonic() + _WHILE_CHANGING
    for name, module in user_modules().items():
        while getattr(module.__spec__, "_initializing", False) and not any(vars(module) is each for each in own):
            if time.monotonic() > deadline:
                raise _refusal(f"another thread is still importing `{name}`")
            time.sleep(0.01)


@contextlib.contextmanager
def locks_taken(reach: Reach, note: Callable[[str], None]) -> Iterator[None]:
    """Take each lock that the function shares with another thread's present code."""
    # The user's own way to pickle an object may take its lock too.
    may_keep = not any(code.co_name in ("__getstate__", "__reduce__") for code in reach.codes)
    with contextlib.ExitStack() as taken:
        for lock in reach.locks:
            if _take(lock, note):
                taken.callback(lock.release) if may_keep else lock.release()
        yield


def _take(lock: Any, note: Callable[[str], None]) -> bool:
    started = time.monotonic()
    while users := _users_of(lock):
        if lock.acquire(timeout=0.05):
            return True
        waited = time.monotonic() - started
        if changing := [name for name, frames in users.items() if _has_changed_data(frames)]:
            if waited > _WHILE_CHANGING:
                raise _refusal(f'thread "{changing[0]}" is still changing it under a lock')
        elif waited > _WHILE_UNCHANGED or all(map(_is_parked, users.values())):
            note(f'thread "{next(iter(users))}" still held its lock, so the data was copied as it was before that')
            break
    return False


def _users_of(lock: Any) -> dict[str, list[FrameType]]:
    """By thread, its frames from the innermost out to the one that names the lock."""
    innermost = sys._current_frames()
    found: dict[str, list[FrameType]] = {}
    for thread in threading.enumerate():
        if thread is not threading.current_thread() and thread.ident in innermost:
            frames = _frames(innermost[thread.ident])
            naming = [n for n, frame in enumerate(frames) if any(value is lock for _, value in named_values(frame))]
            found |= {thread.name: frames[: naming[-1] + 1]} if naming else {}
    return found


def _is_parked(frames: list[FrameType]) -> bool:
    """In a wait with no timeout, most likely for the map to end."""
    return frames[0].f_code is threading.Condition.wait.__code__ and frames[0].f_locals.get("timeout") is None


def _has_changed_data(frames: list[FrameType]) -> bool:
    """Whether the code between taking the lock and the present instruction stores or alters anything."""
    for frame in (each for each in frames if is_user_file(each.f_code.co_filename)):
        passed = [each for each in dis.get_instructions(frame.f_code) if each.offset <= frame.f_lasti]
        entries = [n for n, each in enumerate(passed) if each.opname.endswith("_WITH") or each.argval == "acquire"]
        since = passed[entries[0] :] if frame is frames[-1] and entries else passed
        if any(each.opname in _STORES or (each.opcode in dis.hasname and each.argval in MUTATORS) for each in since):
            return True
    return False
