"""Reductions and scans along the split axis.

Those that have a *combiner* run on each part, and it joins their results. Means, variances and
extremes are the `global_*` reductions, and their other forms are written in terms of those.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pdev_collectives.ops import statistics
from pdev_collectives.ops.movement import all_gather
from pdev_collectives.whole import moving
from pdev_collectives.whole.labels import Call, as_result, total
from pdev_collectives.whole.making import positions
from pdev_collectives.whole.table import rule
from pdev_core.autodiff.custom import stop_gradient
from pdev_core.base.arrays import DType
from pdev_core.eager.global_array import GlobalArray, joined, local_of
from pdev_core.eager.placement import apply
from pdev_core.eager.recording import recording
from pdev_core.model import primitives
from pdev_core.model.forms import normal_axes
from pdev_core.model.op import OPS, Attrs, Op
from pdev_core.ops.composing import along, conjugate, operand

Axes = tuple[int, ...]

_SAME_AS = {
    "add.reduce": "sum",
    "maximum.reduce": "max",
    "minimum.reduce": "min",
    "fmax.reduce": "nanmax",
    "fmin.reduce": "nanmin",
}


def _across(name: str, x: GlobalArray, axes: Axes, **options: Any) -> Any:
    """A `global_*` reduction, whose shards join along axis 0. The reduced axes are dropped."""
    if x._split not in axes:
        return getattr(np, name)(x, axes if axes[1:] else axes[0], **options)
    local: Any = x._local
    local = np.moveaxis(local, x._split, 0) if x._split else local
    moved = tuple(0 if axis == x._split else axis + (axis < x._split) for axis in axes)
    if name in ("max", "min") and recording.get() is None and min(x.lengths):
        # This can be fused with what makes `x`. A gradient would be shared unevenly among ties.
        local = getattr(np, name)(local, moved, keepdims=True)
    result = getattr(statistics, f"global_{name}")(local, moved if moved[1:] else 0, **options)
    if x._layout.is_known or name[-3:] not in ("max", "min"):
        return result
    # A trace cannot tell this collective's outline from inputs whose lengths it does not know.
    shape = tuple(length for axis, length in enumerate(x.shape) if axis not in axes)
    dtype = np.dtype(np.intp) if name.startswith("arg") else x.dtype
    return apply(primitives.fit, result, shape=shape, dtype=dtype)


def reduce(op: Op, inputs: Sequence[Any], attrs: Attrs, call: Call) -> Any:
    x, *mask = inputs
    if not isinstance(x, GlobalArray) or call.results is None:
        return NotImplemented
    axes, dtype = normal_axes(attrs.get("axis"), x.ndim), call.results[0][1]
    if x._split not in axes or 0 in x.shape or x.dtype.kind not in "biufcmM":
        return NotImplemented
    plain = OPS.get(op.name.removesuffix("_where"), op)
    name = _SAME_AS.get(plain.name, plain.name)
    options = {key: x for key, x in attrs.items() if key not in ("axis", "keepdims")}
    if plain.combiner is not None and name.removeprefix("nan") not in ("max", "min"):
        result = _combined(op, plain.combiner, x, mask, axes, dtype, **options)
    else:
        recipe = _RECIPES.get(name.removeprefix("nan"))
        if recipe is None:
            return NotImplemented
        if recipe is _extreme and options.pop("dtype", None) is not None:
            x = joined(x._local.astype(dtype, copy=False), x._split, cut=x._cut)
        if name.startswith("nan") and x.dtype.kind in "fcmM":
            mask = [functools.reduce(np.logical_and, mask, x == x)]
        result = recipe(name, x, mask[0] if mask else None, axes, **options)
        if plain.name in ("nanmax", "nanmin") and result is not NotImplemented:
            # This warns of a slice of NaNs, as NumPy does.
            result = apply(plain, result[None], axis=0)
    if result is NotImplemented:
        return result
    return as_result(np.expand_dims(result, axes) if attrs.get("keepdims") else result, dtype)


def _combined(
    op: Op, combiner: np.ufunc, x: GlobalArray, mask: Any, axes: Axes, result: DType, **options: Any
) -> Any:
    initial = options.pop("initial", None)
    if op.name in ("sum", "add.reduce") and options.get("dtype") is None:
        combined = _across("sum", x, axes)
    else:
        masks = [moving.broadcast_part(one, x._layout, x.device) for one in mask]
        if combiner is np.add and result.kind in "fc" and options.get("dtype") is None:
            options["dtype"] = statistics.accumulator(result, axes, x.ndim)
        partial = apply(op, x._local, *masks, axis=axes, keepdims=False, **options)
        if combiner is np.add:
            combined = total(partial, result)
        else:
            combined = combiner.reduce(all_gather(partial), 0)
    return combined if initial is None else combiner(combined, np.asarray(initial).astype(result))


def _count(x: GlobalArray, mask: Any, axes: Axes) -> Any:
    return np.sum(np.ones_like(x, bool) if mask is None else mask & np.ones_like(x, bool), axes)


def _mean(name: str, x: Any, mask: Any, axes: Axes, dtype: Any = None) -> Any:
    if mask is None and dtype is None:
        return _across("mean", x, axes)
    dtype = dtype or (float if x.dtype.kind in "biu" else statistics.accumulator(x.dtype, None, 0))
    return np.sum(x, axes, dtype, where=True if mask is None else mask) / _count(x, mask, axes)


def _spread(
    name: str, x: Any, mask: Any, axes: Axes, dtype: Any = None, ddof: Any = 0, **options: Any
) -> Any:
    if dtype is not None and np.dtype(dtype).kind not in "fc":  # NumPy rounds at each step then.
        return NotImplemented
    ddof, mean = options.get("correction", ddof), options.get("mean")
    if mask is None and dtype is None and mean is None:
        return _across(name[-3:], x, axes, ddof=ddof)
    if mean is None:
        mean = np.expand_dims(_mean(name, x, mask, axes, dtype), axes)
    deviations = x - mean if mask is None else np.where(mask, x - mean, 0)
    count = _count(x, mask, axes) - ddof
    variance = np.sum((deviations * conjugate(deviations)).real, axes) / np.maximum(count, 0)
    if name.startswith("nan"):
        variance = np.where(count > 0, variance, np.nan)
    return statistics.root(variance) if name.endswith("std") else variance


def _worst(name: str, dtype: DType) -> Any:
    """The value that loses to any other, or None if there is none at hand."""
    if dtype.kind == "f":
        return -math.inf if name.endswith("max") else math.inf
    return None


def _extreme(name: str, x: Any, mask: Any, axes: Axes, initial: Any = None) -> Any:
    plain = name[-3:]
    if initial is not None:
        initial = np.asarray(initial).astype(x.dtype)
    fill = _worst(name, x.dtype) if initial is None else initial
    if mask is not None and fill is None:
        return NotImplemented
    best = _across(plain, x if mask is None else np.where(mask, x, fill), axes)
    if initial is not None:
        return {"max": np.maximum, "min": np.minimum}[plain](best, initial)
    return best if mask is None else np.where(np.any(mask, axes), best, np.nan)


def _place_of_extreme(name: str, x: Any, mask: Any, axes: Axes) -> Any:
    if mask is not None:
        if (fill := _worst(name, x.dtype)) is None:
            return NotImplemented
        # This is 0, and raises NumPy's error for a slice of NaNs.
        zero = np.nanargmax(np.where(np.any(mask, axes), 0.0, np.nan)[None], 0)
        return _place_of_extreme(name, np.where(mask, x, fill), None, axes) + zero
    plain = f"arg{name[-3:]}"
    if len(axes) == 1:
        return _across(plain, x, axes)
    if not x._layout.is_known:
        return NotImplemented
    if x._split == 0:
        return getattr(statistics, f"global_{plain}")(x._local)
    # The first of several that tie is the first in C order, which is not the devices' order.
    hits = (x == _across(name[-3:], x, axes)) | (x != x)
    return np.min(np.where(hits, positions(x), x.size))


_RECIPES: dict[str, Any] = {
    "mean": _mean,
    "var": _spread,
    "std": _spread,
    "max": _extreme,
    "min": _extreme,
    "argmax": _place_of_extreme,
    "argmin": _place_of_extreme,
}


def scan(op: Op, inputs: Sequence[Any], attrs: Attrs) -> Any:
    """Each device scans its part, and then takes in the last result of those before it."""
    x, axis, combiner = inputs[0], attrs.get("axis"), op.combiner
    if axis is None and x.ndim > 1:
        return apply(op, x.ravel(), **attrs)
    if combiner is None or (axis or 0) % x.ndim != x._split or not x.size:
        return NotImplemented
    axis, scanned = x._split, apply(op, x._local, **attrs)
    # These two drop the sign of every element but the very first.
    if scanned.dtype.kind not in "biufc" or combiner in (np.gcd, np.hypot):
        return NotImplemented
    lasts = moving.whole(joined(scanned[along(axis, slice(-1, None))], axis))
    if combiner.identity is None:  # Then it is an extreme, which the first element leaves alone.
        first = moving.whole(joined(scanned, axis)[along(axis, slice(1))])
    else:
        # A sum starts from -0.0, since adding 0.0 would change that to 0.0.
        is_float_sum = combiner is np.add and scanned.dtype.kind in "fc"
        identity = -np.zeros((), scanned.dtype) if is_float_sum else combiner.identity
        first = np.full_like(lasts[along(axis, slice(1))], np.array(identity))
    carries = combiner.accumulate(np.concatenate([first, lasts], axis), axis, scanned.dtype)
    before = [sum(map(bool, x.lengths[:rank])) for rank in range(len(x.lengths))]
    carry = moving.rows_of(carries, axis, before, [count + 1 for count in before])
    return joined(combiner(scanned, carry, out=scanned), axis)


def _spread_about(
    name: str, x: Any, axis: Any = None, *, mean: Any, keepdims: bool = False, ddof: float = 0
) -> Any:
    """A mean that is given as a tensor or a global array is no attribute of an op."""
    x, axes = operand(x), normal_axes(axis, np.ndim(x))
    spread = _spread(
        name, x, x == x if name.startswith("nan") else None, axes, None, ddof, mean=mean
    )
    dtype = np.finfo(np.result_type(x, mean, 1.0)).dtype
    return as_result(np.expand_dims(spread, axes) if keepdims else spread, dtype)


for _name in ("var", "std", "nanvar", "nanstd"):
    rule(f"numpy.{_name}")(functools.partial(_spread_about, _name))


@rule("vecdot")
def _vecdot(a: Any, b: Any, *, axis: int, keepdims: bool = False, **options: Any) -> Any:
    products = np.vecdot(np.moveaxis(a, axis, -1), np.moveaxis(b, axis, -1), **options)
    return np.expand_dims(products, axis) if keepdims else products


@rule("average")
def _average(a: Any, weights: Any, *, axis: Any, keepdims: bool) -> Any:
    if weights is None:
        mean = np.mean(a, axis, keepdims=keepdims)
        count = math.prod(a.shape[i] for i in normal_axes(axis, a.ndim))
        return mean, as_result(np.full_like(mean, count), mean.dtype)
    a, weights, axes = operand(a), operand(weights), normal_axes(axis, np.ndim(a))
    if weights.shape != a.shape:
        others = tuple(i for i in range(a.ndim) if i not in axes)
        weights = np.expand_dims(np.transpose(weights, np.argsort(axes).tolist()), others)
    dtype = np.result_type(a.dtype, weights.dtype, *[float] * (a.dtype.kind in "biu"))
    scale = np.sum(weights, axes, dtype, keepdims=keepdims)
    mean = np.sum(np.multiply(a, weights, dtype=dtype), axes, keepdims=keepdims)
    # NumPy's own average of zeros raises its error if the weights sum to 0.
    if isinstance(scale, (np.ndarray, np.generic)):
        np.average(np.zeros((1, *scale.shape)), 0, np.expand_dims(scale, 0))
    else:
        own = local_of(scale)
        own = own + np.average(np.zeros_like(own)[None], 0, own[None])
        scale = scale._with_local(own) if isinstance(scale, GlobalArray) else own
    return mean / scale, as_result(np.zeros_like(mean) + scale, dtype)


@rule("linalg.vector_norm")
def _vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    if x._split not in normal_axes(axis, x.ndim) or isinstance(ord, str) or not x.size:
        return NotImplemented
    x, over = x if x.dtype.kind in "fc" else x.astype(float), {"axis": axis, "keepdims": keepdims}
    if ord == 2:
        return statistics.root(np.sum(np.square(abs(x) if x.dtype.kind == "c" else x), **over))
    if ord in (math.inf, -math.inf):
        return (np.max if ord > 0 else np.min)(abs(x), **over)
    if ord == 0:
        return np.sum((x != 0).astype(x.real.dtype), **over)
    return np.sum(abs(x), **over) if ord == 1 else np.sum(abs(x) ** ord, **over) ** (1 / ord)


@rule("linalg.norm")
def _norm(x: Any, *, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    axes = normal_axes(axis, x.ndim)
    if len(axes) == 1 or ord in (None, "fro", "f"):
        order = 2 if ord is None or len(axes) > 1 else ord
        return _vector_norm(x, axis=axes, keepdims=keepdims, ord=order)
    if ord in (2, -2, "nuc"):
        if x.ndim > 2:
            return NotImplemented
        result = getattr(np.linalg.svdvals(x), {2: "max", -2: "min", "nuc": "sum"}[ord])()
        return result[None, None] if keepdims else result
    summed = axes[0] if abs(ord) == 1 else axes[1]
    sums = np.linalg.vector_norm(x, axis=summed, keepdims=True, ord=1)
    return (np.max if ord > 0 else np.min)(sums, axes, keepdims=keepdims)


@rule("allclose")
def _allclose(a: Any, b: Any, **attrs: Any) -> Any:
    return np.all(np.isclose(a, b, **attrs))


@rule("array_equal")
def _array_equal(a: Any, b: Any, *, equal_nan: bool = False) -> Any:
    if np.shape(a) != np.shape(b):
        return False
    return np.all((a == b) | ((a != a) & (b != b)) if equal_nan else a == b)


@rule("nn.softmax")
def _softmax(x: GlobalArray, *, axis: Any) -> Any:
    shifted = _log_softmax(x, axis=axis)
    return shifted if shifted is NotImplemented else np.exp(shifted)


@rule("nn.log_softmax")
def _log_softmax(x: GlobalArray, *, axis: Any) -> Any:
    if x._split not in normal_axes(axis, x.ndim) or x.dtype.kind != "f" or not x.size:
        return NotImplemented
    x = x - stop_gradient(np.max(x, axis, keepdims=True))
    return x - apply(OPS["nn.logsumexp"], x, axis=axis, keepdims=True)


@rule("nn.standardize")
def _standardize(x: GlobalArray, *, axis: Any, epsilon: float) -> Any:
    if x._split not in normal_axes(axis, x.ndim) or x.dtype not in (np.float32, np.float64):
        return NotImplemented
    factor = 1 / np.sqrt(np.var(x, axis, keepdims=True) + epsilon)
    return (x - np.mean(x, axis, keepdims=True)) * factor, factor
