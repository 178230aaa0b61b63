"""Streams whose map raises on the row with the number 333, each from a line of its own."""

import contextlib
import json
import pathlib

from datasets import Dataset, IterableDataset, __version__, load_dataset
from datasets.distributed import split_dataset_by_node


def read(stream):
    with contextlib.suppress(AssertionError):
        for _ in stream:
            pass


def count(starts):
    for start in starts:
        yield from ({"number": number} for number in range(start, start + 200))


def named(name):
    """A function with a name of its own, so that its finding is not merged with the others."""

    def check(row):
        assert row["number"] != 333
        return row

    check.__name__ = check.__qualname__ = name
    check.__code__ = check.__code__.replace(co_name=name)
    return check


for start in range(0, 800, 200):
    pathlib.Path(f"{start}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in count([start])))
table = Dataset.from_dict({"number": range(800)}).to_iterable_dataset(num_shards=4)
files = load_dataset("json", data_files="*.jsonl", split="train", streaming=True)
made = IterableDataset.from_generator(count, gen_kwargs={"starts": [0, 200, 400, 600]})

read(table.skip(50).map(named("skipped")))
read(split_dataset_by_node(table, 1, 2).map(named("by_shards")))
read(split_dataset_by_node(table.skip(3).map(named("by_rows")), 0, 3))
read(table.map(named("then_shuffled")).shuffle(seed=1))
read(table.shuffle(seed=1).map(named("shuffled")))
thirds = table.filter(lambda row: row["number"] % 3 == 0).skip(5)
if not __version__.startswith("3."):  # 3.6 raises TypeError for this second filter
    thirds = thirds.filter(lambda row: row["number"] % 2)
read(thirds.map(named("filtered")))
read(made.map(named("generated")))
read(files.map(named("whole_files")))
read(split_dataset_by_node(files, 1, 2).map(named("some_files")))
