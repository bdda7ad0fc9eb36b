"""An array of the worker's library, which behaves as NumPy's does.

Only a library that is `like_numpy` is ever written in place. For any other, a write gives the
*root* a new native array, and a view finds its elements there again by its *layout*: a NumPy array
of bytes that is never filled, and has the view's shape, strides and offset.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.lib.mixins import NDArrayOperatorsMixin

from pdev_core.backends.library import library
from pdev_core.base.arrays import Array, DType, Shape, stand_in
from pdev_core.base.ownership import is_only_holder
from pdev_core.base.trees import substitute
from pdev_core.runtime.worker import here

Function = Callable[..., Any]

TABLE: dict[Any, Function] = {}  # what stands for each function that NumPy hands over
MAKERS: dict[Any, Function] = {}  # and for those that it does not, in a translation

_METHODS = """
    all any argmax argmin argpartition argsort clip conj conjugate cumprod cumsum diagonal dot max
    mean min nonzero prod ravel repeat round searchsorted squeeze std sum swapaxes take trace var
"""


def implements(*functions: Any) -> Callable[[Function], Function]:
    def enter(implementation: Function) -> Function:
        TABLE.update(dict.fromkeys(functions, implementation))
        return implementation

    return enter


class DeviceArray(NDArrayOperatorsMixin):
    base = None

    def __init__(self, native: Any) -> None:
        self._native = native
        self.shape: Shape = tuple(native.shape)
        self.dtype: DType = library.numpy_dtype(native)
        self._layout: Array | None = None
        self._root: DeviceArray | None = None
        self._seen: Any = None  # the root's native array, when this view was last cut from it

    @property
    def native(self) -> Any:
        root = self._root
        if root is not None and root._native is not self._seen:
            self._native, self._seen = gather(root, self._places()).native, root._native
        return self._native

    @property
    def owner(self) -> DeviceArray:
        """The array whose memory this one lies in."""
        if library.like_numpy and self._native.base is not None:
            return DeviceArray(self._native.base)
        return self if self._root is None else self._root

    @property
    def layout(self) -> Array:
        if self._layout is None:
            make: Any = stand_in if library.like_numpy else np.empty  # its views are its own
            self._layout = make(self.shape, np.uint8)
        return self._layout

    def _places(self, layout: Array | None = None) -> Any:
        """Where the elements of a layout lie in the flattened root."""
        layout = self.layout if layout is None else layout
        root = self if self._root is None else self._root
        return grid(layout.ctypes.data - root.layout.ctypes.data, layout.shape, layout.strides)

    def viewed(self, layout: Array, same: DeviceArray | None = None) -> DeviceArray:
        """The view that has this layout. `same` has its elements, if there is a quick way there."""
        root = self if self._root is None else self._root
        if same is None:
            same = gather(root, self._places(layout))
        view = DeviceArray(same.native)
        if not library.like_numpy and np.may_share_memory(layout, root.layout):
            view._layout, view._root, view._seen = layout, root, root._native
        return view

    def assign(self, value: Any) -> None:
        value = on_device(value, self.dtype)
        if value.shape != self.shape:
            value = np.broadcast_to(without_leading_ones(value, self.ndim), self.shape)
        if library.like_numpy:
            self._native[...] = value.native
        elif self._root is None:
            self._native = value.native
        else:
            self._root.assign(scatter(self._root, self._places(), value))

    @property
    def flags(self) -> Any:
        """What `make_writable` asks. A view, or memory that others can see, needs a copy first."""
        if not library.like_numpy:
            alone, flags = self._root is None, self.layout.flags
        else:
            alone = is_only_holder(self, "_native") and (
                self._native.base is None or is_only_holder(self._native, "base")
            )
            flags = self._native.flags
        c, f = flags.c_contiguous, flags.f_contiguous
        return SimpleNamespace(
            writeable=alone, forc=c or f, fnc=0, contiguous=c, c_contiguous=c, f_contiguous=f
        )

    # NumPy's protocols

    def __array__(self, *args: Any, **kwargs: Any) -> Array:
        raise library.lacks("this op, whose kernel converts the device's array to NumPy's")

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return TABLE[np.ufunc](ufunc, method, *inputs, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return TABLE[None](function, *args, **kwargs)

    def __reduce__(self) -> Any:
        return _arrived, (self.to_host(),)

    def to_host(self) -> Array:
        return library.to_host(self.native)

    # The rest of ndarray

    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))
    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: self.size * self.itemsize)
    T = property(np.transpose)
    mT = property(np.matrix_transpose)
    real = property(np.real)
    imag = property(np.imag)
    flat = property(lambda self: _Flat(self))

    @property
    def strides(self) -> Shape:
        if library.like_numpy:
            return tuple(self._native.strides)
        return tuple(stride * self.itemsize for stride in self.layout.strides)

    def __getattr__(self, name: str) -> Any:
        if name not in _METHODS.split():
            raise AttributeError(name)
        return lambda *args, **kwargs: getattr(np, name)(self, *args, **kwargs)

    def __len__(self) -> int:
        return len(self.layout)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        return TABLE[operator.getitem](self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        TABLE[operator.setitem](self, key, value)

    def __bool__(self) -> bool:
        return bool(self.to_host())

    def __int__(self) -> int:
        return int(self.to_host())

    def __index__(self) -> int:
        return operator.index(self.to_host())

    def __float__(self) -> float:
        return float(self.to_host())

    def __format__(self, spec: str) -> str:
        return format(self.to_host(), spec)

    def __repr__(self) -> str:
        return str(self.to_host())

    def item(self) -> Any:
        return self.to_host().item()

    def tolist(self) -> Any:
        return self.to_host().tolist()

    def astype(
        self, dtype: Any, order: Any = "K", casting: Any = "unsafe", subok: Any = 1, copy: Any = 1
    ) -> DeviceArray:
        dtype = np.dtype(dtype)
        if dtype == self.dtype:
            return self.copy() if copy else self
        np.empty(0, self.dtype).astype(dtype, casting=casting)  # for NumPy's errors and warnings
        if self.dtype.kind == "c" and dtype.kind == "b":
            return self != 0  # type: ignore[no-any-return]
        drops_imaginary = self.dtype.kind == "c" and dtype.kind != "c"
        return api("astype", self.real if drops_imaginary else self, dtype)  # type: ignore[no-any-return]

    def copy(self, order: Any = "C") -> DeviceArray:
        return DeviceArray(self._native.copy() if library.like_numpy else self.native)

    def view(self, dtype: Any = None) -> DeviceArray:
        if dtype is None or dtype == self.dtype:
            return self.viewed(self.layout, self)
        dtype = np.dtype(dtype)
        if library.like_numpy:
            return DeviceArray(self._native.view(library.dtype(dtype)))
        if {dtype.kind, self.dtype.kind} == {"i", "u"} and dtype.itemsize == self.itemsize:
            return self.astype(dtype)
        raise library.lacks(f"a view of {self.dtype} as {dtype}")

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> Any:
        is_one_argument = len(axes) == 1 and not isinstance(axes[0], int)
        return np.transpose(self, axes[0] if is_one_argument else axes or None)

    def flatten(self, order: Any = "C") -> Any:
        return np.ravel(self, order).copy()

    def fill(self, value: Any) -> None:
        self.assign(value)

    def sort(self, *args: Any, **kwargs: Any) -> None:
        self.assign(np.sort(self, *args, **kwargs))

    def partition(self, *args: Any, **kwargs: Any) -> None:
        self.assign(np.partition(self, *args, **kwargs))

    def byteswap(self) -> None:
        raise library.lacks("byteswap")


class _Flat:
    def __init__(self, array: Any) -> None:
        self._array = array

    def __getitem__(self, index: Any) -> Any:
        return self._array.ravel()[index].copy()

    def __setitem__(self, index: Any, values: Any) -> None:
        flat, values = self._array.flatten(), on_device(values, self._array.dtype).ravel()
        if values.size:  # and they repeat, if there are too few
            flat[index] = np.resize(values, flat[index].shape)
            self._array.assign(flat.reshape(self._array.shape))


def _arrived(array: Array) -> Any:
    return array if here.plugin is None else on_device(array)


def to_host(argument: Any) -> Any:
    return substitute(argument, DeviceArray, DeviceArray.to_host)


def into(out: Any, result: Any) -> Any:
    """What a function returns, given its `out` argument."""
    if out is None:
        return result
    if isinstance(out, DeviceArray):
        out.assign(result)
    else:  # NumPy's, which a user's kernel made
        out[...] = result.to_host()
    return out


def _native(x: Any) -> Any:
    return library.dtype(x) if isinstance(x, np.dtype) else on_device(x).native


def wrapped(result: Any) -> Any:
    if isinstance(result, (tuple, list)):
        items = list(map(wrapped, result))
        return result._make(items) if hasattr(result, "_make") else type(result)(items)
    if isinstance(result, library.array_type):
        return DeviceArray(result)
    return on_device(result) if isinstance(result, (np.ndarray, np.generic)) else result


def library_function(name: str) -> Any:
    try:
        return operator.attrgetter(name)(library.xp)
    except AttributeError:
        return None


def api(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call one of the library's functions, with our arrays and NumPy's dtypes."""
    function = library_function(name)
    if function is None:
        raise library.lacks(name)
    return call_library(name, function, args, kwargs)


