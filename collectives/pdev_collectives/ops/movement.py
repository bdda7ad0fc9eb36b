"""Collectives that move arrays between devices unchanged."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from pdev_collectives.ops.declaring import (
    Outline,
    agreed,
    as_inputs,
    check_rank,
    count_of,
    declare,
    each,
    on_leaves,
    on_tree,
    with_length,
)
from pdev_collectives.ops.rows import global_index
from pdev_collectives.transport.link import Letter, Transport
from pdev_core.base.arguments import integer
from pdev_core.base.arrays import Array, same_values, split_lengths
from pdev_core.base.errors import DivergenceError
from pdev_core.base.trees import flatten, unflatten
from pdev_core.eager.moves import only_on, own_rows
from pdev_core.eager.placement import apply
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.eager.transfer.upload import upload
from pdev_core.model import forms, primitives
from pdev_core.model.attributes import per_rank
from pdev_core.model.gradients import Joint
from pdev_core.model.op import Op
from pdev_core.model.values import Spec, is_bulky
from pdev_core.ops.creation import zeros
from pdev_core.runtime.worker import here

Pairs = tuple[tuple[int, int], ...]


def _all_gather(link: Transport, *arrays: Array, axis: int | None) -> list[Array]:
    call = link.call("all_gather", arrays, axis, axis=axis)
    return link.join(call, [x[None] for x in arrays] if axis is None else arrays, axis or 0)


def _all_gather_rule(spec: Spec, axis: int | None) -> Outline:
    shapes, dtype = agreed("all_gather", spec, axis, axis=axis)
    if axis is None:
        return ((len(shapes), *shapes[0]),) * len(shapes), dtype
    return (with_length(shapes[0], axis, sum(s[axis] for s in shapes)),) * len(shapes), dtype


def _all_gather_gradient(g: Any, _x: Any, axis: int | None) -> Any:
    """Where `g` is in parts, each device needs the sum of its own rows alone."""
    lengths = [1 if axis is None else shape[axis] for shape in _x.shapes]
    if None in lengths:  # In a trace, after a mask.
        whole = g if g.replicated else apply(primitives.all_reduce, g, op="sum")[0]
        return np.take(whole, global_index(_x, axis or 0), axis)
    if not g.replicated and lengths == [*split_lengths(sum(lengths), len(lengths))]:
        (own,) = apply(primitives.reduce_scatter, g, op="sum", axis=axis or 0)
    else:
        whole = g if g.replicated else apply(primitives.all_reduce, g, op="sum")[0]
        own = own_rows(whole, lengths, axis or 0)
        own = own.copy() if is_bulky(whole._value.spec) else own  # A view would keep all of it.
    return own[0, ...] if axis is None else own


ALL_GATHER = declare(
    "all_gather",
    _all_gather,
    forms.along(),
    _all_gather_rule,
    True,
    gradient=each(_all_gather_gradient)._replace(sums_parts=True),
    is_repeated=True,
)


def all_gather(t: Any, axis: int | None = None) -> Any:
    """Every device's value, stacked on a new first axis or concatenated along `axis`."""
    return on_tree(ALL_GATHER, t, {"axis": None if axis is None else integer("axis", axis)})


def _broadcast(link: Transport, *arrays: Array, root: int) -> list[Array]:
    is_root = link.rank == check_rank("root", root, link.size)
    call = link.call("broadcast", arrays, "all", root=root)
    return [x[0, ...] for x in link.join(call, [x[None] if is_root else None for x in arrays], 0)]


def _broadcast_rule(spec: Spec, root: int) -> Outline:
    shapes, dtype = agreed("broadcast", spec, "all")
    return (shapes[check_rank("root", root, len(shapes))],) * len(shapes), dtype


def _broadcast_gradient(g: Any, _x: Any, root: int) -> Any:
    return only_on(g, [root], _x.shapes)


BROADCAST = primitives.broadcast = declare(
    "broadcast",
    _broadcast,
    forms.OPAQUE,
    _broadcast_rule,
    True,
    scalar=False,
    gradient=each(_broadcast_gradient),
)


def broadcast(t: Any, root: int = 0) -> Any:
    """The value of device `root`, replicated."""
    return on_tree(BROADCAST, t, {"root": integer("root", root)})


def _as_replicated(link: Transport, *arrays: Array) -> list[Array]:
    def read(letters: list[Letter]) -> list[Array]:
        for first, *others in zip(*letters):
            for rank, other in enumerate(others, 1):
                if not same_values(first, other):
                    raise _disagreement(f"device 0 has {first!r}, and device {rank} {other!r}")
        return [x.copy() for x in letters[0]]

    return link.exchange(link.call("as_replicated", arrays, "shape"), [arrays] * link.size, read)


