"""Bringing any array to a layout. No other module of the rules moves data between layouts.

`part_of` gives parts to read, in the cheapest way that it can. `gathered` and `recut` give live
views, through which a write goes back to the array.
"""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pdev_collectives.ops.movement import ALL_GATHER
from pdev_collectives.ops.routing import RECUT
from pdev_collectives.ops.rows import halo_of_parts
from pdev_collectives.whole.views import live_view, shape_of
from pdev_core.base.arrays import Shape, as_array, split_lengths
from pdev_core.base.errors import GatherWarning, PlacementError
from pdev_core.base.sites import warn
from pdev_core.base.trees import find
from pdev_core.eager.aliasing.views import derive, snapshot
from pdev_core.eager.aliasing.writes import overwrite
from pdev_core.eager.global_array import GlobalArray, Layout, joined
from pdev_core.eager.moves import own_rows
from pdev_core.eager.placement import apply, bring, check_policy
from pdev_core.eager.recording import Recording, active_logs, recording
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.eager.transfer.upload import upload
from pdev_core.model.attributes import PerDevice
from pdev_core.model.devices import Device
from pdev_core.model.op import Attrs
from pdev_core.ops.composing import along
from pdev_core.ops.indexing import ELLIPSIS_SLICE

LARGE_BYTES = 1 << 20
WIDEST_HALO = 8


def balanced(shape: Shape, axis: int, device: Device) -> Layout:
    return Layout(tuple(shape), axis, tuple(split_lengths(shape[axis], device._group.size)))


def lengths_between(bounds: Sequence[int]) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in itertools.pairwise(bounds))


def per_device_error() -> PlacementError:
    return PlacementError(
        "a global array is one array, and a per-device tensor is one for each device, so they do "
        "not mix. Join the tensor's parts with pdev.from_local(t), or go down to x.local."
    )


def refuse_per_device(attrs: Attrs) -> None:
    if find(attrs, PerDevice):
        raise per_device_error()


def rows_of(local: Tensor, axis: int, starts: Sequence[int], stops: Sequence[int]) -> Tensor:
    """A view of other rows on each device."""
    rows = slice(PerDevice(starts), PerDevice(stops))
    view: Tensor = derive(ELLIPSIS_SLICE, local, pattern=(*along(axis, rows), ...))
    return view


# The whole array on every device


def _gather_back(local: Tensor, whole: Tensor, *, axis: int) -> None:
    if not whole.replicated:
        raise per_device_error()
    overwrite(local, own_rows(whole, [shape[axis] for shape in local.shapes], axis))


GATHERED = live_view(
    "gathered", lambda local, *, axis: apply(ALL_GATHER, local, axis=axis)[0], _gather_back
)


def whole(x: Any, name: str = "") -> Any:
    """A global array as a replicated tensor of its own. Anything else stays as it is.

    If the caller gathers because it has no rule, it passes its `name` for a warning.
    """
    if not isinstance(x, GlobalArray):
        return x
    _warn_if_large(x, name)
    return apply(ALL_GATHER, x._local, axis=x._split)[0]


def gathered(x: Any, name: str = "") -> Any:
    """Like `whole`, but the result is a live view."""
    if not isinstance(x, GlobalArray):
        return x
    _warn_if_large(x, name)
    return derive(GATHERED, x._local, axis=x._split)


def _warn_if_large(x: GlobalArray, name: str) -> None:
    if name and x._layout.is_known and x.nbytes >= LARGE_BYTES:
        warn(
            f"{name} has no rule for this global array, so all {x.nbytes / 2**20:,.1f} MiB of it "
            "are copied to every device. The result is right. To keep it in parts, write it with "
            "other functions, or work on x.local.",
            GatherWarning,
        )


# Other cuts


def _recut(local: Tensor, **how: Any) -> Tensor:
    moved: Tensor = apply(RECUT, local, **how)[0]
    return moved


def _recut_back(local: Tensor, changed: Tensor, *, old: Any, new: Any, flip: bool) -> None:
    overwrite(local, _recut(changed, old=new, new=old, flip=flip))


RECUT_VIEW = live_view("recut_view", _recut, _recut_back)


def recut(x: GlobalArray, layout: Layout, flip: bool = False) -> GlobalArray:
    """A live view of `x` in another layout. With `flip`, its split axis is reversed."""
    old, new = x._layout[1:], layout[1:]
    if old == new and not flip:
        return x
    return joined(derive(RECUT_VIEW, x._local, old=old, new=new, flip=flip), layout.axis)


def split_along(x: GlobalArray, axis: int) -> GlobalArray:
    return x if x._split == axis else recut(x, balanced(x.shape, axis, x.device))


# Halos


@dataclass(frozen=True, eq=False)
class Window:
    """Some rows of an array of this `layout`: `pattern`, with these `rows` in place of the item at
    `place`. A loop meets the same object again, so it can be a cache's key."""

    layout: Layout
    pattern: tuple[Any, ...]
    place: int
    rows: range

    @functools.cached_property
    def centred(self) -> tuple[int, ...] | None:
        """The lengths for all slices that are this long, so that `u[2:]` and `u[:-2]` agree.

        None unless the slice lacks only a few rows, as those of a stencil do.
        """
        total, length = self.layout.shape[self.layout.axis], len(self.rows)
        if total - length > 2 * WIDEST_HALO or self.rows.step > 1:
            return None
        # Rounded up as in `np.array_split`, so a staggered grid's other fields mostly agree too.
        shift = math.ceil(total / 2) - math.ceil(length / 2)
        return lengths_between([min(max(x - shift, 0), length) for x in self.layout.bounds])


