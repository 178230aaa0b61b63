"""Settings of libraries that the job changed as it ran. A new process would silently have their defaults."""

import ast
import contextlib
import dis
import functools
import logging
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from mapdoctor.injob.engine.forkserver import modes
from mapdoctor.injob.engine.forkserver.sources import dotted, is_stored, sources_of
from mapdoctor.injob.engine.reach import user_modules

_SETTER = re.compile(r"_?(set|enable|disable|use|configure|register|allow)(_|$|[A-Z])")
MUTATORS = {"update", "append", "extend", "insert", "add", "pop", "remove", "discard", "clear", "setdefault"}
_NOT_CARRIED = (("os", "environ"), ("sys",), ("logging",), ("warnings",), ("mapdoctor",), ("multiprocess",))
_ATOMS = (str, bytes, int, float, bool, type(None))


class Change(NamedTuple):
    """An attribute of a library that the user's source assigns, alters in place, or has a setter assign."""

    module: str
    path: tuple[str, ...]
    in_place: bool

    @property
    def label(self) -> str:
        return f"the setting `{'.'.join((self.module, *self.path))}`"

    def value(self) -> Any:
        owner = functools.reduce(getattr, self.path[:-1], sys.modules[self.module])
        raw = vars(owner).get(self.path[-1]) if isinstance(owner, type) else None  # a staticmethod stays one
        value = raw or getattr(owner, self.path[-1])
        return next(kind(value) for kind in (dict, list, set) if isinstance(value, kind)) if self.in_place else value

    def apply(self, value: Any) -> None:
        owner = functools.reduce(getattr, self.path[:-1], sys.modules[self.module])
        if not self.in_place:
            setattr(owner, self.path[-1], value)
        elif isinstance(target := getattr(owner, self.path[-1]), list):
            target[:] = value
        else:
            target.clear()
            target.update(value)


def changes() -> dict[Change, Any]:
    found = {}
    for change, is_call in _in_source():
        with contextlib.suppress(Exception):  # the statement has not run, or its target is of another kind
            found.update({each: each.value() for each in (_set_by(change) if is_call else [change])})
    return found


def setters_not_followed() -> Iterator[Change]:
    for change, is_call in _in_source():
        with contextlib.suppress(AttributeError):
            if is_call and not modes.COVERED.search(change.path[-1].lower()) and not any(_set_by(change)):
                yield change


def _in_source() -> Iterator[tuple[Change, bool]]:
    users = user_modules()
    for module in users.values():
        trees = [source.tree for source in sources_of(vars(module))]
        aliases = {name: path for tree in trees for name, path in _facts(tree)[0]}
        for path, how in (fact for tree in trees for fact in _facts(tree)[1] if fact[0][0] in aliases):
            path = aliases[path[0]] + path[1:]
            cut = next((n for n in range(len(path) - 1, 0, -1) if ".".join(path[:n]) in sys.modules), 0)
            if cut and ".".join(path[:cut]) not in users and not any(path[: len(x)] == x for x in _NOT_CARRIED):
                yield Change(".".join(path[:cut]), path[cut:], how == "altered"), how == "called"


@functools.lru_cache(maxsize=1024)
def _facts(tree: ast.Module) -> tuple[list[tuple[str, tuple[str, ...]]], list[tuple[tuple[str, ...], str]]]:
    """The imported names with their full paths, and the paths that are assigned, altered or called as setters."""
    aliases, touched = [], []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for each in node.names:
                path = tuple(each.name.split("."))
                aliases.append((each.asname, path) if each.asname else (path[0], path[:1]))
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            aliases += [(each.asname or each.name, (*node.module.split("."), each.name)) for each in node.names]
        elif isinstance(node, ast.Attribute) and is_stored(node):
            touched.append((dotted(node), "assigned"))
        elif isinstance(node, ast.Subscript) and is_stored(node):
            while isinstance(node, ast.Subscript):
                node = node.value
            touched.append((dotted(node), "altered"))
        elif isinstance(node, ast.Call) and (path := dotted(node.func)):
            if path[-1] in MUTATORS:
                touched.append((path[:-1], "altered"))
            elif _SETTER.match(path[-1]):
                touched.append((path, "called"))
    return aliases, [each for each in touched if each[0]]


def _set_by(call: Change) -> Iterator[Change]:
    setter = call.value()
    if isinstance(setter, types.FunctionType):
        module = setter.__globals__["__name__"]
        for instruction in dis.get_instructions(setter):
            value = setter.__globals__.get(instruction.argval) if instruction.opname.endswith("_GLOBAL") else object
            if instruction.opname == "STORE_GLOBAL" or (type(value) in (dict, list, set) and _is_plain(value)):
                yield Change(module, (instruction.argval,), instruction.opname != "STORE_GLOBAL")


def _is_plain(value: Any) -> bool:
    if type(value) in (dict, list, set, tuple):
        return all(map(_is_plain, value.items() if type(value) is dict else value))
    return type(value) in _ATOMS


def logging_setup(note: Callable[[str], None]) -> dict[str, Any]:
    loggers = {"": logging.root} | logging.root.manager.loggerDict
    setup = {}
    for name, logger in loggers.items():
        if isinstance(logger, logging.Logger) and (logger.level or logger.handlers or logger.disabled):
            handlers = [found for each in logger.handlers if (found := _handler(each, note))]
            setup[name] = (logger.level, logger.propagate, logger.disabled, handlers)
    return {"loggers": setup, "disabled": logging.root.manager.disable}


def _handler(handler: logging.Handler, note: Callable[[str], None]) -> Any:
    stream = getattr(handler, "stream", None)
    target = next((name for name in ("stdout", "stderr") if stream is getattr(sys, name)), None)
    target = getattr(handler, "baseFilename", target)
    if target is None:
        if not isinstance(handler, logging.NullHandler):
            note(f"the logging handler {type(handler).__name__} was left behind")
        return None
    formatter = handler.formatter
    return target, handler.level, formatter if type(formatter) is logging.Formatter else None


def apply_logging(setup: dict[str, Any]) -> None:
    logging.disable(setup["disabled"])
    for name, (level, propagate, disabled, handlers) in setup["loggers"].items():
        logger = logging.getLogger(name)
        logger.setLevel(level)
        logger.propagate, logger.disabled = propagate, disabled
        if handlers:
            logger.handlers.clear()
        for target, handler_level, formatter in handlers:
            is_stream = target in ("stdout", "stderr")
            handler = (
                logging.StreamHandler(getattr(sys, target)) if is_stream else logging.FileHandler(target, delay=True)
            )
            handler.setLevel(handler_level)
            handler.setFormatter(formatter)
            logger.addHandler(handler)
