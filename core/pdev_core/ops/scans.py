"""Running results and differences along an axis, and the methods of ufuncs."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from pdev_core.arrays import Array
from pdev_core.autodiff.rules import Joint
from pdev_core.op import OPS, Op, define
from pdev_core.ops import rules
from pdev_core.ops.composing import along, composed, nonzero, operand, through
from pdev_core.ops.functions import numpy_op
from pdev_core.ops.reductions import reduced_axes, restored
from pdev_core.ops.shapes import shapes_of
from pdev_core.ops.signatures import Function
from pdev_core.ops.sizes import static_shape
from pdev_core.ops.slopes import floored
from pdev_core.ops.ufuncs import UFUNC_OPS, method_op
from pdev_core.placement import apply
from pdev_core.structure import find
from pdev_core.tensor import Tensor
from pdev_core.values import per_rank

# The gradient of any accumulation is a linear recurrence, whose own gradient is another.


def _carry_back(terms: Array, links: Array) -> Array:
    """`s[i] = terms[i] + links[i] * s[i + 1]`, by solving first for every other element."""
    s = terms.astype(np.result_type(terms, links))
    if len(s) > 1:
        even, odd = links[::2], links[1::2]
        s[:-1:2] += even * s[1::2]
        s[::2] = _carry_back(s[::2], even[: len(odd)] * odd)
        s[1:-1:2] += odd * s[2::2]
    return s


def _carry_back_gradient(gs: Any, results: Any, inputs: Any, wanted: Any) -> list[Any]:
    carried = apply(_CARRY_BACK, gs[0][::-1], inputs[1][::-1])[::-1]
    return [carried, carried[:-1] * results[0][1:] if wanted[1] else None]


_CARRY_BACK: Op = define(
    "carry_back",
    _carry_back,
    lambda terms, links: (terms.shape, np.result_type(terms, links)),
    gradient=Joint(_carry_back_gradient),
)


def _accumulated(ufunc: np.ufunc) -> Function:
    """The rule of `ufunc.accumulate`, from those of `r[i] = ufunc(r[i - 1], x[i])`."""

    def rule(g: Any, r: Any, x: Any, axis: int = 0, **_: Any) -> Any:
        g, r, x = (np.moveaxis(t, axis, 0) for t in (g, r, x))
        by_earlier, by_element = UFUNC_OPS[ufunc].gradient
        step, zeros = (r[1:], r[:-1], x[1:]), np.zeros_like(g[1:])
        if by_earlier is not None:
            g = apply(_CARRY_BACK, g, by_earlier(zeros + 1, *step))
        rest = zeros if by_element is None else by_element(g[1:], *step)
        return np.moveaxis(np.concatenate([g[:1], rest]), 0, axis)

    return rule


def _cumsum(g: Any, _r: Any, _x: Any, axis: int | None = None, **_: Any) -> Any:
    total = np.flip(np.cumsum(np.flip(g, axis), axis), axis)
    return total.reshape(static_shape(_x)) if axis is None else total


def _cumprod(g: Any, r: Any, x: Any, axis: int | None = None, **_: Any) -> Any:
    if axis is None or not x.ndim:
        return _accumulated(np.multiply)(g, r, x.ravel()).reshape(static_shape(x))
    return _accumulated(np.multiply)(g, r, x, axis)


def _skipping_nan(rule: Function, identity: int) -> Function:
    def skipping(g: Any, r: Any, x: Any, **attrs: Any) -> Any:
        is_nan = np.isnan(x)
        return np.where(is_nan, 0, rule(g, r, np.where(is_nan, identity, x), **attrs))

    return skipping


numpy_op(np.cumsum, rules.along_axis, gradient=(_cumsum,))
numpy_op(np.cumprod, rules.along_axis, gradient=(_cumprod,))
numpy_op(np.nancumsum, rules.along_axis, gradient=(_skipping_nan(_cumsum, 0),))
numpy_op(np.nancumprod, rules.along_axis, gradient=(_skipping_nan(_cumprod, 1),))
numpy_op(np.unwrap, rules.same_shape, gradient=(rules.unchanged,))


def _cumulative(function: Function, identity: int) -> Function:
    def recipe(
        x: Any, /, *, axis: Any = None, dtype: Any = None, include_initial: bool = False
    ) -> Any:
        if axis is None and x.ndim > 1:
            return NotImplemented
        result = function(x, axis, dtype)
        if not include_initial:
            return result
        widths = [(0, 0)] * result.ndim
        widths[axis or 0] = (1, 0)
        return np.pad(result, tuple(widths), constant_values=identity)

    return recipe


composed(np.cumulative_sum)(_cumulative(np.cumsum, 0))
composed(np.cumulative_prod)(_cumulative(np.cumprod, 1))


# The methods of ufuncs


def _reduced(ufunc: np.ufunc) -> Any:
    def last_of_accumulation(
        x: Any, axis: Any = 0, keepdims: bool = False, initial: Any = None, **attrs: Any
    ) -> Any:
        axes = reduced_axes(axis, x.ndim)
        for one in axes:
            if initial is not None and one == axes[-1]:
                first = np.full_like(x[along(one, slice(1))], initial)
                x = np.concatenate([first, x], one)
            x = ufunc.accumulate(x, one)[along(one, slice(-1, None))]
        return np.sum(x, axes, keepdims=keepdims)  # of one element, or of none in an empty shard

    return through(last_of_accumulation)


def _shared_by(share: Function) -> Any:
    """The gradient of a reduction in which an element's slope follows from it and the result."""

    def rule(g: Any, r: Any, x: Any, axis: Any = 0, keepdims: bool = False, **attrs: Any) -> Any:
        return restored(g, axis, keepdims) * share(x, restored(r, axis, keepdims))

    return (rule,)


