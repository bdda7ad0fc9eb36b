"""The ops that index. An index is a pattern, whose arrays are the op's inputs."""

from __future__ import annotations

import functools
import itertools
import operator
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from pdev_core.base.arrays import Array, Shape, broadcasts_to, stand_in, ufunc_at
from pdev_core.base.caches import remember
from pdev_core.eager.aliasing.writes import write
from pdev_core.eager.placement import apply
from pdev_core.eager.shapes import static_shape
from pdev_core.model import forms, primitives, rules
from pdev_core.model.forms import Axes, Form, Kind
from pdev_core.model.gradients import unchanged
from pdev_core.model.op import WRITE, Attrs, Op, Shortcut, Store, define

Pattern = tuple[Any, ...]
ARRAY, INTEGER = "array", "integer"  # in a pattern: the next input, as it is or as a plain integer


_pickles: dict[int, tuple[Pattern, bytes]] = {}  # Each holds its pattern, so the id stays unique.


def pickled_pattern(attrs: Attrs) -> bytes:
    """Pickling slices takes as long as a whole op, and a loop uses the same patterns again."""
    pattern = attrs["pattern"]
    if (known := _pickles.get(id(pattern))) is None:
        known = remember(_pickles, id(pattern), (pattern, pickle.dumps(attrs)))
    return known[1]


def _filled(pattern: Pattern, arrays: Sequence[Any]) -> tuple[Any, ...]:
    if not arrays:
        return pattern
    rest = iter(arrays)
    return tuple(
        item if type(item) is not str else next(rest) if item == ARRAY else int(next(rest))
        for item in pattern
    )


def _get(x: Array, *arrays: Any, pattern: Pattern) -> Any:
    result = x[_filled(pattern, arrays)]
    return np.array(result, x.dtype) if x.dtype.kind in "SUT" and not np.ndim(result) else result


def _set(x: Array, value: Any, *arrays: Any, pattern: Pattern) -> None:
    x[_filled(pattern, arrays)] = value


def indexed_shape(x: Array, arrays: Sequence[Array], pattern: Pattern) -> Shape | None:
    if any(array.dtype == bool for array in arrays):
        if all(array.dtype == bool for array in arrays):
            x[_filled(pattern, arrays)]  # selects nothing, and raises for a mask of the wrong shape
        return None
    try:
        joint = np.broadcast_shapes(*[array.shape for array in arrays])
    except ValueError as error:
        raise IndexError(f"shape mismatch in the indexing arrays: {error}") from None
    hollow = stand_in(x.shape, np.dtype([]))  # copies of it take no memory
    if not joint:
        return tuple(np.shape(hollow[_filled(pattern, [np.zeros((), a.dtype) for a in arrays])]))
    # NumPy puts the arrays' joint axes first or in their place: see where an empty one lands.
    empty, single = (
        [np.zeros(length if array.ndim else (), array.dtype) for array in arrays]
        for length in (0, 1)
    )
    without = hollow[_filled(pattern, empty)].shape
    try:
        with_one = hollow[_filled(pattern, single)].shape
    except IndexError:  # an empty axis, which only an empty array may index
        return None
    at = next(axis for axis, pair in enumerate(zip(without, with_one)) if pair[0] != pair[1])
    return (*without[:at], *joint, *without[at + 1 :])


def _get_rule(x: Array, *arrays: Array, pattern: Pattern) -> rules.Outline | None:
    shape = indexed_shape(x, arrays, pattern)
    return None if shape is None else (shape, x.dtype)


def _set_rule(x: Array, value: Any, *arrays: Array, pattern: Pattern) -> None:
    shape, given = indexed_shape(x, arrays, pattern), np.shape(value)
    if shape is not None:
        while len(given) > len(shape) and given[0] == 1:
            given = given[1:]
        if not broadcasts_to(given, shape):
            raise ValueError(
                f"could not broadcast input array from shape {given} into shape {shape}"
            )


def _may_repeat(arrays: Sequence[Any]) -> bool:
    return any(np.ndim(array) and np.asarray(array).dtype != bool for array in arrays)


def _scatter(g: Array, *arrays: Any, pattern: Pattern, shape: Shape) -> Array:
    """Zeros of `shape`, with `g` added at an index."""
    if type(g) is not np.ndarray and (margins := _margins(pattern, shape)):
        return np.pad(g, margins)  # This can be fused with the sum of a stencil's gradients.
    result, index = np.zeros(shape, g.dtype), _filled(pattern, arrays)
    if _may_repeat(arrays):
        ufunc_at(np.add, result, index, g)
    else:
        result[index] = g
    return result


def _margins(pattern: Pattern, shape: Shape) -> list[tuple[int, int]] | None:
    """What lies around the box that an index picks, if it has only plain slices."""
    at = pattern.index(...) if ... in pattern else len(pattern)
    before, after = pattern[:at], pattern[at + 1 :]
    if not shape or not all(type(x) is slice and x.step in (None, 1) for x in before + after):
        return None
    slices = *before, *[slice(None)] * (len(shape) - len(before + after)), *after
    rows = [range(length)[one] for length, one in zip(shape, slices)]
    return [(one.start, length - one.start - len(one)) for length, one in zip(shape, rows)]


def _get_gradient(g: Any, _result: Any, _x: Any, *arrays: Any, pattern: Pattern) -> Any:
    return apply(SCATTER, g, *arrays, pattern=pattern, shape=static_shape(_x))


def _taken(g: Any, _result: Any, _x: Any, *arrays: Any, pattern: Pattern, **_: Any) -> Any:
    return apply(TAKE, g, *arrays, pattern=pattern)


