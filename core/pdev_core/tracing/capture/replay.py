"""Run a program op by op, through the same dispatch as any other code.

This is how a tape or another trace sees what a traced function does.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

from pdev_core.base.errors import TraceError
from pdev_core.base.errstate import errstate
from pdev_core.base.sites import blaming
from pdev_core.base.trees import substitute
from pdev_core.eager.aliasing.views import as_inputs
from pdev_core.eager.aliasing.writes import write_to_root
from pdev_core.eager.dispatch import execute
from pdev_core.eager.moves import identity
from pdev_core.eager.placement import MOVE, bring
from pdev_core.eager.recording import Recording, active_logs, active_trace, read, recording
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.eager.transfer.download import resolve
from pdev_core.model.attributes import Dimension, per_rank
from pdev_core.model.devices import Device
from pdev_core.model.gradients import Joint, Rule
from pdev_core.model.op import MACRO, NOTE, REPLACE, SCALAR, TRANSFER, WRITES, Attrs, Op
from pdev_core.model.program import (
    GUARD,
    Names,
    Node,
    Program,
    calculate,
    free_names,
    look_up,
    names_in,
    subprograms,
)
from pdev_core.model.scalars import pinned
from pdev_core.tracing.capture.trace import Trace


class Interpreter:
    """What a replay does with each node. A transform has its own."""

    def run(
        self, node: Node, operands: list[Any], attrs: Attrs, override: Device | None
    ) -> Sequence[Any]:
        op, device = node.op, override or node.device
        if op.role == SCALAR:
            return _run_scalar(op, operands)
        if op.role == MACRO:
            return list(map(read, op.kernel(device, *as_inputs(operands), **attrs)))
        if op.role == TRANSFER:
            if override is not None and op is not MOVE:
                raise TraceError(
                    "a graph from specs runs on one device: it cannot pack or split one"
                )
            return operands if override else [execute(op, device, operands, attrs)]
        if op.role in WRITES:
            target = wrap(operands.pop(0))
            if op.role == REPLACE:
                attrs = {**attrs, "shape": per_rank(target.shapes)}
            if (trace := active_trace()) is not None and target._value.id < trace.first_id:
                target = identity(target)  # The trace must not capture it, even as a constant.
            write_to_root(op, target, operands, attrs)
            return [target._value]
        if op.expand is not None:
            results: Sequence[Any] = op.expand(node, operands, override)
            return results
        result = execute(op, device, operands, attrs)
        return result if op.results else [result]

    def note(self, node: Node, names: Names) -> None:
        inputs, outputs = look_up(names, node.inputs), look_up(names, node.outputs)
        if node.op.gradient is not None:
            note_gradient(node, inputs, outputs, functools.partial(custom_rule, node, (names,)))
            return
        for log in active_logs():
            log.forbid(node.op.name, inputs, outputs, node.attrs["advice"])
        if isinstance(trace := active_trace(), Trace):
            trace.add(node.op, node.device, inputs, outputs, node.attrs)


PLAIN = Interpreter()


def as_operands(inputs: Sequence[Any]) -> list[Any]:
    """The values of these tensors, with any scalars as they are. `as_inputs` goes the other way."""
    return [read(x) if isinstance(x, Tensor) else x for x in inputs]


def replay(
    program: Program, inputs: Sequence[Any], device: Device | None = None, how: Interpreter = PLAIN
) -> list[Any]:
    """The program's outputs for these values and scalars: on the devices that it was traced on,
    or else all on `device`, where the inputs lie."""
    names: Names = {name.id: x for name, x in zip(program.inputs, inputs, strict=True)}
    last_uses = {x.id: node for node in program.nodes for x in names_in(node.inputs)}
    if device is None and all(node.op.role != NOTE for node in program.nodes):
        for x in names_in(program.outputs):
            last_uses.pop(x.id, None)
    else:
        last_uses.clear()  # attributes and custom gradients may need any value later
    if device is not None:
        constants = [x for x in free_names(program.nodes, program.outputs) if x.id not in names]
        names.update({x.id: bring(wrap(x), device) for x in constants})
    for node in program.nodes:
        if node.op.role == NOTE:
            how.note(node, names)
            continue
        operands, attrs = look_up(names, node.inputs), node.attrs
        for x in names_in(node.inputs):
            if last_uses.get(x.id) is node:
                names.pop(x.id, None)
        if device is not None:
            attrs = substitute(attrs, Dimension, functools.partial(_length, names))
        with blaming(node.site), nullcontext() if node.modes is None else errstate(node.modes):
            if node.op.role == MACRO and subprograms(node):  # It may call a custom gradient.
                results = _renaming((names,), how.run, node, operands, attrs, device)
            else:
                results = how.run(node, operands, attrs, device)
        names.update(zip([x.id for x in node.outputs], results, strict=True))
    return look_up(names, program.outputs)


def _length(names: Names, dimension: Dimension) -> Any:
    return per_rank(shape[dimension.axis] for shape in resolve(names[dimension.value.id])[1])


def _run_scalar(op: Op, operands: list[Any]) -> list[Any]:
    if op is not GUARD:
        return [calculate(op.kernel, operands)]
    if not op.kernel(*pinned(operands)):
        raise TraceError(
            f"this graph's Python code read a float argument, and holds only where that gives "
            f"{operands[1]}, not {operands[0]}. Trace it again with the new value."
        )
    return []


def _renaming(names: tuple[Names, ...], fn: Callable[..., Any], *arguments: Any) -> Any:
    now = recording.get() or Recording(())
    token = recording.set(now._replace(renamed=(*names, *now.renamed)))
    try:
        return fn(*arguments)
    finally:
        recording.reset(token)


def custom_rule(node: Node, names: tuple[Names, ...], *arguments: Any) -> Any:
    """A user's `backward` holds tensors from the trace. They mean this call's values."""
    assert isinstance(node.op.gradient, Joint)
    return _renaming(names, node.op.gradient.rule, *arguments)


def note_gradient(node: Node, inputs: Sequence[Any], outputs: Sequence[Any], rule: Rule) -> None:
    if (active := recording.get()) is not None:
        # A tape keeps the data that a rule's own parameters name, so `rule` needs this wrapper.
        joint = Joint(lambda gs, results, inputs, wanted: rule(gs, results, inputs, wanted), True)
        active.note_custom(Op(node.op.name, node.op.kernel, gradient=joint), inputs, outputs)
