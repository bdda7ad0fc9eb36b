"""Shapes for ops that have no rule. An eager op would ask the devices; a trace tries the kernel.

A value is *open* while its shapes are unknown. What a trial finds is checked on the devices at each
call.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from pdev_core.base.arrays import Array, DType, Shape
from pdev_core.base.errors import TraceError
from pdev_core.base.sites import NO_SITE
from pdev_core.base.trees import flatten, leaves_of, unflatten
from pdev_core.eager.placement import MOVE
from pdev_core.eager.results import as_result_array
from pdev_core.eager.transfer.download import resolve as resolve_any
from pdev_core.model.attributes import localize
from pdev_core.model.devices import HOST, Device
from pdev_core.model.op import COLLECTIVE, COMPUTE, REPLACE, TRANSFER, WRITE, Attrs, Op, Operands
from pdev_core.model.program import Node, subprograms
from pdev_core.model.scalars import Scalar
from pdev_core.model.values import Traced, Value, spec_of
from pdev_core.tracing.capture.trace import Trace, depends_on_data

_TRIALS = 3


def _shape_on(value: Value, rank: int) -> Shape:
    shapes = resolve_any(value)[1]
    return shapes[rank % len(shapes)]


def _example(x: Any, rank: int, rng: Any, trial: int) -> Any:
    """Made-up data for an operand: zeros in the first trial, and noise in the others."""
    if not isinstance(x, Value):
        return x.value if type(x) is Scalar else x
    dtype, shape = resolve_any(x)[0], _shape_on(x, rank)
    if None in shape:
        raise depends_on_data("the shape of this function's argument")
    if trial == 0 or dtype.kind not in "biufc":
        return np.zeros(shape, dtype)
    noise = rng.random(shape) if dtype.kind in "fc" else rng.integers(0, trial + 1, shape)
    return np.asarray(noise + (trial == 2 and dtype.kind == "b")).astype(dtype)


def _run(op: Op, arrays: list[Any], attrs: Attrs) -> list[Any]:
    if op.role == TRANSFER:
        return [np.copy(arrays[0])]
    if op.role == WRITE:
        op.kernel(target := np.copy(arrays[0]), *arrays[1:], **attrs)
        return [target]
    result = op.kernel(*(arrays[1:] if op.role == REPLACE else arrays), **attrs)
    return list(result) if op.results else [result]


def _tried(calls: Sequence[Node], rank: int) -> list[list[Any]]:
    """The last call's results in each trial. A kernel may refuse zeros, or noise."""
    rng, found, problem = np.random.default_rng(0), [], None
    for trial in range(_TRIALS):
        made: dict[int, Any] = {}
        try:
            for call in calls:
                examples = [
                    made[x.id] if getattr(x, "id", 0) in made else _example(x, rank, rng, trial)
                    for x in call.inputs
                ]
                with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                    results = _run(call.op, examples, localize(call.attrs, rank))
                made.update({x.id: np.asarray(array) for x, array in zip(call.outputs, results)})
            found.append(results)
        except Exception as error:
            problem = error
            name = call.op.name
            error.add_note(f"In {name}, tried on made-up data to find its shape for a trace")
    if problem is not None and not found:
        raise problem
    return found


def results(op: Op, operands: Operands, attrs: Attrs, rank: int) -> list[list[Any]]:
    return _tried([Node(op, HOST, list(operands), [], attrs, NO_SITE)], rank)


def merged(shapes: Sequence[Any]) -> Any:
    """What these shapes have in common."""
    if None in shapes or len(set(map(len, shapes))) > 1:
        return None
    return tuple(lengths[0] if len(set(lengths)) == 1 else None for lengths in zip(*shapes))


def _is_open(x: Any) -> bool:
    return type(x) is Traced and x.spec.shapes is None


