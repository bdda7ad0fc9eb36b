"""The optimisers, beside their algorithms in NumPy. The benchmarks run PyTorch itself."""

import collections
import dataclasses
import math

import numpy as np
import pytest

import parallel_device as pdev
from helpers import assert_same, distinct
from parallel_device import optim

X, Y = distinct((9, 5)) / 3, distinct((9, 2), seed=1) / 3
START = {"w": distinct((5, 2), seed=2) / 3, "b": np.zeros(2)}


def cosine(count):
    return 0.05 * (
        count / 10 if count < 10 else (1 + math.cos(math.pi * min(count - 10, 80) / 80)) / 2
    )


def serial(
    name,
    rate,
    steps,
    momentum=0,
    nesterov=False,
    weight_decay=0,
    clip_norm=np.inf,
    betas=(0.9, 0.999),
):
    p, first, second = np.append(START["w"], START["b"]), 0, 0
    for t in range(1, steps + 1):
        error = 2 * (X @ p[:10].reshape(5, 2) + p[10:] - Y) / Y.size
        g, lr = np.append(X.T @ error, error.sum(0)), rate(t - 1)
        g = g * min(1, clip_norm / (np.linalg.norm(g) + 1e-6))
        if name == "SGD":
            g = g + weight_decay * p
            first = momentum * first + g
            p = p - lr * (g + momentum * first if nesterov else first)
        else:
            first = betas[0] * first + (1 - betas[0]) * g
            second = betas[1] * second + (1 - betas[1]) * g * g
            step = first / (1 - betas[0] ** t) / (np.sqrt(second / (1 - betas[1] ** t)) + 1e-8)
            p = p * (1 - lr * weight_decay) - lr * step
    return p


class Run:
    def __init__(self, device, place, name, rate, **options):
        self.params = pdev.tree_map(lambda x: pdev.Variable(getattr(device, place)(x)), START)
        self.optimizer = getattr(optim, name)(self.params, rate, **options)
        self.x, self.y = device.distribute([X, Y])

    def step(self):
        with pdev.GradientTape() as tape:
            loss = ((self.x @ self.params["w"] + self.params["b"] - self.y) ** 2).mean()
        self.optimizer.step(tape.gradient(loss, self.params))
        return loss

    def weights(self):
        return np.append(*map(np.asarray, self.params.values()))


@pytest.mark.parametrize("place", ["replicate", "distribute"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.8, "weight_decay": 0.1, "clip_norm": 0.5}),
        ("SGD", {"momentum": 0.8, "nesterov": True}),
        ("Adam", {"betas": (0.7, 0.95)}),
        ("AdamW", {"weight_decay": 0.2, "clip_norm": 0.5}),
    ],
)
def test_a_hundred_steps(devices, staged, place, name, options):
    is_scheduled = "clip_norm" in options
    rate = optim.warmup_cosine(0.05, 10, 90) if is_scheduled else 0.01
    run = Run(devices(3), place, name, rate, **options)
    step = staged(run.step)
    for _ in range(100):
        step()
    expected = serial(name, cosine if is_scheduled else lambda _: 0.01, 100, **options)
    np.testing.assert_allclose(run.weights(), expected, 1e-9)
    for x in pdev.tree_leaves(run.optimizer.state)[1:]:
        assert isinstance(x, pdev.Variable)
        assert isinstance(x, pdev.GlobalArray) == (place == "distribute")


@pytest.mark.parametrize("place", ["replicate", "distribute"])
def test_resuming_on_another_number_of_devices(devices, tmp_path, place):
    first, second = (
        Run(devices(n), place, "AdamW", optim.warmup_cosine(0.05, 10, 90)) for n in (2, 3)
    )
    for _ in range(5):
        first.step()
    pdev.save(tmp_path, [first.params, first.optimizer.state])
    pdev.restore(tmp_path, [second.params, second.optimizer.state])
    assert_same(*(np.array([float(run.step()) for _ in range(10)]) for run in (second, first)))


def test_a_rate_that_is_set_between_traced_steps(device):
    run = Run(device, "replicate", "SGD", 0.1)
    step = pdev.function(run.step)
    for count in range(4):
        run.optimizer.rate = 0.1 / (1 + count)
        step()
    assert_same(run.weights(), serial("SGD", lambda count: 0.1 / (1 + count), 4))


def test_float16_keeps_epsilon_and_small_squares(device, staged):
    w = pdev.Variable(device.replicate(np.ones(3, "f2")))
    optimizer = optim.AdamW(
        w, lambda count: 0.25 + 0 * count, weight_decay=0, eps=2e-8, clip_norm=1e5
    )
    staged(optimizer.step)(np.array([0, 1e-5, 6e4], "f2"))
    assert_same(w.numpy(), np.array([1, 0.7505, 0.75], "f2"), exact=True)


