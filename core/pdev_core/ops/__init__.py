"""The op table. Loading a module declares its ops."""

from pdev_core.ops import (
    creation,
    elementwise,
    indexing,
    linalg,
    nn,
    reductions,
    sampling,
    shapes,
    slopes,
    ufuncs,
)

__all__ = [
    "creation",
    "elementwise",
    "indexing",
    "linalg",
    "nn",
    "reductions",
    "sampling",
    "shapes",
    "slopes",
    "ufuncs",
]
