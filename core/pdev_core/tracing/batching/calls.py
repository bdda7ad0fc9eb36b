"""One op's call on a batch, as the rules see it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from pdev_core.base.arrays import Shape
from pdev_core.eager.conversion import asarray
from pdev_core.eager.placement import apply
from pdev_core.eager.tensor import Tensor
from pdev_core.model.attributes import localize, per_rank
from pdev_core.model.devices import Device
from pdev_core.model.op import OPS, Attrs, Op
from pdev_core.model.values import Spec
from pdev_core.ops.creation import arange


class Batch(NamedTuple):
    device: Device
    size: Any  # It may differ between the devices.
    is_split: bool = False  # Whether each device has its own part of one batch.

    def shape(self, shapes: Sequence[Shape]) -> Any:
        """As an attribute, from an element's shape on each device."""
        return per_rank((localize(self.size, i), *shape) for i, shape in enumerate(shapes))

    def spread(self, x: Any) -> Tensor:
        """The same value for every element, with no copy."""
        x = x if isinstance(x, Tensor) else asarray(x, device=self.device)
        spread: Tensor = apply(OPS["broadcast_to"], x, shape=self.shape(x.shapes))
        return spread

    def reshaped(self, x: Tensor, shapes: Sequence[Shape]) -> Tensor:
        reshaped: Tensor = x.reshape(self.shape(shapes))
        return reshaped

    def numbers(self) -> Any:
        longest = max(getattr(self.size, "values", [self.size]))
        return arange(longest, device=self.device)[: self.size]


class Operand(NamedTuple):
    x: Any  # A tensor or a scalar.
    is_batched: bool

    @property
    def rank(self) -> int:
        """That of one element."""
        return int(getattr(self.x, "ndim", 0)) - self.is_batched

    @property
    def shapes(self) -> list[Shape]:
        return [shape[self.is_batched :] for shape in self.x.shapes]

    def with_rank(self, rank: int) -> Any:
        """Broadcasting adds axes in front, which for a batch must be after its own."""
        if not self.is_batched or rank <= self.rank:
            return self.x
        return self.x[(slice(None), *[None] * (rank - self.rank))]

    def spread(self, batch: Batch) -> Operand:
        return self if self.is_batched else Operand(batch.spread(self.x), True)


class Call(NamedTuple):
    batch: Batch
    op: Op
    operands: Sequence[Operand]
    attrs: Attrs
    results: Sequence[Spec]  # Those of one element.

    @property
    def shapes(self) -> Sequence[Shape]:
        """Those of the first result."""
        return self.results[0].shapes or ()

    @property
    def ranks(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        made = tuple(len((spec.shapes or [()])[0]) for spec in self.results)
        return tuple(x.rank for x in self.operands), made
