"""A worker's part in one group: its values, and how it runs each kind of command.

A command is `(route, code, out, operands, site)`, or `(route, id)` to free a value. `code` is a
pickled op with its attributes, so a worker needs no table that it could lack after a restart.
An operand is a value's id, or a constant in a 1-tuple.
"""

from __future__ import annotations

import functools
import importlib
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

from pdev_core.base.errors import DeviceLostError
from pdev_core.base.ownership import make_writable
from pdev_core.model.values import localize
from pdev_core.runtime.counts import counts
from pdev_core.runtime.failures import FailedInput, Failure
from pdev_core.runtime.worker import here

Instruction = Callable[[Any, Any], None]

# What an op does with its kernel.
COMPUTE = "compute"  # stores the array, or arrays, that it returns
COLLECTIVE = "collective"  # the same, and it takes the group's transport first
WRITE = "write"  # lets it change its first operand, which a failure leaves as it was
REPLACE = "replace"  # stores its result over its first operand, which it does not read
KEEP = "keep"  # stores what it returns as it is, array or not
PLAN = "plan"  # takes the member and the operands as they are; its first `out` only orders it
REQUEST = "request"  # sends what it returns to the caller


def encode_op(name: str, role: str, kernel: bytes, attrs: bytes | None, errstate: Any) -> bytes:
    return pickle.dumps((name, role, kernel, attrs, errstate))


def plain_code(name: str, role: str, kernel: Callable[..., Any]) -> bytes:
    """The code of one of the runtime's own commands, which have no attributes."""
    return encode_op(name, role, pickle.dumps((kernel.__module__, kernel.__name__)), None, None)


def _load_kernel(shipped: bytes) -> Any:
    kernel = pickle.loads(shipped)
    if type(kernel) is tuple:  # by name, so that a module can make its codes while it loads
        return getattr(importlib.import_module(kernel[0]), kernel[1])
    return kernel


def _uncounted(instruction: Instruction, out: Any, operands: Any) -> None:
    """Commands are counted by the batch, so one that is no op takes itself out."""
    try:
        instruction(out, operands)
    finally:
        counts.ops -= 1


class _Values(dict[Any, Any]):
    def __init__(self) -> None:
        self.failed: dict[int, Failure] = {}

    def __missing__(self, id: int) -> Any:
        if id not in self.failed:
            member = here.current_member()
            raise DeviceLostError(
                f"this tensor's part on {member.name} was lost with a worker that has since been "
                "replaced. Pack or shard it again."
            )
        raise FailedInput(self.failed[id])


class Member:
    array_type: type = np.ndarray
    as_array: Callable[[Any], Any] = staticmethod(np.asarray)

    def __init__(self, send: Callable[[Any], None]) -> None:
        self.rank = 0
        self.names: tuple[str, ...] = ()
        self.addresses: tuple[int, ...] = ()  # pids, or ranks in a cluster
        self.link: Any = None
        self.values = _Values()
        self.send = send
        self._instructions: dict[bytes, Instruction] = {}
        self._last_failed_request: tuple[int, Failure | None] = 0, None

    @property
    def name(self) -> str:
        return self.names[self.rank]

    def execute(self, commands: list[tuple[Any, ...]]) -> None:
        values, instructions = self.values, self._instructions
        for command in commands:
            if len(command) == 2:
                if values.pop(command[1], values) is values:
                    values.failed.pop(command[1], None)
                continue
            here.command = command
            try:
                instruction = instructions.get(command[1]) or self._prepare(command[1])
                instruction(command[2], command[3])
            except BaseException as error:
                self._fail(command, error)
        here.command = ()
        counts.ops += (sum(map(len, commands)) - 2 * len(commands)) // 3  # all but the frees

    def failure_of(self, error: BaseException, command: tuple[Any, ...]) -> Failure:
        if isinstance(error, FailedInput):
            return error.failure
        _, code, out, _, site = command
        follows_peer = self.link is not None and self.link.saw_failure
        order = (out[0] if type(out) is tuple else out, follows_peer, self.rank)
        # A plan says which of its ops it was.
        name, site = vars(error).get("_origin") or (pickle.loads(code)[0], site)
        return Failure(error, order, self.name, name, site)

    def failed_request(self, ticket: int) -> Failure | None:
        """How the request before this one failed, if it did."""
        failed, failure = self._last_failed_request
        return failure if failed == ticket else None

    def _fail(self, command: tuple[Any, ...], error: BaseException) -> None:
        failure = self.failure_of(error, command)
        role, out = pickle.loads(command[1])[1], command[2]
        if role == REQUEST:
            self._last_failed_request = out, failure
            self.send(("reply", out, failure))
            return
        if role not in (WRITE, REPLACE):
            for id in out[role == PLAN :] if type(out) is tuple else (out,):
                self.values.failed[id] = failure
        # The caller sees a death for itself, and has heard of a failed input already.
        if not isinstance(error, FailedInput) and failure.lost_pid is None:
            self.send(("failure", failure))

    def _prepare(self, code: bytes) -> Instruction:
        name, role, shipped_kernel, attrs, errstate = pickle.loads(code)
        attrs = {} if attrs is None else localize(pickle.loads(attrs), self.rank)
        kernel = self._bind(name, role, _load_kernel(shipped_kernel), attrs)
        if errstate is not None:
            kernel = np.errstate(**dict(errstate))(kernel)
        instruction = self._instruction(role, kernel)
        if role in (KEEP, REQUEST) or name == "upload":
            instruction = functools.partial(_uncounted, instruction)
        if len(code) < 4096:  # larger ones carry data, and rarely come again
            if len(self._instructions) > 4096:
                self._instructions.clear()
            self._instructions[code] = instruction
        return instruction

    def _bind(self, name: str, role: str, kernel: Any, attrs: dict[str, Any]) -> Any:
        return functools.partial(kernel, **attrs) if attrs else kernel

    def _instruction(self, role: str, kernel: Callable[..., Any]) -> Instruction:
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
            link.begin()
            try:
                results = kernel(link, *inputs(operands))
            except BaseException as error:
                link.withdraw(error)  # or the peers would wait for ever
                raise
            store(out, results)

        def write(out: Any, operands: Any) -> None:
            rest = inputs(operands[1:])
            kernel(make_writable(values, out), *rest)

        def replace(out: Any, operands: Any) -> None:
            values[out] = kernel(*inputs(operands[1:]))
            values.failed.pop(out, None)

        def keep(out: Any, operands: Any) -> None:
            values[out] = kernel(*inputs(operands))

        def request(out: Any, operands: Any) -> None:
            self.send(("reply", out, kernel(*inputs(operands))))

        instructions: dict[str, Instruction] = {
            COMPUTE: compute,
            COLLECTIVE: collective,
            WRITE: write,
            REPLACE: replace,
            KEEP: keep,
            PLAN: functools.partial(kernel, self),
            REQUEST: request,
        }
        return instructions[role]
