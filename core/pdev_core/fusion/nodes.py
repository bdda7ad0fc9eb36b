"""What a run of ops computes: a graph of nodes, each of which is an array that may never be stored.

A node has no axis of length 1, and lies in C order unless it is an input. All slicing, transposing
and broadcasting is in the affine *index* through which something else reads it.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pdev_core.base.arrays import DType, Shape
from pdev_core.model.op import FUSED_DTYPES

SHORT_AXIS = 4  # A loop over no more elements than this is unrolled.
LONGEST_ROW = 4096  # A longer one would not stay in the cache between two passes.
# NumPy's floating-point flags, with its names for them in `errstate` and in warnings.
FLAGS = {
    1: ("divide", "divide by zero"),
    2: ("over", "overflow"),
    4: ("under", "underflow"),
    8: ("invalid", "invalid value"),
}

numbers = itertools.count()


class UnfusibleError(Exception):
    """Compiled code could not be sure of NumPy's bits, or would gain nothing."""


class Place(NamedTuple):
    """A position along a node's axis: `start + step * i`, where i runs along the reader's axis."""

    start: int
    step: int = 0
    along: int = -1


Index = tuple[Place, ...]
Box = tuple[range, ...]


def identity(rank: int) -> Index:
    return tuple(Place(0, 1, axis) for axis in range(rank))


def compose(inner: Index, outer: Sequence[Place]) -> Index:
    """The index into a node that is read through `inner` by something read through `outer`."""
    return tuple(
        Place(start + step * outer[along].start, step * outer[along].step, outer[along].along)
        if step
        else Place(start)
        for start, step, along in inner
    )


def c_strides(shape: Shape, itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class Kind(enum.Enum):
    INPUT = enum.auto()
    MAP = enum.auto()  # It applies a ufunc, a cast or `where` to each element.
    JOIN = enum.auto()  # Each element is that of the first operand whose region has it.
    WRITE = enum.auto()  # The same, for an array and what has been written into a part of it.
    REDUCE = enum.auto()


class Read(NamedTuple):
    node: Node
    index: Index  # type: ignore[assignment]


def _warned_flags() -> int:
    modes: dict[str, Any] = dict(np.geterr())
    if not {*modes.values()} <= {"ignore", "warn"}:
        raise UnfusibleError("errstate must stop at the op that fails")
    return sum(flag for flag, (kind, _) in FLAGS.items() if modes[kind] == "warn")


@dataclass(eq=False)
class Node:
    kind: Kind
    shape: Shape
    dtype: DType
    operands: Sequence[Read] = ()
    function: Any = None  # A ufunc, `CAST` or `WHERE`. For an input, where its array comes from.
    regions: Sequence[Box] = ()
    reduced: Shape = ()  # The shape of a reduction's operand,
    axes: tuple[int, ...] = ()  # and its axes that go.
    is_cast: bool = False  # NumPy sums a converted operand one buffer at a time.
    strides: tuple[int, ...] = ()
    is_reducing: bool = False  # Whether NumPy's warnings would call it `reduce`.
    number: int = field(default_factory=lambda: next(numbers))
    warned: int = field(default_factory=_warned_flags)

    def __post_init__(self) -> None:
        if self.dtype.char not in FUSED_DTYPES or not self.dtype.isnative or 0 in self.shape:
            raise UnfusibleError(f"{self.dtype} {self.shape}")
        self.strides = self.strides or c_strides(self.shape, self.dtype.itemsize)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def domain(self) -> Shape:
        """The shape of the loops that compute it."""
        return self.reduced if self.kind is Kind.REDUCE else self.shape

    @property
    def reduces_rows(self) -> bool:
        """Whether it reduces the last axis alone, and a row of that fits in the cache."""
        return self.axes == (len(self.reduced) - 1,) and self.reduced[-1] <= LONGEST_ROW


CAST, WHERE = "cast", "where"
