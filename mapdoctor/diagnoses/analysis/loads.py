"""Finds a load that every call of the mapped function pays again.

Samples show that the line is hot in separate calls, and what it is doing. The source only rules a line out: it may
load something else for each row, or it may run only now and then.
"""

import ast
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mapdoctor.record.observations import Profile
from mapdoctor.record.roles import user_frames
from mapdoctor.record.run import Operation, Run
from mapdoctor.wire.frames import Frame

_LOADING = re.compile(r"(^|_)(load|loads|open|read|compile|connect|client|pretrained|from_file|get_encoding)(_|$)")
_CONSTRUCTING = ("__init__", "__new__")
_COLLECTING = ("set", "frozenset", "dict")
# These give the same value for the same arguments. Of any other call, that cannot be told.
_PURE = {"open", "Path", "str", "join", "dirname", "abspath", "expanduser", "format", "read", "read_text", "getenv"}
_PURE |= {"read_bytes", "split", "splitlines", "strip", "lower", "enumerate", "zip", "items", "list", "load", "loads"}
_LEAST_BYTES = 20_000  # for each call
_LEAST_BURST_SHARE = 0.1
_FEWEST_BURSTS = 2


class Load(NamedTuple):
    line: Frame
    name: str  # of what the line calls, or "" where it builds a table itself
    share: float  # of the usual samples
    bursts: int
    bytes_per_call: float  # 0 unless the calls read much
    innermost: Frame | None  # the hottest line beneath it


class _Function:
    """Which names of a function may differ from one call to the next."""

    def __init__(self, node: ast.FunctionDef | ast.AsyncFunctionDef, fixed: Sequence[str]) -> None:
        self.node = node
        arguments = [each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)]
        self.varying = set(arguments) - {"self", "cls", *fixed}
        self.varying |= {
            name for each in ast.walk(node) if isinstance(each, ast.Global | ast.Nonlocal) for name in each.names
        }
        known = -1
        while known != len(self.varying):
            known = len(self.varying)
            for each in ast.walk(node):
                self.varying |= self._changed_by(each)

    def _changed_by(self, node: ast.AST) -> set[str]:
        match node:
            case ast.Assign(targets=targets, value=value) if not self.is_fixed(value):
                return {name for target in targets for name in _names(target)}
            case ast.AnnAssign(target=target, value=value) | ast.NamedExpr(target=target, value=value):
                return set() if value is None or self.is_fixed(value) else _names(target)
            case ast.withitem(context_expr=value, optional_vars=ast.expr() as target) if not self.is_fixed(value):
                return _names(target)
            case ast.comprehension(target=target, iter=value) if not self.is_fixed(value):
                return _names(target)
            case ast.AugAssign(target=target) | ast.For(target=target) | ast.AsyncFor(target=target):
                return _names(target)
        return set()

    def is_fixed(self, value: ast.AST) -> bool:
        calls = [each for each in ast.walk(value) if isinstance(each, ast.Call)]
        return self.varying.isdisjoint(_names(value)) and all(_name_of(call) in _PURE for call in calls)

    def has_fixed_inputs(self, call: ast.Call) -> bool:
        return all(self.is_fixed(each) for each in (call.func, *call.args, *call.keywords))

    def expressions_at(self, line: int) -> Iterator[ast.expr]:
        """Those that begin on the line. There are none if a condition decides whether the line runs."""
        for each in ast.walk(self.node):
            if isinstance(each, ast.If | ast.ExceptHandler) and each.lineno < line <= (each.end_lineno or 0):
                return
        yield from (each for each in ast.walk(self.node) if isinstance(each, ast.expr) and each.lineno == line)


