"""Every ufunc, NumPy's or another library's, with its methods and keywords."""

from __future__ import annotations

import functools
import math
import operator
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from pdev_core.base.arrays import SMALL_PRODUCT, Array, suit_blas
from pdev_core.base.trees import find
from pdev_core.eager.aliasing.writes import overwrite, write
from pdev_core.eager.placement import apply
from pdev_core.eager.tensor import Tensor
from pdev_core.eager.transfer.download import known_spec
from pdev_core.model import rules
from pdev_core.model.op import OPS, WRITE, Op, Shortcut, Store, define
from pdev_core.numpy_api.outputs import deliver, widened
from pdev_core.ops import fallback, indexing, special
from pdev_core.ops.composing import operand, through


def _core_rule(ufunc: np.ufunc) -> rules.Rule:
    """The rule of a ufunc with core dimensions, read from a signature such as `(n),(n)->()`."""
    signature = ufunc.signature
    assert signature is not None
    takes, gives = (
        [re.findall(r"[\w?]+", core) for core in re.findall(r"\((.*?)\)", side)]
        for side in signature.split("->")
    )

    def rule(*inputs: Any, **attrs: Any) -> Any:
        named = {name for core in takes for name in core}
        if ufunc.nout > 1 or not named >= set(gives[0]) or any(map(str.isdigit, named)):
            return None
        if attrs:  # such as axis=
            return rules.miniature(ufunc)(*inputs, **attrs)
        dtype = rules.dtype_of(rules.probe(ufunc, *[rules.shrunk(x, 0) for x in inputs]))
        sizes: dict[str, int] = {}
        batches = []
        for x, core in zip(inputs, takes):
            if x.ndim < len(core):
                core = [name for name in core if not name.endswith("?")]
            batches.append(x.shape[: x.ndim - len(core)])
            for name, size in zip(core, x.shape[x.ndim - len(core) :]):
                if sizes.setdefault(name, size) != size:
                    raise ValueError(
                        f"{ufunc.__name__}: shapes {' and '.join(str(x.shape) for x in inputs)} "
                        f"have a mismatch in core dimension {name} of {signature}"
                    )
        core_shape = [sizes[name] for name in gives[0] if name in sizes]
        return (*np.broadcast_shapes(*batches), *core_shape), dtype

    return rule


def product_flops(a: Any, b: Any, **attrs: Any) -> float:
    """About this many, for a product that sums over `a`'s last axis."""
    inner = np.shape(a)[-1] if np.ndim(a) else 1
    shared_batch = min(math.prod(np.shape(a)[:-2]), math.prod(np.shape(b)[:-2]))
    return 2 * np.size(a) * np.size(b) / max(inner * shared_batch, 1)


def _stacked_product(a: Array, b: Array, *, out: Array) -> None:
    """NumPy would call BLAS for each matrix of `a`, and each call would rearrange `b` anew."""
    if a.flags.c_contiguous:
        a, out = a.reshape(-1, a.shape[-1]), out.reshape(-1, out.shape[-1])
    np.matmul(a, b, out)


def _matmul_shortcut(result: Array, a: Array, b: Array, **attrs: Any) -> Shortcut | None:
    if attrs or b.ndim != 2 or not suit_blas(result, a, b):
        return None
    if a.ndim > 2 and b.size:
        return Shortcut(_stacked_product)
    return Shortcut(np.ndarray.dot) if a.ndim == 2 and result.nbytes < SMALL_PRODUCT else None


def _properties(ufunc: np.ufunc) -> dict[str, Any]:
    properties: dict[str, Any] = {
        "rule": rules.broadcasting(ufunc) if ufunc.signature is None else _core_rule(ufunc),
        "results": (lambda _: ufunc.nout) if ufunc.nout > 1 else None,
    }
    if ufunc is np.matmul:
        properties.update(flops=product_flops, c_order="always", shortcut=_matmul_shortcut)
    return properties


class _UfuncOps(dict[np.ufunc, Op]):
    def __missing__(self, ufunc: np.ufunc) -> Op:
        op = self[ufunc] = Op(ufunc.__name__, ufunc, **_properties(ufunc))
        op.gradient = special.gradient_of(ufunc)
        return op


