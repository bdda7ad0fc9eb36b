"""Eager commands that wait, so that a stretch of them can run as one kernel.

A large op that may fuse starts the backlog, and all that follows joins it. Looking ahead shows
which results are freed before anything else reads them, and those are never stored. The backlog
runs when something needs it, when it is long, or when the caller has gone quiet.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pdev_core.base.arrays import Array
from pdev_core.base.ownership import is_sole_owner
from pdev_core.fusion.stretch import Action, Role, Stretch
from pdev_core.model.op import COMPUTE, LONGEST_STRETCH, WRITE
from pdev_core.runtime.counts import counts
from pdev_core.runtime.protocol import FREE, Packed, decoded
from pdev_core.runtime.worker import here, observing
from pdev_core.runtime.worker.deferring import run_deferring
from pdev_core.runtime.worker.lookahead import Waiting, code_of, first_stretch
from pdev_core.runtime.worker.member import Member

_LOOKAHEAD = 4 * LONGEST_STRETCH  # In commands other than frees.
_REPEAT_WEIGHT = 8  # What has come twice is likely in a loop.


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
        with observing.fused([(code_of(op).name, op[4]) for op in ops]):
            work()
        counts.ops += sum(code_of(op).role in (COMPUTE, WRITE) for op in ops)


class Backlog:
    def __init__(self) -> None:
        self._waiting = Waiting()
        self._member: Any = None
        self._work = 0  # The elements of the ops that have come since it was last empty.

    def __bool__(self) -> bool:
        return bool(self._waiting.entries)

    @property
    def patience(self) -> int:
        """Milliseconds of quiet, after which its commands no longer wait for others to join them.

        A stretch that is cut must store its temporaries, so it waits for a tenth of its own time.
        """
        return min(max(self._work // 10_000_000, 2), 20)

    def add(self, member: Member, commands: Sequence[Packed]) -> None:
        if member is not self._member:
            self.run()
        self._member = member
        codes = list(map(code_of, commands))
        self._work = (self._work if self else 0) + sum(x.size or 0 for x in codes)
        self._waiting.extend(commands)
        if not all(x.has_plain_operands for x in codes):
            self.run()
        while len(self._waiting.entries) > _LOOKAHEAD:
            self._run_first(False)

    def run(self, may_wait: bool = False) -> None:
        """With `may_wait` a last stretch stays, since later commands may join it."""
        while self and self._run_first(may_wait):
            pass

    def _run_first(self, may_wait: bool) -> bool:
        member = here.member = self._member
        found = first_stretch(self._waiting.entries, member.values.deferred)
        self._waiting.drop(found.stop)
        _execute(member, found.before)
        if found.stop is None and may_wait:
            self._waiting.extend(found.stretch)
            return False
        if found.stretch:
            run_deferring(member.values, found.stretch, functools.partial(_run_stretch, member))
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

    key: Any = tuple([(code, *map(register, (out, *given))) for _, code, out, given, _ in commands])
    if (stretch := member.stretches.get(key)) is None:
        if len(member.stretches) > 256:
            del member.stretches[next(iter(member.stretches))]
        actions = [_action(member, *wiring) for wiring in key]
        stretch = member.stretches[key] = Stretch(actions, 1, _REPEAT_WEIGHT)
    running = member.running  # A command may be waiting for a deferred value.
    stretch.run(_Run(member, commands, operands))
    member.running = running


def _action(member: Member, encoded: bytes, out: int, *operands: int) -> Action:
    if encoded == FREE:
        return Action(Role.FREE, out)
    code = decoded(encoded)

    def kernel(*inputs: Any) -> Any:
        return member.kernel_of(code)(*inputs)

    role = Role.WRITE if code.role == WRITE else Role.COMPUTE
    return Action(role, out, operands, kernel, code.modes, code.size or 0)
