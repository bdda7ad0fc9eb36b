"""Setting a process up as a worker, which ends with its caller."""

import ctypes
import faulthandler
import os
import select
import signal
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pdev_core.runtime.system import linux
from pdev_core.runtime.worker import cancellation, here
from pdev_core.runtime.worker.loop import Loop

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")

# Keep freed buffers for the next op: fresh pages cost more than most arithmetic on them.
# Larger ones are mapped one by one, since holes among them would waste too much. An older glibc
# refuses a threshold over 32 MiB, and keeps the first.
_MMAP_THRESHOLD, _TRIM_THRESHOLD = -3, -1
_MALLOC_SETTINGS = [
    (_MMAP_THRESHOLD, 32 << 20),
    (_MMAP_THRESHOLD, 256 << 20),
    (_TRIM_THRESHOLD, 1 << 30),
]


def set_threads(threads: int) -> None:
    import threadpoolctl  # rarely needed, and slow to import

    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(threads)))  # for libraries loaded later
    threadpoolctl.threadpool_limits(threads)


def _detach(lifeline: Any, stdout: Any, stderr: Any) -> None:
    # A terminal and Jupyter send Ctrl-C to the caller's whole process group. A new session would
    # also do, but Linux schedules sessions apart, and sched_yield would never reach a peer.
    with suppress(PermissionError):  # a cluster's launcher has given it a session already
        os.setpgid(0, 0)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    # The kernel ends us and our children when the caller's end closes, even if we hold the GIL.
    linux.signal_on_input(lifeline.fileno(), -os.getpid(), signal.SIGKILL)
    poller = select.poll()
    poller.register(lifeline, select.POLLIN)
    if poller.poll(0):
        os._exit(0)
    for pipe, fd in ((stdout, 1), (stderr, 2)):
        os.dup2(pipe.fileno(), fd)
        pipe.close()
    sys.stdout, sys.stderr = (
        open(fd, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)  # noqa: SIM115
        for fd in (1, 2)
    )
    faulthandler.enable(all_threads=False)


def serve(pipes: Any, address: int, after_caller: Callable[[], object] = bool) -> None:
    """Run commands until they end. A cluster's worker has sockets for `pipes`."""
    connection, cancels, lifeline, stdout, stderr = pipes
    here.address = address
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):  # only glibc has it
        for setting in _MALLOC_SETTINGS:
            mallopt(*setting)
    _detach(lifeline, stdout, stderr)
    for pipe in (connection, cancels, lifeline):
        os.set_inheritable(pipe.fileno(), False)
    cancellation.listen(cancels.fileno())
    loop = Loop(connection, after_caller)
    warnings.simplefilter("always")  # the caller's filters decide
    warnings.showwarning = loop.show_warning  # type: ignore[assignment]
    with suppress(EOFError):
        loop.run()


def main(pipes: Any, start_backend: Callable[[], here.Backend] | None) -> None:
    signal.signal(signal.SIGINT, lambda *_: None)
    here.plugin = start_backend and start_backend()
    serve(pipes, os.getpid())
    os._exit(0)
