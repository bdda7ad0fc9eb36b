"""`vmap`: its arguments, and how the batch lies on the devices."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pdev_core.base import trees
from pdev_core.base.errors import TraceError
from pdev_core.base.trees import Path, containers, path_text
from pdev_core.compiler.lowering import has_collectives
from pdev_core.compiler.passes import is_built_in
from pdev_core.eager.conversion import asarray
from pdev_core.eager.global_array import ON_DEVICES, GlobalArray, Layout, joined, local_of
from pdev_core.eager.moves import PER_DEVICE, identity
from pdev_core.eager.placement import apply_where_it_lies
from pdev_core.eager.tensor import wrap
from pdev_core.model.attributes import per_rank
from pdev_core.model.program import all_nodes, free_names
from pdev_core.model.values import Value
from pdev_core.ops.random.draws import DRAWS
from pdev_core.tracing.batching.calls import Batch, Operand
from pdev_core.tracing.batching.interpreter import Element, is_generator_state
from pdev_core.tracing.capture.trace import depends_on_data
from pdev_core.tracing.control.branch import check_callable, traced_where_used
from pdev_core.tracing.control.carrying import with_fixed_shape
from pdev_core.tracing.control.matching import common_length, with_split_moved
from pdev_core.tracing.control.nodes import always_traced, replaced
from pdev_core.tracing.control.remat import REMAT
from pdev_core.tracing.control.scan import SCAN, length_of, loop_over


def vmap(fn: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """`fn` for each index along an axis of its arguments, as one program on the whole batch.

    `in_axes` has an axis for each positional argument, or None for one that all elements share.
    Keyword arguments are mapped along axis 0. `fn` is traced, so it cannot branch on a tensor.
    """
    check_callable(fn=fn)

    @functools.wraps(fn)
    def batched(*args: Any, **kwargs: Any) -> Any:
        return _call(fn, in_axes, out_axes, args, kwargs)

    return batched


def _leaf_axes(name: str, axes: Any, tree: Any, path: Path = ()) -> Iterator[Any]:
    """An axis for each leaf, from a tree that may stop short of them."""
    if axes is None or (isinstance(axes, (int, np.integer)) and type(axes) is not bool):
        yield from [axes] * len(trees.leaves_of(tree))
        return
    ours, theirs = containers.children(axes), trees.values.children(tree)
    if ours is None:
        raise TypeError(f"{name}{path_text(path)} must be an integer or None, not {axes!r}")
    if theirs is None or ours.keys() != theirs.keys():
        found = "a single array" if theirs is None else f"the items {list(theirs)}"
        raise ValueError(
            f"{name}{path_text(path)} has the items {list(ours)}, and what it describes has {found}"
        )
    for key, child in theirs.items():
        yield from _leaf_axes(name, ours[key], child, (*path, key))


def _moved(x: Any, source: int, destination: int, what: str) -> Any:
    x = x if isinstance(x, ON_DEVICES) else np.asarray(x)
    if x.dtype.hasobject:
        raise TypeError(f"{what} is no array: give it None in in_axes")
    if not -x.ndim <= (axis := source or destination) < x.ndim:
        raise ValueError(f"{what} has shape {x.shape}, and so no axis {axis} for vmap's batch")
    return np.moveaxis(x, source, destination) if axis else x


@always_traced
def _call(fn: Callable[..., Any], in_axes: Any, out_axes: Any, args: Any, kwargs: Any) -> Any:
    leaves, skeleton = trees.flatten((args, kwargs))
    axes = [*_leaf_axes("in_axes", in_axes, args), *_leaf_axes("", 0, kwargs)]
    names = [
        f"argument {key!r}{path_text(tuple(rest))}" for _, key, *rest in trees.leaf_paths(skeleton)
    ]
    places = [i for i, axis in enumerate(axes) if axis is not None]
    if not places:
        raise ValueError("vmap needs an argument to map, and in_axes is None for all of them")
    arrays = [_moved(leaves[i], axes[i] or 0, 0, names[i]) for i in places]
    size = common_length("vmap's lengths", {names[i]: length_of(x) for i, x in zip(places, arrays)})
    if size is None:
        raise depends_on_data("the length of vmap's batch, in a TensorSpec,")

    def element(*rows: Any) -> Any:
        # NumPy's own array could not be indexed by a traced one.
        given = [asarray(x) if type(x) is np.ndarray else x for x in replaced(leaves, places, rows)]
        args, kwargs = trees.unflatten(skeleton, given)
        return containers.map(lambda x: with_fixed_shape(x, "vmap's result"), fn(*args, **kwargs))

    results, like = _on_own_rows(element, arrays) or _on_all_rows(element, arrays, size)
    axes = list(_leaf_axes("out_axes", out_axes, like))
    return trees.unflatten(like, map(_placed, results, axes, trees.leaf_paths(like)))


class _Result(NamedTuple):
    batched: Any
    shared: Any = None  # The one value, if all elements have the same.


def _placed(result: _Result, axis: int | None, path: Path) -> Any:
    what = f"the result{path_text(path)}"
    if axis is not None:
        return _moved(result.batched, 0, axis, what)
    if result.shared is None:
        raise ValueError(f"out_axes is None for {what}, which may differ between the elements")
    return result.shared


def _traced(fn: Callable[..., Any], arrays: Sequence[Any], size: Any, is_split: bool) -> Element:
    (element,) = traced_where_used(
        map(local_of, arrays), lambda device: [Element(Batch(device, size, is_split), fn, arrays)]
    )
    if not all(is_generator_state(write.initial) for write in element.writes.values()):
        raise TraceError(
            "the function of vmap writes to a tensor from outside it, which all elements would do "
            "at once. Return the value, and write it afterwards, or use pdev.scan."
        )
    return element


def _needs_loop(element: Element) -> bool:
    """Whether the elements may differ in their shapes, or in how many numbers they draw."""
    if any(node.op not in (SCAN, REMAT, *DRAWS.values()) for node in element.draws):
        return True
    for node in all_nodes(element.trace.nodes):
        if is_built_in(node) and any(x.spec.shapes is None for x in node.outputs):
            return True  # The data decides, though trials might agree, as on real eigenvalues.
        try:
            if any(None in shape for x in node.outputs for shape in wrap(x).shapes):
                return True
        except TraceError:
            return True
    return False


def _needs_peers(element: Element) -> bool:
    nodes = element.trace.nodes
    names = free_names(nodes, element.results)
    names += [x for node in all_nodes(nodes) for x in node.outputs]
    is_per_device = any(isinstance(x, Value) and not x.spec.replicated for x in names)
    return is_per_device or has_collectives(nodes)


def _finished(element: Element) -> tuple[list[_Result], Any]:
    batch, made = element.batch, element.on_batch()

    def finished(leaf: Any) -> _Result:
        result: Operand = made[local_of(leaf).index]
        rebuilt = leaf._with_local if isinstance(leaf, GlobalArray) else identity
        whole = result.spread(batch).x
        if batch.is_split:
            whole = joined(apply_where_it_lies(PER_DEVICE, whole), 0)
        else:
            whole = with_split_moved(rebuilt(whole), 1)
        return _Result(whole, None if result.is_batched else rebuilt(result.x))

    leaves, like = trees.flatten(element.skeleton)
    return list(map(finished, leaves)), like


def _is_split(x: Any) -> bool:
    return isinstance(x, GlobalArray) and not x.split


def _on_own_rows(fn: Callable[..., Any], arrays: Sequence[Any]) -> Any:
    """Each device maps its part of a split batch, unless an element needs the devices together."""
    if (first := next(filter(_is_split, arrays), None)) is None:
        return None
    parts = [
        first._rules.part_of(x, Layout(x.shape, 0, first.lengths), first.device) for x in arrays
    ]
    element = _traced(fn, parts, per_rank(first.lengths), True)
    if not (_needs_peers(element) or _needs_loop(element)):
        return _finished(element)
    if element.states:
        raise TraceError(
            "every device has to run this function for all of vmap's batch, so they must draw the "
            "same numbers. Make its generator with replicated=True."
        )
    return None


def _on_all_rows(fn: Callable[..., Any], arrays: Sequence[Any], size: Any) -> Any:
    arrays = [x._rules.gathered(x, "this vmap") if _is_split(x) else x for x in arrays]
    element = _traced(fn, arrays, size, False)
    if not _needs_loop(element):
        return _finished(element)
    _, stacked = loop_over(lambda _, x: (None, fn(*x)), None, arrays, size, False)
    stacks, like = trees.flatten(stacked)
    return list(map(_Result, stacks)), like
