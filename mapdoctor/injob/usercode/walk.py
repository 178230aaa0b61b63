"""The one walk of all that the user's function can reach. It serves splitting, resume, shipping and cache misses.

The walk goes from objects to what they hold, and from code to the globals and attributes that it names. It gives each
variable on the way a digest, or says why it has none. Code can also find a global by a name that it works out as it
runs, so `Walk.add_other_globals` then takes in the rest of each module.
"""

import builtins
import contextlib
import functools
import itertools
import re
import sys
import types
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from mapdoctor.injob.usercode import code, contents, known
from mapdoctor.injob.usercode.contents import ATOMS, Items, Memory, Opaque
from mapdoctor.injob.usercode.hashing import OBJECT_COST, Buffers, Hasher, TooLarge
from mapdoctor.injob.usercode.ownership import Owner, globals_of
from mapdoctor.wire import debug

FUNCTION = "the function"
DEFAULT_BUDGET = 128 << 20
_OTHER_GLOBALS_BUDGET, _OTHER_GLOBAL_BUDGET = 24 << 20, 1 << 20  # for all that the code does not name, and for one
_NAMED_LEVELS = 3  # attributes down to this depth are variables of their own, so that a note can name them
_BOOKKEEPING = frozenset(
    {"__builtins__", "__cached__", "__file__", "__loader__", "__name__", "__package__", "__path__", "__spec__"}
    | {"__annotate__", "__annotate_func__", "__annotations__", "__annotations_cache__", "__warningregistry__"}
    | {"__abstractmethods__", "__dict__", "__firstlineno__", "__module__", "__slotnames__", "__slots__", "__weakref__"}
    | {"__conditional_annotations__", "__doc__", "__static_attributes__", "_abc_impl"}
)
# Code that has one of these names may look a global up by a text. They only make the walk take in more at once.
_OWN_GLOBALS = frozenset({"globals", "eval", "exec"})
_ANY_ATTRIBUTE = frozenset({"getattr", "setattr", "vars", "__dict__", "attrgetter", "getmembers"})
_ANY_MODULE = frozenset({"modules", "import_module", "__import__", "__globals__", "f_globals"})


@dataclass
class Variable:
    name: str  # as the user would write it, such as `seen`, `helpers.seen` or `self.seen`
    value: Any
    module: dict[str, Any] | None = None  # the globals that hold it, if it is a global
    key: str = ""  # its name there
    level: int = 0
    is_named: bool = True  # by the code that was reached
    digest: str = ""
    problem: str = ""  # why it has no digest; completes "`name` ..."
    is_data: bool = True  # not code, and not an object whose attributes are variables of their own

    @property
    def sentence(self) -> str:
        name = self.name.partition("#")[0]
        return f"{name if ' ' in name else f'`{name}`'} {self.problem}"


