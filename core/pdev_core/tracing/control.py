"""`cond` and `while_loop`: branches that the devices take by themselves.

Each callable becomes a program of its own. Whatever it uses from outside becomes an input of the
node, and each outer tensor that it writes becomes one more result.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pdev_core.arrays import PYTHON_NUMBERS, is_array_like
from pdev_core.autodiff.rules import Joint
from pdev_core.autodiff.tape import pullback
from pdev_core.devices import HOST, Device, Scope, scope
from pdev_core.dispatch import execute
from pdev_core.errors import TraceError
from pdev_core.moves import PER_DEVICE, only_on
from pdev_core.op import TRANSFER, define
from pdev_core.ops.creation import asarray, zeros
from pdev_core.placement import apply_where_it_lies, bring, choose_device, read
from pdev_core.plans import running
from pdev_core.recording import active_trace, recorded_by, recording
from pdev_core.runtime.member import COLLECTIVE
from pdev_core.structure import Slot
from pdev_core.tensor import Tensor, wrap
from pdev_core.tracing.function import Function
from pdev_core.tracing.program import (
    CONTROL,
    NOTE,
    Node,
    Program,
    all_nodes,
    free_names,
    subprograms,
)
from pdev_core.tracing.replay import replay
from pdev_core.tracing.scalars import Scalar
from pdev_core.tracing.signature import items_of
from pdev_core.tracing.stages import Executable
from pdev_core.tracing.templates import map_result
from pdev_core.tracing.trace import Trace, stored_value
from pdev_core.tracing.trials import depends_on_data
from pdev_core.values import Spec, Traced, Value, spec_of
from pdev_core.writes import overwrite


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """The leaves and their skeleton. As for a function's arguments, any list is a container."""
    leaves: list[Any] = []

    def take(leaf: Any) -> Slot:
        leaves.append(leaf)
        return Slot(len(leaves) - 1)

    return leaves, map_result(take, tree)


def unflatten(skeleton: Any, leaves: Sequence[Any]) -> Any:
    return map_result(lambda slot: leaves[slot.index], skeleton)


class _Branch:
    """One callable, traced on one device."""

    def __init__(self, name: str, device: Device, call: Callable[[Trace], Any]) -> None:
        self.trace = trace = active_trace().inner(name)
        token = scope.set(scope.get() if device is HOST else Scope(device, None, scope.get()))
        try:
            with trace.recording():
                self.leaves, self.skeleton = flatten(call(trace))
                self.results = [_as_result(x, device) for x in self.leaves]
        finally:
            scope.reset(token)
        changed = {key: (c, stored_value(c.stand_in)) for key, c in trace.captures.items()}
        self.writes = {key: pair for key, pair in changed.items() if pair[1] is not pair[0].initial}
        for capture in trace.captures.values():
            read(capture.tensor)  # so that tapes watch the variables among them

    def devices(self) -> list[Device]:
        used = [node.device for node in self.trace.nodes if node.op.role != NOTE]
        return [*used, *[x.device for x in self.results if isinstance(x, Value)]]

    def check_on(self, device: Device, is_uniform: bool) -> None:
        name = self.trace.name
        if any(n.op.role == TRANSFER for n in self.trace.nodes) or set(self.devices()) - {device}:
            raise TraceError(
                f"{name} must keep to one device, {device}. Move values between devices outside it."
            )
        if is_uniform:
            return
        fix = "Make the predicate one value first, as with pdev.all_reduce(pred, 'any')"
        for node in all_nodes(self.trace.nodes):
            if node.op.role == COLLECTIVE:
                raise TraceError(
                    f"{name} calls {node.op.name} (at {node.site[0]}:{node.site[1]}) under a "
                    f"per-device predicate, so some devices might wait for ever. {fix}, or move "
                    "the collective out."
                )
        if any(capture.initial.spec.replicated for capture, _ in self.writes.values()):
            raise TraceError(
                f"{name} writes to a replicated tensor under a per-device predicate, so its copies "
                f"would differ. {fix}, or write to a per-device tensor."
            )


