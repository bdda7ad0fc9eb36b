"""Making global arrays: from other arrays, from their parts, and in place."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from pdev_collectives.whole import moving
from pdev_collectives.whole.views import axis_order, in_order
from pdev_core.base.arguments import integer
from pdev_core.base.arrays import Shape, as_array, check_dtype, is_array_like
from pdev_core.base.trees import map_naming_leaves
from pdev_core.eager.conversion import asarray
from pdev_core.eager.dispatch import execute, synchronize
from pdev_core.eager.global_array import ON_DEVICES, GlobalArray, Layout, Memory, joined
from pdev_core.eager.moves import identity
from pdev_core.eager.placement import as_operand
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.eager.transfer.upload import upload
from pdev_core.model.attributes import PerDevice
from pdev_core.model.devices import Device
from pdev_core.model.op import OPS, Attrs, Op

SLAB_BYTES = 16 << 20


def checked_layout(shape: Shape, axis: Any, lengths: Any, device: Device) -> Layout:
    if not device._group.parallel:
        raise ValueError(
            f"a global array needs a parallel device, not {device}. Make it inside `with device:`, "
            "or pass device=."
        )
    axis = normalize_axis_index(integer("axis", axis), len(shape))
    if lengths is None:
        return moving.balanced(shape, axis, device)
    count = device._group.size
    if not np.iterable(lengths):
        raise TypeError(f"lengths must be {count} integers, one for each device, not {lengths!r}")
    given = tuple(integer("each of lengths", length) for length in lengths)
    if len(given) != count or min(given) < 0 or sum(given) != shape[axis]:
        raise ValueError(
            f"lengths must be {count} numbers, none negative, that add up to {shape[axis]}, which "
            f"is the length of axis {axis}. They are {given}."
        )
    return Layout(tuple(shape), axis, given)


def distribute(a: Any, device: Device, axis: Any, lengths: Sequence[int] | None) -> Any:
    """One array as a global array of its own. One with no axis is replicated."""
    a = as_operand(a)
    if isinstance(a, Tensor) and not a.replicated:
        raise moving.per_device_error()
    if not (is_array_like(a) or isinstance(a, range)):
        raise TypeError(f"distribute takes arrays, not a {type(a).__name__}")
    if is_stored(a):
        return streamed(a, checked_layout(a.shape, axis, lengths, device), device, a.dtype)
    a = a if isinstance(a, ON_DEVICES) else as_array(a)
    if not a.ndim:
        return asarray(a, device=device, copy=True)
    layout = checked_layout(a.shape, axis, lengths, device)
    if isinstance(a, np.ndarray):
        parts = np.split(a, layout.bounds[1:-1], layout.axis)
        order = axis_order(a.shape, Memory(0, a.strides))
        local = wrap(upload(device, parts, a.dtype, False))
        return joined(local, layout.axis, in_order(a.shape, order) if order else None)
    if isinstance(a, GlobalArray) and a.device != device:
        is_alike = a.device._group.size == device._group.size
        a = joined(a._local.to_device(device), a._split) if is_alike else moving.whole(a)
    if isinstance(a, Tensor):  # A copy, since a view would keep the whole alive on every device.
        return joined(moving.part_of(a.to_device(device), layout, device).copy(), layout.axis)
    return joined(identity(moving.part_of(a, layout, device)), layout.axis)


def is_stored(a: Any) -> bool:
    """Whether this is an array in a file, as h5py and zarr have, that is read as it is sliced."""
    if isinstance(a, (*ON_DEVICES, np.ndarray)) or not (
        hasattr(a, "chunks") and hasattr(a, "dtype")
    ):
        return False
    return bool(a.shape) and isinstance(a.dtype, np.dtype) and a.dtype.kind != "O"


def slabs(
    source: Any, axis: int, start: int, stop: int, multiple: int = 1
) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...]]]:
    """Pieces of the rows from `start` to `stop`, as indices of the whole and of those rows.

    They are small enough to hold, and do not cut the chunks in which the source is stored.
    """
    shape = [*source.shape[:axis], stop - start, *source.shape[axis + 1 :]]
    chunks = getattr(source, "chunks", None) or [1] * len(shape)
    chunks = [length if type(length) is int else 1 for length in chunks]
    chunks[axis] *= multiple
    # A file that is not in chunks is quickest to read along its first axis.
    along = (
        axis if multiple > 1 else max(range(len(shape)), key=lambda i: shape[i] // chunks[i] > 3)
    )
    row = math.prod(shape) // max(shape[along], 1) * source.dtype.itemsize
    step = max(SLAB_BYTES // max(row * chunks[along], 1), 1) * chunks[along]
    first, last = (start, stop) if along == axis else (0, shape[along])
    for low in range(first - first % step, last if math.prod(shape) else 0, step):
        index = [slice(start, stop) if i == axis else slice(None) for i in range(len(shape))]
        within = [slice(None)] * len(shape)
        index[along] = rows = slice(max(low, first), min(low + step, last))
        within[along] = slice(rows.start - first, rows.stop - first)
        yield tuple(index), tuple(within)


def streamed(source: Any, layout: Layout, device: Device, dtype: Any) -> GlobalArray:
    """A stored array, sent a piece at a time, so that the caller never holds it."""
    attrs = {"shape": PerDevice(layout.shapes), "dtype": check_dtype(np.dtype(dtype)), "order": "C"}
    x = _on_parts(OPS["zeros"], layout, device, **attrs)
    for index, _ in slabs(source, 0, 0, layout.shape[0]):
        piece = np.asarray(source[index]).astype(x.dtype, copy=False)
        synchronize(device)  # Reading the next piece overlaps with storing this one, and no more.
        x[index] = piece
    return x


def from_local(t: Any, axis: int = 0) -> Any:
    """The global array that the parts of a per-device tensor make along `axis`. It is no copy."""
    return map_naming_leaves(lambda leaf: _from_local(leaf, integer("axis", axis)), t)


def _from_local(t: Any, axis: int) -> GlobalArray:
    if not isinstance(t, Tensor):
        raise TypeError(f"from_local takes a per-device tensor, not a {type(t).__name__}")
    if t.replicated:
        raise ValueError(
            "from_local joins the parts of a per-device tensor, and this one is a single value. "
            "Cut it with device.distribute."
        )
    shapes = t.shapes
    axis = normalize_axis_index(axis, len(shapes[0])) if all(shapes) else axis
    others = {(len(shape), *shape[:axis], *shape[axis + 1 :]) for shape in shapes}
    if len(others) > 1 or not all(shapes):
        raise ValueError(f"parts of shapes {shapes} do not join along axis {axis}")
    return joined(t, axis, cut=object())


# In place


def _on_parts(op: Op, layout: Layout, device: Device, **attrs: Any) -> GlobalArray:
    return joined(wrap(execute(op, device, (), attrs)), layout.axis)


def counting(layout: Layout, device: Device) -> GlobalArray:
    """The numbers from 0 along the layout's axis, cut as that is."""
    starts, stops = PerDevice(layout.bounds[:-1]), PerDevice(layout.bounds[1:])
    attrs = {"start": starts, "stop": stops, "step": 1, "dtype": np.dtype(np.intp)}
    return _on_parts(OPS["arange"], layout._replace(axis=0), device, **attrs)


