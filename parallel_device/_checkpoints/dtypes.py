"""Dtypes in the manifest, and variable-width strings as plain arrays."""

from __future__ import annotations

import itertools
import math
import re
from typing import Any

import numpy as np
from numpy.dtypes import StringDType

from pdev_core.base.arrays import Array, DType
from pdev_core.base.errors import CheckpointError

# Nothing else reaches `np.dtype`, which also knows objects, records and subarrays.
_FIXED_WIDTH = re.compile(r"[<>|]([biufcSU][1-9]\d{0,8}|[Mm]8(\[\d{0,9}[A-Za-z]{1,2}\])?)")
# Machines lay long doubles out differently under one `dtype.str`. This tells the layouts apart.
_LONG_DOUBLE_BITS = int(np.finfo(np.longdouble).nmant)
_BATCH = 1 << 16  # strings that are Python objects at one time


def is_strings(dtype: DType) -> bool:
    return isinstance(dtype, StringDType)


def dtype_to_json(dtype: Any) -> Any:
    if not is_strings(dtype):
        if dtype.isbuiltin == 2 or not _FIXED_WIDTH.fullmatch(dtype.str):  # 2 is user-defined
            raise TypeError(
                f"dtype {dtype} cannot be saved. Convert it with astype, or split records and "
                "mixed columns into one array each"
            )
        if dtype.char in "gG":
            return {"long_double": dtype.str, "mantissa_bits": _LONG_DOUBLE_BITS}
        return dtype.str
    options = {"coerce": bool(dtype.coerce)}
    if not hasattr(dtype, "na_object"):
        return options
    missing = dtype.na_object
    if isinstance(missing, float) and math.isnan(missing):
        return {**options, "na_object": {"float": "nan"}}
    if missing is None or isinstance(missing, str):
        return {**options, "na_object": missing}
    raise TypeError(f"{dtype} cannot be saved. Use None, np.nan or a string as na_object")


def dtype_from_json(entry: Any) -> DType:
    match entry:
        case str() if _FIXED_WIDTH.fullmatch(entry):
            return np.dtype(entry)
        case {"long_double": str(name), "mantissa_bits": int(bits)}:
            if bits != _LONG_DOUBLE_BITS:
                raise CheckpointError(
                    f"the checkpoint has long doubles with {bits} bits of mantissa, and this "
                    f"machine's have {_LONG_DOUBLE_BITS}. Convert them to float64 on a machine "
                    "like the one that saved them."
                )
            return dtype_from_json(name)
        case {"coerce": bool(coerce), "na_object": {"float": "nan"}}:
            return StringDType(na_object=np.nan, coerce=coerce)
        case {"coerce": bool(coerce), "na_object": None | str() as missing}:
            return StringDType(na_object=missing, coerce=coerce)
        case {"coerce": bool(coerce)} if len(entry) == 1:
            return StringDType(coerce=coerce)
    raise ValueError(f"unknown dtype {entry!r}")


def split_strings(strings: Array) -> dict[str, Array]:
    """String i is `bytes[offsets[i]:offsets[i + 1]]` in UTF-8, unless it is missing."""
    flat, text = strings.reshape(-1), bytearray()
    offsets, missing = np.zeros(flat.size + 1, "<i8"), np.zeros(flat.size, bool)
    for start in range(0, flat.size, _BATCH):
        items = flat[start : start + _BATCH].tolist()
        encoded = [item.encode() if isinstance(item, str) else b"" for item in items]
        missing[start : start + _BATCH] = [not isinstance(item, str) for item in items]
        offsets[start + 1 : start + 1 + _BATCH] = list(map(len, encoded))
        text += b"".join(encoded)
    np.cumsum(offsets, out=offsets)
    return {"offsets": offsets, "bytes": np.frombuffer(text, np.uint8), "missing": missing}


def join_strings(dtype: Any, offsets: Array, text: Array, missing: Array) -> Array:
    """A flat array from the bytes of `split_strings`' arrays. Bad ones are a ValueError."""
    offsets = offsets.view("<i8")
    if offsets[0] or offsets[-1] != len(text) or (offsets[1:] < offsets[:-1]).any():
        raise ValueError("their offsets are out of order")
    strings, data = np.empty(len(missing), dtype), text.data
    for start in range(0, len(strings), _BATCH):
        bounds = itertools.pairwise(offsets[start : start + _BATCH + 1].tolist())
        strings[start : start + _BATCH] = [str(data[a:b], "utf-8") for a, b in bounds]
    if missing.any():
        if not hasattr(dtype, "na_object"):
            raise ValueError("some are missing, which their dtype does not allow")
        strings[missing != 0] = dtype.na_object
    return strings
