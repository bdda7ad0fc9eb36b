"""Compiled code has NumPy's bits and NumPy's warnings. Each test sees that it was compiled."""

import re
import warnings

import numpy as np
import pytest
from fusion_tools import DTYPES, assert_bits, check, extremes, keen, kernels_run, large, values  # noqa: F401

import helpers
import parallel_device as pdev
from pdev_core.model.op import FUSED_DTYPES, LARGE

# ruff: noqa: E501, F811

UFUNCS = sorted(
    {x for x in vars(np).values() if isinstance(x, np.ufunc) and x.nout == 1 and not x.signature},
    key=lambda ufunc: ufunc.__name__,
)
MODES = ["traced", "eager"]


def takes(ufunc, *operands):
    try:
        with np.errstate(all="ignore"):
            return ufunc(*operands[: ufunc.nin]).dtype.char in FUSED_DTYPES + operands[0].dtype.char
    except (TypeError, ValueError):
        return False


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_ufunc_on_every_pair_of_extremes(keen, dtype):
    pairs = [np.resize(x, LARGE + 5) for x in np.meshgrid(extremes(dtype), extremes(dtype))]
    rng = np.random.default_rng(0)
    x, y = (np.concatenate([one, values(rng, 4099, dtype)]) for one in pairs)
    ufuncs = [ufunc for ufunc in UFUNCS if takes(ufunc, x, y)]
    kernels = check(keen, lambda *xs: [ufunc(*xs[: ufunc.nin]) for ufunc in ufuncs], x, y)
    assert kernels or dtype.char not in FUSED_DTYPES


@pytest.mark.parametrize("dtype", DTYPES[:-1], ids=str)
def test_every_cast(keen, dtype):
    x = values(np.random.default_rng(0), LARGE + 3, dtype, 0.5)
    kernels = check(keen, lambda x: [(x + x).astype(other) for other in DTYPES], x)
    assert kernels or dtype.char not in FUSED_DTYPES


TRAPS = """
np.maximum(x, y) + 0, np.minimum(x, 0.0) * 1, np.clip(x * 1, 0, 2), np.clip(-x, y, 3), np.clip(x, None, y)
x * y - x * y, x + 0, x * 0, x - x, x / x, -(x - y), (x + 1e30) - 1e30, x * 0.1 + 1 / 3, x + 2**70
x**2 + np.power(x, 0.5) + np.power(x, -1), 2**x + x**y, abs(x) ** 1.5, np.power(x[:, :1], y) * 2
np.where(y != 0, x / y, 0), np.where(k, 1.5, 2) * x, np.where(x, k, -1), np.exp(x[::-1]) * 2
(k % 0 + k // 0) * 1, k // -1, k % -3, -k % 7, abs(k) << 70, (k >> 2) + (k < 2**30), k / 2, k * np.int8(3)
(x > 0) + (y > 0), (x > 0) * 2.5, ~(x > 0) & (k > 1), (x > 0).sum(1), (k > 0).any(0), (x == x).all()
(x * 1).astype("f2") * 3 + 1, np.zeros_like(x) + y, np.full_like(k, 7) * k, np.log(x[:, :1]) * np.sin(y[0])
"""


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("line", TRAPS.strip().splitlines())
def test_what_other_compilers_get_wrong(keen, line, mode):
    rng, shape = np.random.default_rng(0), large(19)
    arrays = [values(rng, shape, np.dtype(code), 0.3) for code in "ffi"]
    assert check(keen, eval(f"lambda x, y, k: [{line}]"), *arrays, mode=mode)


COMPOSED = """
np.linalg.norm(x - y, axis=1), np.linalg.vector_norm(x * y, axis=0, keepdims=True), np.linalg.norm((x + y).T, 2, 0)
np.linalg.norm(x[:, :3] * 2, axis=-1), np.linalg.norm(x * 2, 1, 1), np.linalg.norm(x * 2), np.linalg.norm(k + 1, axis=1)
np.cross(x[:, :3] * 2, y[:, 3:6]), np.cross(x[:, :3] + 1, y[0, :3]), np.cross(k[:, :3] + 1, k[:, 4:7]), np.cross(x[:, :3] * 2, k[:, :3])
np.stack([x * 2, y]), np.stack([x + y, k, x], -1), np.stack([x.T * 2, y.T], 1), np.stack([x[:, 0] * 2, y[:, 1]], 1) + 1
np.isclose(x * 1, y), np.isclose(x * 1.00001, x), np.isclose(x + y, x, 0.5, 2) & (k > 0), np.isclose(x * 1, 0), np.isclose(x * 1, x, equal_nan=True)
np.nan_to_num(x / y), np.nan_to_num(x * y, nan=-1, posinf=np.inf, neginf=7), np.nan_to_num((x * y).T, nan=np.inf), np.nan_to_num(k + 1)
np.nansum(x * y, 1), np.nansum(x / 3, 0, keepdims=True), np.nansum((x + 1).T), np.nansum(x * 2, 1, float), np.nansum(k * 2, 1)
filled(x * y, x > 0, 0.1) + 1, filled(k + 1, y > x, 2.7) * 2, filled((x * 2).T, y.T > 0, np.nan), filled(x + 1, k[:, 0] > 0, 3)
"""


