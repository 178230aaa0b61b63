"""A loader over a Hugging Face dataset. Its transform raises on one row of a batch, and only a later epoch reads it."""

from datasets import Dataset
from torch.utils.data import DataLoader

BAD = 37


def parse(batch):
    return {"price": [float(text) for text in batch["text"]]}


def run_epoch(loader):
    for _ in loader:
        pass
    print("an epoch has ended", flush=True)


healthy = Dataset.from_dict({"text": ["1"] * 8}).with_transform(parse)
prices = Dataset.from_dict({"text": ["n/a" if row == BAD else str(row) for row in range(64)]}).with_transform(parse)
order = [1, 2]
loader = DataLoader(prices, batch_size=4, sampler=order, num_workers=1)
run_epoch(DataLoader(healthy))
run_epoch(loader)
order += [3, 4, 60, 9, BAD, 21]
run_epoch(loader)
