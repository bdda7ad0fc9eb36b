"""`Graph`: a traced function that can be read, called and saved."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from pdev_core.base.arguments import integer
from pdev_core.base.arrays import check_dtype
from pdev_core.base.errors import TraceError
from pdev_core.base.sites import warn
from pdev_core.base.trees import Slot, containers, find
from pdev_core.compiler.memory import peak_bytes
from pdev_core.eager.recording import recorded_by
from pdev_core.eager.tensor import Tensor, wrap
from pdev_core.model.attributes import PerDevice
from pdev_core.model.devices import HOST
from pdev_core.model.op import COLLECTIVE, Attrs
from pdev_core.model.program import Program, all_nodes
from pdev_core.model.values import Value
from pdev_core.tracing.calls.cache import Call, TraceCache
from pdev_core.tracing.calls.concrete import Concrete, tensor_like
from pdev_core.tracing.graphs.abstract import AbstractTrace, abstract_spec
from pdev_core.tracing.graphs.contents import Contents, Expected, callable_for
from pdev_core.tracing.graphs.listing import graph_html, listing
from pdev_core.tracing.python_state.signature import with_inputs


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


class Graph:
    """A traced function. `str` lists its ops, and a call takes arguments like those traced."""

    def __init__(self, contents: Contents, output_specs: list[TensorSpec]) -> None:
        self._contents, self.output_specs = contents, output_specs
        self._function = TraceCache(callable_for(contents))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the ops and the captured tensors' present values, for `pdev.load_function`."""
        from pdev_core.tracing.graphs.saving import save_graph  # fsspec is slow to import

        save_graph(self._contents, path)

    @functools.cached_property
    def peak_bytes(self) -> tuple[int, ...]:
        """For each device, about the most that a call holds, with its inputs and results."""
        contents = self._contents
        if not contents.is_placed:
            raise TraceError("a graph from specs has no devices yet: trace it with tensors")
        used = [node.device for node in contents.program.nodes]
        device = max(used, key=lambda x: (x is not HOST, x._group.size), default=HOST)
        return peak_bytes(contents.program, contents.written, device)

    def __repr__(self) -> str:
        contents = self._contents
        return listing(contents.name, contents.program, len(contents.expected), contents.written)

    def _repr_html_(self) -> str:
        return graph_html(self._contents.name, self._contents.program, str(self))


def _expected(x: Any, is_abstract: bool) -> Expected | None:
    if not isinstance(x, Value):
        return None
    spec = x.spec
    shapes, kind = spec.shapes or (None,), None if is_abstract else spec.replicated
    return Expected(spec.dtype, shapes[:1] if spec.replicated else shapes, kind)


def _fixed_size(program: Program, is_abstract: bool) -> int | None:
    """Whatever was per-device while tracing has fixed the number of devices."""
    sizes = [
        x.spec.group.size for x in program.inputs if isinstance(x, Value) and not x.spec.replicated
    ]
    for node in all_nodes(program.nodes):
        constants = [x for x in node.inputs if type(x) is Value and not x.spec.replicated]
        is_collective = node.op.role == COLLECTIVE and not is_abstract
        if constants or is_collective or find(node.attrs, PerDevice):
            sizes.append(node.device._group.size)
    return max(sizes, default=None)


def _traced(
    function: TraceCache, args: Any, kwargs: Attrs, is_abstract: bool
) -> tuple[Call, Concrete]:
    if not is_abstract:
        return function._find(Call(function, args, kwargs), False)[:2]
    try:
        return function._trace_until_settled(args, kwargs, lambda: AbstractTrace(function._name))
    except TypeError as error:
        if "None" not in str(error):
            raise
        raise TraceError(
            f"{function._name} needs a length that its TensorSpec leaves unknown ({error}). Give "
            "that length, or use pdev.local_shape(t), or -1 in a reshape."
        ) from error


def _placeholder(x: Any) -> Any:
    if not isinstance(x, TensorSpec):
        return x
    outline: Any = x.shape, x.dtype
    return wrap(AbstractTrace("a spec").new_value(HOST, abstract_spec(HOST._group, True, outline)))


def _unrelated(x: Any) -> Any:
    """A tensor like this one, that a function cannot reach by another way."""
    return tensor_like(x, x._value) if isinstance(x, Tensor) else x


def _count_inputs(call: Call) -> tuple[Any, int]:
    """The arguments with a slot for each input, and how many those are."""
    slots = map(Slot, range(len(call.inputs)))
    arguments = with_inputs((call.args, call.kwargs), slots)
    return arguments, len(call.inputs) - len(list(slots))


def _is_for_these_tensors(call: Call, concrete: Concrete) -> bool:
    """Whether the trace holds only for arguments that share memory as this call's do."""
    count = _count_inputs(call)[1]
    reached = {*map(id, call.inputs[count:]), *concrete.reached}
    given = [(i, x) for i, x in enumerate(call.inputs[:count]) if isinstance(x, Tensor)]
    is_repeated = len({id(x) for _, x in given}) < len(given)
    return is_repeated or any(i in concrete.aliased or id(x) in reached for i, x in given)


def graph_of(function: TraceCache, args: Any, kwargs: Attrs) -> Graph:
    is_abstract = any(isinstance(x, TensorSpec) for x in containers.leaves((args, kwargs)))
    with recorded_by((), None):
        args, kwargs = containers.map(_placeholder, (args, kwargs))
        call, concrete = _traced(function, args, kwargs, is_abstract)
        if _is_for_these_tensors(call, concrete):
            args, kwargs = containers.map(_unrelated, (args, kwargs))
            try:
                call, concrete = _traced(function, args, kwargs, is_abstract)
            except Exception as error:
                warn(
                    f"{function._name} fails for other tensors than these ({error!r}), so its "
                    "graph is right only for these. Let it capture them, and not take them."
                )
    if concrete.rebinds:
        raise TraceError(
            f"{function._name} rebinds a global or closure name, or an item of an argument, which "
            "a graph cannot do. Return the new value, or assign it to a pdev.Variable."
        )
    arguments, count = _count_inputs(call)
    contents = Contents(
        name=function._name,
        program=concrete.program,
        arguments=arguments,
        expected=[_expected(x, is_abstract) for x in concrete.program.inputs[:count]],
        bound=[*call.inputs[count:], *concrete.captured],
        written=concrete.written,
        differentiated=sorted(concrete.differentiated),
        template=concrete.template,
        size=_fixed_size(concrete.program, is_abstract),
        is_placed=not is_abstract,
        source=functools.partial(function._fn, *function._with_owner(())),
    )
    return Graph(contents, [TensorSpec(*outline) for outline in concrete.result_outlines])
