"""The inputs that every implementation gets, and the answers of serial NumPy.

An answer is the list of arrays that `device` must hold after `calls` calls.
"""

import functools
import operator
import os
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32]

DEVICES = int(os.environ.get("BENCH_DEVICES", max(2, len(os.sched_getaffinity(0)))))
LEARNING_RATE = 0.01

# The operands' shape and the call. Each takes NumPy over a millisecond.
HEAVY_OPS: dict[str, tuple[tuple[int, ...], Callable[[Any, Any], Any]]] = {
    "matmul": ((512, 512), operator.matmul),
    "tanh": ((2**22,), lambda x, _: np.tanh(x)),
    "add": ((2**22,), operator.add),
    "add-in-place": ((2**23,), operator.iadd),
    "sum": ((2**24,), lambda x, _: np.sum(x)),
    "sort": ((2**20,), lambda x, _: np.sort(x)),
}


def operands(device: int, shape: tuple[int, ...] = (4,)) -> tuple[Array, Array]:
    rng = np.random.default_rng(device)
    return rng.random(shape, np.float32), rng.random(shape, np.float32)


def summand(device: int, size: int) -> Array:
    """A device's `size` bytes for an all-reduce."""
    return np.random.default_rng(device).random(size // 4, np.float32)


def mlp_parameters(widths: tuple[int, ...]) -> list[Array]:
    """Each layer's weights, then its bias."""
    rng = np.random.default_rng(0)
    parameters = []
    for inputs, outputs in pairwise(widths):
        weights = rng.standard_normal((inputs, outputs), np.float32)
        weights /= inputs**0.5
        parameters += [weights, np.zeros(outputs, np.float32)]
    return parameters


def in_one_bucket(arrays: list[Array]) -> tuple[Array, list[Array]]:
    """A flat copy of all the arrays, and a view of it in the place of each."""
    bucket = np.concatenate(arrays, axis=None)
    parts = np.split(bucket, np.cumsum([array.size for array in arrays[:-1]]))
    return bucket, [part.reshape(array.shape) for part, array in zip(parts, arrays)]


def mlp_batch(device: int, widths: tuple[int, ...], rows: int) -> tuple[Array, Array]:
    rng = np.random.default_rng(device + 1)
    x = rng.standard_normal((rows, widths[0]), np.float32)
    return x, rng.standard_normal((rows, widths[-1]), np.float32)


def mlp_forward(parameters: list[Any], x: Any, tanh: Callable[[Any], Any]) -> Any:
    for weights, bias in zip(parameters[:-2:2], parameters[1:-2:2]):
        x = tanh(x @ weights + bias)
    return x @ parameters[-2] + parameters[-1]


def grid(device: int) -> Array:
    """A device's rows of the stencil's 2048 x 2048."""
    return np.random.default_rng(device).random((2048 // DEVICES, 2048), np.float32)


def jacobi(padded: Any) -> Any:
    """The mean of the four neighbours, given one more row above and below."""
    return 0.25 * (padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:])


def long_chain(x: Any, y: Any, tanh: Callable[[Any], Any], ops: int = 1000) -> Any:
    for i in range(ops // 4):
        x = tanh(x * (1 + i % 7 / 8) - y) + y
    return x


def stencil_answer(device: int, calls: int) -> list[Array]:
    """Zeros lie above and below the grid, and its first and last columns are fixed."""
    u = np.concatenate([grid(i) for i in range(DEVICES)])
    for _ in range(calls):
        u[:, 1:-1] = jacobi(np.pad(u, [(1, 1), (0, 0)]))
    return [np.split(u, DEVICES)[device]]


def tracing_answer(device: int, calls: int) -> list[Array]:
    return [long_chain(*operands(device), np.tanh)]


def cold_start_answer(device: int, calls: int) -> list[Array]:
    return [np.array(sum(range(1, DEVICES + 1)), np.float32)]


def tiny_op_answer(device: int, calls: int) -> list[Array]:
    x, y = operands(device)
    for _ in range(calls):
        x = x + y
    return [x]


def op_and_fetch_answer(device: int, calls: int) -> list[Array]:
    return [np.concatenate([np.add(*operands(each)) for each in range(DEVICES)])]


@functools.lru_cache(1)  # it is the same for every device, and slow to make
def _total(size: int) -> Array:
    return np.sum([summand(i, size) for i in range(DEVICES)], axis=0)


def all_reduce_answer(device: int, calls: int, size: int) -> list[Array]:
    return [_total(size)]


def empty_run_answer(device: int, calls: int) -> list[Array]:
    return []


def mlp_answer(device: int, calls: int, widths: tuple[int, ...], rows: int) -> list[Array]:
    x, y = map(np.concatenate, zip(*(mlp_batch(i, widths, rows) for i in range(DEVICES))))
    return trained_mlp(widths, x, y, calls)


def trained_mlp(widths: tuple[int, ...], x: Array, y: Array, steps: int) -> list[Array]:
    parameters = mlp_parameters(widths)
    weights, biases = parameters[::2], parameters[1::2]
    for _ in range(steps):
        inputs = [x]
        for w, b in zip(weights[:-1], biases):
            inputs.append(np.tanh(inputs[-1] @ w + b))
        upstream = 2 * (inputs[-1] @ weights[-1] + biases[-1] - y) / y.size
        for h, w, b in reversed(list(zip(inputs, weights, biases))):
            below = (upstream @ w.T) * (1 - h * h)
            w -= LEARNING_RATE * (h.T @ upstream)
            b -= LEARNING_RATE * upstream.sum(0)
            upstream = below
    return parameters


def heavy_op_answer(device: int, calls: int, name: str) -> list[Array]:
    shape, op = HEAVY_OPS[name]
    x, y = operands(device, shape)
    for _ in range(calls):
        result = op(x, y)
    return [result]


def twos(device: int, calls: int) -> list[Array]:
    return [np.full(4 * DEVICES, 2, np.float32)]
