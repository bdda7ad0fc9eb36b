"""Which of the stored bytes each device gets. A *part* is what one device saved of a leaf, and a
*share* is what one device loads of it."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from parallel_device._checkpoints.manifest import Member, Part
from pdev_core.base.arrays import DType, Shape, split_lengths
from pdev_core.eager.global_array import Layout


class Cut(NamedTuple):
    """Positions `start` to `stop` of a part, along an axis."""

    part: Part
    start: int
    stop: int


class Share(NamedTuple):
    """One device's array: these cuts, joined along `axis`."""

    dtype: DType
    shape: Shape
    axis: int
    cuts: Sequence[Cut]


def whole(dtype: DType, part: Part) -> Share:
    return Share(dtype, part.shape, 0, [Cut(part, 0, part.shape[0] if part.shape else 1)])


def bytes_of(part: Part, member: Member, start: int, count: int) -> Share:
    """Some of the bytes of one of a part's members."""
    flat = Part((member.size,), part.file, [member])
    return Share(np.dtype(np.uint8), (count,), 0, [Cut(flat, start, start + count)])


def split(dtype: DType, parts: Sequence[Part], layout: Layout) -> list[Share]:
    """The parts joined along the layout's axis, and cut again as it says."""
    saved, shares = [0, *accumulate(part.shape[layout.axis] for part in parts)], []
    for shape, (start, stop) in zip(layout.shapes, pairwise(layout.bounds)):
        cuts = [
            Cut(parts[i], max(start - saved[i], 0), min(stop, saved[i + 1]) - saved[i])
            for i in range(bisect_right(saved, start) - 1, bisect_left(saved, stop))
            if start < stop
        ]
        shares.append(Share(dtype, shape, layout.axis, cuts))
    return shares


def divide(parts: Sequence[Part], count: int) -> list[list[int]]:
    """How many of each part's bytes each device reads. It gets one stretch of the files, so that
    few blocks are read by two."""
    places = [(part.file.name, part.members[0].offset, part.members[0].size) for part in parts]
    in_order = sorted(set(places))
    ends = [0, *accumulate(size for _, _, size in in_order)]
    bounds = np.cumsum([0, *split_lengths(ends[-1], count)])
    spans = dict(zip(in_order, pairwise(ends)))
    return [np.diff(bounds.clip(*spans[place])).tolist() for place in places]
