"""Run chains of elementwise ops a few rows at a time, so that what lies between stays in cache."""

from __future__ import annotations

import dataclasses
from collections import Counter

from pdev_core.compiler import recipe as kinds
from pdev_core.compiler.draft import Draft, can_fail, copy_into, is_elementwise
from pdev_core.compiler.recipe import Instruction

BLOCK_BYTES = 512 << 10


class _Chain:
    """Invariant: memory that the chain writes is reached through one register only. So a block of
    rows never depends on another block."""

    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self.steps: list[Instruction] = []
        self._ways: dict[int, set[int]] = {}  # for each root, the registers that reach it
        self._written: set[int] = set()
        self._made: set[int] = set()

    def add(self, step: Instruction) -> bool:
        draft, (out,) = self.draft, step.outs
        if self.steps and draft.shapes[out] != draft.shapes[self.steps[0].outs[0]]:
            return False
        ways: dict[int, set[int]] = {}
        for register in (*step.reads, out):
            root = draft.root(register)
            ways.setdefault(root, set(self._ways.get(root, ()))).add(register)
        written = [root for root in ways if root in self._written or root == draft.root(out)]
        if any(len(ways[root]) > 1 for root in written):
            return False
        self._ways.update(ways)
        self._written.add(draft.root(out))
        self._made.update([] if step.in_place else [out])
        self.steps.append(step)
        return True

    def can_wait_for(self, step: Instruction) -> bool:
        """Whether an instruction that follows the chain so far may run before it."""
        if step.kind == kinds.VIEW:
            return self.draft.root(step.args[0]) not in self._made
        changes = step.in_place or step.kind == kinds.MUTATE
        if changes or can_fail(self.draft, step):
            return False
        return self._written.isdisjoint(map(self.draft.root, step.reads))


def _is_large(draft: Draft, step: Instruction) -> bool:
    if not is_elementwise(step) or draft.nbytes[step.outs[0]] < BLOCK_BYTES:
        return False
    shape = draft.shapes[step.outs[0]]
    fits = all(len(draft.shapes.get(x, ())) <= len(shape) for x in step.reads)
    return fits and len(shape) > 0 and not can_fail(draft, step)


def _without_last_copies(steps: list[Instruction], uses: Counter[int]) -> list[Instruction]:
    """A result that is only copied somewhere is made there."""
    kept: list[Instruction] = []
    for step in steps:
        is_copy = step.function is copy_into and kept and not kept[-1].in_place
        if is_copy and step.args == kept[-1].outs and uses[step.args[0]] == 1:
            kept[-1] = dataclasses.replace(kept[-1], outs=step.outs, in_place=step.in_place)
        else:
            kept.append(step)
    return kept


def _as_one(chain: _Chain, uses: Counter[int]) -> list[Instruction]:
    if not chain.steps:
        return []
    body = _without_last_copies(chain.steps, uses)
    inside = Counter(x for step in body for x in step.reads)
    made = [step.outs[0] for step in body if not step.in_place]
    touched = [x for step in body for x in (*step.reads, *step.outs)]
    args = list(dict.fromkeys(touched).keys() - set(made))
    outs = [x for x in made if uses[x] > inside[x]]
    return [
        dataclasses.replace(
            body[0], kind=kinds.BLOCKS, args=args, outs=outs, body=body, in_place=False
        )
    ]


def run_in_blocks(draft: Draft) -> None:
    large = {step for step in draft.instructions if _is_large(draft, step)}
    if not large:
        return
    uses = Counter(x for step in draft.instructions for x in step.reads)
    uses.update(x for step in draft.instructions if step.in_place for x in step.outs)
    uses.update(draft.outputs)
    done: list[Instruction] = []
    chain = _Chain(draft)
    for step in draft.instructions:
        is_large = step in large
        if is_large and chain.add(step):
            continue
        if chain.steps and (is_large or not chain.can_wait_for(step)):
            done += _as_one(chain, uses)
            chain = _Chain(draft)
            if is_large and chain.add(step):
                continue
        done.append(step)
    draft.instructions = done + _as_one(chain, uses)
