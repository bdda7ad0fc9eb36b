"""Elementwise functions that are not ufuncs."""

from typing import Any

import numpy as np

from pdev_core.ops import rules
from pdev_core.ops.functions import HANDLERS, implements, numpy_op
from pdev_core.placement import apply
from pdev_core.writes import overwrite

numpy_op(np.where, rules.broadcasting, inputs=3, parameters="condition x y", scalar=False)
numpy_op(np.round, rules.broadcasting, aliases=[np.around])
numpy_op(np.real, rules.view, shares="always")
numpy_op(np.imag, rules.view, shares="maybe")
numpy_op(np.clip, rules.broadcasting, inputs=3)
_NAN_TO_NUM = numpy_op(np.nan_to_num, rules.broadcasting)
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
