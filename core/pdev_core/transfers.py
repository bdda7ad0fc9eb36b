"""Arrays from the host to workers, and back."""

from __future__ import annotations

import math
import mmap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pdev_core.arrays import (
    Array,
    DType,
    Shape,
    check_dtype,
    common_dtype,
    decode,
    encode,
    same_values,
)
from pdev_core.devices import HOST, Device
from pdev_core.dispatch import ask, find_step, host_value, new_value, submit, synchronize
from pdev_core.errors import DivergenceError
from pdev_core.op import OPS
from pdev_core.runtime import cores, here, machine, watchers
from pdev_core.runtime.controller import controller
from pdev_core.runtime.counts import counts
from pdev_core.runtime.heap import Address, Block, OwnerGoneError, heap
from pdev_core.runtime.interrupts import shield
from pdev_core.runtime.member import COMPUTE, REQUEST, WRITE, plain_code
from pdev_core.runtime.pool import pool
from pdev_core.sites import user_site
from pdev_core.values import HostValue, Spec, Traced, Value, need_data, spec_of

_INLINE_BYTES = 32 << 10  # smaller arrays travel inside a message
_CHUNK_BYTES = 8 << 20
_MAPPED_BYTES = 64 << 20  # the most of a file that is read before its pages are dropped
_SECONDS_PER_UPLOAD, _SECONDS_PER_BYTE = 50e-6, 2e-9
_SECONDS_PER_NETWORK_BYTE = 2e-8  # which also bounds what waits in memory to be sent


def _is_inline(size: int, dtype: DType) -> bool:
    return size * dtype.itemsize <= _INLINE_BYTES or dtype.hasobject


def queue_parts(device: Device, value: Value, parts: Sequence[tuple[bytes, Any]]) -> None:
    """Queue what makes `value`: one `(code, constants)` for all workers, or one for each."""
    number, site = pool.open(device._group).number, user_site()
    routes = [number] if len(parts) == 1 else [(number, rank) for rank in range(len(parts))]
    controller.commands.extend(
        [
            (route, code, value.id, [(constant,) for constant in constants], site)
            for route, (code, constants) in zip(routes, parts)
        ]
    )
    controller.work += _SECONDS_PER_UPLOAD


def finish_queueing(device: Device) -> None:
    if controller.work > controller.limit:
        controller.pace(device._options.timeout)


# To the workers


def _adopt(address: Address, shape: Shape, dtype: DType, shared: bool) -> Array:
    place = here.current_member().rank if shared else 0
    block = heap.adopt(address, math.prod(shape) * dtype.itemsize, place)
    block.flags.writeable = not shared
    return block.array(shape, dtype)


_DECODE = plain_code("upload", COMPUTE, decode)
_ADOPT = plain_code("upload", COMPUTE, _adopt)


