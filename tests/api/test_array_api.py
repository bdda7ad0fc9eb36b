"""`pdev` as an Array API namespace. benchmarks/README.md says how to run the standard's suite."""

import inspect
import os

import numpy as np
import pytest

import parallel_device as pdev
from helpers import assert_same, check, distinct, parts_of, program, run_python

CALLS = {
    "x": """
        abs acos asin asinh atan atanh ceil conj cos cosh exp expm1 floor imag isfinite isinf isnan
        log log1p log2 log10 logical_not negative positive real reciprocal round sign signbit sin
        sinh sqrt square tan tanh trunc tril triu matrix_transpose flip permute_dims unstack all any
        count_nonzero diff max mean min prod std sum var argmax argmin nonzero unique_all
        unique_counts unique_inverse sort argsort linalg.det linalg.diagonal linalg.inv
        linalg.matrix_norm linalg.matrix_rank linalg.matrix_transpose linalg.pinv linalg.qr
        linalg.slogdet linalg.svd linalg.svdvals linalg.trace linalg.vector_norm linalg.eigh
        linalg.eigvalsh fft.fft fft.fftn fft.fftshift fft.hfft fft.ifft fft.ifftn fft.ifftshift
        fft.ihfft fft.irfft fft.irfftn fft.rfft fft.rfftn
    """,
    "x, x.T": """
        add atan2 copysign divide equal floor_divide greater greater_equal hypot less less_equal
        logaddexp logical_and logical_or logical_xor maximum minimum multiply nextafter not_equal
        pow remainder subtract matmul tensordot vecdot isin linalg.cross linalg.matmul
        linalg.solve linalg.tensordot linalg.vecdot
    """,
    "k, k[::-1]": """
        bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor meshgrid
        broadcast_arrays linalg.outer repeat take take_along_axis searchsorted
    """,
    "k": "bitwise_invert cumulative_prod cumulative_sum",
    "x + 1": "acosh",
    "x @ x.T": "linalg.cholesky",
    "x, 2": "expand_dims roll tile linalg.matrix_power",
    "x, 0, 1": "moveaxis",
    "x, 0.5, x[0] + 0.3": "clip",
    "x[None], 0": "squeeze",
    "x, (1, 3, 3)": "broadcast_to reshape",
    "[x, x.T]": "concat stack",
    "x > 0.5, x, 0": "where",
    "x, xp.float32": "astype",
}


def call(xp, name, arguments, x, k):
    result = eval(f"xp.{name}({arguments})", {"xp": xp, "x": x, "k": k})
    return result if isinstance(result, tuple) else (result,)


@pytest.mark.parametrize(
    ("name", "arguments"), [(name, key) for key, names in CALLS.items() for name in names.split()]
)
def test_each_function_acts_on_each_device_and_on_host_arrays(device, name, arguments):
    xs, ks = [abs(x) / 2 for x in parts_of([(3, 3)] * 2)], [np.array([0, 1, 2]), np.array([1] * 3)]
    expected = [call(np, name, arguments, x, k) for x, k in zip(xs, ks)]
    results = call(pdev, name, arguments, device.pack(xs), device.pack(ks))
    for result, parts in zip(results, zip(*expected), strict=True):
        check(device, result, list(parts))
    with device:
        results = call(pdev, name, arguments, xs[0], ks[0])
    for result, value in zip(results, expected[0], strict=True):
        check(device, result, value)


def test_numbers_and_lists_are_taken(device):
    check("host", pdev.multiply(2.0, np.ones(2, np.float32)), np.full(2, 2, np.float32))
    check("host", pdev.sqrt(4), np.float64(2))
    check("host", pdev.concat([[1], [2, 3]]), np.arange(1, 4))
    ids = device.device_ids
    check(device, pdev.mean([ids, ids + 1]), [0.5, 1.5])


@pytest.mark.parametrize("descending", [False, True])
def test_sorting_is_stable_in_both_directions(device, descending):
    rows = [[1, 3, 3, 2, 1], [0, 0]]
    order = [sorted(range(len(row)), key=row.__getitem__, reverse=descending) for row in rows]
    x = device.pack(rows)
    check(device, pdev.argsort(x, descending=descending), order)
    check(
        device, pdev.sort(x, descending=descending), [sorted(r, reverse=descending) for r in rows]
    )


