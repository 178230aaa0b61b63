"""Sends Arrow tables to workers that are not forked from the job."""

import os
import pickle
from typing import Any

import pyarrow as pa


class Tables:
    """Sends a table that is in memory as one mapped file. Pickled, every slice would carry all of its buffers."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._files: dict[bytes, tuple[str, pa.Table]] = {}

    def reduce(self, table: pa.Table) -> Any:
        chunks = (chunk for column in table.columns for chunk in column.chunks)
        places = [(chunk.offset, len(chunk), [each and each.address for each in chunk.buffers()]) for chunk in chunks]
        key = pickle.dumps((table.schema, places))
        if not table.num_columns:
            return NotImplemented
        if key not in self._files:
            path = os.path.join(self._folder, f"table-{os.urandom(6).hex()}")
            with open(path, "wb") as file, pa.ipc.new_stream(file, table.schema) as writer:
                writer.write_table(table)
            self._files[key] = (path, table)  # held, so that its addresses are not used again
        return _mapped_table, (self._files[key][0],)


def _mapped_table(path: str) -> pa.Table:
    return pa.ipc.open_stream(pa.memory_map(path)).read_all()
