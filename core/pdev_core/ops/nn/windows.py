"""Windows that slide over images of shape (batch, height, width, channels)."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from pdev_core.base.arrays import Shape
from pdev_core.eager.global_array import ON_DEVICES
from pdev_core.eager.tensor import Tensor

Pair = tuple[int, int]
Index = tuple[slice, slice, slice]


def _are_counts(numbers: Iterable[Any], least: int) -> bool:
    return all(isinstance(number, (int, np.integer)) and number >= least for number in numbers)


def as_pair(name: str, given: Any) -> Pair:
    """One number for the height and one for the width, from any usual way to write them."""
    numbers = [given] if type(given) is int else np.asarray(given, object).ravel().tolist()
    if len(numbers) == 4 and numbers[0] == numbers[3] == 1:  # TensorFlow's, one for each axis
        numbers = numbers[1:3]
    if len(numbers) not in (1, 2) or not _are_counts(numbers, 1):
        raise ValueError(
            f"{name} must be a positive integer, or two for the height and width, not {given!r}"
        )
    return int(numbers[0]), int(numbers[-1])


def as_padding(given: Any) -> str | tuple[Pair, Pair]:
    """`"same"`, or the rows before and after and the columns before and after."""
    if isinstance(given, str):
        if given.lower() in ("same", "valid"):
            return "same" if given.lower() == "same" else ((0, 0), (0, 0))
    else:
        sides = np.asarray(given, object)
        if sides.shape == (4, 2) and not sides[[0, 3]].any():  # TensorFlow's
            sides = sides[1:3]
        if sides.shape in ((), (2,), (2, 2)) and _are_counts(sides.flat, 0):
            top, bottom, left, right = map(int, np.repeat(sides, 4 // sides.size))
            return (top, bottom), (left, right)
    raise ValueError(
        "padding must be 'valid', 'same', a count for all sides, (rows, columns) or "
        f"((top, bottom), (left, right)), not {given!r}"
    )


class Slide(NamedTuple):
    """How a window moves along one axis. A *tap* is one of its elements."""

    length: int  # of the image
    taps: int
    stride: int
    dilation: int
    before: int  # padding
    stops: int  # places that the window takes

    @property
    def reach(self) -> int:
        """How much of the padded image the window visits."""
        return (self.stops - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    def overlaps(self) -> Iterator[tuple[int, slice, slice]]:
        """Each tap, the stops at which it is not on padding, and the pixels that it then meets."""
        for tap in range(self.taps):
            shift = tap * self.dilation - self.before
            first = max(0, -(shift // self.stride))
            last = min(self.stops - 1, (self.length - 1 - shift) // self.stride)
            if first <= last:
                pixels = first * self.stride + shift, last * self.stride + shift + 1, self.stride
                yield tap, slice(first, last + 1), slice(*pixels)


def _too_small(shape: Shape) -> ValueError:
    return ValueError(
        f"the window does not fit images of shape {shape}, which is (batch, height, width, "
        "channels). Use a smaller window, or padding='same'."
    )


def unless_too_small(x: Any, result: Any) -> Any:
    """One device may be left with no rows of a split image. That all are is a mistake."""
    shapes = result._value.spec.shapes if isinstance(result, ON_DEVICES) else None
    if shapes is not None and all(0 in shape[1:3] for shape in shapes):
        for shape in x.shapes if isinstance(x, Tensor) else [np.shape(x)]:
            if 0 not in shape[1:3]:
                raise _too_small(shape)
    return result


def slides(
    shape: Shape, window: Shape, strides: Pair, padding: Any, dilations: Pair = (1, 1)
) -> tuple[Slide, Slide]:
    """The slides down and across images of this shape."""
    if len(shape) != 4:
        raise ValueError(
            f"images must have the shape (batch, height, width, channels), not {shape}. Add an "
            "axis with x[None] for one image, or x[..., None] for one channel."
        )
    found = []
    for axis, (length, taps, stride, dilation) in enumerate(
        zip(shape[1:3], window, strides, dilations)
    ):
        span = (taps - 1) * dilation + 1
        if padding == "same":
            stops = -(-length // stride)
            before = max((stops - 1) * stride + span - length, 0) // 2
        else:
            before, room = padding[axis][0], length + sum(padding[axis]) - span
            # A shard with no rows, even with its halo, gives none.
            if length and room < -1:
                raise _too_small(shape)
            stops = room // stride + 1 if length else 0
        found.append(Slide(length, taps, stride, dilation, before, stops))
    return found[0], found[1]


def overlaps(down: Slide, across: Slide) -> Iterator[tuple[Pair, Index, Index]]:
    """`Slide.overlaps` in two dimensions, as indices into the result and into the images."""
    for rows, columns in itertools.product(down.overlaps(), across.overlaps()):
        batch = slice(None)
        yield (rows[0], columns[0]), (batch, rows[1], columns[1]), (batch, rows[2], columns[2])
