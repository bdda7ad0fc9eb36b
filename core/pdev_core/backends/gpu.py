"""`gpu:N`: NVIDIA GPUs, through CuPy. The caller never imports CuPy; only the workers do."""

from __future__ import annotations

import importlib
import os
import warnings
from typing import Any

import numpy as np

from pdev_core.backends.nccl import Nccl
from pdev_core.base.arrays import Array
from pdev_core.base.errors import PlacementError

_STAGE_BYTES = 16 << 20


class Gpu:
    namespace = "cupy"
    like_numpy = True
    _how_to_install = "Install it with: pip install 'parallel-device[gpu]'"

    def select(self, index: int) -> None:
        # All GPU workers are on one machine, and NCCL would otherwise listen on its network.
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "=lo")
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
        try:
            cupy.cuda.Device(index).use()
            # Two, so that the CPU fills or drains one while the other crosses the bus.
            self._stages = [cupyx.empty_pinned(_STAGE_BYTES, np.uint8) for _ in range(2)]
            self._crossed = [cupy.cuda.Event(disable_timing=True) for _ in self._stages]
        except cupy.cuda.runtime.CUDARuntimeError as error:
            raise PlacementError(
                f"gpu:{index} cannot start ({error}). See with nvidia-smi whether it is full, or "
                "reserved for another process, and end that process or name another GPU."
            ) from None
        cupyx.seterr(linalg="raise")  # or a singular matrix would give NaN in silence
        self._stream = cupy.cuda.get_current_stream()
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

    def _wire(self) -> Nccl | None:
        with warnings.catch_warnings(action="ignore"):  # CuPy's warning, which ours replaces
            nccl = importlib.import_module("cupy.cuda.nccl")
        if nccl.available:
            return Nccl(self._cupy, nccl, self._stream)
        warnings.warn(
            "NCCL is not installed, so collectives between GPUs go through the host's memory. "
            + self._how_to_install,
            stacklevel=1,
        )
        return None
