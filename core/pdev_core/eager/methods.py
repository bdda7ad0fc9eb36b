"""The operators and methods that tensors and global arrays share. Higher layers do the work."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self, cast

import numpy as np

from pdev_core.base.arrays import Array, DType, check_dtype, is_array_like
from pdev_core.base.copies import watched
from pdev_core.base.sites import knows_the_library, warn
from pdev_core.eager import foreign
from pdev_core.model.op import Attrs
from pdev_core.model.scalars import Scalar

Binary = Callable[[Any, Any], Any]
_NATIVE_ONLY = "Devices hold only their own byte order, so convert it with np.asarray first."


@dataclasses.dataclass(frozen=True, slots=True)
class ArrayApi:
    """What the methods are made of. `numpy_api` provides it for tensors."""

    operators: Mapping[np.ufunc, Callable[..., Any]]  # Each applies its ufunc, with no keywords.
    compare: Callable[[np.ufunc, Any, Any], Any]  # It also takes what has nothing in common.
    in_place: Callable[[np.ufunc, Any, Any], Any]
    call_ufunc: Callable[[np.ufunc, str, Sequence[Any], Attrs], Any]
    call_function: Callable[[Callable[..., Any], Sequence[Any], Attrs], Any]
    call_like: Callable[[Any, Callable[..., Any], Sequence[Any], Attrs], Any]
    get_item: Binary
    set_item: Callable[[Any, Any, Any], None]
    flat: Callable[[Any], Any]
    astype: Callable[[Any, DType, str, str], Any]
    view: Callable[[Any, DType], Any]
    byteswap: Callable[[Any, bool], Any]
    unpickle: Callable[[Array], Any]


def _declines(other: Any) -> bool:
    """Whether an operator should leave it to `other`."""
    if getattr(type(other), "__array_ufunc__", True) is None:
        return True
    return not (is_array_like(other) or isinstance(other, (list, tuple)))


def _is_foreign(x: Any) -> bool:
    """Whether it is another library's array, such as a frame, to which NumPy leaves a ufunc."""
    is_known = isinstance(x, (ArrayMethods, np.ndarray, float, int)) or type(x) is Scalar
    return not is_known and getattr(x, "__array_ufunc__", None) is not None


def _binary(ufunc: np.ufunc) -> Binary:
    def method(self: ArrayMethods, other: Any) -> Any:
        if _is_foreign(other):
            return self._with_foreign(ufunc, self, other)
        try:
            return self._api.operators[ufunc](self, other)
        except TypeError:
            if _declines(other):
                return NotImplemented
            if ufunc not in (np.equal, np.not_equal):
                raise
        # Unlike their ufuncs, `==` and `!=` also compare what has nothing in common.
        return self._api.compare(ufunc, self, other)

    return method


def _operators(ufunc: np.ufunc) -> tuple[Binary, Binary, Binary]:
    """An operator's plain, reflected and in-place methods."""

    def reflected(self: ArrayMethods, other: Any) -> Any:
        if _is_foreign(other):
            return self._with_foreign(ufunc, other, self)
        return self._api.operators[ufunc](other, self)

    def in_place(self: ArrayMethods, other: Any) -> Any:
        return self._api.in_place(ufunc, self, other)

    return _binary(ufunc), reflected, in_place


def _unary(ufunc: np.ufunc) -> Callable[[Any], Any]:
    def method(self: ArrayMethods) -> Any:
        return self._api.operators[ufunc](self)

    return method


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    """The `ndarray` method that is this NumPy function with the array first."""

    def method(self: ArrayMethods, *args: Any, **kwargs: Any) -> Any:
        return self._as_scalar_if_one(self._api.call_function(function, (self, *args), kwargs))

    method.__name__ = function.__name__
    method.__doc__ = f"`numpy.{function.__name__}` of each device's array."
    return method


def _set_imag(self: ArrayMethods, value: Any) -> None:
    if self.dtype.kind != "c":
        raise TypeError(f"a tensor of {self.dtype} has no imaginary part to set")
    self.imag[...] = value


def _on_the_value(name: str) -> Callable[..., Any]:
    def method(self: ArrayMethods, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.numpy(), name)(*args, **kwargs)

    method.__name__ = name
    method.__doc__ = f"`ndarray.{name}` of the one value that `numpy()` reads."
    return method


def _absent(advice: str) -> Any:
    """An attribute of `ndarray` that a tensor cannot have."""

    def refuse(self: ArrayMethods, *value: Any) -> None:
        raise AttributeError(advice)

    return property(refuse, refuse)


