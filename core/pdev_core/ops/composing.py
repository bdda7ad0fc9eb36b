"""Functions and gradients that are made of other ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from pdev_core.autodiff.pullback import pullback
from pdev_core.base.arrays import as_array
from pdev_core.base.errors import GradientError
from pdev_core.eager.global_array import ON_DEVICES
from pdev_core.eager.placement import as_operand
from pdev_core.eager.tensor import Tensor
from pdev_core.model.gradients import Joint
from pdev_core.model.values import Traced
from pdev_core.ops.declaring import Function


def operand(x: Any) -> Any:
    """An argument as a tensor or an array, as `np.asarray` would have it."""
    x = as_operand(x)
    return x if isinstance(x, ON_DEVICES) else as_array(x)


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """The index that applies `index` to one axis."""
    if axis < 0:
        return (..., index, *[slice(None)] * (-axis - 1))
    return (*[slice(None)] * axis, index)


def is_complex(x: Any) -> bool:
    return x.dtype.kind == "c" if isinstance(x, ON_DEVICES) else bool(np.iscomplexobj(x))


def may_be_complex(x: Any) -> bool:
    """Also where data decides the dtype, which a trace cannot look at."""
    is_open = isinstance(x, ON_DEVICES) and type(x._value) is Traced and x._value.spec.dtype is None
    return is_open or is_complex(x)


def conjugate(x: Any) -> Any:
    """`np.conjugate`, without the copy that it makes of real values."""
    if not may_be_complex(x):
        return x
    return np.conjugate(x) if isinstance(x, ON_DEVICES) else x.conjugate()


def promoted(x: Any, g: Tensor) -> Any:
    """An input in the result's dtype. In its own, a rule's arithmetic could wrap or round."""
    return x.astype(g.dtype, copy=False) if isinstance(x, ON_DEVICES) else x * g.dtype.type(1)


def nonzero(x: Any) -> Any:
    """`x` with 1 for 0: a safe divisor where the gradient at 0 is taken to be 0."""
    return x + (x == 0)


def through(equivalent: Function) -> Joint:
    """The gradient of an op, by differentiating a function of other ops that has its values."""

    def rule(
        gs: Sequence[Any], _results: Any, inputs: Any, wanted: Sequence[bool], **attrs: Any
    ) -> list[Any]:
        sources = {i: x for i, x in enumerate(inputs) if wanted[i]}

        def evaluate(*moved: Any) -> Any:
            given = dict(enumerate(inputs)) | dict(zip(sources, moved))
            return equivalent(*given.values(), **attrs)

        found = dict(zip(sources, pullback(evaluate, list(sources.values()), gs)))
        return [found.get(i) for i in range(len(inputs))]

    return Joint(rule)


def no_gradient(what: str) -> GradientError:
    return GradientError(
        f"{what} has no gradient. Wrap the argument in pdev.stop_gradient to treat it as a "
        "constant, or give the call a gradient with pdev.custom_gradient."
    )


def missing(what: str) -> Function:
    """The rule of an input that the result does vary with, but in a way that we do not have."""

    def rule(g: Any, *_: Any, **attrs: Any) -> Any:
        raise no_gradient(what)

    return rule
