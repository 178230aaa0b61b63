"""The key under which a checkpoint may be used again.

A fingerprint names an imported function without looking inside, so the key also covers the user's code and settings.
"""

import contextlib
import datetime
import enum
import functools
import numbers
import re
import sys
import types
from pathlib import PurePath
from typing import Any

import numpy as np
import xxhash

from mapdoctor.injob.engine import stock
from mapdoctor.injob.engine.reach import Reach, codes_in, is_inert, is_users_class, user_modules
from mapdoctor.injob.probe.operations import Operation

_MOST_ITEMS = 10_000
_DEEPEST = 6
_LARGEST_ARRAY = 1 << 28
_CONTAINERS = dict | list | tuple | set | frozenset
_VALUES = (str, bytes, numbers.Number, type(None), range, enum.Enum, PurePath, datetime.date, datetime.timedelta)


def key(operation: Operation, job: stock.Job) -> str | None:
    """None if the function cannot be examined."""
    try:
        reach = Reach(stock.user_objects(job))
        values = [(variable.label, _stable(variable.value, [_MOST_ITEMS])) for variable in reach.variables]
    except Exception:
        return None
    # The code as it runs, since a file may have been edited after it was imported.
    running = [_code(each) for code in reach.codes for each in codes_in(code)]
    facts = (sys.version, stock.identity(job, operation.dataset), operation.options.assume_stateless)
    digest = xxhash.xxh3_128(ascii((facts, sorted(running), sorted(values))).encode())
    for file in sorted({str(getattr(module, "__file__", "")) for module in user_modules().values()}):
        with contextlib.suppress(OSError, ValueError), open(file, "rb") as source:
            digest.update(source.read())
    return str(digest.hexdigest())


def _code(code: types.CodeType) -> str:
    return ascii((code.co_code, code.co_names, _stable(code.co_consts, [_MOST_ITEMS])))


def _stable(value: Any, budget: list[int], depth: int = 0) -> str:
    """A form that is the same in every process. A large container counts by its length alone."""
    name = type(value).__name__
    if isinstance(value, _VALUES):
        return ascii(value)
    if isinstance(value, re.Pattern):
        return ascii((value.pattern, value.flags))
    if isinstance(value, np.ndarray) and not value.dtype.hasobject and value.nbytes < _LARGEST_ARRAY:
        return f"{value.dtype}{value.shape}{xxhash.xxh3_64_hexdigest(value.tobytes())}"
    if isinstance(value, functools.partial):
        value = [value.args, value.keywords]
    elif is_users_class(type(value)) or name in ("Namespace", "SimpleNamespace"):
        value = getattr(value, "__dict__", None)
    elif not isinstance(value, _CONTAINERS | types.ModuleType | type) and not is_inert(type(value)):
        # Of a library's object, such as a tokenizer or a configuration, the plain public settings.
        settings = getattr(value, "__dict__", {}).items()
        value = {key: each for key, each in settings if isinstance(each, _VALUES) and not str(key).startswith("_")}
    if not isinstance(value, _CONTAINERS) or depth > _DEEPEST:
        return name
    if len(value) > budget[0]:
        return f"{name} of {len(value)}"
    budget[0] -= len(value)
    if isinstance(value, set | frozenset):
        return name + str(sorted(_stable(each, [_DEEPEST], depth + 1) for each in value))
    items = sorted(value.items(), key=lambda item: _stable(item[0], [_DEEPEST])) if isinstance(value, dict) else value
    return f"{name}({','.join(_stable(each, budget, depth + 1) for each in items)})"
