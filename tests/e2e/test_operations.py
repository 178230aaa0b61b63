"""Every kind of operation is watched, and a row that hangs in it is named."""

import textwrap

import datasets
import pytest
import scripts
from jobs import NO_TORCH

HEAD = """
import asyncio, multiprocess
from datasets import Dataset, DatasetDict, load_dataset

def check(n):
    while n == 57: pass  # here
    return True

def on_row(row):
    return {"ok": check(row["n"])}

def on_batch(batch):
    return {"ok": [check(n) for n in batch["n"]]}

async def on_row_async(row):
    await asyncio.sleep(0)
    return {"ok": check(row["n"])}

def generate(parts):
    for n in range(parts[0], parts[-1] + 40):
        yield {"n": n, "ok": check(n)}

ds = Dataset.from_dict({"n": range(80)})
"""
core, slow = pytest.mark.core, pytest.mark.slow
has_async = pytest.mark.skipif(datasets.__version__.startswith("2."), reason="async functions came with datasets 3.3")
CASES = [
    pytest.param("ds.map(on_row)", [57], None, marks=core, id="no pool"),
    pytest.param("ds.map(on_row, num_proc=1)", [57], None, id="one worker"),
    pytest.param("ds.map(on_batch, batched=True, batch_size=15, num_proc=2)", [], [55, 70], marks=core, id="batched"),
    pytest.param(
        "DatasetDict(a=ds.select([0]), b=ds).filter(lambda r: check(r['n']), num_proc=2)",
        [57],
        None,
        marks=core,
        id="filter",
    ),
    pytest.param(
        "ds.filter(lambda b: on_batch(b)['ok'], batched=True, batch_size=10)", [], [50, 60], id="batched filter"
    ),
    pytest.param("ds.map(on_row_async, num_proc=2)", [57], None, marks=has_async, id="async"),
    pytest.param("multiprocess.set_start_method('spawn'); ds.map(on_row, num_proc=2)", [57], None, id="spawn"),
    pytest.param(
        "multiprocess.set_start_method('forkserver'); ds.map(on_row, num_proc=2)",
        [57],
        None,
        marks=slow,
        id="forkserver",
    ),
    pytest.param(
        "Dataset.from_generator(generate, gen_kwargs={'parts': [0, 40]}, num_proc=2)",
        [],
        None,
        marks=core,
        id="builder",
    ),
    pytest.param("list(ds.to_iterable_dataset().map(on_row).map(lambda r: r))", [57], None, marks=core, id="stream"),
    pytest.param(
        "list(ds.to_iterable_dataset().map(on_batch, batched=True, batch_size=25))", [], [50, 75], id="batched stream"
    ),
    pytest.param("ds.select([0]).map(lambda row: {'inner': len(ds.map(on_row))})", [57], None, id="map inside a map"),
]


@pytest.mark.parametrize(("call", "rows", "batch"), CASES)
def test_a_stuck_row_is_named(jobs, call, rows, batch):
    script = jobs.script(scripts.with_main(HEAD, call))
    job = jobs.run("--stall-after", "2", "--on-hang", "abort", "job.py", env=NO_TORCH).wait()
    assert job.status == 124, job.stderr
    (finding,) = job.findings
    assert (finding["kind"], finding["rows"], finding["batch"]) == ("stuck-row", rows, batch)
    assert finding["where"] == {"file": str(script), "line": scripts.marked_line(script), "function": "check"}


@pytest.mark.core
def test_a_row_is_found_again_through_slices_filters_and_shuffles(jobs):
    jobs.script("".join(f'{{"n": {n}}}\n' for n in range(40)), "a.jsonl")
    jobs.script("".join(f'{{"n": {n}}}\n' + "\n" * (n == 45) for n in range(40, 100)), "b.jsonl")
    main = """
        loaded = load_dataset("json", data_files=["a.jsonl", "b.jsonl"], split="train[20%:90%]")
        mixed = loaded.filter(lambda row: row["n"] % 2).shuffle(seed=3)
        print(list(mixed["n"]).index(57))
        mixed.map(on_row, num_proc=2)
    """
    jobs.script(scripts.with_main(HEAD, main))
    job = jobs.run("--stall-after", "2", "--on-hang", "abort", "--show-data", "job.py").wait()
    row = int(job.stdout)
    assert job.findings[0]["rows"] == [row]
    assert f'row {row} is row 57 of split "train", line 19 of {jobs.folder}/b.jsonl' in job.findings[0]["evidence"]
    assert f"row {row} holds {{'n': 57}}" in job.findings[0]["evidence"]


