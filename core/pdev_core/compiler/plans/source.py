"""A draft as Python source. The text holds only names made here: all else reaches it as objects."""

from __future__ import annotations

import copy
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from pdev_core.base.arrays import Array
from pdev_core.base.errors import TraceError
from pdev_core.base.errstate import errstate
from pdev_core.base.ownership import ALONE, make_writable
from pdev_core.compiler import recipe as kinds
from pdev_core.compiler.draft import Draft
from pdev_core.compiler.plans.buffers import last_uses
from pdev_core.compiler.plans.small import in_runs
from pdev_core.compiler.recipe import Instruction

_WORTH_FREEING = 64 << 10


def _apart(result: Any, *changing: Array) -> Array:
    """A result as an array that shares no memory with arguments that will change."""
    array = np.asarray(result)
    for other in changing:
        if array is other or (array.base is not None and np.may_share_memory(array, other)):
            return array.copy()
    return array


def _as_assumed(array: Array, shape: Any, dtype: Any, name: str) -> None:
    if (array.shape, array.dtype) != (shape, dtype):
        raise TraceError(
            f"{name} gave {array.dtype} {array.shape}, where its trace had {dtype} {shape}. A "
            "traced function cannot use a shape or dtype that depends on data."
        )


def _name(register: int) -> str:
    return f"r{register}" if register >= 0 else f"v{-register}"


def _out(step: Instruction, name: str) -> str:
    """It is quicker by position, which NumPy deprecates for two ufuncs."""
    by_position = isinstance(step.function, np.ufunc) or step.function is np.ndarray.dot
    return name if by_position and step.function not in (np.maximum, np.minimum) else f"out={name}"


def _listed(names: Iterable[str]) -> str:
    return "".join([f"{name}, " for name in names])


