"""Makes an object with a native handle anew, by running again the one statement that made it.

That is faithful only if nothing changed it since. Its Python attributes are carried over, and any statement that may
have changed its native side is an error.
"""

import ast
import copy
import re
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from mapdoctor.injob.engine.forkserver import machinery, sources
from mapdoctor.injob.engine.forkserver.machinery import Unfaithful
from mapdoctor.injob.engine.forkserver.sources import Source, dotted, is_stored
from mapdoctor.injob.engine.reach import Reach, Variable, codes_in
from mapdoctor.wire.errors import MapdoctorError

_NO_DATA = re.compile(r"lock|mutex|^(close|shutdown|stop|join|start|acquire|release|print|register|submit|free)$")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_DEEPEST = 6


class Parts(NamedTuple):
    """What can be carried of an object that cannot be carried whole: by attribute, key or index."""

    carried: dict[Any, Any]
    native: dict[Any, "Parts"]


class Recipe(NamedTuple):
    make: types.FunctionType
    parts: Parts
    place: str


def recipe(variable: Variable, reach: Reach, can_pickle: Callable[[Any], bool]) -> Recipe:
    namespace, name = variable.namespace, variable.name
    what = f"{'a' if machinery.is_native(variable.value) else 'an unpicklable'} {type(variable.value).__name__}"
    if namespace is None or type(variable.value) in (dict, list, tuple, set):
        raise Unfaithful(f"{what}, and only an object in a global variable can be made anew")
    if sources.was_edited(namespace):
        raise Unfaithful(f"{what}, and {namespace['__file__']}, which makes it, was edited since it was loaded")
    found = list(sources.sources_of(namespace))
    top = [(source, each) for source in found for each in _top_level(source.tree.body)]
    making = {ast.dump(each): (source, each) for source, each in top if _target(each) == (name,)}
    if len(making) != 1:
        raise Unfaithful(f"{what} that no single statement at the top of its module makes")
    [(home, first)] = making.values()
    setting = [each for _, each in top if len(_target(each)) > 1 and _target(each)[0] == name]
    if len({_target(each) for each in setting}) < len({ast.dump(each) for each in setting}):
        raise Unfaithful(f"{what} with an attribute that is set more than once")
    replayed = {id(node) for each in (first, *setting) for node in ast.walk(each)}
    replayed |= {id(node) for _, each in top if _target(each) == (name,) for node in ast.walk(each)}
    for source in found:
        for node in _outside_the_map(source, reach):
            if id(node) not in replayed and _may_change(node, name, reach):
                raise Unfaithful(f"{what} that {source.file}:{getattr(node, 'lineno', 0)} may have changed")
    parts = _parts(variable.value, can_pickle, 0)
    return Recipe(_function(name, [first, *setting], home.file, namespace), parts, f"{home.file}:{first.lineno}")


def _top_level(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in body:
        if isinstance(statement, ast.If | ast.Try | ast.With):
            for block in ("body", "orelse", "finalbody"):
                yield from _top_level(getattr(statement, block, []))
        else:
            yield statement


def _target(statement: ast.stmt) -> tuple[str, ...]:
    if isinstance(statement, ast.Assign) and len(statement.targets) == 1:
        return dotted(statement.targets[0])
    return dotted(statement.target) if isinstance(statement, ast.AnnAssign) and statement.value else ()


def _outside_the_map(source: Source, reach: Reach) -> Iterator[ast.AST]:
    """What the mapped function does to the object, it will do to the new one."""
    codes = (each for code in reach.codes for each in codes_in(code))
    reached = {code.co_firstlineno for code in codes if code.co_filename == source.file}
    waiting: list[ast.AST] = [source.tree]
    while waiting:
        yield (node := waiting.pop())
        for child in ast.iter_child_nodes(node):
            first_line = min((each.lineno for each in getattr(child, "decorator_list", ())), default=0)
            if not (isinstance(child, _DEFINITIONS) and (first_line or child.lineno) in reached):
                waiting.append(child)


def _may_change(node: ast.AST, name: str, reach: Reach) -> bool:
    if is_stored(node):
        path = dotted(node.value if isinstance(node, ast.Subscript) else node)
        return path[:1] == (name,) and (len(path) != 2 or isinstance(node, ast.Subscript))  # an attribute is carried
    call = node.value if isinstance(node, ast.Expr) else node
    if not isinstance(call, ast.Call) or not (callee := dotted(call.func)) or _NO_DATA.search(callee[-1]):
        return False
    is_involved = callee[0] == name or any(dotted(argument) == (name,) for argument in call.args)
    # A call whose value is used, of something that the map calls too, is a preview.
    return is_involved and (isinstance(node, ast.Expr) or (len(callee) > 1 and callee[-1] not in reach.names))


def _function(name: str, statements: list[Any], file: str, namespace: dict[str, Any]) -> types.FunctionType:
    module: Any = ast.parse(f"def make_{name}(): return {name}")
    module.body[0].body[:0] = copy.deepcopy(statements)
    code = next(each for each in compile(module, file, "exec").co_consts if isinstance(each, types.CodeType))
    return types.FunctionType(code, namespace)


def _members(value: Any) -> dict[Any, Any]:
    if machinery.is_native(value):
        return {}
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else getattr(value, "__dict__", {})


def _parts(value: Any, can_pickle: Callable[[Any], bool], depth: int) -> Parts:
    if depth > _DEEPEST:
        raise Unfaithful(f"an unpicklable {type(value).__name__} that lies too deep to be made anew")
    parts = Parts({}, {})
    for key, member in _members(value).items():
        if can_pickle(member):
            parts.carried[key] = member
        else:
            parts.native[key] = _parts(member, can_pickle, depth + 1)
    return parts


def remake(make: Callable[[], Any], label: str, kind: str, is_lazy: bool) -> Any:
    """In the worker. `is_lazy` says that the function itself sets the variable where it finds None."""
    value = make()
    if type(value).__name__ != kind and not (value is None and is_lazy):
        raise _differs(label)
    return value


def restore(value: Any, state: tuple[str, Parts]) -> None:
    label, parts = state
    if value is None:
        return
    members = _members(value)
    if any(key not in members for key in parts.native):
        raise _differs(label)
    for key, inner in parts.native.items():
        restore(members[key], (label, inner))
    if isinstance(value, list | tuple):
        if len(value) != len(parts.carried) + len(parts.native):
            raise _differs(label)
        if isinstance(value, list):
            value[:] = (members | parts.carried).values()
    else:
        members.update(parts.carried)


def _differs(label: str) -> MapdoctorError:
    return MapdoctorError(
        f"{label} cannot be carried to the fork server: made anew, it is not what the job holds",
        "make it in one statement at the top of its module, or inside the function on first use",
    )
