"""A broadcast far larger than its inputs is not stored until something needs all of it.

In its place the worker keeps the commands that make it, and their small inputs. A later stretch
that reads it takes those commands in, so a sum over all pairs never stores the pairs.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pdev_core.base.ownership import unpinned
from pdev_core.model.op import COMPUTE, LONGEST_STRETCH, WRITES
from pdev_core.model.values import is_replicated
from pdev_core.runtime.protocol import FREE, Packed, plain_code
from pdev_core.runtime.worker.kernels import same
from pdev_core.runtime.worker.lookahead import code_of, reads_of
from pdev_core.runtime.worker.member import Values

_LONGEST_RECIPE = LONGEST_STRETCH // 2
_MOST_USES = 3  # What is computed more often than this is stored after all,
_NEVER_STORED = 1 << 28  # unless it has so many elements.
_ALIAS = plain_code("alias", COMPUTE, same, size=0)
_own_ids = itertools.count(-2, -2)  # The caller has none of these, and none is replicated.

Run = Callable[[Sequence[Packed]], None]


@dataclass
class _Recipe:
    """Its ids are its own, so the caller's frees and writes do not touch it."""

    commands: list[Packed]
    inputs: dict[int, Any]
    id: int  # The caller's name for the last result.
    values: Values
    run: Run
    uses: int = 0

    def __call__(self) -> None:
        route, code, _, operands, site = self.commands[-1]
        self.values.update(self.inputs)
        self.run(_with_frees([*self.commands[:-1], (route, code, self.id, operands, site)]))

    @property
    def is_worth_repeating(self) -> bool:
        size = max(code_of(command).size or 0 for command in self.commands)
        return self.uses < _MOST_USES or size >= _NEVER_STORED


def _renamed(command: Packed, names: Mapping[Any, int]) -> Packed:
    route, code, out, operands, site = command
    operands = [names.get(x, x) if type(x) is int else x for x in operands]
    return route, code, names.get(out, out) if code != FREE else out, operands, site


def _with_frees(commands: Sequence[Packed]) -> list[Packed]:
    """Each of our own ids is freed after its last use."""
    last = {x: i for i, command in enumerate(commands) for x in reads_of(command) if x < 0}
    result = []
    for place, command in enumerate(commands):
        ending = [x for x in dict.fromkeys(reads_of(command)) if last.get(x) == place]
        result += [command, *[(command[0], FREE, x, (), command[4]) for x in ending]]
    return result


def _ancestry(stretch: Sequence[Packed], written: Collection[Any]) -> dict[Any, dict[Any, Packed]]:
    """For each result that could be deferred, the commands that make it from small arrays."""
    found: dict[Any, dict[Any, Packed]] = {}
    for command in stretch:
        out: Any = command[2]
        if (huge := code_of(command).huge_operands) is not None and out not in written:
            earlier = [found[x] for x in reads_of(command) if x in found]
            steps = {x: step for steps in earlier for x, step in steps.items()} | {out: command}
            if len(earlier) >= huge and len(steps) <= _LONGEST_RECIPE and not is_replicated(out):
                found[out] = steps
    return found


def _without(stretch: Sequence[Packed], deferred: Collection[Any]) -> tuple[list[Packed], Any]:
    """The stretch, which now only keeps the inputs of those commands, and the commands renamed."""
    commands, renamed = list[Packed](), {}
    names: dict[Any, int] = {}
    for command in stretch:
        route, code, out, _, site = command
        if code != FREE and out in deferred:
            for x in [x for x in dict.fromkeys(reads_of(command)) if x not in names]:
                names[x] = next(_own_ids)
                commands.append((route, _ALIAS, names[x], [x], site))
            names[out] = next(_own_ids)
            renamed[out] = _renamed(command, names)
        elif code_of(command).role in WRITES:
            names.pop(out, None)
        commands.append(command)
    read, kept = set[int](), []
    for command in reversed(commands):
        if command[1] == FREE or command[2] not in deferred or command[2] in read:
            kept.append(command)
            read.update(reads_of(command))
    return kept[::-1], renamed


def run_deferring(values: Values, stretch: list[Packed], run: Run) -> None:
    if not values.deferred and all(code_of(x).huge_operands != 0 for x in stretch):
        return run(stretch)
    written = {x[2] for x in stretch if code_of(x).role in WRITES}
    known: dict[int, Any] = values.deferred
    wanted = [known[x] for one in stretch for x in reads_of(one) if x in known.keys() - written]
    taken = {x.id: x for x in wanted if x.is_worth_repeating}
    for id in {x for one in stretch for x in reads_of(one)} & known.keys() - taken.keys():
        known.pop(id)()  # Later, it would free inputs that it shares with those taken.
    names = {id: x.commands[-1][2] for id, x in taken.items()}
    earlier = {command[2]: command for x in taken.values() for command in x.commands}
    stretch = [*earlier.values(), *[_renamed(command, names) for command in stretch]]

    freed = {x[2] for x in stretch if x[1] == FREE} | earlier.keys()
    alive = {x: steps for x, steps in _ancestry(stretch, written).items() if x not in freed}
    stretch, renamed = _without(stretch, {x for steps in alive.values() for x in steps})
    made, read = {x[2] for x in stretch}, {x for one in stretch for x in reads_of(one)}
    for x in taken.values():
        values.update({id: x.inputs[id] for id in read & x.inputs.keys()})
        x.uses += names[x.id] in made
    run(
        [
            *_with_frees(stretch),
            *[(steps[x][0], FREE, x, (), steps[x][4]) for x, steps in alive.items()],
        ]
    )

    kept = [x[2] for x in stretch if x[1] == _ALIAS]
    inputs: dict[Any, Any] = {x: unpinned(values.pop(x)) for x in kept if x in values}
    failures = {x: values.failed.pop(x) for x in kept if x not in inputs}
    for id, steps in alive.items():
        commands = [renamed[x] for x in steps]
        read = {x for command in commands for x in reads_of(command)}
        if spoiled := read & failures.keys():
            values.failed[id] = failures[max(spoiled)]
        else:
            own = {x: inputs[x] for x in read & inputs.keys()}
            values.deferred[id] = _Recipe(commands, own, id, values, run)
    return None
