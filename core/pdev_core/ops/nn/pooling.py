"""Pooling. It goes tap by tap over slices of the images, so padding is never made or counted."""

from __future__ import annotations

from typing import Any

import numpy as np

from pdev_core.base.arrays import Array, DType, Shape
from pdev_core.eager.placement import apply
from pdev_core.eager.shapes import static_shape
from pdev_core.model import forms
from pdev_core.model.op import Op, define
from pdev_core.model.rules import Outline
from pdev_core.ops.nn.calling import call, float_dtype, masked, real_dtype, working
from pdev_core.ops.nn.windows import Slide, as_padding, as_pair, overlaps, slides, unless_too_small

_PER_IMAGE = forms.along((1, 2), name="")


def _pooled_shape(x: Any, geometry: dict[str, Any]) -> Shape:
    down, across = slides(np.shape(x), **geometry)
    return len(x), down.stops, across.stops, x.shape[3]


def _geometry(window: Any, strides: Any, padding: Any) -> dict[str, Any]:
    window, sides = as_pair("window", window), as_padding(padding)
    if not isinstance(sides, str) and any(max(pair) >= n for pair, n in zip(sides, window)):
        raise ValueError(
            f"the padding {sides} must be less than the window {window}, or some windows would "
            "hold nothing"
        )
    strides = window if strides is None else as_pair("strides", strides)
    return {"window": window, "strides": strides, "padding": sides}


# The largest


def _max_pool_rule(x: Any, **geometry: Any) -> Outline:
    return _pooled_shape(x, geometry), real_dtype(x)


def _max_pool(x: Array, **geometry: Any) -> Array:
    shape, dtype = _max_pool_rule(x, **geometry)
    lowest = -np.inf if dtype.kind == "f" else np.iinfo(dtype).min if dtype.kind == "i" else 0
    result = np.full(shape, lowest, dtype)
    for _, stops, pixels in overlaps(*slides(x.shape, **geometry)):
        np.maximum(result[stops], x[pixels], out=result[stops])
    return result


def _winners(x: Array, pooled: Array, geometry: dict[str, Any]) -> tuple[list[Any], Array]:
    """For each tap its stops, its pixels and where it is the largest; and how many taps tie."""
    down, across = slides(x.shape, **geometry)
    ties = np.zeros(pooled.shape, np.min_scalar_type(down.taps * across.taps))
    taps = []
    for _, stops, pixels in overlaps(down, across):
        wins = x[pixels] == pooled[stops]
        ties[stops] += wins
        taps.append((stops, pixels, wins))
    return taps, np.maximum(ties, 1)  # nothing equals NaN


def _to_winners(g: Array, x: Array, pooled: Array, **geometry: Any) -> Array:
    """Each window's `g`, shared equally by its largest pixels."""
    taps, ties = _winners(x, pooled, geometry)
    share, result = np.divide(g, ties, dtype=g.dtype), np.zeros(x.shape, g.dtype)
    for stops, pixels, wins in taps:
        result[pixels] += masked(share[stops], wins)
    return result


def _from_winners(h: Array, x: Array, pooled: Array, **geometry: Any) -> Array:
    """The mean of `h` over each window's largest pixels: the transpose of `_to_winners`."""
    taps, ties = _winners(x, pooled, geometry)
    result = np.zeros(pooled.shape, h.dtype)
    for stops, pixels, wins in taps:
        result[stops] += masked(h[pixels], wins)
    result /= ties
    return result


_TO_WINNERS: Op = define(
    "nn.max_pool_to_winners",
    _to_winners,
    _PER_IMAGE,
    lambda g, x, pooled, **how: (x.shape, g.dtype),
    gradient=(lambda h, _r, _g, x, y, **how: apply(_FROM_WINNERS, h, x, y, **how), None, None),
)
_FROM_WINNERS: Op = define(
    "nn.max_pool_from_winners",
    _from_winners,
    _PER_IMAGE,
    lambda h, x, pooled, **how: (pooled.shape, h.dtype),
    gradient=(lambda g, _r, _h, x, y, **how: apply(_TO_WINNERS, g, x, y, **how), None, None),
)
_MAX_POOL = define(
    "nn.max_pool",
    _max_pool,
    _PER_IMAGE,
    _max_pool_rule,
    gradient=(lambda g, r, x, **how: apply(_TO_WINNERS, g, x, r, **how),),
)


def max_pool(x: Any, window: Any, strides: Any = None, padding: Any = "valid") -> Any:
    """The largest of each window, in images of shape (batch, height, width, channels).

    By default windows do not overlap. `padding` is as for `conv2d`, and is never the largest.
    """
    return unless_too_small(x, call(_MAX_POOL, x, **_geometry(window, strides, padding)))


# The mean


def _counts(down: Slide, across: Slide, dtype: DType) -> Array:
    """How many pixels each window holds, shaped to divide the result."""
    rows, columns = np.zeros(down.stops, dtype), np.zeros(across.stops, dtype)
    for counts, slide in ((rows, down), (columns, across)):
        for _, stops, _ in slide.overlaps():
            counts[stops] += 1
    return np.outer(rows, columns)[:, :, None]


def _avg_pool_rule(x: Any, **geometry: Any) -> Outline:
    return _pooled_shape(x, geometry), float_dtype(x)


def _avg_pool(x: Array, **geometry: Any) -> Array:
    shape, dtype = _avg_pool_rule(x, **geometry)
    result, (down, across) = np.zeros(shape, working(dtype)), slides(x.shape, **geometry)
    for _, stops, pixels in overlaps(down, across):
        result[stops] += x[pixels]
    result /= _counts(down, across, result.dtype)
    return result.astype(dtype, copy=False)


def _avg_pool_back(g: Array, *, shape: Shape, **geometry: Any) -> Array:
    result, (down, across) = np.zeros(shape, working(g.dtype)), slides(shape, **geometry)
    share = g / _counts(down, across, result.dtype)
    for _, stops, pixels in overlaps(down, across):
        result[pixels] += share[stops]
    return result.astype(g.dtype, copy=False)


_AVG_POOL: Op = define(
    "nn.avg_pool",
    _avg_pool,
    _PER_IMAGE,
    _avg_pool_rule,
    gradient=(lambda g, _r, _x, **how: apply(_AVG_POOL_BACK, g, shape=static_shape(_x), **how),),
)
_AVG_POOL_BACK: Op = define(
    "nn.avg_pool_back",
    _avg_pool_back,
    forms.OPAQUE,
    lambda g, shape, **how: (shape, g.dtype),
    gradient=(lambda h, _r, _g, shape, **how: apply(_AVG_POOL, h, **how),),
)


def avg_pool(x: Any, window: Any, strides: Any = None, padding: Any = "valid") -> Any:
    """The mean of each window, in images of shape (batch, height, width, channels).

    By default windows do not overlap. `padding` is as for `conv2d`, and is left out of the mean.
    """
    return unless_too_small(x, call(_AVG_POOL, x, **_geometry(window, strides, padding)))
