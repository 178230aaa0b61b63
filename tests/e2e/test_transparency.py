"""A job gives the same results under `mapdoctor run` as under `python`."""

import shutil
import signal
import subprocess
import sys

import pytest
from jobs import NO_TORCH, PLAIN_START

PROBE = """
import functools, hashlib, io, json, os, signal, sys, threading
from pathlib import Path
import datasets, multiprocess
from datasets import Dataset, DatasetDict, load_dataset, load_from_disk

def numbers(parts):
    for part in parts:
        yield from ({"n": n, "text": "x" * n} for n in range(part, part + 20))

def double(row):
    return {"double": 2 * row["n"]}

async def triple(row):
    return {"triple": 3 * row["n"]}

if __name__ == "__main__":
    main = sys.modules["__main__"]
    print(sys.argv, __name__, main.__spec__ and main.__spec__.name, os.path.relpath(__file__), sys.path)
    print(repr(sys.stdin.read()), os.getcwd(), signal.pthread_sigmask(signal.SIG_BLOCK, []), threading.active_count())
    print([signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGPIPE, signal.SIGCHLD)])
    multiprocess.set_start_method(sys.argv[1])
    made = Dataset.from_generator(numbers, gen_kwargs={"parts": [0, 20]}, num_proc=2 if sys.argv[1] == "fork" else None)
    loaded = load_dataset("json", data_files="data.jsonl", split="train")
    results = [made, loaded, made.map(double, num_proc=2), loaded.map(lambda rows: rows, batched=True, batch_size=7)]
    results.append(DatasetDict(train=made).shuffle(1).filter(lambda row: row["n"] % 3)["train"])
    results.append(made.filter(lambda n, index: n + index > 9, input_columns="n", with_indices=True))
    # Asking these for their `__dict__` would change their pickles.
    objects = [io.BytesIO(), io.StringIO(), KeyError(), functools.partial(len)]
    held = functools.partial(lambda row, held: True, held=objects)
    results += [made.filter(held), made.filter(held, batch_size=9), made.cast_column("n", datasets.Value("int32"))]
    if int(datasets.__version__.split(".")[0]) >= 4:
        results.append(made.map(triple))
    results[2].save_to_disk("saved", num_shards=2)
    for result in [*results, load_from_disk("saved")]:
        print(result._fingerprint, result.cache_files, result.features, result[:])
    stream = made.to_iterable_dataset().map(double).filter(lambda row: row["n"] % 2).map(lambda b: b, batched=True)
    print(list(stream), datasets.fingerprint.Hasher.hash([Dataset.map, Dataset._map_single]))
    for file in sorted([*Path("datasets").rglob("*.arrow"), *Path("saved").iterdir()]):
        print(file, hashlib.sha1(file.read_bytes()).hexdigest())
    sys.exit(3)
"""


@pytest.mark.parametrize(
    ("method", "target"),
    [
        pytest.param("fork", ["job.py"], marks=pytest.mark.core),
        pytest.param("spawn", ["-m", "job"], marks=[pytest.mark.core, pytest.mark.slow]),
        pytest.param("forkserver", ["--", sys.executable, "job.py"], marks=pytest.mark.slow),
    ],
)
def test_same_output_status_fingerprints_and_cache_files(jobs, method, target):
    jobs.script(PROBE)
    jobs.script("".join(f'{{"n": {n}}}\n' for n in range(30)), "data.jsonl")
    typed, arguments = jobs.script("typed in\n", "input"), [method, "--out", "a b", "--", "-m", "é", ""]
    env = PLAIN_START if method == "fork" else NO_TORCH
    with open(typed) as stdin:
        plain = jobs.python(*(target[2:] or target), *arguments, stdin=stdin, env=env).wait()
    shutil.rmtree(jobs.folder / "datasets")
    shutil.rmtree(jobs.folder / "saved")
    with open(typed) as stdin:
        watched = jobs.run(*target, *arguments, stdin=stdin, env=env).wait()

    assert plain.status == 3, plain.stderr
    assert (watched.status, watched.stdout) == (3, plain.stdout)
    assert [finding["headline"] for finding in watched.findings] == ["the job exited with status 3"]
    assert {each["kind"] for each in watched.report["operations"]} == {"build", "map", "filter", "save", "stream"}
    assert all(each["rows_done"] > 0 for each in watched.report["operations"])
    said = [line for line in watched.stderr.partition("error[job-failed]")[0].splitlines() if "mapdoctor" in line]
    assert all(" took " in line for line in said), said  # on a busy machine, a map is long enough to be summed up


def test_death_by_signal_is_passed_on(jobs):
    jobs.script("import os, signal; os.kill(os.getpid(), signal.SIGABRT)")
    assert jobs.run("job.py").wait().status == -signal.SIGABRT


def test_a_job_without_datasets_loads_next_to_nothing(jobs):
    jobs.script("import sys; print(*sys.modules)")
    plain, watched = (set(start("job.py", env=PLAIN_START).wait().stdout.split()) for start in (jobs.python, jobs.run))
    assert {name.partition(".")[0] for name in watched - plain} <= {
        "mapdoctor",
        "sitecustomize",
        "__future__",
        "atexit",
        "importlib",
        "warnings",
    }


def test_the_users_own_sitecustomize_and_datasets_modules_still_work(jobs):
    jobs.script("MARK = 'mine'", "site/sitecustomize.py")
    jobs.script("MARK = 'mine too'", "datasets.py")
    jobs.script("import datasets, sitecustomize; print(sitecustomize.MARK, datasets.MARK)")
    job = jobs.run("job.py", env={"PYTHONPATH": jobs.folder / "site"}).wait()
    assert (job.stdout, job.report["limitations"]) == ("mine mine too\n", [])


def test_a_daemon_that_the_job_leaves_behind_goes_on(jobs):
    jobs.script("import subprocess; print(subprocess.Popen(['sleep', '100'], stdout=subprocess.DEVNULL).pid)")
    daemon = int(jobs.run("job.py", stderr=subprocess.DEVNULL).wait().stdout)
    (left,) = jobs.living()
    left.kill()
    assert left.pid == daemon
