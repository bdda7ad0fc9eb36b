"""Programs that use loops and transforms. Each takes a library: `scan`, `grad`, `vmap` and `np`.

Their inputs are cut along the axes that `splits` gives, where None is for a shared one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks import workloads
from benchmarks.programs import assign

Array = Any


class Library(NamedTuple):
    np: Any
    scan: Any
    grad: Any
    vmap: Any


class Program(NamedTuple):
    shapes: list[tuple[int, ...]]
    splits: list[int | None]
    run: Callable[..., list[Array]]
    answer: Callable[..., list[Array]]  # By hand, in NumPy.


def _laplacian(u: Array) -> Array:
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]


def _diffused(u: Array, rate: Array) -> Array:
    return assign(u.copy(), np.s_[1:-1, 1:-1], u[1:-1, 1:-1] + rate * _laplacian(u))


def stencil(library: Library, u: Array, field: Array, steps: int = 1000) -> list[Array]:
    def loss(field: Array) -> Array:
        rate = 0.1 + 0.1 * field[1:-1, 1:-1] ** 2
        return (
            library.scan(lambda u, _: (_diffused(u, rate), None), u, length=steps)[0] ** 2
        ).sum()

    return [library.grad(loss)(field)]


def _stencil_answer(u: Array, field: Array) -> list[Array]:
    rate, curvatures = 0.1 + 0.1 * field[1:-1, 1:-1] ** 2, []
    for _ in range(1000):
        curvatures.append(_laplacian(u))
        u = _diffused(u, rate)
    g, total = 2 * u, 0
    for curvature in reversed(curvatures):
        total += g[1:-1, 1:-1] * curvature
        g = g + _laplacian(np.pad(rate * g[1:-1, 1:-1], 2))
    return [np.pad(total, 1) * 0.2 * field]


def rnn(library: Library, w: Array, xs: Array) -> list[Array]:
    def loss(w: Array) -> Array:
        return (
            library.scan(lambda h, x: (library.np.tanh(h @ w + x),) * 2, xs[0], xs)[1] ** 2
        ).sum()

    return [library.grad(loss)(w)]


def _rnn_answer(w: Array, xs: Array) -> list[Array]:
    states, g, total = [xs[0]], 0, 0
    for x in xs:
        states.append(np.tanh(states[-1] @ w + x))
    for before, after in zip(states[-2::-1], states[::-1]):
        inner = (g + 2 * after) * (1 - after**2)
        g, total = inner @ w.T, total + before.T @ inner
    return [total]


def per_example(library: Library, x: Array, y: Array, *parameters: Array) -> list[Array]:
    def loss(parameters: Any, x: Array, y: Array) -> Array:
        return ((workloads.mlp_forward(parameters, x, library.np.tanh) - y) ** 2).mean()

    return list(library.vmap(library.grad(loss), (None, 0, 0))(parameters, x, y))


def _per_example_answer(x: Array, y: Array, w: Array, b: Array, v: Array, c: Array) -> list[Array]:
    hidden = np.tanh(x @ w + b)
    outer = (hidden @ v + c - y) * 2 / y.shape[1]
    inner = outer @ v.T * (1 - hidden**2)
    return [x[..., None] * inner[:, None], inner, hidden[..., None] * outer[:, None], outer]


def attention(library: Library, *given: Array, by_einsum: bool = True) -> list[Array]:
    def loss(q: Array, k: Array, v: Array) -> Array:
        if by_einsum:
            scores = np.tanh(np.einsum("bhqd,bhkd->bhqk", q, k))
            return (np.einsum("bhqk,bhkd->bhqd", scores, v) ** 2).sum()
        return ((np.tanh(q @ k.mT) @ v) ** 2).sum()

    return list(library.grad(loss, (0, 1, 2))(*given))


def _attention_answer(q: Array, k: Array, v: Array) -> list[Array]:
    scores = np.tanh(q @ k.mT)
    g = 2 * scores @ v
    inner = g @ v.mT * (1 - scores**2)
    return [inner @ k, inner.mT @ q, scores.mT @ g]


PROGRAMS = {
    "scan-stencil": Program([(512, 512)] * 2, [0, 0], stencil, _stencil_answer),
    "scan-rnn": Program([(128, 128), (500, 64, 128)], [None, 1], rnn, _rnn_answer),
    "vmap-mlp": Program(
        [(1024, 64), (1024, 10), (64, 64), (64,), (64, 10), (10,)],
        [0, 0, None, None, None, None],
        per_example,
        _per_example_answer,
    ),
    "einsum-attention": Program([(8, 12, 128, 64)] * 3, [0] * 3, attention, _attention_answer),
}


def inputs(name: str) -> list[Array]:
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) / 16 for shape in PROGRAMS[name].shapes]


def answer(device: int, calls: int, name: str) -> list[Array]:
    return PROGRAMS[name].answer(*inputs(name))