class ArrayMethods:
    __slots__ = ()
    _api: ClassVar[ArrayApi]

    # A subclass provides these.

    @property
    def dtype(self) -> DType:
        raise NotImplementedError

    def _is_scalar(self) -> bool:
        """Whether NumPy would have a scalar here, and not an array."""
        raise NotImplementedError

    def numpy(self) -> Array:
        raise NotImplementedError

    def _converted(self) -> Array:
        """`numpy()`, for a conversion that the user may not know of. Tapes are told of it."""
        raise NotImplementedError

    def _is_one_array(self) -> bool:
        """Whether it is not one for each device."""
        raise NotImplementedError

    def _is_in_global_array(self) -> bool:
        """Whether it is one, or is a view of one such as a row."""
        raise NotImplementedError

    def __len__(self) -> int:
        raise NotImplementedError

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    def _as_scalar_if_one(self, result: Any) -> Any:
        """A scalar's methods give scalars, and not 0-d arrays that `+=` would change in place."""
        return result

    # Other libraries

    @property
    def __pandas_priority__(self) -> int:
        return foreign.pandas_priority()

    def _with_foreign(self, ufunc: np.ufunc, *inputs: Any, **options: Any) -> Any:
        if self._is_one_array():  # No other library has a result for each device.
            foreign.warn_of_lost_type(next(filter(_is_foreign, inputs)))
        return self._api.call_ufunc(ufunc, "__call__", inputs, options)

    # Reading and copying

    def to_numpy(self) -> Array:
        """`numpy()`, under the name by which matplotlib and pandas look for it."""
        return self._converted()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("reading a tensor always copies it; leave out copy=False")
        array = self._converted()
        foreign.refuse_mask_as_positions(array.dtype, dtype)
        if dtype is not None and array.dtype != dtype:
            return array.astype(dtype)
        stands_for_it = copy is None and self._is_in_global_array()
        return (
            watched(array) if stands_for_it and not knows_the_library(sys._getframe(1)) else array
        )

    item = _on_the_value("item")
    tobytes = _on_the_value("tobytes")
    tofile = _on_the_value("tofile")
    dump = _on_the_value("dump")
    dumps = _on_the_value("dumps")

    def tolist(self) -> Any:
        return self._converted().tolist()

    def __reduce__(self) -> tuple[Any, ...]:
        return self._api.unpickle, (self.numpy(),)

    def __copy__(self) -> Self:
        return self.copy("K")

    def __deepcopy__(self, memo: Any) -> Self:
        return self.__copy__()

    def __dlpack_device__(self, /) -> tuple[int, int]:
        return 1, 0  # DLPack's device type for a CPU, and its number.

    # NumPy's functions

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method == "__call__" and "out" not in kwargs and any(map(_is_foreign, inputs)):
            return self._with_foreign(ufunc, *inputs, **kwargs)
        return self._api.call_ufunc(ufunc, method, inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Attrs) -> Any:
        return self._api.call_like(self, function, args, kwargs)

    # Indexing

    def __getitem__(self, index: Any) -> Self:
        item: Self = self._api.get_item(self, index)
        return item

    def __setitem__(self, index: Any, value: Any) -> None:
        self._api.set_item(self, index, value)

    def __delitem__(self, index: Any) -> None:
        raise ValueError("cannot delete array elements: use np.delete, which gives a new tensor")

    @property
    def flat(self) -> Any:
        return self._api.flat(self)

    @flat.setter
    def flat(self, value: Any) -> None:
        self.flat[:] = value

    def __iter__(self) -> Iterator[Self]:
        return (self[row] for row in range(len(self)))

    def __contains__(self, item: Any) -> bool:
        return bool((self == item).any())

    # Operators

    __add__, __radd__, __iadd__ = _operators(np.add)
    __sub__, __rsub__, __isub__ = _operators(np.subtract)
    __mul__, _times, __imul__ = _operators(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(np.remainder)
    _power, __rpow__, __ipow__ = _operators(np.power)
    __matmul__, __rmatmul__, __imatmul__ = _operators(np.matmul)
    __and__, __rand__, __iand__ = _operators(np.bitwise_and)
    __or__, __ror__, __ior__ = _operators(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(np.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _operators(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _operators(np.right_shift)
    __divmod__, __rdivmod__ = _operators(np.divmod)[:2]
    __lt__ = _binary(np.less)
    __le__ = _binary(np.less_equal)
    __gt__ = _binary(np.greater)
    __ge__ = _binary(np.greater_equal)
    __eq__ = _binary(np.equal)
    __ne__ = _binary(np.not_equal)
    __neg__ = _unary(np.negative)
    __pos__ = _unary(np.positive)
    __abs__ = _unary(np.absolute)
    __invert__ = _unary(np.invert)

    def __pow__(self, exponent: Any) -> Any:
        if type(exponent) is int and exponent == 2:  # NumPy's operator takes this short cut too
            return self._api.operators[np.square](self)
        return self._power(exponent)

    def __rmul__(self, other: Any) -> Any:
        if type(other) in (list, tuple, str) and self.dtype.kind in "iu" and self._is_scalar():
            return NotImplemented  # so that `[0] * n` repeats the list, as for NumPy's integers
        return self._times(other)

    def __round__(self, decimals: int | None = None) -> Any:
        return round(self.item()) if decimals is None else self.round(decimals)

    # The methods of `ndarray`

    all = _method(np.all)
    any = _method(np.any)
    argmax = _method(np.argmax)
    argmin = _method(np.argmin)
    argpartition = _method(np.argpartition)
    argsort = _method(np.argsort)
    choose = _method(np.choose)
    cumprod = _method(np.cumprod)
    cumsum = _method(np.cumsum)
    diagonal = _method(np.diagonal)
    dot = _method(np.dot)
    max = _method(np.max)
    mean = _method(np.mean)
    min = _method(np.min)
    nonzero = _method(np.nonzero)
    prod = _method(np.prod)
    put = _method(np.put)
    ravel = _method(np.ravel)
    repeat = _method(np.repeat)
    round = _method(np.round)
    searchsorted = _method(np.searchsorted)
    squeeze = _method(np.squeeze)
    std = _method(np.std)
    sum = _method(np.sum)
    swapaxes = _method(np.swapaxes)
    take = _method(np.take)
    trace = _method(np.trace)
    var = _method(np.var)
    _reshaped = _method(np.reshape)
    T = property(_method(np.transpose))
    mT = property(_method(np.matrix_transpose))
    real = property(_method(np.real), lambda self, value: self.real.__setitem__(..., value))
    imag = property(_method(np.imag), _set_imag)

    base = ctypes = data = flags = getfield = setfield = setflags = strides = _absent(
        "a tensor does not show how its devices lay out their memory. Read it with np.asarray(t), "
        "or use device.run, whose function gets each device's real array."
    )
    resize = _absent("a tensor cannot be resized in place: use t = np.resize(t, shape)")

    def astype(
        self,
        dtype: Any,
        order: str = "K",
        casting: str = "unsafe",
        subok: bool = True,
        copy: bool = True,
    ) -> Self:
        check_dtype(np.dtype(dtype))
        if not np.dtype(dtype).isnative:
            if self._is_in_global_array():  # It can only be wanted for output.
                return cast(Self, self._converted().astype(dtype, order, casting))  # type: ignore[call-overload]
            warn(f"this has the right values, but not the bytes of {dtype}. {_NATIVE_ONLY}")
        if not copy and order == "K" and self.dtype == dtype:
            return self
        converted: Self = self._as_scalar_if_one(
            self._api.astype(self, np.dtype(dtype), order, casting)
        )
        return converted

    def byteswap(self, inplace: bool = False) -> Any:
        return self._api.byteswap(self, inplace)

    def clip(self, min: Any = None, max: Any = None, out: Any = None, **kwargs: Any) -> Any:
        return np.clip(self, min, max, out=out, **kwargs)

    def compress(self, condition: Any, axis: int | None = None, out: Any = None) -> Any:
        return np.compress(condition, self, axis, out)

    def conjugate(self) -> Any:
        """As for an array, a real tensor's is the tensor itself."""
        return self if self.dtype.kind in "biuf" else np.conjugate(self)

    conj = conjugate

    def copy(self, order: str = "C") -> Self:
        copied: Self = self._api.call_function(np.copy, (self, order), {})
        return cast(Self, self._as_scalar_if_one(copied))

    def fill(self, value: Any) -> None:
        self[...] = value

    def flatten(self, order: str = "C") -> Any:
        return self.ravel(order).copy()

    def partition(self, *args: Any, **kwargs: Any) -> None:
        self[...] = np.partition(self, *args, **kwargs)

    def reshape(self, *shape: Any, **kwargs: Any) -> Any:
        return self._reshaped(shape[0] if len(shape) == 1 else shape, **kwargs)

    def sort(self, *args: Any, **kwargs: Any) -> None:
        self[...] = np.sort(self, *args, **kwargs)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def view(self, dtype: Any = None) -> Any:
        if dtype is None:
            return self[...]
        if not np.dtype(dtype).isnative:
            raise TypeError(f"cannot view this as {dtype}. {_NATIVE_ONLY}")
        return self._api.view(self, check_dtype(np.dtype(dtype)))


class VariableMethods(ArrayMethods):
    """What a variable has besides, whether it is a tensor or a global array."""

    __slots__ = ()

    def assign_add(self, value: Any) -> Self:
        self.__iadd__(value)
        return self

    def assign_sub(self, value: Any) -> Self:
        self.__isub__(value)
        return self
