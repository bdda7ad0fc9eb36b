"""Reducing the devices' arrays: NumPy's answer for them stacked, always added up in rank order."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pdev_core.base.arrays import Array, DType, Shape

UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "mean": np.add,
    "any": np.logical_or,
    "all": np.logical_and,
}
_FEW = 4  # devices, up to which a call for each is quicker than one reduction


def check_op(op: Any) -> None:
    if not isinstance(op, str) or op not in UFUNCS:
        raise ValueError(f"op must be one of {', '.join(map(repr, UFUNCS))}, not {op!r}")


@functools.lru_cache(1024)
def result_dtype(op: str, dtype: DType) -> DType:
    result: DType = getattr(np, op)(np.zeros((1, 1), dtype), axis=0).dtype
    return result


def fold(op: str, parts: Sequence[Array], out: Array | None = None) -> Array:
    ufunc, dtype = UFUNCS[op], result_dtype(op, parts[0].dtype)
    if out is None:
        out = np.empty(parts[0].shape, dtype)
    total = np.empty(out.shape, np.float32) if dtype == np.float16 else out
    partial = parts[0]
    if len(parts) == 1 or partial.dtype != total.dtype:
        np.copyto(total, partial, "unsafe")
        partial = total
    for part in parts[1:]:
        partial = ufunc(partial, part, out=total)
    if op == "mean":
        np.divide(total, len(parts), out=total)
    if total is not out:
        np.copyto(out, total, "unsafe")
    return out


def fold_each(op: str, letters: Sequence[Sequence[Array]]) -> list[Array]:
    """For each place in the devices' letters, the reduction of their arrays there."""
    return [fold(op, parts) for parts in zip(*letters)]


def as_stack(rows: Array, like: Array) -> Array:
    """Rows of bytes, one for each device, as arrays like this one."""
    return rows[:, : like.nbytes].view(like.dtype).reshape(len(rows), *like.shape, copy=False)


def bound_fold(op: str, stack: Array) -> Callable[[], Any]:
    """`fold` of a buffer's rows, to call again and again with as little Python as it can have."""
    dtype, parts = stack.dtype, [stack[rank, ...] for rank in range(len(stack))]
    if len(parts) == 1 or op == "mean" or dtype == np.float16 or result_dtype(op, dtype) != dtype:
        return functools.partial(fold, op, parts)
    ufunc = UFUNCS[op]
    if len(parts) <= _FEW:
        return functools.partial(functools.reduce, ufunc, parts)
    if parts[0].size == 1:  # `reduce` would add these in pairs, and not in order
        return lambda: ufunc.accumulate(stack)[-1].copy()
    return functools.partial(ufunc.reduce, stack, initial=None)


def identity(op: str, shape: Shape, dtype: DType) -> Array:
    """The reduction of no arrays."""
    dtype = result_dtype(op, dtype)
    value: Any = UFUNCS[op].identity
    if op in ("min", "max") and dtype.kind in "biuf":
        if dtype.kind in "iu":
            value = np.iinfo(dtype).max if op == "min" else np.iinfo(dtype).min
        else:
            value = op == "min" if dtype.kind == "b" else np.inf if op == "min" else -np.inf
    if value is None or op == "mean":
        raise ValueError(f"{op!r} of {dtype} has no identity for device 0: use exclusive=False")
    return np.full(shape, value, dtype)
