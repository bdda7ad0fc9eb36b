"""Functions that pick, repeat and pad elements, and do no arithmetic."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pdev_core.base.arrays import Array, stand_in
from pdev_core.base.shipping import ship
from pdev_core.base.trees import find
from pdev_core.eager.placement import apply, choose_device
from pdev_core.eager.tensor import Tensor
from pdev_core.model import rules
from pdev_core.model.gradients import Joint
from pdev_core.model.op import OPS, Op, define
from pdev_core.model.values import localize, per_rank
from pdev_core.numpy_api.functions import HANDLERS, implements, numpy_op
from pdev_core.ops.composing import along, composed, no_gradient, operand
from pdev_core.ops.creation import arange, asarray, zeros
from pdev_core.ops.indexing import ARRAY, SCATTER
from pdev_core.ops.signatures import Function
from pdev_core.ops.sizes import static_shape, with_static_sizes


def sent_back(g: Any, x: Any, arrange: Callable[[Any], Any]) -> Any:
    """The gradient of `x`, where the result is `arrange(x)`: some of its elements, and zeros.

    Arranging the numbers from 1 in the same way shows where each element came from.
    """
    ends = [math.prod(shape) + 1 for shape in x.shapes]
    origins = arrange(arange(1, per_rank(ends)).reshape(static_shape(x)))
    shape = per_rank((end,) for end in ends)
    totals = apply(SCATTER, g.ravel(), origins.ravel(), pattern=(ARRAY,), shape=shape)
    return totals[1:].reshape(static_shape(x))


def _by_origin(name: str) -> Function:
    def rule(g: Any, _r: Any, _x: Any, *indices: Any, **attrs: Any) -> Any:
        return sent_back(g, _x, lambda numbers: apply(OPS[name], numbers, *indices, **attrs))

    return rule


def _plain(x: Any) -> Any:
    return x.tolist() if isinstance(x, np.ndarray) else x


def _arranging(function: Function, rule: Any = rules.hollow, **properties: Any) -> None:
    """Declare a function of one array. Its other arguments are attributes: lists, not arrays."""
    op = numpy_op(function, rule, **properties)
    op.gradient = op.gradient or (_by_origin(op.name),)
    handler = HANDLERS[function]
    HANDLERS[function] = lambda *args, **kwargs: handler(
        *args[:1], *map(_plain, args[1:]), **{key: _plain(x) for key, x in kwargs.items()}
    )


def _triangle_rule(kernel: rules.Kernel) -> rules.Rule:
    def rule(x: Any, **attrs: Any) -> rules.Outline:
        dtype = rules.probe(kernel, x, **attrs).dtype
        return x.shape * 2 if x.ndim == 1 else x.shape, dtype

    return rule


_arranging(np.tile)
_arranging(np.repeat)
_arranging(np.resize)
_arranging(np.delete)
_arranging(np.diagflat)
_arranging(np.diag, shares="maybe")
_arranging(np.diagonal, rules.view, shares="read-only")
_arranging(sliding_window_view, rules.view, shares="read-only")
_arranging(np.tril, _triangle_rule, gradient=(lambda g, *_, k=0: np.tril(g, k),))
_arranging(np.triu, _triangle_rule, gradient=(lambda g, *_, k=0: np.triu(g, k),))


def _roll_back(g: Any, *_: Any, shift: Any, axis: Any = None) -> Any:
    shifts = [np.asarray(localize(shift, rank), np.intp) for rank in range(len(g.shapes))]
    return np.roll(g, per_rank((-one).tolist() for one in shifts), axis)


_arranging(np.roll, rules.same_shape, gradient=(_roll_back,))

# With counts that only the devices know, so is the result's shape.
_REPEAT_EACH = define("repeat_each", np.repeat, gradient=(_by_origin("repeat_each"), None))


@composed(np.repeat)
def _repeat(a: Any, repeats: Any, axis: int | None = None) -> Any:
    if isinstance(repeats, Tensor) and repeats.ndim:
        return apply(_REPEAT_EACH, a, repeats, axis=axis)
    return NotImplemented


@implements(np.linalg.diagonal)
def _linalg_diagonal(x: Any, /, *, offset: int = 0) -> Any:
    return np.diagonal(x, offset, -2, -1)


@composed(np.trace)
def _trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return np.sum(np.diagonal(a, offset, axis1, axis2), -1, dtype)


@implements(np.linalg.trace)
def _linalg_trace(x: Any, /, *, offset: int = 0, dtype: Any = None) -> Any:
    return np.trace(x, offset, -2, -1, dtype)


# Padding


def _widths(pad_width: Any, rank: int) -> list[list[int]]:
    if isinstance(pad_width, dict):
        by_axis = {axis % rank: np.broadcast_to(w, 2) for axis, w in pad_width.items()}
        pad_width = [by_axis.get(axis, (0, 0)) for axis in range(rank)]
    widths: list[list[int]] = np.broadcast_to(pad_width, (rank, 2)).tolist()
    return widths


def _pad_rule(kernel: rules.Kernel) -> rules.Rule:
    def rule(x: Any, *, pad_width: Any, mode: Any = "constant", **attrs: Any) -> rules.Outline:
        x, widths = np.asarray(x), _widths(pad_width, np.ndim(x))
        if x.ndim and not callable(mode):
            rules.probe(kernel, x, pad_width=np.clip(widths, -1, 1), mode=mode, **attrs)
        return tuple(n + sum(pair) for n, pair in zip(x.shape, widths)), x.dtype

    return rule


def _pad_back(
    g: Any, _r: Any, _x: Any, pad_width: Any, mode: Any = "constant", **attrs: Any
) -> Any:
    if mode in ("constant", "empty"):
        each = [_widths(localize(pad_width, rank), g.ndim) for rank in range(len(g.shapes))]
        bounds = [zip(*[(start, -end or None) for start, end in axis]) for axis in zip(*each)]
        return g[tuple(slice(*map(per_rank, pair)) for pair in bounds)]
    if mode not in ("edge", "wrap", "reflect", "symmetric") or attrs.get("reflect_type") == "odd":
        raise no_gradient(f"pad with mode={mode!r}" + "".join(f", {k}" for k in attrs))
    return sent_back(g, _x, lambda numbers: np.pad(numbers, pad_width, mode))


_arranging(np.pad, _pad_rule, gradient=(_pad_back,), pickle_attrs=ship)


# Taking by index


def _take_rule(kernel: rules.Kernel) -> rules.Rule:
    def rule(x: Any, indices: Any, axis: int | None = None, **attrs: Any) -> rules.Outline:
        x, given = np.asarray(x), np.shape(indices)
        kernel(rules.shrunk(x), np.zeros_like(rules.shrunk(indices)), axis=axis, **attrs)
        if axis is None or not x.ndim:
            return given, x.dtype
        axis %= x.ndim
        return (*x.shape[:axis], *given, *x.shape[axis + 1 :]), x.dtype

    return rule


def _take_back(
    g: Any, _r: Any, _x: Any, indices: Any, axis: Any = None, mode: Any = "raise"
) -> Any:
    if axis is None or mode != "raise" or not _x.ndim:
        return _by_origin("take")(g, _r, _x, indices, axis=axis, mode=mode)
    indices = (
        indices.astype(np.intp, copy=False) if isinstance(indices, Tensor) else np.intp(indices)
    )
    return apply(SCATTER, g, indices, pattern=along(axis, ARRAY), shape=static_shape(_x))


def _take_along_axis_rule(kernel: rules.Kernel) -> rules.Rule:
    return rules.miniature(kernel, np.zeros)


numpy_op(np.take, _take_rule, inputs=2, gradient=(_take_back, None))
numpy_op(
    np.take_along_axis,
    _take_along_axis_rule,
    inputs=2,
    gradient=(_by_origin("take_along_axis"), None),
)


@composed(np.take)
def _take(a: Any, indices: Any, *args: Any, **kwargs: Any) -> Any:
    is_empty_list = isinstance(indices, (list, tuple)) and not indices  # which would be floats
    return np.take(a, np.zeros(0, np.intp), *args, **kwargs) if is_empty_list else NotImplemented


@composed(np.compress)
def _compress(condition: Any, a: Any, axis: int | None = None) -> Any:
    if (condition := operand(condition)).ndim != 1:
        return NotImplemented
    return apply(OPS["take"], a, np.flatnonzero(condition), axis=axis)


@composed(np.extract)
def _extract(condition: Any, arr: Any) -> Any:
    return _compress(operand(condition).ravel(), arr)


def _choose(a: Any, *choices: Any, mode: Any) -> Any:
    return np.choose(a, choices, mode=mode)


def _choose_back(gs: Any, _results: Any, inputs: Any, wanted: Any, *, mode: Any) -> list[Any]:
    chosen = apply(_CHOOSE, inputs[0], *range(len(inputs) - 1), mode=mode)
    return [
        None,
        *[np.where(chosen == i, gs[0], 0) if w else None for i, w in enumerate(wanted[1:])],
    ]


_CHOOSE: Op = define("choose", _choose, rules.broadcasting(_choose), gradient=Joint(_choose_back))


@composed(np.choose)
def _choose_call(a: Any, choices: Any, mode: str = "raise") -> Any:
    if isinstance(choices, Tensor) and not (choices.ndim and choices.shape[0]):
        return NotImplemented
    return apply(_CHOOSE, a, *choices, mode=mode)


def _insert(x: Any, values: Any, *, obj: Any, axis: Any) -> Any:
    return np.insert(x, obj, values, axis)


def _insert_rule(x: Any, values: Any, **attrs: Any) -> rules.Outline:
    nothing = stand_in(np.shape(values), np.dtype([]))
    outline: rules.Outline = rules.hollow(lambda x: _insert(x, nothing, **attrs))(x)
    return outline


def _into_array(g: Any, _r: Any, _x: Any, _values: Any, **attrs: Any) -> Any:
    nothing = zeros(static_shape(_values), int) if isinstance(_values, Tensor) else 0
    return sent_back(g, _x, lambda numbers: apply(_INSERT, numbers, nothing, **attrs))


def _into_values(g: Any, _r: Any, _x: Any, _values: Any, **attrs: Any) -> Any:
    nothing = zeros(static_shape(_x), int)
    return sent_back(g, _values, lambda numbers: apply(_INSERT, nothing, numbers, **attrs))


_INSERT: Op = define("insert", _insert, _insert_rule, gradient=(_into_array, _into_values))


@composed(np.insert)
def _insert_call(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Any:
    attrs = with_static_sizes({"obj": _plain(obj), "axis": axis})
    return NotImplemented if attrs is None else apply(_INSERT, arr, values, **attrs)


def _bincount(x: Array, weights: Any, *, minlength: int) -> Array:
    counts = np.bincount(x, weights, minlength)
    return counts if weights is None else counts.astype(float, copy=False)  # also for an empty x


_BINCOUNT = define("bincount", _bincount, gradient=(None, lambda g, _r, x, _w, **_: np.take(g, x)))


@composed(np.bincount)
def _bincount_call(x: Any, /, weights: Any = None, minlength: Any = 0) -> Any:
    attrs = with_static_sizes({"minlength": minlength})
    return NotImplemented if attrs is None else apply(_BINCOUNT, x, weights, **attrs)


@composed(np.meshgrid)
def _meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    if indexing not in ("xy", "ij"):
        return NotImplemented
    axes, device = list(range(len(xi))), choose_device(find(xi, Tensor))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    grids = [
        asarray(x, device=device).ravel()[(*[None] * axis, ..., *[None] * (len(xi) - 1 - axis))]
        for x, axis in zip(xi, axes)
    ]
    grids = grids if sparse else list(np.broadcast_arrays(*grids))
    return tuple(x.copy() if copy else x for x in grids)
