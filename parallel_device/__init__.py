"""Run NumPy on many devices. This module is the whole public API."""

import concurrent.futures.thread  # noqa: F401 (fsspec needs it, and it cannot load in `atexit`)
import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

import numpy as _np

from parallel_device._device import ParallelDevice
from parallel_device._norm import global_norm
from pdev_collectives.ops.movement import (
    all_gather,
    all_to_all,
    as_replicated,
    broadcast,
    permute_devices,
    shift,
)
from pdev_collectives.ops.reductions import all_reduce, prefix_reduce, reduce_scatter
from pdev_collectives.ops.rows import global_index, halo
from pdev_collectives.ops.spmd import barrier, device_count, device_id, recv, send
from pdev_collectives.ops.statistics import (
    global_argmax,
    global_argmin,
    global_max,
    global_mean,
    global_min,
    global_std,
    global_sum,
    global_var,
)
from pdev_collectives.whole import dispatch as _dispatch  # noqa: F401 (it sets their rules)
from pdev_collectives.whole.making import from_local
from pdev_core import tensor as _tensor  # noqa: F401 (it gives Tensor its methods)
from pdev_core.autodiff.checking import check_gradients
from pdev_core.autodiff.custom import custom_gradient, identity_n, stop_gradient
from pdev_core.autodiff.functional import grad, jvp, value_and_grad, vjp
from pdev_core.autodiff.tape import GradientTape
from pdev_core.backends import registry as _registry
from pdev_core.backends.registry import register_device_type
from pdev_core.base.errors import (
    CheckpointError,
    ClusterError,
    CollectiveError,
    DeviceLostError,
    DivergenceError,
    Error,
    GatherWarning,
    GradientError,
    PlacementError,
    TraceError,
)
from pdev_core.base.sites import ipython_shell as _ipython_shell
from pdev_core.base.trees import register_tree, tree_leaves, tree_map
from pdev_core.eager.conversion import asarray
from pdev_core.eager.devices import on_device
from pdev_core.eager.global_array import GlobalArray
from pdev_core.eager.moves import per_device
from pdev_core.eager.results import Handle
from pdev_core.eager.shapes import local_shape
from pdev_core.eager.tensor import Tensor
from pdev_core.eager.variable import Variable
from pdev_core.model import names as _names
from pdev_core.ops.creation import (
    arange,
    empty,
    empty_like,
    eye,
    full,
    full_like,
    linspace,
    ones,
    ones_like,
    zeros,
    zeros_like,
)
from pdev_core.ops.nn.layers import div_no_nan
from pdev_core.ops.printing import debug_print
from pdev_core.ops.registering import register_op

if TYPE_CHECKING:
    from parallel_device import fft as fft
    from parallel_device import linalg as linalg
    from parallel_device._array_api import *  # noqa: F403

__version__ = "0.1.0"

__all__ = [
    "CheckpointError",
    "ClusterError",
    "CollectiveError",
    "DeviceLostError",
    "DivergenceError",
    "Error",
    "GatherWarning",
    "GlobalArray",
    "GradientError",
    "GradientTape",
    "Handle",
    "ParallelDevice",
    "PlacementError",
    "Tensor",
    "TraceError",
    "Variable",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "arange",
    "as_replicated",
    "asarray",
    "barrier",
    "broadcast",
    "check_gradients",
    "custom_gradient",
    "debug_print",
    "device_count",
    "device_id",
    "div_no_nan",
    "empty",
    "empty_like",
    "eye",
    "from_local",
    "full",
    "full_like",
    "global_argmax",
    "global_argmin",
    "global_index",
    "global_max",
    "global_mean",
    "global_min",
    "global_norm",
    "global_std",
    "global_sum",
    "global_var",
    "grad",
    "halo",
    "identity_n",
    "jvp",
    "linspace",
    "local_shape",
    "on_device",
    "ones",
    "ones_like",
    "per_device",
    "permute_devices",
    "prefix_reduce",
    "recv",
    "reduce_scatter",
    "register_device_type",
    "register_op",
    "register_tree",
    "send",
    "shift",
    "stop_gradient",
    "tree_leaves",
    "tree_map",
    "value_and_grad",
    "vjp",
    "zeros",
    "zeros_like",
]

# So that tracebacks, reprs and pickles name the public module.
for _public in map(globals().get, __all__):
    if getattr(_public, "__module__", "").startswith(("pdev_", f"{__name__}.")):
        _public.__module__ = __name__

_names.device_types = _registry
Tensor._namespace = sys.modules[__name__]

if os.environ.get("PDEV_DEBUG", "0") not in ("", "0"):
    importlib.import_module("pdev_core.runtime.caller.watching").echo()
if _ipython_shell() is not None:
    importlib.import_module(f"{__name__}._notebook").install(_ipython_shell())

# Loaded on first use, which keeps the start short.
_MODULE_OF = {
    **dict.fromkeys(
        ["save", "load", "restore", "CheckpointManager", "CheckpointReader"], "_checkpoints"
    ),
    **dict.fromkeys(
        ["function", "cond", "while_loop", "Graph", "TensorSpec", "load_function"], "_functions"
    ),
    **dict.fromkeys(["scan", "remat", "vmap", "jacobian", "hessian"], "_functions"),
    **dict.fromkeys(["connect", "launch", "mpi_comm", "Cluster"], "_cluster"),
    **dict.fromkeys(["read", "write"], "_files"),
    **dict.fromkeys(["profile", "Profile"], "_profiling"),
}
# xarray looks for these in an array's namespace, though the Array API lacks them.
_FOR_XARRAY = """
    bool_ concatenate cross cumprod cumsum einsum gradient lib median nanargmax nanargmin nancumprod
    nancumsum nanmax nanmean nanmedian nanmin nanprod nanquantile nanstd nansum nanvar pad quantile
    transpose
"""
_SUBMODULES = ("fft", "linalg", "monitoring", "nn", "numpy", "optim", "random")


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _MODULE_OF:
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    if name in _array_api_names():
        globals()[name] = getattr(importlib.import_module(f"{__name__}._array_api"), name)
        return globals()[name]
    if name in _FOR_XARRAY.split() or isinstance(vars(_np).get(name), _np.ufunc):
        return getattr(_np, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _array_api_names() -> list[str]:
    """They are left out of `__all__`, so that `import *` does not hide `sum`, `max` or `bool`."""
    return list(importlib.import_module(f"{__name__}._array_api").__all__)


def __dir__() -> list[str]:
    return sorted({*__all__, *_SUBMODULES, *_MODULE_OF, *_array_api_names(), "__version__"})
