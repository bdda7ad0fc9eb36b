"""A stretch of ops, which runs as machine code where it can and once that is worth compiling.

Both ways give the same bits, so nothing can tell which it was. Traced functions and the queue of
eager ops each make stretches, and say through a `Run` how one op is done plainly.
"""

from __future__ import annotations

import bisect
import enum
import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import numpy as np

from pdev_core.base.arrays import Array
from pdev_core.base.errstate import ErrorModes, errstate
from pdev_core.fusion import functions, machine, nodes  # noqa: F401 (one fills a table)
from pdev_core.fusion.lazy import Given, Lazy, Memory, Number
from pdev_core.fusion.nodes import CAST, FLAGS, Kind, UnfusibleError
from pdev_core.fusion.schedule import Layout, Schedule

# Code is compiled once NumPy has had, or is about to have, as much work as compiling would be.
# These are in elements of one op, each of which takes NumPy one or two nanoseconds.
LOADING_WORK = 50_000_000
COMPILING_WORK = 15_000_000  # For each function.
PLANNING_WORK = 200_000  # For each op or free.
_MOST_LAYOUTS = 16
_SPARE_BYTES = 32 << 20  # So much a part may take, even if NumPy would take less.

_work_so_far = 0.0


class Role(enum.Enum):
    COMPUTE = enum.auto()  # `out` gets `kernel(*operands)`.
    WRITE = enum.auto()  # The kernel changes its first operand, which is `out`.
    FREE = enum.auto()  # Nothing reads `out` again.


class Action(NamedTuple):
    """An op on numbered registers. A register that is never freed is a result."""

    role: Role
    out: int
    operands: Sequence[int] = ()
    kernel: Callable[..., Any] = bool
    modes: ErrorModes | None = None
    size: int = 0  # About how many elements it works on.


class Run(Protocol):
    def get(self, register: int) -> Any: ...
    def put(self, register: int, array: Array) -> None: ...
    def owns(self, register: int) -> bool:
        """Whether nothing else can reach the array's memory."""

    def do(self, positions: Iterable[int]) -> None:
        """Do these actions plainly."""

    def warn(self, position: int, warning: Warning) -> None: ...
    def fused(self, positions: Sequence[int], work: Callable[[], None]) -> None:
        """Call `work`, which does these actions as one."""


def _outline(x: Any) -> Any:
    return (x.shape, x.strides, x.dtype, x.flags.aligned) if type(x) is np.ndarray else type(x)


def _stand_in(register: int, x: Any) -> Any:
    if type(x) is np.ndarray and x.flags.aligned:
        return Lazy.input(Given(register), x.shape, x.strides, x.dtype)
    if isinstance(x, (bool, np.generic)):
        dtype = np.asarray(x).dtype
        return Lazy.input(Given(register, dtype), (), (), dtype)
    if x is None or type(x) in (int, float, complex):
        return x if x is None else Number(register, type(x))
    raise UnfusibleError(f"an operand is a {type(x).__name__}")


def _layout(x: Lazy) -> Layout:
    in_c_order = [place.along for place in x.places] == sorted(place.along for place in x.places)
    strides = tuple(stride or x.itemsize for stride in x.strides)
    return x.shape, None if in_c_order else strides, x.dtype


class _TooLongError(Exception):
    """The part must end before this position."""


