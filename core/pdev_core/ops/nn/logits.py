"""Softmax and its relatives, and class labels."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from pdev_core.base.arguments import integer
from pdev_core.base.arrays import Array, DType
from pdev_core.eager.placement import apply
from pdev_core.model import forms
from pdev_core.model.forms import Kind
from pdev_core.model.op import Op, define
from pdev_core.model.rules import Outline, reduced_shape
from pdev_core.ops.nn.calling import as_axis, axes_of, call, float_dtype, working

# NumPy reduces along a short contiguous axis one row at a time, and along any other with SIMD.
_FEW_CLASSES = 48


def _shifted(x: Any, axis: Any) -> tuple[Array, Any]:
    """A copy of `x` less its largest along `axis`, so that `exp` cannot overflow; and that."""
    x = np.asarray(x)
    is_short = x.ndim == 2 and axis in (1, -1) and x.shape[1] < min(_FEW_CLASSES, len(x))
    shifted = np.array(x, working(float_dtype(x)), order="F" if is_short else "K")
    peak = np.maximum.reduce(shifted, axis, keepdims=True, initial=-np.inf)
    if not np.isfinite(peak).all():  # inf - inf would be NaN
        finite = np.max(shifted, axis, keepdims=True, initial=-np.inf, where=np.isfinite(shifted))
        peak = np.where(np.isfinite(finite), finite, 0)
    shifted -= peak
    return shifted, peak


def _exp(shifted: Array, axis: Any, out: Array | None = None) -> tuple[Array, Any]:
    """The powers, and their sums."""
    with np.errstate(under="ignore"):
        powers = np.exp(shifted, out=out)
    return powers, np.add.reduce(powers, axis, keepdims=True)


def _along_rule(x: Any, *, axis: Any) -> Outline:
    axes_of(x, axis)
    return np.shape(x), float_dtype(x)


def _softmax(x: Any, *, axis: Any) -> Array:
    _, dtype = _along_rule(x, axis=axis)
    shifted, _ = _shifted(x, axis)
    powers, total = _exp(shifted, axis, shifted)
    powers /= total
    return np.asarray(powers, dtype, "C")


def _softmax_gradient(g: Any, r: Any, _x: Any, *, axis: Any) -> Any:
    return r * (g - np.sum(g * r, axis, keepdims=True))


_SOFTMAX = define("nn.softmax", _softmax, forms.along(), _along_rule, gradient=(_softmax_gradient,))


def softmax(x: Any, axis: Any = -1) -> Any:
    """`exp(x)`, scaled to sum to 1 along an axis, or a tuple of them."""
    return call(_SOFTMAX, x, axis=as_axis(axis))


def _log_softmax(x: Any, *, axis: Any) -> Array:
    _, dtype = _along_rule(x, axis=axis)
    shifted, _ = _shifted(x, axis)
    if shifted.size:
        shifted -= np.log(_exp(shifted, axis)[1])
    return np.asarray(shifted, dtype, "C")


_LOG_SOFTMAX = define(
    "nn.log_softmax",
    _log_softmax,
    forms.along(),
    _along_rule,
    gradient=(lambda g, r, _x, axis: g - np.exp(r) * np.sum(g, axis, keepdims=True),),
)


def log_softmax(x: Any, axis: Any = -1) -> Any:
    """`log(softmax(x))`, also where that would round to `log(0)`."""
    return call(_LOG_SOFTMAX, x, axis=as_axis(axis))


def _logsumexp_rule(x: Any, *, axis: Any, keepdims: bool) -> Outline:
    return reduced_shape(np.shape(x), axes_of(x, axis), keepdims), float_dtype(x)


def _logsumexp(x: Any, *, axis: Any, keepdims: bool) -> Array:
    shape, dtype = _logsumexp_rule(x, axis=axis, keepdims=keepdims)
    shifted, peak = _shifted(x, axis)
    with np.errstate(divide="ignore"):  # a sum of nothing
        return np.asarray(peak + np.log(_exp(shifted, axis, shifted)[1]), dtype).reshape(shape)


def _logsumexp_slope(x: Any, *, axis: Any) -> Array:
    """The softmax, but 0 where all is `-inf`: an impossible state must not make the rest NaN."""
    shifted, _ = _shifted(x, axis)
    powers, total = _exp(shifted, axis, shifted)
    powers /= total + (total == 0)
    return np.asarray(powers, float_dtype(x), "C")


def _logsumexp_gradient(g: Any, _r: Any, x: Any, *, axis: Any, keepdims: bool) -> Any:
    spread = g if keepdims or axis is None else np.expand_dims(g, axis)
    return spread * apply(_LOGSUMEXP_SLOPE, x, axis=axis)


_LOGSUMEXP_SLOPE = define(
    "nn.logsumexp_slope",
    _logsumexp_slope,
    forms.along(),
    _along_rule,
    gradient=(_softmax_gradient,),
)
_LOGSUMEXP = define(
    "nn.logsumexp",
    _logsumexp,
    forms.REDUCTION,
    _logsumexp_rule,
    gradient=(_logsumexp_gradient,),
    combiner=np.logaddexp,
)


def logsumexp(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """`log(sum(exp(x), axis))`, with no overflow."""
    return call(_LOGSUMEXP, x, axis=as_axis(axis), keepdims=bool(keepdims))


# Labels


def _check_label_dtype(labels: Any) -> None:
    dtype = np.asarray(labels).dtype
    if dtype.kind not in "biu":
        raise TypeError(
            f"labels must be integer class numbers, not {dtype}. Convert them with astype(int), or "
            "one-hot rows with argmax(-1)."
        )


def _flat_labels(labels: Any, classes: int) -> Array:
    labels = np.asarray(labels)
    flat: Array = labels.astype(np.intp, copy=False).ravel()
    wrong = flat.view(np.uintp) >= classes  # negative ones are huge
    if wrong.any():
        place = np.unravel_index(wrong.argmax(), labels.shape)
        raise ValueError(
            f"the label {labels[place]} at position {list(map(int, place))} is out of range: with "
            f"{classes} classes, labels run from 0 to {classes - 1}"
        )
    return flat


def _cross_entropy_rule(logits: Any, labels: Any) -> Outline:
    shape, given = np.shape(logits), np.shape(labels)
    if not shape or given != shape[:-1]:
        raise ValueError(
            f"logits of shape {shape} do not fit labels of shape {given}. The logits come first, "
            "and end in an axis of classes; the labels have their other axes."
        )
    _check_label_dtype(labels)
    return given, float_dtype(logits)


def _rows_and_places(logits: Array, labels: Any) -> tuple[Array, tuple[Array, Array]]:
    """The shifted logits as a matrix, and the index of the labels in it."""
    classes = logits.shape[-1]
    flat = _flat_labels(labels, classes)
    return _shifted(logits.reshape(len(flat), classes), 1)[0], (np.arange(len(flat)), flat)


def _cross_entropy(logits: Array, labels: Any) -> Array:
    shape, dtype = _cross_entropy_rule(logits, labels)
    rows, places = _rows_and_places(logits, labels)
    chosen = rows[places]
    with np.errstate(divide="ignore", invalid="ignore"):  # An ignored row may be all -inf.
        return np.asarray(np.log(_exp(rows, 1, rows)[1][:, 0]) - chosen, dtype).reshape(shape)


def _cross_entropy_back(g: Any, logits: Array, labels: Any) -> Array:
    """Each row's `g` times its softmax less its one-hot label."""
    rows, places = _rows_and_places(logits, labels)
    totals, g = _exp(rows, 1, rows)[1], np.reshape(g, (-1, 1))
    if not (totals.all() and np.isfinite(totals).all()):
        # Some row has no softmax. If it is ignored its gradient is 0, but 0 times NaN would not be.
        rows, totals = np.where(g == 0, 0, rows), np.where(g == 0, 1, totals)
    rows /= totals
    rows[places] -= 1
    rows *= g
    return np.asarray(rows, logits.dtype, "C").reshape(logits.shape)


