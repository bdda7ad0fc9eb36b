"""An op's *form*: what sort of work it does, and on which axes.

Axes are labelled as in `einsum`. If a result has a label, the op treats each index along that axis
by itself, so inputs may be cut there, and those of length 1 are broadcast. If only inputs have it,
the op reduces over it. The label `_` marks an axis that the op needs, or makes, whole.
"""

from __future__ import annotations

import enum
import functools
import string
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.stride_tricks import as_strided

from pdev_core.base.trees import find

WHOLE = "_"
LABELS = string.ascii_letters + "".join(map(chr, range(0x3B1, 0x3CA)))  # NumPy allows 64 axes.

Ranks = tuple[int, ...]  # The number of axes of each input, or of each result.


class Kind(enum.Enum):
    ELEMENTWISE = "elementwise"
    REDUCTION = "reduction"
    SCAN = "scan"
    VIEW = "view"
    CONTRACTION = "contraction"
    ALONG_AXIS = "along an axis"
    OPAQUE = "opaque"


class Axes(NamedTuple):
    """The labels of one call's inputs and results, with one character for each axis."""

    inputs: tuple[str, ...]
    results: tuple[str, ...]

    @property
    def along(self) -> tuple[int, ...]:
        """The axes of the first input that the op reduces or needs whole, in order from 0."""
        kept = set("".join(self.results)) - {WHOLE}
        return tuple(axis for axis, label in enumerate(self.inputs[0]) if label not in kept)


class Form(NamedTuple):
    kind: Kind
    label: Callable[[Ranks, Ranks, dict[str, Any]], Axes]
    axis: tuple[str, Any] | None = None  # The attribute that names its axes, and its default.

    def axes(self, inputs: Ranks, results: Ranks, attrs: dict[str, Any]) -> Axes:
        """The labels of a valid call. It is opaque if an attribute is an array, which may span any
        axis, or is something that only NumPy's leniency lets through, such as `axis=1.0`."""
        has_floats = any(type(x) in (list, tuple) and find(x, float) for x in attrs.values())
        if not (has_floats or any(x.ndim for x in find(attrs, np.ndarray))):
            with suppress(TypeError, ValueError, IndexError):
                return self.label(inputs, results, attrs)
        return _opaque(inputs, results, attrs)


def normal_axes(axis: Any, rank: int) -> tuple[int, ...]:
    """An `axis` argument as numbers from 0. None stands for all of them."""
    return tuple(range(rank)) if axis is None or not rank else normalize_axis_tuple(axis, rank)


def _aligned(labels: str, ranks: Ranks) -> tuple[str, ...]:
    """The last labels, as broadcasting pairs them up."""
    return tuple(labels.rjust(rank, WHOLE)[max(len(labels), rank) - rank :] for rank in ranks)


def _without(labels: str, axes: Iterable[int], instead: str) -> str:
    return "".join(instead if axis in axes else label for axis, label in enumerate(labels))


def _opaque(inputs: Ranks, results: Ranks, attrs: dict[str, Any]) -> Axes:
    return Axes(tuple(WHOLE * rank for rank in inputs), tuple(WHOLE * rank for rank in results))


@functools.lru_cache(1024)
def _broadcast(inputs: Ranks, results: Ranks) -> Axes:
    labels = LABELS[: max(inputs + results)]
    return Axes(_aligned(labels, inputs), _aligned(labels, results))


def _elementwise(inputs: Ranks, results: Ranks, attrs: dict[str, Any]) -> Axes:
    return _broadcast(inputs, results)


def _permutation(move: Any, inputs: Ranks, results: Ranks, attrs: dict[str, Any]) -> Axes:
    """The strides of a tiny array show where NumPy puts each axis."""
    probe = as_strided(np.zeros(1, bool), (1,) * inputs[0], range(1, inputs[0] + 1))
    moved = "".join(LABELS[stride - 1] for stride in move(probe, **attrs).strides)
    return Axes((LABELS[: inputs[0]],), (moved,))


OPAQUE = Form(Kind.OPAQUE, _opaque)
ELEMENTWISE = Form(Kind.ELEMENTWISE, _elementwise)
SAME_AXES = Form(Kind.VIEW, _elementwise)  # A view such as `real`.
RESHAPING = Form(Kind.VIEW, _opaque)  # A view whose axes depend on lengths.


def moving_axes(kernel: Callable[..., Any]) -> Form:
    return Form(Kind.VIEW, functools.partial(_permutation, kernel))


def along(default: Any = None, kind: Kind = Kind.ALONG_AXIS, name: str = "axis") -> Form:
    """The op works along the axes that the attribute `name` gives, or else `default`.
    With an empty name they are fixed.

    Other inputs are broadcast against the first. A result keeps those axes, or lacks them all.
    """
    return Form(
        kind,
        functools.partial(_along, default, name, kind is Kind.REDUCTION),
        (name, default) if name else None,
    )


def _along(
    default: Any, name: str, reduces: bool, inputs: Ranks, results: Ranks, attrs: dict[str, Any]
) -> Axes:
    labels = LABELS[: inputs[0]]
    axes = normal_axes(attrs.get(name, default), len(labels))
    kept, dropped = _without(labels, axes, WHOLE), _without(labels, axes, "")
    made = [{len(dropped): dropped, len(kept): kept}.get(rank, WHOLE * rank) for rank in results]
    return Axes(_aligned(labels if reduces else kept, inputs), tuple(made))


REDUCTION = along(kind=Kind.REDUCTION)
SCAN = along(kind=Kind.SCAN)


def with_new_axes(kind: Kind, default: Any = None) -> Form:
    """The result has its inputs' axes, and new ones where the attribute `axis` says."""
    return Form(kind, functools.partial(_with_new_axes, default), ("axis", default))


def _with_new_axes(default: Any, inputs: Ranks, results: Ranks, attrs: dict[str, Any]) -> Axes:
    new, old = normal_axes(attrs.get("axis", default), results[0]), iter(LABELS)
    made = "".join(WHOLE if axis in new else next(old) for axis in range(results[0]))
    return Axes(tuple(LABELS[:rank] for rank in inputs), (made,))


def spelled_out(terms: Sequence[str], ranks: Ranks) -> list[str]:
    """`einsum`'s terms for arrays of these ranks, with labels in place of their ellipses."""
    spare = "".join(label for label in LABELS if label not in "".join(terms))
    covered = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks)]
    batch = spare[: max(covered)]
    return [term.replace("...", batch[len(batch) - n :]) for term, n in zip(terms, covered)]


def subscripts(text: str | Callable[..., str], kind: Kind = Kind.ALONG_AXIS) -> Form:
    """Labels as `einsum` writes them, or a function of the inputs' ranks and the attributes that
    gives those. A call whose ranks do not fit them is opaque."""
    return Form(kind, functools.partial(_subscripts, text))


def _subscripts(text: Any, inputs: Ranks, results: Ranks, attrs: dict[str, Any]) -> Axes:
    written = text if isinstance(text, str) else text(*inputs, **attrs)
    terms = spelled_out(written.replace("->", ",").split(","), inputs + results)
    if tuple(map(len, terms)) != inputs + results:
        return _opaque(inputs, results, attrs)
    return Axes(tuple(terms[: len(inputs)]), tuple(terms[len(inputs) :]))
