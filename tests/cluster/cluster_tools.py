"""Servers that the tests start themselves, and a relay that can cut their connection."""

import contextlib
import json
import os
import runpy
import select
import shutil
import socket
import subprocess
import sys
import sysconfig
import threading
import time
import venv
from pathlib import Path

import numpy as np
import psutil

from helpers import ROOT

MPIEXEC = str(Path(sys.executable).with_name("mpiexec"))


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.01)


class Server:
    """`mpiexec ... serve`, as a user starts it. `python` replaces `-m parallel_device`."""

    def __init__(self, folder, count, *options, python=("-m", "parallel_device")):
        self.file, self.log = folder / "cluster.json", folder / "server.log"
        serve = [sys.executable, *python, "serve", "--connection-file", str(self.file), *options]
        with self.log.open("w") as log:
            self.job = subprocess.Popen(
                [MPIEXEC, "-n", str(count), *serve],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=folder,
            )

    def contact(self):
        wait_until(self.file.exists)
        return json.loads(self.file.read_text())

    def address(self):
        return self.contact()["host"], self.contact()["port"]

    def processes(self):
        return psutil.Process(self.job.pid).children(recursive=True)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.job.terminate()
        self.job.wait(20)


class Relay:
    """Stands where an SSH tunnel would, for one connection. `file` leads through it."""

    def __init__(self, server, folder):
        self.carried = bytearray()
        self.frozen = False  # it then passes nothing on, and closes nothing
        self._closed = False
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.settimeout(20)
        self.file = folder / "relayed.json"
        port = self._listener.getsockname()[1]
        self.file.write_text(json.dumps(server.contact() | {"port": port}))
        self._thread = threading.Thread(target=self._pass_on, args=[server.address()])
        self._thread.start()

    def _pass_on(self, address):
        with (
            self._listener,
            self._listener.accept()[0] as near,
            socket.create_connection(address) as far,
            contextlib.suppress(OSError),
        ):
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while not self._closed:
                for end in select.select([] if self.frozen else [near, far], [], [], 0.02)[0]:
                    if not (data := end.recv(1 << 16)):
                        return
                    self.carried += data
                    (far if end is near else near).sendall(data)

    def cut(self):
        self._closed = True
        self._thread.join()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.cut()


def check_demo(names):
    """The demo's classifier learns on these devices, with the bits of as many local workers."""
    from sklearn.datasets import load_digits  # slow to import

    demo = runpy.run_path(str(ROOT / "examples" / "by_hand.py"))
    images, labels = load_digits(return_X_y=True)
    data = images / 16, labels
    weights = demo["train_parallel"](*data, names)
    np.testing.assert_array_equal(weights, demo["train_parallel"](*data, len(names)))
    assert demo["accuracy"](weights, *data) > 0.94


def folder_on_path():
    """An environment in which a new interpreter can import the tests' modules."""
    tests = Path(__file__).parent.parent
    folders = [tests, tests / "cluster", tests / "runtime"]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}


OPEN_MPI = shutil.which("mpiexec.openmpi")


def environment_with(mpi, folder):
    """A Python environment with this one's packages, and with "mpich" or Debian's "openmpi"."""
    if mpi == "mpich":
        return Path(sys.prefix)
    venv.create(folder, symlinks=True)
    packages = sysconfig.get_path("purelib")
    own = Path(folder, Path(packages).relative_to(sys.prefix))
    (own / "packages.pth").write_text(f"import site; site.addsitedir({packages!r})")
    Path(folder, "bin/mpiexec").write_text(f'#!/bin/sh\nexec {OPEN_MPI} "$@"\n')
    Path(folder, "bin/mpiexec").chmod(0o755)
    return Path(folder)
