"""A map with no pool behaves as stock's and keeps a checkpoint, and `resume=edited` keeps rows across an edit."""

import os
import random
import signal
import time
import traceback

import datasets
import pytest
from datasets import Dataset
from rebalance_kit import assert_equals_stock, on_disk, outcome, rebalanced, script, summary

from mapdoctor.injob.engine import unpooled

SOURCE = """
import os
MODEL, SEEN, COUNT = None, set(), 0
def log(row):
    descriptor = os.open({log!r}, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(descriptor, b"%d " % row["n"])
    os.close(descriptor)
    if row["n"] == 97 and not os.path.exists({log!r} + ".go"):
        raise ConnectionError
    return row["n"]
def plain(row):
    return {{"out": log(row) * 2}}
def fixed(row):
    return {{"out": 0 if row["n"] == 97 else log(row) * 2}}
def keep(row):
    return log(row) % 3 == 0
def batch(rows):
    return {{"out": [log({{"n": n}}) for n in rows["n"]]}}
async def waits(row):
    return plain(row)
def loads(row):
    global MODEL
    MODEL = MODEL or {{"by": 3}}
    return {{"out": log(row) * MODEL["by"]}}
def counts(row):
    global COUNT
    COUNT += 1
    return {{"out": log(row) + COUNT}}
"""


@pytest.fixture
def numbers(tmp_path, monkeypatch):
    monkeypatch.setattr(unpooled, "_SHORT_RUNS", 1000)
    return on_disk(Dataset.from_dict({"n": range(100)}), tmp_path / "data")


def resumed(run):
    return sum(each.stop - each.start for each in run.did("resumed"))


@pytest.mark.core
@pytest.mark.parametrize(
    ("function", "options"),
    [
        (lambda row: {"out": row["n"] / 2}, {}),
        (lambda row: None, {}),
        (lambda row: None if row["n"] % 7 == 3 else {"out": 1}, {}),
        (lambda row: {"out": 1 if row["n"] < 50 else "text"}, {}),
        (lambda row, index: {"out": index}, {"with_indices": True, "remove_columns": "n"}),
        (lambda rows: {"n": rows["n"][:3]}, {"batched": True, "batch_size": 7, "drop_last_batch": True}),
        (lambda rows: {"n": []}, {"batched": True, "batch_size": 7}),
        (lambda rows: {"n": rows["n"] * (rows["n"][0] > 20)}, {"batched": True, "batch_size": 7}),
    ],
)
def test_the_result_is_stocks(function, options, numbers, tmp_path):
    assert_equals_stock(lambda data: data.map(function, writer_batch_size=10, **options), numbers, tmp_path / "data")


def test_calls_variables_and_tracebacks_are_stocks(numbers):
    calls = []

    def function(row):
        calls.append((os.getpid(), row["n"]))
        return {"out": 1 / (row["n"] - 97)}

    with rebalanced() as run, pytest.raises(ZeroDivisionError) as caught:
        numbers.map(function, writer_batch_size=10)
    assert calls == [(os.getpid(), n) for n in range(98)]
    assert not [each for each in traceback.extract_tb(caught.tb) if "/injob/" in each.filename]
    assert "`calls`" in run.did("stock")[0].detail


@pytest.mark.core
@pytest.mark.parametrize("name", ["plain", "keep", "batch", "waits", "loads", "counts"])
def test_a_failed_map_goes_on_unless_it_has_state(name, numbers, load, tmp_path):
    if name == "waits" and not hasattr(datasets.config, "MAX_NUM_RUNNING_ASYNC_MAP_FUNCTIONS_IN_PARALLEL"):
        pytest.skip("this version of datasets takes no async function")
    module = load(SOURCE.format(log=str(tmp_path / "calls")))
    options = {"batched": name == "batch", "batch_size": 10, "writer_batch_size": 10}

    def transform(data):
        module.MODEL, module.COUNT = None, 0
        return (data.filter if name == "keep" else data.map)(getattr(module, name), **options)

    with rebalanced():
        assert outcome(transform, numbers) is ConnectionError
    (tmp_path / "calls").unlink()
    (tmp_path / "calls.go").touch()
    with rebalanced() as run:
        found = summary(transform(numbers))
    calls, variables = (tmp_path / "calls").read_text().split(), (module.MODEL, module.COUNT)
    assert resumed(run) == (0 if name == "counts" else 90), run.did("not-resumed") + run.did("stock")
    assert len(calls) == 100 if name == "counts" else len(calls) <= 60
    assert not list((tmp_path / "data").glob("mapdoctor*"))
    numbers.cleanup_cache_files()
    assert (found, variables) == (summary(transform(numbers)), (module.MODEL, module.COUNT))


