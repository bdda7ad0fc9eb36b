"""Tensors between devices and kinds."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from pdev_core.arrays import split_lengths
from pdev_core.copies import assemble
from pdev_core.devices import Device, as_device
from pdev_core.errors import PlacementError
from pdev_core.op import define
from pdev_core.placement import apply, move
from pdev_core.structure import tree_map
from pdev_core.tensor import Tensor, wrap
from pdev_core.values import PerDevice, Value

PER_DEVICE = define(
    "per_device", np.asarray, lambda x: (x.shape, x.dtype), replicated=False, scalar=False
)


def per_device(t: Any) -> Any:
    """N copies of one value, which are then free to differ."""
    return tree_map(
        lambda leaf: apply(PER_DEVICE, np.asarray(leaf) if np.isscalar(leaf) else leaf), t
    )


def split(tensor: Tensor, axis: int) -> Tensor:
    """Each device's part of a replicated tensor, as `np.array_split` cuts it."""
    axis = normalize_axis_index(axis, tensor.ndim)
    lengths = split_lengths(tensor.shape[axis], tensor.device._group.size)
    bounds = [0, *itertools.accumulate(lengths)]
    rows = slice(PerDevice(bounds[:-1]), PerDevice(bounds[1:]))
    return tensor[(slice(None),) * axis + (rows,)].copy()


def to_device(tensor: Tensor, device: Device) -> Tensor:
    return wrap(move(tensor._value, device))


def components(tensor: Tensor) -> tuple[Tensor, ...]:
    value = tensor._value
    value.device._check_open()
    if not value.device._group.parallel:
        return (wrap(value),)
    parts = [as_device(part) for part in value.device._parts]
    return tuple(
        wrap(assemble(part, [value] * part._group.size, value.spec.replicated)) for part in parts
    )


def from_components(device: Device, tensors: Sequence[Tensor]) -> Tensor:
    """The per-device tensor with these components, which share one dtype."""
    sources: list[Value] = []
    for part, tensor in zip(map(as_device, device._parts), tensors):
        value = tensor._value
        if value.device != part:
            if not (value.spec.replicated or part._group.parallel):
                raise PlacementError(
                    f"the value for {part} is itself per-device, on {value.device}. Pack one of "
                    "its components."
                )
            value = move(value, part)
        sources += [value] * part._group.size
    return wrap(assemble(device, sources, False))
