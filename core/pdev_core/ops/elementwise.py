"""Elementwise functions that are not ufuncs."""

from typing import Any

import numpy as np

from pdev_core.ops import rules
from pdev_core.ops.functions import HANDLERS, implements, numpy_op
from pdev_core.placement import apply
from pdev_core.writes import overwrite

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
numpy_op(np.real, rules.view, shares="always", gradient=(rules.unchanged,))
numpy_op(np.imag, rules.view, shares="maybe", gradient=(lambda g, *_: g * -1j,))


def _clip_low(g: Any, r: Any, x: Any, _low: Any, high: Any, **_: Any) -> Any:
    return np.where(r != x if high is None else (r != x) & (r != high), g, 0)


numpy_op(
    np.clip,
    rules.broadcasting,
    inputs=3,
    gradient=(
        lambda g, r, x, *_, **attrs: np.where(r == x, g, 0),
        _clip_low,
        lambda g, r, x, _low, high, **_: np.where((r != x) & (r == high), g, 0),
    ),
)


def _where_finite(g: Any, _r: Any, x: Any, **_: Any) -> Any:
    if not np.iscomplexobj(x):
        return np.where(np.isfinite(x), g, 0)
    return _where_finite(g.real, _r, x.real) + 1j * _where_finite(g.imag, _r, x.imag)


_NAN_TO_NUM = numpy_op(np.nan_to_num, rules.broadcasting, gradient=(_where_finite,))
_clip_with_both_bounds = HANDLERS[np.clip]


@implements(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, **kwargs: Any) -> Any:
    low, high = kwargs.pop("min", a_min), kwargs.pop("max", a_max)
    return _clip_with_both_bounds(a, low, high, out, **kwargs)


@implements(np.nan_to_num)
def _nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    result = apply(_NAN_TO_NUM, x, nan=nan, posinf=posinf, neginf=neginf)
    return result if copy else overwrite(x, result)
