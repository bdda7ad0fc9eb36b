"""Where an op runs, and how its inputs get there."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from pdev_core.base.arrays import as_array
from pdev_core.base.errors import PlacementError
from pdev_core.base.sites import warn
from pdev_core.base.trees import find
from pdev_core.eager.dispatch import execute
from pdev_core.eager.global_array import ON_DEVICES, GlobalArray
from pdev_core.eager.recording import read, recording
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.eager.transfer.copy import copy_value
from pdev_core.eager.transfer.upload import upload
from pdev_core.model import forms
from pdev_core.model.devices import HOST, Device, scope
from pdev_core.model.gradients import Joint
from pdev_core.model.op import TRANSFER, Op, define
from pdev_core.model.scalars import SCALARS
from pdev_core.model.values import Spec, Value, spec_of

_new = object.__new__
_recording = recording.get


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
    active = _recording()
    if device is None or not (settled and device._settles_placement) or (active and active.trace):
        inputs = tuple(map(as_operand, inputs))
        for x in inputs:
            if isinstance(x, GlobalArray):
                return x._rules.apply(op, inputs, attrs)
        device = choose_device(inputs)
        operands = [bring(x, device) for x in inputs]
    result = execute(op, device, operands, attrs)
    if op.results:
        return tuple(map(wrap, result))
    tensor = _new(Tensor)
    tensor._value, tensor._views = result, None
    return tensor


def apply_where_it_lies(op: Op, tensor: Tensor, /, **attrs: Any) -> Tensor:
    """Run an op on one tensor, on its own device whatever the scope says."""
    value = read(tensor)
    value.device._check_open()
    return wrap(execute(op, value.device, [value], attrs))


def as_operand(x: Any) -> Any:
    """A list that holds tensors is the tensor that stacks them, as it would be for arrays."""
    if type(x) in (list, tuple) and find(x, ON_DEVICES):
        return np.stack([as_operand(item) for item in x])
    return x


def choose_device(inputs: Sequence[Any]) -> Device:
    devices = [x.device for x in inputs if isinstance(x, ON_DEVICES)]
    if len(set(map(id, devices))) == 1 and devices[0]._settles_placement:
        return devices[0]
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


def check_policy(what: str, device: Device) -> None:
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
            check_policy(f"a host array of shape {array.shape}", device)
        return upload(device, [array], array.dtype, True)
    value = read(x)
    if value.device == device:
        value.device._check_open()
        return value
    if value.device._group.parallel and device._group.parallel:
        raise _unequal(value.device, device)
    check_policy(f"a tensor on {value.device}", device)
    return move(value, device)


def _move_back(
    gs: Sequence[Any], _results: Any, _inputs: Any, wanted: Sequence[bool]
) -> list[Tensor]:
    (g,), (x,) = gs, _inputs
    back = wrap(move(g._value, x.device))
    # Per-device scalars that agree became one, and share its gradient.
    return [back / x.device._group.size if g.replicated and not x.replicated else back]


def _moved_spec(device: Device, source: Spec) -> Spec:
    group = device._group
    replicated, shapes = source.replicated or not group.parallel, source.shapes
    if shapes is not None and replicated:
        shapes = shapes[:1] * group.size
    return spec_of(group, replicated, source.dtype, shapes)


MOVE = define(
    "to_device",
    lambda device, value: copy_value(value, device),
    forms.OPAQUE,
    _moved_spec,
    gradient=Joint(_move_back, exact=True),
    role=TRANSFER,
)


def move(value: Value, device: Device) -> Value:
    moved: Value = execute(MOVE, device, [value], {})
    return moved
