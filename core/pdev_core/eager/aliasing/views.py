"""Views. Values never change, so a view is its parent and a way to derive it after a write."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from pdev_core.base.arrays import Array
from pdev_core.base.ownership import is_only_holder
from pdev_core.eager.aliasing.chains import Link, shortened
from pdev_core.eager.dispatch import execute
from pdev_core.eager.placement import apply
from pdev_core.eager.recording import (
    Recording,
    active_trace,
    is_paused,
    read,
    recorded_by,
    recording,
)
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.model.attributes import frozen_attrs
from pdev_core.model.op import MACRO, Attrs, Op
from pdev_core.model.values import HostValue, Traced, Value, frozen, ids
from pdev_core.runtime.caller.controller import controller
from pdev_core.runtime.caller.pool import pool
from pdev_core.runtime.protocol import REQUEST, plain_code
from pdev_core.runtime.system import linux

_NOBODY = Recording(())
_MOST_UNDECIDED = 16  # links in a chain, each of which may keep a whole array alive

_CHAIN = 16  # A chain of views is shortened each time that it has grown by so many.

# Held from reading a tensor's value to replacing it, or to noting that a view depends on it.
write_lock = threading.RLock()
linux.after_fork(getattr(write_lock, "_at_fork_reinit", bool))


@contextmanager
def without_write_lock() -> Iterator[None]:
    """For a long wait, after the command that writes has been queued."""
    lock: Any = write_lock
    state = lock._release_save() if lock._is_owned() else None  # As `threading.Condition` does.
    try:
        yield
    finally:
        if state is not None:
            lock._acquire_restore(state)


class Derivation(NamedTuple):
    op: Op
    operands: Sequence[Any]  # after the parent
    attrs: Attrs


class View(Tensor):
    """A tensor whose array NumPy would, or might, share with its parent's.

    Whether `reshape` shares depends on memory layout, which only the devices know. They are asked
    at the first write to either side, and a view that was a copy becomes a tensor of its own.
    """

    __slots__ = (
        "_cached",
        "_depth",
        "_derivation",
        "_first_id",
        "_parent",
        "_seen_by",
        "_undecided",
    )

    _cached: Value | None
    _depth: int  # How many derivations led here, before any shortening.
    _derivation: Derivation
    _first_id: int  # tells when it was made
    _parent: Tensor | None
    _seen_by: Recording | None  # when its value was derived
    _undecided: int  # 0 once it is known to share; else how many such links lead here

    @property
    def _value(self) -> Value:
        value = self._cached
        if value is not None and recording.get() is self._seen_by:
            return value
        with write_lock:
            self._refresh()
            if (now := recording.get()) is not self._seen_by and now is not None:
                self._show_to_tapes(now)
            assert self._cached is not None
            return self._cached

    @_value.setter
    def _value(self, value: Value) -> None:
        self._cached = value

    def _refresh(self) -> None:
        if self._is_stale() and active_trace() is not None:
            for link in lineage(self):  # while the devices can still be asked
                if type(link._cached) is not Traced:
                    link._decide()
        if self._is_stale():
            stale = [self]
            while isinstance(parent := stale[-1]._parent, View) and parent._is_stale():
                stale.append(parent)
            for view in reversed(stale):
                assert view._parent is not None
                op, operands, attrs = view._derivation
                base = read(view._parent)
                if op.role == MACRO:
                    view._attach(read(_expand(op, view._parent, as_inputs(operands), attrs)))
                else:
                    view._attach(execute(op, base.device, [base, *operands], attrs))

    def _is_stale(self) -> bool:
        """Whether to derive it again: after a write, or for a trace that missed it."""
        now, then = recording.get(), self._seen_by
        if self._cached is None or now is then or self._parent is None:
            return self._cached is None
        now, then = now or _NOBODY, then or _NOBODY
        if now.trace is not None:
            return not now.trace.sees(then.trace)
        return then.trace is not None and type(root_of(self)._value) is not Traced

    @property
    def _finds_own_value(self) -> bool:
        return self._parent is not None

    def _is_in_global_array(self) -> bool:
        return any(view._derivation.op.role == MACRO for view in lineage(self))

    def _show_to_tapes(self, now: Recording) -> None:
        """To read a view is to read its parent, also for a tape that did not see it derived."""
        for view in lineage(self):
            parent, value = view._parent, view._cached
            if view._seen_by is not now and parent is not None and value is not None:
                op, operands, attrs = view._derivation
                view._seen_by, base = now, read(parent)
                missed = [log for log in now.logs if log.has_missed(value, view._first_id)]
                if view._undecided and any(base.id in log.tracked for log in missed):
                    view._decide()  # a copy that is older than the tape does not lead to its source
                for log in missed if view._parent is not None else ():
                    log.note(op, [base, *operands], [value], attrs)

    def _attach(self, value: Value) -> None:
        parent = self._parent
        assert parent is not None
        if parent._views is None:
            parent._views = []
        siblings = parent._views
        siblings.append(weakref.ref(self))
        if len(siblings) >= 16 and len(siblings).bit_count() == 1:  # so each costs O(1) in all
            alive = [sibling for sibling in siblings if sibling() is not None]
            if len(alive) <= len(siblings) // 2:
                siblings[:] = alive
        self._cached, self._seen_by = value, recording.get()

    def _decide(self) -> None:
        if self._undecided and self._parent is not None:
            trace = active_trace()
            if (
                type(self._cached) is Traced
                and trace is not None
                and trace.sees(self._cached.trace)
            ):
                shares = trace.shares_memory(self._cached)
            else:
                with recorded_by((), None):
                    shares = _shares_memory(self._parent._value, self._value)
            if not shares:
                self._parent = None
            self._undecided = 0


def derive(op: Op, parent: Any, /, *inputs: Any, **attrs: Any) -> Any:
    """Apply an op, and keep its result a view of `parent` where NumPy's would be."""
    if op.shares == "never" or not isinstance(parent, Tensor):
        return apply(op, parent, *inputs, **attrs)
    with write_lock:
        view = _derive(op, parent, inputs, attrs)
        if type(view) is View and not view._depth % _CHAIN and type(parent) is View:
            _shorten_above(parent)
    return view


