"""Each key is looked up in a list of all the earlier ones, so rows get slower as the map goes.

--fixed keeps the keys in a set.
"""

import sys

from datasets import Dataset
from pace import scale_for

earlier_keys = set() if "--fixed" in sys.argv else []
remember = earlier_keys.add if "--fixed" in sys.argv else earlier_keys.append


def mark_repeat(row):
    repeat = row["key"] in earlier_keys
    remember(row["key"])
    return {"repeat": repeat}


if __name__ == "__main__":
    sample = [f"{i:016x}" for i in range(2000)]
    rows = round(len(sample) * scale_for(10, lambda: [sample.index(key) for key in sample], power=2))
    print(Dataset.from_dict({"key": [f"{i:016x}" for i in range(rows)]}).map(mark_repeat))
