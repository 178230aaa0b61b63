"""Chooses how to run a map or filter that has no pool. It must behave as if the job's own process had run it."""

import contextlib
import threading
import time
from collections.abc import Callable, Generator
from typing import Any

import multiprocess

from mapdoctor.injob.engine import mapping, stock
from mapdoctor.injob.engine.mapping import NeedsMainProcess, Place
from mapdoctor.injob.engine.unpooled.checkpointed import CheckpointedMap
from mapdoctor.injob.probe.operations import Operation
from mapdoctor.wire.enums import Action

Items = Generator[Any, None, None]  # as stock's loop yields them
_SHORT_SECONDS = 1.0  # a map that takes less has nothing to lose
_SHORT_RUNS = 3  # after this many in a row, a call is taken to be one of many small ones in a loop
_short_runs: dict[object, tuple[int, float]] = {}  # by call: how many there were, and their most seconds per row
_one_at_a_time = threading.Lock()  # what a function reads is watched for the whole process


def run(operation: Operation, job: stock.Job, plain: Callable[[], Items]) -> Items:
    """`plain` runs the shard as stock does."""
    options = operation.options
    stock.hook_writer(operation.probe.patches)
    if options.scheduler or mapping.needs_a_worker(options):
        why = yield from _in_one_worker(operation, job)
        if why is None:
            return
        remedy = "pass num_proc=2 or more, or --ignore-state NAME if the job does not need that change"
        if mapping.needs_a_worker(options):
            detail = f"{why}, so the map ran in the main process, where a row that hangs or crashes cannot be dropped"
            operation.note(Action.STOCK, detail=detail, remedy=remedy)
        elif why:
            operation.note(Action.KEPT_LOCAL, detail=f"{why}, and the map has no num_proc", remedy=remedy)
    if options.skip_errors:
        yield from mapping.run(operation, 1, [job], operation.may_resume, Place.MAIN_PROCESS)
        return
    shape, call = stock.shape_of(0, job), (operation.function, *operation.callers)
    count, pace = _short_runs.get(call, (0, 0.0))
    is_short = shape.rows <= shape.group or (count >= _SHORT_RUNS and pace * shape.rows < _SHORT_SECONDS)
    can_be_saved = stock.cache_file(job) and operation.may_resume and not is_short
    started = time.monotonic()
    if can_be_saved and _one_at_a_time.acquire(blocking=False):
        try:
            yield from CheckpointedMap(operation, job, shape).run(plain)
        finally:
            _one_at_a_time.release()
    else:
        yield from plain()
    if (seconds := time.monotonic() - started) >= _SHORT_SECONDS:
        _short_runs.pop(call, None)
    elif shape.rows > shape.group:
        _short_runs[call] = (count + 1, seconds / shape.rows)


def _in_one_worker(operation: Operation, job: stock.Job) -> Generator[Any, None, str | None]:
    """Returns why it could not be done. The job's variables are untouched then, so the map can start again."""
    if multiprocess.current_process().daemon:
        return "this process may not start a worker"
    shown = 0
    try:
        with contextlib.closing(mapping.run(operation, 1, [job], operation.may_resume, Place.ONE_WORKER)) as items:
            for item in items:
                shown += 0 if item[1] else item[2]
                yield item
    except NeedsMainProcess as error:
        why = str(error)
    else:
        return None
    yield job.get("rank"), False, -shown
    return why
