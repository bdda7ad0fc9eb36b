"""Reshaping, joining, shifting and padding along the split axis."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pdev_collectives.whole import moving
from pdev_collectives.whole.making import counting
from pdev_collectives.whole.table import rule
from pdev_collectives.whole.views import axis_order, live_view, memory_of, probe, viewed
from pdev_core.base.arrays import Shape, split_lengths, stand_in
from pdev_core.eager.aliasing.views import derive, snapshot
from pdev_core.eager.aliasing.writes import overwrite
from pdev_core.eager.global_array import GlobalArray, Layout, joined
from pdev_core.eager.placement import apply
from pdev_core.eager.tensor import Tensor
from pdev_core.model.attributes import PerDevice
from pdev_core.model.forms import normal_axes
from pdev_core.model.op import OPS
from pdev_core.ops.arranging import pad_widths
from pdev_core.ops.composing import along, operand
from pdev_core.ops.creation import zeros

# Reshaping


def _matching_axes(old: Shape, split: int, new: Shape) -> tuple[int, int]:
    """An axis of each shape that has as many elements before it, as near `split` as can be."""
    starts = {math.prod(new[:axis]): axis for axis in range(len(new)) if new[axis] > 1} or {1: 0}
    at = max(axis for axis in range(split + 1) if math.prod(old[:axis]) in starts)
    return at, starts[math.prod(old[:at])]


def _reshaped(local: Tensor, *, split: int, shape: Shape) -> Tensor:
    x = joined(local, split)
    axis, new_axis = _matching_axes(x.shape, split, shape)
    if x.shape[axis] == 1 < x.size:
        axis += next(i for i, length in enumerate(x.shape[axis:]) if length > 1)
    x = moving.split_along(x, axis)
    row, new_row = math.prod(x.shape[axis + 1 :]), math.prod(shape[new_axis + 1 :])
    ends = [bound * row for bound in x._layout.bounds]
    bounds = [(end + new_row // 2) // new_row for end in ends]
    local = x._local
    if any(end % new_row for end in ends):
        flat = (*x.shape[:axis], ends[-1])
        old = Layout(flat, axis, moving.lengths_between(ends))
        new = Layout(flat, axis, moving.lengths_between([bound * new_row for bound in bounds]))
        local = moving.part_of(joined(local.reshape(PerDevice(old.shapes)), axis), new, x.device)
    layout = Layout(shape, new_axis, moving.lengths_between(bounds))
    return apply(OPS["reshape"], local, shape=PerDevice(layout.shapes))  # type: ignore[no-any-return]


def _reshaped_back(local: Tensor, changed: Tensor, *, split: int, shape: Shape) -> None:
    x = joined(local, split)
    overwrite(x, joined(changed, _matching_axes(x.shape, split, shape)[1]).reshape(x.shape))


RESHAPED = live_view("reshape_view", _reshaped, _reshaped_back)


@rule("reshape")
def _reshape(x: GlobalArray, *, shape: Any, order: Any = "C", copy: bool | None = None) -> Any:
    shape, source = stand_in(x.shape, bool).reshape(shape).shape, probe(x.shape, x._memory)
    if not (shape and x.size):
        return NotImplemented
    if order == "F" or (order == "A" and source.flags.fnc):
        return np.reshape(x.T, shape[::-1], copy=copy).T
    try:
        memory = None if copy else memory_of(source.reshape(shape, copy=False))
    except ValueError:
        if copy is False:
            raise
        memory = None
    attrs = {"split": x._split, "shape": shape}
    if memory is None:
        local = _reshaped(snapshot(x._local), **attrs)
    else:
        local = derive(RESHAPED, x._local, **attrs)
    result = joined(local, _matching_axes(x.shape, x._split, shape)[1], memory)
    if shape[result._split] < len(x.lengths) <= max(shape):  # Else some devices would hold it all.
        result = moving.split_along(result, shape.index(max(shape)))
        return joined(result._local, result._split, memory)
    return result


@rule("ravel")
def _ravel(x: GlobalArray, *, order: Any = "C") -> Any:
    source = probe(x.shape, x._memory)
    if order == "F" or (order == "A" and source.flags.fnc):
        return np.ravel(x.T)
    if order == "K" and (axes := axis_order(x.shape, x._memory)):
        return np.ravel(x.transpose(axes))
    return _reshape(x, shape=-1, copy=None if source.flags.c_contiguous else True)


@rule("squeeze")
def _squeeze(x: GlobalArray, *, axis: Any = None) -> Any:
    axes = [i for i in normal_axes(axis, x.ndim) if x.shape[i] == 1]
    if x._split in axes and len(axes) < x.ndim:
        x = moving.split_along(x, x.shape.index(max(x.shape))) if max(x.shape) > 1 else x
    return x[(*[0 if i in axes else slice(None) for i in range(x.ndim)], ...)]


@rule("flip")
def _flip(x: GlobalArray, *, axis: Any = None) -> Any:
    axes = normal_axes(axis, x.ndim)
    return x[tuple(slice(None, None, -1 if i in axes else 1) for i in range(x.ndim))]


rule("flipud")(functools.partial(_flip, axis=0))
rule("fliplr")(functools.partial(_flip, axis=1))


@rule("rot90")
def _rot90(x: GlobalArray, *, k: int = 1, axes: Sequence[int] = (0, 1)) -> Any:
    flipped = _flip(x, axis=[(), axes[1], tuple(axes), axes[0]][k % 4])
    return flipped.swapaxes(*axes) if k % 2 else flipped


@rule("broadcast_to")
def _broadcast_to(x: GlobalArray, *, shape: Any, subok: bool = False) -> Any:
    shape = np.broadcast_shapes(shape)
    axis = x._split + len(shape) - x.ndim
    if shape[axis] != x.shape[x._split]:
        stretched: Any = np.broadcast_to(moving.gathered(x), shape)
        bounds = moving.balanced(shape, axis, x.device).bounds
        return joined(moving.rows_of(stretched, axis, bounds[:-1], bounds[1:]), axis)
    shapes = PerDevice(Layout(shape, axis, x.lengths).shapes)
    memory = viewed(x, lambda view: np.broadcast_to(view, shape))
    return joined(derive(OPS["broadcast_to"], x._local, shape=shapes), axis, memory)


@rule("view")
def _view(x: GlobalArray, *, dtype: Any) -> Any:
    if dtype.itemsize != x.itemsize and x._split == x.ndim - 1:
        return NotImplemented
    memory = x._memory if dtype.itemsize == x.itemsize else None
    return joined(x._local.view(dtype), x._split, memory)


@rule("lib.stride_tricks.sliding_window_view")
def _windows(x: GlobalArray, *, window_shape: Any, axis: Any = None, **options: Any) -> Any:
    widths = np.atleast_1d(window_shape).tolist()
    axes = [i % x.ndim for i in (range(x.ndim) if axis is None else np.atleast_1d(axis).tolist())]
    reach = sum(width - 1 for width, i in zip(widths, axes) if i == x._split)
    if options.get("writeable") or not all(widths) or x.dtype.kind not in "biufc":
        return NotImplemented
    slide: Any = functools.partial(sliding_window_view, window_shape=widths, axis=tuple(axes))
    if x._split not in axes:
        return joined(slide(x.local), x._split)
    return moving.over_windows(x, reach, slide)


# Joining


def _bounds_for(arrays: Sequence[Any], axis: int, count: int) -> list[int]:
    """A cut of the joined array. If one array is nearly all of it, that one stays where it is."""
    lengths = [x.shape[axis] for x in arrays]
    longest = lengths.index(max(lengths))
    main, total = arrays[longest], sum(lengths)
    is_most = total - lengths[longest] <= max(2 * moving.WIDEST_HALO, total // (8 * count))
    if is_most and isinstance(main, GlobalArray) and main._split == axis:
        before = sum(lengths[:longest])
        return [0, *[before + bound for bound in main._layout.bounds[1:-1]], total]
    return Layout((total,), 0, tuple(split_lengths(total, count))).bounds


@rule("concatenate")
def _concatenate(*arrays: Any, axis: Any = 0, **options: Any) -> Any:
    arrays = tuple(map(operand, arrays))
    if axis is None:
        return np.concatenate([x.ravel() for x in arrays], **options)
    main = max((x for x in arrays if isinstance(x, GlobalArray)), key=lambda x: x.size)
    if axis % main.ndim != main._split:
        return NotImplemented
    axis, parts = main._split, []
    bounds = _bounds_for(arrays, axis, len(main.lengths))
    for x in arrays:
        lengths = moving.lengths_between([min(max(bound, 0), x.shape[axis]) for bound in bounds])
        parts.append(moving.part_of(x, Layout(x.shape, axis, lengths), main.device))
        bounds = [bound - x.shape[axis] for bound in bounds]
    return joined(np.concatenate(parts, axis, **options), axis)


@rule("roll")
def _roll(x: GlobalArray, *, shift: Any, axis: Any = None) -> Any:
    if not x.size:
        return x.copy()
    if axis is None:
        return np.roll(x.ravel(), shift, 0).reshape(x.shape, copy=True)
    shifts = dict.fromkeys(range(x.ndim), 0)
    for amount, one in np.broadcast(shift, axis):
        shifts[int(one) % x.ndim] += int(amount)
    split, length = x._split, x.shape[x._split]
    amount = (shifts.pop(split) + length // 2) % length - length // 2
    if abs(amount) > moving.WIDEST_HALO or x.dtype.kind not in "biufc":
        ends = x[along(split, slice(-amount, None))], x[along(split, slice(-amount))]
        local = x._part_of(np.concatenate(ends, split))
    elif amount:
        padded, start = moving.halo_of(x, abs(amount), "wrap"), abs(amount) - amount
        local = padded[along(split, slice(start, start - 2 * abs(amount) or None))]
    else:
        local = x._local
    others = {one: amount for one, amount in shifts.items() if amount}
    if others:
        local = np.roll(local, tuple(others.values()), tuple(others))  # type: ignore[assignment]
    return joined(snapshot(local), split)


def _fftshift(sign: int, x: GlobalArray, *, axes: Any = None) -> Any:
    axes = normal_axes(axes, x.ndim)
    return _roll(x, shift=[sign * (x.shape[axis] // 2) for axis in axes], axis=axes)


rule("fft.fftshift")(functools.partial(_fftshift, 1))
rule("fft.ifftshift")(functools.partial(_fftshift, -1))

_FROM_THE_ENDS = ("constant", "edge", "wrap", "reflect", "symmetric", "linear_ramp", "empty")


@rule("pad")
def _pad(x: GlobalArray, *, pad_width: Any, mode: Any = "constant", **options: Any) -> Any:
    widths, axis, length = pad_widths(pad_width, x.ndim), x._split, x.shape[x._split]
    before, after = widths[axis]
    if mode not in _FROM_THE_ENDS or not x.size:
        return NotImplemented
    inner = [[0, 0] if i == axis else pair for i, pair in enumerate(widths)]
    middle = joined(np.pad(x._local, inner, mode, **options), axis)
    if not before + after:
        return middle
    # The margins depend only on the rows near the two ends.
    reach = max(before, after) + 1
    ends = [x] if length <= 2 * reach else [x[along(axis, i)] for i in np.s_[:reach, -reach:]]
    if mode == "constant":  # They do not depend on any.
        ends = [zeros((*x.shape[:axis], 1, *x.shape[axis + 1 :]), x.dtype, device=x.device)]
    padded = np.pad(np.concatenate(list(map(moving.whole, ends)), axis), widths, mode, **options)
    first, last = slice(before), slice(padded.shape[axis] - after, None)
    return np.concatenate([padded[along(axis, first)], middle, padded[along(axis, last)]], axis)


@rule("tile")
def _tile(x: Any, *, reps: Any) -> Any:
    counts = np.atleast_1d(reps).tolist()
    x = x[(None,) * (len(counts) - x.ndim)]
    counts = [1] * (x.ndim - len(counts)) + counts
    copies, counts[x._split] = counts[x._split], 1
    if not (copies and x.size):
        return NotImplemented
    block: Any = joined(np.tile(x._local, counts), x._split)
    if copies < len(x.lengths):
        return np.concatenate([block] * copies, x._split)
    # The whole block is no larger than a device's part of the result.
    length = block.shape[x._split]
    rows = counting(moving.balanced((length * copies,), 0, x.device), x.device) % length
    return joined(np.take(moving.whole(block), rows._local, x._split), x._split)


@rule("repeat", "repeat_each")
def _repeat(x: Any, repeats: Any, *, axis: Any = None) -> Any:
    if not isinstance(x, GlobalArray) or not x.size:
        return NotImplemented
    x, axis = (x.ravel(), 0) if axis is None else (x, axis % x.ndim)
    if axis == x._split and np.shape(repeats) == (x.shape[axis],) != (1,):
        repeats = moving.part_of(operand(repeats), Layout(x.shape, 0, x.lengths), x.device)
    elif axis == x._split and np.size(repeats) != 1:
        return NotImplemented
    return joined(np.repeat(x._local, moving.whole(repeats), axis), x._split, cut=object())


def _triangle(function: Any, x: GlobalArray, *, k: int = 0) -> Any:
    if x.ndim < 2 or x._split < x.ndim - 2:
        return NotImplemented
    sign = -1 if x._split == x.ndim - 1 else 1
    offsets = PerDevice(int(k) + sign * start for start in x._layout.bounds[:-1])
    return joined(function(x._local, offsets), x._split)


rule("tril")(functools.partial(_triangle, np.tril))
rule("triu")(functools.partial(_triangle, np.triu))


@rule("linalg.multi_dot")
def _multi_dot(*arrays: Any) -> Any:
    dtype = np.result_type(*arrays)  # In another order than NumPy's, integers could wrap.
    return functools.reduce(np.dot, [x.astype(dtype, copy=False) for x in arrays])


@rule("delete")
def _delete(x: GlobalArray, *, obj: Any, axis: Any = None) -> Any:
    obj = list(obj) if isinstance(obj, tuple) else obj  # As an index, a tuple would name axes.
    if not x.size or (isinstance(obj, list) and not obj):
        return NotImplemented
    x, axis = (x.ravel(), 0) if axis is None else (x, axis % x.ndim)
    line = x[(0,) * axis + (slice(None),) + (0,) * (x.ndim - 1 - axis)]
    keep = np.ones_like(line, bool) if axis == x._split else np.ones(x.shape[axis], bool)
    keep[obj] = False
    # NumPy uses the mask as an index too, but for one place or a slice, where it keeps C order.
    rest = x[along(axis, keep if axis == x._split else np.flatnonzero(keep))]
    return rest if np.size(obj) > 1 else joined(rest._local, rest._split, cut=rest._cut)
