"""The node that holds traced branches: how it is added, replayed and differentiated.

Its gradient runs its programs again, under a tape of its own.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar, cast

from pdev_core.autodiff.backward import fit
from pdev_core.autodiff.pullback import pullback
from pdev_core.autodiff.supplied import zeros_for
from pdev_core.compiler.stages import Executable
from pdev_core.eager.aliasing.views import as_inputs
from pdev_core.eager.aliasing.writes import overwrite
from pdev_core.eager.moves import PER_DEVICE
from pdev_core.eager.placement import apply_where_it_lies
from pdev_core.eager.recording import active_trace, read, recorded_by, recording
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.model import forms
from pdev_core.model.devices import Device
from pdev_core.model.gradients import Joint
from pdev_core.model.op import CONTROL, Attrs, Op, Operands, as_recorded, define
from pdev_core.model.program import Node, Program, free_names, subprograms
from pdev_core.model.scalars import Scalar
from pdev_core.model.values import Spec, Traced, Value, ids
from pdev_core.tracing.calls.cache import TraceCache
from pdev_core.tracing.capture.replay import as_operands, replay
from pdev_core.tracing.capture.templates import as_new_tensors
from pdev_core.tracing.capture.trace import current_trace
from pdev_core.tracing.control.branch import Branch

Replay = Callable[[Sequence[Any]], list[Tensor]]  # It runs one of a node's programs on some inputs.
# It gives a node's results, from a replay for each program, the inputs and the attributes.
Equivalent = Callable[[Sequence[Replay], Sequence[Any], Attrs], Any]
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


def as_programs(outputs: dict[Branch, list[Value]]) -> tuple[list[Program], list[Any]]:
    """A program for each branch and its outputs, and the other outer names that any of them uses.

    Each program takes its branch's parameters, and then all of those names.
    """
    given = {x.id for branch in outputs for x in branch.parameters}
    used = [x for branch, made in outputs.items() for x in free_names(branch.trace.nodes, made)]
    outer = list({x.id: x for x in used if x.id not in given}.values())
    programs = []
    for branch, made in outputs.items():
        programs.append(Program([*branch.parameters, *outer], branch.trace.nodes, made))
        branch.trace.release()
    return programs, outer


def add_node(
    op: Op, outputs: dict[Branch, list[Value]], given: Operands, specs: Sequence[Spec], **attrs: Any
) -> list[Tensor]:
    """Its inputs are `given`, and then what else the branches use. Its last results go into the
    outer tensors that they write."""
    device = next(iter(outputs)).device
    written = {key: x.tensor for branch in outputs for key, x in branch.writes.items()}
    programs, outer = as_programs(outputs)
    attrs = {"programs": programs, **attrs}
    results = current_trace().add_node(op, device, [*given, *outer], specs, attrs)
    for tensor, final in zip(written.values(), results[len(results) - len(written) :]):
        overwrite(tensor, final)
    return results


def call(program: Program, inputs: Sequence[Any], device: Device | None = None) -> list[Tensor]:
    """A replay on tensors, of which some may be values or numbers."""
    return list(map(wrap, replay(program, as_operands(inputs), device)))


def _run_alone(node: Node, operands: Operands) -> list[Any]:
    """For a tape that follows a traced call op by op: the node as a plan of its own."""
    names = {
        x.id: (x, given) for x, given in zip(node.inputs, operands) if type(x) in (Traced, Scalar)
    }
    if node.alone is None:
        program = Program([x for x, _ in names.values()], [dataclasses.replace(node)], node.outputs)
        node.alone = Executable(program, (), ())
    arguments = as_inputs([x for _, x in names.values()])
    active, since = recording.get(), next(ids)
    with recorded_by((), None):
        outputs = node.alone.run(node.alone.admit(arguments), arguments)
        results = as_operands(as_new_tensors(outputs, since))
    if active is not None:
        active.note(node.op, operands, results, node.attrs)
    return results


def declare(name: str, kernel: Callable[..., Any], retrace: Equivalent, **properties: Any) -> Op:
    """`retrace` replays the op inside another trace, where its inputs may have other specs."""

    def expand(node: Node, operands: Operands, device: Device | None) -> list[Any]:
        if active_trace() is None:
            return _run_alone(node, operands)
        replays = [functools.partial(call, one, device=device) for one in subprograms(node)]
        return list(map(read, retrace(replays, operands, node.attrs)))

    return define(
        name, kernel, forms.OPAQUE, role=CONTROL, results=as_recorded, expand=expand, **properties
    )


# Gradients


def without_effects(program: Program) -> Program:
    """What a program prints, it has printed already."""
    nodes = []
    for node in program.nodes:
        if inner := [without_effects(one) for one in subprograms(node)]:
            node = dataclasses.replace(node, attrs={**node.attrs, "programs": inner}, alone=None)
        nodes += [] if node.op.has_effect else [node]
    return Program(program.inputs, nodes, program.outputs)


def varying_places(inputs: Sequence[Any], wanted: Sequence[bool]) -> list[int]:
    return [i for i, want in enumerate(wanted) if want and inputs[i].dtype.kind in "fc"]


def replaced(items: Sequence[Any], places: Collection[int], others: Sequence[Any]) -> list[Any]:
    new = dict(zip(places, others))
    return [new.get(place, x) for place, x in enumerate(items)]


def each_its_own(inputs: Sequence[Any], places: Collection[int]) -> list[Any]:
    """With per-device inputs at these places, whose gradients no device has to sum."""
    return replaced(inputs, places, [apply_where_it_lies(PER_DEVICE, inputs[i]) for i in places])


def gradients_through(
    fn: Callable[[list[Any]], Any], inputs: Any, places: list[int], gs: Any, summed: int = 0
) -> list[Any]:
    """The gradients of `fn`'s inputs at these places, and None for the others. Only the first
    `summed` of them are sure to be summed over the devices, and the rest may be in parts."""

    def forward(*sources: Tensor) -> Any:
        return fn(replaced(inputs, places, sources))

    sources, unsummed = [inputs[i] for i in places], range(summed, len(places))
    found = pullback(forward, sources, gs, exact=True, unsummed=unsummed)
    return replaced([None] * len(inputs), places, found)


def through(equivalent: Equivalent) -> Joint:
    """The gradient of a node, as that of an equivalent."""

    def rule(gs: Any, _results: Any, inputs: Any, wanted: Sequence[bool], **attrs: Any) -> Any:
        replays = [functools.partial(call, without_effects(one)) for one in attrs["programs"]]
        places = varying_places(inputs, wanted)
        return gradients_through(lambda x: equivalent(replays, x, attrs), inputs, places, gs)

    return Joint(rule, exact=True)


def or_zeros(g: Tensor | None, x: Tensor) -> Tensor:
    return wrap(fit(zeros_for(read(x)), read(x))) if g is None else g
