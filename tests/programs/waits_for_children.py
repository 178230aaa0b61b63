"""Collects all of its children, inside a watch() block and after it."""

import contextlib
import os

import mapdoctor


def count_children():
    os.posix_spawnp("true", ["true"], os.environ)
    count = 0
    with contextlib.suppress(ChildProcessError):
        while os.wait():
            count += 1
    return count


with mapdoctor.watch(out="out"):
    print(count_children())
print(count_children())
