"""What a tape remembers: the ops that depend on what it watches, in order."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pdev_core.base.sites import NO_SITE, Site, frames, is_library, user_site, warn_at
from pdev_core.base.trees import find
from pdev_core.eager.tensor import Tensor
from pdev_core.model.attributes import frozen_attrs
from pdev_core.model.devices import Device
from pdev_core.model.gradients import Joint, needs, reads
from pdev_core.model.op import Attrs, Op, Operands
from pdev_core.model.values import Spec, Value, frozen, is_bulky
from pdev_core.model.values import ids as value_ids

_new = tuple.__new__  # a named tuple's own constructor takes twice as long
_CONVERTED = (
    "a tensor that a gradient passes through is converted to a NumPy array or a number here, and "
    "the target may be computed from that copy, which the tape cannot follow. Make work arrays "
    "with pdev.zeros or np.zeros_like(t), and use NumPy's functions in place of math's. If you "
    "mean a constant, use t.numpy(), t.item() or pdev.stop_gradient(t)."
)


class Outline(NamedTuple):
    """A value without its data."""

    id: int
    spec: Spec
    device: Device


class Repeat(NamedTuple):
    """A value that the backward pass makes again from a smaller one, such as a gathered weight."""

    id: int
    spec: Spec
    device: Device
    op: Op
    source: Value
    attrs: Attrs


class Node(NamedTuple):
    op: Op
    inputs: Sequence[Any]  # values, outlines and scalars
    results: Sequence[Any]
    attrs: Attrs
    tracked: Sequence[int]  # for each input, its id if a gradient can reach it, or else 0
    site: Site = NO_SITE


class Conversion(NamedTuple):
    """A tracked value became an array or a number, whose uses no tape can follow."""

    id: int
    before: int  # The values that were made afterwards have higher ids than this.
    site: Site
    is_spelled_out: bool  # The user wrote `float(t)`, as one does to read a loss.


def _without_data(x: Any) -> Any:
    # A shape that only the devices know has to be asked of the value.
    if isinstance(x, Value) and x.spec.shapes is not None:
        return _new(Outline, (x.id, x.spec, x.device))
    return frozen(x)


def _never_run() -> None:
    """The kernel of an op that is only a mark on a tape."""


def derived_from(nodes: Sequence[Node], sources: Iterable[int]) -> set[int]:
    """The ids of the results that depend on these values."""
    varying, derived = set(sources), set()
    for node in nodes:
        if not varying.isdisjoint(node.tracked):
            for result in node.results:
                varying.add(result.id)
                derived.add(result.id)
    return derived


def needed_for(nodes: Sequence[Node], targets: Sequence[Value]) -> set[int]:
    """The ids of the targets, and of the values that their gradients can reach."""
    needed = {x.id for x in targets}
    for node in reversed(nodes):
        if not needed.isdisjoint(x.id for x in node.results):
            needed.update(node.tracked)
    return needed


class Log:
    def __init__(self, watches_variables: bool = True) -> None:
        self.watches_variables = watches_variables
        self.nodes: list[Node] = []
        self.tracked: dict[int, bool] = {}  # by value id: whether a node made it
        self.watched: dict[int, tuple[Tensor, list[int]]] = {}  # by id(tensor): its values' ids
        self.watched_views: list[Tensor] = []  # those whose base has not been written since
        self.bypassed: set[int] = set()  # Ops have read the bases of these views in their place.
        self._repeats: dict[int, Repeat] = {}
        self.conversions: list[Conversion] = []
        self.pauses: list[range] = []  # the ids of values made under `stop_recording`

    def watch(self, tensor: Tensor, value: Value) -> None:
        self.tracked.setdefault(value.id, False)
        if tensor._fixed_kind and id(tensor) in self.watched:
            # A variable's gradient is the sum over every value that it had when it was read.
            versions = self.watched[id(tensor)][1]
            if versions[-1] != value.id:
                versions.append(value.id)
        else:
            self.watched[id(tensor)] = tensor, [value.id]

    def watch_variable(self, variable: Tensor, value: Value) -> None:
        """A trainable variable is being read."""
        if self.watches_variables:
            self.watch(variable, value)

    def forbid(self, name: str, inputs: Sequence[Any], results: Sequence[Value], fix: str) -> None:
        """Note a dependence that has no gradient, so that asking for one is an error."""
        live = [
            x for x in inputs if isinstance(x, (Value, Outline, Repeat)) and x.id in self.tracked
        ]
        if live and results:
            op = Op(name, _never_run)
            before, after = ([_without_data(x) for x in values] for values in (live, results))
            self.nodes.append(Node(op, before, after, {"advice": fix}, [x.id for x in live]))
            self.tracked.update({result.id: True for result in results})

    def note(self, op: Op, operands: Operands, results: Sequence[Value], attrs: Attrs) -> None:
        tracked, gradient = self.tracked, op.gradient
        for x, y in zip(operands, results) if op.is_repeated else ():
            if is_bulky(y.spec):
                self._repeats[y.id] = Repeat(y.id, y.spec, y.device, op, frozen(x), attrs)
        ids = [x.id if isinstance(x, Value) and x.id in tracked else 0 for x in operands]
        if not any(ids):
            return
        keeps: Sequence[bool] | None  # the data of the results, then that of each input
        if type(gradient) is tuple:
            keeps = needs(gradient, *map(bool, ids))
            if keeps is None:
                return
        elif type(gradient) is Joint and (not gradient.needs_data or gradient.needs_data(attrs)):
            keeps_results, keeps_inputs = reads(gradient.rule, 2)
            keeps = [keeps_results] + [keeps_inputs] * len(operands)
        else:
            keeps = [False] * (1 + len(operands))
        varies = False
        for x in results:
            if x.spec.dtype is None or x.spec.dtype.kind in "fcO":
                varies = tracked[x.id] = True
        if varies:
            inputs = [
                frozen(x) if keep else _without_data(x) for x, keep in zip(operands, keeps[1:])
            ]
            if self._repeats:
                inputs = [self._repeats.get(x.id, x) if isinstance(x, Value) else x for x in inputs]
            results = list(map(frozen if keeps[0] else _without_data, results))
            self.nodes.append(
                _new(Node, (op, inputs, results, frozen_attrs(attrs), ids, user_site(3)))
            )

    def note_conversion(self, value: Value) -> None:
        if value.id in self.tracked:
            code = next(frame for frame in frames() if not is_library(frame)).f_code
            is_float = value.spec.size == 1 and {"float", "math"} & {*code.co_names} == {"float"}
            self.conversions.append(Conversion(value.id, next(value_ids), user_site(2), is_float))

    def warn_of_conversions(self, targets: Sequence[Value], sources: Sequence[int]) -> None:
        """Warn where a conversion may have cut a gradient, as in `work[:] = u * u`.

        What was converted can only come back as a float or a new tensor that no recorded op made.
        """
        varying = derived_from(self.nodes, sources).union(sources)
        needed = needed_for(self.nodes, targets)
        returns = [x.id for x in targets if x.id not in varying]  # These say when constants came.
        for node in self.nodes:
            if not needed.isdisjoint(x.id for x in node.results):
                for x in [*node.inputs, *find(node.attrs, (float, np.inexact, np.ndarray))]:
                    if isinstance(x, (float, complex, np.inexact, np.ndarray)):
                        returns.append(node.results[0].id)
                    elif hasattr(x, "spec") and x.id not in varying:
                        returns.append(x.id)
        latest, cuttable = max(returns, default=0), varying - {x.id for x in targets}
        cuts = [x for x in self.conversions if x.id in cuttable and x.before < latest]
        cuts = [x for x in cuts if not (x.is_spelled_out and x.id in needed)]
        for site in dict.fromkeys(cut.site for cut in cuts):
            warn_at(UserWarning(_CONVERTED), site)

    def has_missed(self, value: Value, first_id: int) -> bool:
        """Whether a view's value was derived unseen, other than under `stop_recording`."""
        return not self.tracked.get(value.id) and not any(first_id in ids for ids in self.pauses)
