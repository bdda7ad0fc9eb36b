"""An array that only notes what is done to it.

An op's own kernel runs on these, so any op that is written in the calls below can be fused, and
there is no second table of ops. Each result gets the layout that NumPy would give it, because that
decides the order of a later sum.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.lib.stride_tricks import as_strided

from pdev_core.base.arrays import DType, Shape
from pdev_core.fusion import native
from pdev_core.fusion.nodes import (
    CAST,
    SHORT_AXIS,
    WHERE,
    Box,
    Kind,
    Node,
    Place,
    Read,
    UnfusibleError,
    compose,
)
from pdev_core.model.forms import normal_axes

FUNCTIONS: dict[Any, Callable[..., Any]] = {}  # `functions.py` fills it.
_REDUCIBLE = (np.add, np.maximum, np.minimum, np.logical_or, np.logical_and)
_PROBE = np.zeros(1, np.uint8)


class Number(NamedTuple):
    """An operand that is one of Python's numbers. It takes its dtype from the other operands."""

    register: int
    kind: type


class Given(NamedTuple):
    """An input that each run finds in a register. A number is converted to `dtype` first."""

    register: int
    dtype: DType | None = None


@dataclass(eq=False)
class Memory:
    """What an array and its views share. A write gives it another node."""

    node: Node


def _along(axis: int, length: int, start: int = 0, step: int = 1) -> Place:
    return Place(start, step, axis) if length > 1 else Place(start)


class Lazy(NDArrayOperatorsMixin):
    def __init__(self, memory: Memory, shape: Shape, places: tuple[Place, ...]) -> None:
        self.memory, self.shape, self.places = memory, shape, places
        self.dtype, self.ndim, self.size = memory.node.dtype, len(shape), math.prod(shape)
        self.itemsize = self.dtype.itemsize

    @classmethod
    def input(cls, source: Any, shape: Shape, strides: Shape, dtype: DType) -> Lazy:
        axes = [axis for axis, length in enumerate(shape) if length != 1 and strides[axis]]
        axes.sort(key=lambda axis: -abs(strides[axis]))
        own_shape, own_strides = (tuple(x[axis] for axis in axes) for x in (shape, strides))
        node = Node(Kind.INPUT, own_shape, dtype, function=source, strides=own_strides)
        return cls(Memory(node), shape, tuple(Place(0, 1, axis) for axis in axes))

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise UnfusibleError("the kernel needs real data")

    __bool__ = __iter__ = __array__

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return FUNCTIONS[function](*args, **kwargs)

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **options: Any
    ) -> Any:
        result = {"__call__": _call, "reduce": reduce}[method](ufunc, *inputs, **options)
        if out is None:
            return result
        if not np.can_cast(result.dtype, out[0].dtype, "same_kind"):
            raise UnfusibleError("NumPy will refuse this cast")
        out[0][...] = result
        return out[0]

    # Views

    @property
    def strides(self) -> tuple[int, ...]:
        strides = [0] * self.ndim
        for (_, step, along), stride in zip(self.places, self.memory.node.strides):
            if step:
                strides[along] = step * stride
        return tuple(strides)

    @property
    def is_whole(self) -> bool:
        """Whether it is all of its node, once, and that lies in one piece."""
        node = self.memory.node
        is_forward = all(place[:2] == (0, 1) for place in self.places)
        is_packed = node.strides == Node(Kind.MAP, node.shape, node.dtype).strides
        return is_forward and is_packed and self.size == node.size

    def viewed(self, shape: Sequence[int], places: Sequence[Place]) -> Lazy:
        return Lazy(self.memory, tuple(shape), compose(self.places, places))

    def __getitem__(self, index: Any) -> Lazy:
        items = list(index) if type(index) is tuple else [index]
        named = sum(item is not None and item is not ... for item in items)
        at = next((i for i, item in enumerate(items) if item is ...), len(items))
        items[at : at + 1] = [slice(None)] * (self.ndim - named)
        shape: list[int] = []
        places: list[Place] = []
        for item in items:
            if item is None:
                shape.append(1)
            elif type(item) is slice:
                rows = range(self.shape[len(places)])[item]
                places.append(_along(len(shape), len(rows), rows.start, rows.step))
                shape.append(len(rows))
            elif type(item) is int or isinstance(item, np.integer):
                places.append(Place(range(self.shape[len(places)])[item]))
            else:
                raise UnfusibleError("the index is not basic")
        return self.viewed(shape, places)

    def transpose(self, axes: Any = None) -> Lazy:
        order = range(self.ndim)[::-1] if axes is None else normalize_axis_tuple(axes, self.ndim)
        places = [Place(0, 1, order.index(axis)) for axis in range(self.ndim)]
        return self.viewed([self.shape[axis] for axis in order], places)

    def broadcast_to(self, shape: Shape) -> Lazy:
        if np.broadcast_shapes(self.shape, shape) != tuple(shape):
            raise UnfusibleError("the shapes do not fit")
        extra = len(shape) - self.ndim
        return self.viewed(shape, [_along(i, n) for i, n in enumerate(self.shape, extra)])

    def reshape(self, shape: Any) -> Lazy:
        """It can only add or drop axes of length 1."""
        shape = np.broadcast_to(_PROBE[0], self.shape).reshape(shape).shape
        if [n for n in shape if n != 1] != [n for n in self.shape if n != 1]:
            raise UnfusibleError("a reshape is not affine")
        axes = (axis for axis, length in enumerate(shape) if length != 1)
        return self.viewed(
            shape, [Place(0, 1, next(axes)) if n != 1 else Place(0) for n in self.shape]
        )

    # New arrays, and writes

    def astype(
        self, dtype: Any, order: str = "K", casting: Any = "unsafe", copy: bool = True
    ) -> Lazy:
        if not np.can_cast(self.dtype, dtype, casting):
            raise UnfusibleError("NumPy will refuse this cast")
        if not copy and order == "K" and self.dtype == dtype:
            return self
        if np.dtype(dtype).kind == "c" and self.dtype.kind != "c":
            real = np.finfo(dtype).dtype
            if self.dtype != real:
                return self.astype(real, order).astype(dtype)
        axes = {"C": list(range(self.ndim)), "K": self.axes_by_stride()}[order]
        return mapped(CAST, [self], np.dtype(dtype), axes)

    def axes_by_stride(self) -> list[int]:
        return sorted(range(self.ndim), key=lambda axis: -abs(self.strides[axis]))

    def read_by(self, shape: Shape, order: Sequence[int]) -> Read:
        """As the operand of a node that has these axes of `shape`."""
        places = [
            Place(0, 1, order.index(i)) if i in order else Place(0) for i in range(len(shape))
        ]
        return Read(self.memory.node, compose(self.broadcast_to(shape).places, places))

    def _fill_where(self, mask: Lazy, value: Lazy) -> None:
        if not (self.is_whole and mask.dtype == bool and mask.shape == self.shape) or value.ndim:
            raise UnfusibleError("only `x[mask] = number`, for all of `x`, is the same as `where`")
        order = [place.along for place in self.places]
        self.memory.node = mapped(WHERE, [mask, value, self], self.dtype, order).memory.node

    def __setitem__(self, index: Any, value: Any) -> None:
        if type(index) is tuple and [*map(type, index)] == [Lazy]:
            return self._fill_where(index[0], converted(value, self.dtype))
        view, old = self[index], self.memory.node
        value = converted(value, self.dtype)
        if 3 * view.size < 2 * old.size or any(abs(place.step) > 1 for place in view.places):
            raise UnfusibleError("NumPy writes a small part in place sooner")
        if math.prod(view.shape[along] for _, step, along in view.places if step) != view.size:
            raise UnfusibleError("the target is a broadcast")
        back, region = [Place(0)] * view.ndim, []
        for axis, (start, step, along) in enumerate(view.places):
            last = start + step * (view.shape[along] - 1) if step else start
            region.append(range(min(start, last), max(start, last) + 1))
            if step:
                back[along] = Place(-start * step, step, axis)
        written = Read(value.memory.node, compose(value.broadcast_to(view.shape).places, back))
        if view.size == old.size:
            self.memory.node = Node(Kind.MAP, old.shape, old.dtype, [written], CAST)
        else:
            rest = Read(old, tuple(Place(0, 1, axis) for axis in range(len(old.shape))))
            regions = [tuple(region), tuple(map(range, old.shape))]
            self.memory.node = Node(
                Kind.WRITE, old.shape, old.dtype, [written, rest], None, regions
            )
        return None


