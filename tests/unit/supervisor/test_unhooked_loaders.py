"""What dumps of a DataLoader's processes say of its progress."""

import os
import sys

import pytest

from mapdoctor.supervisor.collect import procfs
from mapdoctor.supervisor.collect.dumps import Sample
from mapdoctor.supervisor.collect.pyspy import PythonThread
from mapdoctor.supervisor.collect.unhooked_loaders import UnhookedLoader
from mapdoctor.wire.enums import Phase
from mapdoctor.wire.frames import Frame
from mapdoctor.wire.options import Options

DATA = "/site-packages/torch/utils/data"
LOOP, GETITEM = Frame("/job.py", 30, "train"), Frame("/job.py", 9, "__getitem__")
NEXT = Frame(f"{DATA}/dataloader.py", 1, "_next_data")
WORKER, FETCH = Frame(f"{DATA}/_utils/worker.py", 1, "_worker_loop"), Frame(f"{DATA}/_utils/fetch.py", 1, "fetch")
PARENT, CHILD = os.getppid(), os.getpid()  # both have to be alive


def thread(*frames):
    """Each frame may come with its variables."""
    pairs = [(each, {}) if isinstance(each, Frame) else each for each in frames]
    return PythonThread(1, stack=[frame for frame, _ in pairs], variables=[variables for _, variables in pairs])


def samples(loader, parent, worker=None):
    found = loader.follow([parent], {CHILD: worker} if worker else {})
    return [each for each in found if isinstance(each, Sample)]


def test_idle_workers_beside_a_busy_loop_cannot_stall():
    worker, loop = samples(UnhookedLoader(PARENT, Options()), thread(LOOP), thread(WORKER))
    assert (worker.reading.phase, loop.reading.entered) == (Phase.YIELDED, 0)


def test_a_loader_has_all_its_workers_though_only_one_was_read():
    worker = thread((WORKER, {"worker_id": "2", "num_workers": "8"}))
    assert next(UnhookedLoader(PARENT, Options()).follow([thread(LOOP)], {CHILD: worker})).num_proc == 8


@pytest.mark.parametrize(("parent", "is_ahead"), [(thread(LOOP), True), (thread(LOOP, NEXT), False)])
def test_a_worker_can_stall_only_while_the_loop_waits(parent, is_ahead):
    worker, _ = samples(UnhookedLoader(PARENT, Options()), parent, thread(WORKER, (FETCH, {"idx": "7"}), GETITEM))
    assert (worker.reading.indices, worker.is_ahead) == ((7,), is_ahead)


@pytest.mark.parametrize(
    ("fetches", "moved"),
    [([{"idx": "7"}, {"idx": "7"}], False), ([{"idx": "7"}, {"idx": "8"}], True), ([{}, {}], True)],
)
def test_the_datasets_own_variables_are_progress_only_where_there_is_no_index(fetches, moved):
    loader = UnhookedLoader(PARENT, Options())
    dumps = [thread(LOOP, NEXT, (FETCH, each), (GETITEM, {"n": str(n)})) for n, each in enumerate(fetches)]
    (before,), (after,) = (samples(loader, each) for each in dumps)
    assert (after.reading.calls > before.reading.calls) == moved


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("batch", "expected"), [([5, 0, 70_000], (5, 0, 70_000)), ([5, 1 << 40], ()), ([5, -1], ()), ([5, "a"], ())]
)
def test_a_batch_is_read_from_memory_whole_or_not_at_all(batch, expected):
    assert procfs.list_of_indices(os.getpid(), id(batch)) == expected
