"""`numpy.einsum`, whose gradient for each operand is another."""

from __future__ import annotations

import functools
import math
import string
from typing import Any

import numpy as np

from pdev_core.autodiff.fitting import FIT
from pdev_core.eager.aliasing.views import derive
from pdev_core.eager.placement import apply
from pdev_core.model import rules
from pdev_core.model.gradients import Joint
from pdev_core.model.op import Op, define
from pdev_core.model.values import per_rank
from pdev_core.numpy_api.functions import implements
from pdev_core.numpy_api.outputs import deliver_as
from pdev_core.ops.arranging import sent_back
from pdev_core.ops.composing import operand

_LETTERS = string.ascii_uppercase + string.ascii_lowercase  # in the order of NumPy's numbers


def _einsum(*operands: Any, subscripts: str, **attrs: Any) -> Any:
    return np.einsum(subscripts, *operands, **attrs)


def _spelled_out(subscripts: str, operands: Any) -> tuple[list[str], str]:
    """Each operand's labels and the result's, with letters in place of ellipses."""
    left, arrow, output = subscripts.replace(" ", "").partition("->")
    if not arrow:
        output = "..." + "".join(letter for letter in _LETTERS if left.count(letter) == 1)
    terms, spare = left.split(","), "".join(c for c in _LETTERS if c not in subscripts)
    covered = [np.ndim(x) - len(term.replace("...", "")) for term, x in zip(terms, operands)]
    batch = spare[: max(covered)]
    terms = [term.replace("...", batch[len(batch) - n :]) for term, n in zip(terms, covered)]
    return terms, output.replace("...", batch)


def _einsum_flops(*operands: Any, subscripts: str, **attrs: Any) -> float:
    if attrs.get("optimize") and len(operands) > 2:
        return float(max(map(np.size, operands)) ** 1.5)
    terms = _spelled_out(subscripts, operands)[0]
    lengths = {
        c: n for term, x in zip(terms, operands) for c, n in zip(term, np.shape(x)) if n != 1
    }
    return float(len(operands) * math.prod(lengths.values()))


def _einsum_back(
    gs: Any, _results: Any, inputs: Any, wanted: Any, *, subscripts: str, **attrs: Any
) -> list[Any]:
    terms, output = _spelled_out(subscripts, inputs)

    def gradient(i: int) -> Any:
        x, term, others = inputs[i], terms[i], [output, *terms[:i], *terms[i + 1 :]]
        labels = "".join(dict.fromkeys(term))
        shared = [label for label in labels if label in "".join(others)]
        g = apply(
            _EINSUM,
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
    rule=rules.miniature(_einsum),
    gradient=Joint(_einsum_back),
    flops=_einsum_flops,
    c_order="unsure",
)
_EINSUM: Op = _declare("einsum")
_EINSUM_OF_ONE = _declare("einsum_of_one", shares="maybe")


def _as_term(sublist: Any) -> str:
    if not all(label is ... or 0 <= label < len(_LETTERS) for label in sublist):
        raise ValueError(f"subscript is not within the valid range [0, 52): {sublist}")
    return "".join("..." if label is ... else _LETTERS[label] for label in sublist)


@implements(np.einsum, takes_out=True)
def _einsum_call(*args: Any, out: Any = None, **attrs: Any) -> Any:
    if isinstance(args[0], str):
        subscripts, *operands = args
    else:
        operands, subscripts = list(args[:-1:2]), ",".join(map(_as_term, args[1::2]))
        subscripts += f"->{_as_term(args[-1])}" if len(args) % 2 else ""
    op = _EINSUM if len(operands) > 1 else _EINSUM_OF_ONE
    if out is None:
        return derive(op, *operands, subscripts=subscripts, **attrs)
    # NumPy promotes `out` with the operands, so that booleans are counted and int8 does not wrap.
    promoted = {"dtype": np.result_type(*[operand(x).dtype for x in (*operands, out)]), **attrs}
    result = derive(op, *operands, subscripts=subscripts, **promoted)
    return deliver_as(np.einsum, args, attrs, out, result)