def test_where_the_standard_and_numpy_differ(device):
    with device:
        x = pdev.asarray([3, 90, 3, -5, 41], dtype=pdev.float32)
        check(device, pdev.unique_values(x.astype(int)), np.array([-5, 3, 41, 90]))
        check(device, pdev.clip(x[:2], max=np.array([9.0, 9.0])), np.float32([3, 9]))
        check(device, pdev.linalg.eigvals(pdev.eye(2, dtype=x.dtype)), np.ones(2, np.complex64))
        check(device, pdev.linalg.eig(pdev.eye(2)).eigenvectors, np.eye(2, dtype=complex))
        check(device, pdev.fft.fftfreq(5, d=0.1), np.fft.fftfreq(5, 0.1))
        check(device, pdev.fft.rfftfreq(5, dtype=x.dtype), np.float32(np.fft.rfftfreq(5)))
    assert type(pdev.finfo(x).eps) is float
    assert pdev.finfo(pdev.complex64).max == np.finfo(np.float32).max
    assert pdev.iinfo(x.astype(pdev.int8)).min == -128
    assert pdev.result_type(x, pdev.int64) == pdev.float64
    assert not pdev.can_cast(x, pdev.int64)
    assert pdev.isdtype(x.dtype, "real floating")


def test_the_namespace_has_numpys_gradients(device):
    def loss(x):
        return pdev.global_sum(pdev.sum(pdev.tanh(pdev.matmul(x, pdev.matrix_transpose(x)))))

    pdev.check_gradients(loss, device.shard(distinct((3, 2))))


def test_a_tensor_names_its_namespace():
    x = pdev.zeros(1)
    assert x.__array_namespace__() is x.__array_namespace__(api_version="2023.12") is pdev
    assert pdev.__array_api_version__ == "2025.12"
    with pytest.raises(ValueError, match=r"2025\.12"):
        x.__array_namespace__(api_version="2019.01")


def test_inspection(device):
    info = pdev.__array_namespace_info__()
    assert str(info.default_device()) == "host"
    assert info.capabilities()["data-dependent shapes"]
    assert info.default_dtypes(device="cpu:1")["real floating"] == pdev.float64
    assert set(info.dtypes(kind="complex floating")) == {"complex64", "complex128"}
    with device:
        assert info.default_device() == device
        assert [str(info.devices()[0]), str(info.devices()[1])] == ["host", "cpu:0"]
        assert pdev.zeros(1).device in info.devices()
    with pytest.raises(ValueError, match="unknown device"):
        info.dtypes(device="tpu:0")


def test_names_can_be_listed_and_have_docs_and_signatures():
    assert {"sin", "float32", "linalg", "from_dlpack", "all_reduce"} <= set(dir(pdev))
    assert "svd" in dir(pdev.linalg)
    assert "keepdims" in inspect.signature(pdev.sum).parameters
    assert pdev.tanh.__doc__ == np.tanh.__doc__
    assert not hasattr(pdev, "on_tensors")
    assert not {"sum", "max", "bool", "abs"} & set(pdev.__all__)


def test_the_namespace_works_inside_run(device):
    x = device.shard(np.arange(4.0))
    assert_same(device.gather(device.run(pdev.exp, x)), np.exp(np.arange(4.0)))


# SciPy reads its switch as it is imported, so this needs an interpreter of its own.
LIBRARIES = program("""
    import sys

    assert "parallel_device._array_api" not in sys.modules

    import scipy.special
    import sklearn
    from sklearn.decomposition import PCA
    from sklearn.linear_model import Ridge

    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 5))
    y = X @ np.arange(5) + rng.normal(size=60)

    def results(X, y):
        pca, ridge = PCA(2, svd_solver="full").fit(X), Ridge(0.5, solver="svd").fit(X, y)
        fitted = pca.components_, pca.transform(X), ridge.coef_, ridge.predict(X)
        return *fitted, scipy.special.logsumexp(X, axis=1)

    expected = results(X, y)
    sklearn.set_config(array_api_dispatch=True)
    for where in ("cpu:1", pdev.ParallelDevice(2)):
        tensors = pdev.asarray(X, device=where), pdev.asarray(y, device=where)
        for got, wanted in zip(results(*tensors), expected, strict=True):
            assert got.device == tensors[0].device
            np.testing.assert_allclose(got.numpy(), wanted, atol=1e-10)
""")


def test_scikit_learn_and_scipy_compute_on_a_worker():
    run_python("-W", "error", "-c", LIBRARIES, env={**os.environ, "SCIPY_ARRAY_API": "1"})
