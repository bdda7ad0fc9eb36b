"""Looking ahead in a worker's commands, for the next stretch that may run as one kernel."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from pdev_core.model.op import LARGE, LONGEST_STRETCH, WRITES
from pdev_core.runtime.protocol import FREE, Code, Packed, decoded

_MOST_WORK = 1 << 30  # The elements of a stretch, which is all that may lag behind a mark.


def code_of(command: Packed) -> Code:
    return decoded(command[1])


def reads_of(command: Packed) -> list[int]:
    return [x for x in command[3] if type(x) is int]


class Found(NamedTuple):
    before: list[Packed]  # These need nothing of the stretch, and so run first.
    stretch: list[Packed]
    stop: int | None  # How many entries it took, or None if later commands may still join.


class Waiting:
    """Commands in their order, except that a free comes right after the last use of its value.

    So a stretch ends with the frees of its temporaries, however long Python held their names.
    """

    def __init__(self) -> None:
        self.entries: list[list[Packed]] = []  # Each is a command, and those frees.
        self._last_uses: dict[Any, list[Packed]] = {}

    def extend(self, commands: Iterable[Packed]) -> None:
        for command in commands:
            _, code, out, operands, _ = command
            if code == FREE and (entry := self._last_uses.pop(out, None)):
                entry.append(command)
                continue
            self.entries.append(entry := [command])
            if not decoded(code).has_plain_operands:  # It may use any value.
                self._last_uses.clear()
            elif code != FREE:
                for x in (*operands, *(out if type(out) is tuple else [out])):
                    if type(x) is int:
                        self._last_uses[x] = entry

    def drop(self, count: int | None) -> None:
        """Forget the first entries, or with None all of them."""
        for entry in self.entries[:count]:
            entry.clear()
        del self.entries[:count]
        if not self.entries:
            self._last_uses.clear()


def first_stretch(entries: Sequence[list[Packed]], deferred: Collection[int]) -> Found:
    before: list[Packed] = []
    stretch: list[Packed] = []
    made, touched = set[Any](), set[Any]()
    count, work = 0, 0
    for place, command in ((i, x) for i, entry in enumerate(entries) for x in entry):
        _, code, out, _, _ = command
        if code == FREE:
            (stretch if out in touched else before).append(command)
            continue
        op = decoded(code)
        size, has_plain_operands = op.size, op.has_plain_operands
        is_full = count >= LONGEST_STRETCH or work >= _MOST_WORK
        if stretch and (is_full or not has_plain_operands):
            return Found(before, stretch, place)
        reads = reads_of(command) if has_plain_operands else []
        follows = not made.isdisjoint(reads) or (op.role in WRITES and out in touched)
        is_near = not size and any(x in touched or x in deferred for x in reads)
        if size is not None and (size >= LARGE or follows or is_near):
            stretch.append(command)
            made.add(out)
            touched.update(reads, [out])
            count, work = count + 1, work + size
        elif follows:
            return Found(before, stretch, place)
        else:
            before.append(command)
    return Found(before, stretch, None)
