"""Sums up an operation's rows for the supervisor: their sizes, and where they are stored."""

import shutil
from itertools import pairwise

import numpy as np

from mapdoctor.injob import sizes as arrow_sizes
from mapdoctor.injob.probe.operations import Operation
from mapdoctor.injob.probe.tasks import preview
from mapdoctor.wire import events
from mapdoctor.wire.mailbox import Layout
from mapdoctor.wire.shards import shard_borders

_MOST_ROWS = 100_000_000
_PEAK_RATIO = 4
_LARGEST = 16
_WINDOW = 1 << 18  # rows that are measured at once
_BUCKETS = 96  # in all, unless that leaves a shard fewer than _BUCKETS_PER_SHARD
_BUCKETS_PER_SHARD = 8
_MEDIAN_SAMPLES = 100_000
_SHUFFLED_SHARE = 0.1  # of the steps from one row to the next that go backwards in the table
_DISK_SHARE = 0.05  # of the free space, which a copy of the indices mapping may take


def send_sizes(operation: Operation, layout: Layout, sizes: np.ndarray | None) -> None:
    dataset = operation.dataset
    if not 0 < len(dataset) <= _MOST_ROWS:
        return
    table, mapping = dataset.data.table, arrow_sizes.mapping_of(dataset)
    summary = _Summary(len(dataset), operation.shards or 1)
    if sizes is None and mapping is None:
        for first, last in summary.windows():  # so that the parent never holds a size for every row
            summary.add(arrow_sizes.table_sizes(table.slice(first, last - first)), first)
    else:
        summary.add(arrow_sizes.row_sizes(dataset) if sizes is None else sizes, 0)

    median = int(np.median(np.concatenate(summary.samples)))
    event = events.Sizes(operation.id, summary.edges, summary.cumulative, median)
    for row, size in sorted(summary.largest.items(), key=lambda item: -item[1]):
        if size >= _PEAK_RATIO * max(median, 1):
            stored = row if mapping is None else int(mapping[row])
            column = table.column_names[0] if table.num_columns == 1 else arrow_sizes.largest_column(table, stored)
            event.peaks.append(events.Peak(row, size, column))
            if operation.options.show_data and len(event.peaks) <= _LARGEST:
                layout.previews[str(row)] = preview(table.slice(stored, 1))
    if mapping is not None:
        backward_share = np.mean(mapping[1:] < mapping[:-1]) if len(mapping) > 1 else 0.0
        event.mapping = "ordered" if backward_share < _SHUFFLED_SHARE else "shuffled"
        layout.mapped = True
        if mapping.nbytes < shutil.disk_usage(operation.mailbox.folder).free * _DISK_SHARE:
            mapping.tofile(operation.mailbox.path("indices", operation.id))
    operation.mailbox.post(layout, operation.id)
    operation.mailbox.emit(event)


class _Summary:
    """Bytes by bucket, and the largest rows: of each bucket, and of all."""

    def __init__(self, rows: int, shards: int) -> None:
        borders = shard_borders(rows, shards)
        steps = np.linspace(0, shards, shards * max(_BUCKETS_PER_SHARD, _BUCKETS // shards) + 1)
        self.edges: list[int] = np.unique(np.interp(steps, range(shards + 1), borders).round()).astype(int).tolist()
        self.cumulative = [0]
        self.largest: dict[int, int] = {}
        self.samples: list[np.ndarray] = []
        self._stride = (rows // _MEDIAN_SAMPLES) | 1

    def windows(self) -> list[tuple[int, int]]:
        stops = [0]
        for edge in self.edges[1:]:
            if edge - stops[-1] >= _WINDOW or edge == self.edges[-1]:
                stops.append(edge)
        return list(pairwise(stops))

    def add(self, sizes: np.ndarray, first: int) -> None:
        edges = [edge - first for edge in self.edges if first <= edge <= first + len(sizes)]
        rows = []
        for start, stop in pairwise(edges):
            self.cumulative.append(self.cumulative[-1] + int(sizes[start:stop].sum()))
            rows.append(start + int(sizes[start:stop].argmax()))
        self.samples.append(sizes[:: self._stride].copy())
        large = np.flatnonzero(sizes >= _PEAK_RATIO * max(1, np.median(self.samples[-1])))
        if len(large) > _LARGEST:
            large = large[np.argpartition(sizes[large], -_LARGEST)[-_LARGEST:]]
        self.largest.update((first + row, int(sizes[row])) for row in [*rows, *large.tolist()])
