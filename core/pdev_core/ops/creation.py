"""New tensors. They are made where the scope says, or at `device=`, and are replicated."""

from __future__ import annotations

import math
import operator
from typing import Any, cast

import numpy as np

from pdev_core.base.arrays import Array
from pdev_core.base.trees import find
from pdev_core.eager.conversion import Where, asarray
from pdev_core.eager.devices import default_device
from pdev_core.eager.dispatch import execute
from pdev_core.eager.global_array import ON_DEVICES, GlobalArray
from pdev_core.eager.moves import to_device
from pdev_core.eager.placement import choose_device
from pdev_core.eager.shapes import with_static_sizes
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.model import forms, primitives, rules
from pdev_core.model.forms import Axes, Form, Kind
from pdev_core.model.gradients import unchanged
from pdev_core.model.op import Attrs, Op, define
from pdev_core.ops import fallback
from pdev_core.ops.declaring import numpy_op

Axis = int | None  # If it is given, the result is a global array that is cut along it.


def _filled_rule(*, shape: Any, fill_value: Any, dtype: Any, order: Any) -> rules.Outline:
    shape = np.broadcast_shapes(shape)
    np.broadcast_to(fill_value, shape)
    return shape, np.full(np.shape(fill_value), fill_value, dtype, order).dtype


def _zeros_rule(*, shape: Any, dtype: Any, order: Any) -> rules.Outline:
    return np.broadcast_shapes(shape), np.zeros(0, dtype, order).dtype


def _arange(*, start: Any, stop: Any, step: Any, dtype: Any) -> Array:
    array: Array = np.arange(start, stop, step, dtype=dtype)
    return array


def _arange_rule(*, start: Any, stop: Any, step: Any, dtype: Any) -> rules.Outline | None:
    if not all(type(x) in (int, float) and abs(x) < 2**53 for x in (start, stop, step)):
        return None
    length = max(0, math.ceil((stop - start) / step))
    return (length,), np.result_type(start, stop, step) if dtype is None else np.dtype(dtype)


def _linspace_rule(*, num: int, **attrs: Any) -> rules.Outline:
    few = np.linspace(num=min(num, 2), **attrs)
    shape = list(few.shape)
    shape[attrs["axis"]] = num
    return tuple(shape), few.dtype


def _eye_rule(*, N: int, M: int | None, k: int, dtype: Any) -> rules.Outline:
    return np.broadcast_shapes((N, N if M is None else M)), np.eye(0, 0, k, dtype).dtype


def _frequencies(*, n: int, d: Any, dtype: Any, real: bool) -> Array:
    return np.asarray((np.fft.rfftfreq if real else np.fft.fftfreq)(n, d), dtype)


