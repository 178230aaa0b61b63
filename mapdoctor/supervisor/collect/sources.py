"""The source text that frames point at. Only that much is recorded, and likely secrets in it are masked."""

import ast
import contextlib
import re
import textwrap
import tokenize
from collections.abc import Iterable, Iterator

from mapdoctor.record.observations import SourceFunction, SourceLine
from mapdoctor.record.roles import is_user_file
from mapdoctor.wire import debug
from mapdoctor.wire.frames import Frame

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_LONGEST_FUNCTION = 200
_LONGEST_LINE = 300
_LARGEST_FILE = 2_000_000
_SECRET_NAME = r"(?:\w*(?:secret|passw|credential|api_?key|access_?key|private_?key|authoriz)\w*|\w*(?:auth|hf|api|access)_token|token)"  # noqa: E501
_SECRETS = [
    re.compile(rf"""(?i)(\b{_SECRET_NAME}["']?\]?\s*(?::\s*\w+\s*)?[=:,]\s*[rb]?["'])[^"']{{6,}}"""),
    re.compile(r"(\b)(?:hf_[A-Za-z0-9]{16,}|sk-[\w-]{16,}|gh[pousr]_\w{16,}|AKIA[A-Z0-9]{16})"),
    re.compile(r"(://[^/\s:@]+:)[^/\s@{]+(?=@)"),
    re.compile(r"(Bearer )[\w.=-]{8,}"),
]


def masked(text: str) -> str:
    text = text[:2000]
    for pattern in _SECRETS:
        text = pattern.sub(r"\1***", text)
    return text


class _File:
    def __init__(self, text: str) -> None:
        self.lines = text.split("\n")
        self._text = text
        self._tree: ast.AST | None = None

    def nodes_around(self, line: int) -> list[ast.stmt]:
        """The statements that hold the line, outermost first."""
        if self._tree is None:
            try:
                self._tree = ast.parse(self._text)
            except (SyntaxError, ValueError, RecursionError):
                self._tree = ast.Module([], [])
        around: list[ast.stmt] = []
        node: ast.AST | None = self._tree
        while node := next((each for each in _statements(node) if _first_line(each) <= line <= _last(each)), None):
            around.append(node)
        return around

    def text_of(self, start: int, stop: int) -> str:
        return masked(textwrap.dedent("\n".join(self.lines[start - 1 : min(stop, start + 12)])))

    def head_of(self, node: ast.stmt) -> str:
        """A simple statement, or a block's opening lines."""
        first = next(_statements(node), None)
        return self.text_of(node.lineno, max(node.lineno, _first_line(first) - 1) if first else _last(node))


def _statements(node: ast.AST | None) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(node) if node else ():
        if isinstance(child, ast.stmt):
            yield child
        elif isinstance(child, ast.ExceptHandler | ast.match_case):
            yield from child.body


def _first_line(node: ast.stmt) -> int:
    return min([node.lineno, *(decorator.lineno for decorator in getattr(node, "decorator_list", []))])


def _last(node: ast.stmt) -> int:
    return node.end_lineno or node.lineno


def _held(blocks: list[ast.stmt], scope: ast.AST | None, line: int) -> list[str]:
    """The `with` blocks around a line, and what was acquired before it and not released."""
    held = [
        ast.unparse(item.context_expr)
        for block in blocks
        if isinstance(block, ast.With | ast.AsyncWith) and line >= block.body[0].lineno
        for item in block.items
    ]
    calls = [
        (node.lineno, node.func.attr, ast.unparse(node.func.value))
        for node in (ast.walk(scope) if scope else ())
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.lineno < line
        if node.func.attr in ("acquire", "release")
    ]
    last_call = {receiver: method for _, method, receiver in sorted(calls)}
    held += [receiver for receiver, method in last_call.items() if method == "acquire"]
    return [name for name in held if re.fullmatch(r"[\w.]+(\(\)|\[\w+\])?", name)]


class Sources:
    def __init__(self) -> None:
        self._files: dict[str, _File] = {}
        self._done: set[tuple[object, ...]] = set()

    def add_cell(self, file: str, text: str) -> None:
        self._files[file] = _File(text)

    def _file(self, path: str) -> _File:
        """Read once, at first mention, so that later edits do not shift its lines."""
        if path not in self._files:
            text = ""
            # Cython sources and frozen modules have no file, which is not worth a line in the log.
            unreadable = debug.ignoring("reading a source file", OSError, SyntaxError, ValueError)
            with unreadable, contextlib.suppress(FileNotFoundError), tokenize.open(path) as file:
                text = file.read(_LARGEST_FILE)
            self._files[path] = _File(text)
        return self._files[path]

    def describe(self, frames: Iterable[Frame], functions: bool = True) -> Iterator[SourceLine | SourceFunction]:
        """What has not been described before."""
        for path, line, _ in frames:
            if (path, line, functions) in self._done or not 0 < line <= len((file := self._file(path)).lines):
                continue
            self._done.add((path, line, functions))
            around = file.nodes_around(line)
            scopes = [index for index, node in enumerate(around) if isinstance(node, _FUNCTIONS)]
            function = around[scopes[-1]] if scopes else None
            blocks = around[scopes[-1] + 1 :] if scopes else around
            text = masked(file.lines[line - 1])[:_LONGEST_LINE]
            statement = file.head_of(around[-1]) if around else ""
            within = [file.head_of(block)[:_LONGEST_LINE] for block in blocks[:-1]]
            holds = _held(blocks, function or next(iter(around), None), line)
            yield SourceLine(path, line, text, statement if "\n" in statement else "", within, holds)
            if functions and function and is_user_file(path) and (path, function.lineno) not in self._done:
                self._done.add((path, function.lineno))
                start = _first_line(function)
                lines = file.lines[start - 1 : min(_last(function), start + _LONGEST_FUNCTION)]
                yield SourceFunction(path, start, [masked(each)[:_LONGEST_LINE] for each in lines])
