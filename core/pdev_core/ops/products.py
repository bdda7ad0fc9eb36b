"""Sums of products. `matmul` and `vecdot` are ufuncs."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from pdev_core.eager.shapes import shapes_by_device
from pdev_core.model import forms, rules
from pdev_core.model.attributes import per_rank
from pdev_core.model.forms import Kind
from pdev_core.ops.composing import conjugate, through
from pdev_core.ops.creation import arange
from pdev_core.ops.declaring import numpy_op
from pdev_core.ops.matmul import matmul_left, matmul_right, product_flops

# tensordot, and what it covers


def _split_axes(left: int, right: int, axes: Any) -> list[tuple[list[int], list[int]]]:
    """For inputs of these ranks, each one's summed axes, in pairs, and its free ones."""
    pair = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    summed = [list(normalize_axis_tuple(one, rank)) for one, rank in zip(pair, (left, right))]
    return [(s, [i for i in range(rank) if i not in s]) for s, rank in zip(summed, (left, right))]


def _tensordot_left(g: Any, _r: Any, _a: Any, b: Any, axes: Any = 2) -> Any:
    (mine, free), (theirs, their_free) = _split_axes(np.ndim(_a), np.ndim(b), axes)
    product = np.tensordot(g, b, (tuple(range(len(free), g.ndim)), tuple(their_free)))
    order = free + [mine[i] for i in np.argsort(theirs)]
    return np.transpose(product, np.argsort(order).tolist())


def _tensordot_right(g: Any, _r: Any, a: Any, _b: Any, axes: Any = 2) -> Any:
    (theirs, their_free), (mine, free) = _split_axes(np.ndim(a), np.ndim(_b), axes)
    product = np.tensordot(a, g, (tuple(their_free), tuple(range(len(their_free)))))
    order = [mine[i] for i in np.argsort(theirs)] + free
    return np.transpose(product, np.argsort(order).tolist())


def _tensordot_subscripts(left: int, right: int, axes: Any = 2) -> str:
    (mine, free), (theirs, their_free) = _split_axes(left, right, axes)
    a, b = forms.LABELS[:left], list(forms.LABELS[left : left + right])
    for ours, other in zip(mine, theirs):
        b[other] = a[ours]
    return f"{a},{''.join(b)}->" + "".join([a[i] for i in free] + [b[i] for i in their_free])


def _dot_subscripts(left: int, right: int) -> str:
    return _tensordot_subscripts(left, right, (-1, max(right - 2, 0)) if left and right else 0)


def _tensordot_flops(a: Any, b: Any, axes: Any = 2) -> float:
    summed = math.prod(
        np.shape(a)[axis] for axis in _split_axes(np.ndim(a), np.ndim(b), axes)[0][0]
    )
    return 2 * np.size(a) * np.size(b) / max(summed, 1)


def _dot_left(g: Any, _r: Any, _a: Any, b: Any) -> Any:
    if not (np.ndim(_a) and np.ndim(b)):
        return g * b
    if b.ndim <= 2:
        return matmul_left(g, _r, _a, b)
    return _tensordot_left(g, _r, _a, b, (-1, -2))


def _dot_right(g: Any, _r: Any, a: Any, _b: Any) -> Any:
    if not (np.ndim(a) and np.ndim(_b)):
        return g * a
    if _b.ndim <= 2:
        return matmul_right(g, _r, a, _b)
    return _tensordot_right(g, _r, a, _b, (-1, -2))


def _multi_dot(*arrays: Any) -> Any:
    dtype = np.result_type(*arrays)  # in another order than NumPy's, integers could wrap
    return functools.reduce(np.dot, [x.astype(dtype, copy=False) for x in arrays])


numpy_op(
    np.tensordot,
    forms.subscripts(_tensordot_subscripts, Kind.CONTRACTION),
    inputs=2,
    flops=_tensordot_flops,
    gradient=(_tensordot_left, _tensordot_right),
    scalar=False,
)
numpy_op(
    np.dot,
    forms.subscripts(_dot_subscripts, Kind.CONTRACTION),
    inputs=2,
    parameters="a b out",
    flops=product_flops,
    gradient=(_dot_left, _dot_right),
)
numpy_op(
    np.linalg.multi_dot, forms.OPAQUE, rules.miniature, inputs=None, gradient=through(_multi_dot)
)


# Cross products, convolutions and powers


def _cross(
    a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Any:
    if axis is not None:
        axisa = axisb = axisc = axis
    u, v = list(np.moveaxis(a, axisa, 0)), list(np.moveaxis(b, axisb, 0))
    if len(u) == len(v) == 2:
        return u[0] * v[1] - u[1] * v[0]
    u, v = [*u, 0], [*v, 0]
    return np.stack([u[i] * v[j] - u[j] * v[i] for i, j in ((1, 2), (2, 0), (0, 1))], axisc)


_CROSS = forms.subscripts(lambda *_, **axes: "->" if axes else "..._,..._->..._")
numpy_op(np.cross, _CROSS, rules.miniature, inputs=2, gradient=through(_cross), is_fusible=True)
numpy_op(np.linalg.cross, _CROSS, rules.miniature, inputs=2, gradient=through(_cross))


@rules.for_kernel
def _sliding_rule(kernel: rules.Kernel, a: Any, v: Any, **attrs: Any) -> rules.Outline:
    dtype = rules.probe(kernel, a, v, **attrs).dtype
    short, long = sorted([np.size(a), np.size(v)])
    overhangs = len(kernel([0, 0], [0, 0], **attrs)) - 2  # -1, 0 or 1: valid, same or full
    return (long + overhangs * (short - 1),), dtype


def _as_full(g: Any, a: Any, v: Any, correlates: bool) -> Any:
    """The gradient for the full result, of which the other modes give the middle."""
    widths = []
    for (kept,), *shapes in shapes_by_device(g, a, v):
        n, m = map(math.prod, shapes)
        cut = n + m - 1 - kept
        before = (cut + (correlates and n < m)) // 2
        widths.append((before, cut - before))
    return np.pad(g, per_rank(widths))


def _slid(full: Any, other: Any) -> Any:
    return np.convolve(full, np.ravel(other)[::-1], "valid")


numpy_op(
    np.convolve,
    forms.OPAQUE,
    _sliding_rule,
    inputs=2,
    flops=lambda a, v, **_: 2 * np.size(a) * np.size(v),
    gradient=(
        lambda g, _r, _a, v, **_: _slid(_as_full(g, _a, v, False), v),
        lambda g, _r, a, _v, **_: _slid(_as_full(g, a, _v, False), a),
    ),
)
numpy_op(
    np.correlate,
    forms.OPAQUE,
    _sliding_rule,
    inputs=2,
    flops=lambda a, v, **_: 2 * np.size(a) * np.size(v),
    gradient=(
        lambda g, _r, _a, v, **_: _slid(_as_full(g, _a, v, True), conjugate(v[::-1])),
        lambda g, _r, a, _v, **_: conjugate(_slid(_as_full(g, a, _v, True), a)[::-1]),
    ),
)


@rules.for_kernel
def _vander_rule(kernel: rules.Kernel, x: Any, N: int | None = None, **attrs: Any) -> rules.Outline:
    dtype = rules.probe(kernel, x, N=N and min(N, 1), **attrs).dtype
    return (len(x), len(x) if N is None else N), dtype


def _vander_back(g: Any, r: Any, _x: Any, N: Any = None, increasing: bool = False) -> Any:
    g, r = (g, r) if increasing else (g[:, ::-1], r[:, ::-1])
    powers = arange(1, per_rank(shape[1] for shape in g.shapes), dtype=g.dtype)
    return np.sum(g[:, 1:] * r[:, :-1] * powers, 1)


_POWERS = forms.subscripts(lambda _, N=None, **__: "->" if N is None else "a->a_")
numpy_op(np.vander, _POWERS, _vander_rule, gradient=(_vander_back,))
