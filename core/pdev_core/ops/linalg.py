"""Products and linear algebra. `matmul` is a ufunc."""

from typing import Any

import numpy as np

from pdev_core.ops import rules
from pdev_core.ops.functions import numpy_op
from pdev_core.ops.ufuncs import product_flops


def _dot_rule(kernel: rules.Kernel) -> rules.Rule:
    def rule(a: Any, b: Any) -> rules.Outline:
        dtype = rules.dtype_of(kernel(rules.shrunk(a, 0), rules.shrunk(b, 0)))
        if not (np.ndim(a) and np.ndim(b)):
            return np.shape(a) or np.shape(b), dtype
        summed = max(b.ndim - 2, 0)
        if a.shape[-1] != b.shape[summed]:
            raise ValueError(f"shapes {a.shape} and {b.shape} not aligned")
        return (*a.shape[:-1], *b.shape[:summed], *b.shape[summed + 1 :]), dtype

    return rule


numpy_op(np.dot, _dot_rule, inputs=2, parameters="a b out", flops=product_flops)