class Walk:
    """`portable` digests can be compared with those of another run. With `outline`, no data is read or hashed."""

    def __init__(
        self,
        roots: Mapping[str, Any],
        *,
        portable: bool = False,
        outline: bool = False,
        ignore: Iterable[str] = (),
        budget: int = DEFAULT_BUDGET,
        buffers: Buffers | None = None,
    ) -> None:
        self.variables: dict[str, Variable] = {}
        self.codes: list[types.CodeType] = []  # that were followed
        self.names: set[str] = set()  # that this code mentions
        self.modules: dict[str, dict[str, Any]] = {}  # the globals of each module that was reached
        self.locks: list[Any] = []
        self.hasher = Hasher(budget, dict(buffers or {}))
        self._portable, self._outline, self._ignore = portable, outline, tuple(ignore)
        self._queue: deque[Variable] = deque()
        self._seen: dict[int, tuple[str, Any]] = {}  # by id: where it was first met, and the object, to keep the id
        self._counts: Counter[str] = Counter()
        self._taken: set[tuple[int, str]] = set()
        self._by_name: dict[int, tuple[str, dict[str, Any], bool]] = {}  # namespaces of which only named keys count
        self._texts: set[str] = set()
        self._readers: dict[type, contents.Reader | None] = {}
        self._owners: dict[int, Owner] = {}
        self._home = _home_of(roots.get(FUNCTION))
        self._variable = Variable("", None)
        for name, value in roots.items():
            self._add(Variable(name, value))
        while self._queue:
            self._examine_queue()
            self._follow_names()

    @property
    def problem(self) -> Variable | None:
        """The first variable that the code names and that has no digest."""
        found = (each for each in self.variables.values() if each.problem and each.is_named)
        return next((each for each in found if not self.is_ignored(each.name)), None)

    def is_ignored(self, name: str) -> bool:
        return any(f".{name.partition('#')[0]}".endswith(f".{each}") for each in self._ignore)

    def is_followed(self, namespace: dict[str, Any]) -> bool:
        """Whether this module's code is examined as closely as the user's."""
        owner, package = self.owner(namespace), known.package_of(namespace)
        if owner is Owner.INSTALLED and not self._outline:
            return package not in known.TRUSTED_PACKAGES or namespace is self._home
        return owner is Owner.USER

    def owner(self, namespace: dict[str, Any]) -> Owner:
        if id(namespace) not in self._owners:
            self._owners[id(namespace)] = known.owner(namespace)
        return self._owners[id(namespace)]

    def add_other_globals(self, more_modules: Iterable[str] = ()) -> None:
        """Of the user's modules, of the package that defines the function, and of the modules that were reached."""
        names = {*known.own_modules(), *self.modules, *more_modules}
        if self._home and (package := known.package_of(self._home)) not in known.TRUSTED_PACKAGES:
            names.update(name for name in list(sys.modules) if name.partition(".")[0] == package)
        namespaces = [self.modules.get(name) or _loaded(name) for name in sorted(names)]
        left = _OTHER_GLOBALS_BUDGET
        for namespace in sorted(filter(None, namespaces), key=lambda each: self.owner(each) is not Owner.USER):
            for key in sorted(namespace, key=str) if self.is_followed(namespace) else ():
                self._add_global(namespace, key, is_named=False)
                self.hasher.budget = self.hasher.buffer_budget = allowed = min(left, _OTHER_GLOBAL_BUDGET)
                self._examine_queue()
                left -= allowed - self.hasher.budget

    def _add(self, variable: Variable) -> str:
        self._counts[variable.name] += 1
        if self._counts[variable.name] > 1:
            variable.name += f"#{self._counts[variable.name]}"
        self.variables[variable.name] = variable
        self._queue.append(variable)
        return variable.name

    def _add_global(self, namespace: dict[str, Any], key: str, is_named: bool = True) -> None:
        if key in namespace and key not in _BOOKKEEPING and (id(namespace), key) not in self._taken:
            self._taken.add((id(namespace), key))
            module = namespace.get("__name__")
            name = key if module in ("__main__", None) else f"{module}.{key}"
            self._add(Variable(name, namespace.get(key), namespace, key, is_named=is_named))

    def _part(self, name: str, value: Any, level: int = 0) -> Any:
        """Make a part of an object a variable of its own. A global that the code does not name stays in one piece."""
        return self._add(Variable(name, value, level=level)) if self._variable.is_named else (name, value)

    def _follow_names(self) -> None:
        if not self.names.isdisjoint(_ANY_MODULE):
            for name in sorted({*known.own_modules(), *self._texts}):
                if (namespace := _loaded(name)) is not None and self.is_followed(namespace):
                    self._reach_module(namespace, by_name=True)
        takes_any = not self.names.isdisjoint(_ANY_ATTRIBUTE | _ANY_MODULE)
        names = self.names | self._texts if takes_any else self.names
        for prefix, namespace, is_module in list(self._by_name.values()):
            # Within one run `add_other_globals` sees to the rest, but another run has no such second look.
            takes_all = takes_any and is_module and self._portable and self.owner(namespace) is Owner.USER
            for key in sorted(namespace.keys() if takes_all else namespace.keys() & names, key=str):
                if is_module:
                    self._add_global(namespace, key)
                elif (id(namespace), key) not in self._taken:
                    self._taken.add((id(namespace), key))
                    self._add(Variable(f"{prefix}.{key}", namespace[key], level=_NAMED_LEVELS))

    def _examine_queue(self) -> None:
        while self._queue:
            self._variable = variable = self._queue.popleft()
            if self.is_ignored(variable.name) and not self._portable:
                self._seen.setdefault(id(variable.value), ("ignored", variable.value))
                continue
            known_before = len(self._seen)
            try:
                self._feed(variable.value)
            except TooLarge:
                variable.problem = "is too large to compare"
            except Opaque as what:
                variable.problem = f"is or holds {what}, whose state cannot be read"
            except Exception as error:  # another thread changed it, or one of its own methods raised
                debug.log_error(f"examining `{variable.name}`", error)
                variable.problem = "cannot be examined"
            digest = self.hasher.take()
            variable.digest = "" if variable.problem else digest
            # Whatever else holds these objects must meet the same problem.
            while variable.problem and len(self._seen) > known_before:
                self._seen.popitem()

    def _feed(self, root: Any) -> None:
        hasher, numbers = self.hasher, itertools.count()
        waiting: list[Iterator[Any]] = [iter([root])]
        while waiting:
            for value in waiting[-1]:
                kind = type(value)
                if kind in ATOMS:
                    hasher.add_atom(value)
                    if kind is str and value.isidentifier() and len(waiting) <= _NAMED_LEVELS:
                        self._texts.add(value)
                elif kind is Memory:
                    hasher.add_memory(value)
                elif kind is not tuple and kind is not Items and id(value) in self._seen:
                    hasher.add_atom(self._seen[id(value)][0])
                else:
                    hasher.spend(OBJECT_COST)
                    if kind is not tuple and kind is not Items:  # equal tuples may or may not be one object
                        self._seen[id(value)] = (f"{self._variable.name} {next(numbers)}", value)
                    waiting.append(self._inside(value, is_top=value is root))
                    break
            else:
                waiting.pop()

    def _inside(self, value: Any, is_top: bool) -> Iterator[Any]:
        kind = type(value)
        if is_top and issubclass(kind, types.FunctionType | type | types.ModuleType):
            self._variable.is_data = False
        if self._outline and is_top and kind is tuple:
            return iter(())
        if kind is Items:
            return self.hasher.add_items(value)
        if kind is tuple:
            is_short = len(value) < 16
            return iter(("(", *value, ")")) if is_short else self.hasher.add_items(Items(len(value), value))
        if kind is types.FunctionType:
            return iter(self._function(value))
        if issubclass(kind, type):
            return iter(self._class(value))
        if issubclass(kind, types.ModuleType):
            return iter([self._reach_module(globals_of(value), by_name=True)])
        if is_top and self._variable.level < _NAMED_LEVELS and (parts := self._named_parts(value)) is not None:
            self._variable.is_data = False
            return iter([kind, *(self._part(name, each, self._variable.level + 1) for name, each in parts)])
        if self._outline:
            return iter([getattr(value, "__wrapped__", None)] if kind is contents.CACHED_FUNCTION else [])
        if kind in (list, dict) and len(value) < 64:  # such as a list of steps, each named by a text
            texts = itertools.chain(value, value.values() if kind is dict else ())
            self._texts.update(each for each in texts if type(each) is str and len(each) < 100)
        return iter([kind, self._contents(value)])

    def _contents(self, value: Any) -> Any:
        kind = type(value)
        if kind not in self._readers:
            is_harmless = not known.HARMLESS_CLASSES.isdisjoint(known.lineage(kind))
            self._readers[kind] = None if is_harmless else contents.reader_for(kind)
        if kind in contents.LOCKS:
            self.locks.append(value)
        if kind is contents.CACHED_FUNCTION and "cache_info" in self.names:
            return value.cache_info(), contents.reader_for(kind)(value, self._portable)
        if any(value is each for each in _global_generators()):
            return None  # see `settings`
        reader = self._readers[kind]
        # Such a reader knows nothing of the attributes that the user has added.
        if self._variable.is_named and not contents.reads_attributes(reader):
            self._by_name[id(value)] = (self._variable.name, contents.attributes_of(value), False)
        return reader and reader(value, self._portable)

    def _named_parts(self, value: Any) -> list[tuple[str, Any]] | None:
        kind, name = type(value), self._variable.name
        if kind is types.MethodType:
            return [(type(value.__self__).__name__, value.__self__), (value.__func__.__name__, value.__func__)]
        if kind is functools.partial:
            parameters = _parameters(value.func) if type(value.func) is types.FunctionType else ()
            names = itertools.chain(parameters, (f"argument{number}" for number in itertools.count(1)))
            return [(name, value.func), *zip(names, value.args), *value.keywords.items()]
        is_plain = kind is types.SimpleNamespace or contents.has_only_attributes(kind)
        is_own = self._is_followed_class(kind) or kind.__name__.endswith("Namespace")
        is_harmless = not known.HARMLESS_CLASSES.isdisjoint(known.lineage(kind))
        if is_plain and is_own and not is_harmless and contents.reads_attributes(contents.reader_for(kind)):
            owner = kind.__name__ if name.startswith(FUNCTION) else name.partition("#")[0]
            return [(f"{owner}.{key}", each) for key, each in sorted(contents.attributes_of(value).items())]
        return None

    def _function(self, function: types.FunctionType) -> list[Any]:
        namespace, body = function.__globals__, function.__code__
        self._reach_module(namespace)
        found: list[Any] = [function.__qualname__ if not self.is_followed(namespace) else code.digest_of(body)]
        if self.owner(namespace) is Owner.MAPDOCTOR:
            return found
        for name, cell in zip(body.co_freevars, function.__closure__ or ()):
            with contextlib.suppress(ValueError):  # not bound yet
                value = cell.cell_contents
                is_code = issubclass(type(value), types.FunctionType | type)
                found.append(value if is_code else self._part(name, value))
        if not self.is_followed(namespace):
            return [*found, function.__module__, vars(function).get("__wrapped__")]
        defaults = dict(zip(reversed(_parameters(function)), reversed(function.__defaults__ or ())))
        attributes = {f"{function.__name__}.{key}": each for key, each in vars(function).items()}
        for name, value in (defaults | (function.__kwdefaults__ or {}) | attributes).items():
            found.append((name, value) if type(value) in ATOMS and not self._outline else self._part(name, value))
        if self._variable.is_named:
            found += self._follow(body, namespace)
        return found

    def _follow(self, body: types.CodeType, namespace: dict[str, Any]) -> list[Any]:
        is_users = self.owner(namespace) is Owner.USER
        names = code.names_in(body, exact=is_users)
        self.codes.append(body)
        # A library has these names for its own ends, which would make every walk take in everything.
        self.names.update(names.all if is_users else set(names.all) - _ANY_MODULE - _ANY_ATTRIBUTE - {"cache_info"})
        keys = list(names.globals)
        if is_users:
            self._texts.update(text for text in names.texts if len(text) < 100)
            if not _OWN_GLOBALS.isdisjoint(keys):
                keys += sorted(namespace, key=str)
            if "query" in names.all or "eval" in names.all:  # pandas finds `@name` among its caller's globals
                keys += re.findall(r"@(\w+)", " ".join(names.texts))
        for key in keys:
            self._add_global(namespace, key)
        package = namespace.get("__package__")
        for name in (each for each in names.all if each not in namespace):  # it may import a module as it runs
            for module in filter(None, (_loaded(name), _loaded(f"{package}.{name}"))):
                if is_users or self.is_followed(module):
                    self._reach_module(module, by_name=True)
        uses_hash = is_users and "hash" in keys and "hash" not in namespace and body.co_name != "__hash__"
        return [builtins.hash] if uses_hash else []

    def _is_followed_class(self, kind: type) -> bool:
        namespace = _loaded(kind.__module__)
        if namespace is None:  # from a module that was run without being imported, or from native code
            return any(type(each) is types.FunctionType for each in vars(kind).values())
        return self.is_followed(namespace)

    def _class(self, kind: type) -> list[Any]:
        if (namespace := _loaded(kind.__module__)) is not None:
            self._reach_module(namespace)
        if not self._is_followed_class(kind) or not kind.__flags__ & 1 << 9:  # only a heap type can be changed
            if self._variable.value is kind and self._variable.is_named and not self._outline:
                self._by_name[id(kind)] = (kind.__name__, dict(vars(kind)), False)
            return [str(kind.__module__), kind.__qualname__]
        found: list[Any] = [kind.__name__, type(kind), kind.__bases__]
        for name, value in sorted(vars(kind).items()):
            if isinstance(value, types.FunctionType | staticmethod | classmethod | property):
                found += [name, value]
            elif name not in _BOOKKEEPING and not contents.is_native_member(value):
                found.append(self._part(f"{kind.__name__}.{name}", value, _NAMED_LEVELS))
        if "__subclasses__" in self.names:
            found.append(tuple(type.__subclasses__(kind)))
        return found

    def _reach_module(self, namespace: dict[str, Any], by_name: bool = False) -> str:
        """`by_name` says that the code has the module itself, and so any attribute that it names."""
        name, owner = str(namespace.get("__name__")), self.owner(namespace)
        if not self._variable.is_named or owner is Owner.MAPDOCTOR:
            return name
        if by_name and (not self._outline or owner is Owner.USER) and name != "builtins":
            is_live = name == "sys"  # its globals are the whole process
            self._by_name.setdefault(id(namespace), (name, _added_to_sys() if is_live else namespace, True))
        if name not in self.modules and namespace is _loaded(name):
            self.modules[name] = namespace
            is_harmless = known.package_of(namespace) in known.HARMLESS_MODULES
            if owner is Owner.PYTHON and not is_harmless and not self._outline:
                for key, value in sorted(namespace.items()):
                    if type(value) in ATOMS or type(value) in (dict, list, set):
                        self._add_global(namespace, key, is_named=False)
        return name