def filled(x, mask, value):
    x[mask] = value
    return x


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("line", COMPOSED.strip().splitlines())
def test_functions_that_numpy_makes_of_ufuncs(keen, line, mode):
    rng, shape = np.random.default_rng(0), (LARGE + 3, 9)
    arrays = [values(rng, shape, np.dtype(code), 0.03) for code in "ffi"]
    assert check(keen, eval(f"lambda x, y, k: [{line}]"), *arrays, mode=mode, same_lines=False)


COMPLEX = """
z * w + w, w * z - 2, z / w * x, z * 0.3j - (1 + 2j) * w, x + 1j * x, k * z + (k > 0) * 1j, z * z * z, -z / (0.7 - 2j)
abs(z * w) ** 2, np.exp(1j * x) * z, np.sqrt(z + w), np.log(z * 2), (z + 1) ** 2, (z + 1) ** 3, z.conj() * w, np.tanh(z * w)
z[::2, ::3] * w[::2, ::3] + 1, z.T * w.T + 1, z * w[0] + 1, z[:, :1] * w + z, abs(z[:, 1::2]) + 1, z[::-1] * w + 1, z[:, 2] * w[:, 5] * 2
np.where(abs(z) < 9, z * z + w, 0), np.where(z == w, 1j, x), np.roll(z * w, 1, 1) - z, np.isnan(z * w), np.stack([z * w, z], -1), z[0, :1] * w[1, :1] * z
(z * w).sum(1), (z * w).mean(), (z * w).real * 2, (z + w).astype("F") * 3, (x * 2).astype("D") * z, (z * w).astype(bool), np.zeros_like(z) + w
scaled(z + 1, np.s_[1:, 1:], w[1:, 1:]), scaled(z * w, np.s_[:], 0.3 - 1j), scaled(z - w, np.s_[:, ::2], w[0, ::2]), filled(z * w, x > 0, 2j)
"""


