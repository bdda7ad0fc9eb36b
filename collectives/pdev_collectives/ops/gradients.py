"""The gradients of the collectives. Each rule gives every device its own part."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pdev_collectives.ops import movement, reductions, rows, statistics
from pdev_collectives.transport.folding import identity
from pdev_core.autodiff.pullback import pullback
from pdev_core.base.arrays import split_lengths
from pdev_core.eager.moves import only_on, own_rows, per_device
from pdev_core.eager.placement import apply
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.eager.transfer.upload import upload
from pdev_core.model.gradients import Joint
from pdev_core.model.op import Op
from pdev_core.model.rules import reduced_shape
from pdev_core.model.values import PerDevice, per_rank
from pdev_core.ops.creation import full, zeros

Rule = Callable[..., Any]


def _as_parts(g: Any) -> Any:
    return per_device(g) if g is not None and g.replicated else g


def _is_nonlinear(attrs: dict[str, Any]) -> bool:
    return attrs.get("op") in ("prod", "min", "max")


def gradient_of(*ops: Op) -> Callable[[Rule], Rule]:
    """Declare `rule(g, x, **attributes)` for each array of a bucket."""

    def declare(rule: Rule) -> Rule:
        def each(gs: Any, _results: Any, inputs: Any, wanted: Any, **attrs: Any) -> list[Any]:
            found = [
                rule(g, x, **attrs) if want and g is not None else None
                for g, x, want in zip(gs, inputs, wanted)
            ]
            # For a replicated input, a replicated gradient would count once and not N times.
            return [_as_parts(g) if x.replicated else g for g, x in zip(found, inputs)]

        for op in ops:
            op.gradient = Joint(each, exact=True, needs_data=_is_nonlinear)
        return rule

    return declare


def _count(t: Tensor) -> int:
    return t.device._group.size


def _integers(like: Tensor, values: Sequence[Any]) -> Tensor:
    arrays = [np.array(value, np.int64) for value in values]
    return wrap(upload(like.device, arrays, arrays[0].dtype, False))


def _through(equivalent: Rule, x: Tensor, g: Tensor) -> Any:
    """The gradient of a function that computes the same from other collectives."""
    return pullback(equivalent, [_as_parts(x)], g)[0]


@gradient_of(reductions.ALL_REDUCE)
def _all_reduce(g: Any, x: Any, op: str) -> Any:
    if op in ("sum", "mean"):
        return g if op == "sum" else g / _count(g)
    return _through(lambda x: getattr(np, op)(movement.all_gather(x), axis=0), x, g)


@gradient_of(reductions.REDUCE_SCATTER)
def _reduce_scatter(g: Any, x: Any, op: str, axis: int) -> Any:
    return _all_reduce(movement.all_gather(g, axis), x, op)


@gradient_of(reductions.PREFIX_REDUCE)
def _prefix_reduce(g: Any, x: Any, op: str, exclusive: bool) -> Any:
    def equivalent(x: Any) -> Any:
        stacked = movement.all_gather(x)
        if exclusive:
            first = full((1, *x.shape), identity(op, (), x.dtype).item(), x.dtype)
            stacked = np.concatenate([first, stacked])
        return getattr(np, op)(stacked[: PerDevice(range(1, _count(x) + 1))], axis=0)

    # A linear one has the same gradient at any point, so the tape has not kept `x`.
    return _through(equivalent, x if _is_nonlinear({"op": op}) else g, g)


@gradient_of(movement.ALL_GATHER)
def _all_gather(g: Any, _x: Any, axis: int | None) -> Any:
    if axis is None:
        return own_rows(g, [1] * _count(g), 0)[0, ...]
    return own_rows(g, [shape[axis] for shape in _x.shapes], axis)


@gradient_of(movement.BROADCAST)
def _broadcast(g: Any, _x: Any, root: int) -> Any:
    return only_on(g, [root], _x.shapes)


@gradient_of(movement.AS_REPLICATED)
def _as_replicated(g: Any, _x: Any) -> Any:
    return g / _count(g)


@gradient_of(movement.PERMUTE, movement.SHIFT)
def _permute(g: Any, _x: Any, **how: Any) -> Any:
    targets: dict[int, list[int]] = {}
    for target, source in enumerate(movement.sources_of(_count(g), **how)):
        if source is not None:
            targets.setdefault(source, []).append(target)
    total = None
    for column in itertools.zip_longest(*targets.values()):  # a source may have had several
        back = [(target, source) for target, source in zip(column, targets) if target is not None]
        part = only_on(movement.permute_devices(g, back), [pair[1] for pair in back], _x.shapes)
        total = part if total is None else total + part
    return zeros(per_rank(_x.shapes), g.dtype) if total is None else total


@gradient_of(movement.ALL_TO_ALL)
def _all_to_all(g: Any, _x: Any, split_axis: int, concat_axis: int, sizes: Any = None) -> Any:
    count, lengths = _count(g), [shape[concat_axis] for shape in _x.shapes]
    if split_axis % _x.ndim != concat_axis % _x.ndim:
        received = _integers(g, [lengths] * count)
    elif sizes is None:
        received = _integers(g, list(zip(*[split_lengths(n, count) for n in lengths])))
    else:
        received = movement.all_to_all(sizes)
    return movement.all_to_all(g, concat_axis, split_axis, received)


def _all_to_all_sized(gs: Any, _results: Any, inputs: Any, wanted: Any, **axes: int) -> list[Any]:
    found = [
        None if g is None else _all_to_all(g, x, sizes=inputs[0], **axes)
        for g, x in zip(gs, inputs[1:])
    ]
    return [None, *found]


movement.ALL_TO_ALL_SIZED.gradient = Joint(_all_to_all_sized, exact=True)


@gradient_of(rows.HALO)
def _halo(g: Any, _x: Any, width: int, axis: int, mode: str, fill: Any) -> Any:
    if not width:
        return g
    lengths = tuple(shape[axis] for shape in _x.shapes)
    return apply(rows.HALO_TRANSPOSE, g, width=width, axis=axis, mode=mode, lengths=lengths)[0]


@gradient_of(rows.HALO_TRANSPOSE)
def _halo_transpose(g: Any, _x: Any, lengths: Any, **options: Any) -> Any:
    return rows.halo(g, **options)


def _extreme(gs: Any, results: Any, inputs: Any, wanted: Any, **attrs: Any) -> list[Any]:
    """Ties share the gradient equally."""
    found = []
    for g, best, x in zip(gs, results, inputs):
        if g is not None:
            shape = x.shapes[0] or (1,)
            kept = reduced_shape(shape, attrs["axis"], True)
            x = np.atleast_1d(x)
            hits = (x == best.reshape(kept)) | np.isnan(x)
            ties = statistics.global_sum(hits, attrs["axis"], keepdims=True)
            g = np.where(hits, (g.reshape(kept) / ties).astype(g.dtype), 0)
        found.append(g)
    return found


statistics.EXTREME.gradient = Joint(_extreme, exact=True)
