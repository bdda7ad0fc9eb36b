"""`python -m parallel_device serve`: each rank of an MPI job becomes a worker."""

from __future__ import annotations

import argparse
import functools
import gc
import json
import os
import signal
import socket
import subprocess
import sys
import sysconfig
from contextlib import suppress
from typing import Any, NamedTuple

from parallel_device._cluster import handshake, hub
from parallel_device._cluster.contact import ANNOUNCEMENT, Contact, versions
from parallel_device._cluster.launcher import START_SECONDS
from pdev_core.base.errors import ClusterError
from pdev_core.runtime.caller.remote import RankFacts
from pdev_core.runtime.system import linux, machine
from pdev_core.runtime.worker import here, startup

_LOOPBACK, _EVERYWHERE = "127.0.0.1", "0.0.0.0"
_DIAL_SECONDS = 60.0
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_LOCAL_SIZE_VARIABLES = ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE")
_INTERFACE_VARIABLES = ("UCX_NET_DEVICES", "FI_TCP_IFACE", "FI_SOCKETS_IFACE")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    contact = parser.add_mutually_exclusive_group(required=True)
    contact.add_argument(
        "--connection-file", metavar="FILE", help="where to write the address and the key"
    )
    # For pdev.launch, which reads the contact from a pipe, and is the server's only caller.
    contact.add_argument("--launched", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument(
        "--host", default=_LOOPBACK, help="the address to listen on (default: %(default)s)"
    )
    parser.add_argument("--port", type=int, default=0, help="the port (default: any free one)")
    parser.add_argument(
        "--first-host",
        metavar="NAME",
        help="the name by which other machines reach rank 0's (default: its host name)",
    )


class _Rank(NamedTuple):
    pid: int
    versions: str
    machine: str
    network: str
    cores: frozenset[int]
    memory: int
    pid_space: str


def _this_rank() -> _Rank:
    boot, network, memory = linux.boot_id(), linux.network_space(), linux.total_memory()
    cores = frozenset(os.sched_getaffinity(0))
    return _Rank(os.getpid(), versions(), boot, network, cores, memory, linux.pid_space())


def _start_mpi() -> Any:
    started, nearby = (
        max(int(os.environ.get(name, 1)) for name in names)
        for names in (_SIZE_VARIABLES, _LOCAL_SIZE_VARIABLES)
    )
    if nearby == started and any(name in os.environ for name in _LOCAL_SIZE_VARIABLES):
        # MPI's own ports take no key, and a job on one machine needs none of them on a network.
        for name in _INTERFACE_VARIABLES:
            os.environ.setdefault(name, "lo")
    try:
        import mpi4py

        mpi4py.rc(initialize=False, finalize=True)
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # the latter if it finds no MPI library
        raise ClusterError(
            f"cannot load MPI: {error}\nRun `pip install 'parallel-device[mpi]'`, and load your "
            "site's MPI or `pip install mpich`."
        ) from None
    vendor = MPI.get_vendor()[0]
    protocol = "pmix" if vendor == "Open MPI" else "pmi2"
    remedy = f"Use that one's mpiexec, or `srun --mpi={protocol}`."
    is_unaided = started > 1 and not {"PMIX_RANK", "PMI_FD"} & os.environ.keys()
    if protocol == "pmix" and is_unaided and os.environ.get("SLURM_PROCID") == "0":
        # Most builds of Open MPI now abort, with advice to build it anew.
        print(f"srun offers no PMI, and mpi4py's library is {vendor}. {remedy}", file=sys.stderr)
    if not MPI.Is_initialized():
        MPI.Init_thread()
    if MPI.COMM_WORLD.size == 1 < started:
        raise ClusterError(
            f"{started} ranks were started, but each finds itself alone: the launcher is not that "
            f"of mpi4py's library, {vendor}. {remedy}"
        )
    return MPI


def _unlink_segments() -> None:
    """Unlink MPICH's shared files once all ranks have them, or a killed job would leave them."""
    for _, path, _ in linux.shared_mappings():
        if path.startswith("/dev/shm/mpich_shm_"):
            with suppress(FileNotFoundError):
                os.unlink(path)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=4096)
    except (OSError, OverflowError) as error:
        raise ClusterError(
            f"cannot listen on {host}, port {port}: {error}. Choose another --host or --port."
        ) from None


