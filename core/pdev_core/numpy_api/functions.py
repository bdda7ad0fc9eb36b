"""How a call of a NumPy function finds its ops.

It goes to the function's *recipe*, which writes it in other calls. If there is none, or that
declines, it goes to the function's own op, and failing that to the general fallback.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from pdev_core.base.trees import find
from pdev_core.eager.aliasing.views import derive
from pdev_core.eager.devices import on_device
from pdev_core.eager.global_array import ON_DEVICES, GlobalArray
from pdev_core.eager.recording import abstract_trace
from pdev_core.eager.shapes import shapes_of, with_static_sizes
from pdev_core.eager.tensor import Tensor
from pdev_core.model.op import Attrs
from pdev_core.model.values import Traced
from pdev_core.numpy_api import outputs
from pdev_core.ops import fallback
from pdev_core.ops.declaring import NUMPY_OPS, Function, NumpyOp, name_of, positional_names

F = TypeVar("F", bound=Function)


_RECIPES: dict[Function | str, Function] = {}  # They go by name for modules that NumPy loads late.
_TAKE_OUT: set[Function | str] = set()  # Their recipes get `out`. All others are spared it.


def handled_names() -> set[str]:
    return {key if isinstance(key, str) else name_of(key) for key in [*_RECIPES, *NUMPY_OPS]}


@functools.lru_cache(1024)
def _ways(function: Function) -> list[Function]:
    """The function's recipe and then its op, as far as it has them."""
    recipe = _RECIPES.get(function) or _RECIPES.get(name_of(function))
    declared = NUMPY_OPS.get(function)
    return list(filter(None, [recipe, declared and functools.partial(_call_op, declared)]))


def call(function: Function, args: Sequence[Any], kwargs: Attrs) -> Any:
    """`function(*args, **kwargs)` on the devices."""
    may_have_out = "out" in kwargs or len(args) > outputs.out_position(function)
    if may_have_out and function not in _TAKE_OUT:
        out, args, kwargs = outputs.take_out(function, args, kwargs)
        result = call(function, args, kwargs)
        return result if out is None else outputs.deliver_as(function, args, kwargs, out, result)
    try:
        for way in _ways(function):
            if (result := way(*args, **kwargs)) is not NotImplemented:
                return result
        return fallback.call(function, args, kwargs)
    except TypeError:  # in a trace from specs, perhaps from arithmetic on an unknown length
        trace = abstract_trace()
        if trace is None or (whole := trace.add_function(function, args, kwargs)) is None:
            raise
        return whole


def _call_op(declared: NumpyOp, /, *args: Any, **kwargs: Any) -> Any:
    op, function, inputs, as_lists = declared
    names = positional_names(function)
    attrs = dict(zip(names, args), **kwargs)
    leading = names[: inputs or 1]
    if len(attrs) != len(args) + len(kwargs) or not attrs.keys() >= set(leading):
        return NotImplemented  # another form of the call, or a mistake for NumPy to name
    arrays = [attrs.pop(name) for name in leading]
    if inputs is None:
        arrays = list(arrays[0])
    static = with_static_sizes({key: as_list(x) for key, x in attrs.items()} if as_lists else attrs)
    return derive(op, *arrays, **static) if arrays and static is not None else NotImplemented


def as_list(x: Any) -> Any:
    return x.tolist() if isinstance(x, np.ndarray) else x


def call_like(like: Any, function: Function, args: Any, kwargs: Attrs) -> Any:
    """`call`, also for `np.zeros(3, like=t)`, where no argument is a tensor."""
    if (args and isinstance(args[0], ON_DEVICES)) or find((args, kwargs), ON_DEVICES):
        return call(function, args, kwargs)
    with on_device(like.device):
        if not isinstance(like, GlobalArray):
            return call(function, args, kwargs)
        if function in (np.zeros, np.empty, np.ones, np.full, np.arange, np.eye):
            return call(function, args, {**kwargs, "distribute": 0})
        return like._rules.distribute(call(function, args, kwargs), like.device, 0, None)


_signature = functools.cache(inspect.signature)


def _has_rank(tensor: Tensor) -> bool:
    if type(tensor._value) is Traced and tensor._value.spec.shapes is None:
        return False
    return len(set(map(len, shapes_of(tensor)))) == 1


def _covers(recipe: Function, args: Any, kwargs: Attrs) -> bool:
    try:
        _signature(recipe).bind(*args, **kwargs)
    except TypeError:
        return False
    return all(map(_has_rank, find((args, kwargs), ON_DEVICES)))


def implements(*functions: Function | str, takes_out: bool = False) -> Callable[[F], F]:
    """Declare the recipe of these functions. It may decline a call by returning NotImplemented."""

    def register(recipe: F) -> F:
        if not _RECIPES.keys().isdisjoint(functions):
            raise ValueError(f"one of {functions} has a recipe already")
        _RECIPES.update(dict.fromkeys(functions, recipe))
        _TAKE_OUT.update(functions if takes_out else ())
        return recipe

    return register


def composed(*functions: Function | str) -> Callable[[F], F]:
    """Like `implements`, for a recipe that may ask for `ndim`, and takes only some arguments.

    It declines the calls that do not fit its signature, and those with tensors of no one rank.
    """

    def register(recipe: F) -> F:
        def if_covered(*args: Any, **kwargs: Any) -> Any:
            return recipe(*args, **kwargs) if _covers(recipe, args, kwargs) else NotImplemented

        implements(*functions)(if_covered)
        return recipe

    return register
