"""Address space that a worker keeps aside, so that it can still reply when it has run out."""

from __future__ import annotations

import mmap
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from pdev_core.runtime.system import linux

T = TypeVar("T")

_PIECE, _PIECES = 4 << 20, 12  # Their pages are never touched, so they take no memory.
_held: list[mmap.mmap] = []


def refill() -> None:
    with suppress(OSError, MemoryError):
        while len(_held) < _PIECES:
            _held.append(mmap.mmap(-1, _PIECE, mmap.MAP_PRIVATE))


def spending(work: Callable[..., T], *arguments: Any) -> T:
    """Do work that must not fail for lack of memory, and that can start again if it does."""
    try:
        return work(*arguments)
    except (MemoryError, ImportError):  # A library that cannot be mapped raises the latter.
        return with_reserve(work, *arguments)


def importing(work: Callable[..., T], *arguments: Any) -> T:
    """An import that runs out of memory is left half done, so under a limit it gets room first."""
    return (with_reserve if linux.is_address_space_limited() else spending)(work, *arguments)


def with_reserve(work: Callable[..., T], *arguments: Any) -> T:
    _held.clear()
    try:
        return work(*arguments)
    finally:
        refill()
