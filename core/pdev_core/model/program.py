"""A program is a list of ops on values that never change. A write gives a new value."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from pdev_core.base.errstate import ErrorModes
from pdev_core.base.sites import Site
from pdev_core.base.trees import find
from pdev_core.model.attributes import Dimension
from pdev_core.model.devices import Device
from pdev_core.model.op import NOTE, SCALAR, Attrs, Op, Operands
from pdev_core.model.scalars import Scalar, check_guard
from pdev_core.model.values import Traced, Value, ids, spec_of

MACROS: dict[str, Op] = {}  # Other packages enter their macro ops here, by name.

Name = Value | Scalar  # A node makes these. A value that is not traced is a constant.


@dataclass(eq=False)
class Node:
    op: Op
    device: Device
    inputs: list[Any]  # names, and constant scalars
    outputs: list[Any]
    attrs: Attrs
    site: Site
    modes: ErrorModes | None = None
    seconds: float = 0.0
    alone: Any = None  # how to run it by itself, once that has been needed
    assumed: bool = False  # whether its results' shapes were found by trial, and must be checked


@dataclass(eq=False)
class Program:
    inputs: list[Any]
    nodes: list[Node]
    outputs: list[Any]


def name_like(x: Value, dtype: Any, shapes: Any, replicated: bool = False) -> Traced:
    """A name for a result that a pass adds, on the device of `x`."""
    name = object.__new__(Traced)
    name.id, name.device = next(ids), x.device
    name.spec = spec_of(x.spec.group, replicated, dtype, shapes)
    return name


def names_in(operands: Iterable[Any]) -> list[Any]:
    return [x for x in operands if isinstance(x, Name)]


def free_names(nodes: Sequence[Node], outputs: Sequence[Any]) -> list[Any]:
    """What these nodes and outputs use and do not make, in order of first use."""
    made = {x.id for node in nodes if node.op.role != NOTE for x in node.outputs}
    used = [x for node in nodes for x in names_in(node.inputs)]
    used += [one.value for node in nodes if node.attrs for one in find(node.attrs, Dimension)]
    used += names_in(outputs)
    return list({x.id: x for x in used if x.id not in made}.values())


def differentiable_inputs(node: Node) -> list[Value]:
    """Those that a gradient may pass to, or would if the op had one."""
    rules: Any = node.op.gradient if type(node.op.gradient) is tuple else [True] * len(node.inputs)
    values = [x for x, rule in zip(node.inputs, rules) if rule and isinstance(x, Value)]
    return [x for x in values if x.spec.dtype is None or x.spec.dtype.kind in "fc"]


def subprograms(node: Node) -> Sequence[Program]:
    programs: Sequence[Program] = node.attrs.get("programs", ())
    return programs


def all_nodes(nodes: Iterable[Node]) -> Iterable[Node]:
    for node in nodes:
        yield node
        for program in subprograms(node):
            yield from all_nodes(program.nodes)


GUARD = Op("guard", check_guard, role=SCALAR, is_check=True)


@functools.cache
def scalar_op(function: Callable[..., Any]) -> Op:
    """It runs even if its result is unused, since the user's code may catch what it raises."""
    return Op(function.__name__, function, role=SCALAR, is_check=True)


def calculate(function: Callable[..., Any], operands: Operands) -> Any:
    """Arithmetic on numbers, of which some may stand for an open trace's."""
    for x in operands:
        if type(x) is Scalar:
            if not x.trace.is_open:
                raise x.trace.no_data_error()
            return x.trace.add_scalar(function, operands)
    return function(*operands)


Names = dict[int, Any]


def look_up(names: Names, operands: Operands) -> list[Any]:
    return [names.get(x.id, x) if isinstance(x, Name) else x for x in operands]
