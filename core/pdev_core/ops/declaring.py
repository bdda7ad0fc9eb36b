"""Declaring the op of one of NumPy's functions, and how a call's arguments become the op's."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pdev_core.model.forms import Form
from pdev_core.model.op import Op, define

Function = Callable[..., Any]

# Older NumPy has no signatures for functions written in C, so their ops name their parameters.
_DECLARED: dict[Function, list[str]] = {}


def name_of(function: Function) -> str:
    """A function's name below `numpy`."""
    module = getattr(function, "__module__", None) or "numpy"
    return f"{module}.{function.__name__}".removeprefix("numpy.")


@functools.cache
def positional_names(function: Function) -> list[str]:
    if function in _DECLARED:
        return _DECLARED[function]
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


class NumpyOp(NamedTuple):
    op: Op
    function: Function  # Its parameters name the attributes, also for an alias.
    inputs: int | None
    as_lists: bool


NUMPY_OPS: dict[Function, NumpyOp] = {}


def _call_with_sequence(function: Function, *arrays: Any, **attrs: Any) -> Any:
    return function(arrays, **attrs)


def numpy_op(
    function: Function,
    form: Form,
    rule: Callable[[Function], Any] | None = None,
    *,
    inputs: int | None = 1,
    parameters: str | None = None,
    aliases: Sequence[Function] = (),
    kernel: Function | None = None,
    as_lists: bool = False,
    **properties: Any,
) -> Op:
    """Declare the op of a NumPy function. `rule` makes the shape rule from the kernel.

    The first `inputs` parameters are the op's inputs (None: the first is a sequence of them). The
    rest are attributes, and with `as_lists` arrays among them become lists. `parameters` names them
    where NumPy has no signature to read.
    """
    if kernel is None:
        kernel = function if inputs else functools.partial(_call_with_sequence, function)
    op = define(name_of(function), kernel, form, rule and rule(kernel), **properties)
    if parameters is not None:
        _DECLARED[function] = parameters.split()
    NUMPY_OPS.update(dict.fromkeys([function, *aliases], NumpyOp(op, function, inputs, as_lists)))
    return op
