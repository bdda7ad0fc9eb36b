"""The global and closure names that a function's own body reads and rebinds."""

from __future__ import annotations

import operator
import types
from collections.abc import Callable, Sequence
from typing import Any

from pdev_core.model.op import Attrs
from pdev_core.tracing.python_state.bytecode import uses_of
from pdev_core.tracing.python_state.places import MISSING, closure_name, global_name
from pdev_core.tracing.python_state.signature import holds_traced, is_input

_contents = operator.attrgetter("cell_contents")


class _Overlay(dict[str, Any]):
    """A module's globals as they are at each read, but for some."""

    def __init__(self, real: dict[str, Any], replaced: dict[str, Any]) -> None:
        super().__init__(real | replaced)
        self._real, self._replaced = real, replaced

    def __getitem__(self, name: str) -> Any:
        return self._replaced[name] if name in self._replaced else self._real[name]


class OuterNames:
    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn = fn
        self._plain = plain = getattr(fn, "__func__", fn)
        self._globals: dict[str, Any] = {}
        self._cells: dict[str, types.CellType] = {}
        self._global_names: list[str] = []
        self._stored: set[str] = set()
        self._state: set[str] = set()
        if isinstance(plain, types.FunctionType):
            self._globals = plain.__globals__
            self._cells = dict(zip(plain.__code__.co_freevars, plain.__closure__ or ()))
            uses = uses_of(plain.__code__)
            self._global_names, self._stored = uses.globals, uses.stored
            self._state = uses.stored - uses.counters
        self.names = [*self._global_names, *self._cells]
        counters = self._stored - self._state
        self._counters = [place for place, name in enumerate(self.names) if name in counters]

    def read(self) -> list[Any]:
        found = list(map(self._globals.get, self._global_names))
        try:
            found += map(_contents, self._cells.values())
        except ValueError:  # one is not bound yet
            found = [None if x is MISSING else x for x in map(self._get, self.names)]
        for place in self._counters:  # a count of its own traces is no reason to trace again
            if not is_input(found[place]):
                found[place] = None
        return found

    def _get(self, name: str) -> Any:
        return (closure_name if name in self._cells else global_name)(self._plain, name)

    def bind(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            if name in self._cells:
                self._cells[name].cell_contents = value
                if value is MISSING:
                    del self._cells[name].cell_contents
            else:
                self._globals[name] = value
                if value is MISSING:
                    del self._globals[name]

    def trace(
        self, replaced: dict[str, Any], args: Sequence[Any], kwargs: Attrs
    ) -> tuple[Any, dict[str, Any]]:
        """Call the function with stand-ins for some names. Returns its result, and what each call
        must `bind`. Those names are left as they were."""
        if not self._stored:
            return self._twin(replaced)(*args, **kwargs), {}
        # Its stores must reach the real names, since the functions that it calls may read them.
        before = {name: self._get(name) for name in (*self._stored, *replaced)}
        self.bind(replaced)
        try:
            result = self._fn(*args, **kwargs)
        finally:
            after = {name: self._get(name) for name in before}
            kept = [n for n, x in after.items() if n in self._state or holds_traced(x)]
            self.bind({name: before[name] for name in kept})
        return result, {n: after[n] for n in kept if after[n] is not replaced.get(n, before[n])}

    def _twin(self, replaced: dict[str, Any]) -> Callable[..., Any]:
        """The function with names of its own, so that no other thread meets a stand-in."""
        if not replaced:
            return self._fn
        plain: Any = self._plain
        cells = [
            types.CellType(replaced[k]) if k in replaced else c for k, c in self._cells.items()
        ]
        names = _Overlay(self._globals, {k: x for k, x in replaced.items() if k not in self._cells})
        twin = types.FunctionType(plain.__code__, names, None, plain.__defaults__, tuple(cells))
        twin.__kwdefaults__ = plain.__kwdefaults__
        return twin if plain is self._fn else types.MethodType(twin, self._fn.__self__)  # type: ignore[attr-defined]
