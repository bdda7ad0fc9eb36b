"""Ctrl-C stops the caller at once, and nothing else. Each case is a program in its own session."""

import random
import time

import numpy as np
import pytest
from fault_tools import (
    LARGE,
    SMALL,
    Training,
    assert_works,
    compute_for,
    hold_the_interpreter,
    interrupt,
    listed,
    reduce_forever,
    run_caller,
    stopped,
    survives,
    within,
)

import parallel_device as pdev


def repeat(action):
    deadline = time.monotonic() + 10
    while time.monotonic() < deadline:
        action()


def transfer(device):
    rows = np.arange(8.0 * LARGE)
    repeat(lambda: device.gather(device.shard(rows)))


def queue_heavy_ops(device):
    matrix = device.pack([np.eye(300)] * 2)
    repeat(lambda: pdev.all_reduce(matrix @ matrix))


WORK = {
    "sleeping run": lambda device: device.run(time.sleep, 60),
    "computing run": lambda device: device.run(compute_for, 60),
    "run with a waiting peer": lambda device: device.run(
        lambda: time.sleep(60) if pdev.device_id() else pdev.barrier()
    ),
    "small collectives": lambda device: device.run(reduce_forever, SMALL),
    "large collectives": lambda device: device.run(reduce_forever, LARGE),
    "many short runs": lambda device: repeat(lambda: device.run(lambda: pdev.all_reduce(-1))),
    "map": lambda device: device.map(time.sleep, [30] * 8),
    "transfer": transfer,
    "heavy ops": queue_heavy_ops,
}


def interrupt_work(name):
    device, moments = pdev.ParallelDevice(2), random.Random(name)
    for group in [False, True] * (1 if name == "heavy ops" else 2):
        with survives(device):
            interrupt(lambda: WORK[name](device), moments.uniform(0.01, 0.15), group)


@pytest.mark.parametrize("name", WORK)
def test_one_interrupt_no_traceback_and_no_stale_reply(name):
    assert run_caller(interrupt_work, name) == ("", "")


def interrupt_op_loop(executor):
    device, moments = pdev.ParallelDevice(2, executor=executor), random.Random(0)
    training = Training(device)
    for group in [False, True] * 10:
        with survives(device):
            interrupt(lambda: training.issue(10**5), moments.uniform(0.005, 0.04), group)
        training.check(may_have_lost=1)


@pytest.mark.parametrize("executor", ["async", "sync"])
def test_an_op_is_queued_on_all_devices_or_none_and_queued_ops_finish(executor):
    assert run_caller(interrupt_op_loop, executor) == ("", "")


def interrupt_a_read():
    device = pdev.ParallelDevice(2)
    values = device.pack([10, 20])
    with survives(device), stopped(device, 1):
        total = pdev.all_reduce(values)
        interrupt(lambda: device.unpack(total), 0.1)
    assert listed(device, total) == [30, 30]


def test_an_interrupted_read_can_be_repeated():
    assert run_caller(interrupt_a_read) == ("", "")


def interrupt_a_stuck_run():
    device = pdev.ParallelDevice(2)
    training = Training(device)
    training.train(3)
    device.run(compute_for, 0)  # Imports the module, so that the next run starts at once.
    interrupt(lambda: device.run(lambda: hold_the_interpreter() if pdev.device_id() else 0), 0.3)
    with within(20):
        training.recover()
    assert_works(device)


def test_a_run_that_cannot_be_cancelled_does_not_hold_the_caller():
    assert run_caller(interrupt_a_stuck_run) == ("", "")


def interrupt_while_starting():
    interrupt(lambda: pdev.ParallelDevice(2).run(time.sleep, 60), 0.03, group=True)
    assert_works(pdev.ParallelDevice(2))


def test_an_interrupt_while_workers_start_leaves_them_usable():
    assert run_caller(interrupt_while_starting) == ("", "")
