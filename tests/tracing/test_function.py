"""`pdev.function` gives the eager call's results, and traces only when it must."""

import dataclasses
import gc
import inspect
import math
import threading
import weakref
from collections import namedtuple

import numpy as np
import pytest

import parallel_device as pdev
from helpers import arrays, assert_same, check, distinct, parts_of
from pdev_core.runtime.caller.controller import controller
from pdev_core.runtime.protocol import FREE, Command


def counted(fn):
    """`fn` traced, with a list that grows by one at each trace."""
    traces = []

    def wrapper(*args, **kwargs):
        traces.append(None)
        return fn(*args, **kwargs)

    return pdev.function(wrapper), traces


def test_a_broadcast_and_a_product(device):
    f = pdev.function(lambda x, y: pdev.broadcast(x) * y)
    check(device, f(device.pack([2, 9]), device.pack([1, 3])), arrays(2, 6))


def test_a_training_step_is_one_command(device, monkeypatch):
    x, w = device.shard(distinct((5, 3))), pdev.Variable(device.replicate(distinct((3, 2), seed=1)))

    @pdev.function
    def step(rate):
        with pdev.GradientTape() as tape:
            loss = pdev.global_mean((x @ w) ** 2)
        w.assign_sub(rate * tape.gradient(loss, w))
        return loss

    data, weights, sent = distinct((5, 3)), distinct((3, 2), seed=1), []
    step(0.1)
    device.synchronize()
    send = controller.send_commands
    monkeypatch.setattr(
        controller, "send_commands", lambda batch: sent.extend(batch) or send(batch)
    )
    loss = step(0.2)
    controller.flush()
    assert len([command for command in sent if Command(*command).code != FREE]) == 1
    for rate in (0.1, 0.2):
        expected = np.mean((data @ weights) ** 2)
        weights -= rate * 2 * data.T @ (data @ weights) / 10
    check(device, loss, expected)
    check(device, w, weights)


def test_structures_and_absent_results(device):
    Pair = namedtuple("Pair", "a b")

    @dataclasses.dataclass
    class Box:
        t: object
        label: str

    @pdev.function
    def f(pair, *, box):
        return {"sum": pair.a + box.t, "none": None, "rest": [Pair(pair.b, 3), box.label]}

    t = device.pack([1.0, 2.0])
    for _ in range(2):
        result = f(Pair(t, 0.5), box=Box(t * 10, "text"))
        check(device, result.pop("sum"), arrays(11.0, 22.0))
        assert result == {"none": None, "rest": [Pair(0.5, 3), "text"]}
    assert pdev.function(lambda: None)() is None


s = 2


def test_a_global_is_read_again(monkeypatch):
    f = pdev.function(lambda x: x * s)
    assert int(f(pdev.asarray(3))) == 6
    monkeypatch.setitem(globals(), "s", 5)
    assert int(f(pdev.asarray(3))) == 15


def test_rebinding_a_tensor_or_a_float_needs_no_new_trace(device):
    traces, x, rate = [], device.pack([1.0, 2.0]), 1.0

    @pdev.function
    def f():
        traces.append(None)
        return [x * rate for _ in range(1)][0]  # noqa: RUF015 (nested code reads the names too)

    for i in range(20):
        x, rate = device.pack([i + 1.0, i + 2.0]), i / 2
        check(device, f(), arrays((i + 1) * rate, (i + 2) * rate))
    assert len(traces) == 1


def test_an_attribute_is_fixed_though_a_name_held_the_same_tensor(device):
    x = device.pack([1.0, 2.0])
    fixed = {"start": x}
    f = pdev.function(lambda: x - fixed["start"])
    check(device, f(), arrays(0.0, 0.0))
    x = x * 3
    check(device, f(), arrays(2.0, 4.0))


def test_a_function_may_update_its_own_outer_names(device):
    count, total = 0, device.pack([0.0, 0.0])
    alias = total

    @pdev.function
    def f(x):
        nonlocal count, total
        count += 1
        total += x

    for _ in range(3):
        f(device.pack([1.0, 2.0]))
    assert (count, total is alias) == (1, True)
    check(device, total, arrays(3.0, 6.0))


