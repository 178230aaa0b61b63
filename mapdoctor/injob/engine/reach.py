"""Walks all that the user's function can reach, and takes a digest of each variable on the way.

The walk is a pickle into a hash, because that goes through large containers at the speed of C. It enters the user's
own functions, classes and modules, which a real pickle would only name.
"""

import contextlib
import functools
import gc
import io
import os
import pickle
import re
import sys
import threading
import types
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import xxhash

from mapdoctor.injob.probe.libraries import is_user_file

# By top-level package: objects that cannot change, or whose changes do not reach a result.
_INERT = {"_thread", "asyncio", "_asyncio", "concurrent", "logging", "loguru", "pyarrow", "socket", "ssl", "tqdm"}
_INERT |= {"aiohttp", "httpx", "requests", "urllib3", "_abc", "typing", "weakref", "rich"}
_INERT_CLASSES = {"datasets.arrow_dataset.Dataset", "threading.Thread", "threading.Condition", "threading.Semaphore"}
_TOKENIZER = "transformers.tokenization_utils_base.PreTrainedTokenizerBase"
_LOOKUPS = {"getattr", "hasattr", "globals", "vars", "eval", "exec"}
_ATOMS = (str, bytes, int, float, complex, bool, type(None))
_LARGE_TENSOR = 1 << 20
LOCKS = {type(threading.Lock()): "Lock", type(threading.RLock()): "RLock"}
CACHED_FUNCTION: type = type(functools.lru_cache(len))


class Variable(NamedTuple):
    label: str
    value: Any
    namespace: dict[str, Any] | None = None  # for a global
    name: str = ""


def is_users(namespace: dict[str, Any]) -> bool:
    """Whether these are the globals of the user's own Python code."""
    file = namespace.get("__file__")
    if isinstance(file, str):
        return is_user_file(file) and not file.endswith((".so", ".pyd"))
    folders = getattr(namespace.get("__path__"), "_path", ())  # of a package without an __init__.py
    return namespace.get("__name__") == "__main__" or any(is_user_file(f"{folder}/__init__.py") for folder in folders)


def user_modules() -> dict[str, types.ModuleType]:
    modules = list(sys.modules.items())
    return {name: each for name, each in modules if type(each) is types.ModuleType and is_users(vars(each))}


def is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return type(module) is types.ModuleType and is_users(vars(module))


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes_in(constant)


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for each in codes_in(code) for name in each.co_names))


def lineage(kind: Any) -> frozenset[str]:
    """The full names of a class and its bases, to know a library's object without importing the library."""
    return _names_of(kind.__mro__)


@functools.lru_cache(maxsize=4096)
def _names_of(classes: tuple[type, ...]) -> frozenset[str]:
    return frozenset(f"{each.__module__}.{each.__qualname__}" for each in classes)