@pytest.mark.core
@pytest.mark.parametrize("num_proc", [None, 2])
def test_rows_are_kept_across_an_edit_if_they_still_hold(num_proc, numbers, load, tmp_path):
    module = load(SOURCE.format(log=str(tmp_path / "calls")))

    def edited(code, resume, **more):
        def function(row):
            return code(row)

        with rebalanced(resume=resume) as run:
            options = {"num_proc": num_proc, "writer_batch_size": 10} | more
            return outcome(lambda data: data.map(function, **options), numbers), run

    def fails_at_once(row):
        raise KeyError

    def fails_or_differs(row):
        return {"out": -1 if row["n"] < 99 else 1 / 0}

    def differs_later(row):
        return {"out": row["n"] * 2} if row["n"] % 50 == 0 else fails_or_differs(row)

    assert edited(module.plain, "auto")[0] is ConnectionError
    assert "edited" in edited(fails_at_once, "auto")[1].did("not-resumed")[0].remedy
    assert "comes out differently" in edited(differs_later, "edited")[1].did("not-resumed")[0].detail
    assert resumed(edited(module.fixed, "edited", writer_batch_size=5)[1]) == 0
    found, run = edited(module.fixed, "edited")
    assert resumed(run) >= 40 and "the old code made rows " in run.did("own-fingerprint")[0].detail
    plain, _ = edited(module.fixed, "off")
    assert found[0] == plain[0] and found[4] != plain[4] and not {*found[5]} & {*plain[5]}


def test_a_filter_that_now_keeps_less_is_not_resumed(numbers, load, tmp_path):
    module = load(SOURCE.format(log=str(tmp_path / "calls")))
    for predicate in (module.keep, lambda row: False):
        with rebalanced(resume="edited") as run:
            found = outcome(lambda data, keep=predicate: data.filter(lambda row: keep(row), batch_size=10), numbers)
    assert found[0] == "{'n': []}" and "comes out differently" in run.did("not-resumed")[0].detail


def test_a_bad_row_gets_one_worker(numbers):
    def function(row):
        time.sleep(600 * (row["n"] == 5))
        return {"pid": os.getpid()}

    with rebalanced(row_timeout=0.5, on_bad_row="skip"):
        result = numbers.map(function)
    assert list(result["n"]) == [n for n in range(100) if n != 5] and os.getpid() not in result["pid"]


@pytest.mark.parametrize("changes", ["seen", "random"])
def test_a_function_that_changes_variables_gets_no_worker(changes, numbers):
    seen = []
    function = (lambda row: seen.append(row["n"])) if changes == "seen" else (lambda row: {"out": random.random()})
    between = lambda: (seen.clear(), random.seed(1))  # noqa: E731
    between()
    run = assert_equals_stock(
        lambda data: data.map(function, load_from_cache_file=False), numbers, between=between, row_timeout=60
    )
    assert seen == (list(range(100)) if changes == "seen" else [])
    assert f"`{changes}`" in run.did("stock")[0].detail


KILLED = """
    import os, time
    import datasets
    from rebalance_kit import rebalanced
    from mapdoctor.injob.engine.unpooled import checkpointed
    checkpointed._LONGEST_PAUSE = checkpointed._LEAST_WORK_PER_COMMIT = 0  # as if each group took a second
    UNRELATED = [str(n) for n in range(300_000)], open(__file__)
    def function(row):
        if not os.path.exists("go") and row["n"] == 37:
            os.write(1, b"waiting\\n")
            time.sleep(600)
        return {"out": row["n"] + 1}
    with rebalanced() as run:
        result = datasets.load_from_disk("data").map(function, writer_batch_size=10)
    print(sum(result["out"]), run.did("resumed")[0].stop)
"""


def test_a_sigkill_loses_only_the_last_write_group(numbers, tmp_path):
    with script(tmp_path, KILLED) as job:
        assert job.stdout.readline() == "waiting\n"
        job.send_signal(signal.SIGKILL)
        job.wait(60)
    (tmp_path / "go").touch()
    with script(tmp_path, KILLED) as job:
        out, err = job.communicate(timeout=60)
    assert out == "5050 30\n", err


@pytest.mark.parametrize("batched", [False, True])
def test_errors_are_skipped_in_the_main_process(batched, numbers):
    def function(n):
        [1 / (each - 42) for each in (n if batched else [n])]
        return {"pid": [os.getpid()] * len(n) if batched else os.getpid()}

    with rebalanced(skip_errors=1):
        result = numbers.map(function, input_columns="n", batched=batched, batch_size=10)
    assert list(result["n"]) == [n for n in range(100) if n != 42] and {*result["pid"]} == {os.getpid()}
