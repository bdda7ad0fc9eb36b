"""Gradients as they enter the backward pass from the user, and as they leave it."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from pdev_core.autodiff.backward import as_per_device, gradient_on
from pdev_core.autodiff.fitting import fit, outline_attrs
from pdev_core.base.errors import GradientError
from pdev_core.eager.dispatch import execute
from pdev_core.eager.placement import bring
from pdev_core.eager.tensor import Tensor
from pdev_core.model.op import OPS
from pdev_core.model.values import Value


def conjugated(value: Value) -> Value:
    """Between the rules' convention for complex gradients and the user's."""
    if value.spec.dtype is None or value.spec.dtype.kind == "c":
        value = execute(OPS["conjugate"], value.device, [value], {})
    return value


def _filled_like(name: Literal["zeros", "ones"], value: Value) -> Value:
    """It needs no data where the shapes are known. It may be replicated though `value` is not."""
    op, operands, attrs = OPS[f"{name}_like"], [value], {}
    if value.spec.shapes is not None:
        attrs = {**outline_attrs(value.spec), "order": "C"}
        op, operands = OPS[name], []
    filled: Value = execute(op, value.device, operands, attrs)
    return filled


def zeros_for(value: Value) -> Value:
    zeros = _filled_like("zeros", value)
    return zeros if value.spec.replicated else as_per_device(zeros)


def seed_for(target: Value, given: Any) -> Value:
    """A target's own gradient, from its `output_gradients`."""
    if given is None:
        return _filled_like("ones", target)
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
