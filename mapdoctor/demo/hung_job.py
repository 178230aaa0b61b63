"""Label each module of Python's own library, while a background thread reloads the labels."""

import os
import threading
import time
from pathlib import Path

from datasets import Dataset

LABELS_LOCK = threading.Lock()
LABELS = {True: "has classes", False: "has none"}


def refresh_labels(started: threading.Event) -> None:
    with LABELS_LOCK:
        started.set()
        time.sleep(3)  # a slow reload


def add_label(module: dict[str, str]) -> dict[str, str]:
    with LABELS_LOCK:
        return {"label": LABELS["\nclass " in module["text"]]}


if __name__ == "__main__":
    files = sorted(Path(os.__file__).parent.glob("*.py"))
    modules = Dataset.from_dict({"text": [file.read_text("utf-8", "replace") for file in files]})
    started = threading.Event()
    threading.Thread(target=refresh_labels, args=(started,), name="label-refresher", daemon=True).start()
    started.wait()
    labelled = modules.map(add_label, num_proc=2)
    print(f"labelled {len(labelled)} modules")
