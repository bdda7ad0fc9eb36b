"""Data files with a CRC for each block, so that any range can be read and checked by itself."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from parallel_device._checkpoints.folder import Bytes, Folder, damaged

BLOCK_BYTES = 1 << 20  # part of the format


class DataFile(NamedTuple):
    name: str
    size: int
    crc32: Sequence[int]


def write_file(folder: Folder, name: str, pieces: Iterable[Bytes], about_bytes: int) -> DataFile:
    crcs: list[int] = []
    size = 0

    def add(piece: Bytes) -> None:
        nonlocal size
        rest = memoryview(piece)
        while rest:
            if not size % BLOCK_BYTES:
                crcs.append(0)
            head = rest[: BLOCK_BYTES - size % BLOCK_BYTES]
            crcs[-1] = zlib.crc32(head, crcs[-1])
            rest, size = rest[len(head) :], size + len(head)

    def summed_meanwhile() -> Iterator[Bytes]:
        previous = None
        for piece in pieces:
            if previous:
                previous.result()
            previous = helper.submit(add, piece)
            yield piece
        if previous:
            previous.result()

    with ThreadPoolExecutor(1) as helper:
        folder.write(name, summed_meanwhile(), about_bytes)
    return DataFile(name, size, crcs)


def check_sizes(folder: Folder, files: Iterable[DataFile]) -> None:
    for file in files:
        size = folder.size(file.name)
        if size is None:
            raise damaged(folder.url(file.name), "is missing, or a save has replaced it")
        if size != file.size:
            raise damaged(folder.url(file.name), f"has {size:,} bytes, and must have {file.size:,}")


class CheckedReader:
    """Keeps the last blocks that it read, so ranges that come in order read each block once."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._name, self._start, self._blocks = "", 0, memoryview(b"")

    def read(self, file: DataFile, start: int, stop: int) -> Iterator[memoryview]:
        """The bytes of a range, in one or two pieces."""
        if not (file.name == self._name and self._start <= start < self._start + len(self._blocks)):
            self._fetch(file, start, stop)
        end = self._start + len(self._blocks)
        yield self._blocks[start - self._start : stop - self._start]
        if stop > end:
            yield from self.read(file, end, stop)

    def _fetch(self, file: DataFile, start: int, stop: int) -> None:
        start, stop = start - start % BLOCK_BYTES, min(stop + -stop % BLOCK_BYTES, file.size)
        blocks = memoryview(self.folder.read(file.name, start, stop))
        for at in range(start, stop, BLOCK_BYTES):
            if zlib.crc32(blocks[at - start :][:BLOCK_BYTES]) != file.crc32[at // BLOCK_BYTES]:
                how = f"is corrupted: the block at byte {at:,} fails its checksum"
                raise damaged(self.folder.url(file.name), how)
        self._name, self._start, self._blocks = file.name, start, blocks
