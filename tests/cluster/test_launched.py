"""What is particular to a cluster, on one of three ranks. test_same_suite.py has the rest."""

import contextlib
import os
import signal
import threading
import time
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from cluster_tools import check_demo

import parallel_device as pdev
from helpers import assert_same, check, distinct, parts_of

TASKS = [f"task:{i}/cpu:0" for i in range(3)]


@pytest.fixture(scope="module")
def cluster():
    with pdev.launch(3) as cluster:
        yield cluster


@pytest.fixture
def device(cluster, devices):
    return devices(cluster.devices)


@pytest.mark.parametrize(
    "name",
    [
        "task:2/cpu:0",
        "TASK:2",
        "/task:2/device:CPU:0",
        "/job:worker/task:2/cpu:0",
        "/job:worker/replica:0/task:2/device:CPU:0",
    ],
)
def test_names(cluster, devices, name):
    assert cluster.devices == TASKS
    assert devices([name]).components == ("task:2/cpu:0",)
    assert devices([name]).pids == devices(TASKS).pids[2:]


@pytest.mark.parametrize(
    ("components", "kind", "words"),
    [
        (["task:3/cpu:0"], pdev.ClusterError, "pdev.launch"),
        (["task:0/cpu:1"], ValueError, "task:N/cpu:0"),
        (["cpu:0", "task:0/cpu:0"], ValueError, "all be local"),
    ],
)
def test_names_that_make_no_device(cluster, components, kind, words):
    with pytest.raises(kind, match=words):
        pdev.ParallelDevice(components)


def test_launching_again_starts_nothing_and_closing_that_leaves_the_first(device):
    with pdev.launch(3) as again:
        assert pdev.ParallelDevice(again.devices).pids == device.pids
    assert int(pdev.all_reduce(device.device_ids)) == 3


@pytest.mark.parametrize("executor", ["async", "sync"])
@pytest.mark.parametrize("multiply", [np.matmul, pdev.function(lambda a, b: a @ b)])
def test_a_product_of_two_tasks_matrices_on_a_third(cluster, executor, multiply):
    a, b = (pdev.asarray([[1, 2], [3, 4]], device=TASKS[i]) for i in (0, 2))
    for factor in (1, 2):
        with pdev.on_device(TASKS[1], executor=executor):
            check(TASKS[1], multiply(a, b), factor * np.array([[7, 10], [15, 22]]))
        a *= 2


def test_a_function_that_writes_to_a_tensor_ends_its_mirror(cluster):
    v = pdev.Variable(pdev.zeros((), device=TASKS[0]))
    step = pdev.function(lambda: v.assign_add(1))
    for count in (1, 2, 3):
        step()
        assert float(v.to_device(TASKS[1])) == count


def test_a_traced_step_gives_the_bits_of_local_workers(cluster, devices):
    def trained(device):
        x = device.shard(distinct((50, 300)))
        w = pdev.Variable(device.replicate(distinct((300, 200), seed=1) / 20))

        @pdev.function
        def step():
            with pdev.GradientTape() as tape:
                loss = pdev.global_mean(np.tanh(x @ w) ** 2)
            w.assign_sub(tape.gradient(loss, w))
            return loss

        losses = [float(step()) for _ in range(3)]
        assert losses[2] < losses[0]
        return w.numpy()

    assert_same(trained(devices(TASKS, threads=1)), trained(devices(3, threads=1)), exact=True)


def test_a_copy_is_mirrored_until_its_tensor_changes_or_is_dropped(cluster, devices):
    target = devices(TASKS[1:2])
    source = pdev.asarray(np.ones(1000), device=TASKS[0])
    kept = target.run(lambda x: SimpleNamespace(array=x), source)

    def is_same_memory():
        return bool(target.run(lambda x, kept: np.shares_memory(x, kept.array), source, kept))

    assert is_same_memory()
    copy = source.to_device(target)
    copy += 5
    assert float(source.to_device(target).sum()) == 1000
    source[0] = 2
    assert not is_same_memory()
    assert float(source.to_device(target).sum()) == 1001

    def watch(x):
        import weakref

        return weakref.ref(x.base)

    mirror = target.run(watch, source)
    assert bool(target.run(lambda mirror: mirror() is not None, mirror))
    source = None
    assert bool(target.run(lambda mirror: mirror() is None, mirror))


