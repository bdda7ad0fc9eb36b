"""`here.plugin`: what the rest of a worker asks of its type.

Tensors hold *values*, which are `DeviceArray`s. Users' functions see the library's own arrays,
which are called *native*.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from pdev_core.backends.array import DeviceArray, Function, on_device, to_host
from pdev_core.backends.kernels import as_value, device_kernel
from pdev_core.backends.library import library
from pdev_core.backends.member import PluginMember
from pdev_core.base.arrays import DType, as_array
from pdev_core.base.trees import flatten, leaves_of, unflatten
from pdev_core.runtime.worker.member import Member


class Plugin:
    member: type[Member] = PluginMember
    to_host = staticmethod(to_host)
    synchronize = staticmethod(library.synchronize)

    def __init__(self, device: str, shipped: bytes, module: str) -> None:
        self._error: Exception | None = None
        self._on_host: dict[int, Any] = {}
        try:
            library.open(device, pickle.loads(shipped), module)
        except Exception as error:
            self._error = error

    def check(self) -> None:
        if self._error is not None:
            raise self._error

    def live_bytes(self, held: Iterable[Any]) -> int:
        """A view keeps all of the array that it was cut from, which counts once."""
        owners = [x.owner for x in held if isinstance(x, DeviceArray)]
        return sum({id(x.native): x.nbytes for x in owners}.values())

    # To and from a user's function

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

    def natives_to_host(self, tree: Any) -> Any:
        return _replaced(tree, library.is_native, library.to_host)

    # Inside a user's function

    def holds_native(self, tree: Any) -> bool:
        return any(map(library.is_native, leaves_of(tree)))

    def as_values(self, tree: Any) -> Any:
        """A value that is pickled arrives as a value, or on `cpu` as NumPy's array."""
        return _replaced(tree, library.is_native, DeviceArray)

    def as_natives(self, tree: Any, numpys_too: bool = False) -> Any:
        def is_wanted(x: Any) -> bool:
            fits = numpys_too and type(x) is np.ndarray and library.has(x.dtype)
            return fits or isinstance(x, DeviceArray)

        return _replaced(tree, is_wanted, self.lend)

    def with_values(self, function: Function, tree: Any) -> Any:
        return self.as_natives(function(self.as_values(tree)))

    def as_input(self, leaf: Any) -> Any:
        return leaf if isinstance(leaf, DeviceArray) else as_array(leaf)

    def collective(self, kernel: Function, link: Any, arrays: Sequence[Any], attrs: Any) -> Any:
        """Each result lies where its input does. Any input with no result comes first."""
        results = link.carry().run(kernel, arrays, attrs)
        return [
            on_device(result) if isinstance(x, DeviceArray) else to_host(result)
            for x, result in zip(arrays[len(arrays) - len(results) :], results)
        ]

    def call(self, name: str, kernel: Function, inputs: Any, attrs: dict[str, Any]) -> Any:
        """An op of `pdev.nn`."""
        values = [x if x is None or np.isscalar(x) else as_value(x) for x in inputs]
        return self.as_natives(device_kernel(name, kernel, attrs, False)(*values), True)


def _replaced(tree: Any, is_wanted: Function, replace: Function) -> Any:
    """`tree` itself, if it has no leaf that is wanted."""
    try:
        leaves, skeleton = flatten(tree)
    except RecursionError:  # it holds itself, so it is an object like any other
        return tree
    if not any(map(is_wanted, leaves)):
        return tree
    return unflatten(skeleton, [replace(x) if is_wanted(x) else x for x in leaves])
