"""parallel-device, through its public API and with its default options."""

import functools
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np

import parallel_device as pdev
from benchmarks import applications, programs, training, workloads
from benchmarks.case import Case, cold_start_case
from benchmarks.workloads import DEVICES, LEARNING_RATE, Array

device = pdev.ParallelDevice(DEVICES)

COLD_START = f"""
import numpy as np
import parallel_device as pdev

device = pdev.ParallelDevice({DEVICES})
print(float(pdev.all_reduce(device.pack([np.float32(i + 1) for i in range({DEVICES})]))))
"""


def _pack_pair(make: Callable[[int], tuple[Array, Array]]) -> list[pdev.Tensor]:
    return [device.pack(list(values)) for values in zip(*map(make, range(DEVICES)))]


def _summands(size: int) -> pdev.Tensor:
    return device.pack([workloads.summand(i, size) for i in range(DEVICES)])


def _read(result: pdev.Tensor, i: int) -> list[Any]:
    return [device.unpack(result)[i]]


def _all_reduce_of(x: pdev.Tensor) -> Case:
    def run(calls: int) -> pdev.Tensor:
        for _ in range(calls):
            total = pdev.all_reduce(x)
        device.synchronize()
        return total

    return Case(run, _read, device.synchronize)


def cold_start() -> Case:
    return cold_start_case(COLD_START)


def tiny_op() -> Case:
    x, y = _pack_pair(workloads.operands)

    def run(calls: int) -> pdev.Tensor:
        nonlocal x
        for _ in range(calls):
            x = x + y
        device.synchronize()
        return x

    return Case(run, _read)


def op_and_fetch() -> Case:
    x, y = _pack_pair(workloads.operands)

    def run(calls: int) -> Array:
        for _ in range(calls):
            value = device.gather(x + y)
        return value

    return Case(run, lambda value, _: [value])


def all_reduce(size: int) -> Case:
    return _all_reduce_of(_summands(size))


def computed_all_reduce(size: int) -> Case:
    """An op's result need not lie in shared memory, as a packed tensor may."""
    return _all_reduce_of(_summands(size) * 1)


def run_all_reduce(size: int) -> Case:
    x = _summands(size)

    def loop(x: Array, calls: int) -> Any:
        for _ in range(calls):
            total = pdev.all_reduce(x)
        return total

    return Case(lambda calls: device.run(loop, x, calls), _read)


def empty_run() -> Case:
    def nothing() -> None:
        pass

    def run(calls: int) -> None:
        for _ in range(calls):
            device.run(nothing)

    return Case(run, lambda *_: [])


def eager_mlp(widths: tuple[int, ...], rows: int, decorator: Any = lambda fn: fn) -> Case:
    x, y = _pack_pair(lambda i: workloads.mlp_batch(i, widths, rows))
    with device:
        parameters = [pdev.Variable(value) for value in workloads.mlp_parameters(widths)]

    @decorator
    def step() -> None:
        with pdev.GradientTape() as tape:
            loss = pdev.global_mean((workloads.mlp_forward(parameters, x, np.tanh) - y) ** 2)
        for parameter, gradient in zip(parameters, tape.gradient(loss, parameters)):
            parameter -= LEARNING_RATE * gradient

    def run(calls: int) -> None:
        for _ in range(calls):
            step()
        device.synchronize()

    return Case(run, lambda _, i: [device.unpack(parameter)[i] for parameter in parameters])


def traced_mlp(widths: tuple[int, ...], rows: int) -> Case:
    return eager_mlp(widths, rows, pdev.function)


def stencil() -> Case:
    u = device.pack([workloads.grid(i) for i in range(DEVICES)])

    @pdev.function
    def step() -> None:
        u[:, 1:-1] = workloads.jacobi(pdev.halo(u))

    def run(calls: int) -> pdev.Tensor:
        for _ in range(calls):
            step()
        device.synchronize()
        return u

    return Case(run, _read)


def tracing() -> Case:
    x, y = _pack_pair(workloads.operands)

    def run(calls: int) -> Any:
        for _ in range(calls):
            result = pdev.function(lambda x, y: workloads.long_chain(x, y, np.tanh))(x, y)
        device.synchronize()
        return result

    return Case(run, _read)


def application(name: str) -> Case:
    program, (split, *others) = applications.load(name)
    inputs = [device.shard(split), *device.replicate(others)]
    library = applications.Library(np, pdev.all_reduce, lambda x: pdev.all_gather(x, 0))
    step = pdev.function(lambda *inputs: program(library, *inputs))

    def run(calls: int) -> Any:
        for _ in range(calls):
            result = step(*inputs)
        device.synchronize()
        return result

    return Case(run, _read)


def heavy_op(name: str) -> Case:
    shape, op = workloads.HEAVY_OPS[name]
    x, y = _pack_pair(lambda i: workloads.operands(i, shape))

    def run(calls: int) -> Any:
        for _ in range(calls):
            result = op(x, y)
            device.synchronize()  # Otherwise the repeats would be fused.
        return result

    return Case(run, _read)


def _on_cluster(workload: Callable[..., Case]) -> Callable[..., Case]:
    """The same workload on a launched cluster. Its rows come last, so `device` need not go back."""

    def on_cluster(**arguments: Any) -> Case:
        global device
        device = pdev.ParallelDevice(pdev.launch(DEVICES).devices)
        return workload(**arguments)

    return on_cluster


cluster_all_reduce = _on_cluster(all_reduce)
cluster_run_all_reduce = _on_cluster(run_all_reduce)
cluster_mlp = _on_cluster(traced_mlp)


def tiny_global_op() -> Case:
    from benchmarks.implementations import with_hand

    return with_hand.tiny_ops(with_hand.device.distribute)


def program(name: str, mode: str) -> Case:
    from benchmarks.implementations import with_hand

    step = functools.partial(programs.PROGRAMS[name].run, np)
    return with_hand.case_of(name, mode, step, with_hand.device.distribute)


def transformed(name: str) -> Case:
    from benchmarks.implementations import with_hand

    return with_hand.transformed_case(name)


def train(name: str, shard: bool = False, **size: int) -> Case:
    def placed(x: Array) -> pdev.Variable:
        return pdev.Variable(device.distribute(x) if shard and x.ndim > 1 else device.replicate(x))

    arrays, batch = training.MODELS[name](**size)
    w, batch = pdev.tree_map(placed, arrays), device.distribute(batch)
    optimizer = pdev.optim.AdamW(w, training.RATE)

    @pdev.function
    def step(*batch: Array) -> Any:
        with pdev.GradientTape() as tape:
            loss = training.our_loss(name, w, *batch)
        optimizer.step(tape.gradient(loss, w))
        return loss

    def run(calls: int) -> Any:
        for _ in range(calls):
            loss = step(*batch)
        device.synchronize()
        return loss

    run.step, run.batch = step, batch
    return Case(run, lambda loss, _: [loss.numpy()])


def _file_case(suffix: str, is_read: bool) -> Case:
    device, folder = pdev.ParallelDevice(DEVICES), tempfile.TemporaryDirectory()
    x, path = device.distribute(programs.file_contents()), f"{folder.name}/a{suffix}"
    pdev.write(path, x)

    def run(calls: int) -> Any:
        for _ in range(calls):
            result = pdev.read(path, device=device) if is_read else pdev.write(path, x)
        return result, folder

    return Case(run, lambda *_: [np.asarray(pdev.read(path, device=device)[::997])])


read_file = functools.partial(_file_case, is_read=True)
write_file = functools.partial(_file_case, is_read=False)
