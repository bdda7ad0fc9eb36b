"""What lies under a tensor: a value that never changes, and what is known of it."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from pdev_core.base.arrays import Array, DType, Shape
from pdev_core.base.ownership import unpinned
from pdev_core.model.devices import Device
from pdev_core.model.groups import Group

# Ids rise with program order. The low bit says "replicated", so that after a restart a worker can
# tell which of its values to hand to a new peer.
ids = itertools.count(2, 2)


def is_replicated(id: int) -> bool:
    return bool(id & 1)


class _NotedIds:
    """To be quick, a plan's write keeps its target's id. So whatever remembers facts under an id,
    without holding its value, must call `cover_all_so_far`. Those values then get new ids."""

    below = 0

    def cover_all_so_far(self) -> None:
        self.below = next(ids)


noted_ids = _NotedIds()


class Spec:
    """A value's group, kind, dtype and shapes. Equal specs are one object, and so hash quickly.

    Where dtype and shapes depend on data they are None until someone asks, and `size` is a guess.
    """

    __slots__ = ("__weakref__", "dtype", "group", "replicated", "scalar", "shapes", "size")

    group: Group
    replicated: bool
    dtype: DType | None
    shapes: tuple[Shape, ...] | None
    scalar: bool  # where it is 0-d, NumPy would have a scalar and not an array
    size: int  # elements on the fullest device


_specs: dict[tuple[Any, ...], Spec] = {}
_sweep_at = 20_000


def _sweep() -> None:
    """Forget the specs that nothing else holds. A weak dictionary would slow every host op."""
    global _sweep_at
    alive = weakref.WeakValueDictionary(_specs)
    _specs.clear()
    _specs.update(alive)
    _sweep_at = max(20_000, 2 * len(_specs))


def spec_of(
    group: Group,
    replicated: bool,
    dtype: DType | None = None,
    shapes: tuple[Shape, ...] | None = None,
    scalar: bool = False,
    size: int = 0,
) -> Spec:
    if shapes is not None:
        scalar, size = scalar and () in shapes, 0
    key = (group, replicated or not group.parallel, dtype, shapes, scalar, size)
    spec = _specs.get(key)
    if spec is None:
        if len(_specs) > _sweep_at:
            _sweep()
        spec = Spec()
        spec.group, spec.replicated, spec.dtype, spec.shapes, spec.scalar, spec.size = key
        if shapes is not None and None not in shapes[0]:  # a trace from specs may not know all
            spec.size = max(map(math.prod, shapes))
        _specs[key] = spec
    return spec


class Value:
    """One array (or object) on each worker of a device, which they store under `id`."""

    # `__del__` is a slot that holds a C callable, which queues the value's release. A method would
    # be slower, and Python would swallow a Ctrl-C that landed in it.
    __slots__ = ("__del__", "commit", "device", "id", "mirrors", "spec")

    id: int
    spec: Spec
    device: Device
    mirrors: dict[Group, tuple[Any, Value]] | None  # its copies on clusters
    commit: Callable[[], None]  # The result of a write has it, until the change has been made.
    __del__: Callable[[], None]


class HostValue(Value):
    """An array in this process. It is boxed so that a write can tell whether it is shared."""

    __slots__ = ("box",)

    box: list[Array]


def with_array(value: Value, array: Array) -> HostValue:
    """The same host value, to a tape, in another array."""
    same = HostValue()
    same.id, same.spec, same.device, same.box = value.id, value.spec, value.device, [array]
    return same


def frozen(value: Any) -> Any:
    """A value to keep for later. The only ones that can change lie in memory shared by DLPack."""
    if type(value) is not HostValue:
        return value
    array = unpinned(value.box[0])
    return value if array is value.box[0] else with_array(value, array)


class TraceOfValue(Protocol):
    is_abstract: bool

    def no_data_error(self) -> Exception: ...
    def evaluate(self, value: Traced) -> Value: ...

    def resolve(self, value: Traced) -> tuple[DType, tuple[Shape, ...]]: ...


class Traced(Value):
    """Stands for a value while a function is traced. It has a spec, and no data."""

    __slots__ = ("trace",)

    trace: TraceOfValue


def is_bulky(spec: Spec) -> bool:
    """Whether holding it for longer costs more than one more collective does."""
    return spec.dtype is not None and spec.size * spec.dtype.itemsize >= 1 << 20
