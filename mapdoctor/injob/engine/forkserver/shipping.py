"""Carries the user's code and data to a worker of the server.

Libraries are imported there. The user's own modules are not: they arrive as they are in the job's memory, so their
top level never runs twice, and neither an edit on disk nor a setting changed since import can make a difference.
"""

import dis
import enum
import functools
import marshal
import os
import pickle
import sys
import types
import typing
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle
import pyarrow as pa

from mapdoctor.injob.engine import cargo
from mapdoctor.injob.engine.forkserver import machinery, modes, quiescence, remaking, settings
from mapdoctor.injob.engine.forkserver.machinery import Unfaithful
from mapdoctor.injob.engine.reach import Reach, Variable, codes_in, is_users, is_users_class, user_modules
from mapdoctor.injob.probe.imports import when_imported
from mapdoctor.wire.errors import MapdoctorError

_MODULE_ATTRIBUTES = ("__file__", "__package__", "__doc__", "__version__")


class Shipment(NamedTuple):
    load: cargo.Load
    libraries: list[str]  # worth importing once, in the server
    notes: list[str]


class _Globals:
    """Stands for a module's namespace, so that the module and all its functions share one in the worker too."""

    def __init__(self, module: str) -> None:
        self.module = module

    def __reduce__(self) -> Any:
        return _namespace, (self.module,)


def _module(name: str) -> types.ModuleType:
    return sys.modules[name]


def _namespace(name: str) -> dict[str, Any]:
    return vars(sys.modules[name])


def _register(dispatcher: Any, registry: dict[type, Any]) -> None:
    for kind, function in registry.items():
        dispatcher.register(kind, function)


def _reduce_class(kind: type) -> Any:
    make, arguments, state, _, _, set_state = cloudpickle.cloudpickle._dynamic_class_reduce(kind)
    members = kind.__members__.items() if issubclass(kind, enum.Enum) else ()
    attributes = {name: {key: x for key, x in vars(each).items() if not key.endswith("_")} for name, each in members}
    return make, arguments, (set_state, state, attributes), None, None, _restore_class


def _restore_class(kind: Any, state: tuple[Any, Any, dict[str, dict[str, Any]]]) -> None:
    """cloudpickle makes an enum's members without running its __init__."""
    state[0](kind, state[1])
    for name, attributes in state[2].items():
        vars(kind[name]).update(attributes)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: Any, packer: "_Packer") -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._packer = packer
        self.classes: list[Any] = []  # that belong under their names, so that the worker can pickle their objects
        self.globals_ref.update({id(vars(module)): _Globals(name) for name, module in packer.modules.items()})

    def reducer_override(self, value: Any) -> Any:
        packer, kind = self._packer, type(value)
        if id(value) in packer.remade:
            return packer.remade[id(value)]
        if kind is types.FunctionType and value.__globals__ is vars(functools) and hasattr(value, "registry"):
            return functools.singledispatch, (value.__wrapped__,), dict(value.registry), None, None, _register
        if kind is typing.TypeVar and value.__module__ in packer.modules:
            return cloudpickle.cloudpickle._make_typevar, cloudpickle.cloudpickle._decompose_typevar(value)
        if kind is types.FunctionType and (is_users(value.__globals__) or value.__module__ in packer.modules):
            return self._dynamic_function_reduce(value)
        if issubclass(kind, type) and is_users_class(value):
            if vars(sys.modules[value.__module__]).get(value.__name__) is value:
                self.classes.append(value)
            return _reduce_class(value)
        if kind is types.CodeType:  # cloudpickle would drop the file's name, which tracebacks and reports need
            return marshal.loads, (marshal.dumps(value),)
        if kind is types.ModuleType and value in packer.modules.values():
            return _module, (value.__name__,)
        reduced = packer.tables.reduce(value) if kind is pa.Table else machinery.reduce(value, packer.note)
        return super().reducer_override(value) if reduced is NotImplemented else reduced


