"""Rare calls on global arrays, which may gather. NumPy is the judge."""

# ruff: noqa: E501

import inspect

import numpy as np
import pytest
from whole_tools import compare, cut, layouts, quietly

import parallel_device as pdev
from helpers import distinct
from numpy_api.test_numpy_dispatch import each_line, outcome

CORNERS = """
np.repeat(e, 2), np.delete(e, []), np.sort(e, None), np.argsort(e, None), np.diag(e), np.diag(e[:, 0])
np.concatenate([e, e], None), np.cumsum(e), np.roll(e, 1), np.unique(e), np.tile(e, 2), np.append(e, e)
np.isin(big, big.astype("u8") + 1), np.isin(big.astype("u8"), big), np.gcd.accumulate(-big), np.hypot.accumulate(-abs(v))
np.cov(x, x[:, :1].T, rowvar=False), np.histogram(v > 0), np.linalg.cond(x), np.intersect1d(big, big[2:], return_indices=True)
np.delete(v, ()), np.delete(x, (1, 2), 0), np.signbit(np.cumsum(-0.0 * abs(v))), np.signbit(np.cumsum(0.0 * abs(v)))
np.maximum.reduce(big, dtype="i1"), np.fmin.reduce(x, 0, dtype="f4"), np.minimum.reduce(x, None, dtype=None)
np.average(x, 1, x**2), np.average(x, 0, x**2, True), np.average(x, 1, x**2, keepdims=True)
y = x * 1; np.putmask(y, x > 0, 2.5); np.place(y, (x < -1) * 3, 0); y
y = v * 1; y[::2] += y[::2] * v[::-2]; y[1::2] = y[:-1:2] - y[2::2]; y, x[1::3] + x[2::3], abs(x[::2]).max()
np.var(big % 17, dtype=int), np.linalg.pinv(np.stack([x, x**2]), [0.1, 0.9])
np.nanmin(big.astype("m8[s]")), np.nanmax(big.astype("M8[ns]")), np.nanmax(x * 1j, 0), np.tile(x, (50, 2)), np.tile(v, 3000)
"""


@each_line(CORNERS)
def test_corners(snippet, monkeypatch):
    monkeypatch.setattr("pdev_collectives.whole.moving.LARGE_BYTES", 1)
    monkeypatch.setattr("pdev_collectives.whole.moving.warn", lambda *_: None)
    inputs = {
        "e": np.empty((0, 3)),
        "big": 2**62 + 6 * np.arange(7),
        "v": distinct((7,)),
        "x": distinct((7, 3)),
    }
    expected = quietly(outcome, snippet, dict(inputs))
    for device, rng in layouts(snippet, 3):
        variables = {name: cut(device, array, rng) for name, array in inputs.items()}
        compare(quietly(outcome, snippet, variables), expected)


@pytest.mark.parametrize("call", [lambda v: np.unique(v, axis=3), lambda v: np.polyfit(v, v, -1)])
def test_bad_arguments(device, call):
    with pytest.raises(ValueError, match=r"axis 3|deg >= 0"):
        device.gather(call(device.distribute(distinct((7,)))))


@pytest.mark.skipif(
    "descending" not in inspect.signature(np.sort).parameters, reason="an older NumPy"
)
@pytest.mark.parametrize("dtype", ["f8", "i1", "u8", "?", "U3"])
def test_a_descending_sort(dtype):
    a = np.array([0, 127, 3, 0, 128, 3, 1]).astype(dtype)
    a = np.where(a == 1, np.nan, a) if dtype == "f8" else a
    for device, rng in layouts(dtype, 3):
        x = cut(device, a, rng)
        for f in (np.sort, np.argsort):
            compare(f(x, stable=True, descending=True), f(a, stable=True, descending=True))
        compare(np.partition(x, 1, descending=True)[1], np.sort(a, descending=True)[1])


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("shape", [(1000,), (701, 3)])
def test_a_staggered_grid_moves_only_its_edges(devices, staged, count, shape):
    def step(e, h):
        e, h = e.copy(), h.copy()
        h[:-1] += 0.5 * (e[1:] - e[:-1])
        e[1:] = e[1:] + 0.5 * (h[1:] - h[:-1]) ** 2
        return e * h

    def loss(e, h):
        return step(e, h).sum()

    arrays = np.random.default_rng(0).random((2, *shape))
    e, h = map(devices(count).distribute, arrays)
    np.testing.assert_array_equal(staged(step)(e, h), step(*arrays))
    direction = np.random.default_rng(1).random(shape)
    slope = loss(arrays[0] + 1e-30j * direction, arrays[1] + 0j).imag / 1e-30
    np.testing.assert_allclose(float((staged(pdev.grad(loss))(e, h) * direction).sum()), slope)
    assert "recut" not in str(pdev.function(step).trace(e, h))


