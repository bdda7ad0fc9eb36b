"""Cutting arrays at random, and comparing what comes of them with NumPy's results."""

import warnings
import zlib

import numpy as np
import pytest

import helpers
import parallel_device as pdev
from helpers import assert_same
from pdev_collectives.whole import moving


def cut(device, array, rng, may_replicate=False):
    """Along any axis, at any boundaries. Empty parts are common."""
    if not np.ndim(array) or (may_replicate and rng.random() < 0.2):
        return device.replicate(array)
    axis = int(rng.integers(array.ndim))
    bounds = np.sort(rng.integers(0, array.shape[axis] + 1, len(device) - 1))
    return device.distribute(array, axis, np.diff([0, *bounds, array.shape[axis]]))


def layouts(name, count=2):
    """A device and a generator for each layout that a case is tried in. --slow tries more."""
    for turn in range(4 * count if helpers.traces_everything else count):
        rng = np.random.default_rng([zlib.crc32(name.encode()), turn])
        yield pdev.ParallelDevice(int(rng.choice([1, 2, 2, 3, 3, 5]))), rng


def compare(got, expected):
    if isinstance(expected, tuple | list):
        assert getattr(got, "_fields", None) == getattr(expected, "_fields", None)
        for one, wanted in zip(got, expected, strict=True):
            compare(one, wanted)
    elif isinstance(got, pdev.GlobalArray | pdev.Tensor):
        assert isinstance(got, pdev.GlobalArray) or got.replicated
        claimed, array = (got.shape, got.dtype), got.numpy()
        assert claimed == (array.shape, array.dtype)
        is_text = isinstance(expected, str)  # NumPy's scalar has shrunk to fit.
        assert_same(array.item() if is_text else array, expected)
    else:
        assert_same(got, expected)


def quietly(function, *args):
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return function(*args)


@pytest.fixture
def no_gather(monkeypatch):
    """Makes a gather of any size a warning, and so an error."""
    monkeypatch.setattr(moving, "LARGE_BYTES", 1)
