"""Workers end with their caller, and with nothing else: not its threads, and not its forks."""

import contextlib
import os
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from fault_tools import (
    LARGE,
    SMALL,
    assert_works,
    caller,
    compute_for,
    has_ended,
    hold_the_interpreter,
    kill_all,
    private_names,
    reduce_forever,
    run_caller,
    survives,
    wait_until,
)

import parallel_device as pdev

STATES = {
    "idle": lambda device: time.sleep(60),
    "computing": lambda device: device.run(compute_for, 60),
    "holding the interpreter": lambda device: device.run(hold_the_interpreter),
    "small collective": lambda device: device.run(reduce_forever, SMALL),
    "large collective": lambda device: device.run(reduce_forever, LARGE),
    "waiting for a peer": lambda device: device.run(
        lambda: time.sleep(60) if pdev.device_id() else pdev.barrier()
    ),
}


def fork():
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return os.fork()


def work_until_killed(state, with_fork=False):
    device = pdev.ParallelDevice(2)
    total = pdev.all_reduce(device.shard(np.ones(2 * LARGE)))
    device.run(lambda values: compute_for(0), total)
    if with_fork and fork() == 0:
        time.sleep(60)
        os._exit(0)
    print(*device.pids, flush=True)
    STATES[state](device)


@contextlib.contextmanager
def workers_and_descendants(process):
    line = process.stdout.readline()
    assert line, process.stderr.read()
    descendants = psutil.Process(process.pid).children(recursive=True)
    try:
        yield [psutil.Process(int(pid)) for pid in line.split()], descendants
    finally:
        kill_all(descendants)


def shared_files(process):
    paths = [entry.path for entry in process.memory_maps() + process.open_files()]
    return {Path(path) for path in paths if path.startswith("/dev/shm/")}


@pytest.mark.parametrize("state", STATES)
def test_a_killed_caller_leaves_nothing(state, tmp_path):
    with (
        caller(work_until_killed, state, TMPDIR=str(tmp_path)) as process,
        workers_and_descendants(process) as (workers, descendants),
    ):
        time.sleep(0.2)
        segments = set().union(*map(shared_files, workers))
        process.kill()
        wait_until(lambda: all(map(has_ended, workers + descendants)), seconds=3)
        assert "Traceback" not in process.stderr.read()
    assert [path for path in segments if path.exists()] == []
    assert list(tmp_path.iterdir()) == []


def test_a_forked_child_does_not_keep_the_workers_of_a_killed_caller_alive():
    with (
        caller(work_until_killed, "idle", True) as process,
        workers_and_descendants(process) as (workers, _),
    ):
        process.kill()
        wait_until(lambda: all(map(has_ended, workers)), seconds=3)


def exit_without_closing():
    global forgotten
    forgotten = pdev.ParallelDevice(2)
    assert_works(forgotten)
    print(*forgotten.pids)


def test_a_caller_that_never_closes_exits_quietly_and_ends_its_workers():
    out, err = run_caller(exit_without_closing)
    assert err == ""

    def is_gone(pid):
        try:
            return has_ended(psutil.Process(int(pid)))
        except psutil.NoSuchProcess:
            return True

    assert len(out.split()) == 2
    wait_until(lambda: all(map(is_gone, out.split())), seconds=3)


def test_a_device_outlives_the_thread_that_made_it(devices):
    def make():
        device = devices(private_names(2))
        assert_works(device)
        return device, device.pids

    with ThreadPoolExecutor(1) as thread:
        device, pids = thread.submit(make).result()
    time.sleep(0.3)
    assert_works(device)
    assert device.pids == pids


def use_from_a_fork():
    device = pdev.ParallelDevice(2)
    values = device.pack([1, 2])
    with survives(device):
        child = fork()
        if child == 0:
            for use in [
                lambda: device.unpack(values),
                lambda: device.unpack(values + 1),
                lambda: device.run(os.getpid),
                lambda: device.map(abs, [1]),
                device.synchronize,
                device.restart,
            ]:
                with pytest.raises(pdev.Error, match="fork"):
                    use()
            device.close()
            sys.exit(0)  # Runs the finalizers and exit handlers that the child inherited.
        assert os.waitpid(child, 0)[1] == 0
    assert int(pdev.all_reduce(values)) == 3


def test_a_forked_child_gets_an_error_and_harms_nothing():
    assert run_caller(use_from_a_fork) == ("", "")
