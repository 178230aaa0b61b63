"""After a shuffle, each row of a wide table is fetched by itself, which takes far longer than the function does.

--fixed maps first and shuffles afterwards, which gives the same rows in the same order.
"""

import sys

import numpy as np
import pyarrow as pa
from datasets import Dataset
from pace import scale_for


def add_total(batch):
    return pa.table({"total": sum(column.to_numpy() for column in batch.columns)})


def readings(rows):
    rng = np.random.default_rng(12)
    return Dataset.from_dict({f"channel{i}": rng.random(rows, dtype=np.float32) for i in range(40)}).with_format(
        "arrow"
    )


if __name__ == "__main__":
    sample = readings(1000).shuffle(seed=0)
    ds = readings(round(1000 * scale_for(8, lambda: add_total(sample[:]))))
    if "--fixed" in sys.argv:
        print(ds.map(add_total, batched=True, num_proc=2).shuffle(seed=12))
    else:
        print(ds.shuffle(seed=12).map(add_total, batched=True, num_proc=2))