@pytest.mark.parametrize("place", ["distribute", "replicate"])
def test_a_mask_is_counted_once_and_again_after_it_changes(devices, staged, place):
    def move(mask):
        mask[...] = np.roll(mask, 3) | (np.arange(9) == 8)

    device, a, chosen = devices(3), np.arange(18.0).reshape(2, 9), np.arange(9) < 2
    x, mask, moved = device.distribute(a, 1), getattr(device, place)(chosen), staged(move)
    for _ in range(4):
        assert len(x[1, mask]) == chosen.sum()
        with pdev.profile() as profile:
            x[0, mask] = x[1, mask] + 1
        a[0, chosen] = a[1, chosen] + 1
        compare(x, a)
        assert "shape" not in str(profile)
        moved(mask)
        move(chosen)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_boundary_row_is_copied_where_it_lies(devices, staged, axis):
    def edges(u):
        u = u * 1
        v = np.moveaxis(u, axis, 0)
        v[0], v[-1, ::-1] = v[1], v[-2, ...]
        return u

    def ends(u):
        u = edges(u)
        u[0], u[:, 0] = u[-1], u[:, -1]
        return u

    a = np.random.default_rng(0).random((7, 7))
    x = devices(3).distribute(a, axis)
    compare(staged(ends)(x), ends(a.copy()))
    pdev.check_gradients(lambda x: ends(x) ** 2, x)
    for program, gathers in [(edges, False), (ends, True)]:
        with pdev.profile() as profile:
            staged(program)(x)
        assert ("all_gather" in str(profile)) == gathers


def test_a_slice_that_is_read_late_shows_the_writes_before_that(devices):
    def program(u):
        row, rest, element = u[1], u[2:], u[1, 1]
        u += 1
        rest[0] = row
        row[0] = -1
        return u, row, rest, element

    a = np.arange(20.0).reshape(5, 4)
    compare(program(devices(3).distribute(a)), program(a.copy()))


@pytest.mark.parametrize("is_made_before", [False, True])
def test_the_gradient_of_a_slice_or_a_row_itself(devices, staged, is_made_before):
    def gradients(v, u):
        if is_made_before:
            shifted, row = v[2:], v[1]
        with pdev.GradientTape() as tape:
            if not is_made_before:
                shifted, row = v[2:], v[1]
            tape.watch([shifted, row])
            u[0] = row
            loss = (shifted * v[:-2]).sum() + shifted.sum() + (u * u).sum()
        return tape.gradient(loss, [shifted, row])

    a = np.arange(36.0).reshape(9, 4)
    compare(staged(gradients)(*devices(3).distribute((a, a * 0))), [a[:-2] + 1, 2 * a[1]])


def test_a_slice_that_a_tape_did_not_watch_or_a_function_captures(devices):
    a = np.arange(9.0)
    v = devices(3).distribute(a)
    with pdev.GradientTape() as tape:
        tape.watch(v)
        shifted = v[2:]
        loss = (shifted * v[:-2]).sum()
    with pytest.raises(pdev.GradientError, match=r"Call tape\.watch on the slice"):
        tape.gradient(loss, shifted)
    with pdev.GradientTape() as tape:
        tape.watch(shifted)
        loss = pdev.function(lambda: (shifted * v[:-2]).sum())()
    compare(tape.gradient(loss, shifted), a[:-2])


