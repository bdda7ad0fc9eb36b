"""Views of a global array that take communication.

Each is a macro: ordinary ops derive it, anew after each write to its base, and a write to it is
made on a copy and then sent back.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from pdev_collectives.whole.table import rule
from pdev_core.base.arrays import Shape
from pdev_core.eager.global_array import ON_DEVICES, GlobalArray, Memory
from pdev_core.eager.tensor import Tensor
from pdev_core.model.op import MACRO, Op
from pdev_core.model.program import MACROS
from pdev_core.model.scalars import SCALARS
from pdev_core.ops.composing import through


def live_view(name: str, forward: Callable[..., Tensor], write_back: Any = None) -> Op:
    """`forward(base, *operands, **attrs)` gives the view, and `write_back(base, changed, ...)`
    takes the same and undoes it. Without that, the view is read-only."""
    MACROS[name] = Op(
        name,
        lambda _, *inputs, **attrs: [forward(*inputs, **attrs)],
        gradient=through(forward)._replace(exact=True),
        role=MACRO,
        shares="always" if write_back else "read-only",
        write_back=write_back,
    )
    return MACROS[name]


def shape_of(x: Any) -> Shape:
    """`np.shape`, without the cost of NumPy's dispatch."""
    return x.shape if isinstance(x, ON_DEVICES) else () if type(x) in SCALARS else np.shape(x)


# What NumPy would know of an array's memory


def probe(shape: Shape, memory: Memory | None) -> Any:
    """An array with those strides and no memory of its own. Its elements must never be read."""
    offset, strides = memory or in_order(shape, range(len(shape)))
    start = as_strided(_BYTE, (2,), (offset,))[1:]
    return as_strided(start, shape, strides, writeable=False)


_BYTE = np.zeros(1, bool)


def in_order(shape: Shape, order: Sequence[int]) -> Memory:
    """The memory of a new array whose axes lie in this order, the slowest first."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * max(shape[axis], 1)
    return Memory(0, tuple(strides))


def memory_of(view: Any) -> Memory:
    return Memory(view.ctypes.data - _BYTE.ctypes.data, view.strides)


def viewed(x: GlobalArray, function: Callable[[Any], Any]) -> Memory:
    """The memory of a view that `function` takes."""
    return memory_of(function(probe(x.shape, x._memory)))


@functools.lru_cache(1024)
def axis_order(shape: Shape, memory: Memory | None) -> tuple[int, ...] | None:
    """The axes from the slowest to the fastest, or None if they are in C order."""
    if memory is None:
        return None
    moving = [axis for axis, step in enumerate(memory.strides) if step and shape[axis] > 1]
    by_stride = iter(sorted(moving, key=lambda axis: -abs(memory.strides[axis])))
    order = tuple(next(by_stride) if axis in moving else axis for axis in range(len(shape)))
    return None if order == tuple(range(len(shape))) else order


def _shares_memory(function: Any, a: Any, b: Any, *args: Any, **kwargs: Any) -> bool:
    """For two views of one array. A row is a tensor, whose place in the array is not known."""
    if isinstance(a, GlobalArray) and isinstance(b, GlobalArray):
        return bool(function(probe(a.shape, a._memory), probe(b.shape, b._memory), *args, **kwargs))
    return True


for _question in (np.shares_memory, np.may_share_memory):
    rule(f"numpy.{_question.__name__}")(functools.partial(_shares_memory, _question))
