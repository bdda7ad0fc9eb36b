"""NumPy's functions as the namespace's: the same calls, but the result is always a tensor."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from pdev_core.arrays import PYTHON_NUMBERS
from pdev_core.ops.creation import asarray
from pdev_core.structure import find, substitute
from pdev_core.tensor import Tensor


def as_tensor(x: Any) -> Any:
    return x if isinstance(x, Tensor) else asarray(x)


def _with_a_tensor(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Arguments that NumPy will dispatch on. Python's numbers stay, to promote weakly."""
    if type(args[0]) in (list, tuple) and find(args[0], Tensor):
        return args  # what `concat` joins
    if type(args[0]) in (list, tuple) and find(args[0], np.ndarray):
        return substitute(args[0], np.ndarray, asarray), *args[1:]
    if type(args[0]) in PYTHON_NUMBERS and (others := find(args[1:], (Tensor, np.ndarray))):
        return tuple(as_tensor(x) if x is others[0] else x for x in args)
    return asarray(args[0]), *args[1:]


def several(function: Callable[..., Any]) -> Callable[..., Any]:
    """`on_tensors`, for a function that gives a tuple."""

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if args and not isinstance(args[0], Tensor):
            args = _with_a_tensor(args)
        return function(*args, **kwargs)

    return call


def on_tensors(function: Callable[..., Any]) -> Callable[..., Tensor]:
    return several(function)
