"""Collectives that send the rows of a global array to the devices that need them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pdev_collectives.ops.declaring import (
    Outline,
    as_parts,
    declare,
    declare_unbucketed,
    each,
    with_length,
)
from pdev_collectives.transport.link import Letter, Transport
from pdev_core.base.arrays import Array, ufunc_at
from pdev_core.eager.placement import apply
from pdev_core.model import forms
from pdev_core.model.attributes import PerDevice
from pdev_core.model.op import Op
from pdev_core.model.values import Spec
from pdev_core.ops.composing import along, no_gradient
from pdev_core.ops.creation import arange

Lengths = tuple[int, ...]


def _spans(lengths: Lengths) -> list[tuple[int, int]]:
    return list(itertools.pairwise(itertools.accumulate(lengths, initial=0)))


def _recut(
    link: Transport, *arrays: Array, old: tuple[int, Lengths], new: tuple[int, Lengths], flip: bool
) -> list[Array]:
    """From one axis and its lengths to another. With `flip`, the axis is reversed on the way."""
    (axis, lengths), (new_axis, new_lengths) = old, new
    call = link.call("recut", arrays, "all", axis=axis, to=new_axis, flip=flip)
    start, stop = _spans(lengths)[link.rank]
    if flip:
        start, arrays = sum(lengths) - stop, tuple(np.flip(x, axis) for x in arrays)
    offset = start if axis == new_axis else 0
    letters: list[Letter] = []
    for low, high in _spans(new_lengths):
        rows = along(new_axis, slice(max(low - offset, 0), max(high - offset, 0)))
        pieces = [x[rows] for x in arrays]
        letters.append(pieces if axis != new_axis or pieces[0].shape[axis] else ())

    def read(letters: list[Letter]) -> list[Array]:
        got = [x for x in letters if x] or [[x[along(axis, slice(0))] for x in arrays]]
        return [np.concatenate(parts, axis) for parts in zip(*(got[::-1] if flip else got))]

    return link.exchange(call, letters, read)


def _recut_rule(spec: Spec, old: Any, new: Any, flip: bool) -> Outline:
    assert spec.shapes is not None and spec.dtype is not None
    whole = with_length(spec.shapes[0], old[0], sum(old[1]))
    return tuple(with_length(whole, new[0], length) for length in new[1]), spec.dtype


def _recut_gradient(g: Any, _x: Any, old: Any, new: Any, flip: bool) -> Any:
    return apply(RECUT, g, old=new, new=old, flip=flip)[0]


RECUT: Op = declare(
    "recut",
    _recut,
    forms.OPAQUE,
    _recut_rule,
    False,
    gradient=each(_recut_gradient),
    c_order="unsure",
)


# Indexing. The parts join along axis 0, and the indices, of one shape, are for the leading axes.


def _located(
    x: Array, indices: Sequence[Array], lengths: Lengths, axes: Sequence[int]
) -> tuple[Array, list[Array]]:
    """The device that has each place, and the indices as vectors with none negative."""
    flat = []
    for index, length, axis in zip(indices, (sum(lengths), *x.shape[1:]), axes):
        index = index.reshape(-1)
        low, high = (int(index.min()), int(index.max())) if index.size else (0, -1)
        if low < -length or high >= length:
            worst = high if high >= length else low
            raise IndexError(f"index {worst} is out of bounds for axis {axis} with size {length}")
        index = index.astype(np.intp, copy=False)
        flat.append(np.where(index < 0, index + length, index) if low < 0 else index)
    ends = np.cumsum(lengths)[:-1]
    if len(ends) > 8:
        return ends.searchsorted(flat[0], "right"), flat
    return sum((flat[0] >= end for end in ends), np.zeros(len(flat[0]), np.uint8)), flat


def _groups(owners: Array, count: int) -> list[Array]:
    """For each device, the places that are its own, in order."""
    if count <= 4:
        return [np.flatnonzero(owners == rank) for rank in range(count)]
    order = owners.astype(np.uint16).argsort(stable=True)  # NumPy sorts so narrow a type by radix.
    return np.split(order, np.cumsum(np.bincount(owners, minlength=count))[:-1])


def ask_owners(
    link: Any, owners: Array, questions: Sequence[Array], answer: Callable[..., Any], out: Array
) -> None:
    """Send each element of the questions to its owner, and put what that answers in `out`."""
    groups, call = _groups(owners, link.size), link.call("ask_owners", [], None)
    letters = [[question[group] for question in questions] for group in groups]
    asked = link.exchange(call, letters, lambda got: [[x.copy() for x in one] for one in got])
    link.begin()  # If answering fails, the others hear of it in the next round.

    def read(letters: list[Letter]) -> None:
        for group, (answers,) in zip(groups, letters):
            out[group] = answers

    link.exchange(call, [[answer(*one)] for one in asked], read)


def _take_rows(
    link: Any, x: Array, *indices: Array, lengths: Lengths, axes: Sequence[int]
) -> list[Array]:
    owners, flat = _located(x, indices, lengths, axes)
    result = np.empty((len(owners), *x.shape[len(flat) :]), x.dtype)
    start = sum(lengths[: link.rank])
    ask_owners(link, owners, flat, lambda first, *rest: x[(first - start, *rest)], result)
    return [result.reshape(indices[0].shape + result.shape[1:])]


def _take_rows_rule(x: Spec, *indices: Spec, **_: Any) -> list[Outline]:
    assert x.shapes and x.dtype is not None and indices[0].shapes
    return [(tuple(shape + x.shapes[0][len(indices) :] for shape in indices[0].shapes), x.dtype)]


def _take_rows_gradient(
    gs: Sequence[Any], _results: Any, inputs: Any, wanted: Sequence[bool], **attrs: Any
) -> list[Any]:
    x, *indices = inputs
    total = apply(PUT_ROWS, np.zeros_like(x, gs[0].dtype), *gs, *indices, ufunc="add", **attrs)
    return [*total, *[None] * len(indices)]


def _put_rows(
    link: Transport, x: Array, values: Array, *indices: Array, ufunc: str | None, **cut: Any
) -> list[Array]:
    """`x` after an assignment, or `ufunc.at`. The devices' indices count in the order of ranks."""
    owners, flat = _located(x, indices, **cut)
    rows = values.reshape(len(owners), *x.shape[len(flat) :])
    start = sum(cut["lengths"][: link.rank])

    def read(letters: list[Letter]) -> list[Array]:
        result = x.copy()
        for given, first, *rest in letters:
            places = first - start, *rest
            if ufunc is None:
                result[places] = given
            else:
                ufunc_at(getattr(np, ufunc), result, places, given)
        return [result]

    letters = [[column[group] for column in (rows, *flat)] for group in _groups(owners, link.size)]
    return link.exchange(link.call("put_rows", [], None), letters, read)


