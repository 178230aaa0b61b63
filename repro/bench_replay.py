"""Time `mapdoctor replay` on a batch of 1,000 rows, of which the last but one raises or hangs.

    python repro/bench_replay.py [raises] [hangs] [--repeat N]

The seconds run from the line before the script's map to the end of the command. Beside them are those of the whole
command, and of the script's own start-up under plain `python`.
"""

import functools
import os
import subprocess
import sys
import time

from benchmarks import main

JOB = """
import sys, time
from datasets import Dataset

def check(batch):
    while 99_998 in batch["n"]:
        if sys.argv[1] == "raises":
            raise ValueError
    return batch

ds = Dataset.from_dict({"n": range(100_000)})
print(time.time(), flush=True)
if sys.argv[1] != "start":
    ds.map(check, batched=True, num_proc=2)
"""


def timed(folder, *arguments):
    environment, start = os.environ | {"HF_HOME": str(folder)}, time.time()
    job = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    return job.stdout, start, time.time()


def measure(fault, folder, repeat):
    (folder / "job.py").write_text(JOB)
    timed(folder, "-m", "mapdoctor", "run", "--on-hang", "abort", "--stall-after", "3", "job.py", fault)
    for _ in range(repeat):
        shown, start, end = timed(folder, "-m", "mapdoctor", "replay", "job.py", fault)
        if "on row 99998," not in shown:
            sys.exit(f"the row was not found:\n{shown}")
        _, plain_start, plain_end = timed(folder, "job.py", "start")
        own = end - float(shown.split()[0])
        print(f"{fault}: {own:.1f} s; whole command {end - start:.1f} s; start-up {plain_end - plain_start:.1f} s")


if __name__ == "__main__":
    main(__doc__, {fault: functools.partial(measure, fault) for fault in ("raises", "hangs")}, repeat=3)
