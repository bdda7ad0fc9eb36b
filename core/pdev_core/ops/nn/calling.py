"""What these ops share: how they are called, and the precision that they work in.

The host, and a device whose shapes depend on data, run a kernel without its rule. So a kernel calls
its own rule, which is where the inputs are checked.
"""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from pdev_core.base.arrays import Array, DType, as_array, check_dtype
from pdev_core.base.trees import find
from pdev_core.eager.placement import apply
from pdev_core.eager.tensor import Tensor
from pdev_core.fusion.lazy import Lazy
from pdev_core.model.op import Op
from pdev_core.model.rules import Outline
from pdev_core.model.scalars import SCALARS
from pdev_core.runtime.worker import here

_SINGLE, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)


def call(op: Op, /, *inputs: Any, **attrs: Any) -> Any:
    """Run an op. Inside a user's function on a worker, plain arrays give plain arrays."""
    if here.member is None or find(inputs, Tensor):
        return apply(op, *inputs, **attrs)
    if here.plugin and here.plugin.holds_native(inputs):
        return here.plugin.call(op.name, op.kernel, inputs, attrs)
    result = op.kernel(*[x if type(x) in SCALARS else as_array(x) for x in inputs], **attrs)
    return result[()] if type(result) is np.ndarray and not result.ndim else result


def real_dtype(x: Any) -> DType:
    dtype = x.dtype if hasattr(x, "dtype") else np.asarray(x).dtype
    if dtype.kind not in "biuf":
        raise TypeError(f"this op takes real numbers, not {dtype}")
    return check_dtype(dtype)


def float_dtype(x: Any) -> DType:
    """That of a result: floats keep theirs, and integers give float64."""
    dtype = real_dtype(x)
    return dtype if dtype.kind == "f" else _DOUBLE


def working(dtype: DType) -> DType:
    """The dtype to compute in. Sums and squares would overflow float16, and BLAS lacks it."""
    return _SINGLE if dtype.itemsize < 4 else dtype


def floats_like(x: Any, /, *others: Any, **attrs: Any) -> Outline:
    """The rule of an op whose result has its first input's shape."""
    return np.shape(x), float_dtype(x)


def masked(g: Array, keep: Any) -> Any:
    """`np.where(keep, g, 0)`, several times faster. As floats, an infinite `g` times 0 is NaN."""
    if g.itemsize > 8 or isinstance(g, Lazy):
        return np.where(keep, g, 0)
    return np.multiply(g.view(f"i{g.itemsize}"), keep).view(g.dtype)


def as_axis(axis: Any) -> Any:
    """An `axis` argument as an op's attribute."""
    if isinstance(axis, (tuple, list)):
        return tuple(map(operator.index, axis))
    return None if axis is None else operator.index(axis)


def axes_of(x: Any, axis: Any) -> tuple[int, ...]:
    rank = np.ndim(x)
    if axis is None:
        return tuple(range(rank))
    return normalize_axis_tuple(axis, rank)
