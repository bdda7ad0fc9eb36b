"""Waiting for MPI, whose own waits take a whole core for as long as they last."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

from mpi4py import MPI

from pdev_core.runtime import here

_PIECE_BYTES = 1 << 30  # counts above 2**31 overflow in some builds of MPI
_SPIN_SECONDS = 1e-3
_SPIN_SECONDS_PER_BYTE = 1e-8  # MPI moves data only while it is being called
_LONGEST_NAP = 2e-3
_LONG_WAIT = 0.02


def pieces(data: Any) -> Iterator[memoryview]:
    whole = memoryview(data)
    return (whole[start : start + _PIECE_BYTES] for start in range(0, len(whole), _PIECE_BYTES))


def wait(done: Callable[[], Any], nbytes: int = 0, give_up: Callable[[], Any] = bool) -> Any:
    """The first true value of `done()`, or None if `give_up()`, which a long wait calls, is true.

    Naps are a small part of the time waited so far, and so add little to it.
    """
    began, spin = time.monotonic(), _SPIN_SECONDS + nbytes * _SPIN_SECONDS_PER_BYTE
    looked = 0.0
    try:
        while not (result := done()):
            waited = time.monotonic() - began
            if waited < spin:
                os.sched_yield()
                continue
            time.sleep(min(waited / 32, _LONGEST_NAP))
            if waited - looked > _LONG_WAIT:
                if not looked:  # so that a timeout names the devices that hold this one up
                    here.current_member().send(("waiting", True))
                looked = waited
                if give_up():
                    return None
        return result
    finally:
        if looked:
            here.current_member().send(("waiting", False))


def wait_all(requests: list[Any], nbytes: int = 0) -> None:
    if not MPI.Request.Testall(requests):
        wait(functools.partial(MPI.Request.Testall, requests), nbytes)
