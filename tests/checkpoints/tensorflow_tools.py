"""What the TensorFlow fixtures hold, and a writer for an index's table."""

import cramjam
import google_crc32c
import ml_dtypes
import numpy as np

NUMBERS = "f2 f4 f8 c8 c16 i1 i2 i4 i8 u1 u2 u4 u8 ?".split()  # noqa: SIM905
WORDS = [b"", b"a", "naïve".encode(), b"nul\0", b"\xff" * 200, b"end"]

WHOLE = {
    **{
        f"dtypes/{np.dtype(code).name}": (np.arange(6).reshape(2, 3) * 21).astype(code)
        for code in [*NUMBERS, ml_dtypes.bfloat16]
    },
    "dtypes/float8_e5m2": np.array([0.5, -96]).astype(ml_dtypes.float8_e5m2),
    "dtypes/float8_e4m3fn": np.array([0.5, -96]).astype(ml_dtypes.float8_e4m3fn),
    "dtypes/string": np.array(WORDS, object).reshape(3, 2),
    "complex": np.array([1 - 2j, np.nan], "c8"),
    "empty": np.zeros((0, 3), "f4"),
    "no strings": np.zeros(0, object),
    "one string": np.array(b"only", object),
    "scalar": np.array(-7, "i8"),
    "слой 1/w": np.array([-1.5, 3.0]),
}
# Each with its slices, as "start,length" for each axis. Starts past 63 and 8191 have longer keys.
SLICED = {
    "rows": (np.arange(400, dtype="f4").reshape(200, 2), ["0,100:-", "100,100:-"]),
    "grid": (np.arange(20, dtype="i4").reshape(4, 5), ["0,4:0,2", "0,1:2,3", "1,3:2,3"]),
    "long": ((np.arange(8200) % 251).astype("u1"), ["0,63", "63,1", "64,8128", "8192,8"]),
    "words": (np.array(WORDS, object), ["0,4", "4,2"]),
}
EXPECTED = {**WHOLE, **{name: whole for name, (whole, _) in SLICED.items()}}


def varint(number):
    low, rest = number & 0x7F, number >> 7
    return bytes([low | 0x80]) + varint(rest) if rest else bytes([low])


def block_of(entries):
    return b"".join(
        varint(0) + varint(len(key)) + varint(len(value)) + key + value for key, value in entries
    ) + bytes([0, 0, 0, 0, 1, 0, 0, 0])


def write_table(entries, snappy=False, spoil=lambda block: block):
    """A table with five entries to a block. `spoil` sees each block before it gets its checksum."""
    table = bytearray()

    def add(entries):
        block = block_of(entries)
        block = spoil(bytes(cramjam.snappy.compress_raw(block)) if snappy else block)
        handle, block = varint(len(table)) + varint(len(block)), block + bytes([snappy])
        crc = google_crc32c.value(block)
        table.extend(block + (((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32).to_bytes(4, "little"))
        return handle

    items = sorted(entries.items())
    groups = [items[start : start + 5] for start in range(0, len(items), 5)]
    index = [(group[-1][0], add(group)) for group in groups]
    footer = (add([]) + add(index)).ljust(40, b"\0")
    return bytes(table) + footer + (0xDB4775248B80FB57).to_bytes(8, "little")
