"""Cholesky, QR, eigenvalue and singular value decompositions.

The rules here are written as in the literature, for gradients that users would see, and
`_conjugating` adapts them. Where a factor is not unique (the phase of a complex vector, or a basis
of a null space), they are right for targets that do not depend on it. At repeated values the
factors' gradients do not determine the matrix's, so the rules warn.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from pdev_core.base.arrays import Array
from pdev_core.base.sites import warn
from pdev_core.eager.placement import apply
from pdev_core.model import forms, rules
from pdev_core.model.attributes import per_rank
from pdev_core.model.forms import Form
from pdev_core.model.gradients import Joint, unchanged
from pdev_core.model.op import Op, define
from pdev_core.ops.composing import conjugate, is_complex, nonzero
from pdev_core.ops.creation import eye
from pdev_core.ops.declaring import Function, numpy_op
from pdev_core.ops.shapes import transposed


def _cubic_flops(a: Any, *_: Any, **attrs: Any) -> float:
    return 10.0 * np.size(a) * min(np.shape(a)[-2:], default=1)


def _on_matrices(results: str) -> Form:
    """The form of an op on a stack of matrices. `results` has each one's axes after the stack's."""
    return forms.subscripts("...__->" + ",".join(f"...{core}" for core in results.split(",")))


def matrix_op(name: str, kernel: Function, results: str, **properties: Any) -> Op:
    count = (lambda _: results.count(",") + 1) if "," in results else None
    form, rule = _on_matrices(results), rules.miniature(kernel)
    return define(name, kernel, form, rule, results=count, flops=_cubic_flops, **properties)


def matrix_function(function: Function, result: str | Form, **properties: Any) -> Op:
    """A `matrix_op` that NumPy's function finds by itself. `result` may be the whole form."""
    form = _on_matrices(result) if isinstance(result, str) else result
    return numpy_op(function, form, rules.miniature, flops=_cubic_flops, **properties)


def adjoint(x: Any) -> Any:
    return conjugate(transposed(x))


def _conjugating(rule: Function) -> Joint:
    """From `rule(gradients, results, input, **attributes)`."""

    def joint(
        gs: Sequence[Any], results: Any, inputs: Any, wanted: Sequence[bool], **attrs: Any
    ) -> list[Any]:
        gs = [None if g is None else conjugate(g) for g in gs]
        return [conjugate(rule(gs, results, *inputs, **attrs))]

    return Joint(joint)


def _or_zeros(gs: Sequence[Any], results: Any) -> list[Any]:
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


def _are_apart(values: Array, *, and_zero: bool) -> Array:
    """For each pair of values, whether they differ by more than rounding."""
    scale = np.max(abs(values), -1, initial=0)[..., None, None]
    gaps, eps = abs(values[..., None, :] - values[..., :, None]), float(np.finfo(values.dtype).eps)
    is_close = np.sum(gaps <= eps**0.75 * scale, -1) > 1
    if is_close.any() or (and_zero and (abs(values) <= eps**0.75 * scale[..., 0]).any()):
        warn(
            "the matrix has repeated or vanishing singular values or eigenvalues, so its vectors "
            "have no derivative. The gradient leaves out how the target changes as they part, and "
            "is right only if that does not matter, as when the target leaves those vectors out. "
            "Add a little noise to the matrix, or give the whole function a pdev.custom_gradient",
            RuntimeWarning,
        )
    return np.asarray(gaps > 8 * eps * scale)


_ARE_APART = define(
    "linalg.are_apart",
    _are_apart,
    forms.OPAQUE,
    lambda values, and_zero: ((*values.shape, values.shape[-1]), np.dtype(bool)),
)


def _over_gaps(x: Any, values: Any, and_zero: bool = False) -> Any:
    """`x[i, j] / (values[j] - values[i])`, and 0 where they are equal."""
    apart = apply(_ARE_APART, values, and_zero=and_zero)
    return x * apart / np.where(apart, values[..., None, :] - values[..., :, None], 1)


def _thin_size(a: Any) -> Any:
    return per_rank(min(shape[-2:]) for shape in a.shapes)


def _thin(g: Any, basis: Any, size: Any) -> tuple[Any, Any]:
    """The first columns of a unitary matrix, and their gradient. The others turn as they do."""
    first, rest = basis[..., :size], basis[..., size:]
    if all(shape[-1] == 0 for shape in rest.shapes):
        return g, basis
    return g[..., :size] - rest @ (adjoint(g[..., size:]) @ first), first


def _cholesky(gs: Sequence[Any], results: Any, a: Any, upper: bool = False) -> Any:
    g, lower = (adjoint(x) if upper else x for x in (*gs, *results))
    factor = adjoint(lower)
    half = np.linalg.solve(factor, lower_half(factor @ g))
    return from_triangle(np.linalg.solve(factor, adjoint(half)), upper)


