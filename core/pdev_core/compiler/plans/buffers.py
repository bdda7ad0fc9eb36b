"""Give each intermediate result a buffer that is allocated once, and shared with others in turn."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from pdev_core.base.arrays import Array
from pdev_core.compiler import recipe as kinds
from pdev_core.compiler.draft import Draft, is_elementwise
from pdev_core.compiler.recipe import Instruction

Allocator = Callable[[int], Array]
ALIGNMENT = 64


def aligned(nbytes: int) -> Array:
    memory = np.empty(nbytes + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:nbytes]


def last_uses(draft: Draft) -> list[list[int]]:
    """For each instruction, the roots whose memory no later one touches."""
    last = {
        draft.roots.get(x, x): position
        for position, step in enumerate(draft.instructions)
        for x in (*step.reads, *step.outs)
    }
    endings: list[list[int]] = [[] for _ in draft.instructions]
    for root, position in last.items():
        endings[position].append(root)
    return endings


def assign_buffers(draft: Draft, allocate_shared: Allocator) -> None:
    """`allocate_shared` gives memory that a collective can read with no copy."""
    steps, endings = draft.instructions, last_uses(draft)
    leaving = set(map(draft.root, draft.outputs))  # a later call must not overwrite these
    sent = {draft.root(x) for s in steps if s.kind == kinds.COLLECTIVE for x in s.reads}
    free: defaultdict[tuple[int, bool], list[Array]] = defaultdict(list)
    taken: dict[int, tuple[Any, Array]] = {}

    def release(root: int) -> None:
        if root in taken:
            key, memory = taken.pop(root)
            free[key].append(memory)

    def take(out: int) -> None:
        key = nbytes, is_sent = draft.nbytes[out], out in sent
        memory = free[key].pop() if free[key] else (allocate_shared if is_sent else aligned)(nbytes)
        taken[out] = key, memory
        draft.buffers[out] = np.ndarray(*_outline(draft, out), memory)

    for step, ending in zip(steps, endings):
        if step.kind == kinds.INTO and not step.in_place:
            for root in ending:
                if root in taken and _can_overwrite(draft, step, root):
                    release(root)
            for out in step.outs:
                if out not in leaving and out not in draft.buffers:
                    take(out)
        for root in ending:
            release(root)


def _can_overwrite(draft: Draft, step: Instruction, root: int) -> bool:
    """Whether the result may go where this input lies: each element is read only for its own."""
    is_alike = is_elementwise(step) and _outline(draft, root) == _outline(draft, step.outs[0])
    return is_alike and root not in map(draft.roots.get, step.reads)


def _outline(draft: Draft, register: int) -> tuple[Any, Any]:
    return draft.shapes[register], draft.dtypes[register]


def fix_views(draft: Draft) -> None:
    """A view of a buffer is the same in every call."""
    fixed, rest = set(draft.buffers), []
    for step in draft.instructions:
        if step.kind == kinds.VIEW and step.args[0] in fixed:
            fixed.update(step.outs)
            draft.setup.append(step)
        else:
            rest.append(step)
    draft.instructions = rest
