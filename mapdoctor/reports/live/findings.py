"""The findings, in as much detail as their lines allow."""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from mapdoctor.diagnoses.analysis import phrases
from mapdoctor.diagnoses.finding import Finding
from mapdoctor.reports.live import cells

_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}
_HEADLINE, _FIX, _EVIDENCE = range(3)


def findings(found: Sequence[Finding], width: int, height: int) -> list[Text]:
    """The first finding is the last to lose detail."""
    if not found:
        return []
    console = Console(width=width)  # only to measure text
    for first, others in ((_EVIDENCE, _EVIDENCE), (_EVIDENCE, _HEADLINE), (_FIX, _HEADLINE), (_HEADLINE, _HEADLINE)):
        blocks = [
            _block(console, finding, others if place else first)
            for place, finding in enumerate(found[:height] or found)
        ]
        if sum(map(len, blocks)) <= height and len(blocks) == len(found):
            return [line for block in blocks for line in block]
    lines = blocks[0][: max(1, height - (len(found) > 1))]
    if len(found) > 1:
        kinds = phrases.listed(finding.kind for finding in found[1:])
        lines.append(cells.plain(f"and {len(found) - 1} more: {kinds}", "dim"))
    return lines


def _block(console: Console, finding: Finding, detail: int) -> list[Text]:
    label = (f"{finding.severity}[{finding.kind}]", _STYLES.get(finding.severity, ""))
    lines = _wrapped(console, "", Text.assemble(label, ": ", cells.plain(finding.headline)))
    if detail >= _FIX and finding.where:
        place = cells.plain(finding.where.place)
        lines.append(Text.assemble(("  --> ", "blue"), place, "  ", cells.plain(finding.source or "", "dim")))
    for evidence in finding.evidence if detail >= _EVIDENCE else ():
        lines += _wrapped(console, "  = ", cells.plain(evidence))
    if detail >= _FIX and finding.fix:
        lines += _wrapped(console, "  fix: ", cells.plain(finding.fix), "bold green")
    return lines


def _wrapped(console: Console, lead: str, text: Text, style: str = "blue") -> list[Text]:
    indent = max(2, len(lead))
    first, *rest = text.wrap(console, max(10, console.width - indent))
    return [Text.assemble((lead, style), first), *(Text.assemble(" " * indent, line) for line in rest)]
