"""What a mapped function carries with it: its closure, the globals it names, and its object's attributes."""

import functools
import inspect
import itertools
import sys
import types
from collections.abc import Iterator
from typing import Any

from mapdoctor.injob.probe.libraries import is_user_file
from mapdoctor.wire.frames import Frame

_MOST_VALUES = 60
_SAMPLE = 12


def _inner(function: Any) -> Any:
    """The Python function behind partials, bound methods, decorators and callable objects."""
    for _ in range(20):
        if isinstance(function, functools.partial):
            function = function.func
        elif isinstance(function, types.MethodType):
            function = function.__func__
        elif inspect.getattr_static(function, "__wrapped__", None) is not None and not _is_users(function):
            function = function.__wrapped__
        elif not isinstance(function, types.FunctionType | type) and isinstance(
            call := inspect.getattr_static(type(function), "__call__", None), types.FunctionType
        ):
            function = call
        else:
            break
    return function


def _is_users(function: Any) -> bool:
    return isinstance(function, types.FunctionType) and is_user_file(function.__code__.co_filename)


def name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    is_routine = inspect.isroutine(function) or isinstance(function, type)
    return "" if function is None else str(function.__name__ if is_routine else type(function).__name__)


def definition_of(function: Any) -> Frame | None:
    inner = _inner(function)
    if not _is_users(inner):
        return None
    return Frame(inner.__code__.co_filename, inner.__code__.co_firstlineno, inner.__code__.co_name)


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


class Capture:
    """Walks from a function through the user's own functions and objects, and stops at anything else."""

    def __init__(self, function: Any, fn_kwargs: Any = None) -> None:
        self.values: dict[str, Any] = {}
        self.codes: list[types.CodeType] = []
        self._seen: set[int] = set()
        self._visit(name_of(function), function, 0)
        for name, value in (fn_kwargs if isinstance(fn_kwargs, dict) else {}).items():
            self._visit(str(name), value, 1)

    def words(self) -> set[str]:
        """Every name and string in the code."""
        found: set[Any] = set()
        for code in self.codes:
            found.update(code.co_names, code.co_freevars, code.co_varnames)
            for constant in code.co_consts:
                found.update(constant if isinstance(constant, tuple | frozenset) else [constant])
        found.update(value for value in self.values.values() if type(value) is str)
        return {word for word in found if isinstance(word, str)}

    def _visit(self, name: str, value: Any, depth: int) -> None:
        if isinstance(value, types.ModuleType | type) or len(self.values) >= _MOST_VALUES:
            return
        parts = self._parts(name, value) if depth < 5 else None
        if parts is None:
            self.values.setdefault(name, value)
        for part_name, part in parts or []:
            self._visit(part_name, part, depth + 1)

    def _parts(self, name: str, value: Any) -> list[tuple[str, Any]] | None:
        if id(value) in self._seen:
            return []
        kind = type(value)
        methods = [each for base in kind.__mro__ for each in vars(base).values() if _is_users(each)]
        if isinstance(value, functools.partial):
            code = getattr(_inner(value), "__code__", None)
            names = [each for each in code.co_varnames[: code.co_argcount] if each != "self"] if code else []
            positional = zip(itertools.chain(names, (f"argument {n}" for n in itertools.count(1))), value.args)
            parts = [(name, value.func), *positional, *value.keywords.items()]
        elif isinstance(value, types.MethodType):
            parts = [(type(value.__self__).__name__, value.__self__), (name, value.__func__)]
        elif _is_users(value):
            parts = self._function_parts(value)
        elif (methods or kind.__name__.endswith("Namespace")) and isinstance(getattr(value, "__dict__", 0), dict):
            parts = [(f"{name}.{key}", each) for key, each in vars(value).items()]
            parts += [(name, method) for method in methods if method.__name__ not in ("__init__", "__post_init__")]
        else:
            return None
        self._seen.add(id(value))
        return parts

    def _function_parts(self, function: types.FunctionType) -> list[tuple[str, Any]]:
        code = function.__code__
        codes = list(_nested(code))
        self.codes += codes
        named = dict.fromkeys(name for each in codes for name in each.co_names)
        parts = [(name, function.__globals__[name]) for name in named if name in function.__globals__]
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            if cell != types.CellType():  # an empty cell raises when read
                parts.append((name, cell.cell_contents))
        defaults = zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()))
        return [*parts, *defaults, *(function.__kwdefaults__ or {}).items()]


def estimated_bytes(value: Any, depth: int = 4) -> int:
    """Scaled up from a few items of each container, so that it is quick however large the value is."""
    if isinstance(value, types.ModuleType | type | types.FunctionType):
        return 0
    if type(value).__module__.split(".")[0] in ("numpy", "torch", "pyarrow") and hasattr(value, "nbytes"):
        return int(value.nbytes)
    size = sys.getsizeof(value, 0)
    items = value if isinstance(value, dict | list | tuple | set | frozenset) else getattr(value, "__dict__", None)
    if not depth or not isinstance(items, dict | list | tuple | set | frozenset) or not items:
        return size
    sample = list(itertools.islice(items.items() if isinstance(items, dict) else zip(items), _SAMPLE))
    inside = sum(estimated_bytes(part, depth - 1) for item in sample for part in item)
    return size + inside * len(items) // len(sample)
