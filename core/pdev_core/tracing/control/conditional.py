"""`cond`. Its node takes the predicate, and then the inputs that its two programs share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from pdev_core.autodiff.pullback import pullback
from pdev_core.base.trees import containers
from pdev_core.compiler.plans import running
from pdev_core.eager.aliasing.views import as_inputs
from pdev_core.eager.aliasing.writes import overwrite
from pdev_core.eager.moves import PER_DEVICE, only_on
from pdev_core.eager.placement import apply_where_it_lies
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.model.devices import Device
from pdev_core.model.gradients import Joint
from pdev_core.model.op import Operands
from pdev_core.model.program import Node, Program, subprograms
from pdev_core.model.values import Value
from pdev_core.tracing.capture.trace import current_trace
from pdev_core.tracing.control.branch import Branch, as_predicate, check_callable, traced_where_used
from pdev_core.tracing.control.matching import (
    check_alike,
    either,
    in_order_of,
    laid_out_like,
    typed_beside,
)
from pdev_core.tracing.control.nodes import always_traced, as_programs, declare
from pdev_core.tracing.control.recomputing import (
    call,
    or_zeros,
    replaced,
    varying_places,
    without_effects,
)

_BOTH = "the branches of cond"


@always_traced
def cond(
    pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], *operands: Any
) -> Any:
    """`true_fn(*operands)` on each device where `pred` holds, and `false_fn(*operands)` elsewhere.

    Both are traced, and must give the same structure, shapes and dtypes.
    """
    check_callable(true_fn=true_fn, false_fn=false_fn)

    def traced_on(device: Device) -> list[Branch]:
        yes = Branch("the true branch of cond", device, lambda: true_fn(*operands))
        like = containers.unflatten(yes.skeleton, as_inputs(yes.results))
        no = Branch(
            "the false branch of cond", device, lambda: laid_out_like(like, false_fn(*operands))
        )
        return [yes, no]

    yes, no = traced_where_used([pred, *containers.leaves(operands)], traced_on)
    return _add_cond(as_predicate(pred, yes.device, "cond's predicate"), yes, no)


def _add_cond(test: Value, yes: Branch, no: Branch) -> Any:
    device, is_uniform = yes.device, test.spec.replicated
    yes.check(is_uniform)
    no.check(is_uniform)
    if_yes, if_no = [], []
    for a, b in zip(yes.results, in_order_of(yes.skeleton, no.skeleton, no.results, _BOTH)):
        if_yes.append(typed_beside(a, b, device))
        if_no.append(typed_beside(b, a, device))
    writes = {**yes.writes, **no.writes}
    for key, write in writes.items():  # a branch that leaves the tensor alone gives it as it was
        for outputs, branch in (if_yes, yes), (if_no, no):
            outputs.append(branch.writes[key].after if key in branch.writes else write.before)
    specs = []
    for a, b in zip(if_yes, if_no):
        check_alike(a.spec, b.spec, _BOTH)
        specs.append(either(a.spec, b.spec, is_uniform))
    programs, outer = as_programs([yes, no], [if_yes, if_no])
    results = current_trace().add_node(COND, device, [test, *outer], specs, {"programs": programs})
    for write, after in zip(writes.values(), results[len(yes.results) :]):
        overwrite(write.tensor, after)
    return containers.unflatten(yes.skeleton, results)


def _retrace(node: Node, operands: Operands, device: Device | None) -> Any:
    test, *inputs = operands
    calls = [functools.partial(call, program, inputs, device) for program in subprograms(node)]
    return cond(wrap(test), *calls)


def _gradient(
    gs: Sequence[Any], results: Any, inputs: Any, wanted: Sequence[bool], *, programs: Any
) -> list[Any]:
    """The branch that was taken is computed again, and differentiated."""
    test, *inputs = inputs
    places = varying_places(inputs, wanted[1:])
    sources = [inputs[i] for i in places]
    if not all(result.replicated for result in results):
        # Each device then keeps its own part, and no branch has to sum.
        sources = [apply_where_it_lies(PER_DEVICE, x) for x in sources]
        gs = [
            only_on(g, [0], g.shapes) if g is not None and result.replicated else g
            for g, result in zip(gs, results)
        ]

    def forward(program: Program, *varying: Tensor) -> list[Tensor]:
        return call(without_effects(program), replaced(inputs, places, varying))

    def backward(program: Program) -> list[Any]:
        found = pullback(functools.partial(forward, program), sources, gs)
        return list(map(or_zeros, found, sources))

    found = cond(test, *[functools.partial(backward, program) for program in programs])
    return [None, *replaced([None] * len(inputs), places, found)]


COND = declare("cond", running.cond, _retrace, gradient=Joint(_gradient, exact=True))
