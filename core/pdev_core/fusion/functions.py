"""NumPy's functions that are not ufuncs, on lazy arrays. Each does NumPy's own arithmetic."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from pdev_core.fusion import lazy
from pdev_core.fusion.lazy import FUNCTIONS, Lazy, converted, dtype_of, joined, mapped
from pdev_core.fusion.native import numpys_private
from pdev_core.fusion.nodes import CAST, WHERE, Box, UnfusibleError
from pdev_core.model.forms import normal_axes

# Some versions of `np.where` round a Python integer to float64 on its way to float32.
_WHERE_ROUNDS_ONCE = float(np.where(False, np.float32(0), 2**60 + 2**36 + 1)) > 2**60


def _result_type(*operands: Any) -> Any:
    return np.result_type(*[x(0) if type(x) is type else x for x in map(dtype_of, operands)])


def _where(condition: Any, x: Any, y: Any) -> Lazy:
    dtype = _result_type(x, y)
    rounds_once = dtype.kind == "f" and _WHERE_ROUNDS_ONCE
    sides = [converted(one) if rounds_once and dtype_of(one) is int else one for one in (x, y)]
    operands = [converted(condition, np.dtype(bool)), *[converted(one, dtype) for one in sides]]
    order = lazy.order_of([one for one in (condition, x, y) if type(one) is Lazy])
    return mapped(WHERE, operands, dtype, order)


def _clip(x: Any, low: Any, high: Any) -> Any:
    if low is None or high is None:
        return np.minimum(x, high) if low is None else np.maximum(x, low)
    return numpys_private("_core.umath.clip")(x, low, high)


def _full_like(x: Lazy, fill_value: Any, dtype: Any = None, order: str = "K") -> Lazy:
    value = converted(fill_value, np.dtype(dtype or x.dtype)).broadcast_to(x.shape)
    return mapped(CAST, [value], value.dtype, {"K": x.axes_by_stride()}[order])


def _floats(*arrays: Any) -> None:
    if not all(type(x) is Lazy and x.dtype.kind == "f" for x in arrays):
        raise UnfusibleError("NumPy treats other operands in other ways")


def _isclose(x: Any, y: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Any:
    _floats(x, y)
    if not math.isfinite(atol + rtol):
        raise UnfusibleError("NumPy warns of this")
    with np.errstate(invalid="ignore"):
        return (abs(x - y) <= atol + rtol * abs(y)) & (abs(y) < np.inf) | (x == y)


def _nan_to_num(x: Any, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    _floats(_unbroadcast(x))
    limits, result = np.finfo(x.dtype), np.where(np.isnan(x), converted(nan, x.dtype), x)
    for infinity, given, limit in (np.inf, posinf, limits.max), (-np.inf, neginf, limits.min):
        instead = converted(limit if given is None else given, x.dtype)
        result = np.where(x == infinity, instead, result)
    return result


# Reductions


def _reducing(ufunc: np.ufunc, x: Lazy, axis: Any = None, **options: Any) -> Lazy:
    return lazy.reduce(ufunc, x, axis, **options)


def _divided(total: Lazy, count: Any) -> Any:
    quotient: Any = np.true_divide(total, np.intp(count))
    return quotient.astype(total.dtype, copy=False)


def _mean(x: Lazy, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Any:
    total = lazy.reduce(
        np.add, x, axis, dtype or (None if x.dtype.kind == "f" else float), keepdims
    )
    return _divided(total, x.size // total.size)


def _var(x: Lazy, axis: Any = None, ddof: int = 0, keepdims: bool = False) -> Any:
    total = lazy.reduce(np.add, np.square(x - _mean(x, axis, keepdims=True)), axis, None, keepdims)
    if (count := x.size // total.size - operator.index(ddof)) <= 0:
        raise UnfusibleError("NumPy warns of this")
    return _divided(total, count)


def _nansum(x: Any, **options: Any) -> Any:
    _floats(x)
    return np.sum(np.where(np.isnan(_unbroadcast(x)), 0, x), **options)


def _norm(x: Lazy, *, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    _floats(x)
    if ord not in (None, 2) or type(axis) is not int:
        raise UnfusibleError("NumPy sums a whole array with BLAS, and other norms in other ways")
    return np.sqrt(lazy.reduce(np.add, x * x, axis, None, keepdims))


# Moves


def _moved(function: Any, x: Lazy, *args: Any, **kwargs: Any) -> Lazy:
    """An empty array whose lengths are the numbers of its axes shows where each one goes."""
    return x.transpose(function(np.empty(range(x.ndim)), *args, **kwargs).shape)


def _reshaped(function: Any, x: Lazy, *args: Any, **kwargs: Any) -> Lazy:
    return x.reshape(function(np.broadcast_to(0, x.shape), *args, **kwargs).shape)


def _flip(x: Lazy, axis: Any = None) -> Lazy:
    axes = normal_axes(axis, x.ndim)
    return x[tuple(slice(None, None, -1 if i in axes else 1) for i in range(x.ndim))]


def _unbroadcast(x: Lazy) -> Lazy:
    if any(length > 1 and not stride for length, stride in zip(x.shape, x.strides)):
        raise UnfusibleError("NumPy may lay the result out in another order")
    return x


def _concatenate(arrays: Sequence[Lazy], axis: int = 0) -> Lazy:
    axis, start = normalize_axis_index(axis, arrays[0].ndim), 0
    pieces: list[tuple[Box, Any]] = []
    for x in map(_unbroadcast, arrays):
        box = [*map(range, x.shape)]
        box[axis] = range(start, start := start + x.shape[axis])
        pieces.append((tuple(box), x))
    shape = (*arrays[0].shape[:axis], start, *arrays[0].shape[axis + 1 :])
    return joined(shape, _result_type(*arrays), pieces)


def _stack(arrays: Sequence[Any], axis: int = 0) -> Lazy:
    return _concatenate([_reshaped(np.expand_dims, x, axis) for x in arrays], axis)


def _cross(a: Lazy, b: Lazy) -> Lazy:
    if (a.shape[-1], b.shape[-1]) != (3, 3) or a.dtype != b.dtype:
        raise UnfusibleError("NumPy has other formulas for these")
    pairs = (1, 2), (2, 0), (0, 1)
    return _stack([a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in pairs], -1)


def _roll(x: Lazy, shift: Any, axis: Any = None) -> Lazy:
    for count, along in np.broadcast(shift, 0 if axis is None and x.ndim == 1 else axis):
        before = (slice(None),) * normalize_axis_index(along, x.ndim)
        cut = -operator.index(count) % x.shape[along]
        x = _concatenate([x[(*before, slice(cut, None))], x[(*before, slice(cut))]], along)
    return x


def _pad(x: Lazy, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Lazy:
    widths = np.broadcast_to(pad_width, (x.ndim, 2)).tolist()
    if sum(length > 1 for length in x.shape) < x.ndim:
        raise UnfusibleError("NumPy may lay the result out in another order")
    if mode == "constant":
        shape = tuple(n + low + high for n, (low, high) in zip(x.shape, widths))
        inside = tuple(range(low, low + n) for n, (low, _) in zip(x.shape, widths))
        return joined(shape, x.dtype, [(inside, x), (tuple(map(range, shape)), constant_values)])
    if np.max(widths) > _WIDEST_MARGIN:
        raise UnfusibleError("each row of a margin would be a loop of its own")
    for axis, (low, high) in enumerate(widths):
        # Padding the numbers of the rows shows which ones the margins have.
        rows = np.pad(np.arange(x.shape[axis]), (low, high), _COPYING_MODES[mode]).tolist()
        margins = [
            x[(*[slice(None)] * axis, i, None)] for i in rows[:low] + rows[len(rows) - high :]
        ]
        x = _concatenate([*margins[:low], x, *margins[low:]], axis)
    return x


_WIDEST_MARGIN = 32
_COPYING_MODES: dict[str, Any] = {mode: mode for mode in ("edge", "wrap", "reflect", "symmetric")}
_REDUCING = {
    np.sum: np.add,
    np.max: np.maximum,
    np.min: np.minimum,
    np.any: np.logical_or,
    np.all: np.logical_and,
}

FUNCTIONS.update(
    {
        np.where: _where,
        np.clip: _clip,
        np.full_like: _full_like,
        np.zeros_like: functools.partial(_full_like, fill_value=0),
        np.ones_like: functools.partial(_full_like, fill_value=1),
        np.copy: lambda x, order="K": x.astype(x.dtype, order),
        np.isclose: _isclose,
        np.nan_to_num: _nan_to_num,
        np.nansum: _nansum,
        np.mean: _mean,
        np.var: _var,
        np.std: lambda *args, **kwargs: np.sqrt(_var(*args, **kwargs)),
        np.linalg.norm: _norm,
        np.linalg.vector_norm: _norm,
        np.cross: _cross,
        np.stack: _stack,
        np.transpose: Lazy.transpose,
        np.broadcast_to: Lazy.broadcast_to,
        np.flip: _flip,
        np.concatenate: _concatenate,
        np.roll: _roll,
        np.pad: _pad,
        np.shape: lambda x: x.shape,
        np.ndim: lambda x: x.ndim,
        np.size: lambda x: math.prod(x.shape),
        np.may_share_memory: lambda x, y: x.memory is y.memory,
        **{f: functools.partial(_reducing, ufunc) for f, ufunc in _REDUCING.items()},
        **{
            f: functools.partial(_moved, f) for f in (np.swapaxes, np.moveaxis, np.matrix_transpose)
        },
        **{f: functools.partial(_reshaped, f) for f in (np.expand_dims, np.squeeze, np.reshape)},
    }
)
