"""Tracing from specs, for a graph that takes any device, kind and shards that fit them.

Whatever would expand differently for different kinds or lengths (`global_*`, a tape's gradient) is
recorded whole, as a *macro*, and expands when the graph is called.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import operator
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from pdev_core.autodiff.log import needed_for
from pdev_core.autodiff.tape import GradientTape
from pdev_core.base.errors import TraceError
from pdev_core.base.sites import warn
from pdev_core.base.trees import Slot, find, flatten, leaves_of, substitute, unflatten
from pdev_core.eager.moves import identity
from pdev_core.eager.placement import bring, choose_device
from pdev_core.eager.recording import read
from pdev_core.eager.steps import Inferred, infer
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.model.attributes import Dimension
from pdev_core.model.devices import Device
from pdev_core.model.groups import Group
from pdev_core.model.op import COLLECTIVE, MACRO, NOTE, WRITES, Attrs, Op, Operands, as_recorded
from pdev_core.model.program import Name, Node, Program, free_names, look_up, names_in
from pdev_core.model.scalars import Scalar
from pdev_core.model.values import Spec, Traced, Value, spec_of
from pdev_core.numpy_api.functions import handled_names
from pdev_core.ops import fallback
from pdev_core.ops.declaring import name_of
from pdev_core.tracing.capture.replay import as_operands, replay
from pdev_core.tracing.capture.trace import Trace
from pdev_core.tracing.shapes.guesses import USUAL_LENGTH, Outline, guesses, outlines, shape_of
from pdev_core.tracing.shapes.trace import ShapeTrace

_SEVERAL_RESULTS = ("nonzero", "unique", "histogram")  # beyond those that ops/ lists


def abstract_spec(group: Group, replicated: bool, outline: Outline, scalar: bool = False) -> Spec:
    shape, dtype = outline
    shapes: Any = None if shape is None else (shape,) * group.size
    return spec_of(group, replicated, dtype, shapes, scalar)


class _UnknownShapes:
    def __iter__(self) -> Any:
        raise TraceError("this needs a tensor's rank, which is not known: give its TensorSpec one")


def _is_open(spec: Spec) -> bool:
    return spec.shapes is None or None in spec.shapes[0]


class AbstractTrace(ShapeTrace):
    is_abstract = True

    def __init__(self, name: str, parent: Trace | None = None) -> None:
        super().__init__(name, parent)
        # Each value whose lengths rest on a guess, and whether each call checks them yet.
        self._guessed: dict[int, bool] = getattr(parent, "_guessed", {})

    def add(
        self, op: Op, device: Device, inputs: Operands, outputs: Sequence[Name], attrs: Attrs
    ) -> Node:
        values = [x for x in inputs if isinstance(x, Value)]
        if find(attrs, Dimension) or any(x.id in self._guessed or _is_open(x.spec) for x in values):
            self._guessed.update({x.id: False for x in outputs})
        return super().add(op, device, inputs, outputs, attrs)

    def resolve(self, value: Traced) -> Any:
        if value.spec.dtype is None:
            raise TraceError("this needs a dtype that cannot be told from the TensorSpecs alone")
        shape = shape_of(value.spec)
        if self.is_open and self._guessed.get(value.id) is False and set(shape or ()) - {None}:
            self._guessed[value.id] = True
            self.add(CHECK_SHAPE, value.device, [value], [], {"shape": shape})
        return value.spec.dtype, value.spec.shapes or _UnknownShapes()

    def _infer(self, op: Op, group: Group, operands: Operands, attrs: Attrs) -> Inferred:
        specs = [x.spec for x in operands if isinstance(x, Value)]
        replicated = all(s.replicated for s in specs) if op.replicated is None else op.replicated
        if op.role in WRITES:
            return [spec_of(group, replicated, specs[0].dtype, specs[0].shapes)], 0.0
        is_open = any(map(_is_open, specs))
        if not (is_open or find(attrs, Dimension) or op.role == COLLECTIVE):
            found, seconds = infer(op, group, operands, attrs)
            if found[0].shapes is not None:
                return found, seconds
        guessed = outlines(self, op, group, operands, attrs)
        return [abstract_spec(group, replicated, outline, op.scalar) for outline in guessed], 0.0

    # Macros

    def add_reduction(self, op: Op, tensor: Tensor, plain: Any, options: Attrs) -> Tensor:
        """A reduction over all devices' shards, which has the shape of the `plain` one."""
        value, count = read(tensor), len(self.nodes)
        like = self.new_value(value.device, value.spec)
        if value.spec.shapes is not None and () in value.spec.shapes:
            like.spec = abstract_spec(value.spec.group, True, ((1,), value.spec.dtype))
        spec = plain(wrap(like), **options)._value.spec
        del self.nodes[count:]
        spec = spec_of(spec.group, True, spec.dtype, spec.shapes, spec.scalar)
        return self.add_node(op, value.device, [value], [spec], options)[0]

    def add_function(self, function: Any, args: Any, kwargs: Attrs) -> Any:
        """A NumPy function whose recipe needs lengths. None if that is not what it lacks."""
        inputs, name = find((list(args), kwargs), (Tensor, Scalar)), name_of(function)
        slots = map(Slot, itertools.count())
        arguments = substitute((list(args), kwargs), (Tensor, Scalar), lambda _: next(slots))
        attrs = self._frozen({"name": name, "arguments": arguments})
        device = choose_device(inputs)
        operands = [bring(x, device) for x in inputs]
        examples = [x.value if type(x) is Scalar else x for x in operands]
        if numpy_function(name) is not function or (made := _tried(examples, attrs)) is None:
            return None
        leaves, skeleton = made
        trial = Op(name, _leaves_of_call, results=lambda _: len(leaves))
        group = device._group
        replicated = all(x.spec.replicated for x in operands if isinstance(x, Value))
        found = outlines(self, trial, group, examples, attrs)
        specs = [abstract_spec(group, replicated, outline, True) for outline in found]
        return unflatten(skeleton, self.add_node(NUMPY, device, operands, specs, attrs))

    def add_gradient(
        self, recorded: Any, targets: list[Value], weights: list[Any], versions: list[list[int]]
    ) -> list[Value | None]:
        """`recorded` are a tape's nodes. The macro runs them again, under a tape of its own."""
        made = {x.id for node in recorded for x in node.results}
        nodes = [node for node in self.nodes if not made.isdisjoint(x.id for x in node.outputs)]
        needed = needed_for(recorded, targets)
        names = {
            x.id: x for n in nodes if n.op.role != NOTE for x in n.inputs if isinstance(x, Value)
        }
        names.update({x.id: x for x in targets})
        sources = [names[id] for some in versions for id in some if id in needed]
        if not sources:
            return [None] * len(versions)
        # Where an op read a source before the tape watched it, it gets an input that is no source.
        taped = {(x.id, id) for node in recorded for x in node.results for id in node.tracked}
        unwatched = {x.id: self.new_value(x.device, x.spec) for x in sources}
        for place, node in enumerate(nodes):
            early = [x.id for x in names_in(node.inputs) if (node.outputs[0].id, x.id) not in taped]
            renamed = {id: unwatched[id] for id in early if id in unwatched}
            nodes[place] = dataclasses.replace(node, inputs=look_up(renamed, node.inputs))
        outputs = [*targets, *sources]
        program = Program(free_names(nodes, outputs), nodes, outputs)
        inputs = look_up({unwatched[x.id].id: x for x in sources}, program.inputs)
        inputs, specs = inputs + as_operands(weights), [x.spec for x in sources]
        found = iter(
            self.add_node(GRADIENT, sources[0].device, inputs, specs, {"programs": [program]})
        )
        terms = [[next(found) for id in some if id in needed] for some in versions]
        return [read(sum(some[1:], some[0])) if some else None for some in terms]


