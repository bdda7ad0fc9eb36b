"""Functions that pick, repeat and pad elements, and do no arithmetic."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pdev_core.base.arrays import Array, stand_in
from pdev_core.base.shipping import ship
from pdev_core.eager.placement import apply
from pdev_core.eager.shapes import static_shape
from pdev_core.eager.tensor import Tensor
from pdev_core.model import forms, rules
from pdev_core.model.attributes import localize, per_rank
from pdev_core.model.forms import Form
from pdev_core.model.gradients import Joint
from pdev_core.model.op import OPS, Op, define
from pdev_core.ops.composing import along, no_gradient
from pdev_core.ops.creation import arange, zeros
from pdev_core.ops.declaring import Function, name_of, numpy_op
from pdev_core.ops.indexing import ARRAY, SCATTER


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


def _arranging(
    function: Function, form: Form = forms.OPAQUE, rule: Any = rules.hollow, **properties: Any
) -> None:
    """Declare a function of one array. Its other arguments are attributes."""
    properties.setdefault("gradient", (_by_origin(name_of(function)),))
    numpy_op(function, form, rule, as_lists=True, **properties)


_arranging(np.tile)
_arranging(np.repeat, forms.along())
_arranging(np.resize)
_arranging(np.delete, forms.along())
_arranging(np.diagflat)
_arranging(np.diag, shares="maybe")
_arranging(np.diagonal, forms.RESHAPING, rules.view, shares="read-only")
_arranging(sliding_window_view, forms.RESHAPING, rules.view, shares="read-only")
_MATRICES = forms.subscripts("...__->...__")
_arranging(np.tril, _MATRICES, rules.miniature, gradient=(lambda g, *_, k=0: np.tril(g, k),))
_arranging(np.triu, _MATRICES, rules.miniature, gradient=(lambda g, *_, k=0: np.triu(g, k),))


def _roll_back(g: Any, *_: Any, shift: Any, axis: Any = None) -> Any:
    shifts = [np.asarray(localize(shift, rank), np.intp) for rank in range(len(g.shapes))]
    return np.roll(g, per_rank((-one).tolist() for one in shifts), axis)


_arranging(np.roll, forms.along(), rules.same_shape, gradient=(_roll_back,), is_fusible=True)

# With counts that only the devices know, so is the result's shape.
REPEAT_EACH = define(
    "repeat_each", np.repeat, forms.OPAQUE, gradient=(_by_origin("repeat_each"), None)
)


# Padding


def pad_widths(pad_width: Any, rank: int) -> list[list[int]]:
    if isinstance(pad_width, dict):
        by_axis = {axis % rank: np.broadcast_to(w, 2) for axis, w in pad_width.items()}
        pad_width = [by_axis.get(axis, (0, 0)) for axis in range(rank)]
    widths: list[list[int]] = np.broadcast_to(pad_width, (rank, 2)).tolist()
    return widths


@rules.for_kernel
def _pad_rule(
    kernel: rules.Kernel, x: Any, *, pad_width: Any, mode: Any = "constant", **attrs: Any
) -> rules.Outline:
    x, widths = np.asarray(x), pad_widths(pad_width, np.ndim(x))
    if x.ndim and not callable(mode):
        rules.probe(kernel, x, pad_width=np.clip(widths, -1, 1), mode=mode, **attrs)
    return tuple(n + sum(pair) for n, pair in zip(x.shape, widths)), x.dtype


def _pad_back(
    g: Any, _r: Any, _x: Any, pad_width: Any, mode: Any = "constant", **attrs: Any
) -> Any:
    if mode in ("constant", "empty"):
        each = [pad_widths(localize(pad_width, rank), g.ndim) for rank in range(len(g.shapes))]
        bounds = [zip(*[(start, -end or None) for start, end in axis]) for axis in zip(*each)]
        return g[tuple(slice(*map(per_rank, pair)) for pair in bounds)]
    if mode not in ("edge", "wrap", "reflect", "symmetric") or attrs.get("reflect_type") == "odd":
        raise no_gradient(f"pad with mode={mode!r}" + "".join(f", {k}" for k in attrs))
    return sent_back(g, _x, lambda numbers: np.pad(numbers, pad_width, mode))


def _pad_subscripts(rank: int, pad_width: Any, mode: Any = "constant", **_: Any) -> str:
    kept = ["_" if any(pair) else x for x, pair in zip(forms.LABELS, pad_widths(pad_width, rank))]
    return "->" if callable(mode) else f"{''.join(kept)}->{''.join(kept)}"


_arranging(
    np.pad,
    forms.subscripts(_pad_subscripts),
    _pad_rule,
    gradient=(_pad_back,),
    is_fusible=True,
    pickle_attrs=ship,
)


# Taking by index


@rules.for_kernel
def _take_rule(
    kernel: rules.Kernel, x: Any, indices: Any, axis: int | None = None, **attrs: Any
) -> rules.Outline:
    x, given = np.asarray(x), np.shape(indices)
    kernel(rules.shrunk(x), np.zeros_like(rules.shrunk(indices)), axis=axis, **attrs)
    if axis is None or not x.ndim:
        return given, x.dtype
    axis %= x.ndim
    return (*x.shape[:axis], *given, *x.shape[axis + 1 :]), x.dtype


def _take_subscripts(rank: int, indices: int, axis: int | None = None, **_: Any) -> str:
    """Each index picks its own element, from the whole of one axis."""
    x, picks = forms.LABELS[:rank], forms.LABELS[rank : rank + indices]
    if axis is None or not rank:
        return f"{'_' * rank},{picks}->{picks}"
    before, after = x[: axis % rank], x[axis % rank + 1 :]
    return f"{before}_{after},{picks}->{before}{picks}{after}"


def _take_back(
    g: Any, _r: Any, _x: Any, indices: Any, axis: Any = None, mode: Any = "raise"
) -> Any:
    if axis is None or mode != "raise" or not _x.ndim:
        return _by_origin("take")(g, _r, _x, indices, axis=axis, mode=mode)
    indices = (
        indices.astype(np.intp, copy=False) if isinstance(indices, Tensor) else np.intp(indices)
    )
    return apply(SCATTER, g, indices, pattern=along(axis, ARRAY), shape=static_shape(_x))


TAKE_ON_AXIS = numpy_op(
    np.take, forms.subscripts(_take_subscripts), _take_rule, inputs=2, gradient=(_take_back, None)
)
numpy_op(
    np.take_along_axis,
    forms.along(-1),
    lambda kernel: rules.miniature(kernel, fill=np.zeros),
    inputs=2,
    gradient=(_by_origin("take_along_axis"), None),
)


def _choose(a: Any, *choices: Any, mode: Any) -> Any:
    return np.choose(a, choices, mode=mode)


def _choose_back(
    gs: Sequence[Any], _results: Any, inputs: Any, wanted: Sequence[bool], *, mode: Any
) -> list[Any]:
    chosen = apply(CHOOSE, inputs[0], *range(len(inputs) - 1), mode=mode)
    return [
        None,
        *[np.where(chosen == i, gs[0], 0) if w else None for i, w in enumerate(wanted[1:])],
    ]


CHOOSE: Op = define("choose", _choose, forms.ELEMENTWISE, gradient=Joint(_choose_back))


def _insert(x: Any, values: Any, *, obj: Any, axis: Any) -> Any:
    return np.insert(x, obj, values, axis)


def _insert_rule(x: Any, values: Any, **attrs: Any) -> Any:
    return rules.hollow(_insert)(x, values=stand_in(np.shape(values), np.dtype([])), **attrs)


def _into_array(g: Any, _r: Any, _x: Any, _values: Any, **attrs: Any) -> Any:
    nothing = zeros(static_shape(_values), int) if isinstance(_values, Tensor) else 0
    return sent_back(g, _x, lambda numbers: apply(INSERT, numbers, nothing, **attrs))


def _into_values(g: Any, _r: Any, _x: Any, _values: Any, **attrs: Any) -> Any:
    nothing = zeros(static_shape(_x), int)
    return sent_back(g, _values, lambda numbers: apply(INSERT, nothing, numbers, **attrs))


INSERT: Op = define(
    "insert", _insert, forms.OPAQUE, _insert_rule, gradient=(_into_array, _into_values)
)


def _bincount(x: Array, weights: Any, *, minlength: int) -> Array:
    counts = np.bincount(x, weights, minlength)
    return counts if weights is None else counts.astype(float, copy=False)  # also for an empty x


BINCOUNT = define(
    "bincount", _bincount, forms.OPAQUE, gradient=(None, lambda g, _r, x, _w, **_: np.take(g, x))
)
