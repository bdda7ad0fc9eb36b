"""NumPy code, unchanged, on tensors: each snippet must do what it does to each device's arrays."""

import ast
import datetime

import numpy as np
import pytest
import scipy.special

import parallel_device as pdev
from helpers import assert_same, check, check_op, distinct, parts_of

UFUNCS = """
np.add.reduce(x)
np.add.reduce(x, axis=None, dtype=np.float32, keepdims=True, initial=2)
np.add.reduce(array=x, axis=1)
np.add.reduce(x, 1, None, x[:, 0])
np.maximum.reduce(x, axis=(0, 1), where=x < 0, initial=-9)
np.add.reduce(x, axis=1, where=np.array([True, False, True]))
np.logaddexp.reduce(x, axis=-1)
np.bitwise_xor.reduce(k)
np.minimum.accumulate(x, axis=1)
np.multiply.accumulate(k, dtype=float, out=v)
np.add.reduceat(x, [0, 2, 1])
np.maximum.reduceat(x, k[:2], axis=1)
np.add.reduceat(np.arange(8), k)
np.add.reduceat(v, indices=[0, 3], out=v[:2])
np.multiply.outer(x, k)
np.subtract.outer(v, [1, 2])
np.add.outer(np.arange(2), v, dtype=np.float32)
np.add.outer(2.0, v.astype(np.float32))
np.divmod.outer(k, k + 1)
np.add.outer(v[:3], v[3:], out=m)
np.less.outer(v, v[0])
np.add.at(v, k, 1)
np.add.at(v, k, v)
np.add.at(x, (k, k[::-1]), v)
np.add.at(x, (slice(None), [0, 0]), 2.5)
np.maximum.at(x[1:], [0, 0], x[0])
np.negative.at(v, [1, 1, 2])
np.multiply.at(v, v > 0, 3)
np.add(x, 1, dtype=np.float32)
np.add(x, k[:3], dtype=int, casting="unsafe")
np.add(k, k, signature="ff->f", casting="unsafe", order="F", subok=False)
np.add(1, v[:3], out=x)
np.add(np.ones(6), 2, out=v)
np.add(v, 1, out=k, casting="unsafe")
np.divide(v, k, out=np.zeros_like(v), where=k != 0)
np.log(x, out=x, where=x > 0)
np.add(v, 1, out=v[::-1], where=[True, False] * 3)
np.where(v > 0, np.sqrt(v, out=None, where=v > 0), 0)
np.divmod(v, 0.3, out=(v, None))
np.modf(v, out=(v, x.ravel()[:6]), where=v > 0)
np.frexp(x)
np.matmul(x, m, out=x)
np.matmul(x, x, axes=[(0, 1), (1, 0), (0, 1)])
np.vecdot(x, x, axis=0)
np.vecdot(x, x, keepdims=True)
scipy.special.erf(x), scipy.special.expit(x), scipy.special.gammaln(abs(x))
scipy.special.xlogy(k, abs(v)), scipy.special.betainc(2, 3, abs(v) / 2)
scipy.special.sici(abs(v))
scipy.special.ndtr(x, out=x)
scipy.special.binom.outer(k, k)
scipy.special.agm.reduce(abs(x))
"""

METHODS = """
x.compress([True, False, True], axis=1), v.compress(k > 0)
v.partition(2); v.sort()
x.sort(axis=0)
x.argpartition(1, axis=0).take(1, axis=0), x.argsort(None, kind="stable")
k.choose([v, 2 * v, -v]), k.repeat(k), v.searchsorted(0.0, sorter=v.argsort())
v.put(k[:1], 7); x.put([-1], [5])
x.fill(2)
x.view(np.int64), x.view(np.float32), x.view(), v[0].view(np.uint64), v.view(complex)
x.view(np.int64)[0] = 0
k.byteswap(); k.byteswap(inplace=True)
x.flat[4], x.flat[::5], x.T.flat[k], len(x.flat), list(v.flat), x.flat.copy()
m.flat[:: len(m) + 1] += 10
x.T.flat[[0, 5]] = v[:2]
x.flat = [1, 2]
row = x.flat[:3]; row += 1
x.astype(np.int8, "C", "unsafe", True, False), k.astype(str), k.astype("S").astype(float)
x.trace(1), x.diagonal(-1), x.swapaxes(0, 1), x.mT, x.transpose(1, 0), x.flatten("F")
x.clip(0), x.clip(max=v[0]), x.round(1), x.conj(), x.dot(m), x.cumsum(), x.cumprod(1)
x.std(ddof=1), x.var(0, keepdims=True), x.mean(where=x > 0), x.max(initial=9), x.nonzero()
x.sum(0, out=v[:3])
x.ndim, x.size, x.itemsize, x.nbytes, len(x), x.shape
z = x + 1j; z.imag = 3; z.real *= 2; z
x == "text", k != None, s == 1, x == x[0], [0, 1, 2] != x
divmod(x, 0.5), divmod(7, k + 1), abs(-x), ~k, k << 2, 2**k, x**2, abs(x) ** 0.5, x**-1
(k > 0) ** 2, k**0.5, v.astype(np.float32) * 2.0, k.astype(np.int8) + 1
"""

