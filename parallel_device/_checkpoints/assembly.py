"""Arrays from stored parts. Each device reads only the blocks that hold its own share."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from parallel_device._checkpoints.checksums import CheckedReader, DataFile
from parallel_device._checkpoints.dtypes import is_strings, join_strings
from parallel_device._checkpoints.folder import PIECE_BYTES, Folder, damaged
from parallel_device._checkpoints.shares import Cut, Share
from pdev_collectives.transport.link import current_link
from pdev_core.base.arrays import Array, DType, Shape


class Copy(NamedTuple):
    """`rows` runs of `width` bytes, from a file into a buffer. A pitch is the rows' stride."""

    file: str
    start: int
    pitch: int
    rows: int
    width: int
    buffer: int
    at: int
    buffer_pitch: int

    def pieces(self) -> Iterator[Copy]:
        """The same, as copies that each span at most `PIECE_BYTES` of the file."""
        step = max(1, PIECE_BYTES // max(1, self.pitch))
        for row in range(0, self.rows if self.width else 0, step):
            for column in range(0, self.width, PIECE_BYTES):
                yield self._replace(
                    start=self.start + row * self.pitch + column,
                    rows=min(step, self.rows - row),
                    width=min(PIECE_BYTES, self.width - column),
                    at=self.at + row * self.buffer_pitch + column,
                )

    def fill(self, target: Array, reader: CheckedReader, file: DataFile) -> None:
        """`target` has shape `(rows, width)`."""
        if self.rows == 1:
            reader.read_into(file, self.start, target[0].data)
        else:
            span = np.empty((self.rows - 1) * self.pitch + self.width, np.uint8)
            reader.read_into(file, self.start, span.data)
            target[...] = np.ndarray(target.shape, np.uint8, span, 0, (self.pitch, 1))


class Assembly:
    """One device's shares. It reads them itself if it can, and else the caller hands them over."""

    def __init__(self, folder: Folder, shares: Sequence[Share]) -> None:
        self._url, self._shares = folder.url(), shares
        self._layouts: list[tuple[Shape, DType]] = []
        self._copies: list[Copy] = []
        self.reader: CheckedReader | None = None
        self.files = {cut.part.file.name: cut.part.file for share in shares for cut in share.cuts}
        for share in shares:
            if is_strings(share.dtype):
                self._plan_strings(share)
            else:
                self._plan(share)
        self._copies.sort()

    def _plan(self, share: Share) -> None:
        shape, axis = share.shape or (1,), share.axis
        rows, unit = math.prod(shape[:axis]), math.prod(shape[axis + 1 :]) * share.dtype.itemsize
        at, buffer = 0, len(self._layouts)
        self._layouts.append((share.shape, share.dtype))
        for part, first, last in share.cuts:
            start, width = part.members[0].offset + first * unit, (last - first) * unit
            pitch = (part.shape or (1,))[axis] * unit
            copy = Copy(part.file.name, start, pitch, rows, width, buffer, at, shape[axis] * unit)
            self._copies.append(copy)
            at += width

    def _plan_strings(self, share: Share) -> None:
        for part, _, _ in share.cuts:
            for _, start, size in part.members:
                buffer = len(self._layouts)
                self._copies.append(Copy(part.file.name, start, size, 1, size, buffer, 0, size))
                self._layouts.append(((size,), np.dtype(np.uint8)))

    def pieces(self) -> Iterator[Copy]:
        return (piece for copy in self._copies for piece in copy.pieces())

    def _new_buffers(self) -> list[Array]:
        return [np.empty(shape, dtype) for shape, dtype in self._layouts]

    def _target(self, copy: Copy) -> Array:
        memory = self._buffers[copy.buffer].reshape(-1).view(np.uint8)
        shape, strides = (copy.rows, copy.width), (copy.buffer_pitch, 1)
        return np.ndarray(shape, np.uint8, memory, copy.at, strides)

    def _read(self, reader: CheckedReader, buffers: list[Array]) -> None:
        self._buffers = buffers
        for copy in self._copies:
            for piece in [copy] if copy.rows == 1 and copy.width else copy.pieces():
                piece.fill(self._target(piece), reader, self.files[piece.file])

    def reaches(self, packed_folder: bytes) -> bool:
        """Whether this device sees the files. If it does not, it gets ready to `receive`."""
        folder = Folder.reach(packed_folder, {name: f.size for name, f in self.files.items()})
        if folder:
            self.reader = CheckedReader(folder)
        else:
            self._buffers = self._new_buffers()
        return folder is not None

    def receive(self, copies: Sequence[Copy], data: Array) -> None:
        """`data` is empty on the devices that it is not meant for."""
        for copy in copies if len(data) else ():
            target = self._target(copy)
            target[...], data = data[: target.size].reshape(target.shape), data[target.size :]

    def finish(self) -> tuple[Array, ...]:
        if self.reader:
            self._read(self.reader, self._new_buffers())
        buffers = iter(self._buffers)
        del self._buffers  # so that they become tensors with no copy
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
        shares = []
        for share, row in zip(wholes, lengths):
            part, start = share.cuts[0].part._replace(shape=(sum(row),)), sum(row[:rank])
            cuts = [Cut(part, start, start + row[rank])] if row[rank] else []
            shares.append(Share(np.dtype(np.uint8), (row[rank],), 0, cuts))
        super().__init__(folder, shares)
        self._outlines = [(share.shape, share.dtype) for share in wholes]
        self._lengths = lengths

    def _fill(self, parts: list[Array]) -> None:
        if self.reader:
            self._read(self.reader, parts)
        else:
            for part in reversed(parts):
                part[...] = self._buffers.pop()
        del self._buffers

    def finish(self) -> tuple[Array, ...]:
        link = current_link()
        joined = link.join_filled(link.call("load", (), None), self._lengths, self._fill)
        return tuple(np.ndarray(*outline, data) for outline, data in zip(self._outlines, joined))
