"""Random programs with writes and views, traced, against NumPy, with each pass on and off."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import parallel_device as pdev
from helpers import distinct
from pdev_core.compiler import passes
from pdev_core.eager.placement import apply
from pdev_core.model.op import Op, Shortcut

PASSES = sorted(passes.enabled)
ROWS = [slice(None, -2), slice(1, -1), slice(2, None), slice(-3, None, -1)]


def add_in_place(a, b, rows, rate):
    a += b


def add_to_rows(a, b, rows, rate):
    a[rows[0]] += b[rows[1]] * rate


def assign_rows(a, b, rows, rate):
    a[rows[0]] = b[rows[1]] * 0.5 + b[rows[0]]


def assign_column(a, b, rows, rate):
    a[:, 1] = b[:, 0]


def assign_picked(a, b, rows, rate):
    a[[1, 0]] = b[:2]


def assign_all(a, b, rows, rate):
    np.multiply(b, rate, out=a)


# Each takes two arrays of one shape, and gives another or None.
STEPS = [
    lambda a, b, rows, rate: a + b,
    lambda a, b, rows, rate: np.tanh(a * b) * rate - b,
    lambda a, b, rows, rate: a - b[0],
    lambda a, b, rows, rate: a * b.mean(0) + b.sum(1, keepdims=True) / 16,
    lambda a, b, rows, rate: np.where(a > 9, 0, np.maximum(a, b)),
    lambda a, b, rows, rate: a @ (b[:3].T @ b[:3] / 64),
    lambda a, b, rows, rate: a + np.ones_like(b) * 2,
    lambda a, b, rows, rate: a[::-1],
    lambda a, b, rows, rate: a[...].T.T,
    lambda a, b, rows, rate: a.copy(),
    lambda a, b, rows, rate: a.astype(np.float32).astype(np.float64) * 0 + b,
    "sum over devices",
    "shift",
    add_in_place,
    add_to_rows,
    assign_rows,
    assign_column,
    assign_picked,
    assign_all,
]
places = st.integers(0, 20)
instructions = st.tuples(
    st.sampled_from(STEPS), places, places, st.tuples(*[st.sampled_from(ROWS)] * 2)
)


def on_tensors(code, kept, values, rate):
    values = list(values)
    for step, i, j, rows in code:
        a, b = values[~(i % len(values))], values[j % len(values)]
        if step == "sum over devices":
            result = pdev.per_device(pdev.all_reduce(a))
        else:
            result = pdev.shift(a) if step == "shift" else step(a, b, rows, rate)
        values += [] if result is None else [result]
    return [values[~(i % len(values))].copy() for i in kept]


def on_arrays(code, kept, values, rate):
    values = list(values)
    for step, i, j, rows in code:
        a, b = values[~(i % len(values))], values[j % len(values)]
        if step == "sum over devices":
            result = [a[0] + a[1], a[0] + a[1]]
        elif step == "shift":
            result = [a[1].copy(), a[0].copy()]
        else:
            result = [step(x, y, rows, rate) for x, y in zip(a, b)]
        values += [] if result[0] is None else [result]
    return [[part.copy() for part in values[~(i % len(values))]] for i in kept]


def compare(device, code, kept, rows):
    arrays = [[distinct((rows, 8), seed=2 * i + d) for d in range(2)] for i in range(2)]
    tensors = [device.pack(parts) for parts in arrays]
    traced = pdev.function(lambda values, rate: on_tensors(code, kept, values, rate))
    got = [traced(tensors, rate) for rate in (0.5, -0.25)]  # the second call reuses the buffers
    expected = [on_arrays(code, kept, arrays, rate) for rate in (0.5, -0.25)]
    for tensor, parts in zip([*got[0], *got[1], *tensors], [*expected[0], *expected[1], *arrays]):
        np.testing.assert_allclose(device.unpack(tensor), parts, rtol=1e-9, atol=1e-9)


programs = st.lists(instructions, min_size=3, max_size=14), st.lists(places, max_size=3)


@pytest.mark.parametrize("rows", [5, 8_300], ids=["small", "several blocks"])
@given(*programs)
def test_with_every_pass(device, rows, code, kept):
    compare(device, code, kept, rows)


@pytest.mark.parametrize("only", [False, True], ids=["without", "only"])
@pytest.mark.parametrize("name", PASSES)
@settings(max_examples=12)
@given(*programs)
def test_each_pass_on_and_off(device, monkeypatch, name, only, code, kept):
    monkeypatch.setattr(passes, "enabled", {name} if only else set(PASSES) - {name})
    compare(device, code, kept, 8_300 if name == "blocks" else 5)


def optimised_names(fn, *args):
    program = pdev.function(fn).trace(*args)._contents.program
    return [node.op.name for node in passes.optimise(program).nodes]


def test_dead_and_repeated_ops_go_and_collectives_join(device):
    def fn(x):
        np.exp(x)
        a = pdev.all_reduce(np.sin(x)) + 1
        b = pdev.all_reduce(np.sin(x) * 2)
        return pdev.all_reduce(x * a), b

    expected = ["sin", "multiply", "all_reduce", "add", "multiply", "all_reduce"]
    assert optimised_names(fn, device.pack([1.0, 2.0])) == expected


def test_a_registered_kernel_is_neither_merged_nor_folded(device):
    noise = pdev.register_op("noise", lambda x: x + np.random.random())
    with device:
        f = pdev.function(lambda: np.stack([noise(pdev.zeros(())), noise(pdev.zeros(()))]))
        assert len({*f().tolist(), *f().tolist()}) == 4


def test_a_long_program(device):
    def fn(x):
        for i in range(3_000):
            x = x + i
        return x

    assert device.unpack(pdev.function(fn)(device.pack([0, 1]))) == [4_498_500, 4_498_501]


@pytest.mark.parametrize("order", "KA")
def test_an_order_that_follows_memory_is_numpys(device, order):
    x = distinct((2, 3))
    traced = pdev.function(lambda x: (x.T * 2).ravel(order))(device.replicate(x))
    assert traced.tolist() == (x.T * 2).ravel(order).tolist()


def test_a_plan_takes_the_shortcut_that_an_op_declares(device):
    """This one gives other values than its kernel, to show which of them ran."""

    def shortcut(axes, result, x):
        return Shortcut(np.negative) if len(x) > 1 else None

    op = Op("marked", lambda x: x + 0, rule=lambda x: (x.shape, x.dtype), shortcut=shortcut)
    traced = pdev.function(lambda x: apply(op, x))
    assert device.gather(traced(device.shard(np.arange(1.0, 4)))).tolist() == [-1, -2, 3]
