"""Fails in each stage of an operation, and catches every exception. Each case is one function, with one call."""

import contextlib
import json
import os
from pathlib import Path

import datasets
import numpy as np
from datasets import Dataset, Features, Image, Value
from PIL import Image as Picture


def texts(bad=None, at=37):
    return Dataset.from_dict({"n": range(100), "text": [bad if n == at else f"text {n}" for n in range(100)]})


def check(text):
    assert text != "bad text"
    return text


def in_loop(batch):
    out = []
    for n, text in zip(batch["n"], batch["text"]):
        out.append(text.upper() * n)
    return {"out": out}


def by_index(batch):
    out = []
    for i in range(len(batch["text"])):
        out.append(len(batch["text"][i]))
    return {"out": out}


def in_comprehension(batch):
    return {"out": [text.strip() for text in batch["text"]]}


def in_helper(batch):
    return {"out": list(map(check, batch["text"]))}


def after_loop(batch):
    for text in batch["text"]:
        text.strip()
    if "bad text" in batch["text"]:
        raise ValueError


def after_sorting(batch):
    batch["text"].sort()
    for text in batch["text"]:
        check(text)


def in_native_code(batch):
    " ".join(batch["text"])


def in_filter(row):
    return check(row["text"])


def misspelt(row):
    return {"out": row["txt"]}


def always(row):
    return {"out": len(None)}


def returns_list(row):
    return [row["n"]]


def late_type(row):
    return {"tags": ["a"] if row["n"] == 37 else []}


def late_float(batch):
    return {"score": [0.5 if n == 37 else n for n in batch["n"]]}


def unstorable(row):
    return {"out": 1 << 70 if row["n"] == 37 else 1}


def chunks(batch):
    return {"chunk": batch["text"] * 2}


def lacks_key(row):
    return {} if row["n"] == 37 else {"out": 1}


def by_shard(row):
    return {"out": 1 if row["n"] < 50 else "one"}


def wrong_features(row):
    return {"n": "many" if row["n"] == 37 else row["n"]}


def inner(row):
    return check(row["text"])


def outer(row):
    return {"kept": len(texts("bad text").filter(inner)) if row["n"] == 5 else 0}


def upstream(row):
    return {"text": check(row["text"])}


def downstream(row):
    return row


def ignores_photo(row):
    return row["n"] > 0


def reads_photo(row):
    return {"width": row["photo"].width}


def generates(paths):
    for path in paths:
        for line in Path(path).read_text().splitlines():
            yield {"n": int(line)}


def opens_value(row):
    if row["n"] == 37:
        Path(row["text"]).read_text()


def make_closure():
    state = {"rows": (n for n in range(3))}

    def holds_generator(row):
        return {"out": len(state)}

    return holds_generator


def photos():
    Picture.fromarray(np.zeros((8, 8), np.uint8)).save("good.png")
    Path("bad.png").write_bytes(b"no picture")
    paths = [os.path.abspath("bad.png" if n == 37 else "good.png") for n in range(50)]
    return Dataset.from_dict({"n": range(50), "photo": paths}).cast_column("photo", Image())


def files(suffix, *contents):
    paths = [f"part-{number}-{len(contents[-1])}{suffix}" for number in range(len(contents))]
    for path, content in zip(paths, contents):
        Path(path).write_text(content)
    return paths


def main():
    caught = contextlib.suppress(Exception)
    batches = {"batched": True, "batch_size": 10}
    declared = Features({"n": Value("int64"), "text": Value("string")})
    with caught:
        texts().map(in_loop, **batches)
    with caught:
        texts().map(by_index, **batches, num_proc=2)
    with caught:
        texts().map(in_comprehension, **batches)
    with caught:
        texts("bad text").map(in_helper, **batches)
    with caught:
        texts("bad text").map(after_loop, **batches)
    with caught:
        texts("bad text").map(after_sorting, **batches)
    with caught:
        texts().map(in_native_code, **batches)
    with caught:
        texts("bad text").filter(in_filter, batch_size=10)
    with caught:
        texts().map(misspelt)
    with caught:
        texts("private words".upper()).map(opens_value, num_proc=2)
    with caught:
        texts().cast_column("text", Value("int64"))
    with caught:
        texts("text").map(always, num_proc=2)
    with caught:
        texts().map(returns_list)
    with caught:
        texts().map(late_type, writer_batch_size=10, num_proc=2)
    with caught:
        texts().map(late_float, **batches)
    with caught:
        texts().map(unstorable)
    with caught:
        texts().map(chunks, **batches)
    with caught:
        texts().map(lacks_key)
    with caught:
        texts().map(by_shard, num_proc=2)
    with caught:
        texts().map(wrong_features, features=declared)
    with caught:
        texts("text").map(outer)
    with caught:
        list(texts("bad text").to_iterable_dataset().map(upstream).map(downstream))
    with caught:
        photos().filter(ignores_photo, batch_size=10)
    with caught:
        photos().map(reads_photo)
    with caught:
        texts().map(make_closure(), num_proc=2)
    with caught:
        Dataset.from_generator(generates, gen_kwargs={"paths": files(".txt", "1\n2", "3\nfour")})
    with caught:
        datasets.load_dataset("csv", data_files=files(".csv", "a,b\n1,2\n3,4", "a,c\n1,2\n3,4"))
    with caught:
        datasets.load_dataset("parquet", data_files=files(".jsonl", json.dumps({"a": 1})))


if __name__ == "__main__":
    datasets.disable_progress_bars()
    main()
