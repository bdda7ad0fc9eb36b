"""Basic indexing, to read and to write.

A slice is each device's slice of its own part, and so a live view. An assignment brings the value
to the slice's layout, and each device writes to its own part. Tapes see only those ordinary ops and
the collectives of `moving`, so there are no gradient rules here.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pdev_collectives.whole import moving
from pdev_collectives.whole.picking import is_basic, put, spelled_out, take, without_leading_ones
from pdev_collectives.whole.table import rule
from pdev_collectives.whole.views import live_view, memory_of, probe
from pdev_core.eager.aliasing.views import derive
from pdev_core.eager.aliasing.writes import write
from pdev_core.eager.global_array import GlobalArray, Layout, Memory, joined
from pdev_core.eager.tensor import Tensor
from pdev_core.model.attributes import PerDevice
from pdev_core.ops.composing import along
from pdev_core.ops.indexing import ARRAY, ELLIPSIS_SLICE, INTEGER, SET, SLICE, Pattern


def _place_of(axis: int, items: Sequence[Any]) -> int:
    return [place for place, item in enumerate(items) if item is not None][axis]


class Slicing(NamedTuple):
    """How each device slices its part. It keeps the split axis, and goes forward along it."""

    pattern: Pattern
    place: int  # Where the split axis comes in the pattern.
    rows: range
    layout: Layout
    memory: Memory
    is_one_row: bool


def _hashable(pattern: Pattern) -> tuple[Any, ...]:
    def plain(x: Any) -> int | None:
        return None if x is None else int(x)

    return tuple(
        (plain(x.start), plain(x.stop), plain(x.step)) if type(x) is slice else x for x in pattern
    )


@functools.lru_cache(4096)
def _plan(layout: Layout, memory: Memory | None, key: tuple[Any, ...]) -> Slicing:
    items = spelled_out(tuple(slice(*x) if type(x) is tuple else x for x in key), len(layout.shape))
    place, everything = _place_of(layout.axis, items), range(layout.shape[layout.axis])
    view = probe(layout.shape, memory)[(*[0 if x == INTEGER else x for x in items], ...)]
    is_one_row = type(items[place]) is int
    rows = everything[items[place] :][:1] if is_one_row else everything[items[place]]
    forward = rows if rows.step > 0 else rows[::-1]
    counts = [len(range(forward.start, min(forward.stop, x), forward.step)) for x in layout.bounds]
    own = [forward[low:high] for low, high in itertools.pairwise(counts)]
    starts = [part[0] - bound if part else 0 for part, bound in zip(own, layout.bounds)]
    stops = [part[-1] + 1 - bound if part else 0 for part, bound in zip(own, layout.bounds)]
    if forward != everything:
        items[place] = slice(PerDevice(starts), PerDevice(stops), forward.step)
    else:
        items[place] = slice(None)
    axis = sum(item is None or type(item) is slice for item in items[:place])
    shape = (*view.shape[:axis], 1, *view.shape[axis:]) if is_one_row else view.shape
    result = Layout(shape, axis, tuple(map(len, own)))
    return Slicing((*items, ...), place, rows, result, memory_of(view), is_one_row)


def _is_by_tensor(x: GlobalArray, pattern: Pattern) -> bool:
    """Whether a scalar tensor picks the row, so that only the devices know whose it is."""
    if INTEGER not in pattern:
        return False
    items = spelled_out(pattern, x.ndim)
    return bool(items[_place_of(x._split, items)] == INTEGER)


def _row(local: Tensor, index: Tensor, *, axis: int) -> Tensor:
    row: Tensor = take(joined(local, axis), index, pattern=along(axis, ARRAY))[None]
    return row


def _row_back(local: Tensor, row: Tensor, index: Tensor, *, axis: int) -> None:
    put(None, joined(local, axis), row[0], index, pattern=along(axis, ARRAY))


ROW = live_view("row_view", _row, _row_back)


def _row_by_tensor(x: GlobalArray, integers: Sequence[Any], pattern: Pattern) -> Any:
    items, rest = spelled_out(pattern, x.ndim), iter(integers)
    index = [next(rest) if item == INTEGER else item for item in items]
    row = derive(ROW, x._local, index.pop(_place_of(x._split, items)), axis=x._split)
    return row[(0, *index, *[...] * (... in pattern))]


@rule("slice", "slice_with_ellipsis")
def _read(x: GlobalArray, *integers: Any, pattern: Pattern) -> Any:
    if _is_by_tensor(x, pattern):
        return _row_by_tensor(x, integers, pattern)
    how = _plan(x._layout, x._memory, _hashable(pattern))
    axis, local = how.layout.axis, derive(ELLIPSIS_SLICE, x._local, *integers, pattern=how.pattern)
    view = joined(local, axis, how.memory)
    if how.is_one_row:
        index = along(axis, 0)
        op, index = (ELLIPSIS_SLICE, (*index, ...)) if ... in pattern else (SLICE, index)
        return derive(op, moving.gathered(view), pattern=index)
    if how.rows.step < 0 and len(how.rows) > 1:
        evenly = moving.balanced(how.layout.shape, axis, x.device)
        return joined(moving.recut(view, evenly, flip=True)._local, axis, how.memory)
    if how.rows.step == 1 and x._origin is None and not integers:
        view._origin = moving.Origin(x, how.pattern, how.place, how.rows.start)
    return view


@rule("setitem", writes=True)
def _assign(x: Any, value: Any, *arrays: Any, pattern: Pattern) -> Any:
    if not isinstance(x, GlobalArray):
        return NotImplemented
    if not is_basic(pattern):
        return put(None, x, value, *arrays, pattern=pattern)
    if _is_by_tensor(x, pattern):
        row = _row_by_tensor(x, arrays, pattern if ... in pattern else (*pattern, ...))
        return np.copyto(row, value, "unsafe")
    how = _plan(x._layout, x._memory, _hashable(pattern))
    origin = value._origin if isinstance(value, GlobalArray) else None
    if origin is not None and origin.base is x and origin.pattern is how.pattern:
        return None  # `x[1:] += d` ends by assigning the view to itself.
    shape, axis, _ = how.layout
    value = without_leading_ones(value, len(shape) - how.is_one_row)
    from_end = axis - len(shape)
    if how.is_one_row and np.ndim(value) >= -from_end:
        value = np.expand_dims(value, from_end)
    elif how.rows.step < 0 and np.ndim(value) >= -from_end:
        value = np.flip(value, from_end)
    part = moving.broadcast_part(value, how.layout, x.device)
    return write(SET, x._local, part, *arrays, pattern=how.pattern)
