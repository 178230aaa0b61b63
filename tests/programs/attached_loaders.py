"""Two stuck DataLoaders, each in a child process. Each prints its dataset's name once it is stuck."""

import multiprocessing
import os

from torch.utils.data import DataLoader


class Samples:
    def __getitem__(self, index):
        if index == 1017:
            os.write(1, f"{type(self).__name__} is stuck\n".encode())
            os.read(os.pipe()[0], 1)  # here
        return index


class Batches(Samples):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def by_sample():
    list(DataLoader(Samples(), sampler=range(1000, 2000), batch_size=4, num_workers=2))


def by_batch():
    list(DataLoader(Batches(), sampler=range(1000, 2000), batch_size=64))


if __name__ == "__main__":
    for target in (by_sample, by_batch):
        multiprocessing.get_context("fork").Process(target=target).start()
