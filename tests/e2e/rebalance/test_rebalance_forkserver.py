"""What reaches a worker of the fork server: all of it faithfully, or an error that names what could not."""

import importlib
import os
import sys
import textwrap
import threading
import uuid

import datasets
import pytest
from datasets import Dataset
from rebalance_kit import assert_equals_stock, first_time, order_replacement, output_of, probed, rebalanced

from mapdoctor import MapdoctorError


@pytest.fixture(scope="module", autouse=True)
def modules(tmp_path_factory):
    folder = tmp_path_factory.mktemp("modules")
    libraries = folder / "site-packages"
    libraries.mkdir()
    sys.path[:0] = [str(folder), str(libraries)]
    with probed():
        yield folder
    del sys.path[:2]


@pytest.fixture
def load(modules):
    made = []

    def load(source, library=False):
        made.append(name := f"m{uuid.uuid4().hex}")
        (path := modules / ("site-packages" if library else "") / f"{name}.py").write_text(textwrap.dedent(source))
        os.utime(path, (1e9, 1e9))
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield load
    for name in made:
        del sys.modules[name]


def served(function):
    with rebalanced(start_method="forkserver") as run:
        result = Dataset.from_dict({"n": [0, 1, 2, 3]}).map(lambda row: {"out": function(row["n"])}, num_proc=2)
    return list(result["out"]), " ".join(each.detail for each in run.did("rebuilt"))


INDEX = """
    import ctypes
    class Index:
        def __init__(self):
            self.libc, self.mutex, self.base = ctypes.CDLL(None), ctypes.create_string_buffer(64), 0
        def add(self, word): pass
        def find(self, n):
            self.libc.pthread_mutex_lock(self.mutex)
            self.libc.pthread_mutex_unlock(self.mutex)
            return n + self.base
    INDEX = Index()
    def f(n): return INDEX.find(n)
"""
# Each f(n) gives n + 1, and the note holds the word.
CARRIED = {
    "a lock that is held": (
        "import threading\nL = threading.Lock()\nL.acquire()\ndef f(n):\n with L: return n + 1",
        "locks",
    ),
    "an executor in use": (
        "import concurrent.futures as c\nE = c.ThreadPoolExecutor(1)\n"
        "def f(n): return E.submit(abs, n + 1).result()\nf(0)",
        "thread pools",
    ),
    "an event loop in a thread": (
        """
        import asyncio, threading
        LOOP, up = asyncio.new_event_loop(), threading.Event()
        LOOP.call_soon(up.set)
        threading.Thread(target=LOOP.run_forever, daemon=True).start()
        up.wait()
        def f(n): return asyncio.run_coroutine_threadsafe(asyncio.sleep(0, n + 1), LOOP).result()
        def stop(): LOOP.call_soon_threadsafe(LOOP.stop)
        """,
        "event loops",
    ),
    "the owner of a native mutex": (
        INDEX + "    def later(): INDEX.base = 1\n    later()\n    INDEX.libc.pthread_mutex_lock(INDEX.mutex)",
        "INDEX",
    ),
    "a native function with its types": (
        "import ctypes\nC = ctypes.CDLL(None)\nparse = C.atof\nparse.restype = ctypes.c_double\n"
        "def f(n): return parse(b'1.0') + n",
        "parse",
    ),
    "a connection made on first use": (
        "import sqlite3\nDB = None\ndef f(n):\n global DB\n DB = DB or sqlite3.connect(':memory:')\n"
        " return DB.execute('select ? + 1', [n]).fetchone()[0]\nf(0)",
        "DB",
    ),
    "a global shared by two functions": ("X = 0\ndef g():\n global X\n X = 1\ndef f(n):\n g()\n return n + X", ""),
    "a cached function": ("import functools\n@functools.lru_cache\ndef f(n): return n and f(n - 1) + 1 or 1", ""),
    "classes": (
        "import dataclasses, enum\nclass E(enum.Enum): A = 1\n@dataclasses.dataclass\nclass D: e: E\nd = D(E.A)\n"
        "def f(n): return n + (isinstance(d, D) and d.e is E.A)",
        "",
    ),
    "a frozen dataclass": (
        "import dataclasses\n@dataclasses.dataclass(frozen=True)\nclass C: x: int\nc = C(1)\ndef f(n): return n + c.x",
        "",
    ),
    "an enum with attributes": (
        "import enum\nclass E(enum.Enum):\n A = (1, 2)\n def __init__(self, a, b): self.by = a\n"
        "def f(n): return n + E.A.by",
        "",
    ),
    "a generic class": (
        "import typing\nT = typing.TypeVar('T')\nclass B(typing.Generic[T]): by = 1\ndef f(n): return n + B[int]().by",
        "",
    ),
    "single dispatch": (
        "import functools\n@functools.singledispatch\ndef f(n): return 0\n@f.register\ndef _(n: int): return n + 1",
        "",
    ),
    "a registry of subclasses": (
        "class B: pass\nclass X(B): by = 1\nclass Y(B): by = 2\ndef f(n): return n + B.__subclasses__()[0].by",
        "",
    ),
    "a name that is put together": (
        "def by_a(n): return n + 1\ndef f(n): return globals().get('by_' + 'a'[:9], int)(n)",
        "",
    ),
    "a name in a query": (
        "import pandas\nLIMIT = 1\ndef f(n): return n + len(pandas.DataFrame({'a': [1, 2]}).query('a > @LIMIT'))",
        "",
    ),
    "a library's decorator": (
        "import contextlib\n@contextlib.contextmanager\ndef one(): yield 1\ndef f(n):\n with one() as x: return n + x",
        "",
    ),
}
REFUSED = {
    "LOG": "import os\nLOG = open(os.devnull, 'w')\ndef f(n): return LOG.write('a')",
    "WORDS": "WORDS = open(__file__)\ndef f(n): return WORDS.readline()",
    "IDS": "IDS = (n for n in range(9))\ndef f(n): return next(IDS)",
    "INDEX.*may have changed": INDEX + "    INDEX.add('word')",
    "DB.*may have changed": "import sqlite3\nDB = sqlite3.connect(':memory:')\nDB.execute('create table t (a)')\n"
    "def f(n): return DB.execute('select 1').fetchone()[0]",
    "`handle`": "import ctypes\ndef make(handle): return lambda n: handle.abs(n)\nf = make(ctypes.CDLL(None))",
}


