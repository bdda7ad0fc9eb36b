"""Writes. A tensor is rebound to a new value, which reuses the old array if it alone held it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from pdev_core.base.arrays import Array, DType, Shape
from pdev_core.base.errors import DivergenceError
from pdev_core.base.ownership import pinned_by
from pdev_core.eager.aliasing.views import (
    Derivation,
    View,
    as_inputs,
    derive,
    drop_views,
    lineage,
    path_to,
    root_of,
    snapshot,
    write_lock,
)
from pdev_core.eager.dispatch import execute, find_step, fork, host_arrays, host_value
from pdev_core.eager.global_array import GlobalArray
from pdev_core.eager.placement import as_operand, bring
from pdev_core.eager.recording import Tape, active_logs, active_trace, need_data, read, recording
from pdev_core.eager.steps import infer
from pdev_core.eager.tensor import Tensor
from pdev_core.eager.transfer.download import resolve
from pdev_core.model import forms, primitives
from pdev_core.model.attributes import localize, per_rank
from pdev_core.model.devices import HOST
from pdev_core.model.gradients import unchanged
from pdev_core.model.op import MACRO, REPLACE, WRITE, Attrs, Op, Operands, Store, define
from pdev_core.model.values import HostValue, Spec, Value, frozen


def _converted(value: Any, *, shape: Shape, dtype: DType, casting: Any) -> Array:
    if type(value) is np.ndarray and (value.shape, value.dtype) == (shape, dtype):
        return value if value.flags.forc else value.copy()
    result = np.empty(shape, dtype)
    np.copyto(result, value, casting)
    return result


def _overwrite_rule(target: Array, value: Any, *, shape: Shape, dtype: DType, casting: Any) -> None:
    np.broadcast_to(value, shape)
    np.copyto(np.empty(0, dtype), np.empty(0, value.dtype) if np.ndim(value) else value, casting)


OVERWRITE = define(
    "overwrite",
    _converted,
    forms.OPAQUE,
    _overwrite_rule,
    role=REPLACE,
    gradient=(None, unchanged),
    is_identity="if alike",
    store=lambda **_: Store(),
)


def overwrite(target: Any, value: Any, casting: str = "same_kind") -> Any:
    """Give `target` a whole new content, of the shape and dtype that it has."""
    if isinstance(target, GlobalArray):
        write(OVERWRITE, target, value, shape=target.shape, dtype=target.dtype, casting=casting)
        return target
    if not isinstance(target, Tensor):
        np.copyto(target, value._converted(), casting)  # type: ignore[arg-type]
        return target
    dtype, shapes = resolve(target._value)
    if target._value.device is HOST and isinstance(value, Tensor):
        np.copyto(np.empty(0, dtype), np.empty(0, value.dtype), casting)  # type: ignore[arg-type]
    write(OVERWRITE, target, value, shape=per_rank(shapes), dtype=dtype, casting=casting)
    return target


def write(op: Op, target: Any, /, *inputs: Any, **attrs: Any) -> None:
    """Run an op that changes its first operand on `target`, and on all that shares its memory."""
    inputs = tuple(map(as_operand, inputs))
    with write_lock:
        if any(isinstance(x, GlobalArray) for x in (target, *inputs)):
            GlobalArray._rules.write(op, target, inputs, attrs)
        else:
            _write(op, target, inputs, attrs)


def _write_through_macro(op: Op, target: Tensor, inputs: Sequence[Any], attrs: Attrs) -> None:
    """The last view that takes communication is written as a copy, and that is sent back."""
    links = lineage(target)
    last = max(place for place, link in enumerate(links) if link._derivation.op.role == MACRO)
    view = copy = snapshot(links[last])
    for step, operands, step_attrs in [link._derivation for link in links[last + 1 :]]:
        view = derive(step, view, *as_inputs(operands), **step_attrs)
    write(op, view, *inputs, **attrs)
    macro, operands, macro_attrs = links[last]._derivation
    assert macro.write_back is not None
    macro.write_back(links[last]._parent, copy, *as_inputs(operands), **macro_attrs)


def _write(op: Op, target: Tensor, inputs: Sequence[Any], attrs: Attrs) -> None:
    root, path = path_to(target) if type(target) is View else (target, [])
    if path and _is_read_only(path):
        raise ValueError("assignment destination is read-only; write to a copy of it")
    if path and any(step.op.role == MACRO for step in path):
        return _write_through_macro(op, target, inputs, attrs)
    cut_off: list[tuple[Tape, Value]] = []
    for log in active_logs():
        cut_off += [(log, value) for value in _take_in_watched_views(root, log.watched_views)]
    device = read(root).device
    device._check_open()
    operands = [bring(_apart_from(root, x), device) for x in inputs]
    trace = active_trace()
    if path:
        _check_write(op, [target._value, *operands], attrs)
        steps = [(step.op, len(step.operands), step.attrs) for step in path]
        operands = [*(operand for step in path for operand in step.operands), *operands]
        op, attrs = primitives.write_through_view, {"path": steps, "op": op, "attrs": attrs}
    for same in [root] if trace is None else trace.twins(root):
        if same._views:
            drop_views(same)
    write_to_root(op, root, operands, attrs)
    for log, value in cut_off:
        fix = "Watch a copy of the view, or watch its base."
        log.forbid("a write to the base of a watched read-only view", [value], [read(root)], fix)


def _check_write(op: Op, operands: Operands, attrs: Attrs) -> None:
    """Raise at the user's line what a write to a view would raise on the devices."""
    trace, device = active_trace(), operands[0].device
    if trace is not None or device is HOST:
        (infer if trace is None else trace.infer)(op, device._group, operands, attrs)
    else:
        find_step(op, device, operands, attrs)  # This remembers what it has checked.