def dtype_of(x: Any) -> Any:
    """A dtype, or the type of a Python number."""
    if type(x) is Number:
        return x.kind
    return type(x) if type(x) in (int, float, complex) else converted(x).dtype


def converted(x: Any, dtype: DType | None = None) -> Lazy:
    """An operand as a lazy array, of this dtype if one is given."""
    if type(x) is Number:
        return Lazy.input(Given(x.register, dtype), (), (), np.dtype(dtype or x.kind))
    if type(x) is Lazy:
        return x if dtype is None else x.astype(dtype, copy=False)
    if not isinstance(x, (int, float, complex, np.generic)):
        raise UnfusibleError("an operand is real data")
    with np.errstate(all="raise"):
        literal = np.array(x, dtype)
    return Lazy.input(literal, (), (), literal.dtype)


def _fresh(node: Node, shape: Shape, order: Sequence[int]) -> Lazy:
    return Lazy(Memory(node), shape, tuple(Place(0, 1, axis) for axis in order))


def order_of(operands: Sequence[Lazy]) -> list[int]:
    """The axes of an elementwise result as NumPy would lay them out, from the outermost."""
    shape = np.broadcast_shapes(*[x.shape for x in operands])
    strides = [x.broadcast_to(shape).strides for x in operands]
    steps = [[abs(stride) for stride in one if stride] for one in strides]
    if all(one == sorted(one, reverse=True) for one in steps):
        return list(range(len(shape)))
    # NumPy's iterator settles it. It never reads these arrays.
    probes: list[Any] = [as_strided(_PROBE, np.minimum(shape, 2), one) for one in strides]
    made = np.nditer([*probes, None]).operands[-1]
    return sorted(range(len(shape)), key=lambda axis: -made.strides[axis])


