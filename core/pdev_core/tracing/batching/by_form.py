"""Batching an op by its form.

Each rule proposes a call on the whole batch. The op's own form then judges it: the batch must be an
axis whose indices the op treats apart, and the other axes must have the labels that they had.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pdev_core.eager.placement import apply
from pdev_core.eager.tensor import Tensor
from pdev_core.model.attributes import localize, per_rank
from pdev_core.model.forms import LABELS, WHOLE, Axes, Kind
from pdev_core.model.op import Attrs
from pdev_core.tracing.batching.calls import Call, Operand


def applied(call: Call, operands: Sequence[Any], attrs: Attrs) -> list[Tensor]:
    made = apply(call.op, *operands, **attrs)
    return list(made) if call.op.results else [made]


def _canonical(terms: Sequence[str]) -> list[list[int]]:
    order = [WHOLE, *"".join(terms)]
    return [[order.index(label) for label in term] for term in terms]


def _is_batch_of(axes: Axes, one: Axes, flags: Sequence[bool]) -> bool:
    label, terms, ones = axes.results[0][0], axes.inputs + axes.results, one.inputs + one.results
    flags = [*flags, *[True] * len(axes.results)]
    added = [term[: len(term) - len(own)] for term, own in zip(terms, ones)]
    rest = [term[len(front) :] for term, front in zip(terms, added)]
    leads = all(front[:1] == label * flag for front, flag in zip(added, flags))
    is_apart = label not in "".join(rest) and WHOLE not in "".join(added)
    return leads and is_apart and _canonical(rest) == _canonical(ones)


def _with_axes_moved(call: Call) -> Iterator[Attrs]:
    """An axis that is counted from the end stays where it is."""
    name, default = call.op.form.axis or ("axis", NotImplemented)
    axis, rank = call.attrs.get(name, default), call.operands[0].rank
    if axis is None and (rank == 1 or call.op.name != "roll"):  # That one would flatten.
        yield {**call.attrs, name: 1 if rank == 1 else tuple(range(1, rank + 1))}
    elif isinstance(axis, (int, np.integer)):
        yield {**call.attrs, name: axis + (axis >= 0)}
    elif isinstance(axis, (tuple, list)):
        yield {**call.attrs, name: tuple(one + (one >= 0) for one in axis)}
    yield call.attrs


def _with_leading_axis(call: Call, one: Axes) -> Iterator[Any]:
    """The op itself, perhaps with all operands batched, or with their ranks evened."""
    ranks, results = call.ranks
    # Other kernels may not broadcast their operands against each other.
    ways = (0, 1) if call.op.form.kind in (Kind.ELEMENTWISE, Kind.CONTRACTION) else (1, 0)
    for attrs, spreads, top in itertools.product(_with_axes_moved(call), ways, (0, max(ranks))):
        flags = [x.is_batched or bool(spreads and isinstance(x.x, Tensor)) for x in call.operands]
        given = tuple(1 + max(rank, top) if flag else rank for rank, flag in zip(ranks, flags))
        if _is_batch_of(call.op.form.axes(given, tuple(n + 1 for n in results), attrs), one, flags):
            yield functools.partial(_applied_evenly, call, attrs, flags, top)


def _applied_evenly(call: Call, attrs: Attrs, batched: Sequence[bool], rank: int) -> list[Tensor]:
    operands = [x.spread(call.batch) if flag else x for x, flag in zip(call.operands, batched)]
    return applied(call, [x.with_rank(rank) for x in operands], attrs)


def _flattened(call: Call) -> list[Tensor]:
    """With no axis, these ops work on an element's values as one row."""
    x, *others = call.operands
    rows = call.batch.reshaped(x.x, [(math.prod(shape),) for shape in x.shapes])
    (result,) = applied(call, [rows, *[other.x for other in others]], {**call.attrs, "axis": 1})
    return [call.batch.reshaped(result, call.shapes)]


def _merged(call: Call, one: Axes) -> list[Tensor]:
    """Where an element is a batch itself, as for a convolution, the two become one."""
    batch, label = call.batch, one.results[0][0]

    def merged(x: Operand) -> Any:
        if [shape[0] for shape in x.shapes] != [shape[0] for shape in call.shapes]:
            raise ValueError("it is broadcast along that axis")
        sized = [(localize(batch.size, i) * n, *rest) for i, (n, *rest) in enumerate(x.shapes)]
        return x.spread(batch).x.reshape(per_rank(sized))

    operands = [merged(x) if label in term else x.x for x, term in zip(call.operands, one.inputs)]
    results = applied(call, operands, call.attrs)
    return [batch.reshaped(x, spec.shapes or ()) for x, spec in zip(results, call.results)]


def _as_einsum(call: Call, one: Axes) -> list[Any]:
    label = next(x for x in LABELS if x not in "".join(one.inputs))
    terms = [label * x.is_batched + term for x, term in zip(call.operands, one.inputs)]
    return [np.einsum(f"{','.join(terms)}->{label}{one.results[0]}", *[x.x for x in call.operands])]


def proposals(call: Call) -> Iterator[Any]:
    """Functions that may give the batch's results, and else raise or give other shapes."""
    (x, *others), kind = call.operands, call.op.form.kind
    one = call.op.form.axes(*call.ranks, call.attrs)
    yield from _with_leading_axis(call, one)
    flattens = kind in (Kind.REDUCTION, Kind.SCAN) or call.op.name in ("roll", "repeat", "take")
    is_alone = x.is_batched and not any(
        y.is_batched or (y.rank and kind is Kind.REDUCTION) for y in others
    )
    _, default_axis = call.op.form.axis or ("axis", None)
    if flattens and is_alone and call.attrs.get("axis", default_axis) is None:
        yield lambda: _flattened(call)
    terms, made = "".join(one.inputs + one.results), one.results[0]
    if kind is Kind.VIEW and WHOLE not in terms and sorted(made) == sorted(one.inputs[0]):
        yield lambda: [np.transpose(x.x, (0, *[1 + one.inputs[0].index(c) for c in made]))]
    conjugates = call.op.name in ("vecdot", "vecmat") and x.x.dtype.kind == "c"
    if kind is Kind.CONTRACTION and WHOLE not in terms and not conjugates:
        yield lambda: _as_einsum(call, one)
    flags = [*[y.is_batched for y in call.operands], *[True] * len(one.results)]
    if made[:1] not in ("", WHOLE) and all(
        term.rfind(made[0]) in ((0,) if flag else (0, -1))
        for term, flag in zip(one.inputs + one.results, flags)
    ):
        yield lambda: _merged(call, one)
