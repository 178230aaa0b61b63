"""How the user's code and the jobs reach a worker, for each way of starting it."""

import functools
import os
import pickle
from collections.abc import Callable
from typing import Any

import dill
import pyarrow as pa
from multiprocess.reduction import ForkingPickler

Load = Callable[[], tuple[Any, Any]]


def for_fork(code: Any, jobs: Any) -> Load:
    """The code is pickled although the worker has it, as in stock: an object may drop a handle as it is pickled."""
    return functools.partial(_load_inherited, bytes(ForkingPickler.dumps(code)), jobs)


def _load_inherited(code: bytes, jobs: Any) -> tuple[Any, Any]:
    return dill.loads(code), jobs


def for_spawn(code: Any, jobs: Any, folder: str) -> Load:
    """For a job that has chosen its own start method, which is kept."""
    tables = Tables(folder)

    class Pickler(ForkingPickler):
        def reducer_override(self, value: Any) -> Any:
            return tables.reduce(value) if type(value) is pa.Table else NotImplemented

    with open(os.path.join(folder, "spawn-cargo"), "wb") as file:
        Pickler(file).dump((code, jobs))
    return functools.partial(_load_file, file.name)


def _load_file(path: str) -> Any:
    with open(path, "rb") as file:
        return dill.load(file)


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
