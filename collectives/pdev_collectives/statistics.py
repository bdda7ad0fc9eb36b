"""`global_*`: NumPy's reductions of the whole array that the shards make along axis 0."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from pdev_collectives.declaring import Outline, as_inputs, declare, on_leaves, on_tree
from pdev_collectives.reductions import ALL_REDUCE
from pdev_collectives.transport import Letter, Transport
from pdev_core.arrays import Array, DType, Shape
from pdev_core.op import define
from pdev_core.ops.rules import reduced_shape
from pdev_core.placement import apply
from pdev_core.structure import flatten, leaf_paths, unflatten
from pdev_core.tensor import Tensor
from pdev_core.values import Spec

Axis = int | tuple[int, ...] | None


def _axes(axis: Axis, ndim: int) -> tuple[int, ...]:
    """A 0-d shard counts as one row."""
    axes = tuple(range(ndim or 1)) if axis is None else normalize_axis_tuple(axis, ndim or 1)
    if 0 not in axes:
        raise ValueError(
            f"shards join along axis 0, so axis must be None or include 0, not {axis}. Other axes "
            "lie within each device: use NumPy's own reduction for them."
        )
    return axes


def _over_shards(
    plain: Callable[..., Any], reduce: Callable[..., Any], tree: Any, **options: Any
) -> Any:
    """`reduce` takes the structure's per-device leaves by their paths, to send as one bucket."""
    leaves, skeleton = flatten(tree)
    leaves, paths = as_inputs(leaves), list(map(repr, leaf_paths(skeleton)))
    shards = {p: x for p, x in zip(paths, leaves) if not (isinstance(x, Tensor) and x.replicated)}
    results = reduce(shards, **options) if shards else {}
    return unflatten(
        skeleton,
        [results[p] if p in shards else plain(x, **options) for p, x in zip(paths, leaves)],
    )


# Sums, and what is made of them


def _count(x: Array, *, axis: Axis) -> Array:
    return np.asarray(math.prod((x.shape or (1,))[i] for i in _axes(axis, x.ndim)), np.int64)


COUNT = define("count", _count, lambda x, axis: ((), _count(x, axis=axis).dtype))


def _local_sum(x: Any, axis: Axis, keepdims: bool, dtype: DType) -> Any:
    _axes(axis, len(x.shapes[0]) if isinstance(x, Tensor) else x.ndim)
    if (isinstance(x, Tensor) and () in x.shapes) or (isinstance(x, np.ndarray) and not x.ndim):
        x = np.atleast_1d(x)
    wide = np.float32 if dtype == np.float16 else dtype
    return np.sum(x, axis=axis, keepdims=keepdims, dtype=wide)


def _summed(parts: dict[str, Any]) -> dict[str, Any]:
    if len(parts) == 1:
        return dict(zip(parts, on_leaves(ALL_REDUCE, as_inputs([*parts.values()]), op="sum")))
    summed: dict[str, Any] = on_tree(ALL_REDUCE, parts, {"op": "sum"})
    return summed


def _narrowed(x: Any, dtype: DType) -> Any:
    return x.astype(dtype, copy=False)


def _sum(shards: dict[str, Any], axis: Axis, keepdims: bool) -> dict[str, Any]:
    dtypes = {key: np.zeros(1, x.dtype).sum().dtype for key, x in shards.items()}
    parts = {key: _local_sum(x, axis, keepdims, dtypes[key]) for key, x in shards.items()}
    return {key: _narrowed(total, dtypes[key]) for key, total in _summed(parts).items()}


def _mean_dtype(dtype: DType) -> DType:
    return np.dtype(np.float64) if dtype.kind in "biu" else dtype


def _wide_mean(shards: dict[str, Any], axis: Axis, keepdims: bool, ddof: Any = 0) -> dict[str, Any]:
    """Each sum over its count less `ddof`, with float16 still in float32."""
    parts, counts = {}, {}
    for key, x in shards.items():
        parts[key] = _local_sum(x, axis, keepdims, _mean_dtype(x.dtype))
        if isinstance(x, Tensor) and None not in (sizes := _known_counts(x, axis)):
            counts[key] = sum(sizes)
        else:  # only the devices know it
            parts[f"{key} count"] = (
                apply(COUNT, x, axis=axis) if isinstance(x, Tensor) else _count(x, axis=axis)
            )
    totals = _summed(parts)
    means = {}
    for key in shards:
        total = totals[key]
        if key in counts:
            means[key] = total / max(counts[key] - ddof, 0)
        else:
            divisor = np.maximum(totals[f"{key} count"] - ddof, 0)
            means[key] = _narrowed(total / divisor, total.dtype)
    return means


