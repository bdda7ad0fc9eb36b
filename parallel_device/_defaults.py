"""The parallel device of a call that names none."""

from __future__ import annotations

import functools

from parallel_device._device import ParallelDevice
from pdev_core.eager.devices import default_device
from pdev_core.model.devices import Device


@functools.cache
def _on_every_core() -> ParallelDevice:
    return ParallelDevice()


def parallel_device(given: Device | None = None) -> Device:
    """`given`, or else the scope's, or else one with a worker for each core, which then stays."""
    device = default_device(given)
    if given is not None or device._group.parallel:
        return device
    if _on_every_core()._closed:
        _on_every_core.cache_clear()
    return _on_every_core()