def test_per_device_variables(device):
    w = pdev.Variable(device.shard(np.ones(3, "f4")))
    optim.SGD([w], 1, clip_norm=1).step([device.shard(np.array([2, 3, 6], "f4"))])
    assert_same(device.gather(w), np.array([5, 4, 1], "f4") / 7)


def test_the_norm_counts_each_value_once(devices):
    device = devices(3)
    tree = [device.replicate(X), {"a": device.distribute(Y), "b": device.shard(Y * 1j)}, None, X]
    assert np.isclose(pdev.global_norm(tree), np.sqrt(2 * (X**2).sum() + 2 * (Y**2).sum()))
    assert pdev.global_norm(np.full(4, 3e4, "f2")) == 6e4 and pdev.global_norm({}) == 0


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_a_float32_norm_whose_squares_do_not_fit(device, size):
    x = np.full(2, size, "f4")
    norm = pdev.global_norm([device.replicate(x), device.distribute(x)])
    assert norm.dtype == np.float32 and np.isclose(norm, 2 * size, atol=0)


@pytest.mark.parametrize("size", [1e20, 3e38])
@pytest.mark.parametrize("staged", [lambda fn: fn, pdev.function])
def test_huge_float32_gradients_are_clipped(device, staged, size):
    w = pdev.Variable(device.distribute(np.zeros(4, "f4")))
    staged(optim.SGD(w, 1.0, clip_norm=2.0).step)(device.distribute(np.full(4, size, "f4")))
    np.testing.assert_allclose(np.asarray(w), -1, rtol=1e-5)


