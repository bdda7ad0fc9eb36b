"""Whole programs, each written once for NumPy, JAX and parallel-device.

`xp` is the array module, `total` sums over devices, and `joined` concatenates over them. The first
argument is split by rows, and every device holds the others.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.workloads import Array

HEADS = 4


class Library(NamedTuple):
    xp: Any
    total: Callable[[Any], Any]
    joined: Callable[[Any], Any]


SERIAL = Library(np, lambda x: x, lambda x: x)


def _normal(rng: np.random.Generator, *shape: int) -> Array:
    return rng.standard_normal(shape, np.float32)


def kmeans_inputs(rng: np.random.Generator) -> list[Array]:
    centres = 4 * _normal(rng, 32, 32)
    return [np.tile(centres, (2048, 1)) + _normal(rng, 65_536, 32), centres]


def kmeans(library: Library, points: Any, centres: Any) -> Any:
    """One step of Lloyd's algorithm."""
    xp, total, _ = library
    distances = xp.sum(centres**2, axis=1) - 2 * (points @ centres.T)
    nearest = xp.argmin(distances, axis=1)
    members = (nearest[:, None] == np.arange(len(centres))).astype(np.float32)
    return total(members.T @ points) / total(xp.sum(members, axis=0))[:, None]


def conjugate_gradients_inputs(rng: np.random.Generator) -> list[Array]:
    noise = _normal(rng, 4096, 4096) / 256
    return [noise + noise.T + np.eye(4096, dtype=np.float32), _normal(rng, 4096)]


def conjugate_gradients(library: Library, matrix: Any, b: Any) -> Any:
    """Eight iterations on a dense matrix."""
    x, residual, direction, norm = b * 0, b, b, b @ b
    for _ in range(8):
        product = library.joined(matrix @ direction)
        step = norm / (direction @ product)
        x, residual = x + step * direction, residual - step * product
        norm, last = residual @ residual, norm
        direction = residual + norm / last * direction
    return x


def transformer_inputs(rng: np.random.Generator) -> list[Array]:
    shapes = [(256, 256)] * 4 + [(256, 1024), (1024, 256)]
    return [_normal(rng, 16, 128, 256), *[_normal(rng, *s) / s[0] ** 0.5 for s in shapes]]


def transformer(library: Library, x: Any, *weights: Any) -> Any:
    """The forward pass of one pre-norm block, summed over the batch."""
    xp, (query, key, value, out, up, down) = library.xp, weights

    def normalised(x: Any) -> Any:
        centred = x - xp.mean(x, axis=-1, keepdims=True)
        return centred / xp.sqrt(xp.mean(centred**2, axis=-1, keepdims=True) + 1e-5)

    def heads(x: Any) -> Any:
        return x.reshape(-1, 128, HEADS, 256 // HEADS).transpose(0, 2, 1, 3)

    h = normalised(x)
    scores = heads(h @ query) @ heads(h @ key).transpose(0, 1, 3, 2) / 8
    scores = xp.exp(scores - xp.max(scores, axis=-1, keepdims=True))
    attended = scores / xp.sum(scores, axis=-1, keepdims=True) @ heads(h @ value)
    x = x + attended.transpose(0, 2, 1, 3).reshape(-1, 128, 256) @ out
    x = x + xp.maximum(normalised(x) @ up, 0) @ down
    return library.total(xp.sum(x, axis=0))


PROGRAMS: dict[str, tuple[Callable[..., Any], Callable[..., list[Array]]]] = {
    "kmeans": (kmeans, kmeans_inputs),
    "conjugate-gradients": (conjugate_gradients, conjugate_gradients_inputs),
    "transformer": (transformer, transformer_inputs),
}


def load(name: str) -> tuple[Callable[..., Any], list[Array]]:
    program, inputs = PROGRAMS[name]
    return program, inputs(np.random.default_rng(0))


def answer(device: int, calls: int, name: str) -> list[Array]:
    program, inputs = load(name)
    return [program(SERIAL, *inputs)]
