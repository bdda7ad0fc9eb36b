"""Joining arrays along an axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from pdev_core.eager.shapes import static_shape
from pdev_core.eager.tensor import Tensor
from pdev_core.model import forms, rules
from pdev_core.model.attributes import per_rank
from pdev_core.model.forms import Kind
from pdev_core.model.gradients import Joint
from pdev_core.ops.composing import along
from pdev_core.ops.declaring import numpy_op


@rules.for_kernel
def _concatenate_rule(
    kernel: rules.Kernel, *arrays: Any, axis: int | None = 0, **attrs: Any
) -> rules.Outline:
    if axis is None:
        dtype = rules.probe(kernel, *arrays, axis=None, **attrs).dtype
        return (sum(map(np.size, arrays)),), dtype
    # Cut to no length along the axis, they still show NumPy every other mismatch.
    cut = [x[along(axis % x.ndim, slice(0))] if np.ndim(x) else x for x in arrays]
    joined = kernel(*cut, axis=axis, **attrs)
    shape = list(joined.shape)
    shape[axis] = sum(x.shape[axis] for x in arrays)
    return tuple(shape), joined.dtype


@rules.for_kernel
def _stack_rule(kernel: rules.Kernel, *arrays: Any, axis: int = 0, **attrs: Any) -> rules.Outline:
    shape = list(np.shape(arrays[0]))
    if any(np.shape(x) != tuple(shape) for x in arrays):
        raise ValueError("all input arrays must have the same shape")
    shape.insert(normalize_axis_index(axis, len(shape) + 1), len(arrays))
    return tuple(shape), rules.probe(kernel, *arrays, axis=axis, **attrs).dtype


def _concatenate_back(
    gs: Sequence[Any],
    _results: Any,
    _inputs: Any,
    wanted: Sequence[bool],
    axis: int | None = 0,
    **_: Any,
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


def _stack_back(
    gs: Sequence[Any], _results: Any, _inputs: Any, wanted: Sequence[bool], axis: int = 0, **_: Any
) -> Any:
    return [gs[0][along(axis % gs[0].ndim, i)] if want else None for i, want in enumerate(wanted)]


numpy_op(
    np.concatenate,
    forms.along(0),
    _concatenate_rule,
    inputs=None,
    parameters="arrays axis out",
    gradient=Joint(_concatenate_back),
    is_fusible=True,
)
numpy_op(
    np.stack,
    forms.with_new_axes(Kind.ALONG_AXIS, 0),
    _stack_rule,
    inputs=None,
    gradient=Joint(_stack_back),
    is_fusible=True,
)
