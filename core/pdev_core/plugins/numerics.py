"""Reductions, sorting, products, linear algebra and transforms, in the standard's functions."""

from __future__ import annotations

import functools
import math
import operator
import warnings
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from pdev_core.plugins.array import SPARE, TABLE, DeviceArray, api, count_to, implements, on_device
from pdev_core.plugins.library import library
from pdev_core.plugins.ufuncs import reduce_in_steps

_UNSET: Any = np._NoValue


def _axes(x: Any, axis: Any) -> tuple[int, ...]:
    if axis is None or (not x.ndim and axis in (0, -1)):
        return tuple(range(x.ndim))
    return normalize_axis_tuple(axis, x.ndim)


def _into(out: Any, result: Any) -> Any:
    return result if out is None else (out.assign(result) or out)


def _reduced(name: str, x: Any, axis: Any, keepdims: Any) -> Any:
    axes = _axes(x, axis)
    if not axes:
        return x.copy()
    return api(name, x, axis=axes, keepdims=keepdims is not _UNSET and bool(keepdims))


def _masked(x: Any, where: Any, neutral: Any) -> Any:
    if where is True or where is _UNSET:
        return x
    return np.where(np.broadcast_to(on_device(where), x.shape), x, on_device(neutral, x.dtype))


def _total(
    ufunc: Any,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = _UNSET,
    where: Any = True,
) -> Any:
    a = on_device(a)
    dtype = ufunc.reduce(np.empty(0, a.dtype), dtype=dtype).dtype
    a = _masked(
        a.astype(np.intp if dtype.kind == "b" else dtype, copy=False), where, ufunc.identity
    )
    result = on_device(_reduced("sum" if ufunc is np.add else "prod", a, axis, keepdims), dtype)
    return _into(out, result if initial is _UNSET else ufunc(result, dtype.type(initial)))


def _extreme(
    name: str,
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = _UNSET,
    where: Any = True,
) -> Any:
    a, ufunc = on_device(a), getattr(np, f"{name}imum")
    has_initial = initial is not _UNSET and initial is not None
    if not all(a.shape[i] for i in _axes(a, axis)):
        given = {"initial": initial} if has_initial else {}
        empty = ufunc.reduce(np.empty(a.shape, a.dtype), axis, keepdims=keepdims is True, **given)
        return _into(out, on_device(empty))
    if not has_initial and where is not True and where is not _UNSET:
        raise ValueError(f"to use a where mask with {ufunc.__name__} one has to specify 'initial'")
    name, a = (
        {"max": "any", "min": "all"}[name] if a.dtype.kind == "b" else name,
        _masked(a, where, initial),
    )
    if a.dtype.kind == "c" and not library.like_numpy:  # the standard does not order them
        result = reduce_in_steps(ufunc, a, _axes(a, axis), None, keepdims is True)
    else:
        result = _reduced(name, a, axis, keepdims)
    return _into(out, ufunc(result, on_device(initial, a.dtype)) if has_initial else result)


def _truth(
    name: str, a: Any, axis: Any = None, out: Any = None, keepdims: Any = False, where: Any = True
) -> Any:
    a = _masked(on_device(a, bool), where, name == "all")
    return _into(out, _reduced(name, a, axis, keepdims))


def _position(name: str, a: Any, axis: Any = None, out: Any = None, keepdims: Any = False) -> Any:
    axis = None if axis is None or not a.ndim else normalize_axis_index(axis, a.ndim)
    if not all(a.shape[i] for i in _axes(a, axis)):
        raise ValueError(f"attempt to get {name} of an empty sequence")
    if a.dtype.kind == "c" and not library.like_numpy:
        best = _extreme(name.removeprefix("arg"), a, axis, None, True)
        name, a = "argmax", (a == best) | (a != a)
    a = a.astype(np.uint8) if a.dtype.kind == "b" else a
    return _into(out, on_device(api(name, a, axis=axis, keepdims=keepdims is True), np.intp))


TABLE[np.sum], TABLE[np.prod] = (functools.partial(_total, f) for f in (np.add, np.multiply))
for _name in ("max", "min"):
    TABLE[getattr(np, _name)] = TABLE[getattr(np, f"a{_name}")] = functools.partial(_extreme, _name)
    TABLE[getattr(np, f"arg{_name}")] = functools.partial(_position, f"arg{_name}")
