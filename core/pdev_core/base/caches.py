"""Plain dicts as caches, for paths on which `lru_cache` cannot take the key or costs too much."""

from __future__ import annotations

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")

_LARGEST_KEY = 4096  # In bytes. A larger one carries data, and rarely comes again.


def remember(cache: dict[K, V], key: K, value: V, key_bytes: int = 0, most: int = 4096) -> V:
    """A full cache starts again, which a loop's few entries soon make up for."""
    if key_bytes < _LARGEST_KEY:
        if len(cache) >= most:
            cache.clear()
        cache[key] = value
    return value
