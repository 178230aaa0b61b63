"""Findings on a terminal, in the manner of a compiler's diagnostics."""

import contextlib
import enum
import os
import re
import shlex
from pathlib import Path
from typing import TextIO

from mapdoctor.diagnoses.analysis import phrases, stacks, timing, units
from mapdoctor.diagnoses.finding import Confidence, Finding, Severity
from mapdoctor.reports.verdict import Verdict
from mapdoctor.wire.enums import EntryPoint
from mapdoctor.wire.frames import Frame

Line = list[tuple[str, str]]  # (text, rich style)
_COLOURS = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}
_CONTROL = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_STACK_FRAMES = 8
_MOST_HEADLINES = 5
_MOST_OPERATIONS = _MOST_TASKS = 8
_NARROWEST_WRAP = 40  # columns
PLACE_MARGIN = "  --> "


def printable(text: str) -> str:
    """Users' text on one line, with nothing in it that a terminal would act on."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def short_path(file: str) -> str:
    with contextlib.suppress(OSError, ValueError):
        return str(Path(file).relative_to(os.getcwd()))
    return re.sub(r".*/(site-packages|dist-packages|lib/python3\.\d+)/", "", file)


def frame_text(frame: Frame) -> str:
    return f"{short_path(frame.file)}:{frame.line} in {frame.function}"


def _head(finding: Finding) -> Line:
    return [(f"{finding.severity}[{finding.kind}]", _COLOURS[finding.severity]), (f": {finding.headline}", "bold")]


class Detail(enum.IntEnum):
    """How much of a finding is shown. Each level includes those before it."""

    HEADLINE = enum.auto()
    FIX = enum.auto()  # and the user's line
    EVIDENCE = enum.auto()
    FULL = enum.auto()  # the stacks, and the whole path of the user's line


def finding_lines(finding: Finding, detail: Detail = Detail.FULL) -> list[Line]:
    """Every line but the first begins with its margin."""
    lines = [_head(finding)]
    if detail is Detail.HEADLINE:
        return lines
    if finding.where and detail < Detail.FULL:
        lines.append(
            [(PLACE_MARGIN, "blue"), (f"{finding.where.place}  ", ""), ((finding.source or "").strip(), "dim")]
        )
    elif finding.where:
        lines.append([(PLACE_MARGIN, "blue"), (frame_text(finding.where), "")])
        if finding.source:
            lines.append([(f"  {finding.where.line:>3} | ", "blue"), (finding.source.rstrip(), "")])
    if detail >= Detail.EVIDENCE:
        lines += [[("  = ", "blue"), (evidence, "")] for evidence in finding.evidence]
    for label, stack in finding.stacks.items() if detail is Detail.FULL else ():
        lines.append([("  = ", "blue"), (f"{label}, innermost first:", "")])
        lines += [[("      ", ""), (frame_text(frame), "dim")] for frame in stack[: -_STACK_FRAMES - 1 : -1]]
    return [*lines, [("  fix: ", "bold green"), (finding.fix, "")]]


def summary_lines(verdict: Verdict, folder: Path | None, repeat: bool = False) -> list[Line]:
    """One line for a healthy job. Otherwise the last line is the next command to type."""
    outcome = {
        "aborted": "ended the hung job; ",
        "interrupted": "the job was interrupted; ",
        "unfinished": "the job is still running, or was killed; ",
    }.get(verdict.outcome, "")
    statuses = [run.ended.status for run in verdict.runs if run.ended and run.ended.status]
    if verdict.outcome == "failed" and statuses and verdict.runs[0].header.entry_point == EntryPoint.RUN:
        outcome = f"the job {phrases.status(statuses[0])}; "
    elif verdict.outcome == "failed" and not all(operation.succeeded for _, operation in verdict.operations):
        outcome = "an operation did not finish; "
    head: Line = [("mapdoctor: ", "bold"), (outcome + verdict.summary, "")]
    if not verdict.loud:
        return [[*head, (f"; report in {folder}" if folder else "", "dim")]]
    lines = [head]
    lines += [[("  ", ""), *_head(finding)] for finding in verdict.loud[:_MOST_HEADLINES] if repeat]
    if folder:
        lines.append([("  report: ", "bold"), (str(folder / "report.html"), "")])
        lines.append([("  again:  ", "bold"), (f"mapdoctor report {shlex.quote(str(folder))}", "")])
    return [*lines, [("  more:   ", "bold"), (f"mapdoctor explain {verdict.loud[0].kind}", "")]]


def limitation_lines(what: str, remedy: str) -> list[Line]:
    return [[("mapdoctor: ", "bold"), (what, "")]] + [[("  fix: ", "bold green"), (remedy, "")]] * bool(remedy)


def verdict_lines(verdict: Verdict) -> list[Line]:
    lines = [line for finding in verdict.findings for line in [*finding_lines(finding), []]]
    return lines + [line for each in verdict.limitations for line in limitation_lines(each.what, each.remedy)]


def show(lines: list[Line], stream: TextIO | None, over_job: bool = False) -> None:
    """`over_job` says that the job's progress bar may have left the cursor in the middle of a line."""
    if stream is None or not lines:
        return
    with contextlib.suppress(OSError, ValueError):
        if stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
            text = "\r\x1b[K" * over_job + _coloured(lines, stream)
        else:
            text = "\n" * over_job + "".join("".join(printable(part) for part, _ in line) + "\n" for line in lines)
        encoding = stream.encoding or "utf-8"
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()