def test_a_mask_along_the_other_axis_in_a_trace(devices):
    def program(x):
        y, mask = x.copy(), x[0] > 1
        y[:, mask] += 1
        picked = x[:, mask]
        return y, picked * 2, picked.sum(0), picked.mean(), picked.max(0), picked.sum(1)

    a = np.arange(24.0).reshape(6, 4)
    compare(pdev.function(program)(devices(3).distribute(a)), program(a))


def test_a_graph_that_picks_columns_is_saved(devices, tmp_path):
    a = np.arange(24.0).reshape(6, 4)
    x = devices(3).distribute(a)
    pdev.function(lambda x: x[:, [0, 2]]).trace(x).save(tmp_path / "a.graph")
    with x.device:
        compare(pdev.load_function(tmp_path / "a.graph")(x), a[:, [0, 2]])


def test_a_row_that_a_function_captures_and_a_slice_made_off_the_tape(devices):
    def gradients(v):
        def copied():
            u = v * 0
            u[0] = row
            return (u * u).sum()

        row = v[1]
        with pdev.GradientTape(persistent=True) as tape:
            tape.watch([v, row])
            with tape.stop_recording():
                constant = v[2:]
            loss, other = pdev.function(copied)(), (constant * v[:-2]).sum()
        return tape.gradient(loss, row), tape.gradient(other, v)

    a = np.arange(36.0).reshape(9, 4)
    compare(gradients(devices(3).distribute(a)), gradients(pdev.asarray(a)))


ORDERS = """
x[:, [0, 2]], x[:, v[:4] > 0], x[:, [[0, 1], [2, 0]]], c[:, [1, 0], [2, 3]], c[:, :, [1, 0]], c[1:, [1, 0]], x.T[[0, 2]]
np.take(x, [0, 2], 1), np.take(x.T, [0, 2], 0), np.delete(x, [0, 2], 1), np.delete(x, 1, 1), np.compress(v[:4] > 0, x, 1), c.T[[0, 2]]
np.concatenate([x.T, x.T]), np.concatenate([x.T, x.T], 1), np.roll(x.T, 1, 0), np.roll(x.T, 1, 1), np.stack([x.T, x.T])
x.T * 2, x.T + x.T.copy(), x.T.copy("K"), x.copy("F"), x.T.astype("f4"), np.zeros_like(x.T), np.where(x.T > 0, x.T, 0)
np.cumsum(x.T, 0), np.cumsum(x.T, 1), np.sort(x.T, 0), np.sort(x.T, 1), np.argsort(x.T, 1), c.T.sum(1), c.T.max(0)
np.pad(x.T, 1), np.tile(x.T, (4, 4)), np.repeat(x.T, 2, 0), np.diff(x.T), np.diff(x.T, axis=0), x.T @ x, np.triu(x.T)
"""


@each_line(ORDERS)
def test_results_lie_in_memory_as_numpys_do(snippet):
    """That decides what `ravel("K")` gives, and whether a write through `ravel` shows."""
    inputs = {"v": distinct((7,)), "x": distinct((7, 4)), "c": distinct((5, 3, 4))}
    expected = [x.ravel("K") for x in eval(snippet, {"np": np, **inputs})]
    for device, rng in layouts(snippet, 3):
        variables = {name: cut(device, array, rng) for name, array in inputs.items()}
        for place, got in enumerate(eval(snippet, {"np": np, **variables})):
            if isinstance(got, pdev.GlobalArray):
                assert np.allclose(got.ravel("K"), expected[place]), place


def squared_where_large(u):
    v = u.copy()
    v[LARGE_ONES] = v[LARGE_ONES] ** 2
    return (v * u).sum()


LARGE_ONES = distinct((7, 4)) > 0


