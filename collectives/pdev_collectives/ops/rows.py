"""Collectives about the whole array that the devices' shards make along an axis."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from pdev_collectives.ops.declaring import (
    Outline,
    agreed,
    as_parts,
    declare,
    each,
    on_tree,
    with_length,
)
from pdev_collectives.transport.calls import Call
from pdev_collectives.transport.link import Letter, Transport
from pdev_core.base.arguments import integer
from pdev_core.base.arrays import Array
from pdev_core.base.sites import warn
from pdev_core.base.trees import tree_map
from pdev_core.eager.placement import apply
from pdev_core.eager.recording import abstract_trace
from pdev_core.eager.tensor import Tensor
from pdev_core.model import forms
from pdev_core.model.link import AMONG_ALL, AMONG_NEIGHBOURS
from pdev_core.model.op import Attrs, Op
from pdev_core.model.values import Spec
from pdev_core.ops.composing import along

T = TypeVar("T")

_MODES = ("constant", "wrap", "edge")


def _margin(near: Sequence[Array], far: Sequence[Array], width: int, mode: str, fill: Any) -> Array:
    """The `width` rows beyond one end of a shard, counted outward.

    `near` has the first rows of each device up to the array's end, and `far` those of the rest.
    """
    if near and len(near[0]) == width and near[0].dtype.kind not in "SU":  # those differ in length
        return near[0]
    rows = np.concatenate([far[0][:0], *near, *(far if mode == "wrap" else ())])[:width]
    missing = width - len(rows)
    if not missing:
        return rows
    if mode == "constant":
        return np.concatenate([rows, np.full((missing, *rows.shape[1:]), fill).astype(rows.dtype)])
    # With fewer rows than `width`, these are whole shards.
    known = rows if len(rows) or mode == "wrap" else np.concatenate(far[::-1])[:1]
    if not len(known):
        raise ValueError(f"halo cannot extend an empty array with mode={mode!r}")
    if mode == "wrap":
        return known[np.arange(width) % len(known)]
    return np.concatenate([rows, known[[-1] * missing]])


def _from_neighbours(
    link: Transport,
    call: Call,
    ends: Letter,
    width: int,
    read: Callable[[list[Letter]], T],
    is_near: bool,
) -> T | None:
    """An exchange of `ends` among neighbours only. None, on all devices, if a shard is too short
    for that to do: its device writes to all, and so all know."""

    def is_short(letter: Letter) -> bool:
        return any(len(end) < width for end in letter)

    def read_if_enough(letters: list[Letter]) -> T | None:
        no_rows = [end[:0] for end in ends]
        return None if any(map(is_short, letters)) else read([x or no_rows for x in letters])

    letters: list[Letter] = [ends if is_short(ends) else ()] * link.size
    for offset in (-1, 0, 1):
        letters[(link.rank + offset) % link.size] = ends
    return (link.exchange_nearby if is_near else link.exchange)(call, letters, read_if_enough)


def _halo(
    link: Transport,
    *arrays: Array,
    width: int,
    axis: int,
    mode: str,
    fill: Any,
    is_near: bool = False,
    keeps_shard: bool = True,
) -> list[Array]:
    """A device's letter has each shard's *head* and *tail*: `width` rows, counted from that end.

    `is_near` says that no shard is short, and that only the neighbours need hear of a failure.
    Without `keeps_shard`, a result has only the two margins.
    """
    call = link.call("halo", arrays, axis, width=width, axis=axis, mode=mode, fill=fill)
    shards, rank = [x.swapaxes(0, axis) for x in arrays], link.rank

    def read(letters: list[Letter]) -> list[Array]:
        results = []
        for i, shard in enumerate(shards):
            heads, tails = ([letter[2 * i + end] for letter in letters] for end in (0, 1))
            # An edge is the outermost row of the nearest shard that has any.
            far_after = tails[: rank + 1] if mode == "edge" else heads[: rank + 1]
            far_before = heads[rank:][::-1] if mode == "edge" else tails[rank:][::-1]
            after = _margin(heads[rank + 1 :], far_after, width, mode, fill)
            before = _margin(tails[:rank][::-1], far_before, width, mode, fill)[::-1]
            parts = before, shard if keeps_shard else shard[:0], after
            results.append(np.concatenate([part.swapaxes(0, axis) for part in parts], axis))
        return results

    ends = [end for shard in shards for end in (shard[:width], shard[::-1][:width])]
    results = None
    # Strings go to all, since all must end with the dtype of the longest.
    if link.pays_for_each_copy and link.size > 3 and all(x.dtype.kind not in "SU" for x in arrays):
        results = _from_neighbours(link, call, ends, width, read, is_near)
    return results or link.exchange(call, [ends] * link.size, read)


def _halo_rule(spec: Spec, width: int, axis: int, **rest: Any) -> Outline:
    shapes, dtype = agreed("halo", spec, axis, width=width, axis=axis)
    return tuple(with_length(shape, axis, shape[axis] + 2 * width) for shape in shapes), dtype


def _halo_gradient(g: Any, _x: Any, width: int, axis: int, fill: Any, **how: Any) -> Any:
    if not width:
        return g
    lengths = tuple(shape[axis] for shape in _x.shapes)
    return apply(HALO_TRANSPOSE, g, width=width, axis=axis, lengths=lengths, **how)[0]


def _reach(attrs: Attrs) -> int:
    return AMONG_NEIGHBOURS if attrs.get("is_near") else AMONG_ALL


def _margins_rule(*specs: Spec, width: int, axis: int, **_: Any) -> list[Outline]:
    outlines = [_halo_rule(spec, width, axis) for spec in specs]
    return [(tuple(with_length(s, axis, 2 * width) for s in shapes), t) for shapes, t in outlines]


def _attach(x: Array, margins: Array, *, width: int, axis: int, **_: Any) -> Array:
    before, after = margins[along(axis, slice(width))], margins[along(axis, slice(width, None))]
    return np.concatenate([before, x, after], axis)


def _attach_rule(x: Array, margins: Array, *, width: int, axis: int, **_: Any) -> Any:
    return with_length(x.shape, axis, x.shape[axis] + 2 * width), x.dtype


HALO = declare(
    "halo", _halo, forms.along(), _halo_rule, False, gradient=each(_halo_gradient), reach=_reach
)
HALO.halves = (
    dataclasses.replace(
        HALO, kernel=functools.partial(_halo, keeps_shard=False), rule=_margins_rule
    ),
    Op("halo_join", _attach, forms.along(), _attach_rule, is_fusible=True),
)


@functools.lru_cache(64)
def _ways_back(
    rank: int, width: int, mode: str, lengths: tuple[int, ...]
) -> list[tuple[int, Array, Array]]:
    """Each device that this one's margins have rows of, which those are, and their places there."""
    bounds = np.cumsum([0, *lengths])
    start, stop, total = bounds[rank], bounds[rank + 1], bounds[-1]
    origins: Array = np.r_[start - width : start, stop : stop + width]  # in the whole array
    if mode != "constant":
        origins = origins % total if mode == "wrap" else origins.clip(0, total - 1)
    owners = bounds.searchsorted(origins, "right") - 1
    return [
        (owner, owners == owner, origins[owners == owner] - bounds[owner])
        for owner in set(owners.tolist()) - {-1, len(lengths)}  # those stand for the fill
    ]


