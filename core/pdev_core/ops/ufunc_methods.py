"""The ops that each ufunc has besides its own: in place, with `where=`, and its methods."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from pdev_core.base.arrays import Array
from pdev_core.eager.tensor import Tensor
from pdev_core.model import forms, rules
from pdev_core.model.forms import Form, normal_axes
from pdev_core.model.gradients import Gradient
from pdev_core.model.op import OPS, WRITE, Op, Store
from pdev_core.ops import indexing
from pdev_core.ops.composing import along, nonzero, through
from pdev_core.ops.declaring import Function
from pdev_core.ops.reductions import restored
from pdev_core.ops.scans import accumulated
from pdev_core.ops.ufuncs import UFUNC_OPS, floored


def _update(ufunc: np.ufunc, target: Array, *others: Any) -> None:
    ufunc(target, *others, out=target)


@rules.for_kernel
def _writing_rule(kernel: rules.Kernel, target: Array, *others: Any, **attrs: Any) -> None:
    shape = np.broadcast_shapes(target.shape, *map(np.shape, others))
    if shape != target.shape:
        raise ValueError(
            f"non-broadcastable output operand with shape {target.shape} doesn't match the "
            f"broadcast shape {shape}"
        )
    rules.probe(kernel, *map(rules.emptied, (target, *others)), **attrs)


@functools.cache
def in_place_op(ufunc: np.ufunc) -> Op:
    kernel = functools.partial(_update, ufunc)
    rule, gradient = _writing_rule(kernel), UFUNC_OPS[ufunc].gradient
    return Op(
        ufunc.__name__, kernel, forms.ELEMENTWISE, rule, gradient, WRITE, store=lambda: Store(ufunc)
    )


def _update_where(ufunc: np.ufunc, target: Array, where: Any, *inputs: Any, **kwargs: Any) -> None:
    ufunc(*inputs, out=target, where=where, **kwargs)


def _chosen(ufunc: np.ufunc, others: Any, where: Any, *inputs: Any, **kwargs: Any) -> Any:
    """A call with `where=`, in ops that have gradients. What it leaves out is never computed."""
    inputs = tuple(np.where(where, x, True) if isinstance(x, Tensor) else x for x in inputs)
    return np.where(where, ufunc(*inputs, **kwargs), others)


@functools.cache
def masked_op(ufunc: np.ufunc) -> Op:
    kernel = functools.partial(_update_where, ufunc)
    name = f"{ufunc.__name__} with where="
    gradient = through(functools.partial(_chosen, ufunc))
    return Op(name, kernel, forms.ELEMENTWISE, _writing_rule(kernel), gradient, WRITE)


def _where(ufunc: np.ufunc, where: Any, *inputs: Any, **kwargs: Any) -> Any:
    """NumPy leaves the other elements unset. Zeros keep the copies of a replicated tensor equal."""
    results = ufunc(*inputs, where=where, out=(None,) * ufunc.nout, **kwargs)
    if ufunc.nout == 1:
        return np.where(where, results, np.zeros_like(results))
    return tuple(np.where(where, result, np.zeros_like(result)) for result in results)


@functools.cache
def where_op(ufunc: np.ufunc) -> Op:
    kernel = functools.partial(_where, ufunc)
    name = f"{ufunc.__name__} with where="
    gradient = through(functools.partial(_chosen, ufunc, 0)) if ufunc.nout == 1 else None
    rule, results = rules.broadcasting(kernel), UFUNC_OPS[ufunc].results
    return Op(name, kernel, forms.ELEMENTWISE, rule, gradient, results=results)


# The methods

# The functions that these methods equal, given an axis, and whose gradients they share.
SAME_AS = {
    "add.reduce": "sum",
    "multiply.reduce": "prod",
    "maximum.reduce": "max",
    "minimum.reduce": "min",
    "add.accumulate": "cumsum",
    "multiply.accumulate": "cumprod",
}


def call_method(ufunc: np.ufunc, name: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(ufunc, name)(*args, **kwargs)


_METHODS: dict[str, tuple[Form, Any]] = {
    "reduce": (forms.REDUCTION, rules.reducing),
    "accumulate": (forms.SCAN, rules.along_axis),
    "reduceat": (forms.OPAQUE, functools.partial(rules.miniature, fill=np.zeros)),
}


def _reduced(ufunc: np.ufunc) -> Any:
    def last_of_accumulation(
        x: Any, axis: Any = 0, keepdims: bool = False, initial: Any = None, **attrs: Any
    ) -> Any:
        axes = normal_axes(axis, x.ndim)
        for one in axes:
            if initial is not None and one == axes[-1]:
                first = np.full_like(x[along(one, slice(1))], initial)
                x = np.concatenate([first, x], one)
            x = ufunc.accumulate(x, one)[along(one, slice(-1, None))]
        return np.sum(x, axes, keepdims=keepdims)  # of one element, or of none in an empty shard

    return through(last_of_accumulation)


def _shared_by(share: Function) -> Any:
    """The gradient of a reduction in which an element's slope follows from it and the result."""

    def rule(g: Any, r: Any, x: Any, axis: Any = 0, keepdims: bool = False, **attrs: Any) -> Any:
        return restored(g, axis, keepdims) * share(x, restored(r, axis, keepdims))

    return (rule,)


# These are quicker than going through the accumulation.
_DIRECT_GRADIENTS: dict[str, Gradient | None] = {
    "logaddexp.reduce": _shared_by(lambda x, r: np.exp(x - floored(r))),
    "logaddexp2.reduce": _shared_by(lambda x, r: np.exp2(x - floored(r))),
    "hypot.reduce": _shared_by(lambda x, r: x / nonzero(r)),
    "fmax.reduce": OPS["nanmax"].gradient,
    "fmin.reduce": OPS["nanmin"].gradient,
}


def _folds(ufunc: np.ufunc) -> bool:
    """Whether this is one of NumPy's own, whose `reduce` and `accumulate` have gradients."""
    is_numpys = OPS.get(ufunc.__name__) is UFUNC_OPS[ufunc]
    return is_numpys and (ufunc.nin, ufunc.nout, ufunc.signature) == (2, 1, None)


def _method_gradient(ufunc: np.ufunc, method: str, name: str) -> Gradient | None:
    if method == "reduceat" or not _folds(ufunc):
        return None
    if "dd->d" not in ufunc.types:
        return (None,)
    if name in SAME_AS:
        return OPS[SAME_AS[name]].gradient
    general: Gradient = _reduced(ufunc) if method == "reduce" else (accumulated(ufunc),)
    return _DIRECT_GRADIENTS.get(name, general)


@functools.cache
def method_op(ufunc: np.ufunc, method: str) -> Op:
    kernel, name = functools.partial(call_method, ufunc, method), f"{ufunc.__name__}.{method}"
    form, rule = _METHODS[method]
    extremes = np.maximum, np.minimum, np.fmax, np.fmin
    is_associative = ufunc.identity is not None or ufunc in extremes
    gradient, combiner = _method_gradient(ufunc, method, name), ufunc if is_associative else None
    return Op(name, kernel, form, rule(kernel), gradient, combiner=combiner)


for _ufunc in filter(_folds, list(UFUNC_OPS)):
    OPS.update({op.name: op for op in [method_op(_ufunc, how) for how in ("reduce", "accumulate")]})


def variants(ufunc: np.ufunc) -> list[Op]:
    """The ops of a ufunc that are not in the table."""
    methods = [method_op(ufunc, method) for method in _METHODS]
    return [
        in_place_op(ufunc),
        masked_op(ufunc),
        where_op(ufunc),
        indexing.at_op(ufunc),
        *methods,
    ]
