"""Makes the suite's processes cheaper: the collector leaves alone what the import of a large library creates.

Walking those objects again and again, and once more at exit, is a fifth of what a small job costs. All that a job
creates afterwards is collected as usual.
"""

import gc
import sys

LARGE = ("datasets", "torch")


def freeze_during_import(phase, info):
    specs = [getattr(sys.modules.get(name), "__spec__", None) for name in LARGE]
    if any(getattr(spec, "_initializing", False) for spec in specs):
        gc.freeze()
    elif phase == "stop":
        gc.callbacks.remove(freeze_during_import)


class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name.partition(".")[0] in LARGE and freeze_during_import not in gc.callbacks:
            gc.callbacks.append(freeze_during_import)


sys.meta_path.insert(0, Finder)
