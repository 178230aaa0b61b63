"""The user's source code as syntax trees, from files and from notebook cells."""

import ast
import contextlib
import functools
import linecache
import os
import struct
import tokenize
from collections.abc import Iterator
from typing import Any, NamedTuple

from mapdoctor.injob.probe.libraries import is_user_file


class Source(NamedTuple):
    file: str
    tree: ast.Module


@functools.lru_cache(maxsize=1024)
def _parsed(text: str) -> ast.Module:
    return ast.parse(text)


def sources_of(namespace: dict[str, Any]) -> Iterator[Source]:
    file = namespace.get("__file__")
    if isinstance(file, str):
        with contextlib.suppress(OSError, SyntaxError, ValueError), tokenize.open(file) as source:
            yield Source(file, _parsed(source.read()))
    elif namespace.get("__name__") == "__main__":
        for cell, entry in list(linecache.cache.items()):
            if len(entry) == 4 and entry[1] is None and is_user_file(cell):
                with contextlib.suppress(SyntaxError, ValueError):
                    yield Source(cell, _parsed("".join(entry[2])))


def was_edited(namespace: dict[str, Any]) -> bool:
    """Whether a module's file may no longer be what was imported."""
    import psutil

    try:
        status = os.stat(namespace["__file__"])
    except (KeyError, TypeError, OSError):
        return False
    with contextlib.suppress(KeyError, TypeError, OSError, struct.error), open(namespace["__cached__"], "rb") as cached:
        _, flags, modified, size = struct.unpack("<4I", cached.read(16))
        if not flags:
            return (modified, size) != (int(status.st_mtime) & 0xFFFFFFFF, status.st_size & 0xFFFFFFFF)
    return status.st_mtime > psutil.Process().create_time() + 1  # which is counted from a boot time in whole seconds


def dotted(node: ast.AST) -> tuple[str, ...]:
    """The names in `a.b.c`, or nothing for any other expression."""
    if isinstance(node, ast.Attribute):
        return (*owner, node.attr) if (owner := dotted(node.value)) else ()
    return (node.id,) if isinstance(node, ast.Name) else ()


def is_stored(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
