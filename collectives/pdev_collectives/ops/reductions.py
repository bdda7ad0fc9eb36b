"""Collectives that reduce over devices, element by element."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from pdev_collectives.ops.declaring import (
    Outline,
    agreed,
    as_parts,
    count_of,
    declare,
    each,
    on_tree,
    with_length,
)
from pdev_collectives.ops.movement import all_gather
from pdev_collectives.transport.folding import check_op, fold_each, identity, result_dtype
from pdev_collectives.transport.link import Letter, Transport
from pdev_core.autodiff.pullback import pullback
from pdev_core.base.arrays import Array, split_lengths
from pdev_core.base.sites import warn
from pdev_core.eager.recording import abstract_trace
from pdev_core.eager.tensor import Tensor
from pdev_core.model import forms, primitives
from pdev_core.model.attributes import PerDevice
from pdev_core.model.op import Attrs
from pdev_core.model.values import Spec
from pdev_core.ops.creation import full

Reduction = Literal["sum", "prod", "min", "max", "mean", "any", "all"]


def _warn_if_replicated(tensor: Tensor, attrs: Attrs) -> None:
    spec = tensor._value.spec
    is_sure = spec.replicated and not abstract_trace()
    if is_sure and spec.group.parallel and attrs["op"] in ("sum", "prod", "mean"):
        warn(
            f"taking the {attrs['op']} over devices of a replicated tensor, which is one value "
            "already. The results of all_reduce and global_*, and gradients of replicated "
            "variables, need no more reducing. If you mean it, pass pdev.per_device(t)."
        )


def _is_nonlinear(attrs: Attrs) -> bool:
    return attrs.get("op") in ("prod", "min", "max")


def _through(equivalent: Callable[[Tensor], Any], x: Tensor, g: Tensor) -> Any:
    """The gradient of a function that computes the same from other collectives."""
    return pullback(equivalent, [as_parts(x)], g)[0]


def _all_reduce(link: Transport, *arrays: Array, op: str) -> list[Array]:
    return link.all_reduce(arrays, op)


def _all_reduce_rule(spec: Spec, op: str) -> Outline:
    shapes, dtype = agreed("all_reduce", spec, None, op=op)
    return shapes, result_dtype(op, dtype)


def _all_reduce_gradient(g: Any, x: Any, op: str) -> Any:
    if op in ("sum", "mean"):
        return g if op == "sum" else g / count_of(g)
    return _through(lambda x: getattr(np, op)(all_gather(x), axis=0), x, g)


ALL_REDUCE = primitives.all_reduce = declare(
    "all_reduce",
    _all_reduce,
    forms.ELEMENTWISE,
    _all_reduce_rule,
    True,
    gradient=each(_all_reduce_gradient, _is_nonlinear),
)


def all_reduce(t: Any, op: Reduction = "sum") -> Any:
    """The reduction over devices, as NumPy's over their stacked values. It is replicated."""
    check_op(op)
    return on_tree(ALL_REDUCE, t, {"op": op}, _warn_if_replicated)


def _reduce_scatter(link: Transport, *arrays: Array, op: str, axis: int) -> list[Array]:
    pieces = [np.array_split(x, link.size, normalize_axis_index(axis, x.ndim)) for x in arrays]
    letters = [[parts[rank] for parts in pieces] for rank in range(link.size)]
    call = link.call("reduce_scatter", arrays, None, op=op, axis=axis)
    return link.exchange(call, letters, lambda letters: fold_each(op, letters))


def _reduce_scatter_rule(spec: Spec, op: str, axis: int) -> Outline:
    (shape, *others), dtype = agreed("reduce_scatter", spec, None, op=op, axis=axis)
    lengths = split_lengths(shape[normalize_axis_index(axis, len(shape))], 1 + len(others))
    return tuple(with_length(shape, axis, n) for n in lengths), result_dtype(op, dtype)


def _reduce_scatter_gradient(g: Any, x: Any, op: str, axis: int) -> Any:
    return _all_reduce_gradient(all_gather(g, axis), x, op)


REDUCE_SCATTER = primitives.reduce_scatter = declare(
    "reduce_scatter",
    _reduce_scatter,
    forms.along(),
    _reduce_scatter_rule,
    False,
    gradient=each(_reduce_scatter_gradient, _is_nonlinear),
)


def reduce_scatter(t: Any, op: Reduction = "sum", axis: int = 0) -> Any:
    """On device i, part i of `np.array_split` of the reduction over devices."""
    check_op(op)
    return on_tree(REDUCE_SCATTER, t, {"op": op, "axis": operator.index(axis)}, _warn_if_replicated)


def _prefix_reduce(link: Transport, *arrays: Array, op: str, exclusive: bool) -> list[Array]:
    def read(letters: list[Letter]) -> list[Array]:
        if exclusive and link.rank == 0:
            return [identity(op, x.shape, x.dtype) for x in arrays]
        return fold_each(op, letters[: link.rank + 1 - exclusive])

    letters = [arrays if rank >= link.rank + exclusive else () for rank in range(link.size)]
    call = link.call("prefix_reduce", arrays, None, op=op, exclusive=exclusive)
    return link.exchange(call, letters, read)


def _prefix_reduce_rule(spec: Spec, op: str, exclusive: bool) -> Outline:
    shapes, dtype = agreed("prefix_reduce", spec, None, op=op, exclusive=exclusive)
    return shapes, identity(op, (), dtype).dtype if exclusive else result_dtype(op, dtype)


def _prefix_reduce_gradient(g: Any, x: Any, op: str, exclusive: bool) -> Any:
    def equivalent(x: Any) -> Any:
        stacked = all_gather(x)
        if exclusive:
            first = full((1, *x.shape), identity(op, (), x.dtype).item(), x.dtype)
            stacked = np.concatenate([first, stacked])
        return getattr(np, op)(stacked[: PerDevice(range(1, count_of(x) + 1))], axis=0)

    # A linear one has the same gradient at any point, so the tape has not kept `x`.
    return _through(equivalent, x if _is_nonlinear({"op": op}) else g, g)


PREFIX_REDUCE = declare(
    "prefix_reduce",
    _prefix_reduce,
    forms.ELEMENTWISE,
    _prefix_reduce_rule,
    False,
    gradient=each(_prefix_reduce_gradient, _is_nonlinear),
)


def prefix_reduce(t: Any, op: Reduction = "sum", exclusive: bool = False) -> Any:
    """On device i, the reduction over devices 0 to i, or to i - 1 if `exclusive`."""
    check_op(op)
    return on_tree(PREFIX_REDUCE, t, {"op": op, "exclusive": bool(exclusive)})
