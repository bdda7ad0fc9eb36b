"""Making arrays, and moving their elements about."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.lib.stride_tricks import as_strided, sliding_window_view

from pdev_core.arrays import stand_in
from pdev_core.plugins.array import (
    SPARE,
    TABLE,
    DeviceArray,
    Function,
    api,
    count_to,
    gather,
    holds_device_array,
    implements,
    on_device,
)
from pdev_core.plugins.library import library
from pdev_core.structure import substitute

# Making. NumPy does not hand these over, so `translating` puts them in its functions' place.


def _shape(shape: Any) -> tuple[int, ...]:
    return np.broadcast_shapes(tuple(map(int, shape)) if np.iterable(shape) else int(shape))


def _filled(name: str, shape: Any, dtype: Any = None, order: Any = "C", **_: Any) -> Any:
    return api(name, _shape(shape), dtype=np.dtype(dtype), **library.where)


def _full(shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C") -> Any:
    return np.broadcast_to(on_device(fill_value, dtype), _shape(shape)).copy()


def _arange(start: Any, stop: Any = None, step: Any = None, dtype: Any = None, **_: Any) -> Any:
    start, stop = (0, start) if stop is None else (start, stop)
    step = 1 if step is None else step
    dtype = (
        np.result_type(np.intp, *map(np.asarray, (start, stop, step))) if dtype is None else dtype
    )
    first, second = np.array([start, start + step]).astype(dtype).tolist()
    count = max(0, math.ceil((stop - start) / step))
    return (first + count_to(count) * (second - first)).astype(dtype, copy=False)


@implements(np.linspace)
def _linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    start, stop = _alike([start, stop, 1.0])[:2]
    step = (stop - start) / max(num - endpoint, 1)
    counts = count_to(num).astype(step.dtype).reshape((num,) + (1,) * step.ndim)
    points = counts * step + start
    if endpoint and num > 1:
        points[-1] = stop
    if dtype is not None:
        points = (np.floor(points) if np.dtype(dtype).kind in "iu" else points).astype(dtype)
    points = np.moveaxis(points, 0, axis)
    return (points, step) if retstep else points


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


def _as_strided(x: Any, shape: Any, strides: Any, **_: Any) -> Any:
    if library.like_numpy:
        return api("lib.stride_tricks.as_strided", x, shape, strides)
    return x.viewed(as_strided(x.layout, shape, [stride // x.itemsize for stride in strides]))


_CONVERSIONS: list[Function] = [np.array, np.asarray, np.asanyarray, np.ascontiguousarray]
MAKERS: dict[Any, Function] = {
    **{getattr(np, name): functools.partial(_filled, name) for name in ("empty", "zeros", "ones")},
    **{f: functools.partial(_array, f, f is np.array) for f in _CONVERSIONS},
    np.full: _full,
    np.arange: _arange,
    np.linspace: _linspace,
    as_strided: _as_strided,
}


def _like(name: str, a: Any, dtype: Any = None, *_: Any, shape: Any = None, **how: Any) -> Any:
    return _filled(name, a.shape if shape is None else shape, a.dtype if dtype is None else dtype)


for _name in ("empty", "zeros", "ones"):
    TABLE[getattr(np, f"{_name}_like")] = functools.partial(_like, _name)


@implements(np.full_like)
def _full_like(a: Any, fill_value: Any, dtype: Any = None, shape: Any = None, **_: Any) -> Any:
    return _full(np.shape(a) if shape is None else shape, fill_value, dtype or a.dtype)


@implements(np.copy)
def _copy(a: Any, order: Any = "K", subok: bool = False) -> Any:
    return a.copy()


@implements(np.copyto)
def _copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    if not isinstance(dst, DeviceArray):
        raise library.lacks("this op, which writes to the host's memory")
    sample = src if np.isscalar(src) else np.empty(0, on_device(src).dtype)
    np.copyto(np.empty(0, dst.dtype), sample, casting)  # for NumPy's errors
    dst.assign(src if where is True else np.where(where, on_device(src, dst.dtype), dst))


# What depends on shapes and dtypes alone


def _of_outlines(function: Function, *args: Any, **kwargs: Any) -> Any:
    return function(*substitute(args, DeviceArray, lambda x: stand_in(x.shape, x.dtype)), **kwargs)


for _name in ("shape", "ndim", "size", "result_type", "can_cast", "iscomplexobj", "isrealobj"):
    TABLE[getattr(np, _name)] = functools.partial(_of_outlines, getattr(np, _name))


@implements(np.may_share_memory)
def _may_share_memory(a: Any, b: Any) -> bool:
    if library.like_numpy:
        return bool(api("may_share_memory", a, b))
    return np.may_share_memory(on_device(a).layout, on_device(b).layout)


# Views


def _reshaping(function: Function, x: Any, *args: Any, **kwargs: Any) -> Any:
    layout = function(x.layout, *args, **kwargs)
    if "F" in [word for word in (*args, kwargs.get("order")) if isinstance(word, str)]:
        return x.viewed(layout, api("reshape", x.T, layout.shape[::-1]).T)
    return x.viewed(layout, api("reshape", x, layout.shape))


def _transposing(function: Function, x: Any, *args: Any, **kwargs: Any) -> Any:
    # Each axis of the probe has its own number as its stride.
    probe = np.ndarray((2,) * x.ndim, np.uint8, bytes(x.ndim**2 + 1), 0, tuple(range(x.ndim)))
    axes = function(probe, *args, **kwargs).strides
    name = "transpose" if library.like_numpy else "permute_dims"
    return x.viewed(x.layout.transpose(axes), api(name, x, axes))


def _striding(function: Function, x: Any, *args: Any, **kwargs: Any) -> Any:
    if library.like_numpy:
        return _picking(function, x, *args, **kwargs)
    return x.viewed(function(x.layout, *args, **kwargs))


@implements(np.broadcast_to)
def _broadcast_to(array: Any, shape: Any, subok: bool = False) -> Any:
    layout = np.broadcast_to(array.layout, shape)
    return array.viewed(layout, api("broadcast_to", array, layout.shape))


@implements(np.broadcast_arrays)
def _broadcast_arrays(*arrays: Any, subok: bool = False) -> Any:
    shape = np.broadcast_shapes(*map(np.shape, arrays))
    return tuple(np.broadcast_to(on_device(x), shape) for x in arrays)


def _on_host(x: Any) -> Any:
    return substitute(x, DeviceArray, DeviceArray.to_host)


def _picking(function: Function, x: Any, *args: Any, **kwargs: Any) -> Any:
    """NumPy works out from the shape and the counts which elements to take."""
    x = on_device(x)
    places = function(np.arange(x.size).reshape(x.shape), *_on_host(args), **_on_host(kwargs))
    return gather(x, on_device(places))


def _enter(table: dict[Any, Function], how: Function, *functions: Any) -> None:
    table.update({function: functools.partial(how, function) for function in functions})


_enter(TABLE, _reshaping, np.reshape, np.ravel, np.squeeze, np.expand_dims)
_enter(TABLE, _transposing, np.transpose, np.matrix_transpose, np.swapaxes, np.moveaxis)
_enter(SPARE, _striding, np.diagonal, sliding_window_view)
_enter(TABLE, _picking, np.delete)


@implements(np.repeat)
def _repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    if not isinstance(repeats, int) or not np.ndim(a):
        return _picking(np.repeat, a, repeats, axis)
    a, axis = (a.ravel(), 0) if axis is None else (a, normalize_axis_index(axis, a.ndim))
    before, length, after = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :]
    spread = np.broadcast_to(np.expand_dims(a, axis + 1), (*before, length, repeats, *after))
    return spread.copy().reshape((*before, length * repeats, *after))


# Joining


def _alike(arrays: Any, dtype: Any = None, casting: Any = "same_kind") -> list[Any]:
    dtype = (
        np.result_type(*[x if np.isscalar(x) else on_device(x) for x in arrays])
        if dtype is None
        else dtype
    )
    return [
        on_device(x, dtype if np.isscalar(x) else None).astype(dtype, casting=casting, copy=False)
        for x in arrays
    ]


@implements(np.concatenate)
def _concatenate(arrays: Any, axis: Any = 0, out: Any = None, **how: Any) -> Any:
    arrays = _alike(arrays, **how)
    if axis is None:
        arrays, axis = [x.ravel() for x in arrays], 0
    result = api("concatenate" if library.like_numpy else "concat", arrays, axis=axis)
    return result if out is None else (out.assign(result) or out)


@implements(np.where)
def _where(condition: Any, *choices: Any) -> Any:
    if not choices:
        return np.nonzero(condition)
    return api("where", on_device(condition, bool), *_alike(choices))


@implements(np.pad, spare=True)
def _pad(array: Any, pad_width: Any, mode: Any = "constant", **how: Any) -> Any:
    if mode in ("edge", "wrap", "reflect", "symmetric") and how.get("reflect_type") != "odd":
        return _picking(np.pad, array, pad_width, mode)
    if mode not in ("constant", "empty"):
        raise library.lacks(f"pad with mode={mode!r} and {how}")
    values = on_device(how.get("constant_values", 0), array.dtype)
    values = np.broadcast_to(values, (array.ndim, 2))
    if isinstance(pad_width, dict):
        pad_width = [pad_width.get(i, pad_width.get(i - array.ndim, 0)) for i in range(array.ndim)]
        pad_width = [np.broadcast_to(width, 2) for width in pad_width]
    for axis, widths in enumerate(np.broadcast_to(_on_host(pad_width), (array.ndim, 2))):
        before, after = (
            np.broadcast_to(value, (*array.shape[:axis], width, *array.shape[axis + 1 :]))
            for value, width in zip(values[axis], widths)
        )
        array = np.concatenate([before, array, after], axis)
    return array


@implements(np.insert)
def _insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    arr = on_device(arr)
    values = on_device(values, arr.dtype)
    theirs = arr.size + np.arange(values.size).reshape(values.shape)
    places = np.insert(np.arange(arr.size).reshape(arr.shape), _on_host(obj), theirs, axis)
    return gather(np.concatenate([arr, values], None), on_device(places))
