"""Jobs of any size. Each times its phases with the given clock, and checks its result."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

import parallel_device as pdev
from benchmarks import programs, workloads
from benchmarks.implementations.with_ours import device, eager_mlp
from benchmarks.rows import SMALL_MLP
from benchmarks.studies import simulations
from benchmarks.trial import compare
from benchmarks.workloads import DEVICES, Array, long_chain

Clock = Callable[[str], AbstractContextManager[None]]
Job = Callable[[Clock, int], None]


def _operands() -> tuple[list[Array], list[pdev.Tensor]]:
    """Two tiny operands: whole on the host, and sharded."""
    arrays = list(workloads.operands(0, (4 * DEVICES,)))
    return arrays, [device.shard(array) for array in arrays]


def _chain_gradient(x: pdev.Tensor, y: pdev.Tensor, ops: int) -> Any:
    with pdev.GradientTape() as tape:
        tape.watch(y)
        result = long_chain(x, y, np.tanh, ops)
    return tape.gradient(result, y)


def _chain_slope(x: Array, y: Array, ops: int, step: float = 1e-6) -> Any:
    above, below = (long_chain(x, y.astype(float) + h, np.tanh, ops) for h in (step, -step))
    return (above - below) / (2 * step)


def large_tensor(clock: Clock, mebibytes: int) -> None:
    array = np.resize(workloads.summand(0, 4000), mebibytes << 18)
    with clock("pack"):
        x = device.pack([array] * DEVICES)
    with clock("multiply"):
        doubled = x * 2
    with clock("all-reduce"):
        total = pdev.all_reduce(doubled)
    with clock("fetch"):
        fetched = np.asarray(total)
    compare(fetched[::1001], array[::1001] * 2 * DEVICES, "the total")


def global_rows(clock: Clock, rows: int) -> None:
    array = np.random.default_rng(0).random((rows, 2000))
    with clock("distribute"):
        x = device.distribute(array)
    with clock("stencil"):
        smooth = programs.jacobi(np, x)
    with clock("mask"):
        high = x[x > 0.5]
    with clock("sort"):
        high = np.sort(high)
    compare(smooth, programs.jacobi(np, array), "the stencil")
    compare(high, np.sort(array[array > 0.5]), "the sorted values")


def global_steps(clock: Clock, steps: int) -> None:
    ours, serial = (simulations.pressure(place, 300) for place in (device.distribute, np.asarray))
    with clock("run"):
        for _ in range(steps):
            field = ours()
    for _ in range(steps):
        expected = serial()
    compare(field, expected, "the pressure")


def eager_ops(clock: Clock, ops: int) -> None:
    arrays, tensors = _operands()
    with clock("run"):
        result = long_chain(*tensors, np.tanh, ops)
    compare(device.gather(result), long_chain(*arrays, np.tanh, ops), "the result")


def taped_ops(clock: Clock, ops: int) -> None:
    arrays, (x, y) = _operands()
    with clock("record"), pdev.GradientTape() as tape:
        tape.watch(y)
        result = long_chain(x, y, np.tanh, ops)
    with clock("gradient"):
        gradient = tape.gradient(result, y)
    compare(device.gather(gradient), _chain_slope(*arrays, ops), "the gradient")


def _traced(clock: Clock, function: Callable[..., Any], expected: Callable[..., Any]) -> None:
    arrays, tensors = _operands()
    traced = pdev.function(function)
    with clock("first call"):
        traced(*tensors)
    with clock("10 more"):
        for _ in range(10):
            result = traced(*tensors)
    compare(device.gather(result), expected(*arrays), "the result")


def traced_ops(clock: Clock, ops: int) -> None:
    def chain(x: Any, y: Any) -> Any:
        return long_chain(x, y, np.tanh, ops)

    _traced(clock, chain, chain)


def traced_gradient(clock: Clock, ops: int) -> None:
    _traced(clock, lambda x, y: _chain_gradient(x, y, ops), lambda x, y: _chain_slope(x, y, ops))


def training_steps(clock: Clock, steps: int) -> None:
    case = eager_mlp(**SMALL_MLP)
    with clock("train"):
        case.run(steps)
    for pair in zip(case.read(None, 0), workloads.mlp_answer(0, steps, **SMALL_MLP), strict=True):
        compare(*pair, "a parameter")


def _live(clock: Clock, count: int, make: Callable[[int], Any], length: int) -> None:
    """`make(i)` is a tensor of `length` elements, which are all i."""
    with clock("create"):
        tensors = [make(i) for i in range(count)]
    with clock("use"):
        total = sum(tensors)
    with clock("free"):
        tensors.clear()
    compare(total, np.full(length, sum(range(count))), "the total")


def live_results(clock: Clock, count: int) -> None:
    ones = device.replicate(np.ones(4))
    _live(clock, count, lambda i: ones * i, 4)


def live_uploads(clock: Clock, count: int, length: int = 5000) -> None:
    """Each is just large enough to lie in shared memory."""
    _live(clock, count, lambda i: device.replicate(np.full(length, float(i))), length)
