"""Deadlocks outside any task: in the job's main process, in a child that it waits for, or in a pool's initializer."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from mapdoctor.diagnoses import faults
from mapdoctor.diagnoses.analysis import locks, stacks, stalls
from mapdoctor.diagnoses.analysis.idle_pools import POOL_FILES
from mapdoctor.diagnoses.finding import Explanation, Finding
from mapdoctor.diagnoses.stall import Stall
from mapdoctor.record.observations import ProcessSnapshot, ThreadSnapshot
from mapdoctor.record.roles import own_frames, user_frame
from mapdoctor.record.run import Process, Run
from mapdoctor.wire.enums import Phase

EXPLANATIONS: dict[str, Explanation] = {}  # its kinds are those of `stuck_tasks`


def of_job(runs: Sequence[Run]) -> Iterator[Finding | Stall]:
    for run in runs:
        in_operation = {operation.process for operation in run.notable_operations.values() if not operation.succeeded}
        for process in list(run.processes.values()):
            snapshot = stacks.last_snapshot(process)
            if snapshot and stalls.is_plain_worker(run, process):
                yield from _deadlocked_between_items(run, process, snapshot)
            elif snapshot and not _has_operation_at(run, process, snapshot, in_operation):
                yield from _deadlocked_alone(run, process, snapshot)


def _has_operation_at(run: Run, process: Process, snapshot: ProcessSnapshot, unfinished: set[Process]) -> bool:
    if process.spawned and process.spawned.op:
        return True
    return (
        process in unfinished
        and any(
            snapshot in each.snapshots
            or any(snapshot in task.snapshots for task in each.tasks if task.last and task.last.phase != Phase.YIELDED)
            for each in run.notable_operations.values()
            if each.process is process and not each.kind.is_lazy
        )
    ) or any(snapshot in stalls.snapshots_in_stall(task) for task in run.tasks.values() if task.process is process)


def _proof(run: Run, process: Process, snapshot: ProcessSnapshot, subject_waits: str) -> Iterator[Finding | Stall]:
    if thread := stacks.thread_of(snapshot):
        cause = locks.explain(run, process, snapshot, thread)
        started_at = process.spawned.callers[-1] if process.spawned and process.spawned.callers else None
        where = user_frame(own_frames(thread.stack)) or started_at
        finding = faults.proved_wait(subject_waits, process.name, cause, where)
        if cause.fork_fault:
            finding = replace(finding, fix=f'start the workers with get_context("forkserver"), or {finding.fix}')
        yield finding
        if process.alive:
            yield Stall(process.pid, None, finding.kind, proved=True)


def _waits_for(run: Run, parent: Process, child: Process) -> bool:
    snapshot = stacks.last_snapshot(parent)
    main = stacks.thread_of(snapshot) if snapshot else None
    if not main or not main.wait:
        return False
    if main.wait.call == "child":
        return main.wait.owner == child.pid
    only_child = not any(each.parent == parent.pid and each.alive for each in run.processes.values() if each != child)
    return only_child and not main.wait.timed and stacks.has_frame(main.stack[-3:], "/subprocess.py")


def _waits_for_event(thread: ThreadSnapshot) -> bool:
    """Whether it is in `Event.wait`, and not because a pool or `Thread.start` uses an event inside."""
    innermost, caller = thread.stack[-2:], thread.stack[-3:-2]
    in_wait = len(innermost) == 2 and all(stacks.has_frame([frame], "/threading.py", "wait") for frame in innermost)
    return in_wait and not any(stacks.has_frame(caller, file) for file in ("/threading.py", *POOL_FILES))


def _may_wait_for_ctrl_c(snapshot: ProcessSnapshot) -> bool:
    """Waiting for an event that nobody sets is the usual way to keep a program alive until it is stopped."""
    main = stacks.thread_of(snapshot)
    if main is None:
        return False
    if stacks.has_frame(main.stack[-2:], "/threading.py", "join", "_shutdown"):
        others = [each for each in snapshot.threads if each is not main and user_frame(each.stack)]
        return bool(others) and all(map(_waits_for_event, others))
    return _waits_for_event(main)


def _deadlocked_alone(run: Run, process: Process, snapshot: ProcessSnapshot) -> Iterator[Finding | Stall]:
    """A helper that sleeps for ever harms nobody, unless its parent is waiting for it."""
    parent = run.processes.get(process.parent or 0)
    is_main = parent is None or not parent.python or not parent.alive or stalls.is_rank(run, process)
    is_main = is_main and not process.spawned and not process.forked
    if is_main and _may_wait_for_ctrl_c(snapshot):
        return
    if locks.is_deadlocked(snapshot, in_operation=False) and (is_main or (parent and _waits_for(run, parent, process))):
        rank = f"rank {process.rank}" if stalls.is_rank(run, process) else "the job's main process"
        subject = rank if is_main else process.name
        yield from _proof(run, process, snapshot, f"{subject} waits")


def _deadlocked_between_items(run: Run, worker: Process, snapshot: ProcessSnapshot) -> Iterator[Finding | Stall]:
    """A worker also runs the user's code in the pool's initializer, and when it loads an item or sends a result."""
    if locks.is_deadlocked(snapshot):
        tasks = (task for task in run.tasks.values() if task.process is worker and not task.ended)
        if all(task.last and task.last.phase == Phase.YIELDED for task in tasks):
            yield from _proof(run, worker, snapshot, "a worker of a process pool waits")
