"""Reductions, and other functions along an axis."""

import math
from typing import Any

import numpy as np

from pdev_core.ops import rules
from pdev_core.ops.creation import full
from pdev_core.ops.functions import numpy_op
from pdev_core.values import PerDevice, per_rank


def restored(reduced: Any, axis: Any, keepdims: bool) -> Any:
    """A reduction's result or gradient, shaped to broadcast against its input."""
    return reduced if keepdims or axis is None or axis == 0 else np.expand_dims(reduced, axis)


def _one_in_count(x: Any, axis: Any, ddof: float = 0) -> Any:
    """1 / (n - ddof), where each result is reduced from n elements."""
    if x._value.spec.shapes is None:  # only the devices know, and a tape has kept the value
        count = np.sum(np.ones_like(x, float), axis, keepdims=True)
        return 1 / np.maximum(count - ddof, 1)
    axes = None if axis is None else axis if isinstance(axis, tuple) else (axis,)
    counts = [math.prod(s if axes is None else [s[i] for i in axes]) for s in x.shapes]
    share = per_rank([1 / (count - ddof) if count > ddof else math.nan for count in counts])
    return full((), share, x.dtype) if type(share) is PerDevice else share


def _sum(g: Any, *_: Any, axis: Any = None, keepdims: bool = False, **attrs: Any) -> Any:
    return restored(g, axis, keepdims)


def _mean(g: Any, _r: Any, _x: Any, axis: Any = None, keepdims: bool = False, **_: Any) -> Any:
    return restored(g, axis, keepdims) * _one_in_count(_x, axis)


def _extreme(g: Any, r: Any, x: Any, axis: Any = None, keepdims: bool = False, **_: Any) -> Any:
    """Elements that tie share equally. `initial` may beat them all."""
    wins = x == restored(r, axis, keepdims)
    ties = np.maximum(np.sum(wins, axis, np.promote_types(g.dtype, "f4"), keepdims=True), 1)
    return np.where(wins, restored(g, axis, keepdims) / ties, 0)


numpy_op(np.sum, rules.reducing, gradient=(_sum,))
numpy_op(np.prod, rules.reducing)
numpy_op(np.mean, rules.reducing, gradient=(_mean,))
numpy_op(np.var, rules.reducing)
numpy_op(np.std, rules.reducing)
numpy_op(np.max, rules.reducing, aliases=[np.amax], gradient=(_extreme,))
numpy_op(np.min, rules.reducing, aliases=[np.amin], gradient=(_extreme,))
numpy_op(np.argmax, rules.reducing)
numpy_op(np.argmin, rules.reducing)
numpy_op(np.any, rules.reducing)
numpy_op(np.all, rules.reducing)

numpy_op(np.cumsum, rules.along_axis)
numpy_op(np.cumprod, rules.along_axis)
numpy_op(np.sort, rules.along_axis)
numpy_op(np.argsort, rules.along_axis)
