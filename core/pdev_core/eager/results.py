"""Results whose structure is only known once they exist, and objects that stay on the devices.

A worker keeps the whole result in a box and replies with an outline of it. The caller compares the
outlines, and then has each leaf taken out as a value of its own.
"""

from __future__ import annotations

import copy
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from pdev_core.base.arrays import PYTHON_NUMBERS, Array, DType, as_array, common_dtype
from pdev_core.base.ownership import is_sole_owner
from pdev_core.base.shipping import ship
from pdev_core.base.trees import (
    Slot,
    StructureError,
    flatten,
    is_array_list,
    leaves_of,
    tree_map,
    unflatten,
)
from pdev_core.eager.dispatch import ask, new_value, submit
from pdev_core.eager.recording import active_logs
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.eager.transfer.upload import upload
from pdev_core.model.devices import Device
from pdev_core.model.values import Spec, Value, spec_of
from pdev_core.runtime import spans
from pdev_core.runtime.counts import counts
from pdev_core.runtime.protocol import KEEP, REQUEST, plain_code
from pdev_core.runtime.worker import here
from pdev_core.runtime.worker.imports import Imports, callers_imports


class Handle:
    """One Python object on each device. `device.run` takes it, and `device.unpack` fetches it."""

    __slots__ = ("_value",)

    def __init__(self, value: Value) -> None:
        self._value = value

    @property
    def device(self) -> Device:
        return self._value.device

    def __deepcopy__(self, memo: Any) -> Handle:
        self.device._check_open()
        value = new_value(self.device, self._value.spec)
        submit(self.device, _COPY, value.id, [self._value.id], _SECONDS)
        return Handle(value)

    def __repr__(self) -> str:
        return f"<Handle to an object on each device of {self.device}>"


def _object_spec(device: Device, replicated: bool) -> Spec:
    return spec_of(device._group, replicated, np.dtype(object), ((),) * device._group.size)


def for_caller(value: Any) -> bytes:
    """On a worker: a value pickled, with NumPy's arrays in place of another library's."""
    return ship(here.plugin.natives_to_host(value) if here.plugin else value)


def _load(imports: tuple[Any, ...], shipped: Any) -> Any:
    Imports(*imports).follow()
    return pickle.loads((here.plugin.to_host(shipped) if here.plugin else shipped).data)


_LOAD = plain_code("pack", KEEP, _load, spans.TRANSFER)
_COPY = plain_code("deepcopy", KEEP, copy.deepcopy)
_SHIP = plain_code("unpack", REQUEST, for_caller, spans.TRANSFER)


def upload_objects(device: Device, objects: Sequence[Any], replicated: bool) -> Handle:
    """Their pickles go as arrays do, so a device with no room for one fails only this command."""
    pickles = [np.frombuffer(ship(item), np.uint8) for item in objects]
    shipped = upload(device, pickles, pickles[0].dtype, replicated)
    value = new_value(device, _object_spec(device, replicated))
    submit(device, _LOAD, value.id, [(callers_imports()[:],), shipped.id], _SECONDS)
    return Handle(value)


def fetch_objects(handle: Handle) -> list[Any]:
    replies = ask(handle.device, _SHIP, [handle._value.id])
    counts.bytes_fetched += sum(map(len, replies))
    return list(map(pickle.loads, replies))


def as_result_array(leaf: Any) -> Array | None:
    """A leaf of a result as an array, if it is one or is a number."""
    plain = isinstance(leaf, (*PYTHON_NUMBERS, np.generic, np.memmap, Tensor))
    if plain or type(leaf) is np.ndarray or is_array_list(leaf):
        try:
            return as_array(leaf)
        except (TypeError, ValueError):  # objects, records, or ragged lists
            pass
    return None


def _outline_of(leaf: Any) -> tuple[DType, tuple[int, ...], bool] | None:
    array = here.plugin.as_result(leaf) if here.plugin else None
    array = as_result_array(leaf) if array is None else array
    return None if array is None else (array.dtype, array.shape, type(leaf) is not np.ndarray)


def put_in_box(box: int, result: Any) -> bytes | None:
    """On a worker: keep `result` under the id `box`, and describe it."""
    if result is None:
        here.current_member().values[box] = None, []
        return None
    try:
        leaves, skeleton = flatten(result)
        outline = ship((skeleton, [_outline_of(leaf) for leaf in leaves]))
    except Exception:  # a cycle, or a key that cannot be pickled
        leaves, skeleton = [result], Slot(0)
        outline = ship((skeleton, [None]))
    here.current_member().values[box] = skeleton, leaves
    return outline


def _take(box: Any, indices: tuple[int, ...], dtype: DType | None) -> Any:
    leaves, index = box[1], indices[here.current_member().rank]
    if dtype is None:
        return leaves[index]
    if here.plugin:
        return here.plugin.take(leaves[index], dtype)
    # An array that its maker can still change, such as a model's weights, must not be the tensor's.
    is_array = isinstance(leaves[index], np.ndarray)
    shared = is_array and leaves[index].flags.writeable and not is_sole_owner(leaves, index)
    return np.array(leaves[index], dtype, copy=shared or None)


def _whole(box: Any) -> Any:
    return unflatten(*box)


_TAKE = plain_code("run", KEEP, _take, spans.PYTHON, is_call=False)
_WHOLE = plain_code("run", KEEP, _whole, spans.PYTHON, is_call=False)
_SECONDS = 20e-6


def new_box(device: Device) -> Value:
    return new_value(device, _object_spec(device, False))


def _joint_dtype(outlines: Sequence[Any]) -> DType | None:
    if any(outline is None for outline in outlines):
        return None
    dtypes = [dtype for dtype, _, _ in outlines]
    kinds = {dtype.kind for dtype in dtypes}
    return common_dtype(dtypes) if len(kinds) == 1 or kinds <= set("biufc") else None


def open_box(box: Value, replies: Sequence[bytes | None], replicated: bool) -> Any:
    """The structure of tensors and handles that the devices' results make together."""
    if not any(replies):
        return None
    device = box.device
    skeletons, outlines = zip(*[pickle.loads(reply) if reply else (None, []) for reply in replies])

    def queue(code: bytes, spec: Spec, *constants: Any) -> Value:
        value = new_value(device, spec)
        submit(device, code, value.id, [box.id, *[(item,) for item in constants]], _SECONDS)
        return value

    def take(*slots: Slot) -> Any:
        leaves = [outline[slot.index] for outline, slot in zip(outlines, slots)]
        dtype = _joint_dtype(leaves)
        spec = _object_spec(device, replicated)
        if dtype is not None:
            shapes = tuple(shape for _, shape, _ in leaves)
            spec = spec_of(device._group, replicated, dtype, shapes, leaves[0][2])
        value = queue(_TAKE, spec, tuple(slot.index for slot in slots), dtype)
        return Handle(value) if dtype is None else wrap(value)

    try:
        tree_map(lambda *slots: None, *skeletons)
    except StructureError:
        return Handle(queue(_WHOLE, _object_spec(device, replicated)))
    return tree_map(take, *skeletons)


def note_without_gradient(name: str, inputs: Sequence[Any], result: Any) -> None:
    """Tell the tapes that a structure of tensors and handles came from these values."""
    for log in active_logs():
        made = [x._value for x in leaves_of(result) if isinstance(x, (Tensor, Handle))]
        varying = [x for x in made if x.spec.dtype is None or x.spec.dtype.kind in "fcO"]
        log.forbid(name, inputs, varying, "")
