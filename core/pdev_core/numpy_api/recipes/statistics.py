"""Recipes of reductions, running results and searches."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from pdev_core.eager.placement import apply
from pdev_core.eager.shapes import with_static_sizes
from pdev_core.numpy_api.functions import composed, implements
from pdev_core.ops.composing import conjugate, operand
from pdev_core.ops.declaring import Function, positional_names
from pdev_core.ops.ordering import SEARCHSORTED
from pdev_core.ops.reductions import AVERAGE, WITH_WHERE


@composed(np.ptp)
def _ptp(a: Any, axis: Any = None, keepdims: bool = False) -> Any:
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


@implements(np.average)
def _average(
    a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    results = apply(AVERAGE, a, weights, axis=axis, keepdims=keepdims)
    return results if returned else results[0]


@composed(np.cov)
def _cov(m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: Any = None) -> Any:
    given = [operand(x) for x in (m, y) if x is not None]
    if any(x.ndim not in (1, 2) for x in given) or not (ddof is None or type(ddof) is int):
        return NotImplemented
    if y is not None and given[1].ndim == 2 and given[1].shape[0] == 1 and not rowvar:
        return NotImplemented  # NumPy takes such a `y` for one variable.
    x = np.concatenate([x[None] if x.ndim == 1 else x if rowvar else x.T for x in given])
    x = x.astype(np.result_type(x.dtype, float), copy=False)
    x = x - np.mean(x, 1, keepdims=True)
    count = np.sum(np.ones_like(x[:1], float)) - (int(not bias) if ddof is None else ddof)
    return np.squeeze(x @ conjugate(x.T) / np.maximum(count, 0))


@composed(np.corrcoef)
def _corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Any:
    cov = _cov(x, y, rowvar)
    if cov is NotImplemented or cov.dtype.kind == "c":
        return NotImplemented
    if not cov.ndim:
        return cov / cov
    scale = np.sqrt(np.diagonal(cov))
    return np.clip(cov / scale[:, None] / scale, -1, 1)


def _with_where(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    if "where" not in kwargs:
        return NotImplemented
    attrs = dict(zip(positional_names(function), args), **kwargs)
    x, mask, static = attrs.pop("a"), attrs.pop("where"), with_static_sizes(attrs)
    return NotImplemented if static is None else apply(WITH_WHERE[function], x, mask, **static)


for _reduction in WITH_WHERE:
    implements(_reduction)(functools.partial(_with_where, _reduction))


def _cumulative(function: Function, identity: int) -> Function:
    def recipe(
        x: Any, /, *, axis: Any = None, dtype: Any = None, include_initial: bool = False
    ) -> Any:
        if axis is None and x.ndim > 1:
            return NotImplemented
        result = function(x, axis, dtype)
        if not include_initial:
            return result
        widths = [(0, 0)] * result.ndim
        widths[axis or 0] = (1, 0)
        return np.pad(result, tuple(widths), constant_values=identity)

    return recipe


composed(np.cumulative_sum)(_cumulative(np.cumsum, 0))
composed(np.cumulative_prod)(_cumulative(np.cumprod, 1))


@composed(np.searchsorted)
def _searchsorted_call(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    return apply(SEARCHSORTED, a, v, sorter, side=side)
