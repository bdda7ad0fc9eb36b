"""Long chains of views are shortened, and stay views."""

import numpy as np
import pytest

import parallel_device as pdev
from helpers import check
from pdev_core.eager.aliasing.views import lineage

STEPS = {
    "slice": lambda a: a[1:],
    "transpose": lambda a: a.T,
    "both": lambda a: a[1:, ::-1].swapaxes(0, 1),
    "new axes": lambda a: np.flip(a[None], 1)[0, :, 1:],
    "reshape": lambda a: a.reshape(-1).reshape(2, -1),
    "ravel": lambda a: a.ravel()[1:],
}


def walk(a, step):
    rest = a
    for i in range(60):
        rest = step(rest)
        rest[(0,) * rest.ndim] += i
    return rest


@pytest.mark.parametrize("name", STEPS)
def test_a_chain_stays_short_and_live(device, staged, name):
    parts = [np.arange(70.0 * n).reshape(n, 70) for n in (66, 64)]
    whole = device.pack(parts)
    rest = staged(lambda a: walk(a, STEPS[name]))(whole)
    expected = [walk(part, STEPS[name]) for part in parts]
    assert len(lineage(rest)) < 32
    for a in (whole, *parts):
        a *= 2
    check(device, whole, parts)
    check(device, rest, expected)


def test_a_link_that_is_still_held_stays_and_has_its_gradient(device):
    whole = rest = device.replicate(np.arange(100.0))
    for i in range(50):
        rest = rest[1:]
        if i == 20:
            middle = rest
    with pdev.GradientTape() as tape:
        tape.watch([whole, middle])
        loss = rest.sum()
    for found, source in zip(tape.gradient(loss, [whole, middle]), (whole, middle)):
        assert found.tolist() == (source.numpy() >= 50).tolist()