@pytest.mark.parametrize(
    ("grads", "message"),
    [
        ("{'a': [g, None], 'b': g}", r"params\['a'\]\[1\] is None"),
        (
            "{'a': [g], 'b': g}",
            r"params\['a'\] must have the items \[0, 1\], and has the items \[0\]",
        ),
        ("{'a': [g, g], 'c': g}", r"\['a', 'b'\].*\['a', 'c'\]"),
        ("{'a': g, 'b': g}", r"params\['a'\].*one array"),
        ("{'a': [g, g], 'b': g[:1]}", r"params\['b'\] must have shape \(2,\), and has \(1,\)"),
        ("{'a': [g, g], 'b': device.pack([g, g])}", r"params\['b'\] is per-device"),
    ],
)
def test_wrong_gradients_name_the_leaf_and_change_nothing(device, grads, message):
    params = pdev.tree_map(
        pdev.Variable, device.replicate({"a": [np.ones(2)] * 2, "b": np.ones(2)})
    )
    optimizer = optim.Adam(params)
    with pytest.raises(ValueError, match=message):
        optimizer.step(eval(grads, {"g": np.ones(2), "device": device}))
    assert all(x.tolist() == [1, 1] for x in pdev.tree_leaves(params))
    assert optimizer.state["count"] == 0


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ("SGD({'w': X}, 0.1)", TypeError, r"params\['w'\].*ndarray"),
        ("SGD([w, [w]], 0.1)", ValueError, r"params\[0\] and params\[1\]\[0\] are one"),
        ("SGD({}, 0.1)", ValueError, "no variable"),
        ("SGD(w, -1)", ValueError, "rate"),
        ("SGD(w, '0.1')", TypeError, "rate"),
        ("SGD(w, 0.1, nesterov=True)", ValueError, "momentum"),
        ("Adam(w, betas=(0.9, 1))", ValueError, r"betas\[1\]"),
        ("AdamW(w, clip_norm=np.nan)", ValueError, "clip_norm"),
        ("warmup_cosine(1, 10, 5)", ValueError, "warmup is 10"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        eval(f"optim.{call}", globals() | {"w": pdev.Variable(1.0)})


# Trees


@dataclasses.dataclass
class Layer:
    w: object
    power: int = dataclasses.field(default=2, metadata={"static": True})


class Stack:
    def __init__(self, layers, activation):
        self.layers, self.activation = layers, activation


pdev.register_tree(Stack, lambda x: (x.layers, x.activation), lambda f, layers: Stack(layers, f))


def total(model):
    return sum(model.activation(layer.w**layer.power).sum() for layer in model.layers)


def test_static_parts_are_structure(staged):
    slope = staged(pdev.grad(total))
    for power, activation, expected in (2, abs, 6), (3, abs, 27), (3, np.negative, -27):
        found = slope(Stack([Layer(np.array([3.0]), power)], activation))
        assert (found.activation, found.layers[0].power) == (activation, power)
        assert pdev.tree_leaves(found) == [expected]
    with pytest.raises(ValueError, match=r"'power': 2.*'power': 3"):
        pdev.tree_map(np.add, Layer(1, 2), Layer(1, 3))
    with pytest.raises(TypeError, match="static part of a Layer must be hashable"):
        pdev.function(lambda layer: layer.w)(Layer(X, [2]))


def test_a_model_of_its_own_class_is_trained_and_saved(device, tmp_path):
    model, other = (Stack([Layer(pdev.Variable(device.distribute(np.ones(3))))], abs) for _ in "ab")
    optim.SGD(model, 0.25).step(pdev.grad(total)(model))
    pdev.save(tmp_path, model)
    assert pdev.restore(tmp_path, other).activation is abs
    assert other.layers[0].w.tolist() == [0.5] * 3


def test_a_checkpoint_that_holds_a_static_field_is_restored(tmp_path):
    pdev.save(tmp_path, {"w": pdev.Variable(5.0), "power": 2})
    assert pdev.restore(tmp_path, Layer(pdev.Variable(0.0))).w == 5


def test_a_saved_graph_holds_only_for_its_static_fields(tmp_path):
    pdev.function(lambda layer: layer.w**layer.power).trace(Layer(X)).save(tmp_path / "f")
    loaded = pdev.load_function(tmp_path / "f")
    assert_same(np.asarray(loaded(Layer(X))), X**2)
    with pytest.raises(pdev.TraceError, match="was 2 when traced"):
        loaded(Layer(X, 3))


def test_bad_registrations():
    with pytest.raises(ValueError, match="dict has its place"):
        pdev.register_tree(dict, len, len)
    pdev.register_tree(kind := type("Box", (), {}), lambda _: [1, 2], len)
    with pytest.raises(TypeError, match=r"Box must return \(children, static\)"):
        pdev.tree_leaves(kind())


@pytest.mark.parametrize("shape", [(1, 1, 4, 8), (2, 5)])
def test_state_is_cut_as_its_weight_is_when_some_parts_are_empty(devices, staged, shape):
    w = pdev.Variable(devices(3).distribute(np.ones(shape)))
    staged(optim.Adam([w], 0.1, eps=0).step)([np.full(shape, 3.0)])
    np.testing.assert_allclose(w, np.full(shape, 0.9))


def test_clipping_counts_one_gradient_for_each_device_that_takes_it(devices):
    device = devices(3)
    w = pdev.Variable(device.shard(np.ones(6)))
    optim.SGD([w], 1, clip_norm=1).step([np.ones(2)])
    np.testing.assert_allclose(device.unpack(w), np.full((3, 2), 1 - 6**-0.5), rtol=1e-5)


def test_mistakes_that_would_go_unseen_are_refused(device):
    ours, theirs = collections.namedtuple("P", "a b"), collections.namedtuple("Q", "b a")
    params = ours(*[pdev.Variable(device.replicate(np.zeros(1))) for _ in "ab"])
    optimizer = optim.SGD(params, 1)
    with pytest.raises(ValueError, match=r"must have the fields \('a', 'b'\)"):
        optimizer.step(theirs(np.ones(1), np.ones(1)))
    with pytest.raises(AttributeError, match="not its lr"):
        optimizer.lr = 0.1
    with pytest.raises(ValueError, match="rate must be 0 or more"):
        optimizer.rate = -1
    with pytest.raises(ValueError, match="clip_norm=0"):
        optim.SGD(params, 1, clip_norm=0)


@dataclasses.dataclass
class Scaled:
    w: object
    n: object = dataclasses.field(default=1, metadata={"static": True})


def test_a_trace_sees_the_type_of_a_static_field_and_attributes_that_are_no_fields(device):
    x = device.replicate(np.array([100], "i1"))
    product = pdev.function(lambda layer: layer.w * layer.n)
    assert [product(Scaled(x, n)).item() for n in (2, 2.0)] == [-56, 200]
    shifted = pdev.function(lambda layer: layer.w + layer.shift)
    for shift in (1, 5, np.ones(1), np.zeros(1)):
        layer = Scaled(x)
        layer.shift = shift
        assert shifted(layer).item() == 100 + shift


def test_an_array_that_is_no_field_is_reported():
    layer = Scaled(pdev.Variable(np.ones((1, 2))))
    layer.other = pdev.Variable(np.ones((2, 1)))
    with pytest.warns(UserWarning, match="Scaled.other is no field"):
        pdev.grad(lambda layer: (layer.w @ layer.other).sum())(layer)
    with pytest.warns(UserWarning, match="Scaled.other is no field"):
        optim.SGD([layer], 1)
    with pytest.raises(pdev.GradientError, match=r"\['heads'\] is 4.*static"):
        pdev.grad(lambda x: x["w"].sum())({"w": np.ones(2), "heads": 4})
