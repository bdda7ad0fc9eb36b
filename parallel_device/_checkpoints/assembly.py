"""Arrays from stored parts. Each device reads only the blocks that hold its own share."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from parallel_device._checkpoints.checksums import CheckedReader, DataFile
from parallel_device._checkpoints.dtypes import is_strings, join_strings
from parallel_device._checkpoints.folder import PIECE_BYTES, Folder, damaged
from parallel_device._checkpoints.shares import Share, bytes_of
from pdev_collectives.transport.link import current_link
from pdev_core.base.arrays import Array


class Copy(NamedTuple):
    """`rows` runs of `width` bytes, from a file into a buffer. A pitch is the rows' stride."""

    file: DataFile
    start: int
    pitch: int
    rows: int
    width: int
    buffer: int
    at: int
    buffer_pitch: int

    def pieces(self) -> Iterator[Copy]:
        """The same, as copies that each span at most `PIECE_BYTES` of the file."""
        step = max(1, PIECE_BYTES // self.pitch)
        for row in range(0, self.rows, step):
            for column in range(0, self.width, PIECE_BYTES):
                yield self._replace(
                    start=self.start + row * self.pitch + column,
                    rows=min(step, self.rows - row),
                    width=min(PIECE_BYTES, self.width - column),
                    at=self.at + row * self.buffer_pitch + column,
                )

    def target(self, buffers: Sequence[Array]) -> Array:
        memory = buffers[self.buffer].reshape(-1).view(np.uint8)
        shape, strides = (self.rows, self.width), (self.buffer_pitch, 1)
        return np.ndarray(shape, np.uint8, memory, self.at, strides)

    def fill(self, target: Array, reader: CheckedReader) -> None:
        """`target` has shape `(rows, width)`."""
        if self.rows == 1:
            reader.read_into(self.file, self.start, target[0].data)
        else:
            span = np.empty((self.rows - 1) * self.pitch + self.width, np.uint8)
            reader.read_into(self.file, self.start, span.data)
            target[...] = np.ndarray(target.shape, np.uint8, span, 0, (self.pitch, 1))


def _copies(share: Share, buffer: int) -> Iterator[Copy]:
    shape, axis, at = share.shape or (1,), share.axis, 0
    rows, unit = math.prod(shape[:axis]), math.prod(shape[axis + 1 :]) * share.dtype.itemsize
    for part, first, last in share.cuts:
        start, width = part.members[0].offset + first * unit, (last - first) * unit
        pitch = (part.shape or (1,))[axis] * unit
        if width:
            yield Copy(part.file, start, pitch, rows, width, buffer, at, shape[axis] * unit)
        at += width


def _of_fixed_width(share: Share) -> list[Share]:
    """Strings are decoded from all the bytes of the parts that hold them."""
    if not is_strings(share.dtype):
        return [share]
    return [bytes_of(part, x, 0, x.size) for part, _, _ in share.cuts for x in part.members]


class Assembly:
    """One device's shares. It reads them itself if it can, and else the caller hands them over."""

    def __init__(self, folder: Folder, shares: Sequence[Share]) -> None:
        self._url, self._shares = folder.url(), shares
        self._plain = [plain for share in shares for plain in _of_fixed_width(share)]
        self._copies = sorted(x for i, share in enumerate(self._plain) for x in _copies(share, i))
        self.reader: CheckedReader | None = None

    def _pieces(self) -> Iterator[Copy]:
        return (piece for copy in self._copies for piece in copy.pieces())

    def _new_buffers(self) -> list[Array]:
        return [np.empty(share.shape, share.dtype) for share in self._plain]

    def _read(self, reader: CheckedReader, buffers: list[Array]) -> list[Array]:
        for copy in self._copies:
            for piece in [copy] if copy.rows == 1 else copy.pieces():
                piece.fill(piece.target(buffers), reader)
        return buffers

    def reaches(self, packed_folder: bytes) -> bool:
        """Whether this device sees the files. If it does not, it gets ready to `receive`."""
        folder = Folder.reach(packed_folder, {x.file.name: x.file.size for x in self._copies})
        if folder:
            self.reader = CheckedReader(folder)
        else:
            self._received, self._awaited = self._new_buffers(), self._pieces()
        return folder is not None

    def batches(self, reader: CheckedReader) -> Iterator[Array]:
        """In the caller: the bytes for each call of `receive`. Each overwrites the one before."""
        batch, size = np.empty(2 * PIECE_BYTES, np.uint8), 0
        for piece in self._pieces():
            start, size = size, size + piece.rows * piece.width
            piece.fill(batch[start:size].reshape(piece.rows, piece.width), reader)
            if size >= PIECE_BYTES:
                yield batch[:size]
                size = 0
        yield batch[:size]

    def receive(self, data: Array) -> None:
        """`data` is empty on the devices that it is not meant for."""
        while len(data):
            target = next(self._awaited).target(self._received)
            target[...], data = data[: target.size].reshape(target.shape), data[target.size :]

    def finish(self) -> tuple[Array, ...]:
        filled = self._read(self.reader, self._new_buffers()) if self.reader else self._received
        buffers, self._received = iter(filled), []  # so that they become tensors with no copy
        return tuple(
            self._strings(share, buffers) if is_strings(share.dtype) else next(buffers)
            for share in self._shares
        )

    def _strings(self, share: Share, buffers: Iterator[Array]) -> Array:
        result, at = np.empty(share.shape or (1,), share.dtype), 0
        before = (slice(None),) * share.axis
        for part, start, stop in share.cuts:
            try:
                flat = join_strings(share.dtype, next(buffers), next(buffers), next(buffers))
            except ValueError as error:
                url = f"{self._url}/{part.file.name}"
                raise damaged(url, f"holds strings that are not valid ({error})") from None
            cut = flat.reshape(part.shape or (1,))[(*before, slice(start, stop))]
            result[(*before, slice(at, at + stop - start))] = cut
            at += stop - start
        return result.reshape(share.shape)


class JointAssembly(Assembly):
    """One device's bytes of arrays that all devices get whole, and that a machine stores once."""

    def __init__(
        self, folder: Folder, wholes: Sequence[Share], lengths: Sequence[list[int]], rank: int
    ) -> None:
        parts = [share.cuts[0].part for share in wholes]
        own = [bytes_of(x, x.members[0], sum(n[:rank]), n[rank]) for x, n in zip(parts, lengths)]
        super().__init__(folder, own)
        self._wholes, self._lengths = wholes, lengths

    def _fill(self, parts: list[Array]) -> None:
        if self.reader:
            self._read(self.reader, parts)
        else:
            for part in reversed(parts):
                part[...] = self._received.pop()

    def finish(self) -> tuple[Array, ...]:
        link = current_link()
        joined = link.join_filled(link.call("load", (), None), self._lengths, self._fill)
        return tuple(np.ndarray(x.shape, x.dtype, data) for x, data in zip(self._wholes, joined))