def along_axis(x: GlobalArray, axis: int) -> Any:
    """Each element's place along one axis, shaped to broadcast against `x`."""
    numbers = counting(x._layout, x.device) if axis == x._split else np.arange(x.shape[axis])
    return numbers[(*[None] * axis, slice(None), *[None] * (x.ndim - 1 - axis))]


def positions(x: GlobalArray) -> Any:
    """Each element's place in C order."""
    strides = in_order(x.shape, range(x.ndim)).strides
    others = [along_axis(x, axis) * strides[axis] for axis in range(x.ndim) if axis != x._split]
    return sum(others, along_axis(x, x._split) * strides[x._split])


def create(op: Op, device: Device, axis: Any, attrs: Attrs) -> Any:
    """What a creation op would make, with each part made on its own device."""
    assert op.rule is not None
    outline = op.rule(**attrs)
    made: Any = NotImplemented
    if outline is not None and outline[0]:
        layout = checked_layout(outline[0], axis, None, device)
        made = _MAKERS[op.name](op, layout, device, np.dtype(outline[1]), attrs)
    if made is NotImplemented:
        made = distribute(wrap(execute(op, device, (), attrs)), device, axis, None)
    return made


def _filled(op: Op, layout: Layout, device: Device, dtype: Any, attrs: Attrs) -> GlobalArray:
    shape = PerDevice(layout.shapes)
    if not np.ndim(attrs.get("fill_value", 0)):
        return _on_parts(op, layout, device, **{**attrs, "shape": shape})
    x = _on_parts(OPS["zeros"], layout, device, shape=shape, dtype=dtype, order="C")
    x[...] = attrs["fill_value"]
    return x


def _eye(op: Op, layout: Layout, device: Device, dtype: Any, attrs: Attrs) -> GlobalArray:
    rows, columns = map(PerDevice, zip(*layout.shapes))
    sign = -1 if layout.axis else 1
    k = PerDevice(operator.index(attrs["k"]) + sign * start for start in layout.bounds[:-1])
    return _on_parts(op, layout, device, N=rows, M=columns, k=k, dtype=dtype)


def _arange(op: Op, layout: Layout, device: Device, dtype: Any, attrs: Attrs) -> Any:
    """As NumPy does, it works out two elements, and goes on by their difference."""
    if dtype.kind not in "iuf" or layout.shape[0] < 3 or dtype == np.float16:
        return NotImplemented
    first, second = np.array([attrs["start"], attrs["start"] + attrs["step"]]).astype(dtype)
    x = counting(layout, device).astype(dtype, copy=False)
    if (first, second) != (0, 1):
        x = x * np.diff([first, second])[0] + first
        x[1] = second
    return x


def _linspace(op: Op, layout: Layout, device: Device, dtype: Any, attrs: Attrs) -> Any:
    start, stop, steps = attrs["start"], attrs["stop"], attrs["num"] - bool(attrs["endpoint"])
    is_plain = all(type(x) in (int, float, np.float64) for x in (start, stop))
    if not is_plain or steps < 1 or dtype.kind not in "fc" or not (stop - start) / steps:
        return NotImplemented
    x = counting(layout, device) * ((float(stop) - float(start)) / steps) + float(start)
    if attrs["endpoint"]:
        x[-1] = stop
    return x.astype(dtype, copy=False)


_MAKERS = {
    **dict.fromkeys(["zeros", "ones", "full"], _filled),
    "eye": _eye,
    "arange": _arange,
    "linspace": _linspace,
}
