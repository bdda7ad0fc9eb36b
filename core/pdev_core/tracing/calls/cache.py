"""A function, and its traces by their signatures."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from pdev_core.base.errors import TraceError
from pdev_core.base.errstate import error_modes
from pdev_core.base.trees import leaves_of
from pdev_core.eager.recording import recorded_by, recording
from pdev_core.eager.tensor import Tensor
from pdev_core.model.devices import scope
from pdev_core.model.op import Attrs
from pdev_core.model.program import Names
from pdev_core.model.values import ids
from pdev_core.runtime.caller import watchers
from pdev_core.tracing.calls.concrete import Concrete, stand_in_for
from pdev_core.tracing.calls.overlap import until_aliases_are_known
from pdev_core.tracing.capture.trace import Trace, VariableCreated, current_trace
from pdev_core.tracing.python_state.advice import (
    Retracing,
    describe,
    warn_if_replaced,
    watching_numpy_random,
)
from pdev_core.tracing.python_state.holders import Holdings
from pdev_core.tracing.python_state.outer_names import OuterNames, wrapped_by
from pdev_core.tracing.python_state.rebinding import (
    apply_edits,
    containers_in,
    edits_since,
    keeping_held_tensors,
    known_by_identity,
    may_keep_state,
)
from pdev_core.tracing.python_state.signature import (
    FLOATS,
    as_tensor,
    is_input,
    scan,
    scan_named,
    with_inputs,
)
from pdev_core.tracing.shapes.trace import ShapeTrace

_MOST_TRACES = 64


class Call:
    """One call's signature and inputs. `inputs` has tensors in place of the `arrays`."""

    __slots__ = ("args", "arrays", "inputs", "key", "kwargs", "named")

    def __init__(self, args: Sequence[Any], kwargs: Attrs, named: list[Any]) -> None:
        self.args, self.kwargs, self.named = args, kwargs, named
        current = scope.get()
        modes = error_modes()
        key: list[Any] = [current and current.device._serial, modes, len(args)]
        inputs: list[Any] = []
        for x in args:
            scan(x, key, inputs)
        if kwargs:
            scan(kwargs, key, inputs)
        scan_named(named, key, inputs)
        self.arrays: dict[int, Any] = {}
        first: dict[int, int] = {}
        for place, x in enumerate(inputs):
            if type(x) not in FLOATS:
                same = first.setdefault(id(x), place)
                if same != place:
                    key.append((same, place))
                    inputs[place] = inputs[same]
                elif not isinstance(x, Tensor):
                    self.arrays[place], inputs[place] = x, as_tensor(x)
        self.key, self.inputs = tuple(key), inputs


