"""Gradients that the user supplies, or cuts off."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pdev_core.arrays import read_only
from pdev_core.autodiff.log import Log, Outline
from pdev_core.autodiff.rules import Joint
from pdev_core.autodiff.tape import conjugated
from pdev_core.errors import GradientError
from pdev_core.moves import identity
from pdev_core.op import Op, define
from pdev_core.ops import rules
from pdev_core.ops.creation import asarray
from pdev_core.placement import apply, apply_where_it_lies, read
from pdev_core.recording import recording
from pdev_core.runtime.shipping import ship
from pdev_core.structure import flatten, tree_map, unflatten
from pdev_core.tensor import Tensor, wrap
from pdev_core.values import Value

Function = Callable[..., Any]

STOP = define("stop_gradient", np.asarray, rules.view(np.asarray), gradient=(None,), scalar=False)


def stop_gradient(t: Any) -> Any:
    """The same values, as constants to every tape."""
    return tree_map(lambda x: apply_where_it_lies(STOP, x) if isinstance(x, Tensor) else x, t)


def identity_n(tensors: Any) -> Any:
    """The same values as new tensors, through each of which only its own gradient passes."""
    return tree_map(lambda x: identity(x if isinstance(x, Tensor) else asarray(x)), tensors)


def _for_user(g: Tensor | None, result: Tensor) -> Tensor:
    if g is None:
        zeros: Tensor = np.zeros_like(result)  # type: ignore[assignment]
        return zeros
    return wrap(conjugated(g._value))


def _from_user(name: str, g: Any, x: Any, results: Sequence[Tensor]) -> Tensor | None:
    if g is None or not isinstance(x, Tensor):
        return None
    g = g if isinstance(g, Tensor) else asarray(g)
    if g.shapes != x.shapes and set(g.shapes) != set(x.shapes):
        # As for built-in ops, an input that was broadcast may get the result's shape.
        is_broadcast = any(g.shapes == result.shapes for result in results) and all(
            len(mine) <= len(theirs) and all(a in (1, b) for a, b in zip(mine[::-1], theirs[::-1]))
            for mine, theirs in zip(x.shapes * len(g.shapes), g.shapes)
        )
        if not is_broadcast:
            raise GradientError(
                f"the gradient of {name} has shapes {g.shapes} for an input with shapes "
                f"{x.shapes}. Return each input's gradient in that input's shape."
            )
    return wrap(conjugated(read(g)))


def _one_for_each(name: str, found: Any, count: int) -> Sequence[Any]:
    if not isinstance(found, (tuple, list)):
        found = (found,)
    if len(found) != count:
        raise GradientError(
            f"the gradient of {name} returned {len(found)} values for {count} inputs. Return a "
            "tuple with one for each input, with None for one that has no gradient."
        )
    return list(found)


def _hidden_inputs(log: Log, start: int, inputs: Sequence[Value]) -> list[Any]:
    """The watched values that the nodes from `start` on have read, other than `inputs`."""
    known = {x.id for x in inputs}
    hidden = []
    for node in log.nodes[start:]:
        for x in node.inputs:
            if isinstance(x, (Value, Outline)) and x.id in log.tracked and x.id not in known:
                hidden.append(x)
        known.update(result.id for result in node.results)
    return hidden


def custom_gradient(fn: Function) -> Function:
    """Decorate a function that returns `(result, backward)`.

    `backward(upstream)` returns one gradient for each positional argument, in that argument's
    structure. On a parallel device it returns each device's own part, and the library sums.
    """
    name = getattr(fn, "__name__", "a custom gradient")

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        active = recording.get()
        starts = {log: len(log.nodes) for log in active.logs} if active else {}
        leaves = [flatten(arg) for arg in args]
        inputs = [read(x) for some, _ in leaves for x in some if isinstance(x, Tensor)]
        pair = fn(*args, **kwargs)
        if not (isinstance(pair, tuple) and len(pair) == 2 and callable(pair[1])):
            raise GradientError(f"{name} must return (result, backward) for pdev.custom_gradient")
        if active is None:
            return pair[0]
        outs, skeleton = flatten(pair[0])
        outs = stop_gradient([x if isinstance(x, Tensor) else asarray(x) for x in outs])
        takes = [[isinstance(x, Tensor) for x in some] for some, _ in leaves]
        op = Op(name, fn, gradient=Joint(_custom_rule(name, pair[1], skeleton, takes), True))
        results = [x._value for x in outs]
        for log, start in starts.items():
            log.forbid(
                f"{name}, for a tensor that it captures,",
                _hidden_inputs(log, start, inputs),
                results,
                "Pass that tensor as a positional argument.",
            )
        active.note(op, inputs, results, {})
        if active.trace is not None:
            active.trace.note_gradient(op, inputs, results)
        return unflatten(skeleton, outs)

    return call


def _custom_rule(name: str, backward: Function, skeleton: Any, takes: list[list[bool]]) -> Function:
    def rule(gs: Any, results: Any, _inputs: Any, wanted: Any) -> list[Any]:
        upstream = unflatten(skeleton, map(_for_user, gs, results))
        found = backward(upstream)
        if len(takes) == 1 and not (type(found) is tuple and len(found) == 1 == len(takes[0])):
            found = (found,) if len(takes[0]) > 1 or type(found) is not tuple else found
        gradients = []
        for given, is_tensor in zip(_one_for_each(name, found, len(takes)), takes):
            if any(is_tensor):
                leaves = [None] * len(is_tensor) if given is None else flatten(given)[0]
                leaves = list(_one_for_each(name, leaves, len(is_tensor)))
                gradients += [g for g, keep in zip(leaves, is_tensor) if keep]
        return [_from_user(name, g, x, results) for g, x in zip(gradients, _inputs)]

    return rule


def _on_read_only(kernel: Function, /, *inputs: Any, **attrs: Any) -> Any:
    # Other tensors may share these arrays, and the kernel may keep what it returns.
    result = kernel(*[read_only(x) if type(x) is np.ndarray else x for x in inputs], **attrs)
    if result is None or isinstance(result, tuple):
        raise TypeError(f"a registered kernel must return one array, not {type(result).__name__}")
    return result


def register_op(name: str, kernel: Function, gradient: Function | None = None) -> Function:
    """An op that runs `kernel(*arrays, **attributes)` on each device.

    `gradient(upstream, result, *inputs, **attributes)` takes tensors, and returns a tuple with one
    gradient for each input.
    """
    if not callable(kernel) or not (gradient is None or callable(gradient)):
        raise TypeError("register_op takes a name, a kernel function, and a gradient function")
    op = Op(name, functools.partial(_on_read_only, kernel), pickle_attrs=ship)

    def rule(gs: Any, results: Any, inputs: Any, wanted: Any, /, **attrs: Any) -> list[Any]:
        assert gradient is not None
        found = gradient(_for_user(gs[0], results[0]), results[0], *inputs, **attrs)
        pairs = zip(_one_for_each(name, found, len(inputs)), inputs, wanted)
        return [_from_user(name, g, x, results) if want else None for g, x, want in pairs]

    if gradient is not None:
        op.gradient = Joint(rule, exact=True)

    def call(*inputs: Any, **attrs: Any) -> Any:
        return apply(op, *inputs, **attrs)

    call.__name__ = call.__qualname__ = name
    call.__doc__ = kernel.__doc__
    return call
