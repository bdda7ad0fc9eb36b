"""The optimiser's passes on a whole program. Those that need a device's shapes are in `plans`."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any

from pdev_core.model.forms import Kind
from pdev_core.model.op import NOTE, OPS, SCALAR, TRANSFER, WRITES
from pdev_core.model.program import (
    Name,
    Node,
    Program,
    all_nodes,
    look_up,
    name_like,
    names_in,
    subprograms,
)
from pdev_core.model.values import Value, is_bulky

# Each can be turned off, for tests and for finding a fault.
enabled = {
    "dead",
    "repeated",
    "transposes",
    "buckets",
    "constants",
    "in place",
    "buffers",
    "packing",
    "fusion",
    "calls",
    "wide limits",
}


def is_built_in(node: Node) -> bool:
    """Whether the op is known to give the same result each time, and to do nothing else."""
    return OPS.get(node.op.name) is node.op and not (subprograms(node) or node.op.has_effect)


def _is_bulky(node: Node) -> bool:
    return any(is_bulky(x.spec) for x in (*node.inputs, *node.outputs) if isinstance(x, Value))


def drop_dead(program: Program) -> Program:
    live = {x.id for x in names_in(program.outputs)}
    kept = []
    for node in reversed(program.nodes):
        is_check = node.assumed or node.op.is_check
        has_effect = any(one.op.has_effect for one in all_nodes([node]))
        if is_check or has_effect or not live.isdisjoint(x.id for x in node.outputs):
            node = node.op.trim(node, live) if node.op.trim else node
            live.update(x.id for x in names_in(node.inputs))
            kept.append(node)
    return Program(program.inputs, kept[::-1], program.outputs)


def _passes_through(node: Node) -> Any:
    """The input that is the node's result as it stands, if there is one."""
    if node.op.is_identity not in ("always", "if alike") or not is_built_in(node):
        return None
    if not isinstance(source := node.inputs[-1], Value):
        return None
    given, wanted = source.spec, node.outputs[0].spec
    is_alike = (given.shapes, given.dtype) == (wanted.shapes, wanted.dtype)
    is_alike = is_alike and given.shapes is not None and node.attrs.get("order", "K") == "K"
    return source if is_alike or node.op.is_identity == "always" else None


def gives_same_array(node: Node) -> bool:
    return _passes_through(node) is not None


def merge_repeated(program: Program) -> Program:
    """Also drops ops that only rename. After it, a name's kind may be that of an earlier one."""
    renamed: dict[int, Any] = {}
    seen: dict[Any, Node] = {}
    # A large halo is never stored if only one fused loop reads it, so none outlasts a write.
    halos: dict[Any, Node] = {}
    kept = []
    # Where kinds still matter, the value must keep its own name.
    crossing = {x.id for node in program.nodes if node.op.role == TRANSFER for x in node.inputs}
    crossing.update(x.id for x in names_in(program.outputs))
    for node in program.nodes:
        if renamed:
            node = dataclasses.replace(node, inputs=look_up(renamed, node.inputs))
        source = _passes_through(node)
        if source is not None and node.outputs[0].id not in crossing:
            renamed[node.outputs[0].id] = source
            continue
        if node.op.role in WRITES:
            halos.clear()
        is_mergeable = is_built_in(node) and not (node.op.is_repeated and _is_bulky(node))
        if (is_mergeable and not node.assumed) or (node.op.role == SCALAR and node.outputs):
            operands = [x.id if isinstance(x, Name) else (type(x), repr(x)) for x in node.inputs]
            kinds = [x.spec for x in node.outputs if isinstance(x, Value)]
            attrs = node.op.pickle_attrs(node.attrs) if node.attrs else None
            key = node.op, node.device, attrs, node.modes, *operands, *kinds
            first = (halos if node.op.halves and _is_bulky(node) else seen).setdefault(key, node)
            if first is not node:
                renamed.update(zip([x.id for x in node.outputs], first.outputs))
                continue
        kept.append(node)
    return Program(program.inputs, kept, look_up(renamed, program.outputs))


