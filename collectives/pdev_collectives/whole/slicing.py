"""Basic indexing, to read and to write.

A slice is each device's slice of its own part, and so a live view. An assignment brings the value
to the slice's layout, and each device writes to its own part. Tapes see only those ordinary ops and
the collectives of `moving`, so there are no gradient rules here.
"""

from __future__ import annotations

import functools
import itertools
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pdev_collectives.whole import moving
from pdev_collectives.whole.picking import is_basic, put, spelled_out, take, without_leading_ones
from pdev_collectives.whole.table import rule
from pdev_collectives.whole.views import live_view, memory_of, probe, shape_of
from pdev_core.base.errors import GatherWarning
from pdev_core.base.sites import warn
from pdev_core.eager.aliasing.views import View, derive, derive_later
from pdev_core.eager.aliasing.writes import write
from pdev_core.eager.global_array import Facts, GlobalArray, Layout, Memory, joined
from pdev_core.eager.recording import active_logs, active_trace, recording
from pdev_core.eager.tensor import Tensor
from pdev_core.model.attributes import PerDevice
from pdev_core.ops.composing import along
from pdev_core.ops.indexing import (
    ARRAY,
    ELLIPSIS_SLICE,
    INTEGER,
    SET,
    SLICE,
    Pattern,
    pickled_pattern,
)


class _RowLoop:
    """A Python loop over the rows is so much slower than NumPy's that it looks like a hang."""

    LONG = 20_000
    count = 0  # Of the single rows that were used since the last op on a whole array.

    def note_row(self) -> None:
        self.count += 1
        if self.count == self.LONG:
            warn(
                f"this loop has used {self.LONG:,} single rows or elements of a global array, and "
                "each takes a message to the devices. The result is right. Use whole slices, or "
                "run the loop on a NumPy array, such as numpy.asarray(x), and distribute that.",
                GatherWarning,
            )


row_loop = _RowLoop()


def _place_of(axis: int, items: Sequence[Any]) -> int:
    return [place for place, item in enumerate(items) if item is not None][axis]


class Slicing(NamedTuple):
    """How each device slices its part. It keeps the split axis, and goes forward along it."""

    pattern: Pattern
    rows: range
    layout: Layout
    memory: Memory
    is_one_row: bool
    window: moving.Window | None  # It has one if its rows go forward.


def _plan(x: GlobalArray, pattern: Pattern) -> Slicing:
    return _planned(x._layout, x._memory, pickled_pattern({"pattern": pattern}))


@functools.lru_cache(4096)
def _planned(layout: Layout, memory: Memory | None, attrs: bytes) -> Slicing:
    moving.refuse_per_device(given := pickle.loads(attrs))
    items = spelled_out(given["pattern"], len(layout.shape))
    view = probe(layout.shape, memory)[(*[0 if x == INTEGER else x for x in items], ...)]
    place, everything = _place_of(layout.axis, items), range(layout.shape[layout.axis])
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
    pattern = (*items, ...)
    window = moving.Window(layout, pattern, place, rows) if rows.step > 0 else None
    return Slicing(pattern, rows, result, memory_of(view), is_one_row, window)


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
def read(x: GlobalArray, *integers: Any, pattern: Pattern) -> Any:
    if _is_by_tensor(x, pattern):
        return _row_by_tensor(x, integers, pattern)
    how = _plan(x, pattern)
    axis, cut = how.layout.axis, derive if integers else derive_later
    view = joined(cut(ELLIPSIS_SLICE, x._local, *integers, pattern=how.pattern), axis, how.memory)
    if x._facts is not None:
        view._facts = Facts(how.layout, x.dtype, x.device)
    if how.is_one_row:
        row_loop.note_row()
        return _only_row(view, ... in pattern)
    if how.rows.step < 0 and len(how.rows) > 1:
        evenly = moving.balanced(how.layout.shape, axis, x.device)
        return joined(moving.recut(view, evenly, flip=True)._local, axis, how.memory)
    if how.window and x._origin is None and not integers:
        view._origin = moving.Origin(x, how.window, recording.get())
    return view


@functools.cache
def _first_along(axis: int, has_ellipsis: bool) -> Pattern:
    return (*along(axis, 0), *[...] * has_ellipsis)


def _only_row(view: GlobalArray, has_ellipsis: bool) -> Any:
    """The one row of a slice, on every device."""
    op, pattern = ELLIPSIS_SLICE if has_ellipsis else SLICE, _first_along(view._split, has_ellipsis)
    whole = derive_later(moving.GATHERED, view._local, axis=view._split)
    is_scalar = view.ndim == 1 and not has_ellipsis  # NumPy's is a copy, so it cannot wait.
    return (derive if is_scalar else derive_later)(op, whole, pattern=pattern)


def assigns_row(x: Any, inputs: Sequence[Any], pattern: Pattern) -> bool:
    """Do `u[0] = v[1]` with the row where it lies, if this is that. A boundary condition then
    sends nothing."""
    row, *arrays = inputs
    if type(row) is not View or not isinstance(x, GlobalArray):
        return False
    # A tape must see that the row is read, and one may watch a row that a trace captures.
    if active_logs() or ((trace := active_trace()) and row._first_id < trace.first_id):
        return False
    whole = row._parent
    if type(whole) is not View or whole._derivation.op is not moving.GATHERED or arrays:
        return False
    axis, taken = whole._derivation.attrs["axis"], row._derivation.attrs.get("pattern")
    is_row = taken is _first_along(axis, False) or taken is _first_along(axis, True)
    if not (is_row and is_basic(pattern) and x._layout.is_known):
        return False
    source, how = joined(whole._parent, axis), _plan(x, pattern)
    if not how.is_one_row or source._layout != how.layout or source.device != x.device:
        return False
    write(SET, x._local, source._local, pattern=how.pattern)
    return True


@rule("setitem", writes=True)
def _assign(x: Any, value: Any, *arrays: Any, pattern: Pattern) -> Any:
    if not isinstance(x, GlobalArray):
        return NotImplemented
    if not is_basic(pattern):
        return put(None, x, value, *arrays, pattern=pattern)
    if _is_by_tensor(x, pattern):
        row = _row_by_tensor(x, arrays, pattern if ... in pattern else (*pattern, ...))
        return np.copyto(row, value, "unsafe")
    how = _plan(x, pattern)
    origin = value._origin if isinstance(value, GlobalArray) else None
    if origin is not None and origin.base is x and origin.window is how.window:
        return None  # `x[1:] += d` ends by assigning the view to itself.
    if how.is_one_row:
        row_loop.note_row()
    shape, axis, _ = how.layout
    value = without_leading_ones(value, len(shape) - how.is_one_row)
    from_end = axis - len(shape)
    if how.is_one_row and len(shape_of(value)) >= -from_end:
        value = np.expand_dims(value, from_end)
    elif how.rows.step < 0 and len(shape_of(value)) >= -from_end:
        value = np.flip(value, from_end)
    part = moving.broadcast_part(value, how.layout, x.device)
    return write(SET, x._local, part, *arrays, pattern=how.pattern)
