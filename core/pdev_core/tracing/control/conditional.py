"""`cond`. Its node takes the predicate, and then the inputs that its two programs share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from pdev_core.base.trees import containers
from pdev_core.compiler.plans import running
from pdev_core.eager.aliasing.views import as_inputs
from pdev_core.eager.moves import only_on
from pdev_core.eager.tensor import wrap
from pdev_core.model.devices import Device
from pdev_core.model.gradients import Joint
from pdev_core.model.op import Attrs, Operands
from pdev_core.model.program import Program
from pdev_core.model.values import Value
from pdev_core.tracing.control.branch import Branch, as_predicate, check_callable, traced_where_used
from pdev_core.tracing.control.matching import (
    arranged_like,
    check_alike,
    cut_like,
    either,
    typed_beside,
)
from pdev_core.tracing.control.nodes import (
    Replay,
    add_node,
    always_traced,
    call,
    declare,
    each_its_own,
    gradients_through,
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

        def otherwise() -> Any:
            return arranged_like(like, false_fn(*operands), _BOTH, cut_like)

        return [yes, Branch("the false branch of cond", device, otherwise)]

    yes, no = traced_where_used([pred, *containers.leaves(operands)], traced_on)
    test = as_predicate(pred, yes.device, "cond's predicate")
    yes.check(test.spec.replicated)
    no.check(test.spec.replicated)

    def outputs(branch: Branch, other: Branch) -> list[Value]:
        results = [typed_beside(a, b, yes.device) for a, b in zip(branch.results, other.results)]
        # A branch that leaves a tensor alone gives it as it was.
        for key, write in (yes.writes | no.writes).items():
            results.append(branch.writes[key].final if key in branch.writes else write.initial)
        return results

    if_yes, if_no, specs = outputs(yes, no), outputs(no, yes), []
    for a, b in zip(if_yes, if_no):
        check_alike(a.spec, b.spec, _BOTH)
        specs.append(either(a.spec, b.spec, test.spec.replicated))
    results = add_node(COND, {yes: if_yes, no: if_no}, [test], specs)
    return containers.unflatten(yes.skeleton, results)


def _retrace(sides: Sequence[Replay], operands: Operands, attrs: Attrs) -> Any:
    (yes, no), (test, *inputs) = sides, operands
    return cond(wrap(test), yes, no, inputs)


def _gradient(
    gs: Sequence[Any], results: Any, inputs: Any, wanted: Sequence[bool], *, programs: Any
) -> list[Any]:
    """The branch that was taken is computed again, and differentiated."""
    test, *inputs = inputs
    places = varying_places(inputs, wanted[1:])
    if not all(result.replicated for result in results):
        # Each device then keeps its own part, and no branch has to sum.
        inputs = each_its_own(inputs, places)
        gs = [
            only_on(g, [0], g.shapes) if g is not None and result.replicated else g
            for g, result in zip(gs, results)
        ]

    def backward(program: Program) -> list[Any]:
        forward = functools.partial(call, without_effects(program))
        found = gradients_through(forward, inputs, places, gs, len(places))
        return [or_zeros(found[i], inputs[i]) for i in places]

    found = cond(test, *[functools.partial(backward, program) for program in programs])
    return [None, *replaced([None] * len(inputs), places, found)]


COND = declare("cond", running.cond, _retrace, gradient=Joint(_gradient, exact=True))
