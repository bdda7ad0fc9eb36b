"""The layers that are made of other ops, beside NumPy and finite differences."""

import numpy as np
import pytest
from scipy.special import softmax

import parallel_device as pdev
from helpers import assert_same, distinct
from parallel_device import nn

Q, K, V = (distinct(shape, seed=i) / 3 for i, shape in enumerate([(5, 4, 3), (5, 6, 3), (5, 6, 2)]))
MASK = np.random.default_rng(0).random((4, 6)) < 0.7
MASK[:, 0] = True
IMAGES, FILTERS = distinct((5, 4, 4, 6)) / 3, distinct((3, 3, 2, 9), seed=1) / 3
SCALE, OFFSET = distinct((6,), seed=2), distinct((6,), seed=3)
LABELS = np.array([[0, -100, 2, 1]] * 5)


def attended(bias):
    return softmax(Q @ K.mT / np.sqrt(3) + bias, -1) @ V


def picked():
    chances = np.take_along_axis(softmax(Q, -1), np.maximum(LABELS, 0)[..., None], -1)[..., 0]
    return np.where(LABELS < 0, 0, -np.log(chances))


def grouped():
    filters = np.zeros((3, 3, 6, 9))
    for i in range(3):
        filters[:, :, 2 * i : 2 * i + 2, 3 * i : 3 * i + 3] = FILTERS[..., 3 * i : 3 * i + 3]
    return np.asarray(nn.conv2d(IMAGES, filters, 2, "same"))


def normalised(x):
    return (x - x.mean((0, 1, 2))) / np.sqrt(x.var((0, 1, 2)) + 1e-5) * SCALE + OFFSET


# A function, the arguments that are cut along their first axis, and the answer.
CASES = {
    "attention": (nn.attention, [Q, K, V], attended(0)),
    "causal": (
        lambda *x: nn.attention(*x, mask=MASK, causal=True),
        [Q, K, V],
        attended(np.where(np.tril(MASK), 0, -np.inf)),
    ),
    "added mask": (lambda *x: nn.attention(*x, mask=MASK * 2.0), [Q, K, V], attended(MASK * 2)),
    "ignore": (lambda *x: nn.sparse_softmax_cross_entropy(*x, ignore=-100), [Q, LABELS], picked()),
    "groups": (lambda x: nn.conv2d(x, FILTERS, 2, "same", groups=3), [IMAGES], grouped()),
    "batch norm": (lambda x: nn.batch_norm(x, SCALE, OFFSET)[0], [IMAGES], normalised(IMAGES)),
    "channels first": (
        lambda x: nn.batch_norm(x, SCALE, OFFSET, axis=1)[0],
        [IMAGES.swapaxes(1, 3)],
        normalised(IMAGES).swapaxes(1, 3),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(devices, name):
    (fn, arrays, expected), device = CASES[name], devices(3)
    assert_same(np.asarray(fn(*arrays)), expected)
    assert_same(device.gather(device.run(fn, *device.shard(arrays))), expected)
    for place in device.shard, device.distribute:
        assert_same(device.gather(pdev.function(fn)(*place(arrays))), expected)
        pdev.check_gradients(fn, *place(arrays))


@pytest.mark.parametrize("padding", [-np.inf, np.inf, np.nan])
def test_an_ignored_row_has_no_gradient_whatever_its_logits(device, padding):
    def loss(logits):
        return nn.sparse_softmax_cross_entropy(logits, np.array([1, -100]), ignore=-100).sum()

    logits = device.replicate(np.array([[0.0, 0.0], [padding, padding]]))
    for fn in pdev.value_and_grad(loss), pdev.function(pdev.value_and_grad(loss)):
        value, gradient = fn(logits)
        assert np.isclose(value, np.log(2)) and gradient.tolist() == [[0.5, -0.5], [0, 0]]
    if padding < 0:
        second = pdev.grad(lambda x: pdev.grad(loss)(x)[:, 0].sum())(logits)
        assert second.tolist() == [[0.25, -0.25], [0, 0]]


def test_attention_with_nothing_to_see_and_in_float16():
    blind = pdev.value_and_grad(lambda q: nn.attention(q, K, V, mask=np.zeros(6, bool)).sum())(Q)
    assert blind[0] == 0 and not blind[1].any()
    large = np.full((2, 64), 200, "f2")
    assert_same(np.asarray(nn.attention(large, large, large)), large)


def test_batch_norm_gives_its_statistics(device):
    _, mean, variance = nn.batch_norm(device.shard(IMAGES + 1e6), SCALE, OFFSET)
    assert mean.replicated and np.allclose(mean, 1e6 + IMAGES.mean((0, 1, 2)), 0, 1e-8)
    assert np.allclose(variance, IMAGES.var((0, 1, 2)))


@pytest.mark.parametrize(
    ("place", "replicated"),
    [
        ("shard", False),
        ("distribute", False),
        ("distribute", True),
        ("replicate", False),
        ("replicate", True),
    ],
)
def test_dropout(device, staged, place, replicated):
    with device:
        rng = pdev.random.default_rng(0, replicated=replicated)
    x, drop = getattr(device, place)(np.ones((100, 50), "f4")), staged(nn.dropout)
    first, second = drop(x, 0.2, rng), drop(x, 0.2, rng)
    assert type(first) is type(x * 1) and getattr(first, "replicated", 0) == (place == "replicate")
    first, second = (
        device.gather(y) if place == "shard" else np.asarray(y) for y in (first, second)
    )
    assert first.dtype == "f4" and np.unique(first).tolist() == [0, 1.25]
    assert abs(first.mean() - 1) < 0.03
    assert (first != second).mean() > 0.25 and (first[:50] != first[50:]).mean() > 0.25


def test_dropout_at_the_ends_and_of_a_global_array_on_any_number_of_devices(devices):
    masks = []
    for count in 1, 3:
        with devices(count) as device:
            rng = pdev.random.default_rng(0)
            masks.append(np.asarray(nn.dropout(device.distribute(Q, 1), 0.5, rng)))
    assert_same(*masks)
    assert_same(np.asarray(nn.dropout(Q, 0, rng)), Q)
    assert not nn.dropout(Q, 1, np.random.default_rng(0)).any()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ("attention(Q, V, V)", ValueError, r"\(5, 4, 3\), \(5, 6, 2\)"),
        ("attention(Q, K, V, mask=MASK * 1)", TypeError, "not int64"),
        ("dropout(Q, 1.5, np.random.default_rng())", ValueError, "from 0 to 1"),
        ("dropout(Q, 0.5, 7)", TypeError, "generator"),
        ("dropout(device.shard(Q), 0.5, pdev.random.default_rng(0))", ValueError, "one stream"),
        ("batch_norm(IMAGES, SCALE[:3], OFFSET)", ValueError, r"\(3,\) and \(6,\)"),
        ("conv2d(IMAGES, FILTERS, groups=2)", ValueError, "in 2 groups"),
    ],
)
def test_bad_input(device, call, error, message):
    with pytest.raises(error, match=message):
        eval(f"nn.{call}")


@pytest.mark.parametrize("product", [np.matmul, np.dot, lambda a, b: np.einsum("ij,jk", a, b)])
def test_a_float16_product_is_rounded_once(device, staged, product):
    a, b = (np.random.default_rng(i).integers(9, size=(300, 300)).astype("f2") for i in range(2))
    found = np.asarray(staged(product)(device.distribute(a), b))
    assert_same(found, (a.astype("f4") @ b.astype("f4")).astype("f2"), exact=True)
