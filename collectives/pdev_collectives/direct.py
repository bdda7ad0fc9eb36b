"""Collectives that leave their arrays on plug-in devices: in a group of one, or over NCCL.

The host's link still carries each call's signature and shapes, so mismatches and failures are
found as always, and the devices' own transport only starts once all are sure to take part.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from pdev_collectives.calls import Call
from pdev_collectives.folding import result_dtype
from pdev_collectives.transport import Letter, Link, Transport
from pdev_core.errors import DeviceLostError
from pdev_core.plugins.array import api, on_device
from pdev_core.plugins.library import index_of, library
from pdev_core.plugins.translating import translated
from pdev_core.runtime import here, machine

T = TypeVar("T")


def _share(link: Link, call: Call, message: Any) -> list[Any]:
    """Every device's message, in a round that another follows."""
    letter = [np.frombuffer(pickle.dumps(message), np.uint8)]
    messages = link.exchange(
        call, [letter] * link.size, lambda letters: [pickle.loads(x.tobytes()) for (x,) in letters]
    )
    link.begin()
    return messages


def connect(link: Link) -> Transport | None:
    """None where collectives must go through the host's memory."""
    if link.size == 1:
        return _Direct(link, None)
    is_one_type = len({name.partition(":")[0] for name in link.names}) == 1
    if not (is_one_type and hasattr(library.kind, "_connect")):
        return None
    if len(set(map(index_of, link.names))) < link.size:  # NCCL refuses two workers on one GPU
        return None
    call = link.call("connect", (), None)
    wire = library.kind._connect(link.rank, lambda message: _share(link, call, message))
    return wire and _Direct(link, wire)


def _contiguous(x: Any) -> Any:
    return x if x.flags.c_contiguous else x.copy()


class _Direct(Transport):
    def __init__(self, link: Link, wire: Any) -> None:
        self._link, self._wire = link, wire
        self.rank, self.size = link.rank, link.size

    def _check_peers(self) -> None:
        for name, pid in zip(self._link.names, here.current_member().addresses):
            if not machine.is_alive(pid):
                error = DeviceLostError(f"{name} ended during a collective. Call device.restart().")
                vars(error)["_lost_pid"] = pid
                raise error

    def exchange(
        self, call: Call, letters: Sequence[Letter], read: Callable[[list[Letter]], T]
    ) -> T:
        if self._wire is None:
            return read(list(letters))
        sent = [[x if x is None else _contiguous(on_device(x)) for x in xs] for xs in letters]
        outlines = [[x if x is None else (x.shape, x.dtype) for x in xs] for xs in sent]
        received: list[Letter] = [
            sent[peer]
            if peer == self.rank
            else [x and api("empty", x[0], dtype=x[1]) for x in theirs[self.rank]]
            for peer, theirs in enumerate(_share(self._link, call, outlines))
        ]
        self._link.meet(call)  # all have found the memory
        self._wire.exchange(self._transfers(sent), self._transfers(received), self._check_peers)
        return read(received)

    def _transfers(self, letters: Sequence[Letter]) -> list[tuple[int, Any]]:
        return [
            (peer, x.native)
            for peer, letter in enumerate(letters)
            for x in letter
            if peer != self.rank and x is not None and x.size
        ]

    def all_reduce(self, arrays: Sequence[Any], op: str) -> list[Any]:
        dtypes = [result_dtype(op, x.dtype) for x in arrays]
        if self._wire is None:
            return list(map(on_device, arrays, dtypes))
        how = "sum" if op == "mean" else op
        if not all(self._wire.reduces(how, dtype) for dtype in dtypes):
            return translated(Transport.all_reduce)(self, arrays, op)  # type: ignore[no-any-return]
        sources = [_contiguous(on_device(x, dtype)) for x, dtype in zip(arrays, dtypes)]
        totals = [np.empty_like(x) for x in sources]
        self._link.meet(self.call("all_reduce", arrays, None, op=op))
        pairs = [(x.native, total.native) for x, total in zip(sources, totals) if x.size]
        self._wire.all_reduce(pairs, how, self._check_peers)
        return [total / self.size for total in totals] if op == "mean" else totals