class Origin(NamedTuple):
    """What a slice was cut from."""

    base: GlobalArray
    window: Window
    recording: Recording | None = None  # The tapes and the trace that saw it cut.


@functools.lru_cache(1024)
def _all_rows(layout: Layout) -> Window:
    pattern = (*along(layout.axis, slice(None)), ...)
    return Window(layout, pattern, layout.axis, range(layout.shape[layout.axis]))


@functools.lru_cache(4096)
def _within_halo(window: Window, lengths: tuple[int, ...]) -> tuple[int, tuple[Any, ...]]:
    """The width of a halo from which parts of these lengths can be sliced, and their pattern."""
    bounds, rows = window.layout.bounds, window.rows
    ends = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    wanted = [
        (rows[first:last], *own) for (first, last), own in zip(ends, itertools.pairwise(bounds))
    ]
    reach = max(max(low - x[0], x[-1] + 1 - high) for x, low, high in wanted if x)
    # All slices of one length, or of one stride, ask for the same width, and so share a halo.
    width = max(reach, math.ceil((bounds[-1] - len(rows)) / 2) if rows.step == 1 else rows.step)
    starts = [x[0] - low + width if x else 0 for x, low, _ in wanted]
    stops = [x[-1] + 1 - low + width if x else 0 for x, low, _ in wanted]
    own = slice(PerDevice(starts), PerDevice(stops), rows.step)
    return width, (*window.pattern[: window.place], own, *window.pattern[window.place + 1 :])


HALO_VIEW = live_view("halo_view", halo_of_parts)


def halo_of(x: GlobalArray, width: int, mode: str = "constant") -> Tensor:
    """The padded parts of `x`. Callers share them while one holds them, until `x` is written."""
    if x._halos is None:
        x._halos = weakref.WeakValueDictionary()
    padded = x._halos.get((width, mode))
    if padded is None:
        padded = derive(HALO_VIEW, x._local, width=width, axis=x._split, mode=mode)
        x._halos[width, mode] = padded
    return padded


def _from_halo(x: GlobalArray, origin: Origin, layout: Layout) -> Tensor | None:
    """`x` in a layout that is a few rows off, sliced from a halo. None if it is further off.

    The base of `origin` is the array that `x` is a slice of, as in a stencil, or `x` itself, as on
    a staggered grid. What reads the slice can be fused with the halo, and then needs no copy.
    """
    base, window, seen_by = origin
    width, pattern = _within_halo(window, layout.lengths)
    if width > WIDEST_HALO or base.dtype.kind not in "biufc":
        return None
    if base is not x:
        # This reads the base in place of the slice, which a tape may have begun to watch since.
        if seen_by is not recording.get():
            return None
        for log in active_logs():
            log.bypassed.add(x._value.id)
        x._kept = padded = halo_of(base, width)
    elif width <= min(layout.lengths) // 64:
        padded = halo_of_parts(x._local, width, layout.axis, "constant")
    else:
        return None
    part: Tensor = apply(ELLIPSIS_SLICE, padded, pattern=pattern)
    return part


def over_windows(x: GlobalArray, reach: int, function: Callable[[Any], Any]) -> GlobalArray:
    """Apply a function whose result has a row for each window of `reach + 1` rows of `x`.

    Each device takes the windows that start in its part. One that has none still gets the rows
    for one, since NumPy needs that many, and its result is dropped.
    """
    axis, width = x._split, max(reach, 1)
    lengths = lengths_between([min(bound, x.shape[axis] - reach) for bound in x._layout.bounds])
    starts = [width if length else 0 for length in lengths]
    stops = [start + reach + max(length, 1) for start, length in zip(starts, lengths)]
    made = function(rows_of(halo_of(x, width), axis, starts, stops))
    return joined(rows_of(made, axis, [0] * len(lengths), lengths), axis)


# Any array in any layout


def part_of(x: Any, layout: Layout, device: Device) -> Tensor:
    """Each device's part of any array, to read. Only `layout`'s axis and lengths matter."""
    _, axis, lengths = layout
    if isinstance(x, GlobalArray):
        own = x._layout
        if (own.axis, own.lengths) == (axis, lengths):
            return x._local
        if own.axis == axis and any(lengths):
            if x._origin is not None and (part := _from_halo(x, x._origin, layout)) is not None:
                return part
            if (part := _from_halo(x, Origin(x, _all_rows(own)), layout)) is not None:
                return part
        return _recut(x._local, old=own[1:], new=(axis, lengths), flip=False)
    if isinstance(x, Tensor):
        if not x.replicated:
            raise per_device_error()
        return snapshot(own_rows(wrap(bring(x, device)), lengths, axis))
    array = as_array(x)
    check_policy(f"a host array of shape {array.shape}", device)
    parts = np.split(array, layout.bounds[1:-1], axis)
    return wrap(upload(device, parts, array.dtype, False))


def broadcast_part(x: Any, layout: Layout, device: Device) -> Any:
    """An operand for the parts of a result that `x` is broadcast to."""
    shape = shape_of(x)
    axis = layout.axis - len(layout.shape) + len(shape)
    if axis < 0 or shape[axis] != layout.shape[layout.axis]:
        return whole(x)
    return part_of(x, Layout(shape, axis, layout.lengths), device)
