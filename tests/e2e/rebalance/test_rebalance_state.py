"""A function with state is not split, and one without is."""

import importlib
import os
import random
import uuid

import multiprocess
import numpy as np
import pytest
from datasets import Dataset
from mapdoctor.injob.engine.state import StateWatch
from rebalance_kit import assert_equals_stock, cut_at, rebalanced

CUTS = (3, 14, 29, 47)
SEEN = set()


def numbers():
    return Dataset.from_dict({"n": list(range(60))})


def deduplicate(row):
    is_new = row["n"] % 7 not in SEEN
    SEEN.add(row["n"] % 7)
    return {"out": is_new}


def counter():
    count = 0

    def number(row):
        nonlocal count
        count += 1
        return {"out": count}

    return number


def late_state():
    seen = []

    def number(row):
        if row["n"] in (44, 50):
            seen.append(row["n"])
        return {"out": len(seen)}

    return number


def set_up_on_the_first_row():
    made = {}

    def number(row):
        if row["n"] % 30 == 0:
            made["base"] = row["n"]
        return {"out": made["base"]}

    return number


def seeded_on_the_first_row(row):
    if row["n"] % 30 == 0:
        random.seed(1)
    return {"out": random.random()}


def drawing(generator):
    return lambda row: {"out": generator.random()}


def in_a_child(shard, function):
    with multiprocess.Pool(1) as pool:
        return pool.apply(lambda: list(shard.map(function)["out"]))


def count_in_the_environment(row):
    os.environ["COUNTED"] = os.environ.get("COUNTED", "") + "x"
    return {"out": len(os.environ["COUNTED"])}


STATEFUL = {
    "environment": lambda: count_in_the_environment,
    "SEEN": lambda: deduplicate,
    "count": counter,
    "seen": late_state,
    "made": set_up_on_the_first_row,
    "NumPy": lambda: lambda row: {"out": np.random.random()},
    "`random`": lambda: seeded_on_the_first_row,
    "generator": lambda: drawing(np.random.default_rng(0)),
}


@pytest.mark.core
@pytest.mark.parametrize("name", STATEFUL)
def test_state_keeps_a_shard_whole(name):
    function = STATEFUL[name]()

    def transform(data):
        return data.map(function, num_proc=2, writer_batch_size=5)

    # Stock's result, were each shard to get a new worker: a quick worker may take both.
    shards = [numbers().select(range(start, start + 30)) for start in (0, 30)]
    expected = [value for shard in shards for value in in_a_child(shard, function)]
    with cut_at(*CUTS), rebalanced() as run:
        assert list(transform(numbers())["out"]) == expected
    [note] = run.did("unsplit")
    assert name in note.detail and "--assume-stateless" in note.remedy


@pytest.mark.core
def test_a_function_that_takes_its_rank_is_not_split():
    run = assert_equals_stock(
        lambda data: data.map(lambda row, rank: {"out": rank}, with_rank=True, num_proc=2), numbers(), cuts=CUTS
    )
    assert "rank" in run.did("unsplit")[0].detail and not run.did("giant")


def test_a_filter_that_takes_its_rank_is_not_split():
    run = assert_equals_stock(lambda data: data.filter(lambda row, rank: rank, with_rank=True, num_proc=2), numbers())
    assert "rank" in run.did("unsplit")[0].detail


def test_one_batch_per_shard_is_noted():
    def transform(data):
        return data.map(lambda batch: {"n": sorted(batch["n"])[::-1]}, batched=True, batch_size=None, num_proc=2)

    assert "one batch" in assert_equals_stock(transform, numbers(), cuts=CUTS).did("unsplit")[0].detail


def test_a_memo_is_split_on_the_users_word():
    memo = {}

    def transform(data):
        return data.map(lambda row: {"out": memo.setdefault(row["n"] % 3, row["n"] % 3)}, num_proc=2)

    run = assert_equals_stock(transform, numbers(), cuts=CUTS, assume_stateless=True)
    assert len(run.did("giant")) == len(CUTS) and not run.did("unsplit")


