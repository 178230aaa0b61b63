"""Whose a frame is comes from the job, and only without the job's word from its path."""

import sys

import pytest

from mapdoctor.injob.probe import libraries
from mapdoctor.record import observations as seen
from mapdoctor.record.roles import FrameRole, own_frames, role_of, task_frames, user_frame
from mapdoctor.record.run import Run
from mapdoctor.wire import codec, events
from mapdoctor.wire.enums import FileOwner
from mapdoctor.wire.frames import Frame

pytestmark = pytest.mark.core
PATHS = {
    "/datasets/env/": FileOwner.PYTHON,
    "/datasets/env/site-packages/": FileOwner.INSTALLED,
    "/datasets/env/site-packages/mapdoctor/": FileOwner.MAPDOCTOR,
    "/job/vendor/yaml/": FileOwner.INSTALLED,
}
SITE = "/datasets/env/site-packages"


def folded(stack, paths=PATHS, pid=1):
    """The stack as diagnoses see it, after a way through the record."""
    run = Run(seen.RunStarted(seen.FORMAT))
    for event in (events.CheckedIn(1, libraries=paths), seen.ProcessSnapshot(pid, [seen.ThreadSnapshot(1, "", stack)])):
        run.apply(codec.decode(codec.encode(event), seen.KINDS))
    return run.processes[pid].snapshots[-1].threads[0].stack


@pytest.mark.parametrize(
    ("file", "function", "role"),
    [
        ("/job/src/datasets/dedup.py", "_iter", FrameRole.USER),
        ("/job/vendor/helpers.py", "load", FrameRole.USER),
        ("/job/debugger.py", "run", FrameRole.USER),
        ("<ipython-input-3>", "work", FrameRole.USER),
        ("/job/vendor/yaml/loader.py", "load", FrameRole.LIBRARY),
        ("pyarrow/table.pxi", "pyarrow.lib.Table.cast", FrameRole.LIBRARY),
        ("<frozen importlib._bootstrap>", "acquire", FrameRole.LIBRARY),
        (f"{SITE}/numpy/core.py", "dot", FrameRole.LIBRARY),
        (f"{SITE}/datasets/features/image.py", "decode_example", FrameRole.DATASETS),
        (f"{SITE}/datasets/arrow_dataset.py", "_map_single", FrameRole.SHARD_LOOP),
        (f"{SITE}/multiprocess/pool.py", "worker", FrameRole.POOL_WORKER),
        (f"{SITE}/multiprocess/pool.py", "_handle_tasks", FrameRole.POOL_THREAD),
        (f"{SITE}/multiprocess/queues.py", "get", FrameRole.POOL),
        ("/datasets/env/threading.py", "wait", FrameRole.THREADING),
        ("/datasets/env/pdb.py", "interaction", FrameRole.DEBUGGER),
        (f"{SITE}/mapdoctor/api.py", "watch", FrameRole.MAPDOCTOR),
    ],
)
def test_the_job_says_whose_a_file_is(file, function, role):
    (frame,) = folded([Frame(file, 1, function)])
    assert (frame, role_of(frame)) == (Frame(file, 1, function), role)


def test_without_the_jobs_word_the_path_decides():
    files = ["/job.py", "/other/site-packages/yaml/loader.py", "/x/mapdoctor/probe/a.py", "/x/mapdoctor/rebalance/a.py"]
    stack = [Frame(file, 1, "f") for file in files]
    roles = [FrameRole.USER, FrameRole.LIBRARY, FrameRole.MAPDOCTOR, FrameRole.ENGINE]
    assert list(map(role_of, folded(stack, paths={}))) == roles  # a released record
    assert list(map(role_of, folded(stack, pid=2))) == roles  # a process without the probe


def test_a_forked_worker_loses_its_parents_frames():
    pool, loop = Frame(f"{SITE}/multiprocess/pool.py", 1, "worker"), Frame(f"{SITE}/datasets/a.py", 1, "_map_single")
    inherited = [Frame("/job/run.py", 9, "<module>"), Frame(f"{SITE}/multiprocess/process.py", 1, "_bootstrap")]
    users = [Frame("/job/run.py", 3, "work"), Frame("/job/run.py", 4, "<listcomp>")]
    stack = folded([*inherited, pool, loop, Frame(f"{SITE}/mapdoctor/injob/probe/tasks.py", 1, "call"), *users])
    assert own_frames(stack) == [pool, loop, *users]
    assert task_frames(stack) == [loop, *users]
    assert user_frame(stack) == Frame("/job/run.py", 4, "work")


def test_a_target_folder_is_a_library_also_behind_a_link(tmp_path, monkeypatch):
    (tmp_path / "real/thing-1.dist-info").mkdir(parents=True)
    (tmp_path / "real/thing-1.dist-info/RECORD").write_text("thing/__init__.py,,\n")
    (tmp_path / "link").symlink_to(tmp_path / "real")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "link")])
    files = [f"{tmp_path}/link/thing/core.py", f"{tmp_path}/link/mine.py", pytest.__file__, libraries.__file__]
    stack = folded([Frame(file, 1, "f") for file in files], libraries.library_paths())
    assert list(map(role_of, stack)) == [FrameRole.LIBRARY, FrameRole.USER, FrameRole.LIBRARY, FrameRole.MAPDOCTOR]
    assert list(map(libraries.is_user_file, files)) == [False, True, False, False]


def test_a_checkout_of_datasets_is_not_the_users(monkeypatch):
    module = type(sys)("datasets.arrow_dataset")
    module.__file__ = "/checkout/src/datasets/arrow_dataset.py"
    monkeypatch.setitem(sys.modules, module.__name__, module)
    assert not libraries.is_user_file(module.__file__)
    assert role_of(*folded([Frame(module.__file__, 1, "map")], libraries.library_paths())) is FrameRole.DATASETS
