"""`global_*`: NumPy's reductions of the whole array that the shards make along axis 0."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from pdev_collectives.ops.declaring import Outline, as_inputs, declare, on_tree
from pdev_collectives.ops.reductions import ALL_REDUCE
from pdev_collectives.transport.folding import result_dtype
from pdev_collectives.transport.link import Letter, Transport
from pdev_core.base.arrays import Array, DType, Shape
from pdev_core.base.trees import flatten, leaf_paths, unflatten
from pdev_core.eager.global_array import ON_DEVICES, GlobalArray
from pdev_core.eager.placement import apply
from pdev_core.eager.recording import abstract_trace
from pdev_core.eager.tensor import Tensor
from pdev_core.model import forms, primitives
from pdev_core.model.forms import normal_axes
from pdev_core.model.gradients import Joint
from pdev_core.model.op import MACRO, Op, define
from pdev_core.model.program import MACROS
from pdev_core.model.rules import reduced_shape
from pdev_core.model.values import Spec
from pdev_core.ops.composing import nonzero
from pdev_core.runtime.worker import here

F = TypeVar("F", bound=Callable[..., Any])
Axis = int | tuple[int, ...] | None
Shards = dict[str, Any]  # tensors, or inside `run` arrays, by their paths in a structure


def _axes(axis: Axis, ndim: int) -> tuple[int, ...]:
    """A 0-d shard counts as one row."""
    if axis is None:
        return tuple(range(ndim or 1))
    given = axis if isinstance(axis, tuple) else (axis,)
    if not all(hasattr(one, "__index__") for one in given):
        raise TypeError(f"axis must be None, an integer or a tuple of integers, not {axis!r}")
    axes = normalize_axis_tuple(given, ndim or 1)
    if 0 not in axes:
        raise ValueError(
            f"shards join along axis 0, so axis must be None or include 0, not {axis}. Other axes "
            "lie within each device: use NumPy's own reduction for them."
        )
    return axes


def _also_a_macro(reduction: F) -> F:
    """A trace from specs records the call by this name, and makes it when the kinds are known."""

    def expand(device: Any, t: Tensor, **options: Any) -> list[Any]:
        return [reduction(t, **options)]

    MACROS[reduction.__name__] = Op(reduction.__name__, expand, role=MACRO)
    return reduction


def _is_one_array(x: Any) -> bool:
    return isinstance(x, GlobalArray) or (isinstance(x, Tensor) and x.replicated)


def _over_shards(
    plain: Callable[..., Any], reduce: Callable[..., Any], tree: Any, **options: Any
) -> Any:
    """`reduce` takes the structure's per-device leaves by their paths, to send as one bucket."""
    if trace := abstract_trace():
        leaves, skeleton = flatten(tree)
        macro = MACROS[f"global_{plain.__name__}"]
        results = [trace.add_reduction(macro, x, plain, options) for x in as_inputs(leaves)]
        return unflatten(skeleton, results)
    # This is the usual case, and it need not walk a structure.
    if type(tree) is Tensor and not tree.replicated and not here.is_among_peers():
        return reduce({"": tree}, **options)[""]
    if here.plugin and here.plugin.holds_native(tree):
        return here.plugin.with_values(lambda t: _over_shards(plain, reduce, t, **options), tree)
    leaves, skeleton = flatten(tree)
    leaves, paths = as_inputs(leaves), list(map(repr, leaf_paths(skeleton)))
    shards = {p: x for p, x in zip(paths, leaves) if not _is_one_array(x)}
    reduced = reduce(shards, **options) if shards else {}
    results = [
        reduced[p] if p in shards else _of_one_array(plain, x, **options)
        for p, x in zip(paths, leaves)
    ]
    return unflatten(skeleton, results)


# Sums, and what is made of them


def _count(shape: Shape, axis: Axis) -> Any:
    """How many of a shard's elements go into each of the result's, or None if that is unknown."""
    lengths = [(shape or (1,))[i] for i in _axes(axis, len(shape))]
    return None if None in lengths else math.prod(lengths)


def _count_array(x: Array, *, axis: Axis) -> Array:
    return np.asarray(_count(x.shape, axis), np.int64)


COUNT = define("count", _count_array, forms.OPAQUE, lambda x, axis: ((), np.dtype(np.int64)))


def accumulator(dtype: DType, axis: Axis, ndim: int) -> DType:
    """NumPy sums a whole array in pairs, but rows one by one, which loses float32's digits."""
    if dtype.kind not in "fc":
        return dtype
    by_rows = len(normal_axes(axis, ndim)) < ndim
    return np.promote_types(dtype, np.float64 if by_rows else np.float32)


