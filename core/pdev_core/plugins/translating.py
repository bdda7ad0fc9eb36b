"""Kernels on the device's arrays, by one mechanism.

NumPy hands most of its functions over to a `DeviceArray`, but not those that make arrays. So a
kernel runs as a *translation*: the same code, with globals in which `np.zeros` makes an array on
the device, and in which the functions that it calls are translations too. Where the tables have no
entry, NumPy's own Python is translated. Whatever would still reach NumPy's C code with a device's
array raises, in `DeviceArray.__array__`.
"""

from __future__ import annotations

import functools
import inspect
import sys
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from pdev_core.op import Op
from pdev_core.plugins import indexing, numerics, ufuncs  # noqa: F401 (they fill the tables)
from pdev_core.plugins.arranging import MAKERS
from pdev_core.plugins.array import SPARE, TABLE, DeviceArray, api, implements, library_function
from pdev_core.plugins.library import library
from pdev_core.structure import substitute

_PACKAGES = ("numpy", "pdev_core", "pdev_collectives")

# Where kernels suit a CPU's caches or bits.
_IN_PLACE_OF: dict[tuple[str, str], Any] = {
    ("pdev_core.ops.nn.activations", "_BLOCK"): sys.maxsize,
    ("pdev_core.ops.nn.convolution", "_PIECE"): 1 << 24,
    ("pdev_core.ops.nn.activations", "masked"): lambda g, keep: np.where(keep, g, 0),
    ("pdev_core.ops.nn.pooling", "masked"): lambda g, keep: np.where(keep, g, 0),
}


class _EitherArray(type):
    def __instancecheck__(cls, x: Any) -> bool:
        return isinstance(x, (np.ndarray, DeviceArray))


_NDARRAY = _EitherArray("ndarray", (), {})


class _Globals(dict[str, Any]):
    def __init__(self, original: dict[str, Any]) -> None:
        super().__init__({name: x for name, x in original.items() if name.startswith("__")})
        self._original = original

    def __missing__(self, name: str) -> Any:
        special = _IN_PLACE_OF.get((self["__name__"], name))
        self[name] = found = translated(self._original[name]) if special is None else special
        return found


class _Module:
    def __init__(self, module: ModuleType) -> None:
        self.__module = module

    def __getattr__(self, name: str) -> Any:
        vars(self)[name] = found = translated(getattr(self.__module, name))
        return found


@functools.cache
def _globals_of(module: str) -> _Globals:
    return _Globals(vars(sys.modules[module]))


@functools.lru_cache(4096)
def _translation(function: FunctionType) -> Any:
    module = function.__globals__.get("__name__", "")
    is_shipped = module not in sys.modules or vars(sys.modules[module]) is not function.__globals__
    if module.partition(".")[0] not in _PACKAGES or module.startswith(__package__ or ""):
        return function
    names = _Globals(function.__globals__) if is_shipped else _globals_of(module)
    copy = FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _broadcast(*arrays: Any) -> Any:
    """`cross` wants the shape of the device's arrays, and `roll` the pairs of its attributes."""
    if DeviceArray not in map(type, arrays):
        return np.broadcast(*arrays)
    return SimpleNamespace(shape=np.broadcast_shapes(*map(np.shape, arrays)))


def translated(x: Any) -> Any:
    if isinstance(x, ModuleType):
        return _Module(x) if x.__name__.partition(".")[0] == "numpy" else x
    if isinstance(x, functools.partial):
        return functools.partial(translated(x.func), *map(translated, x.args), **x.keywords)
    if isinstance(x, Op):
        return Op(x.name, translated(x.kernel))
    if x is np.ndarray:
        return _NDARRAY
    if x is np.broadcast:
        return _broadcast
    if inspect.isroutine(x) and x in MAKERS:
        return MAKERS[x]
    return _translation(x) if isinstance(x, FunctionType) else x


def translated_attrs(attrs: dict[str, Any]) -> dict[str, Any]:
    """A write through a view has other ops among its attributes."""
    found: dict[str, Any] = substitute(attrs, Op, translated)
    return found


@functools.cache
def _signature(name: str) -> inspect.Signature | None:
    function = library_function(name)
    try:
        return None if function is None else inspect.signature(function)
    except ValueError:  # compiled
        return inspect.signature(lambda *args, **kwargs: None)


def _library_takes(name: str, args: Any, kwargs: Any) -> bool:
    try:
        return (signature := _signature(name)) is not None and bool(signature.bind(*args, **kwargs))
    except TypeError:
        return False


@implements(None)
def _dispatch(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if function in TABLE:
        return TABLE[function](*args, **kwargs)
    name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
    if library.like_numpy and _library_takes(name, args, kwargs):
        return api(name, *args, **kwargs)
    if function in SPARE:
        return SPARE[function](*args, **kwargs)
    python = inspect.unwrap(function)
    if not isinstance(python, FunctionType):
        raise library.lacks(name)
    try:
        return _translation(python)(*args, **kwargs)
    except (AttributeError, NotImplementedError, RecursionError) as error:
        raise library.lacks(f"{name}, or something that it needs ({error!s:.150})") from error
