"""How a stored tensor fits a device, or a variable: which share each worker reads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from parallel_device._checkpoints.dtypes import is_strings
from parallel_device._checkpoints.manifest import Stored
from parallel_device._checkpoints.shares import split, whole
from pdev_collectives.ops.movement import all_gather
from pdev_core.base.arrays import Shape, split_lengths
from pdev_core.eager.global_array import GlobalArray, Layout, joined, layout_of, local_of
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.eager.transfer.copy import assemble
from pdev_core.eager.variable import Variable
from pdev_core.model.devices import Device


class Mismatch(Exception):
    """What is wrong at one place in the tree, and the fix."""


def _text(shapes: Sequence[Shape]) -> str:
    return " | ".join(map(str, shapes if len(set(shapes)) > 1 else shapes[:1]))


def _axis_to_cut(stored: Stored, reshard: int | None, into: Any) -> int | None:
    """The axis along which the parts are joined and cut anew, or None if they are read whole."""
    if stored.axis is not None:
        return stored.axis
    if isinstance(into, GlobalArray) and not stored.per_device:
        return into.split if into.shape == stored.shapes[0] else None
    if isinstance(into, GlobalArray) and reshard is None:
        return into.split
    if stored.per_device:
        return None if set(stored.shapes) == {()} else reshard
    holds_shards = into is not None and set(into.shapes) != set(stored.shapes)
    return reshard if holds_shards and not into.replicated else None


def _new_layout(shapes: tuple[Shape, ...], axis: int, count: int, into: Any) -> Layout:
    """Parts of these shapes, joined and then cut as the variable is, or else evenly."""
    rank = len(shapes[0])
    has_axis = -rank <= axis < rank and all(len(shape) == rank for shape in shapes)
    layout = layout_of(shapes, axis % rank) if has_axis else None
    if layout is None or tuple(layout.shapes) != shapes:
        raise Mismatch(
            f"parts of shape {_text(shapes)} cannot be joined along axis {axis}. Give the axis "
            "that it was sharded along; reshard may be a tree with an axis or None for each leaf"
        )
    own = () if into is None else local_of(into).shapes
    lengths = [shape[axis] for shape in own if len(shape) == rank]
    if len(lengths) != count or sum(lengths) != layout.shape[axis]:
        lengths = split_lengths(layout.shape[axis], count)
    return layout._replace(lengths=tuple(lengths))


def _check_one_each(stored: Stored, device: Device, is_replicated: bool) -> None:
    saved, count = len(stored.parts), device._group.size
    if saved == count and not is_replicated:
        return
    target = "a replicated variable" if is_replicated else f"{count}, on {device}"
    fix = "Pass reshard=0, or the axis to join and split along"
    if () in stored.shapes:
        fix = "Scalars have no axis to reshard along: read them with CheckpointReader"
    raise Mismatch(
        f"it was saved from {saved} devices, one value each, and is wanted for {target}. "
        f"{fix}, or load it on a ParallelDevice of {saved}"
    )


class Wanted:
    """A stored leaf on its way to a device. `into` is the variable that will take it."""

    result: Any

    def __init__(self, stored: Stored, device: Device, reshard: int | None, into: Any) -> None:
        group, dtype, parts = device._group, stored.dtype, stored.parts
        self._stored, self._into = stored, into
        if into is None:
            self._is_global = group.parallel and stored.axis is not None
            self._is_replicated = group.parallel and not stored.per_device
        else:
            self._is_global = isinstance(into, GlobalArray)
            self._is_replicated = group.parallel and not self._is_global and into.replicated
        self._layout: Layout | None = None
        if (axis := _axis_to_cut(stored, reshard, into)) is not None:
            self._layout = _new_layout(stored.shapes, axis, group.size, into)
            self.shares = split(dtype, parts, self._layout)
        elif stored.per_device:
            _check_one_each(stored, device, self._is_replicated)
            self.shares = [whole(dtype, part) for part in parts]
        else:
            self.shares = [whole(dtype, parts[0])] * group.size
        is_shared = self._is_replicated and self._layout is None and group.size > 1
        self.is_read_once = is_shared and not is_strings(dtype)
        if into is not None:
            self._check_fit(into)

    def _check_fit(self, into: Any) -> None:
        stored = self._stored
        if into.dtype != stored.dtype:
            raise Mismatch(
                f"it was saved as {stored.dtype}, and the variable is {into.dtype}. Make the "
                "variable with that dtype, or use pdev.load and convert it"
            )
        if self._is_global or self._is_replicated:
            saved = found = (self._layout.shape,) if self._layout else stored.shapes[:1]
            own = (into.shape,)
        else:
            saved, found, own = stored.shapes, tuple(x.shape for x in self.shares), into.shapes
        if found != own:
            raise Mismatch(
                f"it was saved with shape {_text(saved)}, and the variable has shape "
                f"{_text(own)}. Make the variable with the saved shape, or use pdev.load"
            )

    def take(self, tensor: Tensor) -> None:
        """Make the result from the per-device tensor of the shares."""
        layout, device = self._layout, tensor.device
        if self._is_replicated and layout:
            tensor = wrap(all_gather(tensor, layout.axis)._value)
        elif self._is_replicated:  # Its parts are known to be equal.
            tensor = wrap(assemble(device, [tensor._value] * device._group.size, True))
        if self._into is None and self._stored.type == "variable":
            tensor = _as_variable(tensor, self._stored.trainable)
        self.result = joined(tensor, layout.axis) if self._is_global and layout else tensor


def _as_variable(tensor: Tensor, trainable: bool) -> Variable:
    # The constructor would copy it, and move it from the host to the scope's device.
    variable = object.__new__(Variable)
    variable._value, variable._views, variable.trainable = tensor._value, None, trainable
    return variable
