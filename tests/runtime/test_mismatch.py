"""Devices that make different calls get an error that lists the calls, and never a hang."""

import time

import numpy as np
import pytest
from fault_tools import MISMATCHES, listed, named_devices, run_mismatch, survives, within

import parallel_device as pdev


@pytest.mark.parametrize(("count", "odd_device"), [(2, 0), (2, 1), (4, 2)])
@pytest.mark.parametrize("name", MISMATCHES)
def test_a_mismatch_lists_the_calls(devices, name, count, odd_device):
    device = devices(count)
    with survives(device), within(10), pytest.raises(pdev.CollectiveError) as caught:
        run_mismatch(device, name, odd_device)
    message = str(caught.value)
    _, words = MISMATCHES[name]
    involved = {odd_device, (odd_device + 1) % count} if "never" in name else range(count)
    assert named_devices(message) >= {device.components[index] for index in involved}
    assert [word for word in words if word not in message] == []


def test_a_message_with_another_tag_does_not_end_a_wait(device):
    def exchange():
        other = 1 - pdev.device_id()
        pdev.send(1.0, other, tag=1)
        return pdev.recv(other, tag=2)

    with survives(device), within(10), pytest.raises(pdev.CollectiveError, match="recv"):
        device.run(exchange)


def test_a_message_that_was_never_received_does_not_reach_the_next_run(device):
    with pytest.raises(pdev.CollectiveError):
        device.run(lambda: pdev.send(-1, 1 - pdev.device_id()))

    def exchange():
        pdev.send(pdev.device_id(), 1 - pdev.device_id())
        return pdev.recv(1 - pdev.device_id())

    assert listed(device, device.run(exchange)) == [1, 0]


def test_a_circle_of_waits_is_found_while_other_devices_return(devices):
    device = devices(4)
    with survives(device), within(10), pytest.raises(pdev.CollectiveError) as caught:
        device.run(lambda: pdev.recv(1 - pdev.device_id()) if pdev.device_id() < 2 else None)
    assert named_devices(caught.value) >= set(device.components[:2])


def test_a_chain_of_waits_on_a_slow_device_is_no_mismatch(devices):
    def relay():
        index = pdev.device_id()
        if index == 0:
            time.sleep(1.5)
        value = pdev.recv(index - 1) + 1 if index in (1, 2) else 1
        if index < 2:
            pdev.send(value, index + 1)
        return pdev.all_reduce(value)

    device = devices(4)
    assert listed(device, device.run(relay)) == [1 + 2 + 3 + 1] * 4


def test_shapes_that_depend_on_data_are_compared_on_the_devices(device):
    values = device.pack([[1.0, 2.0, -3.0], [1.0, -2.0, -3.0]])
    with survives(device), within(10), pytest.raises(pdev.CollectiveError) as caught:
        np.asarray(pdev.all_reduce(values[values > 0]))
    assert named_devices(caught.value) == set(device.components)
