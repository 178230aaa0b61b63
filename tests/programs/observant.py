"""Prints all that a job could notice of being watched. Its output must be the same under plain `python`."""

import faulthandler
import gc
import os
import random
import re
import resource
import signal
import sys
import threading
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import datasets
import numpy as np
from datasets import Dataset, DatasetDict


class Thing:
    def __call__(self, row):
        return {"m": row["n"]}

    def fail(self, row):
        raise ValueError


def numbers(count=6):
    return Dataset.from_dict({"n": range(count), "text": ["x"] * count})


def fork(child=lambda: None):
    if not (pid := os.fork()):
        child()
        os._exit(0)
    return os.waitpid(pid, 0)[1]


def lifetimes():
    calls = {
        "map": lambda data, thing: data.map(thing),
        "pool": lambda data, thing: data.map(Thing(), num_proc=2),  # stock's own cycle may hold the function
        "filter": lambda data, thing: data.filter(thing),
        "dict": lambda data, thing: DatasetDict(train=data).map(thing),
        "failure": lambda data, thing: data.map(thing.fail),
        "stream": lambda data, thing: next(iter(data.to_iterable_dataset().map(thing))),
        "failed stream": lambda data, thing: list(data.to_iterable_dataset().map(thing.fail)),
        "fork": lambda data, thing: fork(),
    }
    for name, call in calls.items():
        objects = [numbers(), Thing()]
        references = list(map(weakref.ref, objects))
        try:
            call(*objects)
        except ValueError:
            name += " (raised)"
        del objects
        print("alive after", name, [each() is not None for each in references])


def locals_of_another_thread():
    ready, forked = threading.Event(), threading.Event()

    def hold():
        thing = Thing()
        reference = weakref.ref(thing)
        ready.set()
        forked.wait()
        del thing
        print("alive in a thread", reference() is not None)

    thread = threading.Thread(target=hold)
    thread.start()
    ready.wait()
    fork()
    forked.set()
    thread.join()


def tracebacks():
    async def fail_later(row):
        raise ValueError

    def fail_to_generate():
        yield {"n": 1 / 0}

    fail = Thing().fail
    for call in (
        lambda: numbers().map(fail),
        lambda: numbers().map(fail, num_proc=2),
        lambda: numbers().map(fail_later),
        lambda: numbers().filter(fail),
        lambda: numbers().map(lambda row: {"n": Thing}),
        lambda: numbers().map(no_such_argument=1),
        lambda: numbers()[99],
        lambda: list(numbers().to_iterable_dataset().map(fail)),
        lambda: Dataset.from_generator(fail_to_generate),
    ):
        try:
            call()
        except Exception:
            frames = re.findall(r'File ".*/(.*)", line (\d+)', traceback.format_exc())
            print("traceback", frames if sys.version_info >= (3, 11) else frames[-1])


def threads():
    def depth(row):
        return {"depth": len(traceback.extract_stack())}

    def job(number):
        return data.select([number % 6, 3]).map(depth, new_fingerprint=f"f{number}")[0]["depth"]

    data, hook = numbers(), datasets.arrow_dataset.query_table
    with ThreadPoolExecutor(8) as pool:
        print("depths", len(set(pool.map(job, range(48)))), datasets.arrow_dataset.query_table is hook)


def mocks():
    clocks = ("time.monotonic", "time.time", "time.process_time")
    for name in (*clocks, "os.getpid", "os.urandom", "builtins.open", "shutil.disk_usage"):
        data = numbers()
        module, attribute = name.split(".")
        with mock.patch(name, wraps=getattr(sys.modules[module], attribute)) as spy:
            data.map(Thing())
            data.select([3, 1]).filter(Thing())
            list(data.to_iterable_dataset().map(Thing()))
        print("calls of", name, spy.call_args_list)


ARGUMENTS = {
    "with_indices": [True, 1, None],
    "with_rank": [True, 0],
    "input_columns": ["n", ["text", "n"], ("n",), [], "missing", iter],
    "batched": [True, True, 1],
    "batch_size": [None, 0, -1, 1, 4, 100, np.int64(2), 2.5],
    "fn_kwargs": [{}, {"function": 1}, {"self": 1, "row": 2}, {"args": 1}],
    "writer_batch_size": [None, 1],
    "keep_in_memory": [True],
    "num_proc": [None, 0, -1],
    "drop_last_batch": [True],  # which filter refuses
}


def random_arguments(draw):
    def record(*args, **kwargs):
        seen.append(([dict(each) if hasattr(each, "keys") else each for each in args], kwargs))

    async def record_later(*args, **kwargs):
        record(*args, **kwargs)

    for _ in range(100):
        seen = []
        data = draw.choice([numbers(), numbers().select([4, 1, 2]), numbers().with_format("numpy"), numbers(0)])
        method, function = draw.choice(["map", "filter"]), draw.choice([record, record, record_later, Thing(), None])
        kwargs = {name: draw.choice(values) for name, values in ARGUMENTS.items() if draw.random() < 0.25}
        if kwargs.get("input_columns") is iter:
            kwargs["input_columns"] = iter(["n"])
        kwargs = {"self": data, "function": function, **kwargs}
        args = [kwargs.pop(name, False) for name in ("self", "function", "with_indices")[: draw.randrange(4)]]
        try:
            outcome = getattr(Dataset, method)(*args, **kwargs).to_dict()
        except Exception as error:
            outcome = repr(error)
        print("drawn", method, outcome, seen)


def timeout_inside_a_hook():
    """The handler runs where the probe asks for the function's name. Plain Python raises a moment later."""

    def on_alarm(*_):
        raise TimeoutError

    class Timed:
        def __getattr__(self, name):
            if sys._getframe(1).f_globals["__name__"].startswith(("mapdoctor", "inspect")) and not raised:
                raised.append(name)
                signal.raise_signal(signal.SIGALRM)
            raise AttributeError(name)

        def __call__(self, row):
            if not raised:
                signal.raise_signal(signal.SIGALRM)

    raised = []
    signal.signal(signal.SIGALRM, on_alarm)
    try:
        numbers().map(Timed(), new_fingerprint="timed")
    except TimeoutError:
        print("timeout arrived")


def descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (150, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    stream = numbers().to_iterable_dataset().map(Thing())
    passes = [iter(stream) for _ in range(160)]
    print("open streams", len([next(each) for each in passes]))
    with open(__file__):
        print("opened a file")


def crash_after_closing_everything():
    def child():
        os.closerange(3, 100)
        files = [os.open("data.txt", os.O_WRONLY | os.O_CREAT) for _ in range(50)]
        signal.raise_signal(signal.SIGSEGV)
        return files

    fork(child)
    print("bytes in the data file", os.path.getsize("data.txt"))


def crash():
    with open("crash.txt", "w") as file:
        if not faulthandler.is_enabled():
            faulthandler.enable(file)
        fork(lambda: signal.raise_signal(signal.SIGSEGV))
    with open("crash.txt") as file:
        print("crash stack", "in fork" in file.read())


if __name__ == "__main__":
    datasets.disable_progress_bars()
    gc.disable()
    lifetimes()
    locals_of_another_thread()
    gc.enable()
    tracebacks()
    threads()
    mocks()
    random_arguments(random.Random(int(sys.argv[1])))
    timeout_inside_a_hook()
    descriptors()
    crash_after_closing_everything()
    crash()
    half_read = iter(numbers().to_iterable_dataset().map(Thing()))
    print(next(half_read))
