"""Views, and what depends on shapes and dtypes alone."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from pdev_core.backends.array import (
    MAKERS,
    TABLE,
    DeviceArray,
    Function,
    api,
    implements,
    on_device,
)
from pdev_core.backends.library import library
from pdev_core.base.arrays import stand_in
from pdev_core.base.trees import substitute


def _of_outlines(function: Function, *args: Any, **kwargs: Any) -> Any:
    return function(*substitute(args, DeviceArray, lambda x: stand_in(x.shape, x.dtype)), **kwargs)


for _name in ("shape", "ndim", "size", "result_type", "can_cast", "iscomplexobj", "isrealobj"):
    TABLE[getattr(np, _name)] = functools.partial(_of_outlines, getattr(np, _name))


@implements(np.may_share_memory)
def _may_share_memory(a: Any, b: Any) -> bool:
    if library.like_numpy:
        return bool(api("may_share_memory", a, b))
    return np.may_share_memory(on_device(a).layout, on_device(b).layout)


def _reshaping(function: Function, x: Any, *args: Any, **kwargs: Any) -> Any:
    layout = function(x.layout, *args, **kwargs)
    orders = [word.upper() for word in (*args, kwargs.get("order")) if isinstance(word, str)]
    if "F" in orders or ("A" in orders and x.flags.f_contiguous and not x.flags.c_contiguous):
        return x.viewed(layout, api("reshape", x.T, layout.shape[::-1]).T)
    by_stride = sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis])) if orders else ()
    in_order = x.transpose(by_stride) if "K" in orders else x
    return x.viewed(layout, api("reshape", in_order, layout.shape))


def _transposing(function: Function, x: Any, *args: Any, **kwargs: Any) -> Any:
    # Each axis of the probe has its own number as its stride.
    probe = np.ndarray((2,) * x.ndim, np.uint8, bytes(x.ndim**2 + 1), 0, tuple(range(x.ndim)))
    axes = function(probe, *args, **kwargs).strides
    return x.viewed(x.layout.transpose(axes), api("permute_dims", x, axes))


_function: Function
for _function in (np.reshape, np.ravel, np.squeeze, np.expand_dims):
    TABLE[_function] = functools.partial(_reshaping, _function)
for _function in (np.transpose, np.matrix_transpose, np.swapaxes, np.moveaxis):
    TABLE[_function] = functools.partial(_transposing, _function)


@implements(np.diagonal)
def _diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    layout = np.diagonal(a.layout, offset, axis1, axis2)
    return api("diagonal", a, offset, axis1, axis2) if library.like_numpy else a.viewed(layout)


def _as_strided(x: Any, shape: Any, strides: Any, **_: Any) -> Any:
    if library.like_numpy:  # CuPy's view names no base, so nothing would know that it is shared
        return api("lib.stride_tricks.as_strided", x, shape, strides).copy()
    return x.viewed(as_strided(x.layout, shape, [stride // x.itemsize for stride in strides]))


MAKERS[as_strided] = _as_strided


@implements(np.broadcast_to)
def _broadcast_to(array: Any, shape: Any, subok: bool = False) -> Any:
    layout = np.broadcast_to(array.layout, shape)
    return array.viewed(layout, api("broadcast_to", array, layout.shape))


@implements(np.broadcast_arrays)
def _broadcast_arrays(*arrays: Any, subok: bool = False) -> Any:
    shape = np.broadcast_shapes(*map(np.shape, arrays))
    return tuple(np.broadcast_to(on_device(x), shape) for x in arrays)