def _chunks(array: Array) -> Iterator[Array]:
    if array.nbytes <= _CHUNK_BYTES or array.ndim == 0:
        yield array
    elif len(array) == 1:
        yield from _chunks(array[0, ...])
    else:
        rows = max(1, _CHUNK_BYTES // (array.nbytes // len(array)))
        for start in range(0, len(array), rows):
            yield from _chunks(array[start : start + rows])


def _file_mapping(array: Any) -> mmap.mmap | None:
    """The memory map under an array, if its pages can be dropped and read again."""
    while isinstance(array, np.ndarray):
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
    block = heap.allocate(array.size * dtype.itemsize)
    for start, chunk in _contiguous_chunks(array, dtype):
        block.write(start * dtype.itemsize, chunk)
    return block


def _fill(array: Array, start: int, data: bytes) -> None:
    chunk = np.frombuffer(data, array.dtype)
    array.reshape(-1)[start : start + len(chunk)] = chunk


_EMPTY = plain_code("upload", COMPUTE, np.empty)
_FILL = plain_code("upload", WRITE, _fill)


def _stream(device: Device, arrays: Sequence[Array], dtype: DType) -> Value:
    """A per-device value on a cluster, whose large parts go in chunks."""
    group, site = device._group, user_site()
    value = new_value(device, spec_of(group, False, dtype, tuple(x.shape for x in arrays)))
    parts = [
        (_DECODE, [encode(array.astype(dtype, copy=False))])
        if _is_inline(array.size, dtype)
        else (_EMPTY, [array.shape, dtype])
        for array in arrays
    ]
    queue_parts(device, value, parts)
    for rank, array in enumerate(arrays):
        for start, chunk in _contiguous_chunks(array, dtype) if parts[rank][0] is _EMPTY else ():
            operands = [value.id, (start,), (chunk.tobytes(),)]
            controller.commands.append(((group.number, rank), _FILL, value.id, operands, site))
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
    step, references = find_step(OPS["broadcast"], device, [on_first], {"root": 0})
    value = new_value(device, step.specs[0])
    submit(device, step.code, (value.id,), references, step.seconds)
    return value


def upload(device: Device, arrays: Sequence[Array], dtype: DType, replicated: bool) -> Value:
    """A value from one array that all devices hold, or from one array for each."""
    if device is HOST:
        return _upload(device, arrays, dtype, replicated)
    with watchers.uploading(arrays, dtype):
        return _upload(device, arrays, dtype, replicated)


def _upload(device: Device, arrays: Sequence[Array], dtype: DType, replicated: bool) -> Value:
    dtype, group = check_dtype(dtype), device._group
    if group.remote and not all(_is_inline(array.size, dtype) for array in arrays):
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
        if _is_inline(array.size, dtype):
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


# From the workers


def _outline(array: Array) -> tuple[DType, Shape]:
    return array.dtype, array.shape


def _bytes_and_core(array: Array) -> tuple[bytes, int]:
    return array.tobytes(), cores.current_core()


def _encode_on_first(array: Array) -> Any:
    return None if here.current_member().rank else encode(array)


def _expose(array: Array, keeper: int, first_only: bool) -> Address | None:
    """Where the caller can read `array`, for as long as it holds the value `keeper`."""
    member = here.current_member()
    if first_only and member.rank:
        return None
    if heap.locate(array) is None:
        block = heap.allocate(array.nbytes)
        np.copyto(block.array(array.shape, array.dtype), array)
        member.values[keeper] = block
        return block.address
    member.values[keeper] = array
    return heap.locate(array)


def _read_chunk(array: Array, start: int, stop: int, first_only: bool) -> bytes:
    if first_only and here.current_member().rank:
        return b""
    flat: Any = array.reshape(-1) if array.flags.c_contiguous else array.flat
    data: bytes = flat[start:stop].tobytes()
    return data


_READ_CHUNK = plain_code("read", REQUEST, _read_chunk)
_OUTLINE = plain_code("shape", REQUEST, _outline)
_PROMOTE = plain_code("promote", COMPUTE, np.asarray)
_READ_EACH = plain_code("read", REQUEST, encode)
_READ_ALONE = plain_code("read", REQUEST, _bytes_and_core)
_READ_FIRST = plain_code("read", REQUEST, _encode_on_first)
_EXPOSE = plain_code("read", REQUEST, _expose)


def resolve(value: Value) -> tuple[DType, tuple[Shape, ...]]:
    """A value's dtype and shapes. Where they depend on data, this waits for them."""
    spec = value.spec
    if spec.dtype is None or spec.shapes is None:
        if type(value) is Traced:
            return value.trace.resolve(value)  # type: ignore[no-any-return]
        dtypes, shapes = zip(*ask(value.device, _OUTLINE, [value.id]))
        dtype = dtypes[0]
        if len(set(dtypes)) > 1:
            dtype = common_dtype(dtypes)
            submit(value.device, _PROMOTE, value.id, [value.id, (dtype,)], _SECONDS_PER_UPLOAD)
        check_dtype(dtype)
        value.spec = spec_of(spec.group, spec.replicated, dtype, shapes, spec.scalar)
        return dtype, shapes
    return spec.dtype, spec.shapes


def known_spec(value: Value) -> Spec:
    resolve(value)
    return value.spec


def _download(value: Value, dtype: DType, shapes: Sequence[Shape]) -> list[Array]:
    """From a cluster, in chunks, so that nothing on the way holds much and Ctrl-C leaves little."""
    arrays = [np.empty(shape, dtype) for shape in shapes]
    step = max(1, _CHUNK_BYTES // len(arrays) // dtype.itemsize)
    for start in range(0, value.spec.size, step):
        operands = [value.id, (start,), (start + step,), (value.spec.replicated,)]
        for array, data in zip(arrays, ask(value.device, _READ_CHUNK, operands)):
            _fill(array, start, data)
    return arrays


def fetch(value: Value, join: Any = None) -> Any:
    """Each device's array, or just one if the value is replicated, as the caller's own.

    With `join`, returns `join(arrays)`, which must copy them: that saves a copy of large ones.
    """
    need_data(value)
    if isinstance(value, HostValue):
        return join(value.box) if join else [value.box[0].copy(order="K")]
    dtype, shapes = resolve(value)
    first_only = value.spec.replicated
    nbytes = sum(map(math.prod, shapes[:1] if first_only else shapes)) * dtype.itemsize
    counts.bytes_fetched += nbytes
    if _is_inline(value.spec.size, dtype):
        replies = ask(value.device, _READ_FIRST if first_only else _READ_EACH, [value.id])
        arrays = [decode(replies[0])] if first_only else list(map(decode, replies))
        return join(arrays) if join else arrays
    machine.check_allocation(nbytes, f"reading a tensor of shape {shapes[0]}")
    if value.spec.group.remote:
        arrays = _download(value, dtype, shapes[:1] if first_only else shapes)
        return join(arrays) if join else arrays
    keeper = new_value(value.device, spec_of(value.spec.group, False))
    addresses = ask(value.device, _EXPOSE, [value.id, (keeper.id,), (first_only,)])
    try:
        views = [heap.view(at, shape, dtype) for at, shape in zip(addresses, shapes) if at]
    except OwnerGoneError:  # since it replied
        synchronize(value.device)  # raises, and says how it ended
        raise
    return join(views) if join else [view.copy() for view in views]


def single_value(value: Value) -> Array:
    """The one array that a value stands for, if there is one."""
    need_data(value)
    spec = value.spec
    dtype, shapes = spec.dtype, spec.shapes
    is_small = dtype is not None and dtype.kind in "biufc" and _is_inline(spec.size, dtype)
    if spec.replicated and is_small and shapes and not value.device._closed:
        reply = controller.ask_first(spec.group, _READ_ALONE, [value.id])
        if reply is not None:
            data, core = reply
            cores.leave_core(core)  # taking turns with the worker doubles each answer's time
            counts.bytes_fetched += len(data)
            return np.ndarray(shapes[0], dtype, bytearray(data))
    if not value.spec.replicated and set(resolve(value)[1]) != {()}:
        ask(value.device, _OUTLINE, [value.id])  # a failure says more than a divergence
        raise divergence(f"one array on each device, of shapes {value.spec.shapes}")
    arrays: list[Array] = fetch(value)
    if len(arrays) > 1 and not all(same_values(arrays[0], other) for other in arrays[1:]):
        raise divergence(f"different values, ({' | '.join(map(str, arrays))})")
    return arrays[0]


def divergence(holding: str) -> DivergenceError:
    return DivergenceError(
        f"one value is needed, and this per-device tensor holds {holding}. Use device.unpack(t) "
        "for each device's array, device.gather(t) to join them, or a global_* reduction such as "
        "pdev.global_mean(t)."
    )
