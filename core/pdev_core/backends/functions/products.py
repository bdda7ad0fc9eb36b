"""Sums of products, as matrix products where they can be, and Fourier transforms."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np

from pdev_core.backends.array import TABLE, api, implements, on_device
from pdev_core.ops.einsum import spelled_out
from pdev_core.ops.fourier import FROM_REAL, TRANSPOSES


@implements(np.dot)
def _dot(a: Any, b: Any) -> Any:
    a, b = on_device(a), on_device(b)
    if not (a.ndim and b.ndim):
        return a * b
    return a @ b if b.ndim <= 2 else np.tensordot(a, b, (-1, -2))


@implements(np.inner)
def _inner(a: Any, b: Any) -> Any:
    return np.tensordot(a, b, (-1, -1)) if np.ndim(a) and np.ndim(b) else a * b


@implements(np.vdot)
def _vdot(a: Any, b: Any) -> Any:
    return np.conj(np.ravel(a)) @ np.ravel(b)


@implements(np.trace)
def _trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return np.sum(np.diagonal(a, offset, axis1, axis2), -1, dtype)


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


def _keeping(x: Any, labels: list[str], needed: set[str]) -> tuple[Any, list[str]]:
    """With each label once, and summed over those that nothing else has."""
    for label in labels:
        while labels.count(label) > 1:
            i, j = [k for k, other in enumerate(labels) if other == label][:2]
            x = np.diagonal(x, 0, i, j)
            labels = [*[c for k, c in enumerate(labels) if k not in (i, j)], label]
    axes = tuple(i for i, label in enumerate(labels) if label not in needed)
    return np.sum(x, axes, x.dtype) if axes else x, [label for label in labels if label in needed]


@implements(np.einsum)
def _einsum(subscripts: str, *operands: Any, dtype: Any = None, **how: Any) -> Any:
    """From left to right, each pair as a batch of matrix products."""
    dtype = np.result_type(*map(on_device, operands)) if dtype is None else dtype
    arrays = [on_device(x, dtype) for x in operands]
    spelled, wanted = spelled_out(subscripts, arrays)
    terms = list(map(list, spelled))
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


def _transform(name: str, a: Any, n: Any = None, axis: int = -1, norm: Any = None) -> Any:
    """A transform along one axis. NumPy's Python makes the others of these."""
    dtype = np.result_type(a.dtype if a.dtype.kind in "fc" else float, np.float32)
    if name not in FROM_REAL:
        dtype = np.result_type(dtype, np.complex64)
    return api(f"fft.{name}", a.astype(dtype), n=n, axis=axis, norm=norm or "backward")


for _name in TRANSPOSES:
    TABLE[getattr(np.fft, _name)] = functools.partial(_transform, _name)
