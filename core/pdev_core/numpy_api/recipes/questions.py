"""NumPy's functions that only ask about tensors, which the caller can answer."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from pdev_core.base.copies import is_watched
from pdev_core.base.trees import substitute
from pdev_core.eager.aliasing.views import path_to
from pdev_core.eager.global_array import ON_DEVICES, local_of
from pdev_core.eager.tensor import Tensor
from pdev_core.numpy_api.functions import implements

implements(np.shape)(lambda a: a.shape)
implements(np.ndim)(lambda a: a.ndim)


@implements(np.size)
def _size(a: Tensor, axis: Any = None) -> int | None:
    if axis is None:
        return a.size
    lengths = [a.shape[i] for i in normalize_axis_tuple(axis, a.ndim)]
    return None if None in lengths else math.prod(lengths)


def _about_dtypes(function: Any, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = substitute((args, kwargs), ON_DEVICES, lambda tensor: np.empty(0, tensor.dtype))
    return function(*args, **kwargs)


for _question in (np.result_type, np.can_cast, np.common_type, np.iscomplexobj, np.isrealobj):
    implements(_question)(functools.partial(_about_dtypes, _question))


@implements(np.shares_memory, np.may_share_memory)
def _shares_memory(a: Any, b: Any, *args: Any, **kwargs: Any) -> Any:
    # Libraries ask this to learn whether they may change what they have converted.
    if is_watched(a) or is_watched(b):
        return True
    # Separate tensors may share a buffer until one is written, which no program can observe.
    x, y = local_of(a), local_of(b)
    related = isinstance(x, Tensor) and isinstance(y, Tensor) and path_to(x)[0] is path_to(y)[0]
    return NotImplemented if related else False
