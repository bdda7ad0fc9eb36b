"""`out=` of another dtype than the result's: what NumPy casts, widens and refuses."""

import numpy as np
import pytest

import parallel_device as pdev
from helpers import assert_same

ARRAYS = {
    "x": np.array([[1.5, -2, 3], [4, 5.25, -6]]),
    "big": np.float32([[1e8] * 3, [1, 2, 3], [-1e8] * 3]),  # its sums cancel in single precision
    "ints": np.array([1, 2, 3]),
    "floats": np.array([9.0, 8, 7]),
    "mask": np.array([True, False, True]),
}


@pytest.fixture(params=["host", "cpu:0"])
def tensors(request):
    return {name: pdev.asarray(x, device=request.param) for name, x in ARRAYS.items()}


def evaluate(source, arrays):
    return eval(source, {"np": np, **{name: x.copy() for name, x in arrays.items()}})


@pytest.mark.parametrize(
    "source",
    [
        *[f"np.{f}(x, 0, out=ints)" for f in ("mean", "sum", "prod", "max", "var", "median")],
        "np.sum(x, 0, out=ints, where=mask)",
        "np.sum(x > 2, 0, out=mask)",
        "np.cumsum(x[0], out=ints)",
        "np.cumulative_sum(x[0], out=ints)",
        "np.mean(big, 0, out=floats)",
        "np.sum(big, 0, out=floats, where=mask)",
        "np.cumsum(big[:, 0], out=floats)",
        "np.add.reduce(big, out=floats)",
        "np.clip(x[0], 0, 2, out=floats, where=mask)",
        "np.sum(big, 0, None, floats)",
        "np.hypot.reduce(big * 1e30, out=floats)",
        "np.nanmean(ints[None], 0, out=ints)",
        "np.nanquantile(x, 0.3, 0, out=ints)",
        "np.einsum('ij->j', x > -9, out=ints)",
        "np.einsum('ij,ij->j', *[(x * 20).astype('i1')] * 2, out=floats)",
        "np.einsum(big, [0, 1], [1], out=floats)",
        "np.einsum('ij,ij->j', x, x, out=ints, casting='unsafe')",
        "np.einsum('ij,ij->j', x, x, out=floats, dtype='f4', casting='unsafe')",
        "np.choose([0, 1, 0], x, out=ints)",
        "np.take(x[0], [2, 0, 1], out=big[1])",
        "np.concatenate([x[0, :1], x[1, :2]], out=ints, casting='unsafe')",
    ],
)
def test_out_gets_what_numpy_puts_there(tensors, source):
    assert_same(evaluate(source, tensors), evaluate(source, ARRAYS))


def test_take_widens_into_out_only_where_numpy_does(tensors):
    source = "np.take(ints, [2, 0, 1], out=floats)"
    if np.lib.NumpyVersion(np.__version__) >= "2.5.0":
        assert_same(evaluate(source, tensors), evaluate(source, ARRAYS))
    else:
        test_a_cast_is_refused_with_numpys_error_and_writes_nothing(tensors, source)


@pytest.mark.parametrize(
    "source",
    [
        "np.exp(floats, out=ints)",
        "np.add(floats, 1, out=np.zeros(3, int))",
        "np.matmul(x, floats, out=ints[:2])",
        "np.modf(x[0], out=(floats, ints))",
        "np.add(ints, 1, out=ints, dtype='f4')",
        "np.std(x, 0, out=ints)",
        "np.argmax(x, 0, floats)",
        "np.einsum('ij->j', x, out=ints)",
        "np.clip(floats, 1, 2, out=ints)",
        "np.quantile(x, 0.3, 0, out=ints)",
        "np.fft.fft(floats, out=floats)",
        "np.dot(floats, big, out=big[1])",
        "np.concatenate([x[0, :1], x[1, :2]], out=ints)",
    ],
)
def test_a_cast_is_refused_with_numpys_error_and_writes_nothing(tensors, source):
    with pytest.raises((TypeError, ValueError)) as expected:
        evaluate(source, ARRAYS)
    with pytest.raises(expected.type) as caught:
        eval(source, {"np": np, **tensors})
    assert str(caught.value) == str(expected.value)
    for name, array in ARRAYS.items():
        assert_same(tensors[name], array)


def test_clip_broadcasts_into_its_output(device):
    out = device.replicate(np.zeros((2, 3)))
    np.clip(device.replicate(np.arange(3.0)), 0.5, 1.5, out=out)
    assert out.tolist() == [[0.5, 1, 1.5]] * 2