def call_library(name: str, function: Function, args: Any, kwargs: Any) -> Any:
    args, kwargs = substitute((args, kwargs), (DeviceArray, np.ndarray, np.dtype), _native)
    try:
        return wrapped(function(*args, **kwargs))
    except (TypeError, NotImplementedError) as error:
        raise library.lacks(f"{name} for these arguments ({error})") from error


def on_device(x: Any, dtype: Any = None) -> Any:
    if isinstance(x, DeviceArray):
        return x if dtype is None else x.astype(dtype, copy=False)
    if isinstance(x, (list, tuple)) and holds_device_array(x):
        return np.stack([on_device(item, dtype) for item in x])
    array = np.asarray(x, dtype)
    if array.ndim:
        return DeviceArray(library.from_host(array))
    return api("full", (), array.item(), dtype=array.dtype, **library.where)


def holds_device_array(x: Any) -> bool:
    if isinstance(x, (list, tuple)):
        return any(map(holds_device_array, x))
    return isinstance(x, DeviceArray)


def without_leading_ones(x: Any, ndim: int) -> Any:
    extra = x.ndim - ndim
    return x.reshape(x.shape[extra:]) if extra > 0 and set(x.shape[:extra]) == {1} else x


def with_axis(x: Any, axis: Any) -> tuple[Any, int]:
    """An array and one of its axes. NumPy flattens it if it has none, or if `axis` is None."""
    x = on_device(x)
    x = x.ravel() if axis is None or not x.ndim else x
    return x, normalize_axis_index(axis or 0, x.ndim)