def _spawn_hub(plan: hub.Plan, descriptors: list[int]) -> None:
    # In a session of its own, it outlives the launcher's killing of the ranks, and can report it.
    process = subprocess.Popen(
        [sys.executable, "-m", hub.__name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        pass_fds=descriptors,
        env=os.environ | dict.fromkeys(startup.THREAD_VARIABLES, "1"),
        start_new_session=True,
    )
    assert process.stdin is not None
    with process.stdin:
        process.stdin.write(json.dumps(plan).encode())


def _start_hub(
    arguments: argparse.Namespace, ranks: list[_Rank], threads: list[int]
) -> tuple[str, int, bytes]:
    """On rank 0. Returns where the ranks find the hub, and their key."""
    for number, rank in enumerate(ranks):
        if rank.versions != versions():
            raise ClusterError(
                f"rank 0 runs {versions()}, and rank {number} {rank.versions}. Use the same "
                "environment on every machine."
            )
    # The hub listens for the ranks only until they have all connected.
    together = len({rank.network for rank in ranks}) == 1
    ranks_socket = _listen(_LOOPBACK if together else _EVERYWHERE, 0)
    ranks_key = handshake.new_secret()
    callers_socket = _listen(arguments.host, arguments.port)
    name = arguments.first_host or socket.gethostname()
    address, port = callers_socket.getsockname()[:2]
    host = name if address in (_EVERYWHERE, "::") else address
    contact, path = Contact(host, port, handshake.new_secret()), None
    handed_over: list[Any] = [callers_socket, ranks_socket]
    if arguments.launched:
        print(f"\n{ANNOUNCEMENT}{contact.to_json()}", flush=True)
    else:
        path = os.path.abspath(os.path.expanduser(arguments.connection_file))
        handed_over.append(contact.publish(path))
        print(f"Serving {len(ranks)} ranks from {name}, at {contact.address}.")
        print(f"Attach with pdev.connect({path!r}).", flush=True)
    facts = [
        RankFacts(rank.pid, rank.pid_space, count, rank.memory)
        for rank, count in zip(ranks, threads)
    ]
    plan = hub.Plan(
        contact=contact.to_json(),
        file=path,
        callers_socket=callers_socket.fileno(),
        ranks_socket=ranks_socket.fileno(),
        ranks_key=ranks_key.hex(),
        parent=os.getpid(),
        welcome={"versions": versions(), "ranks": facts},
    )
    _spawn_hub(plan, [one.fileno() for one in handed_over])
    ranks_port = ranks_socket.getsockname()[1]
    for one in handed_over:
        one.close()
    return _LOOPBACK if together else name, ranks_port, ranks_key


def _dial_hub(rank: int, host: str, port: int, key: bytes) -> list[socket.socket]:
    try:
        streams = [
            handshake.dial(host, port, key, hub.LABEL.pack(rank, stream), _DIAL_SECONDS)
            for stream in hub.STREAMS
        ]
    except OSError as error:
        raise ClusterError(
            f"rank {rank} cannot reach rank 0's machine as {host}, port {port}: {error!r}. Give "
            "its name or address on the cluster's network with --first-host."
        ) from None
    for stream in streams:
        stream.settimeout(None)
    handshake.keep_alive(streams[hub.LIFELINE])
    return streams


def _is_installed(module: object) -> bool:
    """A compiled module counts as installed, since it cannot be loaded twice."""
    path = getattr(module, "__dict__", {}).get("__file__")
    if not isinstance(path, str):
        return False
    in_python = path.startswith(os.path.join(sysconfig.get_path("stdlib"), ""))
    return in_python or "-packages/" in path or not path.endswith(".py")


def _reset(directory: str, packages: set[str], threads: int) -> None:
    """A server's ranks outlive their callers, so put this one back as it was before the first."""
    # The user may edit their own modules before they connect again.
    installed = [name for name, module in list(sys.modules.items()) if _is_installed(module)]
    kept = packages | {name.partition(".")[0] for name in installed}
    for name in [name for name in sys.modules if name.partition(".")[0] not in kept]:
        del sys.modules[name]
    sys.path[:] = here.own_path
    if os.access(directory, os.X_OK):
        os.chdir(directory)
    startup.set_threads(threads)
    gc.collect()


def main(arguments: argparse.Namespace) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the launcher passes Ctrl-C on, to end the job
    if arguments.launched:  # until there is a lifeline: MPI may hang, and the caller may be gone
        signal.alarm(int(START_SECONDS) + 10)
    mpi = _start_mpi()
    world, own = mpi.COMM_WORLD, _this_rank()
    ranks = world.allgather(own)
    _unlink_segments()
    sharers = sum(rank.machine == own.machine and bool(rank.cores & own.cores) for rank in ranks)
    threads = max(1, machine.usable_cores() // sharers)
    all_threads, place = world.gather(threads), None
    try:
        if world.rank == 0:
            place = _start_hub(arguments, ranks, all_threads)
    finally:
        place = world.bcast(place)
    if place is None:
        sys.exit(1)
    try:
        streams = _dial_hub(world.rank, *place)
    except ClusterError as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        os._exit(1)  # a normal exit would wait for the other ranks
    signal.alarm(0)
    for fd in range(3):
        os.dup(fd)  # a launcher takes the closing of these for the rank's end
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # The end of this connection tells the hub of our death, so no child may keep it open.
    os.register_at_fork(after_in_child=streams[hub.COMMANDS].close)
    here.own_path = sys.path[:]
    startup.set_threads(threads)
    packages = {name.partition(".")[0] for name in sys.modules}
    startup.serve(streams, world.rank, functools.partial(_reset, os.getcwd(), packages, threads))
    mpi.Finalize()
    os._exit(0)
