"""`GlobalArray`: one array whose parts lie on the devices.

It is a per-device tensor and an axis. Tapes, traces and transports see only that tensor. The rules
that turn an op on the whole into ops on the parts need collectives, so a higher layer gives them.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, cast

import numpy as np
from numpy.lib.stride_tricks import as_strided

from pdev_core.base import trees
from pdev_core.base.arrays import Array, DType, Shape, stand_in
from pdev_core.base.caches import remember
from pdev_core.base.errors import TraceError
from pdev_core.eager.methods import ArrayMethods, VariableMethods
from pdev_core.eager.recording import active_logs, recording
from pdev_core.eager.tensor import Tensor
from pdev_core.eager.transfer.download import fetch
from pdev_core.model.devices import Device
from pdev_core.model.op import Attrs, Op
from pdev_core.model.values import Value, noted_ids

if TYPE_CHECKING:
    from types import ModuleType


class Layout(NamedTuple):
    """How an array of this shape is cut. In a trace, lengths that depend on data are None."""

    shape: Shape
    axis: int
    lengths: tuple[int, ...]

    @property
    def bounds(self) -> list[int]:
        return [0, *itertools.accumulate(self.lengths)]

    @property
    def shapes(self) -> list[Shape]:
        return [(*self.shape[: self.axis], n, *self.shape[self.axis + 1 :]) for n in self.lengths]

    @property
    def is_known(self) -> bool:
        return None not in self.shape


@functools.lru_cache(4096)
def layout_of(shapes: tuple[Any, ...], axis: int) -> Layout:
    lengths = tuple(shape[axis] for shape in shapes)
    total: Any = None if None in lengths else sum(lengths)
    return Layout((*shapes[0][:axis], total, *shapes[0][axis + 1 :]), axis, lengths)


class Facts(NamedTuple):
    """What never changes about a global array, and is known without reading its parts."""

    layout: Layout
    dtype: DType
    device: Device


# The lengths that have been found for a `_cut`, so that a mask's second use need not wait for them.
lengths_of_cuts: dict[Hashable, tuple[int, ...]] = {}


class Memory(NamedTuple):
    """Where NumPy would have a view's elements, counted in elements of its base.

    It says whether a reshape is a view, which the parts cannot: one row is always contiguous.
    """

    offset: int
    strides: tuple[int, ...]


@dataclasses.dataclass(frozen=True, slots=True)
class GlobalRules:
    apply: Callable[[Op, Sequence[Any], Attrs], Any]
    write: Callable[[Op, Any, Sequence[Any], Attrs], None]
    call: Callable[[Callable[..., Any], str, Any, Attrs], Any]  # For a function that has no op.
    create: Callable[[Op, Device, Any, Attrs], Any]
    distribute: Callable[[Any, Device, Any, Any], Any]
    part_of: Callable[[Any, Layout, Device], Tensor]  # Any array, cut in that way.
    in_layout: Callable[[GlobalArray, Layout], GlobalArray]  # A live view.
    gathered: Callable[[Any, str], Any]  # A live, replicated view. The name is for a warning.
    as_text: Callable[[GlobalArray], str]
    as_html: Callable[[GlobalArray], str]


class GlobalArray(ArrayMethods):
    """One array, cut along one axis over the devices. Everything gives NumPy's result for it."""

    __slots__ = (
        "__weakref__",
        "_cut",
        "_facts",
        "_halos",
        "_kept",
        "_local",
        "_memory",
        "_origin",
        "_split",
    )
    _local: Tensor
    _split: int
    _facts: Facts | None  # They are noted when first asked for, unless a trace gives them.
    _memory: Memory | None  # None for an array of its own in C order.
    _origin: Any  # For a slice, what it was cut from, so that it can be cut anew from a halo.
    _halos: weakref.WeakValueDictionary[Any, Tensor] | None
    _kept: Tensor  # The halo that a slice was last cut from, for its siblings to share.
    _cut: Hashable  # Arrays with equal keys have equal lengths, even where those are not yet known.
    _rules: ClassVar[GlobalRules]
    _stays_on_devices = True
    __hash__ = None  # type: ignore[assignment]

    def __init__(self) -> None:
        raise TypeError("make a global array with device.distribute or pdev.from_local")

    # The layout

    @property
    def split(self) -> int:
        """The axis along which it is cut."""
        return self._split

    @property
    def lengths(self) -> tuple[int, ...]:
        """Each device's length along that axis."""
        return self._layout.lengths

    @property
    def device(self) -> Any:
        return self._facts.device if self._facts else self._local.device

    @property
    def local(self) -> Tensor:
        """The per-device tensor of its parts. Writes and gradients pass."""
        return self._local

    def resplit(self, axis: int | None = None, lengths: Sequence[int] | None = None) -> GlobalArray:
        """A copy that is cut along `axis` into these lengths, or else evenly."""
        along = self._split if axis is None else axis
        return cast(GlobalArray, self._rules.distribute(self, self.device, along, lengths))

    def to_device(self, device: str | Device, /, *, stream: None = None) -> Any:
        """A copy on another device: a global array on a parallel one, and else a tensor."""
        if stream is not None:
            raise ValueError("devices have no streams: pass stream=None")
        if isinstance(device, Device) and device._group.parallel:
            return self._rules.distribute(self, device, self._split, None)
        return self._rules.gathered(self, "").to_device(device)

    @property
    def _layout(self) -> Layout:
        return (self._facts or self._find_facts()).layout

    def _find_facts(self) -> Facts:
        local = self._local
        facts = Facts(layout_of(local.shapes, self._split), local.dtype, local.device)
        if recording.get() is None:
            self._facts = facts
            if self._cut is not None:
                remember(lengths_of_cuts, self._cut, facts.layout.lengths)
        return facts

    @property
    def _value(self) -> Value:
        return self._local._value

    def _part_of(self, other: Any) -> Tensor:
        """Another array of this shape, cut as this one is."""
        return self._rules.part_of(other, self._layout, self.device)

    def _with_local(self, local: Any) -> Any:
        """Other parts in place of its own. A gradient may be None."""
        return None if local is None else joined(local, self._split, self._memory)

    # What NumPy's arrays have

    @property
    def dtype(self) -> DType:
        return self._facts.dtype if self._facts else self._local.dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        return self._layout.shape

    @shape.setter
    def shape(self, shape: Any) -> None:
        raise AttributeError("a global array cannot change its shape in place: use x.reshape")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self._known_shape())

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def __len__(self) -> int:
        return self._known_shape()[0]

    def _known_shape(self) -> Shape:
        if not self._layout.is_known:
            raise TraceError(
                "this length depends on data, so it is not known while tracing. Use np.where in "
                "place of a mask, or a reduction that does not need the length."
            )
        return self.shape

    def _is_scalar(self) -> bool:
        return False

    def _is_one_array(self) -> bool:
        return True

    _is_in_global_array = _is_one_array

    # Reading

    def numpy(self) -> Array:
        """The whole array, on the host."""
        whole: Array = fetch(self._value, self._joined)
        return whole

    def _joined(self, parts: Sequence[Array]) -> Array:
        """It lies in memory as NumPy's would, which `nditer` and `tobytes("A")` show."""
        if self._memory is None:
            return np.concatenate(parts, self._split)
        model = as_strided(np.zeros(1, bool), self.shape, self._memory.strides)
        order: Any = "K" if all(self._memory.strides) else "C"
        return np.concatenate(parts, self._split, np.empty_like(model, parts[0].dtype, order))

    def _converted(self) -> Array:
        array = self.numpy()
        for log in active_logs() if array.dtype.kind in "fc" else ():
            log.note_conversion(self._value)
        return array

    def __iter__(self) -> Iterator[Any]:
        is_plain_vector = self.ndim == 1 and recording.get() is None
        return self._elements() if is_plain_vector else super().__iter__()

    def _elements(self) -> Iterator[Any]:
        """NumPy's scalars, read in runs that grow for as long as nothing writes to the array."""
        start, count = 0, 16
        while start < len(self):
            run, seen = self[start : start + count].numpy(), self._value.id
            noted_ids.cover_all_so_far()
            count = min(16 * count, 1 << 16)
            for element in run:
                yield element
                start += 1
                if self._value.id != seen:
                    count = 1
                    break

    def _with_foreign(self, ufunc: np.ufunc, *inputs: Any, **options: Any) -> Any:
        """The other library has the last word, as it has with NumPy's arrays."""
        if recording.get() is not None:  # Its result would be off the tape, or out of the trace.
            return super()._with_foreign(ufunc, *inputs, **options)
        for x in inputs:
            if type(x).__module__.startswith("xarray."):  # It can hold a global array.
                return x.__array_ufunc__(ufunc, "__call__", *inputs, **options)
        return ufunc(*trees.substitute(inputs, ON_DEVICES, np.array), **options)

    def _as_number(self, convert: Callable[[Any], Any]) -> Any:
        """Unless there is one element, NumPy refuses whatever the values are."""
        return convert(self._converted() if self.size == 1 else stand_in(self.shape, self.dtype))

    def __bool__(self) -> bool:
        return bool(self._as_number(bool))

    def __int__(self) -> int:
        return int(self._as_number(int))

    def __float__(self) -> float:
        return float(self._as_number(float))

    def __complex__(self) -> complex:
        return complex(self._as_number(complex))

    def __repr__(self) -> str:
        return self._rules.as_text(self)

    def _repr_html_(self) -> str:
        return self._rules.as_html(self)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        return self._local.__array_namespace__(api_version=api_version)

    def __dlpack__(self, /, *, copy: bool | None = None, **options: Any) -> Any:
        if copy is False:
            raise BufferError("a global array lies on its devices, so sharing it takes a copy")
        return self.numpy().__dlpack__(**options)


