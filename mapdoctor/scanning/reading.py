"""Scans what is on disk. Files are streamed through `datasets`' loaders, so that no copy of them is ever written."""

import bisect
import contextlib
import glob
import json
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa

from mapdoctor.injob import sizes as arrow_sizes
from mapdoctor.scanning import faults, measuring, sources
from mapdoctor.scanning.previews import preview
from mapdoctor.scanning.result import Scan, Scans
from mapdoctor.wire.errors import MapdoctorError

_BATCH_ROWS = 1000


def scan_paths(arguments: list[str], num_proc: int | None, show_data: bool) -> Scans:
    """A scan for each split. Data without splits has the one key ""."""
    workers = measuring.worker_count(num_proc)
    with _quiet_datasets():
        try:
            paths = sources.expand(arguments)
            if len(paths) == 1 and sources.is_saved(paths[0]):
                return _scan_saved(paths[0], workers, show_data)
            splits = sources.split_files(paths)
        except OSError as error:
            raise MapdoctorError(f"cannot read {error.filename or arguments[0]}: {error.strerror or error}") from error
        return Scans({split: _scan_files(files, workers, show_data) for split, files in splits.items()})


@contextlib.contextmanager
def _quiet_datasets() -> Iterator[None]:
    """The loaders log row content when they fail, and report each load to a web counter."""
    verbosity, counted = datasets.logging.get_verbosity(), datasets.config.HF_UPDATE_DOWNLOAD_COUNTS
    had_bars = not datasets.are_progress_bars_disabled()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        datasets.logging.set_verbosity(verbosity)
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = counted
        if had_bars:
            datasets.enable_progress_bars()


def _scan_saved(folder: Path, workers: int, show_data: bool) -> Scans:
    try:
        loaded = datasets.load_from_disk(str(folder.resolve()), keep_in_memory=False)
    except Exception as error:
        raise MapdoctorError(
            f"datasets {datasets.__version__} cannot load {folder}: {faults.reason(error, show_data=True)}",
            "check that save_to_disk finished, and that this version of datasets is no older than the one that ran it",
        ) from error
    splits = loaded if isinstance(loaded, datasets.DatasetDict) else {"": loaded}
    return Scans({str(name): _scan_loaded(split, workers, show_data) for name, split in splits.items()})


def _scan_loaded(dataset: datasets.Dataset, workers: int, show_data: bool) -> Scan:
    cells = measuring.cells_of(dataset)
    sizes = arrow_sizes.row_sizes(dataset)
    return measuring.summarise(sizes, workers, cells, lambda row: [preview(cells(row))] if show_data else [])


class _Measured:
    """The size of every row so far, and the cells of the largest."""

    def __init__(self) -> None:
        self.rows = 0
        self.notes: list[str] = []
        self.sizes = [np.zeros(0, np.int64)]
        self.largest: dict[int, tuple[int, pa.Table]] = {}

    def add(self, table: pa.Table) -> None:
        sizes = arrow_sizes.table_sizes(table)
        full = len(self.largest) == measuring.LARGEST
        if not full or sizes.max(initial=0) > min(size for size, _ in self.largest.values()):
            for row in measuring.largest_rows(sizes):
                self.largest[self.rows + row] = int(sizes[row]), table.slice(row, 1)
            ranked = sorted(self.largest.items(), key=lambda item: (-item[1][0], item[0]))
            self.largest = dict(ranked[: measuring.LARGEST])
        self.sizes.append(sizes)
        self.rows += len(sizes)

    def cells(self, row: int) -> pa.Table:
        return self.largest[row][1]


def _scan_files(files: list[Path], workers: int, show_data: bool) -> Scan:
    measured, first_rows = _Measured(), []
    for path in files:
        first_rows.append(measured.rows)
        loader = None
        try:
            loader = sources.loader_of(path)
            if loader == "json":
                _measure_json(path, measured)
            else:
                for table in _tables(path, loader):
                    measured.add(table)
        except MapdoctorError:
            raise
        except Exception as error:
            raise faults.explain(path, loader, error, show_data) from error

    def remarks(row: int) -> list[str]:
        number = bisect.bisect_right(first_rows, row) - 1
        place = [f"row {row - first_rows[number]} of {files[number]}"] if len(files) > 1 else []
        return place + ([preview(measured.cells(row))] if show_data else [])

    return measuring.summarise(np.concatenate(measured.sizes), workers, measured.cells, remarks, (*measured.notes,))


def _measure_json(path: Path, measured: _Measured) -> None:
    if not faults.has_json_rows(path):
        return
    first_row = measured.rows
    try:
        for table in _tables(path, "json"):
            measured.add(table)
    except pa.ArrowInvalid as error:
        if "CAPACITY" not in str(error):
            raise
        # pyarrow 27 rejects any line of over 1 MB, and those are the rows that a scan is for.
        with sources.opened(path) as file:
            rows = map(json.loads, islice((line for line in file if line.strip()), measured.rows - first_row, None))
            while batch := list(islice(rows, _BATCH_ROWS)):
                measured.add(pa.Table.from_struct_array(pa.array(batch)))
        measured.notes.append(f"load_dataset will fail on {path}: a line is too long for pyarrow {pa.__version__}")


def _tables(path: Path, loader: str) -> Iterator[pa.Table]:
    if loader == "arrow" and not sources.compression_of(path):
        try:
            mapped = datasets.Dataset.from_file(str(path))  # only its offsets are then read
        except pa.ArrowInvalid:
            pass  # Arrow's other layout, which the loader knows
        else:
            yield mapped.data.table
            return
    with tempfile.TemporaryDirectory(prefix="mapdoctor-scan-") as folder:
        # The loaders take a name for a pattern, a URL and a format all at once, so they get a plain one.
        link = Path(folder, f"data.{loader}{sources.usual_suffix(path)}")
        link.symlink_to(path.resolve())
        stream = datasets.load_dataset(
            loader, data_files=glob.escape(str(link)), split="train", streaming=True, cache_dir=folder
        )
        for table in stream.with_format("arrow").iter(_BATCH_ROWS):
            table.validate(full=loader == "json")  # some versions pass on text that is not UTF-8
            yield table
