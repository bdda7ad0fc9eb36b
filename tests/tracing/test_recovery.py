"""Ctrl-C and lost workers, in and between traced calls."""

import threading

import numpy as np
import psutil
import pytest

import parallel_device as pdev
from helpers import check
from runtime.fault_tools import interrupt, kill


def counting_loop(device, together):
    """A function that adds to a variable until its argument, which may be infinite."""
    count, one = pdev.Variable(device.replicate(0.0)), device.pack([0.5, 0.5])

    def body(state):
        count.assign_add(pdev.all_reduce(one) if together else 1)
        return state + 1

    def loop(end):
        return pdev.while_loop(lambda state: state < end, body, device.replicate(0.0))

    return pdev.function(loop), count


@pytest.mark.parametrize("together", [False, True])
def test_ctrl_c_cancels_a_loop_and_its_writes(device, together):
    loop, count = counting_loop(device, together)
    loop(2.0)
    for _ in range(2):
        interrupt(lambda: loop(np.inf), 0.1)
        check(device, count, np.float64(2))
    assert (float(loop(3.0)), float(count)) == (3, 5)


def test_a_function_goes_on_after_a_restart(devices):
    device = devices(["cpu:26", "cpu:27"])
    loop, count = counting_loop(device, False)
    w, table = pdev.Variable(device.replicate(np.zeros(9000))), np.arange(9000.0)
    step = pdev.function(lambda x: w.assign_add(pdev.all_reduce(x * table)).sum())
    step(device.pack([1.0, 2.0]))
    loop(2.0)

    kill(device, 1)  # between calls
    with pytest.raises(pdev.DeviceLostError, match="cpu:27"):
        float(step(device.pack([1.0, 2.0])))
    device.restart()
    assert float(step(device.pack([1.0, 2.0]))) == 6 * table.sum()
    check(device, w, 6 * table)

    assert float(loop(1.0)) == 1
    threading.Timer(0.1, psutil.Process(device.pids[0]).kill).start()  # during one
    with pytest.raises(pdev.DeviceLostError, match="cpu:26"):
        loop(np.inf)
    device.restart()
    check(device, count, np.float64(3))
    assert (float(loop(2.0)), float(count)) == (2, 5)
    step(device.pack([1.0, 0.0]))
    check(device, w, 7 * table)
