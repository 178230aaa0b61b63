"""Grows inside one call, and keeps a made-up cgroup's figures as the kernel would. It stops short of the limit."""

import signal
import time
from pathlib import Path

from datasets import Dataset


def work(row):
    kept = []
    for step in range(1, 19):
        kept.append(b"x" * 10_000_000)
        Path("cgroup/next").write_text(f"anon {step * 10_000_000}")
        Path("cgroup/next").replace("cgroup/memory.stat")
        time.sleep(0.2)
    signal.pause()


Dataset.from_dict({"n": [0]}).map(work)
