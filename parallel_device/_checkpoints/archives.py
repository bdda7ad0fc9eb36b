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


def _npz_pieces(
    arrays: dict[int, Array], parts: dict[int, dict[str, Any]], may_change: bool
) -> Iterator[Bytes]:
    """The arrays that `parts` numbers. Each part gets its shape and members on the way.

    If another thread `may_change` them, each piece is copied, so that its checksums are of the
    bytes that are written.
    """
    sink: Any = _Sink()
    with zipfile.ZipFile(sink, "w") as archive:
        for number, part in parts.items():
            part.update(shape=arrays[number].shape, members=[])
            for name, plain in _plain_arrays(number, arrays[number]).items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                    write_npy_header(file, plain)
                    part["members"].append(Member(name, sink.position, plain.nbytes)._asdict())
                    for piece in byte_pieces(plain):
                        file.write(bytes(piece) if may_change else piece)
                        yield from sink.take()
    sink.flush()
    yield from sink.take()


class Archive:
    """One data file. `parts` has the manifest's entry for each of its arrays, by their numbers."""

    def __init__(self, name: str) -> None:
        self.name, self.about_bytes = name, 0
        self.parts: dict[int, dict[str, Any]] = {}

    def add(self, number: int, nbytes: int) -> None:
        self.parts[number] = {"file": self.name}
        self.about_bytes += nbytes

    def write(self, folder: Folder, arrays: dict[int, Array], may_change: bool = False) -> DataFile:
        pieces = _npz_pieces(arrays, self.parts, may_change)
        return write_file(folder, self.name, pieces, self.about_bytes)

    # On a worker, which the caller drives through `Jobs`

    def write_if_reached(self, packed_folder: bytes, draft: str, arrays: Any) -> DataFile | None:
        self._relayed = _npz_pieces(arrays, self.parts, False)  # in case the caller has to write
        folder = Folder.reach(packed_folder, {draft: 0}) if self.parts else None
        return self.write(folder, arrays) if folder else None

    def written_parts(self) -> dict[int, dict[str, Any]]:
        return self.parts

    def next_piece(self, name: str) -> Array:
        piece = next(self._relayed, b"") if name == self.name else b""
        return np.frombuffer(piece, np.uint8).copy()
