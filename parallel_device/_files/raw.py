"""An array that lies uncompressed in a file, as those of .npy and safetensors do."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from pdev_core.base.arrays import Array, DType, Shape, stand_in

_SLAB_BYTES = 16 << 20
Index = tuple[slice, ...]


class RawArray(NamedTuple):
    file: Any
    offset: int
    shape: Shape
    stored: DType
    is_fortran: bool = False
    is_bfloat16: bool = False  # It is the upper half of a float32, and stored as an integer.

    @property
    def dtype(self) -> DType:
        return np.dtype(np.float32) if self.is_bfloat16 else self.stored

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.stored.itemsize

    def read_into(self, index: Index, array: Array) -> None:
        """It reads whole rows of the file, a slab at a time, and in place where they are alike."""
        shape, index = self.shape or (1,), (*index, *[slice(None)] * (len(self.shape) - len(index)))
        if self.is_fortran:
            shape, index, array = shape[::-1], index[::-1], array.T
        first = range(shape[0])[index[0]].start if index else 0
        row_bytes = math.prod(shape[1:]) * self.stored.itemsize
        array, step = np.atleast_1d(array), max(_SLAB_BYTES // max(row_bytes, 1), 1)
        within = (slice(None), *index[1:])
        self.file.seek(self.offset + first * row_bytes)
        for start in range(0, len(array) if array.size else 0, step):
            rows = array[start : start + step]
            is_same = rows.shape[1:] == shape[1:] and rows.dtype == self.stored
            is_direct = is_same and rows.flags.c_contiguous
            buffer = rows if is_direct else np.empty((len(rows), *shape[1:]), self.stored)
            if self.file.readinto(buffer.reshape(-1).view(np.uint8)) != buffer.nbytes:
                raise EOFError("it is cut short")
            if self.is_bfloat16:
                rows[...] = (buffer[within].astype(np.uint32) << 16).view(np.float32)
            elif not is_direct:
                rows[...] = buffer[within]

    def __getitem__(self, index: Index) -> Array:  # type: ignore[override]
        array = np.empty(stand_in(self.shape, bool)[index].shape, self.dtype)
        self.read_into(index, array)
        return array
