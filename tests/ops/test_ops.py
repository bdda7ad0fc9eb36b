"""Every op acts on each device's array alone, as NumPy would."""

import operator
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import parallel_device as pdev
from helpers import (
    DTYPES,
    arrays,
    axes,
    check,
    check_op,
    distinct,
    dtypes,
    forms,
    groups,
    parts_of,
    place,
    ragged,
    shapes,
)

UFUNCS = {f.__name__: f for f in vars(np).values() if isinstance(f, np.ufunc) and not f.signature}
ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"]
BITWISE = ["and_", "or_", "xor", "lshift", "rshift"]
COMPARISONS = ["lt", "le", "eq", "ne", "gt", "ge"]
BINARY = [getattr(operator, name) for name in ARITHMETIC + BITWISE + COMPARISONS] + [divmod]
REDUCTIONS = ["sum", "prod", "mean", "var", "std", "min", "max", "any", "all", "argmin", "argmax"]


@pytest.mark.parametrize("name", sorted(UFUNCS))
def test_every_ufunc(device, name):
    ufunc = UFUNCS[name]
    for dtype in [*DTYPES, "timedelta64[s]"]:
        operands = [parts_of([(2, 3), (1, 3)], dtype, seed) for seed in range(ufunc.nin)]
        with np.errstate(all="ignore"):
            check_op(device, ufunc, *operands, may_fail=True)


@pytest.mark.parametrize("op", BINARY, ids=lambda op: op.__name__)
def test_binary_operators_in_both_directions(device, op):
    parts = arrays([1, 2, 3], [4, 5, 6])
    for other in (arrays([3, 2, 1], [5]), 3, np.int16(3), np.array([2, 5, 3])):
        check_op(device, op, parts, other)
        check_op(device, op, other, parts)


@pytest.mark.parametrize("op", [operator.neg, operator.pos, operator.invert, abs])
@pytest.mark.parametrize("dtype", ["int8", "bool", "complex64"])
def test_unary_operators(device, op, dtype):
    check_op(device, op, parts_of([(3,), ()], dtype), may_fail=True)


