"""Replaying one element's program on a batch. An op that no rule covers runs in a `scan`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from pdev_core.base.errors import TraceError
from pdev_core.base.trees import containers
from pdev_core.compiler.lowering import has_collectives
from pdev_core.eager.aliasing.views import as_inputs
from pdev_core.eager.aliasing.writes import overwrite
from pdev_core.eager.global_array import joined
from pdev_core.eager.moves import identity, own_rows
from pdev_core.eager.placement import MOVE, bring
from pdev_core.eager.recording import Recording, read, recording
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.model.devices import Device
from pdev_core.model.op import WRITES, Attrs
from pdev_core.model.program import Names, Node, Program, look_up, names_in, subprograms
from pdev_core.model.values import Value, spec_of
from pdev_core.ops.printing import PRINT
from pdev_core.ops.random.draws import COUNT_SPLIT_DRAW, DRAWS, ELEMENTWISE_DRAWS
from pdev_core.ops.random.streams import WORDS
from pdev_core.tracing.batching.by_form import applied, proposals
from pdev_core.tracing.batching.by_op import rule_for
from pdev_core.tracing.batching.calls import Batch, Call, Operand
from pdev_core.tracing.capture.replay import (
    PLAIN,
    Interpreter,
    as_operands,
    custom_rule,
    note_gradient,
    replay,
)
from pdev_core.tracing.capture.trace import current_trace
from pdev_core.tracing.control.branch import Branch, as_value
from pdev_core.tracing.control.carrying import row_of
from pdev_core.tracing.control.conditional import COND, cond
from pdev_core.tracing.control.matching import with_split_moved
from pdev_core.tracing.control.nodes import always_traced, as_programs, replaced
from pdev_core.tracing.control.remat import REMAT, as_one_op
from pdev_core.tracing.control.scan import SCAN, in_thirds, loop_over, stacked

_DRAWS = frozenset(DRAWS.values())


class _Batched(NamedTuple):
    value: Value


def _operand(x: Any) -> Operand:
    if type(x) is _Batched:
        return Operand(wrap(x.value), True)
    return Operand(wrap(x) if isinstance(x, Value) else x, False)


def _stored(x: Operand) -> Any:
    value = read(x.x) if isinstance(x.x, Tensor) else x.x
    return _Batched(value) if x.is_batched else value


def own_draws(nodes: Sequence[Node], states: set[int]) -> set[Node]:
    """The draws from these generators' states, and the nodes that hold them. It adds later states.

    Any other draw repeats one that was made before, for a gradient, and is the same for all.
    """
    found: set[Node] = set()
    for node in nodes:
        for program in subprograms(node):
            pairs = zip(program.inputs[::-1], node.inputs[::-1])
            states |= {name.id for name, x in pairs if getattr(x, "id", 0) in states}
            inner = own_draws(program.nodes, states)
            found |= inner | {node} if inner else inner
            states |= {x.id for x, y in zip(node.outputs, program.outputs) if y.id in states}
        if not subprograms(node) and any(x.id in states for x in names_in(node.inputs)):
            found |= {node} if node.op in _DRAWS or node.op is COUNT_SPLIT_DRAW else set()
            states |= {x.id for x in node.outputs[:1]}
    return found


class _WidenError(Exception):
    """The carries at these places turn out to be batched."""


class Batcher(Interpreter):
    def __init__(self, batch: Batch, draws: Collection[Node]) -> None:
        self._batch, self._draws = batch, draws

    def replay(self, program: Program, inputs: Sequence[Operand]) -> list[Operand]:
        outputs = replay(program, list(map(_stored, inputs)), self._batch.device, self)
        return list(map(_operand, outputs))

    def run(
        self, node: Node, operands: list[Any], attrs: Attrs, device: Device | None
    ) -> list[Any]:
        if _Batched not in map(type, operands) and node not in self._draws:
            return list(PLAIN.run(node, operands, attrs, device))
        if node.op is MOVE:  # All of it runs on the batch's device.
            return operands
        specs = [MOVE.rule(device, x.spec) for x in node.outputs]  # type: ignore[misc]
        if node.op is PRINT and self._batch.is_split:  # No other device has these elements.
            attrs = attrs | {"prints": True}
        call = Call(self._batch, node.op, list(map(_operand, operands)), attrs, specs)
        if node.op in _DRAWS and node in self._draws:
            results = _draw(node, call)
        elif node.op is SCAN:
            results = self._scan(node, call)
        elif node.op is REMAT or (node.op is COND and not call.operands[0].is_batched):
            results = self._branch(node, call)
        else:
            results = [Operand(x, True) for x in _by_rule(call) or _one_by_one(node, call)[1]]
        return list(map(_stored, results))

    def _branch(self, node: Node, call: Call) -> list[Operand]:
        """Both sides of a `cond` must give the same shapes, so it batches all of its results."""
        flags: list[bool] = []

        def run(program: Program) -> list[Tensor]:
            results = self.replay(program, call.operands[node.op is COND :])
            results = [x.spread(call.batch) if node.op is COND else x for x in results]
            flags[:] = [x.is_batched for x in results]
            return [x.x for x in results]

        sides = [functools.partial(run, program) for program in subprograms(node)]
        given = [x.x for x in call.operands]
        made = cond(given[0], *sides) if node.op is COND else as_one_op(sides[0], given)
        return list(map(Operand, made, flags))

    def _scan(self, node: Node, call: Call) -> list[Operand]:
        (body,), attrs = subprograms(node), call.attrs
        starts, xs, outer = in_thirds(call.operands, attrs["carried"], attrs["scanned"])
        count, flags = len(body.outputs) - len(starts), list[bool]()

        def step(state: Sequence[Tensor], rows: Sequence[Tensor]) -> tuple[Any, Any]:
            given = [Operand(x, like.is_batched) for x, like in zip([*state, *rows], starts + xs)]
            results = self.replay(body, given + outer)
            pairs = list(zip(starts, results[count:]))
            if places := [i for i, (a, b) in enumerate(pairs) if b.is_batched > a.is_batched]:
                raise _WidenError(*places)
            flags[:] = [y.is_batched for y in results[:count]]
            ends = [end.spread(call.batch) if start.is_batched else end for start, end in pairs]
            return [x.x for x in ends], [y.x for y in results[:count]]

        by_step = [x.x.swapaxes(0, 1) if x.is_batched else x.x for x in xs]
        while True:
            try:
                lasts, stacks = loop_over(
                    step, [x.x for x in starts], by_step, attrs["length"], attrs["reverse"]
                )
                break
            except _WidenError as error:
                for i in error.args:
                    starts[i] = starts[i].spread(call.batch)
        results = [Operand(y.swapaxes(0, 1) if flag else y, flag) for y, flag in zip(stacks, flags)]
        return results + [Operand(x, start.is_batched) for x, start in zip(lasts, starts)]

    def note(self, node: Node, names: Names) -> None:
        """A custom gradient's `backward` is written for one element too."""
        given = look_up(names, [*node.inputs, *node.outputs])
        if node.op.gradient is None:
            pairs = zip([*node.inputs, *node.outputs], given)
            return super().note(node, {name.id: read(_operand(x).x) for name, x in pairs})
        if _Batched not in map(type, given):
            return super().note(node, names)
        batch = self._batch
        for x in node.outputs:
            names[x.id] = _Batched(read(identity(_operand(names[x.id]).spread(batch).x)))
        # Each element has a gradient of its own, also for an input that all share.
        inputs = [_operand(x) for x in look_up(names, node.inputs)]

        def rule(gs: Sequence[Any], _results: Any, _inputs: Any, wanted: Sequence[bool]) -> Any:
            batched = {id: x.value for id, x in names.items() if type(x) is _Batched}
            renamed = (recording.get() or Recording(())).renamed  # A new trace would forget these.

            def one(values: Sequence[Tensor], gs: Sequence[Any]) -> Any:
                own = names | dict(zip(batched, map(read, values)))
                results, given = (as_inputs(look_up(own, x)) for x in (node.outputs, node.inputs))
                return custom_rule(node, (own, *renamed), gs, results, given, wanted)

            here = batch._replace(device=_results[0].device)  # A graph from specs may run anywhere.
            return mapped(here, one, ([wrap(read(wrap(x))) for x in batched.values()], gs))

        outputs = [names[x.id].value for x in node.outputs]
        return note_gradient(node, [read(x.x) for x in inputs], outputs, rule)


