"""Shapes for ops whose inputs have unknown lengths, as in a trace from specs.

The ordinary rules are tried on several *guesses* at those lengths, and what all agree on is kept.
"""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pdev_core.base.arrays import DType
from pdev_core.base.trees import find, substitute
from pdev_core.eager.steps import infer
from pdev_core.model.attributes import Dimension
from pdev_core.model.groups import Group
from pdev_core.model.op import COLLECTIVE, Attrs, Op, Operands
from pdev_core.model.values import Spec, Value, spec_of
from pdev_core.tracing.capture.trace import Trace
from pdev_core.tracing.shapes import trials

Outline = tuple[tuple[int | None, ...] | None, DType | None]

USUAL_LENGTH = 12
_LENGTHS = (1, USUAL_LENGTH, 60)
_LONG = 720_720  # for rules alone, which touch no data
_MOST_GUESSES = 64
_GROUPS = [Group(tuple(f"device {i}" for i in range(count))) for count in (2, 3)]


def shape_of(spec: Spec) -> Any:
    return None if spec.shapes is None else trials.merged(spec.shapes)


def guesses(shapes: Sequence[Any], extra: int, lengths: Sequence[int]) -> Iterator[Any]:
    """Shapes that fit these, each time with `extra` more lengths."""
    known = {n for shape in shapes for n in shape or () if n is not None}
    lengths, rng = sorted({*lengths, *known}), random.Random(0)
    for rank in range(4) if None in shapes else [0]:
        ranked = [(None,) * rank if shape is None else shape for shape in shapes]
        count = extra + sum(shape.count(None) for shape in ranked)
        choices: Any = itertools.product(lengths, repeat=count)
        if len(lengths) ** count > _MOST_GUESSES:
            choices = [[n] * count for n in lengths]
            choices += [rng.choices(lengths, k=count) for _ in range(_MOST_GUESSES)]
        for rest in map(iter, choices):
            yield [tuple(next(rest) if n is None else n for n in s) for s in ranked], rest


def _outcomes(
    trace: Trace, op: Op, group: Group, operands: Operands, shapes: Any, attrs: Attrs
) -> list[list[Outline]]:
    """The results' outlines for one guess: once by the rule, or else for each trial."""
    remaining = iter(shapes)

    def guessed(x: Value) -> Value:
        spec = spec_of(group, False, x.spec.dtype, (next(remaining),) * group.size)
        return trace.new_value(x.device, spec)

    operands = [guessed(x) if isinstance(x, Value) else x for x in operands]
    specs, _ = infer(op, group, operands, attrs)
    if specs[0].shapes is not None:
        return [[(shape_of(spec), spec.dtype) for spec in specs]]
    if op.role == COLLECTIVE or any(math.prod(shape) >= _LONG for shape in shapes):
        return []
    tried = trials.results(op, operands, attrs, 0)
    return [[(np.shape(x), np.asarray(x).dtype) for x in one] for one in tried]


def _with_lengths(attrs: Attrs, lengths: dict[tuple[int, int], int]) -> Any:
    return substitute(attrs, Dimension, lambda one: lengths[one.value.id, one.axis])


def outlines(trace: Trace, op: Op, group: Group, operands: Operands, attrs: Attrs) -> list[Outline]:
    """Each result's shape and dtype, with None for what the guesses do not agree on."""
    values = [x for x in operands if isinstance(x, Value)]
    unknown: list[Outline] = [(None, None)] * (op.results(len(operands)) if op.results else 1)
    if any(x.spec.dtype is None for x in values):
        return unknown
    lengths = (*_LENGTHS, _LONG) if op.rule else _LENGTHS
    dimensions = [(one.value.id, one.axis) for one in find(attrs, Dimension)]
    outcomes, problem = [], None
    for shapes, rest in guesses([shape_of(x.spec) for x in values], len(dimensions), lengths):
        given = _with_lengths(attrs, dict(zip(dimensions, rest)))
        for guessed_group in _GROUPS if op.role == COLLECTIVE else [group]:
            try:
                outcomes += _outcomes(trace, op, guessed_group, operands, shapes, given)
            except Exception as error:
                problem = problem or error
    if problem is not None and not outcomes:
        problem.add_note("No lengths that were tried for the unknown dimensions fit.")
        raise problem
    columns = [list(zip(*column)) for column in zip(*outcomes)]
    return [(trials.merged(shapes), dtypes[0]) for shapes, dtypes in columns] or unknown
