"""Fixtures for every test. All workers are real processes."""

import pytest
from hypothesis import HealthCheck, settings

import parallel_device as pdev

pytest.register_assert_rewrite("helpers")

settings.register_profile(
    "repeatable",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=80,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("repeatable")


@pytest.fixture(scope="session", autouse=True)
def shared_workers():
    """Keep cpu:0 to cpu:4 running, so that most tests start no process.

    A test that ends, stops or weighs a worker names its own, from cpu:20 up.
    """
    held = [pdev.ParallelDevice(count) for count in range(5, 0, -1)]
    assert len(held[0].pids) == 5
    yield
    for device in held:
        device.close()


@pytest.fixture
def devices():
    """A factory with the arguments of ParallelDevice. What it makes is closed after the test."""
    made = []

    def make(components, **options):
        made.append(pdev.ParallelDevice(components, **options))
        return made[-1]

    yield make
    for device in reversed(made):
        device.close()


@pytest.fixture
def device(devices):
    """A new device object on cpu:0 and cpu:1, with the default options."""
    return devices(2)
