"""Recipes of elementwise functions, and of those that make arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from pdev_core.base.trees import find
from pdev_core.eager.aliasing.views import derive
from pdev_core.eager.aliasing.writes import overwrite
from pdev_core.eager.conversion import asarray
from pdev_core.eager.global_array import ON_DEVICES
from pdev_core.eager.placement import apply
from pdev_core.eager.shapes import shapes_of
from pdev_core.eager.tensor import Tensor
from pdev_core.model.attributes import per_rank
from pdev_core.model.values import Traced
from pdev_core.numpy_api.functions import composed, implements
from pdev_core.numpy_api.outputs import deliver_as
from pdev_core.ops import fallback
from pdev_core.ops.composing import is_complex, may_be_complex, operand
from pdev_core.ops.creation import arange, empty, eye, full, ones, zeros
from pdev_core.ops.elementwise import CLIP, IMAG, IMAG_OF_REAL, NAN_TO_NUM


@implements(np.eye)
def _numpy_eye(
    N: Any, M: Any = None, k: int = 0, dtype: Any = None, order: str = "C", **where: Any
) -> Any:
    matrix = eye(N, M, k, dtype, **where)
    return matrix if order == "C" else matrix.copy(order)


@implements(np.asarray, np.asanyarray)
def _numpy_asarray(a: Any, dtype: Any = None, order: Any = None, **options: Any) -> Tensor:
    tensor = asarray(a, dtype, **options)
    return tensor if order is None else tensor.copy(order)


for _maker in (zeros, empty, ones, full, arange):
    implements(getattr(np, _maker.__name__))(_maker)


@implements(np.imag)
def _imag(val: Tensor) -> Any:
    return derive(IMAG if may_be_complex(val) else IMAG_OF_REAL, val)


@implements(np.clip, takes_out=True)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, **kwargs: Any) -> Any:
    inputs = a, kwargs.pop("min", a_min), kwargs.pop("max", a_max)
    where = kwargs.pop("where", True)
    clipped = apply(CLIP, *inputs, **kwargs)
    if where is True:
        if isinstance(out, (*ON_DEVICES, np.ndarray)):  # Like a ufunc, it broadcasts to `out`.
            clipped = np.broadcast_to(clipped, per_rank(shapes_of(out)))
        return clipped if out is None else deliver_as(np.clip, inputs, kwargs, out, clipped)
    if out is None:
        return np.where(where, clipped, np.zeros_like(clipped))
    np.copyto(out, clipped, kwargs.get("casting", "same_kind"), where)
    return out


@implements(np.nan_to_num)
def _nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    if find((nan, posinf, neginf), ON_DEVICES):  # as attributes, a tape would not see them
        return NotImplemented
    result = apply(NAN_TO_NUM, x, nan=nan, posinf=posinf, neginf=neginf)
    return result if copy else overwrite(x, result)


@composed(np.real_if_close)
def _real_if_close(a: Any, tol: float = 100) -> Any:
    if not is_complex(a):
        return a
    if type(a._value) is Traced:
        return NotImplemented
    return a if is_complex(fallback.call(np.real_if_close, (a, tol), {})) else a.real


def _weak_or_operand(x: Any) -> Any:
    return x if type(x) in (int, float, complex) else operand(x)


@composed(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    conditions = list(map(operand, condlist))
    *choices, result = map(_weak_or_operand, [*choicelist, default])
    if not 0 < len(conditions) == len(choices) or any(c.dtype != bool for c in conditions):
        return NotImplemented
    dtype = np.result_type(*choices, result)
    result = operand(result).astype(dtype, copy=False)
    for condition, choice in zip(conditions[::-1], choices[::-1]):
        result = np.where(condition, choice, result)
    return result


@composed(np.polyval)
def _polyval(p: Any, x: Any) -> Any:
    if isinstance(x, np.poly1d):  # NumPy composes the two polynomials.
        return NotImplemented
    p, x = operand(p), operand(x)
    if not p.ndim or not p.shape[0]:
        return NotImplemented
    result = np.zeros_like(x)
    for coefficient in p:
        result = result * x + coefficient
    return result


@composed(np.linspace)
def _linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    start, stop = _weak_or_operand(start), _weak_or_operand(stop)
    if isinstance(num, ON_DEVICES) or num < 2 or np.dtype(dtype).kind not in "fc":
        return NotImplemented
    inexact = np.result_type(start, stop, 1.0)
    start, stop = np.broadcast_arrays(*[operand(x).astype(inexact) for x in (start, stop)])
    step = (stop - start) / (num - bool(endpoint))
    counts = np.arange(num - bool(endpoint), dtype=inexact, like=step)
    points = start + counts.reshape(-1, *[1] * step.ndim) * step
    points = np.concatenate([points, stop[None]]) if endpoint else points
    points = np.moveaxis(points, 0, axis).astype(dtype or inexact, copy=False)
    return (points, step) if retstep else points


@composed(np.logspace)
def _logspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True, base: Any = 10.0) -> Any:
    if np.ndim(base):
        return NotImplemented
    return np.power(base, np.linspace(start, stop, num, endpoint))
