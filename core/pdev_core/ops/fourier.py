"""`numpy.fft`. NumPy loads it on first use, so its functions go by name here."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from pdev_core.eager.placement import apply
from pdev_core.eager.shapes import with_static_sizes
from pdev_core.model import forms, rules
from pdev_core.model.attributes import per_rank
from pdev_core.model.op import OPS, define
from pdev_core.ops.composing import along
from pdev_core.ops.declaring import Function

FROM_REAL, TO_REAL = ("rfft", "ihfft"), ("irfft", "hfft")
# Each one's matrix, transposed, is that of this transform, but for lengths and weights.
TRANSPOSES = {
    "fft": "fft",
    "ifft": "ifft",
    "rfft": "fft",
    "ihfft": "ifft",
    "irfft": "ihfft",
    "hfft": "rfft",
}


def _kernel(name: str, x: Any, **attrs: Any) -> Any:
    return getattr(np.fft, name)(x, **attrs)


def transform(name: str, x: Any, **attrs: Any) -> Any:
    static = with_static_sizes(attrs)
    return NotImplemented if static is None else apply(OPS[f"fft.{name}"], x, **static)


def _rule(name: str, x: Any, *, n: int | None, axis: int, norm: Any) -> rules.Outline:
    shape = list(np.shape(x))
    if n is None:
        n = 2 * (shape[axis] - 1) if name in TO_REAL else shape[axis]
    few = rules.probe(functools.partial(_kernel, name), x, n=min(n, 2), axis=axis, norm=norm)
    shape[axis] = n // 2 + 1 if name in FROM_REAL else n
    return tuple(shape), few.dtype


def _resized(g: Any, x: Any, axis: int) -> Any:
    """Undo the cutting or padding of `x` to the length of the transform."""
    lengths = [shape[axis] for shape in x.shapes]
    g = g[along(axis, slice(per_rank(lengths)))]
    lacking = [length - shape[axis] for length, shape in zip(lengths, g.shapes)]
    widths = [(0, 0)] * g.ndim
    widths[axis] = (0, per_rank(lacking))
    return np.pad(g, tuple(widths)) if any(lacking) else g


def _gradient(name: str) -> Function:
    def rule(g: Any, _r: Any, _x: Any, *, n: Any, axis: int, norm: Any) -> Any:
        lengths = [shape[axis] for shape in (_x if name in FROM_REAL else g).shapes]
        g = transform(TRANSPOSES[name], g, n=n or per_rank(lengths), axis=axis, norm=norm)
        if name in TO_REAL:  # all but the first and the middle frequency stand for two
            middle = per_rank((length + 1) // 2 for length in lengths)
            first, paired, last = np.split(g, [1, middle], axis)
            g = np.concatenate([first, 2 * paired, last], axis)
        return _resized(g, _x, axis)

    return rule


for _name in TRANSPOSES:
    define(
        f"fft.{_name}",
        functools.partial(_kernel, _name),
        forms.along(),
        functools.partial(_rule, _name),
        gradient=(_gradient(_name),),
        flops=lambda x, **attrs: 100 * np.size(x),
    )


def _declare_shift(name: str, inverse: str) -> None:
    kernel = functools.partial(_kernel, name)
    gradient = (lambda g, *_, axes: transform(inverse, g, axes=axes),)
    define(
        f"fft.{name}", kernel, forms.along(name="axes"), rules.same_shape(kernel), gradient=gradient
    )


_declare_shift("fftshift", "ifftshift")
_declare_shift("ifftshift", "fftshift")
