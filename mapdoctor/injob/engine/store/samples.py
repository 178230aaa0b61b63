"""Saved rows and fresh results in one form, so that they can be compared column by column."""

import io
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa

from mapdoctor.injob.engine import stock
from mapdoctor.injob.engine.plan.ledger import Shape
from mapdoctor.injob.engine.plan.messages import Call
from mapdoctor.injob.engine.store import journal, results
from mapdoctor.injob.engine.store.encoding import Header
from mapdoctor.injob.engine.store.journal import Part, PartKind, Span
from mapdoctor.injob.engine.store.results import Calls
from mapdoctor.injob.usercode import identity
from mapdoctor.wire.state import State

Columns = dict[str, str]  # digests by column


class SavedCall(NamedTuple):
    """A call whose result is the first thing in a part of a journal."""

    call: Call
    part: Part
    header: Part | None
    starts_stream: bool


def saved_calls(shape: Shape, pieces: dict[str, list[Span]]) -> Iterator[SavedCall]:
    parts = (part for spans in pieces.values() for part in journal.parts_of(spans))
    header = next((part for part in parts if part.kind is PartKind.HEADER), None)
    for span in (span for spans in pieces.values() for span in spans):
        part = next((each for each in span.parts if each.kind is not PartKind.HEADER), None)
        rows = shape.call_at(span.start)
        if part and (header or part.kind is PartKind.CALLS) and not any(row in rows for row in span.dropped):
            yield SavedCall(Call(shape, rows, State(span.began)), part, header, header in span.parts)


def compare(folder: str, saved: SavedCall, fresh: bytes) -> tuple[Columns, Columns]:
    """The saved result of a call, and a fresh one."""
    header = Header.loads(journal.content(folder, saved.header.extent)) if saved.header else None
    data = journal.content(folder, saved.part.extent) if saved.part.kind is PartKind.CALLS else None
    if data is not None:
        calls = results.unpickled(data)
        calls.values = calls.values[:1]
        return _columns(_encoded(results.whole_group([calls], pa.schema([])), None)), columns_of(fresh)
    assert header
    table = _encoded(results.whole_group([results.unpickled(fresh)], header.schema), header)
    before = _first_rows(folder, saved, header, table.num_rows)
    return _columns(before), _columns(table)


def columns_of(result: bytes) -> Columns:
    return _columns(_encoded(results.whole_group([results.unpickled(result)], pa.schema([])), None))


def _first_rows(folder: str, saved: SavedCall, header: Header, rows: int) -> pa.Table:
    extent, batches = saved.part.extent, list[pa.RecordBatch]()
    with pa.memory_map(f"{folder}/{extent.file}") as file:
        data = file.read_at(extent.length, extent.offset) if not saved.starts_stream else None
        file.seek(extent.offset)
        reader = pa.ipc.open_stream(file if data is None else header.message + data)
        while sum(map(len, batches)) < rows and (data is not None or file.tell() < extent.offset + extent.length):
            if (batch := next(iter(reader), None)) is None:
                break
            batches.append(batch)
        return pa.Table.from_batches(batches, header.schema).slice(0, rows)


def _encoded(calls: Calls, header: Header | None) -> pa.Table:
    if not calls.values:
        return pa.table({})
    stream = io.BytesIO()
    writer = stock.new_writer(calls.settings, stream, (header.schema, header.features) if header else None)
    for value in calls.values:
        getattr(writer, calls.method)(value, **calls.keywords)
    writer.finalize(close_stream=False)
    return pa.ipc.open_stream(stream.getvalue()).read_all() if stream.tell() else pa.table({})


def _columns(table: pa.Table) -> Columns:
    return {name: identity.digest(table[name].to_pylist()) for name in table.column_names} if len(table) else {}


def differing(first: Columns, second: Columns) -> set[str]:
    return {name for name in (*first, *second) if first.get(name) != second.get(name)}