def _names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _name_of(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _parsed(run: Run, frame: Frame, fixed: Sequence[str]) -> tuple[_Function, int] | None:
    """The function around the frame, and the frame's line within it."""
    source = run.function_at(frame)
    if source is None:
        return None
    try:
        node = ast.parse(textwrap.dedent("\n".join(source.lines))).body[0]
    except (SyntaxError, ValueError, RecursionError, IndexError):
        return None
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return None
    return _Function(node, fixed), frame.line - source.start + 1


def _load_at(function: _Function, line: int, below: Sequence[Frame], reads_much: bool) -> str | None:
    """The name of the load that a sample shows on this line, if nothing that it is given differs between calls."""
    callees = [frame.function for frame in below if not frame.function.startswith("<")]
    expressions = list(function.expressions_at(line))
    calls = [each for each in expressions if isinstance(each, ast.Call)]
    if not callees:  # Native code has no frame, so any call on the line may be the one that runs.
        if not all(function.has_fixed_inputs(call) for call in calls):
            return None
        if any(isinstance(each, ast.DictComp | ast.SetComp) and function.is_fixed(each) for each in expressions):
            return ""
        names = [_name_of(call) for call in calls]
        return next((name for name in names if name in _COLLECTING or (reads_much and _LOADING.search(name))), None)
    is_constructor = callees[0] in _CONSTRUCTING
    named = [
        call for call in calls if _name_of(call) in callees[:3] or (is_constructor and _name_of(call)[:1].isupper())
    ]
    if not named or not all(function.has_fixed_inputs(call) for call in named):
        return None
    name = _name_of(named[0])
    is_load = is_constructor or _LOADING.search(name) or (reads_much and any(map(_LOADING.search, callees)))
    waits_for_reply = any(frame.file.endswith(("/socket.py", "/ssl.py")) for frame in below[-1:])
    return name if is_load and not (waits_for_reply and not is_constructor and "pretrained" not in name) else None


def _bytes_per_call(bursts: list[Profile]) -> float:
    counted = [burst for burst in bursts if burst.read and burst.calls]
    calls = sum(burst.calls[1] - burst.calls[0] for burst in counted if burst.calls)
    return sum(burst.read for burst in counted) / calls if calls else 0.0


def repeated_load(run: Run, operation: Operation) -> Load | None:
    """The dearest one. A load on first use is in one call only, so it must show in bursts that share no call."""
    by_start = {
        (task, burst.calls[0]): burst for task in operation.tasks for burst in task.routine_bursts if burst.calls
    }
    bursts = list(by_start.values())
    if len(bursts) < _FEWEST_BURSTS:
        return None
    read = _bytes_per_call(bursts)
    reads_much = read >= _LEAST_BYTES
    parsed: dict[Frame, tuple[_Function, int] | None] = {}

    def load_in(stack: list[Frame]) -> tuple[Frame, str] | None:
        for frame in user_frames(stack):
            if frame not in parsed:
                parsed[frame] = _parsed(run, frame, operation.started.fixed_arguments)
            below = stack[stack.index(frame) + 1 :]
            if (found := parsed[frame]) and (name := _load_at(*found, below, reads_much)) is not None:
                return frame, name
        return None

    shares: dict[Frame, list[float]] = defaultdict(lambda: [0.0] * len(bursts))
    hottest: dict[Frame, tuple[float, str, Frame]] = {}
    for number, burst in enumerate(bursts):
        total = sum(seconds for _, seconds in burst.stacks)
        for stack, seconds in burst.stacks:
            if total > 0 and (found := load_in(stack)):
                shares[found[0]][number] += seconds / total
                hottest[found[0]] = max(hottest.get(found[0], (0.0, "", stack[-1])), (seconds, found[1], stack[-1]))
    loads = []
    for line, each in shares.items():
        seen_in = sum(share >= _LEAST_BURST_SHARE for share in each)
        if seen_in >= max(_FEWEST_BURSTS, len(bursts) / 2):
            _, name, innermost = hottest[line]
            beneath = None if innermost == line else innermost
            loads.append(Load(line, name, sum(each) / len(bursts), seen_in, read if reads_much else 0.0, beneath))
    return max(loads, key=lambda load: load.share, default=None)
