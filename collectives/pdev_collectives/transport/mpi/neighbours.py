"""Exchanges with the two neighbours in a ring, whose cost does not depend on the number of ranks.

In a *swap*, one message goes each way on an *edge* between two ranks. A rank that fails sends its
failure as its next message, which closes the edge for the rest of the command. Its neighbour then
fails too, so a failure travels as far as the data would have, and nobody waits for it in vain.

A rank that fails does not know which collective its peers have reached. So in a command with such
exchanges, every other collective also starts with a swap, of empty messages.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pdev_collectives.transport.link import Letter
from pdev_collectives.transport.mpi.buffers import Large, bytes_of, enclose, open_enclosed
from pdev_collectives.transport.mpi.waiting import Peers, wait, wait_all
from pdev_core.runtime.failures import FailedInput, Failure

_SWAP_TAG = 5


class Neighbours:
    """One rank's edges, during one command."""

    def __init__(self, link: Peers) -> None:
        self._link = link
        self._open = {(link.rank + step) % link.size for step in (-1, 1)} - {link.rank}
        self._due: set[int] = set()  # The neighbours that are sure to wait in a swap.
        self._failure: Failure | None = None

    def begin(self) -> None:
        self._due = set(self._open)

    def greet(self) -> None:
        """Before a round of all the ranks."""
        self._swap(dict.fromkeys(self._due))
        self._raise_failure()

    def withdraw(self, failure: Failure) -> None:
        self._swap(dict.fromkeys(self._due, failure))
        self._failure = None  # This rank has one already.

    def exchange(self, letters: Sequence[Letter]) -> list[Letter]:
        """Large arrays follow a second swap, which says that both ends have the memory."""
        sent = {peer: list(map(enclose, letters[peer])) for peer in self._due}
        announced = self._swap(sent)
        self._due = {peer for peer, x in announced.items() if Large in map(type, x + sent[peer])}
        self._raise_failure()
        got: list[Letter] = [()] * self._link.size
        got[self._link.rank] = letters[self._link.rank]
        outgoing, incoming = [], []
        for peer, letter in announced.items():
            got[peer] = list(map(open_enclosed, letter))
            incoming += [(peer, x) for x in _large_bytes(got[peer], letter)]
            outgoing += [(peer, x) for x in _large_bytes(letters[peer], sent[peer])]
        ready = self._swap(dict.fromkeys(self._due))
        self._link.transfer(
            [pair for pair in outgoing if pair[0] in ready],
            [pair for pair in incoming if pair[0] in ready],
        )
        self._raise_failure()
        return got

    def _swap(self, messages: Mapping[int, Any]) -> dict[int, Any]:
        """Returns the messages from those of these neighbours whose edges are still open."""
        self._due = set()
        comm = self._link.comm
        sending = [comm.isend(message, peer, _SWAP_TAG) for peer, message in messages.items()]
        received = {}
        for peer, own in messages.items():
            wait(functools.partial(comm.Iprobe, peer, _SWAP_TAG))
            message = comm.recv(source=peer, tag=_SWAP_TAG)
            if isinstance(message, Failure):
                self._failure = message
            if isinstance(message, Failure) or isinstance(own, Failure):
                self._open.remove(peer)
            else:
                received[peer] = message
        wait_all(sending)
        return received

    def _raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure is not None:
            raise FailedInput(failure)


def _large_bytes(letter: Letter, enclosed: Sequence[Any]) -> list[Any]:
    large = [array for array, x in zip(letter, enclosed) if type(x) is Large]
    return [bytes_of(np.ascontiguousarray(array)) for array in large]
