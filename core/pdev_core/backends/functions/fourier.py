"""Transforms along one axis, of which NumPy's Python makes the others."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from pdev_core.backends.array import TABLE, api


def _transform(name: str, a: Any, n: Any = None, axis: int = -1, norm: Any = None) -> Any:
    dtype = np.result_type(a.dtype if a.dtype.kind in "fc" else float, np.float32)
    if name not in ("rfft", "ihfft"):
        dtype = np.result_type(dtype, np.complex64)
    return api(f"fft.{name}", a.astype(dtype), n=n, axis=axis, norm=norm or "backward")


for _name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    TABLE[getattr(np.fft, _name)] = functools.partial(_transform, _name)
