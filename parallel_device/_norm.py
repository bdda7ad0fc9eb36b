"""The norm of a whole tree, wherever its leaves lie."""

from __future__ import annotations

from typing import Any

import numpy as np

from pdev_collectives.ops.reductions import all_reduce
from pdev_core.base.trees import leaves_of
from pdev_core.eager.conversion import asarray
from pdev_core.eager.global_array import ON_DEVICES, local_of


def wide_norm(leaves: list[Any]) -> Any:
    """The norm in float64 or wider, since the square of a float32 overflows from 2e19."""
    whole, parts = list[Any](), list[Any]()
    for x in map(local_of, leaves):
        x = abs(x) if x.dtype.kind == "c" else x
        x = x.astype(np.promote_types(x.dtype, np.float32), copy=False)
        total = np.square(x, dtype=np.promote_types(x.dtype, np.float64)).sum()
        (whole if x.replicated else parts).append(total)
    whole += [all_reduce(sum(parts[1:], parts[0]))] if parts else []
    return np.sqrt(sum(whole[1:], whole[0]))


def global_norm(tree: Any) -> Any:
    """The square root of the sum of all leaves' squares, in float32 or wider.

    A replicated leaf counts once. The parts of a global array or a per-device tensor all count.
    """
    leaves = [x if isinstance(x, ON_DEVICES) else asarray(x) for x in leaves_of(tree)]
    if not leaves:
        return asarray(0.0)
    dtype = np.result_type(*[np.promote_types(x.dtype, np.float32) for x in leaves])
    return wide_norm(leaves).astype(np.finfo(dtype).dtype, copy=False)
