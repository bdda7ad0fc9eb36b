"""`while_loop`. Its node takes what it carries from pass to pass, and then what it only reads."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from pdev_core.base.errors import TraceError
from pdev_core.base.trees import containers
from pdev_core.compiler.plans import running
from pdev_core.eager.aliasing.views import as_inputs
from pdev_core.eager.tensor import Tensor
from pdev_core.model.op import Attrs, Operands
from pdev_core.tracing.control.branch import check_callable
from pdev_core.tracing.control.carrying import Statement, settled
from pdev_core.tracing.control.conditional import cond
from pdev_core.tracing.control.nodes import Replay, add_node, always_traced, declare, through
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
    op, specs = BOUNDED_WHILE if bound else WHILE, [x.spec for x in starts]
    outputs, carried = {test: test.results, body: ends}, tuple(range(len(starts)))
    lasts = add_node(op, outputs, starts, specs, carried=carried, **bound)
    return containers.unflatten(loop.skeleton, lasts)


def _retrace(replays: Sequence[Replay], operands: Operands, attrs: Attrs) -> Any:
    (test, body), count = replays, len(attrs["carried"])
    return while_loop(
        lambda state: test([*state, *operands[count:]])[0],
        lambda state: body([*state, *operands[count:]]),
        as_inputs(operands[:count]),
        attrs.get("max_steps"),
    )


def _as_scan(replays: Sequence[Replay], inputs: Sequence[Any], attrs: Attrs) -> Any:
    """Its last passes leave the state alone."""
    (test, body), count, length = replays, len(attrs["carried"]), attrs["max_steps"]

    def step(state: list[Tensor], _: None) -> Any:
        both = [*state, *inputs[count:]]
        return cond(test(both)[0], lambda: body(both), lambda: state), None

    return scan(step, inputs[:count], length=length, checkpoint=math.isqrt(length) or None)[0]


WHILE = declare("while_loop", running.while_loop, _retrace, may_not_end=True)
BOUNDED_WHILE = declare(
    "bounded_while_loop", running.while_loop, _retrace, may_not_end=True, gradient=through(_as_scan)
)