@pytest.mark.parametrize("size", [3, 100_000])
def test_copies_between_local_workers_and_tasks(device, devices, size):
    parts = parts_of([(size,), (0,), (size + 1,)])
    there = devices(3).pack(parts).to_device(device)
    check(device, there, parts, exact=True)
    check(devices(TASKS[::-1]), there.to_device(devices(TASKS[::-1])), parts, exact=True)
    check(devices(3), there.to_device(devices(3)), parts, exact=True)
    check("cpu:1", there.components[2].to_device("cpu:1"), parts[2], exact=True)
    check(device, pdev.asarray(parts[0], device="cpu:1").to_device(device), parts[0], exact=True)


def test_arrays_of_many_chunks_go_both_ways(device, tmp_path):
    array = np.lib.format.open_memmap(tmp_path / "a.npy", "w+", "float32", (3001, 2503))
    array[:] = np.arange(array.size).reshape(array.shape)
    assert_same(device.gather(device.shard(array, axis=1).T), array.T, exact=True)
    assert_same(device.unpack(pdev.per_device(device.replicate(array)))[2], array, exact=True)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64"])
@pytest.mark.parametrize("size", [5, 3001, 100_001, pytest.param(900_001, marks=pytest.mark.slow)])
def test_both_transports_give_the_same_bits(device, devices, dtype, size):
    def results(device):
        x = device.pack(parts_of([(size,)] * 3, dtype))
        sums = pdev.all_reduce((x, x[:7], x[::-2])), pdev.all_reduce(x, "mean")
        others = pdev.reduce_scatter(x), pdev.prefix_reduce(x), pdev.global_var(x)
        return pdev.tree_map(np.ndarray.tobytes, device.unpack((sums, others)))

    assert results(device) == results(devices(3))


def test_an_overflow_in_one_devices_share_fails_the_sum_everywhere(device):
    x = device.pack([np.append(np.ones(100_000), 1e308)] * 3)
    with np.errstate(over="raise"):
        total = pdev.all_reduce(x)
    with pytest.raises(FloatingPointError):
        device.synchronize()
    with pytest.raises(FloatingPointError):
        np.asarray(total.components[0])
    assert float(pdev.all_reduce(x[0])) == 3


def test_the_digits_demo_gives_the_weights_of_three_local_workers(cluster):
    check_demo(cluster.devices)


def test_a_gradient_is_the_one_process_programs(device):
    rows, start = distinct((7, 4)), distinct((4,), seed=1)
    x, w = device.shard(rows), pdev.Variable(device.replicate(start))
    with pdev.GradientTape() as tape:
        loss = pdev.global_mean((x @ w) ** 2)
    check(device, tape.gradient(loss, w), 2 * rows.T @ rows @ start / 7)


def test_the_communicator_is_the_devices_and_the_users_own(cluster, devices):
    def talk():
        comm = pdev.mpi_comm()
        request = comm.isend(comm.rank, 1 - comm.rank)  # in flight across a collective of ours
        total = pdev.all_reduce(np.ones(100_000))[0]
        got = comm.recv()
        request.wait()
        return np.array([comm.rank, comm.size, got, total, comm.allreduce(10)])

    device = devices([TASKS[2], TASKS[0]])
    check(device, device.run(talk), [np.array([i, 2.0, 1 - i, 2, 20]) for i in range(2)])


def test_there_is_no_communicator_elsewhere(devices):
    for call in (pdev.mpi_comm, lambda: devices(2).run(pdev.mpi_comm)):
        with pytest.raises(pdev.ClusterError, match=r"device\.run"):
            call()


def test_a_large_item_of_a_map_waits_for_no_busy_rank(device, tmp_path):
    def work(item):
        (tmp_path / str(item[0])).touch()
        deadline = time.monotonic() + 10
        while not item[0] and len(os.listdir(tmp_path)) < 6 and time.monotonic() < deadline:
            time.sleep(0.005)
        return len(os.listdir(tmp_path))

    assert device.map(work, [np.full(100_000, i) for i in range(6)])[0] == 6


