"""Takes the place of a piece's writer, and keeps its journal.

A whole write group is encoded at once if the shard's schema is known. Other results are pickled for the join, because
a group's types depend on all of its rows, and the schema on the shard's first group.
"""

import functools
from collections import deque
from collections.abc import Callable
from typing import Any

from mapdoctor.injob.engine import stock
from mapdoctor.injob.engine.plan.messages import Activity, Piece
from mapdoctor.injob.engine.store import journal, results
from mapdoctor.injob.engine.store.encoding import Encoder, Header
from mapdoctor.injob.engine.store.journal import (
    MIXED_KINDS,
    SOMETIMES_NONE,
    Output,
    Part,
    PartKind,
    Span,
    UnsplittableError,
    agreed_method,
)
from mapdoctor.injob.engine.store.results import Calls
from mapdoctor.injob.engine.worker.channel import ACTIVITY, Slots
from mapdoctor.injob.engine.worker.rows import Collector
from mapdoctor.wire.state import State


class PieceWriter:
    def __init__(self, folder: str, piece: Piece, began: State) -> None:
        self.collector = Collector()
        self._folder, self._piece, self._shape = folder, piece, piece.shape
        self._arrows = Output(folder, piece.name + journal.ARROWS)
        self._pickles = Output(folder, piece.name + journal.PICKLES)
        self._encoder: Encoder | None = None
        self._encoded = False  # since the last part
        self._method = ""
        self._span = Span(piece.start, piece.start, began=began.token)
        self._awaited: deque[tuple[int, int]] = deque()

    def expect(self, stop: int, calls: int) -> None:
        """The rows up to `stop`, which lie in one write group, were handed out in this many calls."""
        self._awaited.append((stop, calls))

    def store(self, settled: bool) -> None:
        """Store the groups whose results are in. `settled` means that no call is under way."""
        held = [method for method, values in self.collector.values.items() if values]
        values = self.collector.values[held[0]] if held else []
        if len(held) > 1:
            raise UnsplittableError(MIXED_KINDS)
        if held and settled and len(values) != sum(calls for _, calls in self._awaited):
            raise UnsplittableError(SOMETIMES_NONE)
        while self._awaited and (settled or len(values) >= self._awaited[0][1]):
            stop, calls = self._awaited.popleft()
            if calls:
                self._method = agreed_method(self._method, held[0] if held else "nothing")
            if values:
                self._store_group(
                    stop, Calls(self.collector.settings, held[0], values[:calls], self.collector.keywords)
                )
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
            self._span.parts.append(Part(PartKind.CALLS, self._pickles.take(), stop))

    def _new_encoder(self) -> Encoder | None:
        header = Header.announced(self._folder, self._shape.rank) if self._piece.start else None
        if header or not self._piece.start:
            self._encoder = Encoder(self._arrows, self.collector.settings, header)
        return self._encoder

    def _keep_header(self) -> None:
        if self._encoder and (header := self._encoder.header):
            self._pickles.write(header.dumps())
            self._span.parts.append(Part(PartKind.HEADER, self._pickles.take()))
            header.announce(self._folder, self._shape.rank)

    def _end_arrow_part(self) -> None:
        if self._encoded and self._encoder and self._encoder.header:
            self._span.parts.append(Part(PartKind.ARROW, self._arrows.take(), schema=self._encoder.header.digest))
        self._encoded = False

    def commit(self, state: State, inputs: Callable[[], bytes]) -> None:
        """Make what is stored count. `state` is the function's after the last row that is stored."""
        span = self._span
        if span.stop == span.start:
            return
        self._end_arrow_part()
        if self._encoder and not self._encoder.header and not span.parts:
            # No row came out yet. The join needs the writer's settings to end a shard that stays empty.
            self._pickles.write(results.pickled(Calls(self.collector.settings, self._method, [])))
            span.parts.append(Part(PartKind.CALLS, self._pickles.take(), span.stop))
        if read := inputs():
            self._pickles.write(read)
            span.inputs = self._pickles.take()
        span.method, span.ended = self._method, state.token
        span.dropped = [row for row in self._piece.dropped if span.start <= row < span.stop]
        span.errors = [error for error in self._piece.errors if span.start <= error[0] < span.stop]
        if self._piece.syncs:
            self._arrows.sync()
            self._pickles.sync()
        journal.append(self._folder, self._piece.name, span)
        self._span = Span(span.stop, span.stop, began=state.token)

    def close(self) -> None:
        self._arrows.close()
        self._pickles.close()


class PlainPieceWriter(PieceWriter):
    """Passes every call straight to stock's writer, whatever the function returns. It commits only the whole shard."""

    def __init__(self, folder: str, piece: Piece, began: State, slots: Slots) -> None:
        super().__init__(folder, piece, began)
        self._slots = slots
        self.collector.open = self._open  # type: ignore[method-assign]

    def _open(self, settings: dict[str, Any]) -> Collector:
        self._encoder = self._encoder or Encoder(self._arrows, settings, None)
        for method in stock.WRITER_METHODS:
            setattr(self.collector, method, functools.partial(self._write, getattr(self._encoder.writer, method)))
        return self.collector

    def _write(self, write: Any, value: Any, **keywords: Any) -> None:
        self._slots[ACTIVITY] = Activity.WRITING  # a fault here is not the row's
        write(value, **keywords)
        self._slots[ACTIVITY] = Activity.CALLING

    def store(self, settled: bool) -> None:
        self._awaited.clear()

    def commit(self, state: State, inputs: Callable[[], bytes]) -> None:
        self._span.stop, self._method = self._shape.rows, "nothing"
        if self._encoder and self.collector.finalized:
            self._encoder.finish()
            self._keep_header()
            self._encoded, self._method = True, "plain"
        else:
            self._encoder = None
        super().commit(state, inputs)
