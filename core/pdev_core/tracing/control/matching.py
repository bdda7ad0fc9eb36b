"""Two results that must agree: those of `cond`'s branches, or a loop's state and the next one."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pdev_core.base.errors import TraceError
from pdev_core.base.trees import Path, Slot, containers, path_text
from pdev_core.eager.conversion import asarray
from pdev_core.eager.global_array import GlobalArray, Layout, joined
from pdev_core.eager.recording import abstract_trace
from pdev_core.model.devices import Device
from pdev_core.model.values import Spec, Value, spec_of
from pdev_core.tracing.capture.trace import depends_on_data


def _outline(part: Any) -> str:
    if type(part) is Slot or part is None:
        return "None" if part is None else "one tensor"
    return f"a {type(part).__name__} with the items {list(containers.children(part) or ())}"


def at_leaf(what: str, path: Path) -> str:
    """Users do not see the step from a global array to its parts."""
    seen = path[:-1] if path[-1:] == ("local",) else path
    return f"{what} disagree at {path_text(seen)}" if seen else f"{what} disagree"


def in_order_of(
    wanted: Any, skeleton: Any, leaves: Sequence[Any], what: str, path: Path = ()
) -> list[Any]:
    """The leaves of `skeleton`, as `wanted` orders its own: two dicts may differ in that."""
    ours, theirs = containers.children(wanted) or {}, containers.children(skeleton) or {}
    if type(wanted) is not type(skeleton) or ours.keys() != theirs.keys():
        raise TraceError(
            f"{at_leaf(what, path)}: one has {_outline(wanted)}, and the other "
            f"{_outline(skeleton)}. Return the same structure."
        )
    if type(wanted) is Slot:
        return [leaves[skeleton.index]]
    return [
        x
        for key, part in ours.items()
        for x in in_order_of(part, theirs[key], leaves, what, (*path, key))
    ]


def typed_beside(x: Any, other: Any, device: Device) -> Value:
    """`x` as a value. A Python number takes the dtype that it would have beside `other`."""
    if isinstance(x, Value):
        return x
    dtype = other.spec.dtype if isinstance(other, Value) else np.asarray(other).dtype
    return asarray(x, dtype and np.result_type(dtype, x), device=device)._value


def describe(spec: Spec) -> str:
    shapes = spec.shapes or ("of a shape that depends on data",)
    return f"{spec.dtype} {shapes[0] if len(set(shapes)) == 1 else shapes}"


def check_alike(a: Spec, b: Spec, what: str, path: Path = ()) -> None:
    if None not in (a.shapes, b.shapes) and (a.dtype, a.shapes) != (b.dtype, b.shapes):
        raise TraceError(
            f"{at_leaf(what, path)}: one has {describe(a)}, and the other {describe(b)}. Give them "
            "the same shapes and dtypes, with astype or np.zeros_like."
        )


def either(a: Spec, b: Spec, is_uniform: bool) -> Spec:
    """The spec of a value that a predicate chooses from two alike."""
    replicated = is_uniform and a.replicated and b.replicated
    if a.shapes is None or b.shapes is None:
        return spec_of(a.group, replicated, size=max(a.size, b.size))
    return spec_of(a.group, replicated, a.dtype, a.shapes, a.scalar and b.scalar)


def laid_out_like(like: Any, tree: Any) -> Any:
    """`tree` with each array cut as its counterpart is. Layouts do not decide what agrees."""
    if isinstance(like, GlobalArray):
        is_alike = hasattr(tree, "shape") and tree.shape == like.shape and like._layout.is_known
        return joined(like._part_of(tree), like.split) if is_alike else tree
    if isinstance(tree, GlobalArray):
        return tree._rules.gathered(tree, "a result whose counterpart is no global array")
    ours, theirs = containers.children(like), containers.children(tree)
    if not ours or not theirs or ours.keys() != theirs.keys():
        return tree
    return containers.rebuild(tree, {key: laid_out_like(ours[key], x) for key, x in theirs.items()})


def newly_split(skeleton: Any, tree: Any) -> Iterator[tuple[int, Layout]]:
    """The plain leaves of `skeleton` where `tree` has a global array, with its layout."""
    if type(skeleton) is Slot and isinstance(tree, GlobalArray) and tree._layout.is_known:
        yield skeleton.index, tree._layout
    elif not isinstance(skeleton, GlobalArray):
        ours, theirs = containers.children(skeleton) or {}, containers.children(tree) or {}
        for key in ours.keys() & theirs.keys():
            yield from newly_split(ours[key], theirs[key])


def with_split_moved(tree: Any, by: int) -> Any:
    """For a tree whose leaves have gained or lost leading axes."""
    return containers.map(
        lambda x: joined(x._local, x._split + by) if isinstance(x, GlobalArray) else x,
        tree,
        leaf=GlobalArray,
    )


def common_length(what: str, lengths: dict[str, Any]) -> Any:
    """The length that these named arrays share. It is None if a trace from specs knows none."""
    known = {name: getattr(n, "values", n) for name, n in lengths.items() if n is not None}
    if not known and not abstract_trace():
        raise depends_on_data(f"one of {what}")
    for (first, a), (name, b) in itertools.pairwise(known.items()):
        if a != b:
            raise ValueError(f"{what} differ: {first} has {a}, and {name} has {b}")
    return lengths[next(iter(known))] if known else None
