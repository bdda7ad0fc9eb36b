"""A plan while it is being built for one device."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from typing import Any

from pdev_core.base.arrays import DType, Shape
from pdev_core.compiler import recipe as kinds
from pdev_core.compiler.recipe import Instruction, Recipe
from pdev_core.model import forms
from pdev_core.model.attributes import localize
from pdev_core.model.forms import Kind, Ranks


class Draft:
    """It changes the recipe's instructions, so a recipe makes one draft."""

    def __init__(self, recipe: Recipe, rank: int) -> None:
        self.recipe = recipe
        self.shapes: dict[int, Shape] = {}
        self.dtypes: dict[int, DType] = {}
        self.nbytes: dict[int, int] = {}
        self._ranks: dict[int, int] = {}  # It has -1 for an array of unknown shape.
        for register, (shapes, dtype) in recipe.outlines.items():
            self._ranks[register] = -1 if shapes is None else len(shapes[rank])
            if shapes is not None and dtype is not None:
                self._describe(register, shapes[rank], dtype)
        self.setup: list[Instruction] = []  # run once, in the first call
        self.instructions: list[Instruction] = []
        self.outputs = recipe.outputs
        self.constants = set(recipe.constants)
        self.roots: dict[int, int] = {}  # for each view, the register that owns its memory
        self.claimed: set[int] = set()  # the inputs that are changed in place
        self.mutated: set[int] = set()  # every root that is
        self.buffers: dict[int, Any] = {}  # by register
        self._fresh = itertools.count(-1, -1)
        same: dict[int, int] = {}
        for step in recipe.instructions:
            step.rename(same)
            for one in [one for one in (step, *step.body) if one.attrs or one.path]:
                one.attrs, one.path = localize((one.attrs, one.path), rank)
            if step.kind == kinds.SAME:
                same[step.outs[0]] = step.args[0]
            else:
                step.ranks = self._ranks_of(step)
                self.instructions.append(step)
        self.outputs = [same.get(x, x) for x in self.outputs]

    def _ranks_of(self, step: Instruction) -> tuple[Ranks, Ranks] | None:
        """None for a bucket of several arrays too, which have no axes in common."""
        inputs = tuple([self._ranks.get(x, 0) if type(x) is int else 0 for x in step.args])
        results = tuple([self._ranks[x] for x in step.outs])
        if -1 in inputs + results or (step.kind == kinds.COLLECTIVE and len(results) != 1):
            return None
        return inputs, results

    def root(self, register: int) -> int:
        return self.roots.get(register, register)

    def _describe(self, register: int, shape: Shape, dtype: DType) -> None:
        self.shapes[register], self.dtypes[register] = shape, dtype
        self.nbytes[register] = math.prod(shape) * dtype.itemsize

    def new_register(self, shape: Shape | None, dtype: DType | None) -> int:
        register = next(self._fresh)
        if shape is not None and dtype is not None:
            self._describe(register, shape, dtype)
        return register


def readers_of(draft: Draft) -> defaultdict[int, list[Instruction]]:
    readers = defaultdict(list)
    for step in draft.instructions:
        for x in set(step.reads):
            readers[x].append(step)
    return readers


def drop_unused_views(draft: Draft) -> None:
    used = {*draft.outputs, *(x for step in draft.instructions for x in step.reads)}
    draft.instructions = [
        step for step in draft.instructions if step.kind != kinds.VIEW or step.outs[0] in used
    ]


def fold_constants(draft: Draft) -> None:
    rest = []
    for step in draft.instructions:
        is_pure = step.is_built_in and step.kind in (
            kinds.VIEW,
            kinds.MAYBE_VIEW,
            kinds.INTO,
            kinds.CALL,
        )
        if is_pure and draft.constants.issuperset(step.reads):
            draft.constants.update(step.outs)
            draft.setup.append(step)
        else:
            rest.append(step)
    draft.instructions = rest


def is_elementwise(step: Instruction) -> bool:
    return step.kind == kinds.INTO and step.form.kind is Kind.ELEMENTWISE


def copy_into(x: Any, *, out: Any) -> None:
    out[...] = x


def elementwise(like: Instruction, function: Any, args: list[Any], out: int) -> Instruction:
    """An instruction that a pass adds. Its errors are blamed on the op of `like`."""
    step = Instruction(kinds.INTO, function, args, [out], {}, forms.ELEMENTWISE)
    step.name, step.site, step.modes = like.name, like.site, like.modes
    return step


def can_fail(draft: Draft, step: Instruction) -> bool:
    if step.modes is not None and "raise" in dict(step.modes).values():
        return True
    if step.kind == kinds.FUSED:
        return any(one.may_fail or "raise" in dict(one.modes or ()).values() for one in step.body)
    if step.kind in (kinds.INTO, kinds.STORE):  # integer powers and overflowing scalars raise
        return draft.dtypes[step.outs[0]].kind not in "fcb"
    return step.kind != kinds.VIEW
