"""`scan`. Its node takes what it carries, the arrays whose rows it goes through, and then what it
only reads. It gives the *stacks* of its passes' results, and then what it has carried."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pdev_core.base import trees
from pdev_core.base.arguments import integer
from pdev_core.base.trees import containers
from pdev_core.compiler import passes
from pdev_core.compiler.plans import running
from pdev_core.eager.aliasing.views import as_inputs
from pdev_core.eager.global_array import ON_DEVICES, GlobalArray
from pdev_core.eager.recording import active_logs
from pdev_core.eager.tensor import Tensor
from pdev_core.model.attributes import PerDevice, localize, per_rank
from pdev_core.model.gradients import Joint
from pdev_core.model.op import Attrs, Operands
from pdev_core.model.program import Node, Program, differentiable_inputs, free_names, subprograms
from pdev_core.model.values import Spec, Value, spec_of
from pdev_core.tracing.control.branch import as_value, check_callable
from pdev_core.tracing.control.carrying import Statement, settled
from pdev_core.tracing.control.matching import common_length, with_split_moved
from pdev_core.tracing.control.nodes import (
    Replay,
    add_node,
    always_traced,
    call,
    declare,
    each_its_own,
    gradients_through,
    or_zeros,
    replaced,
    varying_places,
    without_effects,
)

Step = Callable[[Any, Any], tuple[Any, Any]]
_RAGGED = "in a scan whose length differs between devices", "Give them equal lengths"


def count_of(name: str, number: Any, least: int = 0) -> int:
    if (count := integer(name, number)) < least:
        raise ValueError(f"{name} must be at least {least}, not {count}")
    return count


@always_traced
def scan(
    fn: Step,
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    checkpoint: int | None = None,
) -> tuple[Any, Any]:
    """`carry, y = fn(carry, x)` for each row `x` of `xs`. Returns the last carry and the `y`s.

    `fn` is traced, and the carry must keep its structure, shapes and dtypes. A gradient keeps the
    carry of every step, or with `checkpoint=k` of every k-th, and computes the others again.
    """
    check_callable(fn=fn)
    xs = trees.values.map(_with_whole_rows, xs)
    named = {
        f"xs{trees.path_text(path)}": x
        for path, x in zip(trees.leaf_paths(xs), trees.leaves_of(xs))
    }
    if scalars := [name for name, x in named.items() if not x.ndim]:
        raise ValueError(f"{scalars[0]} is a scalar, and has no rows to scan")
    lengths = {name: length_of(x) for name, x in named.items()}
    lengths |= {} if length is None else {"length": count_of("length", length)}
    if not lengths:
        raise ValueError("scan needs xs or a length, to know how many steps to take")
    steps = common_length("scan's lengths", lengths)

    def step(carry: Any, x: Any) -> tuple[Any, Any]:
        pair = fn(carry, x)
        if not (isinstance(pair, (tuple, list)) and len(pair) == 2):
            raise TypeError(
                f"scan's function must return (carry, y), not a {type(pair).__name__}. With "
                "nothing to stack, return (carry, None)."
            )
        return pair[0], pair[1]

    if checkpoint is None:
        return loop_over(step, init, xs, steps, bool(reverse))
    return _in_chunks(step, init, xs, steps, bool(reverse), count_of("checkpoint", checkpoint, 1))


def _with_whole_rows(x: Any) -> Any:
    """All devices take each step together, so the steps must not be what is split."""
    if not isinstance(x, GlobalArray) or x.split:
        return x if isinstance(x, ON_DEVICES) else np.asarray(x)
    return x.resplit(1) if x.ndim > 1 else x._rules.gathered(x, "")


def length_of(x: Any) -> Any:
    return per_rank(shape[0] for shape in x.shapes) if isinstance(x, Tensor) else x.shape[0]


@always_traced
def loop_over(step: Step, init: Any, xs: Any, length: Any, reverse: bool) -> tuple[Any, Any]:
    """A scan whose arguments are known to be right. `length` may differ between devices."""
    arrays, skeleton = containers.flatten(with_split_moved(xs, -1))
    is_uniform = type(length) is not PerDevice

    def body_fn(state: Any, rows: Sequence[Tensor]) -> tuple[Any, Any]:
        return step(state, containers.unflatten(skeleton, rows))

    loop = settled(Statement("scan", body_fn, None, arrays, is_uniform), init)
    body, count = loop.body, len(loop.starts)
    body.check(is_uniform, _RAGGED)
    starts, ends = loop.carried()
    ys = [y if isinstance(y, Value) else as_value(y, loop.device) for y in body.results[count:]]
    inputs = [*starts, *loop.xs, *free_names(body.trace.nodes, ys + ends)]
    if any(x.id in log.tracked for x in inputs for log in active_logs()):
        # The gradient will need these, and would otherwise have to run the loop again for them.
        ys += [x for x in body.parameters[: len(starts)] if not any(x is y for y in ys)]
    specs = [*[stacked(y.spec, length) for y in ys], *[x.spec for x in starts]]
    attrs = {"scanned": len(arrays), "length": length, "reverse": reverse}
    carried = tuple(range(len(starts)))
    results = add_node(SCAN, {body: ys + ends}, starts + loop.xs, specs, carried=carried, **attrs)
    stacks = containers.unflatten(body.skeleton[1], [*[None] * count, *results])
    return containers.unflatten(loop.skeleton, results[len(ys) :]), with_split_moved(stacks, 1)


def stacked(row: Spec, length: Any) -> Spec:
    shapes = row.shapes and tuple((localize(length, i), *x) for i, x in enumerate(row.shapes))
    return spec_of(row.group, row.replicated and type(length) is not PerDevice, row.dtype, shapes)


def _in_chunks(
    step: Step, state: Any, xs: Any, length: Any, reverse: bool, size: int
) -> tuple[Any, Any]:
    """A scan of scans, whose gradient holds the carries of the outer one and of one inner one."""

    def by_device(formula: Callable[[int], int]) -> Any:
        return per_rank(map(formula, getattr(length, "values", [length])))

    def regrouped(tree: Any, old: int, *new: Any) -> Any:
        """With the lengths `new` in place of so many leading axes."""

        def reshaped(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x.reshape(*new, *x.shape[old:])
            return x.reshape(per_rank(localize(new, i) + s[old:] for i, s in enumerate(x.shapes)))

        return with_split_moved(containers.map(reshaped, tree), len(new) - old)

    def chunk(state: Any, rows: Any) -> tuple[Any, Any]:
        return loop_over(step, state, rows, size, reverse)

    def over_chunks(state: Any) -> tuple[Any, Any]:
        rows = regrouped(containers.map(lambda x: x[:whole], xs), 1, chunks, size)
        state, ys = loop_over(chunk, state, rows, chunks, reverse)
        return state, regrouped(ys, 2, whole)

    def over_rest(state: Any) -> tuple[Any, Any]:
        return loop_over(step, state, containers.map(lambda x: x[whole:], xs), rest, reverse)

    chunks, rest = by_device(lambda n: n // size), by_device(lambda n: n % size)
    whole = by_device(lambda n: n - n % size)
    if rest == 0:
        return over_chunks(state)
    if reverse:
        state, tail = over_rest(state)
        state, head = over_chunks(state)
    else:
        state, head = over_chunks(state)
        state, tail = over_rest(state)
    return state, containers.map(lambda *parts: np.concatenate(parts), head, tail)


def in_thirds(items: Sequence[Any], carried: Sequence[int], scanned: int) -> tuple[Any, Any, Any]:
    """A node's inputs as what it carries, what it scans, and what it only reads."""
    count = len(carried)
    return list(items[:count]), list(items[count:][:scanned]), list(items[count + scanned :])


