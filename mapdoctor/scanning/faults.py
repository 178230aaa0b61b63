"""Why a file cannot be read, in words that quote none of its content."""

import codecs
import io
import json
import re
from pathlib import Path

import datasets

from mapdoctor.scanning import sources
from mapdoctor.wire.errors import MapdoctorError

_JSON_TYPES = {dict: "an object", list: "a list", str: "a string", bool: "true or false"}
_ONE_OBJECT_A_LINE = "write one JSON object on each line"


def has_json_rows(path: Path) -> bool:
    """False for a blank file, which the loader fails on. An encoding that it would misread is an error."""
    with sources.opened(path) as file:
        head = file.read(4096)
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in head[:4]:
            raise MapdoctorError(f"{path} is in {json.detect_encoding(head).upper()}, not UTF-8", "save it as UTF-8")
        head = head.removeprefix(codecs.BOM_UTF8)
        while head.isspace():
            head = file.read(4096)
    return bool(head)


def explain(path: Path, loader: str | None, error: Exception, show_data: bool) -> MapdoctorError:
    if isinstance(error, PermissionError):
        return MapdoctorError(f"cannot read {path}: permission denied")
    try:
        if found := _json_fault(path) if loader == "json" else _read_through(path):
            return found
    except Exception as damage:  # each decompressor has errors of its own
        return MapdoctorError(f"{path} is damaged or cut short: {reason(damage, show_data)}", "copy or write it again")
    remedy = _ONE_OBJECT_A_LINE if loader == "json" else f"check that it is a whole {str(loader).title()} file"
    return MapdoctorError(f"datasets {datasets.__version__} cannot read {path}: {reason(error, show_data)}", remedy)


def reason(error: BaseException, show_data: bool) -> str:
    message = str(error).strip().partition("\n")[0]
    if not show_data:
        # Arrow quotes the value at fault, or puts it after "value".
        message = re.sub(r"""(['"]|(?<=value )|(?<=parse:)).*""", "...", message)
    return message[:300] or type(error).__name__


def _read_through(path: Path) -> MapdoctorError | None:
    """Lets a decompressor raise its own error."""
    with sources.opened(path) as file:
        while sources.compression_of(path) and file.read(1 << 20):
            pass
    return None


def _json_fault(path: Path) -> MapdoctorError | None:
    first_seen: dict[str, tuple[str, int]] = {}
    constants: list[str] = []
    with sources.opened(path) as file:
        lines = io.TextIOWrapper(file, "utf-8-sig", "surrogateescape")
        for number, line in enumerate(lines, 1):
            if not line.strip(" \t\r\n"):
                continue
            place = f"line {number} of {path}"
            if re.search("[\udc80-\udcff]", line):
                return MapdoctorError(f"{place} is not UTF-8", "save the file as UTF-8")
            if not first_seen and (line.lstrip().startswith("[") or line.strip() == "{"):
                return _document_fault(path, "\n" * (number - 1) + line + lines.read())
            try:
                row = json.loads(line, parse_constant=constants.append)
            except json.JSONDecodeError as error:
                return MapdoctorError(f"{place} is not JSON: {_syntax(error)}", _ONE_OBJECT_A_LINE)
            if constants:
                return MapdoctorError(f"{place} has {constants[0]}, which is not JSON", "write null in its place")
            if not isinstance(row, dict):
                return MapdoctorError(f"{place} is not a JSON object", _ONE_OBJECT_A_LINE)
            for column, value in row.items():
                if value is None:
                    continue
                kind = _JSON_TYPES.get(type(value), "a number")
                earlier, earlier_number = first_seen.setdefault(column, (kind, number))
                if kind != earlier:
                    return MapdoctorError(
                        f'column "{column}" is {earlier} on line {earlier_number} but {kind} on {place}',
                        "give each column one type, and write null for a missing value",
                    )
    return None


def _document_fault(path: Path, text: str) -> MapdoctorError | None:
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        return MapdoctorError(f"line {error.lineno} of {path} is not JSON: {_syntax(error)}", _ONE_OBJECT_A_LINE)
    with sources.opened(path) as file:
        if file.read(3) == codecs.BOM_UTF8:
            return MapdoctorError(
                f"{path} is one JSON document with a byte-order mark, which this version of datasets cannot read",
                "save it as UTF-8 without the mark",
            )
    return None


def _syntax(error: json.JSONDecodeError) -> str:
    return f"{error.msg.removesuffix(' at').removesuffix(' starting')} at column {error.colno}"
