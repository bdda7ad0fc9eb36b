"""What all collectives share: how one is declared, and how a call finds its devices."""

from __future__ import annotations

import functools
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from pdev_collectives.transport.calls import Leeway, describe, mismatch
from pdev_collectives.transport.link import Link
from pdev_collectives.transport.wiring import connect
from pdev_core.base.arrays import DType, Shape, as_array
from pdev_core.base.errors import CollectiveError
from pdev_core.base.trees import flatten, leaf_paths, unflatten
from pdev_core.eager.conversion import asarray
from pdev_core.eager.global_array import ON_DEVICES
from pdev_core.eager.moves import per_device
from pdev_core.eager.placement import apply, as_operand, choose_device
from pdev_core.eager.tensor import Tensor
from pdev_core.model import forms
from pdev_core.model.forms import Form
from pdev_core.model.gradients import Joint, Rule
from pdev_core.model.op import COLLECTIVE, Attrs, Op, define
from pdev_core.model.values import Spec
from pdev_core.runtime.worker import cancellation, here

Shapes = tuple[Shape, ...]
Outline = tuple[Shapes, DType]

_MAIN_THREAD = threading.main_thread().ident


def _each(rule: Callable[..., Outline], *specs: Spec, **attrs: Any) -> list[Outline]:
    return [rule(spec, **attrs) for spec in specs]


def as_parts(g: Any) -> Any:
    return per_device(g) if g is not None and g.replicated else g


def count_of(t: Tensor) -> int:
    return t.device._group.size


def each(rule: Rule, needs_data: Callable[[Attrs], bool] = lambda attrs: False) -> Joint:
    """A bucket's gradient, from `rule(g, x, **attributes)`, which gives each device its part."""

    def joint(
        gs: Sequence[Any], _results: Any, inputs: Any, wanted: Sequence[bool], **attrs: Any
    ) -> list[Any]:
        found = [
            rule(g, x, **attrs) if want and g is not None else None
            for g, x, want in zip(gs, inputs, wanted)
        ]
        # For a replicated input, a replicated gradient would count once and not N times.
        return [as_parts(g) if x.replicated else g for g, x in zip(found, inputs)]

    return Joint(joint, exact=True, needs_data=needs_data)


def declare(
    name: str, kernel: Any, form: Form, rule: Any, replicated: bool, **properties: Any
) -> Op:
    """A collective on a bucket of arrays, with one result for each. `rule` takes one's spec."""
    return define(
        name,
        kernel,
        form,
        rule and functools.partial(_each, rule),
        role=COLLECTIVE,
        replicated=replicated,
        prepare=connect,
        **{"results": lambda inputs: inputs, "is_bucket": True, **properties},
    )


def declare_unbucketed(
    name: str, kernel: Any, rule: Any, gradient: Any, results: int = 1, replicated: bool = False
) -> Op:
    """A collective whose inputs play different parts, so that its rule takes all of their specs."""
    op = declare(
        name, kernel, forms.OPAQUE, None, replicated, results=lambda _: results, is_bucket=False
    )
    op.rule, op.gradient = rule, Joint(gradient, exact=True) if gradient else (None,)
    return op


def agreed(name: str, spec: Spec, leeway: Leeway, /, **options: Any) -> Outline:
    """A spec's shapes and dtype. Raises what the devices would if these do not match."""
    assert spec.shapes is not None and spec.dtype is not None
    items = tuple(options.items())
    calls = [describe(name, ((shape, spec.dtype),), items, leeway) for shape in spec.shapes]
    if len({call.signature for call in calls}) > 1:
        raise mismatch(spec.group.names, [f"called {call.text}" for call in calls])
    return spec.shapes, spec.dtype


def with_length(shape: Shape, axis: int, length: int) -> Shape:
    changed = list(shape)
    changed[axis] = length
    return tuple(changed)


def check_rank(what: str, rank: Any, size: int) -> int:
    if not 0 <= operator.index(rank) < size:
        raise ValueError(f"{what} must be a device's number, 0 to {size - 1}, not {rank}")
    return operator.index(rank)


def as_inputs(leaves: Sequence[Any]) -> list[Any]:
    """Arrays inside `run`, and elsewhere tensors."""
    if here.link is not None:
        return list(map(here.plugin.as_input if here.plugin else as_array, leaves))
    if here.is_among_peers():
        raise CollectiveError(
            "collectives work inside device.run, where every device takes part, and not here"
        )
    leaves = [as_operand(leaf) for leaf in leaves]
    device = choose_device(leaves)
    return [x if isinstance(x, ON_DEVICES) else asarray(x, device=device) for x in leaves]


def on_leaves(op: Op, leaves: Sequence[Any], /, **attrs: Any) -> Sequence[Any]:
    """Run a collective on what `as_inputs` gave."""
    if here.link is not None:
        return _on_arrays(op, leaves, (), attrs)
    results: Sequence[Any] = apply(op, *leaves, **attrs)
    return results


def on_tree(op: Op, tree: Any, attrs: Attrs, check: Any = None) -> Any:
    """Run a collective on a structure, as one bucket. `check` sees each tensor first."""
    if type(tree) is np.ndarray and here.link is not None:
        return _on_arrays(op, (tree,), (), attrs)[0]
    if type(tree) is Tensor and not here.is_among_peers():
        if check is not None:
            check(tree, attrs)
        return apply(op, tree, **attrs)[0]
    if here.plugin and here.plugin.holds_native(tree):
        return here.plugin.with_values(lambda tree: on_tree(op, tree, attrs), tree)
    leaves, skeleton = flatten(tree)
    leaves = as_inputs(leaves)
    if here.link is None:
        for leaf in leaves if check is not None else ():
            check(leaf, attrs)
        return unflatten(skeleton, apply(op, *leaves, **attrs) if leaves else ())
    # Devices may have built a dict in different orders.
    paths = ["".join(f"[{key!r}]" for key in path) for path in leaf_paths(skeleton)]
    order = sorted(range(len(leaves)), key=paths.__getitem__)
    labels = tuple([paths[i] for i in order if paths[i]])
    results = dict(zip(order, _on_arrays(op, [leaves[i] for i in order], labels, attrs)))
    return unflatten(skeleton, [results[i] for i in range(len(leaves))])


def check_caller() -> None:
    """Inside `run`, before it talks to its peers, whose rounds have room for one call at a time."""
    if threading.get_ident() != _MAIN_THREAD:
        raise CollectiveError(
            "collectives, send and recv work only in the thread that device.run calls the function "
            "in. Return the values from the other thread, and make the call there."
        )
    if cancellation.requested:
        cancellation.check()


def _on_arrays(op: Op, arrays: Any, paths: tuple[str, ...], attrs: Attrs) -> list[Any]:
    link = cast(Link, here.link)
    check_caller()
    link.paths = paths
    if here.plugin:
        work = functools.partial(here.plugin.collective, op.kernel, link, arrays, attrs)
    else:
        work = functools.partial(op.kernel, link, *arrays, **attrs)
    results = link.attend(work, 0)
    return [x[()] if not x.ndim else x if x.flags.writeable else x.copy() for x in results]