def count_to(stop: int) -> Any:
    return api("arange", stop, dtype=np.dtype(np.intp), **library.where)


def grid(offset: int, shape: Shape, strides: Shape) -> Any:
    places = on_device(offset, np.intp)
    for length, stride in zip(shape, strides):
        places = api("reshape", places, (*places.shape, 1)) + count_to(length) * stride
    return places


def _flat(x: Any) -> Any:
    return api("reshape", x, (x.size,))


def gather(x: Any, places: Any) -> Any:
    """The elements at these places of the flattened `x`."""
    if not places.size:
        return np.empty_like(x, shape=places.shape)
    return api("reshape", api("take", _flat(x), _flat(places), axis=0), places.shape)


def scatter(x: Any, places: Any, values: Any, combine: Any = None) -> Any:
    """A new `x` with `values` at these places. Of several for one place the last stays, or else
    `combine` makes one of them all. The standard has no such function, so each element of `x`
    looks itself up among the sorted places."""
    if not places.size:
        return x
    order = np.argsort(_flat(places), stable=True)
    places, values = gather(places, order), gather(values, order)
    step = 1
    while combine is not None and (same := places[step:] == places[:-step]).any():
        combined = np.where(same, combine(values[:-step], values[step:]), values[step:])
        values, step = np.concatenate([values[:step], combined]), 2 * step
    everywhere = count_to(x.size).reshape(x.shape)
    last = np.maximum(np.searchsorted(places, everywhere, side="right") - 1, 0)
    return np.where(gather(places, last) == everywhere, gather(values, last), x)
