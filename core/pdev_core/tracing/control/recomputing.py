"""The gradient of an op that holds a program, which it runs again under a tape of its own."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

from pdev_core.autodiff.backward import fit
from pdev_core.autodiff.pullback import exact_pullback
from pdev_core.autodiff.supplied import zeros_for
from pdev_core.eager.recording import read
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.model.devices import Device
from pdev_core.model.program import Program, subprograms
from pdev_core.tracing.capture.replay import as_operands, replay


def call(program: Program, inputs: Sequence[Any], device: Device | None = None) -> list[Tensor]:
    """A replay on tensors, of which some may be values or numbers."""
    return list(map(wrap, replay(program, as_operands(inputs), device)))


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


def gradients_through(
    fn: Callable[[list[Any]], Any], inputs: Any, places: list[int], gs: Any, summed: int = 0
) -> list[Any]:
    """The gradients of `fn`'s inputs at these places, and None for the others. Only the first
    `summed` of them are sure to be summed over the devices, and the rest may be in parts."""

    def forward(*sources: Tensor) -> Any:
        return fn(replaced(inputs, places, sources))

    found = exact_pullback(forward, [inputs[i] for i in places], gs, range(summed, len(places)))
    return replaced([None] * len(inputs), places, found)


def or_zeros(g: Tensor | None, x: Tensor) -> Tensor:
    return wrap(fit(zeros_for(read(x)), read(x))) if g is None else g
