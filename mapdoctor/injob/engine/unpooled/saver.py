"""Takes the place of stock's writer in the main process: it passes every write on at once, and keeps a journal."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from mapdoctor.injob.engine import stock
from mapdoctor.injob.engine.store import journal
from mapdoctor.injob.engine.store.encoding import Encoder, Header
from mapdoctor.injob.engine.store.journal import Output, Part, PartKind, Span
from mapdoctor.wire.state import State


class Saver:
    """Writes the piece `name`, after its `spans`. Where it is never asked to commit, it is just stock's writer."""

    def __init__(self, folder: str, name: str, spans: list[Span], on_error: Callable[[], None]) -> None:
        self.spans, self.is_finalized = list(spans), False
        self.after_write: Callable[[], None] | None = None
        self._folder, self._name, self._on_error = folder, name, on_error
        parts = journal.parts_of(spans)
        self._header = Header.loads(journal.content(folder, parts[0].extent)) if parts else None
        self._arrows, self._pickles = (self._reopened(name + suffix) for suffix in (journal.ARROWS, journal.PICKLES))
        self._encoder: Encoder | None = None
        self._method = ""
        self._mark = (self.saved_rows, self._arrows.length)

    def _reopened(self, file: str) -> Output:
        ends = (each.offset + each.length for each in journal.extents_of(self.spans) if each.file == file)
        return Output(self._folder, file, max(ends, default=0))

    @property
    def saved_rows(self) -> int:
        return self.spans[-1].stop if self.spans else 0

    def open(self, settings: dict[str, Any]) -> "Saver":
        self._encoder = Encoder(self._arrows, settings, self._header)
        return self

    def __getattr__(self, method: str) -> Any:
        """Only for the first use of each of the writer's methods. Later rows go straight to the writer."""
        if method not in stock.WRITER_METHODS or self._encoder is None:
            raise AttributeError(method)
        write, after_write = getattr(self._encoder.writer, method), self.after_write
        self._method = "mixed" if self._method else method

        def write_and_tell(*args: Any, **keywords: Any) -> None:
            write(*args, **keywords)
            assert after_write
            after_write()

        setattr(self, method, write_and_tell if after_write else write)
        return getattr(self, method)

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def finalize(self) -> None:
        """Stock calls it after the last row, and also as it handles an error."""
        if sys.exc_info()[1] is not None:
            with contextlib.suppress(OSError):  # the job must see its own error
                self._on_error()
        assert self._encoder
        self._encoder.finish()
        self.is_finalized = True

    def mark(self, row: int) -> None:
        """All rows before this one have been passed to the writer."""
        if self._encoder and not stock.holds_rows(self._encoder.writer):
            self._mark = (row, self._arrows.length)

    @property
    def can_commit(self) -> bool:
        """Whether the file ends with the last mark, and has rows that are not in the journal."""
        row, length = self._mark
        return row > self.saved_rows and 0 < length == self._arrows.length

    def commit(self, state: State, inputs: bytes) -> None:
        """Make the rows up to the last mark count. `state` is the function's after them."""
        assert self._encoder
        # No flush here: after an error, the writer holds rows that lie past the mark.
        settled = stock.header_of(self._encoder.writer)
        assert settled
        self._header = header = self._header or Header(*settled)
        parts = []
        if not self.spans:
            self._pickles.write(header.dumps())
            parts.append(Part(PartKind.HEADER, self._pickles.take()))
        parts.append(Part(PartKind.ARROW, self._arrows.take(), schema=header.digest))
        began = self.spans[-1].ended if self.spans else ""
        span = Span(self.saved_rows, self._mark[0], parts, self._method, began=began, ended=state.token)
        if inputs:
            self._pickles.write(inputs)
            span.inputs = self._pickles.take()
        journal.append(self._folder, self._name, span)
        self.spans.append(span)

    def close(self) -> None:
        self._arrows.close()
        self._pickles.close()
