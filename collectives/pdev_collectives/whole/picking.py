"""Indexing with masks and integer arrays, to read and to write."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pdev_collectives.ops.reductions import all_reduce
from pdev_collectives.ops.routing import PUT_ROWS, TAKE_ROWS
from pdev_collectives.whole import moving
from pdev_collectives.whole.making import along_axis, counting
from pdev_collectives.whole.table import rule
from pdev_collectives.whole.views import in_order, live_view, shape_of
from pdev_core.base.arrays import PYTHON_NUMBERS, Shape
from pdev_core.eager.aliasing.views import derive, snapshot
from pdev_core.eager.aliasing.writes import overwrite, write
from pdev_core.eager.conversion import asarray
from pdev_core.eager.global_array import (
    ON_DEVICES,
    GlobalArray,
    Layout,
    joined,
    lengths_of_cuts,
    local_of,
)
from pdev_core.eager.moves import per_device
from pdev_core.eager.placement import apply, choose_device
from pdev_core.eager.recording import active_trace, read
from pdev_core.eager.tensor import Tensor
from pdev_core.model.attributes import PerDevice
from pdev_core.model.devices import HOST, Device
from pdev_core.model.op import LARGE
from pdev_core.model.values import noted_ids, spec_of
from pdev_core.ops.composing import along, operand
from pdev_core.ops.creation import full
from pdev_core.ops.indexing import ARRAY, SET, TAKE, Pattern, at_op


def spelled_out(pattern: Pattern, rank: int, widths: Sequence[int] = ()) -> list[Any]:
    """A pattern with an item for every axis. `widths` are the axes that its arrays cover."""
    named = sum(item is not None and item is not ... for item in pattern)
    rest = [slice(None)] * (rank - named - sum(widths) + len(widths))
    if ... not in pattern:
        return [*pattern, *rest]
    at = pattern.index(...)
    return [*pattern[:at], *rest, *pattern[at + 1 :]]


def is_basic(pattern: Pattern) -> bool:
    return ARRAY not in pattern and {bool, np.bool_}.isdisjoint(map(type, pattern))


def without_leading_ones(value: Any, rank: int) -> Any:
    extra = len(shape_of(value)) - rank
    return value[(0,) * extra + (...,)] if extra > 0 else value


class Picks(NamedTuple):
    """An index in two steps: a basic one that gives `view`, and arrays for some of its axes."""

    view: Any
    axes: list[int]
    arrays: list[Any]
    at: int  # Where the arrays' own axes come in the result.

    @property
    def mask(self) -> Any:
        is_mask = len(self.arrays) == 1 and _is_mask(self.arrays[0])
        return self.arrays[0] if is_mask else None


def _is_mask(x: Any) -> bool:
    return type(x) is not int and x.dtype.kind == "b"


def _picks(x: Any, arrays: Sequence[Any], pattern: Pattern) -> Picks | None:
    if any(isinstance(item, (bool, np.bool_)) for item in pattern):
        return None
    if any(_is_mask(array) and not array.ndim for array in arrays):
        return None
    places = [i for i, item in enumerate(pattern) if type(item) in (int, str)]
    widths = [array.ndim for array in arrays if _is_mask(array)]
    are_adjacent, items = places[-1] - places[0] < len(places), spelled_out(pattern, x.ndim, widths)
    if are_adjacent and len(arrays) == len(widths) == 1 and len(places) > 1:
        # With a mask next to it, an integer gives the same whether it counts as an array or not.
        at = items.index(ARRAY)
        view = x[(*items[:at], *[slice(None)] * widths[0], *items[at + 1 :])]
        if isinstance(view, GlobalArray):
            return _picks(view, arrays, along(sum(type(i) is not int for i in items[:at]), ARRAY))
    rest, basic, axes, given = iter(arrays), list[Any](), list[int](), []
    for item in items:
        if type(item) in (int, str):
            given.append(item if type(item) is int else next(rest))
            width = np.ndim(given[-1]) if _is_mask(given[-1]) else 1
            axes += range(len(basic), len(basic) + width)
            basic += [slice(None)] * width
        else:
            basic.append(item)
    view = x if all(item == slice(None) for item in basic) else x[tuple(basic)]
    return Picks(view, axes, given, axes[0] if are_adjacent else 0)


# Masks


def _mask_layout(picks: Picks) -> Layout | None:
    """A cut along the mask's first axis, so that what it picks stays in order.

    None if the mask does not cover the split axis, so that the array can stay as it is.
    """
    view, mask, first = picks.view, picks.mask, picks.axes[0]
    if isinstance(view, GlobalArray) and view._split not in picks.axes:
        return None
    if isinstance(view, GlobalArray) and view._split == first:
        return view._layout
    if isinstance(mask, GlobalArray) and mask._split == 0:
        return Layout(view.shape, first, mask.lengths)
    return moving.balanced(view.shape, first, choose_device([view, mask]))


def _cut_key(mask: Any, layout: Layout) -> Any:
    """A value for `GlobalArray._cut`. Masks with equal keys pick as many rows on each device."""
    if isinstance(mask, ON_DEVICES):
        key = read(local_of(mask)).id, layout.lengths
        noted_ids.cover_all_so_far()
        return key
    # A host mask is counted at once, except in a trace.
    return (mask.shape, np.packbits(mask).tobytes(), layout.lengths) if active_trace() else object()


def _mask_part(mask: Any, layout: Layout, device: Device) -> Tensor:
    return moving.part_of(mask, Layout(mask.shape, 0, layout.lengths), device)


def _read_masked(picks: Picks) -> Any:
    view, mask, first = picks.view, picks.mask, picks.axes[0]
    layout, pattern, device = _mask_layout(picks), along(first, ARRAY), choose_device([view, mask])
    if layout is None:
        local = apply(TAKE, view._local, moving.whole(mask), pattern=pattern)
        axis = view._split - (view._split > first) * (mask.ndim - 1)
        return joined(local, axis, cut=view.lengths)
    parts = moving.part_of(view, layout, device), _mask_part(mask, layout, device)
    local = apply(TAKE, *parts, pattern=pattern)
    if counts := _known_counts(mask, layout):
        shape = (*view.shape[:first], sum(counts), *view.shape[first + mask.ndim :])
        shapes = tuple(Layout(shape, first, counts).shapes)
        local._value.spec = spec_of(device._group, False, view.dtype, shapes)
    return joined(local, first, cut=_cut_key(mask, layout))


def _known_counts(mask: Any, layout: Layout) -> tuple[int, ...] | None:
    """How many elements a mask picks on each device, if that can be told without waiting."""
    if active_trace() is not None:
        return None
    if not isinstance(mask, ON_DEVICES):
        return tuple(int(np.count_nonzero(x)) for x in np.split(mask, layout.bounds[1:-1]))
    # A mask on the host may change under the same id, in memory that DLPack shares.
    return None if mask.device is HOST else lengths_of_cuts.get(_cut_key(mask, layout))


def _write_masked(picks: Picks, value: Any) -> Any:
    view, mask, first = picks.view, picks.mask, picks.axes[0]
    rank, pattern = view.ndim - mask.ndim + 1, along(first, ARRAY)
    value = without_leading_ones(value, rank)
    own = first - rank + np.ndim(value)  # The value's axis that runs along what is picked.
    if view._split not in picks.axes:
        axis = view._split - (view._split > first) * (mask.ndim - 1)
        shape = (*view.shape[:first], -1, *view.shape[first + mask.ndim :])
        part = moving.broadcast_part(value, Layout(shape, axis, view.lengths), view.device)
        return write(SET, view._local, part, moving.whole(mask), pattern=pattern)
    if own < 0 or value.shape[own] == 1:
        cut = Layout(mask.shape, view._split - first, view.lengths)
        chosen = moving.part_of(mask, cut, view.device)
        return write(SET, view._local, moving.whole(value), chosen, pattern=pattern)
    layout = _mask_layout(picks)
    assert layout is not None
    chosen = _mask_part(mask, layout, view.device)
    key = _cut_key(mask, layout)
    if isinstance(value, GlobalArray) and (value._cut, value._split) == (key, own):
        part = value._local
    else:
        counts = _known_counts(mask, layout) or joined(chosen[chosen], 0, cut=key).lengths
        if None in counts or value.shape[own] is None:
            return NotImplemented
        if sum(counts) != value.shape[own]:
            raise ValueError(
                f"cannot assign {value.shape[own]} input values to the {sum(counts)} output values "
                "where the mask is true"
            )
        part = moving.part_of(value, Layout(value.shape, own, counts), view.device)
    return write(SET, moving.recut(view, layout)._local, part, chosen, pattern=pattern)


@rule("numpy.flatnonzero")
def _flatnonzero(a: GlobalArray) -> GlobalArray:
    rows = moving.split_along(a, 0)
    starts = PerDevice(start * math.prod(a.shape[1:]) for start in rows._layout.bounds[:-1])
    found = np.flatnonzero(rows._local) + full((), starts, np.intp, device=a.device)
    return joined(found, 0, cut=_cut_key(a, rows._layout))


@rule("numpy.nonzero", "numpy.where")
def _nonzero(a: GlobalArray) -> tuple[Any, ...]:
    rest: Any = _flatnonzero(a)
    places = []
    for length in a.shape[:0:-1]:
        rest, place = np.divmod(rest, max(length, 1))
        places.append(place)
    return rest, *reversed(places)


@rule("numpy.argwhere")
def _argwhere(a: GlobalArray) -> GlobalArray:
    places = _nonzero(a)
    return joined(np.stack([place._local for place in places], 1), 0, cut=places[0]._cut)


# Integer arrays


class Indexing(NamedTuple):
    """An index of integer arrays, which broadcast to `shape` and index `view`'s first axes."""

    view: Any
    indices: list[Any]
    shape: Shape
    axes: tuple[int, ...]  # The indexed axes as the user would count them.
    device: Device

    @property
    def moves_rows(self) -> bool:
        return isinstance(self.view, GlobalArray) and self.view._split == 0

    @property
    def is_cheap_to_gather(self) -> bool:
        """Whether all of `view` takes less room on a device than routing its indices would."""
        count = math.prod(self.shape) // self.device._group.size
        row = math.prod(self.view.shape[len(self.indices) :])
        # An index and its place are held by the asker and the owner, and so is its row.
        routed = 2 * count * (2 * np.dtype(np.intp).itemsize + row * self.view.itemsize)
        is_plain = self.axes == tuple(range(len(self.axes)))  # Or errors would name other axes.
        return is_plain and count * row >= LARGE and self.view.nbytes <= routed

    @property
    def pattern(self) -> Pattern:
        return (ARRAY,) * len(self.indices)

    def layout(self, axis: int | None = None) -> Layout:
        """How to cut the indices: as one of them is cut already, if that is along `axis`."""
        for index in self.indices:
            if isinstance(index, GlobalArray):
                own = index._split + len(self.shape) - index.ndim
                if axis in (None, own) and index.shape[index._split] == self.shape[own]:
                    return Layout(self.shape, own, index.lengths)
        longest = self.shape.index(max(self.shape))
        return moving.balanced(self.shape, longest if axis is None else axis, self.device)

    def spread(self, x: Any, layout: Layout) -> Tensor:
        """Each device's part of an array, with the whole shape of that part."""
        part = asarray(moving.broadcast_part(x, layout, self.device), device=self.device)
        return np.broadcast_to(part, PerDevice(layout.shapes))  # type: ignore[call-overload,no-any-return]


