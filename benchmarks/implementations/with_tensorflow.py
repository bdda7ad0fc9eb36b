"""TensorFlow's own `ParallelDevice`, over logical CPUs."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.distribute.parallel_device.parallel_device import ParallelDevice
from tensorflow.python.eager import context
from tensorflow.python.ops import collective_ops

from benchmarks import workloads
from benchmarks.case import Case, cold_start_case
from benchmarks.workloads import DEVICES, LEARNING_RATE, Array

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * DEVICES
)
device = ParallelDevice([cpu.name for cpu in tf.config.list_logical_devices("CPU")])
# Each collective of a new shape needs a key of its own.
instance_keys = itertools.count(1)

COLD_START = f"""
import tensorflow as tf
from tensorflow.python.distribute.parallel_device.parallel_device import ParallelDevice
from tensorflow.python.ops import collective_ops

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * {DEVICES}
)
device = ParallelDevice([cpu.name for cpu in tf.config.list_logical_devices("CPU")])
x = device.pack([tf.constant(i + 1.0) for i in range({DEVICES})])
with device:
    total = collective_ops.all_reduce(x, {DEVICES}, 1, 1)
print(float(device.unpack(total)[0]))
"""


def _pack(values: Sequence[Array]) -> tf.Tensor:
    return device.pack([tf.constant(value) for value in values])


def _read(result: tf.Tensor, i: int) -> list[Any]:
    return [device.unpack(result)[i]]


def _sum(x: tf.Tensor, key: int) -> tf.Tensor:
    return collective_ops.all_reduce(x, DEVICES, group_key=1, instance_key=key)


def cold_start() -> Case:
    return cold_start_case(COLD_START)


def tiny_op() -> Case:
    x, y = map(_pack, zip(*map(workloads.operands, range(DEVICES))))

    def run(calls: int) -> tf.Tensor:
        nonlocal x
        with device:
            for _ in range(calls):
                x = x + y
        context.async_wait()
        return x

    return Case(run, _read)


def op_and_fetch() -> Case:
    x, y = map(_pack, zip(*map(workloads.operands, range(DEVICES))))

    def run(calls: int) -> Any:
        with device:
            for _ in range(calls):
                value = np.concatenate([part.numpy() for part in device.unpack(x + y)])
        return value

    return Case(run, lambda value, _: [value])


def all_reduce(size: int) -> Case:
    x = _pack([workloads.summand(i, size) for i in range(DEVICES)])
    key = next(instance_keys)

    def run(calls: int) -> tf.Tensor:
        with device:
            for _ in range(calls):
                total = _sum(x, key)
        context.async_wait()
        return total

    return Case(run, _read)


def eager_mlp(widths: tuple[int, ...], rows: int, decorator: Any = lambda fn: fn) -> Case:
    x, y = map(_pack, zip(*(workloads.mlp_batch(i, widths, rows) for i in range(DEVICES))))
    initial = [_pack([value] * DEVICES) for value in workloads.mlp_parameters(widths)]
    keys = [next(instance_keys) for _ in initial]
    with device:
        parameters = [tf.Variable(value) for value in initial]
        rate = tf.constant(LEARNING_RATE / DEVICES)

    @decorator
    def step() -> None:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(workloads.mlp_forward(parameters, x, tf.tanh) - y))
        for parameter, gradient, key in zip(parameters, tape.gradient(loss, parameters), keys):
            parameter.assign_sub(rate * _sum(gradient, key), read_value=False)

    def run(calls: int) -> None:
        with device:
            for _ in range(calls):
                step()
        context.async_wait()

    return Case(run, lambda _, i: [device.unpack(parameter)[i] for parameter in parameters])


def traced_mlp(widths: tuple[int, ...], rows: int) -> Case:
    return eager_mlp(widths, rows, tf.function)
