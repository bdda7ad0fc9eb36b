"""What carries a group's collectives. Their algorithms know nothing else of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from pdev_collectives.calls import Call, Leeway, describe
from pdev_collectives.folding import fold
from pdev_core.arrays import Array

T = TypeVar("T")
Letter = Sequence[Any]  # of arrays, with None for a gap


class Transport:
    """One device's end. As it stands it serves a group of one; a real one replaces `exchange`,
    and may replace `join` and `all_reduce` with something faster that gives the same bits.

    Each of the three raises on every device unless all make the same call.
    """

    rank = 0
    size = 1
    paths: tuple[str, ...] = ()  # of the running call's arrays, inside a user's function

    def call(self, name: str, arrays: Sequence[Array], leeway: Leeway, /, **options: Any) -> Call:
        outlines = tuple([(array.shape, array.dtype) for array in arrays])
        return describe(name, outlines, tuple(options.items()), leeway, self.paths)

    def exchange(
        self, call: Call, letters: Sequence[Letter], read: Callable[[list[Letter]], T]
    ) -> T:
        """Send `letters[i]` to device i, and return `read` of the letters from each device.

        The arrays are only lent: `read` must copy what it keeps.
        """
        return read(list(letters))

    def join(self, call: Call, letter: Letter, axis: int) -> list[Array]:
        """For each place in the letter, the devices' arrays concatenated."""

        def read(letters: list[Letter]) -> list[Array]:
            columns = [[part for part in parts if part is not None] for parts in zip(*letters)]
            return [np.concatenate(parts, axis) for parts in columns]

        return self.exchange(call, [letter] * self.size, read)

    def all_reduce(self, arrays: Sequence[Array], op: str) -> list[Array]:
        def read(letters: list[Letter]) -> list[Array]:
            return [fold(op, parts) for parts in zip(*letters)]

        call = self.call("all_reduce", arrays, None, op=op)
        return self.exchange(call, [arrays] * self.size, read)

    def waiting_ranks(self) -> list[int]:
        return []