def _is_read_only(path: Sequence[Derivation]) -> bool:
    return any(step.op.shares == "read-only" for step in path)


def _take_in_watched_views(root: Tensor, watched: list[Tensor]) -> list[Value]:
    """After a write, views come from the root. So the root must first come from watched ones.

    Returns the values of those that it cannot come from, since they are read-only.
    """
    read_only = []
    own = [(view, snapshot(view)) for view in watched if root_of(view) is root]
    watched[:] = [view for view in watched if root_of(view) is not root]
    for view, value in own:
        base, path = path_to(view)
        if base is root and _is_read_only(path):
            read_only.append(value._value)
        elif base is root:
            overwrite(view, value)
    return read_only


def _apart_from(root: Tensor, x: Any) -> Any:
    # Copying a row that is being assigned is cheaper than having the write copy the whole array.
    return x.copy() if isinstance(x, View) and root_of(x) is root else x


def write_to_root(op: Op, root: Tensor, operands: Operands, attrs: Attrs) -> None:
    trace, old = active_trace(), read(root)
    if trace is None and isinstance(old, HostValue) and pinned_by(old.box[0]) is root:
        return _write_to_pinned(op, root, old, operands, attrs)
    is_source = getattr(root, "trainable", False)
    new = execute(op, old.device, [old, *operands], attrs, taped=not is_source)
    _check_kind(root, new.spec)
    if is_source:
        _cut_gradient(op, [old, *operands], new)
    if trace is not None:
        trace.stand_in(root)._value = new
        return
    root._value, commit = new, new.commit
    del old, new.commit  # Now the arrays can be changed in place.
    commit()


def _cut_gradient(op: Op, operands: Operands, new: Value) -> None:
    """Each of a variable's values is a source of its own, so none may also pass its gradient on."""
    for log in active_logs():
        inputs = operands if log.tracked.get(operands[0].id) and op.role == WRITE else operands[1:]
        fix = "Write outside the tape, use a plain tensor, or stop_gradient the written value."
        log.forbid("a write to a trainable variable", inputs, [new], fix)


def _write_to_pinned(op: Op, root: Tensor, old: HostValue, rest: Operands, attrs: Attrs) -> None:
    """Memory that is shared through DLPack changes in place, so tapes get copies beforehand."""
    active, memory = recording.get(), old.box[0]
    for x in rest:
        need_data(x)
    before = [] if active is None else [frozen(x) for x in (old, *rest)]
    if op.role == REPLACE:
        memory[...] = op.kernel(*host_arrays(rest), **localize(attrs, 0))
    else:
        op.kernel(memory, *host_arrays(rest), **localize(attrs, 0))
    root._value = new = host_value(memory, is_view=True)
    if getattr(root, "trainable", False):
        _cut_gradient(op, before, new)
    elif active is not None:
        active.note(op, before, [new], attrs)


def _check_kind(root: Tensor, spec: Spec) -> None:
    if root._fixed_kind and root._value.spec.replicated and not spec.replicated:
        raise DivergenceError(
            "a replicated variable cannot take a per-device value. Combine the devices' values "
            "first, with pdev.all_reduce or a global_* reduction, or make the variable with "
            "replicated=False."
        )


def prepare_for_write(root: Tensor) -> Value:
    """Give a tensor a value of its own, which a command other than an op will change."""
    with write_lock:
        drop_views(root)
        root._value = value = fork(root._value, root._value.spec)
    return value
