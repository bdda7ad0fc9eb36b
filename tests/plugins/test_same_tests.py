"""A seeded sample of the ordinary tests on other types. `make test-device-types` runs them all."""

import re

import pytest

from helpers import ROOT, run_python

FILES = """
    test_ops.py test_nn.py test_collectives.py test_global_reductions.py gradients/test_rules.py
    gradients/test_collective_gradients.py tracing/test_function.py tracing/test_control.py
"""


@pytest.mark.parametrize(("types", "count"), [("strict", 4), ("cpu,strict", 2)])
def test_a_sample(types, count):
    options = ["--device-types", types, "--sample", count, "-p", "no:cacheprovider"]
    done = run_python("-m", "pytest", *options, *FILES.split(), cwd=ROOT / "tests")
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) >= 5 * count