def _disagreement(how: str) -> DivergenceError:
    return DivergenceError(
        f"as_replicated needs the same value on every device, but {how}. Use pdev.broadcast to "
        "take one device's, or pdev.all_reduce to combine them."
    )


def _as_replicated_rule(spec: Spec) -> Outline:
    shapes, dtype = agreed("as_replicated", spec, "shape")
    if len(set(shapes)) > 1:
        raise _disagreement(f"their shapes are {shapes}")
    return shapes, dtype


def _as_replicated_gradient(g: Any, _x: Any) -> Any:
    return g / count_of(g)


AS_REPLICATED = primitives.as_replicated = declare(
    "as_replicated",
    _as_replicated,
    forms.OPAQUE,
    _as_replicated_rule,
    True,
    scalar=False,
    is_check=True,
    gradient=each(_as_replicated_gradient),
)


def as_replicated(t: Any) -> Any:
    """Check that the devices' values agree, and make them one."""
    return on_tree(AS_REPLICATED, t, {})


def _all_to_all(
    link: Transport, *arrays: Array, split_axis: int, concat_axis: int, sizes: Array | None = None
) -> list[Array]:
    pieces = []
    for x in arrays:
        normalize_axis_index(concat_axis, x.ndim)
        length = x.shape[normalize_axis_index(split_axis, x.ndim)]
        lengths = split_lengths(length, link.size) if sizes is None else sizes.tolist()
        if np.shape(lengths) != (link.size,) or min(lengths) < 0 or sum(lengths) != length:
            raise ValueError(
                f"sizes must be {link.size} lengths that add up to {length}, not {lengths}"
            )
        pieces.append(np.split(x, np.cumsum(lengths[:-1], dtype=np.intp), split_axis))
    letters = [[parts[rank] for parts in pieces] for rank in range(link.size)]
    leeway = concat_axis if sizes is None else "shape"
    call = link.call("all_to_all", arrays, leeway, split_axis=split_axis, concat_axis=concat_axis)  # type: ignore[arg-type]
    return link.exchange(
        call, letters, lambda got: [np.concatenate(parts, concat_axis) for parts in zip(*got)]
    )


def _all_to_all_rule(spec: Spec, split_axis: int, concat_axis: int) -> Outline:
    options = {"split_axis": split_axis, "concat_axis": concat_axis}
    shapes, dtype = agreed("all_to_all", spec, concat_axis, **options)
    split_axis = normalize_axis_index(split_axis, len(shapes[0]))
    sent = [
        [with_length(shape, split_axis, n) for n in split_lengths(shape[split_axis], len(shapes))]
        for shape in shapes
    ]
    return tuple(
        with_length(got[0], concat_axis, sum(shape[concat_axis] for shape in got))
        for got in zip(*sent)
    ), dtype


def _all_to_all_sized(link: Transport, sizes: Array, *arrays: Array, **axes: int) -> list[Array]:
    if sizes.dtype.kind not in "iu":
        raise TypeError(f"sizes must be integers, not {sizes.dtype}")
    return _all_to_all(link, *arrays, sizes=sizes, **axes)


def _integers(like: Tensor, values: Sequence[Any]) -> Tensor:
    arrays = [np.array(value, np.int64) for value in values]
    return wrap(upload(like.device, arrays, arrays[0].dtype, False))


def _all_to_all_gradient(
    g: Any, _x: Any, split_axis: int, concat_axis: int, sizes: Any = None
) -> Any:
    count, lengths = count_of(g), [shape[concat_axis] for shape in _x.shapes]
    if split_axis % _x.ndim != concat_axis % _x.ndim:
        received = _integers(g, [lengths] * count)
    elif sizes is None:
        received = _integers(g, list(zip(*[split_lengths(n, count) for n in lengths])))
    else:
        received = all_to_all(sizes)
    return all_to_all(g, concat_axis, split_axis, received)


def _all_to_all_sized_gradient(
    gs: Sequence[Any], _results: Any, inputs: Any, wanted: Sequence[bool], **axes: int
) -> list[Any]:
    found = [
        None if g is None else _all_to_all_gradient(g, x, sizes=inputs[0], **axes)
        for g, x in zip(gs, inputs[1:])
    ]
    return [None, *found]


