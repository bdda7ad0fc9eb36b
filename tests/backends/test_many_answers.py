"""On a mix of types a replicated tensor is one value, even if an op has several right ones."""

import numpy as np
import pytest

import parallel_device as pdev
from backends.kinds import OtherSigns
from helpers import check, distinct

pdev.register_device_type("signs", OtherSigns())


@pytest.mark.parametrize("decorate", [lambda fn: fn, pdev.function], ids=["eager", "traced"])
@pytest.mark.parametrize(
    "fn",
    [
        lambda a: np.linalg.eigh(a @ a.T)[1],
        lambda a: np.linalg.svd(a, full_matrices=False).Vh,
        lambda a: np.linalg.qr(a.T).Q,
        lambda a: np.linalg.qr(a.T, mode="r"),
        lambda a: np.partition(a, 100),
        lambda a: np.argpartition(a, 100),
        lambda a: np.argsort(a > 0.5) + np.argsort(np.round(a, 1)),
        lambda a: np.unique_values((a * 50).astype(int)),
        lambda a: np.unique((a * 50).astype(int), sorted=False),
    ],
)
def test_a_mix_takes_one_of_several_right_answers(devices, fn, decorate):
    device, a = devices(["cpu:0", "signs:0"]), np.random.default_rng(0).random((3, 400))
    result = decorate(fn)(device.replicate(a))
    assert result.replicated
    check(device, pdev.per_device(result), [fn(a)] * 2)


@pytest.mark.parametrize("decorate", [lambda fn: fn, pdev.function], ids=["eager", "traced"])
def test_a_mix_differentiates_the_answer_that_it_took(devices, decorate):

    @decorate
    def loss(x):
        return pdev.global_sum(np.tanh(x @ np.linalg.eigh(pdev.all_reduce(x.T @ x))[1]))

    pdev.check_gradients(loss, devices(["cpu:0", "signs:0"]).shard(distinct((7, 3))))
