"""How an op, a write or a function that meets a global array finds its rule.

A rule of its own comes first, and then the one for its form. If neither takes the call, the arrays
are gathered on the devices and the ordinary op runs, so nothing is refused for want of a rule.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pdev_collectives.whole import (  # noqa: F401 (some only declare rules)
    arranging,
    counting,
    display,
    labels,
    linalg,
    making,
    moving,
    ordering,
    reductions,
    saving,
    slicing,
)
from pdev_collectives.whole.table import RULES, WRITE_RULES, try_rule
from pdev_collectives.whole.views import axis_order, probe
from pdev_core import tensor  # noqa: F401 (it gives Tensor its methods)
from pdev_core.base.arrays import as_array
from pdev_core.base.trees import find, substitute, tree_map
from pdev_core.eager.aliasing import views, writes
from pdev_core.eager.global_array import ON_DEVICES, GlobalArray, GlobalRules, joined, local_of
from pdev_core.eager.placement import apply as apply_locally
from pdev_core.eager.placement import as_operand, choose_device
from pdev_core.eager.recording import active_trace
from pdev_core.eager.tensor import Tensor
from pdev_core.model.devices import Device
from pdev_core.model.forms import ELEMENTWISE, Kind, normal_axes
from pdev_core.model.op import COLLECTIVE, Attrs, Op
from pdev_core.model.scalars import SCALARS
from pdev_core.model.values import Spec
from pdev_core.ops.indexing import SET, SLICE
from pdev_core.ops.ufuncs import UFUNC_OPS


def _aligned(inputs: Sequence[Any]) -> tuple[GlobalArray, list[Any]] | None:
    """The parts of scalars and of arrays that have one layout already: the usual case."""
    first, parts = None, []
    for x in inputs:
        if isinstance(x, GlobalArray):
            if x._memory is not None and not _is_settled(x):
                return None
            shapes = x._local._value.spec.shapes
            if shapes is None:
                return None
            if first is None:
                first, first_shapes = x, shapes
            elif shapes != first_shapes or x._split != first._split:
                return None
            parts.append(x._local)
        elif type(x) in SCALARS or (type(x) is Tensor and _is_replicated_scalar(x._value.spec)):
            parts.append(x)
        else:
            return None
    return None if first is None else (first, parts)


def _is_replicated_scalar(spec: Spec) -> bool:
    return spec.replicated and spec.shapes is not None and not spec.shapes[0]


def _is_settled(view: GlobalArray) -> bool:
    """Whether an elementwise result of a view is in C order, and is cut as the view is."""
    if view._facts is None:
        return False
    layout, centred = view._facts.layout, view._origin and view._origin.window.centred
    return centred in (None, layout.lengths) and axis_order(layout.shape, view._memory) is None


def _operands(inputs: Sequence[Any]) -> tuple[list[Any], Device]:
    operands = []
    for x in inputs:
        if not (isinstance(x, GlobalArray) or type(x) in SCALARS):
            x = as_operand(x)
            if isinstance(x, Tensor) and not x.replicated:
                raise moving.per_device_error()
            x = x if isinstance(x, ON_DEVICES) else as_array(x)
        operands.append(x)
    return operands, choose_device(operands)


def _have_unknown_lengths(inputs: Sequence[Any]) -> bool:
    """Whether a shape depends on data that a trace does not have."""
    is_tracing = active_trace() is not None
    return is_tracing and any(isinstance(x, ON_DEVICES) and None in x.shape for x in inputs)


def apply(op: Op, inputs: Sequence[Any], attrs: Attrs) -> Any:
    if op.form.kind is not Kind.VIEW:
        slicing.row_loop.count = 0
    if op is SLICE and len(inputs) == 1 and inputs[0]._facts:  # Its plan checks the index.
        inputs[0].device._check_open()
        return slicing.read(*inputs, **attrs)
    if op.form is ELEMENTWISE and not (attrs or op.results) and (found := _aligned(inputs)):
        return joined(apply_locally(op, *found[1]), found[0]._split)
    if op.role == COLLECTIVE:
        raise moving.per_device_error()
    inputs, device = _operands(inputs)
    if _have_unknown_lengths(inputs):
        moving.refuse_per_device(attrs)
        result = _on_unknown_lengths(op, inputs, attrs)
    else:
        result = _by_rule(op, inputs, attrs, device)
    if result is not NotImplemented:
        return result
    gathered = [moving.gathered(x, op.name) for x in inputs]
    return _split_again(views.derive(op, *gathered, **attrs), inputs)


def _by_rule(op: Op, inputs: Sequence[Any], attrs: Attrs, device: Device) -> Any:
    outlines = tuple(map(labels.outline_of, inputs))
    call = labels.check(op, outlines, attrs)
    result = try_rule(RULES.get(op.name), inputs, attrs)
    if result is NotImplemented and op.form.kind is Kind.REDUCTION:
        result = reductions.reduce(op, inputs, attrs, call)
    elif result is NotImplemented and op.form.kind is Kind.SCAN:
        result = reductions.scan(op, inputs, attrs)
    if result is NotImplemented:
        result = labels.by_labels(op, inputs, outlines, attrs, call, device)
    for x in find(result, GlobalArray) if call.memory else ():
        x._memory = call.memory if call.results and x.shape == call.results[0][0] else x._memory
    return result


def _parts_of_unknown_length(inputs: Sequence[Any]) -> list[Any] | None:
    """An elementwise op's operands. Unknown lengths agree only if they have the same cause."""
    spread = [x for x in inputs if isinstance(x, GlobalArray)]
    cuts = {(x._cut, x._split - x.ndim, x._layout.is_known) for x in spread}
    (cut, from_end, is_known), *others = cuts
    if others or cut is None or is_known:
        return None
    shapes = [np.shape(x) for x in inputs if not isinstance(x, GlobalArray)]
    fits = all(len(shape) < -from_end or shape[from_end] == 1 for shape in shapes)
    return list(map(local_of, inputs)) if fits else None


