"""One shard as the parent sees it: its pieces, its troubles, and at last its dataset."""

import os
import shutil
from typing import Any

import pyarrow as pa

from mapdoctor.injob.engine import encoding, journal, stock
from mapdoctor.injob.engine.faults import Strikes
from mapdoctor.injob.engine.join import is_joined
from mapdoctor.injob.engine.journal import Span
from mapdoctor.injob.engine.ledger import Claim, Ledger
from mapdoctor.injob.engine.messages import Join, Lost, Piece, Trial
from mapdoctor.injob.engine.spool import Spool


class Shard:
    def __init__(self, index: int, job: stock.Job, spool: Spool) -> None:
        self.job = job
        self.shape = stock.shape_of(index, job)
        self.ledger = Ledger(self.shape)
        self.strikes = Strikes()
        self.dropped: list[int] = []
        self.plain = False  # its results cannot be put together from pieces
        self.suspects: range | None = None  # rows that wait for a trial
        self.charge: tuple[Lost, range] | None = None  # what led to the trial, until a bad row explains it
        self.in_hand = False  # a worker is joining it, or trying its suspects
        self.result: list[Span] | None = None if self.shape.rows else []
        self._spool = spool
        self._schema_sought = False

    def in_dataset(self, rows: range) -> range:
        return range(self.shape.offset + rows.start, self.shape.offset + rows.stop)

    def resume(self, with_dropped: bool) -> None:
        for name, spans in self._spool.recover(self.shape.rank, self.shape.rows, with_dropped).items():
            self.ledger.add(Claim(name, spans[0].start, spans[-1].stop, done=True))
            self.dropped += [row for span in spans for row in span.dropped]
        self._take_if_whole()

    def piece(self, rows: range) -> Piece:
        name = self._spool.new_name(self.shape.rank)
        self.ledger.add(Claim(name, rows.start, rows.stop))
        return Piece(name, self.shape, rows.start, rows.stop, sorted(self.dropped), self.plain)

    def claim_of(self, piece: Piece) -> Claim:
        return next(claim for claim in self.ledger.claims if claim.name == piece.name)

    def settle(self, piece: Piece) -> list[Claim]:
        """Accept as much of a piece that has ended as its journal shows. Returns the claims that this makes void."""
        spans = journal.read(self._spool.folder, piece.name)
        claim = self.claim_of(piece)
        claim.done = True
        void = self.ledger.extend(claim, spans[-1].stop if spans else claim.start)
        self._take_if_whole()
        return void if spans else [claim]

    def _take_if_whole(self) -> None:
        if len(self.ledger.claims) == 1 and self.ledger.complete:
            spans = journal.read(self._spool.folder, self.ledger.claims[0].name)
            self.result = spans if is_joined(spans) else None

    def chore(self) -> Join | Trial | None:
        """What a worker should do for this shard, other than run its rows."""
        if self.in_hand or self.result is not None:
            return None
        if self.suspects:
            return Trial(self.shape, self.suspects.start, self.suspects.stop, sorted(self.dropped))
        prefix = self.ledger.prefix()
        done_to = prefix[-1].stop if prefix else 0
        lacks_schema = not self._schema_sought and done_to >= self.shape.group
        if lacks_schema:
            self._schema_sought = True
            lacks_schema = not os.path.exists(encoding.announcement(self._spool.folder, self.shape.rank))
        if done_to == self.shape.rows or lacks_schema:
            name = self._spool.new_name(self.shape.rank)
            return Join(name, self.shape, [claim.name for claim in prefix], schema_only=done_to < self.shape.rows)
        return None

    def joined(self, task: Join) -> None:
        self.result = journal.read(self._spool.folder, task.name)
        self._spool.keep_only(self.shape.rank, {task.name: self.result})

    @property
    def rows_left_out(self) -> list[int]:
        return [self.shape.offset + row for span in self.result or () for row in span.dropped]

    def publish(self) -> Any:
        """The shard's dataset, or None if all its rows were dropped. Only now does a file get a cache file's name."""
        parts, left_out = journal.parts_of(self.result or []), self.rows_left_out
        source = self.job["shard"]
        if len(left_out) == len(source):
            return None
        if not parts:  # the function returned None
            gone = {row - self.shape.offset for row in left_out}
            return source.select([row for row in range(len(source)) if row not in gone]) if gone else source
        folder, last = self._spool.folder, parts[-1].extent
        header = next(part for part in parts if part.kind == "header")
        features = encoding.Header.loads(journal.content(folder, header.extent)).features
        with open(os.path.join(folder, last.file), "rb+") as file:
            file.truncate(file.seek(last.offset + last.length))
            file.write(encoding.END_OF_STREAM)
        target = stock.cache_file(self.job)
        if target is None:
            with pa.OSFile(file.name) as stream:
                result = stock.load_result(self.job, features, stream.read_buffer())
            os.unlink(file.name)
            return result
        if left_out:
            name = f"cache-{stock.own_fingerprint(self.job['new_fingerprint'], left_out)}.arrow"
            target = os.path.join(os.path.dirname(target), name)
        shutil.move(file.name, target)
        return stock.load_result(self.job, features, target)
