"""Run each script of a slow kind with its fault and with `--fixed`, and compare the two reports.

    python repro/bench_fixes.py [KIND ...]

The seconds are those of the script's maps and filters alone. Run it on an idle machine.
"""

import functools
import json
import socket
import subprocess
import sys
from pathlib import Path

from benchmarks import main

SCRIPTS = [path for path in sorted(Path(__file__).parent.glob("kinds/*.py")) if "--fixed" in path.read_text()]


def launcher(kind):
    if kind != "rank-waiting":
        return [sys.executable]
    with socket.create_server(("127.0.0.1", 0)) as free:
        addresses = f"--master-addr 127.0.0.1 --local-addr 127.0.0.1 --master-port {free.getsockname()[1]}"
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *addresses.split()]


def outcome(command, out):
    job = subprocess.run([sys.executable, "-m", "mapdoctor", "run", "--out", out, "--", *command], capture_output=True)
    if job.returncode:
        sys.exit(f"the job ended with status {job.returncode}:\n{job.stderr.decode()}")
    report = json.loads((out / "report.json").read_bytes())
    maps = [operation for operation in report["operations"] if operation["kind"] in ("map", "filter")]
    seconds = sum(operation["seconds"] for operation in maps)
    memory = max(worker["peak_memory"] or 0 for operation in maps for worker in operation["workers"])
    found = ", ".join(finding["kind"] for finding in report["findings"] if finding["severity"] != "note")
    return f"{seconds:5.1f} s {memory / 1e6:5.0f} MB  {found or 'no finding':18}"


def compare(kind, script, folder, repeat):
    for _ in range(repeat):
        faulty = outcome([*launcher(kind), script], folder / "faulty")
        print(f"  {faulty} -> {outcome([*launcher(kind), script, '--fixed'], folder / 'fixed')}")


if __name__ == "__main__":
    kinds = {script.stem.replace("_", "-"): script for script in SCRIPTS}
    main(__doc__, {kind: functools.partial(compare, kind, script) for kind, script in kinds.items()}, repeat=1)