def _of_one_array(plain: Callable[..., Any], x: Any, axis: Axis, **options: Any) -> Any:
    """The reduction of a replicated tensor, which is as accurate as that of shards."""
    adds_up = plain in (np.sum, np.mean, np.var, np.std)
    if adds_up and x.dtype.kind in "fc" and isinstance(x, Tensor):
        wide = accumulator(x.dtype, axis, x.ndim)
        if wide != x.dtype:
            dtype = x.dtype if plain in (np.sum, np.mean) else np.finfo(x.dtype).dtype
            return plain(x.astype(wide), axis, **options).astype(dtype)
    return plain(x, axis, **options)


def _local_sum(x: Any, axis: Axis, keepdims: bool, dtype: DType) -> Any:
    shapes = x.shapes if isinstance(x, Tensor) else (x.shape,)
    _axes(axis, len(shapes[0]))
    wide = accumulator(dtype, axis, len(shapes[0]))
    options: Any = {} if wide == x.dtype else {"dtype": wide}
    return np.sum(np.atleast_1d(x) if () in shapes else x, axis, keepdims=keepdims, **options)


def _summed(parts: Shards) -> Shards:
    if len(parts) == 1:
        ((key, part),) = parts.items()
        return {key: on_tree(ALL_REDUCE, part, {"op": "sum"})}
    summed: Shards = on_tree(ALL_REDUCE, parts, {"op": "sum"})
    return summed


def _sum(shards: Shards, axis: Axis, keepdims: bool) -> Shards:
    dtypes = {key: result_dtype("sum", x.dtype) for key, x in shards.items()}
    totals = _summed({key: _local_sum(x, axis, keepdims, dtypes[key]) for key, x in shards.items()})
    return {key: total.astype(dtypes[key], copy=False) for key, total in totals.items()}


def _mean_dtype(x: Any) -> DType:
    dtype: DType = x.dtype
    return np.dtype(np.float64) if dtype.kind in "biu" else dtype


def _wide_mean(shards: Shards, axis: Axis, keepdims: bool, ddof: float = 0) -> Shards:
    """Each sum over its count less `ddof`, in the dtype that it was summed in."""
    parts, counts = {}, {}
    for key, x in shards.items():
        parts[key] = _local_sum(x, axis, keepdims, _mean_dtype(x))
        if not isinstance(x, Tensor):
            parts[f"{key} count"] = _count_array(x, axis=axis)
        elif None in (each := [_count(shape, axis) for shape in x.shapes]):
            parts[f"{key} count"] = apply(COUNT, x, axis=axis)
        else:
            counts[key] = sum(each)
    totals, means = _summed(parts), {}
    for key in shards:
        if key in counts:
            means[key] = totals[key] / max(counts[key] - ddof, 0)
        else:
            mean = totals[key] / np.maximum(totals[f"{key} count"] - ddof, 0)
            means[key] = mean.astype(totals[key].dtype, copy=False)
    return means


def _mean(shards: Shards, axis: Axis, keepdims: bool) -> Shards:
    means = _wide_mean(shards, axis, keepdims)
    return {key: means[key].astype(_mean_dtype(x), copy=False) for key, x in shards.items()}


# As for `np.std`, its gradient is 0 where nothing varies, and not NaN.
_ROOT = define(
    "root", np.sqrt, forms.ELEMENTWISE, gradient=(lambda g, r, _x: g / (2 * nonzero(r)),)
)


def root(variance: Any) -> Any:
    return apply(_ROOT, variance) if isinstance(variance, ON_DEVICES) else np.sqrt(variance)


def _var(shards: Shards, axis: Axis, keepdims: bool, ddof: float, is_std: bool = False) -> Shards:
    # Two passes, since a difference of sums of squares loses the digits that matter.
    means, squares = _wide_mean(shards, axis, True), {}
    for key, x in shards.items():
        narrow = accumulator(_mean_dtype(x), None, 0)
        deviation = x - means[key].astype(narrow, copy=False)
        squares[key] = np.square(abs(deviation) if x.dtype.kind == "c" else deviation)
    results = {}
    for key, variance in _wide_mean(squares, axis, keepdims, ddof).items():
        dtype = np.finfo(_mean_dtype(shards[key])).dtype
        results[key] = (root(variance) if is_std else variance).astype(dtype, copy=False)
    return results


_std = functools.partial(_var, is_std=True)


@_also_a_macro
def global_sum(t: Any, axis: Axis = None, *, keepdims: bool = False) -> Any:
    """`np.sum` of the whole array."""
    return _over_shards(np.sum, _sum, t, axis=axis, keepdims=keepdims)


@_also_a_macro
def global_mean(t: Any, axis: Axis = None, *, keepdims: bool = False) -> Any:
    """`np.mean` of the whole array, which is not the mean of uneven shards' means."""
    return _over_shards(np.mean, _mean, t, axis=axis, keepdims=keepdims)


@_also_a_macro
def global_var(t: Any, axis: Axis = None, *, keepdims: bool = False, ddof: float = 0) -> Any:
    """`np.var` of the whole array."""
    return _over_shards(np.var, _var, t, axis=axis, keepdims=keepdims, ddof=ddof)


