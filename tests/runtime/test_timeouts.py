"""A worker that does not answer is named after `timeout` seconds, and nobody spins meanwhile."""

import threading
import time

import numpy as np
import psutil
import pytest
from fault_tools import (
    LARGE,
    Training,
    assert_works,
    at_startup,
    has_ended,
    hold_the_interpreter,
    listed,
    named_devices,
    private_names,
    stopped,
    survives,
    wait_until,
    within,
)

import parallel_device as pdev


def cpu_seconds(processes):
    return np.array([sum(process.cpu_times()[:2]) for process in processes])


def test_a_stopped_worker_is_named_and_the_others_wait_cheaply(devices):
    device = devices(private_names(3), timeout=2)
    values = device.pack([1, 2, 3])
    with survives(device):
        waiting = [psutil.Process(), *map(psutil.Process, device.pids[::2])]
        with stopped(device, 1):
            start, before = time.monotonic(), cpu_seconds(waiting)
            total = pdev.all_reduce(values)
            with pytest.raises(TimeoutError) as caught:
                device.synchronize()
            elapsed, used = time.monotonic() - start, cpu_seconds(waiting) - before
        assert int(total) == 6  # The work stayed queued.
    assert device.components[1] in named_devices(caught.value)
    assert 1.9 < elapsed < 5
    assert max(used) < 0.1 * elapsed


def test_a_device_that_has_finished_is_not_named(devices):
    device = devices(private_names(2), timeout=1)
    values = device.pack([1, 2])
    with survives(device), stopped(device, 0), pytest.raises(TimeoutError) as caught:
        device.unpack(values + 1)
    assert named_devices(caught.value) == {device.components[0]}


def send_large_arrays(device):
    for _ in range(8):
        device.shard(np.ones(4 * LARGE))
    device.synchronize()


def fill_the_queue(device):
    values = device.pack([1, 2])
    for _ in range(30_000):
        values = values + 1
    device.synchronize()


@pytest.mark.parametrize(
    "wait",
    [lambda device: device.run(lambda: pdev.barrier()), send_large_arrays, fill_the_queue],
    ids=["run", "transfer", "full queue"],
)
def test_no_kind_of_wait_outlasts_the_timeout(devices, wait):
    device = devices(private_names(2), timeout=1)
    with survives(device), stopped(device, 1), within(6), pytest.raises(TimeoutError) as caught:
        wait(device)
    assert device.components[1] in named_devices(caught.value)


@pytest.mark.parametrize(
    "work",
    [lambda device: device.run(time.sleep, 60), lambda device: device.map(time.sleep, [60] * 4)],
    ids=["run", "map"],
)
def test_a_function_that_timed_out_is_cancelled(devices, work):
    device = devices(private_names(2), timeout=1)
    with survives(device), within(5), pytest.raises(TimeoutError):
        work(device)


def test_a_pause_shorter_than_the_timeout_changes_nothing(devices):
    device = devices(private_names(2), timeout=4)
    training = Training(device)
    with survives(device), stopped(device, 1) as worker:
        threading.Timer(1, worker.resume).start()
        training.train(5)
    training.check()


def test_starting_workers_does_not_count(devices, tmp_path):
    with at_startup(tmp_path, "import time; time.sleep(1.5)"):
        device = devices(private_names(2), timeout=1)
        assert listed(device, pdev.all_reduce(device.pack([1, 2]))) == [3, 3]


def test_restart_replaces_a_stopped_worker_and_not_the_one_waiting_for_it(devices):
    device = devices(private_names(2), timeout=1)
    training = Training(device)
    training.train(3)
    survivor = device.pids[1]
    with stopped(device, 0) as worker:
        with pytest.raises(TimeoutError):
            training.train(3)
        with within(20):
            training.recover()
        wait_until(lambda: has_ended(worker))
    assert device.pids[1] == survivor
    training.train(3)
    training.check()


def test_restart_replaces_a_worker_that_is_stuck_in_a_cancelled_run(devices):
    device = devices(private_names(2), timeout=1)
    training = Training(device)
    training.train(3)
    assert_works(device)
    survivor, stuck = device.pids[0], psutil.Process(device.pids[1])
    with within(5), pytest.raises(TimeoutError):
        device.run(lambda: hold_the_interpreter() if pdev.device_id() else None)
    with within(20):
        training.recover()
    wait_until(lambda: has_ended(stuck))
    assert device.pids[0] == survivor
    assert_works(device)


def test_close_ends_a_stopped_worker(devices):
    device = devices(private_names(2))
    assert_works(device)
    with stopped(device, 1) as worker, within(20):
        device.close()
        wait_until(lambda: has_ended(worker))