def _qr(gs: Sequence[Any], results: Any, a: Any, mode: str = "reduced") -> Any:
    (g_q, g_r), (q, r), size = _or_zeros(gs, results), results, _thin_size(a)
    g_q, q = _thin(g_q, q, size)
    # The columns beyond a square are only multiplied by the adjoint of q.
    square = r[..., :size, :size]
    g_square, g_beyond = g_r[..., :size, :size], g_r[..., :size, size:]
    g_q = g_q + a[..., size:] @ adjoint(g_beyond)
    lower = lower_half(square @ adjoint(g_square) - adjoint(g_q) @ q)
    first = adjoint(np.linalg.solve(square, adjoint(g_q + q @ (lower + adjoint(lower)))))
    return np.concatenate([first, q @ g_beyond], -1)


def _eigh(gs: Sequence[Any], results: Any, a: Any, UPLO: str = "L") -> Any:
    (g_w, g_v), (w, v) = gs, results
    left = 0 if g_w is None else v * g_w[..., None, :]
    if g_v is not None:
        left = left + v @ _over_gaps(adjoint(v) @ g_v, w)
    return from_triangle(left @ adjoint(v), UPLO.upper() == "U")


def _eig(gs: Sequence[Any], results: Any, a: Any) -> Any:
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
    # Turning the two bases against each other is smooth even where values repeat.
    is_square = all(shape[-2] == shape[-1] for shape in (*u.shapes, *v.shapes))
    together = _over_gaps(turn_u + turn_v, s, is_complex(u) or not is_square)
    inner = (together + (turn_u - turn_v) / nonzero(rows + s[..., None, :])) / 2
    found = u @ inner @ adjoint(v)
    # A basis that is not square can also tilt out of its own span.
    if any(shape[-2] > shape[-1] for shape in u.shapes):
        found = found + (g_u - u @ within_u) / columns @ adjoint(v)
    if any(shape[-2] > shape[-1] for shape in v.shapes):
        found = found + u / columns @ adjoint(g_v - v @ within_v)
    return found


def _svd(gs: Sequence[Any], results: Any, a: Any, hermitian: bool = False, **_: Any) -> Any:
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


def _factoring(name: str, kernel: Function, results: str, rule: Function) -> Op:
    """An op whose factors have signs, or an order, of the library's choosing."""
    return matrix_op(name, kernel, results, gradient=_conjugating(rule), has_many_answers=True)


QR = _factoring("linalg.qr", np.linalg.qr, "__,__", _qr)
SVD = _factoring("linalg.svd", np.linalg.svd, "__,_,__", _svd)
EIGH = _factoring("linalg.eigh", np.linalg.eigh, "_,__", _eigh)
EIG = _factoring("linalg.eig", _eig_kernel, "_,__", _eig)

# Those that give one factor work out the others only if a gradient is wanted.


def _qr_r(gs: Sequence[Any], _results: Any, a: Any) -> Any:
    return _qr([None, *gs], apply(QR, a), a)


def _svdvals(gs: Sequence[Any], _results: Any, a: Any, hermitian: bool) -> Any:
    factors = apply(SVD, a, full_matrices=False, hermitian=hermitian)
    return _svd([None, *gs, None], factors, a, hermitian)


def _eigvalsh(gs: Sequence[Any], _results: Any, a: Any, **attrs: Any) -> Any:
    return _eigh([*gs, None], apply(EIGH, a, **attrs), a, **attrs)


def _eigvals(gs: Sequence[Any], _results: Any, a: Any) -> Any:
    return _eig([*gs, None], apply(EIG, a), a)


QR_R = _factoring("linalg.qr_r", functools.partial(np.linalg.qr, mode="r"), "__", _qr_r)
SVDVALS = matrix_op(
    "linalg.svdvals",
    functools.partial(np.linalg.svd, compute_uv=False),
    "_",
    gradient=_conjugating(_svdvals),
)
EIGVALS = _factoring("linalg.eigvals", _eigvals_kernel, "_", _eigvals)
matrix_function(np.linalg.eigvalsh, "_", gradient=_conjugating(_eigvalsh))
matrix_function(np.linalg.cholesky, "__", gradient=_conjugating(_cholesky))


def _real_if_all_are(x: Any, eigenvalues: Any) -> Any:
    return x if eigenvalues.imag.any() else x.real.copy()


REAL_IF_ALL_ARE = define(
    "linalg.real_eigen", _real_if_all_are, forms.OPAQUE, gradient=(unchanged, None)
)