INDEXING = """
x[x > 0], x[x[:, 0] > 0], x[:, v[:3] > 0], x[x[:, 0] > 0, 1:], x[np.True_], x[v[0] > 0]
x[k], x[k, k], x[k[:, None], k], x[None, k, ...], x[range(4), k[:4]], x[[]], x[[k[0], 1]]
x[np.ix_(k, k[:2])], x[np.nonzero(x > 0)], x[np.triu_indices(3)], x[np.s_[::2, -1]]
x[np.argsort(x[:, 0])], x[np.unravel_index(x.argmax(), x.shape)], v[k[0] :], v[: k.max()]
x[x < 0] = 0
x[x > 0] *= -1
x[x > 0] = x[x > 0][::-1]
x[x[:, 0] > 0] = v[:3]
x[k, k] += 1
x[k[:1], 1:] = [[7, 8]]
x[[0, 1]] = x[[1, 0]]
x[:, [0, 2]] = [v[0], 5]
v[1:] = v[:-1]
v[0], v[1] = v[1], v[0]
for row in x: row -= row.mean()
for i, value in enumerate(v): v[i] = value * i
x[k[0]][1] = 9
k[0] = 2.9; k[1] = "7"; v[0] = True; v[1] = None
"""

FUNCTIONS = """
np.unique(k), np.unique(k, return_index=True, return_inverse=True, return_counts=True)
np.unique(x > 0, axis=0), np.unique_counts(k).counts, np.unique_all(k).indices.sum()
np.nonzero(x > 0), np.where(x > 0), np.argwhere(x > 0), np.flatnonzero(k), np.extract(k, v)
np.bincount(k, weights=v, minlength=4), np.digitize(v, [0, 1]), np.trim_zeros(k)
np.histogram(v, 3), np.histogram2d(v, v**2, 2), np.histogramdd(x, 2)
np.intersect1d(k, [1, 2], return_indices=True), np.setdiff1d(k, [0]), np.isin(k, [1])
np.linalg.eigh(m + m.T).eigenvalues, np.linalg.svd(x).S, np.linalg.slogdet(m), np.linalg.qr(x)
np.linalg.lstsq(x, v[:4]), np.linalg.solve(m, x.T), np.linalg.norm(x, axis=1), np.linalg.cond(m)
np.polyfit(v, v**2, 2), np.polyval(v, 2), np.polyder(v), np.polydiv(v, v[:2]), np.poly(v)
np.vstack([v[:2], [v[2], 1]])
np.gradient(x), np.gradient(v, 2.0), np.diff(x, axis=0, prepend=0), np.interp(v, [0, 1], v[:2])
np.average(x, 0, v[:4], returned=True), np.percentile(x, [25, 75], axis=0), np.cov(x.T)
np.median(x, overwrite_input=False), np.nanmean(np.where(x > -1, x, np.nan), 0), np.ptp(x)
np.meshgrid(v, k), np.meshgrid(v, k, sparse=True, indexing="ij"), np.broadcast_arrays(x, 1)
np.apply_along_axis(lambda row: row / abs(row).max(), 1, x), np.apply_over_axes(np.sum, x, 0)
np.piecewise(v, [v < 0, v >= 0], [np.negative, 1]), np.select([v < 0], [v], 5)
np.einsum("ij,kj->ik", x, x), np.einsum(m, [0, 0]), np.tensordot(x, m, 1), np.kron(m, v)
np.einsum("ii->i", m)[:] = 0
np.block([[m, m], [x[:1], x[1:2]]]), np.column_stack([v, k]), np.vstack((x, np.ones(3)))
np.insert(v, 1, k), np.delete(x, k[0], 0), np.append(v, 1), np.pad(x, 1, "reflect"), np.tile(v, 2)
np.lib.stride_tricks.sliding_window_view(v, 3).mean(-1), np.convolve(v, v, "same")
np.fft.irfft(np.fft.rfft(v)), np.fft.fftshift(np.fft.fft2(x)), np.angle(v + 1j), np.sinc(v)
np.linspace(v[0], v[1], 4), np.geomspace(1, abs(v), 3), np.full_like(x, v[0]), np.vander(v, 2)
np.fill_diagonal(m, v[:3]); np.putmask(v, k > 0, 0); np.place(x, x > 0, [1, 2])
np.put_along_axis(x, x.argmax(1)[:, None], 0, 1); np.copyto(v, k, where=k > 1)
np.concatenate([v[:3], k[:3]], out=v); np.clip(x, 0, 1, out=x); np.cumsum(k, out=k)
np.allclose(x, x + 1e-9), np.array_equal(x, x.T), np.isclose(v, k), np.count_nonzero(x, 0)
np.result_type(x, k), np.min_scalar_type(k), np.iscomplexobj(x), np.ndim(x), np.size(x, 0)
np.real_if_close(v + 0j), np.emath.sqrt(-abs(v)), np.nan_to_num(v * np.inf)
np.lexsort((v, k)), np.ravel_multi_index((k, k), (3, 3)), np.diag_indices_from(m)
np.zeros(2, like=x), np.identity(2, like=x), np.array([1, 2], like=x), np.arange(3, like=x)
np.eye(2, M=3, like=x), np.asarray([1], order="F", like=x), np.ones_like(x, shape=2)
"""

