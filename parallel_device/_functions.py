"""The public names of tracing."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from pdev_core.tracing.batching.jacobians import hessian, jacobian
from pdev_core.tracing.batching.vmap import vmap
from pdev_core.tracing.control.conditional import cond
from pdev_core.tracing.control.loop import while_loop
from pdev_core.tracing.control.remat import remat
from pdev_core.tracing.control.scan import scan
from pdev_core.tracing.function import function
from pdev_core.tracing.graphs.graph import Graph, TensorSpec

__all__ = [
    "Graph",
    "TensorSpec",
    "cond",
    "function",
    "hessian",
    "jacobian",
    "load_function",
    "remat",
    "scan",
    "vmap",
    "while_loop",
]

Graph.__module__ = TensorSpec.__module__ = "parallel_device"


def load_function(path: str | os.PathLike[str]) -> Callable[..., Any]:
    """The function that `graph.save` wrote, with its captured tensors where the scope says."""
    from pdev_core.tracing.graphs.loading import load_graph  # fsspec is slow to import

    return function(load_graph(path))
