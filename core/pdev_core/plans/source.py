"""A draft as Python source. The text holds only names made here: all else reaches it as objects."""

from __future__ import annotations

import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from pdev_core.arrays import Array, make_writable
from pdev_core.errors import TraceError
from pdev_core.plans import recipe as kinds
from pdev_core.plans.blocks import BLOCK_BYTES
from pdev_core.plans.buffers import aligned, last_uses
from pdev_core.plans.draft import Draft
from pdev_core.plans.recipe import Instruction

_WORTH_FREEING = 64 << 10
_LONG_ROW = 512


def _holders_of_item(holder: list[Array]) -> int:
    array = holder[0]
    return sys.getrefcount(array)


_SOLE_HOLDERS = _holders_of_item([np.empty(0)])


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
    return "".join(f"{name}, " for name in names)


class Source:
    """Defines `setup(*inputs)`, to call once, and `run(link, holder, keys, *inputs)`."""

    def __init__(self, draft: Draft, collective_follows: bool) -> None:
        self._draft = draft
        self.lines: list[str] = []
        self.origins: list[Instruction | None] = []  # of each line
        self.objects: dict[str, Any] = {"empty": np.empty, "asarray": np.asarray, "apart": _apart}
        self.objects.update(claim=make_writable, check=_as_assumed, holders=sys.getrefcount)
        self.objects.update(errstate=np.errstate, setbufsize=np.setbufsize)
        self.objects.update({_name(x): buffer for x, buffer in draft.buffers.items()})
        self._step: Instruction | None = None
        self._write_setup()
        self._write_run(collective_follows)

    def _line(self, text: str, depth: int = 1) -> None:
        self.lines.append("    " * depth + text)
        self.origins.append(self._step)

    def _object(self, value: Any) -> str:
        name = f"c{len(self.objects)}"
        self.objects[name] = value
        return name

    def _operand(self, x: Any) -> str:
        return _name(x) if type(x) is int else self._object(x[0])

    def _function(self, step: Instruction) -> str:
        if step.modes is None:
            return self._object(step.function)
        function = step.function
        return self._object(np.errstate(**dict(step.modes))(lambda *a, **k: function(*a, **k)))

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
        draft, recipe, steps = self._draft, self._draft.recipe, self._draft.instructions
        self._line(f"def run(link, holder, keys, {self._parameters()}):", 0)
        last = last_uses(draft)
        leaving = set(map(draft.root, draft.outputs))
        for place, position in enumerate(recipe.held):
            x = recipe.inputs[position]
            if x in draft.claimed:
                self._write_claim(_name(x), f"keys[{place}]")
            elif x in last or x in leaving:
                self._line(f"{_name(x)} = holder[keys[{place}]]")
        collectives = [step for step in steps if step.kind == kinds.COLLECTIVE]
        family = defaultdict(list)
        for position, step in enumerate(steps):
            self._write(step)
            if step.kind == kinds.COLLECTIVE and (
                collective_follows or step is not collectives[-1]
            ):
                self._line("link.begin()")
            for x in [] if step.in_place else step.outs:
                if draft.root(x) not in draft.buffers:
                    family[draft.root(x)].append(x)
            for root in set(map(draft.root, (*step.reads, *step.outs))) - leaving:
                is_large = root not in draft.shapes or draft.nbytes(root) >= _WORTH_FREEING
                if last[root] == position and is_large and root in family:
                    self._line(f"del {_listed(map(_name, family.pop(root)))}")
        self._step = None
        count = len(draft.outputs) - len(recipe.held)
        for place, x in enumerate(draft.outputs[count:]):
            self._line(f"holder[keys[{place}]] = {_name(x)}")
        self._line(f"return [{_listed(map(_name, draft.outputs[:count]))}]")

    def _write_claim(self, name: str, key: str) -> None:
        """`make_writable`, with its usual case inline."""
        self._line(f"{name} = holder[{key}]")
        shared = f"holders({name}) > {_SOLE_HOLDERS} or {name}.base is not None"
        self._line(f"if {shared} or not {name}.flags.writeable:")
        self._line(f"del {name}", 2)
        self._line(f"{name} = claim(holder, {key})", 2)

    def _allocate(self, outs: Sequence[int]) -> None:
        draft = self._draft
        for x in [x for x in outs if x not in draft.buffers]:
            shape, dtype = self._object(draft.shapes[x]), self._object(draft.dtypes[x])
            self._line(f"{_name(x)} = empty({shape}, {dtype})")

    def _write(self, step: Instruction) -> None:
        self._step, draft = step, self._draft
        if step.kind == kinds.BLOCKS:
            self._write_blocks(step)
            return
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

    def _write_blocks(self, step: Instruction) -> None:
        draft, body = self._draft, step.body
        self._allocate(step.outs)
        length, *row = shape = draft.shapes[body[0].outs[0]]
        itemsize = max(draft.dtypes[one.outs[0]].itemsize for one in body)
        rows = max(1, BLOCK_BYTES // (math.prod(row) * itemsize)) if len(body) > 1 else length
        names = {x: _name(x) for x in (*step.args, *step.outs)}
        scratch = self._name_scratch(step, names)
        buffers = [
            np.ndarray((rows, *row), t, aligned(rows * math.prod(row) * t.itemsize))
            for t in scratch
        ]
        blocks = [
            (slice(start, start + rows), *[buffer[: length - start] for buffer in buffers])
            for start in range(0, length, rows)
        ]
        self._line("with errstate():")
        dtypes = {
            draft.dtypes[x] for one in body for x in (*one.reads, *one.outs) if x in draft.dtypes
        }
        if shape[-1] >= _LONG_ROW and len(dtypes) == 1:
            # NumPy copies strided rows that are shorter than its buffer, which takes twice as long.
            self._line(f"setbufsize({_LONG_ROW})", 2)
        scratch_names = _listed(f"s{i}" for i in range(len(scratch)))
        self._line(f"for rows, {scratch_names}in {self._object(blocks)}:", 2)
        cut: list[str] = []
        for x in (*step.args, *step.outs):
            if len(draft.shapes.get(x, ())) == len(shape) and draft.shapes[x][0] == length:
                cut.append(f"b{len(cut)}")
                self._line(f"{cut[-1]} = {names[x]}[rows]", 3)
                names[x] = cut[-1]
        for one in body:
            self._step = one
            args = _listed(names[x] if type(x) is int else self._operand(x) for x in one.args)
            self._line(f"{self._function(one)}({args}{_out(one, names[one.outs[0]])})", 3)
        self._line(f"del {_listed(cut)}" if cut else "pass")

    def _name_scratch(self, step: Instruction, names: dict[int, str]) -> list[Any]:
        """Name a block-sized buffer for each result that stays inside, and list their dtypes."""
        last = {x: one for one in step.body for x in (*one.reads, *one.outs)}
        free: defaultdict[Any, list[str]] = defaultdict(list)
        inside: set[int] = set()
        scratch: list[Any] = []
        for one in step.body:
            for x in inside.intersection(one.reads):
                if last[x] is one:
                    free[self._draft.dtypes[x]].append(names[x])
            out, dtype = one.outs[0], self._draft.dtypes[one.outs[0]]
            if out not in names:
                if not free[dtype]:
                    free[dtype].append(f"s{len(scratch)}")
                    scratch.append(dtype)
                names[out] = free[dtype].pop()
                inside.add(out)
        return scratch