for _name in ("any", "all"):
    TABLE[getattr(np, _name)] = functools.partial(_truth, _name)


def _count(a: Any, axis: Any, keepdims: Any, where: Any) -> Any:
    if where is True or where is _UNSET:
        return math.prod(a.shape[i] for i in _axes(a, axis))
    return np.sum(np.broadcast_to(on_device(where), a.shape), axis, keepdims=keepdims)


@implements(np.mean)
def _mean(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    where: Any = True,
) -> Any:
    a = on_device(a)
    dtype = np.mean(np.ones(1, a.dtype), dtype=dtype).dtype
    total = np.sum(
        a, axis, np.float32 if dtype == np.float16 else dtype, None, keepdims, where=where
    )
    count = _count(a, axis, keepdims, where)
    if isinstance(count, int) and not count:
        warnings.warn("Mean of empty slice", RuntimeWarning, stacklevel=2)
    return _into(out, (total / count).astype(dtype, copy=False))


@implements(np.var)
def _var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: Any = False,
    where: Any = True,
    mean: Any = _UNSET,
    correction: Any = _UNSET,
) -> Any:
    a, ddof = on_device(a), ddof if correction is _UNSET else correction
    centered = a - (_mean(a, axis, dtype, None, True, where) if mean is _UNSET else mean)
    total = np.sum((centered * np.conj(centered)).real, axis, dtype, None, keepdims, where=where)
    degrees = np.maximum(_count(a, axis, keepdims, where) - ddof, 0)
    return _into(out, (total / degrees).astype(total.dtype, copy=False))


@implements(np.std)
def _std(*args: Any, **kwargs: Any) -> Any:
    return np.sqrt(_var(*args, **kwargs))


@implements(np.count_nonzero)
def _count_nonzero(a: Any, axis: Any = None, keepdims: bool = False) -> Any:
    return np.sum(a.astype(bool), axis, np.intp, keepdims=keepdims)