def numpy_function(name: str) -> Any:
    """The function with this name below `numpy`, if it is one of those that only compute."""
    if name in handled_names() or name in _SEVERAL_RESULTS or fallback.ops_named(name):
        with contextlib.suppress(AttributeError):
            return operator.attrgetter(name)(np)
    return None


def _call_by_name(*inputs: Any, name: str, arguments: Any) -> Any:
    args, kwargs = substitute(arguments, Slot, lambda slot: inputs[slot.index])
    return numpy_function(name)(*args, **kwargs)


def _leaves_of_call(*inputs: Any, **attrs: Any) -> list[Any]:
    return leaves_of(_call_by_name(*inputs, **attrs))


def _tried(operands: Operands, attrs: Attrs) -> Any:
    """A function's leaves and skeleton for some lengths, if it gives arrays of its own."""
    specs = [x.spec for x in operands if isinstance(x, Value)]
    for shapes, _ in guesses(list(map(shape_of, specs)), 0, [USUAL_LENGTH]):
        arrays = [np.ones(shape, spec.dtype) for shape, spec in zip(shapes, specs)]
        rest = iter(arrays)
        inputs = [next(rest) if isinstance(x, Value) else x for x in operands]
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            leaves, skeleton = flatten(_call_by_name(*inputs, **attrs))
            is_view = any(np.may_share_memory(a, b) for a in arrays for b in leaves)
            return (leaves, skeleton) if leaves and not is_view else None
    return None


def _gradient(device: Device, *operands: Any, programs: Sequence[Program]) -> list[Tensor]:
    (program,) = programs
    count = len(program.inputs)
    inputs = [identity(x) if isinstance(x, Tensor) else x for x in operands[:count]]
    weights = list(operands[count:])
    with GradientTape._watching_only([x for x in inputs if isinstance(x, Tensor)]) as tape:
        outputs = list(map(wrap, replay(program, as_operands(inputs), device)))
    found: list[Tensor] = tape.gradient(
        outputs[: len(weights)], outputs[len(weights) :], weights, "zero"
    )
    return found


def _check_shape(_: Device, x: Tensor, *, shape: tuple[int | None, ...]) -> list[Tensor]:
    for given in x.shapes:
        pairs = zip(shape, given)
        if len(given) != len(shape) or any(None not in (m, n) and m != n for m, n in pairs):
            warn(
                f"this graph was traced from specs, and its code was told that a tensor would have "
                f"shape {shape}, but in this call it has {given}. What it worked out from that "
                "shape is wrong. Trace it with the real lengths, or with tensors."
            )
            break
    return []


CHECK_SHAPE = Op("check_shape", _check_shape, role=MACRO, results=as_recorded, is_check=True)
NUMPY = Op(
    "numpy",
    lambda _, *inputs, **attrs: _leaves_of_call(*inputs, **attrs),
    role=MACRO,
    results=as_recorded,
)
GRADIENT = Op("gradient", _gradient, role=MACRO, results=as_recorded)