class GlobalVariable(GlobalArray, VariableMethods):
    """What `pdev.Variable` makes of a global array. Its parts are a per-device variable."""

    __slots__ = ()
    _local: Any
    __hash__ = object.__hash__  # type: ignore[assignment]

    @property
    def trainable(self) -> bool:
        return bool(self._local.trainable)

    @trainable.setter
    def trainable(self, trainable: bool) -> None:
        self._local.trainable = trainable

    def assign(self, value: Any) -> Self:
        """Take a new value of the same shape, or a scalar for every element."""
        if np.shape(value) not in ((), self.shape):
            raise ValueError(
                f"a variable of shape {self.shape} cannot take a value of shape {np.shape(value)}"
            )
        np.copyto(self, value)  # type: ignore[arg-type]
        return self

    def __copy__(self) -> Self:
        return cast(Self, self._with_local(self._local.__copy__()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self._local), (self.numpy(), self.trainable)


def joined(
    local: Any, axis: int, memory: Memory | None = None, cut: Hashable = None
) -> GlobalArray:
    """The array that a per-device tensor's parts make along an axis. Nothing is checked."""
    x = object.__new__(GlobalVariable if getattr(local, "_fixed_kind", 0) else GlobalArray)
    x._local, x._split, x._memory, x._cut = local, axis, memory, cut
    x._facts = x._origin = x._halos = None
    return x


def holds_global(arguments: Any) -> bool:
    return bool(trees.find(arguments, GlobalArray))


def local_of(x: Any) -> Any:
    return x._local if isinstance(x, GlobalArray) else x


ON_DEVICES = (Tensor, GlobalArray)

_NODE = trees.NodeType(
    lambda _: ["local"],
    lambda x: [x._local],
    lambda x, children: x._with_local(*children),
    lambda x: (x._split, x._memory and x._memory.strides),
)
trees.register_wrapper(GlobalArray, _NODE)
