"""`register_op`: an op with the user's own kernel and gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from pdev_core.autodiff.supplied import for_user, from_user, one_for_each
from pdev_core.base.arrays import read_only
from pdev_core.base.sites import blaming
from pdev_core.base.trees import find
from pdev_core.eager.global_array import ON_DEVICES
from pdev_core.eager.placement import apply
from pdev_core.model.gradients import Joint
from pdev_core.model.op import Attrs, Op
from pdev_core.ops.declaring import Function
from pdev_core.runtime.worker.imports import ship_with_imports


def _on_read_only(*inputs: Any, kernel: Function, attrs: Attrs) -> Any:
    # Other tensors may share these arrays, and the kernel may keep what it returns.
    result = kernel(*[read_only(x) if type(x) is np.ndarray else x for x in inputs], **attrs)
    if result is None or isinstance(result, tuple):
        raise TypeError(f"a registered kernel must return one array, not {type(result).__name__}")
    return result


def register_op(name: str, kernel: Function, gradient: Function | None = None) -> Function:
    """An op that runs `kernel(*arrays, **attributes)` on each device.

    `gradient(upstream, result, *inputs, **attributes)` takes tensors, and returns a tuple with one
    gradient for each input.
    """
    if not callable(kernel) or not (gradient is None or callable(gradient)):
        raise TypeError("register_op takes a name, a kernel function, and a gradient function")

    def rule(
        gs: Sequence[Any],
        results: Any,
        inputs: Any,
        wanted: Sequence[bool],
        kernel: Any,
        attrs: Attrs,
    ) -> Any:
        assert gradient is not None
        with blaming(None):
            found = gradient(for_user(gs[0], results[0]), results[0], *inputs, **attrs)
        pairs = zip(one_for_each(name, found, len(inputs)), inputs, wanted)
        return [from_user(name, g, x, results) if want else None for g, x, want in pairs]

    # The kernel travels as an attribute, so that the devices see its globals as they are now.
    op = Op(
        name,
        _on_read_only,
        gradient=gradient and Joint(rule, exact=True),
        pickle_attrs=ship_with_imports,
    )

    def call(*inputs: Any, **attrs: Any) -> Any:
        if find(attrs, ON_DEVICES):
            raise TypeError(
                f"the keyword arguments of {name} are constants: pass tensors by position"
            )
        return apply(op, *inputs, kernel=kernel, attrs=attrs)

    call.__name__ = call.__qualname__ = name
    call.__doc__ = kernel.__doc__
    return call
