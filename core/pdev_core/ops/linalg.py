"""Inverses, determinants and norms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pdev_core.base.arrays import Array
from pdev_core.eager.placement import apply
from pdev_core.model import forms, rules
from pdev_core.model.attributes import per_rank
from pdev_core.model.forms import normal_axes
from pdev_core.model.gradients import Joint
from pdev_core.model.op import Op, define
from pdev_core.ops.composing import conjugate, is_complex, nonzero, through
from pdev_core.ops.declaring import numpy_op
from pdev_core.ops.factorizations import (
    adjoint,
    from_triangle,
    lower_half,
    matrix_function,
    matrix_op,
)
from pdev_core.ops.reductions import restored
from pdev_core.ops.shapes import transposed


def _solve(gs: Sequence[Any], results: Any, inputs: Any, wanted: Sequence[bool]) -> list[Any]:
    (g,), (x,), (a, b) = gs, results, inputs
    if b.ndim == 1:
        g, x = g[..., None], x[..., None]
    by_b = np.linalg.solve(transposed(a), g)
    return [-by_b @ transposed(x) if wanted[0] else None, by_b[..., 0] if b.ndim == 1 else by_b]


def _solve_subscripts(a: int, b: int) -> str:
    return "...__,_->..._" if b == 1 else "...__,..._k->..._k"


def _pinv(g: Any, p: Any, a: Any, hermitian: bool = False, **_: Any) -> Any:
    """For changes that keep the rank. No product has the larger dimension twice."""
    if hermitian:
        a = lower_half(a) + adjoint(lower_half(a))
    if all(shape[-2] < shape[-1] for shape in a.shapes):
        return transposed(_pinv(transposed(g), transposed(p), transposed(a)))
    gt, ph = transposed(g), adjoint(p)  # gt is the adjoint of the gradient as users see it
    left, right = gt @ (p @ ph), ph @ (p @ gt)
    found = left - a @ (p @ left) + right - right @ (p @ a) - ph @ (adjoint(gt) @ ph)
    return conjugate(from_triangle(found) if hermitian else found)


def _cofactors(a: Array) -> Array:
    """The derivative of the determinant, which a singular matrix has too."""
    try:
        return np.asarray(np.linalg.det(a)[..., None, None] * np.linalg.inv(a).mT)
    except np.linalg.LinAlgError:
        u, s, vh = np.linalg.svd(a)
        others = np.where(np.eye(s.shape[-1], dtype=bool), 1, s[..., None, :]).prod(-1)
        sign = np.linalg.det(u @ vh)[..., None, None]
        return np.asarray(sign * (u * others[..., None, :] @ vh).conj())


def _cofactors_back(g: Any, c: Any, a: Any) -> Any:
    inverse = transposed(np.linalg.inv(a))
    return np.sum(g * c, (-2, -1), keepdims=True) * inverse - inverse @ transposed(g) @ c


def _slogdet(gs: Sequence[Any], results: Any, inputs: Any, wanted: Sequence[bool]) -> list[Any]:
    (g_sign, g), (a,) = gs, inputs
    if g_sign is not None and is_complex(a):
        g = 1j * (g_sign * results[0]).imag + (0 if g is None else g)
    return [None if g is None else g[..., None, None] * transposed(np.linalg.inv(a))]


def _matrix_power(a: Any, n: int) -> Any:
    if n < 0:
        return _matrix_power(np.linalg.inv(a), -n)
    if n < 2:
        return a * n  # the identity is a constant
    root = _matrix_power(a @ a, n // 2)
    return root @ a if n % 2 else root


_COFACTORS: Op = matrix_op("cofactors", _cofactors, "__", gradient=(_cofactors_back,))
SLOGDET = matrix_op("linalg.slogdet", np.linalg.slogdet, ",", gradient=Joint(_slogdet))
matrix_function(
    np.linalg.solve, forms.subscripts(_solve_subscripts), inputs=2, gradient=Joint(_solve)
)
matrix_function(
    np.linalg.inv, "__", gradient=(lambda g, r, _a: -transposed(r) @ g @ transposed(r),)
)
matrix_function(np.linalg.pinv, "__", gradient=(_pinv,))
matrix_function(
    np.linalg.det, "", gradient=(lambda g, _r, a: g[..., None, None] * apply(_COFACTORS, a),)
)
matrix_function(np.linalg.matrix_power, "__", shares="maybe", gradient=through(_matrix_power))
matrix_function(np.linalg.matrix_rank, "", gradient=(None,))


def _lstsq(
    gs: Sequence[Any], _results: Any, inputs: Any, wanted: Sequence[bool], rcond: Any
) -> Any:
    def equivalent(a: Any, b: Any) -> list[Any]:
        cutoff: Any = None if rcond is None or rcond < 0 else rcond
        a = a if a.dtype.kind in "fc" else a.astype(float)
        x = np.linalg.pinv(a, rtol=cutoff) @ b
        misses = b - a @ x
        squares = np.atleast_1d(np.sum((misses * conjugate(misses)).real, 0))
        # NumPy gives no residuals unless the system is overdetermined and of full rank.
        count = None if gs[1] is None else per_rank(shape[0] for shape in gs[1].shapes)
        return [x, squares[:count], np.linalg.svdvals(a)]

    return through(equivalent).rule([gs[0], gs[1], gs[3]], None, inputs, wanted)


LSTSQ = define(
    "linalg.lstsq", np.linalg.lstsq, forms.OPAQUE, gradient=Joint(_lstsq), results=lambda _: 4
)


# Norms. At 0, where they have a kink, their gradient is 0.


def _vector_norm(g: Any, r: Any, x: Any, ord: Any = 2, **attrs: Any) -> Any:
    g, r = restored(g, **attrs), restored(r, **attrs)
    if ord == 2:
        return g / nonzero(r) * conjugate(x)
    if ord == 0:
        return None
    g = g * conjugate(np.sign(x))
    if abs(ord) == math.inf:
        wins = abs(x) == r
        return g * wins / nonzero(np.sum(wins, attrs.get("axis"), r.dtype, keepdims=True))
    return g if ord == 1 else g * (np.where(x == 0, nonzero(r), abs(x)) / nonzero(r)) ** (ord - 1)


def _operator_norm(x: Any, ord: Any, axis: tuple[int, ...]) -> Any:
    x = np.moveaxis(x, axis, (-2, -1))
    if ord == "nuc":
        return np.sum(np.linalg.svdvals(x), -1)
    sizes = np.linalg.svdvals(x) if abs(ord) == 2 else np.sum(abs(x), -2 if abs(ord) == 1 else -1)
    return np.max(sizes, -1, initial=0) if ord > 0 else np.min(sizes, -1)


def _norm(g: Any, r: Any, x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord in (None, "fro", "f"):
        return _vector_norm(g, r, x, axis=axis, keepdims=keepdims)
    axes = normal_axes(axis, x.ndim)
    if len(axes) == 1:
        return _vector_norm(g, r, x, ord, axis=axis, keepdims=keepdims)
    g = np.squeeze(g, axes) if keepdims else g
    return through(_operator_norm).rule([g], None, [x], [True], ord=ord, axis=axes)[0]


def condition_number(x: Any, p: Any = None) -> Any:
    if p in (None, 2, -2):
        s = np.linalg.svdvals(x)
        return s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]
    return np.linalg.matrix_norm(x, ord=p) * np.linalg.matrix_norm(np.linalg.inv(x), ord=p)


numpy_op(np.linalg.norm, forms.along(), rules.miniature, gradient=(_norm,), is_fusible=True)
numpy_op(np.linalg.vector_norm, forms.REDUCTION, rules.miniature, gradient=(_vector_norm,))
matrix_function(np.linalg.cond, "", gradient=through(condition_number))
