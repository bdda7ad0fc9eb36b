"""The Array API's inspection functions."""

from typing import Any

import numpy as np

from pdev_core.eager.devices import as_device, default_device
from pdev_core.model.devices import HOST, Device
from pdev_core.model.names import MAX_DEVICES
from pdev_core.runtime.system import machine

_NUMPY: Any = np.__array_namespace_info__()


class Info:
    """What the namespace can do. Every device has NumPy's dtypes and capabilities."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> Device:
        """Where the scope says."""
        return default_device()

    def devices(self) -> tuple[Device, ...]:
        """The host, one worker for each core, and the scope's device. This starts no process."""
        workers = [as_device(f"cpu:{i}") for i in range(min(machine.usable_cores(), MAX_DEVICES))]
        return tuple(dict.fromkeys([HOST, *workers, default_device()]))

    def default_dtypes(self, *, device: str | Device | None = None) -> dict[str, Any]:
        default_device(device)  # raises for one that does not exist
        return dict(_NUMPY.default_dtypes())

    def dtypes(self, *, device: str | Device | None = None, kind: Any = None) -> dict[str, Any]:
        default_device(device)
        return dict(_NUMPY.dtypes(kind=kind))
