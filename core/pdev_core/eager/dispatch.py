"""The one path of an op: find its device, look up its step, name its results, and queue it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from pdev_core.base.arrays import Array, check_dtype
from pdev_core.base.errstate import error_modes
from pdev_core.base.ownership import make_writable, unpinned
from pdev_core.base.sites import NO_SITE, user_site
from pdev_core.eager.recording import recording
from pdev_core.eager.steps import Step, make_step
from pdev_core.model.devices import HOST, Device
from pdev_core.model.op import COLLECTIVE, OPS, REPLACE, Op
from pdev_core.model.scalars import Scalar
from pdev_core.model.values import HostValue, Spec, Value, ids, localize, need_data, spec_of
from pdev_core.runtime.caller.controller import controller
from pdev_core.runtime.caller.pool import pool
from pdev_core.runtime.protocol import FREE, REQUEST, plain_code
from pdev_core.runtime.worker.kernels import finish_work

# Operands that travel inside a command. Python's keep their weak promotion that way.
SCALARS = frozenset(
    [bool, int, float, complex, type(None), Scalar]
    + [np.dtype(code).type for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]]
)

_SYNCHRONIZE = plain_code("synchronize", REQUEST, finish_work)
_new = object.__new__
_recording = recording.get
# An op and a free skip `enqueue`, whose named tuple and copy make a tiny op a quarter slower.
_queue = controller.queue.append


def new_value(device: Device, spec: Spec) -> Value:
    """A name for what a command will store. Dropping it frees that on the workers."""
    value = _new(Value)
    value.id = id = next(ids) + spec.replicated
    value.spec = spec
    value.device = device
    value.mirrors = None
    value.__del__ = partial(_queue, (spec.group.number, FREE, id, (), NO_SITE))
    return value


def host_value(array: Array, scalar: bool = False, is_view: bool = False) -> HostValue:
    value = _new(HostValue)
    value.id, value.device, value.box = next(ids), HOST, [array if is_view else unpinned(array)]
    check_dtype(array.dtype)
    value.spec = spec_of(HOST._group, True, array.dtype, (array.shape,), scalar)
    return value


def find_step(
    op: Op, device: Device, operands: Sequence[Any], attrs: dict[str, Any]
) -> tuple[Step, list[Any]]:
    """The op's step, and its operands as a command has them."""
    modes = error_modes()
    parts: list[Any] = [op, op.pickle_attrs(attrs) if attrs else None, modes]
    references: list[Any] = []
    for x in operands:
        if type(x) is Value:
            parts.append(x.spec)
            references.append(x.id)
        else:
            parts.append(type(x))
            references.append((x,))
    key, group = tuple(parts), device._group
    return group.steps.get(key) or make_step(op, group, operands, attrs, key), references


def submit(
    device: Device, code: bytes, out: Any, references: Any, seconds: float, depth: int = 1
) -> None:
    """The nearest `depth` callers are the library's. Looking at each costs a tenth of an op."""
    _queue((device._group.number, code, out, references, user_site(2 + depth)))
    options = device._options
    controller.work += seconds
    if controller.work > controller.limit:
        controller.pace(options.timeout)
    if options.sync:
        synchronize(device)


def execute(
    op: Op, device: Device, operands: Sequence[Any], attrs: dict[str, Any], noted: bool = False
) -> Any:
    """Run an op on values that lie on `device`. Returns a value, or a list of them."""
    if (active := _recording()) is not None and not noted:
        if active.renamed:
            operands = list(map(active.meaning, operands))
        if active.trace is None:
            outcome = execute(op, device, operands, attrs, True)
        else:
            operands, attrs, outcome = active.trace.add_op(op, device, operands, attrs)
            if op.has_many_answers:
                outcome = _first_answer(op, device, outcome, active.trace)
        active.note(op, operands, outcome if op.results else [outcome], attrs)
        return outcome
    if device is HOST:
        return _execute_on_host(op, operands, attrs)
    step, references = find_step(op, device, operands, attrs)
    if step.spec is not None:
        outcome = new_value(device, step.spec)
        submit(device, step.code, outcome.id, references, step.seconds, 2)
    else:
        outcome = [new_value(device, spec) for spec in step.specs]
        submit(device, step.code, tuple([x.id for x in outcome]), references, step.seconds, 2)
    return _first_answer(op, device, outcome, None) if op.has_many_answers else outcome


def _first_answer(op: Op, device: Device, outcome: Any, trace: Any) -> Any:
    """A replicated value is one value, so devices of several types all take the first one's.

    Tapes do not see this, and give the op's rule the results that the program goes on with.
    """
    results = outcome if op.results else [outcome]
    if not (device._group.is_mixed and results[0].spec.replicated):
        return outcome
    call = OPS["broadcast"], device, results, {"root": 0}
    agreed = execute(*call, noted=True) if trace is None else trace.add_op(*call)[2]
    return agreed if op.results else agreed[0]


def host_arrays(operands: Sequence[Any]) -> list[Any]:
    return [x.box[0] if type(x) is HostValue else x for x in operands]


def _execute_on_host(op: Op, operands: Sequence[Any], attrs: dict[str, Any]) -> Any:
    for x in operands:
        need_data(x)
    arrays = host_arrays(operands)
    if op.role == COLLECTIVE:
        arrays.insert(0, HOST._group.wiring)  # alone in its group, the host is its own transport
    result = op.kernel(*arrays, **localize(attrs, 0))
    if op.results:
        return [host_value(np.asarray(array), op.scalar) for array in result]
    return host_value(np.asarray(result), op.scalar, op.shares != "never")


def write_on_host(op: Op, target: HostValue, rest: Sequence[Any], attrs: dict[str, Any]) -> None:
    if op.role == REPLACE:
        target.box[0] = unpinned(op.kernel(*host_arrays(rest), **localize(attrs, 0)))
    else:
        op.kernel(make_writable(target.box, 0), *host_arrays(rest), **localize(attrs, 0))


def ask(device: Device, code: bytes, references: Any = ()) -> list[Any]:
    """Wait for each worker's reply to a request. Raises any failure that has not been raised."""
    device._check_open()
    group = pool.open(device._group)
    replies = controller.ask(group, code, references, device._options.timeout)
    controller.check(group.workers, replies)
    return replies


def synchronize(device: Device) -> None:
    if device is not HOST:
        ask(device, _SYNCHRONIZE)
