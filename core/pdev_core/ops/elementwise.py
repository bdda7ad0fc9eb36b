"""Elementwise functions that are not ufuncs."""

import math
from typing import Any

import numpy as np

from pdev_core.base.arrays import Array
from pdev_core.base.trees import find
from pdev_core.eager.aliasing.views import derive
from pdev_core.eager.aliasing.writes import overwrite
from pdev_core.eager.placement import apply
from pdev_core.eager.tensor import Tensor
from pdev_core.model import rules
from pdev_core.model.gradients import unchanged
from pdev_core.model.op import Op, define
from pdev_core.model.values import Traced
from pdev_core.numpy_api.functions import implements, numpy_op
from pdev_core.numpy_api.outputs import deliver_as
from pdev_core.ops import fallback
from pdev_core.ops.composing import composed, is_complex, may_be_complex, nonzero, operand

numpy_op(
    np.where,
    rules.broadcasting,
    inputs=3,
    parameters="condition x y",
    scalar=False,
    gradient=(
        None,
        lambda g, _r, condition, *_: np.where(condition, g, 0),
        lambda g, _r, condition, *_: np.where(condition, 0, g),
    ),
)
numpy_op(np.round, rules.broadcasting, aliases=[np.around], gradient=(None,))
numpy_op(np.real, rules.view, shares="always", gradient=(unchanged,))
_IMAG = numpy_op(np.imag, rules.view, shares="maybe", gradient=(lambda g, *_: g * -1j,))
_IMAG_OF_REAL = define(
    "imag_of_real", np.imag, _IMAG.rule, gradient=_IMAG.gradient, shares="read-only"
)


@implements(np.imag)
def _imag(val: Tensor) -> Any:
    return derive(_IMAG if may_be_complex(val) else _IMAG_OF_REAL, val)


def _clip_low(g: Any, r: Any, x: Any, _low: Any, high: Any, **_: Any) -> Any:
    return np.where(r != x if high is None else (r != x) & (r != high), g, 0)


_CLIP = numpy_op(
    np.clip,
    rules.broadcasting,
    inputs=3,
    gradient=(
        lambda g, r, x, *_, **attrs: np.where(r == x, g, 0),
        _clip_low,
        lambda g, r, x, _low, high, **_: np.where((r != x) & (r == high), g, 0),
    ),
)


@implements(np.clip, takes_out=True)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, **kwargs: Any) -> Any:
    inputs = a, kwargs.pop("min", a_min), kwargs.pop("max", a_max)
    where = kwargs.pop("where", True)
    clipped = apply(_CLIP, *inputs, **kwargs)
    if where is True:
        return clipped if out is None else deliver_as(np.clip, inputs, kwargs, out, clipped)
    if out is None:
        return np.where(where, clipped, np.zeros_like(clipped))
    np.copyto(out, clipped, kwargs.get("casting", "same_kind"), where)
    return out


def _where_finite(g: Any, _r: Any, x: Any, **_: Any) -> Any:
    if not is_complex(x):
        return np.where(np.isfinite(x), g, 0)
    return _where_finite(g.real, _r, x.real) + 1j * _where_finite(g.imag, _r, x.imag)


_NAN_TO_NUM = numpy_op(np.nan_to_num, rules.broadcasting, gradient=(_where_finite,))


@implements(np.nan_to_num)
def _nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    if find((nan, posinf, neginf), Tensor):  # as attributes, a tape would not see them
        return NotImplemented
    result = apply(_NAN_TO_NUM, x, nan=nan, posinf=posinf, neginf=neginf)
    return result if copy else overwrite(x, result)


def _sinc(g: Any, r: Any, x: Any) -> Any:
    # Near 0 the closed form cancels, and the series has converged.
    is_small = abs(x) < np.finfo(x.dtype).eps ** 0.125 / 2
    t = np.where(is_small, x, 0) * math.pi
    series = math.pi * t * (t**2 * (1 / 30 - t**2 * (1 / 840 - t**2 / 45360)) - 1 / 3)
    return g * np.where(is_small, series, (np.cos(math.pi * x) - r) / np.where(is_small, 1, x))


def _i0_derivative(x: Array, *, order: int) -> Array:
    """I0 is the mean of exp(x cos t). These nodes give all digits up to where it overflows."""
    nodes = np.cos((np.arange(128) + 0.5) * math.pi / 128)
    return np.asarray(sum(c**order / 128 * np.exp(c * x) for c in nodes), x.dtype)


def _i0(g: Any, _r: Any, x: Any, order: int = 0) -> Any:
    return g * apply(_I0_DERIVATIVE, x, order=order + 1)


def _angle(g: Any, _r: Any, z: Any, deg: bool = False) -> Any:
    return g * (-180j / math.pi if deg else -1j) * (z != 0) / nonzero(z)


_I0_DERIVATIVE: Op = define(
    "i0_derivative", _i0_derivative, rules.broadcasting(_i0_derivative), gradient=(_i0,)
)
numpy_op(np.i0, rules.broadcasting, gradient=(_i0,), scalar=False)
numpy_op(np.sinc, rules.broadcasting, gradient=(_sinc,))
numpy_op(np.angle, rules.broadcasting, gradient=(_angle,))
for _function in (np.fix, np.iscomplex, np.isreal, np.isneginf, np.isposinf):
    numpy_op(_function, rules.broadcasting, gradient=(None,))
numpy_op(np.isclose, rules.broadcasting, inputs=2, gradient=(None, None))
for _comparison in (np.allclose, np.array_equal, np.array_equiv, np.isin):
    numpy_op(_comparison, rules.miniature, inputs=2, gradient=(None, None))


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
    if isinstance(num, Tensor) or num < 2 or np.dtype(dtype).kind not in "fc":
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
