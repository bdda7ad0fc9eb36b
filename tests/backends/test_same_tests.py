"""The ordinary tests of ops and collectives on other types, each with one of its cases.

`test_every_rule.py` has every op and collective, and `make test-device-types` runs every case.
"""

import re

import pytest

from helpers import ROOT, run_python

# Each group has a run of its own, so that a slow machine stays within a run's time limit.
LEAST_PASSED = {
    "ops/test_ops.py ops/test_nn.py numpy_api/test_indexing.py collectives": 100,
    "tracing/test_function.py tracing/test_control.py tracing/test_scan.py": 75,
    "tracing/test_vmap.py": 25,
}


@pytest.mark.parametrize("files", LEAST_PASSED)
def test_a_sample(files):
    """A device of one or two is all strict, and a larger one is a mix."""
    options = ["--device-types", "strict,strict,cpu", "--sample", 1, "-p", "no:cacheprovider"]
    done = run_python("-m", "pytest", *options, *files.split(), cwd=ROOT / "tests")
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) >= LEAST_PASSED[files]
