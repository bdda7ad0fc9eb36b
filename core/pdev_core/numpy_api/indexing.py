"""`t[index]`, `t[index] = value` and `t.flat`: from an index to the op that serves it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from pdev_core.base.arrays import Array, as_array, is_masked
from pdev_core.eager.aliasing.views import View, derive
from pdev_core.eager.aliasing.writes import write
from pdev_core.eager.global_array import ON_DEVICES, local_of
from pdev_core.eager.placement import apply, as_operand
from pdev_core.eager.shapes import with_static_sizes
from pdev_core.eager.tensor import Tensor
from pdev_core.model.attributes import frozen_attrs
from pdev_core.model.scalars import SCALARS
from pdev_core.ops.indexing import (
    ARRAY,
    ELLIPSIS_SLICE,
    INTEGER,
    SET,
    SET_FLAT,
    SLICE,
    TAKE,
    Pattern,
    at_op,
)

_BOUNDS = frozenset([int, type(None)])


@functools.lru_cache(4096)
def _pattern_of(key: tuple[Any, ...]) -> Pattern:
    return tuple(slice(*x) if type(x) is tuple else x for x in key)


def _plain_pattern(items: tuple[Any, ...]) -> Pattern | None:
    """The usual index has only constants. Equal ones give one object, which is pickled once."""
    key = []
    for item in items:
        if type(item) is slice:
            item = item.start, item.stop, item.step
            if not _BOUNDS.issuperset(map(type, item)):
                return None
        elif type(item) is np.int64:
            item = int(item)
        elif type(item) not in _BOUNDS and item is not Ellipsis:
            return None
        key.append(item)
    return _pattern_of(tuple(key))


def _parse(index: Any) -> tuple[Pattern, list[Any], bool]:
    """An index's pattern and arrays, and whether it is basic."""
    items = index if isinstance(index, tuple) else (index,)
    if (plain := _plain_pattern(items)) is not None:
        return plain, [], True
    pattern: list[Any] = []
    arrays: list[Any] = []
    basic = True
    for item in items:
        if type(item) is slice:
            static = with_static_sizes({"start": item.start, "stop": item.stop, "step": item.step})
            if static is None:
                raise TypeError("slice indices must be integers or None, or integer scalar tensors")
            item = slice(*frozen_attrs(static).values())
        elif isinstance(item, (bool, np.bool_)):
            basic = False
        elif hasattr(item, "__index__") and not isinstance(item, (*ON_DEVICES, np.ndarray)):
            item = operator.index(item)
        elif item is not None and item is not Ellipsis:
            arrays.append(_index_array(item))
            item = INTEGER if _is_integer(arrays[-1]) else ARRAY
            basic = basic and item == INTEGER
        pattern.append(item)
    return tuple(pattern), arrays, basic


def _index_array(item: Any) -> Any:
    item = as_operand(item)
    if isinstance(item, ON_DEVICES):
        return item
    array = as_array(item) if is_masked(item) else np.asarray(item)
    if not array.size and not isinstance(item, np.ndarray):
        return array.astype(np.intp)
    if array.dtype.kind not in "biu":
        raise IndexError(
            "only integers, slices, ellipsis, None and integer or boolean arrays are valid "
            f"indices, not {item!r}"
        )
    return array


def _is_integer(array: Any) -> bool:
    """Whether NumPy would have an integer scalar here, which indexes as a plain integer does."""
    if not isinstance(array, ON_DEVICES):
        return False
    spec = array._value.spec
    return spec.scalar and spec.dtype is not None and spec.dtype.kind in "iu"


def get_item(tensor: Tensor, index: Any) -> Any:
    pattern, arrays, basic = _parse(index)
    if not basic:
        return apply(TAKE, tensor, *arrays, pattern=pattern)
    op = ELLIPSIS_SLICE if Ellipsis in pattern else SLICE
    return derive(op, tensor, *arrays, pattern=pattern)


def set_item(tensor: Tensor, index: Any, value: Any) -> None:
    pattern, arrays, basic = _parse(index)
    # `t[1:] += d` ends by assigning the view to itself.
    is_own_view = basic and not arrays and isinstance(value, View) and value._parent is tensor
    if is_own_view and value._derivation.attrs.get("pattern") == pattern:
        return
    write(SET, tensor, _assignable(value, tensor), *arrays, pattern=pattern)


def _assignable(value: Any, target: Tensor) -> Any:
    """Lists, strings and dates take the target's dtype directly, as they do in NumPy."""
    value = as_operand(value)
    if type(value) in SCALARS or hasattr(value, "__array_ufunc__"):
        return value
    return as_array(value, target.dtype)


def update_at(ufunc: np.ufunc, tensor: Tensor, index: Any, *value: Any) -> None:
    pattern, arrays, _ = _parse(index)
    write(at_op(ufunc), tensor, *value, *arrays, pattern=pattern)


class Flat:
    """A tensor's elements in C order, to read or to assign."""

    def __init__(self, base: Tensor) -> None:
        self.base = base

    def __getitem__(self, index: Any) -> Tensor:
        item: Tensor = self.base.ravel()[index]
        return item.copy() if isinstance(local_of(item), View) else item

    def __setitem__(self, index: Any, value: Any) -> None:
        pattern, arrays, _ = _parse(index)
        if len(pattern) != 1:
            raise IndexError(f"t.flat takes one index, not {len(pattern)}")
        write(SET_FLAT, self.base, _assignable(value, self.base), *arrays, pattern=pattern)

    def __len__(self) -> int:
        return len(self.base.ravel())

    def __iter__(self) -> Iterator[Tensor]:
        yield from self.base.ravel()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self.base.__array__(dtype, copy).ravel()

    def copy(self) -> Tensor:
        return self[:]
