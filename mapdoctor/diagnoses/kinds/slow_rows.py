"""A few calls that take the time: on oversized rows, or on ordinary ones."""

import re
import textwrap
from collections.abc import Iterator

from mapdoctor.diagnoses.analysis import blocking, locks, outliers, phrases, stacks, stalls, thresholds, timing, units
from mapdoctor.diagnoses.analysis.outliers import Outlier
from mapdoctor.diagnoses.finding import TOO_SLOW, Explanation, Finding
from mapdoctor.record.run import Operation, Run
from mapdoctor.wire.frames import Frame

EXPLANATIONS = {
    "oversized-example": Explanation(
        TOO_SLOW,
        "a few rows, far larger than the rest, take the time",
        "One book among tweets holds up its worker, and the map with it. A tokenizer with `truncation=True` still "
        "reads the whole text before it throws nearly all of it away. This looks like a fork deadlock, and is none.",
        "A call takes several times as long as the others, and holds a row of at least ten times the median size. "
        "Sizes come from Arrow's offsets, so the row is named while its call still runs, also inside a batch.",
        "Where the output is truncated anyway, cut the text before tokenizing. Otherwise split or filter out such "
        "rows. `--rebalance` starts them first, so that the rest is done alongside. `mapdoctor scan` lists them.",
    ),
    "slow-row": Explanation(
        TOO_SLOW,
        "a few rows of ordinary size take the time",
        "Something in the row's content makes the function slow, such as a regular expression that backtracks.",
        "A finished call took ten times as long as the others. A slow first call in every worker is taken for a "
        "model load, and is no finding.",
        "Call the function on that row alone and mend the line, or bound it with `--rebalance --row-timeout`.",
    ),
}

_MOST_CALLS = 20
_TRUNCATION = re.compile(r"truncation\s*=\s*(True|[\"'](?!do_not))")


def of_operation(run: Run, operation: Operation) -> Iterator[Finding]:
    if operation.started.kind not in ("map", "filter", "stream") or operation.started.is_async:
        return
    found = [each for each in outliers.find(operation) if not each.running or _is_working(run, each)]
    calls = sum(task.progress.calls for task in operation.tasks)
    oversized = [each for each in found if each.peaks]
    ordinary = [each for each in found if not each.peaks and not each.running]
    for group, describe in ((oversized, _oversized), (ordinary, _slow_row)):
        lost = outliers.time_lost(operation, group)
        stuck = next(
            (grade for each in group if each.running and (grade := stalls.grade(run, operation, each.seconds))), None
        )
        are_few = len(group) <= min(_MOST_CALLS, max(3, calls / 20))
        # Even a long map is held up by a call of minutes, and a giant is worth naming while one can still act.
        share = 0.0 if group and group[0].running and group[0].seconds > 10 else 0.25 if lost < 60 else 0.05
        if stuck or (
            group and are_few and thresholds.matters(operation, lost, share, 1.0 if group is oversized else 1.5)
        ):
            finding = describe(run, operation, group)
            finding.seconds_lost = lost
            finding.evidence += [_at_stake(operation, lost), thresholds.NO_DEADLOCK]
            finding.explains = ("num-proc", "throughput-decay", "superlinear-batch", "oversubscription")
            if stuck and stuck.hang:
                finding.severity, finding.pids = "error", [each.task.started.pid for each in group if each.running]
                finding.hang = (
                    any(each.running and each.task.running for each in group)
                    and not operation.started.options.rebalance
                )
            yield finding


def _is_working(run: Run, outlier: Outlier) -> bool:
    """A running call that waits is no slow row, whatever its size."""
    snapshots = stalls.snapshots_in_stall(outlier.task)
    thread = stacks.thread_of(snapshots[-1], outlier.task.started.thread) if snapshots else None
    if (
        thread is None
        or blocking.is_computing(snapshots, thread)
        or any(each.running for each in snapshots[-1].threads)
    ):
        return True
    waits = locks.is_deadlocked(snapshots[-1]) or (thread.wait is not None and thread.wait.call != "sleep")
    return not waits and outlier.seconds < stalls.report_after(run, run.operations[outlier.task.started.op])


def _at_stake(operation: Operation, lost: float) -> str:
    return (
        f"the delay is {units.share(lost, operation.seconds)} of the map's {units.duration(operation.seconds)}"
        + " so far" * operation.running
    )


def _line(operation: Operation, group: list[Outlier]) -> Frame | None:
    samples = stacks.pooled_samples(each.task.samples_by_row.get(each.row, {}) for each in group)
    return stacks.hottest_line(operation, samples or group[0].task.samples)


def _took(operation: Operation, outlier: Outlier) -> str:
    spent = f"{units.duration(outlier.seconds)} in {operation.name}"
    if not outlier.running:
        return f"took {spent}"
    return f"has taken {spent} so far" if outlier.task.running else f"had not finished after {spent}"


