"""The caller's handle on one worker process."""

from __future__ import annotations

import os
import signal
import sys
import time
import types
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from multiprocess import resource_tracker
from multiprocess.connection import Pipe
from multiprocess.context import SpawnProcess

from pdev_core.base.errors import DeviceLostError, Error
from pdev_core.model import names
from pdev_core.model.groups import Worker
from pdev_core.model.names import is_plugin
from pdev_core.runtime.caller.output import PipedOutput
from pdev_core.runtime.system import linux, machine
from pdev_core.runtime.system.channel import Channel
from pdev_core.runtime.worker import startup
from pdev_core.runtime.worker.cancellation import TICKET_BYTES


class _Process(SpawnProcess):  # type: ignore[misc]
    def join(self, timeout: float | None = None) -> None:
        """The pool ends and reaps workers. Joining them at exit would fail in a forked child."""


@contextmanager
def _launch_conditions(threads: int) -> Iterator[None]:
    """What a new process inherits: its settings, a held Ctrl-C, and no script to run again."""
    if machine.working_directory() is None:
        raise DeviceLostError(
            "the working directory has been deleted, and a worker cannot start without one. "
            "Change to another with os.chdir."
        )
    settings = dict.fromkeys(startup.THREAD_VARIABLES, threads)
    resource_tracker.ensure_running()  # now, since starting it resets the signal mask
    main = sys.modules["__main__"]
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        sys.modules["__main__"] = types.ModuleType("__main__")
        for name, value in settings.items():
            os.putenv(name, str(value))
        yield
    finally:
        sys.modules["__main__"] = main
        for name in settings:
            if name in os.environ:
                os.putenv(name, os.environ[name])
            else:
                os.unsetenv(name)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def exit_text(code: int) -> str:
    """How a process ended, from its exit code, which is negative for a signal."""
    if code >= 0:
        return f"ended with exit code {code}"
    name = next((s.name for s in signal.Signals if s == -code), f"signal {-code}")
    hint = " (which is also how Linux ends a process when memory runs out)"
    return f"was killed by {name}{hint if name == 'SIGKILL' else ''}"


class LocalWorker(Worker):
    outputs: tuple[PipedOutput, PipedOutput]
    is_on_this_machine = True

    def __init__(self, name: str, threads: int) -> None:
        super().__init__(name, threads)
        backend = names.device_types.starter(name) if is_plugin(name) else None
        connection, their_connection = Pipe()
        their_cancels, self._cancels = Pipe(duplex=False)
        their_lifeline, self._lifeline = Pipe(duplex=False)
        stdout, their_stdout = Pipe(duplex=False)
        stderr, their_stderr = Pipe(duplex=False)
        theirs = (their_connection, their_cancels, their_lifeline, their_stdout, their_stderr)
        self._process = _Process(target=startup.main, args=(theirs, backend), name=name)
        with _launch_conditions(threads):
            self._process.start()
        self.pid = self.address = self._process.pid
        for pipe in theirs:
            pipe.close()
        for pipe in (connection, self._cancels):
            os.set_blocking(pipe.fileno(), False)
        self.channel = Channel(connection)
        self.outputs = (PipedOutput(stdout, "stdout", name), PipedOutput(stderr, "stderr", name))

    def cancel(self, ticket: int) -> None:
        if self.fate is None:
            with suppress(OSError):
                os.write(self._cancels.fileno(), ticket.to_bytes(TICKET_BYTES, sys.byteorder))

    def state(self) -> str:
        return linux.process_state(self.pid)

    def has_exited(self) -> bool:
        return self.fate is not None or self._process.exitcode is not None

    def kill(self) -> None:
        if not self.has_exited():
            self._process.kill()

    def reap(self) -> None:
        """Collect a process that has ended or is ending, and record how."""
        for patience in (0.5, 10):
            deadline = time.monotonic() + patience
            while not self.has_exited() and time.monotonic() < deadline:
                time.sleep(0.0005)
            self.kill()
        code: Any = self._process.exitcode
        self.fate = "could not be ended" if code is None else exit_text(code)
        if not self.ready:
            self.fate += " before it had started (see its standard error)"
        for output in self.outputs:
            output.forward()
        self.close_pipes()
        if code is not None:
            self._process.close()

    def close_pipes(self) -> None:
        outputs = [output.pipe for output in self.outputs]
        for pipe in (self.channel.connection, self._cancels, self._lifeline, *outputs):
            pipe.close()

    def end_output(self) -> None:
        for output in self.outputs:
            if self.fate is None:
                output.forward()
            output.end_line()

    def lost_error(self) -> Error:
        return self.outputs[1].with_crash_report(
            DeviceLostError(
                f"{self.name} (pid {self.pid}) {self.fate}. Call device.restart() to replace it; "
                "replicated tensors are refilled from a survivor."
            )
        )
