"""`np.save` of a global array, a few rows at a time, so that the host never holds all of it."""

from __future__ import annotations

import os
from contextlib import ExitStack
from typing import Any

import numpy as np

from pdev_collectives.whole.making import SLAB_BYTES
from pdev_core.eager.global_array import GlobalArray
from pdev_core.numpy_api.functions import implements


@implements(np.save)
def _save(file: Any, arr: Any, allow_pickle: bool = True, **others: Any) -> Any:
    if others or not isinstance(arr, GlobalArray) or arr.dtype.hasobject:
        return NotImplemented
    np.asarray(arr[:0])  # An array that has failed raises here, while the old file is still whole.
    descr = np.lib.format.dtype_to_descr(arr.dtype)
    header = {"descr": descr, "fortran_order": False, "shape": arr.shape}
    with ExitStack() as stack:
        if not hasattr(file, "write"):
            file = stack.enter_context(open(os.fspath(file).removesuffix(".npy") + ".npy", "wb"))
        np.lib.format.write_array_header_1_0(file, header)
        for start in range(0, len(arr), step := _rows_at_once(arr)):
            file.write(np.asarray(arr[start : start + step]).tobytes())
    return None


def _rows_at_once(x: GlobalArray) -> int:
    return max(SLAB_BYTES * len(x) // max(x.nbytes, 1), 1)
