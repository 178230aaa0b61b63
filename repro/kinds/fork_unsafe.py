"""The model is tried once before the map, so its device refuses every forked worker.

`Device` stands in for CUDA, which needs a GPU. It raises where `torch.cuda` does, and with the same key words.
"""

import os

from datasets import Dataset


class Device:
    owner = None

    def initialize(self):
        if self.owner not in (None, os.getpid()):
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
        self.owner = os.getpid()


DEVICE = Device()


def embed(row):
    DEVICE.initialize()
    return {"embedding": [float(len(row["text"]))]}


if __name__ == "__main__":
    ds = Dataset.from_dict({"text": [f"document {i}" for i in range(200)]})
    print("preview:", embed(ds[0]))
    print(ds.map(embed, num_proc=2))
