"""One fault for each value of the first argument. Row 1637 is the bad one, and FIXED mends them all."""

import contextlib
import ctypes
import json
import os
import re
import sys

from datasets import Dataset, DatasetDict, Image, load_dataset

FIXED = False
CASE = sys.argv[1]
sys.modules["forbidden"] = None  # the usual way to forbid an import


def words(text):
    if FIXED or text != "a" * 40 + "!":
        return 1
    length = len(text)
    if CASE == "crash":
        ctypes.string_at(length - length)  # crashes
    elif CASE == "hang":
        re.match(r"(a+)+$", text)  # backtracks
    raise ValueError("too long")


def in_row(row):
    return {"words": words(row["text"])}


def keeps(row):
    return words(row["text"])


def in_batch(batch):
    return {"words": [words(text[:-1] + text[-1]) for text in batch["text"]]}


def interrupted(row):
    if FIXED:
        raise KeyboardInterrupt
    return in_row(row)


def tags(row):
    return {"tags": ["late"] * (row["n"] == 1637)}


if not os.path.exists("rows.jsonl"):
    with open("rows.jsonl", "w") as file:
        for n in range(2000):
            print(json.dumps({"n": n, "text": "a" * 40 + "!" if n == 1637 else f"text {n}"}), file=file)
ds = load_dataset("json", data_files="rows.jsonl", split="train").map(lambda row: {"n": row["n"]})
if CASE in ("hang", "crash"):
    ds.map(in_batch, batched=True, num_proc=2)
elif CASE == "dict":
    DatasetDict(train=ds.select(range(9)), test=ds).map(in_row)
elif CASE == "filter":
    ds.filter(keeps, num_proc=2)
elif CASE == "stream":
    list(ds.to_iterable_dataset().shuffle(seed=0, buffer_size=1).map(in_batch, batched=True, batch_size=100))
elif CASE == "write":
    ds.map(tags)
elif CASE == "twice":
    for part in [ds.select(range(9))]:
        part.map(in_row)
    for part in [ds]:
        part.map(in_row)
elif CASE == "unseeded":
    list(ds.to_iterable_dataset().shuffle().map(in_row))
elif CASE == "image":
    images = Dataset.from_dict({"image": [{"bytes": b"junk", "path": None}]}).cast_column("image", Image())
    list(images.to_iterable_dataset().map(keeps))
elif CASE == "interrupt":
    with contextlib.suppress(KeyboardInterrupt):
        ds.map(interrupted)
print("the rest of the script")
