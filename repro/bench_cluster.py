"""Time a map on a Dask cluster on this machine, beside Dask's own `bag.map`.

    python repro/bench_cluster.py [2x8] [2x16] [4x4] [4x8]

Each part is a cluster of so many nodes by so many threads. Sleeping rows stand in for the cores of many machines.
A first map's time includes connecting, starting the agents and checking the nodes. Run it on an idle machine.
"""

import contextlib
import functools
import os
import statistics
import subprocess
import sys
import time

import dask.bag
import datasets
import distributed
from benchmarks import main

import mapdoctor

ROWS, SLOT_SECONDS = 6400, 320.0  # 20 s on 16 slots
LOCAL = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@contextlib.contextmanager
def cluster(folder, nodes, threads):
    """Yields a client. Each worker has a temporary folder of its own."""
    file = folder / "scheduler.json"
    with contextlib.ExitStack() as stack:

        def start(name, *words):
            (folder / name).mkdir(parents=True)
            command = [sys.executable, "-m", "dask", *words, *LOCAL, "--scheduler-file", file]
            environment = os.environ | {"TMPDIR": str(folder / name)}
            process = stack.enter_context(subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL))
            stack.callback(process.kill)

        start("scheduler", "scheduler", "--port", "0")
        for node in range(nodes):
            start(f"node{node}", "worker", "--no-nanny", "--nthreads", str(threads))
        client = stack.enter_context(distributed.Client(scheduler_file=str(file)))
        client.wait_for_workers(nodes)
        yield client


def sleep(row):
    time.sleep(row["seconds"])
    return {"length": len(row["text"])}


def hot(nodes, threads, folder, repeat):
    """A sixteenth of the rows, in the middle and of ordinary size, cost 22 times as much as the others."""
    costs = [1] * (ROWS // 2) + [22] * (ROWS // 16) + [1] * (ROWS * 7 // 16)
    rows = [{"text": "x" * 100, "seconds": cost * SLOT_SECONDS / sum(costs)} for cost in costs]
    datasets.Dataset.from_list(rows).save_to_disk(folder / "data")
    dataset = datasets.load_from_disk(folder / "data")

    def one_map(num_proc):
        started = time.monotonic()
        dataset.map(sleep, num_proc=num_proc)
        seconds = time.monotonic() - started
        dataset.cleanup_cache_files()
        return seconds

    def ours(client, *num_procs):
        """The time of the last map."""
        with mapdoctor.watch(scheduler=client, out=folder / "out"):
            return [one_map(num_proc) for num_proc in num_procs][-1]

    def bag(client):
        started = time.monotonic()
        dask.bag.from_sequence(rows).map(sleep).compute(scheduler=client)
        return time.monotonic() - started

    ideal = SLOT_SECONDS / (nodes * threads)
    print(f"{nodes} nodes of {threads} threads; the ideal is {ideal:.0f} s", flush=True)
    with cluster(folder, nodes, threads) as client:
        for name, run, arguments, times in [
            ("first map, num_proc=16", ours, [16], repeat),
            ("first map, no num_proc", ours, [None], 1),
            ("second map, num_proc=16", ours, [16, 16], 1),
            ("bag.map", bag, [], 1),
        ]:
            runs = [run(client, *arguments) for _ in range(times)]
            seconds = statistics.median(runs)
            print(
                f"  {name:26} {seconds:5.1f} s {seconds / ideal:5.2f}x ", *(f"{each:.1f}" for each in runs), flush=True
            )


if __name__ == "__main__":
    layouts = [(2, 8), (2, 16), (4, 4), (4, 8)]
    main(
        __doc__, {f"{nodes}x{threads}": functools.partial(hot, nodes, threads) for nodes, threads in layouts}, repeat=3
    )
