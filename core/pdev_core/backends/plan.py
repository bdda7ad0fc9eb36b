"""A traced function on a plug-in worker: its instructions one by one, with no buffers or blocks.

Those suit a CPU's caches, and would need arrays that can be written in place.
"""

from __future__ import annotations

import functools
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from pdev_core.backends.kernels import as_value, device_kernel
from pdev_core.base.arrays import DType, Shape
from pdev_core.base.errstate import errstate
from pdev_core.base.ownership import make_writable
from pdev_core.base.sites import running_at
from pdev_core.compiler import recipe as kinds
from pdev_core.compiler.draft import Draft
from pdev_core.compiler.plans.source import _as_assumed
from pdev_core.compiler.recipe import Instruction, Recipe
from pdev_core.runtime.worker import here


def _store(ufunc: Any, path: Any, target: Any, *operands: Any) -> None:
    for kernel, attrs in path:
        target = kernel(target, **attrs)
    if ufunc is None:
        target.assign(*operands)
    else:
        ufunc(target, *operands, out=target)


def _function(step: Instruction, rank: int) -> Any:
    if step.kind == kinds.CONTROL:
        plans = [Plan(inner, rank) for inner in step.recipes]
        return functools.partial(step.function, plans, **step.attrs)
    if step.kind == kinds.STORE:
        return functools.partial(_store, step.function, step.path)
    return device_kernel(step.name, step.function, step.attrs, step.kind == kinds.COLLECTIVE)


class Plan:
    def __init__(self, recipe: Recipe, rank: int) -> None:
        self._draft = draft = Draft(recipe, rank)
        self.outlines = [(draft.shapes.get(x), draft.dtypes.get(x)) for x in recipe.outputs]
        steps = draft.instructions
        for step in steps:
            step.function = _function(step, rank)
            if step.modes is not None:
                step.function = errstate(step.modes)(step.function)
        last = {x: step for step in steps for x in (*step.reads, *step.outs)}
        self._ending: dict[Instruction, list[int]] = {step: [] for step in steps}
        for x in last.keys() - set(draft.outputs):
            self._ending[last[x]].append(x)
        collectives = [step for step in steps if step.kind == kinds.COLLECTIVE]
        self._round_follows = set(collectives[:-1] if recipe.is_transaction else collectives)

    def empty(self, shape: Shape, dtype: DType) -> Any:
        return as_value(np.empty(shape, dtype))

    def run(self, link: Any, holder: Any, keys: Sequence[Any], *inputs: Any) -> list[Any]:
        """As a CPU's plan. The holder keeps its arrays to the end, so a write copies them first."""
        recipe, given = self._draft.recipe, iter(inputs)
        held = dict(zip(recipe.held, keys))
        registers = {
            x: holder[held[i]] if i in held else next(given) for i, x in enumerate(recipe.inputs)
        }
        for step, ending in self._ending.items():
            try:
                with running_at(step.site):
                    self._run_one(step, link, registers)
            except Exception as error:
                vars(error).setdefault("_origin", (step.name, step.site))
                raise
            for x in ending:
                del registers[x]
        outputs = [registers[x] for x in self._draft.outputs]
        count = len(outputs) - len(keys)
        for key, value in zip(keys, outputs[count:]):
            holder[key] = value
        return outputs[:count]

    def _run_one(self, step: Instruction, link: Any, registers: dict[int, Any]) -> None:
        def operands(args: list[Any]) -> list[Any]:
            return [registers[x] if type(x) is int else x[0] for x in args]

        if step.kind in (kinds.STORE, kinds.MUTATE):
            target, out, rest = step.args[0], step.outs[0], operands(step.args[1:])
            registers[out] = registers[target]
            if target in self._ending[step]:
                registers[target] = None
            step.function(make_writable(registers, out), *rest)
            return
        first = [link] if step.kind in (kinds.COLLECTIVE, kinds.CONTROL) else []
        if step.kind == kinds.COLLECTIVE and step not in self._round_follows:
            link.is_last = True
        results = step.function(*first, *operands(step.args))
        if step in self._round_follows:
            link.begin()
        for x, result in zip(step.outs, results if step.several else [results], strict=True):
            registers[x] = as_value(result)
            if step.assumed:
                _as_assumed(registers[x], self._draft.shapes[x], self._draft.dtypes[x], step.name)


def build(recipe: bytes) -> Plan:
    return Plan(pickle.loads(recipe), here.current_member().rank)