def _retrace(replays: Sequence[Replay], operands: Operands, attrs: Attrs) -> Any:
    starts, xs, outer = in_thirds(as_inputs(operands), attrs["carried"], attrs["scanned"])

    def step(state: Sequence[Tensor], rows: Sequence[Tensor]) -> tuple[Any, Any]:
        results = replays[0]([*state, *rows, *outer])
        count = len(results) - len(state)
        return results[count:], results[:count]

    lengths = {f"input {i} of the scan": length_of(x) for i, x in enumerate(xs)}
    lengths |= {} if attrs["length"] is None else {"its trace": attrs["length"]}
    length = common_length("scan's lengths", lengths)
    lasts, stacks = loop_over(step, starts, xs, length, attrs["reverse"])
    return stacks + lasts


def _trim(node: Node, live: set[int]) -> Node:
    """Drop the stacks that nothing reads, and the rows that the body then has no use for."""
    (body,), count, scanned = subprograms(node), len(node.attrs["carried"]), node.attrs["scanned"]
    stacks = len(node.outputs) - count
    outputs = [i for i, x in enumerate(node.outputs) if i >= stacks or x.id in live]
    body = passes.drop_dead(Program(body.inputs, body.nodes, [body.outputs[i] for i in outputs]))
    used = {x.id for x in free_names(body.nodes, body.outputs)}
    inputs = [i for i, x in enumerate(body.inputs) if i < count or x.id in used]
    body.inputs = [body.inputs[i] for i in inputs]
    scanned = sum(count <= i < count + scanned for i in inputs)
    return dataclasses.replace(
        node,
        inputs=[node.inputs[i] for i in inputs],
        outputs=[node.outputs[i] for i in outputs],
        attrs={**node.attrs, "programs": [body], "scanned": scanned},
    )


