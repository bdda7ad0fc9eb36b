"""Eager commands that wait, so that a stretch of them can run as one kernel.

A large op that may fuse starts the backlog, and all that follows joins it. Looking ahead shows
which results are freed before anything else reads them, and those are never stored. The backlog
runs when something needs it, when it is long, or when the caller has gone quiet.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from pdev_core.base.arrays import Array
from pdev_core.base.ownership import is_sole_owner
from pdev_core.fusion.stretch import Action, Role, Stretch
from pdev_core.model.op import COLLECTIVE, COMPUTE, LARGE, LONGEST_STRETCH, REPLACE, WRITE, WRITES
from pdev_core.runtime.counts import counts
from pdev_core.runtime.protocol import FREE, Code, Packed
from pdev_core.runtime.worker import here, observing
from pdev_core.runtime.worker.member import Member

_LOOKAHEAD = 4 * LONGEST_STRETCH  # In commands, of which about half are frees.
_MOST_WORK = 1 << 30  # The elements of a stretch, which is all that may lag behind a mark.
_REPEAT_WEIGHT = 8  # What has come twice is likely in a loop.


class _Facts(NamedTuple):
    name: str
    role: str
    size: int | None  # It is None for an op that does not fuse.
    is_spread: bool
    has_plain_operands: bool  # Whether they show all the values that it reads.


@functools.lru_cache(4096)
def _facts(encoded: bytes) -> _Facts:
    code = Code.decode(encoded)
    is_op = code.role in (COMPUTE, COLLECTIVE, WRITE, REPLACE) or code.size is not None
    return _Facts(code.name, code.role, code.size, code.is_spread, is_op)


def _facts_of(encoded: bytes) -> _Facts:
    """A long code carries data, which must not be kept."""
    return _facts(encoded) if len(encoded) < 4096 else _facts.__wrapped__(encoded)


def _execute(member: Member, commands: Sequence[Packed]) -> None:
    if observing.observer is None:
        member.execute(commands)
    else:
        observing.observer.execute(member, commands)


class _Run:
    """One run of a stretch. Its registers stand for `operands`, which are ids and constants."""

    def __init__(self, member: Member, commands: Sequence[Packed], operands: Sequence[Any]) -> None:
        self._member, self._commands, self._operands = member, commands, operands

    def get(self, register: int) -> Any:
        x = self._operands[register]
        return self._member.values[x] if type(x) is int else x[0]

    def put(self, register: int, array: Array) -> None:
        self._member.values[self._operands[register]] = array

    def owns(self, register: int) -> bool:
        return is_sole_owner(self._member.values, self._operands[register])

    def do(self, positions: Iterable[int]) -> None:
        _execute(self._member, [self._commands[position] for position in positions])

    def warn(self, position: int, warning: Warning) -> None:
        self._member.running = self._commands[position]
        warnings.warn(warning, stacklevel=1)
        self._member.running = None

    def fused(self, positions: Sequence[int], work: Callable[[], None]) -> None:
        ops = [self._commands[position] for position in positions]
        with observing.fused([(_facts(code).name, site) for _, code, _, _, site in ops]):
            work()
        counts.ops += sum(_facts(code).role in (COMPUTE, WRITE) for _, code, *_ in ops)


class _Found(NamedTuple):
    before: list[Packed]  # These need nothing of the stretch, and so run first.
    stretch: list[Packed]
    stop: int | None  # Where the rest starts, or None if later commands may still join.
    is_spread: bool


def _reads(command: Packed) -> list[int]:
    return [x for x in command[3] if type(x) is int]


def _first_stretch(commands: Sequence[Packed]) -> _Found:
    before: list[Packed] = []
    stretch: list[Packed] = []
    made, touched = set[Any](), set[Any]()
    count, work, is_spread = 0, 0, False
    for place, command in enumerate(commands):
        _, code, out, _, _ = command
        if code == FREE:
            (stretch if out in touched else before).append(command)
            continue
        _, role, size, spreads, has_plain_operands = _facts_of(code)
        is_full = count >= LONGEST_STRETCH or (work >= _MOST_WORK and not is_spread)
        if stretch and (is_full or not has_plain_operands):
            return _Found(before, stretch, place, is_spread)
        reads = _reads(command) if has_plain_operands else []
        follows = not made.isdisjoint(reads) or (role in WRITES and out in touched)
        if size is not None and (size >= LARGE or follows or (not size and touched & {*reads})):
            stretch.append(command)
            made.add(out)
            touched.update(reads, [out])
            count, work, is_spread = count + 1, work + size, is_spread or spreads
        elif follows:
            return _Found(before, stretch, place, is_spread)
        else:
            before.append(command)
    return _Found(before, stretch, None, is_spread)


def _take_frees(stretch: list[Packed], later: Iterable[Packed]) -> list[Packed]:
    """Move to the stretch the frees of its values that nothing reads first. Returns the rest."""
    unread = {x for command in stretch for x in (command[2], *_reads(command))}
    rest = []
    for command in later:
        if command[1] == FREE and command[2] in unread:
            stretch.append(command)
            continue
        if unread and command[1] != FREE:
            is_plain = _facts_of(command[1]).has_plain_operands
            unread = unread.difference(_reads(command)) if is_plain else set()
        rest.append(command)
    return rest


class Backlog:
    def __init__(self) -> None:
        self.commands: list[Packed] = []
        self._member: Any = None

    def add(self, member: Member, commands: Sequence[Packed]) -> None:
        if member is not self._member:
            self.run_all()
        self._member = member
        self.commands += commands
        if not all(x[1] == FREE or _facts_of(x[1]).has_plain_operands for x in commands):
            self.run_all()
        while len(self.commands) > 2 * _LOOKAHEAD:
            self._run_first(lambda _: False)

    def run_all(self) -> None:
        self._run(lambda _: False)

    def run_closed(self) -> None:
        """All but a last stretch, which later commands may join."""
        self._run(lambda _: True)

    def run_idle(self) -> None:
        """A broadcast far larger than its inputs waits for what may reduce it."""
        self._run(lambda found: found.is_spread)

    def _run(self, may_wait: Callable[[_Found], bool]) -> None:
        while self.commands and self._run_first(may_wait):
            pass

    def _run_first(self, may_wait: Callable[[_Found], bool]) -> bool:
        member = here.member = self._member
        found = _first_stretch(self.commands)
        _execute(member, found.before)
        if found.stop is None and may_wait(found):
            self.commands = found.stretch
            return False
        later = self.commands[found.stop :] if found.stop is not None else []
        self.commands = _take_frees(found.stretch, later[:_LOOKAHEAD]) + later[_LOOKAHEAD:]
        if found.stretch:
            _run_stretch(member, found.stretch)
        return True


def _run_stretch(member: Member, commands: Sequence[Packed]) -> None:
    """A stretch is known by its codes and by how they are wired, whatever the ids and constants."""
    registers: dict[Any, int] = {}
    operands: list[Any] = []

    def register(x: Any) -> int:
        if type(x) is int and (known := registers.setdefault(x, len(operands))) < len(operands):
            return known
        operands.append(x)
        return len(operands) - 1

    key = tuple([(code, *map(register, (out, *given))) for _, code, out, given, _ in commands])
    if (stretch := member.stretches.get(key)) is None:
        if len(member.stretches) > 256:
            del member.stretches[next(iter(member.stretches))]
        actions = [_action(member, *wiring) for wiring in key]
        stretch = member.stretches[key] = Stretch(actions, 1, _REPEAT_WEIGHT)
    stretch.run(_Run(member, commands, operands))


def _action(member: Member, encoded: bytes, out: int, *operands: int) -> Action:
    if encoded == FREE:
        return Action(Role.FREE, out)
    code = Code.decode(encoded)

    def kernel(*inputs: Any) -> Any:
        return member.kernel_of(code)(*inputs)

    role = Role.WRITE if code.role == WRITE else Role.COMPUTE
    return Action(role, out, operands, kernel, code.modes, code.size or 0)
