"""Every op and collective on `array_api_strict`, with its gradient.

The judge is NumPy, on which `tests/autodiff` checks the same cases against finite differences.
"""

import itertools

import numpy as np
import pytest

import parallel_device as pdev
from autodiff import rule_cases
from backends.kinds import Strict
from backends.lacked import skipping_what_is_lacked
from collectives import test_collective_gradients
from helpers import parts_of


@pytest.fixture(scope="module")
def three():
    pdev.register_device_type("strict", Strict())
    device = pdev.ParallelDevice(["strict:0", "strict:1", "strict:2"])
    yield device
    device.close()


@pytest.fixture(scope="module")
def strict(three):
    device = pdev.ParallelDevice(["strict:0"])
    yield device
    device.close()


def values_and_gradients(function, arguments):
    with pdev.GradientTape() as tape:
        tape.watch(arguments)
        results = function(*arguments)
    results = list(results) if isinstance(results, tuple | list) else [results]
    inexact = [r for r in results if r.dtype.kind in "fc"]
    weights = [np.cos(r / 8) for r in inexact]
    return results + tape.gradient(inexact, arguments, weights, unconnected="zero")


@pytest.mark.parametrize("case", rule_cases.CASES, ids=lambda case: case.name)
def test_an_op(strict, case):
    arrays = case.arguments()
    expected = values_and_gradients(case.function, list(map(pdev.asarray, arrays)))
    with skipping_what_is_lacked(strict):
        found = strict.gather(
            values_and_gradients(case.function, list(map(strict.replicate, arrays)))
        )
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, np.asarray(theirs), 1e-9, 1e-12, strict=True)


@pytest.mark.parametrize(("collective", "shapes"), test_collective_gradients.CASES)
def test_a_collective(three, devices, collective, shapes):
    found, expected = (
        [
            device.unpack(t)
            for t in values_and_gradients(collective, [device.pack(parts_of(shapes))])
        ]
        for device in (three, devices(3))
    )
    for ours, theirs in zip(itertools.chain(*found), itertools.chain(*expected), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-9, 1e-12, strict=True)