class Source:
    """Defines `setup(*inputs)`, to call once, and `run(link, holder, keys, *inputs)`."""

    def __init__(self, draft: Draft, collective_follows: bool) -> None:
        self._draft = draft
        self.lines: list[str] = []
        self.origins: list[Instruction | None] = []  # of each line
        self.objects: dict[str, Any] = {"empty": np.empty, "asarray": np.asarray, "apart": _apart}
        self.objects.update(claim=make_writable, check=_as_assumed, holders=sys.getrefcount)
        self.objects.update({_name(x): buffer for x, buffer in draft.buffers.items()})
        self._object_names: dict[int, str] = {}
        self._step: Instruction | None = None
        self._write_setup()
        self._write_run(collective_follows)

    def _line(self, text: str, depth: int = 1) -> None:
        self.lines.append("    " * depth + text)
        self.origins.append(self._step)

    def _object(self, value: Any) -> str:
        """One name for each object, since compiling pays for each name."""
        if id(value) not in self._object_names:
            name = self._object_names[id(value)] = f"c{len(self.objects)}"
            self.objects[name] = value
        return self._object_names[id(value)]

    def _operand(self, x: Any) -> str:
        return _name(x) if type(x) is int else self._object(x[0])

    def _function(self, step: Instruction) -> str:
        if step.modes is None:
            return self._object(step.function)
        function = step.function
        return self._object(errstate(step.modes)(lambda *a, **k: function(*a, **k)))

    def _parameters(self) -> str:
        recipe = self._draft.recipe
        return _listed(_name(x) for i, x in enumerate(recipe.inputs) if i not in recipe.held)

    def _write_setup(self) -> None:
        self._line(f"def setup({self._parameters()}):", 0)
        for step in self._draft.setup:
            self._line(f"global {', '.join(map(_name, step.outs))}")
            self._write(step)
        self._step = None
        self._line("pass")

    def _write_run(self, collective_follows: bool) -> None:
        draft, recipe = self._draft, self._draft.recipe
        if "calls" in recipe.passes:
            draft = copy.copy(draft)
            draft.instructions = list(in_runs(draft))
        steps = draft.instructions
        self._line(f"def run(link, holder, keys, {self._parameters()}):", 0)
        endings = last_uses(draft)
        leaving = set(map(draft.root, draft.outputs))
        used = leaving.union(*endings)
        for place, position in enumerate(recipe.held):
            x = recipe.inputs[position]
            if x in draft.claimed:
                self._write_claim(_name(x), f"keys[{place}]")
            elif x in used:
                self._line(f"{_name(x)} = holder[keys[{place}]]")
        collectives = [step for step in steps if step.kind == kinds.COLLECTIVE]
        family = defaultdict[int, list[int]](list)
        last = collectives[-1] if collectives and not collective_follows else None
        for step, ending in zip(steps, endings):
            if step is last:
                self._line("link.is_last = True")
            if step.kind == kinds.FUSED:
                dying = [x for root in ending if root not in leaving for x in family.pop(root, ())]
                self._write_fused(step, dying)
            elif step.kind == kinds.CALLS:
                self._write_calls(step)
            else:
                self._write(step)
            if step.kind == kinds.COLLECTIVE and step is not last:
                self._line("link.begin()")
            for x in [] if step.in_place else step.outs:
                if draft.root(x) not in draft.buffers:
                    family[draft.root(x)].append(x)
            for root in ending:
                is_large = draft.nbytes.get(root, _WORTH_FREEING) >= _WORTH_FREEING
                if is_large and root in family and root not in leaving:
                    self._line(f"del {_listed(map(_name, family.pop(root)))}")
        self._step = None
        count = len(draft.outputs) - len(recipe.held)
        for place, x in enumerate(draft.outputs[count:]):
            self._line(f"holder[keys[{place}]] = {_name(x)}")
        self._line(f"return [{_listed(map(_name, draft.outputs[:count]))}]")

    def _write_fused(self, step: Instruction, dying: Sequence[int]) -> None:
        """It may reuse what nothing else refers to, so the names that end here go first."""
        self._step, draft = step, self._draft
        given = _listed(f"{place}: {_name(x)}" for place, x in enumerate(step.args))
        lent = _listed(f"id({_name(x)})" for x in step.lent)
        self._line(f"given, lent = {{{given}}}, ({lent})")
        if dying := sorted({*dying, *step.lent}):
            self._line(f"del {_listed(map(_name, dying))}")
        results = _listed(map(_name, step.outs))
        self._line(f"[{results}] = {self._object(step.function)}(given, lent)")
        changing = [x for x in step.args if {draft.root(x)} & {*draft.buffers, *draft.mutated}]
        for out in map(_name, step.outs) if (kept := {*changing} - {*dying}) else ():
            self._line(f"{out} = apart({out}, {_listed(map(_name, sorted(kept)))})")

    def _write_calls(self, run: Instruction) -> None:
        self._step = run
        self._allocate(run.outs)
        self._line(
            f"if not {self._object(run.function)}(({_listed(map(self._operand, run.args))})):"
        )
        for step in run.body:
            self._step, args = step, _listed(map(self._operand, step.args))
            self._line(f"{self._function(step)}({args}{_out(step, _name(*step.outs))})", 2)

    def _write_claim(self, name: str, key: str) -> None:
        """`make_writable`, with its usual case inline, which is three times as quick."""
        self._line(f"if holders(holder[{key}]) > {ALONE}: claim(holder, {key})")
        self._line(f"{name} = holder[{key}]")
        self._line(f"if {name}.base is not None or not {name}.flags.writeable:")
        self._line(f"del {name}", 2)
        self._line(f"{name} = claim(holder, {key})", 2)

    def _allocate(self, outs: Sequence[int]) -> None:
        draft = self._draft
        for x in [x for x in outs if x not in draft.buffers]:
            shape, dtype = self._object(draft.shapes[x]), self._object(draft.dtypes[x])
            self._line(f"{_name(x)} = empty({shape}, {dtype})")

    def _write(self, step: Instruction) -> None:
        self._step, draft = step, self._draft
        function, args = self._function(step), _listed(map(self._operand, step.args))
        outs = list(map(_name, step.outs))
        if step.kind == kinds.INTO:
            self._allocate([] if step.in_place else step.outs)
            self._line(f"{function}({args}{_out(step, outs[0])})")
        elif step.kind == kinds.MUTATE:
            self._line(f"{function}({args})")
        elif step.kind in (kinds.VIEW, kinds.MAYBE_VIEW):
            self._line(f"{outs[0]} = {function}({args})")
        else:
            link = "" if step.kind == kinds.CALL else "link, "
            targets = f"[{_listed(outs)}]" if step.several else outs[0]
            self._line(f"{targets} = {function}({link}{args})")
            roots = {x: draft.root(x) for x in step.reads if step.kind != kinds.COLLECTIVE}
            changing = [
                x for x, root in roots.items() if root in draft.buffers or root in draft.mutated
            ]
            for x, out in zip(step.outs, outs):
                if changing:
                    self._line(f"{out} = apart({out}, {_listed(map(_name, changing))})")
                elif step.kind == kinds.CALL or not draft.shapes.get(x):
                    self._line(f"{out} = asarray({out})")
                if step.assumed:
                    outline = draft.shapes[x], draft.dtypes[x], step.name
                    self._line(f"check({out}, *{self._object(outline)})")
