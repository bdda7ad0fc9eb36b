"""`grad` and its kin, gradients that users supply, and the checker."""

import math

import numpy as np
import pytest

import parallel_device as pdev
from helpers import arrays, assert_same, check, program, run_python

X = np.array([1.0, 2.0, 3.0])


# grad and value_and_grad


def test_grad_takes_numbers_arrays_and_structures(staged):
    assert float(staged(pdev.grad(pdev.grad(lambda x: x**3)))(2.0)) == 12
    assert_same(pdev.grad(np.sum)([1.0, 2.0]), [1.0, 1])

    def loss(params, x, scale=1):
        return scale * (params["w"] @ x + params["b"][0])

    params = {"w": X, "b": (np.float32(1), 5.0)}
    for_x, found = staged(pdev.grad(loss, argnums=(-1, 0)))(params, 2 * X, scale=10)
    assert_same(for_x, 10 * X)
    pdev.tree_map(assert_same, found, {"w": 20 * X, "b": (np.float32(10), 0.0)})


def test_value_and_grad_with_something_more(device, staged):
    def loss(w, x):
        return pdev.global_sum(w * x), {"largest": x.max()}

    x = device.shard(X)
    (value, more), g = staged(pdev.value_and_grad(loss, has_aux=True))(2.0, x)
    assert (float(value), float(g)) == (12, 6)
    check(device, more["largest"], [2.0, 3.0])
    g, more = pdev.grad(loss, 1, has_aux=True)(2.0, x)
    check(device, g, arrays([2.0, 2], [2.0]))
    assert list(more) == ["largest"]


def test_only_the_argument_itself_is_differentiated():
    w = pdev.Variable(3.0)
    assert float(pdev.grad(lambda a, b: a * b * w)(w, w)) == 9
    # The inner derivative is of y alone, though y has the value of x.
    assert float(pdev.grad(lambda x: x * pdev.grad(lambda y: x + y)(x))(1.0)) == 1


def test_grads_function_may_change_its_arguments():
    def loss(params):
        params["w"] = params["w"] ** 2
        params["b"] *= 3
        return params["w"] + params["b"]

    given = {"w": pdev.asarray(X), "b": pdev.asarray(X)}
    pdev.tree_map(assert_same, pdev.grad(loss)(given), {"w": 2 * X, "b": 3 + 0 * X})
    pdev.tree_map(assert_same, given, {"w": X, "b": X})


def test_grad_of_a_plain_number_warns():
    with pytest.warns(UserWarning, match="plain number|converted") as caught:
        assert float(pdev.grad(math.sin)(1.0)) == 0
    assert any("plain number" in str(warning.message) for warning in caught)


def test_bad_calls_of_grad(device):
    with pytest.raises(pdev.GradientError, match="a source has dtype int64"):
        pdev.grad(np.sin)(1)
    with pytest.raises(TypeError, match="argnums is 1, but there are 1 arguments"):
        pdev.grad(np.sin, 1)(1.0)
    with pytest.raises(TypeError, match="has_aux"):
        pdev.grad(np.sin, has_aux=True)(1.0)
    with pytest.raises(pdev.GradientError, match="global_mean"):
        pdev.grad(lambda w: (w * device.shard(X)).mean())(1.0)


def test_stop_gradient_keeps_values_and_structure(device, staged):
    def loss(x):
        stopped = pdev.stop_gradient({"x": x, "scale": 2})
        return x * stopped["x"] * stopped["scale"]

    check(device, staged(pdev.grad(loss))(device.shard(X)), [2 * X[:2], 2 * X[2:]])


def test_identity_n_passes_each_gradient_to_its_own_input(staged):
    @staged
    def slopes(a, b):
        with pdev.GradientTape() as tape:
            _, second = pdev.identity_n([a, b])
        return tape.gradient(second, [a, b])

    for_a, for_b = slopes(pdev.Variable(1.0), pdev.Variable(2.0))
    assert (for_a, float(for_b)) == (None, 1)


def test_gradients_at_singular_points_are_zero(device, staged):
    zero = device.replicate(np.zeros(2, np.float32))
    for fn in pdev.nn.relu, np.linalg.norm:
        check(device, staged(pdev.grad(fn))(zero), np.zeros(2, np.float32))
    for g in staged(pdev.grad(pdev.div_no_nan, (0, 1)))(zero + 1, zero):
        check(device, g, np.zeros(2, np.float32))


# custom_gradient and register_op


@pdev.custom_gradient
def custom_product(a, b):
    return a * b, lambda g: (g * b.conj(), g * a.conj())


registered_product = pdev.register_op(
    "product", np.multiply, lambda g, result, a, b: (g * np.conj(b), g * np.conj(a))
)


