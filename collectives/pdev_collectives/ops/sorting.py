"""Collectives that sort, select from and search the vector that the devices' parts make.

Equal elements count in the order of their devices and places. So every element has a rank of its
own, and the result is cut evenly however many of them tie.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pdev_collectives.ops.declaring import Outline, declare_unbucketed
from pdev_collectives.ops.routing import PUT_ROWS, TAKE_ROWS, ask_owners
from pdev_collectives.transport.link import Letter
from pdev_core.base.arrays import Array, split_lengths
from pdev_core.eager.moves import own_rows
from pdev_core.eager.placement import apply
from pdev_core.model.op import Op
from pdev_core.model.values import Spec

_CANDIDATES = 64  # Each device offers so many in a round, which narrows a search as many times.
_SAMPLE = 1 << 15
_ROUND_BYTES = 4 << 20
_FEW_RANKS = 4  # For more, sorting is quicker than partitioning around each.

Window = tuple[int, int]


def _from_all(link: Any, *arrays: Array) -> list[list[Array]]:
    """Each device's arrays. A round stays due, so that a failure before the next is shared."""
    call = link.call("sorting", [], None)
    got: list[list[Array]] = link.exchange(
        call, [arrays] * link.size, lambda letters: [[x.copy() for x in one] for one in letters]
    )
    link.begin()
    return got


def _summed(link: Any, counts: Any) -> Array:
    return np.sum([got[0] for got in _from_all(link, np.asarray(counts, np.int64))], 0)  # type: ignore[no-any-return]


def _brackets(link: Any, x: Array, ranks: Array, total: int) -> list[Window] | None:
    """For each rank, the places that a narrow range of values around it would have, once sorted."""
    count = math.ceil(len(x) * _SAMPLE / total)
    own = x[np.random.default_rng(0).integers(max(len(x), 1), size=count)]
    sample = np.sort(np.concatenate([got[0] for got in _from_all(link, own)]))
    margin, windows = 3 * math.isqrt(len(sample)), []
    for middle in (ranks / total * len(sample)).astype(int).tolist():
        low, high = sample[max(middle - margin, 0)], sample[min(middle + margin, len(sample) - 1)]
        if high != high:
            return None
        start = np.count_nonzero(x < low) if middle > margin else 0
        stop = np.count_nonzero(x <= high) if middle + margin < len(sample) else len(x)
        windows.append((int(start), int(stop)))
    starts, stops = _summed(link, windows).T
    return windows if ((starts <= ranks) & (ranks < stops)).all() else None


def _sort_around(link: Any, x: Array, ranks: Array, total: int) -> list[Window]:
    """Reorder `x` so that each rank's element is in a window that is as a sort would leave it."""
    is_worth_it = total > 16 * _SAMPLE and len(ranks)
    # Neighbouring ranks, as a quantile needs, share a window.
    groups = np.split(ranks, np.flatnonzero(np.diff(ranks) > 1) + 1)
    windows = None
    if is_worth_it and len(groups) <= _FEW_RANKS and x.dtype.kind in "iuf":
        windows = _brackets(link, x, np.array([group[0] for group in groups]), total)
    if windows is not None:
        stops = _summed(link, [stop for _, stop in windows])
        windows = windows if all(g[-1] < stop for g, stop in zip(groups, stops)) else None
    if windows is None:
        x.sort()
        return [(0, len(x))] * len(ranks)
    _partition(x, sorted({bound for window in windows for bound in window} - {0, len(x)}))
    for start, stop in windows:
        x[start:stop].sort()
    return [window for window, group in zip(windows, groups) for _ in group]


