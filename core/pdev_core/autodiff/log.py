"""What a tape remembers: the ops that depend on what it watches, in order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from pdev_core.autodiff.rules import Joint, reads
from pdev_core.op import Op
from pdev_core.values import Spec, Value, frozen

if TYPE_CHECKING:
    from pdev_core.devices import Device
    from pdev_core.tensor import Tensor


class Outline(NamedTuple):
    """A value without its data."""

    id: int
    spec: Spec
    device: Device


class Node(NamedTuple):
    op: Op
    inputs: Sequence[Any]  # values, outlines and scalars
    results: Sequence[Any]
    attrs: dict[str, Any]


def _kept(x: Any, needed: bool) -> Any:
    # A shape that only the devices know has to be asked of the value.
    if needed or not isinstance(x, Value) or x.spec.shapes is None:
        return frozen(x)
    return Outline(x.id, x.spec, x.device)


class Log:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.tracked: dict[int, bool] = {}  # by value id: whether a node made it
        self.watched: dict[int, tuple[Tensor, list[int]]] = {}  # by id(tensor): its values' ids

    def watch(self, tensor: Tensor, value: Value) -> None:
        self.tracked.setdefault(value.id, False)
        self.watched[id(tensor)] = tensor, [value.id]

    def watch_variable(self, variable: Tensor, value: Value) -> None:
        """A variable's gradient is the sum over every value that it had when it was read."""
        _, versions = self.watched.get(id(variable)) or (variable, [])
        if value.id not in versions[-1:]:
            self.tracked.setdefault(value.id, False)
            self.watched[id(variable)] = variable, versions
            versions.append(value.id)

    def forbid(self, name: str, inputs: Sequence[Any], results: Sequence[Value], fix: str) -> None:
        """Note a dependence that has no gradient, so that asking for one is an error."""
        live = [x for x in inputs if isinstance(x, (Value, Outline)) and x.id in self.tracked]
        if live:
            kept = [[_kept(x, False) for x in values] for values in (live, results)]
            self.nodes.append(Node(Op(name, bool), kept[0], kept[1], {"advice": fix}))
            self.tracked.update({result.id: True for result in results})

    def note(
        self, op: Op, operands: Sequence[Any], results: Sequence[Value], attrs: dict[str, Any]
    ) -> None:
        tracked = self.tracked
        live = [i for i, x in enumerate(operands) if isinstance(x, Value) and x.id in tracked]
        if not live:
            return
        varying = [x for x in results if x.spec.dtype is None or x.spec.dtype.kind in "fcO"]
        if not varying:
            return
        gradient, count = op.gradient, 1 + len(operands)
        needs = [False] * count  # the results, then each operand
        if type(gradient) is Joint:
            keeps_results, keeps_inputs = reads(gradient.rule, 2)
            if gradient.needs_data is None or gradient.needs_data(attrs):
                needs = [keeps_results] + [keeps_inputs] * len(operands)
        elif gradient is not None:
            rules = [gradient[i] for i in live if i < len(gradient) and gradient[i] is not None]
            if not rules:
                return
            needs = [any(column) for column in zip(*[reads(rule, count) for rule in rules])]
            needs += [False] * (count - len(needs))
        inputs = [_kept(x, needed) for x, needed in zip(operands, needs[1:])]
        self.nodes.append(Node(op, inputs, [_kept(x, needs[0]) for x in results], attrs))
        for result in varying:
            tracked[result.id] = True
