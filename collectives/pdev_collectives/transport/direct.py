"""Collectives on plug-in devices. Kernels run on the device, and only their letters travel.

The host's link always carries each call's signature, so mismatches and failures are found as on
`cpu`. Arrays go by the devices' own *wire* if they have one, and else through the host's memory.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pdev_collectives.transport.calls import Call, Leeway
from pdev_collectives.transport.folding import result_dtype
from pdev_collectives.transport.link import Letter, Link, Transport
from pdev_core.backends.array import DeviceArray, api, on_device, to_host
from pdev_core.backends.library import index_of, library
from pdev_core.backends.translating import translated
from pdev_core.base.arrays import Array, DType, Shape
from pdev_core.base.errors import DeviceLostError
from pdev_core.base.trees import find, substitute
from pdev_core.model.names import type_of
from pdev_core.runtime.counts import counts
from pdev_core.runtime.system import linux
from pdev_core.runtime.worker import here

T = TypeVar("T")


def connect(link: Link) -> _Carrier:
    if link.size == 1:
        return _Alone(link)
    types = set(map(type_of, link.names))
    is_distinct = len(set(map(index_of, link.names))) == link.size  # as NCCL demands
    if len(types) == 1 and is_distinct and (wire := library.wire()) is not None:
        return _OverWire(link, wire)
    return _ThroughHost(link)


class _Carrier(Transport):
    def __init__(self, link: Link) -> None:
        self._link, self.rank, self.size = link, link.rank, link.size

    def call(self, name: str, arrays: Sequence[Array], leeway: Leeway, /, **options: Any) -> Call:
        return self._link.call(name, arrays, leeway, **options)

    def run(self, kernel: Callable[..., Any], arrays: Sequence[Any], attrs: dict[str, Any]) -> Any:
        if getattr(kernel, "runs_on_host", False) or not self._takes(arrays):
            return kernel(self._link, *to_host(arrays), **attrs)
        return translated(kernel)(self, *arrays, **attrs)

    def _takes(self, arrays: Sequence[Any]) -> bool:
        """A user's function may pass NumPy's arrays."""
        return DeviceArray in map(type, arrays)


class _Alone(_Carrier):
    def all_reduce(self, arrays: Sequence[Any], op: str) -> list[Any]:
        return [on_device(x, result_dtype(op, x.dtype)) for x in arrays]


class _ThroughHost(_Carrier):
    """Its peers may be `cpu` workers, so it makes the calls on the link that they do."""

    def exchange(
        self, call: Call, letters: Sequence[Letter], read: Callable[[list[Letter]], T]
    ) -> T:
        distinct = {id(x): x for x in find(list(letters), DeviceArray)}
        fetched = {key: x.to_host() for key, x in distinct.items()}

        def upload(x: Array) -> Any:
            return on_device(x) if x.ndim and library.has(x.dtype) else x  # a count is for the host

        return self._link.exchange(
            call,
            substitute(list(letters), DeviceArray, lambda x: fetched[id(x)]),
            lambda got: read(substitute(got, np.ndarray, upload)),
        )

    def join(self, call: Call, letter: Letter, axis: int) -> list[Array]:
        return self._link.join(call, to_host(letter), axis)

    def all_reduce(self, arrays: Sequence[Any], op: str) -> list[Array]:
        return self._link.all_reduce(to_host(arrays), op)


class _Outline(NamedTuple):
    """Of an array that follows by the wire."""

    shape: Shape
    dtype: DType


def _contiguous(x: Any) -> Any:
    return x if x.flags.c_contiguous else x.copy()


class _OverWire(_Carrier):
    """The wire waits for ever for a peer that does not come. So it is used only after a round in
    which all have found their memory, and waited for only after one in which all have started."""

    def __init__(self, link: Link, wire: Any) -> None:
        super().__init__(link)
        self._wire = wire

    def _takes(self, arrays: Sequence[Any]) -> bool:
        """With no array of the device too, since a peer may have one."""
        return True

    def _swap(self, call: Call, messages: Sequence[Any]) -> list[Any]:
        """Give device i `messages[i]`, in a round that another follows."""
        letters = [[np.frombuffer(pickle.dumps(message), np.uint8)] for message in messages]
        got = self._link.exchange(call, letters, lambda xs: [x.tobytes() for (x,) in xs])
        self._link.begin()
        return list(map(pickle.loads, got))

    def _check_peers(self) -> None:
        for name, pid in zip(self._link.names, here.current_member().addresses):
            if not linux.is_alive(pid):
                error = DeviceLostError(f"{name} ended during a collective. Call device.restart().")
                vars(error)["_lost_pid"] = pid
                raise error

    def _carry(self, call: Call, start: Callable[[], None]) -> None:
        wire = self._wire
        all_open = all(self._swap(call, [wire.is_open] * self.size))
        try:
            if not all_open:
                key = self._swap(call, [None if self.rank else wire.new_key()] * self.size)[0]
                wire.open(key, self.rank, self.size)
            start()
            self._link.meet(call)
            wire.wait(self._check_peers)
        except BaseException:
            wire.close()
            raise

    def exchange(
        self, call: Call, letters: Sequence[Letter], read: Callable[[list[Letter]], T]
    ) -> T:
        sent = [list(letter) for letter in letters]
        own, sent[self.rank] = sent[self.rank], []
        outlines = substitute(sent, DeviceArray, lambda x: _Outline(x.shape, x.dtype))
        received = substitute(
            self._swap(call, outlines), _Outline, lambda x: api("empty", x.shape, dtype=x.dtype)
        )
        sends, receives = (
            _transfers(substitute(sent, DeviceArray, _contiguous)),
            _transfers(received),
        )
        self._carry(call, lambda: self._wire.exchange(sends, receives))
        counts.bytes_exchanged += sum({id(x): x.nbytes for x in find(sent, DeviceArray)}.values())
        received[self.rank] = own
        return read(received)

    def all_reduce(self, arrays: Sequence[Any], op: str) -> list[Any]:
        dtypes = [result_dtype(op, x.dtype) for x in arrays]
        how = "sum" if op == "mean" else op
        if not all(self._wire.reduces(how, dtype) for dtype in dtypes):
            return translated(Transport.all_reduce)(self, arrays, op)  # type: ignore[no-any-return]
        sources = [_contiguous(on_device(x, dtype)) for x, dtype in zip(arrays, dtypes)]
        totals = [np.empty_like(x) for x in sources]
        pairs = [(x.native, total.native) for x, total in zip(sources, totals) if x.size]
        call = self.call("all_reduce", arrays, None, op=op)
        self._carry(call, lambda: self._wire.all_reduce(pairs, how))
        counts.bytes_exchanged += sum(x.nbytes for x in sources)
        return [total / self.size for total in totals] if op == "mean" else totals


def _transfers(letters: Sequence[Letter]) -> list[tuple[int, Any]]:
    return [
        (peer, x.native)
        for peer, letter in enumerate(letters)
        for x in find(letter, DeviceArray)
        if x.size
    ]
