"""The kernels of a graph with their memory, ready to run on arrays of one layout."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pdev_core.base.arrays import Array, DType, Shape
from pdev_core.fusion import loops, machine, native
from pdev_core.fusion.kernels import Kernel, kernels_for
from pdev_core.fusion.loops import Body, Nest
from pdev_core.fusion.nodes import LONGEST_ROW, Kind, Node

_STRIP = 256  # The slots of so many elements stay in the first cache.
_CAST_BUFFER = 8192  # NumPy converts so many elements at a time, for a reduction.
_LINE = 64

Layout = tuple[Shape, tuple[int, ...] | None, DType]  # The strides are None for C order.


@dataclass(eq=False)
class Buffer:
    """Stored nodes take turns in it. The array of its `donor`, an input, can serve as it."""

    layout: Layout
    donor: Node | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.layout[0]) * self.layout[2].itemsize


def _neutral(node: Node) -> Any:
    """What a reduction can start from, and change nothing."""
    if node.function.identity is not None:
        return node.function.identity
    is_low = node.function is np.maximum
    if node.dtype.kind in "iu":
        return np.iinfo(node.dtype).min if is_low else np.iinfo(node.dtype).max
    return not is_low if node.dtype.kind == "b" else -np.inf if is_low else np.inf


class _LongRows:
    """NumPy halves a row again and again. Kernels reduce its *leaves*, and this joins them."""

    def __init__(self, node: Node) -> None:
        self._node, length = node, math.prod(node.reduced) // node.size
        lengths = np.array([length])
        if node.is_cast:
            lengths = np.diff([*range(0, length, _CAST_BUFFER), length])
        while lengths.max() > _CAST_BUFFER * (1 if node.is_cast else 2):
            halves = lengths // 2 - lengths // 2 % 8
            lengths = np.stack([halves, lengths - halves], 1).ravel()
        self._lengths = lengths

    def start(self) -> list[Array]:
        node, count = self._node, len(self._lengths)
        neutral = -0.0 if node.function is np.add else _neutral(node)
        pending = np.empty(2 * _CAST_BUFFER + 2 * LONGEST_ROW, node.dtype)
        leaves = np.full((node.size, count), neutral, node.dtype)
        return [np.concatenate([[0, 0, count], self._lengths]), pending, leaves]

    def finish(self, leaves: Array, out: Array) -> None:
        ufunc = self._node.function
        if self._node.is_cast:
            leaves = ufunc.accumulate(leaves, 1, leaves.dtype)[:, -1:]
        while leaves.shape[1] > 1:
            leaves = ufunc(leaves[:, ::2], leaves[:, 1::2])
        ufunc.reduce(leaves, 1, out=out)


class _Call:
    """A nest, with the table that its function reads."""

    def __init__(
        self, nest: Nest, places: Mapping[Any, int], overwritten: Collection[Node]
    ) -> None:
        terms = [
            term._replace(kind=loops.OVERWRITE)
            if term.kind == loops.STORE and node in overwritten
            else term
            for term, node in zip(nest.body.terms, nest.origins)
        ]
        self.body, self.origins = nest.body._replace(terms=tuple(terms)), nest.origins
        kinds, row = {term.kind for term in terms}, nest.lengths[-1]
        uses_slots = not kinds.isdisjoint(
            [loops.CALL, loops.OVERWRITE, loops.ACCUMULATE, loops.FEED]
        )
        self._strip = row if loops.ROW in kinds else min(row, _STRIP if uses_slots else LONGEST_ROW)
        widest = max(8, *[node.dtype.itemsize for node in nest.origins])
        pitch = (min(2 * self._strip, row) * widest // _LINE + 2) * _LINE
        mask = 0
        for term, node in zip(terms, nest.origins):
            mask |= node.warned if term.kind not in (loops.LOAD, loops.CALL) else 0
        table = [*nest.lengths, self._strip, pitch, mask, native.flag_reader()]
        for node, offset, strides in nest.accesses:
            table += [places[node], offset, *strides]
        self._table = np.array([*table, *(x for loop in nest.loops for x in loop)], np.int64)
        self.flags = np.zeros(len(terms), np.int32)
        self._addresses = self._table.ctypes.data, self.flags.ctypes.data
        self.scratch_bytes = pitch * len(terms)
        self.functions: dict[bool, machine.Function] = {}

    def run(self, arrays: int, scratch: int, is_careful: bool, skip: int = 0) -> int:
        if is_careful not in self.functions:
            self.functions[is_careful] = machine.function(self.body, is_careful)
        table, flags = self._addresses
        return int(self.functions[is_careful].call(table, arrays, scratch, flags, skip))


def _is_read_in_step(donor: Node, node: Node, nests: Sequence[Nest]) -> bool:
    """Whether a kernel reads each element of `donor` only where it stores that of `node`."""
    for nest in nests:
        own, others = ({x[1:] for x in nest.accesses if x.node is one} for one in (node, donor))
        if not others <= own:
            return False
    return (donor.shape, donor.strides) == (node.shape, node.strides)


class Schedule:
    """`results` has the layout in which each is wanted, and `dying` that of inputs it may reuse.

    Nothing will look at the `unread` results, so they are all written to one place.
    """

    def __init__(
        self, results: Mapping[Node, Layout], dying: Mapping[Node, Layout], unread: Collection[Node]
    ) -> None:
        kernels = kernels_for(results)
        stored = [node for kernel in kernels for node in kernel.stored]
        nests = [loops.nests_of(kernel, stored) for kernel in kernels]
        last_uses = {x.node: i for i, some in enumerate(nests) for n in some for x in n.accesses}
        self.inputs = [x for x in last_uses if type(x) is Node and x.kind is Kind.INPUT]
        sinks = {results[x]: Buffer(results[x]) for x in unread}
        # A reduction reads back what it has stored so far.
        homes = {x: sinks[results[x]] for x in unread if x.kind is not Kind.REDUCE}
        self.buffers = list(dict.fromkeys(homes.values()))
        overwritten = self._assign_buffers(kernels, nests, last_uses, results, dying, homes)
        self._places: dict[Any, int] = {node: i for i, node in enumerate(self.inputs)}
        self._places |= {x: len(self.inputs) + self.buffers.index(homes[x]) for x in stored}
        self._long_rows = {x[0]: _LongRows(x[0]) for x in last_uses if type(x) is tuple}
        parts = [x for x in last_uses if type(x) is tuple]
        self._places |= {x: i for i, x in enumerate(parts, len(self.inputs) + len(self.buffers))}
        self._kernels = [
            (kernel, [_Call(nest, self._places, overwritten) for nest in some])
            for kernel, some in zip(kernels, nests)
        ]
        self._in_place = {kernel for kernel in kernels if overwritten & {*kernel.stored}}
        self._flagged: set[Kernel] = set()  # These raised flags last time, and likely will again.
        self._results = [self._places[node] for node in results]
        self._calls = [call for _, calls in self._kernels for call in calls]
        self._objects = np.zeros(len(self.inputs) + len(self.buffers) + len(parts), np.uintp)
        self._address = self._objects.ctypes.data
        self._scratch_bytes = max(call.scratch_bytes for call in self._calls)

    def _assign_buffers(
        self,
        kernels: Sequence[Kernel],
        nests: Sequence[Sequence[Nest]],
        last_uses: Mapping[Any, int],
        results: Mapping[Node, Layout],
        dying: Mapping[Node, Layout],
        homes: dict[Node, Buffer],
    ) -> set[Node]:
        """Returns the nodes that overwrite an input while their kernel is still reading it."""
        donors = {node: Buffer(layout, node) for node, layout in dying.items() if node in last_uses}
        free: list[Buffer] = []
        overwritten = set()
        for position, (kernel, own) in enumerate(zip(kernels, nests)):
            ending = [buffer for x, buffer in donors.items() if last_uses[x] == position]
            for node in [x for x in kernel.stored if x not in homes]:
                layout = results.get(node, (node.shape, None, node.dtype))
                nbytes = node.size * node.dtype.itemsize
                in_step = [
                    x
                    for x in ending
                    if x.donor and not kernel.reduces and _is_read_in_step(x.donor, node, own)
                ]
                fitting = (
                    x
                    for x in in_step + free
                    if x.nbytes == nbytes and (x.layout == layout or node not in results)
                )
                home = homes[node] = next(fitting, None) or Buffer(layout)
                overwritten |= {node} if home in in_step else set()
                free, ending = ([x for x in some if x is not home] for some in (free, ending))
                self.buffers += [] if home in self.buffers else [home]
            done = [x for x in homes if x not in results and last_uses.get(x, -1) == position]
            free += ending + [homes[x] for x in done]
        return overwritten

    @property
    def uncompiled(self) -> set[Body]:
        return {call.body for call in self._calls if (call.body, False) not in machine.compiled}

    def compile(self) -> None:
        for call in self._calls:
            call.functions[False] = machine.function(call.body, False)

    def allocate(self, inputs: list[Array], donated: Collection[Node]) -> list[Array]:
        """All that a run needs, so that none can fail once it has changed an input."""
        arrays = inputs + [
            inputs[self._places[x.donor]]
            if x.donor in donated
            else np.ndarray(x.layout[0], x.layout[2], strides=x.layout[1])
            for x in self.buffers
        ]
        arrays += [part for rows in self._long_rows.values() for part in rows.start()]
        return [*arrays, np.empty(self._scratch_bytes + _LINE, np.uint8)]

    def run(self, arrays: list[Array]) -> tuple[list[Array], list[tuple[Node, int]]]:
        """The results, and the nodes that raised flags."""
        address = -(-arrays[-1].ctypes.data // _LINE) * _LINE
        self._objects[:] = list(map(id, arrays[:-1]))
        raised = []
        for kernel, calls in self._kernels:
            self._run_kernel(kernel, calls, arrays, address)
            found = [one for call in calls for one in self._take_flags(call)]
            found += self._finish_rows(kernel, arrays) if kernel.reduces else []
            self._flagged = self._flagged - {kernel} | ({kernel} if found else set())
            raised += found
        return [arrays[place] for place in self._results], raised

    def _as_vector(self, node: Node, arrays: Sequence[Array]) -> Array:
        return arrays[self._places[node]].ravel("K").view(node.dtype)

    def _run_kernel(
        self, kernel: Kernel, calls: Sequence[_Call], arrays: list[Array], scratch: int
    ) -> None:
        """After a flag it is done again with care, from the start or from what it has committed."""
        for is_careful in (False, True)[kernel in self._flagged :]:
            for node in kernel.stored if kernel.reduces else ():
                if node in self._long_rows:
                    for place, part in enumerate(self._long_rows[node].start()):
                        arrays[self._places[node, "state"] + place][...] = part
                elif node.kind is Kind.REDUCE:
                    self._as_vector(node, arrays).fill(_neutral(node))
            for call in calls:
                if (done := call.run(self._address, scratch, is_careful)) >= 0:
                    if kernel not in self._in_place:
                        break
                    call.run(self._address, scratch, True, done)
            else:
                return

    def _take_flags(self, call: _Call) -> Iterator[tuple[Node, int]]:
        for place in call.flags.nonzero()[0].tolist():
            node, flags = call.origins[place], int(call.flags[place])
            call.flags[place] = 0
            if flags & node.warned:
                yield node, flags & node.warned

    def _finish_rows(self, kernel: Kernel, arrays: Sequence[Array]) -> list[tuple[Node, int]]:
        raised: list[tuple[Node, int]] = []
        for node in self._long_rows.keys() & kernel.stored:
            with np.errstate(all="call", call=lambda _, flags, x=node: raised.append((x, flags))):
                leaves = arrays[self._places[node, "leaves"]]
                self._long_rows[node].finish(leaves, self._as_vector(node, arrays))
        return [(node, flags & node.warned) for node, flags in raised if flags & node.warned]
