"""NumPy's indexing. The standard has only part of it, and CuPy wraps an index that is too large."""

from __future__ import annotations

import itertools
import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from pdev_core.backends.array import (
    DeviceArray,
    api,
    count_to,
    gather,
    grid,
    implements,
    on_device,
    scatter,
    to_host,
    with_axis,
    without_leading_ones,
    wrapped,
)
from pdev_core.backends.library import library


def _as_indices(x: Any) -> Any:
    """An empty list would be of floats."""
    return on_device(x, np.intp if isinstance(x, (list, tuple)) and not x else None)


def _item(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, slice):
        return item
    if isinstance(item, (int, np.integer)) and not isinstance(item, bool):
        return int(item)
    array = _as_indices(item)
    if array.dtype.kind not in "biu":
        raise IndexError("arrays used as indices must be of integer (or boolean) type")
    return array


def _items(key: Any) -> list[Any]:
    return list(map(_item, key if isinstance(key, tuple) else (key,)))


def _is_basic(items: list[Any]) -> bool:
    return DeviceArray not in map(type, items)


def _width(item: Any) -> int:
    """How many axes an item indexes."""
    if isinstance(item, DeviceArray) and item.dtype.kind == "b":
        return len(item.shape)
    return 0 if item is None or item is ... else 1


def _spelled_out(items: list[Any], ndim: int) -> list[Any]:
    """With an item for every axis. The ellipsis stays, since even an empty one parts arrays."""
    used, dots = sum(map(_width, items)), [i for i, item in enumerate(items) if item is ...]
    if used > ndim:
        raise IndexError(
            f"too many indices for array: array is {ndim}-dimensional, but {used} were indexed"
        )
    if len(dots) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    at = dots[0] if dots else len(items)
    return [*items[:at], *[slice(None)] * (ndim - used), ..., *items[at + 1 :]]


def _in_range(index: Any, length: int, axis: int) -> Any:
    index = on_device(index, np.intp)
    if (wrong := (index < -length) | (index >= length)).any():
        raise IndexError(
            f"index {index[wrong][0]} is out of bounds for axis {axis} with size {length}"
        )
    return np.where(index < 0, index + length, index)


def _forwards(chosen: range) -> slice:
    """The standard leaves bounds outside the axis undefined, and PyTorch has no negative step."""
    first, last = sorted((chosen[0], chosen[-1])) if chosen else (0, -1)
    return slice(first, last + 1, abs(chosen.step))


def _basic(x: Any, items: list[Any]) -> Any:
    items = _spelled_out(items, x.ndim)
    layout = x.layout[tuple(items)]
    chosen = [range(n)[item] for item, n in zip(filter(_width, items), x.shape)]
    part = wrapped(x.native[(*[_forwards(c) if type(c) is range else c for c in chosen], ...)])
    ranges = [c for c in chosen if type(c) is range]
    if backwards := tuple(axis for axis, c in enumerate(ranges) if c.step < 0):
        part = api("flip", part, axis=backwards)
    return x.viewed(
        layout, part if part.shape == layout.shape else api("reshape", part, layout.shape)
    )


def _places(x: Any, items: list[Any]) -> Any:
    """Where in the flattened `x` each element of `x[items]` lies."""
    strides = [math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)]
    items, axis, start = _spelled_out(items, x.ndim), 0, 0
    kept: list[tuple[int, int]] = []  # the length and stride of each axis that is sliced
    offsets, first = [], 0
    is_array = [isinstance(item, (int, DeviceArray)) for item in items]
    for item in items:
        if item is None:
            kept.append((1, 0))
        elif isinstance(item, slice):
            chosen = range(x.shape[axis])[item]
            kept.append((len(chosen), chosen.step * strides[axis]))
            start += chosen.start * strides[axis]
        elif isinstance(item, DeviceArray) and item.dtype.kind == "b":
            if item.shape != (covered := x.shape[axis : axis + item.ndim]):
                raise IndexError(
                    f"boolean index of shape {item.shape} did not match indexed axes {covered}"
                )
            stride = strides[axis + item.ndim - 1] if item.ndim else 0
            offsets.append(api("nonzero", item.ravel())[0] * stride)
            first = len(kept)
        elif item is not ...:
            offsets.append(_in_range(item, x.shape[axis], axis) * strides[axis])
            first = len(kept)
        axis += _width(item)
    if sum(key for key, _ in itertools.groupby(is_array)) != 1:  # apart, their axes come first
        first = 0
    try:
        joint = np.broadcast_shapes(*[offset.shape for offset in offsets])
    except ValueError as error:
        raise IndexError(f"indexing arrays could not be broadcast together: {error}") from None
    kept[first:first] = [(1, 0)] * len(joint)
    places = grid(start, tuple(n for n, _ in kept), tuple(stride for _, stride in kept))
    trailing = (1,) * (len(kept) - first - len(joint))
    return sum((offset.reshape(offset.shape + trailing) for offset in offsets), places)


@implements(operator.getitem)
def _get(x: Any, key: Any) -> Any:
    items = _items(key)
    if not _is_basic(items):
        return gather(x, _places(x, items))
    view = _basic(x, items)
    return view if view.ndim or ... in items else view.copy()  # as NumPy's scalars are copies


def _fitted(values: Any, places: Any, dtype: Any) -> Any:
    values = without_leading_ones(on_device(values, dtype), places.ndim)
    return np.broadcast_to(values, places.shape)


