"""The one rule for every op whose form labels its axes, as `einsum` does.

One label is chosen. Each operand that has it is cut along it in the same way, and the others are
needed whole. Results that have it are global arrays, and if they lack it the parts are summed.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from pdev_collectives.ops.reductions import ALL_REDUCE
from pdev_collectives.whole import moving
from pdev_collectives.whole.views import axis_order, in_order, viewed
from pdev_core.base.arrays import DType, Shape, split_lengths, stand_in
from pdev_core.base.caches import remember
from pdev_core.eager.aliasing.views import derive
from pdev_core.eager.global_array import GlobalArray, Layout, Memory, joined
from pdev_core.eager.placement import apply
from pdev_core.model.devices import Device
from pdev_core.model.forms import WHOLE, Axes, Kind
from pdev_core.model.op import COMPUTE, Attrs, Op
from pdev_core.model.rules import quietly, shrunk
from pdev_core.model.scalars import SCALARS, Scalar
from pdev_core.ops.composing import along


class Outline(NamedTuple):
    """What a rule knows of an operand. A scalar's `dtype` is its type."""

    shape: Shape
    dtype: Any
    order: tuple[int, ...] | None = None  # That of its axes in memory, unless it is C order.
    layout: Layout | None = None
    centred: tuple[int, ...] | None = None  # The lengths that suit a stencil, if it is a slice.

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def outline_of(x: Any) -> Outline:
    if isinstance(x, GlobalArray):
        layout, origin = x._layout, x._origin
        order = x._memory and axis_order(layout.shape, x._memory)
        return Outline(layout.shape, x.dtype, order, layout, origin and origin.window.centred)
    if type(x) in SCALARS:
        return Outline((), type(x.value if type(x) is Scalar else x))
    return Outline(x.shape, x.dtype)


class Call(NamedTuple):
    """An op on whole arrays, with what NumPy would give for it, if its rule can tell."""

    results: list[tuple[Shape, DType]] | None
    axes: Axes | None
    memory: Memory | None = None  # That of a new array, unless it is in C order.


_calls: dict[Hashable, Call] = {}


def check(op: Op, outlines: tuple[Outline, ...], attrs: Attrs) -> Call:
    """Raises what NumPy would for the whole arrays."""
    pickled = op.pickle_attrs(attrs) if attrs else b""
    key = op, pickled, *[x[:3] for x in outlines]
    return _calls.get(key) or remember(_calls, key, _checked(op, outlines, attrs), len(pickled))


def _example(x: Outline) -> Any:
    if isinstance(x.dtype, np.dtype):
        return stand_in(x.shape, x.dtype)
    return None if x.dtype is type(None) else x.dtype(1)


def _checked(op: Op, outlines: tuple[Outline, ...], attrs: Attrs) -> Call:
    moving.refuse_per_device(attrs)
    if op.rule is None:
        return Call(None, None)
    examples = list(map(_example, outlines))
    try:
        with np.errstate(all="ignore"):
            found = op.rule(*examples, **attrs)
    except Exception as error:
        error.add_note(f"In {op.name}, with shapes {[x.shape for x in outlines]}")
        raise
    if found is None:
        return Call(None, None)
    results = [
        (tuple(shape), np.dtype(dtype)) for shape, dtype in (found if op.results else [found])
    ]
    ranks = tuple(len(x.shape) for x in outlines), tuple(len(shape) for shape, _ in results)
    order = _order_of_result(op, outlines, attrs) if results[0][0] else None
    memory = in_order(results[0][0], order) if order else None
    return Call(results, op.form.axes(*ranks, attrs), memory)


def _miniature(x: Outline) -> Any:
    if not isinstance(small := shrunk(_example(x), 3), np.ndarray) or x.order is None:
        return small
    return small.transpose(x.order).copy().transpose(np.argsort(x.order))


def _order_of_result(op: Op, outlines: Sequence[Outline], attrs: Attrs) -> tuple[int, ...] | None:
    """NumPy mostly lays a result out as its inputs are. A call on tiny arrays shows how."""
    if op.role != COMPUTE or op.shares != "never" or op.has_effect:
        return None
    if attrs.get("order") == "F" or any(x.order for x in outlines):
        with suppress(Exception):  # Then its attributes do not fit such lengths.
            made = quietly(op.kernel, *map(_miniature, outlines), **attrs)
            made = made[0] if op.results else made
            return axis_order(made.shape, Memory(0, made.strides))
    return None


class Choice(NamedTuple):
    label: str
    lengths: tuple[int, ...]
    cut: tuple[int | None, ...]  # The axis along which each operand is cut, if it is.


@functools.lru_cache(4096)
def choose(kind: Kind, axes: Axes, outlines: tuple[Outline, ...], count: int) -> Choice | None:
    """The label that moves the fewest elements. None if the op needs every axis whole."""
    extents: dict[str, int] = {}
    for term, x in zip(axes.inputs, outlines):
        for label, length in zip(term, x.shape):
            extents[label] = length if extents.get(label, 1) == 1 else extents[label]
    result_size = math.prod(extents.values()) if kind is Kind.ELEMENTWISE else 0
    work = max(result_size, *[x.size for x in outlines])
    options = []
    for label, extent in extents.items():
        is_kept = all(label in term for term in axes.results)
        is_summed = kind is Kind.CONTRACTION and not is_kept
        is_repeated = any(term.count(label) > 1 for term in (*axes.inputs, *axes.results))
        if label == WHOLE or is_repeated or not (is_kept or is_summed):
            continue
        cut = tuple(
            term.index(label) if label in term and x.shape[term.index(label)] == extent else None
            for term, x in zip(axes.inputs, outlines)
        )
        spread = [(x, axis) for x, axis in zip(outlines, cut) if x.layout]
        staying = [x for x, axis in spread if x.layout and x.layout.axis == axis]
        if not staying and extent < 2:
            continue
        lengths = _lengths(kind, staying) or tuple(split_lengths(extent, count))
        cost = sum(x.size * count if axis is None else x.size for x, axis in spread)
        cost -= sum(x.size for x in staying)
        if is_summed:
            cost += count * math.prod(extents.get(one, 1) for one in axes.results[0])
        # A cut that leaves most devices idle is no bargain.
        cost += work * count // max(extent, 1) if extent < count else 0
        options.append(((cost, not staying, -extent), Choice(label, lengths, cut)))
    return min(options)[1] if options else None


