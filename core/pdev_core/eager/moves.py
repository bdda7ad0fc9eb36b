"""Tensors between devices and kinds."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from pdev_core.base.arrays import Array, Shape, split_lengths
from pdev_core.base.errors import PlacementError
from pdev_core.base.trees import tree_map
from pdev_core.eager.devices import as_device
from pdev_core.eager.dispatch import execute
from pdev_core.eager.global_array import GlobalArray
from pdev_core.eager.placement import apply, apply_where_it_lies, move
from pdev_core.eager.recording import read
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.eager.transfer.copy import assemble
from pdev_core.eager.transfer.download import known_spec
from pdev_core.model import forms, primitives
from pdev_core.model.attributes import PerDevice, per_rank
from pdev_core.model.devices import Device
from pdev_core.model.gradients import Joint, unchanged
from pdev_core.model.op import TRANSFER, define
from pdev_core.model.values import Spec, Value, spec_of

_UNCHANGED: dict[str, Any] = {
    "form": forms.ELEMENTWISE,
    "rule": lambda x: (x.shape, x.dtype),
    "gradient": (unchanged,),
    "scalar": False,
    "is_identity": "always",
}
IDENTITY = define("identity", np.asarray, **_UNCHANGED)
PER_DEVICE = define("per_device", np.asarray, **_UNCHANGED, replicated=False)


def identity(tensor: Tensor) -> Tensor:
    return apply_where_it_lies(IDENTITY, tensor)


def per_device(t: Any) -> Any:
    """N copies of one value, which are then free to differ."""
    t = tree_map(lambda x: x._rules.gathered(x, "") if isinstance(x, GlobalArray) else x, t)
    return tree_map(lambda x: apply(PER_DEVICE, np.asarray(x) if np.isscalar(x) else x), t)


def own_rows(tensor: Tensor, lengths: Sequence[int], axis: int) -> Tensor:
    """Each device's part of a replicated tensor that is cut into pieces of these lengths."""
    bounds = [0, *itertools.accumulate(lengths)]
    rows = slice(PerDevice(bounds[:-1]), PerDevice(bounds[1:]))
    return tensor[(slice(None),) * normalize_axis_index(axis, tensor.ndim) + (rows,)]


def split(tensor: Tensor, axis: int) -> Tensor:
    """Each device's part of a replicated tensor, as `np.array_split` cuts it."""
    length = tensor.shape[normalize_axis_index(axis, tensor.ndim)]
    part = own_rows(tensor, split_lengths(length, tensor.device._group.size), axis)
    return apply_where_it_lies(primitives.copy, part)


def _only_on(x: Array, *, keep: bool, shape: Shape) -> Array:
    return x if keep else np.zeros(shape, x.dtype)


def _only_on_gradient(g: Any, _result: Any, _x: Any, *, keep: Any, shape: Any) -> Any:
    return apply(ONLY_ON, g, keep=keep, shape=per_rank(_x.shapes))


ONLY_ON = define(
    "only_on",
    _only_on,
    forms.OPAQUE,
    lambda x, keep, shape: (shape, x.dtype),
    gradient=(_only_on_gradient,),
)


def only_on(tensor: Tensor, ranks: Sequence[int], shapes: Sequence[Shape]) -> Tensor:
    """A tensor of these shapes, which is `tensor` on these devices and zeros on the others."""
    keep = PerDevice(rank in ranks for rank in range(len(shapes)))
    return apply_where_it_lies(ONLY_ON, tensor, keep=keep, shape=per_rank(shapes))


def to_device(tensor: Tensor, device: str | Device) -> Tensor:
    return wrap(move(read(tensor), as_device(device)))


def _component_spec(part: Device, whole: Spec) -> Spec:
    ranks = map(whole.group.names.index, part._group.names)
    shapes = whole.shapes and tuple(whole.shapes[rank] for rank in ranks)
    return spec_of(part._group, whole.replicated, whole.dtype, shapes)


def _component_gradient(
    gs: Sequence[Any], _results: Any, _inputs: Any, wanted: Sequence[bool]
) -> list[Tensor]:
    (g,), (whole,) = gs, _inputs
    if whole.replicated:
        return [to_device(g, whole.device)]
    pieces = []
    for part in map(as_device, whole.device._parts):
        shapes = _component_spec(part, known_spec(whole._value)).shapes or ()
        attrs = {"shape": per_rank(shapes), "dtype": whole.dtype, "order": "C"}
        pieces.append(g if part == g.device else wrap(execute(primitives.zeros, part, (), attrs)))
    return [from_components(whole.device, pieces)]


COMPONENT = define(
    "component",
    lambda part, value: assemble(part, [value] * part._group.size, value.spec.replicated),
    forms.OPAQUE,
    _component_spec,
    gradient=Joint(_component_gradient, exact=True),
    role=TRANSFER,
)


def components(tensor: Tensor) -> tuple[Tensor, ...]:
    value = read(tensor)
    value.device._check_open()
    if not value.device._group.parallel:
        return (identity(tensor),)
    return tuple(wrap(execute(COMPONENT, as_device(p), [value], {})) for p in value.device._parts)


def _pack(device: Device, *values: Value) -> Value:
    return assemble(device, [x for x in values for _ in range(x.spec.group.size)], False)


def _packed_spec(device: Device, *specs: Spec) -> Spec:
    if any(spec.shapes is None for spec in specs):
        return spec_of(device._group, False)
    shapes = tuple(shape for spec in specs for shape in spec.shapes or ())
    return spec_of(device._group, False, specs[0].dtype, shapes)


PACK = define(
    "pack",
    _pack,
    forms.OPAQUE,
    _packed_spec,
    gradient=Joint(lambda gs, _results, _inputs, wanted: components(gs[0]), exact=True),
    role=TRANSFER,
)


def from_components(device: Device, tensors: Sequence[Tensor]) -> Tensor:
    """The per-device tensor with these components, which share one dtype."""
    values = []
    for part, value in zip(map(as_device, device._parts), map(read, tensors)):
        if value.device != part:
            if not (value.spec.replicated or part._group.parallel):
                raise PlacementError(
                    f"the value for {part} is itself per-device, on {value.device}. Pack one of "
                    "its components."
                )
            value = move(value, part)
        values.append(value)
    return wrap(execute(PACK, device, values, {}))
