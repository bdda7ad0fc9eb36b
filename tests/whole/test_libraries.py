"""xarray, scikit-learn and SciPy on global arrays, and the module that stands for NumPy."""

# ruff: noqa: E501

import math
import operator
import os
import pickle
import textwrap
import warnings

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from whole_tools import compare, no_gather  # noqa: F401

import parallel_device as pdev
import parallel_device.numpy
import parallel_device.numpy as drop_in
from helpers import distinct, program, run_python
from pdev_collectives.whole import slicing

TIMES = pd.date_range("2000-01-01", periods=40, freq="MS")
VALUES = np.where(distinct((40, 5, 6), seed=1) > 1.4, np.nan, distinct((40, 5, 6)))
FIELD = xr.DataArray(
    VALUES, {"time": TIMES, "lat": np.linspace(-60, 60, 5)}, ("time", "lat", "lon")
)

ANALYSES = {
    "anomaly": lambda t: t.groupby("time.month") - t.groupby("time.month").mean(),
    "rolling": lambda t: t.rolling(time=5, center=True, min_periods=2).mean(),
    "weighted": lambda t: t.weighted(np.cos(np.deg2rad(t.lat))).mean(("lat", "lon")),
    "weighted in time": lambda t: t.weighted(t.time.dt.days_in_month).std("time"),
    "quantile": lambda t: t.quantile([0.1, 0.9], "time"),
    "where": lambda t: xr.where(t > 0, t, t.where(t < -1).fillna(3)),
    "dot": lambda t: xr.dot(t.fillna(0), t.fillna(0).mean("lon"), dim="time"),
    "statistics": lambda t: t.std("time") + t.median("time") + t.max("time") + t.count("time"),
    "selecting": lambda t: t.sel(time="2001").isel(lat=[0, 3]).transpose("lon", ...).cumsum("time"),
    "shifting": lambda t: t.diff("time") + t.shift(time=2) + t.roll(time=1),
    "resample": lambda t: t.resample(time="YS").sum(),
    "coarsen": lambda t: t.coarsen(time=4).mean().stack(place=("lat", "lon")),
}


@pytest.mark.usefixtures("no_gather")
@pytest.mark.parametrize("name", ANALYSES)
def test_xarray(devices, name):
    device, expected = devices(3), ANALYSES[name](FIELD)
    found = ANALYSES[name](device.distribute(FIELD, axis="time"))
    assert isinstance(found.data, pdev.GlobalArray | pdev.Tensor)
    xr.testing.assert_allclose(device.gather(found), expected, rtol=1e-12)
    on_tensors = ANALYSES[name](FIELD.copy(data=device.replicate(VALUES)))
    compare(on_tensors.data, expected.data)


def test_a_dataset_keeps_its_labels_and_is_read_lazily(device, tmp_path):
    data = xr.Dataset({"t": FIELD, "area": FIELD[0].drop_vars("time")}, attrs={"source": "test"})
    data.to_zarr(tmp_path / "d.zarr", consolidated=False)
    opened = xr.open_dataset(tmp_path / "d.zarr", consolidated=False)
    spread = device.distribute(opened, axis="time")
    assert spread["t"].data.split == 0 and not opened["t"].variable._in_memory
    xr.testing.assert_identical(device.gather(spread), data)
    with pytest.raises(ValueError, match="'time', 'lat'"):
        device.distribute(FIELD, axis="depth")


