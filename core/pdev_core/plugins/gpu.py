"""`gpu:N`: NVIDIA GPUs, through CuPy. The caller never imports CuPy; only the workers do."""

from __future__ import annotations

import importlib
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pdev_core.arrays import Array
from pdev_core.errors import PlacementError

_STAGE_BYTES = 16 << 20
_NCCL_DTYPES = ("int8", "uint8", "int32", "uint32", "int64", "uint64", "float32", "float64")

Transfers = Sequence[tuple[int, Any]]  # of a peer's rank and a contiguous array


class Gpu:
    namespace = "cupy"
    like_numpy = True
    _how_to_install = "Install it with: pip install 'parallel-device[gpu]'"

    def select(self, index: int) -> None:
        self._cupy = cupy = importlib.import_module("cupy")
        cupyx = importlib.import_module("cupyx")
        try:
            count = cupy.cuda.runtime.getDeviceCount()
        except cupy.cuda.runtime.CUDARuntimeError as error:
            raise PlacementError(
                f"gpu:{index} cannot start, since CUDA finds no GPU or no driver for it ({error}). "
                "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use cpu devices."
            ) from None
        if index >= count:
            raise PlacementError(
                f"there is no gpu:{index}: the last GPU that CUDA sees is gpu:{count - 1}. For "
                "further workers on one GPU, name gpu:0.1, gpu:0.2 and so on."
            )
        cupy.cuda.Device(index).use()
        cupyx.seterr(linalg="raise")  # or a singular matrix would give NaN in silence
        self._stream = cupy.cuda.get_current_stream()
        # Two, so that the CPU fills or drains one while the other crosses the bus.
        self._stages = [cupyx.empty_pinned(_STAGE_BYTES, np.uint8) for _ in range(2)]
        self._crossed = [cupy.cuda.Event(disable_timing=True) for _ in self._stages]
        self._turn = 0

    def synchronize(self) -> None:
        self._stream.synchronize()

    def _next_stage(self, nbytes: int) -> tuple[Array, Any]:
        self._turn ^= 1
        self._crossed[self._turn].synchronize()
        return self._stages[self._turn][:nbytes], self._crossed[self._turn]

    def from_host(self, array: Array) -> Any:
        result = self._cupy.empty(array.shape, array.dtype)
        data = array.reshape(-1).view(np.uint8)
        for start in range(0, len(data), _STAGE_BYTES):
            piece = data[start : start + _STAGE_BYTES]
            stage, crossed = self._next_stage(len(piece))
            stage[:] = piece
            (result.data + start).copy_from_host_async(stage.ctypes.data, len(stage), self._stream)
            crossed.record(self._stream)
        return result

    def to_host(self, array: Any) -> Array:
        result, array = np.empty(array.shape, array.dtype), self._cupy.ascontiguousarray(array)
        data = result.reshape(-1).view(np.uint8)
        crossing: list[tuple[Array, Array, Any]] = []

        def drain() -> None:
            piece, stage, crossed = crossing.pop(0)
            crossed.synchronize()
            piece[:] = stage

        for start in range(0, len(data), _STAGE_BYTES):
            piece = data[start : start + _STAGE_BYTES]
            stage, crossed = self._next_stage(len(piece))
            (array.data + start).copy_to_host_async(stage.ctypes.data, len(stage), self._stream)
            crossed.record(self._stream)
            crossing.append((piece, stage, crossed))
            if len(crossing) > 1:
                drain()
        if crossing:
            drain()
        return result

    def _connect(self, rank: int, share: Callable[[Any], list[Any]]) -> Nccl | None:
        """On each of a group's distinct GPUs. `share` gives every worker's message."""
        nccl = importlib.import_module("cupy.cuda.nccl")
        # Each says whether it can go on, since NCCL would wait for ever for one that cannot.
        keys = share(nccl.get_unique_id() if nccl.available else None)
        if None in keys:
            warnings.warn(
                "NCCL is not installed, so collectives between GPUs go through the host's memory. "
                "Install it with: pip install 'parallel-device[gpu]'",
                stacklevel=1,
            )
            return None
        return Nccl(nccl, nccl.NcclCommunicator(len(keys), keys[0], rank), self._stream)


class Nccl:
    """Its calls come after a round in which all have agreed to make them. While it waits it calls
    `check`, which raises if a peer has died."""

    def __init__(self, nccl: Any, communicator: Any, stream: Any) -> None:
        self._nccl, self._communicator, self._stream = nccl, communicator, stream

    def reduces(self, op: str, dtype: Any) -> bool:
        """NCCL does not promise that its minimum and maximum pass NaN on."""
        ops = ("sum", "prod") if dtype.kind == "f" else ("sum", "prod", "min", "max")
        return dtype.name in _NCCL_DTYPES and op in ops

    def all_reduce(self, pairs: Sequence[tuple[Any, Any]], op: str, check: Any) -> None:
        def queue() -> None:
            for source, target in pairs:
                dtype, how = (
                    getattr(self._nccl, f"NCCL_{x.upper()}") for x in (source.dtype.name, op)
                )
                self._communicator.allReduce(
                    source.data.ptr, target.data.ptr, source.size, dtype, how, self._stream.ptr
                )

        self._together(queue, check)

    def exchange(self, sends: Transfers, receives: Transfers, check: Any) -> None:
        def queue() -> None:
            communicator = self._communicator
            for call, transfers in ((communicator.send, sends), (communicator.recv, receives)):
                for peer, x in transfers:
                    call(x.data.ptr, x.nbytes, self._nccl.NCCL_UINT8, peer, self._stream.ptr)

        self._together(queue, check)

    def _together(self, queue: Callable[[], None], check: Callable[[], None]) -> None:
        try:
            self._nccl.groupStart()
            try:
                queue()
            finally:
                self._nccl.groupEnd()
            while not self._stream.done:
                self._communicator.check_async_error()
                check()
                os.sched_yield()
        except BaseException:
            self._communicator.abort()  # which ends its kernels, so the GPU can go on
            raise
