"""The normal distribution's density and cumulative function. NumPy has no `erf`."""

import math

import numpy as np

from pdev_core.arrays import Array

FAR = 40.0  # beyond this, both the density and the tail are 0 in float64

# The tail beyond a >= 0 is exp(-a**2 / 2) * t * P(2 * t - 1), where t = 5 / (5 + a). These are
# P's coefficients, highest first, from a Chebyshev fit on 0 <= a <= FAR in 60-digit arithmetic.
_SINGLE = (  # within 9e-9
    -9.145830507562983e-05, -0.00017267982952622, 0.0005858835374716385, 0.004164613706994074,
    0.013828154893920773, 0.03300322107996635, 0.0627059749148525, 0.09906114242274341,
    0.1330765280447261, 0.15383861068873994,
)  # fmt: skip
_DOUBLE = (  # within 4e-18
    -4.412372171591377e-10, 1.5147404913905206e-09, 2.1247874879865943e-09, -1.3308014802505023e-08,
    -8.770472158384658e-09, 8.686248600209437e-08, 6.752637591289214e-08, -5.540529789371985e-07,
    -7.962549846283206e-07, 3.3363388893381767e-06, 9.952577736059616e-06, -1.1875173560424339e-05,
    -0.00010897981415466318, -0.00015957387478938276, 0.0005986753540318707, 0.0041590133594833194,
    0.013823727741280873, 0.03300407323410223, 0.06270663133425991, 0.09906112319399478,
    0.13307650057801135, 0.15383860995001258,
)  # fmt: skip

DENSITY_AT_0 = 1 / math.sqrt(2 * math.pi)


def cdf_and_bell(x: Array) -> tuple[Array, Array]:
    """The cumulative function, and `exp(-x**2 / 2)`, of a vector that lies within FAR of 0."""
    t = 5 / (5 + np.abs(x))
    u, bell = 2 * t - 1, np.exp(-0.5 * x * x)
    highest, *rest = _SINGLE if x.dtype == np.float32 else _DOUBLE
    tail = np.full_like(x, highest)
    for coefficient in rest:
        tail *= u
        tail += coefficient
    tail *= t
    tail *= bell
    return np.abs((x > 0) - tail), bell
