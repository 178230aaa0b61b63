"""Streams that yield nothing for a while, each in a process of its own. Some are stalled, and some are healthy."""

import itertools
import multiprocessing
import os
import time

from datasets import IterableDataset


def endless():
    for number in itertools.count():
        time.sleep(0.005)
        yield {"number": number}


def blocked():
    yield {"number": 0}
    os.read(os.pipe()[0], 1)


def nothing(row):
    return False


def rare(row):
    return row["number"] % 30 == 0


def same(row):
    return row


source = IterableDataset.from_generator(endless)
readers = [
    lambda: list(source.shuffle(seed=0, buffer_size=10).filter(nothing).map(same)),
    lambda: list(source.skip(10**9)),
    lambda: list(IterableDataset.from_generator(blocked).map(same)),
    lambda: list(source.filter(rare).shuffle(seed=0, buffer_size=10**6).map(same)),
    lambda: list(source.skip(5000)),
    lambda: list(source.iter(batch_size=10**6)),
]
for read in readers:
    multiprocessing.get_context("fork").Process(target=read, daemon=True).start()
while not os.path.exists("enough"):
    time.sleep(0.1)
