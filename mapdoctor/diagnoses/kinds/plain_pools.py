"""Processes outside any operation: other pools, and the job's main process. Only what needs no row is diagnosed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from mapdoctor.diagnoses import faults
from mapdoctor.diagnoses.analysis import deaths, fork_safety, locks, stacks, stalls, units
from mapdoctor.diagnoses.finding import Confidence, Explanation, Finding, Severity
from mapdoctor.diagnoses.stall import Stall
from mapdoctor.record.observations import ProcessSnapshot, ThreadSnapshot
from mapdoctor.record.roles import (
    own_frames,
    user_frame,
)
from mapdoctor.record.run import Process, Run
from mapdoctor.wire import fork_signs
from mapdoctor.wire.enums import Phase, ProcessRole
from mapdoctor.wire.frames import Frame

EXPLANATIONS: dict[str, Explanation] = {}  # its kinds are those of the operations
_POOL_FILES = ("/multiprocessing/pool.py", "/multiprocess/pool.py")


def of_job(runs: Sequence[Run]) -> Iterator[Finding | Stall]:
    for run in runs:
        in_operation = {operation.process for operation in run.notable_operations.values() if not operation.succeeded}
        pools: dict[Process, list[Process]] = {}
        for process in list(run.processes.values()):
            if stalls.is_plain_worker(process):
                pools.setdefault(run.process(process.parent or 0), []).append(process)
            elif (snapshot := _last_snapshot(process)) and not _has_operation_at(run, process, snapshot, in_operation):
                yield from _deadlocked_alone(run, process, snapshot)
        for parent, workers in pools.items():
            yield from _deadlocked_workers(run, workers)
            yield from _dead_workers(run, parent, workers) or _lost_task(run, parent, workers)


def _last_snapshot(process: Process) -> ProcessSnapshot | None:
    return process.snapshots[-1] if process.snapshots and process.snapshots[-1].threads else None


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


def _site(worker: Process) -> Frame | None:
    return worker.spawned.callers[-1] if worker.spawned and worker.spawned.callers else None


def _pool_name(worker: Process) -> str:
    return f"the pool started at {site.place}" if (site := _site(worker)) else "a process pool"


def _stall_of(process: Process, finding: Finding) -> list[Stall]:
    return [Stall(process.pid, None, finding.kind, proved=True)] if process.alive else []


def _proof(run: Run, process: Process, snapshot: ProcessSnapshot, subject_waits: str) -> Iterator[Finding | Stall]:
    if thread := stacks.thread_of(snapshot):
        cause = locks.explain(run, process, snapshot, thread)
        where = user_frame(own_frames(thread.stack)) or _site(process)
        finding = faults.proved_wait(subject_waits, f"process {process.pid}", cause, where)
        if cause.fork_fault:
            finding = replace(finding, fix=f'start the workers with get_context("forkserver"), or {finding.fix}')
        yield finding
        yield from _stall_of(process, finding)


def _waits_for(run: Run, parent: Process, child: Process) -> bool:
    snapshot = _last_snapshot(parent)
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
    return in_wait and not any(stacks.has_frame(caller, file) for file in ("/threading.py", *_POOL_FILES))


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
        subject = rank if is_main else f"process {process.pid}"
        yield from _proof(run, process, snapshot, f"{subject} waits")


def _deadlocked_workers(run: Run, workers: list[Process]) -> Iterator[Finding | Stall]:
    stuck = [
        (each, snapshot) for each in workers if (snapshot := _last_snapshot(each)) and locks.is_deadlocked(snapshot)
    ]
    if stuck:
        subject = f"{units.count(len(stuck), 'worker')} of {_pool_name(stuck[0][0])} wait{'s' * (len(stuck) == 1)}"
        yield from _proof(run, *stuck[0], subject)


def _in_pool(stack: Sequence[Frame], *functions: str) -> bool:
    return any(stacks.has_frame(stack, file, *functions) for file in _POOL_FILES)


def _may_bring_result(thread: ThreadSnapshot) -> bool:
    """Whether this thread of the parent works for some pool: on a thread pool's task, or in a callback."""
    if _in_pool(thread.stack, "worker"):
        sleeps_on_queue = thread.wait is not None and thread.wait.call == "futex" and not thread.wait.timed
        return not (sleeps_on_queue and _in_pool(thread.stack[-1:], "worker"))
    return _in_pool(thread.stack, "_handle_results") and _in_pool(thread.stack, "_set")


