"""Checking and converting the gradients that pass between the user and the backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from pdev_core.autodiff.backward import as_per_device, fit, gradient_on, narrowed, outline_attrs
from pdev_core.base.arrays import Shape, broadcasts_to
from pdev_core.base.errors import GradientError
from pdev_core.eager.conversion import asarray
from pdev_core.eager.dispatch import execute
from pdev_core.eager.placement import bring
from pdev_core.eager.recording import read
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.model import primitives
from pdev_core.model.op import Op
from pdev_core.model.values import Traced, Value


def as_tensor(x: Any) -> Tensor:
    """Unlike `asarray`, it leaves a tensor on the host where it is."""
    return x if isinstance(x, Tensor) else asarray(x)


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


# A user's own gradient function


def for_user(g: Tensor | None, result: Tensor) -> Tensor:
    like = result._value
    return wrap(zeros_for(like) if g is None else narrowed(conjugated(g._value), like))


def _fits(given: Shape, shape: Shape, results: Sequence[Shape]) -> bool:
    """As for built-in ops, an input that was broadcast may get the result's shape."""
    return given == shape or (broadcasts_to(shape, given) and given in results)


def _shapes(tensor: Tensor, count: int) -> Sequence[Shape]:
    """One for each of `count` devices, or none where that would need a traced value's data."""
    if type(tensor._value) is Traced and tensor._value.spec.shapes is None:
        return ()
    return tensor.shapes if len(tensor.shapes) == count else tensor.shapes[:1] * count


def from_user(name: str, g: Any, x: Tensor, results: Sequence[Tensor]) -> Tensor | None:
    if g is None:
        return None
    g = as_tensor(g)
    count = max(g.device._group.size, x.device._group.size)
    for rank, (given, shape) in enumerate(zip(_shapes(g, count), _shapes(x, count))):
        if given != shape:
            shapes = [own for result in results for own in _shapes(result, count)[rank:][:1]]
            if not _fits(given, shape, shapes) and len(shapes) == len(results):
                raise GradientError(
                    f"the gradient of {name} has shape {given} for an input of shape {shape}. "
                    "Return each input's gradient in that input's shape."
                )
    return wrap(conjugated(read(g)))


def one_for_each(name: str, found: Any, count: int) -> Sequence[Any]:
    if not isinstance(found, (tuple, list)):
        found = (found,)
    if len(found) != count:
        raise GradientError(
            f"the gradient of {name} returned {len(found)} values for {count} inputs. Return a "
            "tuple with one for each input, with None for one that has no gradient."
        )
    return list(found)
