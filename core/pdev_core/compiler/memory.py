"""How much memory a program takes at most, worked out from its plan with no data."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from pdev_core.compiler import passes
from pdev_core.compiler import recipe as kinds
from pdev_core.compiler.lowering import lower
from pdev_core.compiler.plans.buffers import last_uses
from pdev_core.compiler.plans.plan import drafted
from pdev_core.compiler.recipe import Recipe
from pdev_core.model.devices import Device
from pdev_core.model.op import SCALAR, TRANSFER
from pdev_core.model.program import Program, free_names, names_in


def _beyond_inputs(recipe: Recipe, rank: int) -> int:
    """A plan's buffers are always there. Other arrays last from their op to their last use."""
    draft = drafted(recipe, rank, functools.partial(np.empty, dtype=np.uint8))  # It touches none.
    buffers = {x.ctypes.data: x.nbytes for x in draft.buffers.values()}
    fixed = [x for step in draft.setup if step.kind != kinds.VIEW for x in step.outs]
    always = sum(buffers.values()) + sum(
        draft.nbytes.get(x, 0) for x in {*fixed} - draft.buffers.keys()
    )
    live: dict[int, int] = {}
    leaving, peak = set(map(draft.root, draft.outputs)), 0
    for step, ending in zip(draft.instructions, last_uses(draft)):
        is_new = not step.in_place and step.kind not in (kinds.VIEW, kinds.MAYBE_VIEW)
        made = {x: draft.nbytes.get(x, 0) for x in step.outs if is_new and x not in draft.buffers}
        for x in step.lent:  # A result takes its place.
            same = [out for out, nbytes in made.items() if nbytes == draft.nbytes[x]]
            made.update(dict.fromkeys(same[:1], 0))
        live |= made
        inner = [_beyond_inputs(one, rank) for one in step.recipes]
        peak = max(peak, sum(live.values()) + sum(inner))
        for x in {*ending} - leaving:
            live.pop(x, None)
    return always + peak


def peak_bytes(program: Program, written: Sequence[int], device: Device) -> tuple[int, ...]:
    """For each of the device's workers, with the inputs and the results."""
    program = passes.optimise(program)
    nodes = [x for x in program.nodes if x.device == device and x.op.role not in (SCALAR, TRANSFER)]
    made = {x.id for node in nodes for x in node.outputs}
    count = len(program.outputs) - len(written)
    pairs = [
        (program.inputs[i], x) for i, x in zip(written, program.outputs[count:]) if x.id in made
    ]
    results = [x for x in names_in(program.outputs[:count]) if x.id in made]
    inputs = {x.id: x for x in [*[old for old, _ in pairs], *free_names(nodes, ())]}
    part = Program([*inputs.values()], nodes, results + [final for _, final in pairs])
    peaks = []
    for rank in range(device._group.size):
        recipe = lower(part, range(len(pairs)), True)
        outlines = [recipe.outlines[x] for x in inputs.keys() & recipe.outlines.keys()]
        given = sum(
            math.prod(shapes[rank]) * t.itemsize
            for shapes, t in outlines
            if shapes and t is not None
        )
        peaks.append(given + _beyond_inputs(recipe, rank))
    return tuple(peaks)
