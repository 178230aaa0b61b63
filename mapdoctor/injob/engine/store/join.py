"""Makes one Arrow stream of a shard's pieces. Encoded groups are copied, and the rest is replayed in order.

Where it may, the stream grows at the end of the first piece's file, so that this piece is not copied at all.
"""

import contextlib
import functools
from itertools import takewhile

from mapdoctor.injob.engine import stock
from mapdoctor.injob.engine.plan.messages import Join
from mapdoctor.injob.engine.store import journal, results
from mapdoctor.injob.engine.store.encoding import Encoder, Header
from mapdoctor.injob.engine.store.journal import (
    Output,
    Part,
    PartKind,
    Span,
    UnsplittableError,
    agreed_method,
)


class _Stream:
    def __init__(self, folder: str, task: Join, output: Output | None, header: Header | None) -> None:
        self._folder, self._shape, self._output = folder, task.shape, output
        self.header = header
        self._encoder: Encoder | None = None
        self._group: list[results.Calls] = []
        self._group_end = 0

    def add(self, part: Part) -> None:
        if part.kind is PartKind.CALLS:
            if part.stop > self._group_end:
                self.end_group()
            self._group.append(results.unpickled(journal.content(self._folder, part.extent)))
            self._group_end = self._shape.group_at(part.stop - 1).stop
        elif part.kind is PartKind.ARROW:
            self.end_group()
            self._encoder = None  # it would not know of the dictionaries in between
            if self.header is None or self.header.digest != part.schema:
                raise UnsplittableError("the function gave other types when its first rows ran again")
            if self._output is not None:
                for block in journal.blocks(self._folder, part.extent):
                    self._output.write(block)

    def end_group(self) -> None:
        parts, self._group = self._group, []
        if parts:
            self._encoder = self._encoder or Encoder(self._output, parts[0].settings, self.header)
            group = results.whole_group(parts, stock.expected_schema(self._encoder.writer))
            if group.values:
                self._encoder.write_group(group, self._shape.merges)
            self.header = self._encoder.header

    def finish(self) -> None:
        self.end_group()
        if self._encoder:
            self._encoder.finish()
            self.header = self._encoder.header


def join(folder: str, task: Join) -> None:
    pieces = [journal.read_to(folder, name, stop) for name, stop in task.pieces]
    spans = [span for piece in pieces for span in piece]
    method = functools.reduce(agreed_method, (span.method for span in spans), "")
    parts = journal.parts_of(spans)
    # Calls that come before the first piece's header gave no rows.
    head = journal.parts_of(pieces[0])
    first = next((n for n, part in enumerate(head) if part.kind is PartKind.HEADER), None)
    kept = [] if first is None else list(takewhile(lambda part: part.kind is not PartKind.CALLS, head[first:]))
    header = Header.loads(journal.content(folder, kept[0].extent)) if kept else None
    kept = kept if task.in_place else []
    rest = parts[(first or 0) + len(kept) :]
    if task.schema_only:
        _announce_schema(folder, task, _Stream(folder, task, None, header), rest)
        return
    last = kept[-1].extent if kept else None
    output = (
        Output(folder, last.file, last.offset + last.length) if last else Output(folder, task.name + journal.ARROWS)
    )
    with contextlib.closing(output), contextlib.closing(Output(folder, task.name + journal.PICKLES)) as pickles:
        stream = _Stream(folder, task, output, header)
        for part in rest:
            stream.add(part)
        stream.finish()
        if stream.header:
            if not kept:
                pickles.write(stream.header.dumps())
                kept.append(Part(PartKind.HEADER, pickles.take()))
            kept.append(Part(PartKind.ARROW, output.take(), schema=stream.header.digest))
        for extent in (span.inputs for span in spans if span.inputs):
            pickles.write(journal.content(folder, extent))
        inputs = pickles.take() if any(span.inputs for span in spans) else None
        if not task.in_place:
            output.sync()
            pickles.sync()
    dropped = [row for span in spans for row in span.dropped]
    errors = [error for span in spans for error in span.errors]
    whole = Span(0, task.shape.rows, kept, method, dropped, ended=spans[-1].ended, inputs=inputs, errors=errors)
    journal.append(folder, task.name, whole)


def _announce_schema(folder: str, task: Join, stream: _Stream, parts: list[Part]) -> None:
    if stream.header is None:
        for part in takewhile(lambda part: part.kind is PartKind.CALLS and part.stop <= task.shape.group, parts):
            stream.add(part)
        stream.end_group()
    if stream.header:
        stream.header.announce(folder, task.shape.rank)
