"""`pytest --device-types strict,cpu`: the ordinary tests, with `ParallelDevice(n)` on those types.

A test that needs a dtype or an op that the library lacks is skipped, but only for one of those
that docs/device-types.md lists.
"""

import contextlib
import functools
import inspect
import itertools
import re
import zlib

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st

import helpers
import parallel_device as pdev
from parallel_device import _device
from plugins.kinds import Strict


def pytest_configure(config):
    pdev.register_device_type("strict", Strict())
    types, parts = config.getoption("--device-types").split(","), _device._parts

    def on_other_types(components):
        if type(components) is int and 1 <= components <= 5:
            turns = zip(range(components), itertools.cycle(types))
            components = [f"gpu:0.{i}" if name == "gpu" else f"{name}:{i}" for i, name in turns]
        return parts(components)

    _device._parts = on_other_types
    settings.register_profile(
        "brief",
        settings(),
        max_examples=5 if config.getoption("--sample") else 25,
        phases=[Phase.explicit, Phase.generate],
    )
    settings.load_profile("brief")
    helpers.DTYPES.remove("float16")
    helpers.dtypes = st.sampled_from(helpers.DTYPES)


# These test NumPy's memory order or floating-point errors, or give `run` a function for NumPy.
ABOUT_CPU = """
    test_a_write_through_a_reshape_shows_or_raises
    test_a_replicated_tensor_is_loaded_once_for_all_devices
"""


@functools.cache
def is_about_cpu(test):
    return test.__name__ in ABOUT_CPU.split() or "cpu:" in inspect.getsource(test)


def pytest_collection_modifyitems(config, items):
    by_file = {}
    for item in [item for item in items if not is_about_cpu(item.function)]:
        by_file.setdefault(item.path, []).append(item)
    count, items[:] = config.getoption("--sample"), []
    for each in by_file.values():
        # By a hash of its name, so that a new test does not draw the whole sample anew.
        items += sorted(each, key=lambda x: zlib.crc32(x.name.encode()))[:count] if count else each


LACKED = re.compile(
    r"(array_api_strict|cupy), on [\w:.]+, lacks ("
    r"the dtype (float16|float128|complex256|[<|][US]\d+|StringDType|datetime64|timedelta64)"
    r"|the ufunc |frexp|bitwise_count|byteswap|a view of |\w+\.reduceat"
    r")"
)


def causes(error):
    """Hypothesis may raise a group."""
    inner = getattr(error, "exceptions", None)
    return [error] if inner is None else [cause for one in inner for cause in causes(one)]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except Exception as error:
        if all(LACKED.match(str(cause)) for cause in causes(error)):
            with contextlib.suppress(TypeError, NotImplementedError):  # or the next test gets them
                pdev.ParallelDevice(5).synchronize()
            pytest.skip(str(causes(error)[0]))
        raise
