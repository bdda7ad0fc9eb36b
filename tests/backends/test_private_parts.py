"""A NumPy that lacks a private name costs one feature, and gives the same answers."""

import os
import subprocess
import sys

import pytest

from helpers import ROOT

PROGRAM = """
import numpy as np, parallel_device as pdev
from backends.kinds import Strict
x = np.arange(600_000.0)
step = lambda u: np.clip(u * 0.5 + 1, 3, 1e4) * u.sum(initial=0) / 1e11
with pdev.ParallelDevice(2) as device:
    u, traced = device.distribute(x), pdev.function(step)
    for _ in range(30):
        np.testing.assert_array_equal(traced(u), step(x))
pdev.register_device_type("strict", Strict())
with pdev.on_device("strict:0"):
    np.testing.assert_array_equal(pdev.asarray(x) + 1, x + 1)
    np.testing.assert_array_equal(np.linspace(pdev.asarray(0.0), 1, 5), np.linspace(0, 1, 5))
"""


@pytest.mark.parametrize(
    ("name", "message"),
    [("_array_converter", "linspace"), ("_UFUNC_API", "_UFUNC_API, so fewer ops are compiled")],
)
def test_without(tmp_path, name, message):
    removal = f"import numpy.fft; del numpy._core._multiarray_umath.{name}"
    (tmp_path / "sitecustomize.py").write_text(removal)
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{ROOT}/tests"}
    command = [sys.executable, "-c", PROGRAM]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert message in done.stderr
