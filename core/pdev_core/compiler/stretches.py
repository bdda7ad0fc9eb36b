"""Which of a program's nodes are fused. A *stretch* of them becomes one instruction."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pdev_core.eager.steps import fused_size, has_large_halves
from pdev_core.model.op import LARGE, LONGEST_STRETCH
from pdev_core.model.program import Node, Program, name_like, names_in
from pdev_core.model.values import Value


class Stretch(NamedTuple):
    nodes: list[Node]
    sizes: list[int]
    cut_by: Node | None  # The node that needs its results, and could not join it.


def _in_halves(node: Node) -> Iterator[Node]:
    if node.op.halves is None or not has_large_halves(node.op, node.device._group, node.inputs):
        yield node
        return
    exchange, attach = node.op.halves
    assert exchange.rule is not None
    outlines = exchange.rule(*[x.spec for x in node.inputs], **node.attrs)
    margins = [name_like(x, dtype, shapes) for x, (shapes, dtype) in zip(node.inputs, outlines)]
    yield dataclasses.replace(node, op=exchange, outputs=margins)
    for x, own, result in zip(node.inputs, margins, node.outputs):
        yield dataclasses.replace(node, op=attach, inputs=[x, own], outputs=[result])


def _size(node: Node) -> int | None:
    specs = [x.spec for x in node.outputs if isinstance(x, Value)]
    if node.assumed or len(specs) != 1:
        return None
    return fused_size(node.op, node.device._group, node.inputs, specs[0])


def _closed(nodes: Sequence[tuple[Node, int]], later: set[int], cut_by: Any) -> Iterator[Any]:
    """Views that later nodes read are made after the stretch, from arrays that it has stored."""
    needed, after, inside = set(later), list[Node](), list[tuple[Node, int]]()
    read_inside: set[int] = set()
    for node, size in reversed(nodes):
        reads, (result,) = [x.id for x in names_in(node.inputs)], node.outputs
        if not size and result.id in needed:
            after.insert(0, node)
            needed.update(reads)
        if size or result.id in read_inside:
            inside.insert(0, (node, size))
            read_inside.update(reads)
    if inside:
        yield Stretch([node for node, _ in inside], [size for _, size in inside], cut_by)
    yield from after


def in_stretches(program: Program, constants: set[int]) -> list[Node | Stretch]:
    """A node that needs nothing of the open stretch goes before it, and leaves it open."""
    order: list[Any] = []
    members: list[tuple[Node, int]] = []
    made, constants = set[int](), set(constants)
    for original, node in [(x, half) for x in program.nodes for half in _in_halves(x)]:
        reads = {x.id for x in names_in(node.inputs)}
        size, follows = _size(node), not made.isdisjoint(reads)
        if constants >= reads:  # A plan computes it once.
            constants.update(x.id for x in node.outputs)
            size = None
        is_large_view = size == 0 and node.outputs[0].spec.size >= LARGE
        joins = size is not None and (size >= LARGE or follows or is_large_view)
        if (follows and not joins) or len(members) >= LONGEST_STRETCH:
            order.append((members, original))
            members, made = [], set()
        if joins and size is not None:
            members.append((node, size))
            made.add(node.outputs[0].id)
        else:
            order.append(node)
    later, result = {x.id for x in names_in(program.outputs)}, list[Any]()
    for item in reversed([*order, (members, None)]):
        result += reversed([item] if type(item) is Node else [*_closed(item[0], later, item[1])])
        for node in [item] if type(item) is Node else [node for node, _ in item[0]]:
            later.update(x.id for x in names_in(node.inputs))
    return result[::-1]
