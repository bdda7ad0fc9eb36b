"""A trace in progress: ops append nodes to it, in place of running.

A tensor from outside is never changed. The trace gives it a *stand-in*, a tensor of its own that
takes the reads and writes, and each call then reads the real tensor and writes it back.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import numpy as np

from pdev_core.base import filters
from pdev_core.base.arrays import DType, Shape
from pdev_core.base.errors import TraceError
from pdev_core.base.errstate import error_modes
from pdev_core.base.sites import user_site
from pdev_core.base.trees import find
from pdev_core.eager.dispatch import execute
from pdev_core.eager.placement import apply
from pdev_core.eager.recording import Tape, active_logs, active_trace, read, recorded_by, recording
from pdev_core.eager.steps import Inferred, infer
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.eager.transfer.download import known_spec
from pdev_core.model.attributes import frozen_attrs
from pdev_core.model.devices import HOST, Device
from pdev_core.model.groups import Group
from pdev_core.model.op import NOTE, OPEN, TRANSFER, Attrs, Op, Operands
from pdev_core.model.program import GUARD, Name, Node, calculate, differentiable_inputs, scalar_op
from pdev_core.model.scalars import Scalar, pinned
from pdev_core.model.values import Spec, Traced, Value, ids
from pdev_core.ops.ufuncs import UFUNC_OPS


class VariableCreated(BaseException):
    """Ends a first trace, so that the call can run eagerly and make its variables."""


class Restart(BaseException):
    """Ends a trace that was wrong about its inputs, before the user's code can tell.

    The next one takes the inputs at the places `aliased` to share memory.
    """

    def __init__(self, aliased: Collection[int] = ()) -> None:
        self.aliased = set(aliased)


class Capture(NamedTuple):
    tensor: Tensor
    stand_in: Tensor
    initial: Value

    @property
    def final(self) -> Value:
        return stored_value(self.stand_in)

    @property
    def is_written(self) -> bool:
        return self.final is not self.initial


def stored_value(tensor: Any) -> Value:
    """A tensor's value, without telling any tape or trace that it was read."""
    value: Value = tensor._current if tensor._fixed_kind else tensor._value
    return value


