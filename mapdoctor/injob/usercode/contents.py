"""What is inside one object, as values for the walk to go on with. An object that does not show it is `Opaque`."""

import collections
import contextvars
import ctypes
import enum
import functools
import gc
import io
import itertools
import mmap
import os
import re
import struct
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from mapdoctor.injob.usercode import code, known

ATOMS = frozenset({str, bytes, int, float, complex, bool, type(None)})
LOCKS = frozenset({type(threading.Lock()), type(threading.RLock())})
CACHED_FUNCTION: type = type(functools.lru_cache(len))
_POINTER = struct.calcsize("P")
_DESCRIPTORS = (
    types.MemberDescriptorType,
    types.GetSetDescriptorType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
)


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


def attributes_of(value: Any) -> dict[str, Any]:
    """Read directly, because a class's own way to pickle may leave out the very state that we look for."""
    try:
        found = dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        found = {}
    for slot in _slots_of(type(value)):
        try:
            found[slot.__name__] = slot.__get__(value)
        except AttributeError:  # not set yet
            continue
    return found


def _slots_of(kind: type) -> list[Any]:
    declaring = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [each for members in declaring for each in members.values() if type(each) is types.MemberDescriptorType]


def has_only_attributes(kind: type, base: type = object) -> bool:
    """Whether an object's memory has room for nothing but its attributes and what `base` holds."""
    extras = len(_slots_of(kind))
    extras += bool(kind.__dictoffset__ and not base.__dictoffset__ and not _is_managed(kind))
    extras += kind.__weakrefoffset__ > 0 >= base.__weakrefoffset__
    return kind.__basicsize__ <= base.__basicsize__ + _POINTER * extras and kind.__itemsize__ == base.__itemsize__


def _is_managed(kind: type) -> bool:
    """From Python 3.11, an object's dict may lie outside its own memory."""
    return sys.version_info >= (3, 11) and bool(kind.__flags__ & 1 << 4)


Reader = Callable[[Any, bool], Any]


def reader_for(kind: type) -> Reader:
    """A reader takes an object and `portable`, and returns all of its data apart from its class.

    With `portable` the data is to be compared with another run's, so it has to say which object this is, and leave
    out what only describes this process.
    """
    for base in kind.__mro__:
        if reader := _BY_TYPE.get(base) or _BY_NAME.get(f"{base.__module__}.{base.__qualname__}"):
            return reader
    package = str(kind.__module__).partition(".")[0]
    if package in ("typing", "typing_extensions") or issubclass(
        kind, (*_DESCRIPTORS, types.GenericAlias, types.UnionType)
    ):
        return lambda value, portable: re.sub(r" at 0x\w+", "", repr(value))
    if package in known.COMPLETE_PICKLES:
        return _pickled
    for base, read in _BUILT_IN.items():
        if issubclass(kind, base) and has_only_attributes(kind, base):
            return functools.partial(_built_in, read)
    return _native


def reads_attributes(reader: Reader | None) -> bool:
    """Whether a reader takes in all of an object's attributes, whoever set them."""
    return isinstance(reader, functools.partial) or reader in (_native, _array, _tensor)


def is_native_member(value: Any) -> bool:
    """A method or a field that native code, or `__slots__`, has put into a class."""
    kind = type(value)
    is_function = kind.__name__ in ("instancemethod", "cython_function_or_method", "fused_cython_function")
    return is_function or issubclass(kind, _DESCRIPTORS) or kind.__name__ in ("_tuplegetter", "PyCapsule")


def _built_in(read: Callable[[Any], Any], value: Any, portable: bool) -> Any:
    return read(value), _sorted_attributes(value)


def _sorted_attributes(value: Any) -> Any:
    attributes = attributes_of(value)
    names = sorted(attributes, key=str)
    return tuple(names), tuple(attributes[name] for name in names)


def _mapping(base: Any, value: Any) -> Any:
    return Items(base.__len__(value), base.keys(value)), Items(base.__len__(value), base.values(value))


def _sequence(base: Any, value: Any) -> Items:
    return Items(base.__len__(value), base.__iter__(value), ordered=base not in (set, frozenset))


# A class comes before its bases. They are read with the base's own methods, which a subclass may have replaced.
_BUILT_IN: dict[type, Callable[[Any], Any]] = {
    collections.OrderedDict: functools.partial(_mapping, collections.OrderedDict),
    collections.defaultdict: lambda value: (value.default_factory, _mapping(dict, value)),
    dict: functools.partial(_mapping, dict),
    collections.deque: lambda value: (value.maxlen, _sequence(collections.deque, value)),
    **{base: functools.partial(_sequence, base) for base in (list, tuple, set, frozenset)},
    **{base: base.__getnewargs__ for base in (str, bytes, int, float)},
    bytearray: Memory,
    types.SimpleNamespace: lambda value: None,
    object: lambda value: None,
}


