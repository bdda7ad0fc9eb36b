"""Writing a global array a few rows at a time, so that the host never holds all of it."""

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


def row_pieces(x: Any, multiple: int = 1) -> Iterator[tuple[int, Array]]:
    """An array on the host, a few rows at a time, each with the number of its first row."""
    if not x.ndim:
        yield 0, np.asarray(x)
    elif x.size:
        step = max(making.SLAB_BYTES * len(x) // (multiple * max(x.nbytes, 1)), 1) * multiple
        for start in range(0, len(x), step):
            yield start, np.asarray(x[start : start + step])


def write_npy_header(file: Any, x: Any) -> None:
    descr = np.lib.format.dtype_to_descr(x.dtype)
    header = {"descr": descr, "fortran_order": False, "shape": x.shape}
    np.lib.format.write_array_header_1_0(file, header)


@implements(np.save)
def _save(file: Any, arr: Any, allow_pickle: bool = True, **others: Any) -> Any:
    if others or not isinstance(arr, GlobalArray) or arr.dtype.hasobject:
        return NotImplemented
    np.asarray(arr[:0])  # An array that has failed raises here, while the old file is still whole.
    with ExitStack() as stack:
        if not hasattr(file, "write"):
            file = stack.enter_context(open(os.fspath(file).removesuffix(".npy") + ".npy", "wb"))
        write_npy_header(file, arr)
        for _, rows in row_pieces(arr):
            file.write(rows.tobytes())
    return None
