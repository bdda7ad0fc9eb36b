"""Arrays as an .npz file. It is made in pieces, for whoever can reach the folder to write."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from parallel_device._checkpoints.checksums import DataFile, write_file
from parallel_device._checkpoints.dtypes import is_strings, split_strings
from parallel_device._checkpoints.folder import PIECE_BYTES, Bytes, Folder
from parallel_device._checkpoints.manifest import Member
from pdev_collectives.whole.saving import byte_pieces, write_npy_header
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


def _plain_arrays(number: int, array: Array) -> dict[str, Array]:
    if is_strings(array.dtype):
        return {f"{number}.{role}": plain for role, plain in split_strings(array).items()}
    return {str(number): array}


class Archive:
    """One data file. Arrays go by their numbers in the manifest.

    If another thread `may_change` them, each piece is copied, so that its checksums are of the
    bytes that are written.
    """

    def __init__(self, name: str, may_change: bool = False) -> None:
        self.name, self._may_change = name, may_change
        self.numbers: list[int] = []
        self.about_bytes = 0
        self._parts: dict[int, Any] = {}

    def add(self, number: int, nbytes: int) -> None:
        self.numbers.append(number)
        self.about_bytes += nbytes

    def _pieces(self, arrays: dict[int, Array]) -> Iterator[Bytes]:
        sink: Any = _Sink()
        with zipfile.ZipFile(sink, "w") as archive:
            for number in self.numbers:
                array, members = arrays[number], []
                for name, plain in _plain_arrays(number, array).items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                        write_npy_header(file, plain)
                        members.append(Member(name, sink.position, plain.nbytes)._asdict())
                        for piece in byte_pieces(plain):
                            file.write(bytes(piece) if self._may_change else piece)
                            yield from sink.take()
                self._parts[number] = {"shape": array.shape, "file": self.name, "members": members}
        sink.flush()
        yield from sink.take()

    def write(self, folder: Folder, arrays: dict[int, Array]) -> DataFile:
        return write_file(folder, self.name, self._pieces(arrays), self.about_bytes)

    def parts(self) -> dict[int, Any]:
        """The manifest's entry for each array, once all pieces are made."""
        return self._parts

    # On a worker, which the caller drives through `Jobs`

    def write_if_reached(self, packed_folder: bytes, draft: str, arrays: Any) -> DataFile | None:
        self._relayed = self._pieces(arrays)  # The caller fetches these if it has to write them.
        folder = Folder.reach(packed_folder, {draft: 0}) if self.numbers else None
        return self.write(folder, arrays) if folder else None

    def next_piece(self, name: str) -> Array:
        piece = next(self._relayed, b"") if name == self.name else b""
        return np.frombuffer(piece, np.uint8).copy()
