"""A large result of a collective lies in device 0's memory, and must outlive that worker."""

import numpy as np
from fault_tools import kill, private_names

import parallel_device as pdev

WHOLE = np.arange(100_000.0)


def test_a_large_result_is_usable_after_its_owner_is_replaced(devices):
    device = devices(private_names(2), timeout=10)
    total = pdev.all_reduce(device.pack([WHOLE - 1, np.ones_like(WHOLE)]))
    device.synchronize()
    kill(device, 0)
    device.restart()
    np.testing.assert_array_equal(device.unpack(pdev.per_device(total)), [WHOLE, WHOLE])
    np.testing.assert_array_equal(np.asarray(pdev.all_reduce(pdev.per_device(total))), 2 * WHOLE)


def test_a_component_of_a_large_result_outlives_the_other_workers(devices):
    device = devices(private_names(2))
    part = pdev.all_reduce(device.pack([WHOLE - 1, np.ones_like(WHOLE)])).components[1]
    device.close()
    np.testing.assert_array_equal(np.asarray(part), WHOLE)
