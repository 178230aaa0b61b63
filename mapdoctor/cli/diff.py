"""`mapdoctor diff`: compares two runs, operation by operation."""

import argparse
import sys
from pathlib import Path

from mapdoctor.diagnoses.analysis import units
from mapdoctor.record import folder as run_folder
from mapdoctor.reports import comparison, table, terminal
from mapdoctor.reports.verdict import Verdict


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", type=Path, metavar="A", help="the earlier run's folder; `mapdoctor runs` lists them")
    parser.add_argument("new", type=Path, metavar="B", help="the later run's folder")


def main(args: argparse.Namespace) -> int:
    old, new = (Verdict.of(list(map(run_folder.load, run_folder.with_nodes(each)))) for each in (args.old, args.new))
    heads = [*_head("A", args.old, old), *_head("B", args.new, new)]
    terminal.show([*heads, [], *comparison.lines(old, new)], sys.stdout)
    return 0


def _head(letter: str, folder: Path, verdict: Verdict) -> list[terminal.Line]:
    what = f"{verdict.runs[0].header.program or 'the job'}, {verdict.outcome}, {units.duration(verdict.seconds)}"
    lines: list[terminal.Line] = [
        [(f"{letter}  ", "bold blue"), (what, ""), (f"  {table.path_to_type(folder)}", "dim")]
    ]
    if damaged := sum(run.damaged_lines for run in verdict.runs):
        lines.append([("   ", ""), (f"{units.count(damaged, 'line')} of its record could not be read", "yellow")])
    return lines