def _halo_transpose(
    link: Transport,
    *arrays: Array,
    width: int,
    axis: int,
    mode: str,
    lengths: tuple[int, ...],
    is_near: bool = False,
) -> list[Array]:
    """The transpose of `halo`, for shards of these lengths: each row of a margin goes back to the
    device that it came from, and is added to its original. No other device is written to."""
    padded = [x.swapaxes(0, axis) for x in arrays]
    margins = [np.concatenate([x[:width], x[-width:]]) for x in padded]
    letters: list[Letter] = [()] * link.size
    for owner, its, places in _ways_back(link.rank, width, mode, lengths):
        letters[owner] = [places, *[margin[its] for margin in margins]]

    def read(letters: list[Letter]) -> list[Array]:
        shards = [x[width:-width].copy("K") for x in padded]
        for places, *returned in filter(None, letters):
            has_repeats = len(set(places.tolist())) < len(places)
            for shard, rows in zip(shards, returned):
                if has_repeats:
                    np.add.at(shard, places, rows)  # which is many times slower
                else:
                    shard[places] += rows
        return [shard.swapaxes(0, axis) for shard in shards]

    call = link.call("halo_transpose", arrays, axis, width=width, axis=axis, mode=mode)
    return (link.exchange_nearby if is_near else link.exchange)(call, letters, read)


