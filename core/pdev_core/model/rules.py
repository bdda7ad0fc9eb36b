"""Shape rules that many ops share. They work out the shape, and ask NumPy for the dtype and errors.

Each is called with a kernel, and returns the rule of that kernel.
"""

import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from pdev_core.base.arrays import DType, Shape, stand_in
from pdev_core.model.forms import Kind, normal_axes

Kernel = Callable[..., Any]
Outline = tuple[Shape, DType]
Rule = Callable[..., Any]

_probing = threading.RLock()


def shrunk(x: Any, most: int = 1) -> Any:
    """An array of ones with `x`'s rank and dtype, and no axis longer than `most`."""
    if not isinstance(x, np.ndarray):
        return x
    ones = np.ones([min(length, most) for length in x.shape], np.uint8)
    return np.zeros(ones.shape, x.dtype) if x.dtype.kind in "mM" else ones.astype(x.dtype)


def emptied(x: Any) -> Any:
    """With no elements there is nothing to parse or overflow, and the dtype is an array's."""
    return np.empty(0, x.dtype) if isinstance(x, np.ndarray) else x


def quietly(kernel: Kernel, /, *inputs: Any, **attrs: Any) -> Any:
    with _probing, warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return kernel(*inputs, **attrs)


def probe(kernel: Kernel, /, *inputs: Any, **attrs: Any) -> Any:
    """The kernel's result for tiny inputs. Its warnings are left to the real run."""
    return quietly(kernel, *map(shrunk, inputs), **attrs)


def dtype_of(result: Any) -> DType:
    return np.asarray(result).dtype


def for_kernel(rule: Rule) -> Callable[..., Rule]:
    """Decorate `rule(kernel, *inputs, **attributes)`, so that `rule(kernel)` is a shape rule."""
    return functools.partial(functools.partial, rule)


@for_kernel
def view(kernel: Kernel, /, *inputs: Any, **attrs: Any) -> Outline:
    """For kernels that move no data, and so can run on the stand-ins themselves."""
    result = kernel(*inputs, **attrs)
    return np.shape(result), dtype_of(result)


@for_kernel
def same_shape(kernel: Kernel, x: Any, /, *rest: Any, **attrs: Any) -> Outline:
    return np.shape(x), dtype_of(probe(kernel, x, *rest, **attrs))


@for_kernel
def hollow(kernel: Kernel, x: Any, **attrs: Any) -> Outline:
    """For kernels that only move elements, and so can move ones of no size."""
    return np.shape(kernel(stand_in(np.shape(x), np.dtype([])), **attrs)), dtype_of(x)


def _identities(shape: Shape) -> Any:
    return (
        np.broadcast_to(np.eye(shape[-2], shape[-1]), shape) if len(shape) > 1 else np.ones(shape)
    )


@for_kernel
def miniature(
    kernel: Kernel, *inputs: Any, fill: Callable[[Shape], Any] = _identities, **attrs: Any
) -> Any:
    """For kernels whose results' lengths are all among their inputs', or less than 4.

    The kernel runs on small inputs whose lengths compare as the real ones do. `fill` makes those.
    """
    real = dict(enumerate(sorted({n for x in inputs for n in np.shape(x) if n > 3}), 4))
    small = {length: stand for stand, length in real.items()}
    models = [
        fill(tuple(small.get(n, n) for n in x.shape)).astype(np.uint8).astype(x.dtype)
        if isinstance(x, np.ndarray)
        else x
        for x in inputs
    ]
    try:
        result = quietly(kernel, *models, **attrs)
    except ValueError:
        result = None
    if result is None:  # raise it again, with the real lengths in the message
        result, real = quietly(kernel, *inputs, **attrs), {}
    outlines = [
        (tuple(real.get(n, n) for n in np.shape(one)), dtype_of(one))
        for one in (result if isinstance(result, tuple) else [result])
    ]
    return outlines if isinstance(result, tuple) else outlines[0]


@for_kernel
def broadcasting(kernel: Kernel, *inputs: Any, **attrs: Any) -> Any:
    """For elementwise kernels, with one result or several."""
    shape = np.broadcast_shapes(*map(np.shape, inputs))
    result = probe(kernel, *map(emptied, inputs), **attrs)
    if isinstance(result, tuple):
        return [(shape, dtype_of(one)) for one in result]
    return shape, dtype_of(result)


def reduced_shape(shape: Shape, axis: Any, keepdims: bool) -> Shape:
    axes = normal_axes(axis, len(shape))
    return tuple(1 if i in axes else n for i, n in enumerate(shape) if keepdims or i not in axes)


@for_kernel
def reducing(kernel: Kernel, x: Any, **attrs: Any) -> Outline | None:
    if np.ndim(attrs.get("where", 0)) or np.ndim(attrs.get("mean", 0)):
        return None
    dtype = dtype_of(probe(kernel, x, **attrs))
    axis, keepdims = attrs.get("axis"), attrs.get("keepdims", False)
    return reduced_shape(np.shape(x), axis, keepdims), dtype


@for_kernel
def along_axis(kernel: Kernel, x: Any, **attrs: Any) -> Outline:
    """For kernels that keep the shape, but flatten it when they have no axis."""
    result = probe(kernel, x, **attrs)
    return np.shape(x) if np.ndim(result) == np.ndim(x) else (np.size(x),), dtype_of(result)


# The rule of an op that declares none.
USUAL: dict[Kind, Callable[[Kernel], Rule]] = {
    Kind.ELEMENTWISE: broadcasting,
    Kind.REDUCTION: reducing,
    Kind.SCAN: along_axis,
    Kind.VIEW: view,
    Kind.CONTRACTION: miniature,
}
