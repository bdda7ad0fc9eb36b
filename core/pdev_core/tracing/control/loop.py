"""`while_loop`. Its node takes what it carries from pass to pass, and then what it only reads."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from pdev_core.base.errors import TraceError
from pdev_core.compiler.plans import running
from pdev_core.eager.aliasing.views import as_inputs
from pdev_core.eager.tensor import Tensor
from pdev_core.model.devices import Device
from pdev_core.model.gradients import Joint
from pdev_core.model.op import Operands
from pdev_core.model.program import Node, subprograms
from pdev_core.tracing.capture.trace import current_trace
from pdev_core.tracing.control.branch import check_callable
from pdev_core.tracing.control.carrying import Statement, settled
from pdev_core.tracing.control.conditional import cond
from pdev_core.tracing.control.nodes import always_traced, as_programs, declare
from pdev_core.tracing.control.recomputing import (
    call,
    gradients_through,
    varying_places,
    without_effects,
)
from pdev_core.tracing.control.scan import count_of, scan


@always_traced
def while_loop(
    cond_fn: Callable[[Any], Any],
    body_fn: Callable[[Any], Any],
    state: Any,
    max_steps: int | None = None,
) -> Any:
    """`while cond_fn(state): state = body_fn(state)`, on each device. Returns the last state.

    Both are traced, and the state must keep its structure, shapes and dtypes. With `max_steps` it
    stops after so many passes at the latest, and has a gradient.
    """
    check_callable(cond_fn=cond_fn, body_fn=body_fn)
    bound = {} if max_steps is None else {"max_steps": count_of("max_steps", max_steps)}
    loop = settled(Statement("while_loop", lambda x, _: (body_fn(x), None), cond_fn), state)
    test, body = loop.branches
    if test.writes:
        raise TraceError("the condition of while_loop writes to a tensor: do that in the body")
    test.check(loop.is_uniform)
    body.check(loop.is_uniform)
    starts, ends = loop.carried()
    programs, outer = as_programs([test, body], [test.results, ends], starts[len(loop.starts) :])
    attrs = {"programs": programs, "carried": tuple(range(len(starts))), **bound}
    op, specs = BOUNDED_WHILE if bound else WHILE, [x.spec for x in starts]
    return loop.finish(current_trace().add_node(op, loop.device, starts + outer, specs, attrs))


def _retrace(node: Node, operands: Operands, device: Device | None) -> Any:
    test, body = subprograms(node)
    carried, outer = operands[: len(body.outputs)], operands[len(body.outputs) :]
    return while_loop(
        lambda state: call(test, [*state, *outer], device)[0],
        lambda state: call(body, [*state, *outer], device),
        as_inputs(carried),
        node.attrs.get("max_steps"),
    )


def _gradient(
    gs: Sequence[Any],
    _results: Any,
    inputs: Any,
    wanted: Sequence[bool],
    *,
    programs: Any,
    carried: Any,
    max_steps: int,
) -> list[Any]:
    """It is that of a scan whose last passes leave the state alone."""
    (test, body), places = map(without_effects, programs), varying_places(inputs, wanted)

    def forward(given: list[Any]) -> Any:
        def step(state: list[Tensor], _: None) -> Any:
            both = [*state, *given[len(carried) :]]
            return cond(call(test, both)[0], lambda: call(body, both), lambda: state), None

        every = math.isqrt(max_steps) or None
        return scan(step, given[: len(carried)], length=max_steps, checkpoint=every)[0]

    return gradients_through(forward, inputs, places, gs)


WHILE = declare("while_loop", running.while_loop, _retrace, may_not_end=True)
BOUNDED_WHILE = declare(
    "bounded_while_loop",
    running.while_loop,
    _retrace,
    may_not_end=True,
    gradient=Joint(_gradient, exact=True),
)
