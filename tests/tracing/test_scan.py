"""`scan`, `remat` and bounded loops. Python's loops and finite differences are the judges."""

import json
import time

import numpy as np
import pytest

import parallel_device as pdev
from helpers import assert_same, distinct
from runtime.fault_tools import interrupt


def python_scan(fn, carry, xs, reverse=False):
    ys = []
    for x in xs[::-1] if reverse else xs:
        carry, y = fn(carry, x)
        ys.append(y)
    return carry, np.stack(ys[::-1] if reverse else ys)


def rnn(scan, w, h, xs, **options):
    return scan(lambda h, x: (np.tanh(h @ w + x), (h * x).sum(-1)), h, xs, **options)


W, H, XS = distinct((3, 3)) / 4, distinct((5, 3), seed=1) / 4, distinct((7, 5, 3), seed=2) / 4
PLACES = {
    "host": lambda device: [W, H, XS],
    "replicated": lambda device: device.replicate([W, H, XS]),
    "global": lambda device: [device.replicate(W), H, device.distribute(XS, 1)],
    "split steps": lambda device: [W, device.distribute(H, 1), device.distribute(XS)],
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("options", [{}, {"reverse": True, "checkpoint": 3}, {"checkpoint": 7}])
def test_values(device, staged, place, options):
    found = staged(lambda *given: rnn(pdev.scan, *given, **options))(*PLACES[place](device))
    for got, expected in zip(found, rnn(python_scan, W, H, XS, reverse="reverse" in options)):
        assert_same(np.asarray(got), expected)
    assert isinstance(found[0], pdev.GlobalArray) == (place in ("global", "split steps"))


def second_order(fn):
    def loss(*given):
        return sum((x**2).sum() for x in fn(*given))

    return lambda *given: pdev.value_and_grad(loss, range(len(given)))(*given)


@pytest.mark.parametrize(
    ("place", "options"),
    [("host", {}), ("host", {"reverse": True, "checkpoint": 3}), ("global", {"checkpoint": 2})],
)
def test_gradients_to_second_order(device, place, options):
    fn = pdev.function(second_order(lambda *given: rnn(pdev.scan, *given, **options)))
    pdev.check_gradients(fn, *PLACES[place](device))


def test_eager_gradients_are_the_loops(device):
    given = PLACES["global"](device)
    found, expected = (
        second_order(lambda *x, scan=scan: rnn(scan, *x))(*given)
        for scan in (pdev.scan, python_scan)
    )
    pdev.tree_map(lambda a, b: assert_same(np.asarray(a), np.asarray(b)), found, expected)


def diffuse(u, rate):
    u = u.copy()
    u[1:-1] += rate[1:-1] * (u[2:] - 2 * u[1:-1] + u[:-2]) - 0.1 * u.mean()
    return u


def test_halos_and_collectives_inside(devices):
    device, start = devices(3), distinct((8, 2))

    def last(u, rate):
        return [pdev.scan(lambda u, _: (diffuse(u, rate), None), u, length=5, checkpoint=2)[0]]

    given, expected = device.distribute([start, start / 50]), start
    for _ in range(5):
        expected = diffuse(expected, start / 50)
    assert_same(np.asarray(last(*given)[0]), expected)
    pdev.check_gradients(pdev.function(second_order(last)), *given)


@pytest.mark.parametrize("checkpoint", [None, 2])
def test_each_device_may_take_its_own_number_of_steps(devices, checkpoint):
    device, parts = devices(3), [XS[:4, 0], XS[:0, 0], XS[4:, 0]]

    def total(w, xs):
        h, ys = rnn(pdev.scan, w, np.ones(3), xs, checkpoint=checkpoint)
        return pdev.all_reduce(h.sum() + ys.sum())

    w, xs = device.replicate(W), device.pack(parts)
    loops = [rnn(python_scan, W, np.ones(3), x) for x in parts[::2]]
    assert np.isclose(total(w, xs), 3 + sum(h.sum() + ys.sum() for h, ys in loops))
    pdev.check_gradients(pdev.function(lambda w, xs: pdev.value_and_grad(total)(w, xs)), w, xs)
    with pytest.raises(pdev.TraceError, match=r"all_reduce.*length differs between devices"):
        pdev.scan(lambda c, x: (c + pdev.all_reduce(x), None), np.ones(3), xs)


def test_a_weights_gradient_is_summed_over_devices_once(device):
    gradient = pdev.function(pdev.grad(lambda *given: rnn(pdev.scan, *given)[0].sum()))
    lines = str(gradient.trace(*PLACES["global"](device))).splitlines()
    assert not any("all_reduce" in line for line in lines if line.startswith("   "))
    assert sum("scan(" in line for line in lines) == 2


def test_no_steps(device, staged):
    def fn(w, h):
        return rnn(pdev.scan, w, h, XS[:0], checkpoint=4)

    h, ys = staged(fn)(*device.replicate([W, H]))
    assert ys.shape == (0, 5) and np.array_equal(h, H)
    gradients = staged(pdev.grad(lambda *x: fn(*x)[0].sum(), (0, 1)))(W, H)
    assert [np.unique(g).tolist() for g in map(np.asarray, gradients)] == [[0], [1]]


def test_trees_numbers_and_dtypes():
    def step(carry, x):
        carry = {"count": carry["count"] + 1, "total": carry["total"] + x["a"] * x["b"]}
        return carry, (carry["total"], None, 7)

    xs = {"a": np.ones(4, "f4"), "b": np.arange(4, dtype="f4")}
    carry, (totals, nothing, sevens) = pdev.scan(step, {"total": 0, "count": 0}, xs)
    assert (carry["count"], nothing, sevens.tolist()) == (4, None, [7] * 4)
    assert_same(np.asarray(totals), np.array([0, 1, 3, 6], "f4"))
    assert pdev.scan(lambda c, x: (c + x, c), 0, [1, 2, 3])[1].tolist() == [0, 1, 3]


def test_writes_to_the_carry_leave_the_start_and_earlier_results(device):
    def step(u, _):
        before = u.copy()
        u[1:] += u[:-1]
        return u, before

    for size in (4, 70_000):
        start = device.pack([np.ones(size)] * 2)
        last, ys = device.unpack(pdev.scan(step, start, length=3))[0]
        assert ys[:, :4].tolist() == [[1, 1, 1, 1], [1, 2, 2, 2], [1, 3, 4, 4]]
        assert last[:4].tolist() == [1, 4, 7, 8] and (device.unpack(start)[0] == 1).all()


def test_captured_variables_scatters_and_draws(device, staged):
    with device:
        table, calls = pdev.Variable(W), pdev.Variable(0, trainable=False)
        rng = pdev.random.default_rng(5, replicated=True)

    def step(h, row):
        calls.assign_add(1)
        return h * table[row] * (rng.random(3) > 0.3) + 1, None

    def gradient():
        with pdev.GradientTape() as tape:
            loss = pdev.scan(step, np.ones(3), [0, 2, 2, 1], checkpoint=3)[0].sum()
        return tape.gradient(loss, table)

    def serial(w):
        h, rng = 1, np.random.default_rng(5)
        for row in [0, 2, 2, 1]:
            h = h * w[row] * (rng.random(3) > 0.3) + 1
        return h.sum()

    assert_same(np.asarray(staged(gradient)()), np.asarray(pdev.grad(serial)(W)))
    assert calls == 4


def test_a_carry_that_the_target_does_not_need_may_lack_a_gradient():
    def step(carry, _):
        x, note = carry
        return (x * x, np.spacing(x) + note), None

    assert pdev.grad(lambda x: pdev.scan(step, (x, 0.0), length=2)[0][0])(2.0) == 32


def test_a_custom_gradient_inside():
    @pdev.custom_gradient
    def steeper(x):
        return x * 1, lambda g: g * x

    assert pdev.grad(lambda x: pdev.scan(lambda x, _: (steeper(x), None), x, length=3)[0])(2.0) == 8


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            "lambda c, x: ({'h': c['h'][:2]}, 0), {'h': H}, XS",
            pdev.TraceError,
            r"\['h'\].*\(5, 3\).*\(2, 3\)",
        ),
        ("lambda c, x: ([c[0] > 0], 0), [H], XS", pdev.TraceError, r"\[0\].*float64.*bool"),
        ("lambda c, x: ((c, c), 0), H, XS", pdev.TraceError, "one tensor.*tuple"),
        ("lambda c, x: c, H, XS", TypeError, r"\(carry, y\)"),
        (
            "lambda c, x: (c, x), H, (XS, {'b': H})",
            ValueError,
            r"xs\[0\] has 7.*xs\[1\]\['b'\] has 5",
        ),
        ("lambda c, x: (c, x), H, XS, 6", ValueError, "xs has 7, and length has 6"),
        ("lambda c, x: (c, x), H, (XS, 2.0)", ValueError, r"xs\[1\] is a scalar"),
        ("lambda c, x: (c, x), H", ValueError, "xs or a length"),
        ("lambda c, x: (c, x), H, length=-1", ValueError, "at least 0"),
        ("lambda c, x: (c, x), H, XS, checkpoint=0", ValueError, "checkpoint must be at least 1"),
        ("lambda c, x: (c, x[x > 0]), H, XS", pdev.TraceError, "depends on data"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        eval(f"pdev.scan({call})")


def test_a_failure_in_one_step_of_one_device(device):
    def step(total, row):
        return total + pdev.all_reduce(table[row]), None

    table, rows = device.replicate(W), device.pack([[0, 1, 2], [0, 9, 2]])
    with pytest.raises(IndexError) as caught:
        pdev.scan(step, np.zeros(3), rows)[0].numpy()
    line = step.__code__.co_firstlineno + 1
    assert f"{device.components[1]} by getitem, at {__file__}:{line}" in caught.value.__notes__[0]
    assert pdev.all_reduce(device.device_ids) == 1


def test_a_long_scan_can_be_interrupted(device):
    start, x = time.monotonic(), device.pack([1.0, 2.0])
    interrupt(lambda: pdev.scan(lambda x, _: (pdev.all_reduce(x) - x, None), x, length=10**12), 0.3)
    assert pdev.all_reduce(x) == 3 and time.monotonic() - start < 20


def peak(device):
    return pdev.monitoring.read("peak_bytes", device=device.components[0])


def test_checkpoints_bound_the_memory(devices):
    device = devices(["cpu:66"])
    x = device.replicate(np.full(25_000, 0.5))  # The 2,500 carries would take 500 MB.

    def loss(x):
        return pdev.scan(lambda x, _: (x - 1e-3 * x * x, None), x, length=2500, checkpoint=50)[
            0
        ].sum()

    before = peak(device)
    slope = np.asarray(pdev.function(pdev.grad(loss))(x))
    assert np.allclose(slope, 1 / (1 + 0.5 * 2.5) ** 2, rtol=1e-2)
    assert peak(device) - before < 60e6


# remat


def test_remat_draws_the_same_numbers_again(device, staged):
    with device:
        w = pdev.Variable(W)
        generators = [pdev.random.default_rng(1) for _ in range(2)]

    def gradients(wrap, rng, x):
        def layer(x, scale=1):
            return np.tanh(x @ w) * (rng.random(pdev.local_shape(x)) > 0.5) * scale

        with pdev.GradientTape() as tape:
            tape.watch(x)
            loss = pdev.global_sum(wrap(layer)(wrap(layer)(x), scale=2))
        return tape.gradient(loss, [w, x]), rng.random()

    found, expected = (
        device.unpack(staged(gradients)(wrap, rng, device.shard(H)))
        for wrap, rng in zip([pdev.remat, lambda fn: fn], generators)
    )
    pdev.tree_map(assert_same, found, expected)


def test_remat_to_second_order(device):
    step = pdev.remat(diffuse)
    fn = second_order(lambda u, rate: [step(np.sin(step(u, rate)), rate)])
    pdev.check_gradients(pdev.function(fn), *device.distribute([H, H / 3]))


@pytest.mark.parametrize("traced", [False, True])
def test_remat_saves_memory(devices, traced):
    def layer(x):
        for _ in range(10):
            x = np.sin(x @ mixing)
        return x

    def grown(wrap, name):
        nonlocal mixing
        device = devices([name])
        mixing, x = device.replicate([np.eye(8), np.ones((20_000, 8))])
        before = peak(device)

        def loss(x):
            for _ in range(8):
                x = wrap(layer)(x)
            return x.sum()

        (pdev.function if traced else lambda fn: fn)(pdev.grad(loss))(x).numpy()
        return peak(device) - before

    mixing = None
    assert grown(pdev.remat, "cpu:66") < 0.6 * grown(lambda fn: fn, "cpu:67")


# Bounded loops


def root(a, most=30):
    return pdev.while_loop(lambda x: abs(x * x - a) > 1e-13, lambda x: (x + a / x) / 2, a, most)


def test_a_bound_stops_a_loop(device):
    assert device.unpack(root(device.pack([4.0, 1.0]), 1)) == [2.5, 1]
    assert root(pdev.asarray(4.0), 0) == 4 and np.isclose(root(pdev.asarray(4.0), 10**15), 2)


def test_a_bounded_loop_has_gradients(device, staged):
    slope = pdev.grad(lambda a: pdev.all_reduce(root(a)))
    assert np.allclose(device.unpack(staged(slope)(device.pack([4.0, 100.0]))), [0.25, 0.05])
    assert np.isclose(staged(pdev.grad(pdev.grad(root)))(4.0), -1 / 32)


# Saved graphs


def version_of(path):
    with np.load(path) as archive:
        return json.loads(archive["graph"].tobytes())["version"]


def test_saved_graphs(device, tmp_path):
    def fn(w, xs):
        return pdev.value_and_grad(lambda w: pdev.remat(rnn)(pdev.scan, w, H, xs)[1].sum())(w)

    specs = pdev.TensorSpec((3, 3)), pdev.TensorSpec((None, 5, 3))
    for given in device.replicate([W, XS]), specs:
        pdev.function(fn).trace(*given).save(tmp_path / "f")
        with device:
            found = pdev.load_function(tmp_path / "f")(*device.replicate([W, XS]))
        expected = pdev.value_and_grad(lambda w: rnn(python_scan, w, H, XS)[1].sum())(W)
        pdev.tree_map(lambda a, b: assert_same(np.asarray(a), np.asarray(b)), found, expected)
    assert version_of(tmp_path / "f") == 2
    pdev.function(pdev.vmap(pdev.grad(lambda x: x[1:].sum()))).trace(H).save(tmp_path / "f")
    assert version_of(tmp_path / "f") == 1


# debug_print


def test_debug_print(device, capfd):
    def loss(x):
        def step(x, i):
            pdev.debug_print("step {} of {}: {:.1f}", i, "two", x)
            return x * x, None

        pdev.debug_print("{} {}", device.distribute(np.arange(3)), 0.5)
        return pdev.all_reduce(pdev.scan(step, x, np.arange(2))[0])

    slope = pdev.function(pdev.grad(loss))
    slope(device.pack([2.0, 3.0])), slope(device.pack([2.0, 5.0]))
    device.synchronize()
    lines, (first, second) = sorted(capfd.readouterr().out.splitlines()), device.components
    expected = [f"[{first}] [0 1 2] 0.5"] * 2
    for name, x in [(first, 2), (first, 2), (second, 3), (second, 5)]:
        expected += [f"[{name}] step {i} of two: {x ** (i + 1)}.0" for i in range(2)]
    assert lines == sorted(expected)
    with pytest.raises(IndexError):
        pdev.debug_print("{} {}", device.device_ids)


# Mixtures


@pdev.custom_gradient
def product(a, b):
    return a * b, lambda g: (g * b, g * a)


# `r`, `w` and `k` are replicated, `p` is per-device, and `whole` is global.
MIXED = """np.sin(r * w), p | r + pdev.global_mean(p * w), p | r * k, np.sin(p + r)
r, product(p, w)
np.sin(whole * w + r).mean() + w, p * k | pdev.global_max(p * r) + k, p + w | w * k, p * r
r, pdev.cond(p.sum() > 0, lambda: p * w, lambda: p + r)
r, pdev.vmap(lambda e: product(e, w) + r)(p)
pdev.vmap(lambda e: np.sin(e * r) * w)(whole).mean() + r, p"""


@pytest.mark.parametrize("seed", range(12))
def test_generated_mixtures_of_kinds(devices, seed):
    device, rng = devices(3), np.random.default_rng(seed)
    names = globals() | {"whole": device.distribute(H[:4, 0])}
    texts = rng.choice(MIXED.replace("\n", "|").split("|"), 3)
    parts = device.pack([H[0, :2], H[0, :0], H[1, :1]])
    steps = [eval(f"lambda r, p, w, k: ({text})", names) for text in texts]

    def loss(scan, wrap, w):
        def step(carry, k):
            for one in steps:
                carry = wrap(one)(*carry, w, k)
            return carry, carry[0] * w

        (r, p), ys = scan(step, (w, parts * w), w * np.array([0.5, 0.7]))
        return r + pdev.global_sum(p * p) + ys.sum()

    def derivative(*how):
        slope = pdev.grad(lambda w: loss(*how, w))
        return (pdev.grad(slope) if seed % 3 == 0 else slope)(device.replicate(0.4))

    found = derivative(pdev.scan, pdev.remat if seed % 2 else lambda fn: fn)
    assert np.isclose(found, derivative(python_scan, lambda fn: fn)), texts


def test_a_weight_that_is_used_alone_and_with_the_data(device):
    x = device.distribute(np.array([1.0, 2, 3]))
    assert pdev.grad(pdev.remat(lambda w: (x * w).sum() + w))(device.replicate(0.4)) == 7


WRAPPERS = {
    "scan": lambda fn: lambda x: pdev.scan(lambda x, _: (fn(x), None), x, length=1)[0],
    "remat": pdev.remat,
    "vmap": pdev.vmap,
    "function": pdev.function,
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_what_a_tape_refuses_it_also_refuses_inside(name):
    w, x = pdev.Variable(3.0), pdev.asarray(np.ones(2))
    captures = pdev.custom_gradient(lambda x: (x * w, lambda g: g * w))

    def paused(x):
        with tape.stop_recording():
            return x * w

    with pdev.GradientTape(persistent=True) as tape:
        tape.watch(x)
        y = WRAPPERS[name](captures)(x)
        with pytest.raises(pdev.TraceError, match="cannot pause a tape"):
            WRAPPERS[name](paused)(x)
    assert tape.gradient(y, x).tolist() == [3, 3]
    with pytest.raises(pdev.GradientError, match="a tensor that it captures"):
        tape.gradient(y, w)


@pytest.mark.parametrize(
    ("fn", "slope"),
    [(lambda x: (x, x), 11), (lambda x: (pdev.stop_gradient(x) * 2, x * 2), 20)],
    ids=["its input", "equal values"],
)
def test_each_result_of_remat_has_its_own_gradient(device, staged, fn, slope):
    def loss(x):
        first, second = pdev.remat(fn)(x)
        return first + 10 * second

    assert float(staged(pdev.grad(loss))(device.replicate(3.0))) == slope
    assert float(pdev.grad(staged(loss))(device.replicate(3.0))) == slope


def test_a_write_in_a_loop_makes_a_tensor_per_device(device, staged):
    def total_of(x):
        total = np.zeros_like(device.replicate([0.0]))
        pdev.scan(lambda carry, row: (carry, np.add(total, row, out=total)), 0.0, x)
        return total

    assert device.gather(staged(total_of)(device.shard(np.arange(4.0)))).tolist() == [1, 5]