def _indexing(picks: Picks, *others: Any) -> Indexing | None:
    view, axes = picks.view, picks.axes
    indices = [
        x for array in picks.arrays for x in (np.nonzero(array) if _is_mask(array) else [array])
    ]
    shapes = list(map(np.shape, indices))
    if any(None in shape for shape in shapes):
        return None
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError as error:
        raise IndexError(f"shape mismatch in the indexing arrays: {error}") from None
    order = sorted(range(len(axes)), key=lambda i: axes[i] != getattr(view, "_split", None))
    axes, indices = [axes[i] for i in order], [indices[i] for i in order]
    view = np.moveaxis(view, axes, range(len(axes))) if axes != sorted(range(len(axes))) else view
    return Indexing(view, indices, shape, tuple(axes), choose_device([view, *indices, *others]))


def _read_indexed(how: Indexing) -> Any:
    view, indices, shape, axes, _ = how
    if not shape:  # A scalar tensor picks one row.
        lifted = [np.reshape(index, 1) for index in indices]
        return moving.whole(_read_indexed(how._replace(indices=lifted, shape=(1,))))[0]
    if how.moves_rows and how.is_cheap_to_gather:
        view = moving.whole(view)
    elif how.moves_rows:
        layout = how.layout()
        parts = [how.spread(index, layout) for index in indices]
        local = apply(TAKE_ROWS, view._local, *parts, lengths=view.lengths, axes=axes)[0]
        return joined(local, layout.axis)
    if isinstance(view, GlobalArray):
        local = apply(TAKE, view._local, *map(_whole_index, indices), pattern=how.pattern)
        return joined(local, view._split - len(indices) + len(shape))
    layout = how.layout()
    parts = [how.spread(index, layout) for index in indices]
    return joined(apply(TAKE, view, *parts, pattern=how.pattern), layout.axis)