class _Taster(cloudpickle.Pickler):
    """Tries whether an object pickles, without the code that it refers to."""

    def __init__(self, packer: "_Packer") -> None:
        super().__init__(types.SimpleNamespace(write=lambda data: None), pickle.HIGHEST_PROTOCOL)
        self._packer = packer

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and not is_users_class(value):
            return super().reducer_override(value)
        if (
            isinstance(value, type | types.FunctionType | types.ModuleType | pa.Table)
            or id(value) in self._packer.remade
        ):
            return int, ()
        return machinery.reduce(value, lambda sentence: None)


class _Packer:
    def __init__(self, roots: dict[str, Any], folder: str) -> None:
        self.modules = user_modules()
        self.tables = cargo.Tables(folder)
        self.remade: dict[int, Any] = {}
        self.notes: dict[str, None] = {}
        self._changes = settings.changes()
        self._roots = roots | {change.label: value for change, value in self._changes.items()}
        self.reach = Reach(self._roots)

    def note(self, sentence: str) -> None:
        self.notes[sentence] = None

    def write(self, path: str, load: tuple[Any, Any]) -> None:
        """A series of pickles that share their objects, in the order in which `_unpack` needs them."""
        variables = [each for each in reversed(self.reach.variables) if each.namespace is not None]
        variables = [each for each in variables if each.namespace and each.namespace["__name__"] in self.modules]
        with open(path, "wb") as file:
            pickler = _Pickler(file, self)
            pickler.dump(({name: _outline(module) for name, module in self.modules.items()}, self._versions()))
            pickler.dump(list(self._changes.items()))
            pickler.dump(len(variables))
            for variable in variables:
                namespace = variable.namespace or {}  # another thread may have set it anew since the walk
                pickler.dump((namespace["__name__"], variable.name, namespace.get(variable.name, variable.value)))
            pickler.dump((load, modes.read(), settings.logging_setup(self.note)))
            pickler.dump(pickler.classes)

    def _versions(self) -> dict[str, str]:
        versions = {name: _version(name) for name in {"datasets", *(name.partition(".")[0] for name in self.libraries)}}
        return {name: version for name, version in versions.items() if version}

    @property
    def libraries(self) -> list[str]:
        names = (name for name in self.reach.libraries if name in sys.modules and name not in self.modules)
        return sorted(name for name in names if name.partition(".")[0] not in {*sys.stdlib_module_names, "mapdoctor"})

    def _can_pickle(self, value: Any) -> bool:
        try:
            _Taster(self).dump(value)
        except Unfaithful:
            raise
        except Exception:
            return False
        return True

    def remake_what_does_not_pickle(self) -> None:
        tried: set[int] = set()
        # A variable comes before the objects that hold it, and a global before any other name for the same object.
        while fresh := [each for each in reversed(self.reach.variables) if id(each.value) not in tried]:
            for variable in sorted(fresh, key=lambda each: each.namespace is None):
                try:
                    if id(variable.value) not in tried and not self._can_pickle(variable.value):
                        self._remake(variable)
                except Unfaithful as what:
                    raise _refusal(variable.label, f"it is or holds {what}") from None
                tried.add(id(variable.value))
            self.reach = Reach(self._roots)

    def _remake(self, variable: Variable) -> None:
        recipe = remaking.recipe(variable, self.reach, self._can_pickle)
        is_lazy = self._does("STORE_GLOBAL", variable.name)
        arguments = (recipe.make, variable.label, type(variable.value).__name__, is_lazy)
        state = (variable.label, recipe.parts)
        self.remade[id(variable.value)] = (remaking.remake, arguments, state, None, None, remaking.restore)
        self._roots[f"the statement that makes {variable.label}"] = recipe.make
        self.note(f"{variable.label} was made anew by running {os.path.basename(recipe.place)} again")

    def _does(self, operation: str, name: str) -> bool:
        # A dataclass's own __hash__ only serves sets and dicts.
        own = (code for code in self.reach.codes if code.co_name != "__hash__")
        codes = (each for code in own for each in codes_in(code) if name in each.co_names)
        return any(
            (each.opname, each.argval) == (operation, name) for code in codes for each in dis.get_instructions(code)
        )

    def check_settings(self) -> None:
        libraries = {name.partition(".")[0] for name in self.libraries}
        for setter in settings.setters_not_followed():
            if setter.module.partition(".")[0] in libraries and setter.path[-1] not in self.reach.names:
                raise MapdoctorError(
                    f"{setter.label} cannot be carried to the fork server: mapdoctor cannot tell what that call set",
                    "make that call inside the function too, or remove what makes fork hang",
                )

    def check_hash_seed(self) -> None:
        is_random = os.environ.get("PYTHONHASHSEED", "random") in ("", "random")
        is_shadowed = any(variable.name == "hash" for variable in self.reach.variables)
        if is_random and not is_shadowed and self._does("LOAD_GLOBAL", "hash"):
            raise MapdoctorError(
                "the function calls hash(), which gives other values for text in the fork server than in the job",
                "start the job with PYTHONHASHSEED=0, or use hashlib or zlib.crc32",
            )


