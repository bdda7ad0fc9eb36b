"""Variables: tensors whose shape, dtype and kind are fixed."""

import operator

import numpy as np
import pytest

import parallel_device as pdev
from helpers import arrays, check

VALUES = np.array([1.0, 2.0, 3.0])


def test_independent_variables(device):
    with device:
        v = pdev.Variable(20.0, replicated=False)
    check(device, v, [20.0, 20.0])
    v.assign_add(device.pack([3.0, -2.0]))
    check(device, v, [23.0, 18.0])
    v.assign(5.0)
    check(device, v, [5.0, 5.0])


def test_a_variable_has_the_kind_of_its_initial_value(device):
    check("host", pdev.Variable(VALUES), VALUES)
    check(device, pdev.Variable(device.replicate(VALUES)), VALUES)
    check(device, pdev.Variable(device.shard(VALUES)), np.array_split(VALUES, 2))
    with device:
        check(device, pdev.Variable(VALUES), VALUES)
    with pdev.on_device("cpu:1"):
        check("cpu:1", pdev.Variable(VALUES), VALUES)


def test_trainable():
    assert pdev.Variable(1.0).trainable
    assert not pdev.Variable(1.0, trainable=False).trainable


@pytest.mark.parametrize("size", [3, 100_000])
@pytest.mark.parametrize("where", ["host", "cpu:1", None])
def test_assignments(device, where, size):
    where, values = where or device, np.arange(float(size))
    initial = pdev.asarray(values, device=where)
    v = pdev.Variable(initial)
    view, earlier = v[1:], v * 1
    v.assign_add(values)
    check(where, v, 2 * values)
    v.assign(initial)
    v.assign_sub(1)
    check(where, v, values - 1)
    check(where, view, values[1:] - 1)
    check(where, earlier, values)
    check(where, initial, values)


@pytest.mark.parametrize("initial", [np.array(4.0), VALUES], ids=["scalar", "vector"])
def test_in_place_operators_keep_the_variable(device, initial):
    with device:
        v = original = pdev.Variable(initial)
    v -= 1
    v *= 2
    assert v is original
    assert not isinstance(v + 1, pdev.Variable)
    check(device, v, (initial - 1) * 2)


def test_a_ragged_variable(device):
    t = device.shard(VALUES)
    v = pdev.Variable(t)
    v.assign(t * 10)
    v[0] = device.device_ids
    check(device, v, arrays([0.0, 20.0], [1.0]))


def test_shape_and_dtype_are_fixed(device):
    with device:
        v = pdev.Variable(np.zeros(3, "float32"))
    v.assign(VALUES)
    v.assign_add(device.replicate(VALUES))
    for assign in (v.assign, v.assign_add, v.assign_sub):
        for shape in [(4,), (2, 3)]:
            with pytest.raises(ValueError):
                assign(np.ones(shape))
    check(device, v, 2 * VALUES.astype("float32"))


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(
    "write",
    [
        lambda v, t: v.assign(t),
        lambda v, t: v.assign_add(t),
        lambda v, t: v.assign_sub(t),
        operator.isub,
        lambda v, t: operator.setitem(v, 0, t[0]),
        lambda v, t: operator.setitem(v, t > 1, 0),
        lambda v, t: operator.iadd(v[1:], t[1:]),
        lambda v, t: np.negative(t, out=v),
    ],
)
def test_a_replicated_variable_refuses_a_per_device_value(devices, count, write):
    with devices(count) as device:
        v = pdev.Variable(VALUES)
    with pytest.raises(pdev.DivergenceError):
        write(v, device.pack([VALUES * 2] * count))
    check(device, v, VALUES)


def test_different_values_cannot_start_a_replicated_variable(device):
    with pytest.raises(pdev.DivergenceError):
        float(pdev.Variable(device.pack([1.0, 2.0]), replicated=True))