def _whole_index(index: Any) -> Any:
    return np.asarray(index) if type(index) is int else moving.whole(index)


def _write_indexed(how: Indexing, value: Any, at: int, ufunc: np.ufunc | None) -> Any:
    view, indices, shape, axes, device = how
    result = (*shape, *view.shape[len(indices) :])
    value = without_leading_ones(value, len(result))
    if np.ndim(value):
        value = value[(None,) * (len(result) - value.ndim)]
        value = np.moveaxis(value, range(at, at + len(shape)), range(len(shape)))
    op = SET if ufunc is None else at_op(ufunc)
    if isinstance(view, GlobalArray) and not how.moves_rows:
        layout = Layout(result, view._split - len(indices) + len(shape), view.lengths)
        part = moving.broadcast_part(value, layout, device)
        return write(op, view._local, part, *map(_whole_index, indices), pattern=how.pattern)
    if not shape:
        how, result = how._replace(shape=(1,)), (1, *result)
    layout = how.layout(0)  # So that the last of several values for a place is the one that stays.
    parts = [how.spread(index, layout) for index in indices]
    if type(value) in (int, float, complex) or ufunc is None:
        value = asarray(value, view.dtype if ufunc is None else np.result_type(view, value))
    values = how.spread(value, layout._replace(shape=result))
    if how.moves_rows:
        cut = {"lengths": view.lengths, "axes": axes, "ufunc": ufunc and ufunc.__name__}
        overwrite(view._local, apply(PUT_ROWS, view._local, values, *parts, **cut)[0])
        return None
    if ufunc not in _COMBINED or not np.can_cast(values.dtype, view.dtype):
        return NotImplemented
    # The target is one value. Each device gathers its own changes, and then they are combined.
    start = asarray(view, device=device)
    own = per_device(np.zeros_like(start) if _COMBINED[ufunc] == "sum" else start)
    write(op, own, values, *parts, pattern=how.pattern)
    combined = all_reduce(own, _COMBINED[ufunc]).astype(view.dtype, copy=False)
    view[...] = start + combined if _COMBINED[ufunc] == "sum" else combined
    return None