@pytest.mark.parametrize(
    "loss",
    [
        squared_where_large,
        lambda u: (np.delete(u, 0, 1) * u[:, 1:]).sum() + np.delete(u, [0, 2], 1).shape[1],
        lambda u: u[u > 0].max() * u[u < 0].min(),
        lambda u: (u[u > 0] * u[-u < 0] ** 2).sum(),
        lambda u: (np.tile(u, (5, 2)) ** 3).sum(),
    ],
)
def test_traced_gradients_where_lengths_depend_on_a_mask(devices, loss):
    a = distinct((7, 4))
    nudges = 1e-6 * np.eye(a.size).reshape(-1, *a.shape)
    slopes = [(loss(a + nudge) - loss(a - nudge)) / 2e-6 for nudge in nudges]
    found = pdev.function(pdev.grad(loss))(devices(3).distribute(a))
    assert np.allclose(found.numpy().ravel(), slopes, atol=1e-5)


def test_a_wide_margin_is_not_compiled_row_by_row(devices):
    a = np.arange(100_000.0)
    padded = pdev.function(lambda x: np.pad(x, 60_000, "reflect") * 2)
    for _ in range(3):
        compare(padded(devices(2).distribute(a)), np.pad(a, 60_000, "reflect") * 2)


def test_a_trace_writes_to_an_imaginary_part(devices):
    def program(u):
        z = np.fft.fft2(u)
        z.imag *= 2
        return z

    a = distinct((7, 4))
    compare(pdev.function(program)(devices(3).distribute(a)), program(a))


MANY_INDICES = """
v[k], x[k % 300], x[k % 300, k % 7], v[k.reshape(-1, 100)], x[:, k[:50] % 7], v[k - 1000]
y = v * 1; np.add.at(y, k, w); np.maximum.at(y, k[::-1], 40 * w); np.subtract.at(y, k, 0.5); y
y = x * 1; np.add.at(y, (k % 300, k % 7), w); np.add.at(y, k % 300, w[:, None]); y[k % 300] = 1; y
y = (v > 0) * 1; np.add.at(y, k, 1); np.multiply.at(y, k, -1); y
"""


@each_line(MANY_INDICES)
def test_many_indices_into_a_small_array(snippet):
    rng = np.random.default_rng(0)
    inputs = {"v": distinct((1000,)), "x": distinct((300, 7))}
    inputs |= {"k": rng.integers(0, 1000, 200_000), "w": rng.random(200_000)}
    expected = outcome(snippet, dict(inputs))
    for device, rng in layouts(snippet, 3):
        variables = {name: cut(device, array, rng) for name, array in inputs.items()}
        compare(outcome(snippet, variables), expected)


@pytest.mark.parametrize("staged", [lambda fn: fn, pdev.function], ids=["eager", "traced"])
def test_gradients_and_errors_with_many_indices(devices, staged):
    def loss(v, w, k):
        y = v * 1
        np.add.at(y, k, w)
        return (y[k] * 2).sum()

    k = np.random.default_rng(0).integers(0, 1000, 200_000)
    counts, given = np.bincount(k) * 2.0, devices(3).distribute((np.ones(1000), k * 0.5, k))
    compare(staged(pdev.grad(loss, (0, 1)))(*given), (counts, counts[k]))
    with pytest.raises(IndexError, match="out of bounds for axis 0 with size 1000"):
        staged(loss)(*given[:2], given[2] + 1).numpy()


def test_a_traced_update_under_a_mask_is_in_place_and_checks_its_cast(devices):
    def aliased(x):
        picked = same = x[x > 0]
        picked += 1
        return same.sum()

    def halved(x):
        x[x > 0] /= 2

    a = np.array([1, -2, 3, 4])
    for place in (devices(2).distribute, devices(2).replicate):
        assert pdev.function(aliased)(place(a)) == aliased(a)
        with pytest.raises(TypeError, match="Cannot cast ufunc 'divide' output"):
            pdev.function(halved)(x := place(a))
            x.numpy()