def _as_result(x: Any, device: Device) -> Any:
    """Python's numbers stay as they are, to take the dtype of their counterpart."""
    if type(x) in PYTHON_NUMBERS:
        return x
    if not (isinstance(x, (Tensor, Scalar)) or is_array_like(x)):
        raise TraceError(f"cond and while_loop carry tensors and numbers, not a {type(x).__name__}")
    tensor = x if isinstance(x, Tensor) else asarray(x, device=device)
    return read(tensor) if device is HOST else bring(tensor, device)


def _number_like(number: Any, other: Any, device: Device) -> Value:
    """A Python number as a value, with the dtype that it would have beside `other`."""
    dtype = other.spec.dtype if isinstance(other, Value) else np.asarray(other).dtype
    return asarray(number, dtype and np.result_type(dtype, number), device=device)._value


def _describe(spec: Spec) -> str:
    shapes = spec.shapes or ("of a shape that depends on data",)
    return f"{spec.dtype} {shapes[0] if len(set(shapes)) == 1 else shapes}"


def _joint_spec(a: Spec, b: Spec, is_uniform: bool, what: str) -> Spec:
    replicated = is_uniform and a.replicated and b.replicated
    if a.shapes is None or b.shapes is None:
        return spec_of(a.group, replicated, size=max(a.size, b.size))
    if (a.dtype, a.shapes) != (b.dtype, b.shapes):
        raise TraceError(
            f"{what} disagree: one has {_describe(a)}, and the other {_describe(b)}. Give them the "
            "same shapes and dtypes, with astype or np.zeros_like."
        )
    return spec_of(a.group, replicated, a.dtype, a.shapes, a.scalar and b.scalar)


def _outline(part: Any) -> str:
    if type(part) is Slot or part is None:
        return "None" if part is None else "one tensor"
    return f"a {type(part).__name__} with the items {list(items_of(part) or ())}"


def _same_structure(a: Any, b: Any, what: str) -> list[int]:
    """For each leaf of the skeleton `a`, the index of the matching one of `b`."""
    ours, theirs = items_of(a) or {}, items_of(b) or {}
    if type(a) is not type(b) or ours.keys() != theirs.keys():
        raise TraceError(
            f"{what} disagree: one has {_outline(a)}, and the other {_outline(b)}. Return the same "
            "structure."
        )
    if type(a) is Slot:
        return [b.index]
    return [i for key, part in ours.items() for i in _same_structure(part, theirs[key], what)]


def _check_callable(**functions: Any) -> None:
    for name, fn in functions.items():
        if not callable(fn):
            raise TypeError(
                f"{name} must be a function, such as a lambda, not a {type(fn).__name__}. To "
                "choose between tensors that exist, use np.where."
            )


def _predicate(x: Any, device: Device, what: str) -> Value:
    value = _as_result(asarray(x, device=device) if type(x) in PYTHON_NUMBERS else x, device)
    if value.spec.shapes is not None and set(value.spec.shapes) != {()}:
        raise TraceError(
            f"{what} must be a scalar on each device, not {_describe(value.spec)}. Use .any() or "
            ".all(), or np.where to choose element by element."
        )
    assert isinstance(value, Value)
    return value


def _device_for(leaves: Sequence[Any], branches: Sequence[_Branch] = ()) -> Device:
    device = choose_device([x for x in leaves if isinstance(x, Tensor)])
    found = [other for branch in branches for other in branch.devices() if other is not HOST]
    return found[0] if device is HOST and found else device


def _traced(control: Callable[..., Any]) -> Callable[..., Any]:
    """Outside a traced function, a call is one of its own."""

    @functools.wraps(control)
    def call(*args: Any, **kwargs: Any) -> Any:
        if active_trace() is not None:
            return control(*args, **kwargs)
        once = Function(functools.partial(control, *args, **kwargs))
        once._name, once._is_new = control.__name__, False
        return once()

    return call


