"""One leaf of a structure, between the host and a parallel device."""

from __future__ import annotations

import functools
import reprlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from pdev_collectives.whole.making import distribute, is_stored
from pdev_collectives.whole.moving import whole
from pdev_core.base.arguments import integer
from pdev_core.base.arrays import (
    PYTHON_NUMBERS,
    Array,
    DType,
    as_array,
    common_dtype,
    is_array_like,
    is_incomplete,
)
from pdev_core.base.errors import PlacementError
from pdev_core.base.trees import find, flatten, unflatten
from pdev_core.eager import moves
from pdev_core.eager.devices import as_device
from pdev_core.eager.global_array import ON_DEVICES, GlobalArray, local_of
from pdev_core.eager.results import Handle, fetch_objects, upload_objects
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.eager.transfer.download import divergence, fetch
from pdev_core.eager.transfer.upload import upload
from pdev_core.model.devices import Device
from pdev_core.model.groups import Layout


def from_arrays(device: Device, arrays: Sequence[Array], dtype: Any = None) -> Tensor:
    device._check_open()
    return wrap(upload(device, arrays, arrays[0].dtype if dtype is None else dtype, False))


def _for_each_worker(device: Device, values: Sequence[Any]) -> list[Any]:
    sizes = [1 if isinstance(part, str) else part._group.size for part in device._parts]
    return [value for value, size in zip(values, sizes) for _ in range(size)]


def _shared_dtype(values: Sequence[Any], arrays: Sequence[Any]) -> DType:
    """Python's numbers promote weakly, and an empty list has no dtype of its own."""
    deciding = [
        value if type(value) in PYTHON_NUMBERS else array.dtype
        for value, array in zip(values, arrays)
        if not (type(value) is list and not array.size)
    ]
    if all(type(x) in PYTHON_NUMBERS for x in deciding):
        deciding = [array.dtype for array in arrays]
    return common_dtype(deciding)


def pack(device: Device, dtype: DType | None, *values: Any) -> Any:
    if not all(map(is_array_like, values)):
        return upload_objects(device, _for_each_worker(device, values), False)
    arrays: list[Any] = [x if isinstance(x, Tensor) else as_array(x, dtype) for x in values]
    if dtype is None:
        dtype = _shared_dtype(values, arrays)
        arrays = [
            as_array(v, dtype) if type(v) in PYTHON_NUMBERS else a for v, a in zip(values, arrays)
        ]
    elif is_incomplete(dtype):
        dtype = common_dtype([array.dtype for array in arrays])
    if not any(isinstance(array, Tensor) for array in arrays):
        return from_arrays(device, _for_each_worker(device, arrays), dtype)
    tensors = [
        x.astype(dtype, copy=False)
        if isinstance(x, Tensor)
        else wrap(upload(as_device(part), [x], dtype, True))
        for x, part in zip(arrays, device._parts)
    ]
    return moves.from_components(device, tensors)


def _one_value(tensor: Tensor, action: str) -> Tensor:
    if not tensor.replicated:
        raise divergence(f"one for each device already, so there is nothing to {action}")
    return tensor


def replicate(device: Device, value: Any) -> Any:
    value = whole(value)
    if isinstance(value, Tensor):
        return moves.to_device(_one_value(value, "replicate"), device)
    if not is_array_like(value):
        return upload_objects(device, [value], True)
    array = as_array(value)
    return wrap(upload(device, [array], array.dtype, True))


def shard(device: Device, axis: int, value: Any) -> Any:
    if isinstance(value, GlobalArray) or is_stored(value):
        return distribute(value, device, axis, None).local
    if isinstance(value, Tensor):
        return moves.split(moves.to_device(_one_value(value, "shard"), device), axis)
    if not (is_array_like(value) or isinstance(value, range)):
        raise TypeError(
            f"shard splits arrays, not a {type(value).__name__}. Split it yourself and pack the "
            "parts, for device.run."
        )
    array = as_array(value)
    if not array.ndim:
        raise np.exceptions.AxisError(
            f"shard cannot split {reprlib.repr(value)}, which has no axis. Leave it out of the "
            "structure, or replicate it."
        )
    axis = normalize_axis_index(axis, array.ndim)
    return from_arrays(device, np.array_split(array, device._group.size, axis))


def _is_xarray(x: Any) -> bool:
    return type(x).__module__.partition(".")[0] == "xarray" and hasattr(x, "dims")


def _map_variables(function: Callable[[Any], Any], x: Any) -> Any:
    """A `DataArray` or `Dataset` with `function(variable)` as the data of each data variable."""
    if hasattr(x, "data_vars"):
        return x.copy(deep=False, data={name: function(one.variable) for name, one in x.items()})
    return x.copy(deep=False, data=function(getattr(x, "variable", x)))


def spread(device: Device, axis: Any, lengths: Any, value: Any) -> Any:
    """The data of an xarray object becomes global arrays, and its labels stay."""
    if not _is_xarray(value):
        return distribute(value, device, axis, lengths)
    name, dims = axis, list(value.dims)
    if not isinstance(axis, str):
        name = dims[integer("axis", axis)] if dims else None
    elif axis not in dims:
        raise ValueError(f"there is no dimension {axis!r}: the dimensions are {dims}")

    def data_of(variable: Any) -> Any:
        if name not in variable.dims or variable.dtype.kind == "O":
            return variable.data
        source = variable if not variable._in_memory else variable.data
        return distribute(source, device, variable.dims.index(name), lengths)

    return _map_variables(data_of, value)


def _check_owner(device: Device, value: Tensor | Handle) -> None:
    if value.device != device and (value.device._group.parallel or isinstance(value, Handle)):
        raise PlacementError(
            f"this lies on {value.device}, not on {device}: ask that device for it"
        )


def gather(device: Device, axis: int | None, value: Any) -> Any:
    if _is_xarray(value):
        variables = value.values() if hasattr(value, "data_vars") else [value]
        if find([one.data for one in variables], ON_DEVICES):
            return _map_variables(lambda variable: np.asarray(variable.data), value)
    if isinstance(value, Handle):
        raise TypeError("gather joins arrays: use unpack for a handle's objects")
    if isinstance(value, GlobalArray):
        _check_owner(device, value.local)
        return value.numpy()
    if not isinstance(value, Tensor):
        return as_array(value).copy()
    _check_owner(device, value)
    if value.replicated:
        return value.numpy()
    if set(value.shapes) == {()}:
        normalize_axis_index(axis or 0, 1)
        return np.stack(fetch(value._value))
    array: Array = fetch(value._value, functools.partial(np.concatenate, axis=axis))
    return array


def _each_workers(device: Device, value: Any) -> list[Any]:
    if isinstance(value, (Tensor, Handle)):
        _check_owner(device, value)
    if isinstance(value, Handle):
        return fetch_objects(value)
    arrays = fetch(value._value) if isinstance(value, Tensor) else [as_array(value).copy()]
    return arrays + [arrays[0].copy() for _ in range(device._group.size - len(arrays))]


def _nested(layout: Layout, values: Iterator[Any]) -> Any:
    return next(values) if isinstance(layout, str) else [_nested(part, values) for part in layout]


def unpack(device: Device, tree: Any) -> list[Any]:
    leaves, skeleton = flatten(tree)
    columns = [_each_workers(device, local_of(leaf)) for leaf in leaves]
    ranks = range(device._group.size)
    trees = (unflatten(skeleton, [column[rank] for column in columns]) for rank in ranks)
    nested: list[Any] = _nested(device._group.layout, trees)
    return nested
