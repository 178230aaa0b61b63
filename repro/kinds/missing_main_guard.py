"""The workers are spawned, and each one runs this script again because it has no main guard."""

import multiprocess
from datasets import Dataset


def add_length(example):
    return {"length": len(example["text"])}


multiprocess.set_start_method("spawn", force=True)
ds = Dataset.from_dict({"text": [f"review {i}" for i in range(500)]})
print(ds.map(add_length, num_proc=2))
