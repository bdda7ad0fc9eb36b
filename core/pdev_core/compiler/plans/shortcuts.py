"""Choose each instruction's function: one that writes into a buffer, and costs little to call."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from pdev_core.base.arrays import stand_in
from pdev_core.compiler import recipe as kinds
from pdev_core.compiler.draft import Draft, copy_into, elementwise, is_elementwise
from pdev_core.compiler.recipe import Instruction
from pdev_core.model.op import Attrs

_ARITHMETIC = (np.add, np.subtract, np.multiply, np.divide, np.maximum, np.minimum)
_VECTORISED_ROWS = range(32, 1 << 16)


def _take_shortcut(draft: Draft, step: Instruction) -> Attrs:
    """Use the one that the op declares, if it has one for these shapes and dtypes.

    Returns the keyword arguments of the function that the instruction then has.
    """
    registers = [*step.outs, *step.args]
    if step.shortcut is None or not all(type(x) is int and x in draft.shapes for x in registers):
        return {} if step.kind in (kinds.STORE, kinds.CONTROL, kinds.FUSED) else step.attrs
    stand_ins = [stand_in(draft.shapes[x], draft.dtypes[x]) for x in registers]
    shortcut = step.shortcut(step.axes, *stand_ins, **step.attrs)
    if shortcut is None:
        return step.attrs
    step.kind, step.function = kinds.VIEW if shortcut.is_view else kinds.INTO, shortcut.function
    step.set_args([*((constant,) for constant in shortcut.constants), *step.args])
    return shortcut.attrs or {}


def choose_functions(draft: Draft) -> None:
    for step in draft.instructions:
        keywords = _take_shortcut(draft, step)
        if step.kind in (kinds.VIEW, kinds.MAYBE_VIEW) and not draft.shapes[step.outs[0]]:
            step.kind = kinds.CALL  # NumPy may give a scalar
        elif step.kind == kinds.INTO and draft.dtypes[step.outs[0]].kind not in "biufc":
            step.kind = kinds.CALL
        step.is_broadcast = step.kind == kinds.VIEW and step.function is np.broadcast_to
        if keywords:
            step.function = functools.partial(step.function, **keywords)


def simplify_operands(draft: Draft) -> None:
    """Let ufuncs broadcast by themselves, and convert each Python number once, not at each use."""
    sources = {step.outs[0]: step.args[0] for step in draft.instructions if step.is_broadcast}
    converted: dict[tuple[int, Any], int] = {}
    conversions = []
    for step in filter(is_elementwise, draft.instructions):
        step.rename(sources)
        dtype = draft.dtypes[step.outs[0]]
        arrays = {draft.dtypes[x] for x in step.reads if x in draft.dtypes}
        if dtype.char not in "fd" or arrays != {dtype} or step.function not in _ARITHMETIC:
            continue
        for place, x in enumerate(step.args):
            if type(x) is tuple and type(x[0]) in (int, float) and abs(x[0]) < 1e30:
                step.args[place] = (np.asarray(x[0], dtype),)
            elif type(x) is int and x in draft.recipe.floats:
                if (x, dtype) not in converted:
                    converted[x, dtype] = draft.new_register((), dtype)
                    conversions.append(elementwise(step, copy_into, [x], converted[x, dtype]))
                step.rename({x: converted[x, dtype]})
    draft.instructions[:0] = conversions


def widen_limits(draft: Draft) -> None:
    """`maximum` and `minimum` are vectorised for a row, and not for a scalar.

    This ties an instruction to its shape, so it follows the passes that change shapes.
    """
    for step in filter(is_elementwise, draft.instructions):
        shape = draft.shapes[step.outs[0]]
        is_limit = step.function in (np.maximum, np.minimum)
        if is_limit and len(shape) > 1 and shape[-1] in _VECTORISED_ROWS:
            for place, x in enumerate(step.args):
                if type(x) is tuple and type(x[0]) is np.ndarray:
                    step.args[place] = (np.full(shape[-1], x[0]),)
