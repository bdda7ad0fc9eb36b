"""Quantiles, read from the sorted values."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from pdev_core.backends.array import TABLE, DeviceArray, implements, on_device
from pdev_core.backends.functions.reductions import as_rows, axes_of
from pdev_core.backends.library import library
from pdev_core.model.rules import reduced_shape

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
    if not a.size:  # there is no data for the device to work on
        empty = np.empty(a.shape, a.dtype)
        return on_device(function(empty, q, axis, method=method, keepdims=keepdims))
    axes = axes_of(a, axis)
    rows = np.sort(as_rows(a, axes).astype(a.dtype if a.dtype.kind == "f" else dtype), 0)
    count = np.sum(rows == rows, 0)  # NaN sorts last
    shares = np.reshape(q, (-1,) + (1,) * count.ndim) / (100 if "percentile" in name else 1)
    alpha, beta = _PLOTTING.get(method, (1, 1))
    place = np.clip(
        (count + (1 - alpha - beta)) * shares + (alpha - 1), 0, np.maximum(count - 1, 0)
    )
    place = _ROUNDED.get(method, np.positive)(place)
    low, high = (np.take_along_axis(rows, f(place).astype(np.intp), 0) for f in (np.floor, np.ceil))
    result = low
    # NumPy does no arithmetic for a q of the integer 0 or 1, which infinities would show.
    is_an_end = method == "linear" and "quantile" in name and np.asarray(q).dtype.kind != "f"
    if method not in _ROUNDED and not is_an_end:
        share, gap = 0.5 if method == "midpoint" else place % 1, high - low
        result = np.where(share < 0.5, low + gap * share, high - gap * (1 - share))  # as NumPy does
    if dtype.kind == "f" and not name.startswith("nan"):
        result = np.where(count < len(rows), np.nan, result)
    return result.astype(dtype).reshape(np.shape(q) + reduced_shape(a.shape, axes, keepdims))


for _function in (np.quantile, np.percentile, np.nanquantile, np.nanpercentile):
    TABLE[_function] = functools.partial(_quantile, _function)


@implements(np.nanmedian)
def _nanmedian(a: Any, axis: Any = None, keepdims: Any = False, **_: Any) -> Any:
    middle = functools.partial(_quantile, np.nanquantile, a, 0.5, axis, keepdims=keepdims)
    return np.mean(np.stack([middle(method="lower"), middle(method="higher")]), 0)
