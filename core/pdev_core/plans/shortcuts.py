"""Choose each instruction's function: one that writes into a buffer, and costs little to call."""

from __future__ import annotations

import dataclasses
import functools
import operator
from typing import Any

import numpy as np

from pdev_core.arrays import Shape, broadcasts_to
from pdev_core.autodiff.fitting import summed_axes
from pdev_core.plans import recipe as kinds
from pdev_core.plans.draft import Draft, copy_into, is_elementwise
from pdev_core.plans.recipe import Instruction

_SMALL_BYTES = 256 << 10  # `dot` is quicker to call than `matmul`, but clears its result first
_BLAS = "fdFD"
_ARITHMETIC = (np.add, np.subtract, np.multiply, np.divide, np.maximum, np.minimum)


def _sum_into(x: Any, *, out: Any, axes: tuple[int, ...], kept: Shape) -> None:
    np.add.reduce(x, axes, out=out.reshape(kept), keepdims=True)


def _become(step: Instruction, kind: str, function: Any, **attrs: Any) -> None:
    step.kind, step.function, step.attrs = kind, function, attrs


def _sum(draft: Draft, step: Instruction, given: Shape, shape: Shape) -> None:
    if given and step.attrs.keys() <= {"axis", "keepdims", "dtype"}:
        _become(step, kinds.INTO, np.add.reduce, **{"axis": None, **step.attrs})


def _fit(draft: Draft, step: Instruction, given: Shape, shape: Shape) -> None:
    extra, (x,) = len(given) - len(shape), step.args
    if broadcasts_to(given, shape):
        _become(step, kinds.VIEW, np.broadcast_to, shape=shape)
    elif given[1:] == shape and extra == len(shape) == 1 and draft.nbytes(x) < _SMALL_BYTES:
        step.args = [(np.ones(given[0], draft.dtypes[x]),), x]
        _become(step, kinds.INTO, np.ndarray.dot)
    elif broadcasts_to(shape, given):
        axes, kept = summed_axes(given, shape), (1,) * extra + shape
        _become(step, kinds.INTO, _sum_into, axes=axes, kept=kept)


def _matmul(draft: Draft, step: Instruction, given: Shape, shape: Shape) -> None:
    are_matrices = all(len(draft.shapes[x]) == 2 for x in step.args)
    if are_matrices and not step.attrs and draft.nbytes(step.outs[0]) < _SMALL_BYTES:
        _become(step, kinds.INTO, np.ndarray.dot)


_FOR_FLOATS = {"sum": _sum, "fit": _fit, "matmul": _matmul}


def _plainer_view(draft: Draft, step: Instruction) -> None:
    if step.name == "matrix_transpose":
        _become(step, kinds.VIEW, operator.attrgetter("mT"))
    elif step.name in ("slice", "slice_with_ellipsis"):
        draft.slices[step.outs[0]] = step.args[0], step.attrs["pattern"]
        _become(step, kinds.VIEW, operator.itemgetter(step.attrs["pattern"]))


def choose_functions(draft: Draft) -> None:
    for step in draft.instructions:
        registers = [*step.args, *step.outs]
        dtypes = {draft.dtypes.get(x) if type(x) is int else None for x in registers}
        dtype = dtypes.pop() if len(dtypes) == 1 else None
        if step.name in _FOR_FLOATS and step.is_built_in and dtype and dtype.char in _BLAS:
            given, shape = draft.shapes[step.args[0]], draft.shapes[step.outs[0]]
            _FOR_FLOATS[step.name](draft, step, given, shape)
        if step.kind in (kinds.VIEW, kinds.MAYBE_VIEW) and not draft.shapes[step.outs[0]]:
            step.kind = kinds.CALL  # NumPy may give a scalar
        elif step.kind == kinds.INTO and draft.dtypes[step.outs[0]].kind not in "biufc":
            step.kind = kinds.CALL
        elif step.kind == kinds.VIEW and step.is_built_in:
            _plainer_view(draft, step)
        step.is_broadcast = step.kind == kinds.VIEW and step.function is np.broadcast_to
        if step.attrs and step.kind != kinds.CONTROL:
            step.function, step.attrs = functools.partial(step.function, **step.attrs), {}


def simplify_operands(draft: Draft) -> None:
    """Let ufuncs broadcast by themselves, and convert each Python number once, not at each use."""
    sources = {step.outs[0]: step.args[0] for step in draft.instructions if step.is_broadcast}
    converted: dict[tuple[int, Any], int] = {}
    conversions = []
    for step in filter(is_elementwise, draft.instructions):
        step.args = [sources.get(x, x) if type(x) is int else x for x in step.args]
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
                    outs = [converted[x, dtype]]
                    conversions.append(
                        dataclasses.replace(step, function=copy_into, args=[x], outs=outs)
                    )
                step.args[place] = converted[x, dtype]
    draft.instructions[:0] = conversions
