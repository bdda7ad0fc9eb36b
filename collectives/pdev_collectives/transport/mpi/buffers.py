"""Arrays as MPI moves them: a small one inside a pickled message, and a large one as bare bytes."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from pdev_collectives.transport.link import is_small
from pdev_core.base.arrays import Array, Shape, decode, encode
from pdev_core.runtime.system.heap import heap

_RECYCLED_BYTES = 1 << 20


class Large(NamedTuple):
    """Stands in a message for an array that follows it."""

    shape: Shape
    dtype: str


def bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def empty(shape: Shape, dtype: Any) -> Array:
    """Large arrays come from the heap, since fresh pages cost more than filling them."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    if nbytes < _RECYCLED_BYTES:
        return np.empty(shape, dtype)
    return heap.allocate(nbytes).array(shape, dtype)


def enclose(array: Array | None) -> Any:
    """An array as a message has it."""
    if array is None:
        return None
    return encode(array) if is_small(array) else Large(array.shape, array.dtype.str)


def open_enclosed(enclosed: Any) -> Any:
    """The array, or for a large one the place where it will arrive."""
    if type(enclosed) is Large:
        return empty(*enclosed)
    return None if enclosed is None else decode(enclosed)
