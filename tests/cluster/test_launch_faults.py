"""A launched cluster ends whole, and never takes its caller with it."""

import ctypes
import os
import re
import resource
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import psutil
import pytest

import parallel_device as pdev
from helpers import assert_ended, program


def all_processes(pids):
    """The launcher of these ranks, and all that it has started."""
    launcher = [
        parent for parent in psutil.Process(pids[0]).parents() if "mpiexec" in parent.name()
    ]
    return [process.pid for process in [launcher[0], *launcher[0].children(recursive=True)]]


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def be_killed_and_leave_a_child():
    warnings.filterwarnings("ignore", ".* use of fork")  # from Python 3.12, since MPI has threads
    if os.fork() == 0:
        time.sleep(30)
        os._exit(0)
    os.kill(os.getpid(), signal.SIGKILL)


DEATHS = {
    "SIGKILL": be_killed_and_leave_a_child,
    "SIGSEGV": segfault,
    "exit code 3": lambda: os._exit(3),
}


@pytest.mark.parametrize(
    ("how", "victim"),
    [("SIGKILL", 0), ("exit code 3", 1), pytest.param("SIGSEGV", 1, marks=pytest.mark.slow)],
)
def test_a_dead_rank_is_named_and_ends_its_cluster(how, victim):
    with pdev.launch(2) as cluster:
        device, die = pdev.ParallelDevice(cluster.devices), DEATHS[how]
        maps = Path(f"/proc/{device.pids[0]}/maps").read_text()
        processes, x = all_processes(device.pids), device.replicate(np.ones(3))
        started = time.monotonic()
        with pytest.raises(pdev.DeviceLostError) as caught:
            device.run(lambda: die() if pdev.device_id() == victim else pdev.barrier())
        assert time.monotonic() - started < 10
        assert str(caught.value).startswith(cluster.devices[victim])
        assert how in str(caught.value)
        assert how != "SIGSEGV" or "in segfault" in caught.value.__notes__[0]
        for use in (x.numpy, device.restart, lambda: pdev.all_reduce(device.device_ids)):
            with pytest.raises(pdev.DeviceLostError, match=r"pdev\.launch"):
                use()
        assert_ended(processes)
        assert not any(map(os.path.exists, re.findall(r"/dev/shm/mpich\S+", maps)))


def test_training_goes_on_from_a_checkpoint_after_a_rank_is_killed(tmp_path):
    rows = np.arange(10.0).reshape(5, 2)
    with pdev.launch(2) as cluster, pdev.ParallelDevice(cluster.devices) as device:
        x, w = device.shard(rows), pdev.Variable(np.ones(2))
        w += pdev.global_sum(x, 0)
        pdev.save(tmp_path / "saved", {"x": x, "w": w})
        os.kill(device.pids[1], signal.SIGKILL)
        with pytest.raises(pdev.DeviceLostError):
            device.run(time.sleep, 100)
        with pdev.launch(2) as again, pdev.ParallelDevice(again.devices) as device:
            assert again.devices == cluster.devices
            state = {"x": pdev.Variable(device.shard(0 * rows)), "w": pdev.Variable(np.zeros(2))}
            pdev.restore(tmp_path / "saved", state)
            state["w"] += pdev.global_sum(state["x"], 0)
            np.testing.assert_array_equal(state["w"].numpy(), 1 + 2 * rows.sum(0))


@pytest.mark.slow
def test_close_ends_every_process_though_one_is_stuck():
    cluster = pdev.launch(2)
    device = pdev.ParallelDevice(cluster.devices, timeout=0.2)
    processes = all_processes(device.pids)
    with pytest.raises(TimeoutError):
        device.run(lambda: sum(range(10**11 * pdev.device_id())))
    cluster.close()
    assert_ended(processes)


def test_a_killed_caller_leaves_no_process():
    code = program("""
        import time
        device = pdev.ParallelDevice(pdev.launch(2).devices)
        print(*device.pids, flush=True)
        device.run(time.sleep, 100)
    """)
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as caller:
        try:
            processes = all_processes(list(map(int, caller.stdout.readline().split())))
        finally:
            caller.kill()
    assert_ended(processes)


@pytest.fixture
def bare_folder(tmp_path, monkeypatch):
    """The only place where `launch` looks for mpiexec."""
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    monkeypatch.setenv("PATH", str(tmp_path))
    return tmp_path


def test_no_mpiexec(bare_folder):
    with pytest.raises(pdev.ClusterError, match="pip install mpich"):
        pdev.launch(2)


def test_an_mpiexec_that_fails_is_quoted(bare_folder):
    (bare_folder / "mpiexec").write_text('#!/bin/sh\necho "no slots for $1 $2 $3 $4"\nexit 7\n')
    (bare_folder / "mpiexec").chmod(0o755)
    with pytest.raises(pdev.ClusterError, match=r"(?s)exit code 7.*no slots for -host a,b -n 2"):
        pdev.launch(2, hosts=["a", "b"])


@pytest.mark.parametrize("arguments", [(0,), (10**6,), (2, ["-x"]), (2, [3])])
def test_bad_arguments(bare_folder, arguments):
    with pytest.raises(ValueError):
        pdev.launch(*arguments)
