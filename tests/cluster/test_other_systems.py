"""A caller on macOS or Windows, as far as Linux can show it."""

import subprocess
import sys

import pytest
from cluster_tools import Server, folder_on_path

PROGRAM = """
import sys, numpy as np, pytest, without_linux
system, file, folder = sys.argv[1:]
without_linux.pretend(system)
import parallel_device as pdev

x = np.arange(600_000.0).reshape(-1, 3)
gradient = pdev.grad(lambda w: (w * w).sum())
np.testing.assert_array_equal(pdev.function(gradient)(pdev.asarray(x)), 2 * x)
for step in range(2):
    pdev.save(f"{folder}/host", {"x": pdev.asarray(x + step)})
    np.testing.assert_array_equal(pdev.load(f"{folder}/host")["x"], x + step)
for start in (pdev.ParallelDevice, lambda: pdev.ones(2, device="cpu:0"), lambda: pdev.launch(2)):
    with pytest.raises(pdev.Error, match="workers run only on Linux.*pdev.connect"):
        start()

np.save(f"{folder}/x.npy", x)
with pdev.connect(file, wait=30) as cluster:
    device = pdev.ParallelDevice(cluster.devices, timeout=60)
    whole = device.distribute(np.load(f"{folder}/x.npy", mmap_mode="r"))
    np.testing.assert_array_equal(whole[1:] - whole[:-1], x[1:] - x[:-1])
    np.testing.assert_array_equal(pdev.function(gradient)(whole), 2 * x)
    assert device.unpack(device.run(lambda: (__import__("time").sleep(0.3), 7)[1])) == [7, 7]
    pdev.save(f"{folder}/far", {"x": whole})
    np.testing.assert_array_equal(pdev.load(f"{folder}/far", device=device)["x"], x)
    assert "ready" in device._repr_html_()
"""


@pytest.mark.parametrize("system", ["macos", "windows"])
def test_all_but_local_workers_work(tmp_path, system):
    with Server(tmp_path, 2) as server:
        command = [sys.executable, "-c", PROGRAM, system, server.file, tmp_path]
        done = subprocess.run(command, env=folder_on_path(), capture_output=True, text=True)
    assert (done.returncode, done.stderr[-3000:]) == (0, "")
