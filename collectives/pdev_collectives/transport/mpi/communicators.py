"""A rank's links: one for each distinct list of ranks, since MPI has only so many to give."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mpi4py import MPI

from pdev_collectives.transport.mpi.link import MpiLink
from pdev_collectives.transport.mpi.waiting import wait_all
from pdev_core.base.errors import ClusterError


class _NoLink:
    """In place of a link that MPI could not make. It says so at each use."""

    saw_failure = False

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __getattr__(self, name: str) -> Any:
        raise ClusterError(
            f"MPI cannot make another communicator ({self._reason}). Each distinct list of workers "
            "takes two. Use fewer lists, or close the cluster and attach again, which frees them."
        )


_links: dict[tuple[int, ...], MpiLink] = {}  # in the order of their making, which all ranks share


def free_links() -> None:
    """On every rank of the cluster, before a new caller's first command."""
    while _links:
        _links.popitem()[1].free()


def link_among(ranks: tuple[int, ...], names: Sequence[str]) -> MpiLink | _NoLink:
    """The link of these ranks of the cluster, all of which make this call."""
    if ranks not in _links:
        world = MPI.COMM_WORLD
        # Meet first, since making a communicator spins until all have come.
        peers = ranks[1:] if world.rank == ranks[0] else ranks[:1]
        for turn in (world.rank != ranks[0], world.rank == ranks[0]):
            post = world.Isend if turn else world.Irecv
            wait_all([post(bytearray(1), peer, 0) for peer in peers])
        comm = MPI.COMM_NULL
        try:
            comm = world.Create_group(world.group.Incl(ranks))
            _links[ranks] = MpiLink(comm, names)
        except MPI.Exception as error:
            comm.free()
            return _NoLink(MPI.Get_error_string(error.Get_error_class()))
    _links[ranks].names = names
    return _links[ranks]
