"""Small jobs that several test files run."""

import textwrap

# Row 37 waits until a file named `go` exists, so that a test can act while the map is under way.
GATED = """
import os, sys, time
import multiprocess
from datasets import Dataset

def square(row):
    if row["n"] == 37:
        open("waiting", "w").write(str(os.getpid()))
        while not os.path.exists("go"):
            time.sleep(0.01)
    return {"square": row["n"] ** 2}

if __name__ == "__main__":
    multiprocess.set_start_method(sys.argv[1] if sys.argv[1:] else "fork")
    print("sum", sum(Dataset.from_dict({"n": range(100)}).map(square, num_proc=2)["square"]))
    sys.exit(7)
"""
GATED_RESULT = f"sum {sum(n * n for n in range(100))}\n"

INHERITED_LOCK = """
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
"""


def with_main(source, main):
    return textwrap.dedent(source) + "\nif __name__ == '__main__':\n" + textwrap.indent(textwrap.dedent(main), "    ")


def marked_line(path, mark="# here"):
    return next(number for number, line in enumerate(path.read_text("utf-8").splitlines(), 1) if mark in line)


def text_of(finding):
    return " ".join([finding["headline"], *finding["evidence"], finding["fix"]])
