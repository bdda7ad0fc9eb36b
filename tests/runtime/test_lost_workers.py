"""A worker that dies is reported at once, and `restart()` lets the work go on."""

import contextlib
import threading
import time

import numpy as np
import psutil
import pytest
from fault_tools import (
    CAUSES,
    LARGE,
    SMALL,
    Training,
    assert_works,
    at_startup,
    compute_for,
    die,
    doom,
    environment,
    kill,
    listed,
    named_devices,
    private_names,
    reduce_forever,
    run_caller,
    segfault,
    survives,
    wait_until,
    within,
)

import parallel_device as pdev

DELAY = 0.1


def idle(device):
    time.sleep(2 * DELAY)
    for _ in range(100):
        assert_works(device)


def reduce_as_ops(device):
    values = device.pack([np.ones(LARGE)] * len(device))
    while True:
        assert float(pdev.all_reduce(values).min()) == len(device)


ACTIVITIES = {
    "idle": idle,
    "computing": lambda device: device.run(compute_for, 60),
    "small collective": lambda device: device.run(reduce_forever, SMALL),
    "large collective": lambda device: device.run(reduce_forever, LARGE),
    "large collective op": reduce_as_ops,
    "map": lambda device: device.map(time.sleep, [0.05] * 1000),
}


@pytest.mark.parametrize("activity", ACTIVITIES)
def test_a_death_is_reported_and_training_goes_on(devices, activity):
    device = devices(private_names(3))
    training = Training(device)
    for victim, (how, cause) in enumerate(CAUSES.items()):
        training.train(3)
        before = device.pids
        with within(DELAY + 2), pytest.raises(pdev.DeviceLostError, match=cause) as caught:
            doom(device, victim, how, DELAY)
            ACTIVITIES[activity](device)
        assert device.components[victim] in named_devices(caught.value)
        training.recover()
        assert [index for index in range(3) if device.pids[index] != before[index]] == [victim]
        assert_works(device)
    training.train(3)
    training.check()


def test_a_death_in_the_middle_of_a_step_leaves_weights_that_agree(devices):
    device = devices(private_names(3))
    training = Training(device)
    for victim in [0, 1, 2, 0]:
        with pytest.raises(pdev.DeviceLostError):
            doom(device, victim, "kill", 0.03)
            training.train_until_a_fault()
        training.recover()
    training.train(3)
    training.check()


def test_a_peer_that_waits_in_recv_is_released(devices):
    device = devices(private_names(2))
    assert_works(device)
    with within(2), pytest.raises(pdev.DeviceLostError, match="exit code 3"):
        device.run(lambda: die("exit") if pdev.device_id() else pdev.recv(1))
    survivor = device.pids[0]
    device.restart()
    assert device.pids[0] == survivor


def test_a_worker_killed_for_its_memory_is_lost(devices):
    device = devices(private_names(2))
    assert_works(device)
    worker = psutil.Process(device.pids[1])
    limit = worker.memory_info().rss + 50e6

    def kill_over_the_limit():  # As the kernel does, without putting the machine under pressure.
        wait_until(lambda: worker.memory_info().rss > limit)
        worker.kill()

    def hoard():
        values = np.ones(10**7 * pdev.device_id())
        time.sleep(20 * pdev.device_id())
        return pdev.all_reduce(values.sum())

    killer = threading.Thread(target=kill_over_the_limit)
    killer.start()
    with pytest.raises(pdev.DeviceLostError, match="SIGKILL"):
        device.run(hoard)
    killer.join()


def test_every_wait_raises_until_the_restart(devices):
    device = devices(private_names(2))
    assert_works(device)
    kill(device, 1)
    for _ in range(3):
        with within(2), pytest.raises(pdev.DeviceLostError, match="SIGKILL"):
            assert_works(device)
    device.restart()
    assert_works(device)


def test_restart_refills_what_is_replicated_and_nothing_else(devices):
    device = devices(private_names(2))
    large = np.arange(float(LARGE))
    sharded, handle = device.shard(large), device.run(lambda: "a model")
    replicated = [device.replicate(large), pdev.all_gather(sharded, axis=0)]
    device.synchronize()
    kill(device, 0)
    device.restart()
    for tensor in replicated:
        for part in device.unpack(device.run(np.copy, tensor)):
            np.testing.assert_array_equal(part, large)
    for lost in [sharded, handle]:
        with pytest.raises(pdev.DeviceLostError) as caught:
            device.unpack(lost)
        assert device.components[0] in named_devices(caught.value)
    with within(2), pytest.raises(pdev.DeviceLostError):
        np.asarray(pdev.global_sum(sharded))
    assert listed(device, device.device_ids) == [0, 1]
    assert_works(device)


def test_with_no_survivor_old_tensors_are_lost_and_new_ones_work(devices):
    device = devices(private_names(2))
    replicated = pdev.all_reduce(device.pack([1, 2]))
    device.synchronize()
    kill(device, 0)
    kill(device, 1)
    device.restart()
    with pytest.raises(pdev.DeviceLostError):
        replicated.numpy()
    assert_works(device)


def test_restart_of_a_healthy_device_changes_nothing(device):
    with survives(device):
        device.restart()


def test_a_death_does_not_touch_a_device_that_shares_only_the_survivors(devices):
    names = private_names(3)
    whole, part = devices(names), devices(names[:2])
    with survives(part), pytest.raises(pdev.DeviceLostError):
        whole.run(lambda: die("kill") if pdev.device_id() == 2 else pdev.barrier())


def test_close_after_a_death_ends_the_survivors(devices):
    device = devices(private_names(2))
    assert_works(device)
    pids = device.pids
    kill(device, 0)
    device.close()
    wait_until(lambda: not any(map(psutil.pid_exists, pids)))


BROKEN_STARTS = {
    "exit": lambda folder: at_startup(folder, "import os; os._exit(3)"),
    "no standard library": lambda folder: environment("PYTHONHOME", folder),
}


@pytest.mark.parametrize("broken", BROKEN_STARTS)
def test_a_worker_that_cannot_start_is_lost(devices, tmp_path, broken):
    names = private_names(2)
    with (
        BROKEN_STARTS[broken](tmp_path),
        within(5),
        pytest.raises(pdev.DeviceLostError, match="exit code") as caught,
        contextlib.closing(pdev.ParallelDevice(names)) as device,
    ):
        assert_works(device)
    assert named_devices(caught.value) & set(names)
    assert_works(devices(names))


def test_a_restart_that_fails_can_be_repeated(devices, tmp_path):
    device = devices(private_names(2))
    training = Training(device)
    training.train(3)
    kill(device, 0)
    with BROKEN_STARTS["exit"](tmp_path), pytest.raises(pdev.DeviceLostError, match="exit code 3"):
        device.restart()
        assert_works(device)
    training.recover()
    assert_works(device)


def crash_a_worker():
    def culprit():
        segfault()

    try:
        pdev.ParallelDevice(1).run(culprit)
    except pdev.DeviceLostError as error:
        print(error, getattr(error, "__notes__", ""), error.__cause__)


def test_a_segfault_shows_the_python_stack(monkeypatch):
    monkeypatch.delenv("PYTHONFAULTHANDLER", raising=False)
    out, err = run_caller(crash_a_worker)
    assert "SIGSEGV" in out
    assert "in culprit" in out + err
