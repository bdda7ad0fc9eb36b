"""`Tensor`: a handle to one array on each of its devices, that behaves as those arrays do."""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, ClassVar

import numpy as np

from pdev_core.base.arrays import Array, DType, Shape, check_dtype, is_array_like
from pdev_core.base.errors import DivergenceError, TraceError
from pdev_core.eager.devices import as_device
from pdev_core.eager.transfer.download import known_spec, resolve, single_value
from pdev_core.model.devices import HOST, Device
from pdev_core.model.values import Traced, Value

Binary = Callable[["Tensor", Any], "Tensor"]

ARRAY_API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")


def _declines(other: Any) -> bool:
    """Whether an operator should leave it to `other`."""
    if getattr(type(other), "__array_ufunc__", True) is None:
        return True
    return not (is_array_like(other) or isinstance(other, (list, tuple)))


def _operators(ufunc: np.ufunc) -> tuple[Binary, Binary, Binary]:
    """An operator's plain, reflected and in-place methods."""

    def plain(self: Tensor, other: Any) -> Any:
        try:
            return placement.apply(ufuncs.UFUNC_OPS[ufunc], self, other)
        except TypeError:
            if _declines(other):
                return NotImplemented
            raise

    def reflected(self: Tensor, other: Any) -> Any:
        return placement.apply(ufuncs.UFUNC_OPS[ufunc], other, self)

    def in_place(self: Tensor, other: Any) -> Any:
        return ufuncs.in_place(ufunc, self, other)

    return plain, reflected, in_place


def _equality(ufunc: np.ufunc) -> Binary:
    """`==` or `!=`. Unlike their ufuncs, they also compare what has nothing in common."""

    def method(self: Tensor, other: Any) -> Any:
        try:
            return placement.apply(ufuncs.UFUNC_OPS[ufunc], self, other)
        except TypeError:
            if _declines(other):
                return NotImplemented
        return placement.apply(ufuncs.EQUALITY_OPS[ufunc], self, other)

    return method


def _unary(ufunc: np.ufunc) -> Callable[[Tensor], Tensor]:
    def method(self: Tensor) -> Any:
        return placement.apply(ufuncs.UFUNC_OPS[ufunc], self)

    return method


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    """The `ndarray` method that is this NumPy function with the array first."""

    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        return functions.call(function, (self, *args), kwargs)

    method.__name__ = function.__name__
    method.__doc__ = f"`numpy.{function.__name__}` of each device's array."
    return method


def _set_imag(self: Tensor, value: Any) -> None:
    if self.dtype.kind != "c":
        raise TypeError(f"a tensor of {self.dtype} has no imaginary part to set")
    self.imag[...] = value


def _on_the_value(name: str) -> Callable[..., Any]:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.numpy(), name)(*args, **kwargs)

    method.__name__ = name
    method.__doc__ = f"`ndarray.{name}` of the one value that `numpy()` reads."
    return method


def _absent(advice: str) -> Any:
    """An attribute of `ndarray` that a tensor cannot have."""

    def refuse(self: Tensor, *value: Any) -> None:
        raise AttributeError(advice)

    return property(refuse, refuse)


