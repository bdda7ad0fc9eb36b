"""NCCL between distinct GPUs. The collectives' `transport.direct` says when to make each call."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pdev_core.base.arrays import DType
from pdev_core.base.errors import CollectiveError

_DTYPES = ("int8", "uint8", "int32", "uint32", "int64", "uint64", "float32", "float64")

Transfers = Sequence[tuple[int, Any]]  # of a peer's rank and a contiguous array


class Nccl:
    def __init__(self, cupy: Any, nccl: Any, stream: Any) -> None:
        self._cupy, self._nccl, self._stream = cupy, nccl, stream
        self._abort: weakref.finalize[[], Nccl] | None = None

    @property
    def is_open(self) -> bool:
        return self._abort is not None and self._abort.alive

    def new_key(self) -> bytes:
        with self._explained():
            return bytes(self._nccl.get_unique_id())

    def open(self, key: bytes, rank: int, size: int) -> None:
        self.close()
        self._cupy.get_default_memory_pool().free_all_blocks()  # NCCL needs memory of its own
        with self._explained():
            self._communicator = self._nccl.NcclCommunicator(size, key, rank)
        # Left to itself, CuPy would call ncclCommDestroy, which may wait for a peer that has died.
        self._abort = weakref.finalize(self, self._communicator.abort)

    def close(self) -> None:
        """This ends its kernels, so the GPU can go on."""
        if self._abort is not None:
            self._abort()

    def reduces(self, op: str, dtype: DType) -> bool:
        """NCCL does not promise that its minimum and maximum pass NaN on."""
        ops = ("sum", "prod") if dtype.kind == "f" else ("sum", "prod", "min", "max")
        return dtype.name in _DTYPES and op in ops

    def all_reduce(self, pairs: Sequence[tuple[Any, Any]], op: str) -> None:
        with self._as_one_group():
            for source, target in pairs:
                names = source.dtype.name, op
                dtype, how = (getattr(self._nccl, f"NCCL_{name.upper()}") for name in names)
                self._communicator.allReduce(
                    source.data.ptr, target.data.ptr, source.size, dtype, how, self._stream.ptr
                )

    def exchange(self, sends: Transfers, receives: Transfers) -> None:
        communicator = self._communicator
        with self._as_one_group():
            for call, transfers in ((communicator.send, sends), (communicator.recv, receives)):
                for peer, x in transfers:
                    call(x.data.ptr, x.nbytes, self._nccl.NCCL_UINT8, peer, self._stream.ptr)

    def wait(self, check_peers: Callable[[], None]) -> None:
        with self._explained():
            while not self._stream.done:
                check_peers()
                self._communicator.check_async_error()
                os.sched_yield()

    @contextmanager
    def _as_one_group(self) -> Iterator[None]:
        with self._explained():
            self._nccl.groupStart()
            try:
                yield
            finally:
                self._nccl.groupEnd()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except self._nccl.NcclError as error:
            raise CollectiveError(
                f"NCCL failed ({error}). The next collective connects anew. If the GPU is full, "
                "drop some tensors; otherwise start with NCCL_DEBUG=WARN to see the cause."
            ) from error
