"""What a backward pass sends between devices, and what a tape holds on to."""

import tracemalloc

import numpy as np
import pytest

import parallel_device as pdev
from helpers import assert_same, distinct, parts_of
from pdev_core.eager import dispatch
from pdev_core.model.op import COLLECTIVE
from pdev_core.runtime.caller.controller import controller

SIZE = 1 << 20  # bytes in each array


@pytest.fixture
def ops(monkeypatch):
    """Each op that is sent to workers, with its number of operands."""
    sent, find_step = [], dispatch.find_step

    def noting(op, device, operands, attrs):
        sent.append((op, len(operands)))
        return find_step(op, device, operands, attrs)

    monkeypatch.setattr(dispatch, "find_step", noting)
    return sent


def loss_of(parameters, x, mean):
    """It uses weights twice, through views, and by themselves."""
    w, b, scale = parameters
    hidden = np.tanh(x @ w + b) * scale
    return mean((hidden @ w.T - x) ** 2) + 0.1 * (w * w).sum()


PARAMETERS = [distinct((3, 4)), distinct((4,), "float32"), distinct(())]


def test_a_data_parallel_backward_pass_ends_in_one_all_reduce(devices, ops):
    device, x = devices(3), distinct((7, 3))
    with device:
        parameters = list(map(pdev.Variable, PARAMETERS))
    with pdev.GradientTape() as tape:
        loss = loss_of(parameters, device.shard(x), pdev.global_mean)
    ops.clear()
    found = tape.gradient(loss, parameters)
    assert [(op.name, count) for op, count in ops if op.role == COLLECTIVE] == [("all_reduce", 3)]
    assert [op.name for op, _ in ops[-2:]] == ["all_reduce", "add"]  # the penalty's, counted once
    pdev.tree_map(assert_same, found, pdev.grad(loss_of)(PARAMETERS, x, np.mean))


def test_variables_on_the_host_share_one_all_reduce_too(device, ops):
    parameters = list(map(pdev.Variable, PARAMETERS))
    w, b, scale = parameters
    with pdev.GradientTape() as tape:
        loss = pdev.global_sum(np.tanh(device.shard(distinct((7, 3))) @ w + b) * scale)
    ops.clear()
    tape.gradient(loss, parameters)
    assert [(op.name, count) for op, count in ops if op.role == COLLECTIVE] == [("all_reduce", 3)]


def test_no_gradient_is_computed_for_what_was_not_asked(device, ops):
    a, b = (pdev.Variable(device.shard(distinct((4, 2)))) for _ in range(2))
    with pdev.GradientTape() as tape:
        y = np.sin(b) + a
    ops.clear()
    tape.gradient(y, a)
    assert "cos" not in [op.name for op, _ in ops]


def test_neither_pass_waits_for_the_devices(devices, monkeypatch):
    device = devices(3)
    x, parameters = device.pack(parts_of([(3, 3), (0, 3), (1, 3)])), device.replicate(PARAMETERS)

    def loss(parameters, x):
        moved = pdev.all_to_all(pdev.halo(pdev.shift(x), mode="wrap")) / pdev.global_max(x)
        return loss_of(parameters, moved, pdev.global_var)

    def refuse(*args):
        raise AssertionError("waited for the devices")

    expected = pdev.grad(loss, (0, 1))(parameters, x)  # the first call also connects the workers
    with monkeypatch.context() as patch:
        patch.setattr(type(controller), "ask", refuse)
        found = pdev.grad(loss, (0, 1))(parameters, x)
        with pytest.raises(AssertionError, match="waited"):
            np.asarray(found[0][0])
    pdev.tree_map(assert_same, device.gather(found), device.gather(expected))


@pytest.fixture
def held():
    """How many arrays' worth the host has allocated and not freed. Workers free the same values."""
    tracemalloc.start()
    yield lambda: round(tracemalloc.get_traced_memory()[0] / SIZE)
    tracemalloc.stop()


@pytest.mark.parametrize(
    ("step", "kept"),
    [
        (lambda y: (y + 1) * 0.5 - y[::-1], 0),
        (lambda y: pdev.all_reduce(y.reshape(2, -1).T.copy()).ravel().copy(), 0),
        (lambda y: np.exp(y - 2), 10),  # its result, and not its input
        (lambda y: np.sin(y + 1), 10),
        (lambda y: y + np.exp(pdev.stop_gradient(y) * 0), 0),
    ],
)
def test_a_tape_keeps_only_what_its_gradients_need(held, step, kept):
    y = x = pdev.Variable(np.zeros(SIZE // 8))
    before = held()
    with pdev.GradientTape() as tape:
        for _ in range(10):
            y = step(y)
        y = y.sum()
    assert held() - before == kept
    tape.gradient(y, x)
    assert held() == before


def test_grad_keeps_nothing_for_variables_that_it_was_not_asked_about(held):
    w = pdev.Variable(np.zeros(SIZE // 8))
    before = held()

    def loss(scale):
        total = np.exp(w).sum()
        assert held() == before
        return scale * total

    assert float(pdev.grad(loss)(1.0)) == SIZE // 8


@pytest.mark.parametrize(("persistent", "expected"), [(False, [10, 5, 0]), (True, [10] * 3)])
def test_a_tape_frees_each_value_as_the_backward_pass_leaves_it(held, persistent, expected):
    seen = []

    @pdev.custom_gradient
    def noted(y):
        return y, lambda g: seen.append(held() - before) or g

    x = pdev.Variable(np.zeros(SIZE // 8))
    before = held() + 1  # the upstream gradient is one more
    with pdev.GradientTape(persistent) as tape:
        y = noted(x)
        for _ in range(2):
            for _ in range(5):
                y = np.exp(y - 2)
            y = noted(y)
        y = (y * 2).sum()
    tape.gradient(y, x)
    assert seen == expected
