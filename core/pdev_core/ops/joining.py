"""Joining arrays along an axis, and splitting them."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from pdev_core.eager.placement import as_operand
from pdev_core.eager.tensor import Tensor
from pdev_core.model import rules
from pdev_core.model.gradients import Joint
from pdev_core.model.values import localize, per_rank
from pdev_core.numpy_api.functions import implements, numpy_op
from pdev_core.ops.composing import along, composed, operand
from pdev_core.ops.shapes import reshaped
from pdev_core.ops.signatures import Function
from pdev_core.ops.sizes import static_shape, with_static_sizes


def _concatenate_rule(kernel: rules.Kernel) -> rules.Rule:
    def rule(*arrays: Any, axis: int | None = 0, **attrs: Any) -> rules.Outline:
        if axis is None:
            dtype = rules.probe(kernel, *arrays, axis=None, **attrs).dtype
            return (sum(map(np.size, arrays)),), dtype
        # Cut to no length along the axis, they still show NumPy every other mismatch.
        cut = [x[along(axis % x.ndim, slice(0))] if np.ndim(x) else x for x in arrays]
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


def _concatenate_back(
    gs: Any, _results: Any, _inputs: Any, wanted: Any, axis: int | None = 0, **_: Any
) -> list[Any]:
    (g,), pieces = gs, []
    starts = [0] * len(g.shapes)
    for x, want in zip(_inputs, wanted):
        shapes = x.shapes if isinstance(x, Tensor) else [()] * len(starts)
        lengths = [math.prod(shape) if axis is None else shape[axis] for shape in shapes]
        stops = [start + length for start, length in zip(starts, lengths)]
        index = along((axis or 0) % g.ndim, slice(per_rank(starts), per_rank(stops)))
        piece: Any = g[index] if want else None
        pieces.append(piece.reshape(static_shape(x)) if want and axis is None else piece)
        starts = stops
    return pieces


def _stack_back(gs: Any, _results: Any, _inputs: Any, wanted: Any, axis: int = 0, **_: Any) -> Any:
    return [gs[0][along(axis % gs[0].ndim, i)] if want else None for i, want in enumerate(wanted)]


numpy_op(
    np.concatenate,
    _concatenate_rule,
    inputs=None,
    parameters="arrays axis out",
    gradient=Joint(_concatenate_back),
)
numpy_op(np.stack, _stack_rule, inputs=None, gradient=Joint(_stack_back))


# Functions that are made of those


def _raised(function: Function, arrays: Any) -> list[Any]:
    return [function(as_operand(x)) for x in arrays]


@composed(np.vstack)
def _vstack(tup: Any, **kwargs: Any) -> Any:
    return np.concatenate(_raised(np.atleast_2d, tup), 0, **kwargs)


@composed(np.hstack)
def _hstack(tup: Any, **kwargs: Any) -> Any:
    arrays = _raised(np.atleast_1d, tup)
    return np.concatenate(arrays, 0 if arrays[0].ndim == 1 else 1, **kwargs)


@composed(np.dstack)
def _dstack(tup: Any) -> Any:
    return np.concatenate(_raised(np.atleast_3d, tup), 2)


@composed(np.column_stack)
def _column_stack(tup: Any) -> Any:
    return np.concatenate([x if x.ndim > 1 else x[:, None] for x in _raised(np.atleast_1d, tup)], 1)


@composed(np.append)
def _append(arr: Any, values: Any, axis: int | None = None) -> Any:
    return np.concatenate([operand(arr), operand(values)], axis)


def _leaves(blocks: Any, depth: int = 0) -> list[tuple[int, Any]]:
    if type(blocks) is not list or not blocks:
        return [(depth, blocks)]
    return [leaf for block in blocks for leaf in _leaves(block, depth + 1)]


@composed(np.block)
def _block(arrays: Any) -> Any:
    depths, leaves = zip(*_leaves(arrays))
    if len(set(depths)) > 1 or any(isinstance(leaf, (list, tuple)) for leaf in leaves):
        return NotImplemented
    rank = max(depths[0], *map(np.ndim, leaves))

    def joined(blocks: Any, depth: int) -> Any:
        if not depth:
            return reshaped(operand(blocks), lambda shape: (1,) * (rank - len(shape)) + shape)
        return np.concatenate([joined(block, depth - 1) for block in blocks], -depth)

    return joined(arrays, depths[0]) if depths[0] else arrays.copy()


# Splitting, into views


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
    return [ary[along(axis, slice(*pair))] for pair in bounds]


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
