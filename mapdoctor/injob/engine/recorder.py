"""Takes the place of a piece's writer, and keeps its journal.

A whole write group is encoded at once if the shard's schema is known. Other results are pickled for the join, because
a group's types depend on all of its rows, and the schema on the shard's first group.
"""

import functools
from collections import deque
from typing import Any

from mapdoctor.injob.engine import journal, results, stock
from mapdoctor.injob.engine.encoding import Encoder, Header
from mapdoctor.injob.engine.journal import Output, Part, Span
from mapdoctor.injob.engine.messages import CALLING, PHASE, WRITING, Irregular, Piece
from mapdoctor.injob.engine.results import Calls

SOMETIMES_NONE = "the function returns None for some rows only"
MIXED_KINDS = "the function returns tables for some rows and dicts for others"


class Writer:
    """What `_map_single` writes to. It only collects."""

    def __init__(self) -> None:
        self.settings: dict[str, Any] = {}
        self.finalized = False
        self.values: dict[str, list[Any]] = {method: [] for method in stock.WRITER_METHODS}
        self.keywords: dict[str, Any] = {}
        self.write = self.values["write"].append
        self.write_row = self.values["write_row"].append
        self.write_table = self.values["write_table"].append

    def open(self, settings: dict[str, Any]) -> "Writer":
        self.settings = settings
        return self

    def write_batch(self, batch: Any, **keywords: Any) -> None:
        self.values["write_batch"].append(batch)
        self.keywords = keywords

    def finalize(self) -> None:
        self.finalized = True

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, *error: object) -> None:
        pass


class Recorder:
    def __init__(self, folder: str, piece: Piece) -> None:
        self.writer = Writer()
        self._folder, self._piece, self._shape = folder, piece, piece.shape
        self._arrows = Output(folder, piece.name + journal.ARROWS)
        self._pickles = Output(folder, piece.name + journal.PICKLES)
        self._encoder: Encoder | None = None
        self._encoded = False  # since the last part
        self._method = ""
        self._span = Span(piece.start, piece.start)
        self._awaited: deque[tuple[int, int]] = deque()

    def expect(self, stop: int, calls: int) -> None:
        """The rows up to `stop`, which lie in one write group, were handed out in this many calls."""
        self._awaited.append((stop, calls))

    def store(self, settled: bool) -> None:
        """Store the groups whose results are in. `settled` means that no call is under way."""
        held = [method for method, values in self.writer.values.items() if values]
        values = self.writer.values[held[0]] if held else []
        if len(held) > 1:
            raise Irregular(MIXED_KINDS)
        if held and settled and len(values) != sum(calls for _, calls in self._awaited):
            raise Irregular(SOMETIMES_NONE)
        while self._awaited and (settled or len(values) >= self._awaited[0][1]):
            stop, calls = self._awaited.popleft()
            if calls:
                self._method = agreed_method(self._method, held[0] if held else "nothing")
            if values:
                self._store_group(stop, Calls(self.writer.settings, held[0], values[:calls], self.writer.keywords))
                del values[:calls]
            self._span.stop = stop

    def _store_group(self, stop: int, calls: Calls) -> None:
        rows = range(self._span.stop, stop)
        if rows == self._shape.group_at(rows.start) and (encoder := self._encoder or self._new_encoder()):
            had_header = encoder.header is not None
            encoder.write_group(calls, self._shape.merges)
            self._encoded = True
            if not had_header:
                self._keep_header()
        else:
            self._end_arrow_part()
            self._pickles.write(results.pickled(calls))
            self._span.parts.append(Part("calls", self._pickles.take(), stop))

    def _new_encoder(self) -> Encoder | None:
        header = Header.announced(self._folder, self._shape.rank) if self._piece.start else None
        if header or not self._piece.start:
            self._encoder = Encoder(self._arrows, self.writer.settings, header)
        return self._encoder

    def _keep_header(self) -> None:
        if self._encoder and (header := self._encoder.header):
            self._pickles.write(header.dumps())
            self._span.parts.append(Part("header", self._pickles.take()))
            header.announce(self._folder, self._shape.rank)

    def _end_arrow_part(self) -> None:
        if self._encoded and self._encoder and self._encoder.header:
            self._span.parts.append(Part("arrow", self._arrows.take(), schema=self._encoder.header.digest))
        self._encoded = False

    def commit(self) -> None:
        """Make what is stored count. The caller has made sure that another process could go on from here."""
        span = self._span
        if span.stop == span.start:
            return
        self._end_arrow_part()
        if self._encoder and not self._encoder.header and not span.parts:
            # No row came out yet. The join needs the writer's settings to end a shard that stays empty.
            self._pickles.write(results.pickled(Calls(self.writer.settings, self._method, [])))
            span.parts.append(Part("calls", self._pickles.take(), span.stop))
        span.method = self._method
        span.dropped = [row for row in self._piece.dropped if span.start <= row < span.stop]
        journal.append(self._folder, self._piece.name, span)
        self._span = Span(span.stop, span.stop)

    def close(self) -> None:
        self._arrows.close()
        self._pickles.close()


class PlainRecorder(Recorder):
    """Passes every call straight to stock's writer, whatever the function returns. It commits only the whole shard."""

    def __init__(self, folder: str, piece: Piece, slots: Any) -> None:
        super().__init__(folder, piece)
        self._slots = slots
        self.writer.open = self._open  # type: ignore[method-assign]

    def _open(self, settings: dict[str, Any]) -> Writer:
        self._encoder = self._encoder or Encoder(self._arrows, settings, None)
        for method in stock.WRITER_METHODS:
            setattr(self.writer, method, functools.partial(self._write, getattr(self._encoder.writer, method)))
        return self.writer

    def _write(self, write: Any, value: Any, **keywords: Any) -> None:
        self._slots[PHASE] = WRITING  # a fault here is not the row's
        write(value, **keywords)
        self._slots[PHASE] = CALLING

    def store(self, settled: bool) -> None:
        self._awaited.clear()

    def commit(self) -> None:
        self._span.stop, self._method = self._shape.rows, "nothing"
        if self._encoder and self.writer.finalized:
            self._encoder.finish()
            self._keep_header()
            self._encoded, self._method = True, "plain"
        else:
            self._encoder = None
        super().commit()


def agreed_method(first: str, second: str) -> str:
    if first and second and first != second:
        raise Irregular(SOMETIMES_NONE if "nothing" in (first, second) else MIXED_KINDS)
    return first or second
