"""The one path of an op: look up its step, name its results, queue it, and tell the tapes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from pdev_core.base.arrays import Array, check_dtype
from pdev_core.base.errstate import error_modes, warning_the_user
from pdev_core.base.ownership import make_writable, unpinned
from pdev_core.base.sites import NO_SITE, user_site
from pdev_core.base.trees import leaves_of, tree_map
from pdev_core.eager.recording import need_data, recorded_by, recording
from pdev_core.eager.steps import Step, make_step
from pdev_core.model import primitives
from pdev_core.model.attributes import localize
from pdev_core.model.devices import HOST, Device
from pdev_core.model.op import COLLECTIVE, OPEN, REPLACE, TRANSFER, WRITES, Attrs, Op, Operands
from pdev_core.model.values import HostValue, Spec, Value, ids, spec_of
from pdev_core.runtime.caller.controller import controller
from pdev_core.runtime.caller.pool import pool
from pdev_core.runtime.protocol import FREE, KEEP, REQUEST, Operand, Out, plain_code
from pdev_core.runtime.worker.kernels import finish_work, same, same_unless_lost

_SYNCHRONIZE = plain_code("synchronize", REQUEST, finish_work)
_FORK = plain_code("write", KEEP, same, size=0)
_FORK_TO_REPLACE = plain_code("write", KEEP, same_unless_lost)
_IN_CALLER = (TRANSFER, OPEN)
_new = object.__new__
_recording = recording.get
# Ops, writes and frees skip `enqueue`, which takes 0.6 µs to this call's 0.1, in an op of 4.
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


def fork(old: Value, spec: Spec, to_replace: bool = False) -> Value:
    """A new value with the same arrays. Once the old one is freed, devices can write in place."""
    value = new_value(old.device, spec)
    code, operand = (_FORK_TO_REPLACE, (old.id,)) if to_replace else (_FORK, old.id)
    _queue((spec.group.number, code, value.id, [operand], user_site(2)))
    return value


def find_step(op: Op, device: Device, operands: Operands, attrs: Attrs) -> tuple[Step, list[Any]]:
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
    device: Device, code: bytes, out: Out, references: Sequence[Any], seconds: float, depth: int = 1
) -> None:
    """The nearest `depth` callers are the library's. Looking at each costs a tenth of an op."""
    _queue((device._group.number, code, out, references, user_site(2 + depth)))
    options = device._options
    controller.work += seconds
    if controller.work > controller.limit:
        controller.pace(options.timeout)
    if options.sync:
        synchronize(device)


def execute(op: Op, device: Device, operands: Operands, attrs: Attrs, taped: bool = True) -> Any:
    """Run an op on values that lie on `device`, or add it to the trace, and tell the tapes.

    It returns a value, or a list of them. A write gives a value that still has its target's arrays.
    The caller lets go of the target, so that they can change in place, and then calls its `commit`.
    """
    active = _recording()
    if active is not None and active.renamed:
        operands = list(map(active.meaning, operands))
    if active is not None and active.trace is not None:
        operands, attrs, outcome = active.trace.add_op(op, device, operands, attrs)
    elif device is HOST or op.role in _IN_CALLER:
        outcome = _run_in_caller(op, device, operands, attrs)
    else:
        step, references = find_step(op, device, operands, attrs)
        if step.spec is not None:
            outcome = new_value(device, step.spec)
            submit(device, step.code, outcome.id, references, step.seconds, 2)
        elif step.is_halved and op.halves:
            exchange, attach = op.halves
            pairs = zip(operands, execute(exchange, device, operands, attrs, taped=False))
            outcome = [execute(attach, device, pair, attrs, taped=False) for pair in pairs]
        elif op.results:
            outcome = [new_value(device, spec) for spec in step.specs]
            submit(device, step.code, tuple([x.id for x in outcome]), references, step.seconds, 2)
        else:
            outcome = fork(operands[0], step.specs[0], op.role == REPLACE)
            references[0] = id = outcome.id
            outcome.commit = partial(submit, device, step.code, id, references, step.seconds)
    if op.has_many_answers and device._group.is_mixed:
        outcome = _first_answer(op, device, outcome)
    if active is not None and taped:
        active.note(op, operands, _values_in(op, outcome), attrs)
    return outcome


def _values_in(op: Op, outcome: Any) -> Any:
    if op.role == OPEN:
        return [x for x in leaves_of(outcome) if isinstance(x, Value)]
    return outcome if op.results else [outcome]


def _first_answer(op: Op, device: Device, outcome: Any) -> Any:
    """A replicated value is one value, so devices of several types all take the first one's.

    Tapes do not see this, and give the op's rule the results that the program goes on with.
    """

    def agreed(value: object) -> object:
        if not (isinstance(value, Value) and value.spec.replicated):
            return value
        if op.role == OPEN and () in (value.spec.shapes or ()):
            return value
        return execute(primitives.broadcast, device, [value], {"root": 0}, taped=False)[0]

    return tree_map(agreed, outcome)


def host_arrays(operands: Operands) -> list[Any]:
    return [x.box[0] if type(x) is HostValue else x for x in operands]


def _run_in_caller(op: Op, device: Device, operands: Operands, attrs: Attrs) -> Any:
    for x in operands:
        need_data(x)
    if op.role in _IN_CALLER:
        with recorded_by((), None):
            return op.kernel(device, *operands, **attrs)
    if op.role in WRITES:
        value = host_value(operands[0].box[0])
        value.commit = partial(warning_the_user, _write_on_host, op, value.box, operands[1:], attrs)
        return value
    arrays = host_arrays(operands)
    if op.role == COLLECTIVE:
        arrays.insert(0, HOST._group.wiring)  # alone in its group, the host is its own transport
    result = warning_the_user(op.kernel, *arrays, **localize(attrs, 0))
    if op.results:
        return [host_value(np.asarray(array), op.scalar) for array in result]
    return host_value(np.asarray(result), op.scalar, op.shares != "never")


def _write_on_host(op: Op, box: list[Array], rest: Operands, attrs: Attrs) -> None:
    if op.role == REPLACE:
        box[0] = unpinned(op.kernel(*host_arrays(rest), **localize(attrs, 0)))
    else:
        op.kernel(make_writable(box, 0), *host_arrays(rest), **localize(attrs, 0))


def ask(device: Device, code: bytes, references: Sequence[Operand] = ()) -> list[Any]:
    """Wait for each worker's reply to a request. Raises any failure that has not been raised."""
    device._check_open()
    group = pool.open(device._group)
    replies = controller.ask(group, code, references, device._options.timeout)
    controller.check(group.workers, replies)
    return replies


def synchronize(device: Device) -> None:
    if device is not HOST:
        ask(device, _SYNCHRONIZE)