@_also_a_macro
def global_std(t: Any, axis: Axis = None, *, keepdims: bool = False, ddof: float = 0) -> Any:
    """`np.std` of the whole array."""
    return _over_shards(np.std, _std, t, axis=axis, keepdims=keepdims, ddof=ddof)


# Extremes


def _pick(name: str, values: Sequence[Any], places: Sequence[Any], counts: Sequence[Any]) -> Array:
    """The answer from each shard's extreme, its place there, and how many places the shard has."""
    present = [rank for rank, value in enumerate(values) if value is not None]
    if not present:
        raise ValueError(f"global_{name} of an array with no elements")
    stacked = np.stack([values[rank] for rank in present])
    best: Array = getattr(np, name)(stacked, axis=0, keepdims=True)
    if name.startswith("arg"):
        starts = np.cumsum([0, *counts])
        best = np.take_along_axis(np.stack([places[r] + starts[r] for r in present]), best, 0)
    return best[0, ...]


def _extreme(link: Transport, *arrays: Array, name: str, axis: Axis, keepdims: bool) -> list[Array]:
    letter: list[Any] = []
    for x in map(np.atleast_1d, arrays):
        count, value, place = _count_array(x, axis=axis), None, None
        if count:
            value = np.asarray(getattr(np, name[-3:])(x, axis=axis, keepdims=keepdims))
            if name.startswith("arg"):
                place = np.asarray(getattr(np, name)(x, axis=axis, keepdims=keepdims))
        letter += [value, place, count]

    def read(letters: list[Letter]) -> list[Array]:
        columns = list(zip(*letters))
        return [_pick(name, *columns[i : i + 3]) for i in range(0, len(columns), 3)]

    call = link.call(f"global_{name}", arrays, "shape", axis=axis, keepdims=keepdims)
    return link.exchange(call, [letter] * link.size, read)


def _extreme_rule(spec: Spec, name: str, axis: Axis, keepdims: bool) -> Outline:
    assert spec.shapes is not None and spec.dtype is not None
    results: set[Shape] = set()
    for shape in spec.shapes:
        results.add(reduced_shape(shape or (1,), _axes(axis, len(shape)), keepdims))
        if name.startswith("arg") and axis is not None:
            normalize_axis_index(axis, len(shape) or 1)  # type: ignore[arg-type]
    if len(results) > 1:
        raise ValueError(f"shards with shapes {spec.shapes} do not join along axis 0")
    dtype = getattr(np, name)(np.zeros((1, 1), spec.dtype), axis=0).dtype
    return tuple(results) * len(spec.shapes), dtype


def _extreme_gradient(
    gs: Sequence[Any], results: Any, inputs: Any, wanted: Sequence[bool], **attrs: Any
) -> list[Any]:
    """Ties share the gradient equally."""
    found = []
    for g, best, x in zip(gs, results, inputs):
        if g is not None:
            shape = x.shapes[0] or (1,)
            kept = reduced_shape(shape, attrs["axis"], True)
            x = x if x.ndim else x[None]
            # After a mask, a trace does not know the outline of these.
            best, g = (
                apply(primitives.fit, y.reshape(kept), shape=kept, dtype=x.dtype) for y in (best, g)
            )
            hits = (x == best) | np.isnan(x)
            ties = global_sum(hits, attrs["axis"], keepdims=True)
            g = np.where(hits, (g / ties).astype(g.dtype), 0)
        found.append(g)
    return found


EXTREME = declare(
    "global_extreme",
    _extreme,
    forms.OPAQUE,
    _extreme_rule,
    True,
    gradient=Joint(_extreme_gradient, exact=True),
)


def _global_extreme(name: str, t: Any, axis: Axis, keepdims: bool) -> Any:
    def reduce(shards: Shards, **options: Any) -> Any:
        return on_tree(EXTREME, shards, {"name": name, **options})

    return _over_shards(getattr(np, name), reduce, t, axis=axis, keepdims=bool(keepdims))


@_also_a_macro
def global_min(t: Any, axis: Axis = None, *, keepdims: bool = False) -> Any:
    """`np.min` of the whole array."""
    return _global_extreme("min", t, axis, keepdims)


@_also_a_macro
def global_max(t: Any, axis: Axis = None, *, keepdims: bool = False) -> Any:
    """`np.max` of the whole array."""
    return _global_extreme("max", t, axis, keepdims)


@_also_a_macro
def global_argmin(t: Any, axis: int | None = None, *, keepdims: bool = False) -> Any:
    """`np.argmin` of the whole array."""
    return _global_extreme("argmin", t, axis, keepdims)


@_also_a_macro
def global_argmax(t: Any, axis: int | None = None, *, keepdims: bool = False) -> Any:
    """`np.argmax` of the whole array."""
    return _global_extreme("argmax", t, axis, keepdims)