@pytest.mark.core
def test_a_tokenizer_is_split():
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"?": 0, "a": 1, "b": 2, "ab": 3}, [("a", "b")]))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="?")

    def transform(data):
        return data.map(lambda row: tokenizer(row["text"], truncation=True, max_length=9, padding=True), num_proc=2)

    run = assert_equals_stock(
        transform, Dataset.from_dict({"text": ["ab" * (n % 20) + "a" for n in range(60)]}), cuts=CUTS
    )
    assert len(run.did("giant")) == len(CUTS) and not run.did("unsplit")


MODULES = {
    "a set in an imported module": ("SEEN = set()\ndef f(): SEEN.add(1)", True),
    "a module reached as an attribute": ("import {other}\ndef f(): {other}.ITEMS.append(1)", True),
    "a module imported in the function": (
        "import {other}\ndel {other}\ndef f():\n import {other}\n {other}.N += 1",
        True,
    ),
    "a module first imported in the function": ("def f():\n import {other}", True),
    "a class attribute": ("class C:\n n = 0\ndef f(): C.n += 1", True),
    "a default argument": ("def f(seen=[]): seen.append(1)", True),
    "a function attribute": ("def f(): f.n = 1", True),
    "a global made on first use": ("def f():\n global MODEL\n MODEL = 1", True),
    "slots": ("class C:\n __slots__ = ['n']\nc = C()\ndef f(): c.n = 1", True),
    "state that is not pickled": ("class C:\n def __getstate__(self): return 0\nc = C()\ndef f(): c.n = 1", True),
    "a counter": ("import itertools\nc = itertools.count()\ndef f(): next(c)", True),
    "a generator": ("g = (0 for _ in range(9))\nnext(g)\ndef f(): next(g)", True),
    "a bound method": ("add = set().add\ndef f(): add(1)", True),
    "an array": ("import numpy\na = numpy.zeros(9)\ndef f(): a[3] += 1", True),
    "a running digest": ("import hashlib\nh = hashlib.md5()\ndef f(): h.update(b'a')", True),
    "a file that is read": ("file = open(__file__, 'rb')\ndef f(): file.read(1)", True),
    "a thread's own data": ("import threading\nt = threading.local()\ndef f(): t.n = 1", True),
    "a cached generator": (
        "import functools, random\ng = functools.cache(random.Random)\ng(0)\ndef f(): g(0).random()",
        True,
    ),
    "a cached set": ("import functools\ng = functools.lru_cache(9)(lambda: set())\ng()\ndef f(): g().add(1)", True),
    "a cache of constants": (
        "import functools\ng = functools.lru_cache(9)(lambda a, b: 'x')\ndef f(): g(1, b=2)",
        False,
    ),
    "an unbounded one": ("import functools\ng = functools.cache(lambda a: (a, 1))\ndef f(): g(1.5)", False),
    "a lock and a logger": (
        "import threading, logging\nL, log = threading.Lock(), logging.getLogger('x')\n"
        "def f():\n with L: log.info('a')",
        False,
    ),
    "a table and a pattern": ("import re\nT, P = dict(a=[1]), re.compile('a')\ndef f(): T['a'], P.match('a')", False),
    "a data frame": ("import pandas\nD = pandas.DataFrame(dict(a=[1]))\ndef f(): D['a'].sum(), D.loc[0]", False),
    "a log file": ("import os\nfile = open(os.devnull, 'w')\ndef f(): file.write('a')", False),
    "a cycle": ("class C: pass\nc = C()\nc.me = [c]\ndef f(): c.me", False),
}


@pytest.mark.core
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("name", MODULES)
def test_what_counts_as_state(name, tmp_path, monkeypatch):
    source, is_state = MODULES[name]
    own, other = f"own_{uuid.uuid4().hex}", f"other_{uuid.uuid4().hex}"
    (tmp_path / f"{own}.py").write_text(source.format(other=other))
    (tmp_path / f"{other}.py").write_text("ITEMS, N = [], 0")
    monkeypatch.syspath_prepend(tmp_path)
    function, reports = importlib.import_module(own).f, []
    watch = StateWatch({"the function": function}, reports.append)
    assert watch.is_unchanged()
    function()
    assert (watch.is_unchanged(), len(reports)) == (not is_state, is_state), reports
