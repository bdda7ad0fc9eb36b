"""Sums of products, as matrix products where they can be, and Fourier transforms."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

from pdev_core.backends.array import TABLE, api, implements, on_device
from pdev_core.ops.einsum import by_matmul, spelled_out
from pdev_core.ops.fourier import FROM_REAL, TRANSPOSES


@implements(np.dot)
def _dot(a: Any, b: Any) -> Any:
    a, b = on_device(a), on_device(b)
    if not (a.ndim and b.ndim):
        return a * b
    return a @ b if b.ndim <= 2 else np.tensordot(a, b, (-1, -2))


@implements(np.convolve)
def _convolve(a: Any, v: Any, mode: str = "full") -> Any:
    a, v = sorted(map(np.atleast_1d, map(on_device, (a, v))), key=len, reverse=True)
    short = len(v) - 1
    widths: Any = {"full": (short, short), "same": (short - short // 2, short // 2), "valid": 0}
    padded = np.pad(a, widths[mode])
    count = len(padded) - short
    return functools.reduce(
        operator.add, (padded[i : i + count] * v[short - i] for i in range(len(v)))
    )


@implements(np.correlate)
def _correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    if len(v) > len(a):
        return np.conj(_correlate(v, a, mode))[::-1]
    return _convolve(a, np.conj(v)[::-1], mode)


def _keeping(x: Any, labels: str, needed: str) -> tuple[Any, str]:
    """With each label once, and summed over those that nothing else has."""
    for label in labels:
        while labels.count(label) > 1:
            first = labels.index(label)
            x = np.diagonal(x, 0, first, labels.index(label, first + 1))
            labels = labels.replace(label, "", 2) + label
    axes = tuple(i for i, label in enumerate(labels) if label not in needed)
    kept = "".join(label for label in labels if label in needed)
    return np.sum(x, axes, x.dtype) if axes else x, kept


@implements(np.einsum)
def _einsum(subscripts: str, *operands: Any, dtype: Any = None, **how: Any) -> Any:
    """From left to right, each pair as a batch of matrix products."""
    dtype = np.result_type(*map(on_device, operands)) if dtype is None else dtype
    arrays = [on_device(x, dtype) for x in operands]
    terms, wanted = spelled_out(subscripts, arrays)
    x, ours = arrays[0], terms[0]
    for i in range(1, len(arrays)):
        later = wanted + "".join(terms[i + 1 :])
        x, ours = _keeping(x, ours, later + terms[i])
        y, theirs = _keeping(arrays[i], terms[i], later + ours)
        sizes = dict(zip(ours, x.shape))
        sizes |= {c: np.broadcast_shapes(n, sizes.get(c, 1))[0] for c, n in zip(theirs, y.shape)}
        x = np.broadcast_to(x, [sizes[c] for c in ours])
        y = np.broadcast_to(y, [sizes[c] for c in theirs])
        kept = "".join(c for c in sizes if c in later)
        x, ours = by_matmul(x, y, ours, theirs, kept), kept
    x, ours = _keeping(x, ours, wanted)
    return x.transpose([ours.index(c) for c in wanted])


def _transform(name: str, a: Any, n: Any = None, axis: int = -1, norm: Any = None) -> Any:
    """A transform along one axis. NumPy's Python makes the others of these."""
    dtype = np.result_type(a.dtype if a.dtype.kind in "fc" else float, np.float32)
    if name not in FROM_REAL:
        dtype = np.result_type(dtype, np.complex64)
    return api(f"fft.{name}", a.astype(dtype), n=n, axis=axis, norm=norm or "backward")


for _name in TRANSPOSES:
    TABLE[getattr(np.fft, _name)] = functools.partial(_transform, _name)