def test_a_thousand_learning_rates_make_one_trace(device):
    w = pdev.Variable(device.replicate(np.float32(0)))
    f, traces = counted(lambda rate: w.assign_add(rate / 2 if rate >= 0 else 0))
    for i in range(1000):
        f(float(i))
    assert len(traces) == 1
    check(device, w, np.float32(999 * 1000 / 4))
    f(-1.0)
    assert len(traces) == 2
    check(device, w, np.float32(999 * 1000 / 4))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, r: x * (1 - r) ** 2,
        lambda x, r: x * math.sqrt(r),
        lambda x, r: x * np.exp(r),
        lambda x, r: np.clip(x, -r, r),
        lambda x, r: x + np.arange(2.0) * r,
        lambda x, r: np.where(x > r, r, x),
        lambda x, r: x * max(r, 0.5),
        lambda x, r: x[: int(r * 2)],
        lambda x, r: np.full_like(x, r),
        lambda x, r: np.quantile(x, r),
        lambda x, r: x * pdev.asarray([r, 1.0]),
    ],
)
@pytest.mark.parametrize("kind", [float, np.float32, np.float64])
def test_floats_act_as_they_do_eagerly(device, fn, kind):
    x, f = device.pack(parts_of([(2,), (2,)], "float32")), pdev.function(fn)
    for rate in map(kind, (0.25, 0.75, 0.25)):
        check(device, f(x, rate), device.unpack(fn(x, rate)))


@pytest.mark.parametrize("dtype", ["int8", "float32", "bool"])
def test_equal_numbers_of_different_types_keep_their_dtypes(device, dtype):
    f, parts = pdev.function(lambda x, n: x + n), parts_of([(2,), (2,)], dtype)
    for number in (1, 1.0, True) * 2:
        check(device, f(device.pack(parts), number), [part + number for part in parts])


def test_methods_have_one_trace_for_each_object_and_end_with_it(device):
    traces = []

    class Model:
        def __init__(self, value):
            self.w = pdev.Variable(device.replicate(value))

        @pdev.function
        def grow(self, x):
            traces.append(None)
            return self.w.assign_add(x)

    a, b = Model(0.0), Model(100.0)
    for _ in range(100):
        assert a.grow(1.0) is a.w
    assert (len(traces), float(a.w), float(b.grow(1.0))) == (1, 100, 101)
    variable = weakref.ref(a.w)
    del a
    gc.collect()
    assert variable() is None
    assert float(Model(5.0).grow(1.0)) == 6


def test_host_arrays_are_inputs_and_can_be_written(device):
    w = device.replicate(distinct((3,)))

    def fn(x, out):
        out += 1
        return (x * 2) @ w

    f, traces = counted(fn)
    out = np.zeros(2)
    for seed in range(3):
        x = distinct((2, 3), seed=seed)
        check(device, f(x, out), (x * 2) @ distinct((3,)))
    assert (len(traces), out.tolist()) == (1, [3, 3])


def test_captured_arrays_are_read_again_and_tensors_made_inside_start_afresh(device):
    table = np.array([1.0, 2.0])

    @pdev.function
    def f(x):
        total = pdev.asarray(table, device=device)
        total += x
        return total

    x = device.pack([1.0, 2.0])
    for _ in range(2):
        for _ in range(2):
            check(device, f(x), [table + 1, table + 2])
        table += 10


@pytest.mark.parametrize("size", [3, 300_000])
def test_a_result_is_never_overwritten_by_a_later_call(device, size):
    state = device.shard(np.zeros(2 * size))

    @pdev.function
    def f(x):
        state[...] += x
        inner = state * 2 + 1
        return inner, inner[1:], state.copy(), pdev.zeros(2, device=device)

    results = [f(float(i)) for i in range(4)]
    results[0][3][0] = 5
    for total, (inner, tail, copy, _) in zip([0, 1, 3, 6], results):
        check(device, inner, [np.full(size, 2.0 * total + 1)] * 2)
        check(device, tail, [np.full(size - 1, 2.0 * total + 1)] * 2)
        check(device, copy, [np.full(size, float(total))] * 2)
    check(device, f(0.0)[3], np.zeros(2))


def test_a_write_leaves_other_holders_of_the_old_value_alone(device):
    w = pdev.Variable(device.replicate(np.ones(3)))
    f = pdev.function(lambda: w.assign_add(1.0))
    f()
    before, view, component = pdev.stop_gradient(w), w[1:], w.components[1]
    with pdev.GradientTape() as tape:
        loss = (w * w).sum()
    f()
    check(device, before, np.full(3, 2.0))
    check(device.components[1], component, np.full(3, 2.0))
    check(device, view, np.full(2, 3.0))
    check(device, tape.gradient(loss, w), np.full(3, 4.0))


def write_first(a, b):
    a += 1
    return b * 1


