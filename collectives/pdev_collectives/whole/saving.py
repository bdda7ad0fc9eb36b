"""Writing an array a few rows at a time, so that the host never holds a copy of all of it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np

from pdev_collectives.whole import making
from pdev_core.base.arrays import Array
from pdev_core.eager.global_array import GlobalArray
from pdev_core.numpy_api.functions import implements

_PIECE_BYTES = 4 << 20


def row_pieces(x: Any, multiple: int = 1) -> Iterator[tuple[int, Array]]:
    """An array on the host, a few rows at a time, each with the number of its first row."""
    if not x.ndim:
        yield 0, np.asarray(x)
    elif x.size:
        step = max(making.SLAB_BYTES * len(x) // (multiple * max(x.nbytes, 1)), 1) * multiple
        for start in range(0, len(x), step):
            yield start, np.asarray(x[start : start + step])


def byte_pieces(array: Array) -> Iterator[memoryview]:
    """A host array's bytes in C order. They are copied only if they lie in another order."""
    if array.nbytes <= _PIECE_BYTES or array.ndim == 0:
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    elif len(array) == 1:
        yield from byte_pieces(array[0, ...])
    else:
        rows = max(1, _PIECE_BYTES * len(array) // array.nbytes)
        for start in range(0, len(array), rows):
            yield from byte_pieces(array[start : start + rows])


def write_npy_header(file: Any, x: Any) -> None:
    header = {"descr": x.dtype.str, "fortran_order": False, "shape": x.shape}
    np.lib.format.write_array_header_1_0(file, header)


def write_rows(file: Any, x: Any) -> None:
    for _, rows in row_pieces(x):
        for piece in byte_pieces(rows):
            file.write(piece)
        del rows, piece  # They would be held while the next rows arrive.


@implements(np.save)
def _save(file: Any, arr: Any, allow_pickle: bool = True, **others: Any) -> Any:
    if others or not isinstance(arr, GlobalArray) or arr.dtype.hasobject:
        return NotImplemented
    np.asarray(arr[:0])  # An array that has failed raises here, while the old file is still whole.
    with ExitStack() as stack:
        if not hasattr(file, "write"):
            file = stack.enter_context(open(os.fspath(file).removesuffix(".npy") + ".npy", "wb"))
        write_npy_header(file, arr)
        write_rows(file, arr)
    return None