def scaled(x, index, factor):
    x[index] *= factor
    return x


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("line", COMPLEX.strip().splitlines())
@pytest.mark.parametrize(("real", "extreme"), [("f4", 0.02), ("f8", 0.02)])
def test_complex_numbers(keen, line, mode, real, extreme):
    rng, shape = np.random.default_rng(0), (LARGE // 4 + 3, 13)
    pairs = [values(rng, (*shape, 2), np.dtype(real), extreme) for _ in range(2)]
    z, w = (pair.view(np.result_type(real, 1j))[..., 0] for pair in pairs)
    x, k = values(rng, shape, np.dtype(real), extreme), values(rng, shape, np.dtype("i2"))
    assert check(
        keen, eval(f"lambda z, w, x, k: [{line}]"), z, w, x, k, mode=mode, same_lines=False
    )


def test_a_constant_that_does_not_fit_is_left_to_numpy(keen):
    k = np.arange(LARGE, dtype=np.int32)
    check(keen, lambda k: [(k + 1 < 2**40) & (k > 5), k.astype("f4") * 1e300 * 2], k)
    with pytest.raises(OverflowError, match="out of bounds"):
        keen.gather((keen.pack([k, k]) + 1) * 2**40)


SUMS = [
    *[(large(n), -1) for n in (2, 3, 4, 5, 8, 9, 127, 129, 1000, 4096, 4097, 20_011)],
    *[(large(n), 0) for n in (3, 17, 700)],
    *[(large(50, 3), axis) for axis in (1, (0, 1), (1, 2), None)],
    ((300_007,), 0),
    (large(1, 37, 1), 2),
]


@pytest.mark.parametrize(("shape", "axis"), SUMS, ids=str)
def test_reductions_keep_numpys_order(keen, shape, axis):
    def reduce(x, zeros):
        sums = (x * x).sum(axis), (x + 1).mean(axis, keepdims=True), (x * 3).sum(axis, float)
        others = x.std(axis), abs(x).max(axis), (-zeros).min(axis), (zeros * 0).sum(axis)
        return (
            *sums,
            *others,
            (x > 0).sum(axis),
            (x.T / 3).sum(),
            x - (x / 7).max(axis, keepdims=True),
        )

    rng = np.random.default_rng(0)
    zeros = rng.choice([0.0, -0.0], shape, p=[0.2, 0.8])
    assert check(keen, reduce, values(rng, shape, np.dtype("f4")), zeros)


@pytest.mark.parametrize("dtype", "fd")
def test_activations_and_their_gradients(keen, dtype):
    def both(x):
        x = pdev.asarray(x)
        activations = pdev.nn.relu, pdev.nn.sigmoid, pdev.nn.gelu, lambda x: pdev.nn.gelu(x, True)
        with pdev.GradientTape(persistent=True) as tape:
            tape.watch(x)
            results = [f(x * 9) * x for f in activations]
        return results + [tape.gradient(y, x) for y in results]

    assert 1 <= check(keen, both, values(np.random.default_rng(0), large(7), np.dtype(dtype))) <= 3


# Generated programs. `a` and `b` are earlier arrays, and each statement keeps their shape.

EXPRESSIONS = """
a + b | a - b | a * b | a / b | a * 0.3 | 2 - a | np.maximum(a, b) | np.where(a > b, a, 0.5 * b) | abs(a)
np.tanh(a) | np.exp(-abs(a)) | np.sqrt(abs(a)) | a // 3 | a % b | (a > 0) * b | a.astype("f4") | a.copy()
a[::-1] + b | a[..., ::-1] * b | a[:1] - b | a[..., -1:] + b | a[1] * b | (a.T + b.T).T | a.T.copy().T
np.roll(a, 1, 0) | np.roll(a, -2, -1) | np.roll(a, (3, 1), (0, -1)) | np.flip(a) - b | np.tanh(a[0]) + b
np.pad(a[1:], [(0, 1)] + [(0, 0)] * (a.ndim - 1)) | np.pad(a, 1, "edge")[(slice(2, None),) * a.ndim] * b
np.concatenate([a[3:], b[:3]]) | np.concatenate([a[..., 1:], b[..., :1]], -1) | np.pad(a, 2)[(slice(4, None),) * a.ndim]
a - b.mean(-1, keepdims=True) | a / b.sum(0) | a - b.max(-1)[..., None] | a * b.sum() | a + b[1:, ...].sum(0)
a + np.roll(b.sum(0, keepdims=True), 3, -1).sum() | a - np.concatenate([a.max(0, keepdims=True), b[:1]], -1).mean()
(a[..., None] * b[..., None, :3]).sum(-1) | (a[:, None] - b[:5]).sum(1) | np.repeat(a[::2], 2, 0)[: len(a)] + b
"""
WRITES = """
a[...] = b | a[1:] = b[:-1] | a[1:] = a[:-1] * 2 | a[1:] += a[:-1] | a[0] = 1 | a[..., 0] = a[..., -1] | a *= a
a[1:-1] = a[2:] + a[:-2] - a[1:-1] | a[..., 1:] = a[..., :-1] + b[..., 1:] | a[::-1] = a + 1 | a[::2] = 0
a[2:] *= 3 | a.T[..., 1:] = b.T[..., 1:] | a[...] = a[:1] + a | a[1:] = a[1:] * b[1:] | a[:-1][1:] = 7
"""
TRAILING = [(), (1,), (2,), (3,), (7,), (8,), (15,), (16,), (17,), (65,), (600,), (9, 3), (5, 33)]


def choices(text):
    return [one.strip() for one in text.replace("\n", " | ").split(" | ") if one.strip()]


def generated(seed, is_small=False):
    rng = np.random.default_rng(seed)
    shape = large(*TRAILING[rng.integers(len(TRAILING))])
    shape = (9, *shape[1:]) if is_small else shape
    dtypes = ["fd"[seed % 2]] * 3 if is_small else rng.choice([*"ffdddilB"], 3)
    arrays = [values(rng, shape, np.dtype(x), rng.choice([0, 0, 0.05])) for x in dtypes]
    names = dict(zip(["x0", "x1", "x2"], [x.copy() for x in arrays]))
    lines = []
    while len(lines) < 3 + seed % 9:
        a, b = (f"x{int(len(names) * rng.random() ** 0.4)}" for _ in range(2))
        is_write = rng.random() < 0.25
        text = str(rng.choice(choices(WRITES if is_write else EXPRESSIONS)))
        text = re.sub(r"\b[ab]\b", lambda found, a=a, b=b: {"a": a, "b": b}[found[0]], text)
        line = text if is_write else f"x{len(names)} = {text}"
        trial = dict(names) if not is_write else {key: x.copy() for key, x in names.items()}
        try:
            with np.errstate(all="ignore"):
                exec(line, {"np": np}, trial)
        except (TypeError, ValueError, IndexError):
            continue
        if all(x.shape == shape for x in trial.values()):
            names = trial
            lines.append(line)
    results = {*rng.choice(list(names), 2), list(names)[-1]}
    source = "\n    ".join(["def f(x0, x1, x2):", *lines, f"return [{', '.join(sorted(results))}]"])
    exec(source, scope := {"np": np})
    return scope["f"], arrays, source


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("batch", range(4))
def test_generated_programs(keen, batch, mode):
    compiled, count = 0, 150 if helpers.traces_everything else 12
    for seed in range(batch + 4 * (mode == "eager"), 8 * count, 8):
        function, arrays, source = generated(seed)
        compiled += check(keen, function, *arrays, mode=mode, same_warnings=False, note=source) > 0
    assert compiled > count // 2


@pytest.mark.parametrize("dtype", "fd")
def test_sums_of_short_rows(keen, dtype):
    rng = np.random.default_rng(0)
    for length in (5, 7, 8, 9, 15, 16, 23, 32, 33, 64, 65, 127, 128, 129):
        x = values(rng, large(length), np.dtype(dtype), 0.002)
        x[0] = -0.0
        assert check(keen, lambda x: [(x * 1).sum(-1), x - x.max(-1, keepdims=True)], x), length


@pytest.mark.parametrize(
    "subscripts",
    ["bqd,bkd->bqk", "bqd,bkd->kbq", "...qd,...kd->...qk", "bqd,bkd->qk", "abc,adc", "bqd,bqd->b"],
)
def test_einsum_that_is_a_matrix_product(device, subscripts):
    a, b = np.random.default_rng(0).normal(size=(2, 3, 40, 24))
    got = device.unpack(np.einsum(subscripts, device.pack([a, a]), b.astype("f4")))[1]
    expected = np.einsum(subscripts, a, b.astype("f4"))
    np.testing.assert_allclose(got, expected, atol=1e-12, strict=True)


@pytest.mark.parametrize("mode", MODES)
def test_a_short_join_that_is_reduced(keen, mode):
    def joined(x):
        both = np.concatenate([x.sum(0), (x * x).sum(0)])
        return [both - both.mean(), np.roll(both * 2, 7).sum(), np.pad(both, 3).max()]

    assert check(keen, joined, np.random.default_rng(0).random(large(600)), mode=mode)


def test_where_rounds_a_large_integer_as_numpy_does(keen):
    x = np.random.default_rng(0).random(large(8), "f4")
    assert check(keen, lambda x: [np.where(x > 0.5, x, 2**60 + 2**36 + 1)], x)


# Small arrays. A plan lays them out in its own way, so its plain form is the judge of bits.


def is_native(keen, device, function, *arrays):
    before = kernels_run(keen)
    with warnings.catch_warnings(action="ignore"):
        found, plain = (
            one.unpack(pdev.function(function)(*[one.pack([x, x]) for x in arrays]))[1]
            for one in (keen, device)
        )
        for got, first, expected in zip(found, plain, function(*map(np.copy, arrays)), strict=True):
            assert_bits(got, first)
            if all(((abs(x) < 100) & (abs(x) > 1e-9)).all() for x in arrays):
                np.testing.assert_allclose(got, expected, 1e-3, 1e-3 * abs(expected).max())
    return kernels_run(keen) > before


def test_generated_programs_on_small_arrays(keen, device):
    native = 0
    for seed in range(1500 if helpers.traces_everything else 150):
        function, arrays, _ = generated(seed, is_small=True)
        native += is_native(keen, device, function, *arrays)
    assert native > 10


@pytest.mark.parametrize("dtype", "fd")
def test_a_small_step_is_one_call_with_the_same_bits(keen, device, dtype):
    def layer(x, w, b):
        h = np.tanh(x @ w + b)
        g = (1 - h * h) / (b - b[0])
        return [x.T @ g, g @ w.T, h.T @ h, b @ w.T]

    rng = np.random.default_rng(0)
    for rows, width, other in (32, 64, 10), (2, 3, 5), (17, 9, 33):
        shapes = (rows, width), (width, other), (other,)
        assert is_native(
            keen, device, layer, *[values(rng, x, np.dtype(dtype)) / 9 for x in shapes]
        )


def test_a_small_step_with_other_strides_and_a_warning(keen):
    step = pdev.function(lambda x, y: (x * y + 1) / (x - 2))
    a = np.arange(12.0).reshape(3, 4)
    for x in [keen.pack([a.T.copy()] * 2).T.copy("K"), keen.pack([a, a])] * 2:
        with pytest.warns(RuntimeWarning, match="divide by zero encountered in divide") as caught:
            found = keen.unpack(step(x, x))[0]
        assert caught[0].filename == __file__
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(found, (a * a + 1) / (a - 2))
