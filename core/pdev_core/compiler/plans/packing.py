"""Lay the small arrays of an all-reduce end to end, so that one NumPy call serves them all.

What is then done alike to each result, such as scaling it by a learning rate, is done once too.
"""

from __future__ import annotations

import dataclasses
import math
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from pdev_core.compiler import recipe as kinds
from pdev_core.compiler.draft import Draft, copy_into, elementwise, is_elementwise, readers_of
from pdev_core.compiler.plans.buffers import aligned
from pdev_core.compiler.recipe import Instruction
from pdev_core.model import forms
from pdev_core.model.forms import Kind

_MOST_BYTES = 64 << 10


def _lay_out(draft: Draft, members: Sequence[int]) -> int:
    """Give these registers the pieces of one buffer of their own. Returns the whole's register."""
    dtype, sizes = draft.dtypes[members[0]], [math.prod(draft.shapes[x]) for x in members]
    whole = draft.new_register((sum(sizes),), dtype)
    flat = draft.buffers[whole] = aligned(draft.nbytes[whole]).view(dtype)
    for x, piece in zip(members, np.split(flat, np.cumsum(sizes[:-1]))):
        draft.buffers[x] = piece.reshape(draft.shapes[x])
    return whole


def _is_worth_packing(draft: Draft, step: Instruction) -> bool:
    if (
        step.kind != kinds.COLLECTIVE
        or step.form.kind is not Kind.ELEMENTWISE
        or len(step.args) < 2
    ):
        return False
    dtypes = {draft.dtypes.get(x) for x in (*step.args, *step.outs)}
    dtype = dtypes.pop()
    is_uniform = not dtypes and dtype is not None and dtype.kind == "f"
    return is_uniform and sum(draft.nbytes[x] for x in step.args) <= _MOST_BYTES


def _treatment(draft: Draft, step: Instruction, member: int, ready: set[int]) -> Any:
    """What an elementwise instruction does to `member`, if its other operands are scalars."""
    if not is_elementwise(step) or draft.dtypes[step.outs[0]] != draft.dtypes[member]:
        return None
    others = [x for x in step.reads if x != member]
    if draft.shapes[step.outs[0]] != draft.shapes[member] or not ready.issuperset(others):
        return None
    if any(draft.shapes.get(x) for x in others):
        return None
    # Constants are compared by their bytes, which tell 1 from 1.0, and 0.0 from -0.0.
    operands = [None if x == member else pickle.dumps(x) for x in step.args]
    return step.function, step.modes, *operands


def pack_small_buckets(draft: Draft) -> None:
    buckets = {step for step in draft.instructions if _is_worth_packing(draft, step)}
    if not buckets:
        return
    makers = {x: step for step in draft.instructions for x in step.outs}
    readers = readers_of(draft)
    ready, outputs = {*draft.recipe.inputs, *draft.constants}, set(draft.outputs)
    merged: set[Instruction] = set()
    steps, draft.instructions = draft.instructions, []

    def emit(like: Instruction, **changes: Any) -> None:
        draft.instructions.append(dataclasses.replace(like, ranks=None, **changes))

    def emit_copy(like: Instruction, source: int, target: int) -> None:
        draft.instructions.append(elementwise(like, copy_into, [source], target))

    for step in steps:
        ready.update(step.outs)
        if step in merged:
            continue
        if step not in buckets:
            draft.instructions.append(step)
            continue
        sent: list[int] = []
        for x in step.args:
            if x in sent or x in draft.buffers or x not in makers or makers[x].kind != kinds.INTO:
                source, x = x, draft.new_register(draft.shapes[x], draft.dtypes[x])
                emit_copy(step, source, x)
            sent.append(x)
        whole, members = _lay_out(draft, sent), step.outs
        total = draft.new_register(draft.shapes[whole], draft.dtypes[whole])
        emit(step, args=[whole], outs=[total])
        is_scaled = outputs.isdisjoint(members) and all(len(readers[x]) == 1 for x in members)
        forms = {_treatment(draft, readers[x][0], x, ready) if is_scaled else None for x in members}
        if len(forms) == 1 and None not in forms:
            followers = [readers[x][0] for x in members]
            args = [total if x == members[0] else x for x in followers[0].args]
            emit(followers[0], args=args, outs=[_lay_out(draft, [f.outs[0] for f in followers])])
            merged.update(followers)
        else:
            emit_copy(step, total, _lay_out(draft, members))


def copy_out_of_buffers(draft: Draft) -> None:
    """A later call would overwrite an output that lies in a packed buffer."""
    outputs = []
    for x in draft.outputs:
        if draft.root(x) in draft.buffers:
            source, x = x, draft.new_register(draft.shapes[x], draft.dtypes[x])
            draft.instructions.append(
                Instruction(kinds.INTO, copy_into, [source], [x], {}, forms.ELEMENTWISE)
            )
        outputs.append(x)
    draft.outputs = outputs
