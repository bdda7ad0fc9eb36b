"""DLPack, both ways. On the host it shares memory; a worker's tensor goes out as a copy.

A tensor that shares memory is *pinned*: its array lies on a `Pin`, which names it. Writes to that
tensor happen in place, and whatever else would keep the memory (another tensor, a tape) copies it.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from pdev_core.base.arrays import Array, is_masked
from pdev_core.base.ownership import make_writable, pin, pinned_by
from pdev_core.eager.aliasing.views import drop_views, path_to
from pdev_core.eager.conversion import Where, asarray
from pdev_core.eager.devices import default_device
from pdev_core.eager.dispatch import host_value
from pdev_core.eager.recording import active_logs
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.model.devices import HOST
from pdev_core.model.values import HostValue, with_array


def _host_array(tensor: Tensor) -> Array:
    value = tensor._value
    assert isinstance(value, HostValue)
    return value.box[0]


def _pin(root: Tensor) -> None:
    """Give a tensor memory that is its alone, and that it will keep."""
    if pinned_by(_host_array(root)) is not root:
        drop_views(root)
        # A value of its own, since a tape may hold the old one. If none does, nothing is copied.
        root._value = own = with_array(root._value, _host_array(root))
        own.box[0] = pin(make_writable(own.box, 0), root)


def export(tensor: Tensor, copy: bool | None, **options: Any) -> Any:
    """What `__dlpack__` returns."""
    if not isinstance(tensor._value, HostValue):
        if copy is False:
            raise BufferError(
                f"a tensor on {tensor.device} lies in another process, so DLPack must copy it. "
                "Leave out copy=False, or move it with t.to_device('host')."
            )
        return tensor.to_numpy().__dlpack__(copy=copy, **options)
    if tensor.dtype.kind not in "biufc":
        raise BufferError(f"DLPack carries booleans and numbers, not {tensor.dtype}: use t.numpy()")
    for log in active_logs():
        log.note_conversion(tensor._value)
    if not copy:
        _pin(path_to(tensor)[0])
    return _host_array(tensor).__dlpack__(copy=copy, **options)


def from_dlpack(x: Any, /, *, device: Where = None, copy: bool | None = None) -> Tensor:
    """Another library's array as a tensor, where the scope says or at `device`.

    On the host the two share memory, unless `copy=True`. With `copy=False` it stays on the host.
    """
    if isinstance(x, Tensor):
        tensor = asarray(x, device=x.device if device is None else device, copy=copy)
        return tensor[...] if tensor is x else tensor
    target = HOST if copy is False and device is None else default_device(device)
    if copy is False and target is not HOST:
        raise ValueError(f"{target} is another process, so it needs a copy: leave out copy=False")
    array = x if is_masked(x) else np.from_dlpack(x)
    if copy or target is not HOST or is_masked(array):  # which asarray refuses
        return asarray(array, device=target)
    tensor = wrap(value := host_value(array))
    value.box[0] = pin(array, tensor)
    return tensor