def _other_pool_works(run: Run, parent: Process, snapshot: ProcessSnapshot) -> bool:
    """A stack does not say which pool a thread waits for, so every other pool must be shown to be idle."""
    children = [each.spawned for each in run.processes.values() if each.parent == parent.pid and each.alive]
    if any(each and each.role == ProcessRole.WORKER and each.op for each in children):
        return True
    return any(_may_bring_result(each) for each in snapshot.threads if each.tid != snapshot.pid)


def _awaits_idle_pool(run: Run, parent: Process, workers: list[Process]) -> ProcessSnapshot | None:
    """The parent's snapshot, if it waits for a result of these workers while each of them waits for a task."""
    snapshot = _last_snapshot(parent)
    main = stacks.thread_of(snapshot) if snapshot else None
    if not (snapshot and main and main.wait and not main.wait.timed and _in_pool(main.stack[-4:])):
        return None
    if _other_pool_works(run, parent, snapshot):
        return None
    born = [each for each in workers if each.spawned and each.spawned.t < snapshot.t]
    seen = [_last_snapshot(each) for each in born if not each.gone or each.gone.t > snapshot.t]
    threads = [stacks.thread_of(found) if found else None for found in seen]
    idle = all(thread and stacks.has_frame(own_frames(thread.stack)[:3], "/queues.py", "get") for thread in threads)
    return snapshot if threads and idle else None


def _dead_workers(run: Run, parent: Process, workers: list[Process]) -> list[Finding | Stall]:
    snapshot = _awaits_idle_pool(run, parent, workers)
    # A worker that leaves with status 0 has served its `maxtasksperchild`.
    dead = [(each, death) for each in workers if (death := deaths.death_of(run, each)) and death.status != 0]
    if not dead:
        return []
    worker, death = dead[0]
    spawned = worker.spawned
    if death.status == 1 and spawned and deaths.reruns_script(run, spawned.method, spawned.callers):
        finding = faults.missing_guard(_pool_name(worker), Confidence.LIKELY, spawned.method, spawned.callers)
        is_endless = faults.restarts_for_ever(len(dead), max(2, len(workers) - len(dead)))
    else:
        is_endless = snapshot is not None
        evidence = ["the pool does not notice, and waits for that worker's task for ever"] if is_endless else []
        where = user_frame(death.crash_stack) or _site(worker)
        finding = faults.worker_died(f"a worker of {_pool_name(worker)}", death, where, evidence=evidence)
        in_use = worker.forked.in_use if worker.forked else None
        if in_use and fork_signs.ended_by_numba(death.status, in_use):
            finding = replace(
                finding,
                kind="fork-unsafe",
                confidence=Confidence.LIKELY,
                headline=faults.fork_unsafe_headline(finding.headline, "numba"),
                evidence=[fork_safety.NUMBA_EVIDENCE, *evidence],
                fix=f'{faults.NUMBA_REMEDY}, or start the workers with get_context("forkserver")',
            )
        if run.ended and run.ended.status == 0:
            finding = replace(finding, severity=Severity.WARNING)
    return [finding, *_stall_of(parent, finding)] if is_endless else [finding]


def _lost_task(run: Run, parent: Process, workers: list[Process]) -> list[Finding | Stall]:
    snapshot = _awaits_idle_pool(run, parent, workers)
    if snapshot is None:
        return []
    receiving = any(stacks.has_frame(each.stack, "/pool.py", "_handle_results") for each in snapshot.threads)
    if receiving and all(each.alive for each in workers):
        return []  # No worker has left, so none took a task with it.
    senders = [each for each in snapshot.threads if stacks.has_frame(each.stack, "/pool.py", "_handle_tasks")]
    # The task thread may be waiting for the user's own iterable, and the result thread may be in a callback.
    busy = [each for each in snapshot.threads if each.tid != snapshot.pid and (each.running or user_frame(each.stack))]
    if receiving and (busy or not all(each.stack[-1].function == "_handle_tasks" for each in senders)):
        return []
    main = stacks.thread_of(snapshot)
    pool, where = _pool_name(workers[0]), user_frame(main.stack if main else []) or _site(workers[0])
    if receiving:
        headline = f"{pool} waits for a result that will never come"
        evidence = ["all workers are idle, and a worker left in the middle of its task"]
        finding = Finding(
            "lost-task", Severity.ERROR, Confidence.LIKELY, headline, where, evidence, "do not exit from a task"
        )
    else:
        finding = faults.lost_result(pool, Confidence.PROVED, where)
    return [finding, *_stall_of(parent, finding)]
