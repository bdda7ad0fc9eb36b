"""Layers that are made of other ops, and so have gradients and take every sort of array."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from pdev_collectives.ops.statistics import global_mean
from pdev_core.eager.conversion import asarray
from pdev_core.eager.global_array import ON_DEVICES, GlobalArray
from pdev_core.eager.placement import choose_device
from pdev_core.eager.shapes import local_shape
from pdev_core.eager.tensor import Tensor
from pdev_core.numpy_api.random import Generator
from pdev_core.ops.creation import arange
from pdev_core.ops.nn.calling import float_dtype, working
from pdev_core.ops.nn.logits import softmax_or_zeros
from pdev_core.runtime.worker import here


def _arrays(*given: Any) -> list[Any]:
    """As for the other ops of `nn`, plain arrays stay so only in a user's function on a worker."""
    if here.member is not None and not any(isinstance(x, ON_DEVICES) for x in given):
        return list(map(np.asarray, given))
    device = choose_device(given)
    return [x if isinstance(x, ON_DEVICES) else asarray(x, device=device) for x in given]


def _widened(x: Any) -> Any:
    dtype = working(float_dtype(x))
    return x if x.dtype == dtype else x.astype(dtype)


def attention(q: Any, k: Any, v: Any, *, mask: Any = None, causal: bool = False) -> Any:
    """`softmax(q @ k.mT / sqrt(width)) @ v`, for arrays of shape (..., length, width).

    A bool `mask` is true where a query may see a key, and a float one is added to the scores. With
    `causal`, query i sees the keys up to i. A query that sees none gives zeros.
    """
    q, k, v = _arrays(q, k, v)
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ValueError(
            f"q, k and v have the shapes {q.shape}, {k.shape} and {v.shape}. Each must be "
            "(..., length, width), with one width for q and k, and one length for k and v."
        )
    dtype = np.result_type(*map(float_dtype, (q, k, v)))
    scores = (_widened(q) * max(q.shape[-1], 1) ** -0.5) @ _widened(k).mT
    if mask is not None:
        mask = mask if isinstance(mask, ON_DEVICES) else np.asarray(mask)
        if mask.dtype.kind not in "bf":
            raise TypeError(f"a mask is bool, or floats to add, not {mask.dtype}: use mask != 0")
        is_bool = mask.dtype.kind == "b"
        scores = np.where(mask, scores, -np.inf) if is_bool else scores + mask.astype(scores.dtype)
    if causal:
        numbers = np.arange if type(scores) is np.ndarray else partial(arange, device=scores.device)
        rows, columns = map(numbers, local_shape(scores)[-2:])
        scores = np.where(rows[:, None] >= columns, scores, -np.inf)
    return (softmax_or_zeros(scores) @ _widened(v)).astype(dtype, copy=False)


def _uniform_like(x: Any, rng: Any) -> Any:
    """Random numbers in the shape of `x`. Only a per-device `x` gets a draw from each stream."""
    is_shared = isinstance(rng, np.random.Generator) or rng._state.replicated
    is_one = not isinstance(x, Tensor) or x.replicated
    if is_shared and not is_one:
        raise ValueError(
            "this generator has one stream, so every device would drop the same elements of its "
            "shard. Make it with pdev.random.default_rng inside `with device:`."
        )
    is_split = isinstance(x, GlobalArray) and isinstance(rng, Generator)
    if not (is_split and rng._state.device._group.parallel) and is_shared == is_one:
        return rng.random(local_shape(x), np.float32)
    drawn = rng.random(x.shape or 1, np.float32, distribute=0)
    return drawn if is_split else drawn._rules.gathered(drawn, "").reshape(x.shape)


def dropout(x: Any, rate: float, rng: Any) -> Any:
    """`x` with each element set to 0 by the chance `rate`, and the others scaled up."""
    if not 0 <= rate <= 1:
        raise ValueError(f"dropout's rate is a chance from 0 to 1, not {rate}")
    (x,) = _arrays(x)
    if rate == 0:
        return x * 1.0
    if not isinstance(rng, (Generator, np.random.Generator)):
        raise TypeError(f"dropout needs a generator from pdev.random, not a {type(rng).__name__}")
    return np.where(_uniform_like(x, rng) >= rate, x * (1 / (1 - rate) if rate < 1 else 0.0), 0)


def batch_norm(
    x: Any, scale: Any, offset: Any, *, axis: int = -1, epsilon: float = 1e-5
) -> tuple[Any, Any, Any]:
    """Normalise each channel along `axis` over all other axes, and over all devices.

    Returns the result, and each channel's mean and variance, for running averages.
    """
    x, scale, offset = _arrays(x, scale, offset)
    axis = normalize_axis_index(axis, x.ndim)
    if not epsilon >= 0:
        raise ValueError(f"epsilon must be 0 or more, not {epsilon}")
    if x.ndim < 2 or not scale.shape == offset.shape == (x.shape[axis],):
        raise ValueError(
            f"x needs a batch axis, and scale and offset one value for each channel on its axis "
            f"{axis}. Their shapes are {x.shape}, {scale.shape} and {offset.shape}."
        )
    others = tuple(i for i in range(x.ndim) if i != axis)
    along = (slice(None), *[None] * (x.ndim - 1 - axis))
    mean_of = (
        np.mean if isinstance(x, GlobalArray) or getattr(x, "replicated", False) else global_mean
    )
    mean = mean_of(_widened(x), others)
    centred = _widened(x) - mean[along]
    variance = mean_of(centred * centred, others)
    y = centred * (scale / np.sqrt(variance + epsilon))[along] + offset[along]
    dtype = np.result_type(float_dtype(x), scale.dtype, offset.dtype)
    return y.astype(dtype, copy=False), mean, variance
