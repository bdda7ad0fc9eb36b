"""The tape: what it records, what it answers, and what it refuses."""

import threading
from collections import namedtuple

import numpy as np
import pytest

import parallel_device as pdev
from helpers import arrays, assert_same, check, distinct

X = np.array([1.0, 2.0, 3.0])


@pytest.fixture(params=["host", "cpu:1", "parallel"])
def put(request, device):
    """Makes one value, on each sort of device."""
    where = device if request.param == "parallel" else request.param
    return lambda array: pdev.asarray(array, device=where)


def gradient_of(fn, *sources, **options):
    with pdev.GradientTape() as tape:
        tape.watch(sources)
        target = fn(*sources)
    return tape.gradient(target, sources if len(sources) > 1 else sources[0], **options)


# Values


def test_a_replicated_weight_gets_the_serial_gradient_and_independent_ones_their_own(
    device, staged
):
    @staged
    def slope(w, d):
        with pdev.GradientTape() as tape:
            loss = pdev.all_reduce((w * w + 1) * d)
        return tape.gradient(loss, w)

    with device:
        d = device.pack([1.0, 2.0])
        check(device, slope(pdev.Variable(1.0), d), 6.0)
        check(device, slope(pdev.Variable(1.0, replicated=False), d), [2.0, 4.0])


@pytest.mark.parametrize(
    ("combine", "bias", "kernel"),
    [
        (pdev.all_reduce, [[0.96, 1.00, 1.04, 1.08, 1.12]] * 2, [[0.99] * 5] * 2),
        (
            lambda gradients: gradients,
            [[0.99, 1.01, 1.03, 1.05, 1.07], [0.97, 0.99, 1.01, 1.03, 1.05]],
            [[1.005, 0.995, 0.985, 0.975, 0.965], [0.985, 0.995, 1.005, 1.015, 1.025]],
        ),
    ],
)
def test_a_step_of_a_dense_layer_with_independent_variables(device, staged, combine, bias, kernel):
    with device:
        w = pdev.Variable(np.ones((1, 5)), replicated=False)
        b = pdev.Variable(np.ones(5), replicated=False)

    @staged
    def step(x):
        with pdev.GradientTape() as tape:
            loss = (x @ w + b - np.arange(5)) ** 2
        for variable, g in zip((w, b), combine(tape.gradient(loss, (w, b)))):
            variable.assign_sub(0.01 * g)

    step(device.pack([[[-0.5]], [[0.5]]]))
    check(device, b, arrays(*bias))
    check(device, w[0], arrays(*kernel))


