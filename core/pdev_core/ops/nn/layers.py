"""`bias_add`, `layer_norm` and `div_no_nan`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pdev_core.base.arrays import Array
from pdev_core.eager.placement import apply
from pdev_core.model import forms, rules
from pdev_core.model.gradients import Joint, unchanged
from pdev_core.model.op import Op, define
from pdev_core.ops.nn.calling import as_axis, axes_of, call, float_dtype, floats_like, working


def _bias_add_rule(x: Any, bias: Any) -> rules.Outline:
    if np.ndim(bias) != 1 or np.shape(x)[-1:] != bias.shape:
        raise ValueError(
            f"a bias must be a vector as long as the last axis of x, but their shapes are "
            f"{np.shape(bias)} and {np.shape(x)}. To broadcast in another way, use x + bias."
        )
    return x.shape, np.add.resolve_dtypes((x.dtype, bias.dtype, None))[2]


def _bias_add(x: Any, bias: Any) -> Any:
    _bias_add_rule(x, bias)
    return x + bias


_BIAS_ADD = define(
    "nn.bias_add", _bias_add, forms.ELEMENTWISE, _bias_add_rule, gradient=(unchanged,) * 2
)


def bias_add(x: Any, bias: Any) -> Any:
    """`x + bias`, for a vector with one element for each channel of the last axis."""
    return call(_BIAS_ADD, x, bias)


def _mean(x: Any, axis: Any, dtype: Any) -> Any:
    """As `np.mean`, but an empty shard is no cause for a warning."""
    count = math.prod([np.shape(x)[i] for i in axes_of(x, axis)])
    return np.add.reduce(x, axis, dtype, keepdims=True) / max(count, 1)


def _spread_mean(x: Array, *, axis: Any) -> Array:
    return np.broadcast_to(_mean(x, axis, working(x.dtype)).astype(x.dtype), x.shape)


# Each element's place holds the mean that it is part of. This map is its own transpose.
_SPREAD_MEAN: Op = define(
    "nn.spread_mean",
    _spread_mean,
    forms.along(),
    floats_like,
    gradient=(lambda g, _r, _x, axis: apply(_SPREAD_MEAN, g, axis=axis),),
)


def _standardize_rule(x: Any, *, axis: Any, epsilon: float) -> list[rules.Outline]:
    axes_of(x, axis)
    return [floats_like(x), (np.shape(x), working(float_dtype(x)))]


def _standardize(x: Any, *, axis: Any, epsilon: float) -> tuple[Any, Array]:
    """`x` with mean 0 and variance 1, and for the gradient the factor that scaled it."""
    dtype = float_dtype(x)
    centered = x - _mean(x, axis, working(dtype))
    factor = 1 / np.sqrt(_mean(centered * centered, axis, None) + epsilon)
    centered *= factor
    return centered.astype(dtype, copy=False), np.broadcast_to(factor, np.shape(x))


def _standardize_gradient(
    gs: Sequence[Any],
    results: Any,
    _inputs: Any,
    wanted: Sequence[bool],
    *,
    axis: Any,
    epsilon: float,
) -> list[Any]:
    (g, g_factor), (y, factor) = gs, results
    g = np.zeros_like(y) if g is None else g
    along_y = g * y if g_factor is None else g * y + g_factor * factor
    mean, mean_along_y = (apply(_SPREAD_MEAN, term, axis=axis) for term in (g, along_y))
    return [factor * (g - mean - y * mean_along_y)]


_STANDARDIZE = define(
    "nn.standardize",
    _standardize,
    forms.along(),
    _standardize_rule,
    gradient=Joint(_standardize_gradient),
    results=lambda inputs: 2,
)


def layer_norm(
    x: Any, scale: Any = None, offset: Any = None, *, axis: Any = -1, epsilon: float = 1e-5
) -> Any:
    """`(x - mean) / sqrt(variance + epsilon) * scale + offset`, with statistics along `axis`."""
    if not epsilon >= 0:
        raise ValueError(f"epsilon must be 0 or more, not {epsilon}")
    y = call(_STANDARDIZE, x, axis=as_axis(axis), epsilon=float(epsilon))[0]
    y = y if scale is None else y * scale
    return y if offset is None else y + offset


def _div_no_nan(x: Any, y: Any) -> Array:
    with np.errstate(divide="ignore", invalid="ignore"):
        quotient = np.asarray(np.divide(x, y))
    by_zero = np.equal(y, 0)
    if by_zero.any():
        np.copyto(quotient, 0, where=by_zero)
    return quotient


_DIV_NO_NAN = define(
    "div_no_nan",
    _div_no_nan,
    forms.ELEMENTWISE,
    rules.broadcasting(np.divide),
    gradient=(
        lambda g, _r, _x, y: div_no_nan(g, y),
        lambda g, r, _x, y: div_no_nan(-g, y) * r,
    ),
)


def div_no_nan(x: Any, y: Any) -> Any:
    """`x / y`, but 0 where `y` is 0. Both gradients are 0 there too."""
    return call(_DIV_NO_NAN, x, y)
