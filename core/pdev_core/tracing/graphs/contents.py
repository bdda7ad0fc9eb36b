"""What a graph holds, whether it was traced or loaded, and how a call's arguments reach it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pdev_core.base.errors import TraceError
from pdev_core.base.trees import Slot, containers, find
from pdev_core.eager.aliasing.views import as_inputs, root_of
from pdev_core.eager.conversion import asarray
from pdev_core.eager.global_array import GlobalArray, layout_of, local_of
from pdev_core.eager.placement import bring, choose_device
from pdev_core.eager.recording import active_trace
from pdev_core.eager.tensor import Tensor
from pdev_core.model.devices import HOST, Device
from pdev_core.model.op import Attrs
from pdev_core.model.program import Program
from pdev_core.model.scalars import Scalar
from pdev_core.tracing.calls.concrete import finish_call
from pdev_core.tracing.capture.replay import as_operands, replay


def _fits(shape: Any, given: tuple[int, ...]) -> bool:
    if shape is None:
        return True
    return len(shape) == len(given) and all(n in (None, m) for n, m in zip(shape, given))


@dataclasses.dataclass
class Expected:
    """What an argument must be. `shapes` has one for every device, or one for each."""

    dtype: Any
    shapes: tuple[Any, ...]
    replicated: bool | None  # None for either kind

    def check(self, tensor: Tensor, where: str) -> None:
        given = tensor.shapes
        shapes = self.shapes * len(given) if len(self.shapes) == 1 else self.shapes
        same_kind = self.replicated in (None, tensor.replicated)
        same_shapes = len(shapes) == len(given) and all(map(_fits, shapes, given))
        if not (same_kind and tensor.dtype == self.dtype and same_shapes):
            kinds = {None: "", True: "replicated ", False: "per-device "}
            raise TraceError(
                f"{where} must be {kinds[self.replicated]}{self.dtype} with shapes {self.shapes}, "
                f"and is {kinds[tensor.replicated]}{tensor.dtype} with shapes {given}. To take "
                "others, trace from pdev.TensorSpec, with None for what varies."
            )


@dataclasses.dataclass
class Contents:
    """The program's inputs are the arguments' and then those in `bound`."""

    name: str
    program: Program
    arguments: Any  # the structure of (args, kwargs), with a slot for each input
    expected: list[Expected | None]  # None for a float
    bound: list[Any]  # captured tensors, and floats
    written: list[int]
    differentiated: list[int]  # The inputs that it takes a gradient for.
    template: Any
    size: int | None  # the number of devices, if it is fixed
    is_placed: bool  # whether its nodes keep their devices, or go where the inputs are
    device: Device | None = None  # where they go if no input says
    source: Callable[..., Any] | None = None  # The Python function, unless the graph was loaded.


def _cut_as(expected: Expected, axis: int, array: Any, device: Device, where: str) -> Tensor:
    """The parts of an argument in the place of a global array that was cut along `axis`."""
    layout = layout_of(expected.shapes, axis)
    if np.shape(array) != layout.shape:
        raise TraceError(f"{where} must have shape {layout.shape}, not {np.shape(array)}")
    if len(layout.lengths) != device._group.size:
        raise TraceError(f"{where} must be a global array on {len(layout.lengths)} devices")
    if isinstance(array, GlobalArray):
        return array._rules.in_layout(array, layout).local
    return GlobalArray._rules.part_of(array, layout, device)


def _matched(template: Any, given: Any, where: str) -> Iterator[tuple[Any, Any, str]]:
    """Each slot or global array of the template, with what the call has there."""
    if isinstance(template, (Slot, GlobalArray)):
        yield template, given, where
    elif (items := containers.items(template)) is None:
        if not (given is template or (type(given) is type(template) and given == template)):
            raise TraceError(f"{where} was {template!r} when traced, and cannot be {given!r}")
    else:
        theirs = containers.items(given)
        if theirs is None or theirs.keys() != items.keys():
            found = type(given).__name__ if theirs is None else list(theirs)
            raise TraceError(f"{where} must have the items {list(items)}, as traced, not {found}")
        for key, item in items.items():
            yield from _matched(item, theirs[key], f"{where}[{key!r}]")


def _as_input(x: Any, expected: Expected | None, where: str) -> Any:
    if isinstance(x, GlobalArray):
        x = x._rules.gathered(x, "a graph that was traced on tensors or specs")
    is_number = isinstance(x, (Scalar, int, float))
    if expected is None:
        if not is_number:
            raise TraceError(f"{where} must be a float, not a {type(x).__name__}")
        return float(x) if isinstance(x, int) else x
    tensor = x if isinstance(x, Tensor) else asarray(x, expected.dtype if is_number else None)
    expected.check(tensor, where)
    return tensor


def _inputs(contents: Contents, args: Any, kwargs: Attrs) -> list[Any]:
    inputs: list[Any] = [None] * len(contents.expected)
    device = choose_device(find((args, kwargs), GlobalArray)) if contents.size else HOST
    device = contents.device if device is HOST and contents.device else device
    for part, given, label in zip(contents.arguments, (args, kwargs), ("args", "kwargs")):
        for leaf, x, where in _matched(part, given, f"{contents.name}'s {label}"):
            index = local_of(leaf).index
            expected = contents.expected[index]
            if isinstance(leaf, GlobalArray) and expected is not None:
                x = _cut_as(expected, leaf.split, x, device, where)
            inputs[index] = _as_input(x, expected, where)
    first: dict[int, Any] = {}
    for name, x in zip(contents.program.inputs, inputs):
        if first.setdefault(name.id, x) is not x:
            raise TraceError(f"{contents.name} was traced with one tensor as two arguments")
    return inputs + contents.bound


def _overlapping(contents: Contents, inputs: list[Any]) -> set[int]:
    """The inputs that share memory with an argument, which the program takes to be unrelated."""
    count, first = len(contents.expected), dict[int, int]()
    places: dict[int, list[int]] = {}
    for place, (name, x) in enumerate(zip(contents.program.inputs, inputs)):
        if isinstance(x, Tensor) and first.setdefault(name.id, place) == place:
            places.setdefault(id(root_of(x)), []).append(place)
    return {place for some in places.values() if some[0] < count and some[1:] for place in some}


def callable_for(contents: Contents, path: str | None = None) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        inputs, device = _inputs(contents, args, kwargs), None
        values = as_operands(inputs)
        if (trace := active_trace()) and trace.root.on_gradient and contents.differentiated:
            # If these overlap others, the trace starts again and lets this function see it.
            trace.root.on_gradient([inputs[place] for place in contents.differentiated])
        overlapping = _overlapping(contents, inputs)
        if overlapping and contents.source is not None:
            return contents.source(*args, **kwargs)
        if not overlapping.isdisjoint([*contents.written, *contents.differentiated]):
            raise TraceError(
                f"{contents.name} writes to an argument, or takes a gradient for it, and another "
                "argument shares its memory, which a loaded graph cannot follow. Pass a copy."
            )
        if not contents.is_placed:
            device = choose_device(inputs)
            device = contents.device if device is HOST and contents.device else device
            values = [bring(x, device) for x in inputs]
            if contents.size not in (None, device._group.size):
                raise TraceError(
                    f"{contents.name} was traced on {contents.size} devices, and cannot run on "
                    f"{device}. A graph from pdev.TensorSpec takes any number."
                )
        try:
            outputs = replay(contents.program, values, device)
        except Exception as error:
            if path is not None:
                error.add_note(f"In the graph that was loaded from {path}")
            raise
        return finish_call(contents.template, contents.written, as_inputs(outputs), inputs)

    run.__name__ = run.__qualname__ = contents.name
    return run
