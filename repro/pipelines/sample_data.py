"""What the pipelines share: their options, text cut from the interpreter's own library, and a digest of results."""

import argparse
import atexit
import functools
import hashlib
import json
import shutil
import sysconfig
import tempfile
from pathlib import Path

import datasets

datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or load_dataset reports even local files to a web counter


def parse_options(description, rows, **more):
    """The work folder, --rows, and an integer option for each default in `more`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("work", nargs="?", type=Path, help="folder for data, cache and results (default: temporary)")
    for name, default in {"rows": rows, **more}.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=default, help=f"default: {default}")
    options = parser.parse_args()
    if options.work is None:
        options.work = Path(tempfile.mkdtemp(prefix="pipeline-"))
        atexit.register(shutil.rmtree, options.work, ignore_errors=True)
    options.work.mkdir(parents=True, exist_ok=True)
    options.cache = str(options.work / "cache")
    return options


@functools.cache
def library_text():
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return " ".join(" ".join(path.read_text("utf-8", "replace").split()) for path in sources)


def excerpt(rng, shortest, longest):
    length = rng.randint(shortest, longest)
    start = rng.randrange(len(library_text()) - length)
    return library_text()[start : start + length]


def write_file(path, lines):
    """Leave an unchanged file alone, so that a second run in the same folder finds the cache of the first."""
    content = "".join(f"{line}\n" for line in lines).encode()
    if not path.exists() or path.read_bytes() != content:
        path.write_bytes(content)
    return str(path)


def write_jsonl(path, records):
    return write_file(path, map(json.dumps, records))


def digest(rows):
    """The number of rows, and a hash of their values and order."""
    total, count = hashlib.sha256(), 0
    for row in rows:
        total.update(json.dumps(row, sort_keys=True).encode())
        count += 1
    return f"{count} rows, sha256 {total.hexdigest()[:16]}"
