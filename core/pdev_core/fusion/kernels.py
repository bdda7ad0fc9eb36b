"""Which nodes are stored, and which of those are computed together.

A *kernel* is one nest of loops over a domain. It stores some nodes, and computes the others that
they need where they are read. Nodes are placed from the results back to the inputs, and a kernel's
*level* counts the kernels that must follow it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from pdev_core.base.arrays import Shape
from pdev_core.fusion.nodes import (
    LONGEST_ROW,
    SHORT_AXIS,
    Index,
    Kind,
    Node,
    Place,
    compose,
    identity,
)

_CHEAP = 6  # So many operations take less time again than a pass over memory does.
_MOST_STORED = 8  # A processor prefetches only so many streams.
_MOST_USES = 32


@dataclass(eq=False)
class Kernel:
    level: int
    domain: Shape
    stored: list[Node] = field(default_factory=list)
    # A reduction needs the elements in order, which a cut through the rows would break.
    reduces: bool = False
    is_cut_inside: bool = False

    def can_take(self, node: Node, index: Index) -> bool:
        if node.kind is Kind.REDUCE:
            return not self.is_cut_inside
        return not (self.reduces and self._cuts_inside(node, index))

    def take(self, node: Node, index: Index) -> None:
        self.reduces |= node.kind is Kind.REDUCE
        self.is_cut_inside |= self._cuts_inside(node, index)

    def _cuts_inside(self, node: Node, index: Index) -> bool:
        """Whether a region ends inside a row. A lone axis is one too, unless it is a long one."""
        is_one_row = len(self.domain) == 1 and self.domain[0] <= LONGEST_ROW
        return any(
            len(rows) != length and place.along >= (0 if is_one_row else 1)
            for box in node.regions
            for rows, length, place in zip(box, node.shape, index)
        )


Use = tuple[Kernel, Index]


def operand_index(node: Node, index: Index, rank: int) -> Index:
    """The index into a node's domain. A row is reduced along the kernel's last axis."""
    return (*index, Place(0, 1, rank - 1)) if node.kind is Kind.REDUCE else index


def _in_order(results: Collection[Node]) -> list[Node]:
    found, todo = set(results), list(results)
    while todo:
        new = {read.node for read in todo.pop().operands} - found
        found |= new
        todo += new
    return sorted(found, key=lambda node: node.number)


class _Planner:
    def __init__(self, results: Collection[Node]) -> None:
        self._results, self.nodes = set(results), _in_order(results)
        self._uses: defaultdict[Node, dict[Use, None]] = defaultdict(dict)
        self.kernels: dict[tuple[int, Shape], Kernel] = {}
        # For each node: the operations behind an element, and the largest array that they read.
        self._cost: dict[Node, int] = {}
        self._source: dict[Node, int] = {}
        for node in self.nodes:
            inner = [read.node for read in node.operands if not self._is_surely_stored(read.node)]
            costs = [self._cost[x] for x in inner] or [0]
            self._cost[node] = 1 + sum(costs) if node.kind is Kind.MAP else max(costs)
            self._cost[node] += 100 * (node.kind is Kind.REDUCE)
            sizes = [self._source[x] if x in inner else x.size for x, _ in node.operands]
            self._source[node] = max(sizes, default=node.size)

    def _is_surely_stored(self, node: Node) -> bool:
        return node in self._results or node.kind in (Kind.INPUT, Kind.WRITE)

    def _is_worth_inlining(self, node: Node, uses: Collection[Use]) -> bool:
        if node.kind is Kind.JOIN:  # It is only an index.
            return True
        for kernel, index in uses:
            followed = {place.along for place in index}
            if any(axis not in followed for axis in range(len(kernel.domain) - 1)):
                return False  # Each element would be computed many times.
        long_axes = [length > SHORT_AXIS for length in node.shape]
        ways = {(k, *[x for x, is_long in zip(index, long_axes) if is_long]) for k, index in uses}
        is_spread = node.size >= 8 * self._source[node] and self._cost[node] < 100
        return len(ways) == 1 or is_spread or (self._cost[node] <= _CHEAP and not node.regions)

    def _can_inline(self, node: Node, uses: Collection[Use]) -> bool:
        if node in self._results or len(uses) > _MOST_USES:
            return False
        for kernel, index in uses:
            last = len(kernel.domain) - 1
            if not kernel.can_take(node, index):
                return False
            if node.kind is Kind.REDUCE and not (
                node.reduces_rows
                and kernel.domain[last:] == node.reduced[-1:]
                and all(place.along != last for place in index)
            ):
                return False
        return self._is_worth_inlining(node, uses)

    def _home(self, node: Node, uses: Collection[Use]) -> Kernel:
        """The last kernel that can store it. One that reads it in step may be that itself."""
        own = identity(len(node.shape))
        can_share = node.kind is not Kind.REDUCE or node.reduces_rows
        level = max(
            (
                k.level + (not can_share or (k.domain, index) != (node.domain, own))
                for k, index in uses
            ),
            default=0,
        )
        while True:
            kernel = self.kernels.setdefault((level, node.domain), Kernel(level, node.domain))
            if len(kernel.stored) < _MOST_STORED and kernel.can_take(node, own):
                return kernel
            level += 1

    def place(self, node: Node) -> None:
        uses: Collection[Use] = self._uses[node]
        if self._can_inline(node, uses):
            inside = [(k, operand_index(node, index, len(k.domain))) for k, index in uses]
        else:
            kernel = self._home(node, uses)
            kernel.stored.insert(0, node)
            inside = [(kernel, identity(len(node.domain)))]
        for kernel, index in inside:
            kernel.take(node, index)
            for read in node.operands:
                self._uses[read.node][kernel, compose(read.index, index)] = None


def kernels_for(results: Collection[Node]) -> list[Kernel]:
    """In the order in which they run."""
    planner = _Planner(results)
    for node in reversed(planner.nodes):
        if node.kind is not Kind.INPUT:
            planner.place(node)
    return sorted(planner.kernels.values(), key=lambda kernel: -kernel.level)
