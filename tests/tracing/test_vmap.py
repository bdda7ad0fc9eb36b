"""`vmap`, forward mode and Jacobians. Python's loops and reverse mode are the judges."""

import contextlib
import itertools
import re
import warnings

import numpy as np
import pytest
from scipy.optimize import rosen_hess

import parallel_device as pdev
from autodiff.rule_cases import CASES
from collectives import test_collectives
from helpers import assert_same, distinct, is_in_sample
from model.test_forms import FILTERS, IMAGES, OTHER_CALLS, X
from ops import test_random
from pdev_core.model.forms import OPAQUE
from pdev_core.model.op import COMPUTE, OPS
from pdev_core.tracing.batching import interpreter

W, ROWS = distinct((3, 2)) / 4, distinct((5, 3), seed=1) / 4


def close(found, expected, note=""):
    def compare(a, b):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.shape, a.dtype) == (b.shape, b.dtype), note
        if a.dtype.kind not in "fc":
            return np.testing.assert_array_equal(a, b, note)
        return np.testing.assert_allclose(
            a, b, 1e-5 if a.itemsize < 8 else 1e-7, 1e-9, err_msg=note
        )

    pdev.tree_map(compare, found, expected)


def looped(fn, arguments, axes):
    count = next(x.shape[axis] for x, axis in zip(arguments, axes) if axis is not None)
    rows = [
        [x if a is None else np.take(x, i, a) for x, a in zip(arguments, axes)]
        for i in range(count)
    ]
    return pdev.tree_map(lambda *ys: np.stack(ys), *[fn(*map(pdev.asarray, row)) for row in rows])


def batches(arguments, axes, count=3):
    scales = 1 - np.arange(count) / 50
    return [
        x if axis is None else np.stack([np.asarray(x * s, x.dtype) for s in scales], axis)
        for x, axis in zip(arguments, axes)
    ]


def choices_of_axes(arguments):
    """Each argument alone, all along the first axis, and each along its other axes in turn."""
    count = len(arguments)
    yield (0,) * count
    yield from ([(-1 if i == one else None) for i in range(count)] for one in range(count))
    for axis in range(1, max(x.ndim for x in arguments)):
        yield [min(axis, x.ndim) for x in arguments]


def with_gradients(fn):
    def both(*arguments):
        with pdev.GradientTape() as tape:
            tape.watch(arguments)
            results = fn(*arguments)
            results = list(results) if isinstance(results, tuple | list) else [results]
        floats = [y for y in results if y.dtype.kind in "fc"]
        with contextlib.suppress(pdev.GradientError):
            return results, tape.gradient(floats, list(arguments), floats, unconnected="zero")
        return results, None

    return both


@pytest.fixture
def seen(monkeypatch):
    """The names of the ops that met a batch, and of those among them that ran in a loop."""
    met, loops, by_rule = set(), set(), interpreter._by_rule

    def noting(call):
        results = by_rule(call)
        (met if results else loops).add(call.op.name)
        return results

    monkeypatch.setattr(interpreter, "_by_rule", noting)
    return met, loops


# For all that this test asks of them, these run once for each element.
LOOPED = """
average carry_back convolve copyto correlate diag diagflat fill_diagonal flipud insert isin
lib.stride_tricks.sliding_window_view linalg.are_apart linalg.cross linalg.lstsq linalg.multi_dot
nanpercentile nanquantile nn.avg_pool_back nn.bias_add nn.conv2d nn.conv2d_to_filters
nn.conv2d_to_images percentile place put put_along_axis putmask resize tile view
"""


