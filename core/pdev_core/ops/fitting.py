"""Undo broadcasting and promotion, once, for every rule."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from pdev_core.base.arrays import SMALL_PRODUCT, Array, DType, Shape, broadcasts_to, suit_blas
from pdev_core.eager.placement import apply
from pdev_core.model import forms, primitives
from pdev_core.model.forms import Axes
from pdev_core.model.gradients import unchanged
from pdev_core.model.op import Shortcut, define


@functools.lru_cache(1024)
def _summed_axes(given: Shape, shape: Shape) -> tuple[int, ...]:
    extra = len(given) - len(shape)
    ones = [i for i, n in enumerate(shape, extra) if i >= 0 and n == 1 and given[i] != 1]
    return (*range(extra), *ones)


def _fit(g: Array, *, shape: Shape, dtype: DType | str) -> Array:
    if g.dtype.kind == "c" and np.dtype(dtype).kind != "c":
        g = g.real
    if axes := _summed_axes(g.shape, shape):
        g = np.add.reduce(g, axes, np.promote_types(g.dtype, np.float32), keepdims=True)
        g = g.reshape(g.shape[max(0, g.ndim - len(shape)) :])
    if g.shape != shape:
        g = np.broadcast_to(g, shape)
    return g.astype(dtype, copy=False)


def _sum_into(g: Array, *, out: Array, axes: tuple[int, ...], kept: Shape) -> None:
    np.add.reduce(g, axes, out=out.reshape(kept), keepdims=True)


def _fit_shortcut(_axes: Axes, result: Array, g: Array, /, **_: Any) -> Shortcut | None:
    if not suit_blas(result, g):
        return None
    if broadcasts_to(g.shape, result.shape):
        return Shortcut(np.broadcast_to, {"shape": result.shape}, is_view=True)
    if g.ndim == 2 and g.shape[1:] == result.shape and g.nbytes < SMALL_PRODUCT:
        return Shortcut(np.ndarray.dot, constants=(np.ones(len(g), g.dtype),))
    if broadcasts_to(result.shape, g.shape):
        kept = (1,) * (g.ndim - result.ndim) + result.shape
        axes = _summed_axes(g.shape, result.shape)
        return Shortcut(_sum_into, {"axes": axes, "kept": kept})
    return None


def _fit_like(g: Array, like: Array, wide: bool = False) -> Array:
    if like.dtype.kind not in "fc":  # the tape could not know that when it recorded the op
        return np.zeros(like.shape, g.dtype)
    return _fit(
        g, shape=like.shape, dtype="f4" if wide and like.dtype == np.float16 else like.dtype
    )


def _unless_integer(g: Any, _result: Any, _g: Any, like: Any, **_: Any) -> Any:
    return apply(FIT_LIKE, g, like, wide=True)


FIT = primitives.fit = define(
    "fit",
    _fit,
    forms.OPAQUE,
    lambda g, shape, dtype: (shape, dtype),
    gradient=(unchanged,),
    rule_reads_inputs=False,
    shortcut=_fit_shortcut,
    is_fusible=True,
)
FIT_LIKE = primitives.fit_like = define(
    "fit_like", _fit_like, forms.OPAQUE, gradient=(_unless_integer, None)
)
