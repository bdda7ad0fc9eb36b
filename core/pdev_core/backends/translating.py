"""Kernels on the device's arrays, by one mechanism.

NumPy hands most of its functions over to a `DeviceArray`, but not those that make arrays. So a
kernel runs as a *translation*: the same code, with globals in which `np.zeros` makes an array on
the device, and in which the functions that it calls are translations too. Where the table has no
entry, NumPy's own Python is translated. Whatever would still reach NumPy's C code with a device's
array raises, in `DeviceArray.__array__`.
"""

from __future__ import annotations

import functools
import inspect
import sys
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from pdev_core.backends import functions  # noqa: F401 (it fills the tables)
from pdev_core.backends.array import (
    MAKERS,
    TABLE,
    DeviceArray,
    api,
    implements,
    into,
    library_function,
    on_device,
)
from pdev_core.backends.library import library
from pdev_core.base.trees import substitute
from pdev_core.model.op import Op
from pdev_core.numpy_api.outputs import out_position
from pdev_core.numpy_api.recipes.linalg import inner, trace, vdot
from pdev_core.ops.composing import operand
from pdev_core.ops.declaring import name_of, positional_names
from pdev_core.ops.nn.calling import masked

_PACKAGES = ("numpy", "pdev_core", "pdev_collectives")
_UNSET = inspect.signature(np.sum).parameters["initial"].default  # NumPy's mark for "not given"

# Where kernels suit a CPU's caches or bits.
PIECE_SIZES = {
    ("pdev_core.ops.nn.activations", "_BLOCK"): sys.maxsize,
    ("pdev_core.ops.nn.convolution", "_PIECE"): 1 << 24,
}
MAKERS[masked] = lambda g, keep: np.where(keep, g, 0)


class _EitherArray(type):
    def __instancecheck__(cls, x: Any) -> bool:
        return isinstance(x, (np.ndarray, DeviceArray))


_NDARRAY = _EitherArray("ndarray", (), {})


class _Globals(dict[str, Any]):
    def __init__(self, original: dict[str, Any]) -> None:
        super().__init__({name: x for name, x in original.items() if name.startswith("__")})
        self._original = original

    def __missing__(self, name: str) -> Any:
        special = PIECE_SIZES.get((self["__name__"], name))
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


def translated(x: Any) -> Any:
    if isinstance(x, ModuleType):
        return _Module(x) if x.__name__.partition(".")[0] == "numpy" else x
    if isinstance(x, functools.partial):
        return functools.partial(translated(x.func), *map(translated, x.args), **x.keywords)
    if isinstance(x, Op):
        return Op(x.name, translated(x.kernel))
    if x is np.ndarray:
        return _NDARRAY
    if x is np.linspace:  # which NumPy would not hand over, given two numbers
        return _translation(inspect.unwrap(x))
    if (inspect.isroutine(x) or inspect.isclass(x)) and x in MAKERS:
        return MAKERS[x]
    return _translation(x) if isinstance(x, FunctionType) else x


# NumPy's own are in C, and the recipes that tensors have for them suit any array.
MAKERS[operand] = on_device
for _function, _recipe in {np.inner: inner, np.vdot: vdot, np.trace: trace}.items():
    TABLE[_function] = translated(_recipe)


def translated_attrs(attrs: dict[str, Any]) -> dict[str, Any]:
    """A write through a view has other ops among its attributes."""
    found: dict[str, Any] = substitute(attrs, Op, translated)
    return found


def _in_numpys_python(function: Any, args: Any, kwargs: Any) -> Any:
    name, python = name_of(function), inspect.unwrap(function)
    if not isinstance(python, FunctionType):
        raise library.lacks(name)
    try:
        return _translation(python)(*args, **kwargs)
    except (AttributeError, NotImplementedError, RecursionError) as error:
        raise library.lacks(f"{name}, or something that it needs") from error


def _in_the_library(function: Any, args: Any, kwargs: Any) -> Any:
    """Options go by name, and only if they are set: CuPy has fewer, and some in another order."""
    signature, options = inspect.signature(function), {}
    required: list[Any] = []
    for key, value in signature.bind(*args, **kwargs).arguments.items():
        parameter = signature.parameters[key]
        if parameter.kind is parameter.VAR_KEYWORD:
            options.update(value)
        elif parameter.default is parameter.empty:
            required += value if parameter.kind is parameter.VAR_POSITIONAL else [value]
        elif value is not parameter.default:
            options[key] = value
    return api(name_of(function), *required, **options)


def _in_the_table(function: Any, args: Any, kwargs: Any) -> Any:
    """The table's functions see no `out`, and no option that is unset. Those that follow `out`
    come by name."""
    names, cut = positional_names(function), out_position(function)
    given = (*zip(names[cut:], args[cut:]), *kwargs.items())
    options = {name: value for name, value in given if value is not _UNSET}
    out = options.pop("out", None)
    result = TABLE[function](*args[:cut], **options)
    if result is NotImplemented:
        return _in_numpys_python(function, args, kwargs)
    return into(out, result)


@implements(None)
def _dispatch(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A `like_numpy` library's own function comes last, since it may take less than NumPy's."""
    try:
        if function in TABLE:
            return _in_the_table(function, args, kwargs)
        return _in_numpys_python(function, args, kwargs)
    except NotImplementedError:
        if not (library.like_numpy and library_function(name_of(function))):
            raise
    return _in_the_library(function, args, kwargs)
