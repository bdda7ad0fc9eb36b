"""`asarray` and `astype`: any value as a tensor, on a device and with a dtype."""

from __future__ import annotations

from typing import Any, cast

import numpy as np

from pdev_core.base.arrays import Array, as_array
from pdev_core.eager.devices import default_device
from pdev_core.eager.dispatch import execute
from pdev_core.eager.global_array import GlobalArray
from pdev_core.eager.moves import to_device
from pdev_core.eager.placement import as_operand
from pdev_core.eager.recording import read
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.eager.transfer.upload import upload
from pdev_core.model import forms
from pdev_core.model.devices import HOST, Device, scope
from pdev_core.model.gradients import unchanged
from pdev_core.model.op import define
from pdev_core.model.scalars import Scalar

Where = str | Device | None


def _astype(x: Array, *, dtype: Any, order: Any, casting: Any) -> Array:
    return x.astype(dtype, order, casting)


ASTYPE = define(
    "astype",
    _astype,
    forms.ELEMENTWISE,
    gradient=(unchanged,),
    scalar=False,
    is_identity="if alike",
)


_FROM_SCALAR = define(
    "from_scalar", np.asarray, forms.OPAQUE, lambda x, dtype: ((), dtype), scalar=False
)


def asarray(
    obj: Any, /, dtype: Any = None, *, device: Where = None, copy: bool | None = None
) -> Tensor:
    """`obj` as a tensor. One that is on a worker stays there, unless `device` says otherwise."""
    obj = as_operand(obj)
    if type(obj) is Scalar:  # a float that a traced function takes afresh at each call
        dtype = np.asarray(obj.value, dtype).dtype
        return wrap(execute(_FROM_SCALAR, default_device(device), [obj], {"dtype": dtype}))
    if isinstance(obj, GlobalArray):
        return cast(Tensor, _as_global(obj, dtype, device, copy))
    if not isinstance(obj, Tensor):
        if copy is False:
            raise ValueError("making a tensor from a host value always copies it")
        array = as_array(obj, dtype)
        return wrap(upload(default_device(device), [array], array.dtype, True))
    stays = device is None and (obj.device is not HOST or scope.get() is None)
    target = obj.device if stays else default_device(device)
    tensor = obj if target == obj.device else to_device(obj, target)
    if (dtype is not None and tensor.dtype != dtype) or (copy and tensor is obj):
        attrs = {"dtype": np.dtype(dtype or tensor.dtype), "order": "K", "casting": "unsafe"}
        tensor = wrap(execute(ASTYPE, target, [read(tensor)], attrs))
    if copy is False and tensor is not obj:
        raise ValueError(f"a tensor of {obj.dtype} on {obj.device} must be copied for that")
    return tensor


def _as_global(x: GlobalArray, dtype: Any, device: Where, copy: bool | None) -> Any:
    target = x.device if device is None else default_device(device)
    moved = x if target == x.device else x.to_device(target)
    result = moved.astype(x.dtype if dtype is None else dtype, copy=bool(copy) and moved is x)
    if copy is False and result is not x:
        raise ValueError(f"a global array of {x.dtype} on {x.device} must be copied for that")
    return result
