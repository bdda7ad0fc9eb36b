"""The commands that build and run a plan on a worker, and the kernels of control flow."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any

from pdev_core.arrays import Array
from pdev_core.errors import Error
from pdev_core.plans.buffers import aligned
from pdev_core.plans.plan import Plan
from pdev_core.runtime import cancellation, here
from pdev_core.runtime.failures import FailedInput
from pdev_core.runtime.heap import heap

_WORTH_SHARING = 16 << 10


def _allocate_shared(nbytes: int) -> Array:
    return heap.allocate(nbytes) if nbytes > _WORTH_SHARING else aligned(nbytes)


def build(recipe: bytes) -> Plan:
    return Plan(pickle.loads(recipe), here.current_member().rank, _allocate_shared)


def run(link: Any, plan: Plan, held: list[int], ticket: int | None, *inputs: Any) -> list[Any]:
    """The first result is a placeholder, which gives the command an id if it has no other."""
    values = here.current_member().values
    if ticket is None:
        outputs = plan.run(link, values, held, *inputs)
    else:
        try:
            outputs = cancellation.cancellable(ticket, plan.run, (link, values, held, *inputs), {})
        except cancellation.Cancelled:
            # The caller has raised already, so this is no news to report.
            raise FailedInput(here.capture(Error("its while_loop was cancelled"))) from None
    if values.failed:
        for id in held:
            values.failed.pop(id, None)
    return [_PLACEHOLDER, *outputs]


_PLACEHOLDER = aligned(0)


def run_alone(*operands: Any) -> list[Any]:
    return run(None, *operands)


def cond(plans: Sequence[Plan], link: Any, pred: Any, *inputs: Any, carried: Any) -> list[Any]:
    return plans[0 if pred else 1].run(link, None, (), *inputs)


def while_loop(plans: Sequence[Plan], link: Any, *inputs: Any, carried: Any) -> list[Any]:
    """The inputs at the positions `carried` are the state."""
    (test, body), state = plans, list(inputs)
    others = [x for position, x in enumerate(inputs) if position not in carried]
    while test.run(link, None, (), *state)[0]:
        cancellation.check()
        body.run(link, state, carried, *others)
    return [state[position] for position in carried]
