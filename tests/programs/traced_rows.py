"""Maps with one slow call each, behind earlier steps. Document 57 is on line 58 of its file."""

import json
import multiprocessing
import threading
import time

import PIL.Image
from datasets import Dataset, Image, load_dataset

LOCK = multiprocessing.Lock()


def after_maps(row):
    time.sleep(1.7 if row["number"] == 57 else 0)


def after_reversal(row):
    time.sleep(1.7 if row["n"] == 57 else 0)


def measure(row):
    time.sleep(1.7 if row["photo"].width > 16 else 0)


def behind_lock(row):
    if row["n"] == 57:
        LOCK.acquire()
        threading.Timer(1.7, LOCK.release).start()
    with LOCK:
        pass


def prepared(loaded):
    doubled = loaded.shuffle(seed=1).map(lambda row: {"twice": 2 * row["n"]}, remove_columns="n")
    odd = doubled.filter(lambda row: row["twice"] % 4).select(range(49, -1, -1))
    return odd.map(lambda batch: {"half": [each // 2 for each in batch["twice"]]}, batched=True)


with open("documents.jsonl", "w") as file:
    file.writelines(json.dumps({"n": n}) + "\n" for n in range(100))
loaded = load_dataset("json", data_files="documents.jsonl", split="train")
prepared(loaded)
cached = prepared(loaded).rename_column("half", "number")
cached.sort("number").map(after_maps)
loaded.map(lambda batch: {"n": batch["n"][::-1]}, batched=True).map(after_reversal)
loaded.map(behind_lock, new_fingerprint="locked")

for n in range(30):  # The padding gives all files about the same size.
    PIL.Image.new("1", (4000, 4000) if n == 20 else (16, 16)).save(f"{n}.png")
    with open(f"{n}.png", "ab") as file:
        file.write(bytes(5000))
Dataset.from_dict({"photo": [f"{n}.png" for n in range(30)]}).cast_column("photo", Image()).map(measure)