@pytest.mark.parametrize(
    ("fn", "x", "expected"),
    [
        (lambda x: x[[0, 0, 2]].sum(), X, [2, 0, 1]),
        (np.max, [0.6, 0.6, 0.3], [0.5, 0.5, 0]),
        (lambda x: x**0, [0.0], [0]),
        (lambda x: x * x + x, X, 2 * X + 1),
        (lambda x: x, X, [1, 1, 1]),
        (lambda x: (x * 2, {"square": x * x}), X, 2 * X + 2),
        (lambda x: x * (x > 1.5), X, [0, 1, 1]),
        (lambda x: x * x.astype(int), X, X),
        (lambda x: x[x > 1.5] ** 2, X, [0, 4, 6]),
        (lambda x: x[x > 1.5].astype(int) * x[1:], X, [0, 2, 3]),
        (lambda x: x.astype(float) * np.ones((2, 1)), X, [2, 2, 2]),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_gradient_has_its_sources_dtype_shape_and_device(put, staged, fn, x, expected, dtype):
    x = put(np.array(x, dtype))
    g = staged(lambda x: gradient_of(fn, x))(x)
    assert g.device == x.device
    assert_same(g, np.array(expected, dtype))


def test_a_complex_gradient_points_uphill(put, staged):
    z = np.array([1 + 2j, -3j])
    assert_same(staged(pdev.grad(lambda z: (abs(z) ** 2).sum()))(put(z)), 2 * z)
    assert_same(staged(pdev.grad(lambda z: z * z))(put(z)), 2 * z.conj())
    assert_same(staged(pdev.grad(lambda x: (x * (2 + 3j)).imag))(put(X)), 3 + 0 * X)


def test_sources_keep_their_structure(put):
    Layer = namedtuple("Layer", "w b")
    a, b, c = (pdev.Variable(put(value)) for value in X)
    with pdev.GradientTape() as tape:
        y = a * b
    found = tape.gradient(y, {"layer": Layer(a, b), "rest": [c, None, a]})
    assert pdev.tree_map(float, found) == {"layer": Layer(2, 1), "rest": [None, None, 2]}


def test_sources_can_be_a_dicts_values_a_generator_or_none_at_all():
    params = {"a": pdev.Variable(2.0), "b": pdev.Variable(3.0)}
    with pdev.GradientTape(persistent=True) as tape:
        tape.watch([])
        y = params["a"] * params["b"]
    for sources in params.values(), iter(params.values()):
        assert list(map(float, tape.gradient(y, sources))) == [3, 2]
    assert len(tape.gradient(y, [])) == 0


def test_an_intermediate_value_can_be_a_source(device, staged):
    @staged
    def both(w, x):
        with pdev.GradientTape() as tape:
            tape.watch(w)
            hidden = 3 * w
            loss = pdev.global_sum(hidden * x)
        return tape.gradient(loss, [hidden, w])

    for_hidden, for_w = both(device.replicate(1.0), device.shard(X))
    check(device, for_hidden, 6.0)
    check(device, for_w, 18.0)


def test_a_gradient_is_the_callers_own(put):
    a, b = gradient_of(lambda a, b: (a + b).sum(), put(X), put(X))
    a *= 5
    a[0] = 0
    assert_same(a, [0.0, 5, 5])
    assert_same(b, [1.0, 1, 1])


def test_an_unconnected_source_gets_none_or_zeros_of_its_kind(device, staged):
    x, ragged, one = device.replicate(X), device.shard(X), device.replicate(np.float32(1))
    assert gradient_of(lambda x, *_: x.sum(), x, ragged, one)[1:] == (None, None)
    zeros = staged(lambda *xs: gradient_of(lambda x, *_: x.sum(), *xs, unconnected="zero"))
    _, for_ragged, for_even, for_one = zeros(x, ragged, device.pack([1.0, 2.0]), one)
    check(device, for_ragged, arrays([0.0, 0], [0.0]))
    check(device, for_even, [0.0, 0.0])
    check(device, for_one, np.float32(0))


def test_output_gradients_weight_the_targets(put):
    x = pdev.Variable(put(X))
    with pdev.GradientTape(persistent=True) as tape:
        a, b = 2 * x, x * x
    assert_same(tape.gradient(a, x, [1, 0, 2]), [2.0, 0, 4])
    assert_same(tape.gradient(a, x, put(X)), 2 * X)
    assert_same(tape.gradient([a, b], x, [10, 1]), 20 + 2 * X)
    assert_same(tape.gradient([a, b], x, [[1, 0, 0], [0, 0, 1]]), [2.0, 0, 6])
    assert_same(tape.gradient((a, b), x, [None, 0.5]), 2 + X)
    assert_same(tape.gradient({"a": a, "b": b}, x, {"b": 0, "a": 1}), 2 + 0 * X)
    for target, weights in [(a, [1, 2]), ([a, b], [1]), ({"a": a}, {"b": 1}), (a, np.ones((1, 3)))]:
        with pytest.raises(pdev.GradientError, match="output_gradients must"):
            tape.gradient(target, x, weights)


def test_a_per_device_target_needs_weights_for_a_replicated_source(devices):
    for device in devices(1), devices(3):
        w = pdev.Variable(device.replicate(2.0))
        with pdev.GradientTape() as tape:
            y = w * (device.device_ids + 1)
            total = pdev.all_reduce(y)
        with pytest.raises(pdev.GradientError, match=r"global_mean.*replicated=False"):
            tape.gradient(y, w)
        with pytest.raises(pdev.GradientError, match="output_gradients is per-device"):
            tape.gradient(total, w, y)
        check(device, tape.gradient(y, w, 1.0), X[: len(device)].sum())  # nothing was lost


# Persistent and nested tapes


def test_only_a_persistent_tape_answers_twice(put):
    x = pdev.Variable(put(3.0))
    with pdev.GradientTape(persistent=True) as kept, pdev.GradientTape() as once:
        y = x * x
    assert [float(tape.gradient(y, x)) for tape in (kept, kept, once)] == [6, 6, 6]
    with kept:
        z = y * x
    assert float(kept.gradient(z, x)) == 27
    for again in (lambda: once.gradient(y, x), lambda: once.jacobian(y, x), once.__enter__):
        with pytest.raises(pdev.GradientError, match="persistent=True"):
            again()


def test_tapes_nest_to_any_order_through_a_collective(device, staged):
    @staged
    def derivatives(w, x):
        with pdev.GradientTape() as third:
            with pdev.GradientTape() as second:
                with pdev.GradientTape() as first:
                    loss = pdev.global_sum(x * w**3) + w**4
                slope = first.gradient(loss, w)
            bend = second.gradient(slope, w)
        return slope, bend, third.gradient(bend, w)

    found = derivatives(pdev.Variable(device.replicate(2.0)), device.shard(X))
    assert list(map(float, found)) == [72 + 32, 72 + 48, 36 + 48]


def test_a_persistent_tape_records_its_own_gradient(put):
    x = pdev.Variable(put(2.0))
    with pdev.GradientTape(persistent=True) as tape:
        slope = tape.gradient(x**3, x)
    assert float(tape.gradient(slope, x)) == 12


def test_a_tape_stops_at_an_exception_and_cannot_be_entered_twice(put):
    x = pdev.Variable(put(1.0))
    tape = pdev.GradientTape()
    with pytest.raises(pdev.GradientError, match="already recording"), tape, tape:
        pass
    with pytest.warns(UserWarning, match="after the tape's `with` block"):
        assert tape.gradient(2 * x, x) is None


def test_a_long_chain_needs_no_recursion():
    x = y = pdev.Variable(1.0)
    with pdev.GradientTape() as tape:
        for _ in range(100_000):
            y = y + x
    assert float(tape.gradient(y, x)) == 100_001


def test_a_jacobian_has_the_targets_axes_and_then_the_sources(put, staged):
    @staged
    def jacobians(a, x, unused):
        with pdev.GradientTape() as tape:
            tape.watch([a, x, unused])
            y = np.tanh(a @ x)
        return tape.jacobian(y, [a, x, unused])

    a = distinct((2, 3))
    for_a, for_x, nothing = jacobians(put(a), put(X), put(1.0))
    slopes = 1 - np.tanh(a @ X) ** 2
    assert_same(for_x, slopes[:, None] * a)
    assert_same(for_a, np.diag(slopes)[:, :, None] * X)
    assert nothing is None


def test_jacobians_of_ragged_empty_and_scalar_values(device):
    x, w = pdev.Variable(device.shard(X)), pdev.Variable(device.replicate(X))
    with pdev.GradientTape(persistent=True) as tape:
        squares, local, empty = pdev.all_gather(x * x, 0), x * x, w[:0] * 2
        slope = tape.gradient(pdev.global_sum(x) * (w**3).sum(), w)
        total = local.sum()
    check(device, tape.jacobian(squares, x), [np.diag(2 * X)[:, :2], np.diag(2 * X)[:, 2:]])
    check(device, tape.jacobian(total, x), [2 * X[:2], 2 * X[2:]])
    check(device, tape.jacobian(slope, w), np.diag(36 * X))
    check(device, tape.jacobian(empty, w), np.zeros((0, 3)))
    check(device, tape.jacobian(squares, w, unconnected="zero"), np.zeros((3, 3)))
    with pytest.raises(pdev.GradientError, match="one target shape"):
        tape.jacobian(local, x)
    with pytest.raises(pdev.GradientError, match="one tensor"):
        tape.jacobian([total], x)


# What is recorded


def test_stop_recording_hides_ops_and_views_from_that_tape_alone(put, staged):
    @staged
    def slopes(x):
        with pdev.GradientTape() as outer, pdev.GradientTape() as inner:
            with inner.stop_recording():
                hidden, view = 2 * x, x[::-1][::-1]
            y = x * hidden + x * view
        return inner.gradient(y, x), outer.gradient(y, x)

    partial, whole = slopes(pdev.Variable(put(X)))
    assert_same(partial, 3 * X)
    assert_same(whole, 6 * X)


def test_each_thread_has_its_own_tapes(device):
    w, together, found = pdev.Variable(device.replicate(1.0)), threading.Barrier(3), {}

    def work(scale):
        x = device.shard(scale * X)
        with pdev.GradientTape() as tape:
            together.wait(20)
            loss = pdev.global_sum(w * x)
            together.wait(20)
        found[scale] = float(tape.gradient(loss, w)), loss

    threads = [threading.Thread(target=work, args=(scale,)) for scale in (1, 2, 3)]
    with pdev.GradientTape() as main:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert [found[scale][0] for scale in (1, 2, 3)] == [6, 12, 18]
    assert main.gradient(found[1][1], w) is None


def test_a_variable_that_is_not_trainable_counts_only_if_watched(put):
    frozen = pdev.Variable(put(3.0), trainable=False)
    with pdev.GradientTape() as tape:
        y = frozen * frozen
    assert tape.gradient(y, frozen) is None
    assert float(gradient_of(lambda x: x * x, frozen)) == 6


def test_a_source_that_was_never_watched_warns(put):
    x = put(X)
    with pdev.GradientTape() as tape:
        y = x * x
    with pytest.warns(UserWarning, match=r"tape\.watch") as caught:
        assert tape.gradient(y, x) is None
    assert caught[0].filename == __file__


def test_reading_gives_constants(device):
    def fn(x):
        return x * device.shard(device.gather(x)) + x * device.pack(device.unpack(x))

    check(device, gradient_of(fn, device.shard(X)), [2 * X[:2], 2 * X[2:]])


# Writes and views


def assigned(x):
    y = x * x
    y[1] = 5 * x[0]
    return y


def updated(x):
    y = np.exp(x)
    y *= x
    y /= x + 1
    y[1:] += x[:-1]
    np.sin(y, out=y)
    return y


def filled(x):
    y = pdev.zeros((2, 3), device=x.device)
    y[0] = x
    y[1, [0, 0, 2]] = x * x
    y[y > 2.5] *= x[0]
    return y * y


def written_through_views(x):
    y = x * np.ones((2, 1))
    row, flat = y[0], y.reshape(-1)
    row *= x
    y.T[1][1] = x[2] ** 2
    flat[-1] += row[0]
    return row * flat[3:]


def source_is_written(x):
    x *= x
    x[0] = x[1] * 2
    return x * x


def result_is_a_stale_view(x):
    y = x * x
    view = y[1:]
    y *= x
    return view


@pytest.mark.parametrize(
    "fn",
    [
        assigned,
        updated,
        filled,
        written_through_views,
        source_is_written,
        result_is_a_stale_view,
    ],
)
def test_writes_under_a_tape_match_finite_differences(put, staged, fn):
    x = put(X + 0.1)
    pdev.check_gradients(staged(fn), x)
    pdev.check_gradients(staged(pdev.grad(lambda x: (fn(x) ** 2).sum())), x)


def test_writing_per_device_values_into_a_replicated_tensor(device, staged):
    def fn(w, x):
        y = w * w
        y[1:][0] = x.sum() * w[0]
        y[2] += x.sum()
        return pdev.all_reduce(y * y)

    pdev.check_gradients(staged(fn), device.replicate(X), device.shard(X))


def test_an_overwritten_element_gets_zero_even_from_an_infinite_gradient(put):
    def fn(x):
        y = x * x
        y[:2][0] = 0
        return y

    assert_same(gradient_of(fn, put(X), output_gradients=[np.inf, 1, 1]), [0.0, 4, 6])


def test_later_writes_do_not_disturb_a_tape(put):
    w, x, array = pdev.Variable(put(X)), put(X), X.copy()
    with pdev.GradientTape() as tape:
        tape.watch(x)
        y = np.exp(w * x) * array
        loss = y.sum()
    w -= 1
    x[1:] = 0
    y *= 0
    array[:] = 0
    for g in tape.gradient(loss, [w, x]):
        assert_same(g, X * X * np.exp(X * X))


def test_a_view_made_before_the_tape_leads_to_its_base(put):
    w, x = pdev.Variable(put(X)), put(X)
    of_w, of_x = w[1:][::-1], x.reshape(3, 1)
    for _ in range(2):
        with pdev.GradientTape() as tape:
            before_watch = x[:1]
            tape.watch([of_x, x])
            loss = (of_w * [1, 10]).sum() + (of_x**2).sum() + before_watch[0]
        for_w, for_x, for_view = tape.gradient(loss, [w, x, of_x])
        assert_same(for_w, [0.0, 10, 1])
        assert_same(for_x, [3.0, 4, 6])
        assert_same(for_view, 2 * X[:, None])


def test_a_view_that_was_looked_at_off_the_tape_stays_on_it(put):
    x = pdev.Variable(put(X))
    with pdev.GradientTape(persistent=True) as tape:
        y = x * 2
        view, late = y[1:], y[:1]
        y *= x
        with tape.stop_recording():
            assert_same(view, 2 * X[1:] ** 2)
        loss = view.sum()
    assert_same(late, [2.0])
    assert_same(tape.gradient(loss, x), [0.0, 8, 12])
    assert_same(tape.gradient(late, x), [4.0, 0, 0])


def test_a_watched_view_survives_writes_to_its_base(put):
    base = put(np.arange(5.0))
    a, b = base[:2], base[2:4]
    with pdev.GradientTape() as tape:
        tape.watch([a, b])
        base[4] = 7
        a[1:] *= 3
        loss = (a * b).sum()
    for_a, for_b = tape.gradient(loss, [a, b])
    assert_same(for_a, [2.0, 9])
    assert_same(for_b, [0.0, 3])


@pytest.mark.parametrize("view_of", [np.diagonal, lambda x: np.broadcast_to(x, (2, 2, 2))])
@pytest.mark.parametrize("kind", [pdev.asarray, pdev.Variable])
def test_a_watched_read_only_view_does_not_lose_its_gradient_silently(put, kind, view_of):
    base = kind(put(np.ones((2, 2))))
    view = view_of(base)
    with pdev.GradientTape(persistent=True) as tape:
        tape.watch(view)
        before = (view**2).sum()
        base[0, 1] = 7
        after = before + view.sum()
    assert_same(tape.gradient(before, view), np.full(view.shape, 2.0))
    with pytest.raises(pdev.GradientError, match=r"read-only view.*Watch a copy"):
        tape.gradient(after, view)


def test_a_variables_gradient_is_the_sum_over_its_reads(put, staged):
    @staged
    def slope(w):
        with pdev.GradientTape() as tape:
            before = w * w
            w.assign_add(1.0)
            between = w * w
            w.assign(10.0)
            loss = before + between + w * w
        return tape.gradient(loss, w)

    assert float(slope(pdev.Variable(put(2.0)))) == 4 + 6 + 20


def test_a_variable_can_be_the_target(put):
    w = pdev.Variable(put(X))
    with pdev.GradientTape() as tape:
        pass
    assert_same(tape.gradient(w[1:], w), [0.0, 1, 1])


@pytest.mark.parametrize(
    "write",
    [
        lambda w, x: w.assign(2 * x),
        lambda w, x: w.assign_sub(x),
        lambda w, x: w.__setitem__(0, x[0]),
        lambda w, x: w[1:].__imul__(x[1:]),
        lambda w, x: (w.assign(x), w.assign_add(1.0)),
    ],
)
def test_a_path_through_a_write_to_a_trainable_variable_raises(put, write):
    x, trainable, state = put(X), pdev.Variable(put(X)), pdev.Variable(put(X), trainable=False)
    stepped = pdev.Variable(put(X), trainable=False)
    with pdev.GradientTape(persistent=True) as tape:
        tape.watch(x)
        write(trainable, x)
        write(state, x)
        through, beside, through_state = trainable * 1, x * x, state * 1
    with pytest.raises(pdev.GradientError, match=r"a write to a trainable variable.*stop_gradient"):
        tape.gradient(through, x)
    assert_same(tape.gradient(beside, x), 2 * X)
    write(stepped, x + 1)  # each write is linear in x, and this is one step along it
    assert_same(tape.gradient(through_state, x), stepped - state)


# Bad input


def test_arrays_and_integers_are_refused_and_cost_nothing(put):
    x, count = pdev.Variable(put(X)), pdev.Variable(put(3))
    with pdev.GradientTape() as tape:
        with pytest.raises(pdev.GradientError, match=r"not a ndarray.*pdev\.grad"):
            tape.watch(X)
        y, place = x * count, x.argmax()
    for target, source, message in [
        (y, count, r"a source has dtype int64.*astype\(float\)"),
        (y, count[count > 0], "a source has dtype int64"),
        (place, x, "the target has dtype int64"),
        (y, X, "a source must be a tensor"),
        (1.5, x, "the target must be a tensor"),
        (None, x, "the target must be a tensor"),
    ]:
        with pytest.raises(pdev.GradientError, match=message):
            tape.gradient(target, source)
    with pytest.raises(ValueError, match="'none' or 'zero'"):
        tape.gradient(y, x, unconnected="zeros")
    assert_same(tape.gradient(y, x), 3 + 0 * X)


@pytest.mark.parametrize(
    ("name", "fn"),
    [
        ("run", lambda x: x.device.run(np.sin, x)),
        ("run", lambda x: x.device.run(lambda: 2 * x)),
        ("run", lambda x: x.device.run(lambda box: box.pop(), x.device.run(lambda a: {a[0]}, x))),
        ("histogram", lambda x: np.histogram(x, 2)[1]),
        ("nan_to_num", lambda x: np.nan_to_num(pdev.stop_gradient(x), nan=x[0])),
        ("opaque", pdev.register_op("opaque", np.sin)),
    ],
)
def test_an_op_with_no_gradient_is_named_if_it_lies_on_the_path(device, name, fn):
    x = device.shard(X)
    with pytest.raises(pdev.GradientError, match=f"^{name} has no gradient.*stop_gradient"):
        gradient_of(lambda x: fn(x) * 2, x)
    beside = gradient_of(lambda x: (fn(x), x * x)[1] + 0 * pdev.stop_gradient(fn(x)).sum(), x)
    check(device, beside, [2 * X[:2], 2 * X[2:]])


def test_no_gradient_passes_through_a_variable_that_run_may_have_written(device):
    x = device.pack([1.0, 2.0])
    own, state = pdev.Variable(x), pdev.Variable(x, trainable=False)
    with pdev.GradientTape(persistent=True) as tape:
        tape.watch(x)
        state += x
        device.run(lambda variable: None, state)
        device.run(lambda variable, x: variable.fill(x), own, 3 * x)
        square, copied = own * own, state * 1
    check(device, tape.gradient(square, own), [6.0, 12.0])
    for target in square, copied:
        with pytest.raises(pdev.GradientError, match="run, which may write to a variable"):
            tape.gradient(target, x)


def test_a_closed_device_says_so(devices):
    device = devices(2)
    w = pdev.Variable(device.replicate(X))
    with pdev.GradientTape() as tape:
        y = w * w
    device.close()
    with pytest.raises(pdev.PlacementError, match="closed"):
        tape.gradient(y, w)


def test_reading_a_loss_that_is_then_scaled_is_quiet(device):
    w = pdev.Variable(device.replicate([1.0, 2.0]))
    with pdev.GradientTape() as tape:
        loss = (w * w).sum()
        shown = float(loss)
        scaled = loss / 4.0
    assert (shown, tape.gradient(scaled, w).tolist()) == (5, [0.5, 1])
