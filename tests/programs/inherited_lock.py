"""`hang()` forks workers while a thread holds the lock that they need."""

import threading

from datasets import Dataset

LOCK = threading.Lock()
held, release = threading.Event(), threading.Event()


def keep_lock():
    with LOCK:
        held.set()
        release.wait()


def label(row):
    with LOCK:  # here
        return {"label": row["n"] % 2}


def hang():
    threading.Thread(target=keep_lock, name="keeper", daemon=True).start()
    held.wait()
    return Dataset.from_dict({"n": range(40)}).map(label, num_proc=2)
