"""The command line that the benchmarks share."""

import argparse
import os
import tempfile
from pathlib import Path

import datasets


def by_name(*functions):
    return {function.__name__: function for function in functions}


def main(description, parts, repeat):
    """Runs the chosen parts, each in a temporary folder of its own."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--repeat", type=int, default=repeat)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    datasets.disable_progress_bars()
    print(f"datasets {datasets.__version__}, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    for name in arguments.parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder), arguments.repeat)
