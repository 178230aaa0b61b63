"""Checkpoints: used after an interruption, as far as they are good, and never for other code."""

import json
import os
import random
import re
import shutil
import signal
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from datasets import Dataset
from mapdoctor.injob.engine.encoding import END_OF_STREAM
from rebalance_kit import cut_at, first_time, on_disk, outcome, rebalanced, script, stored, summary, wait_until

from mapdoctor import MapdoctorError
from mapdoctor.injob.engine import journal, resume, spool
from mapdoctor.wire.options import Options

JOB = """
    import os, time
    import datasets, steps
    from rebalance_kit import cut_at, rebalanced
    def function(row):
        if row["n"] % 50 == 37 and not os.path.exists("go"):
            os.write(1, b"waiting\\n")
            time.sleep(600)
        with open("calls", "a") as calls:
            calls.write(f"{row['n']} ")
        return {"out": steps.step(row["n"])}
    with cut_at(), rebalanced():
        result = datasets.load_from_disk("data").map(function, num_proc=2, writer_batch_size=10)
    print(list(result["out"]))
"""


def numbers(folder):
    return on_disk(Dataset.from_dict({"n": range(100)}), folder / "data")


@pytest.mark.parametrize(("interruption", "edited"), [("SIGINT", False), ("SIGKILL", False), ("SIGKILL", True)])
def test_the_same_command_goes_on_unless_the_code_has_changed(interruption, edited, tmp_path):
    numbers(tmp_path)
    before = set(os.listdir(tmp_path / "data"))
    (tmp_path / "steps.py").write_text("def step(n): return n + 1")
    with script(tmp_path, JOB, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as job:
        assert job.stdout.readline() == job.stdout.readline() == "waiting\n"
        os.killpg(job.pid, getattr(signal, interruption))
        job.communicate(timeout=60)
    assert not list((tmp_path / "data").glob("cache-*"))
    (tmp_path / "calls").unlink()
    (tmp_path / "go").touch()
    if edited:
        (tmp_path / "steps.py").write_text("def step(n): return n + 20")
    with script(tmp_path, JOB) as job:
        out, err = job.communicate(timeout=60)
    assert out == f"{[n + (20 if edited else 1) for n in range(100)]}\n", err
    again = sorted(map(int, (tmp_path / "calls").read_text().split()))
    assert again == [n for n in range(100) if edited or n % 50 >= 30]
    assert all(name.startswith("cache-") for name in set(os.listdir(tmp_path / "data")) - before)


SETTINGS = {"by": 1}


class Interrupted:
    """A map that has failed once, with pieces of every kind in its checkpoint."""

    def __init__(self, folder):
        self.dataset, self.data = numbers(folder), folder / "data"
        flag = str(folder / "go")

        def function(row):
            if row["n"] == 97 and not os.path.exists(flag):
                wait_until(lambda: len(list(Path(flag).parent.glob("data/mapdoctor*/*.journal"))) >= 5)
                raise ConnectionError
            return {"out": row["n"] / 2 * SETTINGS["by"]}

        self.transform = lambda data, **more: data.map(function, num_proc=2, writer_batch_size=5, **more)
        with cut_at(2, 61), rebalanced():
            assert outcome(self.transform, self.dataset) is ConnectionError
        Path(flag).touch()
        [self.folder] = self.data.glob("mapdoctor-checkpoint-*")

    def again(self, **options):
        with rebalanced() as run:
            return self.transform(self.dataset, **options), sum(each.stop - each.start for each in run.did("resumed"))


@pytest.mark.core
def test_a_damaged_checkpoint_is_used_as_far_as_it_is_good(tmp_path):
    job, draw, resumed = Interrupted(tmp_path), random.Random(0), []
    shutil.move(job.folder, tmp_path / "intact")
    expected, files = summary(job.transform(job.dataset)), stored(job.data)
    for attempt in range(25):
        job.dataset.cleanup_cache_files()
        shutil.copytree(tmp_path / "intact", job.folder)
        for path in draw.sample(sorted(job.folder.iterdir()), min(attempt, draw.randint(1, 3))):
            data = path.read_bytes()
            at = draw.randrange(len(data) or 1)
            damaged = draw.choice([data[:at], data[:at] + b"\xa5" + data[at + 1 :], data + draw.randbytes(9), None])
            path.unlink() if damaged is None else path.write_bytes(damaged)
        result, rows = job.again()
        assert (summary(result), stored(job.data), job.folder.exists()) == (expected, files, False)
        resumed.append(rows)
    assert resumed[0] == max(resumed) and any(0 < rows < resumed[0] for rows in resumed)


def test_a_changed_setting_or_a_refused_cache_starts_again(tmp_path, monkeypatch):
    assert Interrupted(tmp_path / "a").again(load_from_cache_file=False)[1] == 0
    job = Interrupted(tmp_path / "b")
    monkeypatch.setitem(SETTINGS, "by", 2)
    result, rows = job.again()
    assert (list(result["out"]), rows) == (list(range(100)), 0)


@pytest.mark.parametrize("make", [re.compile, Path, Decimal, lambda text: np.array([int(text)]), "environment"])
def test_the_key_covers_small_settings(make, monkeypatch):
    dataset, setting = Dataset.from_dict({"n": [1]}), None
    job = {
        "shard": dataset,
        "function": lambda row: (setting, os.getenv("YEAR")),
        "fn_kwargs": {},
        "cache_file_name": "",
    }
    keys = []
    for year in ("2001", "2001", "2002"):
        monkeypatch.setenv("YEAR", year if make == "environment" else "")
        setting = None if make == "environment" else make(year)
        keys.append(resume.key(SimpleNamespace(dataset=dataset, options=Options()), job))
    assert keys[0] == keys[1] != keys[2]


def test_a_newer_checkpoint_is_refused_and_kept(tmp_path):
    job = Interrupted(tmp_path)
    (job.folder / "manifest.json").write_text(json.dumps({"format": journal.FORMAT + 1}))
    with pytest.raises(MapdoctorError, match=f"{job.folder} has format {journal.FORMAT + 1}"):
        job.again()
    assert list(job.folder.glob("*.journal"))


@pytest.mark.core
def test_format_1_is_still_read(tmp_path):
    sample = Path(__file__).parents[2] / "formats/checkpoint-1"
    made = spool.checkpoint(str(tmp_path), "job", "key")
    made.close()
    shutil.copytree(sample, made.folder)
    found = spool.checkpoint(str(tmp_path), "job", json.loads((sample / "manifest.json").read_text())["key"])
    try:
        pieces = list(found.recover(0, 12, with_dropped=False).values())
        arrow = [part for part in journal.parts_of(pieces[0]) if part.kind == "arrow"]
        stream = b"".join(journal.content(found.folder, part.extent) for part in arrow) + END_OF_STREAM
    finally:
        found.close()
    assert [(spans[0].start, spans[-1].stop) for spans in pieces] == [(0, 6), (6, 7), (7, 8), (8, 9), (10, 12)]
    assert pa.ipc.open_stream(stream).read_all().to_pydict() == {"n": [0, 1, 2, 3], "out": [0, 2, 4, 6]}


def test_two_jobs_on_one_cache_both_get_stocks_result(tmp_path):
    dataset = numbers(tmp_path)

    def function(row):
        if row["n"] == 20:  # the two jobs meet in the middle of their first shards
            first_time(tmp_path, "here", 2)
            wait_until((tmp_path / "here.1").exists)
        return {"out": row["n"] * 2}

    def transform():
        with cut_at(33, 77), rebalanced():
            return dataset.map(function, num_proc=2, writer_batch_size=5)

    if not (other := os.fork()):
        try:
            os._exit(list(transform()["out"]) != list(range(0, 200, 2)))
        finally:
            os._exit(2)
    try:
        result = summary(transform())
    finally:
        assert os.waitpid(other, 0)[1] == 0
    files = stored(tmp_path / "data")
    assert not list((tmp_path / "data").glob("mapdoctor*"))
    dataset.cleanup_cache_files()
    assert (summary(dataset.map(function, num_proc=2, writer_batch_size=5)), stored(tmp_path / "data")) == (
        result,
        files,
    )


def test_only_abandoned_folders_are_swept(tmp_path):
    held, left = spool.scratch(str(tmp_path)), tmp_path / "mapdoctor-scratch-left"
    left.mkdir()
    (left / "lock").touch()
    for folder in (held.folder, left):
        os.utime(folder, (0, 0))
    spool._swept.clear()
    spool.scratch(str(tmp_path)).close()
    assert list(tmp_path.iterdir()) == [Path(held.folder)]
    held.close()
