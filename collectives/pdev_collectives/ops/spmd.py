"""What a function inside `device.run` has besides the collectives on arrays."""

from __future__ import annotations

from typing import Any

from pdev_collectives.ops.declaring import as_inputs, check_caller, check_rank, declare, on_leaves
from pdev_collectives.transport.link import Transport, current_link
from pdev_core.base.arrays import Array
from pdev_core.base.errors import Error
from pdev_core.eager.devices import default_device
from pdev_core.eager.dispatch import synchronize
from pdev_core.model import forms, primitives
from pdev_core.model.names import is_plugin
from pdev_core.runtime.worker import here


def _outside(name: str, where: str, instead: str) -> Error:
    return Error(f"pdev.{name} works inside a function that {where} calls. {instead}")


def device_id() -> int:
    """Inside `run` or `map`, this device's number, from 0."""
    if not here.is_busy():
        raise _outside("device_id()", "device.run", "For a tensor, use device.device_ids.")
    return here.current_member().rank


def device_count() -> int:
    """Inside `run` or `map`, the number of devices."""
    if not here.is_busy():
        raise _outside("device_count()", "device.run", "Elsewhere, use len(device).")
    return len(here.current_member().names)


def _mail(name: str) -> Any:
    if here.link is None:
        raise _outside(name, "device.run", "For tensors, use pdev.permute_devices or pdev.shift.")
    check_caller()
    return current_link().mail


def send(x: Any, to: int, tag: Any = 0) -> None:
    """Inside `run`, send a copy of `x` to device `to`. It never waits for the receiver."""
    hash(tag)
    x = here.plugin.as_values(x) if here.plugin else x
    _mail("send").send(x, check_rank("to", to, device_count()), tag)


def recv(source: int, tag: Any = 0) -> Any:
    """Inside `run`, the next value that device `source` sent here with this tag."""
    value = _mail("recv").recv(check_rank("source", source, device_count()), tag)
    if here.plugin:  # to which a cpu worker's arrays are those of a device too
        return here.plugin.as_natives(value, not is_plugin(current_link().names[source]))
    return value


def _barrier(link: Transport) -> list[Array]:
    return link.exchange(link.call("barrier", (), None), [()] * link.size, lambda _: [])


_BARRIER = primitives.barrier = declare("barrier", _barrier, forms.OPAQUE, None, True)


def barrier() -> None:
    """Wait until every device has got here: inside `run`, or those of the enclosing scope."""
    if here.is_among_peers():
        on_leaves(_BARRIER, as_inputs([]))
    else:
        synchronize(default_device())
