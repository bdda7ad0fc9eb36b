"""Make each write a change in place where nothing can tell, and elsewhere a copy first."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np

from pdev_core.compiler import recipe as kinds
from pdev_core.compiler.draft import Draft, can_fail, copy_into, elementwise
from pdev_core.compiler.recipe import Instruction

_VIEWS = (kinds.VIEW, kinds.MAYBE_VIEW)


def _last_reads(draft: Draft) -> dict[int, int]:
    """For each register that is no view: the last instruction that reads it, or a view of it."""
    roots: dict[int, int] = {}
    last: dict[int, int] = {}
    for position, step in enumerate(draft.instructions):
        last.update({roots.get(x, x): position for x in step.reads})
        if step.kind in _VIEWS:
            roots[step.outs[0]] = roots.get(step.args[0], step.args[0])
    last.update({roots.get(x, x): len(draft.instructions) for x in draft.outputs})
    return last


def _copy(x: Any) -> Any:
    return np.array(x, order="K")


def place_writes(draft: Draft) -> None:
    """Afterwards, a write's result has its target's register, so instructions keep their order."""
    recipe, steps = draft.recipe, draft.instructions
    last_reads = _last_reads(draft)
    last_failure = max([i for i, step in enumerate(steps) if can_fail(draft, step)], default=-1)
    held = {recipe.inputs[position] for position in recipe.held}
    owned: set[int] = set()  # registers whose memory the plan made, and nothing else has
    renamed: dict[int, int] = {}
    draft.instructions = []
    for position, step in enumerate(steps):
        original = step.args[:]
        step.rename(renamed)
        if step.kind in (kinds.STORE, kinds.MUTATE):
            target = step.args[0]
            is_held = target in held and (position >= last_failure or not recipe.is_transaction)
            is_free = (target in owned or is_held) and last_reads[original[0]] == position
            if step.kind == kinds.MUTATE:  # only ufuncs and copies promise to handle overlap
                is_free = is_free and target not in map(draft.root, step.reads[1:])
            is_free = is_free and "in place" in recipe.passes
            if is_free and target in held:
                draft.claimed.add(target)
            result = _write(draft, step, is_free)
            renamed[step.outs[0]] = result
            owned.add(result)
            continue
        if step.kind in _VIEWS:
            draft.roots[step.outs[0]] = draft.root(step.args[0])
        elif step.kind == kinds.INTO and step.outs[0] not in draft.buffers:
            owned.add(step.outs[0])
        elif step.kind == kinds.FUSED:
            owned.update(step.outs)
            is_safe = position > last_failure or not recipe.is_transaction
            if is_safe and "in place" in recipe.passes:
                pairs = zip(original, step.args)
                step.lent = [x for old, x in pairs if x in held and last_reads.get(old) == position]
        draft.instructions.append(step)
    draft.outputs = [renamed.get(x, x) for x in draft.outputs]


def _write(draft: Draft, step: Instruction, is_free: bool) -> int:
    def emit(kind: str, function: Any, args: list[Any], outs: list[int]) -> None:
        changed = dataclasses.replace(step, kind=kind, function=function, args=args, outs=outs)
        draft.instructions.append(changed)

    def emit_into(function: Any, args: list[Any], out: int, in_place: bool = False) -> None:
        draft.instructions.append(elementwise(step, function, args, out))
        draft.instructions[-1].in_place = in_place

    target: int = step.args[0]
    operands, result = step.args[1:], step.outs[0]
    if not is_free:
        if step.kind == kinds.STORE and step.function is not None and not step.path:
            emit_into(step.function, step.args, result)
            return result
        if result in draft.shapes:
            emit_into(copy_into, [target], result)
        else:
            emit(kinds.CALL, _copy, [target], [result])
        target = result
    draft.mutated.add(target)
    if step.kind == kinds.MUTATE:
        emit(kinds.MUTATE, step.function, [target, *operands], [])
        return target
    view = target
    for kernel, attrs in step.path:
        # Never touched, and not a stand-in, which `view` could not give another item size.
        outline = kernel(np.empty(draft.shapes[view], draft.dtypes[view]), **attrs)
        parent, view = view, draft.new_register(outline.shape, outline.dtype)
        draft.roots[view] = target
        emit(kinds.VIEW, functools.partial(kernel, **attrs), [parent], [view])
    if step.function is None:
        emit_into(copy_into, operands, view, in_place=True)
    else:
        emit_into(step.function, [view, *operands], view, in_place=True)
    return target
