"""The shapes of ragged tensors, as per-device integers and as attributes."""

from __future__ import annotations

from typing import Any

import numpy as np

from pdev_core.base.arrays import Shape
from pdev_core.base.trees import find, substitute
from pdev_core.eager.global_array import holds_global
from pdev_core.eager.placement import apply_where_it_lies
from pdev_core.eager.recording import read
from pdev_core.eager.tensor import Tensor
from pdev_core.eager.transfer.download import fetch
from pdev_core.eager.transfer.upload import upload
from pdev_core.model import forms
from pdev_core.model.attributes import Dimension, PerDevice, are_plain, per_rank
from pdev_core.model.op import Attrs, define
from pdev_core.model.values import Value


class _Size(Tensor):
    """A per-device integer whose values the caller knows, so that using it waits for nothing."""

    __slots__ = ("_known",)

    _known: tuple[Value, PerDevice | Dimension]


def _length(x: Any, *, axis: int) -> Any:
    return np.int64(x.shape[axis])


_LENGTH = define("length", _length, forms.OPAQUE, lambda x, axis: ((), np.dtype(np.int64)))


def local_shape(t: Any) -> tuple[Any, ...]:
    """`t.shape`, with a per-device integer in place of each None."""
    if not isinstance(t, Tensor):
        return tuple(np.shape(t))
    shape = list(t.shape)
    for axis in [axis for axis, length in enumerate(shape) if length is None]:
        lengths = [one[axis] for one in t.shapes]
        static: PerDevice | Dimension = PerDevice(lengths)
        if None in lengths:  # in a trace from specs
            static = Dimension(read(t), axis)
            value = apply_where_it_lies(_LENGTH, t, axis=axis)._value
        else:
            value = upload(t.device, list(map(np.asarray, lengths)), np.dtype(np.int64), False)
        size = shape[axis] = object.__new__(_Size)
        size._value, size._views, size._known = value, None, (value, static)
    return tuple(shape)


def static_shape(tensor: Tensor) -> Any:
    """A tensor's shapes as an op's attribute."""
    return per_rank(tensor.shapes)


def shapes_of(x: Any) -> tuple[Shape, ...]:
    return x.shapes if isinstance(x, Tensor) else (np.shape(x),)


def shapes_by_device(*arrays: Any) -> list[tuple[Shape, ...]]:
    """For each device, the shapes that these tensors, arrays and scalars have there."""
    each = list(map(shapes_of, arrays))
    count = max(map(len, each))
    return list(zip(*[shapes * (count // len(shapes)) for shapes in each]))


def _is_integer_scalar(tensor: Tensor) -> bool:
    return tensor.dtype.kind in "iu" and set(tensor.shapes) == {()}


def _static(tensor: Tensor) -> Any:
    if isinstance(tensor, _Size) and tensor._known[0] is tensor._value:
        return tensor._known[1]
    values = [int(array) for array in fetch(tensor._value)]
    return values[0] if tensor.replicated else PerDevice(values)


def with_static_sizes(attrs: Attrs) -> dict[str, Any] | None:
    """Attributes with their integer scalar tensors read, or None if they hold other tensors."""
    if are_plain(attrs):
        return attrs
    attrs = {name: tuple(x) if type(x) is range else x for name, x in attrs.items()}
    shape = attrs.get("shape")
    if isinstance(shape, (tuple, list)) and any(length is None for length in shape):
        raise TypeError(
            f"the shape {tuple(shape)} has None where devices differ. Use pdev.local_shape(t) in "
            "place of t.shape, or -1 in a reshape."
        )
    tensors = find(attrs, Tensor)
    if holds_global(attrs) or not all(map(_is_integer_scalar, tensors)):
        return None
    static: dict[str, Any] = substitute(attrs, Tensor, _static) if tensors else attrs
    return static
