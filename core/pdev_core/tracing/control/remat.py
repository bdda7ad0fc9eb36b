"""`remat`. Its node holds the function's program, which a plan runs in the node's place."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from pdev_core.base.trees import containers
from pdev_core.compiler import passes
from pdev_core.eager.aliasing.views import as_inputs
from pdev_core.eager.aliasing.writes import overwrite
from pdev_core.eager.recording import recording
from pdev_core.model.devices import Device
from pdev_core.model.gradients import Joint
from pdev_core.model.op import Operands
from pdev_core.model.program import Node, names_in, subprograms
from pdev_core.model.values import Value
from pdev_core.tracing.capture.trace import current_trace
from pdev_core.tracing.control.branch import Branch, check_callable, traced_where_used
from pdev_core.tracing.control.carrying import with_fixed_shape
from pdev_core.tracing.control.nodes import always_traced, as_programs, declare
from pdev_core.tracing.control.recomputing import (
    call,
    gradients_through,
    varying_places,
    without_effects,
)


def remat(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, of which a tape keeps only the inputs. The backward pass computes it again, with the
    same random draws. Under a tape it is traced, so it cannot branch on a tensor."""
    check_callable(fn=fn)

    @functools.wraps(fn)
    def recomputed(*args: Any, **kwargs: Any) -> Any:
        if recording.get() is None:
            return fn(*args, **kwargs)
        return as_one_op(functools.partial(fn, *args, **kwargs), (args, kwargs))

    return recomputed


@always_traced
def as_one_op(fn: Callable[[], Any], arguments: Any) -> Any:
    def body() -> Any:
        return containers.map(lambda x: with_fixed_shape(x, "remat's result"), fn())

    (branch,) = traced_where_used(
        containers.leaves(arguments), lambda device: [Branch("remat's function", device, body)]
    )
    branch.check(True)
    writes = branch.writes.values()
    outputs = [*names_in(branch.results), *[write.after for write in writes]]
    programs, outer = as_programs([branch], [outputs])
    specs, attrs = [x.spec for x in outputs], {"programs": programs}
    made = iter(current_trace().add_node(REMAT, branch.device, outer, specs, attrs))
    results = [next(made) if isinstance(x, Value) else x for x in branch.results]
    for write, after in zip(writes, made):
        overwrite(write.tensor, after)
    return containers.unflatten(branch.skeleton, results)


def _retrace(node: Node, operands: Operands, device: Device | None) -> Any:
    (program,) = subprograms(node)
    return as_one_op(functools.partial(call, program, operands, device), as_inputs(operands))


def _gradient(
    gs: Sequence[Any], _results: Any, inputs: Any, wanted: Sequence[bool], *, programs: Any
) -> list[Any]:
    program, places = without_effects(*programs), varying_places(inputs, wanted)
    return gradients_through(functools.partial(call, program), inputs, places, gs)


REMAT = declare("remat", passes.inlined, _retrace, gradient=Joint(_gradient, exact=True))
