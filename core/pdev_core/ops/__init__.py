"""The op table. Each op is declared once, with its form and its gradient, as its module loads."""

from pdev_core.ops import (  # noqa: F401
    arranging,
    creation,
    einsum,
    elementwise,
    factorizations,
    fitting,
    fourier,
    indexing,
    joining,
    linalg,
    nn,
    ordering,
    printing,
    products,
    putting,
    reductions,
    scans,
    shapes,
    through_views,
    ufunc_methods,
    ufuncs,
)
from pdev_core.ops.random import draws  # noqa: F401
