"""What `rebalance` did, and what it declined to do."""

from collections.abc import Iterable, Iterator

from mapdoctor.diagnoses.analysis import phrases, stacks, timing, units
from mapdoctor.diagnoses.finding import NOTES, Confidence, Explanation, Finding, Severity
from mapdoctor.record.run import Operation, Run
from mapdoctor.wire.events import Rebalanced

EXPLANATIONS = {
    "rebalanced": Explanation(
        NOTES,
        "work was moved, resumed or run from the fork server",
        "Under `--rebalance`, idle workers took rows from busy ones, giant rows ran first, rows came from a "
        "checkpoint, or the fork server had to make machinery anew.",
        "The saving is an estimate: the time of the work that each of stock's shards held, against the time taken.",
        "Nothing. The result equals stock's.",
    ),
    "not-rebalanced": Explanation(
        NOTES,
        "splitting could have changed the result",
        "The function keeps state, draws seeded random numbers or uses its rank, or each shard is a single batch. "
        "Shards stayed whole, so that the result equals stock's.",
        "The function's state is compared before and after each piece of work.",
        "If the state is only a memo, pass `--assume-stateless`.",
    ),
    "rows-dropped": Explanation(
        NOTES,
        "bad rows were left out of the result",
        "With `--on-bad-row skip`, rows that timed out or kept killing their worker were dropped. The result has a "
        "fingerprint of its own, so a plain run never takes it from the cache.",
        "`rows` lists every dropped row.",
        "Look at those rows, and mend them or the function.",
    ),
}


def of_operation(run: Run, operation: Operation) -> Iterator[Finding]:
    if not operation.rebalanced:
        return
    if dropped := operation.actions("dropped"):
        rows = list(dict.fromkeys(each.start for each in dropped))
        headline = f"{operation.name} dropped {units.count(len(rows), 'bad row')}: {phrases.listed(rows)}"
        evidence = [f"row {each.start}: {each.detail}" for each in dropped[:5]]
        fix = "look at those rows, and mend them or the function; the result has a fingerprint of its own"
        severity = Severity.NOTE if operation.running else Severity.WARNING  # told once, when the list is whole
        yield Finding("rows-dropped", severity, Confidence.PROVED, headline, operation.site, evidence, fix, rows)
    for overdue in operation.actions("overdue"):
        yield _overdue(operation, overdue)
    if declined := operation.actions("unsplit", "stock"):
        how = "ran as stock datasets runs it" if declined[0].action == "stock" else "kept its shards whole"
        evidence = list(dict.fromkeys(each.detail for each in declined))
        fix = declined[0].remedy or "nothing: the result equals stock's"
        yield Finding(
            "not-rebalanced", Severity.NOTE, Confidence.PROVED, f"{operation.name} {how}", operation.site, evidence, fix
        )
    if operation.running or operation.succeeded:
        yield from _done(operation)


def _overdue(operation: Operation, overdue: Rebalanced) -> Finding:
    row = overdue.start
    samples = stacks.pooled_samples(task.samples_by_row.get(row, {}) for task in operation.tasks)
    return Finding(
        "stuck-row",
        Severity.ERROR,
        Confidence.LIKELY,
        f"row {row} {overdue.detail} in {operation.name}",
        stacks.hottest_line(operation, samples),
        ["mapdoctor ended its worker, and raised BadRowError", *phrases.usual_call(operation)],
        "mend that row or this line, raise the row timeout, or drop such rows with --on-bad-row skip",
        [row],
        explains=("slow-row", "straggler"),
    )


def _done(operation: Operation) -> Iterator[Finding]:
    deeds, evidence = [], []
    if (moves := operation.actions("moved", "giant")) and not operation.actions("unsplit"):
        for action, text in (("moved", "moved {} to idle workers"), ("giant", "ran {} first for being so large")):
            rows = sum(map(len, _merged(each for each in moves if each.action == action)))
            deeds += [text.format(units.count(rows, "row"))] if rows else []
        spans = [f"{each[0]} to {each[-1]}" if len(each) > 1 else str(each[0]) for each in _merged(moves)]
        evidence.append(f"those are rows {phrases.listed(spans, 6)}")
        if operation.succeeded and (saved := _saved(operation)) > 0.05 * operation.seconds:
            took = f"it took {units.duration(operation.seconds)}"
            evidence.append(
                f"{took}; with stock's shards it would take about {units.duration(operation.seconds + saved)}"
            )
            deeds.append(f"saved about {units.duration(saved)}")
    if resumed := sum(each.stop - each.start for each in operation.actions("resumed")):
        deeds.append(f"took {units.count(resumed, 'row')} from a checkpoint")
    if replaced := operation.actions("replaced"):
        deeds.append(f"replaced {units.count(len(replaced), 'worker')}")
    if operation.actions("forkserver") or operation.actions("rebuilt"):
        deeds.append("used the fork server")
    evidence += list(
        dict.fromkeys(
            each.detail for each in operation.actions("resumed", "replaced", "forkserver", "rebuilt") if each.detail
        )
    )[:8]
    if deeds:
        headline = f"for {operation.name}, mapdoctor {phrases.listed(deeds)}"
        yield Finding(
            "rebalanced", Severity.NOTE, Confidence.PROVED, headline, operation.site, evidence, "nothing to do"
        )


def _merged(moves: Iterable[Rebalanced]) -> list[range]:
    """Rows that have moved may move again."""
    return [range(start, stop) for start, stop in timing.union((each.start, each.stop) for each in moves)]


def _saved(operation: Operation) -> float:
    by_shard: dict[int, float] = {}
    for task in operation.tasks:
        if task.succeeded:
            by_shard[task.started.shard] = by_shard.get(task.started.shard, 0.0) + timing.work(task)
    if not by_shard:
        return 0.0
    took = max(task.until for task in operation.tasks) - min(task.started.t for task in operation.tasks)
    return max(by_shard.values()) - took
