"""Arrays whose elements are picked from others."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from pdev_core.backends.array import (
    Function,
    api,
    gather,
    implements,
    on_device,
    to_host,
    with_axis,
)
from pdev_core.backends.library import library
from pdev_core.ops.arranging import pad_widths


def _alike(arrays: Any, dtype: Any = None, casting: Any = "same_kind") -> list[Any]:
    if dtype is None:
        dtype = np.result_type(*[x if np.isscalar(x) else on_device(x) for x in arrays])
    return [
        on_device(x, dtype if np.isscalar(x) else None).astype(dtype, casting=casting, copy=False)
        for x in arrays
    ]


@implements(np.concatenate)
def _concatenate(arrays: Any, axis: Any = 0, **how: Any) -> Any:
    arrays = _alike(arrays, **how)
    if axis is None:
        arrays, axis = [x.ravel() for x in arrays], 0
    return api("concat", arrays, axis=axis)


@implements(np.where)
def _where(condition: Any, *choices: Any) -> Any:
    if not choices:
        return np.nonzero(condition)
    return api("where", on_device(condition, bool), *_alike(choices))


def _picked(x: Any, axis: Any, pick: Function) -> Any:
    """NumPy's `pick` works out from the places along an axis which of them to take."""
    x, axis = with_axis(x, axis)
    return np.take(x, pick(np.arange(x.shape[axis])), axis)


@implements(np.pad)
def _pad(array: Any, pad_width: Any, mode: Any = "constant", **how: Any) -> Any:
    repeats = mode in ("edge", "wrap", "reflect", "symmetric") and how.get("reflect_type") != "odd"
    if not repeats and mode not in ("constant", "empty"):
        raise library.lacks(f"pad with mode={mode!r} and {how}")
    array = on_device(array).copy()
    values = on_device(how.get("constant_values", 0), array.dtype)
    values = np.broadcast_to(values, (array.ndim, 2))
    for axis, widths in enumerate(pad_widths(to_host(pad_width), array.ndim)):
        if not any(widths):
            continue
        if repeats:
            array = _picked(array, axis, functools.partial(np.pad, pad_width=widths, mode=mode))
            continue
        before, after = (
            np.broadcast_to(value, (*array.shape[:axis], width, *array.shape[axis + 1 :]))
            for value, width in zip(values[axis], widths)
        )
        array = np.concatenate([before, array, after], axis)
    return array


@implements(np.delete)
def _delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    return _picked(arr, axis, lambda places: np.delete(places, to_host(obj)))


@implements(np.insert)
def _insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    arr = on_device(arr)
    values = on_device(values, arr.dtype)
    theirs = arr.size + np.arange(values.size).reshape(values.shape)
    places = np.insert(np.arange(arr.size).reshape(arr.shape), to_host(obj), theirs, axis)
    return gather(np.concatenate([arr, values], None), on_device(places))


@implements(np.repeat)
def _repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    if type(repeats) is not int:
        return _picked(a, axis, lambda places: places.repeat(to_host(repeats)))
    a, axis = with_axis(a, axis)
    before, length, after = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :]
    spread = np.broadcast_to(np.expand_dims(a, axis + 1), (*before, length, repeats, *after))
    return spread.copy().reshape((*before, length * repeats, *after))
