"""The op table. Loading a module declares its ops."""

from pdev_core.numpy_api import (
    differences,  # noqa: F401
    questions,  # noqa: F401
)
from pdev_core.ops import (
    arranging,  # noqa: F401
    creation,  # noqa: F401
    einsum,  # noqa: F401
    elementwise,  # noqa: F401
    factorizations,  # noqa: F401
    fourier,  # noqa: F401
    indexing,  # noqa: F401
    joining,  # noqa: F401
    linalg,  # noqa: F401
    nn,  # noqa: F401
    ordering,  # noqa: F401
    products,  # noqa: F401
    putting,  # noqa: F401
    reductions,  # noqa: F401
    scans,  # noqa: F401
    shapes,  # noqa: F401
    slopes,  # noqa: F401
    ufuncs,  # noqa: F401
)
from pdev_core.ops.random import draws  # noqa: F401
