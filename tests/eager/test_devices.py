"""Names, options, executors, nesting, and the lives of workers."""

import gc
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import threadpoolctl

import parallel_device as pdev
from helpers import arrays, assert_ended, assert_same, check, is_running, program, run_python


@pytest.mark.parametrize("count", [1, 2, 5])
def test_a_count_gives_that_many_processes(devices, count):
    device = devices(count)
    assert len(device) == count
    assert device.components == tuple(f"cpu:{i}" for i in range(count))
    assert isinstance(device.pids, tuple)
    assert len(set(device.pids) - {os.getpid()}) == count
    assert all(map(is_running, device.pids))
    check(device, device.device_ids, [np.int64(i) for i in range(count)])


def test_components_keep_their_order(devices):
    pids, device = devices(4).pids, devices(["cpu:3", "cpu:1"])
    assert device.pids == (pids[3], pids[1])
    check(device, device.device_ids, [0, 1])
    check(device, pdev.all_gather(device.pack([30, 10])), np.array([30, 10]))


@pytest.mark.parametrize(
    "name", ["CPU:1", "/cpu:1", "/device:CPU:1", "/job:localhost/replica:0/task:0/device:CPU:1"]
)
def test_spellings_of_a_name(device, devices, name):
    assert devices(["cpu:0", name]).components == ("cpu:0", "cpu:1")
    check("cpu:1", pdev.arange(3, device=name), np.arange(3))
    with pdev.on_device(name):
        check("cpu:1", pdev.arange(3), np.arange(3))


@pytest.mark.parametrize("name", ["abacus:0", "cpu:-1", "cpu:one", "cpu:0:1"])
def test_an_unknown_name_is_refused_wherever_it_is_given(device, name):
    t = pdev.arange(3)
    for call in (
        lambda: pdev.ParallelDevice(["cpu:0", name]),
        lambda: pdev.on_device(name).__enter__(),
        lambda: pdev.zeros(3, device=name),
        lambda: t.to_device(name),
    ):
        with pytest.raises(ValueError, match=name):
            call()
    check("host", t + 1, np.arange(1, 4))


@pytest.mark.parametrize(
    "components", [[], ["cpu:0", "cpu:0"], ["cpu:1", "/device:CPU:1"], 0, -2, 1025, 10**12], ids=str
)
def test_bad_components_start_nothing(components):
    before = set(psutil.Process().children())
    with pytest.raises(ValueError):
        pdev.ParallelDevice(components)
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize(
    ("option", "value"),
    [("executor", "lazy"), ("placement", "loud"), ("threads", -3), ("timeout", -7)],
)
def test_a_bad_option_is_named_with_its_value(option, value):
    with pytest.raises(ValueError, match=str(value)):
        pdev.ParallelDevice(2, **{option: value})
    with pytest.raises(ValueError, match=str(value)), pdev.on_device("cpu:0", **{option: value}):
        pass


def test_the_default_count_follows_affinity():
    source = """
        import os
        assert 1 <= len(pdev.ParallelDevice()) <= len(os.sched_getaffinity(0))
    """
    pin = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"
    run_python("-c", program(source))
    assert run_python("-c", pin + program("print(len(pdev.ParallelDevice()))")).stdout == "1\n"


