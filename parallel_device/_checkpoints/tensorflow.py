"""TensorFlow's V2 checkpoints, read without TensorFlow."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from parallel_device._checkpoints.folder import PIECE_BYTES, Folder, damaged
from pdev_core.base.arrays import Array, DType, Shape, stand_in
from pdev_core.base.errors import CheckpointError

try:
    import ml_dtypes

    from parallel_device._checkpoints.tensorflow_index import (
        Cursor,
        Message,
        extend_crc,
        masked,
        read_table,
        require,
        slice_key,
    )
except ImportError as error:
    raise CheckpointError(
        f"reading a TensorFlow checkpoint needs {error.name}. Install it with "
        "pip install 'parallel-device[tensorflow-checkpoints]'."
    ) from error

# The numbers of fields, from TensorFlow's tensor_bundle.proto and the files that it imports.
_SHARDS, _ENDIANNESS, _VERSION, _MIN_CONSUMER = 1, 2, 3, 2
_DTYPE, _SHAPE, _SHARD, _OFFSET, _SIZE, _CRC, _SLICES = range(1, 8)
_DIMENSIONS, _DIMENSION_SIZE = 2, 1
_EXTENTS, _START, _LENGTH = 1, 1, 2

_STRING = 7
_DTYPES: dict[int, Any] = {
    **{1: "<f4", 2: "<f8", 19: "<f2", 8: "<c8", 18: "<c16", 10: bool, _STRING: object},
    **{6: "i1", 5: "<i2", 3: "<i4", 9: "<i8", 4: "u1", 17: "<u2", 22: "<u4", 23: "<u8"},
    **{11: "i1", 12: "u1", 13: "<i4", 15: "<i2", 16: "<u2"},  # quantized
    **{14: ml_dtypes.bfloat16, 24: ml_dtypes.float8_e5m2, 25: ml_dtypes.float8_e4m3fn},
    **{26: ml_dtypes.float8_e4m3fnuz, 27: ml_dtypes.float8_e4m3b11fnuz},
    **{28: ml_dtypes.float8_e5m2fnuz, 29: ml_dtypes.int4, 30: ml_dtypes.uint4},
    **{31: ml_dtypes.int2, 32: ml_dtypes.uint2},
}
_OTHER_NAMES = {_STRING: "string", 20: "resource", 21: "variant"}


class _Bundle:
    def __init__(self, folder: Folder, prefix: str) -> None:
        self.folder, self._prefix, self.url = folder, prefix, folder.url(f"{prefix}.index")
        self.table = read_table(folder.read_whole(f"{prefix}.index"))
        require(b"" in self.table, "it has no header")
        header = Message(self.table[b""])
        self._shards = header.number(_SHARDS)
        if header.number(_ENDIANNESS) or header.message(_VERSION).number(_MIN_CONSUMER) > 1:
            raise CheckpointError(
                f"{self.url} is big-endian, or of a newer format than this parallel-device reads. "
                "Read it with TensorFlow."
            )

    def data_file(self, entry: Message) -> str:
        require(entry.number(_SHARD) < self._shards, "a tensor is in a shard that does not exist")
        return f"{self._prefix}.data-{entry.number(_SHARD):05d}-of-{self._shards:05d}"


def _shape_of(entry: Message) -> Shape:
    dimensions = entry.message(_SHAPE).messages(_DIMENSIONS)
    return tuple(dimension.number(_DIMENSION_SIZE) for dimension in dimensions)


class _Entry:
    def __init__(self, bundle: _Bundle, name: bytes) -> None:
        self._bundle, self._name, self.key = bundle, name, name.decode(errors="surrogateescape")
        self._message = Message(bundle.table[name])
        self._code, self._slices = self._message.number(_DTYPE), self._message.messages(_SLICES)
        self.shapes: tuple[Shape, ...] = (_shape_of(self._message),)
        self.kind = "TensorFlow tensor"
        if len(self._slices) > 1:
            self.kind += f" in {len(self._slices)} slices"

    @property
    def dtype_name(self) -> str:
        if self._code in _DTYPES and self._code != _STRING:
            return str(self.dtype)
        return _OTHER_NAMES.get(self._code, f"type {self._code}")

    @property
    def dtype(self) -> DType:
        if self._code not in _DTYPES:
            is_known = self._code in _OTHER_NAMES
            why = "is not an array" if is_known else "this parallel-device does not know"
            raise CheckpointError(
                f"{self.key!r} in {self._bundle.url} is a TensorFlow {self.dtype_name}, which "
                f"{why}. Skip it, or read it with TensorFlow."
            )
        dtype: DType = np.dtype(_DTYPES[self._code])
        return dtype

    def read(self) -> Array:
        shape, dtype = self.shapes[0], self.dtype
        try:
            stand_in(shape, dtype)  # for NumPy's own limits
            pieces = self._pieces()
            self._check_sizes([entry for _, entry in pieces])
            if len(pieces) == 1:
                return self._read(pieces[0][1])
            whole = np.empty(shape, dtype)
            for index, entry in pieces:
                whole[index] = self._read(entry)
            return whole
        except ValueError as error:
            how = f"has a corrupted entry for {self.key!r} ({error})"
            raise damaged(self._bundle.url, how) from None

    def _pieces(self) -> list[tuple[tuple[slice, ...], Message]]:
        """Each stored piece's place in the whole, and its entry."""
        shape, pieces = self.shapes[0], []
        if not self._slices:
            return [((), self._message)]
        for piece in self._slices:
            extents = [(e.number(_START), e.number(_LENGTH, -1)) for e in piece.messages(_EXTENTS)]
            stored = self._bundle.table.get(slice_key(self._name, extents))
            require(stored is not None and len(extents) == len(shape), "a slice is missing")
            entry = Message(stored or b"")
            index = tuple(
                slice(start, start + length if length >= 0 else size)
                for (start, length), size in zip(extents, shape)
            )
            fits = _shape_of(entry) == tuple(cut.stop - cut.start for cut in index)
            inside = all(cut.stop <= size for cut, size in zip(index, shape))
            require(fits and inside and entry.number(_DTYPE) == self._code, "a slice does not fit")
            pieces.append((index, entry))
        _check_cover(shape, [index for index, _ in pieces])
        return pieces

    def _check_sizes(self, entries: list[Message]) -> None:
        """Before anything is allocated: each piece is as large as its shape, and is in its file."""
        folder = self._bundle.folder
        by_file: dict[str, list[Message]] = {}
        for entry in entries:
            count, size = math.prod(_shape_of(entry)), entry.number(_SIZE)
            is_text = self._code == _STRING
            fits = count + 4 <= size if is_text else count * self.dtype.itemsize == size
            require(fits, "its shape does not match its size")
            by_file.setdefault(self._bundle.data_file(entry), []).append(entry)
        for name, inside in by_file.items():
            ends = [entry.number(_OFFSET) + entry.number(_SIZE) for entry in inside]
            needed = max(*ends, sum(entry.number(_SIZE) for entry in inside))
            if (found := folder.size(name)) is None:
                raise damaged(folder.url(name), "is missing")
            if found < needed:
                how = f"has {found:,} bytes, and {self.key!r} needs {needed:,}"
                raise damaged(folder.url(name), how)

    def _read(self, entry: Message) -> Array:
        folder, name = self._bundle.folder, self._bundle.data_file(entry)
        start, size = entry.number(_OFFSET), entry.number(_SIZE)
        array, crc = np.empty(_shape_of(entry), self.dtype), 0
        if self._code == _STRING:
            try:
                crc = _fill_strings(array.reshape(-1), folder.read(name, start, start + size))
            except ValueError as error:
                raise damaged(folder.url(name), f"is corrupted at {self.key!r} ({error})") from None
        else:
            memory = array.reshape(-1).view(np.uint8)
            for at in range(0, size, PIECE_BYTES):
                data = folder.read(name, start + at, start + min(at + PIECE_BYTES, size))
                memory[at : at + len(data)] = np.frombuffer(data, np.uint8)
                crc = extend_crc(crc, data)
        if masked(crc) != entry.number(_CRC):
            raise damaged(folder.url(name), f"is corrupted: {self.key!r} fails its checksum")
        return array


