"""The function's object uses a thread pool of the parent's while a worker unpickles it."""

from concurrent.futures import ThreadPoolExecutor

from datasets import Dataset

EXECUTOR = ThreadPoolExecutor(1)


def rebuild():
    import __main__

    __main__.EXECUTOR.submit(int).result()  # here
    return print


class Function:
    def __call__(self, row):
        return row

    def __reduce__(self):
        return rebuild, ()


EXECUTOR.submit(int).result()
Dataset.from_dict({"n": range(9)}).map(Function(), num_proc=2)