def is_inert(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in _INERT or not _INERT_CLASSES.isdisjoint(lineage(kind))


def _seen(*parts: Any) -> None:
    """Stands for every constructor in the pickle, which is never loaded."""


class Reach(pickle.Pickler):
    def __init__(self, roots: dict[str, Any]) -> None:
        self._hash = xxhash.xxh3_64()
        sink = types.SimpleNamespace(write=self._hash.update)
        super().__init__(sink, 5, buffer_callback=lambda buffer: self._hash.update(buffer.raw()))
        self.variables: list[Variable] = []
        self.digests: list[int] = []  # of the variables
        self.codes: list[types.CodeType] = []  # the user's own
        self.names: dict[str, None] = {}  # that this code mentions
        self.modules: dict[str, types.ModuleType] = {}  # the user's own, where the module itself is reached
        self.libraries: set[str] = set()
        self.locks: list[Any] = []
        self._queue = deque(Variable(label, value) for label, value in roots.items())
        self._globals: set[tuple[int, str]] = set()
        while self._queue:
            self.variables.append(variable := self._queue.popleft())
            self._hash.reset()
            self.dump(variable.value)
            self.digests.append(self._hash.intdigest())
            if not self._queue:
                self._enter_modules()
        self.clear_memo()

    def _enter_modules(self) -> None:
        for module in self.modules.values():
            everything = not _LOOKUPS.isdisjoint(self.names) and module.__name__ != "__main__"
            self._add_globals(vars(module), list(vars(module) if everything else self.names))

    def _add_globals(self, namespace: dict[str, Any], names: Any) -> None:
        module = namespace.get("__name__")
        for name in names:
            if name in namespace and not name.startswith("__") and (id(namespace), name) not in self._globals:
                self._globals.add((id(namespace), name))
                label = f"`{name}`" if module == "__main__" else f"`{module}.{name}`"
                self._queue.append(Variable(label, namespace[name], namespace, name))

    def reducer_override(self, value: Any) -> Any:
        # As the state of an empty object, so that cycles end.
        return NotImplemented if value is _seen else (_seen, (), (self._inside(value),))

    def _inside(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.FunctionType:
            return self._function(value)
        if issubclass(kind, type):
            return self._class(value)
        if issubclass(kind, types.ModuleType):
            return self._module(value)
        if kind is types.MethodType:
            return value.__func__, value.__self__
        if kind in (staticmethod, classmethod):
            return value.__func__
        if kind is property:
            return value.fget, value.fset
        if kind is CACHED_FUNCTION:
            return value.__wrapped__, _mutable_results(value)
        if kind is types.GeneratorType:
            frame = value.gi_frame
            return frame and (frame.f_lasti, dict(frame.f_locals), [x for x in gc.get_referents(value) if _iterates(x)])
        if kind in LOCKS:
            self.locks.append(value)
        return kind, _contents(value)

    def _function(self, function: types.FunctionType) -> Any:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            with contextlib.suppress(ValueError):  # not bound yet
                self._queue.append(Variable(f"`{name}`", cell.cell_contents))
        if not is_users(function.__globals__):
            self.libraries.add(function.__module__)
            return function.__qualname__
        names = names_in(code)
        self.codes.append(code)
        self.names.update(dict.fromkeys(names))
        self._add_globals(function.__globals__, names)
        self._add_by_text(function, names)
        package = function.__globals__.get("__package__")
        for name in (*names, *(f"{package}.{name}" for name in names if package)):  # it may import them itself
            if isinstance(module := sys.modules.get(name), types.ModuleType):
                self._module(module)
        return function.__qualname__, function.__defaults__, function.__kwdefaults__, vars(function)

    def _add_by_text(self, function: types.FunctionType, names: tuple[str, ...]) -> None:
        """What the code looks up by a string as it runs."""
        namespace = function.__globals__
        texts = [x for code in codes_in(function.__code__) for x in code.co_consts if isinstance(x, str)]
        if "globals" in names:  # a name may be put together, so any that begins or ends with one of the texts
            parts = tuple(filter(None, texts))
            self._add_globals(namespace, [x for x in list(namespace) if x.startswith(parts) or x.endswith(parts)])
            self._add_globals(namespace, [x for x, each in list(namespace.items()) if _is_users_function(each)])
        if {"eval", "query"} & {*names}:
            self._add_globals(namespace, re.findall(r"\w+", " ".join(texts)))
        if {"environ", "getenv"} & {*names}:
            named = [x for x in texts if x.isidentifier()]
            self._queue.append(Variable("the environment", [(x, os.environ.get(x)) for x in named]))

    def _class(self, kind: type) -> Any:
        if not is_users_class(kind):
            self.libraries.add(kind.__module__)
            return kind.__qualname__
        for name, value in list(vars(kind).items()):
            if not name.startswith("__") or isinstance(value, types.FunctionType):
                self._queue.append(Variable(f"`{kind.__name__}.{name}`", value))
        subclasses: list[type] = type.__subclasses__(kind) if "__subclasses__" in self.names else []
        for each in filter(is_users_class, reversed(subclasses)):  # the fork server makes them from last to first
            self._add_globals(vars(sys.modules[each.__module__]), [each.__name__])
        return kind.__qualname__, kind.__bases__

    def _module(self, module: types.ModuleType) -> str:
        namespace = object.__getattribute__(module, "__dict__")
        name = str(namespace.get("__name__"))
        if type(module) is types.ModuleType and is_users(namespace):
            self.modules[name] = module
            if isinstance(package := sys.modules.get(name.rpartition(".")[0]), types.ModuleType):
                self._module(package)
        else:
            self.libraries.add(name)
        return name


def _is_users_function(value: Any) -> bool:
    return type(value) is types.FunctionType and is_users(value.__globals__)


def _iterates(value: Any) -> bool:
    return hasattr(type(value), "__next__")


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_constant, value))
    is_atom = isinstance(value, _ATOMS) or type(value) is object
    return is_atom or not {_TOKENIZER, "re.Pattern"}.isdisjoint(lineage(type(value)))


