"""The cheaper calls that plans make for sums, stacked products and clipping, against NumPy."""

import numpy as np
import pytest

import parallel_device as pdev
from helpers import assert_same, check, distinct

LAYOUTS = [lambda x: x, lambda x: x.T, lambda x: x[::2]]


@pytest.mark.parametrize("reduce", [np.sum, np.mean])
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "complex128", "int8"])
def test_large_sums_over_any_axes(device, reduce, dtype):
    def reductions(x):
        return tuple(
            reduce(layout(x), axis, keepdims=keepdims)
            for layout in LAYOUTS
            for axis in (0, -1, 1, (1, 0), (2, 1), (0, 2), None)
            for keepdims in (False, True)
        )

    rng = np.random.default_rng(0)
    parts = [rng.integers(-2, 3, (40 + i, 30, 20)).astype(dtype) for i in range(len(device))]
    found = pdev.function(reductions)(device.pack(parts))
    for tensor, *expected in zip(found, *map(reductions, parts), strict=True):
        check(device, tensor, expected)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_large_sum_keeps_infinities_and_nans_to_their_own_rows(axis, dtype):
    x = np.ones((300, 100), dtype)
    x[1, 1], x[2, 2], x[3, 3] = np.inf, -np.inf, np.nan
    assert_same(pdev.function(lambda x: x.sum(axis))(x), x.sum(axis), exact=True)


@pytest.mark.parametrize("shape", [(3, 1000), (20, 1024), (3, 500_000), (200_000, 3)])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_large_sum_rounds_about_as_little_as_numpys(shape, axis):
    x = np.random.default_rng(0).random(shape, np.float32)
    exact = x.sum(axis, np.float64)
    ours = np.asarray(pdev.function(lambda x: x.sum(axis))(x))
    errors = [np.max(np.abs(total / exact - 1)) for total in (ours, x.sum(axis))]
    assert errors[0] < max(1e-6, 2 * errors[1])


@pytest.mark.parametrize("shape", [(30,), (1, 1, 30), (40, 20, 1), (20, 30), (20, 1)])
def test_the_gradient_of_what_is_broadcast_over_a_large_array(shape):
    x = distinct((40, 20, 30))
    for given in (x, np.asfortranarray(x)):
        found = pdev.function(pdev.grad(lambda b, x: np.sum(b * x)))(np.ones(shape), given)
        axes = tuple(i for i, n in enumerate((1,) * (3 - len(shape)) + shape) if n == 1)
        np.testing.assert_allclose(found, x.sum(axes).reshape(shape), atol=1e-9, strict=True)


@pytest.mark.parametrize("shape", [(4, 3, 5), (2, 3, 1, 5), (0, 3, 5), (2, 3, 0)])
@pytest.mark.parametrize("columns", [0, 1, 6])
def test_a_stack_of_matrices_times_one(device, shape, columns):
    def products(a, b):
        return a @ b, a[::-1] @ b, np.broadcast_to(a[:1], a.shape) @ b

    a, b = distinct(shape), distinct((shape[-1], columns), seed=1)
    for found, expected in zip(pdev.function(products)(*device.replicate((a, b))), products(a, b)):
        check(device, found, expected)


@pytest.mark.parametrize("shape", [(3, 40), (3000, 64), (64, 64, 64), (40,), (5, 3)])
def test_clipping_at_a_constant(device, shape):
    def clipped(x):
        return np.minimum(0.5, np.maximum(x, 0))

    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    x.flat[7] = np.nan
    check(device, pdev.function(clipped)(device.replicate(x)), clipped(x), exact=True)


@pytest.mark.parametrize("limits", [(0.5, 0.5), (0.5, 0.5 + 1e-12)], ids=["alike", "nearly alike"])
@pytest.mark.parametrize("shape", [(4, 32), (0, 40), (5, 3)])
def test_clipping_each_array_of_a_bucket(device, shape, limits):
    def clipped(x):
        totals = pdev.all_reduce((x, x * 2))
        return tuple(np.maximum(total, limit) for total, limit in zip(totals, limits))

    x = distinct((len(device), *shape))
    found = pdev.function(clipped)(device.pack(list(x)))
    for tensor, scale, limit in zip(found, (1, 2), limits, strict=True):
        check(device, tensor, np.maximum(scale * x.sum(0), limit), exact=True)