def _coloured(lines: list[Line], stream: TextIO) -> str:
    from rich.console import Console  # slow to import, and a log needs none of it
    from rich.text import Text

    width = os.get_terminal_size(stream.fileno()).columns or 80
    console = Console(file=stream, width=width, highlight=False)
    with console.capture() as capture:
        for line in lines:
            text = Text.assemble(*((printable(part), style) for part, style in line))
            indent = len(line[0][0]) if line and line[0][0] in ("  = ", "  fix: ") else 4
            # Paths and commands are left to the terminal to wrap, so that they can be copied whole.
            if text.cell_len <= width or width < _NARROWEST_WRAP or max(map(len, text.plain.split())) > width / 2:
                console.print(text, soft_wrap=True)
                continue
            for number, part in enumerate(text.wrap(console, width - indent)):
                console.print(Text(" " * indent * bool(number)) + part, soft_wrap=True)
    return capture.get()


def _is_refuted(missing: Finding, verdict: Verdict) -> bool:
    """Whether a finding has left the verdict because the job went on, and not because the job was ended."""
    if verdict.outcome == "finished" or (missing.operations and all(each.succeeded for each in missing.operations)):
        return True
    # A warning rests on figures that may cross their threshold many times, so it waits for the final ones.
    return verdict.outcome == "unfinished" and missing.severity == Severity.ERROR


class Announcer:
    """Says each thing once, between the job's own lines."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream
        self._said: set[object] = set()
        self._said_whole: object = None
        self._standing: dict[object, Finding] = {}  # the errors and warnings that were printed, by key

    def _withdrawn(self, verdict: Verdict) -> list[Line]:
        """Take back what was printed and no longer holds. If it comes back, it is printed again."""
        lines: list[Line] = []
        current = {finding.key for finding in verdict.findings}
        for key, finding in list(self._standing.items()):
            if key in current or not _is_refuted(finding, verdict):
                continue
            del self._standing[key]
            self._said -= {(key, severity, confidence) for severity in Severity for confidence in Confidence}
            causes = [each.kind for each in verdict.loud if finding.kind in each.explains]
            why = f"see {causes[0]} instead" if causes else "what the job did next does not support it"
            lines.append([("mapdoctor: ", "bold"), (f"the {finding.kind} {finding.severity} is withdrawn: {why}", "")])
            lines += [[("  = ", "blue"), (f"it said: {finding.headline}", "dim")], []]
        return lines

    def _unsaid(self, verdict: Verdict) -> list[Line]:
        lines = self._withdrawn(verdict)
        for finding in verdict.findings:
            name = (finding.key, finding.severity, finding.confidence)
            was_error = finding.severity == "warning" and (finding.key, "error", finding.confidence) in self._said
            # What is only worth a note can wait for the final figures, unless the job stands still.
            early = (
                finding.severity == "note"
                and finding.kind != "stalled"
                and any(op.running for op in finding.operations)
            )
            if name not in self._said and not was_error and not (early and verdict.outcome == "unfinished"):
                self._said.add(name)
                if finding.severity != Severity.NOTE:
                    self._standing[finding.key] = finding
                lines += [*finding_lines(finding), []]
        for limitation in verdict.limitations:
            if limitation.what not in self._said:
                self._said.add(limitation.what)
                lines += limitation_lines(limitation.what, limitation.remedy)
        return lines

    def news(self, verdict: Verdict) -> None:
        show(self._unsaid(verdict), self._stream, over_job=True)

    def whole(self, verdict: Verdict, why: str) -> None:
        """Say everything again, because the end of the job's log may be all that the user has afterwards."""
        show(self._withdrawn(verdict), self._stream, over_job=True)
        self._unsaid(verdict)
        self._said_whole = [finding.key for finding in verdict.findings]
        head: Line = [("mapdoctor: ", "bold"), (f"{why}; so far, {verdict.summary}", "")]
        show([head, *progress_lines(verdict), *verdict_lines(verdict)], self._stream, over_job=True)

    def closing(self, verdict: Verdict, folder: Path | None) -> None:
        cut_short = verdict.outcome == "interrupted" or verdict.runs[0].ended is None
        cut_short |= any(op.ended is None for _, op in verdict.operations) and verdict.outcome != "aborted"
        show(self._withdrawn(verdict), self._stream, over_job=True)
        lines, repeat = self._unsaid(verdict), True
        if cut_short and self._said_whole != [finding.key for finding in verdict.findings]:
            lines, repeat = [*progress_lines(verdict), *verdict_lines(verdict)], False
        elif sum(line[:1] == _head(each)[:1] for each in verdict.loud for line in lines) >= len(verdict.loud):
            repeat = False
        show([*lines, *summary_lines(verdict, folder, repeat)], self._stream, over_job=cut_short or bool(lines))


def progress_lines(verdict: Verdict) -> list[Line]:
    """Where each unfinished operation stood."""
    lines: list[Line] = []
    for _, operation in [pair for pair in verdict.operations if not pair[1].succeeded][-_MOST_OPERATIONS:]:
        started, done = operation.started, timing.rows_done(operation)
        place = f" at {operation.site.place}" if operation.site else ""
        rows = f"{done:,} of {started.rows:,} rows" if started.rows else units.count(done, "row")
        left = timing.remaining(operation)
        stuck = any(stall.operation is operation and stall.kind for stall in verdict.stalls)
        text = f"{operation.name}{place}: {rows} in {units.duration(operation.seconds)}"
        lines.append(
            [("  ", ""), (text + (f", about {units.duration(left)} left" if left and not stuck else ""), "bold")]
        )
        unfinished = [task for task in operation.tasks if not task.succeeded]
        for task in sorted(unfinished, key=lambda each: each.worker)[:_MOST_TASKS]:
            line = stacks.current_line(task)
            if task.last:
                doing = f"row {task.last.row}, {timing.rate(task):,.4g} rows/s" + (f", at {line.place}" if line else "")
                lines.append([("    ", ""), (f"{phrases.workers(operation, [task])}: {doing}", "")])
    return lines
