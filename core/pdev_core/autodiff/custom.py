"""Gradients that the user supplies, or cuts off."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pdev_core.autodiff.log import Log
from pdev_core.autodiff.supplied import as_tensor, for_user, from_user, one_for_each
from pdev_core.base import trees
from pdev_core.base.errors import GradientError
from pdev_core.base.sites import blaming
from pdev_core.base.trees import Slot, StructureError, items_at_leaves, leaves_of
from pdev_core.eager.aliasing.views import snapshot
from pdev_core.eager.aliasing.writes import overwrite
from pdev_core.eager.global_array import GlobalArray, joined
from pdev_core.eager.moves import identity
from pdev_core.eager.placement import apply_where_it_lies
from pdev_core.eager.recording import read, recording
from pdev_core.eager.tensor import Tensor
from pdev_core.model import forms, rules
from pdev_core.model.gradients import Joint
from pdev_core.model.op import Attrs, Op, define
from pdev_core.model.values import Value, ids

Function = Callable[..., Any]

STOP = define(
    "stop_gradient",
    np.asarray,
    forms.ELEMENTWISE,
    rules.view(np.asarray),
    gradient=(None,),
    scalar=False,
    is_identity="always",
)


def stop_gradient(t: Any) -> Any:
    """The same values, as constants to every tape."""
    return trees.tensors.map(
        lambda x: apply_where_it_lies(STOP, x) if isinstance(x, Tensor) else x, t
    )


def identity_n(tensors: Any) -> Any:
    """The same values as new tensors, through each of which only its own gradient passes."""
    return trees.tensors.map(lambda x: identity(as_tensor(x)), tensors)


def _captured(log: Log, start: int, inputs: Sequence[Value], results: Sequence[Value]) -> list[Any]:
    """The watched values, other than `inputs`, that the nodes from `start` on made `results` of."""
    needed: dict[int, Any] = {x.id: x for x in results}
    for node in reversed(log.nodes[start:]):
        if any([needed.pop(x.id, None) for x in node.results]):  # noqa: C419 (pop them all)
            needed.update({id: x for id, x in zip(node.tracked, node.inputs) if id})
    for x in inputs:
        needed.pop(x.id, None)
    return list(needed.values())


def _as_it_is_now(x: Any) -> Any:
    """`backward` may close over an argument, which a later write must not change."""
    is_state = isinstance(x, Tensor) and not getattr(x, "trainable", True)
    return snapshot(x) if isinstance(x, Tensor) and not is_state else x


def custom_gradient(fn: Function) -> Function:
    """Decorate a function that returns `(result, backward)`.

    `backward(upstream)` returns one gradient for each positional argument, in that argument's
    structure. On a parallel device it returns each device's own part, and the library sums.
    """
    name = getattr(fn, "__name__", "a custom gradient")

    def forward(args: Any, kwargs: Attrs) -> tuple[Any, Function]:
        pair = fn(*args, **kwargs)
        if not (isinstance(pair, tuple) and len(pair) == 2 and callable(pair[1])):
            raise GradientError(f"{name} must return (result, backward) for pdev.custom_gradient")
        return pair

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        active = recording.get()
        if active is None:
            return forward(args, kwargs)[0]
        leaves, layout = trees.tensors.flatten(args)
        places = [i for i, x in enumerate(leaves) if isinstance(x, Tensor)]
        own = list(map(_as_it_is_now, leaves))
        inputs = [read(own[i]) for i in places]
        starts = {log: len(log.nodes) for log in active.logs if isinstance(log, Log)}
        conversions = {log: len(log.conversions) for log in starts}
        mark = next(ids)
        result, backward = forward(trees.tensors.unflatten(layout, own) if places else args, kwargs)
        for log, count in conversions.items():  # `backward` answers for what `fn` converts.
            del log.conversions[count:]
        for i, value in zip(places, inputs):
            if own[i] is not leaves[i] and own[i]._value is not value:  # `fn` wrote to it
                overwrite(leaves[i], own[i])
        outs, skeleton = trees.tensors.flatten(result)
        outs = list(map(as_tensor, outs))
        made = list(map(read, outs))
        captured = {log: _captured(log, start, inputs, made) for log, start in starts.items()}
        outs = stop_gradient(outs)
        results = [x._value for x in outs]
        rule = _custom_rule(name, backward, skeleton, layout, places)
        op = Op(name, fn, gradient=Joint(rule, exact=True))
        active.note_custom(op, inputs, results)
        # After the op, so that the backward pass meets these first.
        what = f"{name}, for a tensor that it captures,"
        fix = "Pass that tensor as a positional argument."
        for log, values in captured.items():
            log.forbid(what, values, results, fix)
        if active.trace is not None:  # For the tapes that will see it replayed.
            active.trace.forbid_captures(what, mark, inputs, made, results, fix)
        return trees.tensors.unflatten(skeleton, outs)

    return call


def _by_leaf(name: str, layout: tuple[Any, ...], found: Any) -> list[Any]:
    """What `backward` returned, with one item for each leaf of the arguments."""
    # A lone structure needs no tuple around it.
    if len(layout) == 1 and not isinstance(layout[0], (Slot, GlobalArray)):
        with contextlib.suppress(StructureError):
            items = items_at_leaves(layout[0], found)
            if not any(isinstance(item, (tuple, dict)) for item in items):
                return items
    try:
        return items_at_leaves(layout, tuple(one_for_each(name, found, len(layout))))
    except StructureError as error:
        raise GradientError(
            f"the gradient of {name} must have its arguments' structures, but {error}"
        ) from None


def _cut_for(leaf: Any, x: Tensor, g: Any) -> Any:
    """A gradient as its input lies. The input's `leaf` in the layout says if that is global."""
    if isinstance(leaf, GlobalArray) and g is not None:
        like = joined(x, leaf.split)
        if np.shape(g) != like.shape:
            raise GradientError(
                f"a gradient has shape {np.shape(g)}, for a global array of shape {like.shape}"
            )
        return like._part_of(g)
    return g._rules.gathered(g, "") if isinstance(g, GlobalArray) else g


def _custom_rule(
    name: str, backward: Function, skeleton: Any, layout: tuple[Any, ...], places: list[int]
) -> Function:
    def rule(gs: Sequence[Any], _results: Any, _inputs: Any, wanted: Sequence[bool]) -> list[Any]:
        upstream = trees.tensors.unflatten(skeleton, map(for_user, gs, _results))
        with blaming(None):
            found = _by_leaf(name, layout, backward(upstream))
            for i, x in zip(places, _inputs):
                found[i] = _cut_for(leaves_of(layout)[i], x, found[i])
        gradients = [
            from_user(name, found[i], x, _results) if want else None
            for i, x, want in zip(places, _inputs, wanted)
        ]
        has_whole = any(g is not None and g.replicated for g in gs)
        has_parts = not all(result.replicated for result in _results)
        pairs = [(g, x) for g, x in zip(gradients, _inputs) if g is not None]
        if has_whole and has_parts and any(x.replicated and not g.replicated for g, x in pairs):
            raise GradientError(
                f"{name} has both replicated and per-device results, so summing the devices' "
                "gradients could count a replicated one N times. Return pdev.per_device of it, or "
                "split the function in two."
            )
        return gradients

    return rule
