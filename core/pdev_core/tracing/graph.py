"""`Graph`: a traced function that can be read, called and saved."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pdev_core.arguments import integer
from pdev_core.arrays import check_dtype
from pdev_core.devices import HOST, Device
from pdev_core.errors import TraceError
from pdev_core.ops.creation import asarray
from pdev_core.placement import bring, choose_device, read
from pdev_core.recording import recorded_by
from pdev_core.runtime.member import COLLECTIVE
from pdev_core.structure import Slot, find
from pdev_core.tensor import Tensor, wrap
from pdev_core.tracing.abstract import AbstractTrace, abstract_spec, shape_of
from pdev_core.tracing.concrete import Concrete, finish_call
from pdev_core.tracing.function import Call, Function
from pdev_core.tracing.listing import listing
from pdev_core.tracing.picture import graph_html
from pdev_core.tracing.program import Program, all_nodes
from pdev_core.tracing.replay import replay
from pdev_core.tracing.scalars import Scalar
from pdev_core.tracing.signature import items_of, with_inputs
from pdev_core.tracing.templates import map_result
from pdev_core.values import PerDevice, Spec, Value


class TensorSpec:
    """A tensor's shape on one device, and its dtype. None is an unknown dimension, or rank."""

    def __init__(self, shape: Sequence[int | None] | None, dtype: Any = float) -> None:
        self.shape = shape
        if shape is not None:
            if not np.iterable(shape):
                raise TypeError(f"shape must be a tuple, such as (3, None), or None, not {shape!r}")
            self.shape = tuple(n if n is None else integer("a length in shape", n) for n in shape)
            if any(n is not None and n < 0 for n in self.shape):
                raise ValueError(f"an unknown dimension is None, and none is negative: not {shape}")
        self.dtype = None if dtype is None else check_dtype(np.dtype(dtype))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorSpec) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        return f"TensorSpec({self.shape}, {self.dtype and repr(str(self.dtype))})"


@dataclasses.dataclass
class Expected:
    """What an argument must be. `shapes` has one for every device, or one for each."""

    dtype: Any
    shapes: tuple[Any, ...]
    replicated: bool | None  # None for either kind

    def check(self, tensor: Tensor, where: str) -> None:
        def fits(shape: Any, given: tuple[int, ...]) -> bool:
            same_rank = shape is not None and len(shape) == len(given)
            return shape is None or (
                same_rank and all(n in (None, m) for n, m in zip(shape, given))
            )

        given = tensor.shapes
        shapes = self.shapes * len(given) if len(self.shapes) == 1 else self.shapes
        same_kind = self.replicated in (None, tensor.replicated)
        if not (
            same_kind
            and tensor.dtype == self.dtype
            and len(shapes) == len(given)
            and all(map(fits, shapes, given))
        ):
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
    template: Any
    size: int | None  # the number of devices, if it is fixed
    is_placed: bool  # whether its nodes keep their devices, or go where the inputs are
    device: Device | None = None  # where they go if no input says


class Graph:
    """A traced function. `str` lists its ops, and a call takes arguments like those traced."""

    def __init__(self, contents: Contents, output_specs: list[TensorSpec]) -> None:
        self._contents, self.output_specs = contents, output_specs
        self._function = callable_for(contents)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the ops and the captured tensors' present values, for `pdev.load_function`."""
        from pdev_core.tracing.files import save_graph  # fsspec is slow to import

        save_graph(self._contents, path)

    def __str__(self) -> str:
        contents = self._contents
        return listing(contents.name, contents.program, len(contents.expected), contents.written)

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return graph_html(self._contents.name, self._contents.program, str(self))


def _matched(template: Any, given: Any, where: str) -> Iterator[tuple[int, Any, str]]:
    if type(template) is Slot:
        yield template.index, given, where
    elif (items := items_of(template)) is None:
        if not (given is template or (type(given) is type(template) and given == template)):
            raise TraceError(f"{where} was {template!r} when traced, and cannot be {given!r}")
    else:
        theirs = items_of(given)
        if theirs is None or theirs.keys() != items.keys():
            found = type(given).__name__ if theirs is None else list(theirs)
            raise TraceError(f"{where} must have the items {list(items)}, as traced, not {found}")
        for key, item in items.items():
            yield from _matched(item, theirs[key], f"{where}[{key!r}]")