def _loaded(name: object) -> dict[str, Any] | None:
    module = sys.modules.get(name) if isinstance(name, str) else None
    return globals_of(module) if module is not None and issubclass(type(module), types.ModuleType) else None


def _added_to_sys() -> dict[str, Any]:
    """The attributes that a program has put on `sys`, as far as a name can tell, and its command line."""
    own = ("modules", "path", "meta_path", "path_hooks", "path_importer_cache", "last_value", "last_exc", "last_type")
    kinds = ATOMS | {dict, list, set, Counter, deque}
    return {key: each for key, each in vars(sys).items() if key not in own and type(each) in kinds}


def _global_generators() -> tuple[Any, ...]:
    mtrand = _loaded("numpy.random.mtrand") or {}
    return (_loaded("random") or {}).get("_inst", ...), mtrand.get("_rand", ...)


def _parameters(function: types.FunctionType) -> tuple[str, ...]:
    return function.__code__.co_varnames[: function.__code__.co_argcount]


def inner_function(function: Any) -> Any:
    """The Python function behind partials, bound methods, libraries' decorators and callable objects."""
    for _ in range(20):
        kind = type(function)
        is_users = kind is types.FunctionType and known.owner(function.__globals__) is Owner.USER
        if issubclass(kind, functools.partial):
            function = function.func
        elif kind is types.MethodType:
            function = function.__func__
        elif not is_users and (wrapped := contents.attributes_of(function).get("__wrapped__")):
            function = wrapped
        elif kind is not types.FunctionType and type(call := _call_of(kind)) is types.FunctionType:
            function = call
        else:
            break
    return function


def _call_of(kind: type) -> Any:
    return next((vars(base)["__call__"] for base in kind.__mro__ if "__call__" in vars(base)), None)


def _home_of(function: Any) -> dict[str, Any] | None:
    """The globals of the module that defines the function. A library's callable object counts by its own data."""
    while issubclass(type(function), functools.partial):
        function = function.func
    inner = inner_function(function)
    is_defined = type(function) is types.FunctionType and type(inner) is types.FunctionType
    return inner.__globals__ if is_defined else None
