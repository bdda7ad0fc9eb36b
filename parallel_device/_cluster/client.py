"""Attaching this process to a cluster."""

from __future__ import annotations

import json
import os
import shlex
import socket
import threading
import time
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Self

from parallel_device._cluster import handshake
from parallel_device._cluster.contact import Contact, versions
from parallel_device._cluster.launcher import Launcher
from pdev_collectives.transport.wiring import free_earlier_links
from pdev_core.base.arguments import integer, seconds
from pdev_core.base.errors import ClusterError
from pdev_core.model.groups import group_of
from pdev_core.model.names import MAX_DEVICES
from pdev_core.runtime.caller.controller import controller
from pdev_core.runtime.caller.pool import pool
from pdev_core.runtime.caller.remote import RankFacts
from pdev_core.runtime.system import linux
from pdev_core.runtime.system.interrupts import shield
from pdev_core.runtime.worker import here

_DIAL_SECONDS = 8.0
_LAUNCHED_DIAL_SECONDS = 120.0
_WELCOME_SECONDS = 30.0  # the hub turns a caller away sooner than this


class _Attachment:
    def __init__(self, connection: socket.socket, welcome: Any, launcher: Launcher | None) -> None:
        if welcome["versions"] != versions():
            connection.close()
            raise ClusterError(
                f"the server runs {welcome['versions']}, and this process {versions()}. Install "
                "the same versions on both sides."
            )
        self.launcher = launcher
        self.holders: weakref.WeakSet[Cluster] = weakref.WeakSet()
        how_a_rank_ended = launcher.how_a_rank_ended if launcher else str
        ranks = [RankFacts(*facts) for facts in welcome["ranks"]]
        self.hub = pool.attach(connection, ranks, how_a_rank_ended)
        if launcher is None:
            free_earlier_links(group_of(tuple(worker.name for worker in self.hub.workers)))


# By the server's contact, or by `launch`'s arguments, so that re-running a cell starts nothing.
_attachments: dict[Any, _Attachment] = {}
_lock = threading.RLock()


def _is_attached(key: Any) -> bool:
    if key not in _attachments:
        return False
    with shield:
        controller.poll(0)  # for news of its end
    return not _attachments[key].hub.ended


class Cluster:
    """The workers of an MPI job, from `pdev.connect` or `pdev.launch`.

    It stays attached until it is closed, a `with` block on it ends, or this process does.
    """

    def __init__(self, attachment: _Attachment) -> None:
        self._attachment = attachment
        attachment.holders.add(self)

    @property
    def devices(self) -> list[str]:
        """The workers' names, in the order of their ranks."""
        return [worker.name for worker in self._attachment.hub.workers]

    def close(self) -> None:
        """Detach, which frees this process's tensors there, and end what `launch` started."""
        attachment = self._attachment
        attachment.holders.discard(self)
        if pool.forked or (attachment.holders and not attachment.hub.ended):
            return
        pool.detach(attachment.hub)
        if attachment.launcher is not None:
            attachment.launcher.end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        hub = self._attachment.hub
        state = ", closed" if hub.detached else ", lost" if hub.ended else ""
        return f"<Cluster of {hub.span}{state}>"


def _check_caller() -> None:
    if here.is_busy():
        raise RuntimeError(
            "a worker cannot attach a cluster. If a module does so as it is imported, move that "
            "into a function, or under `if __name__ == '__main__':`."
        )


def _dial(contact: Contact, patience: float) -> tuple[socket.socket, Any]:
    """A connection, and the server's welcome. Raises OSError if it does not answer."""
    connection = handshake.dial(contact.host, contact.port, contact.key, b"", patience)
    try:
        connection.settimeout(_WELCOME_SECONDS)
        length = int.from_bytes(handshake.read_exactly(connection, 8), "little")
        welcome = json.loads(handshake.read_exactly(connection, length))
        if "busy" in welcome:
            raise ClusterError(
                f"the server at {contact.address} takes one caller at a time, and "
                f"{welcome['busy']}. Close that caller's cluster, wait, or start another server."
            )
        connection.setblocking(False)
    except BaseException:
        connection.close()
        raise
    return connection, welcome


