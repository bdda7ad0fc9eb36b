"""Writes. A tensor is rebound to a new value, which reuses the old array if it alone held it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from pdev_core.autodiff.log import Log
from pdev_core.autodiff.pullback import pullback
from pdev_core.base.arrays import Array, DType, Shape
from pdev_core.base.errors import DeviceLostError, DivergenceError
from pdev_core.base.ownership import pinned_by
from pdev_core.base.sites import user_site
from pdev_core.eager.aliasing.views import Derivation, View, drop_views, path_to, root_of, snapshot
from pdev_core.eager.dispatch import (
    find_step,
    host_arrays,
    host_value,
    new_value,
    submit,
    write_on_host,
)
from pdev_core.eager.moves import identity
from pdev_core.eager.placement import apply, as_operand, bring, read
from pdev_core.eager.recording import Recording, active_logs, active_trace, recording
from pdev_core.eager.steps import infer
from pdev_core.eager.tensor import Tensor
from pdev_core.eager.transfer.download import resolve, single_value
from pdev_core.model.devices import HOST
from pdev_core.model.gradients import Joint, unchanged
from pdev_core.model.op import REPLACE, WRITE, Op, Store, define
from pdev_core.model.values import HostValue, Spec, Value, frozen, localize, need_data, per_rank
from pdev_core.runtime.caller.controller import controller
from pdev_core.runtime.failures import FailedInput
from pdev_core.runtime.protocol import KEEP, Command, plain_code
from pdev_core.runtime.worker import here


def _same(array: Any) -> Any:
    return array


def _same_unless_lost(id: int) -> Any:
    """A part that a restart lost is no error yet, if it is about to be replaced."""
    try:
        return here.current_member().values[id]
    except DeviceLostError as error:
        raise FailedInput(here.current_member().failure_of(error)) from None


_FORK = plain_code("write", KEEP, _same)
_FORK_TO_REPLACE = plain_code("write", KEEP, _same_unless_lost)


def _through(root: Array, *operands: Any, path: Any, op: Op, attrs: dict[str, Any]) -> None:
    view, rest = root, list(operands)
    for step, count, step_attrs in path:
        view = step.kernel(view, *rest[:count], **step_attrs)
        del rest[:count]
    if np.size(view) and not np.may_share_memory(view, root):
        raise ValueError("this tensor is no longer a view of its base; write to the base instead")
    if op.name == _OVERWRITE.name:
        view[...] = op.kernel(*rest, **{**attrs, "shape": view.shape})
    else:
        op.kernel(view, *rest, **attrs)


def _through_gradient(
    gs: Any, _results: Any, inputs: Any, wanted: Any, *, path: Any, op: Op, attrs: Any
) -> list[Any]:
    count = sum(count for _, count, _ in path)
    root, indices, operands = inputs[0], inputs[1 : 1 + count], inputs[1 + count :]

    def view_of(root: Tensor) -> Tensor:
        rest = indices
        for step, count, step_attrs in path:
            root, rest = apply(step, root, *rest[:count], **step_attrs), rest[count:]
        return root

    def as_overwrite(root: Tensor, *varying: Tensor) -> Tensor:
        given, changed, result = iter(varying), view_of(root), identity(root)
        write(
            op, changed, *[next(given) if isinstance(x, Tensor) else x for x in operands], **attrs
        )
        whole = {"shape": per_rank(changed.shapes), "dtype": changed.dtype, "casting": "unsafe"}
        write(_THROUGH, result, *indices, changed, path=path, op=_OVERWRITE, attrs=whole)
        return result

    if op is not _OVERWRITE:
        sources = [root, *[x for x in operands if isinstance(x, Tensor)]]
        found = iter(pullback(as_overwrite, sources, gs[0]))
        return [
            next(found),
            *[None] * count,
            *[next(found) if isinstance(x, Tensor) else None for x in operands],
        ]
    inside = view_of(gs[0])
    if any(step.name == "imag" for step, _, _ in path):  # rules take no conjugates
        inside = -inside
    if gs[0].dtype.kind == "c":  # the view may show half of each element
        outside = gs[0] - pullback(view_of, gs, inside)[0]
    else:  # a difference would turn an infinite gradient into NaN
        outside = np.where(pullback(view_of, gs, np.ones_like(inside))[0], 0, gs[0])
    return [outside, *[None] * (len(inputs) - 2), inside]


def _through_store(*, path: Any, op: Op, attrs: dict[str, Any]) -> Store | None:
    store = None if op.store is None else op.store(**attrs)
    if store is None or any(count or step.shares != "always" for step, count, _ in path):
        return None
    return Store(store.ufunc, [*((step, step_attrs) for step, _, step_attrs in path), *store.path])


_THROUGH = define(
    "write_through_view",
    _through,
    role=WRITE,
    gradient=Joint(_through_gradient),
    store=_through_store,
)


def _converted(value: Any, *, shape: Shape, dtype: DType, casting: Any) -> Array:
    if type(value) is np.ndarray and (value.shape, value.dtype) == (shape, dtype):
        return value if value.flags.forc else value.copy()
    result = np.empty(shape, dtype)
    np.copyto(result, value, casting)
    return result


def _overwrite_rule(target: Array, value: Any, *, shape: Shape, dtype: DType, casting: Any) -> None:
    np.broadcast_to(value, shape)
    np.copyto(np.empty(0, dtype), np.empty(0, value.dtype) if np.ndim(value) else value, casting)


_OVERWRITE = define(
    "overwrite",
    _converted,
    _overwrite_rule,
    role=REPLACE,
    gradient=(None, unchanged),
    is_identity="if alike",
    store=lambda **_: Store(),
)


def overwrite(target: Any, value: Any, casting: str = "same_kind") -> Any:
    """Give `target` a whole new content, of the shape and dtype that it has."""
    if not isinstance(target, Tensor):
        np.copyto(target, single_value(value._value), casting)  # type: ignore[arg-type]
        return target
    dtype, shapes = resolve(target._value)
    if target._value.device is HOST and isinstance(value, Tensor):
        np.copyto(np.empty(0, dtype), np.empty(0, value.dtype), casting)  # type: ignore[arg-type]
    write(_OVERWRITE, target, value, shape=per_rank(shapes), dtype=dtype, casting=casting)
    return target


def write(op: Op, target: Tensor, /, *inputs: Any, **attrs: Any) -> None:
    """Run an op that changes its first operand on `target`, and on all that shares its memory."""
    root, path = path_to(target)
    if _is_read_only(path):
        raise ValueError("assignment destination is read-only; write to a copy of it")
    cut_off: list[tuple[Log, Value]] = []
    for log in active_logs():
        cut_off += [(log, value) for value in _take_in_watched_views(root, log.watched_views)]
    device = read(root).device
    device._check_open()
    operands = [bring(_apart_from(root, as_operand(x)), device) for x in inputs]
    trace = active_trace()
    if path:
        check = infer if trace is None else trace.infer
        check(op, device._group, [target._value, *operands], attrs)  # to raise at the user's line
        steps = [(step.op, len(step.operands), step.attrs) for step in path]
        operands = [*(operand for step in path for operand in step.operands), *operands]
        op, attrs = _THROUGH, {"path": steps, "op": op, "attrs": attrs}
    for same in [root] if trace is None else trace.twins(root):
        if same._views:
            drop_views(same)
    write_to_root(op, root, operands, attrs)
    for log, value in cut_off:
        fix = "Watch a copy of the view, or watch its base."
        log.forbid("a write to the base of a watched read-only view", [value], [read(root)], fix)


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


def write_to_root(op: Op, root: Tensor, operands: Sequence[Any], attrs: dict[str, Any]) -> None:
    active, old = recording.get(), read(root)
    device = old.device
    if active is not None and active.trace is not None:
        (_, *operands), attrs, new = active.trace.add_op(op, device, [old, *operands], attrs)
        _check_kind(root, new.spec)
        active.trace.stand_in(root)._value = new
    elif isinstance(old, HostValue):
        for x in operands:
            need_data(x)
        if pinned_by(old.box[0]) is root:
            return _write_to_pinned(op, root, old, operands, attrs)
        root._value = new = host_value(old.box[0])
    else:
        step, references = find_step(op, device, [old, *operands], attrs)
        _check_kind(root, step.specs[0])
        root._value = new = fork(old, step.specs[0], op.role == REPLACE)
    if active is not None:
        _note_write(active, op, root, [old, *operands], new, attrs)
    del old  # so that the array can be changed in place
    if type(new) is HostValue:
        write_on_host(op, new, operands, attrs)
    elif type(new) is Value:
        references[0] = new.id
        submit(device, step.code, new.id, references, step.seconds)


def _write_to_pinned(
    op: Op, root: Tensor, old: HostValue, rest: Sequence[Any], attrs: dict[str, Any]
) -> None:
    """Memory that is shared through DLPack changes in place, so tapes get copies beforehand."""
    active, memory = recording.get(), old.box[0]
    before = [] if active is None else [frozen(x) for x in (old, *rest)]
    if op.role == REPLACE:
        memory[...] = op.kernel(*host_arrays(rest), **localize(attrs, 0))
    else:
        op.kernel(memory, *host_arrays(rest), **localize(attrs, 0))
    root._value = new = host_value(memory, is_view=True)
    if active is not None:
        _note_write(active, op, root, before, new, attrs)


def _check_kind(root: Tensor, spec: Spec) -> None:
    if root._fixed_kind and root._value.spec.replicated and not spec.replicated:
        raise DivergenceError(
            "a replicated variable cannot take a per-device value. Combine the devices' values "
            "first, with pdev.all_reduce or a global_* reduction, or make the variable with "
            "replicated=False."
        )


def _note_write(
    active: Recording, op: Op, root: Tensor, operands: list[Any], new: Value, attrs: Any
) -> None:
    if not getattr(root, "trainable", False):
        active.note(op, operands, [new], attrs)
        return
    # Each of a variable's values is a source of its own, so none may also pass its gradient on.
    for log in active.logs:
        inputs = operands if log.tracked.get(operands[0].id) and op.role == WRITE else operands[1:]
        fix = "Write outside the tape, use a plain tensor, or stop_gradient the written value."
        log.forbid("a write to a trainable variable", inputs, [new], fix)


def prepare_for_write(root: Tensor) -> Value:
    """Give a tensor a value of its own, which a command other than an op will change."""
    drop_views(root)
    root._value = value = fork(root._value, root._value.spec)
    return value


def fork(old: Value, spec: Spec, to_replace: bool = False) -> Value:
    """A new value with the same arrays. Once the old one is freed, devices can write in place."""
    value = new_value(old.device, spec)
    code, operand = (_FORK_TO_REPLACE, (old.id,)) if to_replace else (_FORK, old.id)
    controller.enqueue(Command(spec.group.number, code, value.id, [operand], user_site(2)))
    return value