def test_every_op_against_a_loop(seen):
    calls = [
        (case.name, case.function, case.arguments())
        for case in CASES
        if "real_if_close" not in case.name
    ]
    calls += [(f"other {i}", fn, (X, IMAGES, FILTERS)) for i, fn in enumerate(OTHER_CALLS)]
    calls += [("one_hot", lambda x: pdev.nn.one_hot((x > 0) * 1, 3, axis=1) * x.sum(), [X])]
    calls += [("pool", pdev.grad(lambda x: (pdev.nn.max_pool(x, 2) ** 2).sum()), [IMAGES])]
    failures = []
    for name, fn, arguments in calls:
        choices = list(choices_of_axes(arguments))
        for number, axes in enumerate(choices):
            if number and not is_in_sample(f"{name} {number}", 3):
                continue
            given, both = batches(arguments, axes), with_gradients(fn)
            try:
                with warnings.catch_warnings(action="ignore"):
                    close(pdev.vmap(both, tuple(axes))(*given), looped(both, given, axes))
            except pdev.TraceError as error:
                assert "the shape of vmap's result depends on data" in str(error), name
                assert re.search(r"real > 0|lstsq", name)
            except Exception as error:
                failures.append(f"{name} {axes}: {error!r:.200}")
    assert not failures, "\n".join(failures)
    with warnings.catch_warnings(action="ignore"):
        for ufunc, operands in every_ufunc_call():
            given = [np.stack([x, x[::-1]]) for x in operands]
            axes = [0] * len(given)
            close(pdev.vmap(ufunc)(*given), looped(ufunc, given, axes), str(ufunc))
    met, loops = seen
    claims = {op.name for op in OPS.values() if op.role == COMPUTE and op.form != OPAQUE}
    assert claims - met - loops <= {"ldexp.accumulate"}
    assert loops - met <= set(LOOPED.split())


def every_ufunc_call():
    for ufunc in {u for u in vars(np).values() if isinstance(u, np.ufunc) and not u.signature}:
        for x in (X, (X * 3).astype(int) % 3 + 1, X > 0, X.astype(int).astype("m8[s]")):
            calls = [(ufunc, [x, x[0]][: ufunc.nin])]
            calls += [(lambda x, f=f: f(x, axis=1), [x]) for f in (ufunc.reduce, ufunc.accumulate)]
            for fn, operands in calls:
                try:
                    fn(*operands)
                except (TypeError, ValueError):
                    continue
                yield fn, operands


INDICES = """x[i] x[:,i] x[i,:,j] x[:,i,j] x[1,:,j] x[...,j] x[None,i,1:] x[k] x[:,k] x[k,:,j]
    x[k,i] x[:,1,j] x[i[:,None],j] x[None,:,k,None] x[-1,...,k] x[1:,::-1]"""


@pytest.mark.parametrize("index", INDICES.split())
def test_indices_to_read_and_write(seen, index):
    def fn(x, i, j, k, value):
        names = {"x": x.copy(), "i": i, "j": j, "k": k}
        slope = pdev.grad(lambda x: (eval(index, names | {"x": x}) ** 2).sum())(x)
        read = eval(index, names).copy()
        exec(f"{index} = read * value; {index} += value", names | {"read": read, "value": value})
        return read, slope, names["x"]

    rng = np.random.default_rng(0)
    given = [
        rng.random((2, 3, 4, 5)),
        *rng.integers(3, size=(2, 2, 2)),
        np.array([2, 0]),
        np.ones(2),
    ]
    for axes in itertools.product([0, None], repeat=3):
        axes = (axes[0], axes[1], axes[2], axes[1], 0)
        arguments = [x if axis == 0 else x[0] for x, axis in zip(given, axes)]
        close(pdev.vmap(fn, axes)(*arguments), looped(fn, arguments, axes), str(axes))
    assert not seen[1]


def loss(w, x):
    return np.tanh(x @ w).sum() ** 2


@pytest.mark.parametrize("place", ["replicate", "shard", "distribute"])
def test_per_example_gradients(devices, staged, seen, place):
    device = devices(3)
    each = staged(pdev.vmap(pdev.grad(loss), (None, 0)))
    w = pdev.per_device(device.replicate(W)) if place == "shard" else device.replicate(W)
    before = pdev.monitoring.read("bytes_exchanged")
    found = each(w, getattr(device, place)(ROWS))
    assert pdev.monitoring.read("bytes_exchanged") == before and not seen[1]
    close(
        device.gather(found) if place == "shard" else found,
        looped(pdev.grad(loss), [W, ROWS], [None, 0]),
    )


