"""Making and copying arrays."""

from __future__ import annotations

import functools
import math
from types import SimpleNamespace
from typing import Any

import numpy as np

from pdev_core.backends.array import (
    MAKERS,
    TABLE,
    DeviceArray,
    Function,
    api,
    count_to,
    holds_device_array,
    implements,
    on_device,
    to_host,
)
from pdev_core.backends.library import library
from pdev_core.base.arrays import private_part


def _shape(shape: Any) -> tuple[int, ...]:
    return np.broadcast_shapes(tuple(map(int, shape)) if np.iterable(shape) else int(shape))


def _filled(name: str, shape: Any, dtype: Any = None, order: Any = "C", **_: Any) -> Any:
    return api(name, _shape(shape), dtype=np.dtype(dtype), **library.where)


def _full(shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C") -> Any:
    return np.broadcast_to(on_device(fill_value, dtype), _shape(shape)).copy()


def _arange(start: Any, stop: Any = None, step: Any = None, dtype: Any = None, **_: Any) -> Any:
    start, stop = to_host((0, start) if stop is None else (start, stop))
    step = 1 if step is None else to_host(step)
    if dtype is None:
        dtype = np.result_type(np.intp, *map(np.asarray, (start, stop, step)))
    first, second = np.array([start, start + step]).astype(dtype).tolist()
    count = max(0, math.ceil((stop - start) / step))
    return (first + count_to(count) * (second - first)).astype(dtype, copy=False)


def _array(
    numpys: Function, copies: bool, x: Any, dtype: Any = None, *args: Any, **how: Any
) -> Any:
    """What holds no array of the device is an attribute, such as a shape, and stays as it is."""
    if not holds_device_array(x):
        return numpys(x, dtype, *args, **how)
    result = on_device(x, dtype)
    if result is x and how.get("copy", copies):
        result = x.copy()
    missing = how.get("ndmin", int(numpys is np.ascontiguousarray)) - result.ndim
    return result.reshape((1,) * missing + result.shape) if missing > 0 else result


class _Converter(list[Any]):
    """How `linspace` and some others of NumPy's Python functions take their arguments."""

    def __init__(self, *given: Any) -> None:
        super().__init__(map(on_device, given))
        self._promoted = [x if np.isscalar(x) else array for x, array in zip(given, self)]

    def as_arrays(self, subok: bool = True) -> list[Any]:
        return self._promoted if subok else self

    def result_type(self, ensure_inexact: bool = False) -> Any:
        return np.result_type(*self._promoted, *[1.0] * ensure_inexact)

    def wrap(self, result: Any, to_scalar: Any = None) -> Any:
        return result


def _broadcast(*arrays: Any) -> Any:
    """`cross` wants the shape of the device's arrays, and `roll` the pairs of its attributes."""
    if DeviceArray not in map(type, arrays):
        return np.broadcast(*arrays)
    return SimpleNamespace(shape=np.broadcast_shapes(*map(np.shape, arrays)))


MAKERS.update({np.full: _full, np.arange: _arange, np.broadcast: _broadcast})
_LOSS = "linspace and a few other functions run on the host"
MAKERS[private_part("_core._multiarray_umath._array_converter", _LOSS)] = _Converter
for _function in (np.array, np.asarray, np.asanyarray, np.ascontiguousarray):
    MAKERS[_function] = functools.partial(_array, _function, _function is np.array)


def _like(name: str, a: Any, dtype: Any = None, *_: Any, shape: Any = None, **how: Any) -> Any:
    return _filled(name, a.shape if shape is None else shape, a.dtype if dtype is None else dtype)


for _name in ("empty", "zeros", "ones"):
    MAKERS[getattr(np, _name)] = functools.partial(_filled, _name)
    TABLE[getattr(np, f"{_name}_like")] = functools.partial(_like, _name)


@implements(np.full_like)
def _full_like(
    a: Any, fill_value: Any, dtype: Any = None, *_: Any, shape: Any = None, **how: Any
) -> Any:
    return _full(np.shape(a) if shape is None else shape, fill_value, dtype or a.dtype)


@implements(np.copyto)
def _copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    if not isinstance(dst, DeviceArray):
        raise library.lacks("this op, which writes to the host's memory")
    sample = src if np.isscalar(src) else np.empty(0, on_device(src).dtype)
    np.copyto(np.empty(0, dst.dtype), sample, casting)  # for NumPy's errors
    dst.assign(src if where is True else np.where(where, on_device(src, dst.dtype), dst))
