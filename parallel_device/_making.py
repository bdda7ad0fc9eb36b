"""The functions of `parallel_device.numpy` that make arrays."""

from __future__ import annotations

import contextvars
import functools
import importlib
import math
import os
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from parallel_device._defaults import parallel_device
from pdev_collectives.whole.making import distribute
from pdev_collectives.whole.views import in_order, probe
from pdev_core.base.trees import find
from pdev_core.eager.conversion import asarray
from pdev_core.eager.global_array import ON_DEVICES, GlobalArray, joined
from pdev_core.eager.placement import as_operand
from pdev_core.eager.recording import recording
from pdev_core.model.scalars import pinned
from pdev_core.ops import creation
from pdev_core.runtime.worker import here

Function = Callable[..., Any]
# Up to so many elements, which is a grid of 256 by 256, one process is done sooner than several.
LARGE = 1 << 16


def _is_large(shape: Any, dtype: Any = None) -> bool:
    is_number = np.dtype(dtype).kind in "biufcmM" and np.dtype(dtype).isnative
    return is_number and math.prod(shape) > LARGE and not here.is_busy()


def _axis(shape: Any) -> int:
    """The first, unless it is so short that the parts would be uneven."""
    enough = 8 * parallel_device()._group.size
    return next((i for i, n in enumerate(shape) if n >= enough), list(shape).index(max(shape)))


def placed(x: Any) -> Any:
    """An array that NumPy has made, as this module gives it."""
    if type(x) in (tuple, list):
        return type(x)(map(placed, x))
    if type(x) is not np.ndarray:
        return x
    if _is_large(x.shape, x.dtype):
        return distribute(x, parallel_device(), _axis(x.shape), None)
    return x if recording.get() is None or x.dtype.kind not in "fc" else asarray(x)


def _from_numpy(function: Function) -> Function:
    @functools.wraps(function)
    def make(*args: Any, **kwargs: Any) -> Any:
        return placed(function(*args, **kwargs))

    return make


_is_drawing = contextvars.ContextVar("is_drawing", default=False)


def on_host(x: Any) -> Any:
    if not isinstance(x, ON_DEVICES):
        return x
    return np.asarray(x)[()] if x._is_scalar() else np.asarray(x)


def drawing(function: Function) -> Function:
    @functools.wraps(function)
    def draw(*args: Any, **kwargs: Any) -> Any:
        if _is_drawing.get():  # NumPy's methods call each other, and need real arrays.
            return function(*args, **kwargs)
        # A list must arrive as itself, since `shuffle` changes it in place.
        given, named = list(map(on_host, args)), {key: on_host(x) for key, x in kwargs.items()}
        context = contextvars.copy_context()
        context.run(_is_drawing.set, True)
        result = context.run(function, *given, **named)
        for target, copy in zip([*args, *kwargs.values()], [*given, *named.values()]):
            is_out = copy is result
            if copy is not target and (is_out or function.__name__ == "shuffle"):
                target[...] = copy
            if is_out:
                return target
        is_array = type(result) is np.ndarray and _is_large(result.shape, result.dtype)
        return placed(result) if is_array else result

    return draw


def _on_devices(name: str, shape_of: Function) -> Function:
    """For those that the devices can make by themselves."""
    theirs, ours = getattr(np, name), getattr(creation, name)

    @functools.wraps(theirs)
    def make(*args: Any, **kwargs: Any) -> Any:
        try:
            shape, dtype = shape_of(*pinned(args), **pinned(kwargs))
            is_large = _is_large(shape, dtype)
        except (TypeError, ValueError, ArithmeticError):  # Another form, or a mistake.
            is_large = False
        if is_large:
            return ours(*args, **kwargs, device=parallel_device(), distribute=_axis(shape))
        if name == "full" and find((args, kwargs), ON_DEVICES):
            return ours(*args, **kwargs)
        return placed(theirs(*args, **kwargs))

    return make


def _filled(shape: Any, dtype: Any = None) -> Any:
    return np.broadcast_shapes(shape), dtype


def _full(shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    return np.broadcast_shapes(shape), dtype or np.result_type(fill_value + 0)


def _arange(start: Any, stop: Any = None, /, step: Any = 1, dtype: Any = None) -> Any:
    return (int(start / step if stop is None else (stop - start) / step),), dtype


def _linspace(
    start: Any, stop: Any, /, num: int = 50, endpoint: bool = True, *, dtype: Any = None
) -> Any:
    return (*np.broadcast_shapes(num), *[0] * (np.ndim(start) + np.ndim(stop))), dtype


def _eye(rows: int, columns: int | None = None, /, k: int = 0, dtype: Any = None) -> Any:
    return (rows, rows if columns is None else columns), dtype


def _converting(function: Function, copies: bool, own_order: str | None = None) -> Function:
    """What lies on the devices stays there. `asarray` of an array is that array, as in NumPy."""

    @functools.wraps(function)
    def convert(*args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(("a", "dtype", "order"), args)), **kwargs}
        a, dtype = given.get("a", given.get("object")), given.get("dtype")
        if not isinstance(x := as_operand(a), ON_DEVICES) or np.dtype(dtype).kind in "OV":
            made = function(*args, **kwargs)
            return placed(made) if copies or not isinstance(a, np.ndarray) else made
        order = (own_order or given.get("order") or "K").upper()
        copy = given.get("copy", copies or None)
        if isinstance(x, GlobalArray) and order in "CF":
            is_in_order = probe(x.shape, x._memory).flags[order]
            order, copy = ("K", copy) if is_in_order and not copy else (order, True)
        made = x.astype(dtype or x.dtype, order=order, copy=bool(copy))
        if given.get("copy") is False and made is not x:
            raise ValueError("this conversion needs a copy, and copy=False forbids one")
        ndmin = given.get("ndmin", bool(own_order))
        return made[(None,) * (ndmin - x.ndim)] if ndmin > x.ndim else made

    return convert


