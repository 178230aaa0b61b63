"""The forms in which a reader hands an object's data to the walk."""

import os
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

ATOMS = frozenset({str, bytes, int, float, complex, bool, type(None)})
Reader = Callable[[Any, bool], Any]


class Opaque(Exception):
    """The argument says what the object is, such as "a sqlite3.Connection"."""


class Items(NamedTuple):
    """A container's items. Their number is known before any is touched."""

    length: int
    values: Iterable[Any]
    ordered: bool = True


class Memory(NamedTuple):
    """Bytes that can be hashed where they lie."""

    buffer: Any
    address: int = 0  # where it is known, so that the same bytes are hashed once
    is_scattered: bool = False  # a NumPy array with gaps, which is copied a little at a time


class Shares(NamedTuple):
    """Says that an array lies in this block of memory. Two arrays in one block differ from two equal copies."""

    block: int


def attributes_of(value: Any) -> dict[str, Any]:
    """Read directly, because a class's own way to pickle may leave out the very state that we look for."""
    try:
        found = dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        found = {}
    for slot in slots_of(type(value)):
        try:
            found[slot.__name__] = slot.__get__(value)
        except AttributeError:  # not set yet
            continue
    return found


def slots_of(kind: type) -> list[Any]:
    declaring = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [each for members in declaring for each in members.values() if type(each) is types.MemberDescriptorType]


def sorted_attributes(value: Any) -> Any:
    attributes = attributes_of(value)
    names = sorted(attributes, key=str)
    return tuple(names), tuple(attributes[name] for name in names)


def file_stamp(file: int | str) -> tuple[int, int]:
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns
