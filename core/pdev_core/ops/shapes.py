"""Ops that keep every element, in another shape, order or dtype."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from pdev_core.base.arrays import Array, DType, Shape
from pdev_core.base.errors import GradientError
from pdev_core.eager.placement import apply
from pdev_core.eager.shapes import shapes_of, static_shape
from pdev_core.model import forms, primitives, rules
from pdev_core.model.attributes import per_rank
from pdev_core.model.forms import Axes, Kind
from pdev_core.model.gradients import Rule, unchanged
from pdev_core.model.op import Op, Shortcut, define
from pdev_core.ops.declaring import Function, numpy_op


@rules.for_kernel
def _ravel_rule(kernel: rules.Kernel, x: Any, **attrs: Any) -> rules.Outline:
    return (np.size(x),), rules.dtype_of(rules.probe(kernel, x, **attrs))


@rules.for_kernel
def _reshape_rule(kernel: rules.Kernel, x: Any, copy: Any = None, **attrs: Any) -> Any:
    return rules.view(kernel)(x, **attrs)


def _reshape_back(g: Any, _r: Any, _x: Any, order: Any = "C", **_: Any) -> Any:
    if order not in ("C", "F", None):
        raise GradientError(
            f"with order={order!r} the result depends on memory layout, and has no gradient. Use "
            "order='C' or 'F'."
        )
    return np.reshape(g, static_shape(_x), order=order)


def _transpose_back(g: Any, *_: Any, axes: Any = None) -> Any:
    if axes is None:
        return np.transpose(g)
    return np.transpose(g, tuple(np.argsort(normalize_axis_tuple(axes, g.ndim)).tolist()))


def _rollaxis_back(g: Any, *_: Any, axis: int, start: int = 0) -> Any:
    axis, start = axis % g.ndim, start + g.ndim * (start < 0)
    return np.moveaxis(g, start - (axis < start), axis)


def _own_inverse(function: Function) -> Rule:
    return lambda g, *_, **attrs: function(g, **attrs)


def _matrix_transpose_shortcut(axes: Axes, result: Array, x: Array, /) -> Shortcut:
    return Shortcut(operator.attrgetter("mT"), is_view=True)


_reshaping = functools.partial(numpy_op, c_order="as inputs", gradient=(_reshape_back,))
_viewing = functools.partial(numpy_op, shares="always", scalar=False)


def _moving(function: Function, gradient: Rule, **properties: Any) -> Op:
    return _viewing(function, forms.moving_axes(function), gradient=(gradient,), **properties)


def _flipping(function: Function, axis: int | None, **properties: Any) -> None:
    _viewing(
        function, forms.along(axis, Kind.VIEW), gradient=(_own_inverse(function),), **properties
    )


_reshaping(np.reshape, forms.RESHAPING, _reshape_rule, shares="maybe", scalar=False)
_reshaping(np.ravel, forms.RESHAPING, _ravel_rule, shares="maybe")
_reshaping(np.squeeze, forms.along(None, Kind.VIEW), shares="always", scalar=False)
_viewing(
    np.expand_dims,
    forms.with_new_axes(Kind.VIEW),
    c_order="as inputs",
    gradient=(lambda g, *_, axis: np.squeeze(g, axis),),
)
primitives.transpose = _moving(np.transpose, _transpose_back)
_MATRIX_TRANSPOSE = _moving(
    np.matrix_transpose, _own_inverse(np.matrix_transpose), shortcut=_matrix_transpose_shortcut
)
_moving(np.swapaxes, _own_inverse(np.swapaxes))
_moving(np.moveaxis, lambda g, *_, source, destination: np.moveaxis(g, destination, source))
_moving(np.rollaxis, _rollaxis_back)
_flipping(np.flip, None, scalar=True)
_flipping(np.fliplr, 1)
_flipping(np.flipud, 0)
_viewing(
    np.rot90,
    forms.along((0, 1), Kind.VIEW, "axes"),
    gradient=(lambda g, *_, k=1, axes=(0, 1): np.rot90(g, k, axes[::-1]),),
)
_viewing(np.broadcast_to, forms.RESHAPING, shares="read-only", gradient=(unchanged,))
primitives.copy = numpy_op(
    np.copy, forms.ELEMENTWISE, rules.same_shape, scalar=False, gradient=(unchanged,)
)


def transposed(x: Any) -> Any:
    """`x.mT` for rules, which write to nothing and so need not track it as a view."""
    return apply(_MATRIX_TRANSPOSE, x)


def reshaped(x: Any, new_shape: Callable[[Shape], Shape]) -> Any:
    """`x` with a shape that is a function of its shape on each device."""
    shapes = tuple(map(new_shape, shapes_of(x)))
    return x if shapes == shapes_of(x) else x.reshape(per_rank(shapes))


def flattened_to_matrix(x: Any) -> Any:
    return reshaped(x, lambda shape: (math.prod(shape[:-1]), shape[-1]))


def _view(x: Array, *, dtype: DType) -> Array:
    return x.view(dtype)


def _view_rule(x: Array, *, dtype: DType) -> rules.Outline:
    # A stand-in's last axis is not contiguous, so NumPy sees an empty array with such an axis.
    viewed = np.empty((0, x.shape[-1]) if x.ndim else (), x.dtype).view(dtype)
    return x.shape[:-1] + viewed.shape[1:], viewed.dtype


def _byteswap(x: Array) -> Array:
    return x.byteswap()


VIEW = define("view", _view, forms.RESHAPING, _view_rule, shares="always", scalar=False)
BYTESWAP = define(
    "byteswap", _byteswap, forms.ELEMENTWISE, lambda x: (x.shape, x.dtype), scalar=False
)