class _Part:
    """The actions from `start` on that can be fused for inputs of one layout, or else one."""

    def __init__(self, actions: Sequence[Action], start: int, end: int, run: Run) -> None:
        self._actions, self._arrays, self._given = actions, dict[int, Any](), dict[int, Any]()
        self._aliases: set[int] = set()  # The positions of views, and of other names for an array.
        self._first_nodes: list[int] = []
        self._live: dict[int, Lazy] = {}  # The registers that NumPy would hold by now,
        self._held: list[list[int]] = []  # and the bytes that each would take after each action.
        self.schedule: Schedule | None = None
        self.is_compiled, self.work_so_far = False, 0.0
        stop = start
        with suppress(Exception), warnings.catch_warnings(action="error"):
            while stop < end:
                self._first_nodes.append(next(nodes.numbers))
                self._note(stop, run)
                made = {x.memory.node for x in self._live.values()}
                self._held.append([x.size * x.dtype.itemsize for x in made if x.operands])
                stop += 1
        self.positions = range(start, max(stop, start + 1))
        computed = [actions[i] for i in range(start, stop) if i not in self._aliases]
        self.work = sum(action.size for action in computed)
        if sum(action.size > 0 for action in computed) > 1 or self._has_several_nodes():
            with suppress(UnfusibleError, RecursionError, MemoryError):
                self._plan()

    def _has_several_nodes(self) -> bool:
        """One op is worth it too if NumPy would make several passes, or one for each short row."""
        made = [x.memory.node for x in self._arrays.values() if type(x) is Lazy]
        # NumPy's `out=` stores an op's result in the pass that computes it.
        made = [node.operands[0].node if node.function is CAST else node for node in made]
        is_short = any(node.kind is Kind.REDUCE and node.reduced[-1] < 64 for node in made)
        return is_short or any(x.node.kind is not Kind.INPUT for n in made for x in n.operands)

    def _note(self, position: int, run: Run) -> None:
        role, out, registers, kernel, modes, _ = self._actions[position]
        for x in registers:
            if x not in self._arrays:
                self._arrays[x] = self._given[x] = _stand_in(x, run.get(x))
        operands = [self._arrays[x] for x in registers]
        if role is Role.FREE:
            self._live.pop(out, None)
            return
        with errstate(modes):
            if role is Role.WRITE and (old := operands[0]).is_whole:
                result = operands[0] = Lazy(Memory(old.memory.node), old.shape, old.places)
                kernel(*operands)
                is_alias = False
            elif role is Role.COMPUTE:
                result = kernel(*operands)
                is_alias = any(type(x) is Lazy and x.memory is result.memory for x in operands)
        if not (
            is_alias or (result.is_whole and result.memory.node.number > self._first_nodes[-1])
        ):
            raise UnfusibleError("the result is no new array")
        self._arrays[out] = self._live[out] = result
        self._aliases |= {position} if is_alias else set()

    def _plan(self) -> None:
        """Views that are still needed are made afterwards, from the arrays that were stored."""
        actions, positions = self._actions, self.positions
        read = {x for action in actions for x in action.operands}
        freed = {x.out for x in actions if x.role is Role.FREE}
        # A result that nothing reads is kept, since it is computed only for its warnings.
        needed = self._arrays.keys() - (freed & read)
        needed |= {x for action in actions[positions.stop :] for x in action.operands}
        self.outs, self.after = list[int](), list[int]()
        writes: dict[int, int] = {}
        for position in reversed(positions):
            role, out, operands, *_ = actions[position]
            writes |= {out: position} if role is Role.WRITE else {}
            if role is Role.FREE or (out in needed and position in self._aliases):
                if later := [writes[x] for x in operands if x in writes]:
                    raise _TooLongError(min(later))  # That write must wait for this view.
                self.after.insert(0, position)
            elif out in needed:
                self.outs.append(out)
            if role is not Role.FREE and out in needed:
                needed = needed - {out} | {*(operands if position in self._aliases else ())}
        self._fused = sorted({*positions} - {*self.after})
        results = {self._arrays[x].memory.node: _layout(self._arrays[x]) for x in self.outs}
        dying = {
            x.memory.node: _layout(x)
            for register, x in self._given.items()
            if type(x) is Lazy and register not in needed and x.ndim and x.is_whole
        }
        unread = {self._arrays[x].memory.node for x in freed.intersection(self.outs) - read}
        if results:
            self.schedule = Schedule(results, dying, unread)
            self._check_memory([x.nbytes for x in self.schedule.buffers if not x.donor])

    def _check_memory(self, buffers: Sequence[int]) -> None:
        """Kernels do the steps of a loop side by side, so they may hold more than NumPy would."""
        held, largest = self._held, max(buffers, default=0)
        # A broadcast that is never stored may not even fit in memory, so it counts as one buffer.
        allowed = max(_SPARE_BYTES, *[sum(min(n, largest) for n in sizes) for sizes in held])
        if sum(buffers) > allowed and len(held) > 1:
            most = max(len(held) * allowed // sum(buffers), 1)
            # What is held at the cut must be stored, so it goes where that is least.
            length = min(range(most, most // 2, -1), key=lambda n: sum(held[n - 1]))
            raise _TooLongError(self.positions.start + length)

    def is_ready(self, weight: float, run: Run) -> bool:
        if self.schedule is not None and not self.is_compiled:
            self.work_so_far += weight * self.work
            if self.work_so_far >= COMPILING_WORK * len(self.schedule.uncompiled):
                try:
                    self.schedule.compile()
                    self.is_compiled = True
                except (ImportError, OSError, RuntimeError, MemoryError) as error:
                    self.schedule = None
                    text = f"these ops run one by one, since they could not be compiled: {error}"
                    run.warn(self.positions[0], RuntimeWarning(text))
        return self.is_compiled

    def run(self, run: Run) -> bool:
        """False, with nothing changed, if NumPy must say what is wrong or find less memory."""
        schedule = self.schedule
        assert schedule is not None
        donors = [buffer.donor for buffer in schedule.buffers if buffer.donor]
        donated = [node for node in donors if run.owns(node.function.register)]
        try:
            with np.errstate(all="raise"):
                inputs = [_fetched(node.function, run) for node in schedule.inputs]
            arrays = schedule.allocate(inputs, donated)
        except (ArithmeticError, ValueError, MemoryError):
            return False
        run.fused(self._fused, functools.partial(self._compute, schedule, arrays, run))
        return True

    def _compute(self, schedule: Schedule, arrays: list[Array], run: Run) -> None:
        results, raised = schedule.run(arrays)
        for register, array in zip(self.outs, results):
            run.put(register, array)
        for node, flags in sorted(raised, key=lambda pair: pair[0].number):
            position = self.positions[bisect.bisect(self._first_nodes, node.number) - 1]
            name = (
                "reduce" if node.is_reducing else getattr(node.function, "__name__", node.function)
            )
            for text in [text for flag, (_, text) in FLAGS.items() if flags & flag]:
                run.warn(position, RuntimeWarning(f"{text} encountered in {name}"))


def _fetched(source: Given | Array, run: Run) -> Array:
    return np.asarray(run.get(source.register), source.dtype) if type(source) is Given else source  # type: ignore[return-value]


class Stretch:
    """Its work counts `first` times in its first run, and `later` times in the others."""

    def __init__(self, actions: Sequence[Action], first: float, later: float) -> None:
        self._actions, self._weight, self._later = actions, first, later
        self._work = sum(action.size for action in actions)
        self._inputs: dict[int, list[int]] = {}
        self._parts: dict[tuple[Any, ...], _Part | float] = {}  # Or the work so far, with no part.

    def _inputs_from(self, start: int) -> list[int]:
        if start not in self._inputs:
            needed: dict[int, None] = {}
            for action in reversed(self._actions[start:]):
                needed.pop(action.out, None)
                needed.update(dict.fromkeys(action.operands))
            self._inputs[start] = list(needed)
        return self._inputs[start]

    def _part(self, start: int, run: Run) -> _Part | None:
        try:
            key = start, *[_outline(run.get(x)) for x in self._inputs_from(start)]
        except Exception:  # An input has failed, and each op must find that out for itself.
            return None
        part = self._parts.get(key, 0.0)
        if isinstance(part, float):
            work = part + self._weight * self._work
            is_due = start or work >= PLANNING_WORK * len(self._actions)
            if len(self._parts) > _MOST_LAYOUTS * len(self._actions):
                self._parts.clear()
            part = self._parts[key] = self._longest_part(start, run) if is_due else work
        return None if isinstance(part, float) else part

    def _longest_part(self, start: int, run: Run) -> _Part:
        end = len(self._actions)
        while True:
            try:
                return _Part(self._actions, start, end, run)
            except _TooLongError as error:
                (end,) = error.args

    def run(self, run: Run) -> None:
        global _work_so_far
        is_due = _work_so_far + self._weight * self._work >= LOADING_WORK or machine.is_loaded()
        _work_so_far += self._work
        start, count = 0, len(self._actions)
        while start < count:
            part = self._part(start, run) if is_due else None
            positions: Sequence[int] = range(start, count) if part is None else part.positions
            start = positions[-1] + 1
            if part is not None and part.is_ready(self._weight, run) and part.run(run):
                positions = part.after
            run.do(positions)
        self._weight = self._later
