"""`remat`. Its node holds the function's program, which a plan runs in the node's place."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from pdev_core.base.trees import containers
from pdev_core.compiler import passes
from pdev_core.eager.aliasing.views import as_inputs
from pdev_core.eager.recording import recording
from pdev_core.model.op import Attrs, Operands
from pdev_core.model.program import names_in
from pdev_core.model.values import Value
from pdev_core.tracing.control.branch import Branch, check_callable, traced_where_used
from pdev_core.tracing.control.carrying import with_fixed_shape
from pdev_core.tracing.control.nodes import Replay, add_node, always_traced, declare, through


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
    outputs = [*names_in(branch.results), *[write.final for write in branch.writes.values()]]
    made = iter(add_node(REMAT, {branch: outputs}, [], [x.spec for x in outputs]))
    results = [next(made) if isinstance(x, Value) else x for x in branch.results]
    return containers.unflatten(branch.skeleton, results)


def _retrace(replays: Sequence[Replay], operands: Operands, attrs: Attrs) -> Any:
    return as_one_op(lambda: replays[0](operands), as_inputs(operands))


def _inlined(replays: Sequence[Replay], inputs: Sequence[Any], attrs: Attrs) -> Any:
    return replays[0](inputs)


REMAT = declare("remat", passes.inlined, _retrace, gradient=through(_inlined))