DISPATCH = """
    import warnings, sklearn, scipy.fft, scipy.special, scipy.stats
    from sklearn import decomposition, linear_model, metrics, preprocessing
    from pdev_collectives.whole import moving

    moving.LARGE_BYTES = 4000
    warnings.simplefilter("error", pdev.GatherWarning)
    sklearn.set_config(array_api_dispatch=True)
    rng, device = np.random.default_rng(0), pdev.ParallelDevice(2)
    X = rng.normal(size=(1001, 5)) * [1, 2, 3, 4, 5]
    y = X @ rng.normal(size=5) + rng.normal(size=1001)
    for line in '''
        preprocessing.StandardScaler().fit_transform(X)
        preprocessing.MinMaxScaler().fit_transform(X)
        preprocessing.MaxAbsScaler().fit_transform(X)
        decomposition.PCA(2, svd_solver="full").fit_transform(X)
        decomposition.PCA(2).fit(X).transform(X)
        linear_model.Ridge(solver="svd").fit(X, y).predict(X)
        linear_model.LogisticRegression().fit(X, (y > 0) * 1).predict_proba(X)
        metrics.r2_score(y, X[:, 4]) + metrics.mean_squared_error(y, X[:, 4])
        metrics.accuracy_score(y > 0, X[:, 4] > 0) + metrics.f1_score((y > 0) * 1, (X[:, 4] > 0) * 1)
        scipy.special.logsumexp(X, axis=0) + scipy.special.softmax(X, axis=0) + scipy.special.erf(X)
        scipy.stats.zscore(X) + scipy.stats.skew(X) + scipy.stats.sem(X)
        scipy.stats.pearsonr(y, X[:, 0]).statistic + scipy.stats.ttest_ind(y, X[:, 0]).pvalue
        scipy.fft.fft2(X)
    '''.strip().splitlines():
        found = eval(line.strip(), globals(), {"X": device.distribute(X), "y": device.distribute(y)})
        np.testing.assert_allclose(np.asarray(found), eval(line.strip()), 1e-6, 1e-8, err_msg=line)
"""


def test_scikit_learn_and_scipy():
    run_python("-c", program(DISPATCH), env={**os.environ, "SCIPY_ARRAY_API": "1"})


MAKERS = """
    np.zeros((300, 300)), np.ones([2, 70_000], int), np.full(70_000, 2.5), np.empty((300, 300), int) * 0
    np.arange(70_000), np.arange(0, 7, 1e-4), np.linspace(0, 1, 70_000), np.eye(300), np.identity(300)
    np.array([[1] * 300] * 300), np.asarray(range(70_000)), np.array(np.zeros(70_000), ndmin=2)
    *np.meshgrid(np.arange(300), np.arange(400.0)), np.indices((300, 300)), np.mgrid[:300, 0:1:400j]
    np.fromfunction(lambda i, j: i - 2 * j, (300, 300)), np.zeros_like(np.ones(70_000))
    np.random.default_rng(0).normal(size=70_000), np.random.RandomState(1).rand(300, 300)
    np.random.seed(2) or np.random.randn(70_000), np.random.permutation(np.arange(70_000))
"""


@pytest.mark.parametrize("line", textwrap.dedent(MAKERS).strip().splitlines())
def test_the_drop_in_module_gives_numpys_numbers(device, line):
    with device:
        found = eval(f"[{line}]", {"np": drop_in})
    assert all(isinstance(x, pdev.GlobalArray) and x.device == device for x in found)
    compare(found, eval(f"[{line}]", {"np": np}))


def test_the_drop_in_module_leaves_the_rest_alone(device, staged, tmp_path):
    assert set(dir(np)) <= set(dir(drop_in)) and drop_in.sin is np.sin
    assert type(drop_in.zeros(3)) is type(drop_in.random.rand(2)) is np.ndarray
    np.save(tmp_path / "a.npy", np.arange(70_000))
    with device:
        assert drop_in.load(tmp_path / "a.npy").lengths == (35_000, 35_000)

    def f(u):
        work = drop_in.zeros(3)
        work[:] = u * u
        return (work * u).sum()

    assert staged(pdev.grad(f))(np.array([1.0, 2, 3])).tolist() == [3, 12, 27]


@pytest.mark.parametrize(
    "call",
    [
        "np.ascontiguousarray(x)",
        "np.ascontiguousarray(x.T)",
        "np.asarray(x.T, order='C')",
        "np.asarray(x.T, None, 'F')",
        "np.asfortranarray(x)",
        "np.array(object=x.T, order='C')",
        "np.array(x, order='f')",
        "np.require(x, requirements='C')",
        "np.require(x.T, float, ['C_CONTIGUOUS', 'W'])",
    ],
)
def test_the_drop_in_module_copies_when_numpy_does(device, call):
    results = []
    for module in np, parallel_device.numpy:
        with device:
            x = module.arange(90_000.0).reshape(300, 300)
            y = eval(call, {"np": module, "x": x})
            y[1] = -1
            y.ravel()[5] = -2
            results.append((x, y))
    compare(*results[::-1])