def _native(value: Any, portable: bool) -> Any:
    """An object that keeps data in C counts by its pickle, unless Python code stands between that and us."""
    kind = type(value)
    package = str(kind.__module__).partition(".")[0]
    if package not in sys.stdlib_module_names and package not in known.TRUSTED_PACKAGES:
        hooks = (getattr(kind, name, None) for name in ("__reduce_ex__", "__reduce__", "__getstate__"))
        if any(isinstance(hook, types.FunctionType) for hook in hooks):
            raise _opaque(value)
    return _pickled(value, portable), _sorted_attributes(value)


def _pickled(value: Any, portable: bool) -> Any:
    kind = type(value)
    try:
        reduced = value.__reduce_ex__(5) if kind.__module__ != "itertools" else None  # theirs warn, or raise
    except Exception:
        raise _opaque(value) from None
    if isinstance(reduced, tuple):
        return (*reduced[:3], *(each and tuple(each) for each in reduced[3:5]))
    if reduced and (callable(value) or str(kind.__module__).partition(".")[0] in ("builtins", "torch", "pandas")):
        return reduced  # the name of a native function or a constant
    raise _opaque(value)


def _opaque(value: Any) -> Opaque:
    kind = type(value)
    name = kind.__name__ if kind.__module__ == "builtins" else f"{kind.__module__.lstrip('_')}.{kind.__name__}"
    return Opaque(f"{'an' if name[0].lower() in 'aeiou' else 'a'} {name}")


def _elsewhere(value: Any, portable: bool) -> Any:
    """A handle on data that is kept in another process, or in native code that its pickle does not show."""
    raise _opaque(value)


def _native_function(value: Any, portable: bool) -> Any:
    if value is hash and portable:
        return hash("mapdoctor")  # differs between runs unless PYTHONHASHSEED is set, and then so may the results
    owner = getattr(value, "__self__", None)
    is_capsule = type(owner).__name__ == "PyCapsule" or type(owner).__module__ == "pybind11_builtins"
    is_module = issubclass(type(owner), types.ModuleType)
    return value.__qualname__, getattr(value, "__module__", None), None if is_capsule or is_module else owner


def _cached_function(value: Any, portable: bool) -> Any:
    """A cache of constants is only a memo. A cached set or model is a variable in disguise."""
    held = [each for each in gc.get_referents(value) if each is not vars(value) and each is not value.__wrapped__]
    tables = [each for each in held if type(each) is dict]
    is_bounded = value.cache_parameters()["maxsize"] is not None
    # A bounded cache lists each key and result by itself, and its table comes last.
    entries = [each for each in held if not is_bounded or each is not tables[-1]] if tables else held
    if tables and not is_bounded:
        entries = [part for entry in tables[0].items() for part in entry]
    return value.__wrapped__, tuple(each for each in entries if not _is_constant(each))


def _is_constant(value: Any) -> bool:
    kind = type(value)
    if (issubclass(kind, tuple | frozenset) and not attributes_of(value)) or kind.__name__ == "_HashedSeq":
        return all(map(_is_constant, value))
    if issubclass(kind, type):
        return "<locals>" not in value.__qualname__  # only the cache may hold a class that was made in a function
    return kind in ATOMS or kind in (object, re.Pattern) or issubclass(kind, enum.Enum)


def _context_variable(value: Any, portable: bool) -> Any:
    try:
        return value.name, value.get()  # which may be its default
    except LookupError:
        return value.name


def _view(value: Any, portable: bool) -> Any:
    return value.obj, value.format, value.shape, Memory(value if value.c_contiguous else value.tobytes())


def _file(value: Any, portable: bool) -> Any:
    if isinstance(value, io.StringIO | io.BytesIO):
        return value.closed or (value.getvalue(), value.tell(), _sorted_attributes(value))
    if type(value).__module__ != "_io":  # written in Python, like a notebook's stdout or a gzip file
        return None if value in (sys.stdout, sys.stderr) else _sorted_attributes(value)
    if value.closed or not value.readable():
        return None
    try:
        return value.tell(), _identity(value.fileno()) if portable else None
    except OSError:  # a pipe, or in the middle of an iteration
        raise Opaque("a file that is being read") from None


def _identity(file: int | str) -> tuple[int, int]:
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns


def _array(value: Any, portable: bool) -> Any:
    base = value
    while (outer := getattr(base, "base", None)) is not None:
        base = outer
    layout = (str(value.dtype), value.shape)
    if isinstance(base, mmap.mmap):
        if value.flags.writeable:
            raise Opaque("an array in a file that can be written")
        if file := getattr(value, "filename", None):  # reading all of it could take hours
            place = value.ctypes.data - sys.modules["numpy"].frombuffer(base, "u1").ctypes.data
            return layout, value.strides, value.offset, place, _identity(file)
    plain = value.view(sys.modules["numpy"].ndarray)
    attributes = _sorted_attributes(value)
    if value.dtype.hasobject or not plain.nbytes:
        return layout, attributes, Items(plain.size, plain.flat)
    if not (plain.flags.c_contiguous or plain.flags.f_contiguous):
        unrepeated = plain[tuple(slice(None if stride else 1) for stride in plain.strides)]
        return layout, attributes, unrepeated.shape, Memory(unrepeated, is_scattered=True)
    flat = plain.ravel("K").view("u1")
    return layout, attributes, plain.flags.c_contiguous, Memory(flat, flat.ctypes.data)


