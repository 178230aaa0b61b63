"""Finds the one row that shows the fault, prints it, and hands it to the debugger or a folder."""

import contextlib
import functools
import os
import pdb
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from types import FrameType
from typing import TYPE_CHECKING, NoReturn

from mapdoctor.injob.probe.libraries import is_user_file
from mapdoctor.injob.probe.operations import Operation
from mapdoctor.injob.replay import display, trials
from mapdoctor.injob.replay.trials import Ending, Fault, UnreadableStreamError
from mapdoctor.wire import debug
from mapdoctor.wire.enums import OperationKind
from mapdoctor.wire.errors import MapdoctorError
from mapdoctor.wire.replay import FAILED, INTERRUPTED, PASSED, Replayed, Target

if TYPE_CHECKING:  # It imports datasets, which a DataLoader's job may not have.
    from mapdoctor.injob.replay.subjects import Subject

Attempt = Callable[[Sequence[range]], Fault | None]
_CANNOT_REPLAY = 2
_MOST_OTHER_FAULTS = 3


def run(operation: Operation, make_subject: Callable[[Target], "Subject"]) -> NoReturn:
    """No exception may reach the script, which could catch it and go on."""
    replay, site = operation.replay, operation.site
    assert replay
    target = replay.target
    try:
        if target.pdb and replay.is_in_loader:  # multiprocessing has replaced the standard input
            sys.stdin = os.fdopen(0, closefd=False)
        print(f"replaying {target.name}" + (f" at {site.place}" if site else ""), flush=True)
        try:
            result = _investigate(target, make_subject(target))
        except UnreadableStreamError as unreadable:
            result = _show_unreadable(target, unreadable)
    except MapdoctorError as error:
        result = Replayed(_CANNOT_REPLAY, message=error.message, remedy=error.remedy)
    except KeyboardInterrupt:
        result = Replayed(INTERRUPTED)
    except Exception as error:  # such as a call whose arguments datasets refuses
        debug.log_error("replaying a call", error)
        result = Replayed(_CANNOT_REPLAY, message=f"cannot replay {target.name}: {display.error_text(error)}")
    replay.end(result)


def _show_unreadable(target: Target, unreadable: UnreadableStreamError) -> Replayed:
    """A stream decodes several rows at once, so the error does not say which of them is at fault."""
    error = unreadable.error
    lines = [f"after {unreadable.rows:,} rows, reading the stream raised {display.error_text(error)}"]
    lines += display.frame_lines(traceback.walk_tb(error.__traceback__))
    lines += ["nothing was saved, since the row could not be read"] * bool(target.save)
    print("\n".join(lines), flush=True)
    if target.pdb:
        pdb.post_mortem(error.__traceback__)
    return Replayed(FAILED)


def _investigate(target: Target, subject: "Subject") -> Replayed:
    isolated = trials.Isolated(subject.call, target.seconds, target.first_seconds)
    attempt = functools.partial(trials.in_process, subject.call) if target.has_raised else isolated.first_fault
    fault, remarks = narrowed(target, attempt)
    row = (fault.rows.start if len(fault.rows) == 1 else None) if fault else next(iter(target.rows), None)
    if fault and fault.ending is not Ending.RAISED and not fault.frames:
        isolated.locate(fault)
    lines = [] if row is None else display.row_lines(target.index_of(row), subject.origin(row), subject.content(row))
    if target.kind == OperationKind.STREAM and not target.indices:
        lines.append("rows are counted within this pass, since their index in the source is not known")
    if fault:
        lines += [f"on {_in_words(target, fault.rows)}, the call {fault.what}", *fault.frames, *remarks]
    else:
        lines += _passed(target)
    print("\n".join(lines), flush=True)
    if target.save:
        _save(target, subject, row, target.save)
    if fault and target.pdb:
        _debug(target, subject, fault)
    return Replayed(FAILED if fault else PASSED, target.index_of(row) if fault and row is not None else None)


