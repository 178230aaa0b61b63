"""Cost that grows: with the size of the batch, or as the job goes."""

import bisect
import re
import statistics
from collections.abc import Iterator
from itertools import pairwise

from mapdoctor.diagnoses.analysis import stacks, thresholds, timing, units
from mapdoctor.diagnoses.finding import TOO_SLOW, Confidence, Explanation, Finding, Severity
from mapdoctor.record.run import Operation, Run, Task
from mapdoctor.wire.frames import Frame

EXPLANATIONS = {
    "superlinear-batch": Explanation(
        TOO_SLOW,
        "cost per row grows with the batch",
        "`sum(lists, [])` and concatenation in a loop copy all that came before, once for every row of the batch.",
        "The hot line is a form that is known to be quadratic (likely), and the shard's shorter last batch was cheaper "
        "per row (proved). Your function is never called an extra time to find out.",
        "Use `list(itertools.chain.from_iterable(lists))`, or collect the parts and join them once.",
    ),
    "throughput-decay": Explanation(
        TOO_SLOW,
        "cost per byte rises as the job goes",
        "The function searches or copies something that grows with every row, such as a list of keys seen so far.",
        "In most workers, each quarter of the rows cost more than the one before, by bytes and with time spent waiting "
        "for a core left out, and the last cost at least twice the first.",
        "Use a set or a dict for look-ups, and keep nothing that grows on the hot line.",
    ),
}

_CHAIN = "use list(itertools.chain.from_iterable(...)), which copies each item once"
_QUADRATIC = [  # pattern, whether it needs a loop around it, the fix
    (r"\bsum\(.*,\s*(start=)?(\[\]|\(\)|list\(\))\s*\)", False, _CHAIN),
    (r"\breduce\(\s*(operator\.)?(add|concat|lambda (\w+), (\w+): \3 \+ \4)", False, _CHAIN),
    (r"([\w.]+) = \1 \+ ", True, "extend the list in place, or collect the parts and join them once"),
    (
        r"([\w.]+) = \w+\.(concatenate|concat|append|cat|[vh]stack)\(.*\1",
        True,
        "collect the parts in a list, and concatenate once after the loop",
    ),
    (r"(\w+) = \1\[\w+:\]", True, "step through it by index instead of slicing off its front"),
    (r"\.pop\(0\)|\.insert\(0,", True, "use a collections.deque"),
    (r"\.(index|count|remove)\(|(if|=|not) .*\b in (?!range)\w+\s*(:|$|\])", True, "look items up in a set or a dict"),
]


def of_operation(run: Run, operation: Operation) -> Iterator[Finding]:
    in_function = timing.breakdown(operation)["function"]
    if thresholds.matters(operation, in_function, 0.3):
        yield from _decay(run, operation)
        if operation.started.batch_size is not None:
            yield from _superlinear(run, operation, in_function)


def _quadratic_fix(run: Run, frame: Frame) -> str | None:
    line, text = run.source(frame), " ".join(run.statement(frame).split())
    in_loop = bool(line and any(head.startswith(("for ", "while ")) for head in line.within)) or " for " in text
    return next((fix for pattern, loop, fix in _QUADRATIC if re.search(pattern, text) and (in_loop or not loop)), None)


def _cheaper_last_batch(operation: Operation) -> tuple[int, float] | None:
    """The rows of a short last batch, and how many times dearer a byte was in the full ones."""
    found = []
    for task in operation.tasks:
        step, (start, stop), costs = task.started.step, timing.span(operation, task), task.costs
        rest = (stop - start) % step if step else 0
        if (
            task.succeeded
            and costs
            and costs.last_call > 0.02
            and stop - start > 2 * step
            and step / 20 < rest < step * 0.7
        ):
            full, last = (
                timing.bytes_between(operation, start, stop - rest),
                timing.bytes_between(operation, stop - rest, stop),
            )
            if full and last:
                found.append((rest, (task.progress.function - costs.last_call) / full / (costs.last_call / last)))
    return min(found, key=lambda each: each[1], default=None)


