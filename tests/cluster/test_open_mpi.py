"""`launch` on Open MPI, whose defaults differ from MPICH's."""

import subprocess

import pytest
from cluster_tools import OPEN_MPI, environment_with

PROGRAM = """
import os, signal, numpy as np, pytest, parallel_device as pdev

def facts():
    from mpi4py import MPI
    return MPI.get_vendor()[0], os.sched_getaffinity(0), os.environ.get("GIVEN")

cores = os.sched_getaffinity(0)
with pdev.launch(3, options="-x GIVEN='a b'") as cluster:
    device = pdev.ParallelDevice(cluster.devices)
    assert device.unpack(device.run(facts)) == [("Open MPI", cores, "a b")] * 3
    x = np.arange(1000.0)
    np.testing.assert_array_equal(np.diff(device.distribute(x) ** 2), np.diff(x**2))
    os.kill(device.pids[1], signal.SIGKILL)
    with pytest.raises(pdev.DeviceLostError, match="task:1.*SIGKILL.*memory runs out"):
        device.synchronize()
with pdev.launch(1, options=["--bind-to", "hwthread"]) as cluster:
    device = pdev.ParallelDevice(cluster.devices)
    assert len(device.unpack(device.run(facts))[0][1]) == 1
with pytest.raises(pdev.ClusterError, match="(?s)It said.*no-such-option") as caught:
    pdev.launch(1, options=["--no-such-option"])
assert "password" not in str(caught.value)
"""


@pytest.mark.skipif(not OPEN_MPI, reason="install Debian's openmpi-bin")
def test_ranks_start_unbound_take_options_and_say_how_they_died(tmp_path):
    python = environment_with("openmpi", tmp_path) / "bin/python"
    done = subprocess.run([python, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
