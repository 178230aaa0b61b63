"""Whether calling the function has changed anything that a later call could see."""

import random
import sys
import time
from collections.abc import Callable
from itertools import zip_longest
from typing import Any

from mapdoctor.injob.engine.reach import Reach, user_modules


def _torch_state(torch: Any) -> bytes | None:
    """None before its first draw, as before its import: a tokenizer may import torch in the middle of a map."""
    state = torch.get_rng_state()
    return (
        None if state.equal(torch.Generator().manual_seed(torch.initial_seed()).get_state()) else bytes(state.numpy())
    )


_GENERATORS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "random": ("the global generator of `random`", lambda _: random.getstate()),
    "numpy.random": ("NumPy's global random generator", lambda module: module.get_state(legacy=False)),
    "torch": ("torch's global random generator", _torch_state),
}


class StateWatch:
    """Made before a worker's first row. `report` is told what moved, once."""

    def __init__(self, roots: dict[str, Any] | None, report: Callable[[str], None]) -> None:
        """Without roots, the user has promised that no state matters."""
        self.moved = False
        self._roots, self._report = roots, report
        self._module_count, self._modules = len(sys.modules), set(user_modules())
        started = time.monotonic()
        self._before = self._look()
        self.seconds = time.monotonic() - started

    def _look(self) -> list[tuple[str, int]] | None:
        if self._roots is None:
            return []
        try:
            modules = sys.modules
            generators = {label: modules.get(name) and get(modules[name]) for name, (label, get) in _GENERATORS.items()}
            reach = Reach(generators | self._roots)
        except Exception:
            return None
        return [(variable.label, digest) for variable, digest in zip(reach.variables, reach.digests)]

    def is_unchanged(self) -> bool:
        if not self.moved and self._roots is not None and (change := self._change()):
            self.moved = True
            self._report(change)
        return not self.moved

    def _change(self) -> str | None:
        if len(sys.modules) != self._module_count:
            self._module_count = len(sys.modules)
            if new := sorted(set(user_modules()) - self._modules):
                return f"imports your module `{new[0]}` only as it runs, too late to tell whether that keeps state"
        now = self._look()
        if now is None or self._before is None:
            return "holds objects that cannot be examined for state"
        for before, after in zip_longest(self._before, now):
            if before != after:
                label = (after or before)[0]
                return "changes its own attributes or defaults" if label == "the function" else f"changes {label}"
        return None