@pytest.mark.parametrize(
    "pick",
    [
        lambda t, u: (t, t),
        lambda t, u: (t, u),
        lambda t, u: (t[1:], t[:-1]),
        lambda t, u: (t, t[::-1]),
        lambda t, u: (t[0, ...], t),
        lambda t, u: (t[1:], u),
    ],
)
def test_arguments_that_share_memory_behave_as_in_numpy(device, pick):
    f = pdev.function(write_first)
    parts, others = parts_of([(3,), (3,)]), parts_of([(3,), (3,)], seed=1)
    t, u = device.pack(parts), device.pack(others)
    f(*[x.copy() for x in pick(t, u)])  # the same signature, with nothing shared
    for _ in range(2):
        check(device, f(*pick(t, u)), [write_first(*pick(p, o)) for p, o in zip(parts, others)])
        check(device, t, parts)


@pytest.mark.parametrize("first", ["same", "other"])
def test_an_argument_that_is_also_captured(device, first):
    box = [pdev.Variable(device.replicate(2.0)), pdev.Variable(device.replicate(5.0))]

    def fn(v):
        with pdev.GradientTape() as tape:
            loss = v * box[0]
        gradient = tape.gradient(loss, v)
        v += 1
        return gradient, box[0] * 1

    f, values = pdev.function(fn), [2.0, 5.0]
    for which in [0, 1, 0, 1] if first == "same" else [1, 0, 1, 0]:
        gradient = values[0] * (2 if which == 0 else 1)
        values[which] += 1
        assert list(map(float, f(box[which]))) == [gradient, values[0]]
    assert list(map(float, box)) == values


def test_results_that_are_inputs_or_views_stay_live(device):
    t = device.shard(np.zeros(4))
    same, row = pdev.function(lambda x: (x, x[1:]))(t)
    row += 1
    assert same is t
    check(device, t, arrays([0.0, 1.0], [0.0, 1.0]))


def test_a_captured_view_follows_its_base(device):
    t = device.shard(np.arange(8.0).reshape(4, 2))
    views = [t.T, t.reshape(-1)]
    f = pdev.function(lambda: views[0].sum() + views[1][0])
    check(device, f(), arrays(6.0, 26.0))
    t += 1
    check(device, f(), arrays(11.0, 31.0))


def test_a_write_through_a_reshape_shows_or_raises(device):
    def fn(x):
        x.reshape(-1)[1] = 7

    t = device.replicate(np.zeros((2, 2)))
    pdev.function(fn)(t)
    check(device, t, np.array([[0.0, 7.0], [0.0, 0.0]]))
    with pytest.raises(ValueError, match="copy"):
        pdev.function(lambda x: fn(x.T * 1))(t)
    with pytest.raises(ValueError, match="copy"):
        pdev.function(fn)(t.T * 1)
        device.synchronize()


def test_a_per_device_write_changes_a_captured_tensors_kind(device):
    box = [device.replicate(np.zeros(1))]

    @pdev.function
    def f(x):
        box[0][...] += x
        return pdev.global_sum(box[0])

    assert [float(f(device.pack([1.0, 2.0]))) for _ in range(2)] == [3, 6]
    check(device, box[0], arrays([2.0], [4.0]))


@pytest.mark.parametrize("options", [{}, {"replicated": True}])
def test_draws_are_fresh_and_equal_the_eager_ones(device, options):
    with device:
        traced, eager = (pdev.random.default_rng(7, **options) for _ in range(2))

    def draw(rng):
        return rng.normal(size=3) + rng.integers(0, 10, 3)

    f = pdev.function(draw)
    results = [np.array(device.unpack(f(traced))) for _ in range(3)]
    assert len({result.tobytes() for result in results}) == 3
    for result in results:
        assert_same(result, np.array(device.unpack(draw(eager))), exact=True)


@pytest.mark.parametrize("rng", [np.random, np.random.default_rng(0)], ids=["module", "generator"])
def test_drawing_from_numpy_warns(rng):
    with pytest.warns(UserWarning, match="same numbers"):
        pdev.function(lambda x: x + rng.normal())(pdev.zeros(1))


def test_nested_functions_and_several_devices(devices):
    device = devices(2)
    inner = pdev.function(lambda x: x * 2)

    @pdev.function
    def outer(x, a):
        with pdev.on_device("cpu:3"):
            product = inner(a) @ a
        swapped = device.pack(x.components[::-1])
        return pdev.all_reduce(inner(swapped) * product).to_device("host"), swapped

    for scale in (1.0, 3.0):
        total, swapped = outer(device.pack([1.0, 2.0]), np.array([1.0, scale]))
        check("host", total, np.float64(12 * (1 + scale**2)))
        check(device, swapped, arrays(2.0, 1.0))


def test_the_scope_is_part_of_the_signature(device):
    f = pdev.function(lambda: pdev.ones(2))
    check("host", f(), np.ones(2))
    with device:
        check(device, f(), np.ones(2))


