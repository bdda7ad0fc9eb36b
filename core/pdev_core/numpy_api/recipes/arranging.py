"""Recipes that pick, put, join, split and reshape, and do no arithmetic."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from pdev_core.base.arrays import as_array, stand_in
from pdev_core.base.trees import find, substitute
from pdev_core.eager.aliasing.writes import write
from pdev_core.eager.conversion import asarray
from pdev_core.eager.global_array import ON_DEVICES, GlobalArray, joined
from pdev_core.eager.moves import own_rows
from pdev_core.eager.placement import apply, as_operand, bring, choose_device
from pdev_core.eager.shapes import shapes_by_device, shapes_of, with_static_sizes
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.model.attributes import localize, per_rank
from pdev_core.model.op import OPS
from pdev_core.numpy_api.functions import as_list, composed, implements
from pdev_core.ops.arranging import BINCOUNT, CHOOSE, INSERT, REPEAT_EACH, TAKE_ON_AXIS
from pdev_core.ops.composing import along, operand
from pdev_core.ops.declaring import Function
from pdev_core.ops.shapes import reshaped

# NumPy's own Python for these only calls other functions, and so serves as their recipe.
_function: Function
for _function in (np.hsplit, np.vsplit, np.dsplit, np.unstack):
    implements(_function)(inspect.unwrap(_function))
for _function in (np.linalg.matrix_transpose, np.linalg.diagonal, np.linalg.trace):
    implements(_function)(inspect.unwrap(_function))
for _function in (np.hstack, np.vstack, np.dstack):
    composed(_function)(inspect.unwrap(_function))


@implements(np.astype)
def _astype_function(x: Tensor, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Tensor:
    converted = x.astype(dtype, copy=copy)
    return converted if device is None else converted.to_device(device)


def _at_least(function: Any, *arrays: Any) -> Any:
    def raised(x: Any) -> Any:
        if not isinstance(x, ON_DEVICES):
            return function(x)
        return reshaped(x, lambda shape: function(stand_in(shape, bool)).shape)

    results = tuple(raised(as_operand(x)) for x in arrays)
    return results[0] if len(results) == 1 else results


for _function in (np.atleast_1d, np.atleast_2d, np.atleast_3d):
    implements(_function)(functools.partial(_at_least, _function))


@implements(np.broadcast_arrays)
def _broadcast_arrays(*arrays: Any, subok: bool = False) -> tuple[Any, ...]:
    arrays = tuple(map(as_operand, arrays))
    if any(x is None or getattr(x, "dtype", None) == np.dtype(object) for x in arrays):
        # Devices hold no objects. Matplotlib passes these, beside what it is about to draw.
        return np.broadcast_arrays(*substitute(arrays, ON_DEVICES, np.asarray), subok=subok)
    shape = per_rank(np.broadcast_shapes(*shapes) for shapes in shapes_by_device(*arrays))
    device = choose_device(arrays)
    tensors = [x if isinstance(x, ON_DEVICES) else wrap(bring(as_array(x), device)) for x in arrays]
    results: list[Any] = [np.broadcast_to(x, shape) for x in tensors]
    like = next((x for x in results if isinstance(x, GlobalArray)), None)
    return tuple(x if like is None else _cut_like(like, x) for x in results)


def _cut_like(like: GlobalArray, x: Any) -> Any:
    """So that a copy of it, as of a grid's coordinates, is not whole on every device."""
    is_cut = isinstance(x, GlobalArray)
    return x if is_cut else joined(own_rows(x, like.lengths, like.split), like.split)


@composed(np.repeat)
def _repeat(a: Any, repeats: Any, axis: int | None = None) -> Any:
    if isinstance(repeats, ON_DEVICES) and repeats.ndim:
        return apply(REPEAT_EACH, a, repeats, axis=axis)
    return NotImplemented


@composed(np.take)
def _take(a: Any, indices: Any, *args: Any, **kwargs: Any) -> Any:
    is_empty_list = isinstance(indices, (list, tuple)) and not indices  # which would be floats
    return np.take(a, np.zeros(0, np.intp), *args, **kwargs) if is_empty_list else NotImplemented


@composed(np.compress)
def _compress(condition: Any, a: Any, axis: int | None = None) -> Any:
    if (condition := operand(condition)).ndim != 1:
        return NotImplemented
    return apply(TAKE_ON_AXIS, a, np.flatnonzero(condition), axis=axis)


@composed(np.extract)
def _extract(condition: Any, arr: Any) -> Any:
    return _compress(operand(condition).ravel(), arr)


@composed(np.choose)
def _choose_call(a: Any, choices: Any, mode: str = "raise") -> Any:
    if isinstance(choices, ON_DEVICES) and not (choices.ndim and choices.shape[0]):
        return NotImplemented
    return apply(CHOOSE, a, *choices, mode=mode)


