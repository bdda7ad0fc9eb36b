"""Workers that compile at once, and NumPy's bits as the judge."""

import contextlib
import re
import warnings

import numpy as np
import pytest

import parallel_device as pdev
from pdev_core.fusion import calls, schedule, stretch
from pdev_core.model.op import LARGE

DTYPES = list(map(np.dtype, "?bBhHiIlLefdD"))


def compile_at_once():
    """On a worker. It also counts the runs of machine code."""
    stretch.LOADING_WORK = stretch.COMPILING_WORK = stretch.PLANNING_WORK = 0
    calls.LOADING_CALLS = calls._PLANNING_CALLS = 0
    run, call = schedule.Schedule.run, calls.Calls.__call__

    def counted_call(self, arrays):
        schedule.kernels_run += (is_done := call(self, arrays))
        return is_done

    calls.Calls.__call__ = counted_call

    def counted(self, arrays):
        schedule.kernels_run += len(self._kernels)
        return run(self, arrays)

    schedule.Schedule.run, schedule.kernels_run = counted, 0


@pytest.fixture(scope="module")
def keen():
    with contextlib.closing(pdev.ParallelDevice(["cpu:60", "cpu:61"])) as device:
        device.run(compile_at_once)
        yield device


def kernels_run(device):
    return int(device.unpack(device.run(lambda: schedule.kernels_run))[0])


def extremes(dtype):
    if dtype.kind in "fc":
        info = np.finfo(dtype)
        sizes = [
            0,
            1,
            2,
            0.5,
            3.7,
            1e3,
            np.inf,
            np.nan,
            info.max,
            info.tiny,
            info.smallest_subnormal,
        ]
        return np.array([sign * size for size in sizes for sign in (1.0, -1.0)], dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    info = np.iinfo(dtype)
    return np.array(
        [x for x in (0, 1, -1, 2, -7, 64, 100, info.min, info.max) if x >= info.min], dtype
    )


def values(rng, shape, dtype, extreme=0.0):
    x = (rng.normal(size=shape) * 10).astype(dtype if dtype.kind in "fc" else int).astype(dtype)
    return np.where(rng.random(shape) < extreme, rng.choice(extremes(dtype), shape), x)


def large(*trailing):
    """A shape that ends in these lengths, and is just worth fusing with a few rows less."""
    return (-(-LARGE // int(np.prod(trailing))) * 5 // 4 + 4, *trailing)


def assert_bits(got, expected, note=""):
    """A NaN's sign and payload aside."""
    expected = np.asarray(expected)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), note
    if got.dtype.kind == "c":
        got, expected = (np.stack([x.real, x.imag]) for x in (got, expected))
    np.testing.assert_array_equal(got, expected, note)
    if got.dtype.kind == "f":
        assert (np.signbit(got) == np.signbit(expected))[got == 0].all(), note


def with_warnings(function, *args):
    with warnings.catch_warnings(record=True, action="always") as caught:
        results = function(*args)
    texts = [re.sub(r"\W+on cpu:.*", "", str(x.message)) for x in caught]
    # NumPy itself gives a line of its own for a method that reduces.
    return results, {(text, "reduce" in text or x.lineno) for text, x in zip(texts, caught)}


def check(device, function, *arrays, mode="traced", same_warnings=True, same_lines=True, note=""):
    """Each device gets all of the arrays. Returns how many kernels a device ran."""
    expected, wanted = with_warnings(function, *[x.copy("K") for x in arrays])
    staged = pdev.function(function) if mode == "traced" else function
    tensors = [device.pack([x] * len(device)) for x in arrays]
    before = kernels_run(device)
    results, given = with_warnings(lambda: device.unpack(list(staged(*tensors)))[-1])
    for got, one in zip(results, expected, strict=True):
        assert_bits(got, one, note)
    if not same_lines:  # A function that NumPy has in Python warns at a line of its own.
        given, wanted = ({text for text, _ in some} for some in (given, wanted))
    assert given == wanted if same_warnings else given <= wanted, (
        given - wanted,
        wanted - given,
        note,
    )
    return kernels_run(device) - before
