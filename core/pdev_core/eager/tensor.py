"""`Tensor`: a handle to one array on each of its devices, that behaves as those arrays do."""

from __future__ import annotations

import dataclasses
import math
import operator
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any, ClassVar

from pdev_core.base.arrays import Array, DType, Shape
from pdev_core.base.errors import DivergenceError, TraceError
from pdev_core.eager.methods import ArrayApi, ArrayMethods
from pdev_core.model.devices import Device
from pdev_core.model.values import Traced, Value

ARRAY_API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")


@dataclasses.dataclass(frozen=True, slots=True)
class TensorApi(ArrayApi):
    """What a tensor needs besides, to ask its devices for its shapes and data."""

    read: Callable[[Tensor], Value]
    resolve: Callable[[Value], tuple[DType, tuple[Shape, ...]]]
    single_value: Callable[[Value], Array]
    converted: Callable[[Value], Array]
    as_text: Callable[[Value, str], str]
    as_html: Callable[[Value, str], str | None]
    components: Callable[[Tensor], tuple[Tensor, ...]]
    to_device: Callable[[Tensor, str | Device], Tensor]
    to_dlpack: Callable[..., Any]


class Tensor(ArrayMethods):
    """One array on each of its devices. An op acts on each array alone, as NumPy would."""

    __slots__ = ("__weakref__", "_value", "_views")

    _value: Value
    _views: list[weakref.ref[Tensor]] | None  # These hold a value derived from this one.
    _api: ClassVar[TensorApi]
    _fixed_kind: ClassVar[bool] = False  # Whether it is a variable.
    _finds_own_value: Any = False  # Whether `_value` consults the trace itself.
    _namespace: ClassVar[ModuleType]  # The public package sets this to itself as it loads.

    def __init__(self) -> None:
        raise TypeError("make tensors with pdev.asarray, device.shard, device.pack and the like")

    # What is known

    @property
    def device(self) -> Device:
        return self._value.device

    @property
    def replicated(self) -> bool:
        """Whether this is one value, and not one for each device."""
        return self._api.read(self).spec.replicated

    @property
    def dtype(self) -> DType:
        spec = self._value.spec
        if spec.dtype is None or spec.shapes is None:
            return self._api.resolve(self._value)[0]
        return spec.dtype

    @property
    def shapes(self) -> tuple[Shape, ...]:
        """Each device's shape."""
        return self._api.resolve(self._value)[1]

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
        ranks = set(map(len, self._value.spec.shapes or ()))  # A trace need not check lengths.
        return ranks.pop() if len(ranks) == 1 else len(self.shape)

    @property
    def size(self) -> int | None:
        """The number of elements on one device, or None if devices differ."""
        sizes = set(map(math.prod, self.shapes))
        return sizes.pop() if len(sizes) == 1 else None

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
                f"the devices' lengths differ: {lengths}. For the whole array, as a plot or a data "
                "frame needs, use device.gather(t). For each device's own length, use "
                "pdev.local_shape(t)[0] or t.shapes."
            )
        return lengths[0]

    def _is_scalar(self) -> bool:
        return self._value.spec.scalar

    def _as_scalar_if_one(self, result: Any) -> Any:
        if (
            type(self) is not Tensor
            or not self._value.spec.scalar
            or not isinstance(result, Tensor)
        ):
            return result
        spec = result._value.spec
        return result[()] if not spec.scalar and set(spec.shapes or ()) == {()} else result

    def _is_one_array(self) -> bool:
        return self.replicated

    def _is_in_global_array(self) -> bool:
        return False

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
        return self._api.components(self)

    def to_device(self, device: str | Device, /, *, stream: None = None) -> Tensor:
        """A copy on another device."""
        if stream is not None:
            raise ValueError("devices have no streams: pass stream=None")
        return self._api.to_device(self, device)

    # Reading

    def numpy(self) -> Array:
        """The value of a replicated tensor, or of a per-device scalar on which all agree."""
        return self._api.single_value(self._value)

    def _converted(self) -> Array:
        return self._api.converted(self._value)

    @property
    def _data(self) -> Array:
        """`numpy.ma` does not dispatch. It looks here before it would read a tensor to the host."""
        if self.replicated and self._is_scalar():
            return self._converted()
        raise TypeError(
            "tensors do not mix with masked arrays. Use a.filled(value), or np.where with a mask."
        )

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __int__(self) -> int:
        return int(self.numpy())

    def __float__(self) -> float:
        return float(self._converted())

    def __complex__(self) -> complex:
        return complex(self._converted())

    def __trunc__(self) -> Any:
        return math.trunc(self.item())

    def is_integer(self) -> bool:
        """As for a float, where it holds one number."""
        return float(self.item()).is_integer()

    def __index__(self) -> int:
        if self.dtype.kind not in "iu" or set(self.shapes) != {()}:
            raise TypeError("only integer scalar tensors can be converted to a scalar index")
        return operator.index(self.numpy())

    def __hash__(self) -> int:
        """Where NumPy has a scalar, as in `set(labels)` or `counts[label]`, that scalar's."""
        if () not in self.shapes or not self._is_scalar():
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
        return self._api.as_text(self._value, "Variable" if self._fixed_kind else "Tensor")

    def _repr_html_(self) -> str | None:
        return self._api.as_html(self._value, "Variable" if self._fixed_kind else "Tensor")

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
        return self._api.to_dlpack(
            self, copy, stream=stream, max_version=max_version, dl_device=dl_device
        )


def wrap(value: Value) -> Tensor:
    tensor = object.__new__(Tensor)
    tensor._value, tensor._views = value, None
    return tensor