def _batch(operation: Operation, outlier: Outlier) -> tuple[int, int] | None:
    return (outlier.row, outlier.row + outlier.rows) if operation.started.batch_size is not None else None


def _oversized(run: Run, operation: Operation, group: list[Outlier]) -> Finding:
    worst, where = group[0], _line(operation, group)
    peaks = [peak for each in group for peak in each.peaks]
    peak, median = peaks[0], max(1, operation.sizes.median if operation.sizes else 1)
    whose = f"row {peak.row}" if worst.rows == 1 else f"the batch with row {peak.row}"
    size = f"{units.size(peak.bytes)}, {units.times(peak.bytes / median)} the median"
    headline = f"{whose} ({size}) {_took(operation, worst)}"
    evidence = [outliers.size_against_median(operation, each) for each in peaks[:3]] + phrases.usual_call(operation)
    if len(peaks) > 3:
        evidence.append(f"so are rows {phrases.listed(each.row for each in peaks[3:])}")
    code = _code(run, operation, where)
    fixes = []
    if joined := _joins_characters(operation, code):
        evidence.append(
            f"`{joined}` joins the characters of one string, as if it were a batch, which makes it far longer"
        )
        fixes.append("drop that join, since without batched=True the column holds one string")
    if _TRUNCATION.search(code) and "return_overflowing_tokens" not in code:
        length = re.search(r"max_length\s*=\s*(\d+|[\w.]+)", code)
        limit = (
            str(int(length[1]) * 20)
            if length and length[1].isdigit()
            else f"20 * {length[1] if length else 'max_length'}"
        )
        evidence.append("truncation throws nearly all of that work away, but only after the whole text is tokenized")
        fixes.insert(0, f"cut the text before tokenizing, as in text[:{limit}], since it is truncated anyway")
    else:
        fixes.append("split such rows or filter them out first")
    if phrases.can_rebalance(operation):
        fixes.append(
            f"failing that, {phrases.rebalance_flag(operation)} starts them first and moves the rest to other workers"
        )
    rows = [each.row for each in peaks]
    return Finding(
        "oversized-example",
        "warning",
        "proved",
        headline,
        where,
        evidence,
        "; ".join(fixes),
        rows,
        _batch(operation, worst),
    )


def _code(run: Run, operation: Operation, where: Frame | None) -> str:
    """The mapped function, the hot one, and the call of map, where a partial or a lambda may be made."""
    functions = [run.function_at(frame) for frame in (operation.started.definition, where)]
    texts = [textwrap.dedent("\n".join(function.lines)) for function in functions if function]
    return "\n".join(dict.fromkeys([*texts, run.statement(where), run.statement(operation.site)]))


def _joins_characters(operation: Operation, code: str) -> str:
    """`separator.join(row["text"])`, where the column is text and the function gets single rows."""
    if operation.started.batch_size is not None:
        return ""
    texts = [name for name, kind in operation.started.columns.items() if kind == "text"]
    only_text = len(texts) == len(operation.started.columns)
    cell = r"""\w+\[(?:["']({})["']{})\]""".format("|".join(map(re.escape, texts)), r"|\w+" * only_text)
    aliases = "".join(
        f"|{name}" for name in re.findall(rf"(\w+) = (?:{cell})\s*$", code, re.MULTILINE) for name in name[:1]
    )
    found = re.search(rf"""(?:[\w.]+|"[^"]+"|'[^']+')\.join\(\s*(?:{cell}{aliases})\s*\)""", code)
    return found[0] if found and texts else ""


def _slow_row(run: Run, operation: Operation, group: list[Outlier]) -> Finding:
    worst, where = group[0], _line(operation, group)
    rows = [each.row for each in group if each.rows == 1]
    batch = _batch(operation, worst)
    call = phrases.call(rows if worst.rows == 1 else [], batch)
    typical = timing.typical_call(operation)
    headline = f"{call} {_took(operation, worst)}" + (
        f", where others take {units.duration(typical)}" if typical else ""
    )
    evidence = (
        [f"the input is of ordinary size; the median row is {units.size(operation.sizes.median)}"]
        if operation.sizes
        else []
    )
    if len(group) > 1:
        evidence.append(
            "also slow: " + phrases.listed(f"row {each.row} ({units.duration(each.seconds)})" for each in group[1:])
        )
    fix = f"call {operation.started.function or 'the function'} on {call} alone, and mend this line"
    if re.search(r"\.(match|fullmatch|search|sub|findall|finditer)\(", run.statement(where)):
        fix += ": a pattern with nested quantifiers backtracks exponentially"
    samples = worst.task.samples_by_row.get(worst.row)
    if samples and blocking.in_network_code(max(samples, key=samples.__getitem__)):
        evidence.append("that time went to waiting for the network")
        fix = "give the request a shorter timeout, and handle the row when it fails"
    return Finding("slow-row", "warning", "proved", headline, where, evidence, fix, rows, batch)
