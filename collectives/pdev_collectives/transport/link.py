"""What carries a group's collectives. Their algorithms know nothing else of it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from pdev_collectives.transport.calls import Call, Leeway, describe, mismatch
from pdev_collectives.transport.folding import as_stack, bound_fold, fold_each, result_dtype
from pdev_collectives.transport.mail import Mail
from pdev_core.base.arrays import Array
from pdev_core.base.caches import remember
from pdev_core.model.link import Timed
from pdev_core.runtime.counts import counts
from pdev_core.runtime.failures import FailedInput, Failure, first_failure
from pdev_core.runtime.worker import here

T = TypeVar("T")
Letter = Sequence[Any]  # of arrays, with None for a gap
Reduce = Callable[[Sequence[Array]], list[Array]]
# For even and odd rounds: where this device's arrays go, and what reduces each of them.
_Sides = list[tuple[list[Array], list[Callable[[], Any]]]]

_INLINE_BYTES = 16 << 10
_WITHDRAWN, _FINISHED, _EXPLAINING, _STUCK = 0, -1, -2, -3  # signatures that no call has


def is_small(array: Array) -> bool:
    """Whether it travels inside a pickled message."""
    return array.nbytes <= _INLINE_BYTES or array.dtype.hasobject


class Transport:
    """One device's end. As it stands it serves a group of one; a real one replaces `exchange`,
    and may replace the other collectives with something faster that gives the same bits.

    Each of them raises on every device unless all make the same call.
    """

    rank = 0
    size = 1
    pays_for_each_copy = False  # of a letter that goes to several devices
    paths: tuple[str, ...] = ()  # of the running call's arrays, inside a user's function

    def begin(self) -> None:
        """Before an op. A group of one has nobody to keep in step with."""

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

    def exchange_nearby(
        self, call: Call, letters: Sequence[Letter], read: Callable[[list[Letter]], T]
    ) -> T:
        """`exchange`, in a call whose reach is `AMONG_NEIGHBOURS`. Letters to others are empty."""
        return self.exchange(call, letters, read)

    def join(self, call: Call, letter: Letter, axis: int) -> list[Array]:
        """For each place in the letter, the devices' arrays concatenated."""

        def read(letters: list[Letter]) -> list[Array]:
            columns = [[part for part in parts if part is not None] for parts in zip(*letters)]
            return [np.concatenate(parts, axis) for parts in columns]

        return self.exchange(call, [letter] * self.size, read)

    def join_filled(
        self, call: Call, lengths: Sequence[Sequence[int]], fill: Callable[[list[Array]], None]
    ) -> list[Array]:
        """`join` for bytes that are yet to be made, so that they can be made in place.

        Result i has `lengths[i][rank]` bytes from each rank. `fill` writes this device's part of
        each, and keeps none of them.
        """
        parts = [np.empty(row[self.rank], np.uint8) for row in lengths]
        fill(parts)
        parts.reverse()  # so that each is freed as soon as it is joined
        return [self.join(call, [parts.pop()], 0)[0] for _ in lengths]

    def all_reduce(self, arrays: Sequence[Array], op: str) -> list[Array]:
        call = self.call("all_reduce", arrays, None, op=op)
        return self.exchange(call, [arrays] * self.size, lambda letters: fold_each(op, letters))

    def waiting_ranks(self) -> list[int]:
        return []


def _name_of(call: Call, *_: Any) -> str:
    return call.text.partition("(")[0]