def transpose_products(program: Program) -> Program:
    """In a gradient, `(a @ b).T` becomes `b.T @ a.T`, so that of `x @ w.T` lies as `w` does."""
    readers = Counter(
        x.id for x in names_in([*program.outputs, *[x for n in program.nodes for x in n.inputs]])
    )
    products = {
        n.outputs[0].id: n
        for n in program.nodes
        if n.op is OPS["matmul"] and n.site[2] and not n.attrs
    }
    nodes, replaced = [], set()
    for node in program.nodes:
        is_swap = (
            node.op.form.kind is Kind.VIEW and node.inputs[0].id in products and _is_bulky(node)
        )
        is_swap = is_swap and node.op.form.axes((2,), (2,), node.attrs) == (("ab",), ("ba",))
        product = (
            products[node.inputs[0].id] if is_swap and readers[node.inputs[0].id] == 1 else None
        )
        if product is None or any(len((x.spec.shapes or [()])[0]) != 2 for x in product.inputs):
            nodes.append(node)
            continue
        swapped = [
            name_like(x, x.spec.dtype, tuple(s[::-1] for s in x.spec.shapes), x.spec.replicated)
            for x in product.inputs
        ]
        nodes += [
            dataclasses.replace(node, inputs=[x], outputs=[y])
            for x, y in zip(product.inputs, swapped)
        ]
        nodes.append(dataclasses.replace(product, inputs=swapped[::-1], outputs=node.outputs))
        replaced.add(product)
    return Program(program.inputs, [x for x in nodes if x not in replaced], program.outputs)


def _can_share_bucket(first: Node, node: Node) -> bool:
    same = (node.op, node.device, node.attrs, node.modes)
    return same == (first.op, first.device, first.attrs, first.modes)


def _joined(bucket: Sequence[Node]) -> Node:
    return dataclasses.replace(
        bucket[0],
        inputs=[x for node in bucket for x in node.inputs],
        outputs=[x for node in bucket for x in node.outputs],
        seconds=sum(node.seconds for node in bucket),
    )


def bucket_collectives(program: Program) -> Program:
    """Hold a collective back, with all that needs it, until the last one that can join it."""
    nodes: list[Node] = []
    bucket: list[Node] = []
    waiting: list[Node] = []
    since: dict[Node, bool] = {}  # Those after the bucket's last member, and whether they need it.
    held: set[int] = set()

    def flush() -> None:
        nodes.extend([_joined(bucket), *waiting, *since] if bucket else since)
        for one in (bucket, waiting, since, held):
            one.clear()

    for node in program.nodes:
        needs_bucket = not held.isdisjoint(x.id for x in names_in(node.inputs))
        joins = node.op.is_bucket and not _is_bulky(node)  # Or all would exist at once.
        if joins:
            if bucket and (needs_bucket or not _can_share_bucket(bucket[0], node)):
                flush()
            for other, must_wait in since.items():
                (waiting if must_wait else nodes).append(other)
            since.clear()
            bucket.append(node)
        else:
            since[node] = needs_bucket
        if needs_bucket or joins:
            held.update(x.id for x in node.outputs)
    flush()
    return Program(program.inputs, nodes, program.outputs)


def inline_calls(program: Program) -> Program:
    """It comes after `merge_repeated`, which would undo what `remat` computes a second time."""
    renamed: dict[int, Any] = {}
    nodes = []
    for node in program.nodes:
        if renamed:
            node = dataclasses.replace(node, inputs=look_up(renamed, node.inputs))
        if node.op.kernel is not inlined:
            nodes.append(node)
            continue
        inner = optimise(*subprograms(node))
        names = {x.id: given for x, given in zip(inner.inputs, node.inputs)}
        nodes += [dataclasses.replace(x, inputs=look_up(names, x.inputs)) for x in inner.nodes]
        renamed.update(zip([x.id for x in node.outputs], look_up(names, inner.outputs)))
    inlined_all = Program(program.inputs, nodes, look_up(renamed, program.outputs))
    return drop_dead(inlined_all) if renamed and "dead" in enabled else inlined_all


def inlined() -> None:
    """The kernel of an op whose program takes its place."""


_PASSES = [
    ("dead", drop_dead),
    ("repeated", merge_repeated),
    (None, inline_calls),
    ("transposes", transpose_products),
    ("buckets", bucket_collectives),
]


def optimise(program: Program) -> Program:
    nodes = [node for node in program.nodes if node.op.role != NOTE]
    program = Program(program.inputs, nodes, program.outputs)
    for name, apply_pass in _PASSES:
        if name is None or name in enabled:
            program = apply_pass(program)
    return program
