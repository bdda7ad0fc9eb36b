"""A kernel as loops: one nest for each box of its domain within which no region ends.

A nest's `body` is all that its machine code depends on. Lengths, strides and addresses are in its
table, so ragged parts, other sizes and a stencil's edges share code.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from pdev_core.fusion import native
from pdev_core.fusion.kernels import Kernel, operand_index
from pdev_core.fusion.nodes import (
    CAST,
    SHORT_AXIS,
    WHERE,
    Box,
    Index,
    Kind,
    Node,
    Place,
    UnfusibleError,
    compose,
)

OUTER_LOOPS = 3
SHORT_ROW = 128  # NumPy sums up to so many floats in one block.
_MOST_BOXES = 64
_VECTOR_BYTES = 64
# What a term is. Each of the first five gives a value for each element.
LOAD, INSTRUCTION, CONVERT, SELECT, CALL = "load", "instruction", "convert", "select", "call"
ROW = "row"  # NumPy's loop reduces the row.
STORE = "store"
OVERWRITE = "overwrite"  # It stores over an input, once nothing can need that again.
ACCUMULATE = "accumulate"  # It combines each element with what is stored.
FEED = "feed"  # It appends to a long row, which NumPy's loop reduces one leaf at a time.
FIXED, PACKED, STRIDED = "fixed", "packed", "strided"  # How an access moves along the row.


class Term(NamedTuple):
    kind: str
    dtype: str
    operands: tuple[int, ...] = ()  # These are the places of earlier terms.
    name: str = ""  # That of its ufunc.
    access: int = -1
    scalars: tuple[bool, ...] = ()  # For a call, the operands that NumPy gets with no stride.


class Body(NamedTuple):
    terms: tuple[Term, ...]
    moves: tuple[str, ...]  # One for each access.
    width: int  # That of a vector, in elements. No row is shorter.
    row: int  # The length of a short row that is reduced, where loops would cost most. Or else 0.


class Access(NamedTuple):
    node: Any  # For a long row, this may also be a pair of the node and a part of its state.
    offset: int
    strides: tuple[int, ...]


class Nest(NamedTuple):
    body: Body
    lengths: tuple[int, ...]  # Those of the outer loops, and then the row's.
    accesses: list[Access]
    origins: list[Node]  # One for each term.
    loops: list[tuple[int, int]]  # NumPy's loop for each term, or zeros.


class _StraddleError(Exception):
    def __init__(self, axis: int, at: int) -> None:
        self.axis, self.at = axis, at


class _Lowering:
    """The terms of one box. Its own indices count from the box's corner."""

    def __init__(
        self, kernel: Kernel, elsewhere: Collection[Node], box: Box, unrolls: bool
    ) -> None:
        self._elsewhere, self._box = elsewhere, box
        self.lengths = [len(rows) for rows in box[: len(box) - unrolls]]
        self.terms: list[Term] = []
        self.origins: list[Node] = []
        self.accesses: dict[Access, int] = {}
        self._known: dict[tuple[Node, Index], int] = {}
        corner = [Place(rows.start, 1, axis) for axis, rows in enumerate(box)]
        for column in box[-1] if unrolls else [0]:
            index = (*corner[:-1], Place(column)) if unrolls else tuple(corner)
            for node in kernel.stored:
                self._store(node, index)

    def _add(self, node: Node, kind: str, *operands: int, **fields: Any) -> int:
        name = getattr(node.function, "__name__", "") if kind not in (LOAD, STORE) else ""
        self.terms.append(Term(kind, node.dtype.str[1:], operands, name, **fields))
        self.origins.append(node)
        return len(self.terms) - 1

    def _access(self, node: Node, index: Index, part: str = "") -> int:
        strides = [0] * len(self.lengths)
        for (_, step, along), stride in zip(index, node.strides):
            if step:
                strides[along] += step * stride
        offset = sum(place.start * stride for place, stride in zip(index, node.strides))
        access = Access((node, part) if part else node, offset, tuple(strides))
        return self.accesses.setdefault(access, len(self.accesses))

    def _store(self, node: Node, index: Index) -> None:
        kept = tuple(place for axis, place in enumerate(index) if axis not in node.axes)
        if node.kind is not Kind.REDUCE or node.reduces_rows:
            self._add(node, STORE, self._value(node, kept), access=self._access(node, kept))
        elif len(index) - 1 in node.axes:
            first, *_ = [self._access(node, (), part) for part in ("state", "pending", "leaves")]
            self._add(node, FEED, *self._operands(node, index), access=first)
        else:
            self._add(
                node, ACCUMULATE, *self._operands(node, index), access=self._access(node, kept)
            )

    def _operands(self, node: Node, index: Index) -> list[int]:
        return [self._value(read.node, compose(read.index, index)) for read in node.operands]

    def _value(self, node: Node, index: Index) -> int:
        if (node, index) not in self._known:
            self._known[node, index] = self._computed(node, index)
        return self._known[node, index]

    def _computed(self, node: Node, index: Index) -> int:
        if node.kind is Kind.INPUT or node in self._elsewhere:
            return self._add(node, LOAD, access=self._access(node, index))
        if node.regions:
            inside = (x for x, box in zip(node.operands, node.regions) if self._is_in(box, index))
            read = next(inside)
            return self._value(read.node, compose(read.index, index))
        operands = self._operands(node, operand_index(node, index, len(self.lengths)))
        dtypes = [read.node.dtype for read in node.operands]
        if node.kind is Kind.REDUCE:
            if len(self._box[-1]) != node.reduced[-1]:
                raise UnfusibleError("a box has only a part of the row")
            return self._add(node, ROW, *operands)
        if node.function is CAST:
            return operands[0] if dtypes == [node.dtype] else self._add(node, CONVERT, *operands)
        if node.function is WHERE:
            return self._add(node, SELECT, *operands)
        if native.has_instruction(node.function, dtypes):
            return self._add(node, INSTRUCTION, *operands)
        scalars = tuple(not any(place.step for place in read.index) for read in node.operands)
        return self._add(node, CALL, *operands, scalars=scalars)

    def _is_in(self, region: Box, index: Index) -> bool:
        """Whether all of the box is. If only a part is, the box must be cut."""
        straddles = []
        for rows, (start, step, along) in zip(region, index):
            length = self.lengths[along] if step else 1
            # These are the steps at which the index enters the rows, and leaves them.
            ends = (rows.start - start, rows.stop - start)
            ends = ends if step >= 0 else (start + 1 - rows.stop, start + 1 - rows.start)
            low, high = (min(max(-(-end // (abs(step) or 1)), 0), length) for end in ends)
            if low >= high:
                return False
            straddles += [(along, at) for at in (low, high) if 0 < at < length]
        if straddles:
            raise _StraddleError(*min(straddles))
        return True


def _merged(lowering: _Lowering) -> tuple[list[int], list[list[int]]]:
    """The lengths of as few loops as will do, and for each the strides of all accesses."""
    keeps_row = any(term.kind == ROW for term in lowering.terms)
    lengths: list[int] = []
    strides: list[list[int]] = []
    for axis, length in enumerate(lowering.lengths):
        own = [access.strides[axis] for access in lowering.accesses]
        is_row = keeps_row and axis == len(lowering.lengths) - 1
        if lengths and not is_row and strides[-1] == [stride * length for stride in own]:
            lengths[-1], strides[-1] = lengths[-1] * length, own
        elif length > 1:
            lengths.append(length)
            strides.append(own)
    if (missing := OUTER_LOOPS + 1 - len(lengths)) < 0:
        raise UnfusibleError("there are too many axes")
    return [1] * missing + lengths, [[0] * len(lowering.accesses)] * missing + strides


def _nest(lowering: _Lowering) -> Nest:
    (lengths, strides), terms = _merged(lowering), lowering.terms
    accesses = [x._replace(strides=own) for x, own in zip(lowering.accesses, zip(*strides))]
    moves = [
        FIXED
        if not x.strides[-1]
        else PACKED
        if x.strides[-1] == x.node.dtype.itemsize
        else STRIDED
        for x in accesses
    ]
    widest = max(int(term.dtype[1:]) for term in terms)
    width = min(_VECTOR_BYTES // widest, 1 << lengths[-1].bit_length() - 1)
    loops = []
    for term, node in zip(terms, lowering.origins):
        dtypes = [read.node.dtype for read in node.operands] * (1 if term.kind == CALL else 2)
        is_call = term.kind in (CALL, ROW, FEED)
        loops.append(native.inner_loop(node.function, (*dtypes, node.dtype)) if is_call else (0, 0))
    is_short = lengths[-1] <= SHORT_ROW and any(term.kind == ROW for term in terms)
    body = Body(tuple(terms), tuple(moves), width, lengths[-1] if is_short else 0)
    return Nest(body, tuple(lengths), accesses, lowering.origins, loops)


def _lowered(kernel: Kernel, elsewhere: Collection[Node], box: Box) -> Iterator[Nest]:
    try:
        lowering = _Lowering(kernel, elsewhere, box, False)
        is_short = len(box) > 1 and 1 < len(box[-1]) == _merged(lowering)[0][-1] <= SHORT_AXIS
        if is_short and all(term.kind != FEED for term in lowering.terms):
            lowering = _Lowering(kernel, elsewhere, box, True)
    except _StraddleError as error:
        rows = box[error.axis]
        for half in rows[: error.at], rows[error.at :]:
            yield from _lowered(
                kernel, elsewhere, (*box[: error.axis], half, *box[error.axis + 1 :])
            )
    else:
        yield _nest(lowering)


def nests_of(kernel: Kernel, stored: Collection[Node]) -> list[Nest]:
    """In the order of their rows. `stored` has the nodes of all kernels."""
    nests = []
    for nest in _lowered(kernel, {*stored} - {*kernel.stored}, tuple(map(range, kernel.domain))):
        nests.append(nest)
        if len(nests) > _MOST_BOXES:
            raise UnfusibleError("the domain is cut into too many boxes")
    return nests
