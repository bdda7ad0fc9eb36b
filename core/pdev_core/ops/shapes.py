"""Ops that rearrange, join, split and convert arrays, and functions that only ask about them."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from pdev_core.arrays import Array, Shape, as_array, stand_in
from pdev_core.autodiff.rules import Joint
from pdev_core.errors import GradientError
from pdev_core.op import Shortcut, define
from pdev_core.ops import rules
from pdev_core.ops.functions import implements, numpy_op
from pdev_core.ops.sizes import static_shape, with_static_sizes
from pdev_core.placement import apply, as_operand, bring, choose_device
from pdev_core.structure import substitute
from pdev_core.tensor import Tensor, wrap
from pdev_core.values import localize, per_rank
from pdev_core.views import path_to


def _ravel_rule(kernel: rules.Kernel) -> rules.Rule:
    return lambda x, **attrs: ((np.size(x),), rules.dtype_of(rules.probe(kernel, x, **attrs)))


def _reshape_rule(kernel: rules.Kernel) -> rules.Rule:
    return lambda x, copy=None, **attrs: rules.outline(kernel(x, **attrs))


def _concatenate_rule(kernel: rules.Kernel) -> rules.Rule:
    def rule(*arrays: Any, axis: int | None = 0, **attrs: Any) -> rules.Outline:
        if axis is None:
            dtype = rules.probe(kernel, *arrays, axis=None, **attrs).dtype
            return (sum(map(np.size, arrays)),), dtype
        # Cut to no length along the axis, they still show NumPy every other mismatch.
        cut = [
            x[(slice(None),) * (axis % x.ndim) + (slice(0),)] if np.ndim(x) else x for x in arrays
        ]
        joined = kernel(*cut, axis=axis, **attrs)
        shape = list(joined.shape)
        shape[axis] = sum(x.shape[axis] for x in arrays)
        return tuple(shape), joined.dtype

    return rule


def _stack_rule(kernel: rules.Kernel) -> rules.Rule:
    def rule(*arrays: Any, axis: int = 0, **attrs: Any) -> rules.Outline:
        shape = list(np.shape(arrays[0]))
        if any(np.shape(x) != tuple(shape) for x in arrays):
            raise ValueError("all input arrays must have the same shape")
        shape.insert(normalize_axis_index(axis, len(shape) + 1), len(arrays))
        return tuple(shape), rules.probe(kernel, *arrays, axis=axis, **attrs).dtype

    return rule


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


def _concatenate_back(
    gs: Any, _results: Any, _inputs: Any, wanted: Any, axis: int | None = 0, **_: Any
) -> list[Any]:
    (g,), pieces = gs, []
    before = () if axis is None else (slice(None),) * (axis % g.ndim)
    starts = [0] * len(g.shapes)
    for x, want in zip(_inputs, wanted):
        shapes = x.shapes if isinstance(x, Tensor) else [()] * len(starts)
        lengths = [math.prod(shape) if axis is None else shape[axis] for shape in shapes]
        stops = [start + length for start, length in zip(starts, lengths)]
        piece: Any = g[(*before, slice(per_rank(starts), per_rank(stops)))] if want else None
        pieces.append(piece.reshape(static_shape(x)) if want and axis is None else piece)
        starts = stops
    return pieces


def _stack_back(gs: Any, _results: Any, _inputs: Any, wanted: Any, axis: int = 0, **_: Any) -> Any:
    before = (slice(None),) * (axis % gs[0].ndim)
    return [gs[0][(*before, i)] if want else None for i, want in enumerate(wanted)]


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
_viewing(np.broadcast_to, shares="read-only", gradient=(rules.unchanged,))
numpy_op(np.copy, rules.same_shape, scalar=False, gradient=(rules.unchanged,))
implements(np.linalg.matrix_transpose)(np.matrix_transpose)
numpy_op(
    np.concatenate,
    _concatenate_rule,
    inputs=None,
    parameters="arrays axis out",
    gradient=Joint(_concatenate_back),
)
numpy_op(np.stack, _stack_rule, inputs=None, gradient=Joint(_stack_back))


def transposed(x: Any) -> Any:
    """`x.mT` for rules, which write to nothing and so need not track it as a view."""
    return apply(_MATRIX_TRANSPOSE, x)


def shapes_of(x: Any) -> tuple[Shape, ...]:
    return x.shapes if isinstance(x, Tensor) else (np.shape(x),)


def shapes_by_device(*arrays: Any) -> list[tuple[Shape, ...]]:
    """For each device, the shapes that these tensors, arrays and scalars have there."""
    each = list(map(shapes_of, arrays))
    count = max(map(len, each))
    return list(zip(*[shapes * (count // len(shapes)) for shapes in each]))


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
    gradient=(rules.unchanged,),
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


def _split(function: Any, ary: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    static = with_static_sizes({"cuts": indices_or_sections})
    if static is None or not isinstance(ary, Tensor):
        return NotImplemented
    axis = normalize_axis_index(axis, ary.ndim)
    slices = []
    for rank, shape in enumerate(ary.shapes):
        pieces = function(np.arange(shape[axis]), localize(static["cuts"], rank))
        slices.append([(int(p[0]), int(p[-1]) + 1) if len(p) else (0, 0) for p in pieces])
    bounds = [map(per_rank, zip(*piece)) for piece in zip(*slices, strict=True)]
    return [ary[(slice(None),) * axis + (slice(*pair),)] for pair in bounds]


implements(np.split)(functools.partial(_split, np.split))
implements(np.array_split)(functools.partial(_split, np.array_split))


@implements(np.hsplit)
def _hsplit(ary: Any, indices_or_sections: Any) -> Any:
    return np.split(ary, indices_or_sections, 1 if ary.ndim > 1 else 0)


@implements(np.vsplit)
def _vsplit(ary: Any, indices_or_sections: Any) -> Any:
    return np.split(ary, indices_or_sections, 0) if ary.ndim >= 2 else NotImplemented


@implements(np.dsplit)
def _dsplit(ary: Any, indices_or_sections: Any) -> Any:
    return np.split(ary, indices_or_sections, 2) if ary.ndim >= 3 else NotImplemented


@implements(np.unstack)
def _unstack(x: Any, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    return tuple(np.moveaxis(x, axis, 0))


# Questions that the caller can answer.

implements(np.shape)(lambda a: a.shape)
implements(np.ndim)(lambda a: a.ndim)


@implements(np.size)
def _size(a: Tensor, axis: Any = None) -> int | None:
    if axis is None:
        return a.size
    lengths = [a.shape[i] for i in normalize_axis_tuple(axis, a.ndim)]
    return None if None in lengths else math.prod(lengths)


def _about_dtypes(function: Any, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = substitute((args, kwargs), Tensor, lambda tensor: np.empty(0, tensor.dtype))
    return function(*args, **kwargs)


for _question in (np.result_type, np.can_cast, np.common_type, np.iscomplexobj, np.isrealobj):
    implements(_question)(functools.partial(_about_dtypes, _question))


@implements(np.shares_memory, np.may_share_memory)
def _shares_memory(a: Any, b: Any, *args: Any, **kwargs: Any) -> Any:
    # Separate tensors may share a buffer until one is written, which no program can observe.
    related = isinstance(a, Tensor) and isinstance(b, Tensor) and path_to(a)[0] is path_to(b)[0]
    return NotImplemented if related else False