_COMBINED: dict[Any, Any] = {
    np.add: "sum",
    np.subtract: "sum",
    np.maximum: "max",
    np.minimum: "min",
}


# The ops


@rule("getitem")
def take(x: Any, *arrays: Any, pattern: Pattern) -> Any:
    if (picks := _picks(x, arrays, pattern)) is None:
        return NotImplemented
    if picks.mask is not None:
        result = _read_masked(picks)
    elif (how := _indexing(picks)) is None:
        return NotImplemented
    else:
        result, own = _read_indexed(how), range(len(how.shape))
        if picks.at and own:
            moved = np.moveaxis(result, own, [picks.at + axis for axis in own])
            result = joined(snapshot(moved._local), moved._split)
    if picks.at and isinstance(result, GlobalArray) and result._layout.is_known:
        # NumPy puts the arrays' own axes first in memory, wherever they are in the result.
        own = range(picks.at, picks.at + result.ndim - picks.view.ndim + len(picks.axes))
        order = [*own, *[axis for axis in range(result.ndim) if axis not in own]]
        result._memory = in_order(result.shape, order)
    return result


def put(ufunc: np.ufunc | None, x: Any, value: Any, *arrays: Any, pattern: Pattern) -> Any:
    """`ufunc.at`, or with no ufunc an assignment to a global array."""
    if is_basic(pattern) or (picks := _picks(x, arrays, pattern)) is None:
        return NotImplemented
    if picks.mask is not None and ufunc is None:
        return _write_masked(picks, value)
    how = _indexing(picks, value)
    return NotImplemented if how is None else _write_indexed(how, value, picks.at, ufunc)


