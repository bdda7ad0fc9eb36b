"""Where new tensors go, where ops run, and when values are copied."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import parallel_device as pdev
from helpers import arrays, check

MATRIX = np.array([[1.0, 2.0], [3.0, 4.0]])
VECTOR = np.array([1.0, 2.0])


def here():
    return pdev.zeros(1).device


def test_scopes_nest_and_are_reentrant(device, devices):
    other = devices(3)
    assert str(here()) == "host"
    with device as entered:
        assert entered is device
        with other:
            assert here() == other
            with device, pdev.on_device("cpu:1"):
                assert str(here()) == "cpu:1"
                with pdev.on_device("host"):
                    assert str(here()) == "host"
            assert here() == other
        assert here() == device
    assert str(here()) == "host"


def test_an_exception_leaves_the_scope(device):
    with pytest.raises(KeyError), device, pdev.on_device("cpu:1"):
        raise KeyError
    assert str(here()) == "host"


def test_a_scope_is_not_a_lifetime(device):
    with device:
        t = pdev.arange(3)
    check(device, t * 2, np.array([0, 2, 4]))


def test_a_scope_is_local_to_its_thread(device):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(device.__enter__).result()
        assert str(here()) == "host"
        with pdev.on_device("cpu:1"):
            assert pool.submit(here).result() == device
            pool.submit(device.__exit__, None, None, None).result()
            assert str(pool.submit(here).result()) == "host"
            assert str(here()) == "cpu:1"


def test_a_scope_is_local_to_its_task(device, devices):
    async def visit(scope):
        with scope:
            await asyncio.sleep(0)
            inside = here()
        return inside, str(here())

    async def visit_all():
        return await asyncio.gather(*map(visit, scopes))

    scopes = [device, devices(3), device]
    assert asyncio.run(visit_all()) == [(scope, "host") for scope in scopes]


def test_the_device_argument_overrides_the_scope(device):
    check(device, pdev.asarray(VECTOR, device=device), VECTOR)
    with device:
        check("cpu:1", pdev.asarray(VECTOR, device="cpu:1"), VECTOR)
        check("host", pdev.asarray(VECTOR, device="host"), VECTOR)


def test_where_an_op_runs(device, devices):
    host, first, second = (pdev.asarray(VECTOR, device=d) for d in ["host", "cpu:0", "cpu:1"])
    parallel = device.replicate(VECTOR)
    with pdev.on_device("cpu:2"):
        check(device, second + parallel, 2 * VECTOR)
        check("cpu:2", first + second, 2 * VECTOR)
    with devices(3) as other:
        check(device, parallel + host, 2 * VECTOR)
        check("cpu:1", host + second, 2 * VECTOR)
        check(other, host + host, 2 * VECTOR)
    check("cpu:1", second + first, 2 * VECTOR)
    check("host", host + VECTOR, 2 * VECTOR)


def test_a_product_across_two_plain_devices():
    a, b = pdev.asarray(MATRIX, device="cpu:0"), pdev.asarray(MATRIX, device="cpu:1")
    product = np.array([[7.0, 10.0], [15.0, 22.0]])
    with pdev.on_device("cpu:0", placement="explicit"):
        with pytest.raises(pdev.PlacementError, match="cpu:1"):
            a @ b
        check("cpu:0", a @ b.to_device("cpu:0"), product)
    with pdev.on_device("cpu:0", placement="warn"), pytest.warns(UserWarning):
        check("cpu:0", a @ b, product)
    check("cpu:0", a @ b, product)  # the options ended with their blocks


def test_on_device_takes_an_executor():
    t, index = pdev.arange(3, device="cpu:1"), pdev.asarray([7], device="cpu:1")
    with pdev.on_device("cpu:1", executor="sync"), pytest.raises(IndexError):
        t[index]


@pytest.mark.parametrize("source", [None, "host", "cpu:1", "cpu:3"])
def test_placement_policies(devices, source):
    outsider = VECTOR if source is None else pdev.asarray(VECTOR, device=source)
    device = devices(2)
    t, expected = device.pack([10.0, 20.0]), arrays([11.0, 12.0], [21.0, 22.0])
    check(device, t + outsider, expected)
    check(device, device.replicate(1.0) + outsider, VECTOR + 1)

    devices(2, placement="warn")
    with pytest.warns(UserWarning):
        check(device, t + outsider, expected)

    devices(2, placement="explicit")
    with pytest.raises(pdev.PlacementError):
        t + outsider
    check(device, t + device.replicate(outsider), expected)


@pytest.mark.parametrize("placement", ["warn", "explicit"])
def test_python_scalars_always_pass(devices, placement):
    device = devices(2, placement=placement)
    check(device, (device.pack([1, 2]) * 2 + 0.5) * True + 1j, [2.5 + 1j, 4.5 + 1j])


@pytest.mark.parametrize("components", [3, ["cpu:1", "cpu:0"], ["cpu:2", "cpu:3"]], ids=str)
def test_unequal_parallel_devices_never_mix(device, devices, components):
    t, u = device.replicate(VECTOR), devices(components).replicate(VECTOR)
    with pytest.raises(pdev.PlacementError):
        t + u
    with pytest.raises(pdev.PlacementError):
        t[...] = u
    check(device, t + u.to_device(device), 2 * VECTOR)


@pytest.mark.parametrize("size", [3, 300_000])
@pytest.mark.parametrize("target", ["host", "cpu:1", "cpu:3", 2])
@pytest.mark.parametrize("source", ["host", "cpu:0", 3])
def test_to_device_copies(devices, source, target, size):
    source, target = (devices(d) if isinstance(d, int) else d for d in (source, target))
    values = np.arange(size)
    t = pdev.asarray(values, device=source)
    copy = t.to_device(target)
    t += 1
    check(target, copy, values)
    copy *= 2
    check(source, t, values + 1)


def test_different_values_do_not_fit_on_one_device(device):
    with pytest.raises((pdev.DivergenceError, pdev.PlacementError)):
        device.shard(np.arange(4)).to_device("cpu:0")
