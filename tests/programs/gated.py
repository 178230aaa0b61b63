"""Row 37 waits until a file named `go` exists, so that a test can act while the map is under way."""

import os
import sys
import time
from pathlib import Path

import multiprocess
from datasets import Dataset


def square(row):
    if row["n"] == 37:
        Path("waiting").write_text(str(os.getpid()))
        while not os.path.exists("go"):
            time.sleep(0.01)
    return {"square": row["n"] ** 2}


if __name__ == "__main__":
    multiprocess.set_start_method(sys.argv[1] if sys.argv[1:] else "fork")
    print("sum", sum(Dataset.from_dict({"n": range(100)}).map(square, num_proc=2)["square"]))
    sys.exit(7)