ALL_TO_ALL = declare(
    "all_to_all",
    _all_to_all,
    forms.OPAQUE,
    _all_to_all_rule,
    False,
    gradient=each(_all_to_all_gradient),
)
ALL_TO_ALL_SIZED = declare(
    "all_to_all_with_sizes",
    _all_to_all_sized,
    forms.OPAQUE,
    None,
    False,
    results=lambda inputs: inputs - 1,
    gradient=Joint(_all_to_all_sized_gradient, exact=True),
    is_bucket=False,
)


def all_to_all(t: Any, split_axis: int = 0, concat_axis: int = 0, sizes: Any = None) -> Any:
    """On device i, part i from every device, concatenated.

    Parts are as `np.array_split` cuts them, or have the lengths in each sender's `sizes`.
    """
    axes = {"split_axis": split_axis, "concat_axis": concat_axis}
    axes = {name: integer(name, axis) for name, axis in axes.items()}
    if sizes is None:
        return on_tree(ALL_TO_ALL, t, axes)
    if here.plugin and here.plugin.holds_native((t, sizes)):
        return here.plugin.with_values(lambda x: all_to_all(x[0], **axes, sizes=x[1]), (t, sizes))
    leaves, skeleton = flatten(t)
    return unflatten(skeleton, on_leaves(ALL_TO_ALL_SIZED, as_inputs([sizes, *leaves]), **axes))


def _sources_of(size: int, pairs: Pairs | None = None, offset: int = 0, wrap: bool = True) -> Any:
    """For each device, the one that sends to it, or None."""
    if pairs is None:
        pairs = tuple((i, (i + offset) % size if wrap else i + offset) for i in range(size))
        pairs = tuple(pair for pair in pairs if 0 <= pair[1] < size)
    sources: list[int | None] = [None] * size
    for source, target in pairs:
        if sources[check_rank("a target", target, size)] is not None:
            raise ValueError(f"device {target} is the target of more than one of the pairs {pairs}")
        sources[target] = check_rank("a source", source, size)
    return sources


def _permute(link: Transport, *arrays: Array, **how: Any) -> list[Array]:
    """The kernel of `permute_devices`, which has `pairs`, and of `shift`."""
    name = "permute_devices" if "pairs" in how else "shift"
    sources = _sources_of(link.size, **how)

    def read(letters: list[Letter]) -> list[Array]:
        if sources[link.rank] is None:
            return [np.zeros_like(x) for x in arrays]
        return [x.copy() for x in letters[sources[link.rank]]]

    letters = [arrays if source == link.rank else () for source in sources]
    return link.exchange(link.call(name, arrays, "shape", **how), letters, read)


def _permute_rule(spec: Spec, **how: Any) -> Outline:
    shapes, dtype = agreed("permute_devices", spec, "shape")
    sources = enumerate(_sources_of(len(shapes), **how))
    return tuple(shapes[rank if source is None else source] for rank, source in sources), dtype


def _permute_gradient(g: Any, _x: Any, **how: Any) -> Any:
    targets: dict[int, list[int]] = {}
    for target, source in enumerate(_sources_of(count_of(g), **how)):
        if source is not None:
            targets.setdefault(source, []).append(target)
    total = None
    for column in itertools.zip_longest(*targets.values()):  # a source may have had several
        back = [(target, source) for target, source in zip(column, targets) if target is not None]
        part = only_on(permute_devices(g, back), [pair[1] for pair in back], _x.shapes)
        total = part if total is None else total + part
    return zeros(per_rank(_x.shapes), g.dtype) if total is None else total


def _permutation(name: str) -> Op:
    gradient = each(_permute_gradient)
    return declare(
        name, _permute, forms.OPAQUE, _permute_rule, False, scalar=False, gradient=gradient
    )


PERMUTE = _permutation("permute_devices")
SHIFT = _permutation("shift")


def permute_devices(t: Any, pairs: Iterable[Sequence[int]]) -> Any:
    """Send by `(source, target)` pairs. A device that gets nothing has zeros of its own shape."""
    try:
        routes = sorted((operator.index(source), operator.index(to)) for source, to in pairs)
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"pairs must be a list of devices' numbers such as [(0, 1), (1, 0)], not {pairs!r:.60}"
        ) from None
    return on_tree(PERMUTE, t, {"pairs": tuple(routes)})


def shift(t: Any, offset: int = 1, wrap: bool = True) -> Any:
    """On device i, the value of device i - offset; without `wrap`, zeros if there is none."""
    return on_tree(SHIFT, t, {"offset": integer("offset", offset), "wrap": bool(wrap)})
