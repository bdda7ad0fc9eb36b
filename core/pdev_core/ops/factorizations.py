"""Cholesky, QR, eigenvalue and singular value decompositions.

The rules here are written as in the literature, for gradients that users would see, and
`_conjugating` adapts them. Where a factor is not unique (the phase of a complex vector, a basis of
a null space or of a repeated value's space), they are right for targets that do not depend on it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from pdev_core.eager.placement import apply
from pdev_core.eager.transfer.download import fetch
from pdev_core.model import rules
from pdev_core.model.gradients import Joint, unchanged
from pdev_core.model.op import Op, define
from pdev_core.model.values import Traced, per_rank
from pdev_core.numpy_api.functions import implements, numpy_op
from pdev_core.ops.composing import conjugate, is_complex, nonzero
from pdev_core.ops.creation import eye
from pdev_core.ops.shapes import transposed
from pdev_core.ops.signatures import Function


def cubic_flops(a: Any, *_: Any, **attrs: Any) -> float:
    return 10.0 * np.size(a) * min(np.shape(a)[-2:], default=1)


def matrix_op(name: str, kernel: Function, results: int | None = None, **properties: Any) -> Op:
    count = None if results is None else lambda _: results
    return define(
        name, kernel, rules.miniature(kernel), results=count, flops=cubic_flops, **properties
    )


@functools.cache
def _sample(function: Function) -> Any:
    return function(np.eye(1))


def named(function: Function, results: Sequence[Any]) -> Any:
    """Results in the named tuple that NumPy's function gives."""
    return _sample(function)._make(results)


def adjoint(x: Any) -> Any:
    return conjugate(transposed(x))


def _conjugating(rule: Function) -> Joint:
    """From `rule(gradients, results, input, **attributes)`."""

    def joint(gs: Any, results: Any, inputs: Any, wanted: Any, **attrs: Any) -> list[Any]:
        gs = [None if g is None else conjugate(g) for g in gs]
        return [conjugate(rule(gs, results, *inputs, **attrs))]

    return Joint(joint)


def _or_zeros(gs: Any, results: Any) -> list[Any]:
    return [np.zeros_like(r) if g is None else g for g, r in zip(gs, results)]


def lower_half(x: Any) -> Any:
    """The lower triangle, with half of the diagonal."""
    return (np.tril(x) + np.tril(x, -1)) / 2


def from_triangle(g: Any, upper: bool = False) -> Any:
    """The gradient of the one triangle that NumPy reads, from that of the Hermitian matrix."""
    lower = lower_half(g + adjoint(g))
    return adjoint(lower) if upper else lower


def _diagonal_matrix(values: Any) -> Any:
    identity = eye(per_rank(shape[-1] for shape in values.shapes), dtype=bool)
    return np.where(identity, values[..., None], 0)


def _over_gaps(x: Any, values: Any) -> Any:
    """`x[i, j] / (values[j] - values[i])`, and 0 where they are equal."""
    gaps = values[..., None, :] - values[..., :, None]
    return x * (gaps != 0) / nonzero(gaps)


def _thin_size(a: Any) -> Any:
    return per_rank(min(shape[-2:]) for shape in a.shapes)


def _thin(g: Any, basis: Any, size: Any) -> tuple[Any, Any]:
    """The first columns of a unitary matrix, and their gradient. The others turn as they do."""
    first, rest = basis[..., :size], basis[..., size:]
    if all(shape[-1] == 0 for shape in rest.shapes):
        return g, basis
    return g[..., :size] - rest @ (adjoint(g[..., size:]) @ first), first


def _cholesky(gs: Any, results: Any, a: Any, upper: bool = False) -> Any:
    g, lower = (adjoint(x) if upper else x for x in (*gs, *results))
    factor = adjoint(lower)
    half = np.linalg.solve(factor, lower_half(factor @ g))
    return from_triangle(np.linalg.solve(factor, adjoint(half)), upper)


