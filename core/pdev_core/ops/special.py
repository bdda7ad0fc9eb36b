"""The gradients of SciPy's special functions. They go by name, so that SciPy is never imported."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np

from pdev_core.ops.composing import missing, promoted

_ERF, _NORMAL = 2 / math.sqrt(math.pi), 1 / math.sqrt(2 * math.pi)


def gradient_of(ufunc: np.ufunc) -> Any:
    """The gradient of a ufunc that is not NumPy's, or None if it is not one that we know."""
    special, name = sys.modules.get("scipy.special"), ufunc.__name__
    # Hurwitz's zeta is a private ufunc behind the public function.
    if special is None or not (getattr(special, name, None) is ufunc or name == "_zeta"):
        return None
    return _gradients(special).get(name)


def _rule(slope: Any) -> Any:
    """The rule of an input, from `slope(result, *inputs)`."""
    return lambda g, r, *inputs, **_: g * slope(r, *[promoted(x, g) for x in inputs])


def _of_last(name: str, parameters: int, slope: Any) -> Any:
    """For a function whose slope is known only in its last argument."""
    return (*[missing(f"a parameter of scipy.special.{name}")] * parameters, _rule(slope))


def _gradients(s: Any) -> dict[str, Any]:
    of_one = {
        "erf": lambda r, x: _ERF * np.exp(-(x**2)),
        "erfc": lambda r, x: -_ERF * np.exp(-(x**2)),
        "erfcx": lambda r, x: 2 * x * r - _ERF,
        "erfi": lambda r, x: _ERF * np.exp(x**2),
        "erfinv": lambda r, x: np.exp(r**2) / _ERF,
        "erfcinv": lambda r, x: -np.exp(r**2) / _ERF,
        "dawsn": lambda r, x: 1 - 2 * x * r,
        "ndtr": lambda r, x: _NORMAL * np.exp(-(x**2) / 2),
        "log_ndtr": lambda r, x: _NORMAL * np.exp(-(x**2) / 2 - r),
        "ndtri": lambda r, x: np.exp(r**2 / 2) / _NORMAL,
        "expit": lambda r, x: r * s.expit(-x),
        "log_expit": lambda r, x: s.expit(-x),
        "logit": lambda r, x: 1 / (x * (1 - x)),
        "entr": lambda r, x: -1 - np.log(x),
        "gamma": lambda r, x: r * s.psi(x),
        "gammaln": lambda r, x: s.psi(x),
        "loggamma": lambda r, x: s.psi(x),
        "rgamma": lambda r, x: -r * s.psi(x),
        "psi": lambda r, x: s.zeta(2.0, x),
        "expi": lambda r, x: np.exp(x) / x,
        "exp1": lambda r, x: -np.exp(-x) / x,
        "expm1": lambda r, x: np.exp(x),
        "log1p": lambda r, x: 1 / (1 + x),
        "exp2": lambda r, x: r * math.log(2),
        "exp10": lambda r, x: r * math.log(10),
        "cbrt": lambda r, x: 1 / (3 * r**2),
        "j0": lambda r, x: -s.j1(x),
        "j1": lambda r, x: (s.j0(x) - s.jv(2.0, x)) / 2,
        "y0": lambda r, x: -s.y1(x),
        "y1": lambda r, x: s.y0(x) - r / x,
        "i0": lambda r, x: s.i1(x),
        "i1": lambda r, x: (s.i0(x) + s.iv(2.0, x)) / 2,
        "i0e": lambda r, x: s.i1e(x) - np.sign(x) * r,
        "i1e": lambda r, x: (s.i0e(x) + s.ive(2.0, x)) / 2 - np.sign(x) * r,
        "k0": lambda r, x: -s.k1(x),
        "k1": lambda r, x: -s.k0(x) - r / x,
    }

    def gamma_density(r: Any, a: Any, x: Any) -> Any:
        return np.exp(s.xlogy(a - 1, x) - x - s.gammaln(a))

    def beta_density(r: Any, a: Any, b: Any, x: Any) -> Any:
        return np.exp(s.xlogy(a - 1, x) + s.xlog1py(b - 1, -x) - s.betaln(a, b))

    of_second = {
        "_zeta": lambda r, n, q: -n * s.zeta(n + 1, q),
        "gammainc": gamma_density,
        "gammaincc": lambda r, a, x: -gamma_density(r, a, x),
        "jv": lambda r, v, x: (s.jv(v - 1, x) - s.jv(v + 1, x)) / 2,
        "yv": lambda r, v, x: (s.yv(v - 1, x) - s.yv(v + 1, x)) / 2,
        "yn": lambda r, v, x: (s.yv(v - 1, x) - s.yv(v + 1, x)) / 2,
        "iv": lambda r, v, x: (s.iv(v - 1, x) + s.iv(v + 1, x)) / 2,
        "kv": lambda r, v, x: -(s.kv(v - 1, x) + s.kv(v + 1, x)) / 2,
        "ive": lambda r, v, x: (s.ive(v - 1, x) + s.ive(v + 1, x)) / 2 - np.copysign(1, x) * r,
    }
    of_two = {
        "betaln": (
            lambda r, a, b: s.psi(a) - s.psi(a + b),
            lambda r, a, b: s.psi(b) - s.psi(a + b),
        ),
        "beta": (
            lambda r, a, b: r * (s.psi(a) - s.psi(a + b)),
            lambda r, a, b: r * (s.psi(b) - s.psi(a + b)),
        ),
        "xlogy": (lambda r, x, y: np.log(y), lambda r, x, y: _ratio(x, y)),
        "xlog1py": (lambda r, x, y: np.log1p(y), lambda r, x, y: _ratio(x, 1 + y)),
        "rel_entr": (lambda r, x, y: np.log(x / y) + 1, lambda r, x, y: -_ratio(x, y)),
        "kl_div": (lambda r, x, y: np.log(x / y), lambda r, x, y: 1 - _ratio(x, y)),
    }
    return {
        **{name: (_rule(slope),) for name, slope in of_one.items()},
        **{name: _of_last(name, 1, slope) for name, slope in of_second.items()},
        **{name: tuple(map(_rule, slopes)) for name, slopes in of_two.items()},
        "betainc": _of_last("betainc", 2, beta_density),
        "gammasgn": (None,),
    }


def _ratio(x: Any, y: Any) -> Any:
    """`x / y`, and 0 for 0 / 0, since these functions are 0 wherever `x` is."""
    return x / (y + ((x == 0) & (y == 0)))