def _on_unknown_lengths(op: Op, inputs: Sequence[Any], attrs: Attrs) -> Any:
    x = next(x for x in inputs if isinstance(x, GlobalArray))
    if op.form.kind is Kind.ELEMENTWISE and (parts := _parts_of_unknown_length(inputs)) is not None:
        made = views.derive(op, *parts, **attrs)
        return tree_map(lambda t: joined(t, x._split - x.ndim + t.ndim, cut=x._cut), made)
    is_reduction = op.form.kind is Kind.REDUCTION and len(inputs) == 1
    is_cut_by_data = x.shape[x._split] is None
    if is_reduction and is_cut_by_data and x._split in normal_axes(attrs.get("axis"), x.ndim):
        shape = tuple(1 if length is None else length for length in x.shape)
        call = labels.check(op, (labels.Outline(shape, x.dtype),), attrs)
        return reductions.reduce(op, inputs, attrs, call)
    if op.name == "getitem":
        return try_rule(RULES[op.name], inputs, attrs) if x._layout.is_known else NotImplemented
    return NotImplemented


def _split_again(result: Any, inputs: Sequence[Any]) -> Any:
    """After a gather, a result that is as long as the input is cut as that was."""
    like = max(find(inputs, GlobalArray), key=lambda x: x._layout.is_known and x.size)
    _, axis, _ = layout = like._layout

    def split(x: Any) -> Any:
        is_own = type(x) is Tensor and x._value.spec.shapes is not None and layout.is_known
        if not is_own or x.shape[axis : axis + 1] != layout.shape[axis : axis + 1]:
            return x
        return making.distribute(x, like.device, axis, layout.lengths)

    return tree_map(split, result)


def write(op: Op, target: Any, inputs: Sequence[Any], attrs: Attrs) -> Any:
    if op is not SET:
        slicing.row_loop.count = 0
    if op.form is ELEMENTWISE and not attrs and (found := _aligned([target, *inputs])):
        return writes.write(op, *found[1])
    if op is SET and slicing.assigns_row(target, inputs, attrs["pattern"]):
        return None
    (_, *inputs), device = _operands([target, *inputs])
    if _have_unknown_lengths([target, *inputs]):
        moving.refuse_per_device(attrs)
    else:
        labels.check(op, tuple(map(labels.outline_of, [target, *inputs])), attrs)
    own = None if _have_unknown_lengths([target]) else WRITE_RULES.get(op.name)
    if try_rule(own, [target, *inputs], attrs) is not NotImplemented:
        return None
    is_elementwise = op.form is ELEMENTWISE or op.name in ("overwrite", "copyto")
    if is_elementwise and (parts := _parts_to_write(target, inputs, device)):
        if op is writes.OVERWRITE:
            return writes.overwrite(parts[0], parts[1], attrs["casting"])
        return writes.write(op, *parts, **attrs)
    # A target that is one value needs all that is written to it, whatever the rule.
    name = op.name if isinstance(target, GlobalArray) else ""
    operands = [moving.gathered(x, name) for x in (target, *inputs)]
    if isinstance(target, np.ndarray):
        return op.kernel(*substitute(operands, Tensor, np.asarray), **attrs)
    return writes.write(op, *operands, **attrs)


def _parts_to_write(target: Any, inputs: Sequence[Any], device: Device) -> list[Any] | None:
    """For an elementwise write: the target's parts, and the inputs cut in the same way."""
    if not isinstance(target, GlobalArray):
        return None
    if _have_unknown_lengths([target, *inputs]):
        return _parts_of_unknown_length([target, *inputs])
    for x in inputs:  # This raises NumPy's error if an input does not fit.
        np.broadcast_to(probe(np.shape(x)[-target.ndim :], None), target.shape)
    return [target._local, *[moving.broadcast_part(x, target._layout, device) for x in inputs]]


def call(function: Callable[..., Any], name: str, args: Any, kwargs: Attrs) -> Any:
    """Call a NumPy function that has no op. Without a rule, `function` gets gathered arguments."""
    arrays = find((args, kwargs), (Tensor, GlobalArray))
    _operands(arrays)
    own = None if _have_unknown_lengths(arrays) else RULES.get(f"numpy.{name}")
    if (result := try_rule(own, args, kwargs)) is not NotImplemented:
        return result
    gathered = substitute((args, kwargs), GlobalArray, lambda x: moving.gathered(x, name))
    return _split_again(function(*gathered), arrays)


def _operator(op: Op) -> Callable[..., Any]:
    return lambda *inputs: apply(op, inputs, {})


GlobalArray._rules = GlobalRules(
    apply=apply,
    write=write,
    call=call,
    create=making.create,
    distribute=making.distribute,
    part_of=moving.part_of,
    in_layout=moving.recut,
    gathered=moving.gathered,
    as_text=display.as_text,
    as_html=display.as_html,
)
GlobalArray._api = dataclasses.replace(
    Tensor._api, operators={ufunc: _operator(op) for ufunc, op in UFUNC_OPS.items()}
)