def test_a_custom_gradient_replaces_the_real_one(device, staged):
    @pdev.custom_gradient
    def exp(x):
        return np.exp(x), lambda g: g

    assert_same(exp(X), np.exp(X))
    value, g = staged(pdev.value_and_grad(exp))(device.pack([1.0, 2.0]))
    check(device, value, [np.e, np.e**2])
    check(device, g, [1.0, 1.0])


@pytest.mark.parametrize("product", [custom_product, registered_product])
@pytest.mark.parametrize("home", ["host", "cpu:2", "parallel"])
@pytest.mark.parametrize("x", [X, X + 1j, np.array([2.0, 2.0])])
def test_each_device_returns_its_part_and_the_library_sums(device, staged, product, home, x):
    def loss(w, x):
        return pdev.global_sum(abs(product(product(w, w), x)) ** 2)

    w = pdev.asarray(0.5, device=device if home == "parallel" else home)
    g = staged(pdev.grad(loss))(w, device.shard(x))
    assert g.device == w.device
    assert_same(g, 4 * 0.5**3 * (abs(x) ** 2).sum())
    pdev.check_gradients(staged(pdev.grad(loss, (0, 1))), w, device.shard(x))


def test_a_rule_that_sums_by_itself_is_not_summed_again(device, staged):
    @pdev.custom_gradient
    def copies(w):
        return pdev.per_device(w), pdev.all_reduce

    x = device.shard(X)
    g = staged(pdev.grad(lambda w: pdev.global_sum(copies(w) * x)))(device.replicate(1.0))
    check(device, g, 6.0)


def test_a_nonlinear_rule_sees_the_whole_gradient(device, staged):
    @pdev.custom_gradient
    def clipped(w):
        return w, lambda g: np.minimum(g, 4)

    x = device.shard(X)  # each device's part is 3
    g = staged(pdev.grad(lambda w: pdev.global_sum(clipped(w) * x)))(device.replicate(1.0))
    check(device, g, 4.0)


def test_a_custom_gradient_takes_and_gives_structures(staged):
    @pdev.custom_gradient
    def fn(params, power, pair, *, scale):
        def backward(g):
            assert (g["unused"].shape, g["place"].dtype) == ((3,), np.int64)
            by_key = {"b": None, "a": scale * g["y"] + g["unused"]}
            return by_key, None, [None, power * g["y"]]

        return {"y": params["a"] * 1, "unused": params["b"], "place": pair[1].argmax()}, backward

    def loss(params, pair):
        return fn(params, 7, pair, scale=10)["y"]

    found = staged(pdev.grad(loss, (0, 1)))({"a": X, "b": X}, (X, X))
    pdev.tree_map(assert_same, found, ({"a": 10 + 0 * X, "b": 0 * X}, (0 * X, 7 + 0 * X)))


@pytest.mark.parametrize("packed", [lambda g: g, lambda g: (g,)])
@pytest.mark.parametrize(
    "structure", [lambda x: x, lambda x: (x,), lambda x: [x, x], lambda x: {"x": x}]
)
def test_the_gradient_of_a_lone_argument_needs_no_tuple(packed, structure):
    @pdev.custom_gradient
    def fn(argument):
        return pdev.asarray(0.0), lambda g: packed(structure(5 * g))

    assert pdev.tree_map(float, pdev.grad(fn)(structure(pdev.asarray(1.0)))) == structure(5.0)


def test_a_custom_gradient_sees_its_arguments_as_they_were():
    @pdev.custom_gradient
    def counted(calls, total, a):
        calls.assign_add(1)
        total += 1
        return a * a, lambda g: (None, None, 2 * g * a)

    w, calls, total = pdev.Variable(X), pdev.Variable(0, trainable=False), pdev.zeros(1)
    with pdev.GradientTape() as tape:
        y = counted(calls, total, w)
    w -= 1
    assert_same(tape.gradient(y, w), 2 * X)
    assert (int(calls), total.item()) == (1, 1)


def test_a_captured_tensor_is_an_error_only_if_its_gradient_is_needed():
    w, x = pdev.Variable(2.0), pdev.Variable(3.0)

    @pdev.custom_gradient
    def scaled(a):
        return a * w, lambda g: g * w

    @pdev.custom_gradient
    def logged(a):
        assert float(w * w) == 4
        return a, lambda g: g

    with pdev.GradientTape(persistent=True) as tape:
        y, z = scaled(x), logged(x) * w
    assert float(tape.gradient(y, x)) == 2
    assert float(tape.gradient(z, w)) == 3
    for sources in w, [x, w]:
        with pytest.raises(pdev.GradientError, match=r"scaled.*captures.*positional argument"):
            tape.gradient(y, sources)