def test_gradients_of_a_map_to_second_order(device):
    def total(w, rows):
        return (pdev.vmap(pdev.grad(loss), (None, 0))(w, rows) ** 2).sum()

    given = device.replicate(W), device.distribute(ROWS)
    pdev.check_gradients(pdev.function(pdev.value_and_grad(total, (0, 1))), *given)


@pytest.mark.parametrize("splits", [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_global_arrays_split_either_way(device, splits):
    def fn(x, y, whole):
        return np.cumsum(x * y) @ whole, x[::-1] - x.mean()

    x, y = (device.distribute(ROWS * i, axis) for i, axis in enumerate(splits, 1))
    for whole in W, device.distribute(W):
        found = pdev.vmap(fn, (0, 0, None), (0, 1))(x, y, whole)
        first, second = looped(fn, [ROWS, ROWS * 2, W], [0, 0, None])
        close(found, (first, second.T))


@pytest.mark.parametrize("collective", test_collectives.SERIAL, ids=lambda fn: fn.__name__)
def test_each_collective(device, collective):
    options = test_collectives.required_options(collective, 2)
    x = device.pack([distinct((3, 4, 2), seed=seed) for seed in range(2)])
    fn = with_gradients(lambda x: collective(x, **options) * pdev.per_device(np.ones(())))
    with device:
        expected = pdev.tree_map(lambda *ys: np.stack(ys), *[fn(x[i] * 1) for i in range(3)])
        close(device.unpack(pdev.vmap(fn)(x)), device.unpack(expected))


def test_trees_keywords_and_nesting():
    def fn(pair, mode, *, scale):
        return {"sum": (pair["a"] + pair["b"]) * scale, "fixed": pair["b"].sum(), "two": len(mode)}

    mapped = pdev.vmap(fn, ({"a": 1, "b": None}, None), {"sum": -1, "fixed": None, "two": 0})
    found = mapped({"a": ROWS, "b": ROWS[:, 0]}, "on", scale=[1, 2, 3])
    close(
        found, {"sum": (ROWS + ROWS[:, :1]) * [1, 2, 3], "fixed": ROWS[:, 0].sum(), "two": [2] * 3}
    )
    close(pdev.vmap(pdev.vmap(np.dot, (None, 1)), (0, None))(ROWS, W), ROWS @ W)
    assert pdev.vmap(np.sum)(ROWS[:0]).shape == (0,)


CONTROL = {
    "scan": lambda x: pdev.scan(lambda c, v: (np.sin(c * v) + 1, c), 0.5, x, checkpoint=2),
    "scan of shared rows": lambda x: pdev.scan(lambda c, v: (c + v[0] * x, v), np.ones(3), W),
    "cond": lambda x: pdev.cond(x[0] > 0, lambda: np.log(x[0]), lambda: x[1]),
    "shared cond": lambda x: pdev.cond(W[0, 0] > 0, lambda: x * 2, lambda: np.ones(3)),
    "while": lambda x: pdev.while_loop(lambda x: x @ x < 50, lambda x: x * 2, x, 20),
    "remat": pdev.remat(lambda x: np.sin(x) @ W),
    "mask": lambda x: (x[x > 0] ** 2).sum(),
    "custom": pdev.custom_gradient(lambda x: (np.sin(x), lambda g: g * np.cos(x))),
}


@pytest.mark.parametrize("name", CONTROL)
def test_control_flow(device, name):
    fn = CONTROL[name]
    both = with_gradients(fn)
    close(pdev.vmap(both)(device.distribute(ROWS)), looped(both, [ROWS], [0]))
    pdev.check_gradients(pdev.function(pdev.vmap(fn)), device.distribute(ROWS))


def test_a_custom_gradient_is_kept_for_a_shared_input(device, staged):
    @pdev.custom_gradient
    def scaled(w, x):
        return w * x, lambda g: (np.clip(g * x, -0.5, 0.5), None)

    slope = pdev.grad(lambda w, x: pdev.vmap(scaled, (None, 0))(w, x).sum())
    close(staged(slope)(np.ones(3), device.distribute(ROWS)), np.clip(ROWS, -0.5, 0.5).sum(0))


DRAWS = list(test_random.every_call())


@pytest.mark.parametrize("index", [i for i in range(len(DRAWS)) if is_in_sample(str(i), 3)])
def test_each_element_draws_for_itself(index):
    ours, theirs = pdev.random.default_rng(0), pdev.random.default_rng(0)
    found = pdev.vmap(lambda _: DRAWS[index](ours))(np.zeros(40))
    close(found[:2], np.stack([DRAWS[index](theirs) for _ in range(2)]))


@pytest.mark.parametrize("count", [1, 3])
def test_draws_over_a_split_batch(devices, count):
    with devices(count) as device:
        shared, own = pdev.random.default_rng(0, replicated=True), pdev.random.default_rng(0)
    x, serial = device.distribute(ROWS), np.random.default_rng(0)
    close(pdev.vmap(lambda x: shared.normal(x))(x), serial.normal(ROWS))
    assert shared.random() == serial.random()
    noise = pdev.vmap(lambda x: pdev.scan(lambda c, _: (c + own.random(), None), x, length=2)[0])(
        x * 0
    )
    assert len(np.unique(np.asarray(noise))) == len(ROWS)
    chosen = pdev.vmap(lambda x: pdev.cond(x[0] < 9, shared.random, lambda: 0.0))(x)
    close(chosen, serial.random(5))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ("(np.add)(ROWS, W)", ValueError, "argument 0 has 5, and argument 1 has 3"),
        ("(lambda p: p)({'a': ROWS, 'b': W})", ValueError, r"0\['a'\] has 5.*0\['b'\] has 3"),
        ("(np.add, (0, 2))(W, W)", ValueError, r"argument 1 has shape \(3, 2\).*no axis 2"),
        ("(np.add)(W, 1.0)", ValueError, r"argument 1 has shape \(\)"),
        ("(np.add, (0,))(W, W)", ValueError, r"in_axes has the items \[0\].*\[0, 1\]"),
        ("(np.sin, ({'a': 0},))(W)", ValueError, r"in_axes\[0\].*a single array"),
        ("(np.sin, 'x')(W)", TypeError, "integer or None, not 'x'"),
        ("(np.sin, None)(W)", ValueError, "an argument to map"),
        ("(np.sin, 0, None)(W)", ValueError, "out_axes is None"),
        ("(np.sin, 0, 2)(W)", ValueError, "no axis 2"),
        ("(lambda x: x if x[0] else -x)(W)", pdev.TraceError, "cannot branch"),
        ("(total.assign_add)(W)", pdev.TraceError, "writes to a tensor from outside"),
    ],
)
def test_bad_input(call, error, message):
    total = pdev.Variable(np.zeros(2))
    with pytest.raises(error, match=message):
        eval(f"pdev.vmap{call}")
    assert not total.any()


