"""Batching the ops whose forms do not say enough, since their attributes hold shapes or indices.

A rule gives the results, or None if it does not cover the call. That of a write gets a batched
target of its own, and changes it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pdev_core.base.arrays import stand_in
from pdev_core.eager.aliasing.writes import overwrite, write
from pdev_core.eager.placement import apply
from pdev_core.model.attributes import localize
from pdev_core.model.forms import ELEMENTWISE
from pdev_core.model.op import WRITE, Op
from pdev_core.ops.indexing import ARRAY, ELLIPSIS_SLICE, SLICE, TAKE, Pattern, indexed_shape
from pdev_core.tracing.batching.by_form import applied
from pdev_core.tracing.batching.calls import Batch, Call, Operand

Rule = Callable[[Call], Sequence[Any] | None]
_RULES: dict[str, Rule] = {}


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def rule_for(op: Op) -> Rule | None:
    if op.role == WRITE and op.form is ELEMENTWISE:
        return _in_place
    return _set if op.name.endswith(".at") else _RULES.get(op.name)


# Shapes


@_rule("reshape", "ravel", "squeeze")
def _reshape(call: Call) -> Any:
    is_c_order = call.attrs.get("order", "C") == "C"
    return [call.batch.reshaped(call.operands[0].x, call.shapes)] if is_c_order else None


@_rule("broadcast_to", "fit")
def _to_shape(call: Call) -> Any:
    (x,), batch = call.operands, call.batch
    padded = [(1,) * (x.rank - len(shape)) + shape for shape in call.shapes]
    attrs = {**call.attrs, "shape": batch.shape(padded)}
    (result,) = applied(call, [x.with_rank(len(padded[0]))], attrs)
    return [batch.reshaped(result, call.shapes) if padded[0] != call.shapes[0] else result]


@_rule(
    "only_on",
    "all_reduce",
    "prefix_reduce",
    "broadcast",
    "shift",
    "permute_devices",
    "as_replicated",
)
def _whatever_the_shape(call: Call) -> Any:
    shape = {"shape": call.batch.shape(call.shapes)} if "shape" in call.attrs else {}
    return applied(call, [x.spread(call.batch).x for x in call.operands], call.attrs | shape)


@_rule("pad")
def _pad(call: Call) -> Any:
    x, attrs = call.operands[0], dict(call.attrs)
    widths = np.broadcast_to(attrs.pop("pad_width"), (x.rank, 2)).tolist()
    if all(map(np.isscalar, attrs.values())):
        return applied(call, [x.x], {**attrs, "pad_width": ((0, 0), *map(tuple, widths))})
    return None


@_rule("diagonal")
def _diagonal(call: Call) -> Any:
    axes = {"axis1": call.attrs.get("axis1", 0), "axis2": call.attrs.get("axis2", 1)}
    moved = {name: axis + (axis >= 0) for name, axis in axes.items()}
    return applied(call, [call.operands[0].x], call.attrs | moved)


@_rule("linalg.solve")
def _solve(call: Call) -> Any:
    """NumPy would take a batch of vectors for a matrix."""
    a, b = call.operands
    return [np.linalg.solve(a.x, b.x[..., None])[..., 0]] if (a.rank, b.rank) == (2, 1) else None


# Indices


class _Index(NamedTuple):
    """It picks from a batch. `order` takes the result's axes to the batch's and an element's."""

    pattern: Pattern
    arrays: list[Any]
    order: list[int]

    def to_write(self, value: Operand) -> Any:
        """A value with its axes as the index has them."""
        rank = len(self.order) - 1
        if value.rank > rank:
            raise ValueError("it has leading axes of length 1")
        if self.order == sorted(self.order) or not np.ndim(value.x):
            return value.with_rank(rank)
        if value.is_batched:
            full = value.with_rank(rank)
        else:
            full = value.x[(None,) * (rank + 1 - value.rank)]
        return np.transpose(full, np.argsort(self.order).tolist())


