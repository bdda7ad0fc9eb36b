"""The commands that build and run a plan on a worker, and the kernels of control flow."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Callable, Sequence
from typing import Any

from pdev_core.base.arrays import Array
from pdev_core.base.errors import Error
from pdev_core.compiler.plans.buffers import aligned
from pdev_core.compiler.plans.plan import Plan
from pdev_core.model.link import Link
from pdev_core.runtime.failures import FailedInput
from pdev_core.runtime.system.heap import heap
from pdev_core.runtime.worker import cancellation, here
from pdev_core.runtime.worker.member import Member

_WORTH_SHARING = 16 << 10


def _allocate_shared(nbytes: int) -> Array:
    return heap.allocate(nbytes) if nbytes > _WORTH_SHARING else aligned(nbytes)


def build(recipe: bytes) -> Plan:
    return Plan(pickle.loads(recipe), here.current_member().rank, _allocate_shared)


def run(member: Member, ticket: int, call: Sequence[Any]) -> None:
    plan, reach, is_cancellable, held, inputs, scalars, results = call
    values, link = member.values, member.link

    def work() -> list[Any]:
        arguments = link, values, held, *map(values.__getitem__, inputs), *scalars
        run: Callable[..., list[Any]] = values[plan].run
        return _cancellably(ticket, run, arguments) if is_cancellable else run(*arguments)

    outputs = link.attend(work, reach, False) if link and reach else work()
    if outputs:
        values.update(zip(results, outputs))
    for id in held if values.failed else ():
        values.failed.pop(id, None)


def _cancellably(ticket: int, run: Any, arguments: Any) -> Any:
    try:
        return cancellation.cancellable(ticket, run, arguments, {})
    except cancellation.Cancelled:
        # The caller has raised already, so this is no news to report.
        raise FailedInput(
            here.current_member().failure_of(Error("its loop was cancelled"))
        ) from None


def cond(plans: Sequence[Plan], link: Link | None, pred: Any, *inputs: Any) -> list[Any]:
    return plans[0 if pred else 1].run(link, None, (), *inputs)


def while_loop(
    plans: Sequence[Plan], link: Link | None, *inputs: Any, carried: Any, max_steps: Any = None
) -> list[Any]:
    """The leading inputs, at the positions `carried`, are the state."""
    (test, body), state, others = plans, list(inputs), inputs[len(carried) :]
    for _ in itertools.count() if max_steps is None else range(max_steps):
        if not test.run(link, None, (), *state)[0]:
            break
        cancellation.check()
        body.run(link, state, carried, *others)
    return state[: len(carried)]


def scan(
    plans: Sequence[Plan],
    link: Link | None,
    *inputs: Any,
    carried: Any,
    scanned: int,
    length: int,
    reverse: bool,
) -> list[Any]:
    """After the state come so many `scanned` inputs. It gives the stacks, and then the state."""
    (body,), count = plans, len(carried)
    state, xs, others = list(inputs[:count]), inputs[count:][:scanned], inputs[count + scanned :]
    outlines: Any = body.outlines[: len(body.outlines) - count]
    stacks = [body.empty((length, *shape), dtype) for shape, dtype in outlines]
    for i in range(length)[:: -1 if reverse else 1]:
        cancellation.check()
        ys = body.run(link, state, carried, *[x[i, ...] for x in xs], *others)
        for place, stack in enumerate(stacks):
            stack[i, ...] = ys[place]
        del ys  # One of them may be the state, which the next pass could change in place.
    return stacks + state
