"""Arrays, and shapes that depend on data, from workers to the host."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pdev_core.base.arrays import (
    Array,
    DType,
    Shape,
    check_dtype,
    common_dtype,
    decode,
    encode,
    same_values,
)
from pdev_core.base.errors import DivergenceError
from pdev_core.eager.dispatch import ask, new_value, submit, synchronize
from pdev_core.eager.recording import active_logs, need_data
from pdev_core.eager.transfer.upload import CHUNK_BYTES, SECONDS_PER_UPLOAD, fill, is_inline
from pdev_core.model.op import COMPUTE
from pdev_core.model.values import HostValue, Spec, Traced, Value, spec_of
from pdev_core.runtime import spans
from pdev_core.runtime.counts import counts
from pdev_core.runtime.protocol import REQUEST, constants, plain_code
from pdev_core.runtime.system import machine
from pdev_core.runtime.system.heap import Address, OwnerGoneError, heap
from pdev_core.runtime.worker import here

FOR_THE_WHOLE = (
    "A plain reduction sees only each device's shard. For the whole array x, write "
    "pdev.global_mean(x) in place of x.mean(), and likewise for sum, max and the rest. Or make x "
    "with device.distribute, and plain NumPy code sees all of it."
)


def _outline(array: Array) -> tuple[DType, Shape]:
    return array.dtype, array.shape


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


_READ_CHUNK = plain_code("read", REQUEST, _read_chunk, spans.TRANSFER)
_OUTLINE = plain_code("shape", REQUEST, _outline)
_PROMOTE = plain_code("promote", COMPUTE, np.asarray)
_READ_EACH = plain_code("read", REQUEST, encode, spans.TRANSFER)
_READ_FIRST = plain_code("read", REQUEST, _encode_on_first, spans.TRANSFER)
_EXPOSE = plain_code("read", REQUEST, _expose, spans.TRANSFER)


def resolve(value: Value) -> tuple[DType, tuple[Shape, ...]]:
    """A value's dtype and shapes. Where they depend on data, this waits for them."""
    spec = value.spec
    if type(value) is Traced and value.trace.is_abstract:  # What its spec says may be a guess.
        return value.trace.resolve(value)
    if spec.dtype is None or spec.shapes is None:
        if type(value) is Traced:
            return value.trace.resolve(value)
        dtypes, shapes = zip(*ask(value.device, _OUTLINE, [value.id]))
        dtype = dtypes[0]
        if len(set(dtypes)) > 1:
            dtype = common_dtype(dtypes)
            submit(value.device, _PROMOTE, value.id, [value.id, (dtype,)], SECONDS_PER_UPLOAD)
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
    step = max(1, CHUNK_BYTES // len(arrays) // dtype.itemsize)
    for start in range(0, value.spec.size, step):
        operands = [value.id, *constants(start, start + step, value.spec.replicated)]
        for array, data in zip(arrays, ask(value.device, _READ_CHUNK, operands)):
            fill(array, start, data)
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
    if is_inline(value.spec.size, dtype):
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
    if type(value) is Traced:
        value = value.trace.evaluate(value)
    need_data(value)
    if not value.spec.replicated and set(resolve(value)[1]) != {()}:
        ask(value.device, _OUTLINE, [value.id])  # a failure says more than a divergence
        raise divergence(f"one array on each device, of shapes {value.spec.shapes}")
    arrays: list[Array] = fetch(value)
    if len(arrays) > 1 and not all(same_values(arrays[0], other) for other in arrays[1:]):
        raise DivergenceError(
            "one value is needed, and this per-device tensor holds different values, "
            f"({' | '.join(map(str, arrays))}). {FOR_THE_WHOLE} Or use device.unpack(t) or "
            "device.gather(t) for each device's value."
        )
    return arrays[0]


def divergence(holding: str) -> DivergenceError:
    return DivergenceError(
        f"one value is needed, and this per-device tensor holds {holding}. Use device.unpack(t) "
        "for each device's array, device.gather(t) to join them, or a global_* reduction of the "
        "sharded array, such as pdev.global_mean(x) in place of x.mean(). To treat the shards as "
        "one array throughout, make it with device.distribute or pdev.from_local."
    )


def converted(value: Value) -> Array:
    """`single_value`, for a conversion that the user may not know of. It cuts any gradient."""
    array = single_value(value)
    for log in active_logs() if array.dtype.kind in "fc" else ():
        log.note_conversion(value)
    return array