def _infer_again(trace: Trace, node: Node) -> None:
    """An earlier trial may have found what the node's rule was missing."""
    if node.op.role == COLLECTIVE:  # which no trial can run
        for x in filter(_is_open, node.inputs):
            resolve(trace, x)
    if node.op.role == TRANSFER and node.op.rule is not None:
        node.outputs[0].spec = node.op.rule(node.device, *[x.spec for x in node.inputs])
    elif not (subprograms(node) or node.assumed):
        specs, _ = trace.infer(node.op, node.device._group, node.inputs, node.attrs)
        for output, spec in zip(node.outputs, specs):
            output.spec = spec


def _open_makers(trace: Trace, value: Traced) -> list[Node]:
    """The nodes that lead to `value` from values with known shapes, and that no rule settles."""
    nodes = trace.nodes_behind(value, _is_open)
    for node in nodes:
        _infer_again(trace, node)
    needed, kept = {value.id}, []
    for node in reversed(nodes):
        if _is_open(node.outputs[0]) and not needed.isdisjoint(x.id for x in node.outputs):
            needed.update(x.id for x in node.inputs if _is_open(x))
            kept.append(node)
    return kept[::-1]


def resolve(trace: Trace, value: Traced) -> tuple[DType, tuple[Any, ...]]:
    nodes, group = _open_makers(trace, value), value.spec.group
    if value.spec.shapes is not None and value.spec.dtype is not None:
        return value.spec.dtype, value.spec.shapes
    last = nodes[-1]
    for node in nodes:
        if node.op.role not in (COMPUTE, WRITE, REPLACE) and node.op is not MOVE:
            raise depends_on_data(f"the shape after this {node.op.name}")
    known = [x for node in nodes for x in node.inputs if isinstance(x, Value) and not _is_open(x)]
    by_case: dict[Any, list[Any]] = {}  # devices that are alike share their trials
    per_rank = []
    for rank in range(group.size):
        attrs = repr([localize(node.attrs, rank) for node in nodes])
        case = attrs, *[_shape_on(x, rank) for x in known]
        if case not in by_case:
            by_case[case] = [list(map(np.asarray, some)) for some in zip(*_tried(nodes, rank))]
        per_rank.append(by_case[case])
    outlines = {}
    for output, tried in zip(last.outputs, zip(*per_rank)):
        shapes = tuple(merged([x.shape for x in some]) for some in tried)
        dtypes = {x.dtype for some in tried for x in some}
        if None in shapes or len(dtypes) > 1:
            raise depends_on_data(f"the rank or dtype of this {last.op.name}")
        outlines[output.id] = dtypes.pop(), shapes
    if not any(None in shape for _, shapes in outlines.values() for shape in shapes):
        last.assumed = True
        for x in last.outputs:
            x.spec = spec_of(group, x.spec.replicated, *outlines[x.id], x.spec.scalar)
    return outlines[value.id]


def _leaves_of(kernel: Any, /, *arrays: Array, **attrs: Any) -> list[Any]:
    return leaves_of(kernel(*arrays, **attrs))


def add_call(trace: Trace, device: Device, values: Sequence[Value], op: Op, attrs: Attrs) -> Any:
    """Record a function that gives a tree as an op that gives its leaves."""
    largest = max(range(device._group.size), key=lambda rank: _elements(values, rank))
    leaves, skeleton = flatten(results(op, values, attrs, largest)[-1][0])
    if not leaves or any(as_result_array(leaf) is None for leaf in leaves):
        raise TraceError(f"{op.name} does not give arrays: call it outside the traced function")
    kernel, count = functools.partial(_leaves_of, op.kernel), len(leaves)
    flat = Op(op.name, kernel, results=lambda _: count, pickle_attrs=op.pickle_attrs)
    return unflatten(skeleton, trace.add_op(flat, device, values, attrs)[2])


def _elements(values: Sequence[Value], rank: int) -> int:
    shapes = [x.spec.shapes[rank] for x in values if isinstance(x, Value) and x.spec.shapes]
    return sum(int(np.prod(shape)) for shape in shapes)
