"""Where NumPy's functions, written anew for other libraries, could part from NumPy."""

import numpy as np
import pytest

import parallel_device as pdev
from backends.kinds import Strict
from helpers import check, distinct

pdev.register_device_type("strict", Strict())


@pytest.fixture
def mixed(devices):
    return devices(["strict:0", "strict:1", "cpu:0"])


EDGES = {
    "u64": np.array([2**53, 2**64 - 1, 0], np.uint64),
    "i64": np.array([2**53 + 1, -1, 0]),
    "i8": np.array([-128, 127, -7], np.int8),
    "f32": np.array([2**24, 1, 0], np.float32),
    "wild": np.array([1, np.inf, np.nan, np.inf, -np.inf]),
    "k": np.array([2, 0, 5]),
    "x": distinct((3, 4)),
}


def evaluate(text, convert):
    found = eval(text, {"np": np, **{name: convert(x) for name, x in EDGES.items()}})
    return np.stack(found) if type(found) is list else found


@pytest.mark.parametrize(
    "text",
    [
        "[u64 == i64, u64 > i64, i64 >= u64, i8 < u64, u64 == 2**53 + 1, u64 > -1, -1 < u64]",
        "[i64 < 2**64, i64 > -(2**70), i8 == 128, 2**64 - 1 == u64, f32 == 2**24 + 1]",
        "[np.isin(u64, i64), np.isin(i64, u64), np.isin(i8, [128, 127])]",
        "np.fmod(i8, np.array([[3], [-3]], np.int8))",
        "np.nanmedian(wild)",
        "[np.nanmedian(x[:0], 0), np.nanquantile(x[:0], 0.5, 0)]",
        "np.quantile(wild[[0, 1, 4]], [0, 1])",
        "[np.argmax(x, 0, keepdims=1), np.argmin(x, 0, keepdims=np.True_)]",
        "np.quantile(x, 0.5, 0, keepdims=1)",
        "np.interp(k / 2, [0, 1, 2, 3], wild[[0, 4, 1, 3]])",
        "[x.T.ravel('K'), x.T.reshape(-1, order='A'), x.ravel('f')]",
        "np.linalg.cond(x * 0)",
        "np.gcd.reduce(i8[2:])",
        "np.cumsum(k, dtype=bool)",
        "[*np.unravel_index(k, (2, 3), order='F'), *np.unravel_index(k, 6)]",
        "[np.nanmax(wild[2:3], initial=1), np.nanmin(wild, where=wild != wild, initial=1)]",
        "[np.nanmax(wild[:3], initial=1), np.nanmin(wild[:3])]",
        "np.std(i8, dtype=int)",
        "np.histogram(x, 2, weights=x + 1j)[0]",
        "np.histogram(x, 2)[0]",
        "[np.take(k[0, ...], [0], 0), np.argsort(k[0, ...]), np.repeat(k[0], True)]",
        "np.lexsort((k[0], k[1]))",
        "np.clip(i8, -300, 300)",
        "np.putmask(k, k > 0, k[:0]) or np.put(k, [], []) or k",
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_edge_cases_are_numpys(mixed, text):
    found = evaluate(text, lambda x: mixed.pack([x] * 3))
    check(mixed, found, [evaluate(text, np.copy)] * 3)


@pytest.mark.parametrize(
    "text",
    [
        "np.unravel_index(k, (2, 2))",
        "np.bincount(k[None])",
        "np.bincount(k, x[0, :1])",
        "np.histogram(x, [1, 0, 2])",
        "np.histogram(x, 2, weights=x.T)",
        "np.interp(x, k, x[0])",
    ],
)
def test_what_numpy_refuses_is_refused(devices, text):
    device = devices(["strict:1"])
    for convert in (np.copy, device.replicate):
        with pytest.raises(ValueError):
            evaluate(text, convert)
            device.synchronize()


def test_clip_refuses_a_bound_that_no_result_could_hold(devices):
    device = devices(["strict:1"])
    with pytest.raises(OverflowError):
        np.clip(device.replicate(EDGES["i8"]), 200, 300)
        device.synchronize()


@pytest.mark.parametrize(
    "kernel",
    [
        lambda x: np.inner(x.astype(np.int8), 100),
        lambda x: np.vdot(x > 0, x > 1),
        lambda x: np.trace(x, 1),
        lambda x: np.kron(x, x),
    ],
)
def test_a_users_kernel_has_the_functions_that_tensors_have_recipes_for(mixed, kernel):
    x = 9 * EDGES["x"]
    check(mixed, pdev.register_op("mine", kernel)(mixed.pack([x] * 3)), [kernel(x)] * 3)


def test_at_does_not_round_its_values_to_integers(mixed):
    with pytest.raises(NotImplementedError, match=r"multiply\.at with float64 results"):
        np.multiply.at(mixed.shard(np.full(3, 2)), [0], 1.5)
        mixed.synchronize()


def test_a_write_through_einsums_view(mixed):
    x = mixed.replicate(np.zeros((2, 2)))
    np.einsum("ii->i", x)[:] = 1
    check(mixed, pdev.per_device(x), [np.eye(2)] * 3)
