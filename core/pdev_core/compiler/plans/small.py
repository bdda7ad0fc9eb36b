"""Which of a plan's instructions on small arrays make one native call together."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pdev_core.base.sites import running_at
from pdev_core.compiler import recipe as kinds
from pdev_core.compiler.draft import Draft
from pdev_core.compiler.recipe import Instruction
from pdev_core.fusion.calls import Call, Calls

_SHORTEST, _LONGEST = 3, 64


def _ufunc_of(draft: Draft, step: Instruction) -> Any:
    """If it is one call of a ufunc's loop for floats, with no cast and no overlap."""
    ufunc = np.matmul if step.function is np.ndarray.dot else step.function
    if step.kind != kinds.INTO or step.modes or not isinstance(ufunc, np.ufunc) or ufunc.nin > 2:
        return None
    (out,), constants = step.outs, [x[0] for x in step.args if type(x) is not int]
    dtypes = {draft.dtypes.get(x) for x in (out, *step.reads)} | {
        getattr(x, "dtype", None) for x in constants
    }
    if (
        len(dtypes) > 1
        or draft.dtypes[out].char not in "fd"
        or {*map(type, constants)} - {np.ndarray}
    ):
        return None
    overlaps = any(x != out and draft.root(x) == draft.root(out) for x in step.reads)
    ranks = [len(draft.shapes[x]) if type(x) is int else x[0].ndim for x in step.args]
    is_plain = ranks in ([1, 2], [2, 2]) if ufunc is np.matmul else not ufunc.signature
    return ufunc if is_plain and not overlaps and draft.nbytes[out] else None


def _warn(steps: Sequence[Instruction], place: int, warning: Warning) -> None:
    with running_at(steps[place].site):
        warnings.warn(warning, stacklevel=1)


def _joined(draft: Draft, steps: list[Instruction]) -> list[Instruction]:
    if len(steps) < _SHORTEST:
        return steps
    operands: dict[Any, Any] = {}
    calls = []
    for step in steps:
        own: list[Any] = [*step.args, *step.outs]
        keys = [x if type(x) is int else (id(x[0]),) for x in own]
        operands.update(zip(keys, own))
        calls.append(Call(_ufunc_of(draft, step), list(map([*operands].index, keys))))
    outs = [x for step in steps if not step.in_place for x in step.outs]
    run = Instruction(
        kinds.CALLS, Calls(calls, functools.partial(_warn, steps)), [*operands.values()], outs, {}
    )
    names = dict.fromkeys(step.name for step in steps)
    run.body, run.name, run.site = steps, f"fused({', '.join(names)})", steps[-1].site
    return [run]


def in_runs(draft: Draft) -> Iterator[Instruction]:
    """A view reads nothing, so it can be made before the run, unless its base is made in that."""
    steps: list[Instruction] = []
    for step in draft.instructions:
        if step.kind == kinds.VIEW and all(
            step.args[0] not in one.outs or one.in_place for one in steps
        ):
            yield step
        elif _ufunc_of(draft, step) and len(steps) < _LONGEST:
            steps.append(step)
        else:
            yield from _joined(draft, steps)
            steps = [step] if _ufunc_of(draft, step) else []
            yield from [] if steps else [step]
    yield from _joined(draft, steps)