TEXT_AND_DATES = """
s + "!", s == "é", s < s[1], np.sort(s), np.unique(s), s[k], s[s != ""], s[::-1], s[0]
np.strings.str_len(s), np.strings.find(s, "b"), np.strings.isalpha(s), np.strings.startswith(s, "a")
np.where(k > 0, s, "a long filler"), np.concatenate([s, ["another one"]]), np.isin(s, ["ab"])
np.char.join("-", s[2:4])[:0].shape[0], np.strings.upper(s), np.strings.replace(s, "q", "r")
s[1] = "far too long for it"; s[k == 0] = "z"
t = s.astype("T"); t[0] = "any length fits here"; t + t, t[k], t == "ab", t[1:].reshape(-1, 1)
b = k.astype("S3"); b + b"!", b == b"1", b[::2]
np.diff(d), d.max(), d - d[0], d + np.timedelta64(1, "h"), d.astype("M8[M]"), np.isnat(d), d[k]
d > datetime.date(2020, 2, 1), d + 1, (d - d[0]) / np.timedelta64(1, "W"), (d - d[0]).mean()
d[0] = "2001-02-03"; d[1] = datetime.date(1999, 1, 1); d[2] = np.datetime64("NaT")
d.astype(str).astype("datetime64"), np.datetime_as_string(d), np.is_busday(d)
"""

MISTAKES = """
np.subtract.reduce(x, axis=(0, 1))
np.maximum.reduce(v[:0])
np.add.reduce(x, out=v)
np.sin.reduce(x)
np.add.accumulate(v[0])
np.add.reduceat(v, [0, 9])
np.add.at(v, [0, 9], 1)
np.add.at(v, [0, 1], [1, 2, 3])
np.add(x, k[:3], casting="no")
np.add(x, 1, colour="red")
np.add(v, 1, out=k)
np.add(x, 1, out=v)
np.add(v, 1, out=v, where=k)
np.add(v, 1, out=k, where=k > 0)
scipy.special.erf(s)
x.view(complex)
x.flat[12]
x.astype(int, casting="safe")
x.sum(0, out=x)
x.sum(2)
del v[0]
x == v
x < "text"
k**-1
k.astype(np.uint8) + 300
k[0] = float("nan")
v[k + 9]
v[k + 9] = 0
v[v]
v[x > 0]
x[x > -9] = v
x[0, 0, 0]
x[1.0]
x["name"]
np.linalg.inv(x)
np.linalg.inv(0 * m)
np.linalg.cholesky(-m @ m.T)
np.concatenate([v[:1]], out=v)
np.concatenate([x, v])
np.gradient(x, v[:2], axis=1)
np.hsplit(v[0], 1)
np.reshape(x, (5, 5))
np.sum(x, colour="red")
np.median(x, colour="red")
s.astype(float)
d + d
"""


def each_line(*tables):
    lines = [line for table in tables for line in table.strip().splitlines()]
    return pytest.mark.parametrize("snippet", lines, ids=lambda line: line[:50])