def narrowed(target: Target, attempt: Attempt) -> tuple[Fault | None, list[str]]:
    """The fault on as few rows as show it, and what else was learned."""
    if fault := attempt([range(row, row + 1) for row in target.rows]):
        return fault, []
    batch = range(*target.batch) if target.batch else range(0)
    if len(batch) < 2 or (whole := attempt([batch])) is None:
        return None, []
    start = batch.start
    for _ in range(_MOST_OTHER_FAULTS):  # a function may refuse a batch of one, with another error
        single = attempt([range(row, row + 1) for row in range(start, batch.stop)])
        if single is None:
            return whole, ["each of these rows passes alone, so the fault needs the whole batch"]
        if single.is_like(whole):
            # A fault on the first row that was tried may be one that any row shows.
            next_row = [range(start + 1, start + 2)] if single.rows.start == start < batch.stop - 1 else []
            if (also := attempt(next_row)) and also.is_like(whole):
                return single, [f"so does row {target.index_of(start + 1)}, so the fault may not lie in the rows"]
            return single, []
        start = single.rows.stop
    return whole, ["these rows fail in another way alone, so the batch cannot be narrowed"]


def _in_words(target: Target, rows: range) -> str:
    if target.kind == OperationKind.LOADER and len(rows) > 1:
        return f"the batch of rows {', '.join(str(target.index_of(row)) for row in rows)}"
    first, last = target.index_of(rows.start), target.index_of(rows.stop - 1)
    return f"row {first}" if len(rows) == 1 else f"rows {first} to {last}"


def _passed(target: Target) -> list[str]:
    rows = " and ".join(f"row {target.index_of(row)}" for row in target.rows) or _in_words(
        target, range(*target.batch or (0, 0))
    )
    is_edited = _is_edited(target.ran_at)
    if is_edited:
        return [f"the call passes now on {rows}"]
    needs = "the workers' fork, " * target.was_pooled + "the rows before it"
    condition = "Your code is unchanged, so" if is_edited is False else "If your code is unchanged,"
    return [f"the call passes on {rows}", f"{condition} the fault needs {needs}, or something outside the job."]


def _is_edited(since: float | None) -> bool | None:
    if since is None:
        return None
    # An entry may be None, and a lazy module may import something if it is asked for an attribute.
    modules = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
    files = [file for variables in modules if isinstance(file := variables.get("__file__"), str)]
    return any(os.path.isfile(file) and os.path.getmtime(file) > since for file in filter(is_user_file, files))


def _save(target: Target, subject: "Subject", row: int | None, folder: str) -> None:
    if row is None:
        print("nothing was saved, since no single row is at fault; name one with --row N", flush=True)
        return
    try:
        subject.as_dataset(row).save_to_disk(folder)
    except OSError as error:
        raise MapdoctorError(f"cannot save the row in {folder}: {error.strerror or error}") from None
    print(f"saved row {target.index_of(row)}; open it with datasets.load_from_disk({folder!r})", flush=True)


class _Stopped(BaseException):
    pass


def _debug(target: Target, subject: "Subject", fault: Fault) -> None:
    """The call is made again in this process, which has the terminal. Leaving the debugger ends it."""

    def stop(frame: FrameType | None) -> None:
        frames = [each for each, _ in display.running_frames(frame)]
        debugger = pdb.Pdb()
        debugger.reset()
        debugger.interaction(next(filter(display.is_users, reversed(frames)), frame), None)
        raise _Stopped

    with contextlib.ExitStack() as undo, contextlib.suppress(_Stopped):
        if fault.ending is Ending.HUNG and fault.step is None and threading.current_thread() is threading.main_thread():
            undo.callback(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, lambda _, frame: stop(frame)))
            undo.callback(signal.setitimer, signal.ITIMER_REAL, 0)
            signal.setitimer(signal.ITIMER_REAL, target.seconds + target.first_seconds)
        elif fault.ending is not Ending.RAISED:
            if fault.step is None:
                print("the debugger cannot stop there, since none of your lines leads to it", flush=True)
                return
            undo.callback(sys.settrace, sys.gettrace())
            trials.at_step(fault.step, stop)
        raised = fault if fault.error else trials.in_process(subject.call, [fault.rows])
        undo.close()
        if raised and raised.error:
            pdb.post_mortem(raised.error.__traceback__)