class Trace(ABC):
    is_abstract = False

    def __init__(self, name: str, parent: Trace | None = None) -> None:
        self.name, self.parent = name, parent
        self.first_id = next(ids)  # Values with a later id were made inside.
        self._filters: int = filters.current() if parent is None else parent._filters
        self.is_open = True
        self.may_run_eagerly = False
        self.outer_logs: tuple[Tape, ...] = ()  # They belong to the tapes around a branch.
        self.conditions: list[Callable[[Any], bool]] = []  # A later call's inputs must meet them.
        self.on_gradient: Callable[[Sequence[Tensor]], None] | None = None  # It gets the sources.
        # It gives what a branch sees of an outer value.
        self.on_capture: Callable[[Value], Value] = lambda x: x
        self.nodes: list[Node] = []
        self.makers: dict[int, Node] = {}
        # These have the ids of tensors as keys. The arguments are those that the caller passed.
        self.captures: dict[int, Capture] = {}
        self.arguments: dict[int, Capture] = {}
        self.steps: dict[tuple[object, ...], Inferred] = {} if parent is None else parent.steps

    @contextmanager
    def recording(self) -> Iterator[None]:
        try:
            with recorded_by((), self):
                yield
        finally:
            self.is_open = False

    def release(self) -> None:
        """Traced values point here. Without this, only the cycle collector would free a program."""
        self.nodes, self.makers, self.captures, self.arguments, self.steps = [], {}, {}, {}, {}
        self.outer_logs, self.conditions, self.on_gradient = (), [], None

    def inner(self, name: str) -> Trace:
        trace = type(self)(name, self)
        trace.outer_logs = active_logs()
        return trace

    def sees(self, other: object) -> bool:
        return other is self or (self.parent is not None and self.parent.sees(other))

    @property
    def root(self) -> Trace:
        return self if self.parent is None else self.parent.root

    # Names

    def new_value(self, device: Device, spec: Spec) -> Traced:
        value = Traced()
        value.id, value.spec, value.device, value.trace = next(ids), spec, device, self
        return value

    def new_scalar(self, example: Any, is_argument: bool = True) -> Scalar:
        scalar = Scalar()
        scalar.id, scalar.value, scalar.trace = next(ids), example, self
        scalar.is_argument = is_argument
        return scalar

    def placeholder(self, tensor: Tensor) -> Traced:
        with recorded_by((), None):
            value = tensor._value
            value.device._check_open()
            return self.new_value(value.device, known_spec(value))

    def stand_in(self, tensor: Tensor) -> Tensor:
        """The tensor that holds this one's value in the trace: itself, if it was made there."""
        if id(tensor) in self.captures:
            return self.captures[id(tensor)].stand_in
        value = stored_value(tensor)
        if value.id > self.first_id:
            return tensor
        self.check_visible(value)
        if self.parent is not None:
            outer = self.parent.stand_in(tensor)
            if id(outer) not in self.captures:
                value = self.on_capture(stored_value(outer))
                self.captures[id(outer)] = Capture(tensor, wrap(value), value)
            return self.captures[id(outer)].stand_in
        capture = self.arguments.get(id(tensor))
        if capture is None:
            value = self.placeholder(tensor)
            capture = Capture(tensor, wrap(value), value)
        self.captures[id(tensor)] = capture
        return capture.stand_in

    def twins(self, tensor: Tensor) -> list[Tensor]:
        """The tensors that a write to this one changes, with the stand-in first."""
        stand_in = self.stand_in(tensor)
        same = [c.tensor for c in self.arguments.values() if c.stand_in is stand_in]
        return [stand_in, tensor, *same]

    def check_visible(self, x: Any) -> None:
        if type(x) in (Traced, Scalar) and not self.sees(x.trace):
            raise x.trace.no_data_error()

    def no_data_error(self) -> TraceError:
        if not self.is_open:
            return TraceError(
                f"this value was made while {self.name} was traced, and does not exist outside it. "
                "Return it from there (by itself, or in a tuple, list, dict or dataclass), or "
                "assign it to a variable. State that lasts between calls must be a pdev.Variable, "
                "or be made outside."
            )
        return TraceError(
            f"a tensor has no value while {self.name} is traced, so Python cannot branch on it or "
            "read it, nor can it be a shape or a slice's bound. Use pdev.cond, pdev.while_loop or "
            "np.where; for `and`, `or` and `not`, &, | and ~; for x[i : i + n], "
            "x[i + np.arange(n)]; or return it and read it outside. Nor can it be written into a "
            "NumPy array: make that with pdev.zeros, or write `a = a + t` for `a += t`."
        )

    # Nodes

    def add(
        self, op: Op, device: Device, inputs: Operands, outputs: Sequence[Name], attrs: Attrs
    ) -> Node:
        if not self.is_open:
            raise self.no_data_error()
        for x in inputs:
            self.check_visible(x)
        modes = error_modes()
        # The warnings filters around this call are not those around the later ones.
        site = user_site(2)
        site = *site[:3], filters.added(site[3], self._filters)
        node = Node(op, device, list(inputs), list(outputs), attrs, site, modes)
        self.nodes.append(node)
        if op.role != NOTE:
            self.makers.update({x.id: node for x in outputs})
        return node

    def infer(self, op: Op, group: Group, operands: Operands, attrs: Attrs) -> Inferred:
        examples = [x.value if type(x) is Scalar else x for x in operands]
        kinds = [x.spec if isinstance(x, Value) else type(x) for x in examples]
        key = (op, group, op.pickle_attrs(attrs) if attrs else None, *kinds)
        if key not in self.steps:
            self.steps[key] = self._infer(op, group, examples, attrs)
        return self.steps[key]

    def _infer(self, op: Op, group: Group, operands: Operands, attrs: Attrs) -> Inferred:
        return infer(op, group, operands, attrs)

    def add_op(
        self, op: Op, device: Device, operands: Operands, attrs: Attrs
    ) -> tuple[list[Any], dict[str, Any], Any]:
        """Returns the operands and attributes as recorded, and the result or results."""
        operands, attrs = list(operands), self._frozen(attrs)
        if op.role in (TRANSFER, OPEN):
            add = self._add_transfer if op.role == TRANSFER else self._add_open
            return operands, attrs, add(op, device, operands, attrs)
        specs, seconds = self.infer(op, device._group, operands, attrs)
        results = [self.new_value(device, spec) for spec in specs]
        self.add(op, device, operands, results, attrs).seconds = seconds
        return operands, attrs, results if op.results else results[0]

    def _frozen(self, attrs: Attrs) -> dict[str, Any]:
        """Attributes as a node keeps them, which no later write or call can change."""
        if not self.is_abstract and "shape" in attrs:
            shapes = getattr(attrs["shape"], "values", [attrs["shape"]])
            if any(type(shape) is tuple and None in shape for shape in shapes):
                raise depends_on_data("a shape that this needs")
        frozen: dict[str, Any] = attrs and pinned(frozen_attrs(attrs))
        return frozen

    def _add_transfer(self, op: Op, device: Device, values: Operands, attrs: Attrs) -> Value:
        if self.parent is not None and not any(getattr(x, "trace", 0) is self for x in values):
            with recorded_by(self.outer_logs, self.parent):  # A branch keeps to one device.
                for capture in self.captures.values():
                    read(capture.tensor)
                return cast(Value, execute(op, device, values, attrs))
        assert op.rule is not None
        result = self.new_value(device, op.rule(device, *[x.spec for x in values], **attrs))
        self.add(op, device, values, [result], attrs)
        return result

    def add_node(
        self, op: Op, device: Device, inputs: Operands, specs: Sequence[Spec], attrs: Attrs
    ) -> list[Tensor]:
        """Add an op that only programs have, whose results' specs the caller has worked out."""
        results = [self.new_value(device, spec) for spec in specs]
        self.add(op, device, inputs, results, attrs)
        for log in active_logs():
            log.note(op, inputs, results, attrs)
        return list(map(wrap, results))

    @abstractmethod
    def _add_open(self, op: Op, device: Device, values: Operands, attrs: Attrs) -> Any:
        """Add an op whose results' structure is known only once it has run. Returns that tree."""

    def note_gradient(self, op: Op, inputs: Operands, results: Sequence[Value]) -> None:
        self.add(Op(op.name, op.kernel, gradient=op.gradient, role=NOTE), HOST, inputs, results, {})

    def _nodes_since(self, first_id: int) -> Iterator[Node]:
        """The latest first. A branch's transfers are in its parent."""
        nodes = (node for node in reversed(self.nodes) if node.outputs)
        yield from itertools.takewhile(lambda node: node.outputs[0].id > first_id, nodes)
        yield from self.parent._nodes_since(first_id) if self.parent else ()

    def forbid_captures(
        self, name: str, since: int, inputs: Operands, made: Operands, results: Operands, fix: str
    ) -> None:
        """As `Log.forbid`, for what else the nodes `since` an id have made these values of."""
        needed = {x.id: x for x in made}
        for node in self._nodes_since(since):
            is_needed = [needed.pop(x.id, None) for x in node.outputs]
            needed |= {x.id: x for x in differentiable_inputs(node)} if any(is_needed) else {}
        if captured := [x for id, x in needed.items() if all(id != own.id for own in inputs)]:
            self.add(Op(name, bool, role=NOTE), HOST, captured, results, {"advice": fix})

    def add_scalar(self, function: Callable[..., Any], operands: Operands) -> Any:
        root, active = self.root, recording.get()
        if not root.is_open and active is not None and active.renamed:
            return calculate(function, list(map(active.meaning, operands)))
        try:
            example = function(*[x.value if type(x) is Scalar else x for x in operands])
        except Exception:
            pinned(operands)  # The user's code may catch this, and go another way.
            raise
        result = root.new_scalar(example, all(x.is_argument for x in find(operands, Scalar)))
        root.add(scalar_op(function), HOST, operands, [result], {})
        return result

    def pin(self, scalar: Scalar) -> Any:
        """A scalar's value. The trace then serves only the calls in which it has that value."""
        active = recording.get()
        if not self.is_open and active is not None and active.meaning(scalar) is not scalar:
            return pinned(active.meaning(scalar))
        self.add(GUARD, HOST, [scalar, scalar.value], [], {})
        return scalar.value

    def apply_ufunc(self, ufunc: np.ufunc, inputs: Sequence[Any]) -> Any:
        return apply(UFUNC_OPS[ufunc], *inputs)

    # Questions that eager code asks the devices

    @abstractmethod
    def resolve(self, value: Traced) -> tuple[DType, tuple[Shape, ...]]:
        """A value's dtype and shapes, with None for a length that depends on data."""

    @abstractmethod
    def evaluate(self, value: Traced) -> Value:
        """A value that only floats and constants lead to, worked out now. It pins the floats."""

    @abstractmethod
    def shares_memory(self, view: Value) -> bool:
        """Whether a result is a view of its op's first input."""

    def maker_of(self, value: Value) -> Node | None:
        found = self.makers.get(value.id)
        return found if found or self.parent is None else self.parent.maker_of(value)

    def nodes_behind(self, value: Value, follows: Callable[[Any], bool]) -> list[Node]:
        """The nodes that lead to a value, in order, through the inputs that `follows` picks."""
        found: dict[int, Node] = {}
        pending = [value]
        while pending:
            node = self.maker_of(pending.pop())
            if node is None:
                raise self.no_data_error()
            if node.outputs[0].id not in found:
                found[node.outputs[0].id] = node
                pending += filter(follows, node.inputs)
        return [found[id] for id in sorted(found)]

    def creating_variable(self) -> None:
        if self.root.may_run_eagerly:
            raise VariableCreated
        raise TraceError(
            f"{self.root.name} creates a variable (or a generator), which a traced function may do "
            "only in its first call. Create it outside, or keep the one from the first call."
        )


def depends_on_data(what: str) -> TraceError:
    return TraceError(
        f"{what} depends on data, so it is not known while tracing. Keep shapes fixed (np.where "
        "in place of a mask), or do this outside the traced function."
    )


def current_trace() -> Trace:
    trace = active_trace()
    assert isinstance(trace, Trace)
    return trace
