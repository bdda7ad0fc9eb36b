"""The processes of one implementation, as the harness sees them."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Self

import psutil

from benchmarks.workloads import DEVICES

TIMEOUT = 600
ONE_PROCESS_PER_DEVICE = {"mpi4py", "torch", "numpy", "limit"}

# The first two make OpenBLAS pick slower kernels. Without the third, the warm-up leaves bytecode
# for a library that runs from its checkout, as pip does for the peers when it installs them.
UNSET = {"OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE"}


class Failure(Exception):
    """An implementation raised, died, hung or gave a wrong answer."""


class Team:
    """Starts at its first call, and again after a failure, which may leave ranks out of step."""

    def __init__(self, implementation: str, devices: int = DEVICES) -> None:
        self.implementation, self.devices = implementation, devices
        self._launched: list[psutil.Popen] = []
        self._connections: list[Connection] = []
        self._resources = contextlib.ExitStack()

    def call(self, function: Callable[..., Any], *arguments: object) -> list[Any]:
        """Has every process call `function`, and returns their results."""
        try:
            if not self._launched:
                self._start()
            for connection in self._connections:
                connection.send((function, arguments))
            return self._replies()
        except (Failure, OSError, EOFError) as error:
            reason = str(error) if isinstance(error, Failure) else f"lost a process: {error!r}"
            output = self._log.read_text(errors="replace")[-2000:]
            self.close()
            raise Failure(f"{output}{reason}".strip()) from None

    def processes(self) -> list[psutil.Process]:
        found = []
        for process in self._launched:
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [process, *process.children(recursive=True)]
        return found

    def close(self) -> None:
        processes = self.processes()
        for connection in self._connections:
            connection.close()
        psutil.wait_procs(self._launched, timeout=3)
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._launched, self._connections = [], []
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self) -> None:
        scratch = Path(self._resources.enter_context(tempfile.TemporaryDirectory()))
        self._log = scratch / "log"
        address = str(scratch / "socket")
        size = self.devices if self.implementation in ONE_PROCESS_PER_DEVICE else 1

        environment = {key: value for key, value in os.environ.items() if key not in UNSET}
        environment |= {"BENCH_SCRATCH": str(scratch), "BENCH_DEVICES": str(self.devices)}
        if self.implementation in ONE_PROCESS_PER_DEVICE:
            environment |= {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
        commands = [[sys.executable, "-m", "benchmarks.runner", address]] * size
        if self.implementation == "mpi4py":
            mpiexec = str(Path(sys.executable).with_name("mpiexec"))
            commands = [[mpiexec, "-n", str(size), *commands[0]]]

        with socket.socket(socket.AF_UNIX) as listener, self._log.open("w") as log:
            listener.bind(address)
            listener.listen(size)
            listener.settimeout(30)
            for rank, command in enumerate(commands):
                process = psutil.Popen(
                    command,
                    env=environment | {"BENCH_RANK": str(rank)},
                    cwd=Path(__file__).parent.parent,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )
                self._launched.append(process)
            self._connections = [Connection(listener.accept()[0].detach()) for _ in range(size)]

    def _replies(self) -> list[Any]:
        # Take them as they come: one rank's error may leave the others waiting for it.
        replies = []
        waiting = list(self._connections)
        while waiting:
            ready = wait(waiting, TIMEOUT)
            if not ready:
                raise Failure(f"no reply in {TIMEOUT} s")
            succeeded, reply = waiting.pop(waiting.index(ready[0])).recv()
            if not succeeded:
                raise Failure(reply)
            replies.append(reply)
        return replies
