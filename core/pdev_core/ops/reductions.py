"""Reductions. In each gradient rule `x` is the input, and `r` the result.

A rule may also get a `mask` of the elements that count: those of `where=`, or those that are not
NaN. It need not care what it gives for the others.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pdev_core.base.arrays import Array, DType, suit_blas
from pdev_core.eager.shapes import shapes_of
from pdev_core.model import forms, rules
from pdev_core.model.attributes import PerDevice, per_rank
from pdev_core.model.forms import Axes, normal_axes
from pdev_core.model.gradients import Joint
from pdev_core.model.op import Op, Shortcut, define
from pdev_core.ops.composing import conjugate, nonzero
from pdev_core.ops.creation import full
from pdev_core.ops.declaring import Function, numpy_op

_PLAIN_OPTIONS = {"axis", "keepdims", "dtype"}


def restored(reduced: Any, axis: Any = None, keepdims: bool = False, **_: Any) -> Any:
    """A reduction's result or gradient, shaped to broadcast against its input."""
    return reduced if keepdims or axis is None or axis == 0 else np.expand_dims(reduced, axis)


def _summing(x: Any) -> DType:
    return np.promote_types(x.dtype, np.float32)


def _count(x: Any, mask: Any, axis: Any, ddof: float = 0) -> Any:
    """n - ddof, where each result is reduced from n elements. It is a divisor, and never 0."""
    if mask is not None:
        dtype = np.promote_types(np.finfo(x.dtype).dtype, np.float32)
        return nonzero(np.sum(mask, axis, dtype, keepdims=True) - ddof)
    if x._value.spec.shapes is None:  # only the devices know, and the tape has kept the value
        return np.maximum(np.sum(np.ones_like(x, float), axis, keepdims=True) - ddof, 1e-300)
    sizes = [math.prod([s[i] for i in normal_axes(axis, len(s))]) for s in x.shapes]
    count = per_rank([float(n - ddof) if n > ddof else math.nan if n else 1.0 for n in sizes])
    return full((), count, _summing(x)) if type(count) is PerDevice else count


def _divided(g: Any, count: Any) -> Any:
    """A Python number would take the dtype of `g`, and a count may overflow float16."""
    return g * (1 / count) if type(count) is float else g / count


def _sum(g: Any, *_: Any, **attrs: Any) -> Any:
    return restored(g, **attrs)


def _mean_into(x: Array, *, out: Array, count: np.intp, **attrs: Any) -> None:
    np.divide(np.add.reduce(x, out=out, **attrs), count, out, casting="unsafe")


