"""Gradients as functions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pdev_core.autodiff.tape import GradientTape
from pdev_core.base import trees
from pdev_core.base.sites import warn
from pdev_core.base.trees import tree_map
from pdev_core.eager.conversion import asarray
from pdev_core.eager.moves import identity
from pdev_core.eager.tensor import Tensor

Function = Callable[..., Any]


def _source(leaf: Any) -> Tensor:
    # A value of its own, so that other ways to the same tensor do not count.
    return identity(leaf) if isinstance(leaf, Tensor) else asarray(leaf)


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


def value_and_grad(
    fn: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Function:
    """A function that gives `fn`'s result, and its gradient for the arguments at `argnums`.

    With `has_aux`, `fn` returns `(target, anything)`.
    """
    positions = list(argnums) if isinstance(argnums, Sequence) else [argnums]

    @functools.wraps(fn)
    def evaluate(*given: Any, **kwargs: Any) -> Any:
        args = list(given)
        for position in positions:
            if not -len(args) <= position < len(args):
                raise TypeError(f"argnums is {argnums}, but there are {len(args)} arguments")
            args[position] = trees.tensors.map(_source, args[position])
        # A structure of its own, since `fn` may rebind the items of the one that it gets.
        sources = tree_map(lambda x: x, tuple(args[i] for i in positions))
        with GradientTape._without_variables() as tape:
            tape.watch(sources)
            result = fn(*args, **kwargs)
            target = _target(result, has_aux)
        found = tape.gradient(target, sources, unconnected="zero")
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
