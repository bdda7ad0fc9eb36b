"""Makes `Tensor` whole, by giving it what its operators and methods are made of.

Pickled tensors name `_unpickled` in this module, so neither may move.
"""

import functools
from typing import Any

from pdev_core.base.arrays import Array, DType
from pdev_core.eager import display, moves
from pdev_core.eager.aliasing import dlpack
from pdev_core.eager.aliasing.views import derive
from pdev_core.eager.aliasing.writes import overwrite
from pdev_core.eager.conversion import ASTYPE
from pdev_core.eager.placement import apply, bring
from pdev_core.eager.recording import read
from pdev_core.eager.tensor import Tensor, TensorApi, wrap
from pdev_core.eager.transfer.download import converted, resolve, single_value
from pdev_core.model.devices import HOST
from pdev_core.numpy_api import functions, indexing, recipes, ufuncs  # noqa: F401
from pdev_core.ops.shapes import BYTESWAP, VIEW
from pdev_core.ops.ufuncs import EQUALITY_OPS, UFUNC_OPS


def _byteswap(tensor: Tensor, in_place: bool) -> Any:
    swapped = apply(BYTESWAP, tensor)
    return overwrite(tensor, swapped) if in_place else swapped


def _astype(tensor: Tensor, dtype: DType, order: str, casting: str) -> Any:
    return apply(ASTYPE, tensor, dtype=dtype, order=order, casting=casting)


def _unpickled(array: Array) -> Tensor:
    return wrap(bring(array, HOST))


Tensor._api = TensorApi(
    operators={ufunc: functools.partial(apply, op) for ufunc, op in UFUNC_OPS.items()},
    compare=lambda ufunc, a, b: apply(EQUALITY_OPS[ufunc], a, b),
    in_place=ufuncs.in_place,
    call_ufunc=ufuncs.call,
    call_function=functions.call,
    call_like=functions.call_like,
    get_item=indexing.get_item,
    set_item=indexing.set_item,
    flat=indexing.Flat,
    astype=_astype,
    view=lambda tensor, dtype: derive(VIEW, tensor, dtype=dtype),
    byteswap=_byteswap,
    read=read,
    resolve=resolve,
    single_value=single_value,
    converted=converted,
    as_text=display.describe,
    as_html=display.as_html,
    components=moves.components,
    to_device=moves.to_device,
    to_dlpack=dlpack.export,
    unpickle=_unpickled,
)
