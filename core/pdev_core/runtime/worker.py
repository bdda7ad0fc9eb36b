"""A worker process: it runs the caller's commands, in order, until the caller goes."""

import ctypes
import faulthandler
import os
import pickle
import select
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pdev_core.runtime import cancellation, here, observing
from pdev_core.runtime.channel import Channel, framed
from pdev_core.runtime.hatch import PATIENCE, Hatch
from pdev_core.runtime.heap import TRIM_SECONDS, Block, heap
from pdev_core.runtime.member import REQUEST, Member
from pdev_core.runtime.shipping import ship

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
SPIN_SECONDS = 500e-6  # waking a sleeping core costs more than most ops

# Keep freed buffers for the next op: fresh pages cost more than most arithmetic on them.
_MALLOC_SETTINGS = {-3: 32 << 20, -1: 256 << 20}  # M_MMAP_THRESHOLD and M_TRIM_THRESHOLD

_members = here.members


def join_group(names: tuple[str, ...], addresses: tuple[int, ...]) -> None:
    member = here.current_member()
    member.rank, member.names, member.addresses = addresses.index(here.address), names, addresses
    member.link = None


def value_in_group(number: int, id: int) -> Any:
    return (_members.get(number) or here.current_member()).values[id]


def leave_group(number: int) -> None:
    del _members[number]


def check_plugin() -> None:
    here.plugin.check()


def finish_work() -> None:
    """A GPU has a queue of its own. The pings that pace the caller do not wait for it."""
    if here.plugin:
        here.plugin.synchronize()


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
    cancellation.signal_on_input(lifeline.fileno(), -os.getpid(), signal.SIGKILL)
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


class _Loop:
    def __init__(
        self, connection: Any, hatch: Hatch | None, after_caller: Callable[[], object]
    ) -> None:
        self._hatch = hatch
        self._reply_hatch: Hatch | None = None  # while a reply would be the batch's first message
        self._after_caller = after_caller
        self._channel = Channel(connection)
        self._poller = select.poll()
        self._poller.register(self._channel.fd, select.POLLIN)
        self._sending = threading.Lock()
        self._warned: set[tuple[Any, ...]] = set()
        self._trim_malloc = getattr(ctypes.CDLL(None), "malloc_trim", None)

    def send(self, message: tuple[Any, ...]) -> None:
        pickled = pickle.dumps(message)
        hatch, self._reply_hatch = self._reply_hatch, None
        if message[0] == "reply":
            self._warned.clear()
            if hatch is not None and hatch.put(pickled):
                return
        with self._sending:  # a user's threads may warn
            self._channel.send(framed(pickled))

    def show_warning(self, message: Any, category: type, filename: str, line: int, *_: Any) -> None:
        if not here.command or Block.forked:
            return
        # An op's warning belongs to the line that called it; a user's function has its own lines.
        if pickle.loads(here.command[1])[1] != REQUEST or "numpy" in filename.split(os.sep):
            filename, line = here.command[4]
        key = (str(message), category, filename, line)
        if key not in self._warned and len(self._warned) < 1000:
            self._warned.add(key)
            self.send(("warning", (str(message), ship(category), filename, line)))

    def _wait(self) -> None:
        poll = self._poller.poll
        deadline = time.monotonic() + SPIN_SECONDS
        while not poll(0):
            if self._serve_hatch():
                deadline = time.monotonic() + SPIN_SECONDS
            os.sched_yield()
            if time.monotonic() > deadline:
                heap.trim()
                busy = True
                while not poll(TRIM_SECONDS * 1000):
                    heap.trim()
                    observing.hand_in(self.send)  # so that little is lost with this worker
                    if busy and self._trim_malloc is not None:
                        self._trim_malloc(0)
                    busy = False
                return

    def run(self) -> None:
        self.send(("ready",))
        while True:
            self._wait()
            messages = self._channel.receive()
            self._serve_hatch()  # the caller may have used it just as we went to sleep
            for message in messages:
                if message:
                    self._execute(*pickle.loads(message))
                else:
                    self._forget_caller()
            heap.trim()

    def _serve_hatch(self) -> bool:
        """Run the batch that is there, if any, and those that follow it at once."""
        hatch = self._hatch
        if hatch is None or (batch := hatch.take()) is None:
            return False
        while batch is not None:
            self._reply_hatch = hatch
            self._execute(*batch)
            batch = hatch.take(PATIENCE)
        return True

    def _execute(self, number: int, commands: list[Any]) -> None:
        member = here.member = _members.get(number) or self._add_member(number)
        if observing.observer is None:
            member.execute(commands)
        else:
            observing.observer.execute(member, commands)

    def _forget_caller(self) -> None:
        """A cluster's caller has gone. An empty message says so, and is the answer too."""
        for member in _members.values():
            member.values.clear()
        _members.clear()
        self._warned.clear()
        observing.forget_caller()
        cancellation.next_caller()
        self._after_caller()
        with self._sending:
            self._channel.send(framed(b""))

    def _add_member(self, number: int) -> Member:
        member = _members[number] = (here.plugin.member if here.plugin else Member)(self.send)
        return member


def serve(
    pipes: Any, address: int, after_caller: Callable[[], object] = bool, hatch: Hatch | None = None
) -> None:
    """Run commands until they end. A cluster's worker has sockets for `pipes`."""
    connection, cancels, lifeline, stdout, stderr = pipes
    here.address = address
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):  # only glibc has it
        for setting in _MALLOC_SETTINGS.items():
            mallopt(*setting)
    _detach(lifeline, stdout, stderr)
    for pipe in (connection, cancels, lifeline):
        os.set_inheritable(pipe.fileno(), False)
    cancellation.listen(cancels.fileno())
    loop = _Loop(connection, hatch, after_caller)
    warnings.simplefilter("always")  # the caller's filters decide
    warnings.showwarning = loop.show_warning  # type: ignore[assignment]
    with suppress(EOFError):
        loop.run()


def main(pipes: Any, hatch_file: Any, plugin: Any) -> None:
    signal.signal(signal.SIGINT, lambda *_: None)
    if plugin is not None:
        from pdev_core.plugins.member import Plugin  # which cpu workers never load

        here.plugin = Plugin(*plugin)
    with hatch_file:
        hatch = Hatch(hatch_file.fileno(), False)
    serve(pipes, os.getpid(), hatch=hatch)
    os._exit(0)