@_traced
def cond(
    pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], *operands: Any
) -> Any:
    """`true_fn(*operands)` on each device where `pred` holds, and `false_fn(*operands)` elsewhere.

    Both are traced, and must give the same structure, shapes and dtypes.
    """
    _check_callable(true_fn=true_fn, false_fn=false_fn)

    def traced_on(device: Device) -> list[_Branch]:
        named = {"the true branch of cond": true_fn, "the false branch of cond": false_fn}
        return [_Branch(name, device, lambda _, fn=fn: fn(*operands)) for name, fn in named.items()]  # type: ignore[misc]

    leaves = [pred, *flatten(operands)[0]]
    device = _device_for(leaves)
    branches = traced_on(device)
    if (needed := _device_for(leaves, branches)) is not device:
        device, branches = needed, traced_on(needed)
    test, (yes, no) = _predicate(pred, device, "cond's predicate"), branches
    for branch in branches:
        branch.check_on(device, test.spec.replicated)
    order = _same_structure(yes.skeleton, no.skeleton, "the branches of cond")
    pairs = []
    for a, b in zip(yes.results, [no.results[i] for i in order]):
        pairs.append(
            [x if isinstance(x, Value) else _number_like(x, y, device) for x, y in ((a, b), (b, a))]
        )
    captures = {key: capture for b in branches for key, (capture, _) in b.writes.items()}
    for key, capture in captures.items():
        pairs.append([b.writes[key][1] if key in b.writes else capture.initial for b in branches])
    what = "the branches of cond"
    specs = [_joint_spec(a.spec, b.spec, test.spec.replicated, what) for a, b in pairs]
    sides = [(b.trace.nodes, [pair[i] for pair in pairs]) for i, b in enumerate(branches)]
    inputs = list({x.id: x for side in sides for x in free_names(*side)}.values())
    programs = [Program(inputs, nodes, outputs) for nodes, outputs in sides]
    results = _add(COND, device, [test, *inputs], specs, {"programs": programs}, branches)
    for capture, final in zip(captures.values(), results[len(order) :]):
        overwrite(capture.tensor, final)
    return unflatten(yes.skeleton, results)


def _add(
    op: Any, device: Device, inputs: Any, specs: Any, attrs: Any, branches: Any
) -> list[Tensor]:
    active = recording.get()
    assert active is not None
    results = [active.trace.new_value(device, spec) for spec in specs]
    active.trace.add(op, device, inputs, results, attrs)
    active.note(op, inputs, results, attrs)
    for branch in branches:
        branch.trace.release()
    return list(map(wrap, results))


def _run_alone(node: Node, operands: Sequence[Any]) -> list[Any]:
    """For a tape that follows a traced call op by op: the node as a plan of its own."""
    names = {
        x.id: (x, given) for x, given in zip(node.inputs, operands) if type(x) in (Traced, Scalar)
    }
    if node.alone is None:
        program = Program([x for x, _ in names.values()], [dataclasses.replace(node)], node.outputs)
        node.alone = Executable(program, (), ())
    arguments = [wrap(x) if isinstance(x, Value) else x for _, x in names.values()]
    active = recording.get()
    with recorded_by((), None):
        results: list[Any] = node.alone.run(node.alone.admit(arguments), arguments)
    if active is not None:
        active.note(node.op, operands, results, node.attrs)
    return results


def _expand_cond(node: Node, operands: Sequence[Any], device: Device | None) -> Any:
    if active_trace() is None:
        return _run_alone(node, operands)
    test, *inputs = operands
    calls = [lambda p=one: tuple(map(wrap, replay(p, inputs, device))) for one in subprograms(node)]
    return [read(x) for x in cond(wrap(test), *calls)]