def _put_rows_gradient(
    gs: Sequence[Any], _results: Any, inputs: Any, wanted: Sequence[bool], *, ufunc: Any, **cut: Any
) -> list[Any]:
    (g,), (_, values, *indices) = map(as_parts, gs), inputs
    (taken,), nothing = apply(TAKE_ROWS, g, *indices, **cut), [None] * len(indices)
    if ufunc in ("add", "subtract"):
        return [g, taken if ufunc == "add" else -taken, *nothing]
    if ufunc is not None:
        raise no_gradient(f"{ufunc}.at")
    # Where a place is named twice, only the value that stayed has a gradient.
    starts, stops = zip(*_spans(tuple(int(np.prod(shape)) for shape in values.shapes)))
    numbers = arange(PerDevice(starts), PerDevice(stops), device=g.device)
    numbers = numbers.reshape(PerDevice(values.shapes))
    (last,) = apply(PUT_ROWS, np.zeros_like(g, np.intp), numbers, *indices, ufunc=None, **cut)
    stayed = apply(TAKE_ROWS, last, *indices, **cut)[0] == numbers
    (rest,) = apply(PUT_ROWS, g, np.zeros_like(taken), *indices, ufunc=None, **cut)
    return [rest, np.where(stayed, taken, 0), *nothing]


TAKE_ROWS = declare_unbucketed("take_rows", _take_rows, _take_rows_rule, _take_rows_gradient)
PUT_ROWS = declare_unbucketed(
    "put_rows", _put_rows, lambda x, *_, **attrs: [(x.shapes, x.dtype)], _put_rows_gradient
)
