"""Recipes of products and of `numpy.linalg`."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from pdev_core.eager.aliasing.views import derive
from pdev_core.eager.placement import apply
from pdev_core.eager.shapes import shapes_by_device, shapes_of
from pdev_core.eager.transfer.download import fetch
from pdev_core.model.attributes import per_rank
from pdev_core.model.values import Traced
from pdev_core.numpy_api.functions import composed, implements
from pdev_core.numpy_api.outputs import deliver_as
from pdev_core.ops.composing import conjugate, is_complex, operand
from pdev_core.ops.declaring import Function
from pdev_core.ops.einsum import EINSUM, EINSUM_OF_ONE, LETTERS
from pdev_core.ops.factorizations import EIG, EIGH, EIGVALS, QR, QR_R, REAL_IF_ALL_ARE, SVD, SVDVALS
from pdev_core.ops.linalg import LSTSQ, SLOGDET
from pdev_core.ops.shapes import reshaped


def _as_term(sublist: Any) -> str:
    if not all(label is ... or 0 <= label < len(LETTERS) for label in sublist):
        raise ValueError(f"subscript is not within the valid range [0, 52): {sublist}")
    return "".join("..." if label is ... else LETTERS[label] for label in sublist)


@implements(np.einsum, takes_out=True)
def _einsum_call(*args: Any, out: Any = None, **attrs: Any) -> Any:
    if isinstance(args[0], str):
        subscripts, *operands = args
    else:
        operands, subscripts = list(args[:-1:2]), ",".join(map(_as_term, args[1::2]))
        subscripts += f"->{_as_term(args[-1])}" if len(args) % 2 else ""
    op = EINSUM if len(operands) > 1 else EINSUM_OF_ONE
    if out is None:
        return derive(op, *operands, subscripts=subscripts, **attrs)
    # NumPy promotes `out` with the operands, so that booleans are counted and int8 does not wrap.
    promoted = {"dtype": np.result_type(*[operand(x).dtype for x in (*operands, out)]), **attrs}
    result = derive(op, *operands, subscripts=subscripts, **promoted)
    return deliver_as(np.einsum, args, attrs, out, result)


implements(np.linalg.matmul)(np.matmul)
implements(np.linalg.vecdot)(np.vecdot)
implements(np.linalg.tensordot)(np.tensordot)


@composed(np.inner)
def inner(a: Any, b: Any, /) -> Any:
    a, b = operand(a), operand(b)
    return np.tensordot(a, b, (-1, -1)) if a.ndim and b.ndim > 1 else np.dot(a, b)


@composed(np.vdot)
def vdot(a: Any, b: Any, /) -> Any:
    return np.dot(conjugate(operand(a)).ravel(), operand(b).ravel())


@composed(np.trace)
def trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return np.sum(np.diagonal(a, offset, axis1, axis2), -1, dtype)


@composed(np.outer)
def _outer(a: Any, b: Any) -> Any:
    return operand(a).ravel()[:, None] * operand(b).ravel()


@composed(np.linalg.outer)
def _linalg_outer(x1: Any, x2: Any, /) -> Any:
    return _outer(x1, x2) if np.ndim(x1) == np.ndim(x2) == 1 else NotImplemented


@composed(np.kron)
def _kron(a: Any, b: Any) -> Any:
    a, b = operand(a), operand(b)
    rank = max(a.ndim, b.ndim)
    a, b = (x[(None,) * (rank - x.ndim)] if x.ndim < rank else x for x in (a, b))
    blocks = a[(slice(None), None) * rank] * b[(None, slice(None)) * rank]
    return reshaped(blocks, lambda shape: tuple(map(operator.mul, shape[::2], shape[1::2])))


@functools.cache
def _sample(function: Function) -> Any:
    return function(np.eye(1))


def named(function: Function, results: Sequence[Any]) -> Any:
    """Results in the named tuple that NumPy's function gives."""
    return _sample(function)._make(results)


implements(np.linalg.svdvals)(lambda x: apply(SVDVALS, x, hermitian=False))
implements(np.linalg.eigh)(lambda a, UPLO="L": named(np.linalg.eigh, apply(EIGH, a, UPLO=UPLO)))


@implements(np.linalg.qr)
def _qr_call(a: Any, mode: str = "reduced") -> Any:
    if mode in ("reduced", "complete"):
        return named(np.linalg.qr, apply(QR, a, mode=mode))
    return apply(QR_R, a) if mode == "r" else NotImplemented


@implements(np.linalg.svd)
def _svd_call(
    a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    if not compute_uv:
        return apply(SVDVALS, a, hermitian=hermitian)
    return named(np.linalg.svd, apply(SVD, a, full_matrices=full_matrices, hermitian=hermitian))


def complex_eig(a: Any) -> Any:
    return named(np.linalg.eig, apply(EIG, a))


def complex_eigvals(a: Any) -> Any:
    return apply(EIGVALS, a)


def _as_numpy_gives(a: Any, eigenvalues: Any, *vectors: Any) -> list[Any]:
    """NumPy may give real results for a real matrix, if all of its eigenvalues are real."""
    results = [eigenvalues, *vectors]
    if is_complex(_sample(np.linalg.eigvals)) or is_complex(a):
        return results
    if type(eigenvalues._value) is Traced:  # a trace cannot look, so the devices decide
        return [apply(REAL_IF_ALL_ARE, x, eigenvalues) for x in results]
    return results if any(fetch(eigenvalues.imag.any()._value)) else [x.real for x in results]


implements(np.linalg.eig)(lambda a: named(np.linalg.eig, _as_numpy_gives(a, *complex_eig(a))))
implements(np.linalg.eigvals)(lambda a: _as_numpy_gives(a, complex_eigvals(a))[0])

implements(np.linalg.slogdet)(lambda a: named(np.linalg.slogdet, apply(SLOGDET, a)))
implements(np.linalg.lstsq)(lambda a, b, rcond=None: apply(LSTSQ, a, b, rcond=rcond))


@composed(np.linalg.tensorinv)
def _tensorinv(a: Any, ind: int = 2) -> Any:
    if ind <= 0:
        return NotImplemented
    inverse = np.linalg.inv(reshaped(a, lambda shape: (math.prod(shape[ind:]), -1)))
    return inverse.reshape(per_rank(shape[ind:] + shape[:ind] for shape in shapes_of(a)))


@composed(np.linalg.tensorsolve)
def _tensorsolve(a: Any, b: Any, axes: Any = None) -> Any:
    a, b = operand(a), operand(b)
    a = a if axes is None else np.moveaxis(a, axes, range(-len(axes), 0))
    square = reshaped(a, lambda shape: (math.prod(shape[: b.ndim]), math.prod(shape[b.ndim :])))
    shape = per_rank(mine[b.ndim :] for mine, _ in shapes_by_device(a, b))
    return np.linalg.solve(square, b.ravel()).reshape(shape)


@implements(np.linalg.matrix_norm)
def _matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    return np.linalg.norm(x, ord, (-2, -1), keepdims)
