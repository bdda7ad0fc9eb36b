"""A write through a view, as one op on the tensor that owns the memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from pdev_core.autodiff.pullback import pullback
from pdev_core.base.arrays import Array
from pdev_core.eager.aliasing.writes import OVERWRITE, write
from pdev_core.eager.moves import identity
from pdev_core.eager.placement import apply
from pdev_core.eager.tensor import Tensor
from pdev_core.model import forms, primitives
from pdev_core.model.attributes import per_rank
from pdev_core.model.gradients import Joint
from pdev_core.model.op import WRITE, Attrs, Op, Store, define


def _through(root: Array, *operands: Any, path: Any, op: Op, attrs: Attrs) -> None:
    view, rest = root, list(operands)
    for step, count, step_attrs in path:
        view = step.kernel(view, *rest[:count], **step_attrs)
        del rest[:count]
    if np.size(view) and not np.may_share_memory(view, root):
        raise ValueError("this tensor is no longer a view of its base; write to the base instead")
    if op.name == OVERWRITE.name:
        view[...] = op.kernel(*rest, **{**attrs, "shape": view.shape})
    else:
        op.kernel(view, *rest, **attrs)


def _through_gradient(
    gs: Sequence[Any],
    _results: Any,
    inputs: Any,
    wanted: Sequence[bool],
    *,
    path: Any,
    op: Op,
    attrs: Attrs,
) -> list[Any]:
    count = sum(count for _, count, _ in path)
    root, indices, operands = inputs[0], inputs[1 : 1 + count], inputs[1 + count :]

    def view_of(root: Tensor) -> Tensor:
        rest = indices
        for step, count, step_attrs in path:
            root, rest = apply(step, root, *rest[:count], **step_attrs), rest[count:]
        return root

    def as_overwrite(root: Tensor, *varying: Tensor) -> Tensor:
        given, changed, result = iter(varying), view_of(root), identity(root)
        write(
            op, changed, *[next(given) if isinstance(x, Tensor) else x for x in operands], **attrs
        )
        whole = {"shape": per_rank(changed.shapes), "dtype": changed.dtype, "casting": "unsafe"}
        write(_THROUGH, result, *indices, changed, path=path, op=OVERWRITE, attrs=whole)
        return result

    if op is not OVERWRITE:
        sources = [root, *[x for x in operands if isinstance(x, Tensor)]]
        found = iter(pullback(as_overwrite, sources, gs[0]))
        return [
            next(found),
            *[None] * count,
            *[next(found) if isinstance(x, Tensor) else None for x in operands],
        ]
    inside: Any
    if gs[0].dtype.kind == "c":  # The view may show half of each element.
        inside = np.conjugate(view_of(np.conjugate(gs[0])))  # Rules take no conjugates.
        outside = gs[0] - pullback(view_of, gs, inside)[0]
    else:  # A difference would turn an infinite gradient into NaN.
        inside = view_of(gs[0])
        outside = np.where(pullback(view_of, gs, np.ones_like(inside))[0], 0, gs[0])
    return [outside, *[None] * (len(inputs) - 2), inside]


def _through_store(*, path: Any, op: Op, attrs: Attrs) -> Store | None:
    store = None if op.store is None else op.store(**attrs)
    if store is None or any(count or step.shares != "always" for step, count, _ in path):
        return None
    return Store(store.ufunc, [*((step, step_attrs) for step, _, step_attrs in path), *store.path])


_THROUGH = primitives.write_through_view = define(
    "write_through_view",
    _through,
    forms.OPAQUE,
    role=WRITE,
    gradient=Joint(_through_gradient),
    store=_through_store,
)
