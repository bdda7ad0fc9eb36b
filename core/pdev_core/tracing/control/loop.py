"""`while_loop`. Its node takes what it *carries* from pass to pass, and then what it only reads.

It carries the state's leaves, and the outer tensors that the body writes. Each must have one dtype
and kind in every pass, though a state may start as `0` and go on as a per-device float32. So the
loop is traced again from a wider start, until the body gives what it takes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pdev_core.base.arrays import PYTHON_NUMBERS
from pdev_core.base.errors import TraceError
from pdev_core.base.trees import containers
from pdev_core.compiler.plans import running
from pdev_core.eager.aliasing.writes import overwrite
from pdev_core.eager.conversion import asarray
from pdev_core.eager.dispatch import execute
from pdev_core.eager.moves import PER_DEVICE
from pdev_core.eager.placement import apply_where_it_lies
from pdev_core.eager.recording import abstract_trace, read
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.model.devices import HOST, Device
from pdev_core.model.op import Operands
from pdev_core.model.program import Node, Program, subprograms
from pdev_core.model.scalars import Scalar
from pdev_core.model.values import Value
from pdev_core.ops.creation import zeros
from pdev_core.tracing.capture.replay import replay
from pdev_core.tracing.capture.trace import current_trace, depends_on_data
from pdev_core.tracing.control.branch import (
    Branch,
    as_predicate,
    as_value,
    check_callable,
    device_of,
    device_used_by,
)
from pdev_core.tracing.control.matching import check_alike, in_order_of, laid_out_like, typed_beside
from pdev_core.tracing.control.nodes import always_traced, as_programs, declare

_BOTH = "while_loop's state and its body"


@always_traced
def while_loop(cond_fn: Callable[[Any], Any], body_fn: Callable[[Any], Any], state: Any) -> Any:
    """`while cond_fn(state): state = body_fn(state)`, on each device. Returns the last state.

    Both are traced, and the state must keep its structure, shapes and dtypes. It has no gradient.
    """
    check_callable(cond_fn=cond_fn, body_fn=body_fn)
    leaves, skeleton = containers.flatten(state)
    device = device_of(leaves)

    def traced_from(leaves: Sequence[Any]) -> _Loop:
        return _Loop(cond_fn, body_fn, skeleton, leaves, device)

    loop = traced_from(leaves)
    if device is HOST and (device := device_used_by([loop.test, loop.body])) is not HOST:
        loop = traced_from(leaves)
    # A sum that starts at 0 is as weak as one that starts at 0.0.
    for i, end in enumerate(loop.ends):
        if type(leaves[i]) is int and _has_dtype(end, np.float64):
            leaves[i] = float(leaves[i])
    if singles := _floats_that_stay_single(leaves, traced_from, device):
        for i in singles:
            leaves[i] = asarray(leaves[i], np.float32, device=device)
        loop = traced_from(leaves)
    while loop.widen(leaves):
        loop = traced_from(leaves)
    return loop.add_to_trace()


def _has_dtype(x: Any, dtype: Any) -> bool:
    return isinstance(x, Value) and x.spec.dtype == dtype


def _floats_that_stay_single(
    leaves: Sequence[Any], traced_from: Callable[[Sequence[Any]], _Loop], device: Device
) -> list[int]:
    """The places of the Python floats that the body combines with float32, and nothing wider.

    A tensor cannot promote weakly, so float16, which gives way to any other float, stands for them.
    """
    weak = [i for i, x in enumerate(leaves) if type(x.value if type(x) is Scalar else x) is float]
    if not weak:
        return []
    narrow = [
        zeros((), np.float16, device=device) if i in weak else x for i, x in enumerate(leaves)
    ]
    try:
        ends = traced_from(narrow).ends
    except TraceError:  # the body insists on float64
        return []
    return [i for i in weak if _has_dtype(ends[i], np.float32)]


def _with_fixed_shape(x: Any) -> Any:
    shapes = x.shapes if isinstance(x, Tensor) and not abstract_trace() else ()
    if any(None in shape for shape in shapes):
        raise depends_on_data("the shape of while_loop's state")
    return x


class _Loop:
    """One pass, traced from a state with these leaves. The body turns `starts` into `ends`."""

    def __init__(
        self, cond_fn: Any, body_fn: Any, skeleton: Any, leaves: Sequence[Any], device: Device
    ) -> None:
        def test(*state: Tensor) -> Tensor:
            holds = cond_fn(containers.unflatten(skeleton, state))
            return wrap(as_predicate(holds, device, "while_loop's condition"))

        def body(*state: Tensor) -> Any:
            like, given = (containers.unflatten(skeleton, state) for _ in range(2))
            return containers.map(_with_fixed_shape, laid_out_like(like, body_fn(given)))

        self._device, self._skeleton = device, skeleton
        given = [x if isinstance(x, Tensor) else asarray(x, device=device) for x in leaves]
        self.starts = [as_value(_with_fixed_shape(x), device) for x in given]
        self.test = Branch("the condition of while_loop", device, test, self.starts)
        self.body = Branch("the body of while_loop", device, body, self.starts)
        self.ends = in_order_of(skeleton, self.body.skeleton, self.body.results, _BOTH)
        self._is_uniform: bool = self.test.results[0].spec.replicated

    def widen(self, leaves: list[Any]) -> bool:
        """Give all that is carried the kind that a pass leaves it with, and Python's numbers the
        dtype too. Returns whether anything changed."""
        changed = False
        for i, (start, end) in enumerate(zip(self.starts, self.ends)):
            if type(leaves[i]) in PYTHON_NUMBERS:
                typed = typed_beside(leaves[i], end, self._device)
                if typed.spec.dtype != start.spec.dtype:
                    start, leaves[i], changed = typed, wrap(typed), True
            varies = not self._is_uniform or (isinstance(end, Value) and not end.spec.replicated)
            if varies and start.spec.replicated and start.spec.group.parallel:
                leaves[i], changed = wrap(execute(PER_DEVICE, self._device, [start], {})), True
        for tensor, before, after in self.body.writes.values():
            if self._is_uniform and before.spec.replicated and not after.spec.replicated:
                overwrite(tensor, apply_where_it_lies(PER_DEVICE, tensor))
                changed = True
        return changed

    def add_to_trace(self) -> Any:
        """Returns the last state."""
        test, body, device = self.test, self.body, self._device
        if test.writes:
            raise TraceError("the condition of while_loop writes to a tensor: do that in the body")
        test.check(self._is_uniform)
        body.check(self._is_uniform)
        writes = body.writes.values()
        written = [write.before for write in writes]
        carried = [*self.starts, *written]
        ends = [typed_beside(end, start, device) for start, end in zip(self.starts, self.ends)]
        ends += [write.after for write in writes]
        for start, end in zip(carried, ends):
            check_alike(start.spec, end.spec, _BOTH)
        programs, outer = as_programs([test, body], [test.results, ends], written)
        specs, places = [x.spec for x in carried], tuple(range(len(carried)))
        attrs = {"programs": programs, "carried": places}
        results = current_trace().add_node(WHILE, device, carried + outer, specs, attrs)
        for write, after in zip(writes, results[len(self.starts) :]):
            overwrite(write.tensor, after)
        return containers.unflatten(self._skeleton, results)


def _retrace(node: Node, operands: Operands, device: Device | None) -> list[Any]:
    test, body = subprograms(node)
    carried, outer = operands[: len(body.outputs)], operands[len(body.outputs) :]

    def run(program: Program, state: Sequence[Tensor]) -> list[Tensor]:
        return list(map(wrap, replay(program, [*map(read, state), *outer], device)))

    last = while_loop(lambda s: run(test, s)[0], lambda s: run(body, s), list(map(wrap, carried)))
    return [read(x) for x in last]


WHILE = declare("while_loop", running.while_loop, _retrace, may_not_end=True)
