"""From one device's nodes to the recipe that its workers build their plans from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from pdev_core.names import is_plugin
from pdev_core.op import OPS, Op
from pdev_core.ops import indexing
from pdev_core.plans import recipe as kinds
from pdev_core.plans.recipe import Instruction, Recipe
from pdev_core.runtime.member import COLLECTIVE, REPLACE, WRITE
from pdev_core.tracing import passes
from pdev_core.tracing.program import Name, Node, Program, all_nodes, names_in, subprograms
from pdev_core.tracing.scalars import Scalar
from pdev_core.values import Traced, Value


def has_collectives(nodes: Sequence[Node]) -> bool:
    return any(node.op.role == COLLECTIVE for node in all_nodes(nodes))


def _operand(x: Any) -> Any:
    return x.id if isinstance(x, Name) else (x,)


def _as_store(node: Node) -> Instruction | None:
    """A write that is a ufunc or a copy into a basic view of its target."""
    op, attrs, path = node.op, node.attrs, []
    if op.name == "write_through_view":
        if any(count or step.shares != "always" for step, count, _ in attrs["path"]):
            return None
        path = [(step.kernel, step_attrs) for step, _, step_attrs in attrs["path"]]
        op, attrs = attrs["op"], attrs["attrs"]
    target, *operands = node.inputs
    function = None
    if op is indexing.SET and len(operands) == 1 and bool not in map(type, attrs["pattern"]):
        pattern = attrs["pattern"]
        pattern = pattern if any(item is ... for item in pattern) else (*pattern, ...)
        path.append((indexing.SLICE.kernel, {"pattern": pattern}))
    elif op.role == WRITE and isinstance(getattr(OPS.get(op.name), "kernel", None), np.ufunc):
        function = OPS[op.name].kernel
    elif op.role != REPLACE:
        return None
    if not all(x.spec.shapes is not None for x in node.inputs if isinstance(x, Value)):
        return None
    if (
        function is None
        and getattr(getattr(operands[0], "spec", 0), "dtype", 0) != target.spec.dtype
    ):
        return None  # a conversion has rules and errors of its own
    return Instruction(kinds.STORE, function, [], [], {}, path=path)


def _kind(node: Node) -> str:
    op: Op = node.op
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


def _instruction(node: Node) -> Instruction:
    inputs, attrs = node.inputs, node.attrs
    instruction = _as_store(node) if node.op.role == WRITE else None
    if instruction is None:
        inputs = inputs[1:] if node.op.role == REPLACE else inputs
        if passes.gives_same_array(node):
            instruction = Instruction(kinds.SAME, None, [], [], {})
        else:
            instruction = Instruction(_kind(node), node.op.kernel, [], [], attrs)
    if programs := subprograms(node):
        carried = attrs.get("carried", ())
        recipes = [
            lower(program, held=carried if last else (), is_transaction=False)
            for program, last in zip(map(passes.optimise, programs), (False, True))
        ]
        instruction = Instruction(kinds.CONTROL, node.op.kernel, [], [], {}, recipes=recipes)
        instruction.attrs = {"carried": carried}
    instruction.args = list(map(_operand, inputs))
    instruction.outs = [x.id for x in node.outputs]
    instruction.several = node.op.results is not None
    instruction.name, instruction.site, instruction.modes = node.op.name, node.site, node.modes
    instruction.is_built_in, instruction.assumed = passes.is_built_in(node), node.assumed
    return instruction


def _shows_layout(node: Node) -> bool:
    return node.op.name in ("ravel", "reshape") and node.attrs.get("order") in ("K", "A")


def _passes_for(program: Program) -> frozenset[str]:
    """Workers of other types pack nothing, and their peers must make the same calls."""
    groups = {node.device._group for node in program.nodes}
    is_mixed = any(is_plugin(name) for group in groups for name in group.leaves)
    return frozenset(passes.enabled - {"packing"} if is_mixed else passes.enabled)


def lower(program: Program, held: Sequence[int], is_transaction: bool) -> Recipe:
    """The inputs at the positions `held` may be changed in place, and are replaced by the last
    outputs. In a transaction, they are left as they were if anything fails."""
    everything = [*program.inputs, *(x for node in program.nodes for x in node.outputs)]
    instructions = list(map(_instruction, program.nodes))
    if any(map(_shows_layout, program.nodes)):  # buffers are in C order, so let NumPy allocate
        for step in [step for step in instructions if step.kind == kinds.INTO]:
            step.kind = kinds.CALL
    return Recipe(
        instructions=instructions,
        outlines={x.id: (x.spec.shapes, x.spec.dtype) for x in everything if isinstance(x, Value)},
        inputs=[x.id for x in program.inputs],
        constants={
            x.id for x in program.inputs if is_transaction and type(x) not in (Traced, Scalar)
        },
        floats={x.id for x in program.inputs if type(x) is Scalar and type(x.value) is float},
        outputs=[x.id for x in names_in(program.outputs)],
        held=list(held),
        is_transaction=is_transaction,
        passes=_passes_for(program),
    )
