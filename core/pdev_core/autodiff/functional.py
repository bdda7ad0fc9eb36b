"""Gradients as functions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pdev_core.autodiff.custom import stop_gradient
from pdev_core.autodiff.supplied import as_tensor
from pdev_core.autodiff.tape import GradientTape
from pdev_core.base import trees
from pdev_core.base.errors import GradientError, TraceError
from pdev_core.base.sites import warn
from pdev_core.base.trees import tree_map
from pdev_core.eager.conversion import asarray
from pdev_core.eager.global_array import ON_DEVICES
from pdev_core.eager.moves import identity
from pdev_core.eager.recording import abstract_trace
from pdev_core.eager.tensor import Tensor

Function = Callable[..., Any]


def _as_sources(tree: Any, path: trees.Path = ()) -> Any:
    """An argument with a new tensor at each leaf, so that other uses of the old do not count."""
    if isinstance(tree, Tensor):
        return identity(tree)
    if (children := trees.tensors.children(tree)) is None:
        if path and isinstance(tree, (int, str)):
            raise GradientError(
                f"the argument's {trees.path_text(path)} is {tree!r}, and only floating-point "
                "values have gradients. If it is a setting, make it a dataclass field with "
                "metadata={'static': True}."
            )
        return asarray(tree)
    for name, stray in trees.strays(tree).items():
        if trees.find(stray, (np.ndarray, *ON_DEVICES)):
            warn(
                f"{type(tree).__name__}.{name} is no field of its dataclass, so it is a constant "
                "to this gradient, even if it was computed from a field. Make it a field or a "
                "property."
            )
    sources = {key: _as_sources(child, (*path, key)) for key, child in children.items()}
    return trees.tensors.rebuild(tree, sources)


def _target(result: Any, has_aux: bool) -> Any:
    if has_aux and not (isinstance(result, (tuple, list)) and len(result) == 2):
        raise TypeError("with has_aux=True, the function must return (target, anything)")
    target = result[0] if has_aux else result
    if not isinstance(target, (int, float, np.number)):
        return target
    warn(
        "the function returned a plain number, whose gradient is zero. float(t), np.asarray(t) and "
        "the math module give constants; for a constant that you mean, return pdev.asarray(it)."
    )
    return asarray(target * 1.0)


def positions_of(argnums: int | Sequence[int], count: int) -> list[int]:
    positions = list(argnums) if isinstance(argnums, Sequence) else [argnums]
    if not all(-count <= position < count for position in positions):
        raise TypeError(f"argnums is {argnums}, but there are {count} arguments")
    return [position % count for position in positions]


def value_and_grad(
    fn: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Function:
    """A function that gives `fn`'s result, and its gradient for the arguments at `argnums`.

    With `has_aux`, `fn` returns `(target, anything)`.
    """

    @functools.wraps(fn)
    def evaluate(*given: Any, **kwargs: Any) -> Any:
        args, positions = list(given), positions_of(argnums, len(given))
        for position in positions:
            args[position] = _as_sources(args[position])
        # This comes first, since `fn` may rebind the items of the structures that it gets.
        sources, skeleton = trees.tensors.flatten(tuple(args[i] for i in positions))
        with GradientTape._watching_only(sources) as tape:
            result = fn(*args, **kwargs)
            target = _target(result, has_aux)
        found = trees.tensors.unflatten(skeleton, tape.gradient(target, sources, None, "zero"))
        return result, found if isinstance(argnums, Sequence) else found[0]

    return evaluate


def grad(fn: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """A function that gives `fn`'s gradient, or with `has_aux`, `(gradient, anything)`."""
    evaluate = value_and_grad(fn, argnums, has_aux)

    @functools.wraps(fn)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        result, found = evaluate(*args, **kwargs)
        return (found, result[1]) if has_aux else found

    return gradient


def vjp(fn: Function, *primals: Any) -> tuple[Any, Function]:
    """`fn(*primals)`, and a function that takes a gradient for that result, in its structure, and
    gives a tuple with one for each primal. It can be called any number of times."""
    if abstract_trace():
        raise TraceError("vjp, jvp and jacobian need real tensors, and cannot be traced from specs")
    args = tuple(map(_as_sources, primals))
    sources = tree_map(lambda x: x, args)
    with GradientTape._watching_only(sources) as tape:
        result = trees.tensors.map(as_tensor, fn(*args))
    return result, tape._linear_map(tree_map(lambda x: x, result), sources)


def jvp(fn: Function, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """`fn(*primals)`, and its derivative in the direction of `tangents`, one for each primal."""
    if not (isinstance(primals, (tuple, list)) and isinstance(tangents, (tuple, list))):
        raise TypeError(
            "jvp takes a tuple of primals and a tuple of tangents, as in jvp(f, (x,), (v,))"
        )
    try:
        trees.map_naming_leaves(_check_tangent, tuple(primals), tuple(tangents))
    except trees.StructureError as error:
        raise ValueError(f"jvp's tangents must match its primals, but their {error}") from None
    result, backward = vjp(fn, *primals)
    return result, forward_map(result, backward)(tuple(tangents))


def _check_tangent(primal: Any, tangent: Any) -> None:
    if np.shape(primal) != np.shape(tangent):
        raise ValueError(
            f"a primal has shape {np.shape(primal)}, and its tangent has {np.shape(tangent)}"
        )


def forward_map(result: Any, backward: Function) -> Function:
    """From tangents to the result's. The backward pass is linear, so this is its own gradient."""

    def any_gradient(x: Tensor) -> Any:
        return np.ones_like(stop_gradient(x), None if x.dtype.kind in "fc" else float)

    with np.errstate(all="ignore"):  # Nothing uses the values of this pass.
        transposed = vjp(backward, trees.tensors.map(any_gradient, result))[1]
    return lambda tangents: transposed(tangents)[0]
