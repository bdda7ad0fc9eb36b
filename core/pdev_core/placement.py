"""Where an op runs, and how its inputs get there."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from pdev_core.arrays import as_array
from pdev_core.copies import copy_value
from pdev_core.devices import HOST, Device, scope
from pdev_core.dispatch import SCALARS, execute
from pdev_core.errors import PlacementError
from pdev_core.op import Op
from pdev_core.sites import warn
from pdev_core.structure import find
from pdev_core.tensor import Tensor, wrap
from pdev_core.transfers import upload
from pdev_core.values import Value

_new = object.__new__


def apply(op: Op, /, *inputs: Any, **attrs: Any) -> Any:
    """Run an op on tensors, arrays and scalars. Returns a tensor, or a tuple of them."""
    device: Device | None = None
    settled = True
    operands = []
    for x in inputs:
        if isinstance(x, Tensor):
            x = x._value
            if device is None:
                device = x.device
            elif x.device is not device:
                settled = False
        elif type(x) not in SCALARS:
            settled = False
        operands.append(x)
    if device is None or not (settled and device._settles_placement):
        inputs = tuple(map(as_operand, inputs))
        device = choose_device(inputs)
        operands = [bring(x, device) for x in inputs]
    result = execute(op, device, operands, attrs)
    if op.results:
        return tuple(map(wrap, result))
    tensor = _new(Tensor)
    tensor._value, tensor._views = result, None
    return tensor


def as_operand(x: Any) -> Any:
    """A list that holds tensors is the tensor that stacks them, as it would be for arrays."""
    if type(x) in (list, tuple) and find(x, Tensor):
        return np.stack([as_operand(item) for item in x])
    return x


def choose_device(inputs: Sequence[Any]) -> Device:
    devices = [x._value.device for x in inputs if isinstance(x, Tensor)]
    for device in devices:
        device._check_open()
    parallel = [device for device in devices if device._group.parallel]
    if parallel:
        for other in parallel:
            if other != parallel[0]:
                raise _unequal(other, parallel[0])
        # Of equal ones the newest, so that closing an older one costs no later result.
        return max(parallel, key=lambda device: device._serial)
    current = scope.get()
    scoped = HOST if current is None else current.device
    scoped._check_open()
    if current is not None and not scoped._group.parallel:
        return scoped
    return next((device for device in devices if device is not HOST), scoped)


def _unequal(source: Device, target: Device) -> PlacementError:
    return PlacementError(
        f"a tensor of {source} cannot mix with those of {target}. Move it with t.to_device(device)."
    )


def _check_policy(what: str, device: Device) -> None:
    policy = device._options.placement
    if policy == "explicit":
        raise PlacementError(
            f"{what} is needed on {device}, whose placement is 'explicit'. Copy it with "
            "t.to_device(device), device.replicate(a) or pdev.asarray(a, device=device)."
        )
    if policy == "warn":
        warn(f"copying {what} to {device}")


def bring(x: Any, device: Device) -> Any:
    """An input as an operand on `device`: a value there, or a scalar."""
    if type(x) in SCALARS:
        return x
    if not isinstance(x, Tensor):
        array = as_array(x)
        if device is not HOST and not isinstance(x, (str, bytes, np.generic)):
            _check_policy(f"a host array of shape {array.shape}", device)
        return upload(device, [array], array.dtype, True)
    value = x._value
    if value.device == device:
        value.device._check_open()
        return value
    if value.device._group.parallel and device._group.parallel:
        raise _unequal(value.device, device)
    _check_policy(f"a tensor on {value.device}", device)
    return move(value, device)


def move(value: Value, device: Device) -> Value:
    return copy_value(value, device)
