"""`pdev.function`."""

from __future__ import annotations

import functools
import inspect
import threading
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from pdev_core.devices import scope
from pdev_core.recording import recorded_by, recording
from pdev_core.runtime import watchers
from pdev_core.sites import warn
from pdev_core.steps import error_modes, numpy_errstate
from pdev_core.tensor import Tensor
from pdev_core.tracing.concrete import Concrete, stand_in_for
from pdev_core.tracing.replay import Names
from pdev_core.tracing.signature import (
    FLOATS,
    Identity,
    OuterNames,
    as_tensor,
    is_input,
    scan,
    scan_named,
    with_inputs,
)
from pdev_core.tracing.trace import Trace, VariableCreated

if TYPE_CHECKING:
    from pdev_core.tracing.graph import Graph

_MOST_TRACES = 64
_WARN_AFTER = 5  # traces, among the last twice as many calls


class Call:
    """One call's signature and inputs. `inputs` has tensors in place of the `arrays`."""

    __slots__ = ("args", "arrays", "inputs", "key", "kwargs", "named")

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any], named: list[Any]) -> None:
        self.args, self.kwargs, self.named = args, kwargs, named
        current = scope.get()
        modes = None if numpy_errstate.get(None) is None else error_modes()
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


class Function:
    """A function that is traced once for each signature. Each call is then one command."""

    def __init__(self, fn: Callable[..., Any], owner: Callable[[], Any] | None = None) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._owner = fn, owner
        self._name = getattr(fn, "__name__", type(fn).__name__)
        self._outer = OuterNames(fn)
        self._traces: dict[tuple[Any, ...], list[Concrete]] = {}
        self._order: list[tuple[tuple[Any, ...], Concrete]] = []
        self._lock = threading.RLock()
        self._methods: dict[int, Function] = {}
        self._is_new = True
        self._calls = 0
        self._recent: list[tuple[int, dict[str, Any]]] = []  # traces: when, and for what

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """Each object has its own traces, which end with it."""
        if instance is None:
            return self
        method = self._methods.get(id(instance))
        if method is None:
            try:
                reference: Any = weakref.ref(instance)
                weakref.finalize(instance, self._methods.pop, id(instance), None)
            except TypeError:
                reference = functools.partial(next, iter(lambda: instance, None))
            method = self._methods[id(instance)] = Function(self._fn, reference)
        return _Method(method, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return _plain, (self._fn,)  # on a worker, inside `run`, there is nothing to trace

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        active = recording.get()
        if active is None:
            call = Call(args, kwargs, self._outer.read())
        elif active.trace is not None:
            return self._call_python({}, args, kwargs)
        else:
            with recorded_by((), None):
                call = Call(args, kwargs, self._outer.read())
        self._calls += 1
        try:
            concrete, names = self._find(call, True)
        except VariableCreated:
            return self._call_python({}, args, kwargs)
        result = (
            concrete.run(names, call.inputs) if active is None else concrete.replay(call.inputs)
        )
        for place in concrete.written if call.arrays else ():
            if place in call.arrays:
                call.arrays[place][...] = call.inputs[place].numpy()
        return result

    def trace(self, *args: Any, **kwargs: Any) -> Graph:
        """The graph for these arguments, of which any may be a `TensorSpec`. It runs nothing."""
        from pdev_core.tracing.graph import graph_of  # it needs this module

        return graph_of(self, args, kwargs)

    def _call_python(self, replaced: dict[str, Any], args: Any, kwargs: Any) -> Any:
        bound = () if self._owner is None else (self._owner(),)
        return self._outer.call(replaced, (*bound, *args), kwargs)

    def _find(self, call: Call, may_run_eagerly: bool, key: Any = None) -> tuple[Concrete, Names]:
        for concrete in self._traces.get(key or call.key, ()):
            if (names := concrete.admit(call.inputs)) is not None:
                break
        else:
            with self._lock, recorded_by((), None), watchers.tracing(self, call):
                trace = Trace(self._name)
                trace.may_run_eagerly = may_run_eagerly and self._is_new
                self._is_new = self._is_new and not may_run_eagerly
                concrete = self._trace(call, trace, is_tangled=key is not None)
                self._store(key or call.key, concrete)
                self._warn_if_retracing(call)
                names = concrete.executable.admit(call.inputs)
                assert names is not None
        if key is None and call.inputs and concrete.is_tangled(call.inputs):
            # Only the very tensors show how they overlap, so this trace is for them alone.
            tensors = [x for place, x in enumerate(call.inputs) if place not in call.arrays]
            key = (*call.key, *[Identity(x) for x in tensors if isinstance(x, Tensor)])
            return self._find(call, False, key)
        return concrete, names

    def _trace(self, call: Call, trace: Trace, is_tangled: bool = False) -> Concrete:
        given: list[Any] = []
        passed = []
        for place, x in enumerate(call.inputs):
            if not isinstance(x, Tensor):
                given.append(trace.new_scalar(x))
                passed.append(given[-1])
                continue
            capture = trace.arguments.get(id(x)) or stand_in_for(trace, x)
            is_itself = is_tangled and place not in call.arrays
            if not is_itself:
                trace.arguments[id(x)] = capture
            given.append(capture)
            passed.append(x if is_itself else capture.stand_in)
        rest = iter(passed)
        args, kwargs = with_inputs((tuple(call.args), call.kwargs), rest)
        replaced = {n: next(rest) for n, x in zip(self._outer.names, call.named) if is_input(x)}
        with _watching_numpy_random(self._name, [*call.named, *call.args, *call.kwargs.values()]):
            concrete = Concrete(trace, given, lambda: self._call_python(replaced, args, kwargs))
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

    def _warn_if_retracing(self, call: Call) -> None:
        self._recent = [(n, seen) for n, seen in self._recent if n > self._calls - 2 * _WARN_AFTER]
        self._recent.append((self._calls, self._describe(call)))
        if len(self._recent) >= _WARN_AFTER:
            (_, before), (_, now) = self._recent[-2:]
            self._recent = []
            changed = [name for name in now if now[name][0] != before.get(name, [None])[0]]
            cause = (
                "its scope, a captured tensor's kind, or a float that Python code reads, changed"
            )
            if changed:
                cause = f"{changed[0]} changed, now to {now[changed[0]][1]}"
            warn(
                f"{self._name} was traced {_WARN_AFTER} times in its last {2 * _WARN_AFTER} calls "
                f"or fewer, most recently because {cause}. Keep shapes fixed, and pass what varies "
                "as a float or a tensor."
            )

    def _describe(self, call: Call) -> dict[str, Any]:
        bound = () if self._owner is None else (None,)
        try:
            arguments = (
                inspect.signature(self._fn).bind(*bound, *call.args, **call.kwargs).arguments
            )
        except ValueError:  # it has no signature
            arguments = {"*args": call.args, **call.kwargs}
        parts: list[Any] = [(f"argument {name!r}", x, scan) for name, x in arguments.items()]
        parts += [(repr(n), [x], scan_named) for n, x in zip(self._outer.names, call.named)]
        described = {}
        for label, x, scanner in parts:
            key: list[Any] = []
            scanner(x, key, [])
            x = x if scanner is scan else x[0]
            has_shape = isinstance(x, (Tensor, np.ndarray))
            text = f"{x.dtype} {getattr(x, 'shapes', None) or x.shape}" if has_shape else None
            is_simple = isinstance(x, (int, str, np.generic))
            described[label] = (
                key,
                text or (repr(x)[:60] if is_simple else f"another {type(x).__name__}"),
            )
        return described


class _Method:
    """Keeps its object alive, as a bound method does."""

    def __init__(self, function: Function, instance: Any) -> None:
        self.__func__, self.__self__ = function, instance

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(*args, **kwargs)

    def trace(self, *args: Any, **kwargs: Any) -> Graph:
        return self.__func__.trace(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return types.MethodType, (self.__func__._fn, self.__self__)


def _plain(fn: Callable[..., Any]) -> Callable[..., Any]:
    return fn


@contextmanager
def _watching_numpy_random(name: str, reachable: Sequence[Any]) -> Iterator[None]:
    generators = [x for x in reachable if isinstance(x, np.random.Generator)]

    def states() -> Any:
        legacy: Any = np.random.get_state()
        return legacy[1].tobytes(), legacy[2:], [repr(g.bit_generator.state) for g in generators]

    before = states()
    yield
    if states() != before:
        warn(
            f"{name} drew from np.random while it was traced, so every call will use those same "
            "numbers. Draw from pdev.random.default_rng, or pass the numbers as an argument."
        )


def function(fn: Callable[..., Any]) -> Function:
    """Trace `fn` once for each signature, and send each call to the devices as one command.

    Python code in it runs only while tracing. Each call rereads its arguments, the contents of the
    tensors that it captures, and the global and closure names that its own body reads.
    """
    if not callable(fn):
        raise TypeError(f"pdev.function takes a function, not a {type(fn).__name__}")
    return Function(fn)
