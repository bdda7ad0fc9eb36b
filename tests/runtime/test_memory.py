"""What workers and the caller hold. Each test weighs workers that no other test has used."""

import gc
import mmap
import time
import tracemalloc

import numpy as np
import psutil
import pytest

import parallel_device as pdev
from helpers import run_python
from pdev_core.model.values import Value

MB = 10**6


@pytest.fixture
def fresh(devices):
    def make(count):
        device = devices([f"cpu:{60 + i}" for i in range(count)])
        assert int(pdev.all_reduce(device.device_ids, "max")) == count - 1
        return device

    return make


def held(device):
    """Bytes in the workers, with each shared page counted once."""
    device.synchronize()
    return sum(psutil.Process(pid).memory_full_info().pss for pid in device.pids)


def test_an_idle_worker_is_light_and_quiet(fresh):
    source = "import numpy; print(open('/proc/self/statm').read().split()[1])"
    bare = int(run_python("-c", source).stdout) * mmap.PAGESIZE
    worker = psutil.Process(fresh(2).pids[0])
    assert worker.memory_info().rss <= bare + 15 * MB
    time.sleep(0.3)
    before = sum(worker.cpu_times()[:2])
    time.sleep(2)
    assert sum(worker.cpu_times()[:2]) - before < 0.025  # 1%, counted in ticks of 0.01 s


def test_large_replicated_results_are_stored_once(fresh):
    device, values = fresh(4), np.arange(MB, dtype="float64")
    t, shards = device.pack([values] * 4), device.shard(values)
    for make in (
        lambda: device.replicate(values),
        lambda: pdev.all_reduce(t, "max"),
        lambda: pdev.broadcast(t),
        lambda: pdev.all_gather(shards, axis=0),
    ):
        before = held(device)
        results = [make() for _ in range(6)]
        for result in results:  # every worker touches every page
            assert device.unpack((result[None] @ t)[0] > 0) == [True] * 4
        assert held(device) - before < 2 * len(results) * values.nbytes  # copies would be 4 times


def test_components_are_not_copies(fresh):
    device = fresh(2)
    t = device.shard(np.ones(2 * MB)) * 2
    before = held(device)
    components = [t.components for _ in range(10)]
    assert [float(pair[1].sum()) for pair in components] == [2 * MB] * 10
    assert held(device) - before < 16 * MB


def test_dropped_tensors_are_freed(fresh):
    device, values = fresh(2), np.ones(MB)
    t = device.shard(values)
    before = held(device)
    for step in range(60):  # these make over 1,500 MB
        total = pdev.all_reduce(t + device.shard(values)[::-1]) * step
        assert float(total[0]) == 4 * step
    assert held(device) - before < 200 * MB


def test_a_training_loop_is_flat(fresh):
    device = fresh(2)
    x = device.shard(np.linspace(0, 1, 64).reshape(16, 4))
    w = pdev.Variable(device.replicate(np.ones(4)))

    def weigh_after(steps):
        for step in steps:  # the rate is new at every step, as under a schedule
            w.assign_sub(pdev.all_reduce(x.T @ (x @ w)) * (0.01 / (1 + step)))
        return np.array([held(device), psutil.Process().memory_info().rss])

    before = weigh_after(range(2_000))
    assert (weigh_after(range(2_000, 14_000)) - before).max() < 3 * MB


def test_sharding_a_memory_map_never_holds_all_of_it(fresh, tmp_path):
    device = fresh(2)
    mapped = np.memmap(tmp_path / "rows", "float64", "w+", shape=(8_000, 1_000))
    mapped[:, 0] = np.arange(8_000)
    tracemalloc.start()
    try:
        shards = [device.shard(mapped, axis=axis) for axis in (0, 1)]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 0.75 * mapped.nbytes
    assert [float(pdev.all_reduce(t.sum())) for t in shards] == [sum(range(8_000))] * 2


def test_a_python_without_memfd_create():
    body = "import os; del os.memfd_create; import parallel_device as pdev, numpy as np\n"
    body += "print(float(pdev.global_sum(pdev.ParallelDevice(2).shard(np.ones(1 << 20)))))"
    assert run_python("-c", body).stdout.strip() == "1048576.0"


@pytest.mark.parametrize(
    "work",
    [
        lambda x: (x + 1, {"rows": x[1:] * 2}),
        lambda x: np.block([[x * 2, x], [x, x]]),
        lambda x: np.sort(x[2:] + x[:-2], 0),
        pdev.value_and_grad(lambda x: np.tanh(x[1:] * x[:-1]).sum()),
    ],
)
def test_results_are_freed_without_the_cycle_collector(device, staged, work):
    def count():
        return sum(type(x) is Value for x in gc.get_objects())

    x, step = device.distribute(np.ones((8, 3))), staged(work)
    step(x), step(x)
    gc.collect()
    gc.disable()
    try:
        before = count()
        step(x), step(x)
        assert count() == before
    finally:
        gc.enable()
