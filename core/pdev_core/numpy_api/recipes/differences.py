"""Differences along an axis, and the slopes and integrals that are made of them."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from pdev_core.base.trees import find
from pdev_core.eager.global_array import ON_DEVICES
from pdev_core.eager.shapes import shapes_by_device, shapes_of
from pdev_core.model.attributes import per_rank
from pdev_core.numpy_api.functions import composed
from pdev_core.ops.composing import along, operand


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
            if isinstance(end, ON_DEVICES)
            else np.full(per_rank(shapes), end, like=like)
        )

    if n and (prepend is not None or append is not None):
        like = find((a, prepend, append), ON_DEVICES)[0]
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
    if not is_usual or len(spacings) != len(axes):
        return NotImplemented
    for one, spacing in zip(axes, spacings):
        for shape, given in shapes_by_device(f, spacing):
            if given not in ((), (shape[one],), (None,)):  # A trace may not know the length.
                return NotImplemented
    f = f if f.dtype.kind in "fc" else f.astype(float)
    results = [
        np.moveaxis(_slopes(np.moveaxis(f, one, -1), spacing, edge_order), -1, one)
        for one, spacing in zip(axes, spacings)
    ]
    return results[0] if len(results) == 1 else tuple(results)