UFUNC_OPS = _UfuncOps(
    (ufunc, define(ufunc.__name__, ufunc, **_properties(ufunc)))
    for ufunc in dict.fromkeys(x for x in vars(np).values() if isinstance(x, np.ufunc))
)

EQUALITY_OPS: dict[np.ufunc, Op] = {
    ufunc: define(f"operator.{kernel.__name__}", kernel, rules.broadcasting(kernel))
    for ufunc, kernel in [(np.equal, operator.eq), (np.not_equal, operator.ne)]
}


def _update(ufunc: np.ufunc, target: Array, *others: Any) -> None:
    ufunc(target, *others, out=target)


def _writing_rule(kernel: rules.Kernel) -> rules.Rule:
    def rule(target: Array, *others: Any, **attrs: Any) -> None:
        shape = np.broadcast_shapes(target.shape, *map(np.shape, others))
        if shape != target.shape:
            raise ValueError(
                f"non-broadcastable output operand with shape {target.shape} doesn't match the "
                f"broadcast shape {shape}"
            )
        rules.probe(kernel, *map(rules.emptied, (target, *others)), **attrs)

    return rule


@functools.cache
def _in_place_op(ufunc: np.ufunc) -> Op:
    kernel = functools.partial(_update, ufunc)
    rule, gradient = _writing_rule(kernel), UFUNC_OPS[ufunc].gradient
    return Op(ufunc.__name__, kernel, rule, gradient, WRITE, store=lambda: Store(ufunc))


def _update_where(ufunc: np.ufunc, target: Array, where: Any, *inputs: Any, **kwargs: Any) -> None:
    ufunc(*inputs, out=target, where=where, **kwargs)


def _chosen(ufunc: np.ufunc, others: Any, where: Any, *inputs: Any, **kwargs: Any) -> Any:
    """A call with `where=`, in ops that have gradients. What it leaves out is never computed."""
    inputs = tuple(np.where(where, x, True) if isinstance(x, Tensor) else x for x in inputs)
    return np.where(where, ufunc(*inputs, **kwargs), others)


@functools.cache
def _masked_op(ufunc: np.ufunc) -> Op:
    kernel = functools.partial(_update_where, ufunc)
    gradient = through(functools.partial(_chosen, ufunc))
    return Op(f"{ufunc.__name__} with where=", kernel, _writing_rule(kernel), gradient, WRITE)


def in_place(ufunc: np.ufunc, target: Tensor, other: Any) -> Any:
    """`target += other`, and its like."""
    if target._value.spec.scalar and known_spec(target._value).scalar:
        return apply(UFUNC_OPS[ufunc], target, other)
    return _call_into(ufunc, (target, other), (target,), {})


def _refuse_cast(ufunc: Any, inputs: Sequence[Any], outs: Sequence[Any], kwargs: Any) -> None:
    """Have NumPy raise its own error, whose type is private."""
    given = [type(x) if type(x) in (int, float, complex) else operand(x).dtype for x in inputs]
    signature = kwargs.get("signature") or (None,) * ufunc.nin + (kwargs.get("dtype"),) * ufunc.nout
    dtypes = (*given, *[getattr(x, "dtype", None) for x in outs])
    ufunc.resolve_dtypes(dtypes, signature=signature, casting=kwargs.get("casting", "same_kind"))


def _call_into(ufunc: np.ufunc, inputs: Sequence[Any], outs: Sequence[Any], kwargs: Any) -> Any:
    elementwise = ufunc.nout == 1 and ufunc.signature is None
    if elementwise and isinstance(outs[0], Tensor):
        if outs[0] is inputs[0] and not kwargs:
            write(_in_place_op(ufunc), *inputs)
            return outs[0]
        if "where" in kwargs:
            write(_masked_op(ufunc), outs[0], kwargs.pop("where"), *inputs, **kwargs)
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


def _where(ufunc: np.ufunc, where: Any, *inputs: Any, **kwargs: Any) -> Any:
    """NumPy leaves the other elements unset. Zeros keep the copies of a replicated tensor equal."""
    results = ufunc(*inputs, where=where, out=(None,) * ufunc.nout, **kwargs)
    if ufunc.nout == 1:
        return np.where(where, results, np.zeros_like(results))
    return tuple(np.where(where, result, np.zeros_like(result)) for result in results)