def test_draws_that_numpy_makes_of_other_draws(device):
    def draws(rng):
        return rng.multivariate_normal([0, 1], np.eye(2), 70_000), rng.choice(10**5, 70_000, False)

    with device:
        for kind in "default_rng", "RandomState":
            got = draws(getattr(parallel_device.numpy.random, kind)(0))
            compare(got, draws(getattr(np.random, kind)(0)))
    assert isinstance(np.random.default_rng(), parallel_device.numpy.random.Generator)


@pytest.mark.parametrize("kind", ["default_rng", "RandomState"])
@pytest.mark.parametrize(
    "items",
    [
        "list(range(9))",
        "[[i, i] for i in range(9)]",
        "[np.arange(70_000) + i for i in range(9)]",
        "np.arange(9)",
        "np.arange(70_000)",
    ],
)
def test_shuffle_changes_what_it_is_given(device, kind, items):
    results = []
    for module in parallel_device.numpy, np:
        with device:
            results.append(eval(items, {"np": module}))
            assert getattr(module.random, kind)(0).shuffle(results[-1]) is None
    np.testing.assert_array_equal(*map(np.asarray, results))


@pytest.mark.parametrize("call", ["rng.random(None, 'f8', x)", "rng.random(out=x)"])
@pytest.mark.parametrize("maker", [np, parallel_device.numpy])
def test_a_draw_fills_and_returns_its_out(device, call, maker):
    with device:
        x, rng = maker.zeros(70_000), parallel_device.numpy.random.default_rng(0)
        assert eval(call, {"rng": rng, "x": x}) is x
    np.testing.assert_array_equal(np.asarray(x), np.random.default_rng(0).random(70_000))


def test_a_loaded_array_keeps_its_order(device, tmp_path):
    a = np.arange(90_000).reshape(300, 300).T
    np.save(tmp_path / "a.npy", a)
    with device:
        compare(parallel_device.numpy.load(tmp_path / "a.npy").ravel("K"), a.ravel("K"))


WRITERS = """
ndimage.gaussian_filter(x, 1, output=x)
np.lib.stride_tricks.as_strided(x, (5,), (8,))[:] = 1
np.asarray(x)[::-1].sort(0)
np.add.at(np.asarray(x), 0, 1)
preprocessing.normalize(x, copy=False)
"""
READERS = """
ndimage.gaussian_filter(x, 1)
cluster.KMeans(2, random_state=0).fit(x).cluster_centers_
preprocessing.scale(x)
np.random.default_rng(0).permutation(x)
np.asarray(x.astype("m8[s]").T)[1:]
"""


def in_a_plain_module(line, x):
    from scipy import ndimage
    from sklearn import cluster, preprocessing

    names = {"np": np, "ndimage": ndimage, "cluster": cluster, "preprocessing": preprocessing}
    exec(line, names, found := {"x": x})
    return found.get("result")


@pytest.mark.parametrize("line", WRITERS.strip().splitlines())
def test_a_write_to_a_converted_array_is_not_lost_in_silence(device, line):
    x = device.distribute(np.arange(30.0).reshape(6, 5))
    with pytest.warns(UserWarning, match="the global array did not change"):
        in_a_plain_module(line, x)


@pytest.mark.parametrize("line", READERS.strip().splitlines())
def test_libraries_that_change_only_their_own_copies_are_not_warned(device, line):
    a = np.arange(30.0).reshape(6, 5) ** 2
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = np.array(in_a_plain_module(f"result = {line}", device.distribute(a)))
        np.asarray(device.distribute(a))[0] = 1  # This module knows that it gets a copy.
    assert not caught
    np.testing.assert_array_equal(result, in_a_plain_module(f"result = {line}", a))


