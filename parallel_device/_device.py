"""`ParallelDevice`."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, SupportsIndex

import numpy as np

from parallel_device import _mapping, _packing, _running
from pdev_collectives.refill import refill
from pdev_core.base.arguments import integer
from pdev_core.base.arrays import DType
from pdev_core.base.trees import map_naming_leaves
from pdev_core.eager import dispatch
from pdev_core.eager.devices import Executor, Placement, WorkerDevice, enter_scope, leave_scope
from pdev_core.eager.tensor import Tensor
from pdev_core.model.devices import Device
from pdev_core.model.groups import Options, group_of
from pdev_core.model.names import HOST_NAME, MAX_DEVICES, canonical
from pdev_core.runtime.caller.controller import controller
from pdev_core.runtime.caller.pool import pool
from pdev_core.runtime.system import machine
from pdev_core.runtime.system.interrupts import shield
from pdev_core.runtime.worker import here


def _is_list(x: Any) -> bool:
    """Whether this is several things, and not one that can also be iterated over."""
    is_one = isinstance(x, (str, bytes, Tensor)) or getattr(x, "ndim", None) == 0
    return isinstance(x, Iterable) and not is_one


def _first_cpus(count: Any) -> tuple[str, ...]:
    if isinstance(count, bool) or not isinstance(count, SupportsIndex):
        raise TypeError(
            "components must be a count or a list, such as ['cpu:0'] or cluster.devices, not "
            f"{count!r}"
        )
    if not 1 <= integer("components", count) <= MAX_DEVICES:
        raise ValueError(
            f"the number of devices must be 1 to {MAX_DEVICES}, not {count}. This process may use "
            f"{machine.usable_cores()} cores."
        )
    return tuple(f"cpu:{i}" for i in range(count))


def _part(component: Any) -> str | Device:
    if isinstance(component, ParallelDevice):
        component._check_open()
        return component
    if not isinstance(component, (str, Device)):
        raise TypeError(
            f"components must be devices, or names such as 'cpu:0', and one is {component!r:.60}"
        )
    if (name := canonical(str(component))) == HOST_NAME:
        raise ValueError("'host' cannot be a component: name workers, such as 'cpu:0'")
    return name


def _parts(components: Any) -> tuple[str | Device, ...]:
    if components is None:
        components = min(machine.usable_cores(), MAX_DEVICES)
    parts = tuple(map(_part, components)) if _is_list(components) else _first_cpus(components)
    if not parts:
        raise ValueError("components is empty: name at least one device, such as 'cpu:0'")
    return parts


def _as_dtype(dtype: Any) -> DType | None:
    try:
        return None if dtype is None else np.dtype(dtype)
    except TypeError:
        raise TypeError(
            f"dtype must be one of NumPy's, such as 'float32', not {dtype!r:.60}. pack takes all "
            "its values in one list."
        ) from None


class ParallelDevice(WorkerDevice):
    """N devices that act as one: an op on its tensors runs on each device's own array.

    `components` is a count, or a list of names and other parallel devices; by default there is one
    device for each core. `with device:` says where new tensors go, and does not close it.
    `executor="sync"` waits for each op. `placement` says whether copying a host array to the
    devices is silent, warns or is refused. `threads` is BLAS threads per device. `timeout` is the
    most seconds that any wait may take.
    """

    def __init__(
        self,
        components: int | Iterable[str | ParallelDevice] | None = None,
        *,
        executor: Executor = "async",
        placement: Placement = "silent",
        threads: int | None = None,
        timeout: float | None = None,
    ) -> None:
        if here.is_busy():
            raise RuntimeError(
                "a worker cannot start workers. If a module makes a ParallelDevice as it is "
                "imported, move that into a function, or under `if __name__ == '__main__':`."
            )
        options, parts = Options(executor, placement, timeout), _parts(components)
        machine.check_threads(threads)
        group = group_of(tuple(p if isinstance(p, str) else p._group.layout for p in parts))
        name, count = Counter(group.names).most_common(1)[0]
        if count > 1:
            raise ValueError(f"{name} is named {count} times: each worker can take part only once")
        if group.remote:
            super().__init__(group, parts, None)
            pool.set_threads(group.leaves, threads)
        else:
            super().__init__(group, parts, threads or max(1, machine.usable_cores() // group.size))
        group.options = options

    @property
    def _options(self) -> Options:
        return self._group.options

    @property
    def components(self) -> tuple[Any, ...]:
        """Each component's name, or the parallel device that it is."""
        return self._parts

    def __len__(self) -> int:
        return len(self._parts)

    @property
    def pids(self) -> tuple[int, ...]:
        """The workers' process ids."""
        return self._pids()

    @property
    def device_ids(self) -> Tensor:
        """A per-device int64 scalar: 0, 1, ..."""
        return _packing.from_arrays(self, [np.array(i, np.int64) for i in range(self._group.size)])

    @property
    def executor(self) -> Executor:
        return "sync" if self._options.sync else "async"

    @executor.setter
    def executor(self, executor: Executor) -> None:
        self._group.options = Options(executor, self._options.placement, self._options.timeout)

    def __enter__(self) -> Self:
        enter_scope(self)
        return self

    def __exit__(self, *error: object) -> None:
        leave_scope()

    def _repr_html_(self) -> str:
        from parallel_device._display import device_html  # only notebooks need it

        return device_html(self)

    # Values in and out. Each call takes nested structures, and keeps them.

    def distribute(self, a: Any, axis: int | str = 0, lengths: Sequence[int] | None = None) -> Any:
        """One array, cut along `axis` over the devices, on which NumPy's functions work as usual.

        The parts have these lengths, or else those of `np.array_split`. A scalar is replicated.
        """
        self._check_open()
        return map_naming_leaves(functools.partial(_packing.spread, self, axis, lengths), a)

    def pack(self, values: Sequence[Any], dtype: Any = None) -> Any:
        """A per-device tensor from one value for each component."""
        if isinstance(values, dict) or not _is_list(values):
            raise TypeError(
                f"pack takes a list of one value for each component, not a {type(values).__name__}."
                " Use shard to split one array, or replicate to give it to every device."
            )
        values = list(values)
        if len(values) != len(self):
            raise ValueError(
                f"pack got {len(values)} values for {len(self)} components. Give one for each, or "
                "use shard to split one array."
            )
        self._check_open()
        return map_naming_leaves(functools.partial(_packing.pack, self, _as_dtype(dtype)), *values)

    def unpack(self, t: Any) -> list[Any]:
        """A list with each component's value, on the host."""
        self._check_open()
        return _packing.unpack(self, t)

    def shard(self, a: Any, axis: int = 0) -> Any:
        """Split an array over the devices, as `np.array_split` does."""
        self._check_open()
        return map_naming_leaves(functools.partial(_packing.shard, self, integer("axis", axis)), a)

    def gather(self, t: Any, axis: int = 0) -> Any:
        """The devices' arrays concatenated on the host, or a replicated tensor's one value."""
        self._check_open()
        along = None if axis is None else integer("axis", axis)  # None flattens, as in NumPy
        return map_naming_leaves(functools.partial(_packing.gather, self, along), t)

    def replicate(self, a: Any) -> Any:
        """One value, held by every device."""
        self._check_open()
        return map_naming_leaves(functools.partial(_packing.replicate, self), a)

    # Python functions

    def run(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `fn` once on each device, with each tensor as that device's read-only array.

        Arrays and numbers in the result become per-device tensors, and other objects handles.
        """
        return _running.run(self, fn, args, kwargs)

    def map(
        self, fn: Callable[..., Any], items: Iterable[Any], *args: Any, progress: bool = False
    ) -> list[Any]:
        """`[fn(item, *args) for item in items]`, each on whichever device is free."""
        return _mapping.map_items(self, fn, items, args, progress)

    # The workers

    def synchronize(self) -> None:
        """Wait for all queued ops, and raise the first error among them."""
        dispatch.synchronize(self)

    def restart(self) -> None:
        """Replace lost or stuck workers, and refill replicated tensors from a survivor."""
        self._check_open()
        pool.open(self._group)
        pool.end_stuck(self._group.leaves)
        with shield, controller.lock:
            for group, survivor in pool.replace_lost():
                if survivor is not None:
                    refill(group, survivor)
        self.synchronize()

    def close(self) -> None:
        """Give up this object's claim on its workers, and its tensors'."""
        self._close()
