"""The ufuncs' ops. In each rule `x` and `y` are the inputs, and `r` the result."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from pdev_core.base.arrays import Array
from pdev_core.eager.placement import apply
from pdev_core.eager.tensor import Tensor
from pdev_core.model import forms, primitives, rules
from pdev_core.model.gradients import Joint, unchanged
from pdev_core.model.op import Op, define
from pdev_core.ops import special
from pdev_core.ops.composing import conjugate, is_complex, nonzero, promoted
from pdev_core.ops.matmul import PRODUCTS, core_rule

_LN2, _LN10, _DEGREE = math.log(2), math.log(10), math.pi / 180


def _power_base(g: Any, _r: Any, x: Any, y: Any, **_: Any) -> Any:
    if isinstance(y, Tensor):
        y = promoted(y, g)
        return g * y * (x + ((x == 0) & (y == 0))) ** (y - 1)
    if y == 0:
        return np.zeros_like(g)
    return g * (y * (x if y == 2 else promoted(x, g) ** (y - 1)))


def _power_exponent(g: Any, r: Any, x: Any, _y: Any, **_: Any) -> Any:
    return g * r * np.log(nonzero(promoted(x, g)))


def _over_squares(g: Any, x: Any, y: Any) -> Any:
    """`g * x / (x**2 + y**2)`, with no square to overflow or vanish."""
    length = nonzero(np.hypot(promoted(x, g), promoted(y, g)))
    return g * (x / length / length)


def floored(log_sum: Any) -> Any:
    """A log of a sum without -inf, so that terms of -inf get no share of it, and not NaN."""
    return np.maximum(log_sum, np.finfo(log_sum.dtype).min)


def _sign(g: Any, r: Any, x: Any, **_: Any) -> Any:
    return 1j * (g * r).imag / nonzero(x) if is_complex(x) else None


def _to_winner(g: Array, result: Array, mine: Any, other: Any) -> Array:
    """`g` where `mine` is the result, and half of it where `other` is too."""
    wins = mine == result
    with np.errstate(invalid="ignore"):
        share = np.asarray(g * wins)  # several times faster than np.where
    if np.isnan(share).any():  # 0 * inf
        share = np.where(wins, g, 0)
    ties = wins & (other == result)
    return np.multiply(share, 0.5, out=share, where=ties) if ties.any() else share


_TO_WINNER: Op = define(
    "to_winner",
    _to_winner,
    forms.ELEMENTWISE,
    lambda g, *others: (g.shape, g.dtype),
    gradient=(lambda g, _r, _g, r, x, y: apply(_TO_WINNER, g, r, x, y), None, None, None),
)
_EXTREME = (
    lambda g, r, x, y, **_: apply(_TO_WINNER, g, r, x, y),
    lambda g, r, x, y, **_: apply(_TO_WINNER, g, r, y, x),
)


def _divmod(
    gs: Sequence[Any], results: Any, _inputs: Any, wanted: Sequence[bool], **_: Any
) -> list[Any]:
    return [gs[1], None if gs[1] is None or not wanted[1] else -gs[1] * results[0]]


def _negated(g: Any, *_: Any, **attrs: Any) -> Any:
    return -g


_POWER = (_power_base, _power_exponent)
_TO_RADIANS = (lambda g, *_, **attrs: g * _DEGREE,)
_TO_DEGREES = (lambda g, *_, **attrs: g / _DEGREE,)

_GRADIENTS: dict[str, Any] = {
    "add": (unchanged, unchanged),
    "subtract": (unchanged, _negated),
    "multiply": (lambda g, _r, _x, y, **_: g * y, lambda g, _r, x, _y, **_: g * x),
    "divide": (lambda g, _r, _x, y, **_: g / y, lambda g, r, _x, y, **_: -g * r / y),
    "positive": (unchanged,),
    "negative": (_negated,),
    "conjugate": (lambda g, *_, **attrs: conjugate(g),),
    "reciprocal": (lambda g, r, _x, **_: -g * r * r,),
    "remainder": (unchanged, lambda g, _r, x, y, **_: -g * (x // y)),
    "fmod": (unchanged, lambda g, r, x, y, **_: g * np.rint((r - x) / y)),
    "divmod": Joint(_divmod),
    "modf": Joint(lambda gs, _results, _inputs, wanted, **_: [gs[0]]),
    "frexp": Joint(lambda gs, results, _inputs, wanted, **_: [np.ldexp(gs[0], -results[1])]),
    "ldexp": (lambda g, _r, _x, y, **_: np.ldexp(g, y), None),
    "nextafter": (unchanged, None),
    # Powers and logarithms
    "power": _POWER,
    "float_power": _POWER,
    "square": (lambda g, _r, x, **_: g * (x + x),),
    "sqrt": (lambda g, r, _x, **_: g / (r + r),),
    "cbrt": (lambda g, r, _x, **_: g / (3 * r**2),),
    "exp": (lambda g, r, _x, **_: g * r,),
    "exp2": (lambda g, r, _x, **_: g * r * _LN2,),
    "expm1": (lambda g, _r, x, **_: g * np.exp(x),),
    "log": (lambda g, _r, x, **_: g / x,),
    "log2": (lambda g, _r, x, **_: g / (x * _LN2),),
    "log10": (lambda g, _r, x, **_: g / (x * _LN10),),
    "log1p": (lambda g, _r, x, **_: g / (1 + x),),
    "logaddexp": (
        lambda g, r, x, _y, **_: g * np.exp(x - floored(r)),
        lambda g, r, _x, y, **_: g * np.exp(y - floored(r)),
    ),
    "logaddexp2": (
        lambda g, r, x, _y, **_: g * np.exp2(x - floored(r)),
        lambda g, r, _x, y, **_: g * np.exp2(y - floored(r)),
    ),
    # Angles
    "sin": (lambda g, _r, x, **_: g * np.cos(x),),
    "cos": (lambda g, _r, x, **_: -g * np.sin(x),),
    "tan": (lambda g, r, _x, **_: g * (1 + r**2),),
    "arcsin": (lambda g, _r, x, **_: g / np.sqrt((1 - x) * (1 + x)),),
    "arccos": (lambda g, _r, x, **_: -g / np.sqrt((1 - x) * (1 + x)),),
    "arctan": (lambda g, _r, x, **_: g / (1 + x**2),),
    "arctan2": (
        lambda g, _r, x, y, **_: _over_squares(g, y, x),
        lambda g, _r, x, y, **_: -_over_squares(g, x, y),
    ),
    "hypot": (
        lambda g, r, x, _y, **_: g * (x / nonzero(r)),
        lambda g, r, _x, y, **_: g * (y / nonzero(r)),
    ),
    "sinh": (lambda g, _r, x, **_: g * np.cosh(x),),
    "cosh": (lambda g, _r, x, **_: g * np.sinh(x),),
    "tanh": (lambda g, r, _x, **_: g * (1 - r * r),),
    "arcsinh": (lambda g, r, _x, **_: g / np.cosh(r),),
    "arccosh": (lambda g, r, _x, **_: g / np.sinh(r),),
    "arctanh": (lambda g, _r, x, **_: g / ((1 - x) * (1 + x)),),
    "deg2rad": _TO_RADIANS,
    "radians": _TO_RADIANS,
    "rad2deg": _TO_DEGREES,
    "degrees": _TO_DEGREES,
    # Kinks
    "absolute": (lambda g, _r, x, **_: g * conjugate(np.sign(x)),),
    "fabs": (lambda g, _r, x, **_: g * np.sign(x),),
    "sign": (_sign,),
    "copysign": (lambda g, r, x, _y, **_: g * np.sign(x) * np.sign(r), None),
    "heaviside": (None, lambda g, _r, x, _y, **_: np.where(x == 0, g, 0)),
    "maximum": _EXTREME,
    "minimum": _EXTREME,
    "fmax": _EXTREME,
    "fmin": _EXTREME,
}

# Steps, and functions that give booleans or integers: their results are constants.
_FLAT = """
    bitwise_and bitwise_count bitwise_or bitwise_xor ceil equal floor floor_divide gcd greater
    greater_equal invert isfinite isinf isnan isnat lcm left_shift less less_equal logical_and
    logical_not logical_or logical_xor not_equal right_shift rint signbit spacing trunc
