"""Ops that keep every element, in another shape, order or dtype."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from pdev_core.base.arrays import Array, Shape, as_array, stand_in
from pdev_core.base.errors import GradientError
from pdev_core.eager.placement import apply, as_operand, bring, choose_device
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.model import rules
from pdev_core.model.gradients import unchanged
from pdev_core.model.op import Shortcut, define
from pdev_core.model.values import per_rank
from pdev_core.numpy_api.functions import implements, numpy_op
from pdev_core.ops.sizes import shapes_by_device, shapes_of, static_shape


def _ravel_rule(kernel: rules.Kernel) -> rules.Rule:
    return lambda x, **attrs: ((np.size(x),), rules.dtype_of(rules.probe(kernel, x, **attrs)))


def _reshape_rule(kernel: rules.Kernel) -> rules.Rule:
    return lambda x, copy=None, **attrs: rules.outline(kernel(x, **attrs))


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


def _own_inverse(function: Any) -> tuple[Any]:
    return (lambda g, *_, **attrs: function(g, **attrs),)


def _matrix_transpose_shortcut(result: Array, x: Array) -> Shortcut:
    return Shortcut(operator.attrgetter("mT"), is_view=True)


_reshaping = functools.partial(numpy_op, c_order="as inputs", gradient=(_reshape_back,))
_viewing = functools.partial(numpy_op, rule=rules.view, shares="always", scalar=False)

_reshaping(np.reshape, _reshape_rule, shares="maybe", scalar=False)
_reshaping(np.ravel, _ravel_rule, shares="maybe")
_viewing(np.squeeze, c_order="as inputs", gradient=(_reshape_back,))
_viewing(np.expand_dims, c_order="as inputs", gradient=(lambda g, *_, axis: np.squeeze(g, axis),))
_viewing(np.transpose, gradient=(_transpose_back,))
_MATRIX_TRANSPOSE = _viewing(
    np.matrix_transpose,
    gradient=_own_inverse(np.matrix_transpose),
    shortcut=_matrix_transpose_shortcut,
)
_viewing(np.swapaxes, gradient=_own_inverse(np.swapaxes))
_viewing(
    np.moveaxis, gradient=(lambda g, *_, source, destination: np.moveaxis(g, destination, source),)
)
_viewing(np.rollaxis, gradient=(_rollaxis_back,))
_viewing(np.flip, scalar=True, gradient=_own_inverse(np.flip))
_viewing(np.fliplr, gradient=_own_inverse(np.fliplr))
_viewing(np.flipud, gradient=_own_inverse(np.flipud))
_viewing(np.rot90, gradient=(lambda g, *_, k=1, axes=(0, 1): np.rot90(g, k, axes[::-1]),))
_viewing(np.broadcast_to, shares="read-only", gradient=(unchanged,))
numpy_op(np.copy, rules.same_shape, scalar=False, gradient=(unchanged,))
implements(np.linalg.matrix_transpose)(np.matrix_transpose)


def transposed(x: Any) -> Any:
    """`x.mT` for rules, which write to nothing and so need not track it as a view."""
    return apply(_MATRIX_TRANSPOSE, x)


def reshaped(x: Any, new_shape: Callable[[Shape], Shape]) -> Any:
    """`x` with a shape that is a function of its shape on each device."""
    shapes = tuple(map(new_shape, shapes_of(x)))
    return x if shapes == shapes_of(x) else x.reshape(per_rank(shapes))


def flattened_to_matrix(x: Any) -> Any:
    return reshaped(x, lambda shape: (math.prod(shape[:-1]), shape[-1]))


def _astype(x: Array, *, dtype: Any, order: Any, casting: Any) -> Array:
    return x.astype(dtype, order, casting)


ASTYPE = define(
    "astype",
    _astype,
    rules.broadcasting(_astype),
    gradient=(unchanged,),
    scalar=False,
    is_identity="if alike",
)


@implements(np.astype)
def _astype_function(x: Tensor, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Tensor:
    converted = x.astype(dtype, copy=copy)
    return converted if device is None else converted.to_device(device)


# Functions that give views, made of the ops that do.


def _at_least(function: Any, *arrays: Any) -> Any:
    def raised(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return function(x)
        return reshaped(x, lambda shape: function(stand_in(shape, bool)).shape)

    return raised(arrays[0]) if len(arrays) == 1 else tuple(map(raised, arrays))


for _function in (np.atleast_1d, np.atleast_2d, np.atleast_3d):
    implements(_function)(functools.partial(_at_least, _function))


@implements(np.broadcast_arrays)
def _broadcast_arrays(*arrays: Any, subok: bool = False) -> tuple[Any, ...]:
    arrays = tuple(map(as_operand, arrays))
    shape = per_rank(np.broadcast_shapes(*shapes) for shapes in shapes_by_device(*arrays))
    device = choose_device(arrays)
    tensors = [x if isinstance(x, Tensor) else wrap(bring(as_array(x), device)) for x in arrays]
    return tuple(np.broadcast_to(x, shape) for x in tensors)