def _index(batch: Batch, pattern: Pattern, arrays: Sequence[Operand], base: Operand) -> _Index:
    """NumPy puts the *joint* axes of an index's arrays in their place, or else first."""
    if bool in map(type, pattern) or any(x.x.dtype == bool for x in arrays):
        raise TypeError("a mask picks another number of values for each element")
    joint = max([x.rank for x in arrays], default=0)
    as_arrays = tuple(ARRAY if type(item) is str else item for item in pattern)

    def position(pattern: Pattern, rank: int) -> tuple[int, int]:
        """Where the joint axes start, and how many others there are."""
        count, hollow = sum(type(x) is str for x in pattern), stand_in((1,) * rank, bool)
        items = [0 if type(x) is int else slice(None) if type(x) is slice else x for x in pattern]
        shape: Any = indexed_shape(hollow, [stand_in((3,), int)] * count, tuple(items))
        return (shape.index(3), len(shape) - 1) if count else (0, len(shape))

    at, others = position(as_arrays, base.rank)
    given = [x.with_rank(joint) for x in arrays]
    if not arrays:
        return _Index((slice(None), *pattern), [], list(range(others + 1)))
    if base.is_batched:
        numbers = Operand(batch.numbers(), True).with_rank(joint)
        as_arrays, given = (ARRAY, *as_arrays), [numbers, *given]
    start = position(as_arrays, base.rank + base.is_batched)[0]
    own = list(range(start + 1, start + 1 + joint))
    rest = [axis for axis in range(1 + joint + others) if axis != start and axis not in own]
    return _Index(as_arrays, given, [start, *rest[:at], *own, *rest[at:]])


@_rule("getitem", "slice", "slice_with_ellipsis")
def _get(call: Call) -> Any:
    x, *arrays = call.operands
    pattern, given, order = _index(call.batch, call.attrs["pattern"], arrays, x)
    picked = apply(TAKE if given else call.op, x.x, *given, pattern=pattern)
    return [picked if order == sorted(order) else np.transpose(picked, order)]


@_rule("scatter_add", "last_writes")
def _scatter(call: Call) -> Any:
    values = call.operands[: call.op.name == "scatter_add"]
    shapes = [localize(call.attrs["shape"], i) for i in range(len(call.shapes))]
    base = Operand(stand_in((1, *shapes[0]), bool), True)
    index = _index(call.batch, call.attrs["pattern"], call.operands[len(values) :], base)
    given = [index.to_write(x.spread(call.batch)) for x in values]
    attrs = {"pattern": index.pattern, "shape": call.batch.shape(shapes)}
    (result,) = applied(call, [*given, *index.arrays], attrs)
    return [result if values else np.transpose(result, index.order)]


# Writes


def _in_place(call: Call) -> Any:
    target, *others = call.operands
    write(call.op, target.x, *[x.with_rank(target.rank) for x in others], **call.attrs)
    return [target.x]


@_rule("overwrite")
def _overwrite(call: Call) -> Any:
    target, value = call.operands
    return [overwrite(target.x, value.with_rank(target.rank), call.attrs["casting"])]


@_rule("setitem")
def _set(call: Call) -> Any:
    pattern, (target, *others) = call.attrs["pattern"], call.operands
    count = len(others) - sum(type(item) is str for item in pattern)
    values, arrays = others[:count], others[count:]
    if call.op.name == "setitem" and pattern == (ARRAY,) and arrays[0].x.dtype == bool:
        (value,), (mask,) = values, arrays
        chosen = mask.x[(..., *[None] * (target.rank - mask.rank))]
        filled = np.empty_like(target.x)
        filled[...] = value.with_rank(target.rank)
        return None if value.rank else [overwrite(target.x, np.where(chosen, filled, target.x))]
    index = _index(call.batch, pattern, arrays, target)
    write(call.op, target.x, *map(index.to_write, values), *index.arrays, pattern=index.pattern)
    return [target.x]


@_rule("write_through_view")
def _through_view(call: Call) -> Any:
    """The same slices of the batch are a live view of it."""
    (root, *others), op, path = call.operands, call.attrs["op"], call.attrs["path"]
    rule, view = rule_for(op), root.x
    if rule is None or any(step not in (SLICE, ELLIPSIS_SLICE) or count for step, count, _ in path):
        return None
    for _, _, attrs in path:
        view = view[(slice(None), *attrs["pattern"])]
    inner = Call(call.batch, op, [Operand(view, True), *others], call.attrs["attrs"], ())
    return rule(inner) and [root.x]