_CROSS_ENTROPY_BACK: Op = define(
    "nn.cross_entropy_back",
    _cross_entropy_back,
    forms.subscripts("...,..._,...->..._"),
    lambda g, logits, labels: (logits.shape, logits.dtype),
    gradient=(
        lambda h, _r, _g, x, labels: np.sum(h * apply(_CROSS_ENTROPY_BACK, 1, x, labels), -1),
        lambda h, _r, g, x, _labels: _softmax_gradient(
            h * (g if np.isscalar(g) else g[..., None]), softmax_or_zeros(x), x, axis=-1
        ),
        None,
    ),
)
_CROSS_ENTROPY = define(
    "nn.sparse_softmax_cross_entropy",
    _cross_entropy,
    forms.subscripts("..._,...->..."),
    _cross_entropy_rule,
    gradient=(lambda g, _r, x, labels: apply(_CROSS_ENTROPY_BACK, g, x, labels), None),
)


def sparse_softmax_cross_entropy(logits: Any, labels: Any, *, ignore: int | None = None) -> Any:
    """Each row's `-log_softmax(logits)[label]`. The classes are the last axis of `logits`.

    A row whose label is `ignore` has a loss of 0, and no gradient.
    """
    if ignore is None:
        return call(_CROSS_ENTROPY, logits, labels)
    counts = np.not_equal(labels, integer("ignore", ignore))
    return np.where(counts, call(_CROSS_ENTROPY, logits, np.multiply(labels, counts)), 0)


def softmax_or_zeros(x: Any) -> Any:
    """Along the last axis. A row that is all `-inf` gives zeros."""
    return call(_LOGSUMEXP_SLOPE, x, axis=-1)


def _one_hot_rule(labels: Any, *, classes: int, dtype: DType, axis: int) -> Outline:
    _check_label_dtype(labels)
    shape = list(np.shape(labels))
    shape.insert(normalize_axis_index(axis, len(shape) + 1), classes)
    return tuple(shape), dtype


def _one_hot(labels: Any, *, classes: int, dtype: DType, axis: int) -> Array:
    result = np.zeros(*_one_hot_rule(labels, classes=classes, dtype=dtype, axis=axis))
    places = _flat_labels(labels, classes).reshape(np.shape(labels))
    np.put_along_axis(result, np.expand_dims(places, axis), 1, axis)
    return result


_ONE_HOT = define(
    "nn.one_hot", _one_hot, forms.with_new_axes(Kind.ALONG_AXIS), _one_hot_rule, gradient=(None,)
)


def one_hot(labels: Any, num_classes: int, *, dtype: Any = np.float32, axis: int = -1) -> Any:
    """Zeros with a new axis of classes, and a 1 at each label."""
    classes, axis = operator.index(num_classes), operator.index(axis)
    if classes < 0:
        raise ValueError(f"num_classes cannot be negative, and is {classes}")
    return call(_ONE_HOT, labels, classes=classes, dtype=np.dtype(dtype), axis=axis)
