"""Pickling for what may hold functions and classes from a notebook."""

import io
from types import CodeType
from typing import Any

import cloudpickle
import numpy as np


def _code_from(filename: str, make: Any, arguments: Any) -> Any:
    return make(*arguments).replace(co_filename=filename)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, x: Any) -> Any:
        if type(x) is CodeType:  # cloudpickle drops its file, which tracebacks and warnings need
            return _code_from, (x.co_filename, *self.dispatch_table[CodeType](x))
        if type(x) is np.ndarray and not x.flags.writeable:  # or its copy would be read-only too
            return x.__reduce__()
        return super().reducer_override(x)


def ship(value: Any) -> bytes:
    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()
