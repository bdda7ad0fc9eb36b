"""The names of NumPy's functions, and of their parameters."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]

DECLARED: dict[Function, list[str]] = {}  # older NumPy has no signatures for functions written in C


def name_of(function: Function) -> str:
    """A function's name below `numpy`."""
    module = getattr(function, "__module__", None) or "numpy"
    return f"{module}.{function.__name__}".removeprefix("numpy.")


@functools.cache
def positional_names(function: Function) -> list[str]:
    if function in DECLARED:
        return DECLARED[function]
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
