"""An array that lies uncompressed in a file, as those of .npy and safetensors do."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from pdev_core.base.arrays import Array, DType, Shape

_SLAB_BYTES = 16 << 20
Index = tuple[slice, ...]


class RawArray(NamedTuple):
    file: IO[bytes]
    offset: int
    shape: Shape
    stored: DType
    is_fortran: bool = False
    is_bfloat16: bool = False  # It is the upper half of a float32, and stored as an integer.

    @property
    def dtype(self) -> DType:
        return np.dtype(np.float32) if self.is_bfloat16 else self.stored

    def _slabs(self, index: Index, array: Array) -> Iterator[tuple[int, Array, Any, Array]]:
        """Stretches of the file: where each is, a buffer for it, and which of it is which rows."""
        shape, index = self.shape or (1,), (*index, *[slice(None)] * (len(self.shape) - len(index)))
        if self.is_fortran:
            shape, index, array = shape[::-1], index[::-1], array.T
        first, row = range(shape[0])[(index or [slice(None)])[0]].start, math.prod(shape[1:])
        array, step = (
            np.atleast_1d(array),
            max(_SLAB_BYTES // max(row * self.stored.itemsize, 1), 1),
        )
        for start in range(0, len(array) if array.size else 0, step):
            rows = array[start : start + step]
            is_same = rows.shape[1:] == shape[1:] and rows.dtype == self.stored
            is_direct = is_same and rows.flags.c_contiguous
            buffer = rows if is_direct else np.empty((len(rows), *shape[1:]), self.stored)
            place = self.offset + (first + start) * row * self.stored.itemsize
            yield place, buffer, (slice(None), *index[1:]), rows

    def read_into(self, index: Index, array: Array) -> None:
        for place, buffer, within, rows in self._slabs(index, array):
            self.file.seek(place)
            if self.file.readinto(buffer.reshape(-1).view(np.uint8)) != buffer.nbytes:  # type: ignore[attr-defined]
                raise EOFError("it is cut short")
            if self.is_bfloat16:
                rows[...] = (buffer[within].astype(np.uint32) << 16).view(np.float32)
            elif buffer is not rows:
                rows[...] = buffer[within]

    def __getitem__(self, index: Index) -> Array:  # type: ignore[override]
        shape = [len(range(n)[one]) for n, one in zip(self.shape, index)] + [
            *self.shape[len(index) :]
        ]
        array = np.empty(shape, self.dtype)
        self.read_into(index, array)
        return array

    def write_rows(self, start: int, array: Array) -> None:
        for place, buffer, _, rows in self._slabs((slice(start, None),), array):
            if buffer is not rows:
                buffer[...] = rows
            self.file.seek(place)
            self.file.write(buffer.reshape(-1).view(np.uint8).data)
