"""Tensors between devices and kinds."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pdev_core.copies import assemble
from pdev_core.devices import Device, as_device
from pdev_core.errors import PlacementError
from pdev_core.op import define
from pdev_core.placement import apply, move
from pdev_core.tensor import Tensor, wrap
from pdev_core.values import Value

PER_DEVICE = define(
    "per_device", np.asarray, lambda x: (x.shape, x.dtype), replicated=False, scalar=False
)


def per_device(tensor: Tensor) -> Tensor:
    result: Tensor = apply(PER_DEVICE, tensor)
    return result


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
