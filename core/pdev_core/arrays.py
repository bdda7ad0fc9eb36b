"""Plain NumPy arrays: which ones tensors hold, how they travel, and who may write to one."""

import datetime
import pickle
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pdev_core.structure import is_array_list

Array = NDArray[Any]
Shape = tuple[int, ...]
DType = np.dtype[Any]

PYTHON_NUMBERS = (bool, int, float, complex)
SMALL_PRODUCT = 256 << 10  # bytes. `dot` is quicker to call than `matmul`, but clears its result


def check_dtype(dtype: DType) -> DType:
    if dtype.kind in "OV":
        raise TypeError(
            f"tensors hold booleans, numbers, strings, bytes and datetimes, not dtype {dtype}. "
            "Convert with astype, split records or mixed columns into one array each, or pack "
            "other objects for device.run."
        )
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def is_masked(value: Any) -> bool:
    # Importing numpy.ma to ask would slow every start.
    return "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray)


def as_array(value: Any, dtype: Any = None) -> Array:
    """`value` as an array that a tensor can hold. It may share `value`'s memory."""
    if is_masked(value):
        raise TypeError(
            "a tensor cannot hold a masked array, whose mask would be lost. Pass a.filled(value), "
            "or a.data and a.mask separately."
        )
    array = np.asarray(value, dtype)
    if array.dtype == object and dtype is None and not isinstance(value, np.ndarray):
        array = _without_objects(array)
    check_dtype(array.dtype)
    return array


def _without_objects(array: Array) -> Array:
    """Objects that are all of one sort, as pandas gives for text and nullable columns, or dates."""
    items = array.ravel().tolist()
    types = set(map(type, items))
    if types and types <= {datetime.date, datetime.datetime}:
        return array if any(getattr(x, "tzinfo", None) for x in items) else array.astype("M8")
    if types == {datetime.timedelta}:
        return array.astype("m8")
    plain = not types & {list, tuple} and is_array_list(items)
    return np.array(items).reshape(array.shape) if plain else array


def is_array_like(value: Any) -> bool:
    """Whether `value` stands for an array, and not for some other object."""
    if isinstance(value, (*PYTHON_NUMBERS, str, bytes)):
        return True
    return hasattr(type(value), "__array__") or is_array_list(value)


def common_dtype(dtypes: Sequence[Any]) -> DType:
    """The one dtype of values that are to share a tensor."""
    dtype: DType = np.result_type(*dtypes)
    return check_dtype(dtype)


def suit_blas(*arrays: Array) -> bool:
    """Whether these all have one dtype, and BLAS has it too."""
    return arrays[0].dtype.char in "fdFD" and all(x.dtype == arrays[0].dtype for x in arrays)


def same_values(a: Array, b: Array) -> bool:
    return bool(np.array_equal(a, b, equal_nan=a.dtype.kind in "fcmM"))


def broadcasts_to(given: Shape, shape: Shape) -> bool:
    return len(given) <= len(shape) and all(m in (1, n) for m, n in zip(given[::-1], shape[::-1]))


def split_lengths(length: int, parts: int) -> list[int]:
    """Those of `np.array_split`'s pieces."""
    return [length // parts + (part < length % parts) for part in range(parts)]


def stand_in(shape: Shape, dtype: Any) -> Array:
    """An array of this shape that takes no memory, for asking NumPy what an op would give."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


def encode(array: Array) -> Any:
    """A snapshot of a small array that pickles several times faster than the array does."""
    if array.dtype.hasobject:
        return pickle.dumps(array)
    return array.dtype.str, array.shape, array.tobytes()


def decode(encoded: Any) -> Array:
    if type(encoded) is bytes:
        array: Array = pickle.loads(encoded)
        return array
    dtype, shape, data = encoded
    return np.ndarray(shape, dtype, bytearray(data))


def _references(holder: Any, key: Any) -> int:
    return sys.getrefcount(holder[key])


def _base_references(array: Array) -> int:
    return sys.getrefcount(array.base)


# Measured, since what the interpreter itself adds to a count differs between versions.
_ALONE = _references([np.empty(1)], 0)
_BASE_ALONE = _base_references(np.empty(1)[:])


def is_sole_owner(holder: Any, key: Any) -> bool:
    """Whether `holder[key]` is the only way to reach its memory, so a write shows nowhere else.

    A buffer that is not an array (bytes, a segment) counts as private when it is writable: memory
    that other processes hold is always handed out read-only.
    """
    if _references(holder, key) > _ALONE:
        return False
    array = holder[key]
    if not (array.flags.writeable and array.flags.forc):
        return False
    while isinstance(array.base, np.ndarray):
        if _base_references(array) > _BASE_ALONE:
            return False
        array = array.base
    return array.base is None or type(array.base) is bytearray or hasattr(array, "holder_flag")


def make_writable(holder: Any, key: Any) -> Array:
    """`holder[key]`, replaced by a copy first if anything else can see its memory."""
    if not is_sole_owner(holder, key):
        holder[key] = holder[key].copy(order="K")
    array: Array = holder[key]
    return array


class Pin:
    """The base of an array whose memory another library shares, and so may change at any time."""

    def __init__(self, array: Array, owner: object) -> None:
        self.__array_interface__ = array.__array_interface__
        self.array, self.owner = array, weakref.ref(owner)


def pin(array: Array, owner: object) -> Array:
    return np.asarray(Pin(array, owner))


def pin_under(array: Any) -> Pin | None:
    while isinstance(array, np.ndarray):
        array = array.base
    return array if type(array) is Pin else None


def pinned_by(array: Array) -> object:
    """The tensor that writes to this memory in place, if there is one."""
    found = pin_under(array)
    return found and found.owner()


def unpinned(array: Array) -> Array:
    """An array that only changes when we change it."""
    return array if array.base is None or pin_under(array) is None else array.copy(order="K")