def _last_writes(*arrays: Any, pattern: Pattern, shape: Shape) -> Array:
    """Where an index names a place more than once, which of its values stay."""
    places, index = np.empty(shape, np.intp), _filled(pattern, arrays)
    order = np.arange(np.size(places[index])).reshape(np.shape(places[index]))
    places[index] = order
    stays: Array = places[index] == order
    return stays


def _last_writes_rule(*arrays: Any, pattern: Pattern, shape: Shape) -> rules.Outline | None:
    return _get_rule(stand_in(shape, bool), *arrays, pattern=pattern)


def _target_gradient(
    g: Any, _result: Any, _x: Any, _value: Any, *arrays: Any, pattern: Pattern
) -> Any:
    write(SET, g, 0, *arrays, pattern=pattern)
    return g


def _value_gradient(
    g: Any, _result: Any, _x: Any, _value: Any, *arrays: Any, pattern: Pattern
) -> Any:
    taken = apply(TAKE, g, *arrays, pattern=pattern)
    if ARRAY not in pattern:
        return taken
    return np.where(apply(LAST_WRITES, *arrays, pattern=pattern, shape=static_shape(g)), taken, 0)


def _slice_axes(inputs: forms.Ranks, results: forms.Ranks, attrs: Attrs) -> Axes:
    """An axis keeps its label only under a bare `:` or an ellipsis."""
    pattern, labels = attrs["pattern"], iter(forms.LABELS)
    named = sum(item is not None and item is not ... for item in pattern)
    taken = made = ""
    for item in pattern if ... in pattern else (*pattern, ...):
        if item is ... or item == slice(None):
            kept = "".join(itertools.islice(labels, inputs[0] - named if item is ... else 1))
            taken, made = taken + kept, made + kept
        else:
            taken += "_" * (item is not None)
            made += "_" * (item is None or type(item) is slice)
    return Axes((taken, *[""] * (len(inputs) - 1)), (made,))


def _slice_shortcut(
    axes: Axes, result: Array, x: Array, *arrays: Array, pattern: Pattern
) -> Shortcut | None:
    if arrays or not result.ndim:
        return None
    return Shortcut(operator.itemgetter(pattern), is_view=True)


def _set_store(*, pattern: Pattern) -> Store | None:
    if not {bool, str}.isdisjoint(map(type, pattern)):  # it is not basic, or has inputs
        return None
    pattern = pattern if any(item is ... for item in pattern) else (*pattern, ...)
    return Store(path=[(ELLIPSIS_SLICE, {"pattern": pattern})])


def _add_gradient(total: Any, g: Any, *arrays: Any, pattern: Pattern) -> None:
    write(at_op(np.add), total, g, *arrays, pattern=pattern)


_indexing = functools.partial(
    define, kernel=_get, rule=_get_rule, gradient=(_get_gradient,), add_gradient=_add_gradient
)
_slicing = functools.partial(
    _indexing,
    form=Form(Kind.VIEW, _slice_axes),
    shares="always",
    c_order="as inputs",
    shortcut=_slice_shortcut,
    pickle_attrs=pickled_pattern,
)
TAKE = _indexing("getitem", form=forms.OPAQUE, c_order="unsure")
SLICE = _slicing("slice")
# With an ellipsis, NumPy gives a 0-d view where it would otherwise give a scalar.
ELLIPSIS_SLICE = primitives.basic_index = _slicing("slice_with_ellipsis", scalar=False)
SET = define(
    "setitem",
    _set,
    forms.OPAQUE,
    _set_rule,
    gradient=(_target_gradient, _value_gradient),
    role=WRITE,
    store=_set_store,
    pickle_attrs=pickled_pattern,
)
SCATTER = define(
    "scatter_add",
    _scatter,
    forms.OPAQUE,
    lambda g, *arrays, pattern, shape: (shape, g.dtype),
    gradient=(_taken,),
    is_fusible=True,
)
LAST_WRITES = define("last_writes", _last_writes, forms.OPAQUE, _last_writes_rule)


# ufunc.at


def _at(ufunc: np.ufunc, x: Array, *operands: Any, pattern: Pattern) -> None:
    values, arrays = operands[: ufunc.nin - 1], operands[ufunc.nin - 1 :]
    index = _filled(pattern, arrays)
    is_plain = ufunc is np.add and getattr(values[0], "dtype", None) == x.dtype
    if is_plain and not arrays and np.shape(x[index]) == np.shape(values[0]) != ():
        x[index] += values[0]  # It is the same, and many times quicker.
    else:
        ufunc_at(ufunc, x, index, *values)


def _at_rule(ufunc: np.ufunc, x: Array, *operands: Any, pattern: Pattern) -> None:
    value = operands[0] if ufunc.nin == 2 else 0
    _set_rule(x, value, *operands[ufunc.nin - 1 :], pattern=pattern)


_AT_GRADIENTS: dict[np.ufunc, Any] = {
    np.add: (unchanged, lambda g, _r, _x, _y, *arrays, **at: apply(TAKE, g, *arrays, **at)),
    np.subtract: (unchanged, lambda g, _r, _x, _y, *arrays, **at: -apply(TAKE, g, *arrays, **at)),
}


@functools.cache
def at_op(ufunc: np.ufunc) -> Op:
    kernel, rule = functools.partial(_at, ufunc), functools.partial(_at_rule, ufunc)
    return Op(f"{ufunc.__name__}.at", kernel, forms.OPAQUE, rule, _AT_GRADIENTS.get(ufunc), WRITE)


# t.flat


def _set_flat(x: Array, value: Any, *arrays: Any, pattern: Pattern) -> None:
    (index,) = _filled(pattern, arrays)
    x.flat[index] = value


SET_FLAT = define("flat.setitem", _set_flat, forms.OPAQUE, role=WRITE)