def _superlinear(run: Run, operation: Operation, in_function: float) -> Iterator[Finding]:
    rows = max(
        (
            min(task.started.step or operation.started.batch_size or 0, task.started.rows or 1 << 60)
            for task in operation.tasks
        ),
        default=0,
    )
    hot = stacks.hot_lines(operation)
    if hot:
        suspects = [(frame, share * operation.seconds) for frame, share in hot[:2]]
    else:  # no samples: look for the plainest form in the function's text
        function = run.function_at(operation.started.definition)
        lines = enumerate(function.lines, function.start) if function else ()
        suspects = [
            (Frame(function.file, n, operation.started.function), in_function)
            for n, text in lines
            if function and re.search(_QUADRATIC[0][0], text)
        ]
    measured = _cheaper_last_batch(operation)
    for frame, seconds in suspects:
        fix, lost = _quadratic_fix(run, frame) if hot else _CHAIN, min(in_function, seconds)
        confirmed = measured is not None and measured[1] > 1.3
        refuted = measured is not None and measured[1] < 1.1 and fix != _CHAIN
        if (
            rows < 50
            or refuted
            or not thresholds.matters(operation, lost, 0.3)
            or not (fix or (measured and measured[1] > 2.5))
        ):
            continue
        evidence = [
            f"this line takes {units.share(lost, operation.seconds)} of the map's {units.duration(operation.seconds)}"
        ]
        evidence += [f"it goes over all that came before for each of a batch's {rows:,} rows"] if fix else []
        if measured and confirmed:
            last = f"the last one, of {measured[0]:,} rows"
            evidence.append(f"a byte costs {units.times(measured[1])} as much in a full batch as in {last}")
        yield Finding(
            "superlinear-batch",
            Severity.WARNING,
            Confidence.PROVED if confirmed and fix else Confidence.LIKELY,
            f"the cost of a batch in {operation.name} grows faster than its size",
            frame,
            evidence,
            fix or "lower batch_size, or make this line linear in the size of the batch",
            seconds_lost=lost,
            explains=("num-proc",),
        )
        return


def _quarters(operation: Operation, task: Task) -> list[float] | None:
    """Seconds in the function, per byte or else per row, in each quarter of the rows done after the first call."""
    points = [
        (beat.progress.done, beat.progress, beat.t)
        for beat in task.beats
        if beat.progress.calls and beat.quiet < 0.5 + task.seconds / 10
    ]
    points += [(task.progress.done, task.progress, task.until)] if task.succeeded else []
    if len(points) < 6 or task.progress.calls < 8 or points[-1][0] - points[0][0] < 8:
        return None
    done = [each[0] for each in points]
    costs = [
        progress.function - progress.waited * progress.function / max(1e-9, t - task.started.t)
        for _, progress, t in points
    ]

    def cost_at(row: float) -> float:
        index = min(max(1, bisect.bisect_left(done, row)), len(done) - 1)
        part = (row - done[index - 1]) / (done[index] - done[index - 1]) if done[index] > done[index - 1] else 0.0
        return costs[index - 1] + part * (costs[index] - costs[index - 1])

    edges = [round(done[0] + (done[-1] - done[0]) * quarter / 4) for quarter in range(5)]
    start = task.started.start
    sizes = [timing.bytes_between(operation, start + low, start + high) or high - low for low, high in pairwise(edges)]
    if not min(sizes) or max(sizes) > 1.5 * min(sizes):
        return None  # rows of other sizes may cost otherwise
    return [(cost_at(high) - cost_at(low)) / size for (low, high), size in zip(pairwise(edges), sizes)]


def _decay(run: Run, operation: Operation) -> Iterator[Finding]:
    measured = {task: costs for task in operation.tasks if task.seconds > 2 and (costs := _quarters(operation, task))}
    rising = {
        task: costs
        for task, costs in measured.items()
        if costs[0] > 0
        and costs[-1] > 2 * costs[0]
        and all(later > 1.08 * earlier for earlier, later in pairwise(costs))
    }
    if not rising or 2 * len(rising) < len(measured):
        return
    lost = statistics.fmean(
        task.progress.function * (1 - costs[0] / statistics.fmean(costs)) for task, costs in rising.items()
    )
    if not thresholds.matters(operation, lost, 0.2, 1.0):
        return
    costs = max(rising.values(), key=lambda each: each[-1] / each[0])
    where = stacks.hottest_line(operation)
    searches = re.search(r"\bin \w|\.(index|count|remove)\(", run.statement(where))
    ratio = units.times(costs[-1] / costs[0])
    yield Finding(
        "throughput-decay",
        Severity.WARNING,
        Confidence.PROVED,
        f"{operation.name} slows down as it goes: its latest rows cost {ratio} as much as its first",
        where,
        [
            f"cost per byte, by quarter of the rows: {', '.join(f'{cost / costs[0]:.1f}' for cost in costs)}",
            f"at its first pace it would have saved {units.duration(lost)}, or {units.share(lost, operation.seconds)}",
        ],
        "this line searches something that keeps growing: make it a set or a dict"
        if searches
        else "find what this line goes over or copies that grows with every row, and bound it",
        seconds_lost=lost,
        explains=("num-proc", "superlinear-batch"),
    )
