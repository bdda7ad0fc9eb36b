"""Sorting, and what is done by sorting and searching."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from pdev_core.backends.array import TABLE, api, implements, on_device, with_axis
from pdev_core.backends.library import library


def _ordered(name: str, a: Any, axis: Any = -1, *_: Any, **how: Any) -> Any:
    """Always stable, as the standard's is by default."""
    a, axis = with_axis(a, axis)
    if a.dtype.kind == "c" and not library.like_numpy:  # the standard does not order them
        order = _lexsort((a.imag, a.real), axis)
        return np.take_along_axis(a, order, axis) if name == "sort" else order
    keys = a.astype(np.uint8) if a.dtype.kind == "b" else a
    stable = {"kind": "stable"} if library.like_numpy else {}
    result = api(name, keys, axis=axis, **stable)
    return on_device(result, a.dtype if name == "sort" else np.intp)


def _partitioned(name: str, a: Any, kth: Any, axis: Any = -1, **how: Any) -> Any:
    return _ordered(name, a, axis)


for _name, _partition in (("sort", np.partition), ("argsort", np.argpartition)):
    TABLE[getattr(np, _name)] = functools.partial(_ordered, _name)
    TABLE[_partition] = functools.partial(_partitioned, _name)


@implements(np.lexsort)
def _lexsort(keys: Any, axis: int = -1) -> Any:
    first, *rest = map(on_device, keys)
    order = np.argsort(first, axis, stable=True)
    for key in rest:
        by_key = np.argsort(np.take_along_axis(key, order, axis), axis, stable=True)
        order = np.take_along_axis(order, by_key, axis)
    return order.reshape(first.shape)


@implements(np.searchsorted)
def _searchsorted(a: Any, v: Any, side: Any = "left", sorter: Any = None) -> Any:
    a, v = on_device(a), on_device(v)
    dtype = np.result_type(a, v, np.uint8)
    a = (a if sorter is None else a[sorter]).astype(dtype, copy=False)
    found = api("searchsorted", a, v.astype(dtype, copy=False).ravel(), side=side)
    return on_device(found, np.intp).reshape(v.shape)


@implements(np.digitize)
def _digitize(x: Any, bins: Any, right: bool = False) -> Any:
    bins, side = on_device(bins), "left" if right else "right"
    if (bins[1:] >= bins[:-1]).all():
        return _searchsorted(bins, x, side)
    if (bins[1:] > bins[:-1]).any():
        raise ValueError("bins must be monotonically increasing or decreasing")
    return len(bins) - _searchsorted(bins[::-1], x, side)


@implements(np.isin)
def _isin(element: Any, test_elements: Any, invert: bool = False, **how: Any) -> Any:
    element, known = on_device(element), on_device(test_elements)
    if element.dtype.kind in "iu" and known.dtype.kind in "iu":  # their promotion may be a float
        known = known[known.astype(element.dtype) == known].astype(element.dtype)
    known = np.sort(known, None)
    found = _searchsorted(known, element, "right") > _searchsorted(known, element)
    return (found & (element == element)) ^ invert


@implements(np.bincount)
def _bincount(x: Any, weights: Any = None, minlength: int = 0) -> Any:
    x = on_device(x).astype(np.intp, casting="safe")
    if x.ndim != 1:
        raise ValueError(f"bincount takes one axis, and not the shape {x.shape}")
    if weights is not None and np.shape(weights) != x.shape:
        raise ValueError("The weights and list don't have the same length.")
    if (x < 0).any():
        raise ValueError("'list' argument must have no negative elements")
    length = max(minlength, int(np.max(x, initial=-1)) + 1)
    counts = np.zeros_like(x, np.intp if weights is None else float, shape=length)
    np.add.at(counts, x, 1 if weights is None else weights)
    return counts


@implements(np.unique)
def _unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
    equal_nan: bool = True,
    **how: Any,
) -> Any:
    if axis is not None and ar.ndim > 1:
        raise library.lacks("unique along an axis")
    order = np.argsort(ar, None, stable=True)
    x = ar.ravel()[order]
    differs = (x[1:] != x[:-1]) & ((x[:-1] == x[:-1]) | (not equal_nan))
    is_first = np.concatenate([np.ones_like(x[:1], bool), differs])
    (starts,) = np.nonzero(is_first)
    more = [order[starts]] if return_index else []
    if return_inverse:
        more.append((np.cumsum(is_first) - 1)[np.argsort(order)].reshape(ar.shape))
    if return_counts:
        more.append(np.concatenate([starts, [x.size]])[1:] - starts)
    return (x[starts], *more) if more else x[starts]


@implements(np.histogram)
def _histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    if isinstance(bins, str):
        raise library.lacks(f"histogram with bins={bins!r}")
    if weights is not None and np.shape(weights) != np.shape(a):
        raise ValueError("weights should have the same shape as a.")
    a = on_device(a).ravel()
    if not np.ndim(bins):  # the edges follow from the two extremes
        ends = on_device([a.min(), a.max()]).to_host() if a.size else np.empty(0, a.dtype)
        bins = np.histogram_bin_edges(ends, int(bins), range)
    edges = on_device(bins)
    if edges.ndim != 1 or (edges[1:] < edges[:-1]).any():
        raise ValueError("`bins` must be 1d and increase monotonically, when an array")
    inside = (a >= edges[0]) & (a <= edges[-1])
    places = np.minimum(_searchsorted(edges, a[inside], "right"), len(edges) - 1) - 1
    weights = on_device(1) if weights is None else on_device(weights).ravel()[inside]
    sums = np.zeros_like(edges[1:], np.result_type(weights, float))
    np.add.at(sums, places, weights)
    counts = sums.astype(weights.dtype)
    return counts / np.diff(edges).astype(float) / counts.sum() if density else counts, edges


@implements(np.interp)
def _interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> Any:
    if period is not None:
        raise library.lacks("interp with a period")
    x, xp, fp = on_device(x, float), on_device(xp, float), on_device(fp)
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise ValueError("fp and xp must have one axis, of the same length, and not be empty")
    fp = fp.astype(np.result_type(fp, float))
    after = _searchsorted(xp, x, "right")
    low, high = np.maximum(after - 1, 0), np.minimum(after, len(xp) - 1)
    share = np.where(low == high, 0, x - xp[low]) / np.where(low == high, 1, xp[high] - xp[low])
    start, end = fp[low], fp[high]
    result = start + share * (end - start)
    # As NumPy does, so that an infinite value spoils no more than it must.
    result = np.where(np.isnan(result), end - (1 - share) * (end - start), result)
    result = np.where(np.isnan(x), x, np.where((share == 0) | (start == end), start, result))
    result = np.where(x < xp[0], fp[0] if left is None else left, result)
    return np.where(x > xp[-1], fp[-1] if right is None else right, result)