class Tensor:
    """One array on each of its devices. An op acts on each array alone, as NumPy would."""

    __slots__ = ("__weakref__", "_value", "_views")

    _value: Value
    _views: list[weakref.ref[views.View]] | None  # those that hold a value derived from this one
    _fixed_kind: ClassVar[bool] = False
    _finds_own_value: Any = False  # in a trace, without a stand-in
    _namespace: ClassVar[ModuleType]  # the public package, which says so as it loads
    __pandas_priority__ = 5000  # so that `frame + t` comes here, and does not read `t`

    def __init__(self) -> None:
        raise TypeError("make tensors with pdev.asarray, device.shard, device.pack and the like")

    # What is known

    @property
    def device(self) -> Device:
        return self._value.device

    @property
    def replicated(self) -> bool:
        """Whether this is one value, and not one for each device."""
        return placement.read(self).spec.replicated

    @property
    def dtype(self) -> DType:
        return resolve(self._value)[0]

    @property
    def shapes(self) -> tuple[Shape, ...]:
        """Each device's shape."""
        return resolve(self._value)[1]

    @property
    def shape(self) -> tuple[Any, ...]:
        """One device's shape, with None where devices differ."""
        shapes = set(self.shapes)
        if len(shapes) == 1:
            return shapes.pop()
        if len(set(map(len, shapes))) > 1:
            raise DivergenceError(
                f"the devices' ranks differ: see t.shapes, which is {self.shapes}"
            )
        return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes))

    @shape.setter
    def shape(self, shape: Any) -> None:
        raise AttributeError("a tensor cannot change its shape in place: use t = t.reshape(shape)")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int | None:
        """The number of elements on one device, or None if devices differ."""
        sizes = set(map(math.prod, self.shapes))
        return sizes.pop() if len(sizes) == 1 else None

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int | None:
        size = self.size
        return None if size is None else size * self.itemsize

    def __len__(self) -> int:
        if () in self.shapes:
            raise TypeError("len() of unsized object")
        lengths = [shape[0] for shape in self.shapes]
        if None in lengths:
            raise TraceError(
                "this length depends on data or on a None in a TensorSpec, so it is not known "
                "while tracing. Use -1 in a reshape, or a reduction that does not need it."
            )
        if len(set(lengths)) > 1:
            raise DivergenceError(
                f"the devices' lengths differ: {lengths}. Use pdev.local_shape(t)[0] or t.shapes."
            )
        return lengths[0]

    def debug_info(self) -> dict[str, Any]:
        """What is known of this tensor, and where it lies."""
        return {
            "device": str(self.device),
            "kind": "replicated" if self.replicated else "per-device",
            "dtype": self.dtype,
            "shapes": self.shapes,
            "pids": self.device._pids(),
        }

    # Other devices

    @property
    def components(self) -> tuple[Tensor, ...]:
        """One tensor for each component of the device, with no copy."""
        return moves.components(self)

    def to_device(self, device: str | Device, /, *, stream: None = None) -> Tensor:
        """A copy on another device."""
        if stream is not None:
            raise ValueError("devices have no streams: pass stream=None")
        return moves.to_device(self, as_device(device))

    # Reading

    def numpy(self) -> Array:
        """The value of a replicated tensor, or of a per-device scalar on which all agree."""
        return single_value(self._value)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("reading a tensor always copies it; leave out copy=False")
        array = single_value(self._value)
        return array if dtype is None else array.astype(dtype, copy=False)

    item = _on_the_value("item")
    tolist = _on_the_value("tolist")
    tobytes = _on_the_value("tobytes")
    tofile = _on_the_value("tofile")
    dump = _on_the_value("dump")
    dumps = _on_the_value("dumps")

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __int__(self) -> int:
        return int(self.numpy())

    def __float__(self) -> float:
        return float(self.numpy())

    def __complex__(self) -> complex:
        return complex(self.numpy())

    def __index__(self) -> int:
        if self.dtype.kind not in "iu" or set(self.shapes) != {()}:
            raise TypeError("only integer scalar tensors can be converted to a scalar index")
        return operator.index(self.numpy())

    def __hash__(self) -> int:
        """Where NumPy has a scalar, as in `set(labels)` or `counts[label]`, that scalar's."""
        if not known_spec(self._value).scalar:
            raise TypeError("unhashable type: only a tensor that stands for a scalar has a hash")
        return hash(self.numpy()[()])

    def __format__(self, spec: str) -> str:
        if spec or self.replicated or set(self.shapes) == {()}:
            try:
                return format(self.numpy(), spec)
            except DivergenceError:
                if spec:
                    raise
        return repr(self)

    def __str__(self) -> str:
        """A scalar's value, as `print(loss)` and `str(label)` expect. All else as `repr` has it."""
        value = self._value
        is_readable = type(value) is not Traced and not value.device._closed
        if is_readable and value.spec.replicated and set(self.shapes) == {()}:
            return str(self.numpy())
        return repr(self)

    def __repr__(self) -> str:
        return display.describe(self._value, "Variable" if self._fixed_kind else "Tensor")

    def _repr_html_(self) -> str:
        return display.as_html(self._value, "Variable" if self._fixed_kind else "Tensor")

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.numpy(),)

    def __copy__(self) -> Tensor:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.__copy__()

    # NumPy's protocols

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return ufuncs.call(ufunc, method, inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return functions.call_like(self, function, args, kwargs)

    @property
    def _data(self) -> None:
        """`numpy.ma` does not dispatch. It looks here before it would read a tensor to the host."""
        raise TypeError(
            "tensors do not mix with masked arrays. Use a.filled(value), or np.where with a mask."
        )

    # The Array API's protocols

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version is not None and api_version not in ARRAY_API_VERSIONS:
            raise ValueError(
                f"api_version must be one of {', '.join(ARRAY_API_VERSIONS)}, not {api_version!r}"
            )
        return self._namespace

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: Any = None,
        copy: bool | None = None,
    ) -> Any:
        return dlpack.export(
            self, copy, stream=stream, max_version=max_version, dl_device=dl_device
        )

    def __dlpack_device__(self, /) -> tuple[int, int]:
        return dlpack.CPU

    # Indexing

    def __getitem__(self, index: Any) -> Tensor:
        item: Tensor = indexing.get_item(self, index)
        return item

    def __setitem__(self, index: Any, value: Any) -> None:
        indexing.set_item(self, index, value)

    def __delitem__(self, index: Any) -> None:
        raise ValueError("cannot delete array elements: use np.delete, which gives a new tensor")

    @property
    def flat(self) -> indexing.Flat:
        return indexing.Flat(self)

    @flat.setter
    def flat(self, value: Any) -> None:
        indexing.Flat(self)[:] = value

    def __iter__(self) -> Iterator[Tensor]:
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
    __lt__ = _operators(np.less)[0]
    __le__ = _operators(np.less_equal)[0]
    __gt__ = _operators(np.greater)[0]
    __ge__ = _operators(np.greater_equal)[0]
    __eq__ = _equality(np.equal)  # type: ignore[assignment]
    __ne__ = _equality(np.not_equal)  # type: ignore[assignment]
    __neg__ = _unary(np.negative)
    __pos__ = _unary(np.positive)
    __abs__ = _unary(np.absolute)
    __invert__ = _unary(np.invert)

    def __pow__(self, exponent: Any) -> Any:
        if type(exponent) is int and exponent == 2:  # NumPy's operator takes this short cut too
            return placement.apply(ufuncs.UFUNC_OPS[np.square], self)
        return self._power(exponent)

    def __rmul__(self, other: Any) -> Any:
        if (
            type(other) in (list, tuple, str)
            and self.dtype.kind in "iu"
            and self._value.spec.scalar
        ):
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
    ) -> Tensor:
        check_dtype(np.dtype(dtype))
        if not copy and order == "K" and self.dtype == dtype:
            return self
        converted: Tensor = placement.apply(
            shapes.ASTYPE, self, dtype=np.dtype(dtype), order=order, casting=casting
        )
        return converted

    def byteswap(self, inplace: bool = False) -> Any:
        swapped = placement.apply(layout.BYTESWAP, self)
        return writes.overwrite(self, swapped) if inplace else swapped

    def clip(self, min: Any = None, max: Any = None, out: Any = None, **kwargs: Any) -> Any:
        return np.clip(self, min, max, out=out, **kwargs)

    def compress(self, condition: Any, axis: int | None = None, out: Any = None) -> Any:
        return np.compress(condition, self, axis, out)

    def conjugate(self) -> Any:
        """As for an array, a real tensor's is the tensor itself."""
        return self if self.dtype.kind in "biuf" else np.conjugate(self)

    conj = conjugate

    def copy(self, order: str = "C") -> Tensor:
        copied: Tensor = functions.call(np.copy, (self, order), {})
        return copied

    def fill(self, value: Any) -> None:
        self[...] = value

    def flatten(self, order: str = "C") -> Any:
        return self.ravel(order).copy()

    def partition(self, *args: Any, **kwargs: Any) -> None:
        self[...] = np.partition(self, *args, **kwargs)

    def reshape(self, *shape: Any, **kwargs: Any) -> Any:
        return functions.call(np.reshape, (self, shape[0] if len(shape) == 1 else shape), kwargs)

    def sort(self, *args: Any, **kwargs: Any) -> None:
        self[...] = np.sort(self, *args, **kwargs)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def view(self, dtype: Any = None) -> Any:
        if dtype is None:
            return self[...]
        return views.derive(layout.VIEW, self, dtype=check_dtype(np.dtype(dtype)))


def wrap(value: Value) -> Tensor:
    tensor = object.__new__(Tensor)
    tensor._value, tensor._views = value, None
    return tensor


def _unpickled(array: Array) -> Tensor:
    return wrap(placement.bring(array, HOST))


# These need Tensor to exist; its methods need them only when they are called.
from pdev_core.eager import display, moves, placement  # noqa: E402
from pdev_core.eager.aliasing import dlpack, views, writes  # noqa: E402
from pdev_core.numpy_api import functions  # noqa: E402
from pdev_core.ops import indexing, layout, shapes, ufuncs  # noqa: E402
