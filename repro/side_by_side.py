"""Compares the CPU time of one job under plain `python` and under `mapdoctor run`.

A shared machine's speed drifts by a third within seconds, which hides a cost of a few percent. So both jobs start their
work at the same moment and take turns on one core, where every drift meets both.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile

import datasets
import numpy as np
import pyarrow as pa

JOB = """
import os, resource, sys, datasets
{imports}
datasets.disable_progress_bars()
ds = datasets.load_from_disk(sys.argv[1])
cpu = lambda: sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
print("ready", flush=True)
os.sched_setaffinity(0, [int(input())])
before = cpu()
{work}
print(cpu() - before)
ds.cleanup_cache_files()
"""


def numbers_on_disk(path, rows):
    if not path.exists():
        datasets.Dataset(pa.table({"n": np.arange(rows)}), fingerprint=str(rows)).save_to_disk(path)
    return path


def one_ratio(folder, rows, script, entry_points):
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(tempfile.TemporaryFile("w+"))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "text": True}
        jobs = [
            stack.enter_context(
                subprocess.Popen([*entry_point, script, numbers_on_disk(folder / f"{n}-{rows}", rows)], **pipes)
            )
            for n, entry_point in enumerate(entry_points)
        ]
        if all(job.stdout.readline() for job in jobs):
            for job in jobs:
                print(min(os.sched_getaffinity(0)), file=job.stdin, flush=True)
        outputs = [job.communicate()[0] for job in jobs]
        if any(job.returncode for job in jobs):
            log.seek(0)
            sys.exit(f"a job failed:\n{log.read()}")
    return float(outputs[1]) / float(outputs[0])


def cpu_ratio(folder, rows, work, options, repeat, imports=""):
    """The median ratio and its range, as text. With `options` of None both jobs are plain, which shows the noise."""
    script = folder / "side_by_side_job.py"
    script.write_text(JOB.format(work=work, imports=imports))
    entry_point = [] if options is None else ["-m", "mapdoctor", "run", "--out", folder / "out", *options]
    ratios = [
        one_ratio(folder, rows, script, [[sys.executable], [sys.executable, *entry_point]]) for _ in range(repeat)
    ]
    return f"{statistics.median(ratios):.3f}x ({min(ratios):.3f} to {max(ratios):.3f})"
