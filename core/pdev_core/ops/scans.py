"""Running results along an axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from pdev_core.base.arrays import Array
from pdev_core.eager.placement import apply
from pdev_core.eager.shapes import static_shape
from pdev_core.model import forms, rules
from pdev_core.model.forms import Kind
from pdev_core.model.gradients import Joint, unchanged
from pdev_core.model.op import Op, define
from pdev_core.ops.declaring import Function, numpy_op
from pdev_core.ops.ufuncs import UFUNC_OPS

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


def _carry_back_gradient(
    gs: Sequence[Any], results: Any, inputs: Any, wanted: Sequence[bool]
) -> list[Any]:
    carried = apply(_CARRY_BACK, gs[0][::-1], inputs[1][::-1])[::-1]
    return [carried, carried[:-1] * results[0][1:] if wanted[1] else None]


_CARRY_BACK: Op = define(
    "carry_back",
    _carry_back,
    forms.along(0, Kind.SCAN),
    lambda terms, links: (terms.shape, np.result_type(terms, links)),
    gradient=Joint(_carry_back_gradient),
)


def accumulated(ufunc: np.ufunc) -> Function:
    """The rule of `ufunc.accumulate`, from those of `r[i] = ufunc(r[i - 1], x[i])`."""

    def rule(g: Any, r: Any, x: Any, axis: int = 0, **_: Any) -> Any:
        g, r, x = (np.moveaxis(t, axis, 0) for t in (g, r, x))
        by_earlier, by_element = cast(Any, UFUNC_OPS[ufunc].gradient)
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
        return accumulated(np.multiply)(g, r, x.ravel()).reshape(static_shape(x))
    return accumulated(np.multiply)(g, r, x, axis)


def _skipping_nan(rule: Function, identity: int) -> Function:
    def skipping(g: Any, r: Any, x: Any, **attrs: Any) -> Any:
        is_nan = np.isnan(x)
        return np.where(is_nan, 0, rule(g, r, np.where(is_nan, identity, x), **attrs))

    return skipping


numpy_op(np.cumsum, forms.SCAN, combiner=np.add, gradient=(_cumsum,))
numpy_op(np.cumprod, forms.SCAN, combiner=np.multiply, gradient=(_cumprod,))
numpy_op(np.nancumsum, forms.SCAN, combiner=np.add, gradient=(_skipping_nan(_cumsum, 0),))
numpy_op(np.nancumprod, forms.SCAN, combiner=np.multiply, gradient=(_skipping_nan(_cumprod, 1),))
numpy_op(np.unwrap, forms.along(-1), rules.same_shape, gradient=(unchanged,))