def test_masked_arrays_and_stream_plots(device):
    from matplotlib.figure import Figure

    a = np.arange(30.0).reshape(6, 5)
    x, masked = device.distribute(a), np.ma.masked_less(a, 7)
    assert (masked * x.max() + x).tolist() == (masked * a.max() + a).tolist()
    assert [bar.get_height() for bar in Figure().subplots().bar(x[:, 0], x[:, 1])] == [*a[:, 1]]
    grid = np.meshgrid(np.arange(5.0), np.arange(6.0))
    ours, theirs = (
        Figure().subplots().streamplot(*arrays, density=0.1).lines.get_segments()
        for arrays in (device.distribute([*grid, a, a + 1]), [*grid, a, a + 1])
    )
    np.testing.assert_allclose(np.concatenate(ours), np.concatenate(theirs))


def test_a_long_loop_over_elements_is_warned_of(device, monkeypatch):
    monkeypatch.setattr(slicing.row_loop, "LONG", 50)
    x = device.distribute(np.zeros(10))
    for _ in range(60):
        x[0] = x[1] + 1
        x = x * 1
    with pytest.warns(pdev.GatherWarning, match="50 single rows") as caught:
        for _ in range(60):
            x[0] = x[1] + 1
    assert [warning.filename for warning in caught] == [__file__]


WITH_PANDAS = [
    "(s * v).mean(), (v * s).std(), np.add(s, v).sum(), np.maximum(v, s).max(), (v > s).sum()",
    "(f * x).sum(), (x - f).std(), f + x[:, 0][:3], (s[::-1] - v).iloc[:3], (s > 0) & (v > 0)",
    "pd.Index(s) * v, v - pd.Index(s), s.array + v",
]


@pytest.mark.parametrize("snippet", WITH_PANDAS)
def test_arithmetic_with_pandas_gives_what_pandas_would(device, snippet):
    v, x = distinct((7,)), distinct((7, 3))
    names = {"np": np, "pd": pd, "s": pd.Series(v[::-1]).where(v < 1), "f": pd.DataFrame(x**2)}
    expected = eval(snippet, {**names, "v": v, "x": x})
    got = eval(snippet, {**names, "v": device.distribute(v), "x": device.distribute(x)})
    for one, wanted in zip(got, expected, strict=True):
        assert type(one) is type(wanted)
        assert np.array_equal(one, wanted, equal_nan=True)


def test_pandas_updates_in_place_and_never_takes_a_mask_for_positions(device):
    v = device.distribute(np.arange(6.0))
    frame = pd.DataFrame({"a": np.ones(6)})
    frame["a"] += v
    frame["a"] /= v.max()
    assert frame["a"].tolist() == [(1 + i) / 5 for i in range(6)]
    with pytest.raises(TypeError, match=r"Pass np.asarray\(mask\)"):
        frame.iloc[v < 2]
    assert len(frame.iloc[np.asarray(v < 2)]) == 2
    with pytest.warns(UserWarning, match="operand's Series"):
        assert isinstance(frame["a"] / v.max(), pdev.Tensor)


def test_dates_compare_with_pandas_to_the_nanosecond(device):
    times = np.datetime64("2020-01-01", "ns") + np.arange(6)
    limit = pd.Timestamp(times[3])
    compare(device.distribute(times) >= limit, times >= limit)


def test_another_byte_order_is_never_written_as_the_devices_own(device):
    x = device.distribute(np.arange(6, dtype="<u2"))
    assert x.astype(">u2").tobytes() == np.arange(6, dtype=">u2").tobytes()
    with device:
        assert drop_in.ones(10**5, ">f4").tobytes() == np.ones(10**5, ">f4").tobytes()
        assert drop_in.array(np.ones(10**5, ">f4")).dtype == ">f4"
    with pytest.raises(TypeError, match="own byte order"):
        x.view(">u2")
    with pytest.warns(UserWarning, match="not the bytes of >u2"):
        assert x.max().astype(">u2") == 5