for _ufunc in (
    np.add,
    np.subtract,
    np.multiply,
    np.divide,
    np.maximum,
    np.minimum,
    np.fmax,
    np.fmin,
    np.logical_or,
    np.logical_and,
    np.bitwise_or,
    np.bitwise_and,
    np.bitwise_xor,
):
    rule(f"{_ufunc.__name__}.at", writes=True)(functools.partial(put, _ufunc))


@rule("take")
def _take_on_axis(x: Any, indices: Any, *, axis: Any = None, mode: str = "raise") -> Any:
    if not isinstance(x, GlobalArray) or not x.size:
        return NotImplemented
    x, axis = (x.ravel(), 0) if axis is None else (x, axis % x.ndim)
    indices = operand(indices).astype(np.intp, copy=False)
    if mode != "raise":
        indices = indices % x.shape[axis] if mode == "wrap" else indices.clip(0, x.shape[axis] - 1)
    taken = take(x, indices, pattern=along(axis, ARRAY))
    if isinstance(taken, GlobalArray):
        taken._memory = None  # Unlike an index, `np.take` gives C order.
    return taken


def _places_along(x: GlobalArray, indices: Any, axis: int) -> tuple[Any, ...]:
    return tuple(indices if i == axis % x.ndim else along_axis(x, i) for i in range(x.ndim))


@rule("take_along_axis")
def _take_along_axis(x: Any, indices: Any, *, axis: Any = -1) -> Any:
    if not isinstance(x, GlobalArray) or (axis is not None and axis % x.ndim != x._split):
        return NotImplemented
    return x.ravel()[indices] if axis is None else x[_places_along(x, indices, axis)]


@rule("put_along_axis", writes=True)
def _put_along_axis(x: Any, values: Any, indices: Any, *, axis: Any) -> Any:
    if not isinstance(x, GlobalArray) or axis is None or np.ndim(indices) != x.ndim:
        return NotImplemented
    x[_places_along(x, indices, axis)] = values
    return None


@rule("putmask", "place", writes=True)
def _putmask(x: Any, values: Any, mask: Any) -> Any:
    is_number = type(values) in PYTHON_NUMBERS
    if not (isinstance(x, GlobalArray) and is_number and np.shape(mask) == x.shape):
        return NotImplemented
    x[operand(mask).astype(bool, copy=False)] = values
    return None


@rule("fill_diagonal", writes=True)
def _fill_diagonal(x: Any, value: Any, *, wrap: bool = False) -> Any:
    if not isinstance(x, GlobalArray) or x.ndim != 2 or wrap:
        return NotImplemented
    if np.ndim(value) and np.shape(value) != (min(x.shape),):
        return NotImplemented
    places = counting(moving.balanced((min(x.shape),), 0, x.device), x.device)
    x[places, places] = value
    return None


def _diagonal(local: Tensor, *, split: int, offset: int) -> Tensor:
    """Of the last two axes."""
    x = joined(local, split)
    rows, columns = x.shape[-2] - max(-offset, 0), x.shape[-1] - max(offset, 0)
    places = counting(moving.balanced((max(min(rows, columns), 0),), 0, x.device), x.device)
    found: Tensor = x[..., places + max(-offset, 0), places + max(offset, 0)]._local
    return found


DIAGONAL = live_view("diagonal_view", _diagonal)


@rule("diagonal")
def _diagonal_rule(x: Any, *, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    x = np.moveaxis(x, (axis1, axis2), (-2, -1))
    local = derive(DIAGONAL, x._local, split=x._split, offset=int(offset))
    return joined(local, min(x._split, x.ndim - 2))


@rule("diag")
def _diag(x: GlobalArray, *, k: int = 0) -> Any:
    if x.ndim == 2:
        return np.diagonal(x, k)
    rows: Any = np.pad(x, (max(-k, 0), max(k, 0)))[:, None]
    return np.where(along_axis(rows, 0) + k == np.arange(len(rows)), rows, x.dtype.type())
