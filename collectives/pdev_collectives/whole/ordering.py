"""Sorting along the split axis, and what follows from it: quantiles, searches and sets."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from pdev_collectives.ops.sorting import ARGSORT, NEIGHBOURS, SEARCH, SORT
from pdev_collectives.whole import labels, moving
from pdev_collectives.whole.table import rule
from pdev_core.eager.conversion import asarray
from pdev_core.eager.global_array import GlobalArray, holds_global, joined
from pdev_core.eager.placement import apply
from pdev_core.eager.recording import active_trace
from pdev_core.model.forms import normal_axes
from pdev_core.model.op import OPS, Op
from pdev_core.ops.composing import operand

_SORTABLE = "biufcmMSU"


def _is_by_lanes(x: GlobalArray, axes: tuple[int, ...]) -> bool:
    """Whether to work on one vector at a time. With enough of them, each device takes its own."""
    others = [length for axis, length in enumerate(x.shape) if axis not in axes]
    few = max(others, default=1) < max(len(x.lengths), 2)
    return x._split in axes and few and x.size > 0 and x.dtype.kind in _SORTABLE


def _each_lane(function: Callable[[Any], Any], x: Any) -> Any:
    """`function` of each vector along the last axis, stacked after its own axes."""
    if x.ndim == 1:
        return function(x)
    return np.stack([_each_lane(function, x[..., i, :]) for i in range(x.shape[-2])], -1)


def _reversed_key(x: Any) -> Any:
    """Values in the opposite order, but for NaN, which stays last. It is its own inverse."""
    return -x if x.dtype.kind == "f" else ~x


def _sort(op: Op, x: Any, *, axis: Any = -1, descending: Any = False, **_: Any) -> Any:
    """The collectives are stable and sort fully, which suits any `kind` and any `kth`."""
    if not x.size or (descending and x.dtype.kind not in "biuf"):
        return NotImplemented
    x, axis = (x.ravel(), 0) if axis is None else (x, axis % x.ndim)
    if not _is_by_lanes(x, (axis,)):
        return NotImplemented

    def of_vector(v: GlobalArray) -> GlobalArray:
        (local,) = apply(op, _reversed_key(v._local) if descending else v._local, lengths=v.lengths)
        return joined(_reversed_key(local) if descending and op is SORT else local, 0)

    return np.moveaxis(_each_lane(of_vector, np.moveaxis(x, axis, -1)), 0, axis)


rule("sort", "partition")(functools.partial(_sort, SORT))
rule("argsort", "argpartition")(functools.partial(_sort, ARGSORT))


@rule("lexsort")
def _lexsort(*keys: Any, axis: int = -1) -> Any:
    if np.ndim(keys[0]) != 1:
        return NotImplemented
    order = np.argsort(keys[0], stable=True)
    for key in keys[1:]:
        order = order[np.argsort(np.take(key, order), stable=True)]
    return order


# Quantiles


def _of_vector(name: str, q: Any, method: str, dtype: Any, v: GlobalArray) -> Any:
    attrs = {"lengths": v.lengths, "method": method, "skips_nan": name.startswith("nan")}
    pair, _, share = apply(NEIGHBOURS, v._local, q, **attrs)
    if name.endswith("median"):
        return np.where(share == 0, pair[0], np.mean(pair, 0))
    if dtype.kind != "f":
        return pair[0]
    low, high = pair[0], pair[1]
    gap = high - low if pair.dtype.kind == "f" else high.astype(dtype) - low
    between = np.where(share < 0.5, low + gap * share, high - gap * (1 - share))
    return between if method == "linear" else np.where(share == 0, low, between)


def _quantile(
    name: str, x: Any, *given: Any, axis: Any = None, keepdims: bool = False, **how: Any
) -> Any:
    if not holds_global(x) or how.get("weights") is not None or not x.size:
        return NotImplemented
    op, axes = OPS[name], normal_axes(axis, x.ndim)
    attrs = {**how, "axis": axis, "keepdims": keepdims}
    call = labels.check(op, tuple(map(labels.outline_of, (x, *given))), attrs)
    assert call.results is not None
    ((shape, dtype),) = call.results
    is_by_lanes = _is_by_lanes(x, axes) and x.dtype.kind in "iuf"
    if len(axes) == 1 and not is_by_lanes:
        return NotImplemented
    # As one last axis. NumPy's own merging of axes fails on an empty part.
    kept = [length for axis, length in enumerate(x.shape) if axis not in axes]
    lanes = np.moveaxis(x, axes, range(len(kept), x.ndim)).reshape(*kept, -1)
    if not (is_by_lanes and _is_by_lanes(lanes, (len(kept),))):
        return apply(op, lanes, *given, **how, axis=-1).reshape(shape)
    q = asarray(moving.whole(given[0]) if given else 0.5, device=x.device)
    q = q / 100 if name.endswith("percentile") else q.astype(np.result_type(q, 1.0), copy=False)
    each = functools.partial(_of_vector, name, q, how.get("method", "linear"), dtype)
    return labels.as_result(_each_lane(each, lanes).reshape(shape), dtype)


for _name in ("median", "quantile", "percentile", "nanmedian", "nanquantile", "nanpercentile"):
    rule(_name)(functools.partial(_quantile, _name))


# Searching


@rule("searchsorted")
def _searchsorted(a: Any, keys: Any, sorter: Any, *, side: str) -> Any:
    if not isinstance(a, GlobalArray) or not a.size:
        return NotImplemented
    a = a if sorter is None else a[sorter]
    if isinstance(keys, GlobalArray):
        found = apply(SEARCH, a._local, keys._local, lengths=a.lengths, side=side)[0]
        return joined(found, keys._split)
    return labels.total(np.searchsorted(a._local, keys, side), np.dtype(np.intp))  # type: ignore[call-overload]


@rule("isin")
def _isin(x: Any, among: Any, *, invert: bool = False, **_: Any) -> Any:
    if not isinstance(among, GlobalArray) or among.nbytes < moving.LARGE_BYTES or not among.size:
        return NotImplemented
    dtypes = operand(x).dtype, among.dtype
    if {dtype.kind for dtype in dtypes} == {"i", "u"} and np.result_type(*dtypes).kind == "f":
        return NotImplemented  # A search would compare them as floats.
    among = np.sort(among, None)
    found = among[np.minimum(np.searchsorted(among, x), len(among) - 1)]
    return found != x if invert else found == x


# Sets


@rule("numpy.unique")
def _unique(
    x: GlobalArray,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    is_flat = axis is None or (x.ndim == 1 and axis in (0, -1))
    if not (is_flat and x.size and x.dtype.kind in "biufmMSU"):
        return NotImplemented
    flat: Any = x.ravel()
    if not (return_index or return_inverse or return_counts or active_trace()):
        flat = joined(np.unique(flat._local, equal_nan=equal_nan), 0)
    order = np.argsort(flat, stable=return_index) if return_index or return_inverse else None
    ordered = np.sort(flat) if order is None else flat[order]
    later, earlier = ordered[1:], ordered[:-1]
    differs = later != earlier
    if equal_nan and x.dtype.kind in "fmM":
        differs &= earlier == earlier
    is_first = np.pad(differs, (1, 0), constant_values=True)
    results = [ordered[is_first]]
    if return_index and order is not None:
        results.append(order[is_first])
    if return_inverse and order is not None:
        inverse = np.empty_like(order)
        inverse[order] = np.cumsum(is_first) - 1
        results.append(inverse.reshape(x.shape))
    if return_counts:
        results.append(np.diff(np.flatnonzero(is_first), append=x.size))
    return tuple(results) if results[1:] else results[0]


def _named(function: Any, wanted: tuple[bool, ...], x: GlobalArray) -> Any:
    found = _unique(x, *wanted, equal_nan=False)
    return found if found is NotImplemented else function([0])._make(found)


rule("numpy.unique_values")(functools.partial(_unique, equal_nan=False))
rule("numpy.unique_counts")(functools.partial(_named, np.unique_counts, (False, False, True)))
rule("numpy.unique_inverse")(functools.partial(_named, np.unique_inverse, (False, True, False)))
rule("numpy.unique_all")(functools.partial(_named, np.unique_all, (True, True, True)))


@rule("numpy.union1d")
def _union(a: Any, b: Any) -> Any:
    return np.unique(np.concatenate((a, b), axis=None))


@rule("numpy.setdiff1d")
def _difference(a: Any, b: Any, assume_unique: bool = False) -> Any:
    a = operand(a).ravel() if assume_unique else np.unique(a)
    return a[np.isin(a, b, invert=True)]


@rule("numpy.intersect1d")
def _intersection(a: Any, b: Any, assume_unique: bool = False) -> Any:
    a = np.unique(a).astype(np.result_type(operand(a), operand(b)), copy=False)
    return a[np.isin(a, b)]


@rule("numpy.setxor1d")
def _either(a: Any, b: Any, assume_unique: bool = False) -> Any:
    return np.sort(np.concatenate([_difference(a, b), _difference(b, a)]))