def _check_cover(shape: Shape, indices: list[tuple[slice, ...]]) -> None:
    sizes = [math.prod(cut.stop - cut.start for cut in index) for index in indices]
    require(sum(sizes) == math.prod(shape), "its slices do not cover it")
    starts = np.array([[cut.start for cut in index] for index in indices], np.int64)
    stops = np.array([[cut.stop for cut in index] for index in indices], np.int64)
    for i in range(len(indices)):
        meets = np.maximum(starts[:i], starts[i]) < np.minimum(stops[:i], stops[i])
        require(not meets.all(axis=1).any(), "its slices overlap")


def _fill_strings(strings: Array, data: bytes) -> int:
    """Returns their CRC, which takes each length as a fixed-width number."""
    cursor = Cursor(data)
    lengths = [cursor.varint() for _ in range(len(strings))]
    require(cursor.position + 4 + sum(lengths) == len(data), "its strings do not fill it")
    fixed = b"".join(n.to_bytes(4 if n < 2**32 else 8, "little") for n in lengths)
    crc = extend_crc(extend_crc(0, fixed), data[cursor.position :])
    cursor.take(4)
    for i, length in enumerate(lengths):
        strings[i] = cursor.take(length)
    return crc


def read_entries(folder: Folder, prefix: str) -> dict[str, _Entry]:
    try:
        bundle = _Bundle(folder, prefix)
        # The header's key is empty, and those of slices start with a zero.
        entries = [_Entry(bundle, name) for name in bundle.table if name[:1] not in (b"", b"\0")]
    except ValueError as error:
        how = f"is cut short, corrupted or not a TensorFlow V2 index ({error})"
        raise damaged(folder.url(f"{prefix}.index"), how) from None
    return {entry.key: entry for entry in entries}
