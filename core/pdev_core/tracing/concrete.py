"""A function as traced for one signature."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pdev_core.op import Op
from pdev_core.placement import read
from pdev_core.recording import recorded_by
from pdev_core.structure import Slot, flatten, rebuild
from pdev_core.tensor import Tensor, wrap
from pdev_core.tracing.program import Program
from pdev_core.tracing.replay import Names, replay
from pdev_core.tracing.scalars import Scalar
from pdev_core.tracing.signature import items_of
from pdev_core.tracing.stages import Executable
from pdev_core.tracing.trace import Capture, Trace, stored_value
from pdev_core.variable import Variable
from pdev_core.views import View, derive, lineage, root_of
from pdev_core.writes import overwrite

# What a result is made of: a `Slot` for each of the program's outputs, and these.


class Given(NamedTuple):
    """One of the inputs itself."""

    place: int


class ViewOf(NamedTuple):
    """A live view of an input, or of another result."""

    base: Any
    op: Op
    attrs: dict[str, Any]


def map_result(fn: Callable[[Any], Any], x: Any) -> Any:
    if type(x) in (Slot, Given, ViewOf):
        return fn(x)
    children = items_of(x)
    if children is None:
        return fn(x)
    return rebuild(x, {key: map_result(fn, child) for key, child in children.items()})


def build_result(template: Any, outputs: Sequence[Any], inputs: Sequence[Any]) -> Any:
    if template is None:
        return None
    made = [wrap(x) if hasattr(x, "spec") else x for x in outputs]
    if type(template) is Slot:
        return made[template.index]

    def fill(part: Any) -> Any:
        if type(part) is ViewOf:
            return derive(part.op, fill(part.base), **part.attrs)
        if type(part) is Given:
            return inputs[part.place]
        return made[part.index] if type(part) is Slot else part

    return map_result(fill, template)


def stand_in_for(trace: Trace, tensor: Tensor) -> Capture:
    value = trace.placeholder(tensor)
    stand_in: Any = object.__new__(Variable if tensor._fixed_kind else Tensor)
    stand_in._value, stand_in._views = value, None
    if isinstance(tensor, Variable):
        stand_in.trainable = tensor.trainable
    return Capture(tensor, stand_in, value)


class Concrete:
    """Its inputs are those of the call, then the tensors that it captured."""

    def __init__(self, trace: Trace, given: Sequence[Any], call: Callable[[], Any]) -> None:
        """`given` has a `Capture` or a `Scalar` for each of the call's inputs; `call` uses them."""
        outputs: list[Any] = []
        with trace.recording():
            result = call()
            self.template = _template(trace, result, given, outputs)
            self.result_specs = [x._value.spec for x in flatten(result)[0] if isinstance(x, Tensor)]
            captures = [c for key, c in trace.captures.items() if key not in trace.arguments]
            inputs = [*given, *captures]
            finals = {
                place: stored_value(x.stand_in)
                for place, x in enumerate(inputs)
                if type(x) is Capture and not any(x is earlier for earlier in given[:place])
                if stored_value(x.stand_in) is not x.initial
            }
        self.written = list(finals)
        self.captured = [capture.tensor for capture in captures]
        names = [x if type(x) is Scalar else x.initial for x in inputs]
        self.program = Program(names, trace.nodes, [*outputs, *finals.values()])
        self._specs = [(c.tensor, c.initial.spec) for c in captures if not c.tensor._fixed_kind]
        self._devices = list({id(n.device): n.device for n in trace.nodes}.values())
        # An argument that the function also reached by another way must be that tensor each time.
        self._fixed = [
            (place, x.tensor)
            for place, x in enumerate(given)
            if type(x) is Capture and id(x.tensor) in trace.captures
        ]
        self._in_place = [place for place in finals if type(inputs[place].tensor) is not View]
        self._captured_roots = {id(tensor) for tensor in self.captured}
        self.keeps: Any = None  # whatever its signature knows by id
        trace.release()

    @functools.cached_property
    def executable(self) -> Executable:
        return Executable(self.program, self.written, self._in_place)

    def admit(self, inputs: Sequence[Any]) -> Names | None:
        """The start of a run, if this trace serves a call with its signature and these inputs."""
        for tensor, spec in self._specs:
            if tensor._value.spec is not spec:
                return None
        for place, tensor in self._fixed:
            if inputs[place] is not tensor:
                return None
        for device in self._devices:
            if device._closed:
                return None
        return self.executable.admit(inputs)

    def is_tangled(self, inputs: Sequence[Any]) -> bool:
        """Whether inputs share memory in a way that matters, and that the trace has not seen."""
        if not self._captured_roots.isdisjoint(map(id, inputs)):
            return True
        if View not in map(type, inputs):
            return False
        everything = [*inputs, *self.captured]
        roots = {id(x): root_of(x) for x in everything if isinstance(x, Tensor)}
        touchy = {id(roots[id(everything[place])]) for place in self.written}
        touchy.update(id(x) for x in everything if isinstance(x, Variable))
        shared = [id(root) for root in roots.values() if id(root) in touchy]
        return len(shared) > len(set(shared))

    def run(self, names: Names, inputs: list[Any]) -> Any:
        inputs = inputs + self.captured
        outputs = self.executable.run(names, inputs)
        return None if self.template is None else build_result(self.template, outputs, inputs)

    def replay(self, inputs: list[Any]) -> Any:
        inputs = inputs + self.captured
        outputs = replay(self.program, [read(x) if isinstance(x, Tensor) else x for x in inputs])
        return finish_call(self.template, self.written, outputs, inputs)


def finish_call(template: Any, written: Sequence[int], outputs: list[Any], inputs: Any) -> Any:
    """After a replay: do the writes, and build the result."""
    count = len(outputs) - len(written)
    for place, final in zip(written, outputs[count:]):
        overwrite(inputs[place], wrap(final))
    return build_result(template, outputs[:count], inputs)


def _template(trace: Trace, result: Any, given: Sequence[Any], outputs: list[Any]) -> Any:
    parts: dict[int, Any] = {}
    for place, x in reversed(list(enumerate(given))):
        if type(x) is Capture:
            parts[id(x.stand_in)] = Given(place)
    returned: set[int] = set()
    map_result(lambda x: returned.add(id(x)), result)

    def part_for(x: Any) -> Any:
        if id(x) not in parts and isinstance(x, (Tensor, Scalar)):
            parts[id(x)] = new_part(x)
        return parts.get(id(x), x)

    def new_part(x: Any) -> Any:
        value = x if type(x) is Scalar else read(x)
        if id(x) in trace.captures:
            stand_in = trace.captures[id(x)].stand_in
            others = [key for key in trace.captures if key not in trace.arguments]
            return parts.get(id(stand_in)) or Given(len(given) + others.index(id(x)))
        if type(x) is not Scalar and (views := lineage(x)):
            bases = [id(view._parent) for view in views]
            is_seen = any(key in returned or key in parts or key in trace.captures for key in bases)
            if is_seen and not x._derivation.operands:
                return ViewOf(part_for(x._parent), x._derivation.op, x._derivation.attrs)
        trace.check_visible(value)
        outputs.append(value)
        return Slot(len(outputs) - 1)

    with recorded_by((), trace):
        return map_result(part_for, result)
