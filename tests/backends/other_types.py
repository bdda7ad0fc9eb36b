"""`pytest --device-types strict,cpu`: the ordinary tests, on devices of those types."""

import collections
import itertools
import re
import zlib

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st

import helpers
import parallel_device as pdev
from backends.kinds import Strict
from backends.lacked import skipping_what_is_lacked
from parallel_device import _device


def pytest_configure(config):
    pdev.register_device_type("strict", Strict())
    types, parts = config.getoption("--device-types").split(","), _device._parts

    def on_other_types(components):
        if type(components) is int and 1 <= components <= 5:
            turns = zip(range(components), itertools.cycle(types))
            components = [f"{name}:{i}" for i, name in turns]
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


# These test NumPy's memory order, shared memory, plans or read-only arrays, make only cpu devices
# or none, or give `run` a function for NumPy's arrays.
ABOUT_CPU = """
    test_every_op_against_a_loop
    test_a_write_through_a_reshape_shows_or_raises
    test_a_replicated_tensor_is_loaded_once_for_all_devices
    test_an_order_that_follows_memory_is_numpys
    test_a_plan_takes_the_shortcut_that_an_op_declares
    test_each_pass_has_its_effect
    test_sums_and_products_write_into_buffers_and_slices_are_views
    test_an_instruction_keeps_its_ops_form_axes_and_attributes
    test_no_padded_copy_is_stored_for_a_later_update
    test_sixteen_devices
    test_a_kernel_cannot_change_its_input_or_return_several_arrays
    test_an_op_with_no_gradient_is_named_if_it_lies_on_the_path[run-
    test_no_gradient_passes_through_a_variable_that_run_may_have_written
"""


def is_about_cpu(item):
    return item.name.startswith(tuple(ABOUT_CPU.split()))


def turn_in_sample(item):
    """By a hash, so that a new case does not draw the whole sample anew. Cases for the host or
    a named cpu device come last."""
    return bool(re.search(r"\b(host|cpu:)", item.name)), zlib.crc32(item.name.encode())


def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if not is_about_cpu(item)]
    if count := config.getoption("--sample"):
        cases = collections.defaultdict(list)
        for item in sorted(items, key=turn_in_sample):
            cases[item.function].append(item)
        chosen = {item for each in cases.values() for item in each[:count]}
        items[:] = [item for item in items if item in chosen]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with skipping_what_is_lacked(pdev.ParallelDevice(5)):
        return (yield)
