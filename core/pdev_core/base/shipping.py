"""Pickling for what may hold functions and classes from a notebook."""

import functools
import importlib
import io
import sys
import weakref
from types import CodeType
from typing import Any

import cloudpickle
import numpy as np


def _code_from(filename: str, make: Any, arguments: Any) -> Any:
    return make(*arguments).replace(co_filename=filename)


def _cached(fn: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(fn)


def _imported(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


# A class that travels by value is one object in each process, which every arrival overwrites.
_own_classes: weakref.WeakSet[type] = weakref.WeakSet()
_received_classes: weakref.WeakSet[type] = weakref.WeakSet()


def _set_class_state(kind: type, state: tuple[Any, Any]) -> None:
    """Only a copy of a class is brought up to date. The original is never overwritten."""
    if kind not in _own_classes:
        _received_classes.add(kind)
        state[0](kind, state[1])


_CACHED = type(functools.cache(id))


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, x: Any) -> Any:
        if type(x) is CodeType:  # cloudpickle drops its file, which tracebacks and warnings need
            return _code_from, (x.co_filename, *self.dispatch_table[CodeType](x))
        if type(x) is np.ndarray and not x.flags.writeable:  # or its copy would be read-only too
            return x.__reduce__()
        if type(x) is _CACHED and (x.__module__ == "__main__" or "<locals>" in repr(x.__wrapped__)):
            return _cached, (x.__wrapped__, x.cache_parameters())  # no device could import it
        if type(x) is np.ufunc and not hasattr(x, "__module__"):
            # Pickle would ask every module for it, and lazy or deprecated ones import or warn.
            name = x.__name__
            for path, module in sys.modules.copy().items():
                if path != "__main__" and getattr(module, "__dict__", {}).get(name) is x:
                    return _imported, (path, name)
        reduced = super().reducer_override(x)
        if isinstance(x, type) and reduced is not NotImplemented and len(reduced) == 6:
            if x not in _received_classes:
                _own_classes.add(x)
            return *reduced[:2], (reduced[5], reduced[2]), None, None, _set_class_state
        return reduced


def ship(value: Any) -> bytes:
    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()