def test_a_reduction_has_the_methods_of_a_number(device):
    x = device.distribute(np.array([1.0, 2.5]))
    assert math.trunc(x.max()) == 2
    assert (x.min().is_integer(), x.max().is_integer()) == (True, False)


def test_a_users_own_take_may_count_a_mask(device):
    def take(mask):
        return np.asarray(mask, int).sum()

    assert take(device.distribute(np.arange(5)) > 1) == 3


def test_xarray_keeps_its_labels_with_a_global_array_on_the_left(device):
    a, labelled = np.arange(3.0), xr.DataArray([1, np.nan, 3], dims="t")
    x = device.distribute(a)
    for result, expected in [
        (x - labelled, a - labelled),
        (np.fmax(x, labelled), np.fmax(a, labelled)),
    ]:
        assert isinstance(result.data, pdev.GlobalArray)
        assert float(result.mean()) == float(expected.mean())
    with pytest.warns(UserWarning, match="operand's DataArray"):
        x.max() * labelled
    with pytest.warns(UserWarning, match="operand's DataArray"):
        compare(pdev.grad(lambda x: (x * labelled.fillna(2)).sum())(x), np.array([1.0, 2, 3]))


def test_a_write_to_a_row_is_not_lost_in_silence(device):
    x = device.distribute(np.arange(60.0).reshape(2, 6, 5))
    with pytest.warns(UserWarning, match="the global array did not change"):
        in_a_plain_module("ndimage.gaussian_filter(x[0], 1, output=x[1])", x)


def test_a_callback_runs_once_and_in_the_caller(device):
    def resampled(m):
        rng, seen = np.random.default_rng(0), []
        first, second = (np.apply_along_axis(rng.choice, 1, m) for _ in range(2))
        noise = np.piecewise(m, [m > 9], [lambda v: seen.append(len(v)) or rng.random(len(v))])
        third = np.apply_along_axis(lambda v: v.sort() or rng.choice(v), 0, -m.sum(0))
        return first, second, m + noise, m + third, np.array(seen)

    a = np.arange(24.0).reshape(6, 4)
    with device:
        compare(resampled(device.distribute(a)), resampled(a))


SCALAR_WAYS = """
[(e := x.sum().astype("f4")), operator.iadd(e, 1)]
[(e := x[2].copy().squeeze().T), operator.iadd(e, 1), {x[1].astype(int): 5}[1]]
[(e := x.sum().reshape(())), operator.iadd(e, 1), np.array([0.5] * x[3].astype(int))]
[np.outer(np.ones(2), np.arange(3), out=x.reshape(2, 3)), np.ones((6, 2)).sum(1, out=x * 1)]
[np.array(list(np.nditer(x.reshape(2, 3).T))), np.frombuffer(x.reshape(2, 3).T.tobytes("A"))]
[drop_in.random.RandomState(0).permutation((x > 1).sum()), drop_in.random.default_rng((x > 1).sum()).random()]
"""


@pytest.mark.parametrize("snippet", SCALAR_WAYS.strip().splitlines())
def test_scalars_and_small_arrays_behave_as_numpys(device, snippet):
    names = {"np": np, "operator": operator, "drop_in": drop_in}
    expected = eval(snippet, {**names, "x": np.arange(6.0)})
    compare(eval(snippet, {**names, "x": device.distribute(np.arange(6.0))}), expected)


def test_a_loop_over_a_vector_gets_numpys_scalars_and_sees_writes(device):
    def running(x, bump):
        seen = []
        for i, value in enumerate(x[1:]):
            seen.append(value)
            if i % 7 == 0:
                x[i + 2 :] += value
            if i % 40 == 3:
                bump(x)
        return seen

    def bump(x):
        x += 1

    a = np.arange(300.0)
    seen = running(device.distribute(a), pdev.function(bump))
    assert seen == running(a, bump) and {*map(type, seen)} == {np.float64}


def test_the_makers_can_be_pickled():
    for function in (drop_in.zeros, drop_in.meshgrid, drop_in.array, drop_in.random.rand):
        assert pickle.loads(pickle.dumps(function)) is function