def _frequencies_rule(*, n: int, real: bool, **attrs: Any) -> rules.Outline:
    dtype = _frequencies(n=min(n, 2), real=real, **attrs).dtype
    return (operator.index(n) // 2 + 1 if real else n,), dtype


_ZEROS = primitives.zeros = define("zeros", np.zeros, forms.OPAQUE, _zeros_rule, scalar=False)
_ONES = primitives.ones = define("ones", np.ones, forms.OPAQUE, _zeros_rule, scalar=False)
_FULL = define("full", np.full, forms.OPAQUE, _filled_rule, scalar=False)
_ARANGE = define("arange", _arange, forms.OPAQUE, _arange_rule)
_LINSPACE = define("linspace", np.linspace, forms.OPAQUE, _linspace_rule)
_EYE = primitives.eye = define("eye", np.eye, forms.OPAQUE, _eye_rule)
_FREQUENCIES = define("fft.fftfreq", _frequencies, forms.OPAQUE, _frequencies_rule)


def _create(op: Op, device: Where, distribute: Axis = None, **attrs: Any) -> Any:
    if distribute is not None:
        target, static = default_device(device), with_static_sizes(attrs)
        if static is None:
            return GlobalArray._rules.distribute(
                _create(op, device, **attrs), target, distribute, None
            )
        return GlobalArray._rules.create(op, target, distribute, static)
    tensors = find(attrs, Tensor)
    target = choose_device(tensors) if device is None else default_device(device)
    static = with_static_sizes(attrs)
    if static is None:
        return asarray(fallback.call_as(op.kernel, op.name, "one array", (), attrs), device=target)
    if any(not tensor.replicated and tensor.device != target for tensor in tensors):
        return to_device(_create(op, None, **attrs), target)
    return wrap(execute(op, target, (), static))


def zeros(
    shape: Any,
    dtype: Any = None,
    order: str = "C",
    *,
    device: Where = None,
    distribute: Axis = None,
) -> Any:
    return _create(_ZEROS, device, distribute, shape=shape, dtype=dtype, order=order)


def empty(
    shape: Any,
    dtype: Any = None,
    order: str = "C",
    *,
    device: Where = None,
    distribute: Axis = None,
) -> Any:
    """Zeros, so that the copies of a replicated tensor are equal."""
    return zeros(shape, dtype, order, device=device, distribute=distribute)


def ones(
    shape: Any,
    dtype: Any = None,
    order: str = "C",
    *,
    device: Where = None,
    distribute: Axis = None,
) -> Any:
    return _create(_ONES, device, distribute, shape=shape, dtype=dtype, order=order)


def full(
    shape: Any,
    fill_value: Any,
    dtype: Any = None,
    order: str = "C",
    *,
    device: Where = None,
    distribute: Axis = None,
) -> Any:
    if isinstance(fill_value, ON_DEVICES) and distribute is not None:
        made = zeros(shape, dtype or fill_value.dtype, device=device, distribute=distribute)
        made[...] = fill_value
        return made
    if isinstance(fill_value, ON_DEVICES):
        filled: Any = np.broadcast_to(asarray(fill_value, dtype, device=device), shape)
        return filled.copy(order)
    return _create(
        _FULL, device, distribute, shape=shape, fill_value=fill_value, dtype=dtype, order=order
    )


def arange(
    start: Any,
    /,
    stop: Any = None,
    step: Any = 1,
    dtype: Any = None,
    *,
    device: Where = None,
    distribute: Axis = None,
) -> Any:
    if start is None:
        raise TypeError(
            "arange needs numbers, not None. For a length that differs between devices, use "
            "pdev.local_shape(t) in place of t.shape."
        )
    if stop is None:
        start, stop = 0, start
    return _create(_ARANGE, device, distribute, start=start, stop=stop, step=step, dtype=dtype)


def linspace(
    start: Any,
    stop: Any,
    /,
    num: Any = 50,
    endpoint: bool = True,
    *,
    dtype: Any = None,
    axis: int = 0,
    device: Where = None,
    distribute: Axis = None,
) -> Any:
    if find((start, stop), ON_DEVICES):  # so that they have gradients
        made = asarray(np.linspace(start, stop, num, endpoint, False, dtype, axis), device=device)
        if distribute is None:
            return made
        return GlobalArray._rules.distribute(made, made.device, distribute, None)
    return _create(
        _LINSPACE,
        device,
        distribute,
        start=start,
        stop=stop,
        num=num,
        endpoint=endpoint,
        dtype=dtype,
        axis=axis,
    )


def eye(
    n_rows: Any,
    n_cols: Any = None,
    /,
    k: int = 0,
    dtype: Any = None,
    *,
    device: Where = None,
    distribute: Axis = None,
) -> Any:
    return _create(_EYE, device, distribute, N=n_rows, M=n_cols, k=k, dtype=dtype)


def frequencies(n: Any, d: Any, dtype: Any, device: Where, real: bool) -> Tensor:
    return cast(Tensor, _create(_FREQUENCIES, device, n=n, d=d, dtype=dtype, real=real))


# Tensors like another


@rules.for_kernel
def _like_rule(
    kernel: rules.Kernel, x: Any, *fill: Any, shape: Any = None, **attrs: Any
) -> rules.Outline:
    shape = np.shape(x) if shape is None else np.broadcast_shapes(shape)
    for value in fill:
        np.broadcast_to(value, shape)
    return shape, rules.probe(kernel, x, *map(rules.emptied, fill), shape=0, **attrs).dtype


def _like_axes(inputs: forms.Ranks, results: forms.Ranks, attrs: Attrs) -> Axes:
    is_alike = attrs.get("shape") is None and inputs[0] == results[0]
    form = forms.ELEMENTWISE if is_alike else forms.OPAQUE
    return form.axes(inputs, results, attrs)


_LIKE = Form(Kind.ELEMENTWISE, _like_axes)
primitives.zeros_like = numpy_op(
    np.zeros_like, _LIKE, _like_rule, aliases=[np.empty_like], scalar=False, gradient=(None,)
)
primitives.ones_like = numpy_op(np.ones_like, _LIKE, _like_rule, scalar=False, gradient=(None,))
numpy_op(np.full_like, _LIKE, _like_rule, inputs=2, scalar=False, gradient=(None, unchanged))


def _like(function: Any, x: Any, *args: Any, device: Where, **kwargs: Any) -> Tensor:
    return asarray(function(asarray(x, device=device), *args, **kwargs), device=device)


def zeros_like(x: Any, /, dtype: Any = None, *, device: Where = None) -> Tensor:
    return _like(np.zeros_like, x, dtype=dtype, device=device)


def empty_like(x: Any, /, dtype: Any = None, *, device: Where = None) -> Tensor:
    return _like(np.zeros_like, x, dtype=dtype, device=device)


def ones_like(x: Any, /, dtype: Any = None, *, device: Where = None) -> Tensor:
    return _like(np.ones_like, x, dtype=dtype, device=device)


def full_like(x: Any, /, fill_value: Any, dtype: Any = None, *, device: Where = None) -> Tensor:
    return _like(np.full_like, x, fill_value, dtype=dtype, device=device)
