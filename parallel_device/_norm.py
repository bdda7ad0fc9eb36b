"""The norm of a whole tree, wherever its leaves lie."""

from __future__ import annotations

from typing import Any

import numpy as np

from pdev_collectives.ops.reductions import all_reduce
from pdev_core.base.trees import leaves_of
from pdev_core.eager.conversion import asarray
from pdev_core.eager.global_array import ON_DEVICES, local_of


def global_norm(tree: Any) -> Any:
    """The square root of the sum of all leaves' squares, in float32 or wider.

    A replicated leaf counts once. The parts of a global array or a per-device tensor all count.
    """
    whole, parts = list[Any](), list[Any]()
    for leaf in leaves_of(tree):
        x = local_of(leaf) if isinstance(leaf, ON_DEVICES) else asarray(leaf)
        x = abs(x) if x.dtype.kind == "c" else x
        x = x.astype(np.promote_types(x.dtype, np.float32), copy=False)
        (whole if x.replicated else parts).append((x * x).sum())
    whole += [all_reduce(sum(parts[1:], parts[0]))] if parts else []
    return np.sqrt(sum(whole[1:], whole[0]) if whole else asarray(0.0))
