"""`out=` for all but a ufunc's plain call: the result is computed, and then written there."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from pdev_core.base.trees import is_array_list, substitute
from pdev_core.eager.aliasing.writes import overwrite
from pdev_core.eager.conversion import asarray
from pdev_core.eager.global_array import ON_DEVICES, GlobalArray
from pdev_core.eager.shapes import shapes_of
from pdev_core.model import rules
from pdev_core.model.devices import HOST
from pdev_core.model.op import Attrs
from pdev_core.model.scalars import Scalar
from pdev_core.model.values import Traced
from pdev_core.ops.declaring import Function, positional_names

_ARRAYS = (*ON_DEVICES, np.ndarray, list, Scalar)


@functools.cache
def out_position(function: Function) -> int:
    """How many arguments a call may have before one of them is `out`."""
    names = positional_names(function)
    return names.index("out") if "out" in names else sys.maxsize


def take_out(
    function: Function, args: Sequence[Any], kwargs: Attrs
) -> tuple[Any, Sequence[Any], dict[str, Any]]:
    """A call's `out`, and the other arguments, for a call that gives what belongs there."""
    names = positional_names(function)
    # Those that have a `dtype` just before their `out` are the ones that accumulate.
    accumulates = ("dtype", "out") in itertools.pairwise(names)
    cut = out_position(function) - accumulates
    args, kwargs = args[:cut], dict(zip(names[cut:], args[cut:]), **kwargs)
    out = kwargs.pop("out", None)
    if accumulates and out is not None:
        kwargs = widened(args[0] if args else kwargs[names[0]], out, kwargs)
    return out, args, kwargs


def widened(x: Any, out: Any, attrs: Attrs) -> dict[str, Any]:
    """The attributes of a sum or product of `x`. NumPy works in the dtype of a wider `out`."""
    are_arrays = all(isinstance(one, (*ON_DEVICES, np.ndarray)) for one in (x, out))
    if attrs.get("dtype") is not None or not are_arrays:
        return attrs
    kind = "c" if x.dtype.kind == "c" else "f"
    is_wider = out.dtype.kind == kind and x.dtype != out.dtype and np.can_cast(x.dtype, out.dtype)
    return {**attrs, "dtype": out.dtype} if is_wider else attrs


def _tiny(x: Any) -> Any:
    """An argument of the same rank and dtype, with one element: a zero, which suits an index."""
    if type(x) is Scalar:
        return x.value
    if type(x) is list:
        is_array = bool(x) and is_array_list(x)
        return _tiny(np.asarray(x)) if is_array else [substitute(y, _ARRAYS, _tiny) for y in x]
    if isinstance(x, np.ndarray):
        return np.zeros([1] * x.ndim, x.dtype)
    is_open = type(x._value) is Traced and x._value.spec.shapes is None
    return None if is_open else np.zeros([1] * len(shapes_of(x)[0]), x.dtype)


def _casting(function: Function, args: Any, kwargs: Attrs, dtype: Any) -> Any:
    """Each function has its own idea of which dtypes `out` may have. So NumPy is tried on tiny
    arguments, and raises its own error."""
    args, kwargs = substitute((tuple(args), kwargs), _ARRAYS, _tiny)
    try:
        shape = np.shape(rules.quietly(function, *args, **kwargs))
    except Exception:  # the call needs its real data
        return kwargs.get("casting", "same_kind")
    rules.quietly(function, *args, **kwargs, out=np.zeros(shape, dtype))
    return "unsafe"


def _as_ours(result: Any) -> Any:
    """NumPy has made it by itself, if only `out` lies on the devices."""
    return result if isinstance(result, ON_DEVICES) else asarray(result, device=HOST)


def deliver_as(function: Function, args: Any, kwargs: Attrs, out: Any, result: Any) -> Any:
    """Put the result of a call in `out`, if NumPy's function would."""
    dtype = _as_ours(result)._value.spec.dtype
    is_cast = isinstance(out, (*ON_DEVICES, np.ndarray)) and (dtype is None or dtype != out.dtype)
    return deliver(out, result, _casting(function, args, kwargs, out.dtype) if is_cast else "no")


def deliver(out: Any, result: Any, casting: str) -> Any:
    """Put a function's result in `out`. Only ufuncs broadcast to theirs."""
    if not isinstance(out, (*ON_DEVICES, np.ndarray)):
        raise TypeError(f"out must be a tensor or an array, not a {type(out).__name__}")
    result = _as_ours(result)
    shapes = [result.shape] if isinstance(result, GlobalArray) else result._value.spec.shapes
    for wanted, given in zip(shapes or (), itertools.cycle(shapes_of(out))):
        if wanted != given:
            raise ValueError(f"out has shape {given}, and the result has shape {wanted}")
    return overwrite(out, result, casting)
