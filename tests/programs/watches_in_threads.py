"""Four threads enter watch() at once. The block that began the run ends before another block has done its work."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

from datasets import Dataset

import mapdoctor

dataset = Dataset.from_dict({"x": range(20)})
stock_map, environment = Dataset.map, dict(os.environ)
together = threading.Barrier(4)


def watched(before_map):
    with mapdoctor.watch() as block:
        before_map()
        dataset.map(lambda row: row)
    return block.report


def at_once(_):
    together.wait()
    return watched(together.wait)


with ThreadPoolExecutor(4) as pool:
    print(all(report.operations for report in pool.map(at_once, range(4))))
    joined, left = threading.Event(), threading.Event()
    with mapdoctor.watch() as first:
        second = pool.submit(watched, lambda: (joined.set(), left.wait()))
        joined.wait()
    left.set()
    print(len(first.report.operations), len(second.result().operations))
print(Dataset.map is stock_map, dict(os.environ) == environment)