class Link(Transport, ABC):
    """A worker's end, which keeps it in lock step with its peers.

    In a *round*, each device signs with its call. Invariant: no device leaves a round before all
    have entered it, and all see the same signatures. If those differ, all spend one more round on
    saying what they were doing, and raise. A device that cannot go on while a round is due, or
    whose function has ended, still takes part. So a wait lasts only while a peer is on its way.

    The worker runs an op through `attend`, and calls `finish` and then `mail.clear` after a user's
    function.
    """

    mail: Mail
    carry: Callable[[], Any]  # On a plug-in worker, it gives what runs kernels on its arrays.

    def __init__(self, rank: int, names: Sequence[str]) -> None:
        self.rank, self.size, self.names = rank, len(names), names
        self.count = 0  # of rounds entered
        self.owes_round = False
        self.saw_failure = False
        self.reach, self.is_last = 0, True  # These are about the running command.
        self._reductions: dict[tuple[Any, ...], tuple[Call, _Sides, Reduce | None]] = {}

    @abstractmethod
    def arrive(self, signature: int) -> bool:
        """Take part in a round, which settles `owes_round`. Returns whether all signed alike."""

    @abstractmethod
    def share(self, signature: int, message: Any) -> list[Any]:
        """Every device's message, in a round that all are known to sign alike."""

    @abstractmethod
    def slots_for_bytes(self, side: int) -> tuple[Array, Array]:
        """For even or odd rounds: the bytes that go to all, and a row for those of each device."""

    @abstractmethod
    def large_reduction(self, call: Call, arrays: Sequence[Array], op: str) -> Reduce:
        """The all-reduce of buckets like this one, which does not fit a slot."""

    def all_reduce(self, arrays: Sequence[Array], op: str) -> list[Array]:
        key = (op, self.paths, *[(array.shape, array.dtype) for array in arrays])
        call, sides, large = self._reductions.get(key) or self._plan_reduction(key, arrays, op)
        if self.size > 1:
            counts.bytes_exchanged += call.nbytes
        if large is not None:
            return large(arrays)
        places, folds = sides[self.count & 1]
        for place, array in zip(places, arrays):
            place[...] = array
        self.meet(call)
        return [one() for one in folds]

    def _plan_reduction(
        self, key: tuple[Any, ...], arrays: Sequence[Array], op: str
    ) -> tuple[Call, _Sides, Reduce | None]:
        """A bucket that fits a slot is laid out there once. Each device reduces all of it."""
        call, offsets = self.call("all_reduce", arrays, None, op=op), [0]
        for array in arrays:
            result_dtype(op, array.dtype)  # It raises for a dtype that cannot be reduced.
            offsets.append(offsets[-1] + -(-array.nbytes // 16) * 16)
        sides: _Sides = []
        for sent, received in map(self.slots_for_bytes, (0, 1)):
            if offsets[-1] <= sent.shape[1] and not any(x.dtype.hasobject for x in arrays):
                places = [as_stack(sent[:, at:], x) for x, at in zip(arrays, offsets)]
                stacks = [as_stack(received[:, at:], x) for x, at in zip(arrays, offsets)]
                sides.append((places, [bound_fold(op, stack) for stack in stacks]))
        large = None if sides else self.large_reduction(call, arrays, op)
        return remember(self._reductions, key, (call, sides, large), most=256)

    def begin(self) -> None:
        """Before an op: the peers will wait for this device, whatever happens to it."""
        self.owes_round, self.saw_failure, self.paths = True, False, ()

    def start_command(self) -> None:
        """Before a command's first collective."""
        self.begin()

    def attend(self, work: Callable[[], T], reach: int, is_last: bool = True) -> T:
        """Do work that calls collectives. If it raises, attend the round that the peers wait in.

        A user's function may catch an error and go on. So its calls have no `reach`, and owe no
        round until they start.
        """
        self.reach, self.is_last = reach, is_last
        if reach:
            self.start_command()
        try:
            return work()
        except BaseException as error:
            self.withdraw(error)
            raise

    def withdraw(self, error: BaseException) -> None:
        if self.owes_round or not self.is_last:
            failure = here.current_member().failure_of(error)
            if not self.arrive(_WITHDRAWN):
                self._explain(f"raised {type(error).__name__}", failure)

    def timed(self) -> list[Timed]:
        return [
            Timed(self, "arrive", None),
            Timed(self, "exchange", _name_of),
            Timed(self, "exchange_nearby", _name_of),
            Timed(self, "join", _name_of),
            Timed(self, "all_reduce", lambda *_: "all_reduce"),
            Timed(self.mail, "_next", None),
            Timed(self.mail, "send", lambda *_: "send"),
            Timed(self.mail, "recv", lambda *_: "recv"),
        ]

    def count_sent(self, letters: Sequence[Letter]) -> None:
        """An array counts once, however many peers it is for."""
        sent = {id(x): x for to, letter in enumerate(letters) if to != self.rank for x in letter}
        counts.bytes_exchanged += sum([x.nbytes for x in sent.values() if x is not None])

    def meet(self, call: Call) -> None:
        if not self.arrive(call.signature):
            raise self._explain(f"called {call.text}")

    def give_up(self, doing: str) -> Exception:
        """For a wait outside the rounds that can never end."""
        self.arrive(_STUCK - self.rank)
        return self._explain(doing)

    def finish(self, failure: Failure | None) -> None:
        """After a user's function: attend rounds until every device's has ended."""
        while not self.arrive(_FINISHED):
            self._explain("raised an exception" if failure else "returned", failure)

    def _explain(self, doing: str, failure: Failure | None = None) -> Exception:
        self.is_last = True  # All devices raise now, so none waits in a later round.
        doings, failures = zip(*self.share(_EXPLAINING, (doing, failure)))
        causes = [cause for cause in failures if cause is not None]
        self.saw_failure = self.saw_failure or (bool(causes) and failure is None)
        if causes and here.link is None:  # for an op, a peer's failure is a failed input
            return FailedInput(first_failure(causes))
        return mismatch(self.names, doings)


def current_link() -> Link:
    """On a worker, the link of the group whose command is running."""
    link = here.current_member().link
    assert isinstance(link, Link)
    return link
