"""Connect a group's workers to each other, before its first collective."""

from __future__ import annotations

import functools

from pdev_collectives.transport.link import Transport
from pdev_collectives.transport.shm.board import Board
from pdev_collectives.transport.shm.link import SharedMemoryLink
from pdev_core.model.devices import HOST
from pdev_core.model.groups import Group
from pdev_core.runtime.caller.controller import check_alive, controller
from pdev_core.runtime.caller.pool import pool, tell
from pdev_core.runtime.system import reserve
from pdev_core.runtime.system.heap import Address, heap
from pdev_core.runtime.system.interrupts import shield
from pdev_core.runtime.worker import here

HOST._group.wiring = Transport()


def _attach(address: Address) -> None:
    member = here.current_member()
    size = len(member.names)
    board = Board(reserve.spending(heap.adopt, address, Board.nbytes(size), member.rank), size)
    member.link = link = SharedMemoryLink(board, member.rank, member.names, member.addresses)
    if here.plugin:
        from pdev_collectives.transport import direct  # which cpu workers never load

        link.carry = functools.cache(functools.partial(direct.connect, link))


def _attach_by_mpi() -> None:
    from pdev_collectives.transport.mpi.communicators import link_among  # importing it starts MPI

    member = here.current_member()
    member.link = link_among(member.addresses, member.names)


def _free_mpi_links() -> None:
    from pdev_collectives.transport.mpi.communicators import free_links

    free_links()


def free_earlier_links(cluster: Group) -> None:
    """A server's ranks outlive their callers, and MPI has only so many communicators."""
    with shield, controller.lock:
        tell(pool.open(cluster), _free_mpi_links)


class _Reported:
    """A cluster's workers say for themselves when they wait."""

    def __init__(self, group: Group) -> None:
        self._workers = group.workers

    def waiting_ranks(self) -> list[int]:
        return [rank for rank, worker in enumerate(self._workers) if worker.waiting]


def connect(group: Group) -> None:
    check_alive(group.workers)
    if group.wiring is None:
        with shield, controller.lock:
            if group.wiring is None and group.remote:
                tell(group, _attach_by_mpi)
                group.wiring = _Reported(group)
            elif group.wiring is None:
                board = Board.create([worker.pid for worker in group.workers])
                tell(group, _attach, board.block.address)
                group.wiring = board
