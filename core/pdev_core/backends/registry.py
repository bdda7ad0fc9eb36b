"""The device types that names may refer to."""

from __future__ import annotations

import functools
import importlib.util
import re
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from pdev_core.backends.gpu import Gpu
from pdev_core.base.shipping import ship
from pdev_core.model.names import TYPE_NAME
from pdev_core.runtime.worker.here import Backend

ENTRY_POINTS = "parallel_device.device_types"
_RESERVED = ("cpu", "host", "task", "job", "replica", "device")

_types: dict[str, Any] = {"gpu": Gpu()}


def _module_name(kind: Any) -> str:
    return kind.namespace.__name__ if isinstance(kind.namespace, ModuleType) else kind.namespace


def register_device_type(name: str, namespace: Any) -> None:
    """Make `name:0`, `name:1`, ... workers that keep their arrays in an Array API library.

    `namespace` is the library's module or its name, or an object that has that as its `namespace`
    and any of `select(index)`, `synchronize()`, `from_host(array)`, `to_host(array)` and
    `like_numpy`. Workers that are already running keep the type that they started with.
    """
    if not isinstance(name, str) or not re.fullmatch(TYPE_NAME, name.lower()):
        raise ValueError(
            f"a device type's name is a letter and then letters, digits or '_', not {name!r}"
        )
    if name.lower() in _RESERVED:
        raise ValueError(f"{name!r} already has a meaning in device names. Choose another name.")
    if isinstance(namespace, (str, ModuleType)):
        namespace = SimpleNamespace(namespace=namespace)
    elif isinstance(namespace, type):
        namespace = namespace()
    if not isinstance(getattr(namespace, "namespace", None), (str, ModuleType)):
        raise TypeError(
            "namespace must be an Array API module, its name, or an object whose `namespace` is "
            f"one of those, not {namespace!r}"
        )
    if not all(part.isidentifier() for part in _module_name(namespace).split(".")):
        raise ValueError(
            f"{namespace.namespace!r} is not a module's name. Give it as `import` takes it, such "
            "as 'array_api_strict' or 'jax.numpy'."
        )
    ship(namespace)  # so that what cannot reach a worker fails at this line
    _types[name.lower()] = namespace


def _entry_points() -> dict[str, Any]:
    from importlib.metadata import entry_points  # slow to import

    points = {point.name.lower(): point for point in entry_points(group=ENTRY_POINTS)}
    return {name: point for name, point in points.items() if re.fullmatch(TYPE_NAME, name)}


def known_types() -> list[str]:
    return sorted({"cpu", *_types, *_entry_points()})


def is_known(name: str) -> bool:
    if name not in _types and name not in _RESERVED and (point := _entry_points().get(name)):
        try:
            register_device_type(name, point.load())
        except Exception as error:  # another package's code may raise anything
            raise ImportError(
                f"the device type {name!r} comes from {point.value}, which cannot be loaded "
                f"({error!r}). Repair or remove the package that registers it."
            ) from error
    return name in _types


def _start(device: str, shipped: bytes, module: str) -> Backend:
    from pdev_core.backends.hooks import Plugin  # which cpu workers never load

    return Plugin(device, shipped, module)


def starter(device: str) -> Callable[[], Backend]:
    kind = _types[device.partition(":")[0]]
    package = _module_name(kind).partition(".")[0]
    if package not in sys.modules and importlib.util.find_spec(package) is None:
        fix = getattr(kind, "_how_to_install", "Install it, or correct the registered name.")
        raise ModuleNotFoundError(
            f"{device} needs {package}, which is not installed. {fix}", name=package
        )
    return functools.partial(_start, device, ship(kind), _module_name(kind))
