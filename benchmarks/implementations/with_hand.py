"""This library, with each program rewritten for per-device tensors."""

import functools

import numpy as np

import parallel_device as pdev
from benchmarks import programs
from benchmarks.case import Case
from benchmarks.workloads import DEVICES

device = pdev.ParallelDevice(DEVICES)


def tiny_global_op() -> Case:
    return tiny_ops(device.shard)


def tiny_ops(place) -> Case:
    x, y = place((np.ones(4 * DEVICES, np.float32),) * 2)

    def run(calls: int):
        for _ in range(calls):
            z = x + y
        device.synchronize()
        return z

    return Case(run, lambda z, _: [device.gather(z)])


def program(name: str, mode: str) -> Case:
    return case_of(
        name, mode, functools.partial(programs.PROGRAMS[name].by_hand, pdev), device.shard
    )


def case_of(name: str, mode: str, step, place) -> Case:
    whole = programs.PROGRAMS[name].whole
    inputs = [
        (device.replicate if i in whole else place)(x) for i, x in enumerate(programs.inputs(name))
    ]
    step = pdev.function(step) if mode == "traced" else step

    def run(calls: int):
        for _ in range(calls):
            result = None
            result = step(*inputs)
        device.synchronize()
        return result

    return Case(run, lambda result, _: list(map(device.gather, programs.as_list(result))))
