"""Count the distinct shingles in each module of Python's own library, from the shortest to the longest."""

import os
import sys
import time
import zlib
from pathlib import Path

from datasets import Dataset


def count_shingles(module: dict[str, str]) -> dict[str, int]:
    text = module["text"]
    shingles = {text[start : start + 8] for start in range(len(text))}
    return {"shingles": len(shingles)}


def library_sources() -> list[str]:
    library = Path(os.__file__).parent
    files = [*library.glob("*.py"), *library.glob("*/*.py")]
    kept = sorted(file for file in files if file.parent.name not in ("test", "site-packages", "pydoc_data"))
    return [file.read_text("utf-8", "replace") for file in kept]


def copies_for(seconds: float, texts: list[str]) -> int:
    """How many copies of the corpus keep this machine busy for that long."""
    sample, started = texts[::10], time.process_time()
    for text in sample:
        count_shingles({"text": text})
    pace = (time.process_time() - started) / sum(map(len, sample))
    return max(1, round(seconds / (pace * sum(map(len, texts)))))


if __name__ == "__main__":
    texts = library_sources()
    saved = Path(sys.argv[1])  # so that a second run has the same input
    if not saved.exists():
        saved.write_text(str(copies_for(8, texts)))
    modules = Dataset.from_dict({"text": sorted(texts * int(saved.read_text()), key=len)})
    started = time.monotonic()
    counts = list(modules.map(count_shingles, num_proc=2, remove_columns="text")["shingles"])
    checksum = zlib.crc32(repr(counts).encode())
    print(f"mapped {len(counts):,} modules in {time.monotonic() - started:.1f} s; checksum {checksum:08x}")
