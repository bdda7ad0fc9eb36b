"""How a chain is cut into blocks, and the block-sized buffers that it works in."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from pdev_core.base.arrays import Array, DType, Shape
from pdev_core.compiler.draft import Draft
from pdev_core.compiler.plans.blocks import BLOCK_BYTES
from pdev_core.compiler.plans.buffers import ALIGNMENT, aligned
from pdev_core.compiler.plans.windows import slide
from pdev_core.compiler.recipe import Instruction, Window

LONG_ROW = 512


class Scratch:
    """`blocks` has, for each block, its rows and then its arrays. `places` says which is whose."""

    def __init__(self, draft: Draft, chain: Instruction) -> None:
        self.shape = shape = draft.shapes[chain.body[0].outs[0]]
        registers = [x for step in chain.body for x in (*step.reads, *step.outs)]
        dtypes = {draft.dtypes[x] for x in registers if x in draft.dtypes}
        # NumPy copies strided rows that are shorter than its buffer, which takes twice as long.
        self.is_unbuffered = shape[-1] >= LONG_ROW and len(dtypes) == 1
        row_bytes = math.prod(shape[1:]) * max(dtype.itemsize for dtype in dtypes)
        self._rows = max(1, BLOCK_BYTES // row_bytes) if len(chain.body) > 1 else shape[0]
        self.places: dict[int, int] = {}
        self._arrays: list[Array] = []
        self.slides = [(self._add_window(draft, window), window) for window in chain.windows]
        self._add_results(draft, chain)
        self.blocks = [
            (slice(start, start + self._rows), *[x[: shape[0] - start] for x in self._arrays])
            for start in range(0, shape[0], self._rows)
        ]

    def _buffer(self, shape: Shape, dtype: DType) -> Array:
        """Long rows each start a cache line."""
        grain = max(1, ALIGNMENT // dtype.itemsize) if self.is_unbuffered else 1
        padded = (*shape[:-1], -(-shape[-1] // grain) * grain)
        memory = aligned(math.prod(padded) * dtype.itemsize)
        return np.ndarray(padded, dtype, memory)[..., : shape[-1]]

    def _add_window(self, draft: Draft, window: Window) -> Callable[..., None]:
        row = draft.shapes[window.source][1:]
        buffer = self._buffer((self._rows + 2 * window.width, *row), draft.dtypes[window.source])
        for view, (offset, columns) in window.views.items():
            self.places[view] = len(self._arrays)
            self._arrays.append(buffer[(slice(offset, offset + self._rows), *columns)])
        return functools.partial(slide, buffer)

    def _add_results(self, draft: Draft, chain: Instruction) -> None:
        """Results that stay inside the chain take turns in as few buffers as will do."""
        last = {x: step for step in chain.body for x in (*step.reads, *step.outs)}
        outside = {*chain.args, *chain.outs, *self.places}
        free: defaultdict[Any, list[int]] = defaultdict(list)
        for step in chain.body:
            for x in set(step.reads) - outside:
                if last[x] is step:
                    free[draft.dtypes[x]].append(self.places[x])
            out, dtype = step.outs[0], draft.dtypes[step.outs[0]]
            if out not in outside and out not in self.places:
                if not free[dtype]:
                    free[dtype].append(len(self._arrays))
                    self._arrays.append(self._buffer((self._rows, *self.shape[1:]), dtype))
                self.places[out] = free[dtype].pop()