"""


def _properties(ufunc: np.ufunc) -> dict[str, Any]:
    is_elementwise = ufunc.signature is None
    return {
        "form": forms.ELEMENTWISE if is_elementwise else forms.OPAQUE,
        "rule": rules.broadcasting(ufunc) if is_elementwise else core_rule(ufunc),
        "results": (lambda _: ufunc.nout) if ufunc.nout > 1 else None,
    }


def _declare(ufunc: np.ufunc) -> Op:
    name = ufunc.__name__
    gradient = (None,) * ufunc.nin if name in _FLAT.split() else _GRADIENTS.get(name)
    return define(name, ufunc, gradient=gradient, **_properties(ufunc))


class _UfuncOps(dict[Any, Op]):
    def __missing__(self, ufunc: np.ufunc) -> Op:
        """The ufunc of another library."""
        gradient = special.gradient_of(ufunc)
        op = self[ufunc] = Op(ufunc.__name__, ufunc, gradient=gradient, **_properties(ufunc))
        return op


UFUNC_OPS = _UfuncOps({op.kernel: op for op in PRODUCTS})
for _ufunc in vars(np).values():
    if isinstance(_ufunc, np.ufunc) and _ufunc not in UFUNC_OPS:
        UFUNC_OPS[_ufunc] = _declare(_ufunc)
primitives.add, primitives.conjugate = UFUNC_OPS[np.add], UFUNC_OPS[np.conjugate]

# Unlike their ufuncs, the operators also compare what has nothing in common.
EQUALITY_OPS: dict[np.ufunc, Op] = {
    ufunc: define(f"operator.{kernel.__name__}", kernel, forms.ELEMENTWISE)
    for ufunc, kernel in [(np.equal, operator.eq), (np.not_equal, operator.ne)]
}
