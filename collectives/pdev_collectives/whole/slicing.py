"""Basic indexing. A slice is each device's slice of its own part, and so a live view."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pdev_collectives.whole import moving
from pdev_collectives.whole.views import memory_of, probe
from pdev_core.eager.aliasing.views import derive
from pdev_core.eager.aliasing.writes import write
from pdev_core.eager.global_array import GlobalArray, Layout, Memory, joined
from pdev_core.model.attributes import PerDevice
from pdev_core.ops.composing import along
from pdev_core.ops.indexing import ARRAY, ELLIPSIS_SLICE, INTEGER, SET, SLICE, Pattern


def spelled_out(pattern: Pattern, rank: int, widths: Sequence[int] = ()) -> list[Any]:
    """A pattern with an item for every axis. `widths` are the axes that its arrays cover."""
    named = sum(item is not None and item is not ... for item in pattern)
    rest = [slice(None)] * (rank - named - sum(widths) + len(widths))
    if ... not in pattern:
        return [*pattern, *rest]
    at = pattern.index(...)
    return [*pattern[:at], *rest, *pattern[at + 1 :]]


def place_of(axis: int, items: Sequence[Any]) -> int:
    return [place for place, item in enumerate(items) if item is not None][axis]


class Slicing(NamedTuple):
    """How each device slices its part. It keeps the split axis, and goes forward along it."""

    pattern: Pattern
    place: int  # That of the split axis in the pattern.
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
    place, everything = place_of(layout.axis, items), range(layout.shape[layout.axis])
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


def plan(x: GlobalArray, pattern: Pattern) -> Slicing:
    return _plan(x._layout, x._memory, _hashable(pattern))


def is_by_tensor(x: GlobalArray, pattern: Pattern) -> bool:
    """Whether a scalar tensor picks the row, so that only the devices know whose it is."""
    if INTEGER not in pattern:
        return False
    items = spelled_out(pattern, x.ndim)
    return bool(items[place_of(x._split, items)] == INTEGER)


def read(x: GlobalArray, *integers: Any, pattern: Pattern) -> Any:
    how = plan(x, pattern)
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


def is_basic(pattern: Pattern) -> bool:
    return not any(item == ARRAY or isinstance(item, (bool, np.bool_)) for item in pattern)


def without_leading_ones(value: Any, rank: int) -> Any:
    extra = np.ndim(value) - rank
    return value[(0,) * extra + (...,)] if extra > 0 else value


def assign(x: GlobalArray, value: Any, *integers: Any, pattern: Pattern) -> None:
    how = plan(x, pattern)
    origin = value._origin if isinstance(value, GlobalArray) else None
    if origin is not None and origin.base is x and origin.pattern is how.pattern:
        return  # `x[1:] += d` ends by assigning the view to itself.
    shape, axis, _ = how.layout
    value = without_leading_ones(value, len(shape) - how.is_one_row)
    from_end = axis - len(shape)
    if how.is_one_row and np.ndim(value) >= -from_end:
        value = np.expand_dims(value, from_end)
    elif how.rows.step < 0 and np.ndim(value) >= -from_end:
        value = np.flip(value, from_end)
    part = moving.broadcast_part(value, how.layout, x.device)
    write(SET, x._local, part, *integers, pattern=how.pattern)