WAITS = {
    "child": ("subprocess.Popen(['yes'], stdout=subprocess.PIPE).wait()", "blocked-io", "full pipe"),
    "retry": ("while True: time.sleep(0.05)", "blocked-io", "retry loop"),
    "flock": ("[fcntl.flock(f, fcntl.LOCK_EX) for f in [open('x.lock', 'w'), open('x.lock')]]", "blocked-io", "x.lock"),
    "sqlite": (
        "[c.execute('begin exclusive') for c in [sqlite3.connect('x.db', 999) for _ in 'ab']]",
        "blocked-io",
        "retries",
    ),
    "unknown": ("signal.pause()", "stalled", "without progress"),
    "leaked lock": ("LOCK.acquire(); LOCK.acquire()", "deadlock", "left taken"),
    "own executor": (
        "with ThreadPoolExecutor(1) as e: e.submit(lambda: e.submit(int).result()).result()",
        "deadlock",
        "proved",
    ),
}


@pytest.mark.parametrize(("statement", "kind", "mention"), WAITS.values(), ids=WAITS)
def test_waits_are_told_apart_and_a_bystander_thread_is_not_blamed(jobs, statement, kind, mention):
    head = """
        import fcntl, signal, sqlite3, subprocess, threading, time
        from concurrent.futures import ThreadPoolExecutor
        from datasets import Dataset
        LOCK, OTHER = threading.Lock(), threading.Lock()
        def bystander():
            with OTHER:
                threading.Event().wait()
        threading.Thread(target=bystander, daemon=True).start()
        ThreadPoolExecutor(1).submit(int).result()
        def work(row):
            if row["n"] == 7:
                STATEMENT
        Dataset.from_dict({"n": range(20)}).map(work, num_proc=2)
    """
    jobs.script(textwrap.dedent(head).replace("STATEMENT", statement))
    (finding,) = jobs.run("--stall-after", "3", "--on-hang", "abort", "job.py").wait().findings
    assert (finding["kind"], finding["rows"]) == (kind, [7])
    assert mention in scripts.text_of(finding)


@has_async
def test_an_await_that_never_ends_is_named_by_its_line(jobs):
    script = jobs.script("""
        import asyncio
        from datasets import Dataset
        async def fetch(row):
            await asyncio.sleep(0)
            if row["n"] == 7:
                await asyncio.Event().wait()  # here
        Dataset.from_dict({"n": range(20)}).map(fetch)
    """)
    (finding,) = jobs.run("--stall-after", "2", "--on-hang", "abort", "job.py").wait().findings
    assert (finding["kind"], finding["rows"], finding["where"]["line"]) == (
        "blocked-io",
        [7],
        scripts.marked_line(script),
    )


def test_a_stall_that_ends_is_no_longer_an_error(jobs):
    jobs.script(scripts.GATED)
    job = jobs.run("--stall-after", "2", "job.py").wait_for("error[blocked-io]")
    (jobs.folder / "go").touch()
    assert (job.wait().status, job.stdout) == (7, scripts.GATED_RESULT)
    exit_status, *others = [(each["kind"], each["severity"], each["rows"]) for each in job.findings]
    assert exit_status == ("job-failed", "error", [])
    assert others in ([], [("slow-row", "warning", [37])])


def test_a_python_without_hooks_is_diagnosed_from_stacks(jobs):
    jobs.script(scripts.with_main(HEAD, "ds.map(on_row, num_proc=2)"))
    job = jobs.run("--stall-after", "2", "--on-hang", "abort", "--", "python", "-E", "job.py").wait()
    assert [(finding["kind"], finding["rows"]) for finding in job.findings] == [("stuck-row", [57])]
    assert "-I, -E or -S" in job.report["limitations"][0]["fix"]


def test_a_crash_without_a_pool_keeps_its_status_and_row(jobs):
    main = "ds.map(lambda row: {'n': __import__('ctypes').string_at(0) if row['n'] == 9 else 0})  # crash"
    script = jobs.script(scripts.with_main(HEAD, main))
    job = jobs.run("job.py").wait()
    (finding,) = job.findings
    assert (job.status, finding["kind"], finding["rows"]) == (-11, "worker-died", [9])
    assert finding["where"]["line"] == scripts.marked_line(script, "# crash")
