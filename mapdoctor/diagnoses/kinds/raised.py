"""Operations that an exception ended."""

from collections.abc import Iterator

from mapdoctor.diagnoses.analysis import deaths, phrases, stacks, stalls, units
from mapdoctor.diagnoses.finding import CANNOT_FINISH, Confidence, Explanation, Finding, Severity
from mapdoctor.record.run import Operation, Run, Task

EXPLANATIONS = {
    "worker-raised": Explanation(
        CANNOT_FINISH,
        "an exception that stock hides until the other shards end",
        "When a worker raises, the progress bar goes on, and the exception appears only after every other shard has "
        "finished. It is a note where no pool hid it, or where your code caught it and the job succeeded.",
        "The probe sees the exception in the worker, with its row. Its message is recorded only with `--show-data`.",
        "Stop the job and correct the function. With `--rebalance` the exception arrives at once.",
    ),
}


def of_operation(run: Run, operation: Operation) -> Iterator[Finding]:
    tasks = [task for task in operation.tasks if not task.discarded]
    raised = [task for task in tasks if stalls.has_failed(task) and not deaths.was_cut_off(task)]
    # The engine raises a real error at once, so one that it has not raised may still turn out not to count.
    if raised and not (operation.running and stalls.runs_in_engine(operation)):
        yield from _raised(run, operation, sorted(raised, key=lambda task: task.until))


def _failure_type(task: Task) -> str:
    return task.ended.failure.type if task.ended and task.ended.failure else ""


def _raised(run: Run, operation: Operation, tasks: list[Task]) -> Iterator[Finding]:
    first = tasks[0]
    assert first.ended and first.ended.failure
    failure, hidden = first.ended.failure, operation.until - first.until
    same = [task for task in tasks if _failure_type(task) == failure.type and task.ended and task.ended.row is not None]
    calls = [stalls.call_of(operation, task, task.ended.row) for task in same if task.ended]
    rows, batch = [row for rows, _ in calls for row in rows], calls[0][1] if calls else None
    if operation.succeeded or not (operation.pooled or rows or batch):
        return
    evidence = phrases.message(failure)
    if operation.running and any(task.running for task in operation.tasks):
        evidence.append("the map has failed, but datasets will say so only when every other shard has ended")
    elif operation.pooled and hidden > 1:
        evidence.append(f"datasets kept it back for {units.duration(hidden)}, until the other shards had ended")
    if not calls and not operation.kind.makes_rows:
        evidence.append("it came from datasets, while reading the rows or writing what the function returned")
    if operation.kind.makes_rows:
        evidence.append(phrases.builder_position(operation, first))
    caught = run.ended is not None and run.ended.status == 0
    place = f" on {phrases.call(rows, batch)}" if rows or batch else ""
    at_once = (
        f"; with {phrases.rebalance_flag(operation)} it arrives at once" if phrases.can_rebalance(operation) else ""
    )
    yield Finding(
        "worker-raised",
        Severity.ERROR if operation.pooled and not caught else Severity.NOTE,
        Confidence.PROVED,
        f"{phrases.subject(operation, [first])[0]} raised {failure.type}{place}",
        stacks.blamed_line(operation, failure.stack),
        evidence or ["the traceback is the job's own"],
        ("stop the job, and " if operation.running else "") + f"handle or avoid the {failure.type}{place}{at_once}",
        rows,
        batch,
        hidden,
        explains=("straggler", "num-proc"),
    )
