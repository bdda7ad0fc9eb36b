"""From traced branches to the one node that holds them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from pdev_core.compiler.stages import Executable
from pdev_core.eager.aliasing.views import as_inputs
from pdev_core.eager.recording import active_trace, read, recorded_by, recording
from pdev_core.eager.tensor import Tensor
from pdev_core.model import forms
from pdev_core.model.devices import Device
from pdev_core.model.op import CONTROL, Op, Operands, as_recorded, define
from pdev_core.model.program import Node, Program, free_names
from pdev_core.model.scalars import Scalar
from pdev_core.model.values import Traced, Value
from pdev_core.tracing.calls.cache import TraceCache
from pdev_core.tracing.control.branch import Branch

# Takes a node, the operands of a replay, and the device that replaces the node's, if any.
Retrace = Callable[[Node, Sequence[Any], Device | None], Sequence[Tensor]]
F = TypeVar("F", bound=Callable[..., Any])


def always_traced(control: F) -> F:
    """Outside a traced function, a call is one of its own."""

    @functools.wraps(control)
    def call(*args: Any, **kwargs: Any) -> Any:
        if active_trace() is not None:
            return control(*args, **kwargs)
        once = TraceCache(functools.partial(control, *args, **kwargs))
        once._name, once._is_new = control.__name__, False
        return once()

    return cast(F, call)


def as_programs(
    branches: Sequence[Branch], outputs: Sequence[list[Value]], carried: Sequence[Value] = ()
) -> tuple[list[Program], list[Any]]:
    """A program for each branch and its outputs, and the other outer names that any of them uses.

    Each program takes its branch's parameters, then `carried`, then all of those names.
    """
    sides = list(zip(branches, outputs))
    given = {x.id for branch in branches for x in (*branch.parameters, *carried)}
    used = [x for branch, results in sides for x in free_names(branch.trace.nodes, results)]
    outer = list({x.id: x for x in used if x.id not in given}.values())
    programs = [
        Program([*branch.parameters, *carried, *outer], branch.trace.nodes, results)
        for branch, results in sides
    ]
    for branch in branches:
        branch.trace.release()
    return programs, outer


def _run_alone(node: Node, operands: Operands) -> list[Any]:
    """For a tape that follows a traced call op by op: the node as a plan of its own."""
    names = {
        x.id: (x, given) for x, given in zip(node.inputs, operands) if type(x) in (Traced, Scalar)
    }
    if node.alone is None:
        program = Program([x for x, _ in names.values()], [dataclasses.replace(node)], node.outputs)
        node.alone = Executable(program, (), ())
    arguments = as_inputs([x for _, x in names.values()])
    active = recording.get()
    with recorded_by((), None):
        results: list[Any] = node.alone.run(node.alone.admit(arguments), arguments)
    if active is not None:
        active.note(node.op, operands, results, node.attrs)
    return results


def declare(name: str, kernel: Callable[..., Any], retrace: Retrace, **properties: Any) -> Op:
    """`retrace` replays the op inside another trace, where its inputs may have other specs."""

    def expand(node: Node, operands: Operands, device: Device | None) -> list[Any]:
        if active_trace() is None:
            return _run_alone(node, operands)
        return list(map(read, retrace(node, operands, device)))

    return define(
        name, kernel, forms.OPAQUE, role=CONTROL, results=as_recorded, expand=expand, **properties
    )