def derive_later(op: Op, parent: Tensor, /, **attrs: Any) -> Any:
    """`derive`, for a call that is sure to give a view. Nothing runs unless the view is read.

    It starts in the state in which a write to its parent would leave it.
    """
    # Which tapes see the op must not depend on when it runs.
    is_watched = recording.get() is not None or is_paused.get()
    if is_watched or (type(parent) is View and parent._depth >= _CHAIN // 2):
        return derive(op, parent, **attrs)
    return _new_view(parent, Derivation(op, (), attrs), next(ids))


def _new_view(parent: Tensor, derivation: Derivation, first_id: int) -> View:
    view = object.__new__(View)
    view._parent, view._derivation, view._first_id = parent, derivation, first_id
    view._views = view._cached = view._seen_by = None
    view._undecided, view._depth = 0, parent._depth + 1 if type(parent) is View else 1
    return view


def as_inputs(operands: Sequence[Any]) -> list[Any]:
    return [wrap(x) if isinstance(x, Value) else x for x in operands]


def _expand(macro: Op, parent: Tensor, inputs: Sequence[Any], attrs: Attrs) -> Tensor:
    return snapshot(macro.kernel(parent.device, snapshot(parent), *inputs, **attrs)[0])


def _derive(op: Op, parent: Tensor, inputs: Sequence[Any], attrs: Attrs) -> Any:
    if op.role == MACRO:
        result = _expand(op, parent, inputs, attrs)
    else:
        result = apply(op, parent, *inputs, **attrs)
    value, base = result._value, parent._value
    operands = [frozen(read(x)) if isinstance(x, Tensor) else x for x in inputs]
    known = value.spec.shapes is not None
    moved = any(x.device != value.device for x in [base, *operands] if isinstance(x, Value))
    if moved or (known and (value.spec.scalar or base.spec.scalar)):
        return wrap(frozen(value))
    # An index is frozen as it is parsed, and walking it again would slow every slice by a fifth.
    kept = attrs if "pattern" in attrs else frozen_attrs(attrs)
    view = _new_view(parent, Derivation(op, operands, kept), value.id)
    if op.shares == "maybe" or (not known and op.scalar):
        view._undecided = 1 + _undecided_above(parent)
    view._attach(value)
    if view._undecided > _MOST_UNDECIDED and type(value) is not Traced:
        for link in lineage(view):
            link._decide()
    return view


def _shorten_above(view: View) -> None:
    """Replace the ancestors that nothing else holds by a few that lead to the same memory."""
    near: Any = view
    for _ in range(_CHAIN // 2):  # The loop's variables still hold some of the nearest.
        if type(near) is View and type(near._parent) is View:
            view = view if is_only_holder(near, "_parent") else near._parent
            near = near._parent
    del near
    trace, top, links = active_trace(), view, list[Link]()
    while len(links) < 4 * _CHAIN and is_only_holder(top, "_parent"):
        above = top._parent
        if not isinstance(above, View) or (trace and above._first_id < trace.first_id):
            break
        above._decide()
        op, operands, attrs = above._derivation
        if above._parent is None or operands or (trace and trace.is_abstract):
            break
        link = Link(op, attrs, read(above._parent).spec, above._value.spec)
        if not link.is_simple():
            break
        top, links = above, [link, *links]
    if len(steps := shortened(links)) < len(links):
        parent: Any = top._parent
        for op, attrs in steps:
            parent = _derive(op, parent, (), attrs)
            parent._undecided = 0
        value, view._parent = view._value, parent
        view._attach(value)


def _undecided_above(tensor: Tensor | None) -> int:
    for _ in range(_MOST_UNDECIDED):
        if not isinstance(tensor, View):
            break
        if tensor._undecided:
            return tensor._undecided
        tensor = tensor._parent
    return 0


def lineage(tensor: Tensor) -> list[View]:
    """The views from a tensor's root down to the tensor. Empty if it is a root."""
    views = []
    while isinstance(tensor, View) and tensor._parent is not None:
        views.append(tensor)
        tensor = tensor._parent
    return views[::-1]


def root_of(tensor: Tensor) -> Tensor:
    views = lineage(tensor)
    root = views[0]._parent if views else tensor
    assert root is not None
    return root


def _overlap(a: Array, b: Array) -> bool | None:
    return bool(np.may_share_memory(a, b)) if b.size else None


_OVERLAP = plain_code("write", REQUEST, _overlap)


def _shares_memory(parent: Value, child: Value) -> bool:
    if isinstance(parent, HostValue) and isinstance(child, HostValue):
        return bool(_overlap(parent.box[0], child.box[0]))
    parent.device._check_open()
    group, timeout = pool.open(parent.spec.group), parent.device._options.timeout
    answers = controller.ask(group, _OVERLAP, [parent.id, child.id], timeout)
    if True in answers and False in answers:
        raise ValueError(
            "this write would show in another tensor on some devices only, since a reshape of it "
            "is a view there and a copy elsewhere. Call .copy() on the reshaped tensor."
        )
    return True in answers


def path_to(tensor: Tensor) -> tuple[Tensor, list[Derivation]]:
    """The tensor that owns the memory that `tensor` shows, and how to get from one to the other."""
    for view in lineage(tensor):
        view._decide()
    return root_of(tensor), [view._derivation for view in lineage(tensor)]


def drop_views(root: Tensor) -> None:
    """Before a write: have the root's views let go of its value until they are next read."""
    family: list[Tensor] = [root]
    for parent in family:
        for reference in parent._views or ():
            view = reference()
            if isinstance(view, View) and view._cached is not None:
                view._decide()
                if view._parent is parent:
                    family.append(view)
    for member in reversed(family):
        member._views = None
        if member is not root:
            assert isinstance(member, View)
            member._cached = None


def snapshot(tensor: Tensor) -> Tensor:
    """The tensor's present value, which later writes to the tensor leave alone."""
    return wrap(frozen(read(tensor)))
