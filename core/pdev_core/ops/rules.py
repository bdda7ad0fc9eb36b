"""Shape rules that many ops share. They work out the shape, and ask NumPy for the dtype and errors.

Each takes a kernel and returns its rule.
"""

import threading
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from pdev_core.arrays import DType, Shape

Kernel = Callable[..., Any]
Outline = tuple[Shape, DType]
Rule = Callable[..., Any]

_probing = threading.Lock()


def unchanged(g: Any, *_: Any, **attrs: Any) -> Any:
    """The gradient rule of an input that is only copied, broadcast or cast."""
    return g


def shrunk(x: Any, most: int = 1) -> Any:
    """An array of ones with `x`'s rank and dtype, and no axis longer than `most`."""
    if not isinstance(x, np.ndarray):
        return x
    ones = np.ones([min(length, most) for length in x.shape], np.uint8)
    return np.zeros(ones.shape, x.dtype) if x.dtype.kind in "mM" else ones.astype(x.dtype)


def emptied(x: Any) -> Any:
    """With no elements there is nothing to parse or overflow, and the dtype is an array's."""
    return np.empty(0, x.dtype) if isinstance(x, np.ndarray) else x


def probe(kernel: Kernel, *inputs: Any, **attrs: Any) -> Any:
    """The kernel's result for tiny inputs. Its warnings are left to the real run."""
    with _probing, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return kernel(*map(shrunk, inputs), **attrs)


def dtype_of(result: Any) -> DType:
    return np.asarray(result).dtype


def outline(result: Any) -> Outline:
    return np.shape(result), dtype_of(result)


def view(kernel: Kernel) -> Rule:
    """For kernels that move no data, and so can run on the stand-ins themselves."""
    return lambda *inputs, **attrs: outline(kernel(*inputs, **attrs))


def broadcasting(kernel: Kernel) -> Rule:
    """For elementwise kernels, with one result or several."""

    def rule(*inputs: Any, **attrs: Any) -> Any:
        shape = np.broadcast_shapes(*map(np.shape, inputs))
        result = probe(kernel, *map(emptied, inputs), **attrs)
        if isinstance(result, tuple):
            return [(shape, dtype_of(one)) for one in result]
        return shape, dtype_of(result)

    return rule


def reduced_shape(shape: Shape, axis: Any, keepdims: bool) -> Shape:
    axes = (
        range(len(shape)) if axis is None or not shape else normalize_axis_tuple(axis, len(shape))
    )
    return tuple(1 if i in axes else n for i, n in enumerate(shape) if keepdims or i not in axes)


def reducing(kernel: Kernel, default_axis: Any = None) -> Rule:
    def rule(x: Any, **attrs: Any) -> Outline | None:
        if np.ndim(attrs.get("where", 0)) or np.ndim(attrs.get("mean", 0)):
            return None
        dtype = dtype_of(probe(kernel, x, **attrs))
        axis, keepdims = attrs.get("axis", default_axis), attrs.get("keepdims", False)
        return reduced_shape(np.shape(x), axis, keepdims), dtype

    return rule


def along_axis(kernel: Kernel) -> Rule:
    """For kernels that keep the shape, but flatten it when they have no axis."""

    def rule(x: Any, **attrs: Any) -> Outline:
        result = probe(kernel, x, **attrs)
        return np.shape(x) if np.ndim(result) == np.ndim(x) else (np.size(x),), dtype_of(result)

    return rule
