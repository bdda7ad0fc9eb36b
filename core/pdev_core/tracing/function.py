"""`pdev.function`."""

from __future__ import annotations

import itertools
import types
import weakref
from collections.abc import Callable
from typing import Any

from pdev_core.tracing.calls.cache import TraceCache
from pdev_core.tracing.graphs.graph import Graph, graph_of


class Function(TraceCache):
    """A function that is traced once for each signature. Each call is then one command."""

    def __init__(self, fn: Callable[..., Any], owner: Callable[[], Any] | None = None) -> None:
        super().__init__(fn, owner)
        self._methods: dict[int, Function] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _plain, (self._fn,)  # on a worker, inside `run`, there is nothing to trace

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
                reference = itertools.repeat(instance).__next__
            method = self._methods[id(instance)] = Function(self._fn, reference)
        return _Method(method, instance)

    def trace(self, /, *args: Any, **kwargs: Any) -> Graph:
        """The graph for these arguments, of which any may be a `TensorSpec`. It runs nothing."""
        return graph_of(self, args, kwargs)


class _Method:
    """Keeps its object alive, as a bound method does."""

    def __init__(self, function: Function, instance: Any) -> None:
        self.__func__, self.__self__ = function, instance

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(*args, **kwargs)

    def __repr__(self) -> str:
        return repr(self.__func__)

    def trace(self, /, *args: Any, **kwargs: Any) -> Graph:
        return self.__func__.trace(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__func__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return types.MethodType, (self.__func__._fn, self.__self__)


def function(fn: Callable[..., Any]) -> Function:
    """Trace `fn` once for each signature, and send each call to the devices as one command.

    Python code in it runs only while tracing. If a name, attribute or item that it reads is
    changed from outside, the next call sees the change.
    """
    if not callable(fn):
        raise TypeError(f"pdev.function takes a function, not a {type(fn).__name__}")
    return Function(fn)


def _plain(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Pickles name this function, so it may not move."""
    return fn
