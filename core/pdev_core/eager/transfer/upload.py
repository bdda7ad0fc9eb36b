"""Arrays from the host to workers."""

from __future__ import annotations

import math
import mmap
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np

from pdev_core.base.arrays import Array, DType, Shape, check_dtype, decode, encode
from pdev_core.base.sites import user_site
from pdev_core.eager.dispatch import execute, host_value, new_value
from pdev_core.eager.recording import recorded_by
from pdev_core.model import primitives
from pdev_core.model.devices import HOST, Device
from pdev_core.model.op import COMPUTE, WRITE
from pdev_core.model.values import Value, spec_of
from pdev_core.runtime import spans
from pdev_core.runtime.caller import watchers
from pdev_core.runtime.caller.controller import controller
from pdev_core.runtime.caller.pool import pool
from pdev_core.runtime.protocol import Command, Route, constants, plain_code
from pdev_core.runtime.system import linux, machine
from pdev_core.runtime.system.heap import Address, Block, heap
from pdev_core.runtime.system.interrupts import shield
from pdev_core.runtime.worker import here

_INLINE_BYTES = 32 << 10  # smaller arrays travel inside a message
CHUNK_BYTES = 8 << 20
_MAPPED_BYTES = 64 << 20  # the most of a file that is read before its pages are dropped
SECONDS_PER_UPLOAD, _SECONDS_PER_BYTE = 50e-6, 2e-9
_SECONDS_PER_NETWORK_BYTE = 2e-8  # which also bounds what waits in memory to be sent


def is_inline(size: int, dtype: DType) -> bool:
    return size * dtype.itemsize <= _INLINE_BYTES or dtype.hasobject


def queue_parts(device: Device, value: Value, parts: Sequence[tuple[bytes, Any]]) -> None:
    """Queue what makes `value`: one `(code, constants)` for all workers, or one for each."""
    number, site = pool.open(device._group).number, user_site()
    routes: list[Route] = (
        [number] if len(parts) == 1 else [(number, rank) for rank in range(len(parts))]
    )
    controller.enqueue(
        *[
            Command(route, code, value.id, constants(*given), site)
            for route, (code, given) in zip(routes, parts)
        ]
    )
    controller.work += SECONDS_PER_UPLOAD


def finish_queueing(device: Device) -> None:
    if controller.work > controller.limit:
        controller.pace(device._options.timeout)


def adopt(address: Address, shape: Shape, dtype: DType, shared: bool) -> Array:
    place = here.current_member().rank if shared else 0
    block = heap.adopt(address, math.prod(shape) * dtype.itemsize, place)
    block.flags.writeable = not shared
    return block.array(shape, dtype)


_DECODE = plain_code("upload", COMPUTE, decode, spans.TRANSFER)
_ADOPT = plain_code("upload", COMPUTE, adopt, spans.TRANSFER)


def _chunks(array: Array) -> Iterator[Array]:
    if array.nbytes <= CHUNK_BYTES or array.ndim == 0:
        yield array
    elif len(array) == 1:
        yield from _chunks(array[0, ...])
    else:
        rows = max(1, CHUNK_BYTES // (array.nbytes // len(array)))
        for start in range(0, len(array), rows):
            yield from _chunks(array[start : start + rows])


def _file_mapping(array: Any) -> mmap.mmap | None:
    """The memory map under an array, if its pages can be dropped and read again."""
    while linux.PRESENT and isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap):
            return None if array.mode == "c" else array.base
        array = array.base
    return None


def _copy_mapped(target: Array, source: Array, mapping: mmap.mmap) -> None:
    """A few rows in Fortran order lie all over the file, so pages are dropped span by span."""
    spans = [abs(stride) * (length - 1) for stride, length in zip(source.strides, source.shape)]
    if sum(spans) <= _MAPPED_BYTES:
        target[...] = source
        mapping.madvise(mmap.MADV_DONTNEED)
        return
    axis = spans.index(max(spans))
    for into, half in zip(np.array_split(target, 2, axis), np.array_split(source, 2, axis)):
        _copy_mapped(into, half, mapping)


