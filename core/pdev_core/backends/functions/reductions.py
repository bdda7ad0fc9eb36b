"""Reductions, and running sums and products."""

from __future__ import annotations

import functools
import itertools
import math
import warnings
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from pdev_core.backends.array import (
    TABLE,
    api,
    implements,
    library_function,
    on_device,
    to_host,
    with_axis,
)
from pdev_core.backends.functions.indexing import is_associative
from pdev_core.backends.library import library
from pdev_core.base.arrays import DType

# The reductions that the standard has. NumPy's functions for them have the same names.
_STANDARD_NAMES = {
    np.add: "sum",
    np.multiply: "prod",
    np.maximum: "max",
    np.minimum: "min",
    np.logical_and: "all",
    np.logical_or: "any",
}


def axes_of(x: Any, axis: Any) -> tuple[int, ...]:
    if axis is None or (not x.ndim and axis in (0, -1)):
        return tuple(range(x.ndim))
    return normalize_axis_tuple(axis, x.ndim)


def as_rows(a: Any, axes: tuple[int, ...]) -> Any:
    """With one first axis in place of these."""
    moved = np.moveaxis(a, axes, range(len(axes)))
    return moved.reshape(math.prod(moved.shape[: len(axes)]), *moved.shape[len(axes) :])


def reduce(
    ufunc: Any,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    keepdims: Any = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    """`ufunc.reduce`, with the defaults of `np.sum`."""
    a = on_device(a)
    axes, keepdims = axes_of(a, axis), bool(keepdims)
    if 0 in a.shape:  # There is no data for the device to work on.
        given = {} if initial is None else {"initial": to_host(initial)}
        empty = np.empty(a.shape, a.dtype)
        return on_device(ufunc.reduce(empty, axes, dtype, keepdims=keepdims, **given))
    dtype = ufunc.reduce(np.zeros(1, a.dtype), dtype=dtype).dtype
    a = a.astype(dtype, copy=False)
    if where is not True:
        if ufunc not in _STANDARD_NAMES:
            raise library.lacks(f"{ufunc.__name__}.reduce with where")
        neutral = initial if ufunc.identity is None else ufunc.identity
        if neutral is None:
            raise ValueError(f"to use a where mask with {ufunc.__name__} one has to give 'initial'")
        a = np.where(np.broadcast_to(on_device(where), a.shape), a, on_device(neutral, dtype))
    name = _standard_name(ufunc, dtype)
    if name is None:
        result = _reduce_in_steps(ufunc, a, axes, initial)
        return np.expand_dims(result, axes) if keepdims else result
    result = api(name, a, axis=axes, keepdims=keepdims) if axes else a.copy()
    result = on_device(result, dtype)
    return result if initial is None else ufunc(result, on_device(initial, dtype))


def _standard_name(ufunc: Any, dtype: DType) -> str | None:
    """The standard has no arithmetic for booleans, and does not order complex numbers."""
    name = _STANDARD_NAMES.get(ufunc)
    if dtype.kind == "b" and name is not None:
        return "any" if name in ("sum", "max", "any") else "all"
    is_unordered = dtype.kind == "c" and name in ("max", "min") and not library.like_numpy
    return None if is_unordered else name


def _reduce_in_steps(ufunc: Any, a: Any, axes: tuple[int, ...], initial: Any) -> Any:
    rows = as_rows(a, axes)
    if initial is None and is_associative(ufunc) and ufunc.identity is not None:
        initial = ufunc.reduce(np.empty(0, a.dtype), dtype=a.dtype)
    if initial is not None:
        first = np.broadcast_to(on_device(initial, a.dtype), (1, *rows.shape[1:]))
        rows = np.concatenate([first, rows])
    return accumulate(ufunc, rows, 0, a.dtype)[-1].copy()


def accumulate(ufunc: Any, a: Any, axis: Any = None, dtype: Any = None) -> Any:
    """`ufunc.accumulate`, with the defaults of `np.cumsum`."""
    a, axis = with_axis(a, axis)
    dtype = ufunc.accumulate(np.ones(1, a.dtype), dtype=dtype).dtype
    a = a.astype(dtype)
    if ufunc in (np.add, np.multiply):
        a = a.astype(np.intp) if dtype.kind == "b" else a
        name = f"cumulative_{_STANDARD_NAMES[ufunc]}"
        if library_function(name):  # The standard has had the product only since 2024.
            return on_device(api(name, a, axis=axis, dtype=a.dtype), dtype)
    a = np.moveaxis(a, axis, 0)
    if is_associative(ufunc):
        for step in (1 << i for i in range(max(len(a) - 1, 0).bit_length())):
            a = np.concatenate([a[:step], ufunc(a[:-step], a[step:])])
    elif len(a):
        a = np.stack(list(itertools.accumulate(a, ufunc)))
    return np.moveaxis(a, 0, axis).astype(dtype, copy=False)


for _ufunc, _name in _STANDARD_NAMES.items():
    TABLE[getattr(np, _name)] = functools.partial(reduce, _ufunc)
TABLE[np.amax], TABLE[np.amin] = TABLE[np.max], TABLE[np.min]
TABLE[np.cumsum] = functools.partial(accumulate, np.add)
TABLE[np.cumprod] = functools.partial(accumulate, np.multiply)


def _nan_extreme(extreme: Any, a: Any, axis: Any = None, initial: Any = None, **how: Any) -> Any:
    """For arrays that are not its own, NumPy's Python gives NaN where `initial` should win."""
    if initial is None:
        return NotImplemented
    numbers = np.where(a == a, a, on_device(initial, a.dtype))
    return extreme(numbers, axis, initial=initial, **how)


TABLE[np.nanmax] = functools.partial(_nan_extreme, np.max)
TABLE[np.nanmin] = functools.partial(_nan_extreme, np.min)


def _position(name: str, a: Any, axis: Any = None, keepdims: Any = False) -> Any:
    axis = None if axis is None or not a.ndim else normalize_axis_index(axis, a.ndim)
    if not all(a.shape[i] for i in axes_of(a, axis)):
        raise ValueError(f"attempt to get {name} of an empty sequence")
    if a.dtype.kind == "c" and not library.like_numpy:
        best = getattr(np, name.removeprefix("arg"))(a, axis, keepdims=True)
        name, a = "argmax", (a == best) | (a != a)
    a = a.astype(np.uint8) if a.dtype.kind == "b" else a
    return on_device(api(name, a, axis=axis, keepdims=bool(keepdims)), np.intp)


for _name in ("argmax", "argmin"):
    TABLE[getattr(np, _name)] = functools.partial(_position, _name)


def _count(a: Any, axis: Any, keepdims: Any, where: Any) -> Any:
    if where is True:
        return math.prod(a.shape[i] for i in axes_of(a, axis))
    return np.sum(np.broadcast_to(on_device(where), a.shape), axis, keepdims=keepdims)


@implements(np.mean)
def _mean(
    a: Any, axis: Any = None, dtype: Any = None, keepdims: Any = False, where: Any = True
) -> Any:
    a = on_device(a)
    dtype = np.mean(np.ones(1, a.dtype), dtype=dtype).dtype
    total = np.sum(
        a, axis, np.float32 if dtype == np.float16 else dtype, None, keepdims, where=where
    )
    count = _count(a, axis, keepdims, where)
    if isinstance(count, int) and not count:
        warnings.warn("Mean of empty slice", RuntimeWarning, stacklevel=2)
    return (total / count).astype(dtype, copy=False)


@implements(np.var)
def _var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    ddof: Any = 0,
    keepdims: Any = False,
    where: Any = True,
    mean: Any = None,
    correction: Any = None,
) -> Any:
    a, ddof = on_device(a), ddof if correction is None else correction
    centered = a - (_mean(a, axis, dtype, True, where) if mean is None else mean)
    total = np.sum((centered * np.conj(centered)).real, axis, dtype, None, keepdims, where=where)
    degrees = np.maximum(_count(a, axis, keepdims, where) - ddof, 0)
    return (total / degrees).astype(total.dtype, copy=False)


@implements(np.std)
def _std(*args: Any, **options: Any) -> Any:
    variance = _var(*args, **options)
    return np.sqrt(variance).astype(variance.dtype, copy=False)


@implements(np.count_nonzero)
def _count_nonzero(a: Any, axis: Any = None, keepdims: bool = False) -> Any:
    return np.sum(a.astype(bool), axis, np.intp, keepdims=keepdims)
