"""What every report is made from."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from mapdoctor.diagnoses import Settled, diagnose
from mapdoctor.diagnoses.analysis import phrases, timing, units
from mapdoctor.diagnoses.finding import SEVERITIES, Finding
from mapdoctor.diagnoses.stall import Stall
from mapdoctor.record.run import Operation, Run
from mapdoctor.wire.enums import EntryPoint, OperationKind
from mapdoctor.wire.events import Limitation


@dataclass
class Verdict:
    runs: Sequence[Run]  # one for each node
    findings: list[Finding]
    block: str | None = None  # only the operations of this watch() block count
    stalls: Sequence[Stall] = ()  # the processes that stand still now

    @classmethod
    def of(cls, runs: Sequence[Run], block: str | None = None, settled: Settled | None = None) -> "Verdict":
        findings, stalls = diagnose(runs, settled, block)
        return cls(runs, findings, block, stalls)

    @functools.cached_property
    def operations(self) -> list[tuple[Run, Operation]]:
        """In the order in which they began. Opening a builder counts only where something was found in it."""
        named = {operation for finding in self.findings for operation in finding.operations}
        pairs = [
            (run, operation)
            for run in self.runs
            for operation in run.operations.values()
            if (operation.kind != OperationKind.OPEN or operation in named)
            and (self.block is None or self.block in operation.started.blocks)
        ]
        pairs.sort(key=lambda pair: pair[0].clock(pair[1].started.t))
        return pairs

    @property
    def loud(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity != "note"]

    @property
    def limitations(self) -> list[Limitation]:
        found = {what: limitation for run in self.runs for what, limitation in run.limitations.items()}
        if damaged := sum(run.damaged_lines for run in self.runs):
            found["damage"] = Limitation(f"{units.count(damaged, 'line')} of the record could not be read")
        return list(found.values())

    @property
    def outcome(self) -> str:
        """One of "finished", "failed", "aborted", "interrupted", "detached" and "unfinished": the worst node's."""
        order = ["aborted", "interrupted", "failed", "unfinished", "detached", "finished"]
        return min((self._outcome_of(run) for run in self.runs), key=order.index)

    def _outcome_of(self, run: Run) -> str:
        if self.block:
            return "finished" if all(operation.succeeded for _, operation in self.operations) else "failed"
        if run.signalled and run.signalled.signal == "abort":
            return "aborted"
        if run.ended is None:
            return "interrupted" if run.signalled else "unfinished"
        if run.header.entry_point == EntryPoint.ATTACH:
            return "detached"
        return "finished" if run.ended.status == 0 else "interrupted" if run.signalled else "failed"

    @functools.cached_property
    def summary(self) -> str:
        """One line, such as "no problems found in 2 operations (4,000 rows, 3.1 s)"."""
        operations = self.operations
        counts = [(severity, sum(each.severity == severity for each in self.findings)) for severity in SEVERITIES]
        found = phrases.listed(units.count(number, severity) for severity, number in counts if number)
        if not self.loud:
            found = f"no problems and {found}" if found else "no problems found"
        if not operations:
            return f"{found}; no datasets operation was seen"
        rows = units.count(sum(timing.rows_done(operation) for _, operation in operations), "row")
        seconds = units.duration(self._busy_seconds())
        return f"{found} in {units.count(len(operations), 'operation')} ({rows}, {seconds})"

    def _busy_seconds(self) -> float:
        """The time in which any operation ran. They come in order, so no list of spans has to be held."""
        seconds, reached = 0.0, -math.inf
        for run, operation in self.operations:
            start, stop = max(reached, run.clock(operation.started.t)), run.clock(operation.until)
            seconds, reached = seconds + max(0.0, stop - start), max(reached, stop)
        return seconds
