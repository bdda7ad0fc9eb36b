"""Every case of the op table on `array_api_strict`. The judge is NumPy on the host, whose values
and gradients `gradients/test_rules.py` checks against finite differences."""

import numpy as np
import pytest

import parallel_device as pdev
from gradients.rule_cases import CASES
from plugins.kinds import Strict
from plugins.lacked import skipping_what_is_lacked


@pytest.fixture(scope="module")
def strict():
    pdev.register_device_type("strict", Strict())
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


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_values_and_gradients_are_the_hosts(strict, case):
    arrays = case.arguments()
    expected = values_and_gradients(case.function, list(map(pdev.asarray, arrays)))
    with skipping_what_is_lacked(strict):
        found = strict.gather(
            values_and_gradients(case.function, list(map(strict.replicate, arrays)))
        )
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, np.asarray(theirs), 1e-9, 1e-12, strict=True)