def _lengths(kind: Kind, staying: Sequence[Outline]) -> tuple[int, ...] | None:
    """The largest operand's lengths. Slices in a stencil count last, since a halo recuts them."""
    is_elementwise = kind is Kind.ELEMENTWISE
    best = max(staying, key=lambda x: (x.size, not (is_elementwise and x.centred)), default=None)
    if best is None or best.layout is None:
        return None
    return best.centred if is_elementwise and best.centred else best.layout.lengths


def by_labels(
    op: Op,
    inputs: Sequence[Any],
    outlines: tuple[Outline, ...],
    attrs: Attrs,
    call: Call,
    device: Device,
) -> Any:
    if call.axes is None or call.results is None:
        return NotImplemented
    kind = op.form.kind
    is_view = op.shares != "never" and len(inputs) == 1
    own = call.axes.inputs[0][inputs[0]._split] if is_view else WHOLE
    if own != WHOLE and call.axes.inputs[0].count(own) == call.axes.results[0].count(own) == 1:
        return _view(op, inputs[0], attrs, call.axes, own)
    choice = choose(kind, call.axes, outlines, device._group.size)
    if choice is None:
        return NotImplemented
    if is_view and choice.label in call.axes.results[0]:
        return _view(op, inputs[0], attrs, call.axes, choice.label)
    place = _too_large_to_gather(inputs, call.axes, choice) if kind is Kind.CONTRACTION else None
    if place is not None:
        return _block_by_block(op, inputs, attrs, call.axes, place)
    parts = [
        moving.whole(x, op.name if WHOLE in term else "")
        if axis is None
        else moving.part_of(x, Layout(outline.shape, axis, choice.lengths), device)
        for x, term, outline, axis in zip(inputs, call.axes.inputs, outlines, choice.cut)
    ]
    made = apply(op, *parts, **attrs)
    results = [
        joined(local, term.index(choice.label))
        if choice.label in term
        else total(local, dtype, op.scalar)
        for local, term, (_, dtype) in zip(
            made if op.results else [made], call.axes.results, call.results
        )
    ]
    return tuple(results) if op.results else results[0]


def _view(op: Op, x: GlobalArray, attrs: Attrs, axes: Axes, label: str) -> GlobalArray:
    memory = x._memory if op.form.kind is Kind.VIEW else None
    if op.form.kind is Kind.VIEW and axes.inputs != axes.results:
        memory = viewed(x, functools.partial(op.kernel, **attrs))
    local = derive(op, moving.split_along(x, axes.inputs[0].index(label))._local, **attrs)
    return joined(local, axes.results[0].index(label), memory)


def total(partial: Any, dtype: DType, is_scalar: bool = True) -> Any:
    """The sum of the devices' terms."""
    summed = apply(ALL_REDUCE, partial, op="any" if dtype.kind == "b" else "sum")[0]
    return as_result(summed, dtype) if is_scalar else summed.astype(dtype, copy=False)[...]


def as_result(x: Any, dtype: DType) -> Any:
    """In NumPy's dtype, and a scalar in place of a 0-d array."""
    x = x.astype(dtype, copy=False)
    return x if x.ndim or x._is_scalar() else x[()]


# Products of two large arrays


def _too_large_to_gather(inputs: Sequence[Any], axes: Axes, choice: Choice) -> int | None:
    for place, (x, term, axis) in enumerate(zip(inputs, axes.inputs, choice.cut)):
        if axis is None and isinstance(x, GlobalArray) and x.nbytes >= 4 * moving.LARGE_BYTES:
            label = term[x._split]
            is_plain = label != WHOLE and all(one.count(label) < 2 for one in axes.inputs)
            if is_plain and max(x.lengths) < x.shape[x._split]:
                return place
    return None


def _block_by_block(op: Op, inputs: Sequence[Any], attrs: Attrs, axes: Axes, place: int) -> Any:
    """Each part of one operand visits all devices in turn, so none holds it whole."""
    visitor = inputs[place]
    label, length = axes.inputs[place][visitor._split], visitor.shape[visitor._split]
    bounds = sorted(set(visitor._layout.bounds))
    blocks: list[Any] = []
    for start, stop in itertools.pairwise(bounds):
        operands = [
            x[along(term.index(label), slice(start, stop))]
            if label in term and x.shape[term.index(label)] == length
            else x
            for x, term in zip(inputs, axes.inputs)
        ]
        operands[place] = moving.whole(operands[place])
        blocks.append(apply(op, *operands, **attrs))
        if label not in axes.results[0] and blocks[1:]:
            blocks = [blocks.pop() + blocks.pop()]
    return np.concatenate(blocks, axes.results[0].index(label)) if blocks[1:] else blocks[0]
