"""Traced stencils against NumPy on the whole array. Most slide a window over their halo."""

import numpy as np
import pytest

import parallel_device as pdev
from helpers import distinct


def neighbours(padded, width):
    return padded[: -2 * width] * 0.25 + padded[2 * width :] * 0.5 - padded[width:-width] / 8


def in_place(u, padded, width):
    u[...] = neighbours(padded, width)


def as_result(u, padded, width):
    return neighbours(padded, width) + u


def interior(u, padded, width):
    shifted = padded[width:-width, ..., :-2] + padded[: -2 * width, ..., 2:]
    u[..., 1:-1] += shifted * 0.5


def after_a_write(u, padded, width):
    u *= 0.5
    u[0] = 0
    return neighbours(padded, width) + u


def reversed_rows(u, padded, width):
    u[::-1] = neighbours(padded, width)


def read_twice(u, padded, width):
    return neighbours(padded, width) + padded.mean(0)


ALL = [in_place, as_result, interior, after_a_write, reversed_rows, read_twice]


@pytest.mark.parametrize(
    ("stencil", "shape", "width", "mode"),
    [
        *[(stencil, (261, 515), 1, "constant") for stencil in ALL],
        (in_place, (140_001,), 3, "wrap"),
        (in_place, (9, 40_000), 2, "edge"),  # a block is one row, and narrower than the margins
        (in_place, (5, 40_000), 2, "wrap"),  # and a shard too
        (interior, (41, 30, 130), 2, "wrap"),
    ],
)
def test_a_stencil(device, stencil, shape, width, mode):
    whole = distinct(shape)
    u, shards = device.shard(whole), np.array_split(whole, 2)
    step = pdev.function(lambda u: stencil(u, pdev.halo(u, width, mode=mode), width))
    for _ in range(2):
        padded = np.pad(whole, [(width, width)] + [(0, 0)] * (whole.ndim - 1), mode)
        halos = padded[: len(shards[0]) + 2 * width], padded[len(shards[0]) :]
        result, expected = step(u), [stencil(*pair, width) for pair in zip(shards, halos)]
        np.testing.assert_allclose(device.gather(u), whole, atol=1e-14)
        if result is not None:
            np.testing.assert_allclose(device.gather(result), np.concatenate(expected), atol=1e-14)


def test_no_padded_copy_is_stored_for_a_later_update(devices):
    def leapfrog(e, h):
        e, h = e.copy(), h.copy()
        for _ in range(2):
            h[:-1] = h[:-1] + 0.5 * (e[1:] - e[:-1])
            e[1:] = e[1:] + 0.5 * (h[1:] - h[:-1])
        return e, h

    arrays = np.random.default_rng(0).random((2, 400_000))
    fields, traced = devices(2).distribute(list(arrays)), pdev.function(leapfrog)
    np.testing.assert_array_equal(list(map(np.asarray, traced(*fields))), leapfrog(*arrays))
    halos = [line for line in str(traced.trace(*fields)).splitlines() if "halo(" in line]
    assert halos and all("# fused" in line for line in halos)
