"""The encodings in a TensorFlow checkpoint's index: a sorted table of protocol buffers.

Bytes that break a rule are a ValueError. No length is believed before it is checked.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import cramjam
import google_crc32c

_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER_BYTES, _TRAILER_BYTES = 48, 5
_MOST_SNAPPY_GAIN = 22  # its best is 64 bytes from 3
_MOST_KEY_GAIN = 64  # TensorFlow writes every 16th key in full


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)


def extend_crc(crc: int, data: bytes) -> int:
    return int(google_crc32c.extend(crc, data))


def masked(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


class Cursor:
    def __init__(self, data: bytes) -> None:
        self._data, self.position = data, 0

    def __bool__(self) -> bool:
        return self.position < len(self._data)

    def take(self, count: int) -> bytes:
        require(count <= len(self._data) - self.position, "a length runs past the end")
        self.position += count
        return self._data[self.position - count : self.position]

    def varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            (byte,) = self.take(1)
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("a number has no end")


class Message:
    """A protocol buffer, whose fields go by number."""

    def __init__(self, data: bytes) -> None:
        self._numbers: dict[int, int] = {}
        self._messages: defaultdict[int, list[bytes]] = defaultdict(list)
        cursor = Cursor(data)
        while cursor:
            field, wire_type = divmod(cursor.varint(), 8)
            if wire_type == 0:
                self._numbers[field] = cursor.varint()
            elif wire_type == 2:
                self._messages[field].append(cursor.take(cursor.varint()))
            else:
                require(wire_type in (1, 5), "a field has an unknown type")
                fixed = cursor.take(8 if wire_type == 1 else 4)
                self._numbers[field] = int.from_bytes(fixed, "little")

    def number(self, field: int, default: int = 0) -> int:
        return self._numbers.get(field, default)

    def message(self, field: int) -> Message:
        return Message(b"".join(self._messages[field]))

    def messages(self, field: int) -> list[Message]:
        return [Message(data) for data in self._messages[field]]


def _block(table: bytes, offset: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    end = offset + size
    require(end + _TRAILER_BYTES <= len(table) - _FOOTER_BYTES, "a block runs past the end")
    data, compression = table[offset:end], table[end]
    crc = int.from_bytes(table[end + 1 : end + _TRAILER_BYTES], "little")
    require(masked(extend_crc(0, table[offset : end + 1])) == crc, "a block fails its checksum")
    require(compression in (0, 1), "a block has an unknown compression")
    if compression:
        require(Cursor(data).varint() <= _MOST_SNAPPY_GAIN * size, "a block claims too many bytes")
        try:
            data = bytes(cramjam.snappy.decompress_raw(data))
        except cramjam.DecompressionError as error:
            raise ValueError(str(error)) from None
    restarts_bytes = 4 * int.from_bytes(data[-4:], "little") + 4
    require(restarts_bytes <= len(data), "a block has too many restart points")
    cursor, key, budget = Cursor(data[:-restarts_bytes]), b"", _MOST_KEY_GAIN * len(data)
    while cursor:
        shared, fresh, value_bytes = cursor.varint(), cursor.varint(), cursor.varint()
        budget -= shared
        require(shared <= len(key) and budget >= 0, "a key shares more than there is")
        key = key[:shared] + cursor.take(fresh)
        yield key, cursor.take(value_bytes)


def read_table(table: bytes) -> dict[bytes, bytes]:
    require(len(table) >= _FOOTER_BYTES and table.endswith(_MAGIC), "it does not end as one does")
    footer = Cursor(table[-_FOOTER_BYTES:])
    meta_offset, meta_size, offset, size = (footer.varint() for _ in range(4))
    list(_block(table, meta_offset, meta_size))  # for its checksum
    entries: dict[bytes, bytes] = {}
    end = 0
    for _, handle in _block(table, offset, size):
        cursor = Cursor(handle)
        start, count = cursor.varint(), cursor.varint()
        require(start >= end, "its blocks overlap")
        entries.update(_block(table, start, count))
        end = start + count
    return entries


def _ordered(value: int) -> bytes:
    count = (value if value >= 0 else ~value).bit_length() // 7 + 1
    flipped = value % (1 << 8 * count) ^ ((1 << count) - 1) << 7 * count
    return flipped.to_bytes(count, "big")


def slice_key(name: bytes, extents: Sequence[tuple[int, int]]) -> bytes:
    """The key of one piece of a sliced tensor. A whole axis is `(0, -1)`."""
    escapes = {0x00: b"\x00\xff", 0xFF: b"\xff\x00"}
    escaped = b"".join(escapes.get(byte, bytes([byte])) for byte in name)
    rank = len(extents).to_bytes((len(extents).bit_length() + 7) // 8, "big")
    numbers = b"".join(_ordered(number) for extent in extents for number in extent)
    return b"\x00" + escaped + b"\x00\x01" + bytes([len(rank)]) + rank + numbers
