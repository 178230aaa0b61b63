"""Turns the function's results into Arrow messages with stock's own writer, one write group at a time."""

import contextlib
import io
import os
import pickle
import sys
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import pyarrow as pa
import xxhash

from mapdoctor.rebalance import stock
from mapdoctor.rebalance.journal import Output
from mapdoctor.rebalance.messages import Irregular

END_OF_STREAM = b"\xff\xff\xff\xff\x00\x00\x00\x00"


@dataclass
class Calls:
    """Calls of one method of a writer."""

    settings: dict[str, Any]  # of the writer
    method: str
    values: list[Any]
    keywords: dict[str, Any] = field(default_factory=dict)


class Header:
    """What a shard's first write settled. Every later write is cast to it."""

    def __init__(self, schema: pa.Schema, features: Any) -> None:
        self.schema, self.features = schema, features
        self.message = schema.serialize().to_pybytes()
        self.digest = xxhash.xxh3_64_hexdigest(self.message)

    def dumps(self) -> bytes:
        return bytes(cloudpickle.dumps((self.schema, self.features)))

    @staticmethod
    def loads(data: bytes) -> "Header":
        return Header(*pickle.loads(data))

    def announce(self, folder: str, rank: int) -> None:
        """Let the other pieces of the shard encode their own groups from now on."""
        path = announcement(folder, rank)
        with open(f"{path}.{os.getpid()}", "wb") as file:
            file.write(self.dumps())
        os.replace(file.name, path)

    @staticmethod
    def announced(folder: str, rank: int) -> "Header | None":
        with contextlib.suppress(FileNotFoundError), open(announcement(folder, rank), "rb") as file:
            return Header.loads(file.read())
        return None


def announcement(folder: str, rank: int) -> str:
    return os.path.join(folder, f"{rank}-header")


class _Sink:
    closed = False

    def __init__(self, output: Output | None, skip: int) -> None:
        self.output, self.skip = output, skip

    def write(self, data: Any) -> None:
        if self.skip:
            data, self.skip = memoryview(data)[self.skip :], max(0, self.skip - len(data))
        if self.output is not None and len(data):
            self.output.write(data)


class Encoder:
    """Without a header it starts a stream. With one it writes only what goes on from such a start."""

    def __init__(self, output: Output | None, settings: dict[str, Any], header: Header | None) -> None:
        self.header = header
        self._sink = _Sink(output, len(header.message) if header else 0)
        self.writer = stock.new_writer(settings, self._sink, (header.schema, header.features) if header else None)

    def write_group(self, calls: Calls, merges: bool) -> None:
        write, keywords = getattr(self.writer, calls.method), calls.keywords
        for value in [stock.merge_masks(calls.values)] if merges else calls.values:
            write(value, **keywords)
        self.flush()

    def flush(self) -> None:
        stock.flush(self.writer)
        if self.header is None and (found := stock.header_of(self.writer)):
            self.header = Header(*found)
            if self._sink.output is not None and not self._sink.output.length:  # Arrow waits for a first batch
                self._sink.write(self.header.message)
                self._sink.skip = len(self.header.message)

    def finish(self) -> None:
        """End the shard. If nothing was written, this is when stock decides on a schema."""
        self.flush()
        if self.header is None:
            output, self._sink.output = self._sink.output, None
            self.writer.finalize(close_stream=False)
            self._sink.output = output
            self.flush()


class _ResultPickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, pa.Array):  # a slice would take its whole buffer along
            return pa.concat_arrays([value]).__reduce__()
        image = sys.modules.get("PIL.Image")
        if image and isinstance(value, image.Image):  # these decide how it is stored, and its own pickle loses them
            kept = {name: getattr(value, name) for name in ("filename", "format") if hasattr(value, name)}
            return _image, (pickle.dumps(value), kept)
        return super().reducer_override(value)


def _image(data: bytes, attributes: dict[str, Any]) -> Any:
    image = pickle.loads(data)
    vars(image).update(attributes)
    return image


def pickled(calls: Calls) -> memoryview:
    buffer = io.BytesIO()
    try:
        _ResultPickler(buffer, pickle.HIGHEST_PROTOCOL).dump(
            (calls.settings, calls.method, calls.values, calls.keywords)
        )
    except Exception as error:
        raise Irregular("the function returns values that cannot be pickled") from error
    return buffer.getbuffer()


def unpickled(data: bytes) -> Calls:
    try:
        return Calls(*pickle.loads(data))
    except Exception as error:
        raise Irregular("the function returns values that cannot be unpickled") from error
