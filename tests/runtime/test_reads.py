"""Reading values one after another."""

import os
import signal
import time

import numpy as np
import pytest

import parallel_device as pdev
from pdev_core.runtime.caller.controller import controller


def test_reads_agree_with_numpy_whatever_comes_between_them(device):
    """Small and large reads, pauses on both sides of a worker's spin, and slow ops."""
    rng = np.random.default_rng(0)
    expected = np.zeros(1000)
    total, slow = device.replicate((expected, np.ones((200, 200))))
    for turn in rng.integers(0, 30, 2000).tolist():
        total, expected = total + turn, expected + turn
        if turn == 0:
            time.sleep(rng.uniform(0, 0.001))
        elif turn == 1:
            slow @ slow @ slow
        elif turn == 2:
            total, expected = total + np.arange(1000), expected + np.arange(1000)
        elif turn == 3:
            pdev.per_device(total)
        length = 1000 if turn == 4 else 2
        assert np.asarray(total[-length:]).tolist() == expected[-length:].tolist()
    for held in device.unpack(pdev.per_device(total)):
        assert held.tolist() == expected.tolist()


@pytest.mark.parametrize("dtype", ["?", "i1", "u8", "f2", "g", "c8", "U3", "M8[s]", "T"])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_every_dtype_and_layout_is_read_again_and_again(device, dtype, shape):
    expected = np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)
    x = device.replicate(expected)
    for _ in range(5):
        found = np.asarray(x.T)
        np.testing.assert_array_equal(found, expected.T, strict=True)
        assert found.flags.writeable


def test_an_error_or_a_warning_between_quick_reads_comes_with_the_next(device):
    x, far = device.replicate((np.ones(2), np.array([9])))
    for _ in range(20):
        for _ in range(5):
            assert float(x.sum()) == 2
        x[far]
        with pytest.raises(IndexError):
            float(x.sum())
        for _ in range(5):
            assert float(x.sum()) == 2
        with pytest.warns(RuntimeWarning, match="divide by zero"):
            x / 0
            float(x.sum())
            device.synchronize()
        with np.errstate(divide="ignore"):
            assert float((x / 0).sum()) == np.inf


def test_the_first_worker_may_die_between_reads(devices):
    device = devices(["cpu:40", "cpu:41"])
    total = device.replicate(0)
    for count in range(1, 50):
        total = total + 1
        assert int(total) == count
    os.kill(device.pids[0], signal.SIGKILL)
    with pytest.raises(pdev.DeviceLostError, match="cpu:40"):
        while True:
            int(total)
    device.restart()
    for count in range(50, 100):
        total = total + 1
        assert int(total) == count


def test_the_next_read_raises_the_death_of_a_worker_whose_copy_it_does_not_need(devices):
    device = devices(["cpu:40", "cpu:41"])
    total, victim = device.replicate(0), device.pids[1]
    device.synchronize()
    with controller.lock:  # so that the read learns of it, and not the housekeeper
        os.kill(victim, signal.SIGKILL)
        os.waitid(os.P_PID, victim, os.WEXITED | os.WNOWAIT)
        with pytest.raises(pdev.DeviceLostError, match="cpu:41"):
            int(total)
