"""Values from one device to another. A worker that already holds the array just keeps it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pdev_core.base.errors import PlacementError
from pdev_core.eager.devices import WorkerDevice
from pdev_core.eager.dispatch import execute, new_value
from pdev_core.eager.transfer.download import fetch, single_value
from pdev_core.eager.transfer.upload import finish_queueing, queue_parts, upload
from pdev_core.model import primitives
from pdev_core.model.devices import HOST, Device
from pdev_core.model.groups import group_of
from pdev_core.model.values import HostValue, Value, spec_of
from pdev_core.runtime import spans
from pdev_core.runtime.caller.pool import pool
from pdev_core.runtime.protocol import KEEP, plain_code
from pdev_core.runtime.worker.kernels import value_in_group

_BORROW = plain_code("copy", KEEP, value_in_group, spans.TRANSFER)
_NOTHING = plain_code("copy", KEEP, np.zeros, spans.TRANSFER)


def assemble(device: Device, sources: Sequence[Value | None], replicated: bool) -> Value:
    """A value whose part on each worker is what its source already has there, with no copy."""
    group = device._group
    first = next(source for source in sources if source is not None).spec
    spec = spec_of(group, replicated, scalar=first.scalar, size=first.size)
    if all(source is None or source.spec.shapes is not None for source in sources):
        shapes = tuple(
            source.spec.shapes[source.spec.group.names.index(name)] if source else ()  # type: ignore[index]
            for source, name in zip(sources, group.names)
        )
        spec = spec_of(group, replicated, first.dtype, shapes, first.scalar)
    parts = [
        (_BORROW, (source.spec.group.number, source.id))
        if source
        else (_NOTHING, ((), first.dtype))
        for source in sources
    ]
    value = new_value(device, spec)
    queue_parts(device, value, parts[:1] if parts.count(parts[0]) == len(parts) else parts)
    finish_queueing(device)
    return value


def send(value: Value, source: str, targets: Sequence[str]) -> Value:
    """A value that has, on each of `targets`, what `value` has on `source`. It goes worker to
    worker, as a broadcast among them."""
    others = [name for name in targets if name != source]
    if not others:
        return value
    names = (source, *others)
    both = WorkerDevice(group_of(names), names, None)
    on_source = assemble(both, [value] + [None] * len(others), False)
    (sent,) = execute(primitives.broadcast, both, [on_source], {"root": 0})
    assert isinstance(sent, Value)
    return sent


def copy_value(value: Value, device: Device) -> Value:
    """`value` on another device. A per-device one goes to a parallel device of as many workers."""
    value.device._check_open()
    group = device._group
    if not group.remote or isinstance(value, HostValue):
        return _copy(value, device)
    # A cluster keeps the copy for as long as the value lives, and a write makes a new value.
    value.mirrors = mirrors = value.mirrors or {}
    workers = pool.open(group).workers
    if group not in mirrors or mirrors[group][0] is not workers:
        mirrors[group] = workers, _copy(value, device)
    mirror = mirrors[group][1]
    return assemble(device, [mirror] * group.size, mirror.spec.replicated)


def _copy(value: Value, device: Device) -> Value:
    source, target = value.spec.group, device._group
    if isinstance(value, HostValue):
        return upload(device, value.box, value.box[0].dtype, True)
    if device is HOST or not (value.spec.replicated or target.parallel):
        array = single_value(value)
        return upload(device, [array], array.dtype, True)
    if not value.spec.replicated and source.size != target.size:
        raise PlacementError(
            f"a per-device tensor with {source.size} parts does not fit {device}. Use "
            "new.shard(old.gather(t)) to split it again."
        )
    if pool.open(source).workers[0].hub is not pool.open(target).workers[0].hub:
        # Only the caller reaches both.
        arrays = fetch(value)
        return upload(device, arrays, arrays[0].dtype, value.spec.replicated)
    if value.spec.replicated:
        missing = [name for name in target.names if name not in source.names]
        sent = send(value, source.names[0], missing)
        return assemble(device, [sent if name in missing else value for name in target.names], True)
    return assemble(
        device, [send(value, a, [b]) for a, b in zip(source.names, target.names)], False
    )