def _cond_gradient(gs: Any, results: Any, inputs: Any, wanted: Any, *, programs: Any) -> list[Any]:
    """The branch that was taken is computed again, and differentiated."""
    test, *inputs = inputs
    places = [i for i, want in enumerate(wanted[1:]) if want and inputs[i].dtype.kind in "fc"]
    sources = [inputs[i] for i in places]
    if not all(result.replicated for result in results):
        # Each device then keeps its own part, and no branch has to sum.
        sources = [apply_where_it_lies(PER_DEVICE, x) for x in sources]
        gs = [
            only_on(g, [0], g.shapes) if g is not None and result.replicated else g
            for g, result in zip(gs, results)
        ]

    def backward(program: Program) -> tuple[Any, ...]:
        def forward(*varying: Tensor) -> list[Tensor]:
            given = dict(zip(places, varying))
            values = [
                read(given.get(i, x)) if isinstance(x, Tensor) else x for i, x in enumerate(inputs)
            ]
            return list(map(wrap, replay(program, values)))

        found = pullback(forward, sources, gs)
        return tuple(np.zeros_like(x) if g is None else g for x, g in zip(sources, found))

    found = cond(test, *[functools.partial(backward, program) for program in programs])
    gradients = dict(zip(places, found))
    return [None, *[gradients.get(place) for place in range(len(inputs))]]


@_traced
def while_loop(cond_fn: Callable[[Any], Any], body_fn: Callable[[Any], Any], state: Any) -> Any:
    """`while cond_fn(state): state = body_fn(state)`, on each device. Returns the last state.

    Both are traced, and the state must keep its structure, shapes and dtypes. It has no gradient.
    """
    _check_callable(cond_fn=cond_fn, body_fn=body_fn)
    leaves, skeleton = flatten(state)
    device = _device_for(leaves)
    trace_loop = functools.partial(_Loop, skeleton=skeleton, cond_fn=cond_fn, body_fn=body_fn)
    loop = trace_loop(device, leaves)
    if (needed := _device_for(leaves, loop.branches)) is not device:
        device, loop = needed, trace_loop(needed, leaves)
    leaves = list(map(_float_if_it_becomes_one, leaves, loop.next_state))
    if (typed := _with_weak_floats(trace_loop, device, leaves)) is not leaves:
        leaves, loop = typed, trace_loop(device, typed)
    while (wider := loop.widened(leaves)) is not None:
        leaves, loop = wider, trace_loop(device, wider)
    return loop.finish()


def _float_if_it_becomes_one(start: Any, end: Any) -> Any:
    """A sum that starts at 0 is as weak as one that starts at 0.0."""
    becomes_one = type(start) is int and isinstance(end, Value) and end.spec.dtype == np.float64
    return float(start) if becomes_one else start


def _with_weak_floats(trace_loop: Any, device: Device, leaves: list[Any]) -> list[Any]:
    """A Python float in the state becomes float32 if that is all that the body combines it with."""
    weak = [i for i, x in enumerate(leaves) if type(x.value if type(x) is Scalar else x) is float]
    if not weak:
        return leaves
    narrow = [
        zeros((), np.float16, device=device) if i in weak else x for i, x in enumerate(leaves)
    ]
    try:
        ends = trace_loop(device, narrow).next_state
    except TraceError:  # the body insists on float64
        return leaves
    single = [i for i in weak if isinstance(ends[i], Value) and ends[i].spec.dtype == np.float32]
    typed = [
        asarray(x, np.float32, device=device) if i in single else x for i, x in enumerate(leaves)
    ]
    return typed if single else leaves


def _with_fixed_shape(x: Any) -> Any:
    shapes = x.shapes if isinstance(x, Tensor) and not active_trace().is_abstract else ()
    if any(None in shape for shape in shapes):
        raise depends_on_data("the shape of while_loop's state")
    return x


