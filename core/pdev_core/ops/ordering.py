"""Sorting and searching, and what follows from order: quantiles and interpolation."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from pdev_core.base.arrays import Array
from pdev_core.eager.placement import apply
from pdev_core.eager.shapes import static_shape
from pdev_core.model import forms, rules
from pdev_core.model.forms import Axes, Form, Kind, normal_axes
from pdev_core.model.op import OPS, Attrs, define
from pdev_core.ops.composing import missing, no_gradient, nonzero, through
from pdev_core.ops.declaring import Function, numpy_op


def _ranks(x: Array, *, axis: Any) -> Array:
    """Each element's place among those along some axes, once they are sorted."""
    axes = normal_axes(axis, x.ndim)
    last = range(x.ndim - len(axes), x.ndim)
    moved = np.moveaxis(x, axes, last)
    count = math.prod(moved.shape[last.start :])
    order = np.argsort(moved.reshape(*moved.shape[: last.start], count), stable=True)
    ranks = np.empty_like(order)
    np.put_along_axis(ranks, order, np.arange(count), -1)
    return np.moveaxis(ranks.reshape(moved.shape), last, axes)


_RANKS = define(
    "ranks", _ranks, forms.along(), lambda x, axis: (x.shape, np.intp), gradient=(None,)
)


def _reordered(g: Any, r: Any, x: Any, axis: int | None = -1, **_: Any) -> Any:
    """The result has the input's elements in another order, and sorting both pairs them up."""
    if axis is None:
        return _reordered(g, r, x.ravel(), 0).reshape(static_shape(x))
    in_order = np.take_along_axis(g, np.argsort(r, axis, stable=True), axis)
    return np.take_along_axis(in_order, apply(_RANKS, x, axis=axis), axis)


@rules.for_kernel
def _partition_rule(kernel: rules.Kernel, x: Any, *, kth: Any, **attrs: Any) -> Any:
    shape, dtype = rules.along_axis(kernel)(x, kth=np.zeros_like(kth), **attrs)
    length = shape[attrs.get("axis", -1) or 0]
    if math.prod(shape) and not all(-length <= k < length for k in np.ravel(kth)):
        raise ValueError(f"kth(={kth}) out of bounds ({length})")
    return shape, dtype


numpy_op(np.sort, forms.along(-1), rules.along_axis, gradient=(_reordered,))
numpy_op(np.sort_complex, forms.along(-1), rules.same_shape, gradient=(_reordered,))
numpy_op(
    np.partition, forms.along(-1), _partition_rule, gradient=(_reordered,), has_many_answers=True
)
numpy_op(np.argsort, forms.along(-1), rules.along_axis, gradient=(None,), has_many_answers=True)
numpy_op(np.argpartition, forms.along(-1), _partition_rule, gradient=(None,), has_many_answers=True)
numpy_op(
    np.lexsort, forms.OPAQUE, rules.miniature, inputs=None, parameters="keys axis", gradient=()
)
numpy_op(
    np.digitize,
    forms.subscripts("...,_->..."),
    lambda k: rules.miniature(k, fill=np.ones),
    inputs=2,
    gradient=(None, None),
)


def _searchsorted(a: Any, v: Any, sorter: Any, *, side: Any) -> Any:
    return np.searchsorted(a, v, side, sorter)


SEARCHSORTED = define(
    "searchsorted",
    _searchsorted,
    forms.subscripts(lambda a, v, sorter, **_: f"_,...,{'_' * sorter}->..."),
    rules.miniature(_searchsorted, fill=np.zeros),
    gradient=(),
)


def _order_statistic(function: Function, x: Array, *q: Any, **attrs: Any) -> Any:
    """Other tensors may share `x`. For an empty one, NumPy's nan forms forget the axes of `q`."""
    result = function(x, *q, **attrs | {"overwrite_input": False})
    if q and not x.size and function.__name__.startswith("nan"):
        return np.broadcast_to(result, np.shape(q[0]) + np.shape(result)).copy()
    return result


def _between_ranks(name: str) -> Function:
    """The rule of a quantile. That of the elements' ranks says which it lies between, and where."""

    def rule(g: Any, _r: Any, x: Any, *q: Any, **attrs: Any) -> Any:
        axes = normal_axes(attrs.get("axis"), x.ndim)
        ranks = np.where(np.isnan(x), math.nan, apply(_RANKS, x, axis=axes))
        place = apply(OPS[name], ranks, *q, **attrs | {"keepdims": True})
        return g.reshape(static_shape(place)) * np.fmax(1 - abs(ranks - place), 0)

    return rule


def _quantile_axes(inputs: forms.Ranks, results: forms.Ranks, attrs: Attrs) -> Axes:
    """The result has the axes of `q` first."""
    (x,), (result,) = forms.along().axes(inputs[:1], (results[0] - inputs[1],), attrs)
    return Axes((x, "_" * inputs[1]), ("_" * inputs[1] + result,))


@rules.for_kernel
def _quantile_rule(kernel: rules.Kernel, *inputs: Any, **attrs: Any) -> Any:
    return None if attrs.get("weights") is not None else rules.miniature(kernel)(*inputs, **attrs)


for _name in ("median", "quantile", "percentile", "nanmedian", "nanquantile", "nanpercentile"):
    _inputs = 1 if _name.endswith("median") else 2
    numpy_op(
        getattr(np, _name),
        forms.along() if _inputs == 1 else Form(Kind.ALONG_AXIS, _quantile_axes),
        _quantile_rule,
        inputs=_inputs,
        kernel=functools.partial(_order_statistic, getattr(np, _name)),
        gradient=(_between_ranks(_name), missing(f"the q of {_name}"))[:_inputs],
    )


def _interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> Any:
    if period is not None:
        raise no_gradient("interp with a period")
    x, xp, fp = (p * np.float64(1) for p in (x, xp, fp))  # as NumPy does: integers would wrap
    # With the last point twice, every x has an interval, and those beyond the ends are flat.
    i = np.searchsorted(xp[1:], x, "right")
    (x0, x1), (f0, f1) = ((p[i], np.concatenate([p[1:], p[-1:]])[i]) for p in (xp, fp))
    y = f0 + (f1 - f0) * np.where(x < x0, 0, x - x0) / nonzero(x1 - x0)
    y = y if left is None else np.where(x < xp[0], 0, y)
    return y if right is None else np.where(x > xp[-1], 0, y)


numpy_op(
    np.interp,
    forms.subscripts("...,_,_->..."),
    rules.miniature,
    inputs=3,
    gradient=through(_interp),
)
