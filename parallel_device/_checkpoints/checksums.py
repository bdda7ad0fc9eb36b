"""Data files with a CRC for each block, so that any range can be read and checked by itself."""

from __future__ import annotations

import threading
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from parallel_device._checkpoints.folder import PIECE_BYTES, Bytes, Folder, damaged
from pdev_core.runtime.worker import cancellation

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
        for piece in pieces:
            helper = threading.Thread(target=add, args=[piece])
            try:
                helper.start()
            except RuntimeError:  # Python starts no thread as it exits.
                add(piece)
            yield piece
            if helper.ident is not None:
                helper.join()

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
    """Keeps the last block that it read in part, so ranges that come in order read each once."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._kept = "", 0, memoryview(b"")  # one attribute, so that threads may share it

    def read_into(self, file: DataFile, start: int, target: memoryview) -> None:
        while target:
            cancellation.check()  # inside a collective, Ctrl-C has no other way in
            skipped = start % BLOCK_BYTES
            if skipped or len(target) < BLOCK_BYTES:
                wanted = self._block(file, start - skipped)[skipped : skipped + len(target)]
                count = len(wanted)
                target[:count] = wanted
            else:
                count = min(len(target) - len(target) % BLOCK_BYTES, PIECE_BYTES)
                self._read_blocks(file, start, target[:count])
            start, target = start + count, target[count:]

    def _block(self, file: DataFile, start: int) -> memoryview:
        name, at, block = self._kept
        if (name, at) != (file.name, start):
            block = memoryview(bytearray(min(BLOCK_BYTES, file.size - start)))
            self._read_blocks(file, start, block)
            self._kept = file.name, start, block
        return block

    def _read_blocks(self, file: DataFile, start: int, target: memoryview) -> None:
        self.folder.read_into(file.name, start, target)
        for at in range(start, start + len(target), BLOCK_BYTES):
            if zlib.crc32(target[at - start :][:BLOCK_BYTES]) != file.crc32[at // BLOCK_BYTES]:
                how = f"is corrupted: the block at byte {at:,} fails its checksum"
                raise damaged(self.folder.url(file.name), how)
