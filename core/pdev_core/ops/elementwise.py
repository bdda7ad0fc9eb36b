"""Elementwise functions that are not ufuncs."""

import math
from typing import Any

import numpy as np

from pdev_core.base.arrays import Array
from pdev_core.eager.placement import apply
from pdev_core.model import forms, rules
from pdev_core.model.gradients import unchanged
from pdev_core.model.op import Op, define
from pdev_core.ops.composing import is_complex, nonzero
from pdev_core.ops.declaring import numpy_op

numpy_op(
    np.where,
    forms.ELEMENTWISE,
    inputs=3,
    parameters="condition x y",
    scalar=False,
    gradient=(
        None,
        lambda g, _r, condition, *_: np.where(condition, g, 0),
        lambda g, _r, condition, *_: np.where(condition, 0, g),
    ),
)
numpy_op(np.round, forms.ELEMENTWISE, aliases=[np.around], gradient=(None,))
numpy_op(np.real, forms.SAME_AXES, shares="always", gradient=(unchanged,))
IMAG = numpy_op(np.imag, forms.SAME_AXES, shares="maybe", gradient=(lambda g, *_: g * -1j,))
IMAG_OF_REAL = define(
    "imag_of_real", np.imag, IMAG.form, gradient=IMAG.gradient, shares="read-only"
)


def _clip_low(g: Any, r: Any, x: Any, _low: Any, high: Any, **_: Any) -> Any:
    return np.where(r != x if high is None else (r != x) & (r != high), g, 0)


CLIP = numpy_op(
    np.clip,
    forms.ELEMENTWISE,
    inputs=3,
    gradient=(
        lambda g, r, x, *_, **attrs: np.where(r == x, g, 0),
        _clip_low,
        lambda g, r, x, _low, high, **_: np.where((r != x) & (r == high), g, 0),
    ),
)


def _where_finite(g: Any, _r: Any, x: Any, **_: Any) -> Any:
    if not is_complex(x):
        return np.where(np.isfinite(x), g, 0)
    return _where_finite(g.real, _r, x.real) + 1j * _where_finite(g.imag, _r, x.imag)


NAN_TO_NUM = define("nan_to_num", np.nan_to_num, forms.ELEMENTWISE, gradient=(_where_finite,))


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


_I0_DERIVATIVE: Op = define("i0_derivative", _i0_derivative, forms.ELEMENTWISE, gradient=(_i0,))
numpy_op(np.i0, forms.ELEMENTWISE, gradient=(_i0,), scalar=False)
numpy_op(np.sinc, forms.ELEMENTWISE, gradient=(_sinc,))
numpy_op(np.angle, forms.ELEMENTWISE, gradient=(_angle,))
for _function in (np.fix, np.iscomplex, np.isreal, np.isneginf, np.isposinf):
    numpy_op(_function, forms.ELEMENTWISE, gradient=(None,))
numpy_op(np.isclose, forms.ELEMENTWISE, inputs=2, gradient=(None, None))
for _comparison in (np.allclose, np.array_equal, np.array_equiv):
    numpy_op(_comparison, forms.OPAQUE, rules.miniature, inputs=2, gradient=(None, None))
_AMONG = forms.subscripts(lambda _, others, **__: f"...,{'_' * others}->...")
numpy_op(np.isin, _AMONG, rules.miniature, inputs=2, gradient=(None, None))
