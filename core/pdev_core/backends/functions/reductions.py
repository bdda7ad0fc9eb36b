"""Reductions, and running sums and products."""

from __future__ import annotations

import functools
import math
import warnings
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from pdev_core.backends.array import TABLE, api, implements, on_device
from pdev_core.backends.functions.ufuncs import reduce_in_steps
from pdev_core.backends.library import library


def axes_of(x: Any, axis: Any) -> tuple[int, ...]:
    if axis is None or (not x.ndim and axis in (0, -1)):
        return tuple(range(x.ndim))
    return normalize_axis_tuple(axis, x.ndim)


def _reduced(name: str, x: Any, axis: Any, keepdims: Any) -> Any:
    axes = axes_of(x, axis)
    if not axes:
        return x.copy()
    return api(name, x, axis=axes, keepdims=bool(keepdims))


def _masked(x: Any, where: Any, neutral: Any) -> Any:
    if where is True:
        return x
    return np.where(np.broadcast_to(on_device(where), x.shape), x, on_device(neutral, x.dtype))


def _total(
    ufunc: Any,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    keepdims: Any = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    a = on_device(a)
    dtype = ufunc.reduce(np.empty(0, a.dtype), dtype=dtype).dtype
    a = _masked(
        a.astype(np.intp if dtype.kind == "b" else dtype, copy=False), where, ufunc.identity
    )
    result = on_device(_reduced("sum" if ufunc is np.add else "prod", a, axis, keepdims), dtype)
    return result if initial is None else ufunc(result, dtype.type(initial))


def _extreme(
    name: str,
    a: Any,
    axis: Any = None,
    keepdims: Any = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    a, ufunc = on_device(a), getattr(np, f"{name}imum")
    has_initial = initial is not None
    if not all(a.shape[i] for i in axes_of(a, axis)):
        given = {"initial": initial} if has_initial else {}
        empty = ufunc.reduce(np.empty(a.shape, a.dtype), axis, keepdims=bool(keepdims), **given)
        return on_device(empty)
    if not has_initial and where is not True:
        raise ValueError(f"to use a where mask with {ufunc.__name__} one has to specify 'initial'")
    a = _masked(a, where, initial)
    if a.dtype.kind == "b":  # the standard has no extremes of booleans
        name = "any" if name == "max" else "all"
    if a.dtype.kind == "c" and not library.like_numpy:  # the standard does not order them
        result = reduce_in_steps(ufunc, a, axes_of(a, axis), None, bool(keepdims))
    else:
        result = _reduced(name, a, axis, keepdims)
    return ufunc(result, on_device(initial, a.dtype)) if has_initial else result


def _truth(name: str, a: Any, axis: Any = None, keepdims: Any = False, where: Any = True) -> Any:
    a = _masked(on_device(a, bool), where, name == "all")
    return _reduced(name, a, axis, keepdims)


def _position(name: str, a: Any, axis: Any = None, keepdims: Any = False) -> Any:
    axis = None if axis is None or not a.ndim else normalize_axis_index(axis, a.ndim)
    if not all(a.shape[i] for i in axes_of(a, axis)):
        raise ValueError(f"attempt to get {name} of an empty sequence")
    if a.dtype.kind == "c" and not library.like_numpy:
        best = _extreme(name.removeprefix("arg"), a, axis, True)
        name, a = "argmax", (a == best) | (a != a)
    a = a.astype(np.uint8) if a.dtype.kind == "b" else a
    return on_device(api(name, a, axis=axis, keepdims=bool(keepdims)), np.intp)


TABLE[np.sum], TABLE[np.prod] = (functools.partial(_total, f) for f in (np.add, np.multiply))
for _name in ("max", "min"):
    TABLE[getattr(np, _name)] = TABLE[getattr(np, f"a{_name}")] = functools.partial(_extreme, _name)
    TABLE[getattr(np, f"arg{_name}")] = functools.partial(_position, f"arg{_name}")
for _name in ("any", "all"):
    TABLE[getattr(np, _name)] = functools.partial(_truth, _name)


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
    return np.sqrt(_var(*args, **options))


@implements(np.count_nonzero)
def _count_nonzero(a: Any, axis: Any = None, keepdims: bool = False) -> Any:
    return np.sum(a.astype(bool), axis, np.intp, keepdims=keepdims)


def _running(name: str, a: Any, axis: Any = None, dtype: Any = None) -> Any:
    a, axis = (a.ravel(), axis or 0) if axis is None or not a.ndim else (a, axis)
    dtype = np.cumsum(np.empty(0, a.dtype), dtype=dtype).dtype
    axis = normalize_axis_index(axis, a.ndim)
    a = a.astype(dtype).astype(np.intp if dtype.kind == "b" else dtype, copy=False)
    return on_device(api(f"cumulative_{name}", a, axis=axis, dtype=a.dtype), dtype)


TABLE[np.cumsum], TABLE[np.cumprod] = (functools.partial(_running, f) for f in ("sum", "prod"))
