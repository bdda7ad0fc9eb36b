"""The ufuncs that have core dimensions, of which NumPy's are all products."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from pdev_core.base.arrays import SMALL_PRODUCT, Array, suit_blas
from pdev_core.base.errors import GradientError
from pdev_core.model import forms, rules
from pdev_core.model.forms import Axes, Kind
from pdev_core.model.gradients import Rule
from pdev_core.model.op import Attrs, Op, Shortcut, define
from pdev_core.ops.composing import conjugate
from pdev_core.ops.shapes import flattened_to_matrix, transposed

_MOVE_CORE = {"axes", "axis", "keepdims"}  # With these options the core axes may not be the last.


def core_rule(ufunc: np.ufunc) -> rules.Rule:
    """The rule of a ufunc with core dimensions, read from a signature such as `(n),(n)->()`."""
    signature = ufunc.signature
    assert signature is not None
    takes, gives = (
        [re.findall(r"[\w?]+", core) for core in re.findall(r"\((.*?)\)", side)]
        for side in signature.split("->")
    )

    def rule(*inputs: Any, **attrs: Any) -> Any:
        named = {name for core in takes for name in core}
        if ufunc.nout > 1 or not named >= set(gives[0]) or any(map(str.isdigit, named)):
            return None
        if attrs:  # such as axis=
            return rules.miniature(ufunc)(*inputs, **attrs)
        dtype = rules.dtype_of(rules.probe(ufunc, *[rules.shrunk(x, 0) for x in inputs]))
        sizes: dict[str, int] = {}
        batches = []
        for x, core in zip(inputs, takes):
            if x.ndim < len(core):
                core = [name for name in core if not name.endswith("?")]
            batches.append(x.shape[: x.ndim - len(core)])
            for name, size in zip(core, x.shape[x.ndim - len(core) :]):
                if sizes.setdefault(name, size) != size:
                    raise ValueError(
                        f"{ufunc.__name__}: shapes {' and '.join(str(x.shape) for x in inputs)} "
                        f"have a mismatch in core dimension {name} of {signature}"
                    )
        core_shape = [sizes[name] for name in gives[0] if name in sizes]
        return (*np.broadcast_shapes(*batches), *core_shape), dtype

    return rule


def product_flops(a: Any, b: Any, **attrs: Any) -> float:
    """About this many, for a product that sums over `a`'s last axis."""
    inner = np.shape(a)[-1] if np.ndim(a) else 1
    shared_batch = min(math.prod(np.shape(a)[:-2]), math.prod(np.shape(b)[:-2]))
    return 2 * np.size(a) * np.size(b) / max(inner * shared_batch, 1)


def _stacked_product(a: Array, b: Array, *, out: Array) -> None:
    """NumPy would call BLAS for each matrix of `a`, and each call would rearrange `b` anew."""
    if a.flags.c_contiguous:
        a, out = a.reshape(-1, a.shape[-1]), out.reshape(-1, out.shape[-1])
    np.matmul(a, b, out)


def _matmul_shortcut(
    axes: Axes, result: Array, a: Array, b: Array, /, **attrs: Any
) -> Shortcut | None:
    if attrs or b.ndim != 2 or not suit_blas(result, a, b):
        return None
    if a.ndim > 2 and b.size:
        return Shortcut(_stacked_product)
    return Shortcut(np.ndarray.dot) if a.ndim == 2 and result.nbytes < SMALL_PRODUCT else None


def _plain_core(attrs: Attrs, refused: set[str] = _MOVE_CORE) -> None:
    if attrs.keys() & refused:
        raise GradientError(
            "a matrix product has no gradient with axes=. Move the axes with np.moveaxis first."
        )


def matmul_left(g: Any, _r: Any, _x: Any, y: Any, **attrs: Any) -> Any:
    _plain_core(attrs)
    if y.ndim == 1:
        return g[..., None] * y
    if _x.ndim == 1:
        return (y @ g[..., None])[..., 0]
    return g @ transposed(y)


def matmul_right(g: Any, _r: Any, x: Any, _y: Any, **attrs: Any) -> Any:
    _plain_core(attrs)
    x_rank, y_rank = x.ndim, _y.ndim
    if x_rank == 1:
        return g * x if y_rank == 1 else x[:, None] * g[..., None, :]
    if y_rank == 1:
        return (g[..., None, :] @ x)[..., 0, :]
    if y_rank == 2 < x_rank:  # one product, and not one for each matrix and then their sum
        x, g = flattened_to_matrix(x), flattened_to_matrix(g)
    return transposed(x) @ g


def _along_core(g: Any, x: Any, y: Any, attrs: Attrs) -> Any:
    """The gradient of `vecdot` for the input shaped like `x`, but for conjugates."""
    axis = attrs.get("axis", -1)
    _plain_core(attrs, {"axes"})
    g = np.squeeze(g, axis) if attrs.get("keepdims") else g
    product = g[..., None] * np.moveaxis(y, axis, -1)
    return np.moveaxis(product, -1, axis % x.ndim - x.ndim)


def _matvec_left(g: Any, _r: Any, _x: Any, y: Any, **attrs: Any) -> Any:
    _plain_core(attrs)
    return g[..., :, None] * y[..., None, :]


def _matvec_right(g: Any, _r: Any, x: Any, _y: Any, **attrs: Any) -> Any:
    _plain_core(attrs)
    return (g[..., None, :] @ x)[..., 0, :]


def _matmul_subscripts(left: int, right: int) -> str:
    rows, columns = "i" * (left > 1), "k" * (right > 1)
    return f"...{rows}j,...j{columns}->...{rows}{columns}"


def _product(ufunc: np.ufunc, text: Callable[..., str], *gradient: Rule, **properties: Any) -> Op:
    def subscripts(*ranks: int, **attrs: Any) -> str:
        return "->" if attrs.keys() & _MOVE_CORE else text(*ranks)

    form = forms.subscripts(subscripts, Kind.CONTRACTION)
    return define(ufunc.__name__, ufunc, form, core_rule(ufunc), gradient=gradient, **properties)


PRODUCTS = [
    _product(
        np.matmul,
        _matmul_subscripts,
        matmul_left,
        matmul_right,
        flops=product_flops,
        c_order="always",
        shortcut=_matmul_shortcut,
    ),
    _product(
        np.vecdot,
        lambda *_: "...j,...j->...",
        lambda g, _r, _x, y, **attrs: conjugate(_along_core(g, _x, y, attrs)),
        lambda g, _r, x, _y, **attrs: _along_core(g, _y, conjugate(x), attrs),
    ),
    _product(np.matvec, lambda *_: "...ij,...j->...i", _matvec_left, _matvec_right),
    _product(
        np.vecmat,
        lambda *_: "...j,...jk->...k",
        lambda g, _r, _x, y, **attrs: conjugate(_matvec_right(g, _r, transposed(y), _x, **attrs)),
        lambda g, _r, x, _y, **attrs: _matvec_left(conjugate(x), _r, _y, g, **attrs),
    ),
]