def test_results_of_both_kinds_cannot_be_summed_blindly(device):
    @pdev.custom_gradient
    def fn(w, x):
        return (2 * w, w * x), lambda g: (2 * g[0] + g[1] * x, g[1] * w)

    w, x = device.replicate(1.0), device.pack([1.0, 2.0])
    check(device, pdev.grad(lambda w: pdev.all_reduce(fn(w, x)[1]))(w), 3.0)
    with pytest.raises(pdev.GradientError, match="N times"):
        pdev.grad(lambda w: fn(w, x)[0])(w)


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (lambda g: g, "mistaken returned 1 values for 2 inputs.*None for"),
        (lambda g: (g, g, g), "mistaken returned 3 values for 2 inputs"),
        (lambda g: (g[:1], g), r"mistaken has shape \(1,\) for an input of shape \(2,\)"),
        (lambda g: (g.sum(), g), r"mistaken has shape \(\) for an input of shape \(2,\)"),
        (lambda g: (g[None], g), r"mistaken has shape \(1, 2\)"),
        (lambda g: (pdev.shift(g), g), r"mistaken has shape \(1,\) for an input of shape \(2,\)"),
    ],
)
def test_a_gradient_of_the_wrong_count_or_shape(device, backward, message):
    def mistaken(a, b):
        return a + b, backward

    registered = pdev.register_op("mistaken", np.add, lambda g, *_: backward(g))
    for op in pdev.custom_gradient(mistaken), registered:
        with pytest.raises(pdev.GradientError, match=message):
            pdev.grad(op)(device.shard(X), device.shard(X))


def test_a_custom_gradient_must_return_its_backward_function():
    with pytest.raises(pdev.GradientError, match=r"sin must return \(result, backward\)"):
        pdev.custom_gradient(np.sin)(X)


def test_a_registered_op_takes_attributes_scalars_and_arrays(device, staged):
    def gradient(g, result, x, offset, *, op):
        return g * op * result / (x + offset), None

    power = pdev.register_op("power", lambda x, offset, *, op: (x + offset) ** op, gradient)
    x = device.shard(X.astype(np.float32))
    check(device, power(x, 1, op=2), arrays([4, 9], [16], dtype="float32"))
    check("host", power(X, X, op=2), 4 * X * X)
    g = staged(pdev.grad(lambda x: power(x, 1, op=2)))(x)
    check(device, g, arrays([4, 6], [8], dtype="float32"))
    with pytest.raises(TypeError, match="pass tensors by position"):
        power(x, 1, op=x)


def test_a_kernel_cannot_change_its_input_or_return_several_arrays(device):
    x = device.shard(X)
    with pytest.raises(ValueError, match="read-only"):
        device.gather(pdev.register_op("negate", lambda a: np.negative(a, out=a))(x))
    with pytest.raises(TypeError, match="one array"):
        device.gather(pdev.register_op("pair", lambda a: (a, a))(x))
    with pytest.raises(TypeError, match="a name, a kernel"):
        pdev.register_op(np.sin, "sin")
    assert_same(device.gather(x), X)


def test_a_kernel_in_main_can_be_redefined_and_sees_its_globals_as_they_are():
    source = """
        x, scale = pdev.ParallelDevice(2).pack([1.0, 2.0]), 2
        def gradient(g, y, a):
            return (g * y / a,)
        def show(op):
            print(*x.device.gather(pdev.grad(op)(x)), op(1.0).item())
        def kernel(a):
            return scale * a
        first = pdev.register_op("scaled", kernel, gradient)
        show(first)
        def kernel(a):
            return -scale * a
        show(pdev.register_op("scaled", kernel, gradient))
        scale = 3
        show(first)
    """
    lines = run_python("-c", program(source)).stdout.splitlines()
    assert lines == ["2.0 2.0 2.0", "-2.0 -2.0 -2.0", "3.0 3.0 3.0"]


# check_gradients


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
@pytest.mark.parametrize("error", [1.01, 0, np.nan])
def test_the_checker_fails_on_a_rule_that_is_slightly_wrong(device, dtype, error):
    def sine(factor):
        return pdev.register_op("sine", np.sin, lambda g, _, x: (factor * g * np.cos(x).conj(),))

    def call(op):
        return lambda count, params: (count * op(params["x"]) + params["y"]).astype(dtype)

    params = {"y": 1.0, "x": device.shard(X.astype(dtype))}
    pdev.check_gradients(call(sine(1)), 2, params)
    with pytest.raises(AssertionError, match=r"argument 1\['x'\] is wrong"):
        pdev.check_gradients(call(sine(error)), 2, params)


def test_the_checker_sees_a_path_that_the_tape_cannot():
    with pytest.raises(AssertionError, match="argument 0"):
        pdev.check_gradients(lambda x: x * x.numpy(), X)
    with pytest.raises(ValueError, match="floating-point"):
        pdev.check_gradients(np.square, np.arange(3))