# Forward mode and Jacobians


@pytest.mark.parametrize(
    "case", [c for c in CASES if is_in_sample(c.name, 3)], ids=lambda c: c.name
)
def test_forward_mode_is_the_transpose_of_reverse(case):
    def dot(these, those):
        return sum(np.vdot(np.asarray(a), np.asarray(b)).real for a, b in zip(these, those))

    def fn(*arguments):
        results = case.function(*arguments)
        results = results if isinstance(results, tuple | list) else [results]
        return [y for y in results if y.dtype.kind in "fc"]

    primals = case.arguments()
    tangents = [np.cos(3 * x) for x in primals]
    results, forward = pdev.jvp(fn, primals, tangents)
    weights = [np.sin(y / 8) for y in results]
    assert np.isclose(dot(forward, weights), dot(pdev.vjp(fn, *primals)[1](weights), tangents))


def test_forward_mode_through_a_loop_on_a_global_array(device, staged):
    def fn(u):
        return pdev.scan(lambda u, _: (np.sin(u + np.roll(u, 1, 0)), u.sum()), u, length=4)

    u, v = device.distribute([ROWS, ROWS[::-1]])
    result, tangent = staged(lambda u, v: pdev.jvp(fn, (u,), (v,)))(u, v)
    close(result, fn(ROWS))
    for got, above, below in zip(tangent, fn(u + 1e-6 * v), fn(u - 1e-6 * v)):
        assert np.allclose(got, (above - below) / 2e-6, atol=1e-7)