def _require(a: Any, dtype: Any = None, requirements: Any = None) -> Any:
    if not isinstance(a, ON_DEVICES):
        return np.require(a, dtype, requirements)
    wanted = {flag[0].upper() for flag in requirements or ()}
    order = next((flag for flag in "CF" if flag in wanted), None)
    return MAKERS["asarray"](a, dtype, order, copy="O" in wanted or None)


def _meshgrid(*xi: Any, **options: Any) -> Any:
    if not (xi and _is_large(list(map(np.size, xi)))) or options.get("sparse"):
        return placed(np.meshgrid(*xi, **options))
    vectors, order = list(xi), list(range(len(xi)))
    if options.get("indexing", "xy") == "xy":
        order[:2] = order[1::-1]
    cut = order[_axis([np.size(xi[i]) for i in order])]
    if not isinstance(xi[cut], GlobalArray):
        vectors[cut] = distribute(np.ravel(xi[cut]), parallel_device(), 0, None)
    return np.meshgrid(*vectors, **options)


def _indices(dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
    if sparse or not _is_large(dimensions, dtype):
        return placed(np.indices(dimensions, dtype, sparse))  # type: ignore[call-overload]
    return np.stack(_meshgrid(*[np.arange(n, dtype=dtype) for n in dimensions], indexing="ij"))


def _fromfunction(function: Function, shape: Any, *, dtype: Any = float, **kwargs: Any) -> Any:
    return function(
        *_meshgrid(*[np.arange(n).astype(dtype) for n in shape], indexing="ij"), **kwargs
    )


def _load(file: Any, mmap_mode: Any = None, *args: Any, **kwargs: Any) -> Any:
    is_npy = isinstance(file, (str, os.PathLike)) and os.fspath(file).lower().endswith(".npy")
    if is_npy and mmap_mode is None and not args and not kwargs:
        mapped = np.load(file, "r") if os.path.getsize(file) > LARGE else None
        if mapped is not None and _is_large(mapped.shape, mapped.dtype):
            read = importlib.import_module("parallel_device._files").read
            x = read(file, axis=_axis(mapped.shape))
            memory = None if mapped.flags.c_contiguous else in_order(x.shape, range(x.ndim)[::-1])
            return joined(x.local, x.split, memory)
    return placed(np.load(file, mmap_mode, *args, **kwargs))


class _Grid:
    def __getitem__(self, index: Any) -> Any:
        if type(index) is not tuple or len(index) < 2:
            return placed(np.mgrid[index])
        grids = _meshgrid(*[axis.ravel() for axis in np.ogrid[index]], indexing="ij")
        return np.stack(grids)


def forwarding(name: str, submodule: str) -> types.ModuleType:
    """A module that has the names of one of NumPy's, which it loads at the first use."""
    module = types.ModuleType(name)

    def find_name(attribute: str) -> Any:
        if attribute.startswith("__") and attribute != "__all__":
            raise AttributeError(attribute)
        return getattr(importlib.import_module(f"numpy.{submodule}"), attribute)

    vars(module)["__getattr__"] = find_name
    return module


# NumPy makes these on the host, and a large result is then distributed.
_OTHERS = """identity tri logspace geomspace fromiter fromfile loadtxt genfromtxt tile repeat outer
    zeros_like ones_like empty_like full_like"""

MAKERS: dict[str, Any] = {
    **{name: _on_devices(name, _filled) for name in ("zeros", "ones", "empty")},
    "full": _on_devices("full", _full),
    "arange": _on_devices("arange", _arange),
    "linspace": _on_devices("linspace", _linspace),
    "eye": _on_devices("eye", _eye),
    **{name: _from_numpy(getattr(np, name)) for name in _OTHERS.split()},
    "array": _converting(np.array, True),
    "asarray": _converting(np.asarray, False),
    "asanyarray": _converting(np.asanyarray, False),
    "ascontiguousarray": _converting(np.ascontiguousarray, False, "C"),
    "asfortranarray": _converting(np.asfortranarray, False, "F"),
    "require": _require,
    "meshgrid": _meshgrid,
    "indices": _indices,
    "fromfunction": _fromfunction,
    "load": _load,
    "mgrid": _Grid(),
}
for _name, _maker in MAKERS.items():
    if isinstance(_maker, types.FunctionType):  # Pickle finds a function by these.
        _maker.__module__, _maker.__qualname__ = "parallel_device.numpy", _name
