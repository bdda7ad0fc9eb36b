"""What must work in parts, on any layout. A gather of any size fails these tests."""

# ruff: noqa: E501

import numpy as np
import pytest
from whole_tools import compare, cut, layouts, no_gather, quietly  # noqa: F401

import parallel_device as pdev
from helpers import distinct
from numpy_api.test_numpy_dispatch import each_line, outcome

pytestmark = pytest.mark.usefixtures("no_gather")

REDUCTIONS = """
[f(x, axis) for f in (np.sum, np.prod, np.mean, np.var, np.std, np.ptp) for axis in (None, 0, 1)]
[f(k, axis) for f in (np.max, np.min, np.argmax, np.argmin, np.sum) for axis in (None, 0, -1)]
[f(k > 1, axis, keepdims=True) for f in (np.any, np.all, np.count_nonzero) for axis in (None, 0, 1)]
[f(n, axis) for f in (np.nansum, np.nanprod, np.nanmean, np.nanvar, np.nanstd) for axis in (None, 0, 1)]
[f(n, axis) for f in (np.nanmax, np.nanmin, np.max, np.argmax, np.argmin) for axis in (None, 0, 1)]
np.nanargmax(n), np.nanargmin(n[1:], 1), np.nanstd(n, 0, ddof=1), np.nanmax(k), np.nanmean(k, 1)
np.sum(x, 0, "f4"), np.mean(k, dtype="f4"), np.var(x, 1, "f4"), k.astype("i1").sum(dtype="i1")
x.sum(0, where=y > 0), x.mean(where=y > 0), x.prod(1, where=y > 0), x.std(where=k > 0)
x.max(0, where=y > 0, initial=-9), x.sum(initial=3), k.min(initial=-1), x.var(0, mean=x[:1])
np.average(x, 0, v), np.average(x, weights=abs(y), returned=True), np.average(k, 1), t.sum((0, 2))
np.logaddexp.reduce(x), np.hypot.reduce(x, 1), np.bitwise_xor.reduce(k), np.fmax.reduce(n, None)
np.linalg.norm(x), np.linalg.norm(v, 1), np.linalg.norm(x, np.inf), np.linalg.norm(x, 3, 0)
np.allclose(x, x + 1e-12), np.array_equal(n, n), np.array_equal(n, n, equal_nan=True)
[f(x, axis) for f in (np.cumsum, np.cumprod, np.nancumsum) for axis in (None, 0, 1)]
np.maximum.accumulate(v), np.logical_or.accumulate(v > 1), np.cumsum(k > 0), np.cumsum(k, 0, "i1")
np.cumulative_sum(v, include_initial=True), np.trapezoid(x, axis=0), np.trace(x), np.diagonal(x, -1)
"""

ARRANGING = """
x.T @ y, x @ y.T, v @ x, x.T @ v, v @ v, np.outer(v, v), np.inner(x, y), np.vdot(x, y), np.kron(v, v)
np.einsum("ijk,jk->i", t, x), np.einsum("ij,ik->jk", x, y), np.tensordot(t, x), t @ y.T, (k > 0) @ (k.T > 1)
np.cov(x.T), np.corrcoef(x), np.cov(v, v**2), np.cross(x[:, :3], y[:, 1:]), np.vecdot(x, y)
x[::-1], x[5:0:-2, ::-1], x[2], x[-1, 1], x[3:3], x[:, None, 1], t[1, ::2], t[..., 2], v[::-3], x[k[0, 0]]
x[1:] += x[:-1]; y[::-1] = y; v[::2] = v[1:5][::-1]; t[0] = x; t[:, 2] *= 2; y[1][2] = 7
x[1:-1, 1:-1] = x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:] + x[1:-1, :-2]
x[x > 0], x[v > 0], x[x > 9], x[v > 0][::-1][:2], t[:, v > 0], x[v > 0, 1:], np.nonzero(k), np.argwhere(k)
x[x > 0] = 0; y[y < 0] *= -2; t[:, v > 0] = x[v > 0]; v[v > 0] = np.arange(np.sum(v > 0))
x[k[:, 0]], x[k, k], v[k], x[[5, -1, 0], 1:], t[:, k[0], 1], x[np.arange(7), k[:, 0]], np.take(x, k)
x[k[:, 0]] = y; v[k] = y; t[:, k[0]] = 1; np.add.at(y, (k, k), x); np.maximum.at(v, k[:, 1], 0.5)
x.reshape(-1), x.reshape(4, 7), x.reshape(2, 2, 7).reshape(14, 2), t.reshape(-1, 4), x.T.ravel(), t.ravel("F")
x.reshape(-1)[3:9] = 0; y.T.reshape(-1)[:] = 0; t.reshape(3, -1)[1, ::3] += 1; v[::2].ravel()[:] = 0
z = x.T * 2; z.ravel()[:] = 0; z, np.shares_memory(x[:2], x[2:]), np.shares_memory(x[1:], x.T[0:1])
np.concatenate([x, y[:2], np.ones((1, 4))]), np.hstack([x, y]), np.stack([v, v], 1), np.vstack([x, x[0]])
np.roll(x, 1, 0), np.roll(x, (-2, 1), (0, 1)), np.roll(v, 10), np.roll(x, 5), np.roll(np.tile(v, 5), 17)
[np.pad(x, ((2, 9), (1, 0)), mode) for mode in ("constant", "edge", "wrap", "reflect", "symmetric")]
np.diff(x, 2, 0), np.diff(v, prepend=0), np.gradient(x), np.gradient(v, np.arange(7.0) ** 2), np.ediff1d(v)
np.flip(t), np.rot90(x), np.moveaxis(t, 1, 0), np.squeeze(x[2:3]), np.broadcast_to(x[:1], (2, 5, 4))
np.repeat(v, 2), np.repeat(x, k[:, 0], 0), np.tile(x, (2, 2)), np.tril(x, 1), np.triu(x), np.diag(v, 1)
np.split(x, [2, 3]), np.meshgrid(v, v[:3]), np.where(k, x, y), np.clip(x, y, 1), np.delete(v, [1, 2])
np.take_along_axis(x, k, 0), np.fill_diagonal(x, 5), np.put_along_axis(y, k[:1], 9, 0), np.copyto(k, 1, where=x > 0)
"""

