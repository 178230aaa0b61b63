"""The start of a row's largest value, for --show-data."""

import reprlib

import pyarrow as pa

from mapdoctor.injob import sizes as arrow_sizes

_CHARACTERS = 68


def preview(cells: pa.Table) -> str:
    if not cells.num_columns:
        return "holds nothing"
    try:
        value = cells.column(cells.column_names.index(arrow_sizes.largest_column(cells, 0)))[0].as_py()
    except (ValueError, OverflowError):
        return "holds a value that Python cannot represent"
    short = reprlib.Repr()
    short.maxstring = short.maxother = _CHARACTERS
    return f"holds {short.repr(value)}"