def is_generator_state(x: Value) -> bool:
    """A loaded graph knows it only as a variable like this."""
    return x.spec.dtype == np.uint64 and x.spec.shapes == ((WORDS,),) * x.spec.group.size


class Element(Branch):
    """A function, traced for one element of its arguments, which are trees of batched arrays.

    An element of a split batch is one value, whichever device has it. So is what it draws from a
    per-device generator, whose state it sees as one too.
    """

    def __init__(self, batch: Batch, fn: Callable[..., Any], arguments: Sequence[Any]) -> None:
        leaves, skeleton = containers.flatten(with_split_moved(arguments, -1))
        self.batch, self._arrays = batch, [as_value(x, batch.device) for x in leaves]
        self.states: dict[int, Value] = {}  # By the id under which it sees them.

        def as_one(x: Value) -> Value:
            if x.spec.replicated or not (batch.is_split and is_generator_state(x)):
                return x
            spec = spec_of(x.spec.group, True, x.spec.dtype, x.spec.shapes)
            seen = self.trace.new_value(x.device, spec)
            self.states[seen.id] = x
            return seen

        def run(*rows: Tensor) -> Any:
            self.trace.on_capture = as_one
            return fn(*containers.unflatten(skeleton, rows))

        rows = [row_of(x, replicated=batch.is_split) for x in self._arrays]
        super().__init__("the function of vmap", batch.device, run, rows)
        self.draws = own_draws(self.trace.nodes, {x.initial.id for x in self.writes.values()})

    def on_batch(self) -> list[Operand]:
        """Run it for all elements, with its writes. Returns the leaves of its result."""
        results = [x if isinstance(x, Value) else as_value(x, self.device) for x in self.results]
        finals = [write.final for write in self.writes.values()]
        (program,), outer = as_programs({self: results + finals})
        shared = [bring(x, self.device) for x in as_inputs(look_up(self.states, outer))]
        inputs = [*[Operand(wrap(x), True) for x in self._arrays], *map(_operand, shared)]
        made = Batcher(self.batch, self.draws).replay(program, inputs)
        for write, final in zip(self.writes.values(), made[len(results) :]):
            overwrite(write.tensor, final.x)
        return made[: len(results)]