def test_a_tape_around_a_call(device):
    @pdev.custom_gradient
    def scaled(x, factor):
        y = x * x
        return y, lambda g: (g * y * factor * 2, None)

    w = pdev.Variable(device.replicate(3.0))
    f, traces = counted(lambda x, factor: pdev.global_sum(scaled(x, factor) + w**3 * x))
    for factor in (1.0, 2.0):
        x = device.pack([1.0, 1 + factor])
        with pdev.GradientTape() as outer:
            with pdev.GradientTape() as tape:
                tape.watch(x)
                loss = f(x, factor)
            for_x, for_w = tape.gradient(loss, [x, w])
        check(device, for_x, arrays(27 + 2 * factor, 27 + 2 * factor * (1 + factor) ** 2))
        check(device, for_w, np.float64(27 * (2 + factor)))
        check(device, outer.gradient(for_w, w), np.float64(18 * (2 + factor)))
    assert len(traces) == 1


def test_variables_may_be_made_in_the_first_call_only(device):
    state = {}

    @pdev.function
    def accumulate(x):
        if not state:
            state["sum"] = pdev.Variable(x * 0)
        return state["sum"].assign_add(x) * 1

    x = device.pack([1.0, 2.0])
    for calls in (1, 2, 3):
        check(device, accumulate(x), arrays(1.0 * calls, 2.0 * calls))
    always = pdev.function(lambda x: pdev.Variable(x))
    always(x)
    with pytest.raises(pdev.TraceError, match="first call"):
        always(x)


def test_shapes_of_ops_with_no_rule(device):
    square = pdev.register_op("outer_square", lambda x: np.outer(x, x))

    def fn(x):
        values, _ = np.linalg.eig(square(x) + 1)
        return square(x).reshape(pdev.local_shape(square(x))[0], -1), np.sort(values.real)

    x = device.pack(parts_of([(2,), (3,)]))
    for traced, eager in zip(pdev.function(fn)(x), fn(x)):
        check(device, traced, device.unpack(eager))


def test_a_shape_that_depends_on_data(device):
    f = pdev.function(lambda x: (x[x > 0] * 2, pdev.global_mean(x[x > 0])))
    g = pdev.function(lambda x: x[x > 0] * 2)
    for values in ([1.0, -1.0, 2.0, 3.0], [-1.0, -1.0, -2.0, 3.0]):
        parts = np.split(np.array(values), 2)
        check(device, g(device.pack(parts)), [part[part > 0] * 2 for part in parts])
        assert float(f(device.pack(parts))[1]) == np.mean([v for v in values if v > 0])
    with pytest.raises(pdev.TraceError, match="depends on data"):
        pdev.function(lambda x: len(x[x > 0]))(device.pack(parts))
    sly = pdev.register_op("sly", lambda x: x[x < 100])
    with pytest.raises(pdev.TraceError, match="depends on data"):
        np.asarray(pdev.function(lambda x: sly(x) / len(sly(x)))(device.replicate([1.0, 200.0])))


@pytest.mark.parametrize("read", [bool, float, np.asarray, lambda t: t.device.unpack(t)])
@pytest.mark.parametrize("captured", [False, True])
def test_reading_a_tensor_while_tracing(device, read, captured):
    box = [device.replicate(1.0)]
    with pytest.raises(pdev.TraceError, match=r"pdev\.cond"):
        pdev.function(lambda x: read(box[0] if captured else x))(device.replicate(2.0))
    check(device, box[0], np.float64(1))


@pytest.mark.parametrize("where", ["host", "cpu:0"])
def test_a_leaked_tensor(where):
    leaked, x = [], pdev.asarray([1.0], device=where)
    pdev.function(lambda x, r: leaked.extend([x * 2, r]))(x, 1.0)
    for use in (np.asarray, lambda t: x + t, pdev.function(lambda t: x + leaked[0])):
        with pytest.raises(pdev.TraceError, match="does not exist outside"):
            use(leaked[0])
    with pytest.raises(pdev.TraceError, match="does not exist outside"):
        x * leaked[1]
    assert "traced" in repr(leaked[0])


def test_run_cannot_be_traced_and_a_function_can_be_run(device):
    with pytest.raises(pdev.TraceError, match="register_op"):
        pdev.function(lambda: device.run(print))()
    check(device, device.run(pdev.function(lambda x: x * 2), device.pack([1, 2])), arrays(2, 4))