def test_an_unfinished_line_appears_while_the_function_runs(device, tmp_path):
    def see_own_text():
        print(f"{pdev.device_id()}0%", end="", flush=True)
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline:
            if f"{pdev.device_id()}0%" in (tmp_path / "out").read_text():
                return True
            time.sleep(0.005)
        return False

    with open(tmp_path / "out", "w") as out, contextlib.redirect_stdout(out):
        assert bool(device.run(see_own_text))


def test_a_timeout_names_the_rank_that_the_others_wait_for(cluster, devices):
    device = devices(cluster.devices, timeout=0.5)
    with pytest.raises(TimeoutError, match=r"behind: task:1/cpu:0\."):
        device.run(lambda: time.sleep(60) if pdev.device_id() == 1 else pdev.barrier())
    device = devices(cluster.devices)
    device.restart()
    assert int(pdev.all_reduce(device.device_ids)) == 3


def reduce_for_ever():
    while True:
        pdev.all_reduce(np.ones(200_000))


@pytest.mark.parametrize(
    "work",
    [
        lambda device: device.run(reduce_for_ever),
        lambda device: device.run(lambda: pdev.recv(0) if pdev.device_id() else time.sleep(60)),
        lambda device: device.map(time.sleep, [60] * 8),
        lambda device: [device.gather(device.shard(np.ones(10**7))) for _ in range(1000)],
        lambda device: pdev.while_loop(lambda i: i >= 0, lambda i: i + 1, device.device_ids),
    ],
    ids=["collectives", "recv", "map", "transfers", "while_loop"],
)
def test_ctrl_c_cancels_and_all_else_survives(device, work):
    x = device.shard(np.arange(7))
    timer = threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT])
    started = time.monotonic()
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            work(device)
    finally:
        timer.cancel()
    assert time.monotonic() - started < 1.5
    assert int(pdev.global_sum(x)) == 21
    assert time.monotonic() - started < 10


@pytest.mark.parametrize(
    "waiting", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["idle", "waiting"]
)
def test_ranks_with_nothing_to_do_use_little_of_a_core(device, waiting):
    def pause():
        if pdev.device_id() == 0:
            time.sleep(1.5)
        pdev.barrier()

    device.run(pdev.barrier)
    ranks = [psutil.Process(pid) for pid in device.pids]
    processes = ranks + ranks[0].children()  # and the hub
    before = np.array([sum(process.cpu_times()[:2]) for process in processes])
    device.run(pause) if waiting else time.sleep(1.5)
    used = np.array([sum(process.cpu_times()[:2]) for process in processes]) - before
    assert used.max() < 1.5 * (0.1 if waiting else 0.05)


def test_ranks_share_their_machines_cores(cluster, devices):
    def threads():
        import threadpoolctl

        return max(library["num_threads"] for library in threadpoolctl.threadpool_info())

    usual = int(devices(TASKS).run(threads))
    assert 1 <= usual <= max(1, len(os.sched_getaffinity(0)) // 3)
    assert int(devices(TASKS, threads=usual + 1).run(threads)) == usual + 1
    assert int(devices(TASKS).run(threads)) == usual


def test_one_machines_ranks_open_no_port_to_the_network(device):
    def ports(process):
        return {c.laddr for c in process.net_connections() if c.status == psutil.CONN_LISTEN}

    device.run(pdev.barrier)
    ranks = [psutil.Process(pid) for pid in device.pids]
    inherited = ports(ranks[0].parent())  # from MPI's launcher
    opened = set().union(*map(ports, ranks + ranks[0].children())) - inherited
    assert {address.ip for address in opened} - {"::1"} == {"127.0.0.1"}


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_broadcast_of_more_than_2_to_the_31_bytes(cluster, devices):
    device, size = devices(TASKS[:2]), 2**31 + 2**20 + 3

    def make():
        return np.resize(np.arange(251, dtype=np.uint8), size * pdev.device_id())

    def is_right(x):
        if len(x) != size:
            return False
        whole = x[: size // 251 * 251].reshape(-1, 251)
        same = (whole.min(axis=0) == np.arange(251)) & (whole.max(axis=0) == np.arange(251))
        return same.all() and x[-1] == (size - 1) % 251

    x = device.run(make)
    assert bool(device.run(is_right, pdev.broadcast(x, root=1)))
    assert device.unpack(device.run(is_right, pdev.shift(x))) == [True, False]
