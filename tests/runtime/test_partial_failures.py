"""Failures on only some devices, and a worker that is short of memory."""

import resource

import numpy as np
import psutil
import pytest

import parallel_device as pdev
from helpers import assert_same


def replicas(device, tensor):
    return device.unpack(pdev.per_device(tensor))


def fails_on(pid):
    def kernel(a):
        if psutil.Process().pid == pid:
            raise MemoryError("here alone")
        return a

    return pdev.register_op("flaky", kernel)


@pytest.mark.parametrize("rank", range(3))
def test_a_write_that_fails_on_one_device_is_made_on_none(devices, staged, rank):
    device = devices(3)
    w, other = (pdev.Variable(device.replicate(np.zeros(3))) for _ in range(2))
    flaky = fails_on(device.pids[rank])
    step = staged(lambda: w.assign_add(flaky(w + 1)))
    step()
    other += w + 5
    w += 2
    with pytest.raises(MemoryError, match="here alone"):
        device.synchronize()
    assert_same(np.array(replicas(device, w)), np.full((3, 3), 2.0))
    assert_same(np.array(replicas(device, other)), np.full((3, 3), 5.0))


def test_a_value_that_failed_on_one_device_has_failed_on_all(device):
    w = pdev.Variable(device.replicate(0.0))
    y = fails_on(device.pids[1])(w + 1)
    with pytest.raises(MemoryError):
        device.synchronize()
    w += y
    assert replicas(device, w) == [0, 0]


def test_a_failed_shard_does_not_split_a_replicated_result(device):
    w = pdev.Variable(device.replicate(0.0))
    f = pdev.function(lambda x: (x * 2, w + 1))
    x = device.replicate([1.0])[device.pack([0, 5])]
    with pytest.raises(IndexError):
        device.synchronize()
    w.assign(f(x)[1])
    with pytest.raises(IndexError):
        device.synchronize()
    assert replicas(device, w) == [0, 0]


@pytest.mark.parametrize("spare", [0, 1 << 20, 24 << 20])
def test_a_worker_that_is_out_of_address_space_raises_and_lives(devices, spare):
    device = devices(["cpu:20", "cpu:21"])
    w = pdev.Variable(device.replicate(np.zeros(3)))
    device.synchronize()
    worker = psutil.Process(device.pids[1])
    worker.rlimit(resource.RLIMIT_AS, (worker.memory_info().vms + spare, resource.RLIM_INFINITY))
    big = np.ones(20_000_000)
    for work in (
        lambda: w.assign_add(pdev.ones(20_000_000, device=device).mean()),
        lambda: device.shard(big),
        lambda: pdev.all_reduce(pdev.per_device(pdev.ones(20_000_000, device=device))),
        lambda: device.replicate({bytes(100_000_000)}),
        lambda: device.run(lambda: [bytes(1000) + b"x" * i for i in range(1_000_000)]),
    ):
        with pytest.raises(MemoryError):
            work()
            device.synchronize()
    worker.rlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
    assert device.pids[1] == worker.pid
    assert_same(np.array(replicas(device, w)), np.zeros((2, 3)))


def test_a_device_that_fails_as_a_collective_ends_tells_those_in_the_next_one(devices):
    def fail_once():
        from pdev_collectives.ops import rows

        original = rows._margin

        def failing(*arguments):
            rows._margin = original
            raise MemoryError("here alone")

        if pdev.device_id() == 1:
            rows._margin = failing

    device, step = devices(3), pdev.function(lambda x: pdev.global_sum(pdev.halo(x)))
    x = device.shard(np.ones(6))
    device.run(fail_once)
    with pytest.raises(MemoryError, match="here alone"):
        float(step(x))
    assert float(step(x)) == 10
