"""Device names, in our spelling and TensorFlow's."""

import re
from collections.abc import Callable
from typing import Any, Protocol, cast

HOST_NAME = "host"
MAX_DEVICES = 1024
TYPE_NAME = "[a-z][a-z0-9_]*"


class DeviceTypes(Protocol):
    """The types of worker other than `cpu`."""

    def is_known(self, name: str) -> bool: ...
    def known_types(self) -> list[str]: ...
    def starter(self, device: str) -> Callable[[], Any]:
        """What the worker of this name calls first. Raises if its library is missing."""


device_types = cast(DeviceTypes, None)  # The public package sets it, to `backends.registry`.


_LOCAL = re.compile(
    r"/?(?:job:localhost/(?:replica:0/)?(?:task:0/)?|replica:0/)?(?:device:)?"
    rf"({TYPE_NAME}):([0-9]{{1,9}})(?:\.([0-9]{{1,9}}))?"
)
_TASK = re.compile(r"/?(?:job:worker/)?(?:replica:0/)?task:([0-9]{1,9})(?:/(?:device:)?cpu:0)?")


def task_name(task: int) -> str:
    return f"task:{task}/cpu:0"


def is_task(name: str) -> bool:
    """Whether a canonical name is that of a cluster's worker."""
    return name.startswith("task:")


def is_plugin(name: str) -> bool:
    """Whether a worker's canonical name is of a type other than `cpu`."""
    return not name.startswith(("cpu:", "task:"))


def type_of(name: str) -> str:
    return name.partition(":")[0]


def canonical(name: str) -> str:
    """`host`, `cpu:N`, `task:N/cpu:0`, or for a registered type `name:N` or `name:N.M`."""
    if not isinstance(name, str):
        raise TypeError(f"expected a device or a name such as 'cpu:0', not {name!r}")
    lowered = name.strip().lower()
    if lowered == HOST_NAME:
        return HOST_NAME
    if match := _TASK.fullmatch(lowered):
        return task_name(int(match[1]))
    if match := _LOCAL.fullmatch(lowered):
        kind, index, further = match[1], int(match[2]), int(match[3] or 0)
        if kind == "cpu" and index < MAX_DEVICES and match[3] is None:
            return f"cpu:{index}"
        if device_types.is_known(kind):
            return f"{kind}:{index}" + (f".{further}" if further else "")
    raise ValueError(
        f"unknown device {name!r}: use 'host', 'cpu:0' to 'cpu:{MAX_DEVICES - 1}', or for rank N "
        f"of a cluster 'task:N/cpu:0'. The types are {', '.join(device_types.known_types())}; "
        "pdev.register_device_type adds others."
    )