def _partition(x: Array, places: list[int]) -> None:
    """One place at a time, for which NumPy has vectorised code."""
    if places:
        at = min(places, key=lambda place: abs(place - len(x) // 2))
        x.partition(at)
        _partition(x[:at], [place for place in places if place < at])
        _partition(x[at:], [place - at for place in places if place > at])


def _select(link: Any, x: Array, ranks: Array, windows: Sequence[Window]) -> tuple[Array, Array]:
    """The elements of these ranks, and how many of this device's come before each."""
    found, before = np.empty(len(ranks), x.dtype), np.empty(len(ranks), np.intp)
    searches = dict(enumerate(windows))
    while searches:
        places = [
            np.arange(start, stop, max(math.ceil((stop - start) / _CANDIDATES), 1))
            for start, stop in searches.values()
        ]
        offers = _from_all(link, *[x[some] for some in places])
        counts, values = [], []
        for column, (start, stop) in enumerate(searches.values()):
            # Of equal elements, those of an earlier device come first.
            sides: Any = ["left" if rank < link.rank else "right" for rank in range(link.size)]
            offered = [theirs[column] for theirs in offers]
            each = [start + x[start:stop].searchsorted(*pair) for pair in zip(offered, sides)]
            each[link.rank] = places[column]
            counts.append(np.concatenate(each))
            values.append(np.concatenate(offered))
        totals = np.split(_summed(link, np.concatenate(counts)), np.cumsum(list(map(len, counts))))
        for (i, (start, stop)), own, total, value in zip(
            list(searches.items()), counts, totals, values
        ):
            if (hits := np.flatnonzero(total == ranks[i])).size:
                found[i], before[i] = value[hits[0]], own[hits[0]]
                del searches[i]
            else:
                below, above = own[total < ranks[i]], own[total > ranks[i]]
                searches[i] = below.max(initial=start), above.min(initial=stop)
    return found, before


def _to_owners(link: Any, total: int, windows: Any, x: Array, *others: Array) -> list[Array]:
    """Each device's even share of the sorted vector, in no order yet."""
    ranks = np.cumsum(split_lengths(total, link.size))[:-1]
    ranks = ranks[ranks < total]
    cuts = _select(link, x, ranks, windows(ranks))[1].tolist()
    bounds = [0, *cuts, *[len(x)] * (link.size - len(cuts))]
    counts = np.stack([got[0] for got in _from_all(link, np.diff(bounds))])
    starts = np.cumsum([0, *counts[:, link.rank]])
    shares = [np.empty(starts[-1], one.dtype) for one in (x, *others)]

    def read(offset: int, letters: list[Letter]) -> None:
        for start, letter in zip(starts + offset, letters):
            for share, piece in zip(shares, letter):
                share[start : start + len(piece)] = piece

    # In rounds, so that what is on its way takes little memory.
    step = max(_ROUND_BYTES // (link.size * x.itemsize), 1)
    for offset in range(0, max(counts.max(), 1), step):
        if offset:
            link.begin()
        letters = [
            [one[start:stop][offset : offset + step] for one in (x, *others)]
            for start, stop in itertools.pairwise(bounds)
        ]
        link.exchange(link.call("sorting", [], None), letters, functools.partial(read, offset))
    return shares


def _sort(link: Any, x: Array, *, lengths: tuple[int, ...]) -> list[Array]:
    x, total = x.copy(), sum(lengths)
    (share,) = _to_owners(link, total, lambda ranks: _sort_around(link, x, ranks, total), x)
    share.sort()
    return [share]


def _stable_order(x: Array) -> Array:
    """A stable argsort. NumPy sorts values far sooner, so a place rides in its key's low bits."""
    if x.dtype.kind not in "iuf" or x.itemsize not in (4, 8) or not len(x):
        return x.argsort(stable=True)
    # As integers that never order two values wrongly, though they may tie. NaN ties with infinity.
    signed = (np.fmin(x, np.inf, dtype=float) + 0.0).view(np.int64)
    signed ^= signed >> 63 & np.iinfo(np.int64).max
    signed -= signed.min()
    keys, low_bits = signed.view(np.uint64), np.uint64((1 << len(x).bit_length()) - 1)
    keys <<= np.uint64(64 - int(keys.max()).bit_length())
    keys &= ~low_bits
    keys |= np.arange(len(x), dtype=np.uint64)
    keys.sort()
    follows = keys[1:] ^ keys[:-1] <= low_bits
    tied = np.flatnonzero(np.pad(follows, (1, 0)) | np.pad(follows, (0, 1)))
    keys &= low_bits
    signed[tied] = signed[tied[x[signed[tied]].argsort(stable=True)]]
    return signed


def _argsort(link: Any, x: Array, *, lengths: tuple[int, ...]) -> list[Array]:
    order = _stable_order(x)
    x = x[order]
    order += sum(lengths[: link.rank])
    x, order = _to_owners(link, sum(lengths), lambda ranks: [(0, len(x))] * len(ranks), x, order)
    return [order[x.argsort(stable=True)]]  # That sort merges the runs that it finds.


def _evenly(dtype: Any, lengths: tuple[int, ...]) -> Outline:
    return tuple((length,) for length in split_lengths(sum(lengths), len(lengths))), dtype


def _sent_back(g: Any, x: Any, places: Any, lengths: tuple[int, ...]) -> Any:
    zeros = np.zeros_like(x, g.dtype)
    return apply(PUT_ROWS, zeros, g, places, lengths=lengths, axes=(0,), ufunc="add")[0]


def _sort_gradient(gs: Any, _results: Any, inputs: Any, wanted: Any, *, lengths: Any) -> list[Any]:
    (order,) = apply(ARGSORT, *inputs, lengths=lengths)
    return [_sent_back(gs[0], inputs[0], order, lengths)]


def _collective(name: str, kernel: Any, rule: Any, gradient: Any = None, **options: Any) -> Op:
    kernel.runs_on_host = True  # It sorts in place, which the Array API cannot.
    return declare_unbucketed(name, kernel, rule, gradient, **options)


SORT = _collective(
    "global_sort", _sort, lambda x, lengths: [_evenly(x.dtype, lengths)], _sort_gradient
)
ARGSORT = _collective("global_argsort", _argsort, lambda x, lengths: [_evenly(np.intp, lengths)])


# Quantiles

# Hyndman and Fan's constants, by which NumPy's manual defines its continuous methods.
_ALPHA_AND_BETA = {
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (0.5, 0.5),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}


def _places(n: int, q: Array, method: str) -> Array:
    """Where each quantile lies among the sorted elements, which may be between two."""
    if method in _ALPHA_AND_BETA:
        alpha, beta = _ALPHA_AND_BETA[method]
        return n * q + (alpha + q * (1 - alpha - beta)) - 1  # type: ignore[no-any-return]
    at, step = (n - 1) * q, n * q - 1
    places: dict[str, Array] = {
        "linear": at,
        "lower": np.floor(at),
        "higher": np.ceil(at),
        "nearest": np.around(at),
        "midpoint": (np.floor(at) + np.ceil(at)) / 2,
        "inverted_cdf": np.ceil(step),
        "averaged_inverted_cdf": np.ceil(step) + (step % 1 == 0) / 2,
        "closest_observation": np.around(n * q) - 1,
    }
    return places[method]


def _neighbours(
    link: Any, x: Array, q: Array, *, lengths: tuple[int, ...], method: str, skips_nan: bool
) -> list[Array]:
    """For each quantile: the two elements around it, their ranks, and how far it is between."""
    if not ((q >= 0) & (q <= 1)).all():
        raise ValueError("Quantiles must be in the range [0, 1], and percentiles in [0, 100]")
    has_nan = x.dtype.kind == "f" and len(x) and np.isnan(x.max())
    x = x[~np.isnan(x)] if has_nan else x.copy()
    count = int(_summed(link, len(x)))
    places = np.clip(_places(count, q, method), 0, max(count - 1, 0))
    ranks = np.stack([np.floor(places), np.ceil(places)]).astype(np.intp)
    if count == 0 or (count < sum(lengths) and not skips_nan):
        values = np.full(ranks.shape, np.nan, x.dtype)
    else:
        wanted, back = np.unique(ranks, return_inverse=True)
        values = _select(link, x, wanted, _sort_around(link, x, wanted, count))[0][back]
    link.meet(link.call("sorting", [], None))
    return [values.reshape(ranks.shape), ranks, places - ranks[0].astype(places.dtype)]


def _neighbours_rule(x: Spec, q: Spec, **_: Any) -> list[Outline]:
    assert q.shapes and x.dtype is not None and q.dtype is not None
    pairs = tuple((2, *shape) for shape in q.shapes)
    return [(pairs, x.dtype), (pairs, np.dtype(np.intp)), (q.shapes, q.dtype)]


def _neighbours_gradient(gs: Any, results: Any, inputs: Any, wanted: Any, **attrs: Any) -> Any:
    if gs[0] is None:
        return [None, None]
    x, lengths = inputs[0], attrs["lengths"]
    (order,) = apply(ARGSORT, x, lengths=lengths)
    on_first = [2] + [0] * (len(lengths) - 1)
    ranks, g = (own_rows(one, on_first, 0) for one in (results[1], gs[0]))
    cut = tuple(shape[0] for shape in order.shapes)
    (places,) = apply(TAKE_ROWS, order, ranks, lengths=cut, axes=(0,))
    return [_sent_back(g, x, places, lengths), None]


NEIGHBOURS = _collective(
    "global_quantile",
    _neighbours,
    _neighbours_rule,
    _neighbours_gradient,
    results=3,
    replicated=True,
)


# Searching


def _search(
    link: Any, x: Array, keys: Array, *, lengths: tuple[int, ...], side: Any
) -> list[Array]:
    """Each key goes to the one device whose stretch of the sorted vector it falls in."""
    firsts = np.concatenate([got[0] for got in _from_all(link, x[:1])])
    holders = np.flatnonzero(lengths)
    owners = holders[np.maximum(firsts.searchsorted(keys.ravel(), side) - 1, 0)]
    start = sum(lengths[: link.rank])
    places = np.empty(keys.size, np.intp)
    ask_owners(
        link, owners, [keys.ravel()], lambda keys: x.searchsorted(keys, side) + start, places
    )
    return [places.reshape(keys.shape)]


SEARCH = _collective("global_search", _search, lambda x, keys, **_: [(keys.shapes, np.intp)])