def _running(name: str, a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    a, axis = (a.ravel(), axis or 0) if axis is None or not a.ndim else (a, axis)
    dtype = np.cumsum(np.empty(0, a.dtype), dtype=dtype).dtype
    axis = normalize_axis_index(axis, a.ndim)
    return _into(out, api(f"cumulative_{name}", a.astype(dtype), axis=axis, dtype=dtype))


SPARE[np.cumsum], SPARE[np.cumprod] = (functools.partial(_running, f) for f in ("sum", "prod"))

# Elementwise


@implements(np.real)
def _real(val: Any) -> Any:
    return api("real", val) if val.dtype.kind == "c" else val


@implements(np.imag)
def _imag(val: Any) -> Any:
    return api("imag", val) if val.dtype.kind == "c" else np.zeros_like(val)


@implements(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, **named: Any) -> Any:
    a = on_device(a)
    bounds = named.pop("min", a_min), named.pop("max", a_max)
    for ufunc, bound in zip((np.maximum, np.minimum), bounds):
        if type(bound) is int and a.dtype.kind in "iu":
            bound = min(max(bound, np.iinfo(a.dtype).min), np.iinfo(a.dtype).max)
        a = a.copy() if bound is None else ufunc(a, bound, **named)
    return _into(out, a)


@implements(np.round, np.around, spare=True)
def _round(a: Any, decimals: int = 0, out: Any = None) -> Any:
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return _into(out, (np.rint(a / scale) * scale).astype(a.dtype))
    return _into(out, a.copy() if a.dtype.kind in "iu" else np.rint(a * scale) / scale)


@implements(np.nan_to_num, spare=True)
def _nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    if x.dtype.kind == "c":
        real, imag = (_nan_to_num(part, True, nan, posinf, neginf) for part in (x.real, x.imag))
        return real + 1j * imag
    if x.dtype.kind != "f":
        return x.copy()
    result, limit = np.where(np.isnan(x), nan, x), np.finfo(x.dtype).max
    result = np.where(x == np.inf, limit if posinf is None else posinf, result)
    return np.where(x == -np.inf, -limit if neginf is None else neginf, result).astype(x.dtype)


# Order


def _ordered(name: str, a: Any, axis: Any = -1, *_: Any, **how: Any) -> Any:
    """Always stable, as the standard's is by default."""
    a, axis = (a.ravel(), 0) if axis is None else (a, axis)
    if a.dtype.kind == "c" and not library.like_numpy:  # the standard does not order them
        order = _lexsort((a.imag, a.real), axis)
        return np.take_along_axis(a, order, axis) if name == "sort" else order
    keys = a.astype(np.uint8) if a.dtype.kind == "b" else a
    stable = {"kind": "stable"} if library.like_numpy else {}
    result = api(name, keys, axis=normalize_axis_index(axis, a.ndim), **stable)
    return on_device(result, a.dtype if name == "sort" else np.intp)


def _partitioned(name: str, a: Any, kth: Any, axis: Any = -1, **how: Any) -> Any:
    return _ordered(name, a, axis)


for _name, _partition in (("sort", np.partition), ("argsort", np.argpartition)):
    SPARE[getattr(np, _name)] = functools.partial(_ordered, _name)
    SPARE[_partition] = functools.partial(_partitioned, _name)


@implements(np.lexsort)
def _lexsort(keys: Any, axis: int = -1) -> Any:
    first, *rest = map(on_device, keys)
    order = np.argsort(first, axis, stable=True)
    for key in rest:
        by_key = np.argsort(np.take_along_axis(key, order, axis), axis, stable=True)
        order = np.take_along_axis(order, by_key, axis)
    return order


@implements(np.searchsorted)
def _searchsorted(a: Any, v: Any, side: Any = "left", sorter: Any = None) -> Any:
    a, v = on_device(a), on_device(v)
    dtype = np.result_type(a, v, np.uint8)
    a = (a if sorter is None else a[sorter]).astype(dtype, copy=False)
    found = api("searchsorted", a, v.astype(dtype, copy=False).ravel(), side=side)
    return on_device(found, np.intp).reshape(v.shape)


@implements(np.digitize, spare=True)
def _digitize(x: Any, bins: Any, right: bool = False) -> Any:
    bins, side = on_device(bins), "left" if right else "right"
    if (bins[1:] >= bins[:-1]).all():
        return _searchsorted(bins, x, side)
    if (bins[1:] > bins[:-1]).any():
        raise ValueError("bins must be monotonically increasing or decreasing")
    return len(bins) - _searchsorted(bins[::-1], x, side)


@implements(np.isin, spare=True)
def _isin(element: Any, test_elements: Any, invert: bool = False, **how: Any) -> Any:
    element, known = on_device(element), np.sort(on_device(test_elements), None)
    found = _searchsorted(known, element, "right") > _searchsorted(known, element)
    return (found & (element == element)) ^ invert


@implements(np.bincount, spare=True)
def _bincount(x: Any, weights: Any = None, minlength: int = 0) -> Any:
    x = on_device(x).astype(np.intp, casting="safe")
    if (x < 0).any():
        raise ValueError("'list' argument must have no negative elements")
    length = max(minlength, int(np.max(x, initial=-1)) + 1)
    counts = np.zeros_like(x, np.intp if weights is None else float, shape=length)
    np.add.at(counts, x, 1 if weights is None else weights)
    return counts


@implements(np.unique, spare=True)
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


@implements(np.histogram, spare=True)
def _histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    if isinstance(bins, str):
        raise library.lacks(f"histogram with bins={bins!r}")
    a = on_device(a).ravel()
    if not np.ndim(bins):  # the edges follow from the two extremes
        ends = on_device([a.min(), a.max()]).to_host() if a.size else np.empty(0, a.dtype)
        bins = np.histogram_bin_edges(ends, int(bins), range)
    edges = on_device(bins)
    inside = (a >= edges[0]) & (a <= edges[-1])
    places = np.minimum(_searchsorted(edges, a[inside], "right"), len(edges) - 1) - 1
    weights = None if weights is None else on_device(weights).ravel()[inside]
    counts = _bincount(places, weights, len(edges) - 1)
    counts = counts if weights is None else counts.astype(weights.dtype)
    return counts / np.diff(edges).astype(float) / counts.sum() if density else counts, edges


@implements(np.interp, spare=True)
def _interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> Any:
    if period is not None:
        raise library.lacks("interp with a period")
    x, xp, fp = on_device(x, float), on_device(xp, float), on_device(fp)
    fp = fp.astype(np.result_type(fp, float))
    after = _searchsorted(xp, x, "right")
    low, high = np.maximum(after - 1, 0), np.minimum(after, len(xp) - 1)
    share = np.where(low == high, 0, x - xp[low]) / np.where(low == high, 1, xp[high] - xp[low])
    result = np.where(np.isnan(x), x, fp[low] + share * (fp[high] - fp[low]))
    result = np.where(x < xp[0], fp[0] if left is None else left, result)
    return np.where(x > xp[-1], fp[-1] if right is None else right, result)


# Where a quantile lies among n sorted values, as Hyndman and Fan's alpha and beta.
_PLOTTING = {
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (1 / 2, 1 / 2),
    "weibull": (0, 0),
    "linear": (1, 1),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}
_ROUNDED: dict[str, Any] = {"lower": np.floor, "higher": np.ceil, "nearest": np.rint}


def _quantile(
    function: Any,
    a: Any,
    q: Any,
    axis: Any = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: Any = False,
    weights: Any = None,
) -> Any:
    name = function.__name__
    if weights is not None or method not in (*_PLOTTING, *_ROUNDED, "midpoint"):
        raise library.lacks(f"{name} with weights, or with method={method!r}")
    a, q = on_device(a), q.to_host() if isinstance(q, DeviceArray) else q
    dtype = function(np.ones(2, a.dtype), q, method=method).dtype  # which also checks q
    axes = _axes(a, axis)
    kept = tuple(n for i, n in enumerate(a.shape) if i not in axes)
    rows = np.moveaxis(a, axes, range(len(axes))).astype(a.dtype if a.dtype.kind == "f" else dtype)
    rows = np.sort(rows.reshape(math.prod(a.shape[i] for i in axes), *kept), 0)
    count = np.sum(rows == rows, 0)  # NaN sorts last
    shares = np.reshape(q, (-1,) + (1,) * len(kept)) / (100 if "percentile" in name else 1)
    alpha, beta = _PLOTTING.get(method, (1, 1))
    place = np.clip(
        (count + (1 - alpha - beta)) * shares + (alpha - 1), 0, np.maximum(count - 1, 0)
    )
    place = _ROUNDED.get(method, np.positive)(place)
    low, high = (np.take_along_axis(rows, f(place).astype(np.intp), 0) for f in (np.floor, np.ceil))
    result = low
    if method not in _ROUNDED:
        result = low + (high - low) * (0.5 if method == "midpoint" else place % 1)
    if dtype.kind == "f" and not name.startswith("nan"):
        result = np.where(count < len(rows), np.nan, result)
    shape = [1 if i in axes else n for i, n in enumerate(a.shape)] if keepdims is True else kept
    return result.astype(dtype).reshape((*np.shape(q), *shape))


for _function in (np.quantile, np.percentile, np.nanquantile, np.nanpercentile):
    SPARE[_function] = functools.partial(_quantile, _function)
SPARE[np.nanmedian] = lambda a, *args, **kwargs: _quantile(np.nanquantile, a, 0.5, *args, **kwargs)

# Products


@implements(np.dot, spare=True)
def _dot(a: Any, b: Any, out: Any = None) -> Any:
    a, b = on_device(a), on_device(b)
    if not (a.ndim and b.ndim):
        return _into(out, a * b)
    return _into(out, a @ b if b.ndim <= 2 else np.tensordot(a, b, (-1, -2)))


@implements(np.inner, spare=True)
def _inner(a: Any, b: Any) -> Any:
    return np.tensordot(a, b, (-1, -1)) if np.ndim(a) and np.ndim(b) else a * b


@implements(np.vdot, spare=True)
def _vdot(a: Any, b: Any) -> Any:
    return np.conj(np.ravel(a)) @ np.ravel(b)


@implements(np.trace, spare=True)
def _trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, **how: Any) -> Any:
    return np.sum(np.diagonal(a, offset, axis1, axis2), -1, **how)