def _qr(gs: Any, results: Any, a: Any, mode: str = "reduced") -> Any:
    (g_q, g_r), (q, r), size = _or_zeros(gs, results), results, _thin_size(a)
    g_q, q = _thin(g_q, q, size)
    # The columns beyond a square are only multiplied by the adjoint of q.
    square, g_square, g_beyond = (
        r[..., :size, :size],
        g_r[..., :size, :size],
        g_r[..., :size, size:],
    )
    g_q = g_q + a[..., size:] @ adjoint(g_beyond)
    lower = lower_half(square @ adjoint(g_square) - adjoint(g_q) @ q)
    first = adjoint(np.linalg.solve(square, adjoint(g_q + q @ (lower + adjoint(lower)))))
    return np.concatenate([first, q @ g_beyond], -1)


def _eigh(gs: Any, results: Any, a: Any, UPLO: str = "L") -> Any:
    (g_w, g_v), (w, v) = gs, results
    left = 0 if g_w is None else v * g_w[..., None, :]
    if g_v is not None:
        left = left + v @ _over_gaps(adjoint(v) @ g_v, w)
    return from_triangle(left @ adjoint(v), UPLO.upper() == "U")


def _eig(gs: Any, results: Any, a: Any) -> Any:
    (g_w, g_v), (w, v) = gs, results
    vh = adjoint(v)
    inner = 0 if g_w is None else _diagonal_matrix(g_w)
    if g_v is not None:
        along = np.sum(conjugate(v) * g_v, -2, keepdims=True).real  # each vector keeps length 1
        inner = inner + _over_gaps(vh @ (g_v - v * along), conjugate(w))
    return np.linalg.solve(vh, inner @ vh)


def _singular_values(g: Any, u: Any, vh: Any, size: Any) -> Any:
    return u[..., :size] * g[..., None, :] @ vh[..., :size, :]


def _singular_vectors(g_u: Any, u: Any, g_v: Any, v: Any, s: Any) -> Any:
    columns, rows = nonzero(s)[..., None, :], s[..., :, None]
    within_u, within_v = adjoint(u) @ g_u, adjoint(v) @ g_v
    turn_u, turn_v = within_u - adjoint(within_u), within_v - adjoint(within_v)
    inner = _over_gaps(turn_u * s[..., None, :] + rows * turn_v, s * s)
    if is_complex(u):
        inner = inner + _diagonal_matrix(np.linalg.diagonal(turn_u - turn_v)) / (4 * columns)
    found = u @ inner @ adjoint(v)
    # A basis that is not square can also tilt out of its own span.
    if any(shape[-2] > shape[-1] for shape in u.shapes):
        found = found + (g_u - u @ within_u) / columns @ adjoint(v)
    if any(shape[-2] > shape[-1] for shape in v.shapes):
        found = found + u / columns @ adjoint(g_v - v @ within_v)
    return found


def _svd(gs: Any, results: Any, a: Any, hermitian: bool = False, **_: Any) -> Any:
    (u, s, vh), size = results, _thin_size(a)
    found = 0 if gs[1] is None else _singular_values(gs[1], u, vh, size)
    if gs[0] is not None or gs[2] is not None:
        g_u, g_vh = _or_zeros(gs[::2], results[::2])
        left, right = _thin(g_u, u, size), _thin(adjoint(g_vh), adjoint(vh), size)
        found = found + _singular_vectors(*left, *right, s)
    return from_triangle(found) if hermitian else found


def _eig_kernel(a: Any) -> Any:
    w, v = np.linalg.eig(a)
    return tuple(x.astype(np.promote_types(x.dtype, np.complex64), copy=False) for x in (w, v))


def _eigvals_kernel(a: Any) -> Any:
    w = np.linalg.eigvals(a)
    return w.astype(np.promote_types(w.dtype, np.complex64), copy=False)


def _factoring(name: str, kernel: Function, results: int | None, rule: Function) -> Op:
    """An op whose factors have signs, or an order, of the library's choosing."""
    return matrix_op(name, kernel, results, gradient=_conjugating(rule), has_many_answers=True)


