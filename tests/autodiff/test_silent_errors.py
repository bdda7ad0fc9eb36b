"""Gradients that are right, or that say that they may not be."""

import math
import sys
import warnings

import numpy as np
import pytest

import parallel_device as pdev
from helpers import assert_same, distinct

U = np.array([1.0, 2.0, 3.0])


def assigned(u):
    work = np.zeros(3)
    work[:] = u * u
    return (work * u).sum()


def by_element(u):
    work = np.zeros(3)
    for i in range(3):
        work[i] = u[i] ** 2
    return (work * u).sum()


def through_math(u):
    return math.exp(u[0]) * u.sum()


def through_a_list(u):
    return (np.array([u[0], u[1], u[2]]) * u).sum()


@pytest.mark.parametrize("fn", [assigned, by_element, through_math, through_a_list])
def test_a_hidden_conversion_warns_at_its_line(device, fn):
    with pytest.warns(UserWarning, match="converted to a NumPy array") as caught:
        pdev.grad(fn)(device.replicate(U))
    first = fn.__code__.co_firstlineno
    assert [(x.filename, first < x.lineno <= first + 3) for x in caught] == [(__file__, True)]


@pytest.mark.parametrize(
    "constant",
    [
        lambda t: t.numpy(),
        lambda t: t[0].item(),
        pdev.stop_gradient,
        lambda t: np.asarray(pdev.stop_gradient(t)),
        lambda t: np.asarray(t > 0),
    ],
)
def test_a_constant_that_is_meant_is_quiet(device, constant):
    found = pdev.grad(lambda u: (constant(u * u) * u).sum())(device.replicate(U))
    assert_same(found, np.broadcast_to(np.asarray(constant(pdev.asarray(U * U)), float), 3))


def test_reading_the_loss_is_quiet(device):
    u = device.replicate(U)
    with pdev.GradientTape() as tape:
        tape.watch(u)
        loss = (2 * u * u).sum()
        assert float(loss) == 28
    assert_same(tape.gradient(loss, u), 4 * U)


def rebuilt_by_svd(a):
    u, s, vt = np.linalg.svd(a)
    return ((u * s) @ vt)[0, 1]


def rebuilt_by_eigh(a):
    values, vectors = np.linalg.eigh(a)
    return ((vectors * values) @ vectors.T)[1, 0]


@pytest.mark.parametrize("fn", [rebuilt_by_svd, rebuilt_by_eigh])
def test_repeated_values_warn(device, staged, fn):
    with pytest.warns(RuntimeWarning, match="repeated"):
        staged(pdev.grad(fn))(device.replicate(np.eye(2))).numpy()


def test_repeated_values_alone_have_a_gradient(device):
    found = pdev.grad(lambda a: np.linalg.svdvals(a).sum())(device.replicate(np.eye(2)))
    assert_same(found, np.eye(2))


def test_a_jacobian_across_devices_has_the_true_blocks(device):
    x = device.shard(np.arange(4.0))
    with pdev.GradientTape() as tape:
        tape.watch(x)
        y = x - pdev.global_mean(x)
    for block in device.unpack(tape.jacobian(y, x)):
        assert_same(block, np.eye(2) - 0.25)


@pytest.mark.parametrize("place", ["shard", "replicate"])
def test_half_precision_gradients_are_summed_in_single(device, staged, place):
    x = getattr(device, place)(np.zeros((10_000, 4), np.float16))
    bias = device.replicate(np.zeros(4, np.float16))
    found = staged(pdev.grad(lambda b, x: pdev.global_mean(x + b)))(bias, x)
    assert_same(found, np.full(4, 0.25, np.float16))


def test_a_half_precision_value_that_is_used_many_times(device):
    found = pdev.grad(lambda w: sum(w * 0 + w for _ in range(2100)))(np.float16(0))
    assert_same(found, np.float16(2100))


@pytest.mark.parametrize(
    ("reduction", "values"),
    [
        (pdev.global_std, [2.0, 2.0, 2.0]),
        (pdev.global_max, [1.0, np.nan, 3.0]),
        (pdev.global_min, [np.nan, 1.0, np.nan]),
        (pdev.global_max, [3.0, 1.0, 3.0]),
        (pdev.global_max, [np.inf, 1.0, np.inf]),
    ],
)
def test_conventions_do_not_depend_on_placement(device, staged, reduction, values):
    gradient, values = staged(pdev.grad(reduction)), np.array(values)
    whole = gradient(device.replicate(values)).numpy()
    assert np.isfinite(whole).all()
    assert_same(device.gather(gradient(device.shard(values))), whole)


def test_a_nan_in_the_backward_pass_names_the_forward_op(device, staged):
    def fn(x):
        return np.where(x > 0, np.sqrt(x), 0).sum()

    with pytest.warns(RuntimeWarning, match="in the gradient of sqrt") as caught:
        staged(pdev.grad(fn))(device.replicate(np.zeros(2))).numpy()
    assert {x.lineno for x in caught} == {fn.__code__.co_firstlineno + 1}


def test_an_error_in_the_backward_pass_names_the_forward_op(device):
    x = device.replicate(np.zeros(2))
    with pdev.GradientTape() as tape, np.errstate(all="raise"):
        tape.watch(x)
        y, line = np.sqrt(x), sys._getframe().f_lineno
    with np.errstate(all="raise"), pytest.raises(FloatingPointError) as caught:
        tape.gradient(y, x).numpy()
    assert f"in the gradient of sqrt, at {__file__}:{line}" in caught.value.__notes__[0]


def test_an_index_array_is_read_when_it_is_used(device):
    x, i = device.replicate(distinct((5,))), np.array(1)
    with pdev.GradientTape() as tape, warnings.catch_warnings(action="error"):
        tape.watch(x)
        y = np.roll(x, i)[i:].sum()
        i += 2
    assert_same(tape.gradient(y, x), np.array([1.0, 1, 1, 1, 0]))


@pytest.mark.parametrize("staged", [lambda fn: fn, pdev.function], ids=["eager", "traced"])
def test_a_write_between_two_blocks_of_a_tape_is_off_it(device, staged):
    def scale(y):
        y *= 5

    x, tape = device.replicate(np.ones(3)), pdev.GradientTape()
    with tape:
        tape.watch(x)
        y = 10 * x
    staged(scale)(y)
    with tape:
        loss = (x + y).sum()
    assert tape.gradient(loss, x).tolist() == [1, 1, 1]
