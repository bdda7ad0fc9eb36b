"""Activation functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from pdev_core.base.arrays import Array
from pdev_core.eager.placement import apply
from pdev_core.fusion.lazy import Lazy
from pdev_core.model import forms
from pdev_core.model.op import Op, define
from pdev_core.ops.nn.calling import call, float_dtype, floats_like, masked, real_dtype, working
from pdev_core.ops.nn.gaussian import DENSITY_AT_0, FAR, tail_and_bell

_BLOCK = 1 << 14  # elements: the temporaries of a long formula then stay in cache


def _relu(x: Any) -> Any:
    return np.maximum(x, real_dtype(x).type(0))


def _where_positive(g: Array, x: Array) -> Any:
    return masked(g, x > 0)


_WHERE_POSITIVE: Op = define(
    "nn.where_positive",
    _where_positive,
    forms.ELEMENTWISE,
    floats_like,
    gradient=(lambda g, _r, _g, x: apply(_WHERE_POSITIVE, g, x), None),
)
_RELU = define(
    "nn.relu",
    _relu,
    forms.ELEMENTWISE,
    lambda x: (np.shape(x), real_dtype(x)),
    gradient=(lambda g, r, _x: apply(_WHERE_POSITIVE, g, r),),
)


def relu(x: Any) -> Any:
    """`maximum(x, 0)`, whose gradient at 0 is 0."""
    return call(_RELU, x)


def _in_blocks(formula: Callable[..., Array], x: Any, /, **attrs: Any) -> Array:
    """An elementwise formula for vectors of floats, whose `exp` may saturate."""
    dtype = float_dtype(x)
    with np.errstate(over="ignore", under="ignore"):
        if type(x) is Lazy:
            return formula(x.astype(dtype, "C"), **attrs)
        flat, result = np.ravel(x), np.empty(np.size(x), dtype)
        for start in range(0, flat.size, _BLOCK):
            block = flat[start : start + _BLOCK].astype(working(dtype), copy=False)
            result[start : start + _BLOCK] = formula(block, **attrs)
    return result.reshape(np.shape(x))


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


_SIGMOID = define(
    "nn.sigmoid",
    partial(_in_blocks, _sigmoid),
    forms.ELEMENTWISE,
    floats_like,
    gradient=(lambda g, r, _x: g * (r * (1 - r)),),
)


def sigmoid(x: Any) -> Any:
    """`1 / (1 + exp(-x))`."""
    return call(_SIGMOID, x)


# The approximate gelu is x * sigmoid(_LINEAR * x + _CUBIC * x**3), the usual formula with tanh.
_LINEAR = math.sqrt(8 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def _near(x: Array) -> Array:
    near: Array = np.minimum(np.maximum(x, -FAR), FAR)
    return near


def _gelu(x: Array, *, approximate: bool) -> Any:
    if approximate:
        near = _near(x)
        gate = _sigmoid(near * (_LINEAR + _CUBIC * near * near))
        gate *= np.maximum(x, -FAR)  # -inf * 0 would be NaN
        return gate
    distance = np.minimum(np.abs(x), FAR)
    dip, _ = tail_and_bell(distance)
    dip *= distance  # how far it lies below relu, which is the same on both sides
    return np.subtract(np.maximum(x, 0), dip, out=dip)


def _gelu_slope(x: Array, *, approximate: bool) -> Any:
    x = _near(x)
    if approximate:
        gate = _sigmoid(x * (_LINEAR + _CUBIC * x * x))
        return gate + x * gate * (1 - gate) * (_LINEAR + 3 * _CUBIC * x * x)
    tail, bell = tail_and_bell(np.abs(x))
    return np.abs((x > 0) - tail) + DENSITY_AT_0 * x * bell


def _gelu_curvature(g: Any, _r: Any, x: Any, *, approximate: bool) -> Any:
    x = np.clip(x.astype(working(x.dtype), copy=False), -FAR, FAR)
    square = x * x
    if not approximate:
        return g * (DENSITY_AT_0 * np.exp(-0.5 * square) * (2 - square))
    gate, rate = sigmoid(x * (_LINEAR + _CUBIC * square)), _LINEAR + 3 * _CUBIC * square
    bend = 2 * rate + x * (1 - 2 * gate) * rate * rate + 6 * _CUBIC * square
    return g * (gate * (1 - gate) * bend)


_GELU_SLOPE = define(
    "nn.gelu_slope",
    partial(_in_blocks, _gelu_slope),
    forms.ELEMENTWISE,
    floats_like,
    gradient=(_gelu_curvature,),
)
_GELU = define(
    "nn.gelu",
    partial(_in_blocks, _gelu),
    forms.ELEMENTWISE,
    floats_like,
    gradient=(lambda g, _r, x, **attrs: g * apply(_GELU_SLOPE, x, **attrs),),
)


def gelu(x: Any, approximate: bool = False) -> Any:
    """`x` times the normal distribution's cumulative function at `x`, or its `tanh` formula."""
    return call(_GELU, x, approximate=bool(approximate))