def _known_counts(x: Tensor, axis: Axis) -> list[Any]:
    lengths = [[(shape or (1,))[i] for i in _axes(axis, len(shape))] for shape in x.shapes]
    return [None if None in some else math.prod(some) for some in lengths]


def _mean(shards: dict[str, Any], axis: Axis, keepdims: bool) -> dict[str, Any]:
    means = _wide_mean(shards, axis, keepdims)
    return {key: _narrowed(means[key], _mean_dtype(x.dtype)) for key, x in shards.items()}


def _wide_var(shards: dict[str, Any], axis: Axis, keepdims: bool, ddof: Any) -> dict[str, Any]:
    # Two passes, since a difference of sums of squares loses the digits that matter.
    means, squares = _wide_mean(shards, axis, True), {}
    for key, x in shards.items():
        deviation = x - means[key]
        squares[key] = np.square(abs(deviation) if x.dtype.kind == "c" else deviation)
    return _wide_mean(squares, axis, keepdims, ddof)


def _spread(finish: Callable[[Any], Any], shards: dict[str, Any], **options: Any) -> dict[str, Any]:
    variances = _wide_var(shards, **options)
    return {
        key: _narrowed(finish(variances[key]), np.finfo(_mean_dtype(x.dtype)).dtype)
        for key, x in shards.items()
    }


def _var(shards: dict[str, Any], **options: Any) -> dict[str, Any]:
    return _spread(lambda variance: variance, shards, **options)


def _std(shards: dict[str, Any], **options: Any) -> dict[str, Any]:
    return _spread(np.sqrt, shards, **options)


def global_sum(t: Any, axis: Axis = None, *, keepdims: bool = False) -> Any:
    """`np.sum` of the whole array."""
    return _over_shards(np.sum, _sum, t, axis=axis, keepdims=keepdims)


def global_mean(t: Any, axis: Axis = None, *, keepdims: bool = False) -> Any:
    """`np.mean` of the whole array, which is not the mean of uneven shards' means."""
    return _over_shards(np.mean, _mean, t, axis=axis, keepdims=keepdims)


def global_var(t: Any, axis: Axis = None, *, keepdims: bool = False, ddof: float = 0) -> Any:
    """`np.var` of the whole array."""
    return _over_shards(np.var, _var, t, axis=axis, keepdims=keepdims, ddof=ddof)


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
        count, value, place = _count(x, axis=axis), None, None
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
        if name.startswith("arg") and axis is not None:
            normalize_axis_index(axis, len(shape) or 1)  # type: ignore[arg-type]
        results.add(reduced_shape(shape or (1,), _axes(axis, len(shape)), keepdims))
    if len(results) > 1:
        raise ValueError(f"shards with shapes {spec.shapes} do not join along axis 0")
    dtype = getattr(np, name)(np.zeros((1, 1), spec.dtype), axis=0).dtype
    return tuple(results) * len(spec.shapes), dtype


EXTREME = declare("global_extreme", _extreme, _extreme_rule, True)


def _global_extreme(name: str, t: Any, axis: Axis, keepdims: bool) -> Any:
    def reduce(shards: dict[str, Any], **options: Any) -> Any:
        return on_tree(EXTREME, shards, {"name": name, **options})

    return _over_shards(getattr(np, name), reduce, t, axis=axis, keepdims=bool(keepdims))


def global_min(t: Any, axis: Axis = None, *, keepdims: bool = False) -> Any:
    """`np.min` of the whole array."""
    return _global_extreme("min", t, axis, keepdims)


def global_max(t: Any, axis: Axis = None, *, keepdims: bool = False) -> Any:
    """`np.max` of the whole array."""
    return _global_extreme("max", t, axis, keepdims)


def global_argmin(t: Any, axis: int | None = None, *, keepdims: bool = False) -> Any:
    """`np.argmin` of the whole array."""
    return _global_extreme("argmin", t, axis, keepdims)


def global_argmax(t: Any, axis: int | None = None, *, keepdims: bool = False) -> Any:
    """`np.argmax` of the whole array."""
    return _global_extreme("argmax", t, axis, keepdims)
