"""Convolution, as products of matrices. It and its two gradients are each other's gradients."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from pdev_core.base.arguments import integer
from pdev_core.base.arrays import Array, DType, Shape
from pdev_core.eager.placement import apply
from pdev_core.eager.shapes import static_shape
from pdev_core.model import forms
from pdev_core.model.forms import Kind
from pdev_core.model.op import Op, define
from pdev_core.model.rules import Outline
from pdev_core.ops.composing import operand
from pdev_core.ops.nn.calling import call, float_dtype, real_dtype, working
from pdev_core.ops.nn.windows import Slide, as_padding, as_pair, overlaps, slides, unless_too_small

_PIECE = 1 << 17  # elements of patches at a time, so that they are still in cache for the product
_FEWEST_PATCHES = 256  # in a piece, or BLAS spends its time packing the filters


def _joint_dtype(a: Any, b: Any) -> DType:
    return float_dtype(np.promote_types(real_dtype(a), real_dtype(b)).type(0))


def _padded(x: Array, down: Slide, across: Slide) -> Array:
    height, width = (max(s.before + s.length, s.reach) for s in (down, across))
    if (height, width) == x.shape[1:3]:
        return x
    padded = np.zeros((len(x), height, width, x.shape[3]), x.dtype)
    padded[:, down.before :, across.before :][:, : down.length, : across.length] = x
    return padded


def _patches(x: Array, down: Slide, across: Slide, dtype: DType) -> Iterator[tuple[slice, Array]]:
    """Pieces of the matrix that has one row for each stop of the window, with their rows' range."""
    channels = x.shape[3]
    width = down.taps * across.taps * channels
    if not (down.stops and across.stops):
        return
    lines = max(1, max(_PIECE // max(width, 1), _FEWEST_PATCHES) // across.stops)
    images, done = max(1, lines // down.stops), 0
    for first in range(0, len(x), images):
        padded = _padded(x[first : first + images], down, across)
        image, row, column, channel = padded.strides
        to_next_stop = (image, row * down.stride, column * across.stride)
        to_next_tap = (row * down.dilation, column * across.dilation, channel)
        shape = (len(padded), down.stops, across.stops, down.taps, across.taps, channels)
        windows = as_strided(padded, shape, to_next_stop + to_next_tap)
        for line in range(0, down.stops, lines):
            piece = windows[:, line : line + lines]
            count = math.prod(piece.shape[:3])
            # A copy is fast when its innermost run is long, and BLAS takes either layout.
            if across.taps * channels < across.stops:
                piece = piece.transpose(3, 4, 5, 0, 1, 2)
                matrix = np.ascontiguousarray(piece, dtype).reshape(width, count).T
            else:
                matrix = np.ascontiguousarray(piece, dtype).reshape(count, width)
            yield slice(done, done + count), matrix
            done += count


def _as_matrix(x: Array, dtype: DType) -> Array:
    return np.ascontiguousarray(x, dtype).reshape(math.prod(x.shape[:3]), x.shape[3])


def _conv_rule(x: Any, filters: Any, **geometry: Any) -> Outline:
    shape = np.shape(filters)
    if len(shape) != 4 or 0 in shape[:2]:
        raise ValueError(
            f"filters must have the shape (height, width, in channels, out channels), not {shape}"
        )
    down, across = slides(np.shape(x), shape[:2], **geometry)
    if x.shape[3] != shape[2]:
        raise ValueError(
            f"images of shape {x.shape} have {x.shape[3]} channels, on their last axis, and "
            f"filters of shape {shape} take {shape[2]}, on their third"
        )
    return (len(x), down.stops, across.stops, shape[3]), _joint_dtype(x, filters)


def _conv(x: Array, filters: Array, **geometry: Any) -> Array:
    shape, dtype = _conv_rule(x, filters, **geometry)
    weights = _as_matrix(filters, working(dtype))
    result = np.empty((math.prod(shape[:3]), shape[3]), weights.dtype)
    down, across = slides(x.shape, filters.shape[:2], **geometry)
    for rows, patches in _patches(x, down, across, weights.dtype):
        np.matmul(patches, weights, out=result[rows])
    return result.astype(dtype, copy=False).reshape(shape)


def _to_filters(x: Array, g: Array, *, shape: Shape, **geometry: Any) -> Array:
    dtype = _joint_dtype(x, g)
    g = _as_matrix(g, working(dtype))
    result = np.zeros((math.prod(shape[:3]), shape[3]), g.dtype)
    down, across = slides(x.shape, shape[:2], **geometry)
    for rows, patches in _patches(x, down, across, g.dtype):
        if rows.start:
            result += patches.T @ g[rows]
        else:
            np.matmul(patches.T, g[rows], out=result)
    return result.astype(dtype, copy=False).reshape(shape)


def _to_images(g: Array, filters: Array, *, shape: Shape, **geometry: Any) -> Array:
    """Each tap sends its share of `g` back to the pixels that it met."""
    dtype = _joint_dtype(g, filters)
    result = np.zeros(shape, working(dtype))
    weights = np.ascontiguousarray(filters, result.dtype).swapaxes(2, 3)
    taps = list(overlaps(*slides(shape, filters.shape[:2], **geometry)))
    images = max(1, _PIECE // max(1, math.prod(g.shape[1:3]) * (g.shape[3] + 2 * shape[3])))
    for first in range(0, len(g), images):
        piece, target = g[first : first + images], result[first : first + images]
        matrix = _as_matrix(piece, result.dtype)
        for tap, stops, pixels in taps:
            target[pixels] += (matrix @ weights[tap]).reshape(*piece.shape[:3], shape[3])[stops]
    return result.astype(dtype, copy=False)


def _back_rule(a: Any, b: Any, *, shape: Shape, **geometry: Any) -> Outline:
    return shape, _joint_dtype(a, b)


def _flops(result: Shape, filters: Shape) -> float:
    return 2.0 * math.prod(result[:3]) * math.prod(filters)


_CONV: Op = define(
    "nn.conv2d",
    _conv,
    forms.subscripts("n__c,__cf->n__f", Kind.CONTRACTION),
    _conv_rule,
    gradient=(
        lambda g, _r, _x, w, **how: apply(_TO_IMAGES, g, w, shape=static_shape(_x), **how),
        lambda g, _r, x, _w, **how: apply(_TO_FILTERS, x, g, shape=static_shape(_w), **how),
    ),
    flops=lambda x, w, **how: _flops(_conv_rule(x, w, **how)[0], w.shape),
)
_TO_IMAGES: Op = define(
    "nn.conv2d_to_images",
    _to_images,
    forms.OPAQUE,
    _back_rule,
    gradient=(
        lambda h, _r, _g, w, shape, **how: apply(_CONV, h, w, **how),
        lambda h, _r, g, _w, shape, **how: apply(_TO_FILTERS, h, g, shape=static_shape(_w), **how),
    ),
    flops=lambda g, w, **how: _flops(g.shape, w.shape),
)
_TO_FILTERS: Op = define(
    "nn.conv2d_to_filters",
    _to_filters,
    forms.OPAQUE,
    _back_rule,
    gradient=(
        lambda h, _r, _x, g, shape, **how: apply(_TO_IMAGES, g, h, shape=static_shape(_x), **how),
        lambda h, _r, x, _g, shape, **how: apply(_CONV, x, h, **how),
    ),
    flops=lambda x, g, shape, **how: _flops(g.shape, shape),
)


def conv2d(
    x: Any,
    filters: Any,
    strides: Any = 1,
    padding: Any = "valid",
    *,
    dilations: Any = 1,
    groups: int = 1,
) -> Any:
    """Slide filters of shape (height, width, in channels, out channels), unflipped, over images of
    shape (batch, height, width, in channels).

    `padding` is "valid", "same", a count of zeros, or `((top, bottom), (left, right))`. With
    `groups`, each share of the filters sees only its own share of the images' channels.
    """
    if integer("groups", groups) != 1:
        parts = _in_groups(operand(x), operand(filters), groups)
        return np.concatenate(
            [conv2d(*part, strides, padding, dilations=dilations) for part in parts], -1
        )
    result = call(
        _CONV,
        x,
        filters,
        strides=as_pair("strides", strides),
        padding=as_padding(padding),
        dilations=as_pair("dilations", dilations),
    )
    return unless_too_small(x, result)


def _in_groups(x: Any, filters: Any, groups: int) -> Iterator[tuple[Any, Any]]:
    if (
        filters.ndim != 4
        or groups < 1
        or filters.shape[3] % groups
        or x.shape[-1:] != (filters.shape[2] * groups,)
    ):
        raise ValueError(
            f"filters of shape {filters.shape} do not fit images of shape {x.shape} in {groups} "
            "groups. Their shape is (height, width, in channels / groups, out channels), and the "
            "groups must divide the out channels too."
        )
    return zip(np.split(x, groups, -1), np.split(filters, groups, -1))