def _contiguous_chunks(array: Array, dtype: DType) -> Iterator[tuple[int, Array]]:
    """An array's elements in order, a few at a time, with the place of the first."""
    start, mapping = 0, _file_mapping(array)
    for chunk in _chunks(array):
        if mapping is None:
            yield start, np.ascontiguousarray(chunk, dtype)
        else:
            _copy_mapped(copied := np.empty(chunk.shape, dtype), chunk, mapping)
            yield start, copied
        start += chunk.size


def _to_block(array: Array, dtype: DType) -> Block:
    with shield:
        block = heap.allocate(array.size * dtype.itemsize)
    for start, chunk in _contiguous_chunks(array, dtype):
        block.write(start * dtype.itemsize, chunk)
    return block


def fill(array: Array, start: int, data: bytes) -> None:
    chunk = np.frombuffer(data, array.dtype)
    array.reshape(-1)[start : start + len(chunk)] = chunk


_EMPTY = plain_code("upload", COMPUTE, np.empty, spans.TRANSFER)
_FILL = plain_code("upload", WRITE, fill, spans.TRANSFER)


def _stream(device: Device, arrays: Sequence[Array], dtype: DType) -> Value:
    """A per-device value on a cluster, whose large parts go in chunks."""
    group, site = device._group, user_site()
    value = new_value(device, spec_of(group, False, dtype, tuple(x.shape for x in arrays)))
    parts = [
        (_DECODE, [encode(array.astype(dtype, copy=False))])
        if is_inline(array.size, dtype)
        else (_EMPTY, [array.shape, dtype])
        for array in arrays
    ]
    queue_parts(device, value, parts)
    for rank, array in enumerate(arrays):
        for start, chunk in _contiguous_chunks(array, dtype) if parts[rank][0] is _EMPTY else ():
            operands = [value.id, (start,), (chunk.tobytes(),)]
            controller.enqueue(Command((group.number, rank), _FILL, value.id, operands, site))
            controller.work += chunk.nbytes * _SECONDS_PER_NETWORK_BYTE
            finish_queueing(device)
    return value


def _upload_to_cluster(
    device: Device, arrays: Sequence[Array], dtype: DType, replicated: bool
) -> Value:
    if not replicated:
        return _stream(device, arrays, dtype)
    # It crosses the caller's connection and the hub once, and the workers spread it.
    on_first = _stream(device, [arrays[0], *[np.empty(0, dtype)] * (device._group.size - 1)], dtype)
    if not device._group.parallel:
        return on_first
    with recorded_by((), None):
        return cast(Value, execute(primitives.broadcast, device, [on_first], {"root": 0})[0])


def upload(device: Device, arrays: Sequence[Array], dtype: DType, replicated: bool) -> Value:
    """A value from one array that all devices hold, or from one array for each."""
    if device is HOST:
        return _upload(device, arrays, dtype, replicated)
    with watchers.uploading(arrays, dtype):
        return _upload(device, arrays, dtype, replicated)


def _upload(device: Device, arrays: Sequence[Array], dtype: DType, replicated: bool) -> Value:
    dtype, group = check_dtype(dtype), device._group
    if group.remote and not all(is_inline(array.size, dtype) for array in arrays):
        return _upload_to_cluster(device, arrays, dtype, replicated)
    nbytes = sum(array.size for array in arrays) * dtype.itemsize
    machine.check_allocation(nbytes, f"an array of shape {arrays[0].shape}")
    if device is HOST:
        return host_value(np.array(arrays[0], dtype))
    pids = [worker.pid for worker in pool.open(group).workers]
    shapes = tuple(array.shape for array in arrays) * (group.size if replicated else 1)
    parts: list[tuple[bytes, Any]] = []
    loans = []
    for rank, array in enumerate(arrays):
        if is_inline(array.size, dtype):
            parts.append((_DECODE, [encode(array.astype(dtype, copy=False))]))
        else:
            loans.append((_to_block(array, dtype), pids if replicated else [pids[rank]]))
            shared = replicated and group.size > 1
            parts.append((_ADOPT, [loans[-1][0].address, array.shape, dtype, shared]))
    value = new_value(device, spec_of(group, replicated, dtype, shapes))
    if loans:
        with shield:  # a loan that no worker hears of is never returned
            while loans:
                Block.lend(*loans.pop())
            queue_parts(device, value, parts)
    else:
        queue_parts(device, value, parts)
    controller.work += nbytes * _SECONDS_PER_BYTE
    finish_queueing(device)
    return value
