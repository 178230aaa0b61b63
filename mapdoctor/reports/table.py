"""Lists for the terminal, which stay readable on a narrow one."""

import contextlib
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from rich.cells import cell_len

from mapdoctor.reports.terminal import Line, printable

_GAP = "  "


def width() -> int:
    """A pipe has no limit, so that `grep` gets each row on one line."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize


def aligned(heads: Sequence[str], rows: Sequence[Line], columns: int) -> list[Line]:
    """A row has one part for each head. If they do not fit, the last goes on a line of its own, and is never cut."""
    table = [[(head, "bold") for head in heads], *([(printable(text), style) for text, style in row] for row in rows)]
    widths = [max(cell_len(text) for text, _ in column) + len(_GAP) for column in zip(*table)]
    padded = [
        [(text + " " * (size - cell_len(text)), style) for (text, style), size in zip(row, widths)] for row in table
    ]
    if sum(widths) - len(_GAP) <= columns:
        return [[*wide[:-1], row[-1]] for wide, row in zip(padded, table)]
    if sum(widths[:-1]) - len(_GAP) <= columns:
        firsts = [[*wide[:-2], row[-2]] for wide, row in zip(padded, table)]
    else:
        firsts = [[(text + _GAP, style) for text, style in row[:-2]] + [row[-2]] for row in table]
    return [line for first, row in zip(firsts[1:], table[1:]) for line in (first, [(_GAP, ""), row[-1]])]


def path_to_type(path: Path) -> str:
    """Short, and quoted for a shell."""
    with contextlib.suppress(ValueError, RuntimeError):
        return "~/" + shlex.quote(str(path.relative_to(Path.home())))
    return shlex.quote(str(path))
