"""A global reduction is NumPy's answer for the shards concatenated along axis 0."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import parallel_device as pdev
from helpers import (
    arrays,
    assert_same,
    check,
    distinct,
    dtypes,
    forms,
    groups,
    parts_of,
    place,
    ragged,
    shapes,
)

NAMES = ["sum", "mean", "var", "std", "min", "max", "argmin", "argmax"]
every_reduction = pytest.mark.parametrize("name", NAMES)


def reduce_globally(name, t, **options):
    return getattr(pdev, f"global_{name}")(t, **options)


def check_global(device, name, parts, form="packed", **options):
    expected = getattr(np, name)(np.concatenate([np.atleast_1d(p) for p in parts]), **options)
    check(device, reduce_globally(name, place(device, parts, form), **options), expected)


@every_reduction
@given(groups, shapes(min_dims=1, min_side=1), dtypes, forms, st.booleans(), st.data())
def test_uneven_and_empty_shards(name, device, shape, dtype, form, keepdims, data):
    parts = parts_of(data.draw(ragged(len(device), shape)), dtype)
    rows = sum(map(len, parts))
    assume(rows)
    choices = [None, 0, -len(shape)]
    if not name.startswith("arg"):
        choices += [(0,), (-1, 0)] if len(shape) > 1 else [(0,)]
    options = {"axis": data.draw(st.sampled_from(choices)), "keepdims": keepdims}
    if name in ("var", "std"):
        options["ddof"] = data.draw(st.integers(0, min(2, rows - 1)))
    check_global(device, name, parts, form, **options)


@every_reduction
@pytest.mark.parametrize("axis", [None, 0])
def test_a_zero_dimensional_shard_is_one_element(devices, name, axis):
    check_global(devices(4), name, parts_of([()] * 4), axis=axis)


@every_reduction
def test_large_results(devices, name):
    check_global(devices(3), name, parts_of([(3, 40_001), (0, 40_001), (2, 40_001)]), axis=0)


@every_reduction
@pytest.mark.parametrize("axis", [None, 0])
def test_nan_propagates(devices, name, axis):
    parts = parts_of([(2, 3)] * 3)
    parts[1][1, 0] = parts[2][0, 0] = parts[2][1, 2] = np.nan
    check_global(devices(3), name, parts, axis=axis)


@pytest.mark.parametrize("name", ["min", "max", "argmin", "argmax"])
@pytest.mark.parametrize("value", [-np.inf, np.inf, 3.0])
def test_ties_go_to_the_first_and_an_empty_shard_never_wins(devices, name, value):
    check_global(devices(3), name, arrays([], [value, value], [value]))


def test_the_mean_is_not_the_mean_of_means(device):
    t = device.shard(np.arange(12).reshape(3, 4))
    check(device, t.mean(), [3.5, 9.5])
    check(device, pdev.global_mean(t), 5.5)
    check(device, pdev.global_mean(t, 0), np.arange(4.0, 8.0))


def test_more_devices_than_rows(devices):
    device = devices(4)
    check(device, pdev.global_max(device.shard([-3, -1, -2])), -1)


@pytest.mark.parametrize("count", [2, 5])
def test_variance_is_accurate_far_from_zero(devices, count):
    values = 1e9 + distinct((1001,))
    t = devices(count).shard(values)
    assert float(pdev.global_var(t)) == pytest.approx((values - 1e9).var(), rel=1e-6)
    assert float(pdev.global_std(t)) == pytest.approx((values - 1e9).std(), rel=1e-6)


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("sum", np.array([2**53, 1, 2]), 2**53 + 3),
        ("sum", np.array([120, 100, 110], "int8"), 330),
        ("sum", np.array([2048, 1, 1, 0], "float16"), np.float16(2050)),
        ("mean", np.full(4, 60000, "float16"), np.float16(60000)),
        ("mean", np.full(4, 2**62), 2.0**62),
        ("argmax", np.array([2**62, 2**62 + 1]), 1),
    ],
)
def test_no_precision_is_lost_on_the_way(device, name, values, expected):
    check(device, reduce_globally(name, device.shard(values)), expected, exact=True)


def test_no_rows_at_all(device):
    t = device.shard(np.zeros((0, 3)))
    check(device, pdev.global_sum(t, axis=0), np.zeros(3))
    with pytest.warns(RuntimeWarning):
        assert np.isnan(float(pdev.global_mean(t)))
    for name in ("min", "max", "argmin", "argmax"):
        with pytest.raises(ValueError):
            float(reduce_globally(name, t))


@every_reduction
def test_lengths_that_depend_on_data(devices, name):
    device, values = devices(3), np.array([4.0, -1, 7, -2, -3, -4, 1, 9, -5])
    t = device.shard(values)
    check(device, reduce_globally(name, t[t > 0]), getattr(np, name)(values[values > 0]))


@every_reduction
@pytest.mark.parametrize("where", ["host", "cpu:1", None])
def test_one_value_gets_the_plain_reduction(device, name, where):
    where, value = where or device, distinct((4, 3))
    result = reduce_globally(name, pdev.asarray(value, device=where), axis=0)
    check(where, result, getattr(np, name)(value, axis=0))


@every_reduction
def test_the_axis_must_exist_and_include_the_first(device, name):
    t = device.shard(np.ones((4, 3)))
    with pytest.raises(np.exceptions.AxisError):
        reduce_globally(name, t, axis=2)
    for axis in (1, -1):
        with pytest.raises(ValueError):
            reduce_globally(name, t, axis=axis)
    for axis in (0.0, [0], "0"):
        with pytest.raises(TypeError, match="axis must be None, an integer or a tuple"):
            reduce_globally(name, t, axis=axis)


def test_the_shards_must_join(device):
    with pytest.raises((ValueError, pdev.CollectiveError)):
        pdev.global_sum(device.pack(parts_of([(2, 3), (2, 1)])), axis=0)


@pytest.mark.parametrize("place", ["shard", "replicate"])
def test_many_single_precision_rows_are_summed_accurately(device, staged, place):
    x = getattr(device, place)(np.full((600_000, 2), 290.1, "f4"))
    mean, std = staged(lambda x: (pdev.global_mean(x, 0), pdev.global_std(x, 0)))(x)
    assert_same(mean, np.full(2, 290.1, "f4"), exact=True)
    assert_same(std, np.zeros(2, "f4"), exact=True)


def test_an_item_of_a_map_is_a_group_of_one(device):
    items = [np.arange(3.0), np.arange(5.0), np.ones(1)]
    assert device.map(lambda x: float(pdev.global_mean(x)), items) == [1, 2, 1]