_SHORT_CUTS = {
    "logaddexp.reduce": _shared_by(lambda x, r: np.exp(x - floored(r))),
    "logaddexp2.reduce": _shared_by(lambda x, r: np.exp2(x - floored(r))),
    "hypot.reduce": _shared_by(lambda x, r: x / nonzero(r)),
    "fmax.reduce": OPS["max"].gradient,
    "fmin.reduce": OPS["min"].gradient,
}


def _declare_folds(ufunc: np.ufunc) -> None:
    is_flat = "dd->d" not in ufunc.types
    for method, general in [("reduce", _reduced(ufunc)), ("accumulate", (_accumulated(ufunc),))]:
        op = method_op(ufunc, method)
        op.gradient = (None,) if is_flat else op.gradient or _SHORT_CUTS.get(op.name, general)
        OPS[op.name] = op


for _ufunc in UFUNC_OPS:
    if (_ufunc.nin, _ufunc.nout, _ufunc.signature) == (2, 1, None):
        _declare_folds(_ufunc)


# Differences


def _cut(x: Any, axis: int, start: int | None, stop: int | None) -> Any:
    return x[along(axis, slice(start, stop))]


@composed(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    a = operand(a)
    if n < 0 or not a.ndim:
        return NotImplemented
    axis = normalize_axis_index(axis, a.ndim)

    def as_rows(end: Any) -> Any:
        if end.ndim:
            return end
        shapes = [(*shape[:axis], 1, *shape[axis + 1 :]) for shape in shapes_of(a)]
        return (
            np.broadcast_to(end, per_rank(shapes))
            if isinstance(end, Tensor)
            else np.full(per_rank(shapes), end, like=like)
        )

    if n and (prepend is not None or append is not None):
        like = find((a, prepend, append), Tensor)[0]
        parts = [as_rows(operand(x)) for x in (prepend, a, append) if x is not None]
        a = np.concatenate(parts, axis)
    difference = np.not_equal if a.dtype == bool else np.subtract
    for _ in range(n):
        a = difference(_cut(a, axis, 1, None), _cut(a, axis, None, -1))
    return a


@composed(np.ediff1d)
def _ediff1d(ary: Any) -> Any:
    return np.subtract(ary.ravel()[1:], ary.ravel()[:-1])


@composed(np.trapezoid)
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y = operand(y)
    axis = normalize_axis_index(axis, y.ndim)
    if x is not None and (x := operand(x)).ndim == 1:
        dx = np.diff(x)[(slice(None), *[None] * (y.ndim - 1 - axis))]
    elif x is not None:
        dx = np.diff(x, axis=axis)
    return np.sum(dx * (_cut(y, axis, 1, None) + _cut(y, axis, None, -1)) / 2.0, axis)


def _slopes(f: Any, spacing: Any, edge_order: int) -> Any:
    """`np.gradient` along the last axis: the slopes of the parabolas through three points."""
    if np.ndim(spacing):
        widths = np.diff(spacing if spacing.dtype.kind in "fc" else spacing.astype(float))
        before, after, first, last = widths[:-1], widths[1:], widths[:1], widths[-1:]
    else:
        widths = before = after = first = last = spacing
    chords = np.diff(f) / widths
    bends = np.diff(chords) / (before + after)
    start, end = chords[..., :1], chords[..., -1:]
    if edge_order == 2:
        start, end = start - bends[..., :1] * first, end + bends[..., -1:] * last
    if np.ndim(spacing):
        inner = chords[..., :-1] + bends * before
    else:
        inner = (f[..., 2:] - f[..., :-2]) / (2 * spacing)
    return np.concatenate([start, inner, end], -1, dtype=f.dtype)


@composed(np.gradient)
def _gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    f, spacings = operand(f), [x if np.isscalar(x) else operand(x) for x in varargs or [1.0]]
    axes = normalize_axis_tuple(range(f.ndim) if axis is None else axis, f.ndim)
    if len(spacings) == 1 and not np.ndim(spacings[0]):
        spacings *= len(axes)
    shortest = min([shape[i] for shape in shapes_of(f) for i in axes], default=0)
    is_usual = f.dtype.kind in "iufc" and edge_order in (1, 2) and shortest > edge_order
    if not is_usual or len(spacings) != len(axes) or max(map(np.ndim, spacings)) > 1:
        return NotImplemented
    f = f if f.dtype.kind in "fc" else f.astype(float)
    results = [
        np.moveaxis(_slopes(np.moveaxis(f, one, -1), spacing, edge_order), -1, one)
        for one, spacing in zip(axes, spacings)
    ]
    return results[0] if len(results) == 1 else tuple(results)
