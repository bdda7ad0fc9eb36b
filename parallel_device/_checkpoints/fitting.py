"""How a stored tensor fits a device, or a variable: which share each worker reads."""

from __future__ import annotations

from typing import Any

from parallel_device._checkpoints import reading
from parallel_device._checkpoints.checksums import CheckedReader
from parallel_device._checkpoints.dtypes import is_strings
from parallel_device._checkpoints.manifest import Stored
from parallel_device._checkpoints.shares import Share, split, whole
from pdev_collectives.ops.movement import all_gather
from pdev_core.base.arrays import Shape, split_lengths
from pdev_core.eager.global_array import GlobalArray, joined, layout_of
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.eager.variable import Variable
from pdev_core.model.devices import Device


class Mismatch(Exception):
    """What is wrong at one place in the tree, and the fix."""


def _text(shapes: tuple[Shape, ...]) -> str:
    return " | ".join(map(str, shapes if len(set(shapes)) > 1 else shapes[:1]))


class Wanted:
    """A stored leaf on its way to a device. `into` is the variable that will take it."""

    result: Any

    def __init__(self, stored: Stored, device: Device, axis: Any, into: Any) -> None:
        # The axis along which the result is a global array, if it is one.
        self._split: int | None = into.split if isinstance(into, GlobalArray) else None
        if stored.axis is not None and into is None and device._group.parallel:
            self._split = stored.axis
        if self._split is not None and into is not None:
            self._check_whole_shape(stored, axis, into)
            into = into.local if stored.axis in (None, self._split) else None
        axis = next((x for x in (stored.axis, axis, self._split) if x is not None), None)
        self._split = None if self._split is None else axis
        self.stored, self.device, self._into = stored, device, into
        self._count = device._group.size
        self._one_shape: Shape | None = None  # It is set if the result is replicated.
        self._gather_axis: int | None = None
        self.is_read_once = False
        if into is not None and into.dtype != stored.dtype:
            raise Mismatch(
                f"it was saved as {stored.dtype}, and the variable is {into.dtype}. Make the "
                "variable with that dtype, or use pdev.load and convert it"
            )
        self.shares = self._plan(axis)
        one_shape = self._one_shape
        shapes = tuple(x.shape for x in self.shares) if one_shape is None else (one_shape,)
        if into is not None and into.shapes[: len(shapes)] != shapes:
            raise Mismatch(
                f"it was saved with shape {_text(stored.shapes)}, and the variable has shape "
                f"{_text(into.shapes)}. Make the variable with the saved shape, or use pdev.load"
            )

    @staticmethod
    def _check_whole_shape(stored: Stored, axis: int | None, into: GlobalArray) -> None:
        along = next(x for x in (stored.axis, axis, into.split) if x is not None)
        is_cut = stored.per_device and along < len(stored.shapes[0])
        shape = layout_of(stored.shapes, along).shape if is_cut else stored.shapes[0]
        if (stored.dtype, shape) != (into.dtype, into.shape):
            raise Mismatch(
                f"it was saved as {stored.dtype} {shape}, and the variable is {into.dtype} "
                f"{into.shape}. Make the variable as it was saved, or use pdev.load"
            )

    def _plan(self, axis: Any) -> list[Share]:
        stored, into = self.stored, self._into
        dtype, parts, count = stored.dtype, stored.parts, self._count
        as_one = not stored.per_device if into is None else into.replicated
        as_one = as_one and self.device._group.parallel
        if not stored.per_device:
            if as_one:
                self._one_shape = parts[0].shape
                self.is_read_once = count > 1 and not is_strings(dtype)
            is_whole = into is None or axis is None or set(into.shapes) == {parts[0].shape}
            if as_one or (is_whole and self._split is None):
                return [whole(dtype, parts[0])] * count
        elif axis is None or set(stored.shapes) == {()}:
            self._check_one_each(as_one)
            return [whole(dtype, part) for part in parts]
        axis, shape = self._joined(axis)
        lengths = split_lengths(shape[axis], count)
        if as_one:
            self._one_shape, self._gather_axis = shape, axis
        elif into is not None and all(len(own) == len(shape) for own in into.shapes):
            own_lengths = [own[axis] for own in into.shapes]
            lengths = own_lengths if sum(own_lengths) == shape[axis] else lengths
        return split(dtype, parts, axis, lengths)

    def _check_one_each(self, as_one: bool) -> None:
        saved = len(self.stored.parts)
        if saved == self._count and not as_one:
            return
        target = "a replicated variable" if as_one else f"{self._count}, on {self.device}"
        fix = "Pass reshard=0, or the axis to join and split along"
        if () in self.stored.shapes:
            fix = "Scalars have no axis to reshard along: read them with CheckpointReader"
        raise Mismatch(
            f"it was saved from {saved} devices, one value each, and is wanted for {target}. "
            f"{fix}, or load it on a ParallelDevice of {saved}"
        )

    def _joined(self, axis: int) -> tuple[int, Shape]:
        """The axis counted from the front, and the shape of the parts joined along it."""
        shapes = self.stored.shapes
        rank = len(shapes[0])
        if -rank <= axis < rank and all(len(shape) == rank for shape in shapes):
            at = axis % rank
            if len({shape[:at] + shape[at + 1 :] for shape in shapes}) == 1:
                return at, (*shapes[0][:at], sum(s[at] for s in shapes), *shapes[0][at + 1 :])
        raise Mismatch(
            f"parts of shape {_text(shapes)} cannot be joined along axis {axis}. Give the axis "
            "that it was sharded along; reshard may be a tree with an axis or None for each leaf"
        )

    def take(self, tensor: Tensor) -> None:
        if self._gather_axis is not None:
            tensor = wrap(all_gather(tensor, self._gather_axis)._value)
        elif self._one_shape is not None and not self.is_read_once:
            tensor = reading.as_one_value(tensor)
        self.result = tensor
        if self._into is None and self.stored.type == "variable":
            self.result = _as_variable(tensor, self.stored.trainable)
        if self._split is not None:
            self.result = joined(self.result, self._split % tensor.ndim)


def read_all(device: Device, reader: CheckedReader, wanted: list[Wanted]) -> None:
    """Read these leaves, and set the `result` of each."""
    apart = [leaf for leaf in wanted if not leaf.is_read_once]
    once = [leaf for leaf in wanted if leaf.is_read_once]
    tensors = reading.read_on(device, reader, [leaf.shares for leaf in apart])
    tensors += reading.read_once_on(device, reader, [leaf.shares[0] for leaf in once])
    for leaf in reversed(apart + once):
        leaf.take(tensors.pop())  # so that the shares of a gathered one are freed at once


def _as_variable(tensor: Tensor, trainable: bool) -> Variable:
    # The constructor would copy it, and move it from the host to the scope's device.
    variable = object.__new__(Variable)
    variable._value, variable._views, variable.trainable = tensor._value, None, trainable
    return variable
