"""Waiting for MPI, whose own waits take a whole core for as long as they last."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

from mpi4py import MPI

from pdev_collectives.transport.link import Link
from pdev_core.runtime.worker import here

_PIECE_BYTES = 1 << 30  # counts above 2**31 overflow in some builds of MPI
_SPIN_SECONDS = 1e-3
_SPIN_SECONDS_PER_BYTE = 1e-8  # MPI moves data only while it is being called
_LONGEST_NAP = 2e-3
_LONG_WAIT = 0.02


def pieces(data: Any) -> Iterator[memoryview]:
    whole = memoryview(data)
    return (whole[start : start + _PIECE_BYTES] for start in range(0, len(whole), _PIECE_BYTES))


def never() -> bool:
    return False


def wait(
    done: Callable[[], bool],
    nbytes: int = 0,
    pump: Callable[[], bool] = never,
    give_up: Callable[[], bool] = never,
) -> bool:
    """Returns True once `done()`, or False once `give_up()`, which a long wait often asks.

    Naps are a small part of the time waited so far, and so add little to it. They are put off while
    `pump()` finds other work to move along.
    """
    began = quiet_since = time.monotonic()
    spin, looked = _SPIN_SECONDS + nbytes * _SPIN_SECONDS_PER_BYTE, began
    try:
        while not done():
            now = time.monotonic()
            if now - began > _SPIN_SECONDS and pump():
                quiet_since = now
            elif now - quiet_since < spin:
                os.sched_yield()
            else:
                time.sleep(min((now - quiet_since) / 32, _LONGEST_NAP))
            if now - looked > _LONG_WAIT:
                if looked == began:  # so that a timeout names the devices that hold this one up
                    here.current_member().send(("waiting", True))
                looked = now
                if give_up():
                    return False
        return True
    finally:
        if looked != began:
            here.current_member().send(("waiting", False))


def wait_all(requests: list[Any], nbytes: int = 0) -> None:
    if not MPI.Request.Testall(requests):
        wait(functools.partial(MPI.Request.Testall, requests), nbytes)


class Peers(Link):
    """A link as its mail and its reductions use it."""

    comm: Any

    def transfer(self, outgoing: list[tuple[int, Any]], incoming: list[tuple[int, Any]]) -> None:
        comm = self.comm
        requests = [comm.Irecv(x, source, 0) for source, data in incoming for x in pieces(data)]
        requests += [comm.Isend(x, target, 0) for target, data in outgoing for x in pieces(data)]
        if requests:
            wait_all(requests, sum(len(data) for _, data in outgoing + incoming))
