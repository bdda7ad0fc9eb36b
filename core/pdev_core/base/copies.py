"""The host's copy of a global array, for code that was written for NumPy alone.

Such code takes `np.asarray(x)` for `x` itself, and may write to it, as SciPy does to an `output`.
That write cannot reach the devices, so it must at least be told of.
"""

from __future__ import annotations

import sys
import zlib
from typing import Any

import numpy as np

from pdev_core.base.arrays import Array
from pdev_core.base.sites import user_site, warn_at

_LOST = (
    "this converted a global array to a NumPy array and then changed that copy, so the global "
    "array did not change. Assign the result, as in x[...] = result. If the copy is what you "
    "mean to change, make it with np.array(x)."
)


class _Watched:
    """It is the base of the copy, and so lives as long as any view of that does."""

    def __init__(self, array: Array) -> None:
        self.__array_interface__ = array.__array_interface__
        self._bytes, self._site = array.ravel("K").view(np.uint8), user_site()
        self._checksum = zlib.crc32(self._bytes.data)

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if not is_finalizing() and zlib.crc32(self._bytes.data) != self._checksum:
            warn_at(UserWarning(_LOST), self._site)


def watched(array: Array) -> Array:
    """The same array, which gives a warning if it has been changed when it is dropped."""
    return array if array.dtype.hasobject else np.asarray(_Watched(array))


def is_watched(x: Any) -> bool:
    while isinstance(x, np.ndarray):
        x = x.base
    return type(x) is _Watched
