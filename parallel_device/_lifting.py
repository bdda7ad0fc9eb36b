"""NumPy's functions as the namespace's: the same calls, but the result is always a tensor."""

import functools
from collections.abc import Callable
from typing import Any

from pdev_core.base.arrays import PYTHON_NUMBERS
from pdev_core.eager.conversion import asarray
from pdev_core.eager.global_array import ON_DEVICES
from pdev_core.eager.tensor import Tensor


def as_tensor(x: Any) -> Any:
    return x if isinstance(x, ON_DEVICES) else asarray(x)


def _with_a_tensor(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Arguments that NumPy will dispatch on. Python's numbers stay, to promote weakly."""
    if type(args[0]) in PYTHON_NUMBERS and len(args) > 1 and hasattr(args[1], "__array__"):
        return args[0], as_tensor(args[1]), *args[2:]
    return asarray(args[0]), *args[1:]


def several(function: Callable[..., Any]) -> Callable[..., Any]:
    """`on_tensors`, for a function that gives a tuple."""

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if args and not isinstance(args[0], ON_DEVICES):
            args = _with_a_tensor(args)
        return function(*args, **kwargs)

    return call


def on_tensors(function: Callable[..., Any]) -> Callable[..., Tensor]:
    return several(function)


def joining(function: Callable[..., Any]) -> Callable[..., Tensor]:
    """`on_tensors`, for a function that takes a sequence of arrays."""

    @functools.wraps(function, updated=())
    def call(arrays: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(x, ON_DEVICES) for x in arrays):
            arrays = list(map(asarray, arrays))
        return function(arrays, *args, **kwargs)

    return call
