"""This library, with each program rewritten for per-device tensors."""

import functools

import numpy as np

import parallel_device as pdev
from benchmarks import programs, transforms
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
    return _repeated(pdev.function(step) if mode == "traced" else step, inputs, device.gather)


def _repeated(step, inputs, read) -> Case:
    def run(calls: int):
        for _ in range(calls):
            result = None
            result = step(*inputs)
            # As JAX's rows do. Otherwise calls would be fused, and dropped results never stored.
            device.synchronize()
        return result

    return Case(run, lambda result, _: list(map(read, programs.as_list(result))))


def transformed(name: str) -> Case:
    """Attention with `@` in place of `einsum`."""
    return transformed_case(name, by_einsum=False)


def transformed_case(name: str, **options) -> Case:
    program = transforms.PROGRAMS[name]
    inputs = [
        device.replicate(x) if axis is None else device.distribute(x, axis)
        for x, axis in zip(transforms.inputs(name), program.splits)
    ]
    library = transforms.Library(np, pdev.scan, pdev.grad, pdev.vmap)
    return _repeated(
        pdev.function(functools.partial(program.run, library, **options)), inputs, np.asarray
    )
