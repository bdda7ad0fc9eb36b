"""What no library could beat by much: a row's bare work, by hand in NumPy, with no communication.

These compute something other than their rows, so each case brings its own answer.
"""

import os

import numpy as np

from benchmarks import programs, workloads
from benchmarks.case import Case
from benchmarks.workloads import LEARNING_RATE, Array

RANK = int(os.environ["BENCH_RANK"])


def all_reduce(size: int) -> Case:
    """One copy of the bytes into a warm buffer, on one core, while the others rest."""
    source = workloads.summand(RANK, size)
    target = source.copy() if RANK else np.zeros_like(source)

    def run(calls: int) -> Array:
        for _ in range(0 if RANK else calls):
            np.copyto(target, source)
        return target

    return Case(run, lambda x, _: [x], answer=lambda i, _, size: [workloads.summand(i, size)])


def traced_mlp(widths: tuple[int, ...], rows: int) -> Case:
    """Every core trains on its own rows alone, and allocates nothing."""
    x, y = workloads.mlp_batch(RANK, widths, rows)
    bucket, parameters = workloads.in_one_bucket(workloads.mlp_parameters(widths))
    update, updates = workloads.in_one_bucket(parameters)
    outputs = [np.empty((rows, width), np.float32) for width in widths[1:]]
    upstreams = [*map(np.empty_like, outputs[:-1]), outputs[-1]]
    forward = list(zip([x, *outputs], parameters[::2], parameters[1::2], outputs))
    backward = list(
        zip([x, *outputs], parameters[::2], updates[::2], updates[1::2], upstreams, [x, *upstreams])
    )[::-1]
    error, ones = outputs[-1], np.ones(rows, np.float32)
    one, scale = np.array(1, np.float32), np.array(2 * LEARNING_RATE / y.size, np.float32)

    def step() -> None:
        for h, w, b, out in forward:
            np.matmul(h, w, out)
            np.add(out, b, out)
            if out is not error:
                np.tanh(out, out)
        np.subtract(error, y, error)
        np.multiply(error, scale, error)
        for h, w, w_update, b_update, upstream, below in backward:
            np.matmul(h.T, upstream, w_update)
            np.matmul(ones, upstream, b_update)
            if h is not x:
                np.matmul(upstream, w.T, below)
                np.multiply(h, h, h)
                np.subtract(one, h, h)
                np.multiply(below, h, below)
        np.subtract(bucket, update, bucket)

    def run(calls: int) -> None:
        for _ in range(calls):
            step()

    def answer(device: int, calls: int, widths: tuple[int, ...], rows: int) -> list[Array]:
        return workloads.trained_mlp(widths, *workloads.mlp_batch(device, widths, rows), calls)

    return Case(run, lambda *_: parameters, answer=answer)


def program(name: str, mode: str) -> Case:
    """The memory's bandwidth: a pass reads its share of the inputs and writes the results."""
    inputs, results = (
        [np.array_split(x.ravel(), workloads.DEVICES)[RANK].copy() for x in arrays]
        for arrays in (programs.inputs(name), programs.answer(0, 0, name))
    )
    copied = [(x, y) for x, y in zip(inputs, results) if (x.shape, x.dtype) == (y.shape, y.dtype)]

    def run(calls: int) -> None:
        for _ in range(calls * programs.PROGRAMS[name].passes):
            for x, y in copied:
                np.copyto(y, x)
            for x in inputs[len(copied) :]:
                x.view(np.uint32).max()

    return Case(run, lambda *_: [], answer=lambda *_, **__: [])