class _Loop:
    def __init__(
        self, device: Device, leaves: Any, skeleton: Any, cond_fn: Any, body_fn: Any
    ) -> None:
        self._device, self._skeleton = device, skeleton
        given = [x if isinstance(x, Tensor) else asarray(x, device=device) for x in leaves]
        self._initial = [_as_result(_with_fixed_shape(x), device) for x in given]
        self._states: list[list[Value]] = []

        def state_in(trace: Trace) -> Any:
            self._states.append([trace.new_value(x.device, x.spec) for x in self._initial])
            return unflatten(skeleton, [wrap(x) for x in self._states[-1]])

        def test(trace: Trace) -> Tensor:
            return wrap(_predicate(cond_fn(state_in(trace)), device, "while_loop's condition"))

        def body(trace: Trace) -> Any:
            return map_result(_with_fixed_shape, body_fn(state_in(trace)))

        self._test = _Branch("the condition of while_loop", device, test)
        self._body = _Branch("the body of while_loop", device, body)
        self.branches = [self._test, self._body]
        self._is_uniform = self._test.results[0].spec.replicated
        order = _same_structure(skeleton, self._body.skeleton, "while_loop's state and its body")
        self.next_state = [self._body.results[i] for i in order]

    def widened(self, leaves: Sequence[Any]) -> list[Any] | None:
        """The state, with the kinds that the loop gives it from the start, and for Python's
        numbers the dtypes too. None if it has them."""
        wider, changed = list(leaves), False
        for i, (start, end) in enumerate(zip(self._initial, self.next_state)):
            if type(leaves[i]) in PYTHON_NUMBERS:
                start = _number_like(leaves[i], end, self._device)
                if start.spec.dtype != self._initial[i].spec.dtype:
                    wider[i], changed = wrap(start), True
            varies = not self._is_uniform or (isinstance(end, Value) and not end.spec.replicated)
            if varies and start.spec.replicated and start.spec.group.parallel:
                wider[i], changed = wrap(execute(PER_DEVICE, self._device, [start], {})), True
        for capture, final in self._body.writes.values() if self._is_uniform else ():
            if capture.initial.spec.replicated and not final.spec.replicated:
                overwrite(capture.tensor, apply_where_it_lies(PER_DEVICE, capture.tensor))
                changed = True
        return wider if changed else None

    def finish(self) -> Any:
        test, body, device = self._test, self._body, self._device
        if test.writes:
            raise TraceError("the condition of while_loop writes to a tensor: do that in the body")
        for branch in self.branches:
            branch.check_on(device, self._is_uniform)
        captures = [capture for capture, _ in body.writes.values()]
        starts = [*self._initial, *[capture.initial for capture in captures]]
        ends = [*self.next_state, *[final for _, final in body.writes.values()]]
        ends = [
            x if isinstance(x, Value) else _number_like(x, y, device) for x, y in zip(ends, starts)
        ]
        for start, end in zip(starts, ends):
            _joint_spec(start.spec, end.spec, True, "while_loop's state and its body")
        sides = [(test.trace.nodes, test.results), (body.trace.nodes, ends)]
        known = {x.id for x in (*self._states[0], *self._states[1], *starts[len(self._initial) :])}
        others = list(
            {x.id: x for side in sides for x in free_names(*side) if x.id not in known}.values()
        )
        programs = [
            Program([*state, *starts[len(state) :], *others], nodes, outputs)
            for state, (nodes, outputs) in zip(self._states, sides)
        ]
        attrs = {"programs": programs, "carried": tuple(range(len(starts)))}
        specs = [start.spec for start in starts]
        results = _add(WHILE, device, [*starts, *others], specs, attrs, self.branches)
        for capture, final in zip(captures, results[len(self._initial) :]):
            overwrite(capture.tensor, final)
        return unflatten(self._skeleton, results)


def _expand_while(node: Node, operands: Sequence[Any], device: Device | None) -> Any:
    if active_trace() is None:
        return _run_alone(node, operands)
    programs = subprograms(node)
    count = len(programs[1].outputs)

    def step(program: Program, state: Any) -> tuple[Tensor, ...]:
        return tuple(map(wrap, replay(program, [*map(read, state), *operands[count:]], device)))

    start = tuple(map(wrap, operands[:count]))
    end = while_loop(lambda s: step(programs[0], s)[0], lambda s: step(programs[1], s), start)
    return [read(x) for x in end]


_SEVERAL: dict[str, Any] = {"role": CONTROL, "results": int}
COND = define(
    "cond",
    running.cond,
    gradient=Joint(_cond_gradient, exact=True),
    expand=_expand_cond,
    **_SEVERAL,
)
WHILE = define("while_loop", running.while_loop, expand=_expand_while, **_SEVERAL)