@implements(np.convolve, spare=True)
def _convolve(a: Any, v: Any, mode: str = "full") -> Any:
    a, v = sorted(map(np.atleast_1d, map(on_device, (a, v))), key=len, reverse=True)
    short = len(v) - 1
    widths: Any = {"full": (short, short), "same": (short - short // 2, short // 2), "valid": 0}[
        mode
    ]
    padded = np.pad(a, widths)
    count = len(padded) - short
    return functools.reduce(
        operator.add, (padded[i : i + count] * v[short - i] for i in range(len(v)))
    )


@implements(np.correlate, spare=True)
def _correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    if len(v) > len(a):
        return np.conj(_correlate(v, a, mode))[::-1]
    return _convolve(a, np.conj(v)[::-1], mode)


def _labelled(subscripts: str, operands: list[Any]) -> tuple[list[list[str]], list[str]]:
    """Each operand's labels, and the result's. Axes under an ellipsis get numbers."""
    given, arrow, wanted = subscripts.replace(" ", "").replace("...", ".").partition("->")

    def spelled(term: str, extra: int) -> list[str]:
        before, dots, after = term.partition(".")
        return [*before, *map(str, range(-extra if dots else 0, 0)), *after]

    terms = [spelled(t, x.ndim - len(t) + 1) for t, x in zip(given.split(","), operands)]
    if not arrow:
        wanted = "." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    return terms, spelled(wanted, len({c for term in terms for c in term if not c.isalpha()}))


def _keeping(x: Any, labels: list[str], needed: set[str]) -> tuple[Any, list[str]]:
    """With each label once, and summed over those that nothing else has."""
    for label in labels:
        while labels.count(label) > 1:
            i, j = [k for k, other in enumerate(labels) if other == label][:2]
            x = np.diagonal(x, 0, i, j)
            labels = [*[c for k, c in enumerate(labels) if k not in (i, j)], label]
    axes = tuple(i for i, label in enumerate(labels) if label not in needed)
    return np.sum(x, axes, x.dtype), [label for label in labels if label in needed]


@implements(np.einsum, spare=True)
def _einsum(subscripts: str, *operands: Any, dtype: Any = None, **how: Any) -> Any:
    """From left to right, each pair as a batch of matrix products."""
    dtype = np.result_type(*map(on_device, operands)) if dtype is None else dtype
    arrays = [on_device(x, dtype) for x in operands]
    terms, wanted = _labelled(subscripts, arrays)
    x, ours = arrays[0], terms[0]
    for i in range(1, len(arrays)):
        later = set(wanted).union(*terms[i + 1 :])
        x, ours = _keeping(x, ours, later.union(terms[i]))
        y, theirs = _keeping(arrays[i], terms[i], later.union(ours))
        sizes = dict(zip(ours, x.shape))
        sizes |= {c: np.broadcast_shapes(n, sizes.get(c, 1))[0] for c, n in zip(theirs, y.shape)}
        batch = [c for c in ours if c in theirs and c in later]
        inner = [c for c in ours if c in theirs and c not in later]
        left, right = [c for c in ours if c not in theirs], [c for c in theirs if c not in ours]
        x = _grouped(x, ours, sizes, batch, left, inner)
        x = x @ _grouped(y, theirs, sizes, batch, inner, right)
        ours = batch + left + right
        x = x.reshape([sizes[c] for c in ours])
    x, ours = _keeping(x, ours, set(wanted))
    return x.transpose([ours.index(c) for c in wanted])


def _grouped(x: Any, labels: list[str], sizes: dict[str, int], *groups: list[str]) -> Any:
    x = np.broadcast_to(x, [sizes[c] for c in labels])
    x = x.transpose([labels.index(c) for group in groups for c in group])
    return x.reshape([math.prod(sizes[c] for c in group) for group in groups])


# Linear algebra and transforms


def _floats(name: str, *arrays: Any, **kwargs: Any) -> Any:
    arrays = tuple(map(on_device, arrays))
    dtype = np.result_type(*[x.dtype if x.dtype.kind in "fc" else float for x in arrays])
    return api(f"linalg.{name}", *[x.astype(dtype, copy=False) for x in arrays], **kwargs)


for _name in ("det", "slogdet", "inv", "solve", "eig", "eigvals"):
    SPARE[getattr(np.linalg, _name)] = functools.partial(_floats, _name)


def _mirrored(a: Any, upper: bool = False) -> Any:
    """NumPy reads one triangle of a Hermitian matrix, and the standard may read both."""
    lower = np.conj(a.mT) if upper else a
    return np.tril(lower) + np.conj(np.tril(lower, -1).mT)


def _hermitian(name: str, a: Any, UPLO: str = "L") -> Any:
    return _floats(name, _mirrored(a, UPLO.upper() == "U"))


@implements(np.linalg.cholesky, spare=True)
def _cholesky(a: Any, upper: bool = False) -> Any:
    factor = _floats("cholesky", _mirrored(a, upper))
    return np.conj(factor.mT) if upper else factor


for _name in ("eigh", "eigvalsh"):
    SPARE[getattr(np.linalg, _name)] = functools.partial(_hermitian, _name)


@implements(np.linalg.svd, spare=True)
def _svd(a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: Any = 0) -> Any:
    a = _mirrored(a) if hermitian else a
    if library.like_numpy:
        return _floats("svd", a, full_matrices=full_matrices, compute_uv=compute_uv)
    return _floats("svd", a, full_matrices=full_matrices) if compute_uv else _floats("svdvals", a)


@implements(np.linalg.qr, spare=True)
def _qr(a: Any, mode: str = "reduced") -> Any:
    if mode == "raw":
        raise library.lacks("qr with mode='raw'")
    return _floats("qr", a)[1] if mode == "r" else _floats("qr", a, mode=mode)


@implements(np.linalg.pinv, spare=True)
def _pinv(a: Any, rcond: Any = None, hermitian: bool = False, rtol: Any = _UNSET) -> Any:
    u, s, vh = np.linalg.svd(a, False, hermitian=hermitian)
    if rcond is None:
        rcond = 1e-15 if rtol is _UNSET else _rounding(a, s) if rtol is None else rtol
    large = s > on_device(rcond)[..., None] * np.max(s, -1, keepdims=True, initial=0)
    return np.conj(vh.mT * (large / np.where(large, s, 1))[..., None, :] @ u.mT)


def _rounding(a: Any, singular_values: Any) -> Any:
    return max(a.shape[-2:]) * np.finfo(singular_values.dtype).eps


@implements(np.linalg.lstsq, spare=True)
def _lstsq(a: Any, b: Any, rcond: Any = None) -> Any:
    a, b = on_device(a), on_device(b)
    s = np.linalg.svd(a, compute_uv=False)
    rcond = _rounding(a, s) if rcond is None else np.finfo(s.dtype).eps if rcond < 0 else rcond
    x, rank = _pinv(a, rcond) @ b, np.sum(s > rcond * np.max(s, initial=0)).astype(np.int32)
    residuals = np.atleast_1d(np.sum(abs(b - a @ x) ** 2, 0))
    return x, residuals if len(a) > a.shape[1] == int(rank) else residuals[:0], rank, s


@implements(np.linalg.cond)
def _cond(x: Any, p: Any = None) -> Any:
    if p in (None, 2, -2):
        s = np.linalg.svd(x, compute_uv=False)
        return s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]
    return np.linalg.norm(x, p, (-2, -1)) * np.linalg.norm(np.linalg.inv(x), p, (-2, -1))


@implements(np.diagflat, spare=True)
def _diagflat(v: Any, k: int = 0) -> Any:
    return np.diag(v.ravel(), k)


def _transform(name: str, a: Any, n: Any = None, axis: int = -1, norm: Any = None) -> Any:
    dtype = np.result_type(a.dtype if a.dtype.kind in "fc" else float, np.float32)
    if name not in ("rfft", "ihfft"):
        dtype = np.result_type(dtype, np.complex64)
    return api(f"fft.{name}", a.astype(dtype), n=n, axis=axis, norm=norm or "backward")


for _name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    SPARE[getattr(np.fft, _name)] = functools.partial(_transform, _name)


@implements(np.tril, spare=True)
def _tril(m: Any, k: int = 0) -> Any:
    rows, columns = (m.shape * 2)[-2:]
    return np.where(count_to(rows)[:, None] + k >= count_to(columns), m, m.dtype.type(0))
