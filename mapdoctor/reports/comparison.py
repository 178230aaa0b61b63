"""Two runs side by side: which operations are the same, how their times differ, and which findings changed."""

import os
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from mapdoctor.diagnoses.analysis import timing, units
from mapdoctor.diagnoses.finding import Finding
from mapdoctor.record.run import Operation
from mapdoctor.reports import figures, terminal
from mapdoctor.reports.terminal import Line
from mapdoctor.reports.verdict import Verdict

_LEAST_RATIO, _LEAST_SECONDS = 1.1, 0.1  # A smaller difference is within the noise of two runs.


@dataclass(eq=False)
class Step:
    """The operations of one run that one line began, with one function and on one split."""

    statement: str
    operations: list[Operation] = field(default_factory=list)

    @property
    def first(self) -> Operation:
        return self.operations[0]

    @property
    def seconds(self) -> float:
        return sum(each.seconds + (each.folded.seconds if each.folded else 0.0) for each in self.operations)

    @property
    def rows(self) -> int:
        return sum(timing.rows_done(each) + (each.folded.rows if each.folded else 0) for each in self.operations)

    @property
    def status(self) -> str:
        statuses = set(map(figures.status_of, self.operations))
        if statuses == {"cached", "finished"}:
            return "partly cached"
        return min(statuses, key=["failed", "unfinished", "finished", "cached"].index)

    @property
    def is_measured(self) -> bool:
        """Its time is that of all its work."""
        return self.status == "finished" and self.seconds > 0 and not self.first.inferred


Pair = tuple[Step | None, Step | None]


def steps_of(verdict: Verdict) -> list[Step]:
    steps: dict[object, Step] = {}
    for run, operation in verdict.operations:
        key = (operation.site, operation.name, operation.split, operation.process.rank)
        steps.setdefault(key, Step(run.statement(operation.site))).operations.append(operation)
    return list(steps.values())


def _file(step: Step) -> str:
    return os.path.basename(step.first.site.file) if step.first.site else ""


# What two steps may have in common, the surest first. A line number is none of them, because edits move lines.
_LIKENESSES: tuple[Callable[[Step], object], ...] = (
    lambda step: (step.first.name, step.statement, step.first.split),
    lambda step: (step.first.name, step.first.split),
    lambda step: (step.first.name, step.first.started.rows),
    lambda step: (_file(step), step.first.split, step.first.started.rows),  # The function was renamed or replaced.
)


def paired(old: list[Step], new: list[Step]) -> list[Pair]:
    """In the new run's order, and then the steps that only the old run has. Like steps are paired in their order."""
    partners: dict[Step, Step] = {}
    for likeness in _LIKENESSES:
        taken = set(partners.values())
        waiting: dict[object, deque[Step]] = defaultdict(deque)
        for step in old:
            if step not in taken:
                waiting[step.first.kind, step.first.process.rank, likeness(step)].append(step)
        for step in new:
            if step not in partners and (like := waiting[step.first.kind, step.first.process.rank, likeness(step)]):
                partners[step] = like.popleft()
    taken = set(partners.values())
    return [*((partners.get(step), step) for step in new), *((step, None) for step in old if step not in taken)]


def lines(old: Verdict, new: Verdict) -> list[Line]:
    pairs = paired(steps_of(old), steps_of(new))
    shown: list[Line] = []
    for pair in pairs:
        shown += _pair_lines(*pair)
    return [*(shown or [[("Neither run has a datasets operation.", "")]]), [], *_finding_lines(old, new, pairs)]


def _title(step: Step) -> str:
    return figures.title(step.first) + (f", split {step.first.split}" if step.first.split else "")


def _pair_lines(old: Step | None, new: Step | None) -> list[Line]:
    step = new or old
    assert step
    title: Line = [(_title(step), "bold")]
    if old and new:
        if old.first.name != new.first.name:
            title.append((f" (in A, {old.first.name})", ""))
        title += _change(old, new)
    return [title, [("  A  ", "blue"), (_figures(old), "")], [("  B  ", "blue"), (_figures(new), "")]]


def _figures(step: Step | None) -> str:
    if step is None:
        return "did not run"
    parts = [units.duration(step.seconds)]
    if step.rows and "cached" not in step.status:
        parts.append(units.count(step.rows, "row"))
        parts += [figures.rate_text(step.rows / step.seconds)] if step.seconds else []
    if (workers := timing.width(step.first)) > 1:
        parts.append(units.count(workers, "worker"))
    if len(step.operations) > 1:
        parts.append(units.count(len(step.operations), "call"))
    return ", ".join(parts if step.status == "finished" else [step.status, *parts])


def _change(old: Step, new: Step) -> Line:
    if not (old.is_measured and new.is_measured):
        return []
    expected, by_row = old.seconds, ""
    if old.rows and new.rows and old.rows != new.rows:
        expected, by_row = old.seconds * new.rows / old.rows, " for each row"
    shorter, longer = sorted((expected, new.seconds))
    if longer < _LEAST_RATIO * shorter or longer - shorter < _LEAST_SECONDS:
        return [(f": about the same{by_row}", "dim")]
    word, style = ("faster", "green") if new.seconds < expected else ("slower", "red")
    return [(": ", ""), (f"{units.times(longer / shorter)} {word}{by_row}", style)]


def _finding_lines(old: Verdict, new: Verdict, pairs: list[Pair]) -> list[Line]:
    pair_of = {operation: pair for pair in pairs for step in pair if step for operation in step.operations}

    def subjects(finding: Finding) -> set[object]:
        """Two findings are the same if they have one of these in common."""
        where = finding.where and (os.path.basename(finding.where.file), finding.where.function)
        return {(finding.kind, pair_of.get(each)) for each in finding.operations} or {(finding.kind, where)}

    in_old = {subject for finding in old.findings for subject in subjects(finding)}
    in_new = {subject for finding in new.findings for subject in subjects(finding)}
    groups: dict[str, list[Finding]] = {"gone": [], "not tested": [], "still there": [], "new": []}
    for finding in old.findings:
        if not subjects(finding) & in_new:
            is_tested = _is_tested([pair_of[each][1] for each in finding.operations if each in pair_of], new)
            groups["gone" if is_tested else "not tested"].append(finding)
    for finding in new.findings:
        groups["still there" if subjects(finding) & in_old else "new"].append(finding)
    shown: list[Line] = []
    for name, findings in groups.items():
        why = ", because B did not do that work to its end" if name == "not tested" else ""
        shown += [[(f"{name}{why}:", "bold")]] if findings else []
        shown += [[("  ", ""), *terminal.headline(finding)] for finding in findings]
    return shown or [[("Neither run has a finding.", "")]]


def _is_tested(steps: list[Step | None], new: Verdict) -> bool:
    """A fault that does not show proves nothing where the work came from the cache, or the job ended before it."""
    ran = [step for step in steps if step]
    return any(step.status == "finished" for step in ran) if ran else new.succeeded