def _inputs(contents: Contents, args: Any, kwargs: Any) -> list[Any]:
    inputs: list[Any] = [None] * len(contents.expected)
    for part, given, label in zip(contents.arguments, (args, kwargs), ("args", "kwargs")):
        for index, x, where in _matched(part, given, f"{contents.name}'s {label}"):
            expected = contents.expected[index]
            if expected is None and not isinstance(x, (Scalar, int, float)):
                raise TraceError(f"{where} must be a float, not a {type(x).__name__}")
            if expected is not None:
                is_number = isinstance(x, (Scalar, int, float))
                x = (
                    x
                    if isinstance(x, Tensor)
                    else asarray(x, expected.dtype if is_number else None)
                )
                expected.check(x, where)
            inputs[index] = float(x) if isinstance(x, int) else x
    first: dict[int, Any] = {}
    for name, x in zip(contents.program.inputs, inputs):
        if first.setdefault(name.id, x) is not x:
            raise TraceError(f"{contents.name} was traced with one tensor as two arguments")
    return inputs + contents.bound


def callable_for(contents: Contents, path: str | None = None) -> Function:
    def run(*args: Any, **kwargs: Any) -> Any:
        inputs, device = _inputs(contents, args, kwargs), None
        values = [read(x) if isinstance(x, Tensor) else x for x in inputs]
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
        return finish_call(contents.template, contents.written, outputs, inputs)

    run.__name__ = run.__qualname__ = contents.name
    return Function(run)


def _expected(x: Any, is_abstract: bool) -> Expected | None:
    if not isinstance(x, Value):
        return None
    spec: Spec = x.spec
    shapes = spec.shapes or (None,)
    return Expected(
        spec.dtype,
        shapes[:1] if spec.replicated else shapes,
        None if is_abstract else spec.replicated,
    )


def _fixed_size(program: Program, is_abstract: bool) -> int | None:
    """Whatever was per-device while tracing has fixed the number of devices."""
    sizes = [
        x.spec.group.size for x in program.inputs if isinstance(x, Value) and not x.spec.replicated
    ]
    for node in all_nodes(program.nodes):
        constants = [x for x in node.inputs if type(x) is Value and not x.spec.replicated]
        if (
            constants
            or find(node.attrs, PerDevice)
            or (node.op.role == COLLECTIVE and not is_abstract)
        ):
            sizes.append(node.device._group.size)
    return max(sizes, default=None)


def _from_specs(function: Function, call: Call, trace: AbstractTrace) -> Concrete:
    try:
        return function._trace(call, trace)
    except TypeError as error:
        if "None" not in str(error):
            raise
        raise TraceError(
            f"{function._name} needs a length that its TensorSpec leaves unknown ({error}). Give "
            "that length, or use pdev.local_shape(t), or -1 in a reshape."
        ) from error


def graph_of(function: Function, args: Any, kwargs: Any) -> Graph:
    trace, specs = AbstractTrace(function._name), []

    def placed(x: Any) -> Any:
        if not isinstance(x, TensorSpec):
            return x
        specs.append(x)
        outline: Any = x.shape, x.dtype
        return wrap(trace.new_value(HOST, abstract_spec(HOST._group, True, outline)))

    with recorded_by((), None):
        args, kwargs = map_result(placed, (args, kwargs))
        call = Call(args, kwargs, function._outer.read())
        concrete = _from_specs(function, call, trace) if specs else function._find(call, False)[0]
    if concrete.rebinds:
        raise TraceError(
            f"{function._name} rebinds a global or closure name, or an item of an argument, which "
            "a graph cannot do. Return the new value, or assign it to a pdev.Variable."
        )
    slots = map(Slot, range(len(call.inputs)))
    arguments = with_inputs((args, kwargs), slots)
    count = len(call.inputs) - len(list(slots))
    contents = Contents(
        name=function._name,
        program=concrete.program,
        arguments=arguments,
        expected=[_expected(x, bool(specs)) for x in concrete.program.inputs[:count]],
        bound=[*call.inputs[count:], *concrete.captured],
        written=concrete.written,
        template=concrete.template,
        size=_fixed_size(concrete.program, bool(specs)),
        is_placed=not specs,
    )
    return Graph(contents, [TensorSpec(shape_of(s), s.dtype) for s in concrete.result_specs])