def mapped(function: Any, operands: Sequence[Lazy], dtype: DType, order: Sequence[int]) -> Lazy:
    shape = np.broadcast_shapes(*[x.shape for x in operands])
    order = [axis for axis in order if shape[axis] != 1]
    reads = [x.read_by(shape, order) for x in operands]
    if function is CAST and not native.can_cast(operands[0].dtype, dtype):
        raise UnfusibleError("C leaves this cast undefined")
    node = Node(Kind.MAP, tuple(shape[axis] for axis in order), dtype, reads, function)
    return _fresh(node, shape, order)


def joined(shape: Shape, dtype: DType, pieces: Sequence[tuple[Box, Any]]) -> Lazy:
    """An array in C order, each of whose elements is that of the first piece that has it."""
    order = [axis for axis, length in enumerate(shape) if length != 1]
    reads, regions = [], []
    for box, piece in [(box, piece) for box, piece in pieces if all(box)]:
        x = converted(piece, dtype).broadcast_to(tuple(map(len, box)))
        if [abs(n) for n in x.strides if n] != sorted(filter(None, map(abs, x.strides)))[::-1]:
            raise UnfusibleError("NumPy may lay the result out in another order")
        places = [
            Place(-rows.start, 1, order.index(axis)) if axis in order else Place(0)
            for axis, rows in enumerate(box)
        ]
        reads.append(Read(x.memory.node, compose(x.places, places)))
        regions.append(tuple(box[axis] for axis in order))
    node = Node(Kind.JOIN, tuple(shape[axis] for axis in order), dtype, reads, None, regions)
    return _fresh(node, shape, order)


def _call(ufunc: np.ufunc, *inputs: Any) -> Lazy:
    if ufunc.signature:
        raise UnfusibleError("it is not elementwise")
    *given, dtype = ufunc.resolve_dtypes((*map(dtype_of, inputs), None))
    operands = [converted(x, wanted) for x, wanted in zip(inputs, given)]
    arrays = [x for x in inputs if type(x) is Lazy]
    if not native.has_instruction(ufunc, given):
        native.inner_loop(ufunc, (*given, dtype))  # It raises if there is none to call.
        size = math.prod(np.broadcast_shapes(*[x.shape for x in operands]))
        # These loops may take another path, with other bits, for such strides.
        is_backward = any(stride < 0 for x in arrays for stride in x.strides)
        is_broadcast = any(x.size > 1 and not (x.is_whole and x.size == size) for x in operands[1:])
        if is_backward or (ufunc.__name__ in ("power", "clip") and is_broadcast):
            raise UnfusibleError("NumPy's loop depends on the strides")
    return mapped(ufunc, operands, dtype, order_of(arrays))


def reduce(
    ufunc: np.ufunc, x: Lazy, axis: Any = 0, dtype: Any = None, keepdims: bool = False
) -> Lazy:
    """NumPy adds in pairs along the last axes in memory, and one by one along the others."""
    axes = normal_axes(axis, x.ndim)
    dtype = ufunc.reduce(np.ones(1, x.dtype), dtype=dtype).dtype
    order = [along for _, _, along in x.places]
    gone = tuple(place for place, axis in enumerate(order) if axis in axes)
    trail = gone == tuple(range(len(order) - len(gone), len(order)))
    if "c" in (dtype.kind, x.dtype.kind):
        raise UnfusibleError("NumPy sums complex numbers in another order")
    if not (x.is_whole and ufunc in _REDUCIBLE and gone and (trail or len(order) - 1 not in gone)):
        raise UnfusibleError("NumPy's order of summation is not known")
    domain, operand = x.memory.node.shape, converted(x, dtype)
    kept = [axis for axis in order if axis not in axes]
    shape = tuple(1 if axis in axes else length for axis, length in enumerate(x.shape))
    if gone == (len(order) - 1,) and domain[-1] <= SHORT_AXIS:
        terms = [operand[(*[slice(None)] * order[-1], slice(i, i + 1))] for i in range(domain[-1])]
        first = [] if ufunc is not np.add else [converted(0, dtype)]
        result, *rest = first + terms
        for term in rest:
            result = mapped(ufunc, [result, term], dtype, kept)
            result.memory.node.is_reducing = True
    else:
        read = operand.read_by(x.shape, order)
        node = Node(
            Kind.REDUCE,
            tuple(x.shape[axis] for axis in kept),
            dtype,
            [read],
            ufunc,
            is_reducing=True,
        )
        node.reduced, node.axes, node.is_cast = domain, gone, dtype != x.dtype
        has_signed_zeros = dtype.kind == "f" and x.memory.node.function is not np.absolute
        if trail and not node.reduces_rows and ufunc is not np.add and has_signed_zeros:
            raise UnfusibleError("which zero wins depends on the order")
        result = _fresh(node, shape, kept)
    dropped = [length for axis, length in enumerate(x.shape) if axis not in axes]
    return result if keepdims else result.reshape(dropped)