def _tensor(value: Any, portable: bool) -> Any:
    """Its bytes are read without a torch operation, which could hang in a forked worker."""
    try:
        layout = (str(value.dtype), tuple(value.shape), value.stride(), value.storage_offset(), value.requires_grad)
        storage = value.untyped_storage()
        in_place = storage.device.type == "cpu"
        storage = storage if in_place else storage.cpu()
        memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()) if storage.nbytes() else b""
        gradient = value.grad if value.is_leaf else None
    except Exception:
        raise Opaque("a tensor whose memory cannot be read") from None
    data = Memory(memory, storage.data_ptr()) if in_place else Memory(bytes(memory))
    return layout, data, gradient, _sorted_attributes(value)


def _tokenizer(value: Any, portable: bool) -> Any:
    """Each call sets the truncation and padding that it needs, and fills caches. So those do not count."""
    attributes = attributes_of(value)
    settings = sorted((name, each) for name, each in attributes.items() if each is not None and type(each) in ATOMS)
    backend = attributes.get("_tokenizer")
    if "tokenizers.Tokenizer" in known.lineage(type(backend)):
        vocabulary = _backend_parts(backend, portable)
    else:
        vocabulary = frozenset(value.get_vocab().items()) if portable else len(value.added_tokens_decoder)
    return settings, str(value.special_tokens_map), attributes.get("chat_template"), vocabulary


def _backend_parts(backend: Any, portable: bool) -> Any:
    steps = (backend.normalizer, backend.pre_tokenizer, backend.post_processor, backend.decoder)
    added = sorted((number, token.content) for number, token in backend.get_added_tokens_decoder().items())
    try:
        model = backend.model.__getstate__() if portable else getattr(backend.model, "dropout", None)
        return [step and step.__getstate__() for step in steps], added, model
    except Exception:
        raise Opaque("a tokenizer with a step that is written in Python") from None


def _tiktoken(value: Any, portable: bool) -> Any:
    return value.name, value._pat_str, value._special_tokens, portable and value._mergeable_ranks


def _sentencepiece(value: Any, portable: bool) -> Any:
    options = sorted((name, each) for name, each in attributes_of(value).items() if type(each) in ATOMS)
    return options, value.serialized_model_proto()


def _pipeline(value: Any, portable: bool) -> Any:
    return sorted((name, each) for name, each in attributes_of(value).items() if name != "call_count")


def _dataset(value: Any, portable: bool) -> Any:
    return value._fingerprint, value._format_type, value._format_kwargs, value._format_columns, value._indexes


_BY_TYPE: dict[type, Reader] = {
    types.BuiltinFunctionType: _native_function,
    types.MethodWrapperType: _native_function,
    types.MethodType: lambda value, portable: (value.__func__, value.__self__),
    types.CodeType: lambda value, portable: code.digest_of(value),
    types.MappingProxyType: lambda value, portable: gc.get_referents(value)[0],
    **dict.fromkeys((staticmethod, classmethod), lambda value, portable: value.__func__),
    **dict.fromkeys(LOCKS, lambda value, portable: not portable and repr(value).startswith("<locked")),
    property: lambda value, portable: (value.fget, value.fset, value.fdel),
    CACHED_FUNCTION: _cached_function,
    re.Pattern: lambda value, portable: (value.pattern, value.flags),
    struct.Struct: lambda value, portable: value.format,
    itertools.count: lambda value, portable: repr(value),
    memoryview: _view,
    weakref.ref: lambda value, portable: value(),
    threading.Condition: lambda value, portable: value._lock,  # not its waiters, which belong to this process
    threading.local: lambda value, portable: dict(value.__dict__),
    contextvars.ContextVar: _context_variable,
    type(functools.cmp_to_key(max)): lambda value, portable: tuple(gc.get_referents(value)),
    mmap.mmap: _elsewhere,
}
_BY_NAME: dict[str, Reader] = {
    "_io._IOBase": _file,
    "_ctypes._CData": _elsewhere,
    "pickle.PickleBuffer": lambda value, portable: Memory(value.raw()),
    "os._Environ": lambda value, portable: None,  # see `settings` and `inputs`
    "multiprocess.managers.BaseProxy": _elsewhere,
    "multiprocessing.managers.BaseProxy": _elsewhere,
    "numpy.ndarray": _array,
    "numpy.ufunc": lambda value, portable: (value.__name__, [x for x in gc.get_referents(value) if callable(x)]),
    "torch.Tensor": _tensor,
    "datasets.arrow_dataset.Dataset": _dataset,
    "transformers.pipelines.base.Pipeline": _pipeline,
    "numba.core.dispatcher.Dispatcher": lambda value, portable: value.py_func,
    "tiktoken.core.Encoding": _tiktoken,
    "sentencepiece.SentencePieceProcessor": _sentencepiece,
    "_regex.Pattern": lambda value, portable: (value.pattern, value.flags),
    "transformers.tokenization_utils_base.PreTrainedTokenizerBase": _tokenizer,
    "tokenizers.Tokenizer": lambda value, portable: (value.truncation, value.padding, _backend_parts(value, portable)),
}
