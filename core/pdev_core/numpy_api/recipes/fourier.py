"""Recipes of `numpy.fft`. NumPy loads it on first use, so its functions go by name here."""

from __future__ import annotations

from typing import Any

import numpy as np

from pdev_core.eager.shapes import shapes_of
from pdev_core.model.attributes import per_rank
from pdev_core.numpy_api.functions import composed
from pdev_core.ops.declaring import Function
from pdev_core.ops.fourier import TO_REAL, TRANSPOSES, transform


def _along_one_axis(name: str) -> Function:
    def recipe(a: Any, n: Any = None, axis: int = -1, norm: Any = None) -> Any:
        return transform(name, a, n=n, axis=axis, norm=norm)

    return recipe


def _along_axes(last: str, default_axes: Any) -> Function:
    """A transform along several axes is one along each. The real one is along the last."""
    others = "ifft" if last.startswith("i") else "fft"

    def recipe(a: Any, s: Any = None, axes: Any = default_axes, norm: Any = None) -> Any:
        if axes is None:
            axes = range(-(a.ndim if s is None else len(s)), 0)
        lengths = [None] * len(axes) if s is None else list(s)
        if not 0 < len(axes) == len(lengths):
            return NotImplemented
        steps = list(zip([*[others] * (len(axes) - 1), last], lengths, axes))
        for name, n, axis in steps if last in TO_REAL else steps[::-1]:
            if isinstance(n, (int, np.integer)) and n == -1:
                n = per_rank(shape[axis] for shape in shapes_of(a))
            a = transform(name, a, n=n, axis=axis, norm=norm)
        return a

    return recipe


for _name in ("fft", "ifft", "rfft", "irfft"):
    composed(f"fft.{_name}2")(_along_axes(_name, (-2, -1)))
    composed(f"fft.{_name}n")(_along_axes(_name, None))


def _shift(name: str) -> Function:
    return lambda x, axes=None: transform(name, x, axes=axes)


for _name in TRANSPOSES:
    composed(f"fft.{_name}")(_along_one_axis(_name))
for _name in ("fftshift", "ifftshift"):
    composed(f"fft.{_name}")(_shift(_name))
