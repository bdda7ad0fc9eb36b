"""A function, and its traces by their signatures."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from pdev_core.base.errors import TraceError
from pdev_core.base.errstate import error_modes
from pdev_core.base.sites import warn
from pdev_core.base.trees import find
from pdev_core.eager.aliasing.views import write_lock
from pdev_core.eager.recording import recorded_by, recording
from pdev_core.eager.tensor import Tensor
from pdev_core.model.devices import scope
from pdev_core.model.op import Attrs
from pdev_core.model.program import Names
from pdev_core.model.scalars import Scalar
from pdev_core.runtime.caller import watchers
from pdev_core.runtime.system.interrupts import handlers_outside
from pdev_core.tracing.calls.concrete import Concrete, stand_in_for
from pdev_core.tracing.capture.trace import Restart, Trace, VariableCreated
from pdev_core.tracing.python_state.advice import Retracing, describe, watching_random
from pdev_core.tracing.python_state.outer_names import OuterNames
from pdev_core.tracing.python_state.places import MOST_PLACES, Search, is_writable, path_text, write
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
    is_input,
    objects_in,
    on_host,
    scan,
    scan_named,
    with_inputs,
)
from pdev_core.tracing.python_state.surroundings import Guard, Promoted, unchanged
from pdev_core.tracing.shapes.trace import ShapeTrace

_MOST_TRACES = 64


class Call:
    """One call's signature and inputs. `inputs` has tensors in place of the `arrays`."""

    __slots__ = ("args", "arrays", "inputs", "key", "kwargs", "named", "promoted", "roots")

    def __init__(self, function: TraceCache, args: Sequence[Any], kwargs: Attrs) -> None:
        self.args, self.kwargs, self.named = args, kwargs, function._outer.read()
        # The places that the function can read are found from these.
        self.roots = [function._owner and function._owner(), function._fn, *self.named]
        if function._takes_objects:
            self.roots += objects_in((args, kwargs))
        current = scope.get()
        key: list[Any] = [current and current.device._serial, error_modes(), len(args)]
        inputs: list[Any] = []
        for x in args:
            scan(x, key, inputs)
        if kwargs:
            scan(kwargs, key, inputs)
        scan_named(self.named, key, inputs)
        self.promoted = function._promoted.read(self.roots) if function._promoted.paths else {}
        for path, found in self.promoted.items():
            key.append(path)
            scan(found.value, key, inputs)
        self.arrays: dict[int, Any] = {}
        first: dict[int, int] = {}
        for place, x in enumerate(inputs):
            if type(x) not in FLOATS:
                same = first.setdefault(id(x), place)
                if same != place:
                    key.append((same, place))
                    inputs[place] = inputs[same]
                elif not isinstance(x, Tensor):
                    self.arrays[place], inputs[place] = x, on_host(x)
        self.key, self.inputs = tuple(key), inputs