class TraceCache:
    def __init__(self, fn: Callable[..., Any], owner: Callable[[], Any] | None = None) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._owner = fn, owner
        self._name = getattr(fn, "__name__", type(fn).__name__)
        self._outer = OuterNames(fn)
        self._traces: dict[tuple[Any, ...], list[Concrete]] = {}
        self._order: list[tuple[tuple[Any, ...], Concrete]] = []
        self._lock = threading.RLock()
        self._is_new = True
        self._has_left_tensors = False
        self._calls = 0
        self._retracing = Retracing()
        self._born = next(ids)

    def __repr__(self) -> str:
        return f"<pdev.function {getattr(self._fn, '__qualname__', self._name)}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        active = recording.get()
        if active is None:
            call = Call(args, kwargs, self._outer.read())
        elif active.trace is not None:
            return self._inline(current_trace().root, args, kwargs)
        else:
            with recorded_by((), None):
                call = Call(args, kwargs, self._outer.read())
        self._calls += 1
        try:
            concrete, names = self._find(call, True)
        except VariableCreated:
            return self._fn(*self._with_owner(args), **kwargs)
        if concrete.holdings is not None and warn_if_replaced(self._name, concrete.holdings):
            concrete.holdings = None
        if concrete.rebinds or (call.arrays and concrete.written):
            return self._run_with_effects(concrete, names, call)
        return concrete.run(names, call.inputs) if active is None else concrete.replay(call.inputs)

    def _run_with_effects(self, concrete: Concrete, names: Names, call: Call) -> Any:
        """For a function that changes the caller's own arrays, containers or names."""
        arrays = {place: call.arrays[place] for place in concrete.written if place in call.arrays}
        for array in arrays.values():
            _check_writable(self._name, array, call.arrays.values())
        is_watched = recording.get() is not None
        result = concrete.replay(call.inputs) if is_watched else concrete.run(names, call.inputs)
        for place, array in arrays.items():
            array[...] = call.inputs[place].to_numpy()
        if concrete.rebinds:
            result, rebound, edits = result
            self._outer.bind(rebound)
            apply_edits((tuple(call.args), call.kwargs), edits)
        return result

    def _forget_traces(self) -> None:
        """After code that it may call, or its own, has been reloaded."""
        with self._lock:
            self._outer, self._traces, self._order = OuterNames(self._fn), {}, []
            self._retracing = Retracing()

    def _with_owner(self, args: Sequence[Any]) -> Sequence[Any]:
        return args if self._owner is None else (self._owner(), *args)

    def _inline(self, trace: Trace, args: Any, kwargs: Attrs) -> Any:
        """Inside another trace, which is then good only while this function's names stay."""
        if self._born < trace.first_id and self not in trace.inlined:
            trace.inlined.add(self)
            trace.conditions += [
                one.are_unchanged() for one in (self._outer, *wrapped_by(self._fn))
            ]
        return self._fn(*self._with_owner(args), **kwargs)

    def _find(self, call: Call, may_run_eagerly: bool) -> tuple[Concrete, Names]:
        for concrete in self._traces.get(call.key, ()):
            if (names := concrete.admit(call.inputs)) is not None:
                return concrete, names
        with self._lock, recorded_by((), None), watchers.tracing(self._name):
            may_create_variables = may_run_eagerly and self._is_new
            self._is_new = self._is_new and not may_run_eagerly

            def attempt(aliased: set[int]) -> Concrete:
                trace = ShapeTrace(self._name)
                trace.may_run_eagerly = may_create_variables
                return self._trace(call, trace, aliased)

            concrete = until_aliases_are_known(attempt)
            # `if self.m is None: self.m = zeros` must not start afresh in every call. The next
            # call traces again, and raises if it reads what this one left.
            if self._has_left_tensors or not concrete.may_keep_state:
                self._store(call.key, concrete)
            self._has_left_tensors |= concrete.may_keep_state
            args = call.args if self._owner is None else (None, *call.args)
            now = describe(self._fn, args, call.kwargs, dict(zip(self._outer.names, call.named)))
            self._retracing.note(self._name, self._calls, now)
            watchers.note_trace(self._fn, self._name, now)
            names = concrete.executable.admit(call.inputs)
            assert names is not None
            return concrete, names

    def _trace(self, call: Call, trace: Trace, aliased: set[int]) -> Concrete:
        inner = wrapped_by(self._fn)
        trace.conditions += [one.are_unchanged() for one in inner]
        others = [getattr(self._fn, "__self__", self._fn), *call.named]
        others += [x for one in inner for x in one.read()]
        outside = self._with_owner(others)
        reachable = [*outside, *call.args, *call.kwargs.values()]
        known = known_by_identity((tuple(call.args), call.kwargs), outside)
        given: list[Any] = []
        passed = []
        for place, x in enumerate(call.inputs):
            if not isinstance(x, Tensor):
                given.append(trace.new_scalar(x))
                passed.append(given[-1])
                continue
            capture = trace.arguments.get(id(x)) or stand_in_for(trace, x)
            is_itself = place in aliased
            if not is_itself:
                trace.arguments[id(x)] = capture
                if x._fixed_kind and id(x) in known:  # the trace is then for this variable alone
                    is_itself, trace.captures[id(x)] = True, capture
                elif x._fixed_kind and known:
                    trace.conditions.append(functools.partial(_is_unknown, place, known))
            given.append(capture)
            passed.append(x if is_itself else capture.stand_in)
        rest = iter(passed)
        args, kwargs = with_inputs((tuple(call.args), call.kwargs), rest)
        replaced = {n: next(rest) for n, x in zip(self._outer.names, call.named) if is_input(x)}
        rebinds = False

        def run() -> Any:
            nonlocal rebinds
            seen = containers_in((args, kwargs))
            with keeping_held_tensors(trace, reachable):
                result, rebound = self._outer.trace(replaced, self._with_owner(args), kwargs)
            edits = edits_since(seen)
            rebinds = bool(rebound or edits)
            return (result, rebound, edits) if rebinds else result

        with watching_numpy_random(self._name, reachable):
            concrete = Concrete(trace, given, run, aliased)
        concrete.rebinds, concrete.may_keep_state = rebinds, may_keep_state(reachable)
        objects = [*others, *leaves_of((call.args, call.kwargs))]
        concrete.holdings = Holdings(self._owner, objects, concrete.captured_ids) or None
        concrete.keeps = [x for x in call.named if not is_input(x)]
        return concrete

    def _store(self, key: tuple[Any, ...], concrete: Concrete) -> None:
        self._traces.setdefault(key, []).insert(0, concrete)
        self._order.append((key, concrete))
        if len(self._order) > _MOST_TRACES:
            key, oldest = self._order.pop(0)
            self._traces[key] = [other for other in self._traces[key] if other is not oldest]
            if not self._traces[key]:
                del self._traces[key]


def _is_unknown(place: int, known: set[int], inputs: Sequence[Any]) -> bool:
    return id(inputs[place]) not in known


def _check_writable(name: str, array: Any, others: Iterable[Any]) -> None:
    """A call works on copies of its arrays, and copies back those that it writes."""
    if not isinstance(array, np.ndarray) or not array.flags.writeable:
        raise ValueError(f"{name} writes to an argument that is read-only: pass a copy of it")
    if any(other is not array and np.shares_memory(array, other) for other in others):
        raise TraceError(
            f"{name} writes to a NumPy array that overlaps another of its arguments. Pass the "
            "whole array and slice it inside, or pass tensors."
        )
