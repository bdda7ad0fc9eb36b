"""Draws. Each takes a generator's state and the parameters, and gives a new state and a sample."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from pdev_core.base.arrays import Array, Shape
from pdev_core.eager.placement import apply
from pdev_core.eager.shapes import static_shape
from pdev_core.model import forms
from pdev_core.model.gradients import Joint
from pdev_core.model.op import Op, define
from pdev_core.model.rules import Outline
from pdev_core.ops.random import streams

Sampler = Callable[..., Any]  # takes a NumPy generator, the parameters and the attributes

DRAWS: dict[str, Op] = {}
SPLIT_DRAWS: dict[str, Op] = {}
# How much of the stream these use up does not depend on their parameters' values.
STEADY = {
    "categorical", "exponential", "gumbel", "laplace", "logistic", "lognormal",
    "multivariate_normal", "normal", "permuted", "rayleigh", "uniform",
}  # fmt: skip


def _draw(sampler: Sampler, state: Array, *parameters: Any, **attrs: Any) -> tuple[Array, Any]:
    generator = streams.borrowed(state)
    sample = sampler(generator, *parameters, **attrs)
    return streams.advanced(state, generator), sample


def _numpys(name: str, generator: Any, /, *parameters: Any, **attrs: Any) -> Any:
    # For a single draw, NumPy returns a Python number whatever the dtype.
    return np.asarray(getattr(generator, name)(*parameters, **attrs), attrs.get("dtype"))


def _declare(
    name: str, outline: Callable[..., Outline], sampler: Sampler | None = None, **properties: Any
) -> None:
    """`outline` is the sample's shape rule. With no `sampler`, it is NumPy's method."""
    DRAWS[name] = define(
        f"random.{name}",
        partial(_draw, sampler or partial(_numpys, name)),
        forms.OPAQUE,
        lambda state, *given, **attrs: [(state.shape, state.dtype), outline(*given, **attrs)],
        results=lambda inputs: 2,
        **properties,
    )


def _batch(size: Shape | None, *shapes: Shape) -> Shape:
    """The shape of the draws that parameters of these shapes give."""
    joint = np.broadcast_shapes(*shapes, size or ())
    if size is not None and joint != size:
        raise ValueError(f"parameters of shapes {shapes} do not broadcast to the size {size}")
    return joint


def _elementwise(usual: type, name: str, /, *parameters: Any, size: Any, **attrs: Any) -> Outline:
    if "dtype" in attrs:  # an empty draw raises for a dtype that the method lacks
        ones = [None if parameter is None else 1 for parameter in parameters]
        _numpys(name, np.random.default_rng(0), *ones, size=0, **attrs)
    return _batch(size, *map(np.shape, parameters)), np.dtype(attrs.get("dtype", usual))


def _normal_gradient(
    gs: Sequence[Any], _results: Any, inputs: Any, wanted: Sequence[bool], *, size: Any
) -> list[Any]:
    """The sample is `loc + scale * noise`, and the old state gives that noise again."""
    g, state = gs[1], inputs[0]
    if not wanted[2]:
        return [None, g, None]
    return [None, g, g * apply(DRAWS["standard_normal"], state, size=static_shape(g))[1]]


def _uniform_gradient(
    gs: Sequence[Any], _results: Any, inputs: Any, wanted: Sequence[bool], *, size: Any
) -> list[Any]:
    g, state = gs[1], inputs[0]
    toward_high = g * apply(DRAWS["random"], state, size=static_shape(g))[1]
    return [None, g - toward_high, toward_high]


_GRADIENTS = {"normal": Joint(_normal_gradient), "uniform": Joint(_uniform_gradient)}
_ELEMENTWISE = {
    np.float64: """beta chisquare exponential f gamma gumbel laplace logistic lognormal
        noncentral_chisquare noncentral_f normal pareto power random rayleigh standard_cauchy
        standard_exponential standard_gamma standard_normal standard_t triangular uniform vonmises
        wald weibull""",
    np.int64: "binomial geometric hypergeometric integers logseries negative_binomial poisson zipf",
}
for _dtype, _names in _ELEMENTWISE.items():
    for _name in _names.split():
        _declare(_name, partial(_elementwise, _dtype, _name), gradient=_GRADIENTS.get(_name))
ELEMENTWISE_DRAWS = frozenset(DRAWS.values())


# Draws of vectors


def _vectors(dtype: type, first: Any, /, *rest: Any, size: Any, **attrs: Any) -> Outline:
    if np.ndim(first) != 1:
        raise ValueError(f"the first parameter must be 1-dimensional, not {np.shape(first)}")
    return (*_batch(size), len(first)), np.dtype(dtype)


def _multinomial_outline(n: Any, pvals: Any, *, size: Any) -> Outline:
    if not np.ndim(pvals):
        raise ValueError("pvals must have at least 1 dimension")
    return (*_batch(size, np.shape(n), pvals.shape[:-1]), pvals.shape[-1]), np.dtype(np.int64)


_declare("dirichlet", partial(_vectors, np.float64))
_declare("multivariate_normal", partial(_vectors, np.float64))
_declare("multivariate_hypergeometric", partial(_vectors, np.int64))
_declare("multinomial", _multinomial_outline)


# Draws of positions


def _positions(*parameters: Any, size: Any, **attrs: Any) -> Outline:
    return _batch(size), np.dtype(np.int64)


def _choice(generator: Any, population: Any, p: Any, **attrs: Any) -> Any:
    return generator.choice(population, p=p, **attrs)


def _permutation(generator: Any, *, size: Shape) -> Any:
    return generator.permutation(size[0])


def _bytes(generator: Any, *, size: Shape) -> Array:
    return np.frombuffer(generator.bytes(size[0]), np.uint8).copy()


def _categorical_outline(logits: Any, *, size: Any) -> Outline:
    if not np.ndim(logits) or not logits.shape[-1]:
        raise ValueError(f"logits need a last axis of classes, and have shape {np.shape(logits)}")
    if logits.dtype.kind not in "iuf":
        raise TypeError(f"logits must be real numbers, not {logits.dtype}")
    return (*logits.shape[:-1], *_batch(size)), np.dtype(np.int64)


def _categorical(generator: Any, logits: Array, *, size: Any) -> Array:
    shape, _ = _categorical_outline(logits, size=size)
    classes = logits.shape[-1]
    rows = logits.reshape(-1, classes).astype(np.float64)
    peaks = rows.max(1, keepdims=True)
    if not np.isfinite(peaks).all():
        row = np.flatnonzero(~np.isfinite(peaks))[0]
        raise ValueError(
            f"row {row} of the logits gives no probabilities, since its largest is "
            f"{peaks[row, 0]}. Each row needs a finite logit, and no NaN or +inf."
        )
    rows -= peaks
    with np.errstate(under="ignore"):
        cumulative = np.cumsum(np.exp(rows, out=rows), 1, out=rows)
    targets = generator.random((len(rows), math.prod(size or ()))) * cumulative[:, -1:]
    # A binary search in all rows at once, for how many of the sums are at most the target.
    found = np.zeros(targets.shape, np.int64)
    for bit in reversed(range((classes - 1).bit_length())):
        last = np.minimum(found + ((1 << bit) - 1), classes - 1)
        found += (np.take_along_axis(cumulative, last, 1) <= targets) << bit
    return found.reshape(shape)


_declare("choice", _positions, _choice)
_declare("permutation", _positions, _permutation)
_declare("permuted", lambda x, axis: (np.shape(x), x.dtype))
_declare("bytes", lambda size: (_batch(size), np.dtype(np.uint8)), _bytes)
_declare("categorical", _categorical_outline, _categorical)


# Shards of one global array. `rows` is a device's range along `axis`.


def _split_outline(
    name: str, state: Array, /, *parameters: Any, axis: int, rows: Shape, **attrs: Any
) -> Outline:
    size, dtype = _elementwise(np.float64, name, *parameters, **attrs)
    return (*size[:axis], rows[1] - rows[0], *size[axis + 1 :]), dtype


def _filling_method(name: str, parameters: tuple[Any, ...]) -> str | None:
    """A method that gives the same numbers, and is quicker since it takes `out`."""
    if not parameters:
        return name
    is_standard = not any(map(np.ndim, parameters)) and parameters == (0, 1)
    return {"normal": "standard_normal", "uniform": "random"}.get(name) if is_standard else None


def _split_draw(
    name: str, state: Array, /, *parameters: Any, size: Shape, axis: int, rows: Shape, **attrs: Any
) -> Array:
    """Elements are numbered with `axis` first, so that each device has one range of them."""
    _batch(size, *map(np.shape, parameters))
    row = size[:axis] + size[axis + 1 :]
    start, stop = (bound * math.prod(row) for bound in rows)
    spread = [
        np.moveaxis(np.broadcast_to(x, size), axis, 0).flat if np.ndim(x) else x for x in parameters
    ]
    part = np.empty(stop - start, attrs.get("dtype", np.float64))
    fill = _filling_method(name, parameters)
    for first, generator in streams.split_blocks(state, start, stop):
        last, skipped = min(first + streams.BLOCK, stop), max(start - first, 0)
        out = part[first + skipped - start : last - start]
        if fill is not None and not skipped:
            getattr(generator, fill)(out=out, dtype=out.dtype)
        else:
            given = [x[first:last] if isinstance(x, np.flatiter) else x for x in spread]
            out[:] = _numpys(name, generator, *given, size=last - first, **attrs)[skipped:]
    return np.ascontiguousarray(np.moveaxis(part.reshape(rows[1] - rows[0], *row), 0, axis))


def _count_split_draw(state: Array) -> Array:
    counted = state.copy()
    counted[streams.SPLIT_DRAWS] += 1
    return counted


for _name in ("integers", "normal", "random", "standard_normal", "uniform"):
    SPLIT_DRAWS[_name] = define(
        f"random.split_{_name}",
        partial(_split_draw, _name),
        forms.OPAQUE,
        partial(_split_outline, _name),
    )
COUNT_SPLIT_DRAW = define(
    "random.count_split_draw", _count_split_draw, forms.OPAQUE, lambda x: (x.shape, x.dtype)
)
