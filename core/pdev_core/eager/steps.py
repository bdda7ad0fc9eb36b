"""A step is an op that has been checked against its inputs' specs, and is ready to send."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from pdev_core.base.arrays import Shape, check_dtype, stand_in
from pdev_core.base.caches import remember
from pdev_core.base.shipping import ship
from pdev_core.base.trees import find
from pdev_core.eager.recording import need_data
from pdev_core.model.attributes import PerDevice, localize
from pdev_core.model.forms import Kind
from pdev_core.model.groups import Group
from pdev_core.model.names import is_plugin
from pdev_core.model.op import (
    COLLECTIVE,
    COMPUTE,
    FUSED_DTYPES,
    LARGE,
    WRITE,
    WRITES,
    Attrs,
    Op,
    Operands,
    quicker_kernel,
)
from pdev_core.model.values import Spec, Value, spec_of
from pdev_core.runtime import spans
from pdev_core.runtime.caller.pool import pool
from pdev_core.runtime.protocol import Code
from pdev_core.runtime.system import linux, machine

# Estimates that pace the queue. They err on the slow side, which only makes it shorter.
_SECONDS_PER_OP = 20e-6
_SECONDS_PER_ELEMENT = 2e-9
_SECONDS_PER_FLOP = 5e-11
_HUGE = 1 << 22
_MOST_UNSTORED = 8  # A result that may never be stored can be so many times the machine's memory.
_UNRULED_FACTOR = 10  # for ops of which nothing is known


Inferred = tuple[list[Spec], float]  # The specs of an op's results, and its cost in seconds.


class Step:
    __slots__ = ("code", "is_halved", "seconds", "spec", "specs")

    code: bytes
    is_halved: bool  # Whether the op's two halves are sent in its place.
    seconds: float
    specs: list[Spec]
    spec: Spec | None  # The usual op has this one result, and is no write.


def _shape_on(value: Value, rank: int) -> Shape | None:
    return None if value.spec.shapes is None else value.spec.shapes[rank]


def _stand_in(x: Any, rank: int) -> Any:
    if not isinstance(x, Value):  # a step serves every scalar of a type, so hide its value
        return None if x is None else type(x)(1)
    shape = _shape_on(x, rank)
    return None if shape is None else stand_in(shape, x.spec.dtype)


def _infer_locally(
    op: Op, group: Group, operands: Operands, attrs: Attrs, varies: bool
) -> tuple[list[Any] | None, float]:
    """Each result's shapes and dtype, and the most work for a device, by the op's rule."""
    assert op.rule is not None
    by_case: dict[Any, Any] = {}
    per_rank, flops = [], 0.0
    for rank in range(group.size):
        shapes = [_shape_on(x, rank) for x in operands if isinstance(x, Value)]
        case = rank if varies else tuple(shapes)
        if case not in by_case:
            arguments, local = [_stand_in(x, rank) for x in operands], localize(attrs, rank)
            try:
                with np.errstate(all="ignore"):
                    by_case[case] = op.rule(*arguments, **local)
            except Exception as error:
                error.add_note(f"In {op.name} on {group.names[rank]}, with shapes {shapes}")
                raise
            flops = max(flops, op.flops(*arguments, **local) if op.flops else 0)
        per_rank.append(by_case[case] if op.results else [by_case[case]])
    if any(outline is None for outline in by_case.values()):
        return None, flops
    outlines = [
        (tuple(tuple(map(int, shape)) for shape, _ in results), results[0][1])
        for results in zip(*per_rank)
    ]
    return outlines, flops


def _data_decides_dtype(op: Op, shapes: Any, dtype: Any) -> bool:
    """NumPy's string scalars shrink to fit, and parsed dates take their unit from the text."""
    dtype = np.dtype(dtype)
    if dtype.kind in "SUT":
        return op.scalar and op.shares == "never" and () in shapes
    return dtype.kind == "M" and np.datetime_data(dtype)[0] == "generic"


