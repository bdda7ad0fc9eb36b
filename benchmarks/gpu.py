"""The traced large MLP on a GPU, beside the same step by hand in CuPy: `python -m benchmarks.gpu`.

The goal is a ratio of at most 1.05. Both must end with the same parameters.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import parallel_device as pdev
from benchmarks import workloads

WIDTHS = (784, 1024, 1024, 10)
Steps = tuple[Callable[[int], None], Callable[[], list[Any]]]  # to run some, and to read the result


def traced(device: pdev.ParallelDevice, rows: int) -> Steps:
    x, y = device.shard(workloads.mlp_batch(0, WIDTHS, rows))
    with device:
        parameters = [pdev.Variable(value) for value in workloads.mlp_parameters(WIDTHS)]

    @pdev.function
    def step() -> None:
        with pdev.GradientTape() as tape:
            loss = pdev.global_mean((workloads.mlp_forward(parameters, x, np.tanh) - y) ** 2)
        for parameter, gradient in zip(parameters, tape.gradient(loss, parameters)):
            parameter -= workloads.LEARNING_RATE * gradient

    def run(calls: int) -> None:
        for _ in range(calls):
            step()
        device.synchronize()

    return run, lambda: list(map(np.asarray, parameters))


def by_hand(cupy: Any, rows: int) -> Steps:
    x, y = map(cupy.asarray, workloads.mlp_batch(0, WIDTHS, rows))
    parameters = list(map(cupy.asarray, workloads.mlp_parameters(WIDTHS)))
    weights, biases = parameters[::2], parameters[1::2]

    def run(calls: int) -> None:
        for _ in range(calls):
            inputs = [x]
            for w, b in zip(weights[:-1], biases):
                inputs.append(cupy.tanh(inputs[-1] @ w + b))
            upstream = (inputs[-1] @ weights[-1] + biases[-1] - y) * (2 / y.size)
            for h, w, b in reversed(list(zip(inputs, weights, biases))):
                below = None if h is x else (upstream @ w.T) * (1 - h * h)
                w -= workloads.LEARNING_RATE * (h.T @ upstream)
                b -= workloads.LEARNING_RATE * upstream.sum(0)
                upstream = below
        cupy.cuda.get_current_stream().synchronize()

    return run, lambda: list(map(cupy.asnumpy, parameters))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("rows", 8192), ("steps", 100), ("rounds", 7)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    device = pdev.ParallelDevice(["gpu:0"])  # first, since it says what is missing
    import cupy

    rivals = {"traced": traced(device, options.rows), "by hand": by_hand(cupy, options.rows)}
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(1 + options.rounds):  # the first compiles the kernels
        for name, (run, _) in rivals.items():
            start = time.perf_counter()
            run(options.steps)
            seconds[name].append((time.perf_counter() - start) / options.steps)
    for ours, theirs in zip(*(read() for _, read in rivals.values())):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4)
    medians = {name: statistics.median(times[1:]) for name, times in seconds.items()}
    for name, median in medians.items():
        print(f"{name}: {median * 1e6:,.0f} us a step")
    print(f"ratio: {medians['traced'] / medians['by hand']:.2f} (the goal is at most 1.05)")


if __name__ == "__main__":
    main()
