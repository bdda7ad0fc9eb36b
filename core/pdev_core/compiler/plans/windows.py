"""A halo that only a chain of blocks reads is never built whole.

The collective then exchanges only the margins, and the chain reads a *window* of the padded array,
which slides down it a block at a time and stays in cache. The window takes each row before the
chain writes that row, so a stencil may update its input in place.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from pdev_core.base.arrays import Array
from pdev_core.compiler import recipe as kinds
from pdev_core.compiler.draft import Draft, readers_of
from pdev_core.compiler.recipe import Instruction, Window
from pdev_core.model.link import Link


def _margins(halo: Any, width: int, link: Link | None, x: Array) -> list[Array]:
    """The halo of the rows that the peers need, which has the same margins."""
    (padded,) = halo(link, np.concatenate([x[:width], x[-width:]]))
    return [np.concatenate([padded[:width], padded[-width:]])]


def slide(buffer: Array, x: Array, margins: Array, rows: slice) -> None:
    """Fill `buffer` with these rows of `x`, and the margin's width more on each side."""
    width, count = len(margins) // 2, len(x[rows])
    if rows.start:
        buffer[: 2 * width] = buffer[-2 * width :]
    else:
        buffer[:width], buffer[width : 2 * width] = margins[:width], x[:width]
    first, fresh = rows.start + width, buffer[2 * width : 2 * width + count]
    inside = x[first : first + count]
    fresh[: len(inside)] = inside
    if len(inside) < count:
        beyond = width + max(0, first - len(x))
        fresh[len(inside) :] = margins[beyond : beyond + count - len(inside)]


def _row_offset(draft: Draft, view: int, base: int, length: int) -> int | None:
    """Where `view` starts, if it is `length` consecutive rows of `base`."""
    parent, pattern = draft.slices.get(view, (None, ()))
    if parent != base or len(draft.shapes[view]) != len(draft.shapes[base]):
        return None
    if not all(type(item) is slice or item is ... for item in pattern):
        return None
    rows = range(draft.shapes[base][0])[_by_axis(pattern, len(draft.shapes[base]))[0]]
    return rows.start if rows.step == 1 and len(rows) == length else None


def _by_axis(pattern: tuple[Any, ...], ndim: int) -> tuple[slice, ...]:
    at = pattern.index(...) if ... in pattern else len(pattern)
    before, after = pattern[:at], pattern[at + 1 :]
    return (*before, *[slice(None)] * (ndim - len(before) - len(after)), *after)


def _changes(step: Instruction) -> list[int]:
    if step.kind == kinds.MUTATE:
        return [step.args[0]]
    return [one.outs[0] for one in step.body or [step] if one.in_place]


def _width(draft: Draft, halo: Instruction) -> int:
    return (draft.shapes[halo.outs[0]][0] - draft.shapes[halo.args[0]][0]) // 2


def _window(draft: Draft, halo: Instruction, readers: Any, positions: Any) -> Any:
    """The chain that reads the halo, and its views of it with their slices of a window."""
    (x,), (padded,) = halo.args, halo.outs
    if halo.axes is None or halo.axes.along != (0,) or padded in draft.mutated:
        return None
    length, views = draft.shapes[x][0], [step.outs[0] for step in readers[padded] if step.outs]
    chains = {step for view in views for step in readers[view]}
    if len(chains) != 1 or not 0 < 2 * _width(draft, halo) <= length:
        return None
    (chain,) = chains
    if (
        chain.kind != kinds.BLOCKS
        or len(chain.body) < 2
        or padded in map(draft.root, draft.outputs)
    ):
        return None
    shape = draft.shapes[chain.body[0].outs[0]]
    offsets = [_row_offset(draft, view, padded, length) for view in views]
    if None in offsets or len(views) < len(readers[padded]) or shape[0] != length:
        return None
    between = draft.instructions[positions[halo] : positions[chain]]
    if any(draft.root(y) == draft.root(x) for step in between for y in _changes(step)):
        return None
    written = [y for y in _changes(chain) if draft.root(y) == draft.root(x)]
    if len(shape) != len(draft.shapes[x]) or any(
        y != x and _row_offset(draft, y, x, length) != 0 for y in written
    ):
        return None
    columns = [_by_axis(draft.slices[view][1], len(shape))[1:] for view in views]
    return chain, dict(zip(views, zip(offsets, columns)))


def slide_over_halos(draft: Draft) -> None:
    halos = [step for step in draft.instructions if step.pads and len(step.args) == 1]
    if not halos:
        return
    readers = readers_of(draft)
    positions = {step: position for position, step in enumerate(draft.instructions)}
    dropped: set[Instruction] = set()
    for halo in halos:
        if (found := _window(draft, halo, readers, positions)) is not None:
            (chain, views), (x,), width = found, halo.args, _width(draft, halo)
            margins = draft.new_register((2 * width, *draft.shapes[x][1:]), draft.dtypes[x])
            dropped.update(readers[halo.outs[0]])
            halo.function, halo.outs = functools.partial(_margins, halo.function, width), [margins]
            others = [y for y in chain.args if y not in views]
            chain.set_args(list(dict.fromkeys([*others, x, margins])))
            chain.windows = [*chain.windows, Window(x, margins, width, views)]
    draft.instructions = [step for step in draft.instructions if step not in dropped]
