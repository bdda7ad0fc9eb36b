"""Fixtures for every test. All workers are real processes."""

import os
import signal
import tempfile

import pytest
from hypothesis import HealthCheck, settings

import parallel_device as pdev
from parallel_device import _device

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


def pytest_addoption(parser):
    parser.addoption(
        "--cluster", action="store_true", help="give ParallelDevice(n) the ranks of a cluster"
    )
    parser.addoption(
        "--device-types", help="give ParallelDevice(n) these types in turn, such as strict,cpu"
    )
    parser.addoption("--sample", type=int, help="with --device-types: only so many cases of a test")
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_configure(config):
    import helpers  # only now are its assertions rewritten

    # A shell makes its background jobs ignore SIGINT, and their children inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Workers compile into a folder of the run's own.
    cache = tempfile.TemporaryDirectory()
    os.environ["XDG_CACHE_HOME"] = cache.name
    config.add_cleanup(cache.cleanup)
    helpers.traces_everything = config.getoption("--slow")
    if config.getoption("--device-types"):
        config.pluginmanager.import_plugin("backends.other_types")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="slow: pass --slow"))


@pytest.fixture(scope="session")
def counts_name_ranks():
    parts = _device._parts
    with pdev.launch(5) as cluster, pytest.MonkeyPatch.context() as patch:

        def on_cluster(components):
            is_count = type(components) is int and 1 <= components <= len(cluster.devices)
            return parts(cluster.devices[:components] if is_count else components)

        patch.setattr(_device, "_parts", on_cluster)
        yield


@pytest.fixture(scope="session", autouse=True)
def shared_workers(request):
    """Keep cpu:0 to cpu:4 running, or five ranks, so that most tests start no process.

    A test that ends, stops or weighs a worker names its own, from cpu:20 up.
    """
    if request.config.getoption("--cluster"):
        request.getfixturevalue("counts_name_ranks")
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


@pytest.fixture(params=["eager", "traced"])
def staged(request):
    """A decorator for the function under test, which computes gradients from its arguments."""
    return pdev.function if request.param == "traced" else lambda fn: fn
