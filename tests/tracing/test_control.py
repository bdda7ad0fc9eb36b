"""`cond` and `while_loop`, inside a traced function and outside one."""

import dataclasses

import numpy as np
import pytest

import parallel_device as pdev
from helpers import arrays, check


@pytest.fixture(params=["eager", "traced"])
def staged(request):
    return pdev.function if request.param == "traced" else lambda fn: fn


def test_each_device_takes_its_own_branch(device, staged):
    scale = device.replicate(10.0)

    @staged
    def f(x, shift):
        return pdev.cond(x > 0, lambda a: {"y": a * scale}, lambda a: {"y": shift - a}, x)

    check(device, f(device.pack([2.0, -3.0]), 1.0)["y"], arrays(20.0, 4.0))
    check(device, f(device.pack([-2.0, 3.0]), 2.0)["y"], arrays(4.0, 30.0))
    check(device, f(device.replicate(1.0), 2.0)["y"], np.float64(10))
    check("host", staged(lambda p: pdev.cond(p, lambda: 1, lambda: 2.5))(False), np.float64(2.5))


def test_only_the_branch_that_is_taken_runs(device, staged):
    x = device.shard(np.arange(4, dtype="float32"))
    f = staged(lambda i: pdev.cond(i < 2, lambda: x[i], lambda: 0))
    check(device, f(device.pack([1, 7])), arrays(1, 0, dtype="float32"))


def test_writes_and_collectives_under_one_predicate(device, staged):
    total, x = pdev.Variable(device.replicate(0.0)), device.pack([1.0, 2.0])

    @staged
    def f(go):
        pdev.cond(go, lambda: total.assign_add(pdev.all_reduce(x)) is None, lambda: False)
        return total * 1

    assert [float(f(np.array(go))) for go in (True, False, True)] == [3, 3, 6]


def test_per_device_writes_under_a_per_device_predicate(device, staged):
    t = device.shard(np.zeros(4))
    view = t[1:]

    def write():
        view[...] = 5

    staged(lambda p: pdev.cond(p, write, lambda: None))(device.pack([False, True]))
    check(device, t, arrays([0.0, 0.0], [0.0, 5.0]))


def test_what_a_per_device_predicate_forbids(device, staged):
    x, w = device.pack([1.0, -1.0]), pdev.Variable(device.replicate(0.0))
    with pytest.raises(pdev.TraceError, match=r"all_reduce .*test_control.py.*per-device"):
        staged(lambda: pdev.cond(x > 0, lambda: pdev.all_reduce(x), lambda: x))()
    with pytest.raises(pdev.TraceError, match="writes to a replicated"):
        staged(lambda: pdev.cond(x > 0, lambda: w.assign(1.0), lambda: w))()
    with pytest.raises(pdev.TraceError, match="per-device predicate"):
        staged(lambda: pdev.while_loop(lambda s: s < 3, lambda s: s + pdev.all_reduce(x), x))()
    check(device, w, np.float64(0))


@pytest.mark.parametrize(
    "other", [lambda x: x[:1], lambda x: x.astype(int), lambda x: (x, x), lambda x: None]
)
def test_branches_and_states_must_agree(device, staged, other):
    x = device.shard(np.arange(4.0))
    with pytest.raises(pdev.TraceError, match="disagree"):
        staged(lambda: pdev.cond(x[0] > 0, lambda x: x, other, x))()
    with pytest.raises(pdev.TraceError, match="disagree"):
        staged(lambda: pdev.while_loop(lambda s: s[0] < 0, other, x))()
    with pytest.raises(pdev.TraceError, match="scalar"):
        staged(lambda: pdev.cond(x > 0, lambda: 1, lambda: 2))()


@dataclasses.dataclass
class Length:
    value: object
    unit: str = dataclasses.field(metadata={"static": True})


def test_static_fields_must_agree(device, staged):
    metres = Length(device.replicate(2.0), "m")

    def converted(x):
        return Length(x.value * 1000, "mm")

    for control in [
        lambda x: pdev.cond(x.value < 0, lambda x: x, converted, x),
        lambda x: pdev.while_loop(lambda x: x.value < 10, converted, x),
        lambda x: pdev.scan(lambda x, _: (converted(x), None), x, length=1),
    ]:
        with pytest.raises(pdev.TraceError, match=r"disagree.*'unit': 'm'.*'unit': 'mm'"):
            staged(control)(metres)
    same = staged(lambda x: pdev.cond(x.value < 0, converted, converted, x))(metres)
    assert (float(same.value), same.unit) == (2000, "mm")


def test_global_arrays_must_agree_though_their_parts_do(device, staged):
    tall = device.distribute(np.arange(8.0).reshape(4, 2))
    with pytest.raises(pdev.TraceError, match=r"disagree.*\(4, 2\).*\(2, 4\)"):
        staged(lambda x: pdev.cond(x.sum() < 0, lambda: x, lambda: x.T))(tall)
    with pytest.raises(pdev.TraceError, match=r"disagree.*\(4, 2\).*\(2, 4\)"):
        staged(lambda x: pdev.scan(lambda x, _: (x.T, None), x, length=1))(tall)


@pytest.mark.parametrize("where", ["inside", "around"])
@pytest.mark.parametrize("uniform", [False, True])
def test_the_gradient_of_cond(device, staged, uniform, where):
    w, host = pdev.Variable(device.replicate(3.0)), pdev.Variable(2.0)

    def loss(x):
        pred = w > 0 if uniform else x > 0
        y, z = pdev.cond(pred, lambda: (w * x * x * host, w * w), lambda: (-x * w, w))
        return pdev.global_sum(y) + pdev.global_sum(z)

    def gradients(x, loss=loss):
        with pdev.GradientTape() as tape:
            tape.watch(x)
            value = loss(x)
        return tape.gradient(value, [x, w, host])

    x = device.pack([2.0, -1.0])
    found = staged(gradients)(x) if where == "inside" else gradients(x, staged(loss))
    check(device, found[0], arrays(24.0, -12.0 if uniform else -3.0))
    check(device, found[1], np.float64(8 + 2 + 6 if uniform else 8 + 6 + 1 + 1))
    check("host", found[2], np.float64(15 if uniform else 12))


