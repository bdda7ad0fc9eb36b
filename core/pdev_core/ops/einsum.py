"""`numpy.einsum`, whose gradient for each operand is another."""

from __future__ import annotations

import functools
import math
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from pdev_core.base.arrays import Array
from pdev_core.eager.placement import apply
from pdev_core.model import forms
from pdev_core.model.attributes import per_rank
from pdev_core.model.forms import Kind
from pdev_core.model.gradients import Joint
from pdev_core.model.op import Op, Operands, define
from pdev_core.ops.arranging import sent_back
from pdev_core.ops.fitting import FIT

LETTERS = string.ascii_uppercase + string.ascii_lowercase  # in the order of NumPy's numbers
_WORTH_BLAS = 1 << 20  # The product of the operands' sizes.


def _einsum(*operands: Any, subscripts: str, **attrs: Any) -> Any:
    if _is_matrix_product(operands, subscripts, attrs):
        (left, right), output = spelled_out(subscripts, operands)
        return by_matmul(operands[0], operands[1], left, right, output)
    return np.einsum(subscripts, *operands, **attrs)


def _is_matrix_product(operands: Operands, subscripts: str, attrs: dict[str, Any]) -> bool:
    """Whether it is a stack of them, large enough for BLAS to gain on NumPy's own loops."""
    if len(operands) != 2 or attrs.keys() - {"optimize"}:
        return False
    if not all(type(x) is np.ndarray and x.dtype.char in "fdFD" for x in operands):
        return False
    if operands[0].size * operands[1].size < _WORTH_BLAS:
        return False
    (left, right), output = spelled_out(subscripts, operands)
    a, b = (dict(zip(term, x.shape)) for term, x in zip((left, right), operands))
    is_plain = len(a) == len(left) and len(b) == len(right) and a.keys() ^ b.keys() <= {*output}
    free = [n for label, n in (a | b).items() if label in a.keys() ^ b.keys()]
    is_summed = bool(a.keys() & b.keys() - {*output})
    return is_plain and is_summed and a | b == b | a and math.prod(free) >= 16


def by_matmul(a: Array, b: Array, left: str, right: str, output: str) -> Array:
    """`einsum`, if no term repeats a label, and the output has all that the two do not share."""
    batch = [label for label in output if label in left and label in right]
    summed = [label for label in left if label not in output]
    rows, columns = ([x for x in output if x not in other] for other in (right, left))
    lengths = dict(zip(left + right, a.shape + b.shape))

    def stacked(x: Array, term: str, *groups: list[str]) -> Array:
        moved = x.transpose([term.index(label) for group in (batch, *groups) for label in group])
        merged = [math.prod(lengths[label] for label in group) for group in groups]
        return moved.reshape(*moved.shape[: len(batch)], *merged)

    with np.errstate(all="ignore"):  # NumPy's einsum reports none.
        product = stacked(a, left, rows, summed) @ stacked(b, right, summed, columns)
    labels = batch + rows + columns
    shaped: Array = product.reshape([lengths[label] for label in labels])
    return shaped.transpose([labels.index(label) for label in output])


def _explicit(*ranks: int, subscripts: str, **_: Any) -> str:
    """The subscripts with the result's labels, and with letters in place of ellipses."""
    left, arrow, output = subscripts.replace(" ", "").partition("->")
    if not arrow:
        output = "..." + "".join(letter for letter in LETTERS if left.count(letter) == 1)
    terms = left.split(",")
    batch = max(rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks))
    *terms, output = forms.spelled_out(
        [*terms, output], (*ranks, batch + len(output.replace("...", "")))
    )
    return f"{','.join(terms)}->{output}"


def spelled_out(subscripts: str, operands: Operands) -> tuple[list[str], str]:
    """Each operand's labels, and the result's."""
    left, output = _explicit(*map(np.ndim, operands), subscripts=subscripts).split("->")
    return left.split(","), output


def _einsum_flops(*operands: Any, subscripts: str, **attrs: Any) -> float:
    if attrs.get("optimize") and len(operands) > 2:
        return float(max(map(np.size, operands)) ** 1.5)
    terms = spelled_out(subscripts, operands)[0]
    lengths = {
        c: n for term, x in zip(terms, operands) for c, n in zip(term, np.shape(x)) if n != 1
    }
    return float(len(operands) * math.prod(lengths.values()))


def _einsum_back(
    gs: Sequence[Any],
    _results: Any,
    inputs: Any,
    wanted: Sequence[bool],
    *,
    subscripts: str,
    **attrs: Any,
) -> list[Any]:
    terms, output = spelled_out(subscripts, inputs)

    def gradient(i: int) -> Any:
        x, term, others = inputs[i], terms[i], [output, *terms[:i], *terms[i + 1 :]]
        labels = "".join(dict.fromkeys(term))
        shared = [label for label in labels if label in "".join(others)]
        g = apply(
            EINSUM,
            *gs,
            *inputs[:i],
            *inputs[i + 1 :],
            subscripts=f"{','.join(others)}->{''.join(shared)}",
            optimize=bool(attrs.get("optimize")),
        )
        if len(shared) < len(labels):
            g = g[tuple(slice(None) if label in shared else None for label in labels)]
        if labels == term:
            return g
        shape = per_rank(tuple(one[term.index(label)] for label in labels) for one in x.shapes)
        diagonal = apply(FIT, g, shape=shape, dtype=g.dtype)
        return sent_back(diagonal, x, lambda numbers: np.einsum(f"{term}->{labels}", numbers))

    return [gradient(i) if want else None for i, want in enumerate(wanted)]


_declare = functools.partial(
    define,
    kernel=_einsum,
    form=forms.subscripts(_explicit, Kind.CONTRACTION),
    gradient=Joint(_einsum_back),
    flops=_einsum_flops,
    c_order="unsure",
)
EINSUM: Op = _declare("einsum")
EINSUM_OF_ONE = _declare("einsum_of_one", shares="maybe")