ALGORITHMS = """
np.sort(v), np.sort(k, None), np.sort(n, 0), np.argsort(k, None, stable=True), np.argsort(v), np.sort(x[:, :1], 0)
np.partition(v, 3)[3], v[np.argpartition(v, 2)[2]], np.lexsort((v, k[:, 0])), np.sort(k.astype(str), None)
np.median(v), np.median(k), np.median(x, 0), np.nanmedian(n), np.median(n), np.median(t, (0, 2), keepdims=True)
np.quantile(x, [0, 0.3, 1]), np.percentile(k, 40), np.nanquantile(n, [[0.2], [0.9]]), np.nanpercentile(n, 5, 0)
[np.quantile(a, [0, 0.1, 0.25, 0.5, 0.625, 1], method=m) for m in METHODS for a in (x, k, x.astype("f4"))]
np.searchsorted(np.sort(v), y), np.searchsorted(np.sort(k, None), k, "right"), np.searchsorted(np.sort(v), 0.1)
np.unique(k), np.unique(n), np.unique(k, True, True, True), np.unique_counts(k), np.unique_inverse(v)
np.isin(k, k[:2] + 1), np.isin(x, v, invert=True), np.union1d(k, v), np.setdiff1d(k, [1]), np.intersect1d(k, k + 1)
np.histogram(v, 4), np.histogram(x, [-1, 0, 2], weights=y), np.histogram(k, 3, (0, 1), True), np.histogram(x.astype("f4"))
np.histogram2d(v, v**2, 3), np.histogramdd(x, 2, density=True), np.bincount(k.ravel()), np.bincount(k[:, 0], v, 9)
sums = np.zeros(4); np.add.at(sums, k[:, 0], v); low = np.full(4, 9.0); np.minimum.at(low, k, x); sums, low
np.linalg.qr(x), np.linalg.qr(x.T), np.linalg.qr(x, "r"), np.linalg.svdvals(x.T), np.linalg.norm(x, 2)
[(abs(u), s, u * s @ vh) for u, s, vh in (np.linalg.svd(x, False), np.linalg.svd(x.T, False))]
np.linalg.lstsq(x, v), np.linalg.lstsq(x, y[:, :2]), np.linalg.lstsq(x.T, v[:4]), np.linalg.pinv(x)
np.linalg.matrix_rank(x), np.polyfit(v, v**3, 2), np.fft.fft2(x), np.fft.irfftn(np.fft.rfftn(t)), np.fft.fft(x, axis=0)
[f(v, w, m) for f in (np.convolve, np.correlate) for m in ("full", "same", "valid") for w in ([1, 2], [1, 2, 4])]
np.fft.fftshift(x), np.fft.ifftshift(t, 1), np.convolve(v, [np.inf, 1, 2]), np.linalg.matrix_rank(x, tol=1.5)
np.linalg.lstsq(x.astype("f4"), k[:, 0].astype("u1")), np.polyfit(v, v**3, 2.0), np.average(np.ones((7, 4)), 0, v)
np.nanquantile(x, [0.1, 0.5], 1), np.nanpercentile(t, [10, 50], (0, 2))
np.lib.stride_tricks.sliding_window_view(v, 3).mean(-1), np.lib.stride_tricks.sliding_window_view(x, (6, 2))
"""

