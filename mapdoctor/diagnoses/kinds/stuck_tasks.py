"""Workers that have stopped making progress: deadlocked, blocked or computing without end."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from mapdoctor.diagnoses.analysis import blocking, locks, outliers, phrases, stacks, stalls, units
from mapdoctor.diagnoses.analysis.locks import Cause
from mapdoctor.diagnoses.finding import CANNOT_FINISH, Explanation, Finding
from mapdoctor.record.observations import ProcessSnapshot
from mapdoctor.record.run import Operation, Run, Task
from mapdoctor.wire.frames import Frame

EXPLANATIONS = {
    "fork-inherited-lock": Explanation(
        CANNOT_FINISH,
        "a parent thread held a lock at the fork",
        "`fork` copies every lock as it is, but only the calling thread. A lock that another thread held at that "
        "moment stays taken in the worker for ever, even after the parent has released its own copy.",
        "The deadlock is proved when every thread of the worker sleeps in a wait with no timeout that no other "
        "process can end, and two passes agree. The holder comes from a snapshot of the parent's threads at the fork: "
        "a native mutex names its owner, and a Python lock is matched by address or by the source of those threads. "
        "With a timed wait or a timer signal in the worker, the finding is only likely, and waits for the stall.",
        "Rerun with `--rebalance`, which moves the work to a clean fork server. Or let the thread finish before the "
        "map, or start it afterwards.",
    ),
    "fork-lost-threads": Explanation(
        CANNOT_FINISH,
        "a thread pool or event loop was left in the parent",
        "The parent used OpenMP, rayon, an executor, an event loop or a thread of its own before the fork. The worker "
        "inherits the object, which believes that its threads exist, and waits for them.",
        "The wait is proved as for `fork-inherited-lock`. It lies inside a known threading library, or on a future, "
        "queue or event whose thread was only in the parent.",
        "Rerun with `--rebalance`. Or create the pool inside the function, or do not use it before the map. A thread "
        "of your own has to be started in each worker: `--rebalance` cannot do that, and raises `HangError`.",
    ),
    "deadlock": Explanation(
        CANNOT_FINISH,
        "a deadlock that fork did not cause",
        "A thread takes a lock twice, two threads wait for each other, or a lock was left taken. A lock that is "
        "pickled while taken arrives taken, so `spawn` and `forkserver` hang in the same way.",
        "The wait is proved as for `fork-inherited-lock`, and nothing points at a thread of the parent.",
        "Use `threading.RLock` where a lock is entered again, take locks in one order, and release them with `with`.",
    ),
    "blocked-io": Explanation(
        CANNOT_FINISH,
        "waiting on a socket, pipe, file lock, child or retry loop",
        "The job waits for something outside itself that may never come.",
        "After the stall threshold, by the system call in which the thread sleeps. The finding names the peer's "
        "address, the child process, or the lock file and its holder. Outside your function, moving data counts as "
        "progress, so a slow download is no stall.",
        "Give the call a timeout and limit its retries. For a file lock, end the other job or use another cache "
        "folder. `--rebalance --row-timeout SECONDS --on-bad-row skip` gets past single rows.",
    ),
    "stuck-row": Explanation(
        CANNOT_FINISH,
        "computing on one row without end",
        "One call keeps a core busy and does not return: a loop that never advances, or a regular expression that "
        "backtracks. If the call does end, the finding becomes `slow-row`.",
        "After the stall threshold, the thread is on a core at each look, and the row is of ordinary size.",
        "Call the function on that row alone and mend it, or get past it with "
        "`--rebalance --row-timeout SECONDS --on-bad-row skip`.",
    ),
    "stalled": Explanation(
        CANNOT_FINISH,
        "no progress, and no known cause",
        "Nothing has moved for longer than the stall threshold, and the evidence fits no other kind. It is only a "
        "note while no call has finished yet, since loading a model looks the same, and for a suspended worker.",
        "By the heartbeats. The finding shows the stacks.",
        "Read the stacks. If calls really take this long, raise `--stall-after`.",
    ),
}

_SYMPTOMS = ("straggler", "slow-row", "num-proc", "throughput-decay", "superlinear-batch", "slow-startup")


@dataclass
class _Stuck:
    cause: Cause
    where: Frame | None
    proved: bool
    grade: stalls.Grade
    tasks: list[Task] = field(default_factory=list)


def of_operation(run: Run, operation: Operation) -> Iterator[Finding]:
    groups: dict[object, _Stuck] = {}
    for task in sorted(operation.tasks, key=stalls.quiet_of, reverse=True):
        if stuck := _examine(run, operation, task):
            groups.setdefault((stuck.cause.kind, stuck.where), stuck).tasks.append(task)
        elif task.running and task.last and task.last.phase == "stopped":
            yield from _suspended(operation, task) if task.last.quiet > stalls.report_after(run, operation) else ()
    for stuck in groups.values():
        # A worker that has had no look yet belongs with those that have.
        if stuck.cause.kind != "stalled" or stuck.cause.stacks or len(groups) == 1:
            yield _finding(run, operation, stuck)


def _examine(run: Run, operation: Operation, task: Task) -> _Stuck | None:
    quiet, snapshots = stalls.quiet_of(task), stalls.snapshots_in_stall(task)
    exited = task.process.exited
    if not quiet or (task.ended and task.ended.failure and task.ended.failure.type not in stalls.INTERRUPTIONS):
        return None
    if exited and not exited.requested and not run.signalled:
        return None  # it died
    # A proof stands for the whole stall, even where Ctrl-C has since woken the worker.
    snapshot = next(filter(locks.is_deadlocked, reversed(snapshots)), snapshots[-1] if snapshots else None)
    thread = stacks.thread_of(snapshot, task.started.thread) if snapshot else None
    stack = stacks.task_stack(task, snapshot) if snapshot else []
    where = stacks.blamed_line(operation, stack)
    if snapshot and thread and locks.is_deadlocked(snapshot):
        return _Stuck(locks.explain(run, task.process, snapshot, thread), where, True, stalls.Grade("error", True))
    first_call = not task.progress.calls
    grade = stalls.grade(
        run, operation, quiet, warming_up=first_call and not any(each.progress.calls for each in operation.tasks)
    )
    if grade is None:
        return None
    cause, helper = _cause(run, operation, task, snapshots) if snapshot and thread else (None, None)
    if cause and cause.kind.startswith("fork-") and cause.certain:
        grade = stalls.Grade("error", grade.hang or operation.started.options.rebalance)
    elif cause and cause.kind == "stuck-row" and outliers.oversized_in(operation, task):
        return None  # that is an oversized example, hang or not
    elif grade.severity == "note" or cause is None:
        shown = {f"stack of {phrases.workers(operation, [task])}": stack} if stack else None
        remedy = "if calls really take this long, raise --stall-after; otherwise start from this stack"
        if grade.severity == "note":
            remedy = "nothing, if the function loads a model or has a very large first batch; otherwise see the stack"
        cause = Cause("stalled", "", cause.evidence if cause else [], remedy, False, shown)
    return _Stuck(cause, helper or where, False, grade)


def _cause(
    run: Run, operation: Operation, task: Task, snapshots: list[ProcessSnapshot]
) -> tuple[Cause | None, Frame | None]:
    """The likely cause, and the line of another thread where it lies there."""
    snapshot = snapshots[-1]
    thread = stacks.thread_of(snapshot, task.started.thread)
    assert thread
    for each in [*blocking.helper_threads(snapshot, thread), thread]:
        line = None if each is thread else stacks.blamed_line(operation, each.stack)
        if blocking.is_computing(snapshots, each):
            return _computing(operation, task, snapshots), line or _hot_line(operation, task)
        # A retry loop is not asleep at every look.
        for earlier in reversed(snapshots):
            same = next((other for other in earlier.threads if other.tid == each.tid), each)
            if cause := blocking.explain(run, earlier, same, operation.started.is_async):
                return cause, line or stacks.blamed_line(operation, stacks.task_stack(task, earlier))
    if locks.waits_on_lock(run, thread) and not any(each.running for each in snapshot.threads):
        cause = locks.explain(run, task.process, snapshot, thread)
        return cause if cause.certain or cause.kind != "deadlock" else None, None
    return None, None


def _hot_line(operation: Operation, task: Task) -> Frame | None:
    samples = task.samples_by_row.get(task.last.row) if task.last else None
    return stacks.hottest_line(operation, samples) if samples else None


def _computing(operation: Operation, task: Task, snapshots: list[ProcessSnapshot]) -> Cause:
    evidence = ["the call keeps a core busy, so this is no deadlock, and forkserver will not help"]
    if operation.sizes:
        evidence.append(f"the input is of ordinary size; the median row is {units.size(operation.sizes.median)}")
    rows, batch = stalls.call_of(operation, task)
    remedy = f"call {operation.started.function or 'the function'} on {phrases.call(rows, batch)} alone"
    return Cause(
        "stuck-row", "", evidence, f"{remedy}, and look for a loop that never advances or a pattern that backtracks"
    )


def _finding(run: Run, operation: Operation, stuck: _Stuck) -> Finding:
    cause, tasks = stuck.cause, stuck.tasks
    subject, ending = phrases.subject(operation, tasks)
    calls = [stalls.call_of(operation, task) for task in tasks]
    rows, batch = list(dict.fromkeys(row for rows, _ in calls for row in rows)), calls[0][1]
    quiet = stalls.quiet_of(tasks[0])
    have, call = "has" if ending else "have", phrases.call(rows[:1], batch)
    at_fault = bool(rows or batch) and not cause.kind.startswith("fork-")
    on_call = f", on {call}" if at_fault and len(tasks) == 1 else ""
    evidence = list(cause.evidence)
    if stuck.proved:
        headline = f"{subject} wait{ending} for {cause.waits_for}{on_call}"
        who = phrases.workers(operation, tasks)
        evidence.insert(0, f"proved: every thread of {who} waits with no timeout, and no other process can wake them")
    elif cause.kind == "stuck-row":
        call = call if len(tasks) == 1 or not rows else f"rows {phrases.listed(rows)}"
        headline = f"{subject} {have} been computing on {call} for {units.duration(quiet)}"
    elif cause.kind == "stalled":
        first = "in the first call" if not tasks[0].progress.calls else "without progress"
        headline = f"{subject} {have} been {first} for {units.duration(quiet)}{on_call}"
    else:
        headline = f"{subject} {have} waited {units.duration(quiet)} for {cause.waits_for}{on_call}"
    if not stuck.proved:
        evidence += phrases.usual_call(operation)
    if cause.kind == "deadlock" and cause.certain:
        evidence.append("fork did not cause this, and spawn or forkserver will not help")
    if operation.started.kind == "build":
        evidence += [phrases.builder_position(operation, task) for task in tasks[:2]]
    fork_at_fault = cause.kind.startswith("fork-")
    may_get_past = cause.curable and (fork_at_fault or any(task.progress.calls for task in operation.tasks))
    return Finding(
        cause.kind,
        stuck.grade.severity,
        "proved" if stuck.proved and (cause.certain or not fork_at_fault) else "likely",
        headline,
        stuck.where,
        evidence,
        phrases.with_rebalance(operation, cause.remedy, cause.kind) if may_get_past else cause.remedy,
        rows if at_fault else [],
        batch if at_fault else None,
        quiet,
        cause.stacks or {},
        hang=stuck.grade.hang and any(task.running for task in tasks),
        pids=[task.started.pid for task in tasks if task.running],
        fork_at_fault=fork_at_fault,
        curable=cause.curable or not fork_at_fault,
        explains=_SYMPTOMS,
    )


def _suspended(operation: Operation, task: Task) -> Iterator[Finding]:
    if task.last and any(
        other.succeeded or (other.last and other.last.phase != "stopped") for other in operation.tasks
    ):
        pid = task.started.pid
        headline = f"{phrases.subject(operation, [task])[0]} has been suspended for {units.duration(task.last.quiet)}"
        evidence = [f"process {pid} was stopped by a signal or a debugger, and the map cannot end without it"]
        yield Finding("stalled", "note", "proved", headline, operation.site, evidence, f"kill -CONT {pid}", pids=[pid])