def _dial_from_file(contact: Contact, path: str) -> tuple[socket.socket, Any]:
    try:
        return _dial(contact, _DIAL_SECONDS)
    except (handshake.Refused, ConnectionResetError):
        raise ClusterError(
            f"what answers at {contact.address} does not take the key in {path}, so the file is "
            "stale, or a tunnel leads nowhere. Use the file that the running server wrote."
        ) from None
    except OSError as error:
        raise ClusterError(
            f"no server answers at {contact.address} ({error}), so {path} is stale, or is from "
            "another machine. Start the server again, or open an SSH tunnel to that port."
        ) from None


def connect(connection_file: str | os.PathLike[str], *, wait: float = 0) -> Cluster:
    """Attach to the server that `python -m parallel_device serve` described in this file.

    With `wait`, keep trying for that many seconds, as for a job that has yet to start.
    """
    _check_caller()
    path, deadline = os.path.expanduser(connection_file), time.monotonic() + seconds("wait", wait)
    while True:
        with _lock:
            try:
                if _is_attached(contact := Contact.read(path)):
                    return Cluster(_attachments[contact])
                connection, welcome = _dial_from_file(contact, path)
            except ClusterError:
                if time.monotonic() >= deadline:
                    raise
            else:  # the server has answered, so waiting would mend nothing from here on
                _attachments[contact] = _Attachment(connection, welcome, None)
                return Cluster(_attachments[contact])
        time.sleep(0.1)


def _launch(count: int, hosts: tuple[str, ...], options: tuple[str, ...]) -> _Attachment:
    launcher = Launcher(count, hosts, options)
    try:
        return _Attachment(*_dial(launcher.contact(), _LAUNCHED_DIAL_SECONDS), launcher)
    except OSError as error:
        raise launcher.failure(f"started a server that cannot be reached ({error!r})") from None
    except BaseException:
        launcher.end(0)
        raise


def _host_names(hosts: Any) -> tuple[str, ...]:
    names = hosts.split(",") if isinstance(hosts, str) else hosts or ()
    names = tuple(names) if isinstance(names, Iterable) else (names,)
    if not all(isinstance(name, str) and name.strip()[:1].isalnum() for name in names):
        raise ValueError(f"hosts must be names such as ['node1', 'node2'], not {hosts!r}")
    return tuple(name.strip() for name in names)


def _words(options: Any) -> tuple[str, ...]:
    words = shlex.split(options) if isinstance(options, str) else options
    if not isinstance(words, (list, tuple)) or not all(isinstance(word, str) for word in words):
        raise TypeError(f"options must be strings such as ['--bind-to', 'core'], not {options!r}")
    return tuple(words)


def launch(
    n: int, hosts: Iterable[str] | str | None = None, *, options: Sequence[str] | str = ()
) -> Cluster:
    """Start `n` workers with `mpiexec`, here or on `hosts`, and attach to them.

    They end with `close()`, or with this process. While they run, the same call returns them again.
    `options` are further arguments for `mpiexec`.
    """
    _check_caller()
    linux.require()
    if not 1 <= (count := integer("n", n)) <= MAX_DEVICES:
        raise ValueError(f"the number of ranks must be 1 to {MAX_DEVICES}, not {n}")
    key = count, _host_names(hosts), _words(options)
    with _lock:
        if not _is_attached(key):
            _attachments[key] = _launch(*key)
        return Cluster(_attachments[key])


def mpi_comm() -> Any:
    """Inside `run` on a cluster, an mpi4py communicator whose ranks are the device's numbers."""
    comm = getattr(here.link, "users_comm", None)
    if comm is None:
        raise ClusterError(
            "pdev.mpi_comm() works inside a function that device.run calls on a cluster. Make the "
            "device with ParallelDevice(pdev.launch(n).devices)."
        )
    return comm
