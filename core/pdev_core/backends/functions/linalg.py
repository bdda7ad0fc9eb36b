"""Linear algebra."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from pdev_core.backends.array import TABLE, api, count_to, implements, on_device
from pdev_core.backends.library import library
from pdev_core.ops.linalg import condition_number


def _floats(name: str, *arrays: Any, **kwargs: Any) -> Any:
    arrays = tuple(map(on_device, arrays))
    dtype = np.result_type(*[x.dtype if x.dtype.kind in "fc" else float for x in arrays])
    return api(f"linalg.{name}", *[x.astype(dtype, copy=False) for x in arrays], **kwargs)


for _name in ("det", "slogdet", "inv", "eig", "eigvals"):
    TABLE[getattr(np.linalg, _name)] = functools.partial(_floats, _name)


@implements(np.linalg.solve)
def _solve(a: Any, b: Any) -> Any:
    """CuPy's does not broadcast."""
    a, b = on_device(a), on_device(b)
    if b.ndim == 1:
        return _solve(a, b[:, None])[..., 0]
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return _floats("solve", *[np.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b)])


def _mirrored(a: Any, upper: bool = False) -> Any:
    """NumPy reads one triangle of a Hermitian matrix, and the standard may read both."""
    lower = np.conj(a.mT) if upper else a
    below = np.tril(lower, -1)
    return below + np.conj(below.mT) + np.triu(np.tril(lower)).real


def _hermitian(name: str, a: Any, UPLO: str = "L") -> Any:
    return _floats(name, _mirrored(a, UPLO.upper() == "U"))


@implements(np.linalg.cholesky)
def _cholesky(a: Any, upper: bool = False) -> Any:
    factor = _floats("cholesky", _mirrored(a, upper))
    return np.conj(factor.mT) if upper else factor


for _name in ("eigh", "eigvalsh"):
    TABLE[getattr(np.linalg, _name)] = functools.partial(_hermitian, _name)


@implements(np.linalg.svd)
def _svd(a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: Any = 0) -> Any:
    a = _mirrored(a) if hermitian else a
    if library.like_numpy:
        return _floats("svd", a, full_matrices=full_matrices, compute_uv=compute_uv)
    return _floats("svd", a, full_matrices=full_matrices) if compute_uv else _floats("svdvals", a)


@implements(np.linalg.qr)
def _qr(a: Any, mode: str = "reduced") -> Any:
    if mode == "raw":
        raise library.lacks("qr with mode='raw'")
    return _floats("qr", a)[1] if mode == "r" else _floats("qr", a, mode=mode)


@implements(np.linalg.pinv)
def _pinv(a: Any, rcond: Any = None, hermitian: bool = False, rtol: Any = 1e-15) -> Any:
    u, s, vh = np.linalg.svd(a, False, hermitian=hermitian)
    if rcond is None:
        rcond = _rounding(a, s) if rtol is None else rtol
    large = s > on_device(rcond)[..., None] * np.max(s, -1, keepdims=True, initial=0)
    return np.conj(vh.mT * (large / np.where(large, s, 1))[..., None, :] @ u.mT)


def _rounding(a: Any, singular_values: Any) -> Any:
    return max(a.shape[-2:]) * np.finfo(singular_values.dtype).eps


@implements(np.linalg.lstsq)
def _lstsq(a: Any, b: Any, rcond: Any = None) -> Any:
    a, b = on_device(a), on_device(b)
    s = np.linalg.svd(a, compute_uv=False)
    rcond = _rounding(a, s) if rcond is None else np.finfo(s.dtype).eps if rcond < 0 else rcond
    x, rank = _pinv(a, rcond) @ b, np.sum(s > rcond * np.max(s, initial=0)).astype(np.int32)
    residuals = np.atleast_1d(np.sum(abs(b - a @ x) ** 2, 0))
    return x, residuals if len(a) > a.shape[1] == int(rank) else residuals[:0], rank, s


@implements(np.linalg.cond)
def _cond(x: Any, p: Any = None) -> Any:
    found = np.where(x.any((-2, -1)), condition_number(x, p), np.inf)
    # NumPy 2.3 gives a complex matrix a complex condition number.
    return found.astype(np.linalg.cond(np.ones((1, 1), x.dtype), p).dtype, copy=False)


@implements(np.tril)
def _tril(m: Any, k: int = 0) -> Any:
    """NumPy's own Python would do, but takes longer."""
    rows, columns = (m.shape * 2)[-2:]
    return np.where(count_to(rows)[:, None] + k >= count_to(columns), m, m.dtype.type(0))