def test_a_failed_trace_changes_nothing(device):
    w = pdev.Variable(device.replicate(1.0))

    def fn():
        w.assign_add(1)
        raise KeyError

    with pytest.raises(KeyError):
        pdev.function(fn)()
    check(device, w + 0, np.float64(1))


@pytest.mark.parametrize("place", ["before", "after", "alone"])
def test_an_error_in_a_plan_names_its_line_and_undoes_the_writes(device, place):
    w = pdev.Variable(device.replicate(np.zeros(2)))
    line = inspect.currentframe().f_lineno + 7

    @pdev.function
    def f(x, index):
        w[...] += 1
        if place == "after":
            x = x + pdev.all_reduce(x)
        picked = x[index]
        if place == "before":
            w[...] += pdev.all_reduce(picked)
        return picked

    x = device.shard(np.arange(4.0))
    failed = f(x, device.pack([[0], [9]]))
    with pytest.raises(IndexError) as caught:
        device.synchronize()
    assert f"{device.components[1]} by getitem, at {__file__}:{line}" in caught.value.__notes__[0]
    with pytest.raises(IndexError):
        device.unpack(failed)
    check(device, w, np.zeros(2))
    f(x, device.pack([[0], [1]]))
    check(device, w, np.full(2, 4.0 if place == "before" else 1.0))


def test_warnings_and_error_modes(device):
    x = device.pack([0.0, 1.0])
    with pytest.warns(RuntimeWarning, match="divide"):
        device.unpack(pdev.function(lambda x: 1 / x)(x))

    @pdev.function
    def quiet(x):
        with np.errstate(divide="ignore"):
            return 1 / x

    check(device, quiet(x), arrays(np.inf, 1.0))
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        device.unpack(pdev.function(lambda x: 1 / x)(x))


@pytest.mark.parametrize(
    ("make", "cause"), [(lambda i: np.zeros(i), r"'x'.*\(4,\)"), (lambda i: i, "'x'.* 4")]
)
def test_retracing_warns_with_its_cause(make, cause):
    f = pdev.function(lambda x: pdev.ones(1) + 1)
    with pytest.warns(UserWarning, match=cause):
        for i in range(5):
            f(make(i))


@pytest.mark.filterwarnings("ignore:.*was traced")
def test_the_cache_is_bounded_and_plans_end_with_their_function(device):
    def plans():
        from pdev_core.runtime.worker import here

        return sum(type(x).__name__ == "Plan" for x in here.current_member().values.values())

    gc.collect()
    before, x = int(device.run(plans)), device.pack([1, 2])
    f = pdev.function(lambda x, n: x + n)
    for n in range(100):
        f(x, n)
    assert int(device.run(plans)) - before == 64
    del f
    assert int(device.run(plans)) == before


def test_calls_from_several_threads(device):
    w = device.replicate(2.0)
    f = pdev.function(lambda x: pdev.all_reduce(x * w))
    results = {}

    def work(i):
        results[i] = [float(f(device.pack([1.0 * i, 1.0]))) + float(w) for _ in range(20)]

    threads = [threading.Thread(target=work, args=(i,)) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {i: [2.0 * i + 4] * 20 for i in range(4)}


def test_a_new_device_object_or_a_closed_one(devices):
    f = pdev.function(lambda x: x + 1)
    first = devices(2)
    x = first.pack([1, 2])
    f(x)
    first.close()
    with pytest.raises(pdev.PlacementError, match="closed"):
        f(x)
    second = devices(2)
    check(second, f(second.pack([1, 2])), arrays(2, 3))


@pytest.mark.parametrize("eigvals", [np.linalg.eigvals, pdev.linalg.eigvals])
def test_one_trace_gives_the_gradient_of_real_and_of_complex_eigenvalues(device, eigvals):
    """The sum of their squares is the trace of `a @ a`."""
    gradient = pdev.function(pdev.grad(lambda a: np.sum(eigvals(a) ** 2).real))
    for a in np.array([[[2.0, 1], [3, 5]], [[1, -2], [3, 1]]]):
        np.testing.assert_allclose(gradient(device.replicate(a)), 2 * a.T)


def test_a_function_shows_its_own_name():
    class Model:
        @pdev.function
        def call(self):
            pass

    assert repr(pdev.function(np.sum)) == "<pdev.function sum>"
    assert repr(Model().call).endswith("Model.call>")


def test_a_method_does_not_compare_its_object(device):
    class Scale:
        __slots__ = ("factor",)  # It has no weak references.

        def __eq__(self, other):
            return self.factor == other.factor

        @pdev.function
        def apply(self, x):
            return x * self.factor

    scale = Scale()
    scale.factor = 2
    assert float(scale.apply(device.replicate(3.0))) == 6