def _halo_transpose_rule(spec: Spec, axis: int, lengths: tuple[int, ...], **rest: Any) -> Outline:
    shapes, dtype = agreed("halo_transpose", spec, axis)
    return tuple(with_length(shape, axis, n) for shape, n in zip(shapes, lengths)), dtype


def _halo_transpose_gradient(g: Any, _x: Any, lengths: Any, **options: Any) -> Any:
    return apply(HALO, as_parts(g), fill=0, **options)[0]


HALO_TRANSPOSE = declare(
    "halo_transpose",
    _halo_transpose,
    forms.along(),
    _halo_transpose_rule,
    False,
    gradient=each(_halo_transpose_gradient),
    reach=_reach,
)


def _warn_if_replicated(tensor: Tensor, attrs: Attrs) -> None:
    spec = tensor._value.spec
    if spec.replicated and spec.group.size > 1 and not abstract_trace():
        warn(
            f"this takes a replicated tensor for {spec.group.size} equal shards of a longer array. "
            "Split it with device.shard(t) first, or if you mean it, pass pdev.per_device(t)."
        )


def _all_false(x: Any) -> Any:
    return np.zeros_like(x, bool)


def halo(
    t: Any,
    width: int = 1,
    axis: int = 0,
    mode: Literal["constant", "wrap", "edge"] = "constant",
    fill: Any = 0,
) -> Any:
    """Each device's rows and `width` more on each side, from the whole array, padded."""
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {', '.join(map(repr, _MODES))}, not {mode!r}")
    if integer("width", width) < 0:
        raise ValueError(f"width must not be negative, and is {width}")
    if np.ndim(fill):
        raise ValueError(f"fill must be one value, not an array of shape {np.shape(fill)}")
    options = {"width": int(width), "axis": integer("axis", axis), "mode": mode}
    if isinstance(fill, Tensor):  # an operand, so that it is never read here and has a gradient
        padded = on_tree(HALO, t, {**options, "fill": 0}, _warn_if_replicated)
        outside = on_tree(HALO, tree_map(_all_false, t), {**options, "fill": True})
        return tree_map(lambda x, mask: np.where(mask, fill.astype(x.dtype), x), padded, outside)
    return on_tree(HALO, t, {**options, "fill": np.asarray(fill).item()}, _warn_if_replicated)


def halo_of_parts(local: Tensor, width: int, axis: int, mode: str) -> Tensor:
    """The halo of a global array. On a cluster, it involves only the neighbours where it can.

    `halo` itself does not, since it promises that a failed input fails on every device.
    """
    attrs: Attrs = {"width": width, "axis": axis, "mode": mode, "fill": 0}
    spec = local._value.spec
    is_long = spec.shapes is not None and all(shape[axis] >= width for shape in spec.shapes)
    if spec.group.remote and spec.group.size > 3 and is_long and local.dtype.kind not in "SU":
        attrs["is_near"] = True
    padded: Tensor = apply(HALO, local, **attrs)[0]
    return padded


def _global_index(link: Transport, *arrays: Array, axis: int) -> list[Array]:
    lengths = np.array([x.shape[normalize_axis_index(axis, x.ndim)] for x in arrays], np.int64)

    def read(letters: list[Letter]) -> list[Array]:
        starts = sum((letter[0] for letter in letters[: link.rank]), 0 * lengths)
        return [np.arange(start, start + length) for start, length in zip(starts, lengths)]

    call = link.call("global_index", arrays, "all", axis=axis)
    return link.exchange(call, [[lengths]] * link.size, read)


def _global_index_rule(spec: Spec, axis: int) -> Outline:
    shapes, _ = agreed("global_index", spec, "all")
    lengths = [shape[normalize_axis_index(axis, len(shape))] for shape in shapes]
    return tuple((length,) for length in lengths), np.dtype(np.int64)


GLOBAL_INDEX = declare("global_index", _global_index, forms.OPAQUE, _global_index_rule, False)


def global_index(t: Any, axis: int = 0) -> Any:
    """The position of each of a device's rows in the whole array."""
    return on_tree(GLOBAL_INDEX, t, {"axis": integer("axis", axis)}, _warn_if_replicated)
