"""A function's result with the tensors taken out, for each call to fill."""

from __future__ import annotations

import collections
import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pdev_core.base.trees import Slot, containers, find
from pdev_core.eager.aliasing.views import View, derive, lineage, root_of
from pdev_core.eager.moves import identity
from pdev_core.eager.recording import read
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.model.attributes import Dimension
from pdev_core.model.op import Attrs, Op, Operands
from pdev_core.model.scalars import Scalar, pinned
from pdev_core.model.values import Value
from pdev_core.tracing.capture.trace import Capture, Trace

# A template is made of a `Slot` for each of the program's outputs, constants, and these two.


class Given(NamedTuple):
    """One of the inputs itself."""

    place: int


class ViewOf(NamedTuple):
    """A live view of an input, or of an output."""

    base: Any
    op: Op
    attrs: Attrs
    operands: Operands


def map_result(fn: Callable[[Any], Any], x: Any) -> Any:
    return containers.map(fn, x, leaf=(Given, ViewOf))


def _filled(made: Sequence[Any], inputs: Sequence[Any], part: Any) -> Any:
    """As a closure it would be in a cycle, which would keep the results until a collection."""
    if type(part) is Slot:
        return made[part.index]
    if type(part) is Given:
        return inputs[part.place]
    if type(part) is ViewOf:
        operands = [_filled(made, inputs, x) for x in (part.base, *part.operands)]
        return derive(part.op, *operands, **part.attrs)
    return copy.copy(part) if isinstance(part, (np.ndarray, set, bytearray)) else part


def as_new_tensors(outputs: Sequence[Any], since: int) -> list[Any]:
    """Tensors for the outputs of a run that began at the id `since`, with any scalars as they are.

    A program may give a constant, an input, or one value twice. A tape knows a value by its id, and
    would mix up their gradients, so each of those gets a new one.
    """
    made, seen = [], set()
    for x in outputs:
        if isinstance(x, Value):
            is_new = x.id > since and x.id not in seen
            seen.add(x.id)
            x = wrap(x) if is_new else identity(wrap(x))
        made.append(x)
    return made


def build_result(template: Any, made: Sequence[Any], inputs: Sequence[Any]) -> Any:
    if type(template) is Slot:
        return made[template.index]
    return map_result(functools.partial(_filled, made, inputs), template)


def make_template(trace: Trace, result: Any, given: Sequence[Any]) -> tuple[Any, list[Any]]:
    """The template, and the names that its slots stand for."""
    outputs: list[Any] = []
    parts: dict[int, Any] = {}  # by the tensor's identity
    for place, x in reversed(list(enumerate(given))):
        if type(x) is Capture:
            parts[id(x.stand_in)] = Given(place)
    returned = {id(x): x for x in containers.leaves(result)}
    sharers = collections.Counter(id(root_of(x)) for x in returned.values())

    def stays_a_view(x: View) -> bool:
        """Whether the caller could tell it from a copy."""
        root = id(root_of(x))
        is_shared = sharers[root] > 1 or root in parts or root in trace.captures
        is_read_only = any(view._derivation.op.shares == "read-only" for view in lineage(x))
        return (is_shared or is_read_only) and not find(x._derivation.attrs, Dimension)

    def slot_for(name: Any) -> Slot:
        trace.check_visible(name)
        outputs.append(name)
        return Slot(len(outputs) - 1)

    def new_part(x: Any) -> Any:
        if type(x) is Scalar:
            return slot_for(x)
        value = read(x)
        if id(x) in trace.captures:
            stand_in = trace.captures[id(x)].stand_in
            others = [key for key in trace.captures if key not in trace.arguments]
            return parts.get(id(stand_in)) or Given(len(given) + others.index(id(x)))
        if lineage(x) and stays_a_view(x):
            op, operands, attrs = x._derivation
            operands = [slot_for(one) if isinstance(one, Value) else one for one in operands]
            return ViewOf(part_for(x._parent), op, pinned(attrs), pinned(operands))
        return slot_for(value)

    def part_for(x: Any) -> Any:
        if id(x) not in parts and isinstance(x, (Tensor, Scalar)):
            parts[id(x)] = new_part(x)
        return parts.get(id(x), x)

    return map_result(part_for, result), outputs
