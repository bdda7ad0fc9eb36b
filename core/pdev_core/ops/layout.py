"""The methods of `ndarray` that see elements as bytes."""

import numpy as np

from pdev_core.base.arrays import Array, DType
from pdev_core.model import rules
from pdev_core.model.op import define


def _view(x: Array, *, dtype: DType) -> Array:
    return x.view(dtype)


def _view_rule(x: Array, *, dtype: DType) -> rules.Outline:
    # A stand-in's last axis is not contiguous, so NumPy sees an empty array with such an axis.
    viewed = np.empty((0, x.shape[-1]) if x.ndim else (), x.dtype).view(dtype)
    return x.shape[:-1] + viewed.shape[1:], viewed.dtype


def _byteswap(x: Array) -> Array:
    return x.byteswap()


VIEW = define("view", _view, _view_rule, shares="always", scalar=False)
BYTESWAP = define("byteswap", _byteswap, lambda x: (x.shape, x.dtype), scalar=False)
