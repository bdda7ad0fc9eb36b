"""Running results along an axis, and the gradients of the ufuncs' `accumulate` and `reduce`."""

from __future__ import annotations

from typing import Any

import numpy as np

from pdev_core.base.arrays import Array
from pdev_core.eager.placement import apply
from pdev_core.model import rules
from pdev_core.model.gradients import Joint, unchanged
from pdev_core.model.op import OPS, Op, define
from pdev_core.model.rules import reduced_axes
from pdev_core.numpy_api.functions import numpy_op
from pdev_core.ops.composing import along, composed, nonzero, through
from pdev_core.ops.reductions import restored
from pdev_core.ops.signatures import Function
from pdev_core.ops.sizes import static_shape
from pdev_core.ops.slopes import floored
from pdev_core.ops.ufuncs import UFUNC_OPS, method_op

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
numpy_op(np.unwrap, rules.same_shape, gradient=(unchanged,))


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


# These are quicker than going through the accumulation.
_DIRECT_GRADIENTS = {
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
        op.gradient = (None,) if is_flat else op.gradient or _DIRECT_GRADIENTS.get(op.name, general)
        OPS[op.name] = op


for _ufunc in UFUNC_OPS:
    if (_ufunc.nin, _ufunc.nout, _ufunc.signature) == (2, 1, None):
        _declare_folds(_ufunc)
