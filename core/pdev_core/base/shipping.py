"""Pickling for what may hold functions and classes from a notebook."""

import functools
import importlib
import io
import sys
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
        return super().reducer_override(x)


def ship(value: Any) -> bytes:
    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()
