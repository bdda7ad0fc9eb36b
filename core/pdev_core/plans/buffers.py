"""Give each intermediate result a buffer that is allocated once, and shared with others in turn."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from pdev_core.arrays import Array
from pdev_core.plans import recipe as kinds
from pdev_core.plans.draft import Draft, is_elementwise

Allocator = Callable[[int], Array]
ALIGNMENT = 64


def aligned(nbytes: int) -> Array:
    memory = np.empty(nbytes + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:nbytes]


def last_uses(draft: Draft) -> dict[int, int]:
    """For each root, the position of the last instruction that touches its memory."""
    return {
        draft.root(x): position
        for position, step in enumerate(draft.instructions)
        for x in (*step.reads, *step.outs)
    }


def assign_buffers(draft: Draft, allocate_shared: Allocator) -> None:
    """`allocate_shared` gives memory that a collective can read with no copy."""
    last, steps = last_uses(draft), draft.instructions
    leaving = set(map(draft.root, draft.outputs))  # a later call must not overwrite these
    sent = {draft.root(x) for s in steps if s.kind == kinds.COLLECTIVE for x in s.reads}
    free: defaultdict[tuple[int, bool], list[Array]] = defaultdict(list)
    taken: dict[int, tuple[Any, Array]] = {}

    def release(root: int) -> None:
        if root in taken:
            key, memory = taken.pop(root)
            free[key].append(memory)

    for position, step in enumerate(steps):
        touched = [*step.reads, *step.outs]
        ending = [root for root in map(draft.root, touched) if last[root] == position]
        if step.kind in (kinds.INTO, kinds.BLOCKS) and not step.in_place:
            for x in step.reads if is_elementwise(step) else ():
                alike = x in taken and _outline(draft, x) == _outline(draft, step.outs[0])
                only_way = all(y == x or draft.root(y) != x for y in step.reads)
                if alike and only_way and x in ending:
                    release(x)
            for out in [
                out for out in step.outs if out not in leaving and out not in draft.buffers
            ]:
                key = draft.nbytes(out), out in sent
                memory = free[key].pop() if free[key] else None
                if memory is None:
                    memory = (allocate_shared if out in sent else aligned)(key[0])
                taken[out] = key, memory
                draft.buffers[out] = np.ndarray(*_outline(draft, out), memory)
        for root in ending:
            release(root)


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
