"""Checking and converting what passes between the backward pass and a user's own gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pdev_core.autodiff.backward import narrowed
from pdev_core.autodiff.boundary import conjugated, zeros_for
from pdev_core.base.arrays import Shape, broadcasts_to
from pdev_core.base.errors import GradientError
from pdev_core.eager.conversion import asarray
from pdev_core.eager.recording import read
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.model.values import Traced


def for_user(g: Tensor | None, result: Tensor) -> Tensor:
    return wrap(
        zeros_for(result._value) if g is None else narrowed(conjugated(g._value), result._value)
    )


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
    g = g if isinstance(g, Tensor) else asarray(g)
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