@implements(operator.setitem)
def _set(x: Any, key: Any, values: Any) -> None:
    items = _items(key)
    if _is_basic(items):
        _basic(x, items).assign(values)
        return
    places = _places(x, items)
    values = _fitted(values, places, x.dtype)
    if not (library.like_numpy and x.flags.c_contiguous):
        x.assign(scatter(x, places, values))
    elif places.size:  # which of two writes to one place stays is left to chance on a GPU
        order = np.argsort(places.ravel(), stable=True)
        places, values = gather(places, order), gather(values, order)
        last = np.concatenate([places[1:] != places[:-1], [True]])
        x.native.reshape(-1)[places[last].native] = values[last].native


# How the values for one place are combined, before they meet what is there.
_COMBINED_BY = {np.subtract: np.add, np.divide: np.multiply}
_ASSOCIATIVE = """
    add multiply maximum minimum fmax fmin logaddexp logaddexp2 hypot gcd lcm logical_and
    logical_or logical_xor bitwise_and bitwise_or bitwise_xor
"""


def is_associative(ufunc: Any) -> bool:
    return ufunc.__name__ in _ASSOCIATIVE.split()


def at(ufunc: Any, x: Any, key: Any, values: Any = None) -> None:
    combine = _COMBINED_BY.get(ufunc, ufunc)
    if not is_associative(combine):
        raise library.lacks(f"{ufunc.__name__}.at")
    given = type(values) if type(values) in (int, float, complex) else on_device(values).dtype
    made = ufunc.resolve_dtypes((x.dtype, given, None))[-1]
    if x.dtype.kind in "biu" and made.kind not in "biu":  # NumPy cuts the fraction off at each step
        raise library.lacks(f"{ufunc.__name__}.at with {made} results for an array of {x.dtype}")
    places = _places(x, _items(key))
    values = _fitted(values, places, x.dtype)
    has_atomics = library.like_numpy and ufunc is np.add and x.dtype.char in "ilfd"
    if has_atomics and x.flags.c_contiguous:
        api("add.at", x.ravel(), places.ravel(), values.ravel())
        return
    touched = scatter(np.zeros_like(x, bool), places, np.ones_like(places, bool))
    x.assign(np.where(touched, ufunc(x, scatter(np.ones_like(x), places, values, combine)), x))


def _with_mode(indices: Any, length: int, mode: str) -> Any:
    indices = _as_indices(indices).astype(np.intp, casting="same_kind", copy=False)
    if mode == "raise":
        return indices
    return indices % length if mode == "wrap" else np.clip(indices, 0, length - 1)


@implements(np.take)
def _take(a: Any, indices: Any, axis: Any = None, mode: str = "raise") -> Any:
    a, axis = with_axis(a, axis)
    indices = _in_range(_with_mode(indices, a.shape[axis], mode), a.shape[axis], axis)
    shape = (*a.shape[:axis], *indices.shape, *a.shape[axis + 1 :])
    return api("take", a, indices.ravel(), axis=axis).reshape(shape)


@implements(np.put)
def _put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    a.flat[_with_mode(ind, a.size, mode).ravel()] = v


def _along(x: Any, indices: Any, axis: int) -> tuple[Any, ...]:
    if np.ndim(indices) != x.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    key = [count_to(n).reshape((n,) + (1,) * (x.ndim - 1 - i)) for i, n in enumerate(x.shape)]
    key[normalize_axis_index(axis, x.ndim)] = indices
    return tuple(key)


@implements(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    arr, axis = with_axis(arr, axis)
    return arr[_along(arr, indices, axis)]


@implements(np.put_along_axis)
def _put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    if axis is None:
        arr.flat[indices] = values
    else:
        arr[_along(arr, indices, axis)] = values


@implements(np.putmask)
def _putmask(a: Any, mask: Any, values: Any) -> None:
    values = on_device(values, a.dtype)
    if values.size:
        a.assign(np.where(on_device(mask).reshape(a.shape), np.resize(values, a.shape), a))


@implements(np.place)
def _place(arr: Any, mask: Any, vals: Any) -> None:
    arr.flat[on_device(mask, bool).ravel()] = vals


@implements(np.choose)
def _choose(a: Any, choices: Any, mode: str = "raise") -> Any:
    dtype = np.result_type(*choices)
    a, *choices = np.broadcast_arrays(on_device(a), *[on_device(x, dtype) for x in choices])
    if mode == "raise" and ((a < 0) | (a >= len(choices))).any():
        raise ValueError("invalid entry in choice array")
    return np.take_along_axis(np.stack(choices), _with_mode(a, len(choices), mode)[None], 0)[0]


@implements(np.nonzero)
def _nonzero(a: Any) -> Any:
    return tuple(x.astype(np.intp, copy=False) for x in api("nonzero", a))


@implements(np.argwhere)
def _argwhere(a: Any) -> Any:
    return np.stack(np.nonzero(np.atleast_1d(a)), 1)[:, : a.ndim]


@implements(np.unravel_index)
def _unravel_index(indices: Any, shape: Any, order: str = "C") -> Any:
    shape = np.atleast_1d(to_host(shape)).tolist()
    if order.upper() == "F":
        return _unravel_index(indices, shape[::-1])[::-1]
    indices, size = on_device(indices).astype(np.intp, casting="same_kind"), math.prod(shape)
    if (wrong := (indices < 0) | (indices >= size)).any():
        raise ValueError(f"index {indices[wrong][0]} is out of bounds for array with size {size}")
    return tuple(indices // math.prod(shape[i + 1 :]) % n for i, n in enumerate(shape))
