"""However far a worker falls behind, the caller holds only a little for it."""

import time

import numpy as np
import pytest
from fault_tools import private_names, stopped


@pytest.fixture
def device(devices):
    return devices(private_names(1), timeout=0.5)


def calls_until_held_back(device, call, most):
    device.synchronize()
    with stopped(device, 0):
        for calls in range(most):
            try:
                call()
            except TimeoutError:
                return calls
    return most


def test_a_steady_caller_is_held_back(device):
    x = device.replicate(np.ones(10**6, bool))

    def sum_and_think():  # so slowly that no batch fills before it is sent
        x.sum()
        until = time.perf_counter() + 0.001
        while time.perf_counter() < until:
            pass

    # Each is estimated at 2 ms, and the queue holds little over a second.
    assert 100 < calls_until_held_back(device, sum_and_think, 2_000) < 700


def test_small_ops_do_not_pile_up_in_the_caller(device):
    x = device.replicate(1.0)
    assert 1_000 < calls_until_held_back(device, lambda: x + 1, 50_000) < 25_000


def test_small_uploads_do_not_pile_up_in_the_caller(device):
    values = np.ones(32_000, np.uint8)
    assert calls_until_held_back(device, lambda: device.replicate(values), 2_000) < 400