def inputs(seed):
    k = np.random.default_rng(seed).permutation([0, 0, 1, 2, 2, seed])
    return {
        "x": distinct((4, 3), seed=seed),
        "m": distinct((3, 3), seed=seed + 10),
        "v": distinct((6,), seed=seed + 20),
        "k": k,
        "s": np.roll(np.array(["ab", "", "é", "日本語", "ab", "b c"]), seed),
        "d": np.datetime64("2020-01-20") + 11 * k,
    }


def outcome(snippet, variables):
    """The value of a snippet's last expression, and its variables afterwards."""
    *statements, last = ast.parse(snippet).body
    names = {"np": np, "scipy": scipy, "datetime": datetime, **variables}
    if not isinstance(last, ast.Expr):
        statements, last = [*statements, last], ast.parse("None").body[0]
    exec(compile(ast.Module(statements, []), "snippet", "exec"), names)
    value = eval(compile(ast.Expression(last.value), "snippet", "eval"), names)
    return value, *variables.values()


def compare(got, expected, device, rank):
    if isinstance(expected, tuple | list):
        assert getattr(got, "_fields", None) == getattr(expected, "_fields", None)
        for one, wanted in zip(got, expected, strict=True):
            compare(one, wanted, device, rank)
    elif isinstance(got, pdev.Tensor):
        assert str(got.device) == str(device or "host")
        claimed = got.shapes[rank], got.dtype
        array = device.unpack(got)[rank] if device else got.numpy()
        assert claimed == (array.shape, array.dtype)
        is_text = isinstance(expected, str)  # NumPy's scalar has shrunk to fit
        assert_same(array.item() if is_text else array, expected)
    else:
        assert not isinstance(expected, np.ndarray | np.generic), "it was computed on the host"
        assert got == expected


def on_host():
    return {name: pdev.asarray(array) for name, array in inputs(0).items()}


@each_line(UFUNCS, METHODS, INDEXING, FUNCTIONS, TEXT_AND_DATES)
def test_a_snippet_does_what_numpy_does(device, snippet):
    compare(outcome(snippet, on_host()), outcome(snippet, inputs(0)), None, 0)
    got = outcome(snippet, device.pack([inputs(0), inputs(1)]))
    for rank in range(2):
        compare(got, outcome(snippet, inputs(rank)), device, rank)


@each_line(MISTAKES)
def test_a_mistake_raises_numpys_exception_and_changes_nothing(device, snippet):
    with pytest.raises((ValueError, TypeError, LookupError, ArithmeticError)) as raised:
        outcome(snippet, inputs(0))
    # NumPy's private classes are told by the public one that they extend.
    kind = next(t for t in raised.type.__mro__ if "._" not in t.__module__)
    with pytest.raises(kind):
        outcome(snippet, on_host())
    tensors = device.pack([inputs(0), inputs(1)])
    with pytest.raises(kind):
        outcome(snippet, tensors)
        device.synchronize()
    for name, tensor in tensors.items():
        check(device, tensor, [inputs(0)[name], inputs(1)[name]])


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x[x[:, 0] > 0],
        lambda x: np.unique(x.round(), return_counts=True),
        lambda x: np.nonzero(x > 0),
        lambda x: np.subtract.outer(x[:, 0], x[:, 1]),
        lambda x: np.add.reduceat(x, [0, 2], axis=1),
        lambda x: np.add.outer(x[x > 0], x[x < 0]).sum(1),
        lambda x: x.view(np.float32),
        lambda x: x.flat[::2],
    ],
)
def test_ragged_and_empty_shards(devices, fn):
    check_op(devices(3), fn, parts_of([(5, 3), (0, 3), (2, 3)]))


def test_polyval_of_a_polynomial_gives_the_coefficients_of_the_composition(device):
    parts, inner = parts_of([(3,), (4,)]), np.poly1d([1, 2])
    check(device, np.polyval(device.pack(parts), inner), [np.polyval(p, inner).c for p in parts])


@pytest.mark.parametrize("dtype", np.typecodes["AllInteger"])
def test_where_on_every_integer_dtype(device, dtype):
    limits = np.iinfo(dtype)
    parts = [np.array([limits.min, limits.max, rank], dtype) for rank in range(2)]
    check_op(device, lambda x: (np.where(x > 0, x, 1), np.where(x == 1, x[::-1], x)), parts)


def test_a_dtype_that_the_data_decides_is_one_for_all_devices(device):
    dates = device.pack([["2020-01"], ["2020-01-02"]]).astype("datetime64")
    check(device, dates, [np.array([day], "M8[D]") for day in ("2020-01-01", "2020-01-02")])
    long = "x" * 20_000
    words = device.pack([["a", long], [long, "b"]])
    check(device, np.take(words, 0), [np.array(w, "U20000") for w in ("a", long)])
    check(device, words[1] + "!", [np.array(w + "!", "U20001") for w in (long, "b")])


