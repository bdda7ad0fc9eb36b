"""`check_gradients`: the tape against finite differences."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from pdev_core.autodiff.supplied import as_tensor
from pdev_core.autodiff.tape import GradientTape
from pdev_core.base.arrays import Array, is_array_like
from pdev_core.base.trees import leaf_paths, path_text, tensors
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.eager.transfer.download import fetch
from pdev_core.eager.transfer.upload import upload

_DIRECTIONS = 3
_STEPS = (1.0, 30.0, 1 / 30)  # times the usual one, since rounding and curvature pull opposite ways


def _like(tensor: Tensor, arrays: list[Array]) -> Tensor:
    arrays = [np.asarray(array) for array in arrays]
    return wrap(upload(tensor.device, arrays, arrays[0].dtype, tensor.replicated))


def _noise(rng: Any, tensor: Tensor) -> list[Array]:
    shapes = tensor.shapes[:1] if tensor.replicated else tensor.shapes
    if tensor.dtype.kind == "c":
        return [np.asarray(rng.normal(size=s) + 1j * rng.normal(size=s)) for s in shapes]
    return [np.asarray(rng.normal(size=shape)) for shape in shapes]


def _dot(a: list[Array], b: list[Array]) -> float:
    return float(sum(np.vdot(x, y).real for x, y in zip(a, b, strict=True)))


def _widened(leaf: Any) -> Any:
    """Floating-point arguments in double precision, where differences mean something."""
    if isinstance(leaf, (int, str)) or not is_array_like(leaf):
        return leaf
    tensor = as_tensor(leaf)
    if tensor.dtype.kind not in "fc":
        return leaf
    return _like(tensor, [x.astype(np.result_type(x, float)) for x in fetch(tensor._value)])


def _is_inexact(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.dtype.kind in "fc"


def check_gradients(fn: Callable[..., Any], *args: Any, rtol: float = 1e-4) -> None:
    """Raise AssertionError if `fn`'s gradient for any floating-point argument disagrees with
    central differences, along a few random directions and in double precision."""
    rng = np.random.default_rng(0)
    leaves, skeleton = tensors.flatten(args)
    leaves = list(map(_widened, leaves))
    places = [i for i, leaf in enumerate(leaves) if _is_inexact(leaf)]

    def evaluate(place: int = -1, moved: Any = None) -> list[Tensor]:
        given = [
            moved if i == place else x.copy() if i in places else x for i, x in enumerate(leaves)
        ]
        return list(filter(_is_inexact, tensors.leaves(fn(*tensors.unflatten(skeleton, given)))))

    with GradientTape(persistent=True) as tape:
        tape.watch([leaves[i] for i in places])
        results = evaluate()
    if not (places and results):
        raise ValueError("check_gradients needs a floating-point argument and result")
    precision = max(float(np.finfo(result.dtype).eps) for result in results)
    tolerance = max(rtol, 30 * precision ** (2 / 3))
    for _ in range(_DIRECTIONS):
        weights = [_noise(rng, result) for result in results]
        seeds = list(map(_like, results, weights))
        gradients = tape.gradient(results, [leaves[i] for i in places], seeds, "zero")
        size = sum(
            _dot([abs(x) for x in w], [abs(x) for x in fetch(r._value)])
            for w, r in zip(weights, results)
        )
        for place, gradient in zip(places, gradients):
            start, direction = fetch(leaves[place]._value), _noise(rng, leaves[place])
            claimed = _dot(fetch(gradient._value), direction)
            for scale in _STEPS:
                step, ends = scale * precision ** (1 / 3), []
                for sign in (step, -step):
                    moved = _like(leaves[place], [x + sign * d for x, d in zip(start, direction)])
                    values = [fetch(result._value) for result in evaluate(place, moved)]
                    ends.append(sum(map(_dot, weights, values)))
                measured = (ends[0] - ends[1]) / (2 * step)
                rounding = 10 * precision ** (2 / 3) * size + 1e-9
                if abs(claimed - measured) <= tolerance * abs(measured) + rounding:
                    break
            else:
                path = leaf_paths(args)[place]
                raise AssertionError(
                    f"the gradient for argument {path[0]}{path_text(path[1:])} is wrong: "
                    f"along one direction it gives {claimed:.8g}, and differences {measured:.8g}"
                )