def test_nested_derivatives_keep_their_perturbations_apart(staged):
    def forward(fn):
        return lambda x: pdev.jvp(fn, (x,), (1.0,))[1]

    for outer, inner in itertools.product([forward, pdev.grad, pdev.jacobian], repeat=2):
        fn = outer(
            lambda x, inner=inner: x * inner(lambda y: x + y)(1.0) + inner(lambda y: x * y * y)(x)
        )
        assert staged(fn)(np.array(3.0)) == 1 + 4 * 3


def test_vjp_can_be_called_again_and_mapped():
    (y, count), backward = pdev.vjp(lambda x, w: (x @ w, (x > 0).sum()), ROWS[0], W)
    assert count == (ROWS[0] > 0).sum() and y.shape == (2,)
    close(backward((np.ones(2), None)), (W.sum(1), np.outer(ROWS[0], [1, 1])))
    close(pdev.vmap(lambda g: backward((g, None))[0])(np.eye(2)), W.T)


@pytest.mark.parametrize("place", ["replicate", "distribute"])
def test_jacobians(device, staged, seen, place):
    def fn(x, w):
        return {"rows": np.sin(x @ w), "total": (x**3).sum()}

    found = staged(pdev.jacobian(fn, (0, 1)))(getattr(device, place)(ROWS), W)
    slope = np.cos(ROWS @ W)
    by_x = np.einsum("ik,ia,bk->ikab", slope, np.eye(5), W)
    by_w = np.einsum("ik,ia,kb->ikab", slope, ROWS, np.eye(2))
    close(found, {"rows": (by_x, by_w), "total": (3 * ROWS**2, 0 * W)})
    assert not seen[1]


def test_a_tall_jacobian_takes_forward_mode(device, staged):
    t = np.linspace(0, 1, 200_000)  # Its unit vectors would take 320 GB.
    found = staged(pdev.jacobian(lambda p, t: p[0] * np.exp(p[1] * t)))(
        np.array([2.0, 3.0]), device.distribute(t)
    )
    close(found, np.stack([np.exp(3 * t), 2 * t * np.exp(3 * t)], 1))


def test_hessians(device, staged):
    def rosenbrock(x):
        return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()

    for x in ROWS.ravel(), device.distribute(ROWS.ravel()):
        close(staged(pdev.hessian(rosenbrock))(x), rosen_hess(ROWS.ravel()))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ("jvp(np.sin, W, W)", TypeError, "a tuple of primals"),
        ("jvp(np.sin, (W,), (ROWS,))", ValueError, r"\(3, 2\).*\(5, 3\).*\[0\]"),
        ("jvp(np.sin, (W,), (W, W))", ValueError, "must match its primals"),
        ("vjp(np.sin, W)[1](ROWS)", pdev.GradientError, r"\(3, 2\).*\(5, 3\)"),
        ("jacobian(np.sin)(np.arange(3))", pdev.GradientError, "int64"),
        ("jacobian(np.sin, 1)(W)", TypeError, "argnums"),
        ("jacobian(np.sin)(device.shard(W))", pdev.GradientError, "from_local"),
    ],
)
def test_bad_derivatives(device, call, error, message):
    with pytest.raises(error, match=message):
        eval(f"pdev.{call}")