def _mean_shortcut(axes: Axes, result: Array, x: Array, /, **attrs: Any) -> Shortcut | None:
    if x.size and (total := _sum_shortcut(axes, result, x, **attrs)):
        return Shortcut(
            _mean_into, {**(total.attrs or {}), "count": np.intp(x.size // result.size)}
        )
    return None


def _sum_shortcut(axes: Axes, result: Array, x: Array, /, **attrs: Any) -> Shortcut | None:
    if x.ndim and suit_blas(result, x) and attrs.keys() <= _PLAIN_OPTIONS:
        return Shortcut(np.add.reduce, {"axis": None, **attrs})
    return None


def _mean(g: Any, _r: Any, _x: Any, mask: Any = None, **attrs: Any) -> Any:
    return _divided(restored(g, **attrs), _count(_x, mask, attrs.get("axis")))


def _extreme(g: Any, r: Any, x: Any, mask: Any = None, **attrs: Any) -> Any:
    """Elements that tie share equally. A NaN wins, as it does in the reduction itself."""
    wins = (x == restored(r, **attrs)) | np.isnan(x)
    wins = wins if mask is None else wins & mask
    return np.where(wins, restored(g, **attrs) / _count(g, wins, attrs.get("axis")), 0)


def _product_of_others(x: Any, axis: int) -> Any:
    """For each element, the product of the others along an axis. Division would fail at zeros."""
    x = np.moveaxis(x, axis, 0)
    one = np.ones_like(x[:1])
    before = np.cumprod(np.concatenate([one, x[:-1]]), 0)
    after = np.cumprod(np.concatenate([one, x[:0:-1]]), 0)[::-1]
    return np.moveaxis(before * after, 0, axis)


def _prod(g: Any, _r: Any, x: Any, mask: Any = None, initial: Any = None, **attrs: Any) -> Any:
    x = x if mask is None else np.where(mask, x, 1)
    g = restored(g, **attrs) if initial is None else restored(g, **attrs) * initial
    for axis in normal_axes(attrs.get("axis"), x.ndim):
        g, x = g * _product_of_others(x, axis), np.prod(x, axis, keepdims=True)
    return g


def _var(g: Any, _r: Any, x: Any, mask: Any = None, mean: Any = None, **attrs: Any) -> Any:
    x = x if mask is None else np.where(mask, x, 0)
    axis, ddof = attrs.get("axis"), attrs.get("correction", attrs.get("ddof", 0))
    if mean is None:
        # np.mean would warn again of an empty shard. A reciprocal would not give NumPy's mean.
        mean = np.sum(x, axis, _summing(x), keepdims=True) / _count(x, mask, axis)
    return _divided(restored(g, **attrs), _count(x, mask, axis, ddof) / 2) * conjugate(x - mean)


def _std(g: Any, r: Any, x: Any, mask: Any = None, **attrs: Any) -> Any:
    return _var(g / (2 * nonzero(r)), r, x, mask, **attrs)


def _within_mask(rule: Function, skips_nan: bool) -> Function:
    def masked(g: Any, r: Any, x: Any, *where: Any, **attrs: Any) -> Any:
        mask = ~np.isnan(x) if skips_nan else np.ones_like(x, bool)
        if where:
            mask = np.logical_and(mask, *where)
        return np.where(mask, rule(g, r, x, mask, **attrs), 0)

    return masked


def _reduce_where(function: Function, x: Any, mask: Any, **attrs: Any) -> Any:
    return function(x, where=mask, **attrs)


@rules.for_kernel
def _where_rule(kernel: rules.Kernel, x: Any, mask: Any, **attrs: Any) -> Any:
    np.broadcast_to(mask, np.shape(x))
    return rules.reducing(lambda x, **attrs: kernel(x, rules.shrunk(mask), **attrs))(x, **attrs)


WITH_WHERE: dict[Function, Op] = {}  # For each reduction, the op that has `where=` as an input.


def _declare(function: Function, rule: Any, *aliases: Function, **properties: Any) -> None:
    name, kernel = function.__name__, functools.partial(_reduce_where, function)
    skips_nan = name.startswith("nan")
    masked_rule = rule and _within_mask(rule, skips_nan)
    gradient = (masked_rule if skips_nan else rule,)
    numpy_op(function, forms.REDUCTION, aliases=aliases, gradient=gradient, **properties)
    op = define(
        f"{name}_where", kernel, forms.REDUCTION, _where_rule(kernel), gradient=(masked_rule, None)
    )
    WITH_WHERE.update(dict.fromkeys([function, *aliases], op))


_declare(np.sum, _sum, combiner=np.add, shortcut=_sum_shortcut)
_declare(np.prod, _prod, combiner=np.multiply)
_declare(np.mean, _mean, shortcut=_mean_shortcut)
_declare(np.var, _var)
_declare(np.std, _std)
_declare(np.max, _extreme, np.amax)
_declare(np.min, _extreme, np.amin)
_declare(np.nansum, _sum, combiner=np.add)
_declare(np.nanprod, _prod, combiner=np.multiply)
_declare(np.nanmean, _mean)
_declare(np.nanvar, _var)
_declare(np.nanstd, _std)
_declare(np.nanmax, _extreme)
_declare(np.nanmin, _extreme)
_declare(np.any, None, combiner=np.logical_or)
_declare(np.all, None, combiner=np.logical_and)
for _function in (np.argmax, np.argmin, np.nanargmax, np.nanargmin):
    numpy_op(_function, forms.REDUCTION, gradient=(None,))
numpy_op(np.count_nonzero, forms.REDUCTION, gradient=(None,), combiner=np.add)


def _average_kernel(a: Any, weights: Any, **attrs: Any) -> Any:
    return np.average(a, weights=weights, returned=True, **attrs)


def _average_gradient(
    gs: Sequence[Any],
    results: Any,
    inputs: Any,
    wanted: Sequence[bool],
    *,
    axis: Any,
    keepdims: bool,
) -> list[Any]:
    (a, weights), (mean, total) = inputs, [restored(r, axis, keepdims) for r in results]
    g, g_total = [0 if g is None else restored(g, axis, keepdims) for g in gs]
    if weights is None:
        return [g / total, None]
    is_whole = shapes_of(weights) == shapes_of(a)
    axes = tuple(range(np.ndim(a))) if is_whole else normal_axes(axis, a.ndim)
    kept = tuple(i for i in range(np.ndim(a)) if i not in axes)
    order = np.argsort(axes).tolist()
    spread = np.expand_dims(np.transpose(weights, order), kept)
    by_weight = np.sum(g / total * (a - mean) + g_total, kept)
    return [g / total * spread, np.transpose(by_weight, np.argsort(order).tolist())]


AVERAGE = define(
    "average",
    _average_kernel,
    forms.OPAQUE,
    rules.miniature(_average_kernel, fill=np.ones),
    gradient=Joint(_average_gradient),
    results=lambda _: 2,
)