def pack(code: Any, jobs: Any, roots: dict[str, Any], folder: str) -> Shipment:
    path = os.path.join(folder, "shipment")
    try:
        quiescence.await_imports()
        packer = _Packer(roots, folder)
        packer.check_hash_seed()
        packer.check_settings()
        with quiescence.locks_taken(packer.reach, packer.note):
            try:
                packer.write(path, (code, jobs))
            except OSError:
                raise
            except Exception:  # only now is it worth trying each variable by itself
                packer.remake_what_does_not_pickle()
                packer.write(path, (code, jobs))
    except (MapdoctorError, OSError):
        raise
    except Exception as error:
        raise _refusal("the function", f"pickling it raised {type(error).__name__}") from error
    return Shipment(functools.partial(_unpack, path), packer.libraries, list(packer.notes))


def _refusal(what: str, why: str) -> MapdoctorError:
    return MapdoctorError(
        f"{what} cannot be carried to the fork server: {why}",
        "make it inside the function on first use, or remove what makes fork hang and pass --start-method fork",
    )


def _version(name: str) -> str | None:
    version = getattr(sys.modules.get(name), "__dict__", {}).get("__version__")
    return str(version) if isinstance(version, str) else None


def _outline(module: types.ModuleType) -> tuple[dict[str, Any], set[str]]:
    namespace = vars(module)
    attributes = {name: namespace[name] for name in _MODULE_ATTRIBUTES if isinstance(namespace.get(name), str)}
    if "__path__" in namespace:
        attributes["__path__"] = list(namespace["__path__"])
    return attributes, {name for name in namespace if not name.startswith("__")}


def _missing(module: str, left_behind: set[str]) -> Callable[[str], Any]:
    def __getattr__(name: str) -> Any:
        if name in left_behind:
            raise MapdoctorError(
                f"`{module}.{name}` was not carried to the fork server, because the function's own code never names it",
                "import the module that needs it before calling map",
            )
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return __getattr__


def _unpack(path: str) -> Any:
    with open(path, "rb") as file:
        load = pickle.Unpickler(file).load
        outlines, versions = load()
        for name, (attributes, names) in outlines.items():
            if name == "__main__" or name not in sys.modules:
                module = sys.modules[name] = types.ModuleType(name)
                vars(module).update(attributes, __getattr__=_missing(name, names))
        for change, value in load():
            when_imported(change.module, functools.partial(change.apply, value))
        for _ in range(load()):
            module_name, name, value = load()
            _namespace(module_name)[name] = value
        loaded, known, logging_setup = load()
        for kind in load():
            _namespace(kind.__module__)[kind.__name__] = kind
    for name, version in versions.items():
        if _version(name) not in (None, version):
            why = f"the job imported version {version}, and {_version(name)} is installed now"
            raise MapdoctorError(f"`{name}` cannot be carried to the fork server: {why}", "restart the job")
    modes.apply(known)
    settings.apply_logging(logging_setup)
    return loaded