def test_each_device_loops_by_itself(device, staged):
    def collatz(n):
        def step(state):
            n, count = state
            return pdev.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

        return pdev.while_loop(lambda state: state[0] != 1, step, (n, 0))[1]

    check(device, staged(collatz)(device.pack([27, 1])), arrays(111, 0))
    check("host", staged(collatz)(pdev.asarray(6)), np.int64(8))


def test_a_loop_with_collectives_writes_and_draws(device, staged):
    with device:
        rng, twin = pdev.random.default_rng(1), pdev.random.default_rng(1)
        history = pdev.Variable(np.zeros(3, "float32"))

    def body(state):
        i, total = state["i"], state["total"] + rng.random(dtype=np.float32)
        history[i] = pdev.all_reduce(total)
        return {"total": total, "i": i + 1}

    with device:
        end = staged(lambda: pdev.while_loop(lambda s: s["i"] < 3, body, {"i": 0, "total": 0.0}))()
    totals = np.cumsum([device.unpack(twin.random(dtype=np.float32)) for _ in range(3)], 0)
    check(device, end["i"], np.int64(3))
    check(device, end["total"], list(totals[-1]))
    check(device, history, totals.sum(1))


@pytest.mark.parametrize("start", [0, 0.0])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_sum_that_starts_at_a_python_zero_has_its_terms_dtype(device, staged, start, dtype):
    def total(x):
        return pdev.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] + x), (0, start))

    count, end = staged(total)(device.pack([0.5, 2.0], dtype))
    check(device, count, np.int64(3))
    check(device, end, arrays(1.5, 6, dtype=dtype))


def test_a_loop_leaves_its_first_state_alone(device, staged):
    def body(x):
        x[0] += 1
        return x

    x = device.shard(np.arange(4.0))
    end = staged(lambda x: pdev.while_loop(lambda x: x[0] < 3, body, x))(x)
    check(device, end, arrays([3.0, 1.0], [3.0, 3.0]))
    check(device, x, arrays([0.0, 1.0], [2.0, 3.0]))


def test_a_loop_has_no_gradient(device, staged):
    w = pdev.Variable(device.replicate(2.0))
    with pdev.GradientTape() as tape:
        end = staged(lambda: pdev.while_loop(lambda s: s < 9, lambda s: s * w, w))()
    assert float(end) == 16
    with pytest.raises(pdev.GradientError, match="while_loop"):
        tape.gradient(end, w)


def test_a_failure_in_a_loop_reaches_the_peers(device, staged):
    x = device.pack([np.ones(9), np.ones(2)])

    def body(i):
        return i + pdev.all_reduce(x[i]).astype(int) // 2

    with pytest.raises(IndexError):
        int(staged(lambda: pdev.while_loop(lambda i: i < 5, body, device.replicate(0)))())
    assert int(pdev.all_reduce(device.pack([1, 2]))) == 3


@pytest.mark.parametrize("together", [False, True])
def test_an_endless_loop_is_cancelled(devices, staged, together):
    device = devices(2, timeout=0.3)
    count, x = pdev.Variable(device.replicate(0)), device.pack([1, 2])

    def body(state):
        count.assign_add(pdev.all_reduce(x) if together else 1)
        return state

    with pytest.raises(TimeoutError):
        staged(lambda: pdev.while_loop(lambda s: s > 0, body, device.replicate(1)))()
    device = devices(2)
    assert (int(pdev.all_reduce(x)), int(count)) == (3, 0)


@pytest.mark.parametrize("where", ["inside", "around"])
def test_a_custom_gradient_in_a_branch(device, staged, where):
    @pdev.custom_gradient
    def square(x):
        y = x * x
        return y, lambda g: 10 * g * y

    def loss(x):
        return pdev.global_sum(pdev.cond(x > 2, square, lambda x: 3 * x, x))

    f = staged(pdev.grad(loss)) if where == "inside" else pdev.grad(staged(loss))
    check(device, f(device.pack([1.0, 3.0])), arrays(3.0, 90.0))
    check(device, f(device.pack([4.0, 2.0])), arrays(160.0, 3.0))


def test_lists_are_structures_and_python_numbers_take_the_bodys_dtype(device, staged):
    x = device.pack([1.5, 0.5])
    f = staged(lambda: pdev.while_loop(lambda s: s[1] < 2, lambda s: [s[0] + 1, s[1] + x], [0, 0]))
    count, total = f()
    check(device, count, arrays(2, 4))
    check(device, total, arrays(3.0, 2.0))
    check(device, staged(pdev.cond)(x > 1, lambda: [1, 2], lambda: [x, x])[1], arrays(2.0, 0.5))


def test_mistakes_in_control_flow_are_named(device):
    x = device.shard(np.arange(1.0, 5.0))
    with pytest.raises(TypeError, match=r"true_fn must be a function.*np\.where"):
        pdev.cond(x[0] > 0, x, -x)
    with pytest.raises(pdev.TraceError, match="state depends on data"):
        pdev.while_loop(lambda s: s.sum() > 3, lambda s: s[s < s.max()], x)
    with pytest.raises(pdev.TraceError, match=r"one tensor, and the other a tuple"):
        pdev.cond(x[0] > 0, lambda: x, lambda: (x, x))
