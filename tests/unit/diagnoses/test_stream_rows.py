"""From a streaming map's own count to the row's index, and back for a replay."""

import pytest

from mapdoctor.diagnoses.analysis import stalls, stream_rows
from mapdoctor.record.run import Operation, Process
from mapdoctor.wire.enums import OperationKind
from mapdoctor.wire.events import OperationStarted, StreamShard, TaskStarted

SHARDS_1_AND_3 = [StreamShard("task", 0, number=1, start=200), StreamShard("task", 200, number=3, start=600)]


def stream(shards, steps=("source",), batch_size=None):
    started = OperationStarted("op", 1, OperationKind.STREAM, steps=list(steps), batch_size=batch_size)
    operation = Operation(started, Process(1), 1)
    task = operation.add_task(TaskStarted("task", "op", 1), operation.process)
    for shard in shards:
        task.apply(shard)
    return operation, task


@pytest.mark.parametrize(
    ("shards", "count", "index"),
    [(SHARDS_1_AND_3, 133, 333), (SHARDS_1_AND_3, 200, 600), ([StreamShard("task", 0, 5, 3, start=0)], 10, 35)],
)
def test_a_count_gives_the_index_and_back(shards, count, index):
    operation, task = stream(shards)
    assert stalls.call_of(operation, task, count) == ([index], None)
    assert stream_rows.count_of(operation, index) == count


@pytest.mark.parametrize("shards", [[], [StreamShard("task", 0)], [StreamShard("task", 0, start=0, begins_gap=True)]])
def test_no_row_is_named_without_its_index(shards):
    assert stalls.call_of(*stream(shards), 133) == ([], None)


def test_a_batch_across_two_distant_shards_is_no_range():
    operation, task = stream(SHARDS_1_AND_3, batch_size=150)
    assert stalls.call_of(operation, task, 0) == ([], (200, 350))
    assert stalls.call_of(operation, task, 150) == ([], None)


def test_an_older_record_still_gives_its_count():
    assert stalls.call_of(*stream([], steps=()), 133) == ([133], None)
