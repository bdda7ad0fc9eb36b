"""Who may write to an array: its only holder, or the tensor that has pinned its memory."""

from __future__ import annotations

import operator
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from pdev_core.base.arrays import Array


def _count(get: Callable[[Any, Any], object], holder: object, key: object) -> int:
    return sys.getrefcount(get(holder, key))


# It is measured, since what the interpreter itself adds to a count differs between versions.
ALONE = _count(operator.getitem, [object()], 0)


def is_only_holder(
    holder: object, key: object, get: Callable[[Any, Any], object] = getattr
) -> bool:
    """Whether nothing else refers to this attribute, or with another `get` this item."""
    return _count(get, holder, key) <= ALONE


def is_sole_owner(holder: Any, key: Any, others: int = 0) -> bool:
    """Whether `holder[key]` is the only way to reach its memory, so a write shows nowhere else.

    A buffer that is not an array (bytes, a segment) counts as private when it is writable: memory
    that other processes hold is always handed out read-only. `others` counts further references
    to the array, whose holders are known not to mind the write.
    """
    if _count(operator.getitem, holder, key) > ALONE + others:
        return False
    array = holder[key]
    if not (array.flags.writeable and array.flags.forc):
        return False
    while isinstance(array.base, np.ndarray):
        if not is_only_holder(array, "base"):
            return False
        array = array.base
    return array.base is None or type(array.base) is bytearray or hasattr(array, "holder_flag")


def make_writable(holder: Any, key: Any) -> Array:
    """`holder[key]`, replaced by a copy first if anything else can see its memory."""
    if not is_sole_owner(holder, key):
        holder[key] = holder[key].copy(order="K")
    array: Array = holder[key]
    return array


class Pin:
    """The base of an array whose memory another library shares, and so may change at any time."""

    def __init__(self, array: Array, owner: object) -> None:
        self.__array_interface__ = array.__array_interface__
        self.array, self.owner = array, weakref.ref(owner)


def pin(array: Array, owner: object) -> Array:
    return np.asarray(Pin(array, owner))


def _pin_under(array: Any) -> Pin | None:
    while isinstance(array, np.ndarray):
        array = array.base
    return array if type(array) is Pin else None


def pinned_by(array: Array) -> object:
    """The tensor that writes to this memory in place, if there is one."""
    found = _pin_under(array)
    return found and found.owner()


def unpinned(array: Array) -> Array:
    """An array that only changes when we change it."""
    return array if array.base is None or _pin_under(array) is None else array.copy(order="K")
