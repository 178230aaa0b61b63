"""What `rebalance` did, and what it declined to do."""

from collections.abc import Iterator

from mapdoctor.diagnoses.analysis import timing, words
from mapdoctor.diagnoses.finding import NOTES, Explanation, Finding
from mapdoctor.record.run import Operation, Run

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
        headline = f"{operation.name} dropped {words.count(len(rows), 'bad row')}: {words.listed(rows)}"
        evidence = [f"row {each.start}: {each.detail}" for each in dropped[:5]]
        fix = "look at those rows, and mend them or the function; the result has a fingerprint of its own"
        yield Finding("rows-dropped", "warning", "proved", headline, operation.site, evidence, fix, rows)
    if declined := operation.actions("unsplit", "stock"):
        how = "ran as stock datasets runs it" if declined[0].action == "stock" else "kept its shards whole"
        evidence = list(dict.fromkeys(each.detail for each in declined))
        fix = declined[0].remedy or "nothing: the result equals stock's"
        yield Finding("not-rebalanced", "note", "proved", f"{operation.name} {how}", operation.site, evidence, fix)
    yield from _done(run, operation)


def _done(run: Run, operation: Operation) -> Iterator[Finding]:
    deeds, evidence = [], []
    if (moves := operation.actions("moved", "giant")) and not operation.actions("unsplit"):
        for action, text in (("moved", "moved {} to idle workers"), ("giant", "ran {} first for being so large")):
            rows = _distinct_rows([(each.start, each.stop) for each in moves if each.action == action])
            deeds += [text.format(words.count(rows, "row"))] if rows else []
        spans = [
            f"{each.start} to {each.stop - 1}" if each.stop - each.start > 1 else str(each.start) for each in moves
        ]
        evidence.append(f"rows {words.listed(dict.fromkeys(spans), 6)}")
        if operation.succeeded and (saved := _saved(run, operation)) > 0.05 * operation.seconds:
            took = f"it took {words.duration(operation.seconds)}"
            evidence.append(
                f"{took}; with stock's shards it would take about {words.duration(operation.seconds + saved)}"
            )
            deeds.append(f"saved about {words.duration(saved)}")
    if resumed := sum(each.stop - each.start for each in operation.actions("resumed")):
        deeds.append(f"took {words.count(resumed, 'row')} from a checkpoint")
    if replaced := operation.actions("replaced"):
        deeds.append(f"replaced {words.count(len(replaced), 'worker')}")
    if operation.actions("forkserver") or operation.actions("rebuilt"):
        deeds.append("used the fork server")
    evidence += list(
        dict.fromkeys(
            each.detail for each in operation.actions("resumed", "replaced", "forkserver", "rebuilt") if each.detail
        )
    )[:8]
    if deeds:
        headline = f"for {operation.name}, mapdoctor {words.listed(deeds)}"
        yield Finding("rebalanced", "note", "proved", headline, operation.site, evidence, "nothing to do")


def _distinct_rows(spans: list[tuple[int, int]]) -> int:
    total = reached = 0
    for start, stop in sorted(spans):
        total, reached = total + max(0, stop - max(start, reached)), max(reached, stop)
    return total


def _saved(run: Run, operation: Operation) -> float:
    by_shard: dict[int, float] = {}
    for task in operation.tasks:
        if task.succeeded:
            by_shard[task.started.shard] = by_shard.get(task.started.shard, 0.0) + timing.work(task)
    if not by_shard:
        return 0.0
    took = max(task.until for task in operation.tasks) - min(task.started.t for task in operation.tasks)
    return max(by_shard.values()) - took