def test_blas_threads(devices):
    def blas_threads():
        pools = threadpoolctl.threadpool_info()
        return max(pool["num_threads"] for pool in pools if pool["user_api"] == "blas")

    cores = len(pdev.ParallelDevice())
    for options, expected in [({}, max(cores // 2, 1)), ({"threads": 2}, 2), ({"threads": 1}, 1)]:
        device = devices(["cpu:40", "cpu:41"], **options)
        check(device, device.run(blas_threads), [expected, expected])


def test_the_host_needs_no_worker():
    source = """
        import psutil
        t = pdev.Variable(np.arange(4.0))
        t += pdev.ones(4)
        print(float(pdev.global_sum(t * t)), psutil.Process().children())
    """
    assert run_python("-c", program(source)).stdout == "30.0 []\n"


def test_devices_with_the_same_components_are_equal_and_mix(device, devices):
    twin = devices(["CPU:0", "/cpu:1"])
    assert twin == device
    assert hash(twin) == hash(device)
    assert twin.pids == device.pids
    assert device != devices(["cpu:1", "cpu:0"])
    assert device != devices(3)
    check(device, device.pack([1, 2]) + twin.pack([10, 20]), [11, 22])


def test_the_options_given_last_apply(device, devices):
    t = device.pack(arrays([1.0], [2.0]))
    devices(2, executor="sync", placement="explicit")
    assert device.executor == "sync"
    with pytest.raises(pdev.PlacementError):
        t + np.ones(1)
    devices(2, placement="silent")
    check(device, t + np.ones(1), arrays([2.0], [3.0]))


def test_an_async_op_returns_before_its_devices_run_it(devices):
    device = devices(["cpu:42", "cpu:43"])
    t = device.pack([1.0, 2.0])
    device.synchronize()
    stopped = device.pids[1]
    os.kill(stopped, signal.SIGSTOP)
    try:
        total = pdev.all_reduce(t * 2)
        assert (total.shape, total.dtype) == ((), np.float64)
    finally:
        os.kill(stopped, signal.SIGCONT)
    assert float(total) == 6


def test_the_executor_decides_where_an_error_is_raised(device):
    t, index = device.shard(np.arange(6)), device.pack(arrays([0], [7]))
    assert device.executor == "async"
    failed = t[index]
    with pytest.raises(IndexError):
        device.synchronize()
    with pytest.raises(IndexError):
        device.unpack(failed)

    device.executor = "sync"
    with pytest.raises(IndexError):
        t[index]
    with pytest.raises(ValueError, match="lazy"):
        device.executor = "lazy"
    assert device.executor == "sync"
    check(device, pdev.all_reduce(t), np.array([3, 5, 7]))


def test_ops_from_all_threads_reach_all_workers_in_one_order(devices):
    groups = [devices(3), devices(3), devices(["cpu:2", "cpu:0"]), devices(["cpu:1", "cpu:2"])]

    def work(number):
        device = groups[number]
        t = device.device_ids + 1000 * number
        return [int(total) for total in [pdev.all_reduce(t + i, "max") for i in range(150)]]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(len(groups)) as pool:
            results = list(pool.map(work, range(len(groups))))
    finally:
        sys.setswitchinterval(interval)
    for number, device in enumerate(groups):
        assert results[number] == [1000 * number + len(device) - 1 + i for i in range(150)]


@pytest.fixture
def nested(device, devices):
    return devices([device, "cpu:2"])


def test_nested_pack_and_unpack(device, devices, nested):
    assert nested.components == (device, "cpu:2")
    assert nested.pids == devices(3).pids
    x = nested.pack([device.pack([1, 2]), 3])
    y = nested.pack([device.pack([3, 3]), 3])
    assert nested.unpack(x * y) == [[3, 6], 9]
    inner, last = (x * y).components
    check(device, inner, [3, 6])
    check("cpu:2", last, 9)


def test_nested_collectives_run_over_leaves_or_within_a_component(device, nested):
    t = nested.pack([device.pack([1, 20]), 300])
    assert nested.unpack(pdev.all_reduce(t)) == [[321, 321], 321]
    assert nested.unpack(pdev.shift(t)) == [[300, 1], 20]
    assert_same(pdev.all_gather(t), [1, 20, 300])
    check(device, pdev.all_reduce(t.components[0]), 21)


def test_nesting_goes_deeper(devices, nested):
    deep = devices(["cpu:3", nested])
    assert deep.unpack(pdev.prefix_reduce(pdev.per_device(deep.replicate(1)))) == [1, [[2, 3], 4]]


def test_a_nested_device_cannot_repeat_a_worker(device):
    with pytest.raises(ValueError, match="cpu:1"):
        pdev.ParallelDevice([device, "cpu:1"])


@pytest.mark.parametrize(
    "use",
    [
        lambda device, t: device.pack([1, 2]),
        lambda device, t: device.shard(np.arange(4)),
        lambda device, t: device.replicate(1.0),
        lambda device, t: device.unpack(t),
        lambda device, t: device.synchronize(),
        lambda device, t: pdev.zeros(3, device=device),
        lambda device, t: t + 1,
        lambda device, t: float(t),
        lambda device, t: pdev.all_reduce(t, "max"),
    ],
)
def test_a_closed_device_and_its_tensors_raise(device, devices, use):
    twin = devices(2)
    t, kept = device.replicate(1.0) + 1, twin.pack([1, 2])
    device.close()
    device.close()
    with pytest.raises(pdev.PlacementError, match="closed"):
        use(device, t)
    check(twin, pdev.all_reduce(kept), 3)


def test_a_worker_ends_with_its_last_claim(devices):
    first, second = devices(["cpu:44", "cpu:45"]), devices(["cpu:45"])
    held, kept = first.pack([1, 2]), second.pack([5])
    own, shared = first.pids
    first.close()
    assert_ended([own])
    check(second, kept + 1, [6])
    assert second.pids == (shared,)
    second.close()
    assert_ended([shared])
    del held  # a tensor of a closed device has no claim
    again = devices(["cpu:44"])
    check(again, again.pack([7]) + 1, [8])


def test_a_tensor_keeps_its_workers_alive():
    with pdev.ParallelDevice(["cpu:46"]) as device:
        t, pids = pdev.arange(3), device.pids
    del device
    gc.collect()
    assert_same(t + 1, [1, 2, 3])
    assert all(map(is_running, pids))
    del t
    gc.collect()
    assert_ended(pids)


def test_a_dead_worker_is_reported_and_close_still_works(device, devices):
    doomed = devices(["cpu:47", "cpu:48"])
    t, kept = doomed.pack([1, 2]), device.pack([1, 2])
    doomed.synchronize()
    pids = doomed.pids
    os.kill(pids[1], signal.SIGKILL)
    with pytest.raises(pdev.DeviceLostError, match="cpu:48"):
        int(pdev.all_reduce(t))
    doomed.close()
    assert_ended(pids)
    check(device, pdev.all_reduce(kept), 3)


@pytest.mark.parametrize(
    "ending", ["pass", "raise RuntimeError", "os._exit(3)", "os.kill(os.getpid(), 9)"]
)
def test_nothing_outlives_the_caller(ending):
    source = f"""
        import os
        device = pdev.ParallelDevice(2)
        total = pdev.all_reduce(device.shard(np.ones(1_000_000)))
        print(float(total.sum()), flush=True)
        input()
        {ending}
    """
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", program(source)], text=True, **pipes) as caller:
        assert caller.stdout.readline() == "1000000.0\n"
        children = psutil.Process(caller.pid).children(recursive=True)
        mapped = {region.path for child in children for region in child.memory_maps()}
        _, errors = caller.communicate("\n", timeout=30)
    assert len(children) >= 2
    assert_ended([child.pid for child in children])
    assert not [path for path in mapped if path.startswith("/dev/shm") and os.path.exists(path)]
    assert errors == "" or ending == "raise RuntimeError"


@pytest.mark.parametrize("kind", ["Placement", "Divergence", "Collective", "DeviceLost"])
def test_errors_share_a_base(kind):
    assert issubclass(getattr(pdev, f"{kind}Error"), pdev.Error)
