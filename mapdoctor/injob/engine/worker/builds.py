"""Does a builder's tasks."""

import contextlib
import errno
import time
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any

from mapdoctor.injob.engine import stock, stock_builders
from mapdoctor.injob.engine.plan.builds import Build, Progress, ReadFiles, WriteJob
from mapdoctor.injob.engine.plan.messages import Activity, Reply
from mapdoctor.injob.engine.stock_builders import FileReader, Item, Origin
from mapdoctor.injob.engine.store import build_items, build_sources
from mapdoctor.injob.engine.store.builds import SpoolReader, SpoolWriter
from mapdoctor.injob.engine.store.journal import UnsplittableError
from mapdoctor.injob.engine.worker.channel import ACTIVITY, STOP, Slots
from mapdoctor.injob.engine.worker.tracker import Tracker
from mapdoctor.injob.probe import state, tasks
from mapdoctor.injob.usercode import identity, inputs
from mapdoctor.wire.heartbeat import CALLS

if TYPE_CHECKING:
    from mapdoctor.injob.engine.worker.tasks import WorkerConfig

DISK_FULL = "the disk is full"
_SAMPLED_EXAMPLES = 3
_PROGRESS_SECONDS = 0.05


def perform(
    task: Build,
    code: dict[str, Any],
    config: "WorkerConfig",
    slots: Slots,
    send: Callable[[Reply], None],
    track: Callable[[], Tracker],
) -> Generator[None, None, Any]:
    generate, job = code["generate"], code["jobs"][task.index]
    if task.sample:
        tracker = track()
        slots[ACTIVITY] = Activity.CALLING
        examples = stock.first_examples(generate, job, _SAMPLED_EXAMPLES)
        tracker.look()
        return [identity.of_fields(example) for example in examples]
    slots[ACTIVITY] = Activity.WRITING if isinstance(task, WriteJob) else Activity.CALLING
    if not isinstance(task, ReadFiles | WriteJob):
        steps = _totalled(tasks.Assigned(config.operation, generate)(**job))
    else:
        steps = _watched(task, generate.__self__, job, config, slots)
    result = None
    for step in steps:
        if step[1]:
            result = step
            continue
        if isinstance(step[2], Progress):
            send(step[2])
        yield
    return result


def _totalled(steps: Iterator[Any]) -> Iterator[Any]:
    rows = 0
    for job, is_done, content in steps:
        rows += 0 if is_done else content
        yield job, is_done, content if is_done else Progress(rows)


def _watched(
    task: ReadFiles | WriteJob, builder: Any, job: stock.Job, config: "WorkerConfig", slots: Slots
) -> Iterator[Any]:
    """Steps like those of stock's loop, with a heartbeat. Rows count when they are read, and not again when written."""
    assert state.active is not None
    try:
        if isinstance(task, ReadFiles):
            step = 0 if stock_builders.makes_tables(builder) else 1
            watch = tasks.Task(state.active, config.operation, shard=task.index, step=step, inputs=list(task.sizes))
            yield from watch.run(_read(task, builder, job, slots, watch))
        else:
            watch = tasks.Task(state.active, config.operation, shard=task.index, step=0)
            yield from watch.run(stock_builders.write_job(builder, job, _replayed(task, builder, watch)))
    except Exception as error:
        causes = (error, error.__cause__)
        if any(isinstance(each, OSError) and each.errno in (errno.ENOSPC, errno.EDQUOT) for each in causes):
            raise UnsplittableError(DISK_FULL) from error
        raise


def _read(task: ReadFiles, builder: Any, job: stock.Job, slots: Slots, watch: tasks.Task) -> Iterator[Any]:
    tables, is_packaged = stock_builders.makes_tables(builder), stock_builders.origin_of(builder) is Origin.PACKAGED
    with contextlib.ExitStack() as stack:
        spool = stack.enter_context(contextlib.closing(SpoolWriter(task.folder)))
        other_inputs = None if is_packaged else stack.enter_context(contextlib.closing(_OtherInputs(job)))
        for file, signature in zip(task.files, task.signatures):
            if 0 < slots[STOP] <= file:  # another worker has taken the rest
                break
            reader = FileReader(builder, job, file, is_packaged)
            encoder = build_items.TableEncoder(spool.add) if tables else build_items.ExampleEncoder(spool.add)
            rows, due = 0, time.monotonic() + _PROGRESS_SECONDS
            for pair in watch.generated(reader.pairs(), tables):
                rows += encoder.add(reader.item(pair))
                if time.monotonic() >= due:
                    yield task.index, False, Progress(rows, file)
                    due = time.monotonic() + _PROGRESS_SECONDS
            encoder.flush()
            saved = spool.commit(signature, rows, reader.carried, other_inputs.take() if other_inputs else b"")
            yield task.index, False, Progress(rows, file, saved)
    yield task.index, True, None


class _OtherInputs:
    """What the user's code reads: the files that Python opens, and those that its shared arguments name."""

    def __init__(self, job: stock.Job) -> None:
        paths = build_sources.paths_in(stock_builders.shared_arguments(job))
        self._named = list(filter(None, map(build_sources.source_at, paths)))
        self._watch = inputs.InputWatch()

    def take(self) -> bytes:
        for source in self._named:
            if build_sources.source_at(source.path) == source:  # one that has just changed is an output, such as a log
                self._watch.add(inputs.FILE, source.path)
        return self._watch.take()

    def close(self) -> None:
        self._watch.close()


def _replayed(task: WriteJob, builder: Any, watch: tasks.Task) -> Iterator[Iterator[Item]]:
    spool, tables = SpoolReader(task.folder), stock_builders.makes_tables(builder)

    def items(blocks: Iterator[build_items.Block]) -> Iterator[Item]:
        for block in blocks:
            yield from build_items.decoded(block, tables)
            watch.slots[CALLS] += 1.0

    return (items(spool.blocks(saved)) for saved in task.saved)
