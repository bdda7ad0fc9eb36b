"""The op table. Loading a module declares its ops."""

from pdev_core.ops import (
    arranging,
    creation,
    elementwise,
    factorizations,
    fourier,
    indexing,
    linalg,
    nn,
    ordering,
    products,
    reductions,
    sampling,
    scans,
    shapes,
    slopes,
    ufuncs,
)

__all__ = [
    "arranging",
    "creation",
    "elementwise",
    "factorizations",
    "fourier",
    "indexing",
    "linalg",
    "nn",
    "ordering",
    "products",
    "reductions",
    "sampling",
    "scans",
    "shapes",
    "slopes",
    "ufuncs",
]
