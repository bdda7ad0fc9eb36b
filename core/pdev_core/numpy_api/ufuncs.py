"""How a call of a ufunc, or of one of its methods, finds its op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from pdev_core.base.trees import find
from pdev_core.eager.aliasing.writes import overwrite, write
from pdev_core.eager.global_array import ON_DEVICES, holds_global
from pdev_core.eager.placement import apply
from pdev_core.eager.tensor import Tensor
from pdev_core.eager.transfer.download import resolve
from pdev_core.model.op import Attrs
from pdev_core.numpy_api.indexing import update_at
from pdev_core.numpy_api.outputs import deliver, widened
from pdev_core.ops import fallback
from pdev_core.ops.composing import operand
from pdev_core.ops.ufunc_methods import (
    SAME_AS,
    call_method,
    in_place_op,
    masked_op,
    method_op,
    where_op,
)
from pdev_core.ops.ufuncs import UFUNC_OPS


def in_place(ufunc: np.ufunc, target: Tensor, other: Any) -> Any:
    """`target += other`, and its like."""
    if target._value.spec.scalar and () in resolve(target._value)[1]:
        return apply(UFUNC_OPS[ufunc], target, other)
    return _call_into(ufunc, (target, other), (target,), {})


def _refuse_cast(ufunc: Any, inputs: Sequence[Any], outs: Sequence[Any], kwargs: Attrs) -> None:
    """Have NumPy raise its own error, whose type is private."""
    given = [type(x) if type(x) in (int, float, complex) else operand(x).dtype for x in inputs]
    signature = kwargs.get("signature") or (None,) * ufunc.nin + (kwargs.get("dtype"),) * ufunc.nout
    dtypes = (*given, *[getattr(x, "dtype", None) for x in outs])
    ufunc.resolve_dtypes(dtypes, signature=signature, casting=kwargs.get("casting", "same_kind"))


def _call_into(ufunc: np.ufunc, inputs: Sequence[Any], outs: Sequence[Any], kwargs: Attrs) -> Any:
    elementwise = ufunc.nout == 1 and ufunc.signature is None
    if elementwise and isinstance(outs[0], ON_DEVICES):
        if outs[0] is inputs[0] and not kwargs:
            write(in_place_op(ufunc), *inputs)
            return outs[0]
        if "where" in kwargs:
            write(masked_op(ufunc), outs[0], kwargs.pop("where"), *inputs, **kwargs)
            return outs[0]
    results = _call(ufunc, inputs, kwargs)
    results = list(results) if ufunc.nout > 1 else [results]
    casting = kwargs.get("casting", "same_kind")
    for result, out in zip(results, outs):
        dtype = result._value.spec.dtype
        if dtype is not None and not np.can_cast(dtype, getattr(out, "dtype", dtype), casting):
            _refuse_cast(ufunc, inputs, outs, kwargs)
    for position, out in enumerate(outs):
        if out is not None:
            if "where" in kwargs:
                np.copyto(out, results[position], casting, kwargs["where"])
            else:
                overwrite(out, results[position], casting)
            results[position] = out
    return tuple(results) if ufunc.nout > 1 else results[0]


def _call(ufunc: np.ufunc, inputs: Sequence[Any], kwargs: Attrs) -> Any:
    if "where" in kwargs:
        attrs = dict(kwargs)
        return apply(where_op(ufunc), attrs.pop("where"), *inputs, **attrs)
    return apply(UFUNC_OPS[ufunc], *inputs, **kwargs)


def call(ufunc: np.ufunc, method: str, inputs: Sequence[Any], kwargs: Attrs) -> Any:
    """What NumPy's `__array_ufunc__` asks for."""
    outs = kwargs.pop("out", None)
    if method == "outer":
        a, b = map(operand, inputs)
        method, inputs = "__call__", (a[(..., *[None] * b.ndim)], b)
    if method == "__call__":
        return _call_into(ufunc, inputs, outs, kwargs) if outs else _call(ufunc, inputs, kwargs)
    name = f"{ufunc.__name__}.{method}"
    if method == "at":
        if isinstance(inputs[0], ON_DEVICES) or holds_global(inputs):
            return update_at(ufunc, *inputs)
        return fallback.call_as(ufunc.at, name, "on host", inputs, kwargs)
    for keyword in ("array", "indices"):  # given by name, they are among the inputs as well
        kwargs.pop(keyword, None)
    kwargs.setdefault("axis", 0)
    if outs and "dd->d" in ufunc.types:
        kwargs = widened(inputs[0], outs[0], kwargs)
    if "where" in kwargs and name in SAME_AS and kwargs.get("dtype") is None:
        kwargs.pop("dtype", None)
        result = getattr(np, SAME_AS[name])(*inputs, **kwargs)
    elif find(kwargs, ON_DEVICES) or "where" in kwargs:
        result = fallback.call_as(call_method, name, "one array", [ufunc, method, *inputs], kwargs)
    else:
        result = apply(method_op(ufunc, method), *inputs, **kwargs)
    return deliver(outs[0], result, "unsafe") if outs else result