# The gradient


def _dependencies(body: Program) -> list[set[int]]:
    """For each output, the places of the inputs that a gradient may pass to."""
    found = {x.id: {place} for place, x in enumerate(body.inputs)}
    for node in body.nodes:
        places = set().union(*[found.get(x.id, ()) for x in differentiable_inputs(node)])
        found |= {x.id: places | found.get(x.id, set()) for x in node.outputs}
    is_float = [x.spec.dtype is None or x.spec.dtype.kind in "fc" for x in body.outputs]
    return [found.get(x.id, set()) if flag else set() for x, flag in zip(body.outputs, is_float)]


def _active(body: Program, count: int, varying: set[int], seeded: Sequence[bool]) -> list[int]:
    """The inputs between a source and a target, over any number of passes. A carry that is not
    may well come from an op that has no gradient."""
    found = _dependencies(body)
    stacks, ends = found[: len(found) - count], found[len(found) - count :]
    reached = set().union(*[places for places, has_g in zip(stacks, seeded) if has_g])
    reached |= {i for i in range(count) if seeded[len(stacks) + i]}
    for _ in range(count):
        varying = varying | {i for i, places in enumerate(ends) if places & varying}
        reached = reached.union(*[places for i, places in enumerate(ends) if i in reached])
    return sorted(varying & reached)


def _gradient(
    gs: Sequence[Any],
    results: Any,
    inputs: Any,
    wanted: Sequence[bool],
    *,
    programs: Any,
    carried: Any,
    scanned: int,
    length: Any,
    reverse: bool,
) -> list[Any]:
    """A scan the other way, which computes each pass again from the carry that it started with.

    The gradients of what the loop only reads are summed over the devices once, after all passes.
    """
    body, count = without_effects(*programs), len(carried)
    stacks, varying = len(results) - count, {*varying_places(inputs, wanted)}
    places = _active(body, count, varying, [g is not None for g in gs])
    if type(length) is PerDevice:  # No pass may wait for a peer, not even to sum a gradient.
        inputs = each_its_own(inputs, places)
    starts, xs, outer = in_thirds(inputs, carried, scanned)
    carries = [i for i in places if i < count]
    rows = [i for i in places if count <= i < count + scanned]
    others = [i for i in places if i >= count + scanned]

    def again(state: Sequence[Tensor], x: Sequence[Tensor]) -> tuple[Any, Any]:
        return call(body, [*state, *x, *outer])[stacks:], state

    def back(state: Any, given: Any) -> tuple[Any, Any]:
        (g_ends, totals), (carry, x, g_ys) = state, given
        every = [*carry, *x, *outer]
        seeds = [*g_ys, *replaced([None] * count, carries, g_ends)]
        g = gradients_through(functools.partial(call, body), every, places, seeds, len(carries))
        totals = [total if g[i] is None else total + g[i] for i, total in zip(others, totals)]
        g_starts, g_rows = ([or_zeros(g[i], every[i]) for i in some] for some in (carries, rows))
        return (g_starts, totals), g_rows

    kept = {y.id: stack for y, stack in zip(body.outputs[:stacks], results)}
    history = [kept.get(x.id) for x in body.inputs[:count]]
    if any(x is None for x in history):
        history = loop_over(again, starts, xs, length, reverse)[1]
    g_lasts = [or_zeros(gs[stacks + i], starts[i]) for i in carries]
    state = g_lasts, [or_zeros(None, inputs[i]) for i in others]
    (g_starts, totals), g_xs = loop_over(
        back, state, (history, xs, gs[:stacks]), length, not reverse
    )
    return replaced([None] * len(inputs), places, [*g_starts, *g_xs, *totals])


SCAN = declare(
    "scan",
    running.scan,
    _retrace,
    may_not_end=True,
    trim=_trim,
    gradient=Joint(_gradient, exact=True),
)