_QR = _factoring("linalg.qr", np.linalg.qr, 2, _qr)
_SVD = _factoring("linalg.svd", np.linalg.svd, 3, _svd)
_EIGH = _factoring("linalg.eigh", np.linalg.eigh, 2, _eigh)
_EIG = _factoring("linalg.eig", _eig_kernel, 2, _eig)

# Those that give one factor work out the others only if a gradient is wanted.


def _qr_r(gs: Any, _results: Any, a: Any) -> Any:
    return _qr([None, *gs], apply(_QR, a), a)


def _svdvals(gs: Any, _results: Any, a: Any, hermitian: bool) -> Any:
    factors = apply(_SVD, a, full_matrices=False, hermitian=hermitian)
    return _svd([None, *gs, None], factors, a, hermitian)


def _eigvalsh(gs: Any, _results: Any, a: Any, **attrs: Any) -> Any:
    return _eigh([*gs, None], apply(_EIGH, a, **attrs), a, **attrs)


def _eigvals(gs: Any, _results: Any, a: Any) -> Any:
    return _eig([*gs, None], apply(_EIG, a), a)


_QR_R = _factoring("linalg.qr_r", functools.partial(np.linalg.qr, mode="r"), None, _qr_r)
_SVDVALS = matrix_op(
    "linalg.svdvals",
    functools.partial(np.linalg.svd, compute_uv=False),
    gradient=_conjugating(_svdvals),
)
_EIGVALS = _factoring("linalg.eigvals", _eigvals_kernel, None, _eigvals)
numpy_op(np.linalg.eigvalsh, rules.miniature, flops=cubic_flops, gradient=_conjugating(_eigvalsh))
numpy_op(np.linalg.cholesky, rules.miniature, flops=cubic_flops, gradient=_conjugating(_cholesky))
implements(np.linalg.svdvals)(lambda x: apply(_SVDVALS, x, hermitian=False))
implements(np.linalg.eigh)(lambda a, UPLO="L": named(np.linalg.eigh, apply(_EIGH, a, UPLO=UPLO)))


@implements(np.linalg.qr)
def _qr_call(a: Any, mode: str = "reduced") -> Any:
    if mode in ("reduced", "complete"):
        return named(np.linalg.qr, apply(_QR, a, mode=mode))
    return apply(_QR_R, a) if mode == "r" else NotImplemented


@implements(np.linalg.svd)
def _svd_call(
    a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    if not compute_uv:
        return apply(_SVDVALS, a, hermitian=hermitian)
    return named(np.linalg.svd, apply(_SVD, a, full_matrices=full_matrices, hermitian=hermitian))


def _real_if_all_are(x: Any, eigenvalues: Any) -> Any:
    return x if eigenvalues.imag.any() else x.real.copy()


_REAL_IF_ALL_ARE = define("linalg.real_eigen", _real_if_all_are, gradient=(unchanged, None))


def complex_eig(a: Any) -> Any:
    return named(np.linalg.eig, apply(_EIG, a))


def complex_eigvals(a: Any) -> Any:
    return apply(_EIGVALS, a)


def _as_numpy_gives(a: Any, eigenvalues: Any, *vectors: Any) -> list[Any]:
    """NumPy may give real results for a real matrix, if all of its eigenvalues are real."""
    results = [eigenvalues, *vectors]
    if is_complex(_sample(np.linalg.eigvals)) or is_complex(a):
        return results
    if type(eigenvalues._value) is Traced:  # a trace cannot look, so the devices decide
        return [apply(_REAL_IF_ALL_ARE, x, eigenvalues) for x in results]
    return results if any(fetch(eigenvalues.imag.any()._value)) else [x.real for x in results]


implements(np.linalg.eig)(lambda a: named(np.linalg.eig, _as_numpy_gives(a, *complex_eig(a))))
implements(np.linalg.eigvals)(lambda a: _as_numpy_gives(a, complex_eigvals(a))[0])
