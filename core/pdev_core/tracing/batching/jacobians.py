"""Jacobians, as `vmap` of a gradient over the rows of an identity matrix."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pdev_core.autodiff.functional import forward_map, positions_of, vjp
from pdev_core.autodiff.supplied import as_tensor
from pdev_core.base import trees
from pdev_core.base.errors import GradientError
from pdev_core.eager.global_array import GlobalArray, joined, local_of
from pdev_core.eager.tensor import Tensor
from pdev_core.model.attributes import per_rank
from pdev_core.ops.creation import eye
from pdev_core.tracing.batching.vmap import vmap
from pdev_core.tracing.control.branch import check_callable
from pdev_core.tracing.control.nodes import replaced

Function = Callable[..., Any]
_FORWARD_COST = 4  # Forward mode is used where it needs so many times fewer unit vectors.


def jacobian(fn: Function, argnums: int | Sequence[int] = 0) -> Function:
    """A function that gives the derivative of each element of `fn`'s result, for the arguments at
    `argnums`. It has the result's structure, and in each leaf that of those arguments. An array in
    it has the shape `result.shape + argument.shape`."""
    check_callable(fn=fn)

    @functools.wraps(fn)
    def derivative(*args: Any, **kwargs: Any) -> Any:
        places = positions_of(argnums, len(args))

        def of_primal(chosen: dict[int, Any]) -> Any:
            given = [chosen.get(place, x) for place, x in enumerate(args)]
            return trees.tree_map(_one_value, fn(*given, **kwargs))

        def as_asked(block: dict[int, Any]) -> Any:
            blocks = tuple(block[place] for place in places)
            return blocks if isinstance(argnums, Sequence) else blocks[0]

        primal = trees.tensors.map(as_tensor, {place: args[place] for place in places})
        skeleton, blocks = _jacobian(of_primal, primal)
        return trees.unflatten(skeleton, map(as_asked, blocks))

    return derivative


def hessian(fn: Function, argnums: int | Sequence[int] = 0) -> Function:
    """The Jacobian of the Jacobian: for a scalar function, its matrix of second derivatives."""
    return jacobian(jacobian(fn, argnums), argnums)


def _one_value(x: Any) -> Any:
    if isinstance(x, Tensor) and not x.replicated:
        raise GradientError(
            "a Jacobian's function gives a per-device tensor, which is N arrays. Make them one "
            "with pdev.from_local, or use GradientTape.jacobian for each device's own."
        )
    return x._rules.gathered(x, "") if isinstance(x, GlobalArray) else x


def _columns(linear: Function, leaves: Sequence[Tensor], skeleton: Any) -> list[Any]:
    """For each leaf, the images of its unit vectors, with the leaf's axes in front."""

    def images(place: int, leaf: Tensor) -> Any:
        def one(vector: Tensor) -> Any:
            vectors = replaced([None] * len(leaves), [place], [vector])
            return linear(trees.unflatten(skeleton, vectors))

        size = math.prod(leaf.shape)
        if leaf.dtype.kind not in "fc":
            raise GradientError(f"a Jacobian needs floating-point values, not {leaf.dtype}")
        units = eye(size, dtype=leaf.dtype, device=leaf.device)
        if not leaf.shape:
            return one(units[0, 0])
        stacked = vmap(one)(units.reshape(size, *leaf.shape))
        return trees.tree_map(functools.partial(_unfolded, leaf.shape), stacked)

    return [images(place, leaf) for place, leaf in enumerate(leaves)]


def _unfolded(shape: tuple[int, ...], x: Any) -> Any:
    local = local_of(x).reshape(per_rank(shape + own[1:] for own in local_of(x).shapes))
    return joined(local, x.split - 1 + len(shape)) if isinstance(x, GlobalArray) else local


def _jacobian(fn: Function, primal: Any) -> tuple[Any, list[Any]]:
    """The result's skeleton, and for each of its leaves the derivative in `primal`'s structure."""
    result, backward = vjp(fn, primal)
    (outputs, out_tree), (inputs, in_tree) = trees.flatten(result), trees.flatten(primal)
    is_plain = all(isinstance(x, Tensor) and x.replicated for x in inputs)
    is_complex = any(x.dtype.kind == "c" for x in outputs)
    if any(x.dtype.kind == "c" for x in inputs) or (is_complex and not is_plain):
        raise GradientError(
            "a Jacobian's arguments must be real, and for a complex result not split either. Pass "
            "or return the real and imaginary parts apart."
        )
    if not (is_complex or (is_plain and _FORWARD_COST * _size(inputs) < _size(outputs))):
        return out_tree, _columns(lambda g: backward(g)[0], outputs, out_tree)
    forward = forward_map(result, backward)
    columns = [trees.leaves_of(x) for x in _columns(lambda v: forward((v,)), inputs, in_tree)]
    rows = [[_as_block(block, x) for x, block in zip(inputs, blocks)] for blocks in zip(*columns)]
    return out_tree, [trees.unflatten(in_tree, row) for row in rows]


def _as_block(columns: Any, x: Tensor) -> Any:
    """With the argument's axes last, and as precise as that is, as in reverse mode."""
    dtype = np.promote_types(x.dtype, np.complex64) if columns.dtype.kind == "c" else x.dtype
    return np.moveaxis(columns, [*range(x.ndim)], [*range(-x.ndim, 0)]).astype(dtype, copy=False)


def _size(arrays: Sequence[Tensor]) -> int:
    return sum(math.prod(x.shape) for x in arrays)
