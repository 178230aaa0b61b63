"""Settings that live in C or in one thread's view, where no look at the source finds their values."""

import contextlib
import functools
import re
import sys
import warnings
from collections.abc import Callable
from typing import Any

from mapdoctor.injob.probe.imports import when_imported

Accessors = tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]
# The setters behind the table below, and those that change no result.
COVERED = re.compile(
    r"seed|rng|state|thread|cpu_count|print|option|err$|grad|precision|default_dtype|deterministic"
    r"|verbos|log|progress|warn|handler|propagation|format$|start_method|sharing|^use$"
)
_entered = contextlib.ExitStack()


def _pair(getter: str, setter: str) -> Accessors:
    return lambda module: getattr(module, getter)(), lambda module, value: getattr(module, setter)(value)


def _set_thread_pools(module: Any, limits: dict[str, int]) -> None:
    module.threadpool_limits(limits)


def _plain_filters(module: Any) -> list[Any]:
    return [each for each in module.filters if each[2].__module__ == "builtins"]


def _set_filters(module: Any, filters: list[Any]) -> None:
    others = [each for each in module.filters if each[2].__module__ != "builtins"]
    warnings.resetwarnings()
    module.filters += [*others, *filters]


def _torch_modes(torch: Any) -> tuple[bool, str | None]:
    autocast = str(torch.get_autocast_dtype("cpu"))[6:] if torch.is_autocast_enabled("cpu") else None
    return torch.is_inference_mode_enabled(), autocast


def _enter_torch_modes(torch: Any, modes: tuple[bool, str | None]) -> None:
    """The map was called inside these blocks, so the worker never leaves them."""
    if modes[0]:
        _entered.enter_context(torch.inference_mode())
    if modes[1]:
        _entered.enter_context(torch.autocast("cpu", getattr(torch, modes[1])))


def _pandas_options(pandas: Any) -> dict[str, Any]:
    config = pandas._config.config
    options = config._registered_options.items()
    values = {name: config._get_root(name)[0][config._get_root(name)[1]] for name, _ in options}  # without warnings
    return {name: values[name] for name, option in options if values[name] != option.defval}


def _set_pandas_options(pandas: Any, options: dict[str, Any]) -> None:
    for name, value in options.items():
        pandas.set_option(name, value)


_KNOWN: list[tuple[str, Accessors]] = [
    ("sys", (lambda module: module.argv, lambda module, value: setattr(module, "argv", value))),
    ("sys", _pair("getrecursionlimit", "setrecursionlimit")),
    ("socket", _pair("getdefaulttimeout", "setdefaulttimeout")),
    ("csv", _pair("field_size_limit", "field_size_limit")),
    ("decimal", _pair("getcontext", "setcontext")),
    (
        "locale",
        (lambda module: module.setlocale(module.LC_ALL), lambda module, to: module.setlocale(module.LC_ALL, to)),
    ),
    ("warnings", (_plain_filters, _set_filters)),
    ("numpy", (lambda module: module.geterr(), lambda module, value: module.seterr(**value))),
    ("numpy", (lambda module: module.get_printoptions(), lambda module, value: module.set_printoptions(**value))),
    ("pyarrow", _pair("cpu_count", "set_cpu_count")),
    ("torch", _pair("get_num_threads", "set_num_threads")),
    ("torch", _pair("is_grad_enabled", "set_grad_enabled")),
    ("torch", _pair("get_float32_matmul_precision", "set_float32_matmul_precision")),
    ("torch", (lambda m: str(m.get_default_dtype())[6:], lambda m, name: m.set_default_dtype(getattr(m, name)))),
    (
        "torch",
        (
            lambda module: bytearray(module.get_rng_state().numpy()),
            lambda module, state: module.set_rng_state(module.frombuffer(state, dtype=module.uint8)),
        ),
    ),
    ("torch", _pair("are_deterministic_algorithms_enabled", "use_deterministic_algorithms")),
    ("torch", (lambda m: vars(m._tensor_str.PRINT_OPTS), lambda m, to: vars(m._tensor_str.PRINT_OPTS).update(to))),
    ("torch", (_torch_modes, _enter_torch_modes)),
    ("pandas", (_pandas_options, _set_pandas_options)),
    ("numpy.random", (lambda module: module.get_state(legacy=False), lambda module, state: module.set_state(state))),
    ("cv2", _pair("getNumThreads", "setNumThreads")),
    (
        "threadpoolctl",
        (lambda m: {each["prefix"]: each["num_threads"] for each in m.threadpool_info()}, _set_thread_pools),
    ),
]


def read() -> dict[int, Any]:
    found = {}
    for index, (module, (get, _)) in enumerate(_KNOWN):
        with contextlib.suppress(KeyError, AttributeError, TypeError):  # not imported, too old, or the user's own
            found[index] = get(sys.modules[module])
    return found


def apply(values: dict[int, Any]) -> None:
    for index, value in values.items():
        module, (_, put) = _KNOWN[index]
        when_imported(module, functools.partial(_put, put, module, value))


def _put(put: Callable[[Any, Any], Any], module: str, value: Any) -> None:
    put(sys.modules[module], value)
