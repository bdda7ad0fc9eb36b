"""Ranks in two network namespaces of the test's own, joined by one link, with no shared memory."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from cluster_tools import MPIEXEC, check_demo, folder_on_path, wait_until

import parallel_device as pdev
from parallel_device._cluster import launcher

NEAR, FAR = "10.77.0.1", "10.77.0.2"
UNSHARE = ["unshare", "--user", "--map-root-user", "--net", "--uts"]
UNSHARE += ["--pid", "--mount-proc", "--kill-child"]  # so that no process outlives the test
NO_MPI = 77


def can_make_namespaces():
    if not all(map(shutil.which, ["unshare", "nsenter", "ip"])):
        return False
    trial = (
        "unshare --net true && nsenter --target 1 --net ip link add near type veth peer name far"
    )
    return subprocess.run([*UNSHARE, "sh", "-c", trial], capture_output=True).returncode == 0


def bytes_on_the_link():
    lines = Path("/proc/self/net/dev").read_text().splitlines()
    fields = next(line for line in lines if "near:" in line).split(":")[1].split()
    return int(fields[0]) + int(fields[8])


def lay_out(far_pid, folder):
    """Join this namespace to another, and have MPI's launcher enter that in place of SSH."""
    enter = f"nsenter --target {far_pid} --net"
    for command in [
        f"ip link add near type veth peer name far netns {far_pid}",
        f"ip address add {NEAR}/24 dev near",
        f"{enter} ip address add {FAR}/24 dev far",
        *[f"ip link set {name} up" for name in ("lo", "near")],
        *[f"{enter} ip link set {name} up" for name in ("lo", "far")],
    ]:
        subprocess.run(command.split(), check=True)
    # MPI passes over an interface that is not yet running, and then never finds its peers.
    shows = [command.split() for command in ("ip link show near", f"{enter} ip link show far")]
    wait_until(lambda: all(b"state UP" in subprocess.check_output(show) for show in shows))
    shell = Path(folder, "remote-shell")
    shell.write_text(f'#!/bin/sh\nshift\nexec {enter} sh -c "$*"\n')
    shell.chmod(0o755)
    os.environ.update(HYDRA_LAUNCHER="rsh", HYDRA_LAUNCHER_EXEC=str(shell), HYDRA_IFACE="near")
    os.environ.update(MPIR_CVAR_NOLOCAL="1", MPIR_CVAR_CH4_NETMOD="ofi", FI_PROVIDER="tcp")


def launch_across():
    """MPI itself now and then fails to start here. That is our fault only if it can without us."""
    launcher.START_SECONDS = 20
    for _ in range(2):
        try:
            return pdev.launch(3, hosts=[NEAR, FAR])
        except pdev.ClusterError as error:
            failure = error
    plain = [sys.executable, "-c", "from mpi4py import MPI; MPI.COMM_WORLD.allgather(0)"]
    try:
        subprocess.run(
            [MPIEXEC, "-host", f"{NEAR},{FAR}", "-n", "3", *plain], timeout=20, check=True
        )
    except subprocess.SubprocessError:
        os._exit(NO_MPI)
    raise failure


def use_mirrors(cluster):
    x = pdev.ones(10**6, device=cluster.devices[0])
    for least, most in [(8e6, 9e6), (0, 2e4)]:  # the second use copies no bytes
        before = bytes_on_the_link()
        with pdev.on_device(cluster.devices[1]):
            assert float(x.sum()) == 10**6
        assert least < bytes_on_the_link() - before < most


def train(cluster):
    check_demo(cluster.devices)


def pull_the_cable(cluster):
    device = pdev.ParallelDevice(cluster.devices)
    subprocess.run(["ip", "link", "set", "near", "down"], check=True)
    started = time.monotonic()
    with pytest.raises(pdev.DeviceLostError, match="task:1/cpu:0"):
        device.synchronize()
    assert time.monotonic() - started < 10


def across_the_link(folder, *steps):
    with subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE) as far:
        wait_until(
            lambda: os.readlink(f"/proc/{far.pid}/ns/net") != os.readlink("/proc/self/ns/net")
        )
        lay_out(far.pid, folder)
        cluster = launch_across()
        device = pdev.ParallelDevice(cluster.devices)
        spaces = device.unpack(device.run(os.readlink, "/proc/self/ns/net"))
        assert spaces[0] == spaces[2] != spaces[1]
        for step in steps:
            globals()[step](cluster)
        cluster.close()


@pytest.mark.parametrize(
    "steps",
    ["train use_mirrors", pytest.param("use_mirrors pull_the_cable", marks=pytest.mark.slow)],
)
def test_across_the_link(tmp_path, steps):
    if not can_make_namespaces():
        pytest.skip("network namespaces cannot be made here")
    code = "import sys, test_two_machines as test; test.across_the_link(*sys.argv[1:])"
    done = subprocess.run(
        [*UNSHARE, sys.executable, "-c", code, tmp_path, *steps.split()],
        env=folder_on_path(),
        capture_output=True,
        text=True,
        timeout=110,
    )
    if done.returncode == NO_MPI:
        pytest.skip("MPI alone does not start across namespaces here")
    assert done.returncode == 0, done.stderr[-3000:]