@pytest.mark.core
@pytest.mark.parametrize("name", CARRIED)
def test_what_is_carried_or_made_anew(name, load):
    source, word = CARRIED[name]
    module = load(source)
    try:
        values, notes = served(module.f)
    finally:
        getattr(module, "stop", int)()
    assert values == [1, 2, 3, 4] and word in notes


@pytest.mark.core
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_carried_is_named(name, load):
    with pytest.raises(MapdoctorError, match=name):
        served(load(REFUSED[name]).f)


def test_hash_is_refused_without_a_fixed_seed(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    with pytest.raises(MapdoctorError, match="PYTHONHASHSEED"):
        served(lambda n: hash(str(n)))


@pytest.mark.core
def test_a_module_arrives_as_it_is_in_memory(load, tmp_path):
    config = load(f"open({str(tmp_path / 'imports')!r}, 'a').write('x')\nCFG = dict(k=1)\ndef k(): return CFG['k']")
    user = load(f"def f(n):\n import {config.__name__} as config\n return config.k()")
    config.CFG["k"] = 2
    with open(config.__file__, "a") as source:
        source.write("\ndef k(): return 3")
    assert served(user.f)[0] == [2] * 4 and (tmp_path / "imports").read_text() == "x"


def test_a_statement_is_not_run_again_from_an_edited_file(load):
    module = load(INDEX)
    with open(module.__file__, "a") as source:
        source.write("# edited")
    os.utime(module.__file__, (2**31, 2**31))
    with pytest.raises(MapdoctorError, match="was edited"):
        served(module.f)


def test_settings_of_libraries_are_carried(load, tmp_path):
    library = load(
        """
        LIMIT, TABLE, _mode = 0, {}, 0
        def set_mode(mode):
            global _mode
            _mode = mode
        def patched(): return 0
        def read(): return [LIMIT, TABLE.get("k", 0), _mode, patched()]
        """,
        library=True,
    )
    user = load(
        f"""
        import logging, datasets, numpy, {library.__name__} as lib
        lib.LIMIT, lib.TABLE["k"], lib.patched = 1, 2, lambda: 4
        lib.set_mode(3)
        log = logging.getLogger(__name__)
        log.setLevel("INFO")
        log.addHandler(logging.FileHandler({str(tmp_path / "log")!r}, "w"))
        log.info("parent")
        def f(n):
            log.info("worker")
            return [*lib.read(), int(datasets.is_caching_enabled()), int(numpy.geterr()["divide"] == "raise")]
        """
    )
    datasets.disable_caching()
    try:
        with user.numpy.errstate(divide="raise"):
            assert served(user.f)[0] == [[1, 2, 3, 4, 0, 1]] * 4
    finally:
        datasets.enable_caching()
        user.log.handlers.pop().close()
    assert (tmp_path / "log").read_text().split() == ["parent", *["worker"] * 4]


RELOADING = """
    import threading, time
    LOCK, BAD, begun = threading.Lock(), {0}, threading.Event()
    def reload():
        with LOCK:
            BAD.clear()
            begun.set()
            time.sleep(SECONDS)
            BAD.update({1, 2})
    def f(n):
        with LOCK:
            return n in BAD
    threading.Thread(target=reload, name="reloader", daemon=True).start()
    begun.wait()
"""


def test_data_is_not_copied_while_another_thread_changes_it(load, monkeypatch):
    assert served(load(RELOADING.replace("SECONDS", "1")).f)[0] == [False, True, True, False]
    monkeypatch.setattr("mapdoctor.injob.engine.forkserver.quiescence._WHILE_CHANGING", 0.1)
    module = load(
        RELOADING.replace("time.sleep(SECONDS)", "go.wait()").replace("def f", "go = threading.Event()\n    def f")
    )
    with pytest.raises(MapdoctorError, match='"reloader" is still changing'):
        served(module.f)
    module.go.set()


def test_a_setter_whose_effect_is_unknown_is_named(load):
    library = load("class Box: mode = 0\ndef set_mode(mode): Box.mode = mode", library=True)
    user = load(f"import {library.__name__} as lib\nlib.set_mode(1)\ndef f(n): return lib.Box.mode")
    with pytest.raises(MapdoctorError, match="set_mode"):
        served(user.f)


def test_the_modes_of_torch_and_pandas_are_carried():
    torch, pandas = pytest.importorskip("torch"), pytest.importorskip("pandas")

    def modes(n):
        product = torch.ones(1, 1) @ torch.ones(1, 1)
        return f"{product.dtype} {product.is_inference()} {pandas.get_option('display.max_rows')}"

    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16), pandas.option_context("display.max_rows", 7):
        assert served(modes)[0] == ["torch.bfloat16 True 7"] * 4


