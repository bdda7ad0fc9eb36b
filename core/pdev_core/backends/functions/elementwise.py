"""Elementwise functions that are not ufuncs."""

from __future__ import annotations

from typing import Any

import numpy as np

from pdev_core.backends.array import api, implements, on_device


@implements(np.real)
def _real(val: Any) -> Any:
    return api("real", val) if val.dtype.kind == "c" else val


@implements(np.imag)
def _imag(val: Any) -> Any:
    return api("imag", val) if val.dtype.kind == "c" else np.zeros_like(val)


@implements(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, **named: Any) -> Any:
    a = on_device(a)
    low, high = named.pop("min", a_min), named.pop("max", a_max)
    if a.dtype.kind in "iu":  # A bound that clips nothing need not fit the dtype.
        low = max(low, np.iinfo(a.dtype).min) if type(low) is int else low
        high = min(high, np.iinfo(a.dtype).max) if type(high) is int else high
    a = a.copy() if low is None else np.maximum(a, low, **named)
    return a if high is None else np.minimum(a, high, **named)


@implements(np.round, np.around)
def _round(a: Any, decimals: int = 0) -> Any:
    if a.dtype.kind == "b" and not decimals:
        return np.rint(a)
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return (np.rint(a / scale) * scale).astype(a.dtype)
    return a.copy() if a.dtype.kind in "iu" else np.rint(a * scale) / scale


@implements(np.nan_to_num)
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
