"""How a call of a NumPy function finds its op."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from pdev_core.base.trees import find
from pdev_core.eager.aliasing.views import derive
from pdev_core.eager.devices import on_device
from pdev_core.eager.recording import active_trace
from pdev_core.eager.tensor import Tensor
from pdev_core.model.op import Op, define
from pdev_core.numpy_api import outputs
from pdev_core.ops import fallback, signatures
from pdev_core.ops.signatures import Function, name_of, positional_names
from pdev_core.ops.sizes import with_static_sizes

F = TypeVar("F", bound=Function)

HANDLERS: dict[Function | str, Function] = {}  # by name for modules that NumPy loads late
_TAKE_OUT: set[Function] = set()  # those whose handlers get `out`. All others are spared it.


def handled_names() -> set[str]:
    return {key if isinstance(key, str) else name_of(key) for key in HANDLERS}


def call(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`function(*args, **kwargs)` on the devices: by its op, or else by the general fallback."""
    may_have_out = "out" in kwargs or len(args) > outputs.out_position(function)
    if may_have_out and function not in _TAKE_OUT:
        return _call_into(function, args, kwargs)
    handler = HANDLERS.get(function) or HANDLERS.get(name_of(function))
    try:
        result = NotImplemented if handler is None else handler(*args, **kwargs)
        return fallback.call(function, args, kwargs) if result is NotImplemented else result
    except TypeError:  # in a trace from specs, perhaps from arithmetic on an unknown length
        trace = active_trace()
        whole = trace.add_function(function, args, kwargs) if trace and trace.is_abstract else None
        if whole is None:
            raise
        return whole


def _call_into(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    out, args, kwargs = outputs.take_out(function, args, kwargs)
    result = call(function, args, kwargs)
    return result if out is None else outputs.deliver_as(function, args, kwargs, out, result)


def call_like(like: Tensor, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """`call`, also for `np.zeros(3, like=t)`, where no argument is a tensor."""
    if (args and isinstance(args[0], Tensor)) or find((args, kwargs), Tensor):
        return call(function, args, kwargs)
    with on_device(like.device):
        return call(function, args, kwargs)


def implements(*functions: Function, takes_out: bool = False) -> Callable[[F], F]:
    """Handle NumPy functions in terms of others. A handler may return NotImplemented."""

    def register(handler: F) -> F:
        HANDLERS.update(dict.fromkeys(functions, handler))
        _TAKE_OUT.update(functions if takes_out else ())
        return handler

    return register


def _call_with_sequence(function: Function, *arrays: Any, **attrs: Any) -> Any:
    return function(arrays, **attrs)


def numpy_op(
    function: Function,
    rule: Callable[[Function], Any] | None = None,
    *,
    inputs: int | None = 1,
    parameters: str | None = None,
    aliases: Sequence[Function] = (),
    kernel: Function | None = None,
    **properties: Any,
) -> Op:
    """Declare the op of a NumPy function. `rule` makes the shape rule from the kernel.

    The first `inputs` parameters are the op's inputs (None: the first is a sequence of them), and
    the rest are attributes. `parameters` names them where NumPy has no signature to read.
    """
    if kernel is None:
        kernel = function if inputs else functools.partial(_call_with_sequence, function)
    op = define(name_of(function), kernel, rule and rule(kernel), **properties)
    if parameters is not None:
        signatures.DECLARED[function] = parameters.split()

    def handler(*args: Any, **kwargs: Any) -> Any:
        names = positional_names(function)
        attrs = dict(zip(names, args), **kwargs)
        leading = names[: inputs or 1]
        if len(attrs) != len(args) + len(kwargs) or not attrs.keys() >= set(leading):
            return NotImplemented  # another form of the call, or a mistake for NumPy to name
        arrays = [attrs.pop(name) for name in leading]
        if inputs is None:
            arrays = list(arrays[0])
        static = with_static_sizes(attrs)
        return derive(op, *arrays, **static) if arrays and static is not None else NotImplemented

    implements(function, *aliases)(handler)
    return op
