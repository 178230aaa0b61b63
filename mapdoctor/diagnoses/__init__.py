"""Pure functions from a record to findings.

Each module in `kinds/` has `EXPLANATIONS`, and one or both of `of_operation(run, operation)` and `of_job(runs)`,
which yield findings. Nothing else needs to know of it.
"""

import functools
import importlib
import pkgutil
from collections.abc import Iterable, Sequence
from dataclasses import replace
from types import ModuleType

from mapdoctor.diagnoses import kinds
from mapdoctor.diagnoses.analysis import phrases, units
from mapdoctor.diagnoses.finding import SEVERITIES, Explanation, Finding
from mapdoctor.record.run import Operation, Run

Settled = dict[Operation, list[Finding]]
_SETTLING_SECONDS = 3  # the last samples and exit statuses arrive after an operation's end


@functools.cache
def _modules() -> list[ModuleType]:
    return [importlib.import_module(f"{kinds.__name__}.{each.name}") for each in pkgutil.iter_modules(kinds.__path__)]


def explanations() -> dict[str, Explanation]:
    return {kind: explanation for module in _modules() for kind, explanation in module.EXPLANATIONS.items()}


def diagnose(runs: Sequence[Run], settled: Settled | None = None, block: str | None = None) -> list[Finding]:
    """All findings, the most serious first.

    `settled` keeps those of finished operations from one call to the next. `block` limits them to one watch() block.
    """
    settled = {} if settled is None else settled
    found: list[Finding] = []
    for run in runs:
        for operation in run.operations.values():
            own = settled[operation] if operation in settled else _of_operation(run, operation)
            if operation.ended and run.now - operation.ended.t > _SETTLING_SECONDS:
                settled[operation] = own
            found += own
    for module in _modules():
        found += module.of_job(runs) if hasattr(module, "of_job") else []
    if block:
        found = [each for each in found if any(block in operation.started.blocks for operation in each.operations)]
    merged = [_completed(runs, finding) for finding in _merged(_causes_only(found))]
    return sorted(merged, key=_order)


def _order(finding: Finding) -> tuple[int, float]:
    return SEVERITIES.index(finding.severity), -finding.seconds_lost


def _of_operation(run: Run, operation: Operation) -> list[Finding]:
    found: list[Finding] = []
    for module in _modules():
        found += module.of_operation(run, operation) if hasattr(module, "of_operation") else []
    for finding in found:
        finding.operations = [operation]
        if finding.severity == "error" and operation.succeeded:
            finding.severity = "warning"
            if operation.started.options.rebalance:
                finding.evidence.append(_cure(operation))
        finding.hang = finding.hang and operation.running
    return found


def _cure(operation: Operation) -> str:
    if operation.actions("forkserver"):
        return "cured: mapdoctor ran the remaining work from a clean fork server, and it finished"
    if operation.actions("dropped"):
        return "mapdoctor dropped the bad rows, and the rest finished"
    return "cured: mapdoctor replaced the worker and ran its rows again, and they finished"


def _causes_only(found: list[Finding]) -> list[Finding]:
    symptoms = {
        (operation, kind)
        for finding in found
        for operation in finding.operations
        for kind in finding.explains
        if finding.severity != "note"
    }
    return [
        finding
        for finding in found
        if finding.hang or not any((operation, finding.kind) in symptoms for operation in finding.operations)
    ]


def _merged(found: Iterable[Finding]) -> Iterable[Finding]:
    groups: dict[object, list[Finding]] = {}
    for finding in sorted(found, key=lambda finding: (not finding.hang, *_order(finding))):
        groups.setdefault(finding.key, []).append(finding)
    for worst, *others in groups.values():
        operations = list(dict.fromkeys(each for finding in (worst, *others) for each in finding.operations))
        lost = worst.seconds_lost + sum(other.seconds_lost for other in others if other.operations != worst.operations)
        evidence = list(worst.evidence)
        if len(operations) > len(worst.operations):
            cost = f", costing {units.duration(lost)} in all" if lost >= 1 else ""
            evidence.append(f"found in {len(operations)} calls from this line{cost}; the figures are the worst one's")
        pids = [pid for finding in (worst, *others) for pid in finding.pids]
        yield replace(worst, operations=operations, seconds_lost=lost, evidence=evidence, pids=pids)


def _completed(runs: Sequence[Run], finding: Finding) -> Finding:
    lines = (run.source(finding.where) for run in runs)
    finding.source = next((line.text for line in lines if line), None)
    if finding.operations:
        operation = finding.operations[0]
        for row in finding.rows[:3]:
            finding.evidence += phrases.origin(operation, row)
        if operation.process.rank is not None and "rank" not in finding.headline:
            finding.headline = f"rank {operation.process.rank}: {finding.headline}"
    return finding