@composed(np.insert)
def _insert_call(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Any:
    attrs = with_static_sizes({"obj": as_list(obj), "axis": axis})
    return NotImplemented if attrs is None else apply(INSERT, arr, values, **attrs)


@composed(np.bincount)
def _bincount_call(x: Any, /, weights: Any = None, minlength: Any = 0) -> Any:
    attrs = with_static_sizes({"minlength": minlength})
    return NotImplemented if attrs is None else apply(BINCOUNT, x, weights, **attrs)


@composed(np.meshgrid)
def _meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    if indexing not in ("xy", "ij"):
        return NotImplemented
    axes, device = list(range(len(xi))), choose_device(find(xi, ON_DEVICES))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    grids = [
        asarray(x, device=device).ravel()[(*[None] * axis, ..., *[None] * (len(xi) - 1 - axis))]
        for x, axis in zip(xi, axes)
    ]
    grids = grids if sparse else list(np.broadcast_arrays(*grids))
    return tuple(x.copy() if copy else x for x in grids)


@composed(np.column_stack)
def _column_stack(tup: Any) -> Any:
    arrays = [np.atleast_1d(as_operand(x)) for x in tup]
    return np.concatenate([x if x.ndim > 1 else x[:, None] for x in arrays], 1)


@composed(np.append)
def _append(arr: Any, values: Any, axis: int | None = None) -> Any:
    return np.concatenate([operand(arr), operand(values)], axis)


def _leaves(blocks: Any, depth: int = 0) -> list[tuple[int, Any]]:
    if type(blocks) is not list or not blocks:
        return [(depth, blocks)]
    return [leaf for block in blocks for leaf in _leaves(block, depth + 1)]


@composed(np.block)
def _block(arrays: Any) -> Any:
    depths, leaves = zip(*_leaves(arrays))
    if len(set(depths)) > 1 or any(isinstance(leaf, (list, tuple)) for leaf in leaves):
        return NotImplemented
    rank = max(depths[0], *map(np.ndim, leaves))

    def joined(blocks: Any, depth: int) -> Any:
        if not depth:
            return reshaped(operand(blocks), lambda shape: (1,) * (rank - len(shape)) + shape)
        return np.concatenate([joined(block, depth - 1) for block in blocks], -depth)

    return joined(arrays, depths[0]) if depths[0] else arrays.copy()


def _split(function: Any, ary: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    static = with_static_sizes({"cuts": indices_or_sections})
    if static is None or not isinstance(ary, ON_DEVICES):
        return NotImplemented
    axis = normalize_axis_index(axis, ary.ndim)
    slices = []
    for rank, shape in enumerate(shapes_of(ary)):
        pieces = function(np.arange(shape[axis]), localize(static["cuts"], rank))
        slices.append([(int(p[0]), int(p[-1]) + 1) if len(p) else (0, 0) for p in pieces])
    bounds = [map(per_rank, zip(*piece)) for piece in zip(*slices, strict=True)]
    return [ary[along(axis, slice(*pair))] for pair in bounds]


implements(np.split)(functools.partial(_split, np.split))
implements(np.array_split)(functools.partial(_split, np.array_split))


def _put(name: str, target: Any, values: Any, *places: Any, **attrs: Any) -> Any:
    # Lists and scalars take the target's dtype by each function's own rules, unless it is inexact.
    is_typed = isinstance(target, GlobalArray) and not isinstance(values, (list, tuple))
    if not isinstance(target, ON_DEVICES) or not (target.dtype.kind in "fc" or is_typed):
        return NotImplemented
    if isinstance(values, (list, tuple)) and not find(values, ON_DEVICES):
        values = np.asarray(values, target.dtype)
    if any(isinstance(x, (list, tuple)) and not x for x in places):  # as an array it is of floats
        return NotImplemented
    write(OPS[name], target, values, *places, **attrs)
    return None


composed(np.copyto)(
    lambda dst, src, casting="same_kind", where=True: _put(
        "copyto", dst, src, where, casting=casting
    )
)
composed(np.fill_diagonal)(lambda a, val, wrap=False: _put("fill_diagonal", a, val, wrap=wrap))
composed(np.put)(lambda a, ind, v, mode="raise": _put("put", a, v, ind, mode=mode))
composed(np.put_along_axis)(
    lambda arr, indices, values, axis: _put("put_along_axis", arr, values, indices, axis=axis)
)
composed(np.putmask)(lambda a, /, mask, values: _put("putmask", a, values, mask))
composed(np.place)(lambda arr, mask, vals: _put("place", arr, vals, mask))
