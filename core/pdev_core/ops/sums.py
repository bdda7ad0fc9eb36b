"""How a plan sums an array.

NumPy restarts its loop for each row, which for short rows costs up to ten times the additions. The
same sum as a product with a vector of ones takes BLAS one pass.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from pdev_core.base.arrays import Array, Shape
from pdev_core.model.op import Shortcut

_LEAST_SIZE = 8192
_LONGEST_ROW = 1024  # NumPy adds along a row in pairs, which in longer ones rounds much less
_MOST_ROWS = 1 << 20  # bounds the vector of ones


def sum_as_product(x: Array, axes: Sequence[int], is_mean: bool = False) -> Shortcut | None:
    """For the first or the last axes of a large real array, and a result of the same dtype."""
    axes, count = tuple(sorted(axes)), math.prod(x.shape[axis] for axis in axes)
    if x.dtype.char not in "fd" or x.size < _LEAST_SIZE or not 1 < count < x.size:
        return None
    if axes == tuple(range(len(axes))) and count <= _MOST_ROWS:
        matrix = count, x.size // count
    elif axes == tuple(range(x.ndim - len(axes), x.ndim)) and count <= _LONGEST_ROW:
        matrix = x.size // count, count
    else:
        return None
    attrs = {"matrix": matrix, "axes": axes, "is_mean": is_mean}
    return Shortcut(_sum, attrs, (np.ones(count, x.dtype),))


def _sum(
    ones: Array, x: Array, *, out: Array, matrix: Shape, axes: tuple[int, ...], is_mean: bool
) -> None:
    if not x.flags.c_contiguous:
        out[...] = np.add.reduce(x, axes).reshape(out.shape)
    elif axes[0] == 0:
        np.matmul(ones, x.reshape(matrix), out.reshape(-1))
    else:
        np.matmul(x.reshape(matrix), ones, out.reshape(-1))
    if is_mean:
        out /= len(ones)
