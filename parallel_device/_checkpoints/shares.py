"""Which of the stored bytes each device gets. A *part* is what one device saved of a leaf, and a
*share* is what one device loads of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from parallel_device._checkpoints.manifest import Part
from pdev_core.base.arrays import DType, Shape, split_lengths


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


def split(dtype: DType, parts: Sequence[Part], axis: int, lengths: Sequence[int]) -> list[Share]:
    """The parts joined along `axis`, and cut again into these lengths."""
    shares, shape = [], parts[0].shape
    remaining, taken = list(reversed(parts)), 0
    for length in lengths:
        cuts, wanted = [], length
        while wanted:
            count = min(wanted, remaining[-1].shape[axis] - taken)
            if count:
                cuts.append(Cut(remaining[-1], taken, taken + count))
                wanted, taken = wanted - count, taken + count
            else:
                remaining.pop()
                taken = 0
        shares.append(Share(dtype, (*shape[:axis], length, *shape[axis + 1 :]), axis, cuts))
    return shares


def divide(parts: Sequence[Part], count: int) -> list[list[int]]:
    """How many of each part's bytes each device reads. It gets one stretch of the files, so that
    few blocks are read by two."""
    members = [part.members[0] for part in parts]
    quotas, rank = list(split_lengths(sum(member.size for member in members), count)), 0
    lengths = [[0] * count for _ in parts]
    for i in sorted(range(len(parts)), key=lambda i: (parts[i].file.name, members[i].offset)):
        left = members[i].size
        while left:
            taken = lengths[i][rank] = min(left, quotas[rank])
            left, quotas[rank] = left - taken, quotas[rank] - taken
            rank += not quotas[rank]
    return lengths
