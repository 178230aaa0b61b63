"""Whether the parent of a plain pool waits for a result that no worker is working on."""

from collections.abc import Sequence

from mapdoctor.diagnoses.analysis import stacks, stalls
from mapdoctor.record.observations import ProcessSnapshot, ThreadSnapshot
from mapdoctor.record.roles import own_frames, user_frame
from mapdoctor.record.run import Operation, Process, Run
from mapdoctor.wire.enums import OperationKind, ProcessRole
from mapdoctor.wire.frames import Frame

POOL_FILES = ("/multiprocessing/pool.py", "/multiprocess/pool.py")


def _in_pool(stack: Sequence[Frame], *functions: str) -> bool:
    return any(stacks.has_frame(stack, file, *functions) for file in POOL_FILES)


def _may_bring_result(thread: ThreadSnapshot) -> bool:
    """Whether this thread of the parent works for some pool: on a thread pool's task, or in a callback."""
    if _in_pool(thread.stack, "worker"):
        sleeps_on_queue = thread.wait is not None and thread.wait.call == "futex" and not thread.wait.timed
        return not (sleeps_on_queue and _in_pool(thread.stack[-1:], "worker"))
    return _in_pool(thread.stack, "_handle_results") and _in_pool(thread.stack, "_set")


def _other_pool_works(run: Run, parent: Process, snapshot: ProcessSnapshot) -> bool:
    """A stack does not say which pool a thread waits for, so every other pool must be shown to be idle."""
    children = [each for each in run.processes.values() if each.parent == parent.pid and each.alive]
    for child in children:
        is_worker = child.spawned is not None and child.spawned.role == ProcessRole.WORKER
        if is_worker and not (stalls.is_plain_worker(run, child) and _waits_for_task(child, snapshot)):
            return True
    return any(_may_bring_result(each) for each in snapshot.threads if each.tid != snapshot.pid)


def _waits_for_task(worker: Process, at: ProcessSnapshot) -> bool:
    if worker.spawned and worker.spawned.t > at.t:
        return True
    snapshot = stacks.last_snapshot(worker)
    thread = stacks.thread_of(snapshot) if snapshot else None
    return thread is not None and stacks.has_frame(own_frames(thread.stack)[:3], "/queues.py", "get")


def awaited_in_vain(run: Run, operation: Operation) -> ProcessSnapshot | None:
    """The parent's snapshot, if it waits for a result with no timeout while every worker waits for a task."""
    snapshot = stacks.last_snapshot(operation.process) if operation.kind is OperationKind.POOL else None
    main = stacks.thread_of(snapshot) if snapshot else None
    if not (snapshot and main and main.wait and not main.wait.timed and _in_pool(main.stack[-4:])):
        return None
    if operation.ended and operation.ended.t < snapshot.t:
        return None
    tasks = (task for each in run.open_operations.values() if each.process is operation.process for task in each.tasks)
    if any(task.running and task.process is not operation.process and not stalls.is_idle(task) for task in tasks):
        return None
    born = [each for each in operation.workers if each.spawned and each.spawned.t < snapshot.t]
    present = [each for each in born if not each.gone or each.gone.t > snapshot.t]
    is_idle = bool(present) and all(_waits_for_task(each, snapshot) for each in present)
    return snapshot if is_idle and not _other_pool_works(run, operation.process, snapshot) else None


def may_get_more_work(snapshot: ProcessSnapshot) -> bool:
    """The task thread may be waiting for the user's own iterable, and the result thread may be in a callback."""
    others = [each for each in snapshot.threads if each.tid != snapshot.pid]
    senders = [each for each in others if _in_pool(each.stack, "_handle_tasks")]
    is_busy = any(each.running or user_frame(each.stack) for each in others)
    return is_busy or not all(each.stack[-1].function == "_handle_tasks" for each in senders)
