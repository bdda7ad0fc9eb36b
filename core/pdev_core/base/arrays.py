"""Plain NumPy arrays: which ones tensors hold, what their shapes allow, and how they travel."""

import datetime
import functools
import operator
import pickle
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pdev_core.base.sites import warn
from pdev_core.base.trees import converts_to_array, is_array_list

Array = NDArray[Any]
Shape = tuple[int, ...]
DType = np.dtype[Any]

PYTHON_NUMBERS = (bool, int, float, complex)
SMALL_PRODUCT = 256 << 10  # bytes. `dot` is quicker to call than `matmul`, but clears its result


_WHAT_FITS = "tensors hold booleans, numbers, strings, bytes and datetimes"
_HOW_TO_FIT = (
    "Convert with astype, split records or mixed columns into one array each, or pack other "
    "objects for device.run."
)


def check_dtype(dtype: DType) -> DType:
    if dtype.kind in "OV":
        raise TypeError(f"{_WHAT_FITS}, not dtype {dtype}. {_HOW_TO_FIT}")
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def is_masked(value: Any) -> bool:
    # Importing numpy.ma to ask would slow every start.
    return "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray)


def as_array(value: Any, dtype: Any = None) -> Array:
    """`value` as an array that a tensor can hold. It may share `value`'s memory."""
    if getattr(type(value), "_stays_on_devices", False):  # To read it would cut its gradient.
        raise TypeError("this does not take a global array. Pass x.local, or np.asarray(x).")
    if is_masked(value):
        raise TypeError(
            "a tensor cannot hold a masked array, whose mask would be lost. Pass a.filled(value), "
            "or a.data and a.mask separately."
        )
    if isinstance(value, np.ndarray) and type(value).__mul__ is not np.ndarray.__mul__:
        warn(
            f"a tensor acts as a plain array, so the operators of this {type(value).__name__}, "
            "such as *, change their meaning. Pass np.asarray(a), and use @ for a matrix product."
        )
    array = np.asarray(value, dtype)
    if array.dtype == object and dtype is None and not isinstance(value, np.ndarray):
        array = _without_objects(array)
        if array.dtype == object and array.size:
            names = " and ".join(sorted({type(x).__name__ for x in array.flat}))
            raise TypeError(f"{_WHAT_FITS}, not dtype object (here {names}). {_HOW_TO_FIT}")
    check_dtype(array.dtype)
    return array


def _without_objects(array: Array) -> Array:
    """Convert objects that are all of one sort, such as dates or pandas' nullable columns."""
    items = array.ravel().tolist()
    types = set(map(type, items))
    if {kind.__name__ for kind in types} in ({"Timestamp"}, {"Timedelta"}):  # They are pandas'.
        has_zone = any(getattr(x, "tzinfo", None) for x in items)
        return array if has_zone else np.reshape([x.to_numpy() for x in items], array.shape)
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
    return converts_to_array(type(value)) or is_array_list(value)


def common_dtype(dtypes: Sequence[Any]) -> DType:
    """The one dtype of values that are to share a tensor."""
    dtype: DType = np.result_type(*dtypes)
    return check_dtype(dtype)


def is_incomplete(dtype: DType) -> bool:
    """Whether this dtype leaves a string's length or a time's unit for the data to decide."""
    return not dtype.itemsize or (dtype.kind in "mM" and np.datetime_data(dtype)[0] == "generic")


def suit_blas(*arrays: Array) -> bool:
    """Whether these all have one dtype, and BLAS has it too."""
    return arrays[0].dtype.char in "fdFD" and all(x.dtype == arrays[0].dtype for x in arrays)


def same_values(a: Array, b: Array) -> bool:
    return bool(np.array_equal(a, b, equal_nan=a.dtype.kind in "fcmM"))


def broadcasts_to(given: Shape, shape: Shape) -> bool:
    return len(given) <= len(shape) and all(m in (1, n) for m, n in zip(given[::-1], shape[::-1]))


def split_lengths(length: int, parts: int) -> list[int]:
    """The lengths of `np.array_split`'s pieces."""
    return [length // parts + (part < length % parts) for part in range(parts)]


def stand_in(shape: Shape, dtype: Any) -> Array:
    """An array of this shape that takes no memory, for asking NumPy what an op would give."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


def ufunc_at(ufunc: np.ufunc, x: Any, index: Any, *values: Any) -> None:
    """`ufunc.at`, which is 40 times slower for a dtype that was unpickled, though it is equal."""

    def usual(a: Any) -> Any:
        return a.view(a.dtype.str) if type(a) is np.ndarray and a.dtype.kind in "biufc" else a

    ufunc.at(usual(x), index, *map(usual, values))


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


@functools.cache
def private_part(name: str, loss: str) -> Any:
    """What NumPy keeps under a name that it may change, or None after saying what is lost."""
    try:
        return operator.attrgetter(name)(np)
    except AttributeError:  # A warning would be blamed on the op that happens to be running.
        print(f"NumPy {np.__version__} has no {name}, so {loss}.", file=sys.stderr)
        return None
