"""NumPy's functions that write values into chosen places of their first argument."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from pdev_core.eager.aliasing.writes import write
from pdev_core.eager.shapes import static_shape
from pdev_core.eager.tensor import Tensor
from pdev_core.model import forms
from pdev_core.model.op import OPS, WRITE, define
from pdev_core.ops.arranging import sent_back
from pdev_core.ops.creation import zeros
from pdev_core.ops.declaring import Function


def _places_first(function: Function, target: Any, values: Any, places: Any, **attrs: Any) -> None:
    function(target, places, values, **attrs)


def _copyto(target: Any, values: Any, places: Any, **attrs: Any) -> None:
    np.copyto(target, values, where=places, **attrs)


def _declare(name: str, kernel: Function) -> None:
    def marked(g: Any, marks: Any, *places: Any, **attrs: Any) -> Any:
        """Zeros, with `marks` written where the values were."""
        board = zeros(static_shape(g), int)
        write(OPS[name], board, marks, *places, **attrs)
        return board

    def of_target(g: Any, _r: Any, _target: Any, _values: Any, *places: Any, **attrs: Any) -> Any:
        ones = zeros(static_shape(_values) if isinstance(_values, Tensor) else (), int) + 1
        return np.where(marked(g, ones, *places, **attrs), 0, g)

    def of_values(g: Any, _r: Any, _target: Any, _values: Any, *places: Any, **attrs: Any) -> Any:
        return sent_back(g, _values, lambda numbers: marked(g, numbers, *places, **attrs))

    define(name, kernel, forms.OPAQUE, role=WRITE, gradient=(of_target, of_values))


_declare("copyto", _copyto)
_declare("fill_diagonal", np.fill_diagonal)
for _function in (np.put, np.put_along_axis, np.putmask, np.place):
    _declare(_function.__name__, functools.partial(_places_first, _function))
