"""The function of a plan's instruction for a stretch of fused ops."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np

from pdev_core.base.arrays import Array
from pdev_core.base.errstate import errstate
from pdev_core.base.ownership import is_sole_owner, make_writable
from pdev_core.base.sites import running_at
from pdev_core.compiler import recipe as kinds
from pdev_core.compiler.recipe import Instruction
from pdev_core.fusion.stretch import Action, Role, Stretch
from pdev_core.runtime.worker import observing
from pdev_core.runtime.worker.kernels import same

# A function is traced in order to be called again, and a second call all but proves it.
_FIRST_WEIGHT, _LATER_WEIGHT = 8, 10_000


class Fused:
    """It takes a dict of its inputs by their places, which it empties so that they can be reused.

    `lent` are the ids of those that the plan's holder has too, and will not read again.
    """

    def __init__(self, step: Instruction, to_change: Collection[int]) -> None:
        self._to_change = to_change  # The places of results that the plan will write to.
        self.actions: list[Action] = []
        self.steps: list[Instruction] = []
        self._results = step.attrs["results"]
        last = {x: one for one in step.body for x in (*one.reads, *one.outs)}
        constants = [x for one in step.body for x in one.args if type(x) is not int]
        self._constants = {-1 - place: x[0] for place, x in enumerate(constants)}
        places = iter(self._constants)
        for one in step.body:
            (out,), kernel = one.outs, functools.partial(one.function, **one.attrs)
            operands = [x if type(x) is int else next(places) for x in one.args]
            ending = {x for x in one.reads if last[x] is one and x not in self._results}
            role = Role.WRITE if one.kind == kinds.MUTATE else Role.COMPUTE
            actions = []
            if role is Role.WRITE:  # The target gets its new name first, and loses the old one.
                target, operands[0] = operands[0], out
                actions.append(Action(Role.COMPUTE, out, [target], same))
                if target in ending and target not in operands:
                    ending.remove(target)
                    actions.append(Action(Role.FREE, target))
            actions.append(Action(role, out, operands, kernel, one.modes, one.size))
            self.actions += actions + [Action(Role.FREE, x) for x in sorted(ending)]
            self.steps += [one] * (len(self.actions) - len(self.steps))
        self._stretch = Stretch(self.actions, _FIRST_WEIGHT, _LATER_WEIGHT)

    def __call__(self, values: dict[int, Any], lent: Collection[int]) -> list[Array]:
        values.update(self._constants)
        self._stretch.run(_Run(self, values, lent))
        for place in self._to_change:
            make_writable(values, self._results[place])
        results = [values[x] for x in self._results]
        values.clear()
        return results


class _Run:
    def __init__(self, fused: Fused, values: dict[int, Any], lent: Collection[int]) -> None:
        self._fused, self._values, self._lent = fused, values, lent
        self.get, self.put = values.__getitem__, values.__setitem__

    def owns(self, register: int) -> bool:
        return is_sole_owner(self._values, register, id(self._values[register]) in self._lent)

    def do(self, positions: Iterable[int]) -> None:
        for position in positions:
            action, step = self._fused.actions[position], self._fused.steps[position]
            if action.role is Role.FREE:
                self._values.pop(action.out, None)
            elif action.kernel is same:
                self._values[action.out] = self._values[action.operands[0]]
            else:
                try:
                    with running_at(step.site), observing.timed(step.name, step.site):
                        self._do(action)
                except Exception as error:
                    vars(error).setdefault("_origin", (step.name, step.site))
                    raise

    def _do(self, action: Action) -> None:
        values = self._values
        if action.role is Role.WRITE and not self.owns(action.out):
            make_writable(values, action.out)
        with errstate(action.modes):
            result = action.kernel(*map(values.__getitem__, action.operands))
        if action.role is Role.COMPUTE:
            values[action.out] = np.asarray(result)

    def warn(self, position: int, warning: Warning) -> None:
        with running_at(self._fused.steps[position].site):
            warnings.warn(warning, stacklevel=1)

    def fused(self, positions: Sequence[int], work: Callable[[], None]) -> None:
        steps = dict.fromkeys(self._fused.steps[position] for position in positions)
        with observing.fused([(step.name, step.site) for step in steps]):
            work()
