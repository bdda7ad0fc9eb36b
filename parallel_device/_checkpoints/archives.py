"""Arrays as the bytes of an .npz file, in pieces, for whoever can reach the folder to write."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from parallel_device._checkpoints.dtypes import is_strings, split_strings
from parallel_device._checkpoints.folder import PIECE_BYTES, Bytes
from parallel_device._checkpoints.manifest import Member
from pdev_core.base.arrays import Array

_SMALL_BYTES = 256 << 10  # smaller writes are joined, and larger ones are never copied


class _Sink:
    """What `zipfile` writes to. It cannot seek, so `zipfile` never goes back."""

    def __init__(self) -> None:
        self.position = 0
        self._joined = bytearray()
        self._ready: list[Bytes] = []

    def write(self, data: Bytes) -> int:
        self.position += len(data)
        if len(data) < _SMALL_BYTES:
            self._joined += data
            if len(self._joined) > PIECE_BYTES:
                self.flush()
        else:
            self.flush()
            self._ready.append(data)
        return len(data)

    def flush(self) -> None:
        if self._joined:
            self._ready.append(self._joined)
            self._joined = bytearray()

    def take(self) -> list[Bytes]:
        ready, self._ready = self._ready, []
        return ready


def _in_c_order(array: Array) -> Iterator[memoryview]:
    if array.nbytes <= PIECE_BYTES or array.ndim == 0:
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    elif len(array) == 1:
        yield from _in_c_order(array[0, ...])
    else:
        rows = max(1, PIECE_BYTES * len(array) // array.nbytes)
        for start in range(0, len(array), rows):
            yield from _in_c_order(array[start : start + rows])


def _plain_arrays(number: int, array: Array) -> dict[str, Array]:
    if is_strings(array.dtype):
        return {f"{number}.{role}": plain for role, plain in split_strings(array).items()}
    return {str(number): array}


def npz_pieces(
    arrays: dict[int, Array], members: dict[int, list[Member]], may_change: bool
) -> Iterator[Bytes]:
    """`arrays` go by their numbers in the manifest. `members` is filled as the pieces are made.

    If another thread `may_change` them, each piece is copied, so that its checksums are of the
    bytes that are written.
    """
    sink: Any = _Sink()
    with zipfile.ZipFile(sink, "w") as archive:
        for number, array in arrays.items():
            members[number] = []
            for name, plain in _plain_arrays(number, array).items():
                header = {"descr": plain.dtype.str, "fortran_order": False, "shape": plain.shape}
                with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                    np.lib.format.write_array_header_1_0(file, header)
                    members[number].append(Member(name, sink.position, plain.nbytes))
                    for piece in _in_c_order(plain):
                        file.write(bytes(piece) if may_change else piece)
                        yield from sink.take()
    sink.flush()
    yield from sink.take()
