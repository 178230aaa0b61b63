"""Every decoded clip is memoised and never used again, so the worker grows by about 900 MB.

--fixed bounds the cache.
"""

import functools
import sys
import time

import numpy as np
from datasets import Dataset


@functools.lru_cache(maxsize=32 if "--fixed" in sys.argv else None)
def waveform(clip_id):
    time.sleep(0.008)  # stands in for fetching the clip
    return np.full(225_000, clip_id, dtype=np.float32)


def loudness(row):
    return {"peak": float(waveform(row["clip_id"]).max())}


if __name__ == "__main__":
    print(Dataset.from_dict({"clip_id": range(1000)}).map(loudness, num_proc=1))
