"""Histograms. The bins come from the whole array, each device counts its part, and they add up."""

from __future__ import annotations

import functools
from collections.abc import Sized
from typing import Any

import numpy as np

from pdev_collectives.whole import labels, moving
from pdev_collectives.whole.table import rule
from pdev_core.eager.global_array import GlobalArray
from pdev_core.eager.recording import active_trace
from pdev_core.ops.composing import operand


def _part(x: GlobalArray, other: Any) -> Any:
    if other is not None and np.shape(other) != x.shape:
        raise ValueError(f"the weights have shape {np.shape(other)}, and the data {x.shape}")
    return None if other is None else x._part_of(operand(other))


def _ends(x: Any) -> Any:
    """Data that has the same range."""
    return np.stack([x.min(0), x.max(0)])


@rule("bincount")
def _bincount(x: Any, weights: Any, *, minlength: int) -> Any:
    if not isinstance(x, GlobalArray) or x.ndim != 1 or not x.size or x.dtype.kind not in "biu":
        return NotImplemented
    if active_trace() and not minlength:
        return NotImplemented
    counts: Any = np.bincount(x._local, _part(x, weights), minlength)
    length = minlength if active_trace() else max(shape[0] for shape in counts.shapes)
    if not active_trace():
        counts = np.pad(counts, (0, length))[:length]
    return labels.total(counts.reshape(length), np.dtype(np.intp if weights is None else float))


@rule("numpy.histogram_bin_edges")
def _bin_edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Any:
    if isinstance(bins, str) or not isinstance(a, GlobalArray) or not a.size:
        return NotImplemented
    return np.histogram_bin_edges(_ends(a.ravel()), moving.whole(bins), range)


@rule("numpy.histogram")
def _histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    if isinstance(bins, str) or not isinstance(a, GlobalArray) or not a.size:
        return NotImplemented
    bins, a = moving.whole(bins), a.astype(np.uint8) if a.dtype == bool else a
    if range is None and not np.ndim(bins):
        range = a.min(), a.max()
    counts, _ = np.histogram(a._local, bins, range, weights=_part(a, weights))
    edges = np.histogram_bin_edges(moving.whole(a[(slice(0),) * a.ndim]), bins, range)
    counts = labels.total(counts, counts.dtype)
    return counts / np.diff(edges).astype(float) / counts.sum() if density else counts, edges


@rule("numpy.histogramdd")
def _histogramdd(
    sample: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    if not isinstance(sample, GlobalArray):
        sample = np.stack(sample, 1) if isinstance(sample, (list, tuple)) else None
    if not isinstance(sample, GlobalArray) or not sample.size:
        return NotImplemented
    sample = moving.split_along(sample[:, None] if sample.ndim == 1 else sample, 0)
    _, edges = np.histogramdd(_ends(sample), bins, range)
    counts, _ = np.histogramdd(sample._local, edges, weights=_part(sample[:, 0], weights))
    counts = labels.total(counts, counts.dtype)
    volumes = functools.reduce(np.multiply.outer, map(np.diff, edges))
    return counts / volumes / counts.sum() if density else counts, edges


@rule("numpy.histogram2d")
def _histogram2d(x: Any, y: Any, bins: Any = 10, *args: Any, **kwargs: Any) -> Any:
    are_edges = isinstance(bins, Sized) and np.iterable(bins) and len(bins) > 2
    found = _histogramdd([x, y], [bins, bins] if are_edges else bins, *args, **kwargs)
    return found if found is NotImplemented else (found[0], *found[1])