@always_traced
def mapped(batch: Batch, fn: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """`fn` on trees of batched tensors, for a function that gives tensors and writes to none."""
    branch = Element(batch, fn, arguments)
    if branch.writes or (batch.is_split and has_collectives(branch.trace.nodes)):
        raise TraceError("under vmap, a custom gradient cannot write, draw or use a collective")
    return containers.unflatten(branch.skeleton, [x.spread(batch).x for x in branch.on_batch()])


def _attempts(call: Call) -> Iterator[Callable[[], Any]]:
    if (rule := rule_for(call.op)) and call.op.role in WRITES:
        target = Operand(identity(call.operands[0].spread(call.batch).x), True)
        yield functools.partial(rule, call._replace(operands=[target, *call.operands[1:]]))
    elif rule:
        yield functools.partial(rule, call)
    if call.results and call.op.rule and call.op.role not in WRITES:
        yield from proposals(call)


def _by_rule(call: Call) -> Sequence[Tensor] | None:
    """The first attempt that gives a batch of the element's results. The others leave no trace."""
    nodes = current_trace().nodes
    wanted = [(stacked(spec, call.batch.size).shapes, spec.dtype) for spec in call.results]
    for attempt in _attempts(call):
        count = len(nodes)
        with suppress(TypeError, ValueError, IndexError):
            results: Sequence[Tensor] = attempt() or ()
            if [(x.spec.shapes, x.spec.dtype) for x in map(read, results)] == wanted:
                return results
        del nodes[count:]
    return None


def _one_by_one(node: Node, call: Call, carried: int = 0) -> tuple[list[Tensor], list[Tensor]]:
    """So many leading operands and results are carried from each element to the next."""
    places = [i for i, x in enumerate(call.operands) if x.is_batched]
    given = [x.x for x in call.operands]

    def step(state: Sequence[Tensor], rows: Sequence[Tensor]) -> tuple[Any, Any]:
        operands = [*state, *replaced(given, places, rows)[carried:]]
        results = as_inputs(PLAIN.run(node, as_operands(operands), call.attrs, call.batch.device))
        return results[:carried], results[carried:]

    rows = [given[i] for i in places]
    made: tuple[Any, Any] = loop_over(step, given[:carried], rows, call.batch.size, False)
    return made


def _draw(node: Node, call: Call) -> list[Operand]:
    """All elements draw from the one state."""
    batch, (state, *parameters) = call.batch, call.operands
    if batch.is_split and state.x.replicated:  # Each device draws it all, to keep in step.
        lengths = getattr(batch.size, "values", [batch.size] * batch.device._group.size)
        whole = [
            Operand(joined(x.x, 0)._rules.gathered(joined(x.x, 0), ""), True) if x.is_batched else x
            for x in parameters
        ]
        everywhere = Batch(batch.device, sum(lengths))
        state, sample = _draw(node, call._replace(batch=everywhere, operands=[state, *whole]))
        return [state, Operand(own_rows(sample.x, lengths, 0), True)]
    if node.op in ELEMENTWISE_DRAWS:
        shapes = call.results[1].shapes or ()
        given = [x.with_rank(len(shapes[0])) for x in call.operands]
        after, drawn = applied(call, given, {**call.attrs, "size": batch.shape(shapes)})
    else:
        (after,), (drawn,) = _one_by_one(node, call, 1)
    return [Operand(after, False), Operand(drawn, True)]
