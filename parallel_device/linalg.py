"""The Array API's linear algebra, on each device's array. The rest is `numpy.linalg` itself."""

from typing import Any

import numpy as np

from parallel_device._lifting import as_tensor, on_tensors, several
from pdev_core.eager.tensor import Tensor
from pdev_core.numpy_api.recipes.linalg import complex_eig, complex_eigvals

__all__ = [
    "cholesky", "cross", "det", "diagonal", "eig", "eigh", "eigvals", "eigvalsh", "inv", "matmul",
    "matrix_norm", "matrix_power", "matrix_rank", "matrix_transpose", "outer", "pinv", "qr",
    "slogdet", "solve", "svd", "svdvals", "tensordot", "trace", "vecdot", "vector_norm",
]  # fmt: skip

cholesky = on_tensors(np.linalg.cholesky)
cross = on_tensors(np.linalg.cross)
det = on_tensors(np.linalg.det)
diagonal = on_tensors(np.linalg.diagonal)
eigvalsh = on_tensors(np.linalg.eigvalsh)
inv = on_tensors(np.linalg.inv)
matmul = on_tensors(np.linalg.matmul)
matrix_norm = on_tensors(np.linalg.matrix_norm)
matrix_power = on_tensors(np.linalg.matrix_power)
matrix_rank = on_tensors(np.linalg.matrix_rank)
matrix_transpose = on_tensors(np.linalg.matrix_transpose)
outer = on_tensors(np.linalg.outer)
pinv = on_tensors(np.linalg.pinv)
solve = on_tensors(np.linalg.solve)
svdvals = on_tensors(np.linalg.svdvals)
tensordot = on_tensors(np.linalg.tensordot)
trace = on_tensors(np.linalg.trace)
vecdot = on_tensors(np.linalg.vecdot)
vector_norm = on_tensors(np.linalg.vector_norm)

eigh = several(np.linalg.eigh)
qr = several(np.linalg.qr)
slogdet = several(np.linalg.slogdet)
svd = several(np.linalg.svd)


def eig(x: Any, /) -> Any:
    """Eigenvalues and eigenvectors. They are always complex, where NumPy's depend on the data."""
    return complex_eig(as_tensor(x))


def eigvals(x: Any, /) -> Tensor:
    """Eigenvalues. They are always complex, where NumPy's depend on the data."""
    eigenvalues: Tensor = complex_eigvals(as_tensor(x))
    return eigenvalues
