"""Two results that must agree: those of `cond`'s branches, or a loop's state and the next one."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from pdev_core.base.errors import TraceError
from pdev_core.base.trees import Path, containers, path_text
from pdev_core.eager.conversion import asarray
from pdev_core.eager.global_array import GlobalArray, joined
from pdev_core.eager.recording import abstract_trace
from pdev_core.model.devices import Device
from pdev_core.model.values import Spec, Value, spec_of
from pdev_core.tracing.capture.trace import depends_on_data


def _structure(x: Any) -> Any:
    if isinstance(x, GlobalArray):
        return x.split
    children = containers.children(x)
    return None if children is None else (type(x), children.keys(), containers.settings(x))


def _outline(x: Any) -> str:
    if isinstance(x, GlobalArray):
        return f"a global array of shape {x.shape} that is split along axis {x.split}"
    if x is None or (children := containers.children(x)) is None:
        return "None" if x is None else "one tensor"
    text = f"a {type(x).__name__} with the items {list(children)}"
    return f"{text} and the settings {settings}" if (settings := containers.settings(x)) else text


def _at_leaf(what: str, path: Path) -> str:
    """Users do not see the step from a global array to its parts."""
    seen = path[:-1] if path[-1:] == ("local",) else path
    return f"{what} disagree at {path_text(seen)}" if seen else f"{what} disagree"


def arranged_like(
    like: Any, tree: Any, what: str, recut: Callable[[Any, Any], Any], path: Path = ()
) -> Any:
    """`tree` in the order of `like`, since two dicts may differ in that.

    Where either has a global array, it takes `recut` of the two. Layouts do not decide what agrees.
    """
    if isinstance(like, GlobalArray) or isinstance(tree, GlobalArray):
        tree = recut(like, tree)
    if _structure(like) != _structure(tree):
        raise TraceError(
            f"{_at_leaf(what, path)}: one has {_outline(like)}, and the other {_outline(tree)}. "
            "Return the same structure."
        )
    ours, theirs = containers.children(like), containers.children(tree)
    if not ours or not theirs:
        return tree
    arranged = {k: arranged_like(x, theirs[k], what, recut, (*path, k)) for k, x in ours.items()}
    return containers.rebuild(like, arranged)


def cut_like(like: Any, x: Any) -> Any:
    """`x` cut as its counterpart is, if they have one shape."""
    if not isinstance(like, GlobalArray):
        return x._rules.gathered(x, "a result whose counterpart is no global array")
    is_alike = hasattr(x, "shape") and x.shape == like.shape and like._layout.is_known
    return joined(like._part_of(x), like.split) if is_alike else x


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
            f"{_at_leaf(what, path)}: one has {describe(a)}, and the other {describe(b)}. Give "
            "them the same shapes and dtypes, with astype or np.zeros_like."
        )


def either(a: Spec, b: Spec, is_uniform: bool) -> Spec:
    """The spec of a value that a predicate chooses from two alike."""
    replicated = is_uniform and a.replicated and b.replicated
    if a.shapes is None or b.shapes is None:
        return spec_of(a.group, replicated, size=max(a.size, b.size))
    return spec_of(a.group, replicated, a.dtype, a.shapes, a.scalar and b.scalar)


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
