"""Maps a function of the user's in `src/datasets/`, which fails inside a package in a `pip install --target` folder."""

import sys
from pathlib import Path

from datasets import Dataset

FILES = {
    "src/datasets/dedup.py": "import vendored\n\ndef keep(row):\n    return vendored.check(row)\n",
    "target/vendored.py": "def check(row):\n    raise KeyError(row)\n",
    "target/vendored-1.dist-info/RECORD": "vendored.py,,\n",
}

if __name__ == "__main__":
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    sys.path += [str(Path(folder).absolute()) for folder in ("src/datasets", "target")]  # after the probe has started
    import dedup

    Dataset.from_dict({"n": range(4)}).map(dedup.keep, num_proc=2)