def _mutable_results(cached: Any) -> list[Any]:
    """A cache of constants is only a memo. A cached set or generator is a variable in disguise."""
    found = []
    for held in gc.get_referents(cached):
        if type(held) is dict and held is not vars(cached):
            found += [value for value in held.values() if type(value).__name__ != "_lru_list_elem"]
        elif held is not vars(cached) and held is not cached.__wrapped__ and type(held) is not type:
            found.append(held)
    return [each for each in found if not _is_constant(each) and type(each).__name__ != "_HashedSeq"]


def _contents(value: Any) -> Any:
    """What may change in an object."""
    kind = type(value)
    family = lineage(kind)
    attributes = {}
    with contextlib.suppress(AttributeError, TypeError):
        attributes = object.__getattribute__(value, "__dict__")
    if _TOKENIZER in family:
        # Each call sets the truncation and padding that it needs, and fills caches.
        settings = {name: each for name, each in attributes.items() if each is not None and isinstance(each, _ATOMS)}
        return settings, len(value.added_tokens_decoder)
    if "tokenizers.Tokenizer" in family:
        return value.truncation, value.padding, len(value.get_added_tokens_decoder())
    if "_thread._local" in family:
        return value.__dict__
    if is_inert(kind):
        return None
    if "torch.Tensor" in family:
        with contextlib.suppress(Exception):
            if value.numel() < _LARGE_TENSOR:
                return value.detach().cpu().numpy()
        return value.shape, 0 if value.is_inference() else value._version
    if "numpy.memmap" in family or ("numpy.ndarray" in family and _is_mapped(value)):
        return value.shape
    if isinstance(value, io.IOBase) and not isinstance(value, io.StringIO | io.BytesIO):
        return _read_position(value)
    if kind.__module__.startswith(("_hashlib", "_blake2", "_sha", "xxhash")) and hasattr(value, "digest"):
        with contextlib.suppress(TypeError):
            return value.digest()
    if not _pickles_itself(kind):
        with contextlib.suppress(Exception):
            reduced = value.__reduce_ex__(5)
            return (
                reduced
                if isinstance(reduced, str)
                else [list(x) if _iterates(x) else x for x in reduced[3:]] + [reduced[1:3]]
            )
    slots = [each for base in kind.__mro__ for each in vars(base).values() if type(each) is types.MemberDescriptorType]
    held = [getattr(value, each.__name__, None) for each in slots] if is_users_class(kind) else []
    items = [base(value) for base in (dict, list, set) if isinstance(value, base)]
    return attributes, held, items, repr(value) if kind.__module__ == "itertools" else None


def _pickles_itself(kind: Any) -> bool:
    """The user's own way to pickle may leave out the very state that we look for."""
    hooks = ("__getstate__", "__reduce__", "__reduce_ex__")
    return any(hook in vars(base) and is_users_class(base) for base in kind.__mro__ for hook in hooks)


def _is_mapped(array: Any) -> bool:
    while (base := getattr(array, "base", None)) is not None:
        array = base
    return type(array).__name__ == "mmap"


def _read_position(file: Any) -> Any:
    try:
        return file.tell() if file.readable() else None
    except ValueError:  # closed
        return None
    except OSError:  # a pipe, or in the middle of an iteration: either way it is being consumed
        return "read from"
