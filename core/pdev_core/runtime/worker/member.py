"""A worker's part in one group: its values, and how it runs each kind of command."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pdev_core.base.caches import remember
from pdev_core.base.errors import DeviceLostError
from pdev_core.base.errstate import errstate
from pdev_core.base.ownership import make_writable
from pdev_core.model.attributes import localize
from pdev_core.model.link import AMONG_ALL, Link
from pdev_core.model.op import COLLECTIVE, COMPUTE, LARGE, REPLACE, WRITE, WRITES
from pdev_core.model.values import is_replicated
from pdev_core.runtime import spans
from pdev_core.runtime.counts import counts
from pdev_core.runtime.failures import FailedInput, Failure
from pdev_core.runtime.protocol import (
    FREE,
    KEEP,
    PLAN,
    REQUEST,
    Code,
    Command,
    Message,
    Out,
    Packed,
    PlanCall,
    decoded,
)
from pdev_core.runtime.system import reserve

Runner = Callable[[Any, Any], None]  # It takes a command's `out` and its operands.


class Values(dict[Any, Any]):
    def __init__(self) -> None:
        self.failed: dict[Any, Failure] = {}
        self.deferred: dict[Any, Callable[[], None]] = {}  # Each of these stores its value.
        self.device = ""

    def fail(self, id: int, failure: Failure) -> None:
        self.pop(id, None)
        self.deferred.pop(id, None)
        self.failed[id] = failure

    def __missing__(self, id: int) -> Any:
        if id in self.deferred:
            self.deferred.pop(id)()
            return self[id]
        if id not in self.failed:
            raise DeviceLostError(
                f"this tensor's part on {self.device} was lost with a worker that has since been "
                "replaced. Pack or shard it again."
            )
        raise FailedInput(self.failed[id])


class Member:
    array_type: type = np.ndarray
    as_array: Callable[[Any], Any] = staticmethod(np.asarray)

    def __init__(self, send: Callable[[Message], None]) -> None:
        self.rank = 0
        self.names: tuple[str, ...] = ()
        self.addresses: tuple[int, ...] = ()  # These are pids, or ranks in a cluster.
        self.link: Link | None = None
        self.values = Values()
        self.send = send
        self.running: Packed | None = None
        # By command, the replicated values that it failed to make or to write. Peers may not have.
        self.spoiled: dict[int, list[int]] = {}
        self.stretches: dict[Any, Any] = {}  # The backlog keeps what it has compiled here.
        # With whether each counts as an op, and whether it is large and may fuse.
        self._runners: dict[bytes, tuple[Runner, bool, bool]] = {}
        self._last_failed_request: tuple[Out, Failure | None] = 0, None

    def join(self, rank: int, names: tuple[str, ...], addresses: tuple[int, ...]) -> None:
        self.rank, self.names, self.addresses, self.link = rank, names, addresses, None
        self.values.device, self.spoiled = names[rank], {}

    @property
    def command(self) -> Command:
        assert self.running is not None
        return Command(*self.running)

    def execute(self, commands: Sequence[Packed], may_wait: bool = False) -> Sequence[Packed]:
        """With `may_wait` it stops at a large op that may fuse, and returns the rest."""
        values, runners, ops = self.values, self._runners, 0
        rest: Sequence[Packed] = ()
        for command in (todo := iter(commands)):
            _, code, out, operands, _ = command
            if code == FREE:
                if values.pop(out, values) is values:
                    values.failed.pop(out, None)
                    values.deferred.pop(out, None)
                continue
            self.running = command
            try:
                run, is_op, is_large = runners.get(code) or reserve.importing(self._prepare, code)
                if is_large and may_wait:
                    rest = [command, *todo]
                    break
                ops += is_op
                run(out, operands)
            except MemoryError as error:
                reserve.with_reserve(self._fail, error)
            except BaseException as error:
                reserve.spending(self._fail, error)
        self.running = None
        counts.ops += ops
        return rest

    def failure_of(self, error: BaseException) -> Failure:
        """`error` as the failure of the running command."""
        if isinstance(error, FailedInput):
            return error.failure
        _, code, out, _, site = self.command
        follows_peer = self.link is not None and self.link.saw_failure
        order = (out if isinstance(out, int) else out[0], follows_peer, self.rank)
        # A plan says which of its ops it was.
        name, site = vars(error).get("_origin") or (decoded(code).name, site)
        return Failure(error, order, self.names[self.rank], name, site)

    def failed_request(self, ticket: int) -> Failure | None:
        """How the request before this one failed, if it did."""
        failed, failure = self._last_failed_request
        return failure if failed == ticket else None

    def _fail(self, error: BaseException) -> None:
        failure, (route, code, out, operands, _) = self.failure_of(error), self.command
        role = decoded(code).role
        if role == REQUEST:
            self._last_failed_request = out, failure
            self.send(("reply", out, failure))
            return
        # The caller sees a death for itself, and has heard of a failed input already.
        is_news = not isinstance(error, FailedInput) and failure.lost_pid is None
        ids = [out] if isinstance(out, int) else list(out)
        made, written = ([], ids) if role in WRITES else (ids, [])
        if role == PLAN:
            call = PlanCall(*operands)
            made, written = list(call.results), list(call.held)
            if not call.reach & AMONG_ALL and any(map(is_replicated, made)):
                # Here a per-device input alone can spoil a replicated result.
                is_news |= any(
                    id in self.values.failed and not is_replicated(id) for id in call.inputs
                )
        self.values.failed.update(dict.fromkeys(made, failure))
        if (replicated := list(filter(is_replicated, made + written))) and len(self.names) > 1:
            if not self.spoiled:
                self.send(("spoiled", route if isinstance(route, int) else route[0]))
            self.spoiled[ids[0]] = replicated
        if is_news:
            self.send(("failure", failure))

    def kernel_of(self, code: Code) -> Any:
        attrs = {} if code.attrs is None else localize(pickle.loads(code.attrs), self.rank)
        return self._bind(code, code.load_kernel(), attrs)

    def _prepare(self, encoded: bytes) -> tuple[Runner, bool, bool]:
        code = decoded(encoded)
        kernel = self.kernel_of(code)
        if code.modes is not None:
            kernel = errstate(code.modes)(kernel)
        is_op = code.role not in (KEEP, REQUEST) and code.activity != spans.TRANSFER
        prepared = self._runner(code, kernel), is_op, (code.size or 0) >= LARGE
        return remember(self._runners, encoded, prepared, len(encoded))

    def _bind(self, code: Code, kernel: Any, attrs: dict[str, Any]) -> Any:
        return functools.partial(kernel, **attrs) if attrs else kernel

    def _runner(self, code: Code, kernel: Callable[..., Any]) -> Runner:
        values, ndarray, as_array = self.values, self.array_type, self.as_array

        def inputs(operands: Any) -> list[Any]:
            return [values[x] if type(x) is int else x[0] for x in operands]

        def store(out: Any, result: Any) -> None:
            if type(out) is tuple:
                for id, array in zip(out, result, strict=True):
                    values[id] = as_array(array)
            else:
                values[out] = as_array(result)

        def compute(out: Any, operands: Any) -> None:
            result = kernel(*[values[x] if type(x) is int else x[0] for x in operands])
            if type(result) is ndarray and type(out) is int:
                values[out] = result
            else:
                store(out, result)

        def collective(out: Any, operands: Any) -> None:
            link = self.link
            assert link is not None
            store(out, link.attend(lambda: kernel(link, *inputs(operands)), code.reach))

        def write(out: Any, operands: Any) -> None:
            rest = inputs(operands[1:])
            kernel(make_writable(values, out), *rest)

        def replace(out: Any, operands: Any) -> None:
            values[out] = kernel(*inputs(operands[1:]))
            values.failed.pop(out, None)
            values.deferred.pop(out, None)

        def keep(out: Any, operands: Any) -> None:
            values[out] = kernel(*inputs(operands))

        def request(out: Any, operands: Any) -> None:
            self.send(("reply", out, kernel(*inputs(operands))))

        runners: dict[str, Runner] = {
            COMPUTE: compute,
            COLLECTIVE: collective,
            WRITE: write,
            REPLACE: replace,
            KEEP: keep,
            PLAN: functools.partial(kernel, self),
            REQUEST: request,
        }
        return runners[code.role]
