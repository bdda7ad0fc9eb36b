"""`out=` for all but a ufunc's plain call: the result is computed, and then written there."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from pdev_core.tensor import Tensor
from pdev_core.writes import overwrite

# NumPy accumulates these in the dtype of `out`, if that is wider.
_SUMS = """
    add.accumulate add.reduce add.reduceat cumprod cumsum mean multiply.accumulate multiply.reduce
    multiply.reduceat nancumprod nancumsum nanmean nanprod nanstd nansum nanvar prod std sum var
"""
# These cast their result to the dtype of `out`, whatever is lost.
_CAST_FREELY = """
    cumprod cumsum cumulative_prod cumulative_sum max mean median min nancumprod nancumsum nanmax
    nanmedian nanmin nanprod nansum prod sum take trace var
"""


def widened(name: str, x: Any, out: Any, attrs: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a function of `x`, with the `dtype` that its `out` implies."""
    if name not in _SUMS.split() or attrs.get("dtype") is not None:
        return attrs
    if not all(isinstance(one, (Tensor, np.ndarray)) for one in (x, out)):
        return attrs
    kind = "c" if x.dtype.kind == "c" else "f"
    is_wider = out.dtype.kind == kind and x.dtype != out.dtype and np.can_cast(x.dtype, out.dtype)
    return {**attrs, "dtype": out.dtype} if is_wider else attrs


def casting_of(name: str, attrs: dict[str, Any]) -> Any:
    return "unsafe" if name in _CAST_FREELY.split() else attrs.get("casting", "same_kind")


def deliver(out: Any, result: Tensor, casting: str) -> Any:
    """Put a function's result in `out`. Only ufuncs broadcast to theirs."""
    if not isinstance(out, (Tensor, np.ndarray)):
        raise TypeError(f"out must be a tensor or an array, not a {type(out).__name__}")
    shapes = out.shapes if isinstance(out, Tensor) else (out.shape,)
    for wanted, given in zip(result._value.spec.shapes or (), itertools.cycle(shapes)):
        if wanted != given:
            raise ValueError(f"out has shape {given}, and the result has shape {wanted}")
    return overwrite(out, result, casting)
