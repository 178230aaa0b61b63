"""Follows a row back through its indices mapping and slices, to its Arrow file and the file it was loaded from."""

import contextlib
import os
import struct
from collections.abc import Iterator

from mapdoctor.record.observations import Origin
from mapdoctor.wire import debug
from mapdoctor.wire.mailbox import Layout, Mailbox

_MOST_BYTES_COUNTED = 300_000_000
_HEADER_LINES = {".jsonl": 0, ".json": 0, ".ndjson": 0, ".txt": 0, ".csv": 1, ".tsv": 1}


def locate(mailbox: Mailbox, op: str, row: int) -> Origin:
    origin, layout = Origin(op, row), mailbox.fetch(Layout, op)
    if layout is None:
        return origin
    origin.preview = layout.previews.get(str(row))
    stored = _mapped_row(mailbox.path("indices", op), row) if layout.mapped else row
    for segment in layout.segments if stored is not None else []:
        assert stored is not None
        if stored < segment.rows:
            origin.arrow_file, origin.position = segment.file, segment.position + stored
            if segment.split_position is not None:
                origin.split_position = segment.split_position + stored
                _find_in_data_files(origin, layout, origin.split_position)
            break
        stored -= segment.rows
    return origin


def _mapped_row(path: str, row: int) -> int | None:
    with contextlib.suppress(OSError, struct.error), open(path, "rb") as file:
        file.seek(8 * row)
        return int(struct.unpack("q", file.read(8))[0])
    return None


def _find_in_data_files(origin: Origin, layout: Layout, position: int) -> None:
    """Count lines, and trust the count only if it comes to the split's number of rows."""
    files = layout.data_files
    if len(files) == 1:
        origin.data_file, origin.data_position = files[0], position
    with debug.ignoring("finding a row in its data file", OSError):
        if any(os.path.splitext(file)[1] not in _HEADER_LINES for file in files):
            return
        if sum(map(os.path.getsize, files)) > _MOST_BYTES_COUNTED:
            return
        total, found = 0, None
        for file in files:
            for row, line in enumerate(_row_lines(file)):
                found = (file, row, line) if total == position else found
                total += 1
        if found and total == layout.split_rows:
            origin.data_file, origin.data_position, origin.data_line = found


def _row_lines(path: str) -> Iterator[int]:
    extension = os.path.splitext(path)[1]
    header = _HEADER_LINES[extension]
    with open(path, "rb") as file:
        for number, line in enumerate(file, 1):
            if number > header and (extension == ".txt" or not line.isspace()):
                yield number
