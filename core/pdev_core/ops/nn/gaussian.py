"""The normal distribution's density and tail. NumPy has no `erf`."""

import math
from collections.abc import Sequence

import numpy as np

from pdev_core.base.arrays import Array

FAR = 40.0  # beyond this, both the density and the tail are 0 in float64
DENSITY_AT_0 = 1 / math.sqrt(2 * math.pi)

# The tail beyond a is exp(-a**2 / 2) * P(a) / Q(a). These are the coefficients of P and Q, highest
# first, from a minimax fit on 0 <= a <= FAR in 60-digit arithmetic. All are positive, so no term
# cancels another.
_SINGLE = (  # relative error 3e-8
    (0.004936856395630592, 0.04600130204735458, 0.19887104854283497, 0.4589064060897395, 0.5),
    (
        0.012374845692672911, 0.11530981001494106, 0.5108131962313321, 1.2666598555843172,
        1.7156982807282048, 1.0,
    ),
)  # fmt: skip
_DOUBLE = (  # relative error 2e-16 * (1 + a**2 / 2), which is how that of the exponential grows
    (
        6.303327954801801e-06, 0.00015142470340142247, 0.0017571499888584256, 0.012697162420226683,
        0.06211648191616811, 0.2104528390356212, 0.4841984679035325, 0.6995434113151898, 0.5,
    ),
    (
        1.5800100072139375e-05, 0.00037956544359881567, 0.004420321904771309, 0.032206633432034136,
        0.16007580555531706, 0.5585958905593424, 1.3607436120609901, 2.221326483173266,
        2.1969713834332687, 1.0,
    ),
)  # fmt: skip


def _polynomial(coefficients: Sequence[float], a: Array) -> Array:
    """`np.polyval`, in place."""
    total = a * coefficients[0]
    for coefficient in coefficients[1:-1]:
        total += coefficient
        total *= a
    total += coefficients[-1]
    return total


def tail_and_bell(a: Array) -> tuple[Array, Array]:
    """The probability beyond `a`, and `exp(-a**2 / 2)`, of a vector between 0 and FAR."""
    above, below = _SINGLE if a.dtype == np.float32 else _DOUBLE
    tail = _polynomial(above, a)
    tail /= _polynomial(below, a)
    bell = a * a
    bell *= -0.5
    np.exp(bell, out=bell)
    tail *= bell
    return tail, bell