def test_scalars_are_keys_as_numpys_are(device):
    labels = device.replicate(np.array([3, 1, 3, 3]))
    counts = dict(zip(*np.unique(labels, return_counts=True)))
    assert (counts[1], counts[3], set(labels)) == (1, 3, {1, 3})
    with pytest.raises(TypeError, match="unhashable"):
        hash(labels)


def test_scalars_print_and_repeat_as_numpys_do(device):
    n = device.replicate(np.array([1, 3])).max()
    assert (str(n), str(n / 2), [0] * n, "-" * n) == ("3", "1.5", [0, 0, 0], "---")
    check(device, [1, 2] * n[None], np.array([3, 6]))
    assert "cpu:1" in str(device.device_ids)


def test_methods_that_read_the_value(device, tmp_path):
    array = distinct((2, 3))
    tensor = device.replicate(array)
    assert tensor.tobytes("F") == array.tobytes("F")
    tensor.tofile(tmp_path / "raw")
    assert_same(np.fromfile(tmp_path / "raw"), array.ravel())
    assert_same(np.asarray(tensor.flat), array.ravel())
    with pytest.raises(pdev.DivergenceError):
        device.shard(array).tobytes()


def test_every_public_attribute_of_ndarray_is_there_or_says_why_not(device):
    tensor = device.shard(np.ones((2, 2)))
    for name in dir(np.ndarray):
        if not name.startswith("_") and not hasattr(tensor, name) and hasattr(np.eye(2), name):
            with pytest.raises(AttributeError, match=r"device\.run|np\.resize|tobytes"):
                getattr(tensor, name)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: np.add.reduce(x) * np.multiply.reduce(x, axis=0),
        lambda x: np.add.accumulate(x) * np.multiply.accumulate(x, 1),
        lambda x: np.maximum.reduce(x, 1) + np.minimum.reduce(x, None),
        lambda x: np.multiply.outer(x[0], x[1]),
        lambda x: (y := x * 1, np.add.at(y, [0, 0, 1], x), np.subtract.at(y, 2, x[0]))[0] ** 2,
    ],
)
def test_the_methods_of_arithmetic_ufuncs_have_gradients(device, fn):
    pdev.check_gradients(lambda x: pdev.global_sum(fn(x)), device.pack(parts_of([(3, 2)] * 2)))


MASKED = np.ma.masked_array([1, 0], [True, False])
OBJECTS = np.array([{}, None])


@pytest.mark.parametrize(("bad", "advice"), [(MASKED, "filled"), (OBJECTS, "astype")])
@pytest.mark.parametrize(
    "use",
    ["t + bad", "bad * t", "t == bad", "t[:] = bad", "np.append(t, bad)", "np.add.outer(t, bad)"],
)
def test_masked_and_object_operands_are_refused(device, bad, advice, use):
    for t in (device.replicate(np.ones(2)), pdev.ones(2)):
        with pytest.raises(TypeError, match=advice):
            exec(use, {"np": np, "t": t, "bad": bad})


@pytest.mark.parametrize(
    ("use", "advice"),
    [
        ("t[bad]", "filled"),
        ("t.astype(object)", "astype"),
        ("np.frompyfunc(abs, 1, 1)(t)", "astype"),
        ("np.char.split(t.astype(str))", "astype"),
        ("np.sum(t, out=[])", "out must be a tensor"),
    ],
)
def test_what_a_tensor_cannot_hold_is_refused(device, use, advice):
    for t in (device.replicate(np.ones(2)), pdev.ones(2)):
        with pytest.raises(TypeError, match=advice):
            exec(use, {"np": np, "t": t, "bad": MASKED})


def test_results_that_are_not_arrays_must_agree(device):
    assert np.min_scalar_type(device.pack([1, 2])) == np.uint8
    with pytest.raises(pdev.DivergenceError, match=r"device\.run"):
        np.min_scalar_type(device.pack([1, 1000]))


def test_the_shape_is_not_assignable(device):
    with pytest.raises(AttributeError, match="reshape"):
        device.shard(np.ones(4)).shape = (1, 2)


@pytest.mark.parametrize("order", "CF")
def test_full_of_a_tensor_lies_in_the_order_asked_for(device, order):
    parts = parts_of([(3,), (3,)])
    made = pdev.full((2, 3), device.pack(parts), order=order)
    check(device, made.ravel("K"), [np.full((2, 3), p, order=order).ravel("K") for p in parts])
