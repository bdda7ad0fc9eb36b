"""Whether a `reshape` in a trace is a view, which depends on memory layout.

A trace can tell when the array under the view is in C order: because it was computed from such
arrays, or because it is an input, which each call then checks.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from pdev_core.base.arrays import Array
from pdev_core.base.errors import TraceError
from pdev_core.model import forms
from pdev_core.model.attributes import localize
from pdev_core.model.op import COMPUTE, TRANSFER, define
from pdev_core.model.program import Node
from pdev_core.model.values import Value
from pdev_core.tracing.capture.trace import Trace

_UNSURE = (
    "in a traced function it is not certain whether this write shows in a reshape of the same "
    "array, since that may not lie in C order. Call .copy() on the array, or on its reshape."
)


def _require_c_order(x: Array) -> bool:
    strides = [abs(stride) for stride, length in zip(x.strides, x.shape) if length > 1]
    if x.size and (strides != sorted(strides, reverse=True) or not x.flags.c_contiguous):
        raise ValueError(_UNSURE)
    return True


REQUIRE_C_ORDER = define(
    "require_c_order", _require_c_order, forms.OPAQUE, lambda x: ((), np.dtype(bool)), is_check=True
)


def _c_order(node: Node) -> str:
    if (order := node.attrs.get("order")) in ("C", "F"):
        return "always" if order == "C" else "unsure"
    return node.op.c_order or ("as inputs" if node.op.shares == "never" else "unsure")


def _needs_order(trace: Trace, root: Value) -> list[Value]:
    """The inputs whose order decides `root`'s."""
    pending, seen, inputs = [root], set(), []
    while pending:
        value = pending.pop()
        shapes, node = value.spec.shapes, trace.maker_of(value)
        if value.id in seen or (shapes and len(shapes[0]) < 2 and (node or value is not root)):
            continue
        seen.add(value.id)
        if node is None:
            inputs.append(value)
        elif (c_order := _c_order(node)) == "unsure":
            raise ValueError(_UNSURE)
        elif c_order == "as inputs":
            sources = node.inputs if node.op.role in (COMPUTE, TRANSFER) else node.inputs[:1]
            pending += [x for x in sources if isinstance(x, Value)]
    return inputs


def _shares_on(rank: int, root: Value, chain: list[Node]) -> bool | None:
    assert root.spec.shapes is not None
    arrays = [np.zeros(root.spec.shapes[rank], root.spec.dtype)]  # its pages are never touched
    for node in chain:
        others: list[Any] = [0 if isinstance(x, Value) else x for x in node.inputs[1:]]
        arrays.append(node.op.kernel(arrays[-1], *others, **localize(node.attrs, rank)))
    return bool(np.may_share_memory(arrays[-2], arrays[-1])) if np.size(arrays[-1]) else None


def shares_memory(trace: Trace, view: Value) -> bool:
    chain: list[Node] = []
    root = view
    while (node := trace.maker_of(root)) is not None and node.op.shares != "never":
        chain.insert(0, node)
        root = node.inputs[0]
    op, dtype = chain[-1].op, chain[-1].inputs[0].spec.dtype
    is_complex_part = op.form is forms.SAME_AXES and dtype is not None and dtype.kind == "c"
    if op.shares != "maybe" or is_complex_part:
        return True
    if trace.is_abstract and (root.spec.shapes is None or None in root.spec.shapes[0]):
        raise TraceError(
            "whether this write shows in a reshape depends on lengths that a TensorSpec leaves "
            "unknown. Give them, or call .copy() on the reshape."
        )
    if root.spec.shapes is None:
        raise ValueError(_UNSURE)
    for value in _needs_order(trace, root):
        trace.add_op(REQUIRE_C_ORDER, value.device, [value], {})
    answers = {_shares_on(rank, root, chain) for rank in range(root.spec.group.size)}
    if {True, False} <= answers:
        raise ValueError(_UNSURE)
    return True in answers
