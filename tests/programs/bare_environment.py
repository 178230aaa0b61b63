"""Maps in a Python that has only what `datasets` needs."""

import sys

sys.modules.update(cloudpickle=None, psutil=None)

from datasets import Dataset  # noqa: E402

Dataset.from_dict({"n": range(3000)}).save_to_disk("data")
doubled = Dataset.load_from_disk("data").map(lambda row: {"twice": 2 * row["n"]}, num_proc=2)
print(list(doubled["twice"]) == list(range(0, 6000, 2)))