def test_the_gradient_of_a_loop_over_rows_makes_no_array_for_each(device):
    def total(xs):
        return sum(np.sin(x).sum() for x in np.unstack(xs, axis=1)) + xs[:, [0, 0]].sum()

    xs = distinct((4, 50))
    with pdev.profile() as profile:
        slope = np.asarray(pdev.grad(total)(device.distribute(xs)))
    assert_same(slope, np.cos(xs) + 2 * (np.arange(50) == 0))
    calls = [int(line.split()[2]) for line in str(profile).splitlines() if "scatter_add" in line]
    assert sum(calls) <= 2 and "add.at" in str(profile)


@pytest.mark.parametrize(
    "noisy",
    [
        lambda rng, x: pdev.remat(lambda: x * rng.random(3))(),
        lambda rng, x: pdev.scan(lambda _, x: (None, x * rng.random()), None, x)[1],
        lambda rng, x: rng.uniform(0, x),
    ],
)
def test_every_row_of_a_jacobian_has_the_same_draws(noisy):
    rng = pdev.random.default_rng(0)
    close(pdev.jacobian(noisy, 1)(rng, np.ones(3)), np.diag(np.random.default_rng(0).random(3)))


def test_per_example_gradients_with_dropout(device, staged):
    with device:
        rng = pdev.random.default_rng(0)
    block = pdev.remat(lambda w, x: pdev.nn.dropout(w * x, 0.5, rng))
    each = pdev.vmap(pdev.value_and_grad(lambda w, x: block(w, x).sum()), (None, 0))
    values, slopes = staged(each)(np.ones(40), device.distribute(np.ones((5, 40))))
    close(values, slopes.sum(1))
    assert slopes.split == 0 and len(np.unique(np.asarray(slopes), axis=0)) == 5
    with pytest.raises(pdev.TraceError, match="replicated=True"):
        pdev.vmap(lambda x: x[x > rng.random()].sum())(device.distribute(ROWS))


def test_each_device_prints_its_own_elements(device, capfd):
    pdev.vmap(lambda x: pdev.debug_print("row {}", x))(device.distribute(np.arange(5)))
    device.synchronize()
    assert sorted(re.findall(r"row (\d)", capfd.readouterr().out)) == list("01234")


def test_complex_jacobians():
    close(pdev.jacobian(np.fft.fft)(np.arange(4.0)), np.fft.fft(np.eye(4)))
    with pytest.raises(pdev.GradientError, match="must be real"):
        pdev.jacobian(np.square)(1 + 2j)


def test_a_jacobian_for_one_argument_twice():
    x = np.array([1.0, 2.0])
    close(pdev.jacobian(np.square, (0, -1))(x), (np.diag(2 * x), np.diag(2 * x)))


def test_a_custom_gradient_may_use_a_registered_op(device):
    cosine = pdev.register_op("cosine", np.cos)
    sine = pdev.custom_gradient(lambda x: (np.sin(x), lambda g: g * cosine(x)))
    close(pdev.grad(lambda x: pdev.vmap(sine)(x).sum())(device.replicate(ROWS)), np.cos(ROWS))


def test_a_write_through_a_mask_needs_no_loop(device):
    def capped(x, limit):
        x[x > limit] = limit
        return x

    rows, limits = np.arange(6.0).reshape(2, 3), np.array([1.0, 4.0])
    graph = pdev.function(pdev.vmap(capped)).trace(*device.replicate((rows, limits)))
    assert "scan" not in str(graph)
    close(graph(*device.replicate((rows, limits))), np.minimum(rows, limits[:, None]))


def test_nested_custom_gradients_in_a_graph_from_specs(device):
    doubled = pdev.custom_gradient(lambda x: (np.sin(x), lambda g: 2 * g * np.cos(x)))
    for fn in pdev.vmap(doubled), pdev.vmap(pdev.vmap(doubled)):
        slope = pdev.function(pdev.grad(lambda x, fn=fn: fn(x).sum()))
        graph = slope.trace(pdev.TensorSpec(ROWS.shape))
        close(graph(device.replicate(ROWS)), 2 * np.cos(ROWS))
