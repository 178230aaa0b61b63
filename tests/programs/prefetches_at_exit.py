"""A daemon thread is in the middle of a stream's row when Python exits, and the exit is slow."""

import sys
import threading
import time
import types

from datasets import Dataset

inside = threading.Event()


def slow(row):
    inside.set()
    time.sleep(60)


class Flushes:
    def __del__(self, sleep=time.sleep):
        sleep(3)


stream = Dataset.from_dict({"n": range(9)}).to_iterable_dataset().map(slow)
threading.Thread(target=list, args=(stream,), daemon=True).start()
inside.wait()
sys.modules["logs"] = types.ModuleType("logs")
sys.modules["logs"].log = Flushes()
