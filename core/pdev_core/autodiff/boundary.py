"""Gradients as they enter the backward pass from the user, and as they leave it."""

from __future__ import annotations

from typing import Any, cast

import numpy as np

from pdev_core.autodiff.backward import as_per_device, fit, gradient_on, outline_attrs
from pdev_core.base.errors import GradientError
from pdev_core.eager.dispatch import execute
from pdev_core.eager.placement import bring
from pdev_core.eager.tensor import Tensor
from pdev_core.model import primitives
from pdev_core.model.op import Op
from pdev_core.model.values import Value


def conjugated(value: Value) -> Value:
    """Between the rules' convention for complex gradients and the user's."""
    if value.spec.dtype is None or value.spec.dtype.kind == "c":
        value = execute(primitives.conjugate, value.device, [value], {})
    return value


def _filled_like(op: Op, like_op: Op, value: Value) -> Value:
    """It needs no data where the shapes are known. It may be replicated though `value` is not."""
    if value.spec.shapes is None:
        return cast(Value, execute(like_op, value.device, [value], {}))
    return cast(Value, execute(op, value.device, [], {**outline_attrs(value.spec), "order": "C"}))


def zeros_for(value: Value) -> Value:
    zeros = _filled_like(primitives.zeros, primitives.zeros_like, value)
    return zeros if value.spec.replicated else as_per_device(zeros)


def seed_for(target: Value, given: Any) -> Value:
    """A target's own gradient, from its `output_gradients`."""
    if given is None:
        return _filled_like(primitives.ones, primitives.ones_like, target)
    if isinstance(given, Tensor) and target.spec.replicated and not given.replicated:
        raise GradientError(
            "output_gradients is per-device, and its target is one replicated value. Combine the "
            "devices' weights first, with pdev.all_reduce or pdev.as_replicated."
        )
    seed = gradient_on(given, target) if np.isscalar(given) else bring(given, target.device)
    pairs = zip(seed.spec.shapes or (), target.spec.shapes or ())
    if any(mine not in ((), theirs) for mine, theirs in pairs):
        raise GradientError(
            f"output_gradients must have the target's shapes, {target.spec.shapes}, or be a "
            f"scalar, but has {seed.spec.shapes}"
        )
    return conjugated(fit(seed, target))