@functools.cache
def _where_op(ufunc: np.ufunc) -> Op:
    kernel = functools.partial(_where, ufunc)
    name = f"{ufunc.__name__} with where="
    gradient = through(functools.partial(_chosen, ufunc, 0)) if ufunc.nout == 1 else None
    return Op(name, kernel, rules.broadcasting(kernel), gradient, results=UFUNC_OPS[ufunc].results)


def _call(ufunc: np.ufunc, inputs: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if "where" in kwargs:
        attrs = dict(kwargs)
        return apply(_where_op(ufunc), attrs.pop("where"), *inputs, **attrs)
    return apply(UFUNC_OPS[ufunc], *inputs, **kwargs)


# The methods

# The functions that these methods equal, given an axis, and whose gradients they share.
_SAME_AS = {
    "add.reduce": "sum",
    "multiply.reduce": "prod",
    "maximum.reduce": "max",
    "minimum.reduce": "min",
    "add.accumulate": "cumsum",
    "multiply.accumulate": "cumprod",
}


def _method(ufunc: np.ufunc, name: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(ufunc, name)(*args, **kwargs)


def _reduceat_rule(kernel: rules.Kernel) -> rules.Rule:
    def rule(x: Any, indices: Any, **attrs: Any) -> rules.Outline:
        dtype = kernel(rules.shrunk(x), rules.shrunk(indices, 0), **attrs).dtype
        shape = list(x.shape)
        shape[attrs["axis"]] = len(indices)
        return tuple(shape), dtype

    return rule


_METHOD_RULES: dict[str, Any] = {
    "reduce": rules.reducing,
    "accumulate": rules.along_axis,
    "reduceat": _reduceat_rule,
}


@functools.cache
def method_op(ufunc: np.ufunc, method: str) -> Op:
    kernel, name = functools.partial(_method, ufunc, method), f"{ufunc.__name__}.{method}"
    gradient = OPS[_SAME_AS[name]].gradient if name in _SAME_AS else None
    return Op(name, kernel, _METHOD_RULES[method](kernel), gradient)


def variants(ufunc: np.ufunc) -> list[Op]:
    """The ops of a ufunc that are not in the table."""
    methods = [method_op(ufunc, method) for method in _METHOD_RULES]
    return [
        _in_place_op(ufunc),
        _masked_op(ufunc),
        _where_op(ufunc),
        indexing.at_op(ufunc),
        *methods,
    ]


def _outer_inputs(*inputs: Any) -> tuple[Any, Any]:
    a, b = map(operand, inputs)
    return a[(..., *[None] * b.ndim)], b


def call(ufunc: np.ufunc, method: str, inputs: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """What NumPy's `__array_ufunc__` asks for."""
    outs = kwargs.pop("out", None)
    if method == "outer":
        method, inputs = "__call__", _outer_inputs(*inputs)
    if method == "__call__":
        return _call_into(ufunc, inputs, outs, kwargs) if outs else _call(ufunc, inputs, kwargs)
    name = f"{ufunc.__name__}.{method}"
    if method == "at":
        if isinstance(inputs[0], Tensor):
            return indexing.update_at(ufunc, *inputs)
        return fallback.call_as(ufunc.at, name, "on host", inputs, kwargs)
    for keyword in ("array", "indices"):  # given by name, they are among the inputs as well
        kwargs.pop(keyword, None)
    kwargs.setdefault("axis", 0)
    if outs and "dd->d" in ufunc.types:
        kwargs = widened(inputs[0], outs[0], kwargs)
    if "where" in kwargs and name in _SAME_AS and kwargs.get("dtype") is None:
        kwargs.pop("dtype", None)
        result = getattr(np, _SAME_AS[name])(*inputs, **kwargs)
    elif find(kwargs, Tensor) or "where" in kwargs:
        result = fallback.call_as(_method, name, "one array", [ufunc, method, *inputs], kwargs)
    else:
        result = apply(method_op(ufunc, method), *inputs, **kwargs)
    return deliver(outs[0], result, "unsafe") if outs else result
