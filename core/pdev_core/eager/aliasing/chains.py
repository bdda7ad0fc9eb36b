"""A short way to the view at the end of a long chain, as `rest = rest[1:]` makes in a loop."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from pdev_core.base.arrays import Shape
from pdev_core.model import forms, primitives
from pdev_core.model.attributes import localize, per_rank
from pdev_core.model.op import MACRO, Attrs, Op
from pdev_core.model.values import Spec

Step = tuple[Op, Attrs]


class Link(NamedTuple):
    op: Op
    attrs: Attrs
    source: Spec
    result: Spec

    def is_simple(self) -> bool:
        """Whether it only picks elements or moves them, in a way that its shapes tell."""
        source, result = self.source, self.result
        is_alike = (source.dtype, source.replicated) == (result.dtype, result.replicated)
        if not (is_alike and source.shapes and result.shapes) or self.op.role == MACRO:
            return False
        if self.is_reshape():
            return self.op.shares == "maybe" and self.attrs.get("order", "C") == "C"
        return self.op.shares == "always" and not any(0 in shape for shape in result.shapes)

    def is_reshape(self) -> bool:
        return self.op.form is forms.RESHAPING or self.op.shares == "maybe"


def _index_on(rank: int, shape: Shape, links: Sequence[Link]) -> tuple[list[Any], list[int]]:
    """An index and an order of axes. Each axis in turn is followed by its stride and offset."""
    index: list[Any] = []
    places: list[int] = []
    origin, lengths = np.zeros(1, bool), links[-1].result.shapes[rank]  # type: ignore[index]
    for axis in range(len(shape)):
        probe = as_strided(origin, shape, [int(other == axis) for other in range(len(shape))])
        for op, attrs, _, _ in links:
            probe = op.kernel(probe, **localize(attrs, rank))
        start = probe.ctypes.data - origin.ctypes.data
        moving = [i for i, step in enumerate(probe.strides) if step and lengths[i] > 1]
        step = probe.strides[moving[0]] if moving else 0
        stop = start + step * lengths[moving[0]] if moving else 0
        index.append((start, stop if stop >= 0 else None, step) if moving else start)
        places += moving
    new = [axis for axis in range(len(lengths)) if axis not in places]
    return [*index, *[None] * len(new)], np.argsort(places + new).tolist()


def _strided(links: Sequence[Link]) -> list[Step]:
    shapes = links[0].source.shapes or ()
    indices, orders = zip(*[_index_on(rank, shape, links) for rank, shape in enumerate(shapes)])
    if len({(*map(type, index), *order) for index, order in zip(indices, orders)}) > 1:
        return [link[:2] for link in links]
    pattern = [
        slice(*map(per_rank, zip(*items))) if type(items[0]) is tuple else per_rank(items)
        for items in zip(*indices)
    ]
    steps: list[Step] = [(primitives.basic_index, {"pattern": (*pattern, ...)})]
    if orders[0] != sorted(orders[0]):
        steps.append((primitives.transpose, {"axes": tuple(orders[0])}))
    return steps


def shortened(links: Sequence[Link]) -> list[Step]:
    """For simple links that all share memory."""
    merged: list[Link] = []
    for link in links:
        if link.is_reshape() and merged and merged[-1].is_reshape():
            link = link._replace(source=merged.pop().source)
        if not (link.is_reshape() and link.source.shapes == link.result.shapes):
            merged.append(link)
    steps: list[Step] = []
    for is_reshape, group in itertools.groupby(merged, Link.is_reshape):
        run = list(group)
        steps += [link[:2] for link in run] if is_reshape or len(run) < 3 else _strided(run)
    return steps
