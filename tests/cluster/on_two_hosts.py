"""The manual's lines on two hosts that share only files and a link: `make test-hosts`."""

import os
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from cluster_tools import environment_with, folder_on_path

import parallel_device as pdev
from helpers import ROOT
from pdev_core.fusion import machine

PACKAGES = {
    "unshare": "util-linux",
    "ip": "iproute2",
    "ssh": "openssh-client",
    "sshd": "openssh-server",
    "mpiexec.openmpi": "openmpi-bin libpmix-dev",
    "srun": "slurm-client",
    "slurmd": "slurmd",
    "slurmctld": "slurmctld",
}
UNSHARE = [
    "unshare",
    "--net",
    "--uts",
    "--mount",
    "--ipc",
    "--pid",
    "--fork",
    "--kill-child",
    "--mount-proc",
]
MANUAL = (ROOT / "docs/reference/clusters.md").read_text()


def smooth(u):
    u[1:-1] = 0.5 * (u[2:] + u[:-2]) + 0.125 * u[1:-1]
    return u


def work_on(cluster, hosts):
    device = pdev.ParallelDevice(cluster.devices, timeout=60)
    assert sorted(device.unpack(device.run(socket.gethostname))) == hosts
    x = np.random.default_rng(0).random((2001, 500))
    np.save("x.npy", x)
    u, step = pdev.read("x.npy", device=device), pdev.function(smooth)
    for _ in range(30):
        u, x = step(u), smooth(x)
    assert all(device.unpack(device.run(lambda: bool(machine.compiled))))
    pdev.write("u.npy", u)
    np.testing.assert_array_equal(np.load("u.npy"), x)
    np.testing.assert_array_equal(np.sort(u[:, 0]), np.sort(x[:, 0]))
    pdev.save("checkpoint", {"u": u})
    np.testing.assert_array_equal(pdev.load("checkpoint")["u"], x)
    return device


def launch(mpi):
    for hosts in (["node1", "node2"], ["node2:2", "node1:2"]):
        with pdev.launch(4, hosts) as cluster:
            work_on(cluster, ["node1", "node1", "node2", "node2"])
    with pdev.launch(2, ["node2"]) as cluster:
        work_on(cluster, ["node2", "node2"])


def cut_the_link(mpi):
    device = pdev.ParallelDevice(pdev.launch(2, ["node1", "node2"]).devices)
    assert int(pdev.all_reduce(device.pack([1, 2]))) == 3
    subprocess.run(["ip", "link", "set", "cable", "down"], check=True)
    started = time.monotonic()
    with pytest.raises(pdev.DeviceLostError, match="task:1/cpu:0"):
        device.synchronize()
    assert time.monotonic() - started < 10


def mpiexec(mpi):
    line = re.search(r"^mpiexec (.*)", MANUAL, re.MULTILINE)[1]
    options = re.search(r"also put `(.*?)`", MANUAL)[1] + " --allow-run-as-root"
    subprocess.Popen(f"mpiexec {options * (mpi == 'openmpi')} -host node1,node2 {line}", shell=True)
    with pdev.connect("cluster.json", wait=60) as cluster:
        work_on(cluster, ["node1", "node1", "node2", "node2"])


def slurm(mpi):
    script = re.search(r"#!/bin/bash\n#SBATCH.*?(?=```)", MANUAL, re.DOTALL)[0]
    protocol = "--mpi=pmix" if mpi == "openmpi" else "--mpi=pmi2"
    assert protocol in MANUAL
    Path("env").symlink_to(sys.prefix)
    batch = ["sbatch", "--nodes=2", "--ntasks-per-node=2"]
    without = script.replace("--mpi=pmi2", "")
    subprocess.run([*batch, "--wait", "--output=refused"], input=without, text=True)
    assert f"srun {protocol}" in Path("refused").read_text()
    subprocess.run(batch, input=script.replace("--mpi=pmi2", protocol), text=True, check=True)
    with pdev.connect("~/cluster.json", wait=60) as cluster:
        work_on(cluster, ["node1", "node1", "node2", "node2"])


@pytest.mark.parametrize("mpi", ["mpich", "openmpi"])
@pytest.mark.parametrize("case", ["launch", "cut_the_link", "mpiexec", "slurm"])
def test_on_two_hosts(tmp_path, mpi, case):
    missing = [package for program, package in PACKAGES.items() if not shutil.which(program)]
    if missing or os.geteuid():
        needs = " ".join(missing or PACKAGES.values())
        pytest.exit(f"make test-hosts needs root, and these packages of Debian's: {needs}", 1)
    programs = environment_with(mpi, tmp_path / "python") / "bin"
    code = f"import on_two_hosts; on_two_hosts.{case}({mpi!r})"
    script = Path(__file__).with_name("two_hosts.sh")
    done = subprocess.run(
        [*UNSHARE, script, tmp_path, programs / "python", "-c", code],
        env=folder_on_path() | {"PATH": f"{programs}:{os.environ['PATH']}"},
        stdin=subprocess.DEVNULL,
        timeout=45,
    )
    assert done.returncode == 0