METHODS = """inverted_cdf averaged_inverted_cdf closest_observation interpolated_inverted_cdf hazen
weibull linear median_unbiased normal_unbiased lower higher midpoint nearest"""


def inputs():
    x = distinct((7, 4))
    return {
        "x": x,
        "y": distinct((7, 4), seed=1),
        "v": distinct((7,), seed=2),
        "t": distinct((3, 7, 4), seed=3),
        "k": np.random.default_rng(0).integers(0, 4, (7, 4)),
        "n": np.where((x > 0.8) & np.eye(7, 4, -1, bool) | (np.arange(7)[:, None] < 1), np.nan, x),
    }


@each_line(REDUCTIONS, ARRANGING, ALGORITHMS)
def test_in_parts(snippet):
    snippet = snippet.replace("METHODS", repr(METHODS.split()))
    expected = quietly(outcome, snippet, inputs())
    for device, rng in layouts(snippet, 4):
        variables = {name: cut(device, array, rng) for name, array in inputs().items()}
        quietly(lambda: compare(outcome(snippet, variables), expected))  # noqa: B023


SKEWS = {
    "even": lambda rng, n: rng.normal(size=n),
    "ties": lambda rng, n: (rng.random(n) < 0.03) * rng.integers(1, 4, n),
    "sorted": lambda rng, n: np.arange(n, 0, -1.0),
    "nans": lambda rng, n: np.where(rng.random(n) < 0.7, np.nan, rng.exponential(size=n) ** 9),
}


@pytest.mark.parametrize("skew", SKEWS)
def test_a_long_sort_is_exact_and_cut_evenly(devices, skew):
    device, a = devices(3), SKEWS[skew](np.random.default_rng(0), 600_000)
    x = device.distribute(a, lengths=(500_000, 0, 100_000))
    assert np.sort(x).lengths == (200_000,) * 3
    for f in (
        np.sort,
        lambda a: np.argsort(a, stable=True),
        lambda a: np.nanquantile(a, [0, 0.97]),
    ):
        compare(f(x), f(a))


@pytest.mark.parametrize("dtype", [float, complex])
def test_factorisations_are_as_accurate_as_lapacks(devices, dtype):
    u, _, vh = np.linalg.svd(distinct((40_000, 12), dtype), False)
    a = u * np.logspace(0, -13, 12) @ vh
    x = devices(3).distribute(a, lengths=(39_990, 4, 6))
    q, r = map(np.asarray, np.linalg.qr(x))
    assert abs(q.conj().T @ q - np.eye(12)).max() < 1e-14 and abs(q @ r - a).max() < 1e-15
    assert np.array_equal(np.sign(np.diag(r).real), np.sign(np.diag(np.linalg.qr(a, "r")).real))
    np.testing.assert_allclose(np.linalg.svdvals(x), np.linalg.svdvals(a), atol=1e-15)


def test_the_gradient_of_a_factorisation_whose_part_is_singular(device):
    a = distinct((8, 2))
    a[2:5] = 0
    x = device.distribute(a, lengths=(5, 3))
    pdev.check_gradients(lambda x: (*np.linalg.qr(x), np.linalg.lstsq(x, np.arange(8.0))[0]), x)


@pytest.mark.parametrize("shape", [(9, 3), (3, 9)])
@pytest.mark.parametrize("repeated", [0, 2])
def test_gradients_where_the_whole_is_singular(device, shape, repeated):
    a, weights = distinct((9, 3)), distinct(shape[::-1], seed=1)
    a[:, 2] = repeated * a[:, 0]
    a = a if shape == a.shape else a.T.copy()

    def loss(x):
        solved = np.linalg.lstsq(x, weights[0])[0]
        return (
            np.linalg.svdvals(x)[:2].prod() + (np.linalg.pinv(x, 1e-9) * weights).sum() + solved[0]
        )

    gradient = pdev.grad(loss)
    expected = np.asarray(gradient(device.replicate(a)))
    np.testing.assert_allclose(
        gradient(device.distribute(a, np.argmax(shape))), expected, 1e-8, 1e-10
    )