def test_a_library_that_starts_a_thread_is_not_preloaded(load):
    source = "import threading\nT = threading.Thread(target=threading.Event().wait, daemon=True)\nT.start()"
    library = load(source, library=True)
    assert served(lambda n: library.T.is_alive())[0] == [True] * 4


LOCK = threading.Lock()


def through_the_lock():
    if LOCK.locked():
        order_replacement(fork_at_fault=True)
    with LOCK:
        pass


@pytest.mark.core
def test_auto_leaves_fork_when_it_is_at_fault():
    def function(row):
        if row["n"] > 12:
            through_the_lock()
        return {"out": row["n"]}

    def transform(data):
        return data.map(function, num_proc=2, writer_batch_size=3, new_fingerprint="fixed")

    try:
        run = assert_equals_stock(transform, Dataset.from_dict({"n": range(40)}), between=LOCK.acquire, retries=0)
    finally:
        LOCK.release()
    assert len(run.did("forkserver")) == 1 and run.did("replaced")


def test_fork_is_kept_when_the_user_insists():
    with LOCK, rebalanced(start_method="fork", retries=0) as run, pytest.raises(MapdoctorError, match="hung"):
        Dataset.from_dict({"n": range(4)}).map(lambda row: through_the_lock(), num_proc=2)
    assert not run.did("forkserver")


@pytest.mark.core
def test_a_builders_jobs_are_cured_whole_and_in_order(tmp_path):
    def generate(parts):
        for part in parts:
            for n in range(5):
                if n == 2:
                    through_the_lock()
                if (part, n) == (3, 4) and first_time(tmp_path, "fault"):
                    os._exit(1)
                yield {"n": part * 5 + n}

    with LOCK, rebalanced() as run:
        result = Dataset.from_generator(
            generate, gen_kwargs={"parts": [0, 1, 2, 3]}, num_proc=2, cache_dir=str(tmp_path)
        )
    assert list(result["n"]) == list(range(20)) and run.did("forkserver")


def test_load_dataset_runs_from_the_server(tmp_path):
    for part in range(2):
        (tmp_path / f"{part}.jsonl").write_text(f'{{"n": {part}}}\n' * 2)
    with rebalanced(start_method="forkserver") as run:
        files = str(tmp_path / "*.jsonl")
        result = datasets.load_dataset("json", data_files=files, num_proc=2, cache_dir=str(tmp_path), split="train")
    assert list(result["n"]) == [0, 0, 1, 1] and run.did("forkserver")


UNGUARDED = """
    import ctypes, multiprocess
    from datasets import Dataset
    from rebalance_kit import rebalanced
    print("top level")
    LIBC = ctypes.CDLL(None)
    class Scale:
        def __call__(self, n): return LIBC.abs(-n) * self.by
    def make(scale): return lambda row: {"out": scale(row["n"])}
    scale = Scale()
    scale.by = 3
    with rebalanced(start_method="forkserver"):
        print(list(Dataset.from_dict({"n": range(4)}).map(make(scale), num_proc=2)["out"]))
    multiprocess.set_start_method("spawn")
"""
AS_A_CELL = """
    import linecache, sys
    text, name = open(sys.argv[1]).read(), "<cell 1>"
    linecache.cache[name] = (len(text), None, text.splitlines(True), name)
    exec(compile(text, name, "exec"))
"""


@pytest.mark.parametrize("command", [[], ["-c", textwrap.dedent(AS_A_CELL)]], ids=["script", "notebook cell"])
def test_an_unguarded_script_never_runs_again(command, tmp_path):
    assert output_of(tmp_path, UNGUARDED, command=[sys.executable, *command]) == "top level\n[0, 3, 6, 9]\n"
