"""Replaces attributes, and puts them back."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

_INHERITED = object()


class Patches:
    def __init__(self) -> None:
        self._made: list[tuple[Any, str, Any, Any]] = []

    def set(self, owner: Any, name: str, value: Any) -> None:
        self._made.append((owner, name, vars(owner).get(name, _INHERITED), value))
        setattr(owner, name, value)

    def has(self, owner: Any, name: str) -> bool:
        return any(made[0] is owner and made[1] == name for made in self._made)

    def wrap(self, owner: Any, name: str, make_wrapper: Callable[[Any], Any]) -> None:
        """The wrapper takes the original's name, so that pickles and fingerprints refer to it as before."""
        original = getattr(owner, name)
        wrapper = functools.wraps(original)(make_wrapper(original))
        is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
        self.set(owner, name, staticmethod(wrapper) if is_static else wrapper)

    def undo(self) -> None:
        while self._made:
            owner, name, original, ours = self._made.pop()
            if vars(owner).get(name) is not ours:
                continue  # someone patched on top of ours, which passes calls on from now
            if original is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


class Overlay:
    """A module with some names replaced, for one importer only."""

    def __init__(self, module: Any, **names: Any) -> None:
        vars(self).update(names, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