class TraceCache:
    def __init__(self, fn: Callable[..., Any], owner: Callable[[], Any] | None = None) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._owner = fn, owner
        self._name = getattr(fn, "__name__", type(fn).__name__)
        self._outer = OuterNames(fn)
        self._traces: dict[tuple[Any, ...], list[Concrete]] = {}
        self._order: list[tuple[Any, ...]] = []  # It has each trace's key, the oldest first.
        self._lock = threading.RLock()
        self._is_new = True
        self._has_left_tensors = False
        self._calls = 0
        self._retracing = Retracing()
        self._promoted = Promoted()
        self._takes_objects = False

    def __repr__(self) -> str:
        return f"<pdev.function {getattr(self._fn, '__qualname__', self._name)}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        active = recording.get()
        if active is None:
            call = Call(self, args, kwargs)
        elif active.trace is not None:
            return self._fn(*self._with_owner(args), **kwargs)
        else:
            with recorded_by((), None):
                call = Call(self, args, kwargs)
        self._calls += 1
        try:
            call, concrete, names = self._find(call, True)
        except VariableCreated:
            return self._fn(*self._with_owner(args), **kwargs)
        if concrete.rebinds or concrete.written:
            with write_lock:
                if concrete.rebinds or call.arrays:
                    return self._run_with_effects(concrete, names, call)
                return concrete.run(names, call.inputs)
        return concrete.run(names, call.inputs)

    def _run_with_effects(self, concrete: Concrete, names: Names, call: Call) -> Any:
        """For a function that changes the caller's own arrays, containers or names."""
        arrays = {place: call.arrays[place] for place in concrete.written if place in call.arrays}
        for array in arrays.values():
            _check_writable(self._name, array, call.arrays.values())
        result = concrete.run(names, call.inputs)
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
            self._retracing, self._promoted = Retracing(), Promoted()

    def _with_owner(self, args: Sequence[Any]) -> Sequence[Any]:
        return args if self._owner is None else (self._owner(), *args)

    def _find(self, call: Call, may_run_eagerly: bool) -> tuple[Call, Concrete, Names]:
        """A trace that serves the call. A new one may take more inputs, and so another `Call`."""
        for concrete in self._traces.get(call.key, ()):
            if not concrete.guard.changes(call.roots, only_first=True):
                names = concrete.admit(call.inputs)
                if names is not None:
                    return call, concrete, names
        with self._lock, handlers_outside(), recorded_by((), None), watchers.tracing(self._name):
            may_create_variables = may_run_eagerly and self._is_new
            self._is_new = self._is_new and not may_run_eagerly
            earlier = self._traces.get(call.key)
            changed = earlier[0].guard.changes(call.roots) if earlier else []
            self._promoted.add(changed, call.roots)

            def new_trace() -> Trace:
                trace = ShapeTrace(self._name)
                trace.may_run_eagerly = may_create_variables
                return trace

            call, concrete = self._trace_until_settled(call.args, call.kwargs, new_trace)
            # `if self.m is None: self.m = zeros` must not start afresh in every call. The next
            # call traces again, and raises if it reads what this one left.
            if self._has_left_tensors or not concrete.may_keep_state:
                self._store(call.key, concrete)
            self._has_left_tensors |= concrete.may_keep_state
            args = call.args if self._owner is None else (None, *call.args)
            now = describe(self._fn, args, call.kwargs, dict(zip(self._outer.names, call.named)))
            self._retracing.note(self._name, self._calls, now, list(map(path_text, changed)))
            watchers.note_trace(self._fn, self._name, now)
            names = concrete.executable.admit(call.inputs)
            assert names is not None
            return call, concrete, names

    def _trace_until_settled(
        self, args: Sequence[Any], kwargs: Attrs, new_trace: Callable[[], Trace]
    ) -> tuple[Call, Concrete]:
        """A trace starts again when it finds that it was wrong about its inputs."""
        self._takes_objects |= bool(objects_in((args, kwargs)))
        aliased: set[int] = set()
        while True:
            call = Call(self, args, kwargs)
            try:
                return call, self._trace(call, new_trace(), aliased)
            except Restart as restart:
                aliased = restart.aliased
            except TypeError:  # Perhaps C code, such as json's, needs a real float.
                if not call.promoted:
                    raise
                self._promoted.demote(call.promoted)
                aliased = set()

    def _trace(self, call: Call, trace: Trace, aliased: set[int]) -> Concrete:
        arguments = tuple(call.args), call.kwargs
        classes = list({type(x) for _, x, _ in containers_in(arguments)})
        labels = itertools.chain(["", ""], self._outer.names, itertools.repeat(""))
        roots, search = list(zip(labels, [*call.roots, *classes])), Search(self._fn)
        before = search.run(roots, call.promoted)
        if call.promoted and search.mentions("type"):  # It would tell a stand-in from a float.
            self._promoted.demote(call.promoted)
            raise Restart
        known = known_by_identity(arguments, before)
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
        args, kwargs = with_inputs(arguments, rest)
        named = zip(self._outer.names, call.named)
        replaced = {name: with_inputs(x, rest) for name, x in named if is_input(x)}
        stand_ins = [with_inputs(found.value, rest) for found in call.promoted.values()]
        for scalar in find(stand_ins, Scalar):
            scalar.is_argument = False
        rebinds = False

        def run() -> Any:
            nonlocal rebinds
            seen = containers_in((args, kwargs))
            with (
                keeping_held_tensors(trace, before),
                self._promoted.standing_in(call.promoted, stand_ins),
            ):
                result, rebound = self._outer.trace(replaced, self._with_owner(args), kwargs)
            edits = edits_since(seen)
            rebinds = bool(rebound or edits)
            return (result, rebound, edits) if rebinds else result

        with watching_random(self._name, [*call.roots, *[x for _, x in before.values()]]):
            concrete = Concrete(trace, given, run, aliased)
        after = search.run(roots, call.promoted)
        for path, (holder, x) in after.items():
            if type(x) is Scalar and not x.is_argument and is_writable(holder, path[-1]):
                write(holder, path[-1], x.value)
        if len(after) >= MOST_PLACES:
            warn(
                f"{self._name} can reach more than {MOST_PLACES:,} Python values, and will not "
                "notice a change to the furthest. Pass what changes as an argument."
            )
        concrete.rebinds, concrete.may_keep_state = rebinds, may_keep_state(after)
        concrete.guard = Guard(unchanged(before, after), classes)
        concrete.keeps = [x for x in call.named if not is_input(x)]
        return concrete

    def _store(self, key: tuple[Any, ...], concrete: Concrete) -> None:
        self._traces.setdefault(key, []).insert(0, concrete)
        self._order.append(key)
        if len(self._order) > _MOST_TRACES:
            key = self._order.pop(0)
            self._traces[key] = self._traces[key][:-1]  # Another thread may be reading the list.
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
