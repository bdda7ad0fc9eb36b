"""Factorisations of a tall or wide matrix, from QR factorisations of its parts.

That is as stable as Householder's method on the whole (Demmel and others, "Communication-optimal
parallel and sequential QR and LU factorizations", 2012).
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from pdev_collectives.whole import moving
from pdev_collectives.whole.table import rule
from pdev_core.autodiff.custom import stop_gradient
from pdev_core.eager.global_array import GlobalArray, joined
from pdev_core.eager.moves import own_rows
from pdev_core.eager.recording import active_logs
from pdev_core.model.attributes import PerDevice
from pdev_core.ops.composing import conjugate, operand

_BLOCK_BYTES = 512 << 10  # A block this large is factorised within the cache.


def _is_tall(x: Any) -> bool:
    return isinstance(x, GlobalArray) and x.ndim == 2 and x.shape[0] > x.shape[1] > 0


def _adjoint(x: Any) -> Any:
    return conjugate(x.T)


def _compress(x: GlobalArray, keeps_basis: bool) -> tuple[Any, Any]:
    """A short replicated matrix `r` with `x = q @ r`, and a function that multiplies by `q`."""
    width = x.shape[1]
    height = max(_BLOCK_BYTES // (width * x.itemsize), 8 * width)
    counts = [length // height for length in x.lengths]
    if max(counts) < 2:
        q, r = np.linalg.qr(x._local) if keeps_basis else (None, np.linalg.qr(x._local, "r"))
        short = joined(r, 0)
        return moving.whole(short), lambda y: joined(q @ own_rows(y, short.lengths, 0), 0)
    ends = [count * height for count in counts]
    blocks = moving.rows_of(x._local, 0, [0] * len(ends), ends)
    blocks = blocks.reshape(PerDevice((count, height, width) for count in counts))
    factors: Any = np.linalg.qr(blocks, "reduced" if keeps_basis else "r")
    q, r = factors if keeps_basis else (None, factors)
    stacked = r.reshape(PerDevice((count * width, width) for count in counts))
    shorter = joined(np.concatenate([stacked, moving.rows_of(x._local, 0, ends, x.lengths)]), 0)
    short, expand = _compress(shorter, keeps_basis)

    def expand_blocks(y: Any) -> GlobalArray:
        rows, cuts = expand(y)._local, [count * width for count in counts]
        tops = moving.rows_of(rows, 0, [0] * len(cuts), cuts)
        made = q @ tops.reshape(PerDevice((count, width, y.shape[1]) for count in counts))
        made = made.reshape(PerDevice((end, y.shape[1]) for end in ends))
        return joined(np.concatenate([made, moving.rows_of(rows, 0, cuts, shorter.lengths)]), 0)

    return short, expand_blocks


def _inverse(r: Any) -> Any:
    """The pseudo-inverse, for which columns that are merely small are not taken for zeros."""
    scale = np.max(abs(r), 0)
    scale = np.where(scale > 0, scale, 1)
    is_regular = np.linalg.matrix_rank(r / scale) == len(r)
    pinv = functools.partial(np.linalg.pinv, rtol=float(len(r) * np.finfo(r.dtype).eps))
    return np.where(is_regular, pinv(r / scale) / scale[:, None], pinv(r))


def _tall_qr(x: Any, keeps_basis: bool = True) -> tuple[Any, Any]:
    """`r`, and a function that multiplies by `q`.

    The first rows stay as they are, since they decide the signs that LAPACK would give.
    """
    x = moving.split_along(x if x.dtype.kind in "fc" else x.astype(float), 0)
    width, fixed = x.shape[1], stop_gradient(x) if active_logs() else x
    short, expand = _compress(fixed[width:], keeps_basis or bool(active_logs()))
    q, r = np.linalg.qr(np.concatenate([moving.whole(fixed[:width]), short]))

    def times_q(y: Any) -> Any:
        small = q if y is None else q @ y
        return _with_top(x, small[:width], expand(small[width:]))

    if not active_logs():
        return r, times_q
    # A part may be singular where the whole is not, and then has no gradient of its own. This is
    # the same factorisation as a function of `x`, and adds zeros that carry the gradient.
    basis = times_q(None)
    near = basis + (x - fixed) @ _inverse(r)
    moved = near @ np.linalg.inv(_adjoint(np.linalg.cholesky(_adjoint(near) @ near)))
    basis, r = (y + (z - stop_gradient(z)) for y, z in [(basis, moved), (r, _adjoint(moved) @ x)])
    return r, lambda y: basis if y is None else basis @ y


def _with_top(x: GlobalArray, top: Any, rest: GlobalArray) -> GlobalArray:
    """The rows of `top` and then of `rest`. They are cut as `x` is, so no row moves."""
    lengths = [whole - part for whole, part in zip(x.lengths, rest.lengths)]
    return joined(np.concatenate([own_rows(top, lengths, 0), rest._local]), 0)


@rule("linalg.qr")
def _qr(x: GlobalArray, *, mode: str) -> Any:
    if _is_tall(x) and mode == "reduced":
        r, times_q = _tall_qr(x)
        return times_q(None), r
    if not _is_tall(x.T):
        return NotImplemented
    q, r = np.linalg.qr(moving.whole(x[:, : len(x)]))
    return q, np.concatenate([r, _adjoint(q) @ x[:, len(x) :]], 1)


@rule("linalg.qr_r")
def _qr_r(x: GlobalArray, **_: Any) -> Any:
    if _is_tall(x):
        return _tall_qr(x, False)[0]
    return _qr(x, mode="reduced")[1] if _is_tall(x.T) else NotImplemented


@rule("linalg.svd")
def _svd(x: GlobalArray, *, full_matrices: bool, hermitian: bool) -> Any:
    if full_matrices or not (_is_tall(x) or _is_tall(x.T)):
        return NotImplemented
    if _is_tall(x):
        r, times_q = _tall_qr(x)
        u, s, vh = np.linalg.svd(r)
        return times_q(u), s, vh
    r, times_q = _tall_qr(_adjoint(x))
    u, s, vh = np.linalg.svd(_adjoint(r))
    return u, s, _adjoint(times_q(_adjoint(vh)))


@rule("linalg.svdvals")
def _svdvals(x: GlobalArray, *, hermitian: bool) -> Any:
    tall = x if _is_tall(x) else x.T
    return np.linalg.svdvals(_tall_qr(tall, False)[0]) if _is_tall(tall) else NotImplemented


@rule("linalg.lstsq")
def _lstsq(a: Any, b: Any, *, rcond: Any) -> Any:
    if np.ndim(a) != 2 or np.ndim(b) not in (1, 2) or len(a) != len(b) or not np.size(b):
        return NotImplemented
    rcond = np.finfo(float).eps * max(a.shape) if rcond is None else rcond
    if _is_tall(a.T):
        r, times_q = _tall_qr(_adjoint(a))
        y, *rest = np.linalg.lstsq(_adjoint(r), moving.whole(b), rcond)
        return times_q(y.reshape(len(y), -1)).reshape(-1, *b.shape[1:]), *rest
    both: Any = np.concatenate([a, b.reshape(len(b), -1)], 1)
    if not (_is_tall(both) and a.shape[1]):
        return NotImplemented
    # NumPy solves in double precision, whatever it is given.
    dtype = np.result_type(*[x.dtype if x.dtype.kind in "fc" else float for x in (a, b)])
    both = moving.split_along(both.astype(np.result_type(dtype, float), copy=False), 0)
    width = a.shape[1]
    if active_logs():  # Any orthonormal basis of the columns would do, but not their gradient.
        r, times_q = _tall_qr(both[:, :width])
        y = _adjoint(times_q(None)) @ both[:, width:]
        rest = np.linalg.vector_norm(both[:, width:] - times_q(y), axis=0)
        short = np.block([[r, y], [np.zeros_like(r[:1]), rest[None]]])
    else:
        short = _compress(both, False)[0]
        short = np.pad(short, ((0, 1), (0, 0)))  # With a row to spare, NumPy gives the residuals.
    target = short[:, width:] if b.ndim == 2 else short[:, width]
    x, residuals, rank, s = np.linalg.lstsq(short[:, :width], target, rcond)
    real = np.empty(0, dtype).real.dtype
    return x.astype(dtype), residuals.astype(real), rank, s.astype(real)


@rule("linalg.pinv")
def _pinv(x: GlobalArray, *, rcond: Any = 1e-15, hermitian: bool = False) -> Any:
    if rcond is None or not (_is_tall(x) or _is_tall(x.T)):
        return NotImplemented
    r, times_q = _tall_qr(x if _is_tall(x) else _adjoint(x))
    inverse = times_q(_adjoint(np.linalg.pinv(r, rcond)))
    return _adjoint(inverse) if _is_tall(x) else inverse


@rule("linalg.matrix_rank")
def _matrix_rank(x: GlobalArray, *, tol: Any = None, rtol: Any = None) -> Any:
    if (s := _svdvals(x, hermitian=False)) is NotImplemented:
        return s
    rtol = max(x.shape) * np.finfo(s.dtype).eps if rtol is None else rtol
    return np.count_nonzero(s > (s[0] * rtol if tol is None else tol), 0)


@rule("numpy.polyfit")
def _polyfit(x: Any, y: Any, deg: int) -> Any:
    if deg < 0 or np.ndim(x) != 1 or np.ndim(y) not in (1, 2) or not 0 < len(x) == len(y):
        return NotImplemented
    powers = np.vander(operand(x) + 0.0, int(deg) + 1)
    scale = np.linalg.vector_norm(powers, axis=0)
    found = np.linalg.lstsq(powers / scale, y, len(x) * np.finfo(powers.dtype).eps)[0]
    return (found.T / scale).T


# Convolution


@rule("convolve")
def _convolve(a: Any, v: Any, *, mode: Any = "full") -> Any:
    a, v = (a, v) if np.size(a) >= np.size(v) else (v, a)
    if not isinstance(a, GlobalArray) or mode not in ("full", "same", "valid"):
        return NotImplemented
    v = moving.whole(v)
    reach = np.size(v) - 1
    widths = {"full": (reach, reach), "same": (reach - reach // 2, reach // 2)}
    middle = moving.over_windows(a, reach, lambda rows: np.convolve(rows, v, "valid"))
    if mode == "valid" or not reach:
        return middle
    # Padding with zeros would make NaN of an infinite weight.
    head, tail = (np.convolve(moving.whole(end), v) for end in (a[:reach], a[-reach:]))
    before, after = widths[mode]
    return np.concatenate([head[reach - before : reach], middle, tail[reach : reach + after]])


@rule("correlate")
def _correlate(a: Any, v: Any, *, mode: Any = "valid") -> Any:
    if np.size(a) < np.size(v):
        flipped = _correlate(v, a, mode=mode)
        return flipped if flipped is NotImplemented else conjugate(flipped[::-1]).copy()
    return _convolve(a, conjugate(np.ravel(moving.whole(v)))[::-1], mode=mode)