def infer(op: Op, group: Group, operands: Operands, attrs: Attrs) -> Inferred:
    """Raises what the inputs show to be wrong."""
    inputs = [x.spec for x in operands if isinstance(x, Value)]
    varies = bool(find(attrs, PerDevice))
    replicated = op.replicated
    if replicated is None:
        replicated = not varies and all(spec.replicated for spec in inputs)
    outlines, flops = None, 0.0
    are_known = all(spec.shapes is not None for spec in inputs)
    if op.rule is not None and (are_known or not op.rule_reads_inputs):
        if op.role == COLLECTIVE:
            outlines = op.rule(*inputs, **attrs)
        else:
            outlines, flops = _infer_locally(op, group, operands, attrs, varies)
    elements = sum(spec.size for spec in inputs)
    if op.role in WRITES:
        target = inputs[0]
        specs = [spec_of(group, replicated, target.dtype, target.shapes, False, target.size)]
    elif outlines is None or any(_data_decides_dtype(op, *outline) for outline in outlines):
        guess = 1 << max([spec.size for spec in inputs], default=0).bit_length() >> 1
        unknown = spec_of(group, replicated, scalar=op.scalar, size=guess)
        specs = [unknown] * (op.results(len(operands)) if op.results else 1)
        elements *= _UNRULED_FACTOR
    else:
        specs = []
        for shapes, dtype in outlines:
            dtype = np.dtype(dtype)
            check_dtype(dtype)
            specs.append(spec_of(group, replicated, dtype, shapes, op.scalar))
            if op.shares == "never":
                nbytes = max(map(math.prod, shapes)) * dtype.itemsize
                memory = pool.memory_of(group) or linux.total_memory()
                is_elementwise = op.form.kind is Kind.ELEMENTWISE
                may_fuse = is_elementwise and _are_fusible(specs[-1:], group)
                if not may_fuse or nbytes > _MOST_UNSTORED * memory:
                    machine.check_allocation(nbytes, f"{op.name} of shape {max(shapes)}", memory)
        elements = 0 if op.shares == "always" else elements + sum(spec.size for spec in specs)
    return specs, _SECONDS_PER_OP + elements * _SECONDS_PER_ELEMENT + flops * _SECONDS_PER_FLOP


def fuses_on(group: Group) -> bool:
    is_on_cpus = bool(group.leaves) and not any(map(is_plugin, group.leaves))
    return is_on_cpus and os.environ.get("PDEV_COMPILE") != "0"


def _are_fusible(specs: Sequence[Spec], group: Group) -> bool:
    return fuses_on(group) and all(
        x.dtype is not None
        and x.dtype.char in FUSED_DTYPES
        and x.shapes
        and None not in x.shapes[0]
        for x in specs
    )


def fused_size(op: Op, group: Group, operands: Operands, result: Spec) -> int | None:
    """How many elements an op that may fuse works on: 0 for a view, and None for any other op."""
    by_form = op.is_fusible or op.form.kind in (Kind.ELEMENTWISE, Kind.REDUCTION, Kind.VIEW)
    is_one = op.role == COMPUTE and by_form and not op.results
    specs = [result, *[x.spec for x in operands if isinstance(x, Value)]]
    if not (is_one or (op.role == WRITE and op.store)) or not _are_fusible(specs, group):
        return None
    if op.role == WRITE and op.form.kind is not Kind.ELEMENTWISE:
        specs = specs[2:]  # It may write only a small part of its target.
    return 0 if op.shares != "never" else max([1, *(spec.size for spec in specs)])


def has_large_halves(op: Op, group: Group, operands: Operands) -> bool:
    specs = [x.spec for x in operands] if op.halves else []
    return any(x.size >= LARGE for x in specs) and _are_fusible(specs, group)


def _huge_operands(op: Op, operands: Operands, result: Spec, modes: Any) -> int | None:
    """How many operands are nearly as large as a huge result, or None if it cannot be put off.

    With none, the result is a broadcast that is best computed by what reads it. An op that may
    raise is never put off.
    """
    may_fail = op.kernel is np.power and result.dtype is not None and result.dtype.kind in "iu"
    if result.size < _HUGE or may_fail or any(mode == "raise" for _, mode in modes or ()):
        return None
    return sum(8 * x.spec.size > result.size for x in operands if isinstance(x, Value))


def make_step(op: Op, group: Group, operands: Operands, attrs: Attrs, key: tuple[Any, ...]) -> Step:
    """`key` is the op, its pickled attributes, the error modes, and each operand's spec or type."""
    pickled, modes = key[1:3]
    for x in operands:
        need_data(x)
    step = Step()
    step.specs, step.seconds = infer(op, group, operands, attrs)
    step.spec = None if op.results or op.role in WRITES else step.specs[0]
    activity = spans.COLLECTIVE if op.role == COLLECTIVE else spans.OP
    size = fused_size(op, group, operands, step.specs[0]) if step.specs else None
    # As a power of two, so that ops of other shapes share codes.
    rough = size and 1 << size.bit_length() - 1
    huge = (
        _huge_operands(op, operands, step.spec, modes) if step.spec and size is not None else None
    )
    quicker = step.spec and quicker_kernel(op, attrs, step.spec)
    kernel = ship(quicker) if quicker else op.shipped
    reach = op.reach(attrs) if op.role == COLLECTIVE else 0
    code = Code(op.name, op.role, kernel, pickled, modes, activity, True, rough, huge, reach)
    step.code = code.encode()
    step.is_halved = has_large_halves(op, group, operands)
    pool.open(group)
    if op.prepare is not None:
        op.prepare(group)
    remember(group.steps, key, step, len(step.code))
    return step
