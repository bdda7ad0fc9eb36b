"""From one device's nodes to the recipe that its workers build their plans from."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from pdev_core.compiler import passes
from pdev_core.compiler import recipe as kinds
from pdev_core.compiler.recipe import Instruction, Recipe
from pdev_core.compiler.stretches import Stretch, in_stretches
from pdev_core.eager.steps import fuses_on
from pdev_core.model.names import is_plugin
from pdev_core.model.op import COLLECTIVE, LARGE, REPLACE, WRITE, WRITES, quicker_kernel
from pdev_core.model.program import (
    Name,
    Node,
    Program,
    all_nodes,
    free_names,
    names_in,
    subprograms,
)
from pdev_core.model.scalars import Scalar
from pdev_core.model.values import Traced, Value


def has_collectives(nodes: Sequence[Node]) -> bool:
    return bool(reach_of(nodes))


def reach_of(nodes: Sequence[Node]) -> int:
    """Which devices take part in their collectives, or 0 if they have none."""
    return sum({x.op.reach(x.attrs) for x in all_nodes(nodes) if x.op.role == COLLECTIVE})


def _operand(x: Any) -> Any:
    return x.id if isinstance(x, Name) else (x,)


def _as_store(node: Node) -> Instruction | None:
    """A write that is a ufunc or a copy into a basic view of its target."""
    store = None if node.op.store is None else node.op.store(**node.attrs)
    if store is None or any(x.spec.shapes is None for x in node.inputs if isinstance(x, Value)):
        return None
    if store.ufunc is None:
        target, source = node.inputs
        if not isinstance(source, Value) or source.spec.dtype != target.spec.dtype:
            return None  # a conversion has rules and errors of its own
    path = [(op.kernel, attrs) for op, attrs in store.path]
    return Instruction(kinds.STORE, store.ufunc, [], [], node.attrs, path=path)


def _kind(node: Node) -> str:
    op = node.op
    shapes = [x.spec.shapes for x in (*node.inputs, *node.outputs) if isinstance(x, Value)]
    if op.role == COLLECTIVE:
        return kinds.COLLECTIVE
    if op.role == WRITE:
        return kinds.MUTATE
    if None in shapes or op.results or node.assumed:
        return kinds.CALL
    if op.shares != "never":
        is_sure = op.shares != "maybe" and len(node.inputs) == 1
        return kinds.VIEW if is_sure else kinds.MAYBE_VIEW
    return kinds.INTO if isinstance(op.kernel, np.ufunc) and not node.attrs else kinds.CALL


def _control(node: Node) -> Instruction:
    """Only a loop has `carried` state, which its body, the last program, may change in place."""
    *others, last = map(passes.optimise, subprograms(node))
    recipes = [lower(program, (), is_transaction=False) for program in others]
    recipes.append(lower(last, node.attrs.get("carried", ()), is_transaction=False))
    attrs = {name: x for name, x in node.attrs.items() if name != "programs"}
    return Instruction(kinds.CONTROL, node.op.kernel, [], [], attrs, recipes=recipes)


def _action(node: Node) -> Instruction:
    """What the node does, without its registers and its origin."""
    if subprograms(node):
        return _control(node)
    if node.op.role == WRITE and (store := _as_store(node)):
        return store
    if passes.gives_same_array(node):
        return Instruction(kinds.SAME, None, [], [], {})
    if len(node.outputs) == 1 and (
        kernel := quicker_kernel(node.op, node.attrs, node.outputs[0].spec)
    ):
        return Instruction(kinds.CALL, kernel, [], [], node.attrs)
    shortcut = None if node.assumed else node.op.shortcut
    return Instruction(_kind(node), node.op.kernel, [], [], node.attrs, shortcut=shortcut)


def _instruction(node: Node) -> Instruction:
    inputs = node.inputs[1:] if node.op.role == REPLACE else node.inputs
    step = _action(node)
    step.args, step.outs = list(map(_operand, inputs)), [x.id for x in node.outputs]
    step.name, step.site, step.modes = node.op.name, node.site, node.modes
    step.several, step.assumed = node.op.results is not None, node.assumed
    step.form = node.op.form
    step.is_built_in = passes.is_built_in(node)
    return step


def _is_arithmetic(node: Node) -> bool:
    """Whether it can raise only by `errstate`. Integer powers and overflowing scalars can too."""
    is_ufunc = isinstance(node.op.kernel, np.ufunc) or _as_store(node) is not None
    return is_ufunc and node.outputs[0].spec.dtype.kind in "fb"


def _with_updates_last(program: Program, held: Sequence[int]) -> Program:
    """A large array is changed in place only after all that may fail, so that goes first."""
    large = {x.id for x in map(program.inputs.__getitem__, held) if x.spec.size >= LARGE}
    updates = (
        i for i, x in enumerate(program.nodes) if x.op.role in WRITES and x.inputs[0].id in large
    )
    start, needed = next(updates, len(program.nodes)), set[int]()
    early: list[Node] = []
    late: list[Node] = []
    for node in reversed(program.nodes[start:]):
        if _is_harmless(node) and needed.isdisjoint(x.id for x in node.outputs):
            late.append(node)
        else:
            early.append(node)
            needed.update(x.id for x in names_in(node.inputs))
    nodes = [*program.nodes[:start], *early[::-1], *late[::-1]]
    return Program(program.inputs, nodes, program.outputs)


def _is_harmless(node: Node) -> bool:
    if node.op.role == COLLECTIVE or not node.outputs or node.outputs[0].spec.dtype is None:
        return False
    return node.op.role == REPLACE or passes.gives_same_array(node) or _is_arithmetic(node)


def _fused(stretch: Stretch, wanted: Collection[int]) -> Instruction:
    args = [x.id for x in free_names(stretch.nodes, ())]
    made = [node.outputs[0].id for node in stretch.nodes]
    places = {x: place for place, x in enumerate([*args, *made])}
    body = []
    for node, size in zip(stretch.nodes, stretch.sizes):
        kind = kinds.MUTATE if node.op.role == WRITE else kinds.CALL
        operands = [places[x.id] if isinstance(x, Name) else (x,) for x in node.inputs]
        step = Instruction(kind, node.op.kernel, operands, [places[node.outputs[0].id]], node.attrs)
        step.name, step.site, step.modes, step.size = node.op.name, node.site, node.modes, size
        step.may_fail = size > 0 and not _is_arithmetic(node)
        body.append(step)
    outs = [x for x, size in zip(made, stretch.sizes) if size and x in wanted]
    step = Instruction(kinds.FUSED, None, args, outs, {"results": [places[x] for x in outs]})
    step.body, step.name, step.site = body, body[-1].name, body[-1].site
    return step


def _instructions(program: Program, items: Sequence[Node | Stretch]) -> list[Instruction]:
    wanted, steps = {x.id for x in names_in(program.outputs)}, []
    for item in reversed(items):
        steps.append(_fused(item, wanted) if isinstance(item, Stretch) else _instruction(item))
        wanted.update(steps[-1].reads)
    return steps[::-1]


def _shows_layout(node: Node) -> bool:
    """Whether it reads its input in memory order, as `ravel` and `reshape` can."""
    return node.op.shares == "maybe" and node.attrs.get("order") in ("K", "A")


def _passes_for(program: Program) -> frozenset[str]:
    """Workers of other types pack nothing, and their peers must make the same calls."""
    groups = {node.device._group for node in program.nodes}
    is_mixed = any(is_plugin(name) for group in groups for name in group.leaves)
    unfit = {"packing"} if is_mixed else set()
    return frozenset(passes.enabled - unfit - (set() if all(map(fuses_on, groups)) else {"calls"}))


def lower(program: Program, held: Sequence[int], is_transaction: bool) -> Recipe:
    """The inputs at the positions `held` may be changed in place, and are replaced by the last
    outputs. In a transaction, they are left as they were if anything fails."""
    program = _with_updates_last(program, held) if is_transaction else program
    constants = {x.id for x in program.inputs if is_transaction and type(x) not in (Traced, Scalar)}
    items = in_stretches(program, constants) if "fusion" in passes.enabled else program.nodes
    nodes = [*program.nodes, *(item for item in items if isinstance(item, Node))]
    everything = [*program.inputs, *(x for node in nodes for x in node.outputs)]
    instructions = _instructions(program, items)
    if any(map(_shows_layout, program.nodes)):  # buffers are in C order, so let NumPy allocate
        for step in [step for step in instructions if step.kind == kinds.INTO]:
            step.kind = kinds.CALL
    return Recipe(
        instructions=instructions,
        outlines={x.id: (x.spec.shapes, x.spec.dtype) for x in everything if isinstance(x, Value)},
        inputs=[x.id for x in program.inputs],
        constants=constants,
        floats={x.id for x in program.inputs if type(x) is Scalar and type(x.value) is float},
        outputs=[x.id for x in names_in(program.outputs)],
        held=list(held),
        is_transaction=is_transaction,
        passes=_passes_for(program),
    )
