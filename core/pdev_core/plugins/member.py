"""A plug-in worker's part in a group, and what the rest of the worker asks of its type."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

from pdev_core.arrays import DType, decode
from pdev_core.plans import running
from pdev_core.plugins import plan
from pdev_core.plugins.array import DeviceArray, Function, on_device
from pdev_core.plugins.kernels import as_value, device_kernel, on_host, to_host
from pdev_core.plugins.library import library
from pdev_core.runtime.failures import Failure
from pdev_core.runtime.member import COLLECTIVE, KEEP, PLAN, REQUEST, Member
from pdev_core.structure import flatten, unflatten
from pdev_core.transfers import _adopt


class PluginMember(Member):
    array_type = DeviceArray
    as_array = staticmethod(as_value)

    def _bind(self, name: str, role: str, kernel: Any, attrs: dict[str, Any]) -> Any:
        if role == REQUEST and name in ("read", "repr"):
            return on_host(kernel)
        if kernel is running.build:
            return plan.build
        if role in (REQUEST, KEEP, PLAN) or kernel in (decode, _adopt):
            return kernel
        return device_kernel(name, kernel, attrs, role == COLLECTIVE)

    def failure_of(self, error: BaseException, command: tuple[Any, ...]) -> Failure:
        if isinstance(error, MemoryError) and library.device not in str(error):
            full = MemoryError(
                f"{library.device} is out of memory ({error}). Drop the tensors that you no longer "
                "need, use smaller batches or dtypes, or shard over more devices."
            )
            vars(full).update({k: v for k, v in vars(error).items() if k == "_origin"})
            error = full.with_traceback(error.__traceback__)
        return super().failure_of(error, command)


class Plugin:
    """`here.plugin`. Users' functions see the library's own arrays, which are called *native*."""

    member = PluginMember
    to_host = staticmethod(to_host)
    synchronize = staticmethod(library.synchronize)

    def __init__(self, device: str, shipped: bytes) -> None:
        self._error: Exception | None = None
        self._on_host: dict[int, Any] = {}
        try:
            library.open(device, pickle.loads(shipped))
        except Exception as error:
            self._error = error

    def check(self) -> None:
        if self._error is not None:
            raise self._error

    def lend(self, value: Any) -> Any:
        """A copy, since only NumPy's arrays can be made read-only."""
        return library.copy(on_device(value).native)

    def lend_to_write(self, values: dict[int, Any], id: int) -> Any:
        values[id] = DeviceArray(self.lend(values[id]))
        return values[id].native

    def lend_on_host(self, native: Any) -> Any:
        """A generator's state, which `take_back` returns to the device."""
        self._on_host[id(native)] = state = library.to_host(native)
        return state

    def take_back(self, values: dict[int, Any], key: int) -> None:
        state = self._on_host.pop(id(values[key].native), None)
        values[key] = on_device(state) if state is not None else DeviceArray(self.lend(values[key]))

    def as_result(self, leaf: Any) -> Any:
        """A leaf of a result as a value, if it is an array of the device."""
        if isinstance(leaf, DeviceArray):
            return leaf
        return DeviceArray(leaf) if isinstance(leaf, library.array_type) else None

    def take(self, leaf: Any, dtype: DType) -> Any:
        """A result as a value that its maker cannot change."""
        value = self.as_result(leaf)
        if value is None:
            return on_device(np.asarray(leaf, dtype))
        return DeviceArray(self.lend(value.astype(dtype, copy=False)))

    def holds_native(self, tree: Any) -> bool:
        return any(map(_is_foreign, flatten(tree)[0]))

    def natives_to_host(self, tree: Any) -> Any:
        return _each_leaf(lambda x: library.to_host(x) if _is_foreign(x) else x, tree)

    def through_host(self, function: Function, tree: Any) -> Any:
        """A collective inside a user's function: native arrays in, and native arrays out."""
        result = function(self.natives_to_host(tree))
        return _each_leaf(lambda x: library.from_host(np.asarray(x)), result)

    def call(self, name: str, kernel: Function, inputs: Any, attrs: dict[str, Any]) -> Any:
        """An op inside a user's function."""
        values = [x if x is None or np.isscalar(x) else as_value(x) for x in inputs]
        result = device_kernel(name, kernel, attrs, False)(*values)
        return _each_leaf(self.lend, result)


def _is_foreign(x: Any) -> bool:
    return isinstance(x, library.array_type) and not isinstance(x, np.ndarray)


def _each_leaf(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves, skeleton = flatten(tree)
    return unflatten(skeleton, list(map(function, leaves)))
