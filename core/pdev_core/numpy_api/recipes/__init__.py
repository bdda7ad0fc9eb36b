"""NumPy's functions that are written in other calls, or that choose among ops."""

from pdev_core.numpy_api.recipes import (  # noqa: F401
    arranging,
    differences,
    elementwise,
    fourier,
    linalg,
    questions,
    statistics,
)
