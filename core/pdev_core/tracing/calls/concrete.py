"""A function as traced for one signature."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from pdev_core.base.trees import leaves_of
from pdev_core.compiler.stages import Executable
from pdev_core.eager.aliasing.views import View, root_of
from pdev_core.eager.aliasing.writes import overwrite
from pdev_core.eager.global_array import ON_DEVICES, GlobalArray
from pdev_core.eager.recording import recorded_by, recording
from pdev_core.eager.tensor import Tensor
from pdev_core.eager.variable import Variable
from pdev_core.model.program import Names, Program
from pdev_core.model.scalars import Scalar
from pdev_core.model.values import Value, ids
from pdev_core.tracing.calls.overlap import aliased_places, shows_same_memory
from pdev_core.tracing.capture.replay import as_operands, replay
from pdev_core.tracing.capture.templates import as_new_tensors, build_result, make_template
from pdev_core.tracing.capture.trace import Capture, Restart, Trace
from pdev_core.tracing.python_state.surroundings import Guard
from pdev_core.tracing.shapes.guesses import shape_of


def tensor_like(tensor: Tensor, value: Value) -> Tensor:
    """A variable if `tensor` is one, and else a plain tensor, that holds `value`."""
    like: Tensor = object.__new__(Variable if tensor._fixed_kind else Tensor)
    like._value, like._views = value, None
    if isinstance(tensor, Variable) and isinstance(like, Variable):
        like.trainable = tensor.trainable
    return like


def stand_in_for(trace: Trace, tensor: Tensor) -> Capture:
    value = trace.placeholder(tensor)
    return Capture(tensor, tensor_like(tensor, value), value)


def _outline(x: Tensor | GlobalArray) -> tuple[Any, Any]:
    spec = x._value.spec
    return x.shape if isinstance(x, GlobalArray) else shape_of(spec), spec.dtype


def _is_at(place: int, tensor: Tensor, inputs: Sequence[Any]) -> bool:
    return inputs[place] is tensor


def _captures(trace: Trace) -> list[Capture]:
    return [capture for key, capture in trace.captures.items() if key not in trace.arguments]


class Concrete:
    """Its inputs are those of the call, then the tensors that it captured."""

    def __init__(
        self, trace: Trace, given: Sequence[Any], call: Callable[[], Any], aliased: set[int]
    ) -> None:
        """`given` has a `Capture` or a `Scalar` for each of the call's inputs. `call` uses them,
        but at the `aliased` places the tensors themselves."""
        self.written: list[int] = []
        self.differentiated: set[int] = set()
        self.aliased = aliased
        trace.on_gradient = functools.partial(self._note_gradient, trace, given)
        with trace.recording():
            result = call()
            with recorded_by((), trace):
                self.template, outputs = make_template(trace, result, given)
            self.result_outlines = [
                _outline(x) for x in leaves_of(result) if isinstance(x, ON_DEVICES)
            ]
        captures = _captures(trace)
        inputs = [*given, *captures]
        finals = {
            place: x.final
            for place, x in enumerate(inputs)
            if type(x) is Capture and x.is_written
            if not any(x is earlier for earlier in given[:place])
        }
        self.written = list(finals)
        self._check_overlap(trace, given)
        self.captured = [capture.tensor for capture in captures]
        names = [x if type(x) is Scalar else x.initial for x in inputs]
        self.program = Program(names, trace.nodes, [*outputs, *finals.values()])
        self._specs = [(c.tensor, c.initial.spec) for c in captures if not c.tensor._fixed_kind]
        self._variables = [(x, x.trainable) for x in self.captured if isinstance(x, Variable)]
        self._devices = list({id(n.device): n.device for n in trace.nodes}.values())
        # An argument that the function also reached by another way must be that tensor each time.
        self._conditions = trace.conditions + [
            functools.partial(_is_at, place, x.tensor)
            for place, x in enumerate(given)
            if type(x) is Capture and id(x.tensor) in trace.captures
        ]
        self._conditions += [shows_same_memory(place, given[place].tensor) for place in aliased]
        self._in_place = [place for place in finals if type(inputs[place].tensor) is not View]
        # The signature says which inputs are views, so this holds for every call.
        self._takes_views = any(type(x) is Capture and type(x.tensor) is View for x in given)
        self._captured_ids = set(map(id, self.captured))
        self.reached = set(trace.captures)  # The ids of those, and of the arguments among them.
        self.keeps: Any = None  # It keeps alive the objects that its signature knows by id.
        self.rebinds = False  # If so, its result comes with the names and items to rebind.
        self.may_keep_state = False
        self.guard = Guard({})
        trace.release()

    @functools.cached_property
    def executable(self) -> Executable:
        return Executable(self.program, self.written, self._in_place)

    def admit(self, inputs: Sequence[Any]) -> Names | None:
        """The start of a run, if this trace serves a call with its signature and these inputs."""
        for tensor, spec in self._specs:
            if tensor._value.spec is not spec:
                return None
        for variable, trainable in self._variables:
            if variable.trainable is not trainable:
                return None
        for condition in self._conditions:
            if not condition(inputs):
                return None
        for device in self._devices:
            if device._closed:
                return None
        may_overlap = self._takes_views or not self._captured_ids.isdisjoint(map(id, inputs))
        if may_overlap and self._newly_aliased(inputs, self.captured):
            return None
        return self.executable.admit(inputs)

    def _newly_aliased(self, inputs: Sequence[Any], captured: Sequence[Tensor]) -> set[int]:
        return aliased_places(inputs, captured, self.written, self.differentiated) - self.aliased

    def _note_gradient(self, trace: Trace, given: Sequence[Any], sources: Sequence[Tensor]) -> None:
        roots = {id(root_of(x)) for x in sources}
        for place, x in enumerate([*given, *_captures(trace)]):
            if type(x) is Capture and not roots.isdisjoint((id(x.tensor), id(x.stand_in))):
                self.differentiated.add(place)
        self._check_overlap(trace, given)

    def _check_overlap(self, trace: Trace, given: Sequence[Any]) -> None:
        inputs = [x.tensor if type(x) is Capture else None for x in given]
        captured = [capture.tensor for capture in _captures(trace)]
        if found := self._newly_aliased(inputs, captured):
            raise Restart(self.aliased | found)

    def run(self, names: Names, inputs: list[Any]) -> Any:
        inputs, since = inputs + self.captured, next(ids)
        if recording.get() is not None:  # A tape has to see each op.
            outputs = as_new_tensors(replay(self.program, as_operands(inputs)), since)
            return finish_call(self.template, self.written, outputs, inputs)
        outputs = self.executable.run(names, inputs)
        if self.template is None:
            return None
        return build_result(self.template, as_new_tensors(outputs, since), inputs)


def finish_call(template: Any, written: Sequence[int], outputs: list[Any], inputs: Any) -> Any:
    """After a replay: do the writes, and build the result."""
    count = len(outputs) - len(written)
    for place, final in zip(written, outputs[count:]):
        overwrite(inputs[place], final)
    return build_result(template, outputs[:count], inputs)
