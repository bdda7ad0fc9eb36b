"""What a loop *carries* from pass to pass: its state, and the outer tensors that it writes.

Each must have one dtype, kind and layout in every pass, though a state may start as `0` and go on
as a per-device float32. So the loop is traced again from a wider start, until the body gives what
it takes.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pdev_core.base.arrays import PYTHON_NUMBERS
from pdev_core.base.errors import TraceError
from pdev_core.base.trees import containers
from pdev_core.eager.aliasing.writes import overwrite
from pdev_core.eager.conversion import asarray
from pdev_core.eager.dispatch import execute
from pdev_core.eager.global_array import GlobalArray, Layout, joined
from pdev_core.eager.moves import PER_DEVICE
from pdev_core.eager.placement import apply_where_it_lies
from pdev_core.eager.recording import abstract_trace
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.model.devices import HOST, Device
from pdev_core.model.scalars import Scalar
from pdev_core.model.values import Value, spec_of
from pdev_core.ops.creation import zeros
from pdev_core.tracing.capture.trace import current_trace, depends_on_data
from pdev_core.tracing.control.branch import (
    Branch,
    as_predicate,
    as_value,
    device_of,
    device_used_by,
)
from pdev_core.tracing.control.matching import arranged_like, check_alike, cut_like, typed_beside


class Statement(NamedTuple):
    """`body(state, rows)` gets a row of each of `xs`, and gives the next state and anything."""

    name: str
    body: Callable[[Any, Sequence[Tensor]], tuple[Any, Any]]
    test: Callable[[Any], Any] | None = None
    xs: Sequence[Any] = ()
    is_uniform: bool = True  # With no test, whether all devices make as many passes.


def with_fixed_shape(x: Any, what: str) -> Any:
    shapes = x.shapes if isinstance(x, Tensor) and not abstract_trace() else ()
    if any(None in shape for shape in shapes):
        raise depends_on_data(f"the shape of {what}")
    return x


def row_of(x: Value, replicated: bool = False) -> Value:
    """A name whose spec is that of one row."""
    group, shapes = x.spec.group, tuple(shape[1:] for shape in wrap(x).shapes)
    spec = spec_of(group, replicated or x.spec.replicated, x.spec.dtype, shapes)
    return current_trace().new_value(x.device, spec)


class Loop:
    """One pass, traced from a state with these leaves. The body turns `starts` into `ends`."""

    def __init__(
        self, statement: Statement, skeleton: Any, leaves: Sequence[Any], device: Device
    ) -> None:
        name, body_fn, test_fn, xs, self.is_uniform = statement
        count, what = len(leaves), f"{name}'s state"

        def test(*state: Tensor) -> Tensor:
            assert test_fn is not None
            holds = test_fn(containers.unflatten(skeleton, state))
            return wrap(as_predicate(holds, device, f"{name}'s condition"))

        def body(*inputs: Tensor) -> Any:
            def recut(start: Any, end: Any) -> Any:
                is_plain = isinstance(start, Tensor) and start.replicated
                if not (is_plain and end._layout.is_known and start.shape == end.shape):
                    return cut_like(start, end)
                self.layouts[list(map(id, inputs)).index(id(start))] = end._layout
                return start

            like, given = (containers.unflatten(skeleton, inputs) for _ in range(2))
            state, y = body_fn(given, inputs[count:])
            state = arranged_like(like, state, self._both, recut)
            state = containers.map(lambda x: with_fixed_shape(x, what), state)
            return state, containers.map(lambda x: with_fixed_shape(x, f"{name}'s result"), y)

        self.device, self.skeleton, self._both = device, skeleton, f"{what} and its body"
        self.layouts: dict[int, Layout] = {}  # For the leaves that a pass makes global.
        given = [x if isinstance(x, Tensor) else asarray(x, device=device) for x in leaves]
        self.starts = [as_value(with_fixed_shape(x, what), device) for x in given]
        self.xs = [as_value(x, device) for x in xs]
        self.branches = []
        if test_fn is not None:
            self.branches.append(Branch(f"the condition of {name}", device, test, self.starts))
            self.is_uniform = self.branches[0].results[0].spec.replicated
        like = [*self.starts, *map(row_of, self.xs)]
        self.body = Branch(f"the body of {name}", device, body, like)
        self.branches.append(self.body)
        self.ends = self.body.results[:count]

    def widen(self, leaves: list[Any]) -> bool:
        """Give all that is carried the kind that a pass leaves it with, and Python's numbers the
        dtype too. Returns whether anything changed."""
        changed = False
        for i, (start, end) in enumerate(zip(self.starts, self.ends)):
            if type(leaves[i]) in PYTHON_NUMBERS:
                typed = typed_beside(leaves[i], end, self.device)
                if typed.spec.dtype != start.spec.dtype:
                    start, leaves[i], changed = typed, wrap(typed), True
            varies = not self.is_uniform or (isinstance(end, Value) and not end.spec.replicated)
            if varies and start.spec.replicated and start.spec.group.parallel:
                leaves[i], changed = wrap(execute(PER_DEVICE, self.device, [start], {})), True
        for write in self.body.writes.values() if self.is_uniform else ():
            if write.initial.spec.replicated and not write.final.spec.replicated:
                overwrite(write.tensor, apply_where_it_lies(PER_DEVICE, write.tensor))
                changed = True
        return changed

    def carried(self) -> tuple[list[Value], list[Value]]:
        """All that is carried, before a pass and after it. The branches now take all of it."""
        writes, count = self.body.writes.values(), len(self.starts)
        starts = [*self.starts, *[write.initial for write in writes]]
        for branch in self.branches:
            branch.parameters[count:count] = starts[count:]
        ends = [typed_beside(end, start, self.device) for start, end in zip(self.starts, self.ends)]
        ends += [write.final for write in writes]
        paths = itertools.chain(containers.paths(self.skeleton), itertools.repeat(()))
        for start, end, path in zip(starts, ends, paths):
            check_alike(start.spec, end.spec, self._both, path)
        return starts, ends


def settled(statement: Statement, state: Any) -> Loop:
    leaves, skeleton = containers.flatten(state)
    device = device_of([*leaves, *statement.xs])

    def traced_from(leaves: Sequence[Any]) -> Loop:
        return Loop(statement, skeleton, leaves, device)

    loop = traced_from(leaves)
    if device is HOST and (device := device_used_by(loop.branches)) is not HOST:
        loop = traced_from(leaves)
    # A sum that starts at 0 is as weak as one that starts at 0.0.
    for i, end in enumerate(loop.ends):
        if type(leaves[i]) is int and _has_dtype(end, np.float64):
            leaves[i] = float(leaves[i])
    if singles := _floats_that_stay_single(leaves, traced_from, device):
        for i in singles:
            leaves[i] = asarray(leaves[i], np.float32, device=device)
        loop = traced_from(leaves)
    while not loop.layouts and loop.widen(leaves):
        loop = traced_from(leaves)
    for i, layout in loop.layouts.items():
        leaves[i] = joined(GlobalArray._rules.part_of(leaves[i], layout, device), layout.axis)
    return settled(statement, containers.unflatten(skeleton, leaves)) if loop.layouts else loop


def _has_dtype(x: Any, dtype: Any) -> bool:
    return isinstance(x, Value) and x.spec.dtype == dtype


def _floats_that_stay_single(
    leaves: Sequence[Any], traced_from: Callable[[Sequence[Any]], Loop], device: Device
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