@settings(max_examples=200)
@given(groups, st.sampled_from(BINARY), dtypes, dtypes, st.data())
def test_broadcasting_and_promotion(device, op, left, right, data):
    pairs = npst.mutually_broadcastable_shapes(num_shapes=2, min_side=0, max_side=3, max_dims=3)
    first, second = zip(*(data.draw(pairs).input_shapes for _ in device.pids))
    with np.errstate(all="ignore"):
        check_op(device, op, parts_of(first, left), parts_of(second, right, 1), may_fail=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_scalars_promote_by_type_and_overflow_by_value(device, dtype):
    # 1, 1.0 and True are equal, so a cache that is keyed on values would confuse them.
    for scalar in (1, 1.0, True, 1 + 0j, np.float64(1), np.int8(1), np.array(1.0), 300, -1, 2**70):
        with np.errstate(all="ignore"):
            check_op(device, operator.add, parts_of([(3,), (2,)], dtype), scalar, may_fail=True)


@settings(max_examples=200)
@given(groups, st.sampled_from(REDUCTIONS), shapes(min_side=1), dtypes, forms, st.data())
def test_reductions(device, name, shape, dtype, form, data):
    choices = st.none() | axes(shape) if shape else st.none()
    if not name.startswith("arg"):
        choices |= npst.valid_tuple_axes(len(shape))
    options = {"axis": data.draw(choices), "keepdims": data.draw(st.booleans())}
    parts = parts_of([shape] * len(device), dtype)
    t = place(device, parts, form)
    with np.errstate(all="ignore"):
        expected = [getattr(p, name)(**options) for p in parts]
        check(device, getattr(t, name)(**options), expected)
        check(device, getattr(np, name)(t, **options), expected)


@given(groups, st.sampled_from(["sum", "prod", "max", "all", "argmin"]), shapes(1), st.data())
def test_reductions_of_ragged_and_empty_shards(device, name, shape, data):
    parts, axis = parts_of(data.draw(ragged(len(device), shape))), data.draw(axes(shape))
    check_op(device, lambda x: getattr(x, name)(axis), parts, may_fail=True)


@given(groups, st.sampled_from(["float64", "float32", "int64", "bool"]), forms, st.data())
def test_matmul(device, dtype, form, data):
    pairs = npst.mutually_broadcastable_shapes(signature=np.matmul.signature, max_dims=2)
    first, second = zip(*(data.draw(pairs).input_shapes for _ in device.pids))
    left, right = parts_of(first, dtype), parts_of(second, dtype, 1)
    product = place(device, left, form) @ device.pack(right)
    check(device, product, [a @ b for a, b in zip(left, right)])


# Each is evaluated twice: with x and y as tensors, and as one device's arrays.
EXPRESSIONS = """
    x.T
    x[None].mT
    x.transpose(1, 0)
    x.reshape(-1)
    x.reshape(2, -1, 2)
    x.reshape((2, -1), order="F")
    x.T.ravel()
    x.flatten()
    x.swapaxes(0, 1)
    x[:, :1].squeeze(1)
    x.copy()
    x.astype("float32")
    (x * 9).astype(int)
    (x + 1j * y).real
    (x + 1j * y).imag
    (x + 1j * y).conj()
    x.clip(-0.5, 0.5)
    x.round(1)
    x.cumsum(1)
    x.argsort(axis=0)
    x.dot(y.T)
    x.repeat(2, axis=0)
    x.take([2, 0], axis=1)
    x.diagonal()
    x.sum(0, dtype="float32")
    x.var(1, ddof=1)
    x.max(initial=1.25)
    x.sum(1, where=y > 0)
    x @ np.arange(4.0)
    np.arange(4.0) @ x.T
    x[:0].T @ y[:0]
    x + [1, 2, 3, 4]
    np.add(x, y, dtype="float32")
    np.add.reduce(x, axis=1)
    np.maximum.accumulate(x)
    np.multiply.outer(x[:, 0], y[0])
    np.add.reduceat(x, [0, 3], axis=1)
    np.ldexp(x, (y * 3).astype("int32"))
    np.vecdot(x, y)
    np.expand_dims(x, (0, -1))
    np.moveaxis(x[None], 0, -1)
    np.broadcast_to(x[0], (5, 4))
    np.concatenate([x, y, np.ones((1, 4))])
    np.concatenate((x, y), axis=None)
    np.stack([x, y], axis=-1)
    np.hstack([x, y])
    np.block([[x, y], [y, x]])
    np.split(x, 2, axis=1)
    np.flip(x, 1)
    np.roll(x, 1, axis=0)
    np.tile(x, (2, 1))
    np.pad(x, 1, mode="edge")
    np.triu(x)
    np.zeros_like(x, dtype=int)
    np.full_like(x, 2.5)
    np.where(x > 0, x, 0)
    np.where(x > 0)
    np.clip(x, a_min=y, a_max=None)
    np.sort(x, axis=None)
    np.unique(x > 0, return_counts=True)
    np.nonzero(x > y)
    np.searchsorted(np.sort(x[0]), y)
    np.take_along_axis(x, y.argsort(1), 1)
    np.bincount((abs(x) * 9).astype(int).ravel())
    np.histogram(x, bins=3)
    np.median(x, axis=0)
    np.percentile(x, [10, 90])
    np.average(x, weights=abs(y))
    np.nanmax(np.where(x > 1, np.nan, x))
    np.diff(x)
    np.isclose(x, y, atol=1)
    np.allclose(x, y)
    np.count_nonzero(x > 0)
    np.einsum("ij,kj->ik", x, y)
    np.tensordot(x, y, axes=(0, 0))
    np.convolve(x[0], y[1])
    np.linalg.norm(x, axis=1)
    np.linalg.solve(x @ x.T + 1, y)
    np.linalg.cholesky(x.T @ x + np.eye(4))
    np.linalg.svd(x, compute_uv=False)
    np.linalg.slogdet(x @ y.T).logabsdet
    np.fft.rfft(x)
"""


@pytest.mark.parametrize("source", [line.strip() for line in EXPRESSIONS.strip().splitlines()])
def test_methods_and_numpy_functions(device, source):
    fn = eval(f"lambda x, y: {source}")
    x, y = (parts_of([(3, 4), (2, 4)], seed=seed) for seed in (0, 1))
    check_op(device, fn, x, y)
    check_op(device, fn, y, x)  # the same shapes and dtypes again, but other values


def test_strings_and_dates(device):
    words = arrays(["ab", "c"], ["de"])
    check_op(device, operator.add, words, words)
    check_op(device, operator.eq, words, "c")
    dates = arrays(["2020-02-28", "2020-03-01"], ["1999-12-31"], dtype="datetime64[D]")
    check_op(device, lambda d: d.max() - d + np.timedelta64(1, "h"), dates)


@pytest.mark.parametrize(
    "make",
    [
        lambda xp: xp.asarray([[1, 2], [3, 4]], dtype="float32"),
        lambda xp: xp.asarray(2.5),
        lambda xp: xp.zeros((2, 0)),
        lambda xp: xp.zeros(3, dtype=bool),
        lambda xp: xp.ones((2, 3), dtype="int8"),
        lambda xp: xp.full((2,), 7),
        lambda xp: xp.empty((0, 3)),
        lambda xp: xp.arange(5),
        lambda xp: xp.arange(1, 0, -0.3),
        lambda xp: xp.linspace(0, 1, 5),
        lambda xp: xp.eye(2, 3, k=1),
        lambda xp: xp.ones_like(xp.arange(3)),
    ],
)
def test_creation(device, make):
    check("host", make(pdev), make(np))
    with device:
        check(device, make(pdev), make(np))
    with pdev.on_device("cpu:1"):
        check("cpu:1", make(pdev), make(np))


def test_a_numpy_function_with_no_op_runs_on_the_devices(device):
    pids = np.apply_along_axis(lambda row: os.getpid(), 0, device.shard(np.ones(4)))
    check(device, pids, list(device.pids))


@pytest.mark.parametrize("save", [np.save, np.savez, np.savetxt])
def test_saving_a_per_device_tensor_raises(device, tmp_path, save):
    with pytest.raises((TypeError, pdev.Error)):
        save(tmp_path / "values", device.shard(np.arange(4)))
    device.synchronize()


@pytest.mark.parametrize(
    ("op", "error"),
    [
        (lambda t: t + np.ones(4), ValueError),
        (lambda t: t + np.ones((3, 2)), ValueError),  # wrong on the second device alone
        (lambda t: t @ t, ValueError),
        (lambda t: t.reshape(6), ValueError),
        (lambda t: np.concatenate([t, t.T]), ValueError),
        (lambda t: t.sum(axis=2), np.exceptions.AxisError),
        (lambda t: t & t, TypeError),
        (lambda t: t + "text", TypeError),
        (lambda t: pdev.zeros(-1, device=t.device), ValueError),
        (lambda t: pdev.zeros((10**7, 10**7), device=t.device), MemoryError),
        (lambda t: pdev.arange(10**15, device=t.device), MemoryError),
        (lambda t: np.broadcast_to(t[0, 0], (10**7, 10**7)) + 1, MemoryError),
    ],
)
def test_a_wrong_op_raises_at_its_own_line(device, op, error):
    parts = parts_of([(3, 2), (2, 2)])
    t = device.pack(parts)
    with pytest.raises(error):
        op(t)
    check(device, t, parts)


def test_an_exception_on_one_device_reaches_the_caller(device):
    t = device.pack([np.eye(2), np.ones((2, 2))])
    with pytest.raises(np.linalg.LinAlgError) as caught:
        device.unpack(np.linalg.inv(t))
    assert device.components[1] in "".join(caught.value.__notes__)
    check(device, pdev.all_reduce(t), np.eye(2) + 1)


def test_floating_point_errors_follow_errstate(device):
    t = device.pack([1.0, 0.0])
    with np.errstate(divide="ignore"):
        quiet = 1 / t
    check(device, quiet, [1.0, np.inf])
    with pytest.raises(FloatingPointError), np.errstate(divide="raise"):
        device.unpack(1 / t)
    with pytest.warns(RuntimeWarning, match="divide by zero"):
        device.unpack(1 / t)


def test_a_long_chain_of_ops_keeps_its_order(device):
    def chain(x, y):
        for step in range(3000):
            x = (x * 3 + y + step) % 1009
        return x

    check_op(device, chain, parts_of([(4,), (4,)], "int64"), distinct((4,), "int64"))


def test_the_conjugate_method_of_a_real_tensor_shares_its_memory(device):
    def write_through(x):
        x = x.copy()
        x.conj()[0] = 0
        return x, x.conjugate()

    for dtype in ("float32", "bool", "complex64"):
        check_op(device, write_through, parts_of([(3,), (2,)], dtype))


def test_size_along_several_axes(device):
    t = device.shard(np.zeros((5, 3, 4)))
    assert (np.size(t, (1, -1)), np.size(t, 1), np.size(t, (0, 1))) == (12, 3, None)


def test_the_ends_of_a_linspace_have_gradients():
    assert float(pdev.grad(lambda stop: pdev.linspace(0, stop, 5).sum())(2.0)) == 2.5


@pytest.mark.parametrize("spread", [np.std, np.var, np.nanstd, np.nanvar])
def test_the_spread_of_equal_values_has_no_gradient(device, spread):
    for x in np.full(41, 2.0**40, "f4"), np.full(49, 2.0**80):
        assert not pdev.grad(spread)(x).any()
        gradient = pdev.grad(lambda x: pdev.global_sum(spread(x)))
        assert not device.gather(gradient(device.pack([x, x[:3]]))).any()
