"""The comparison with serial NumPy, and the inputs that tests share.

Throughout, a list stands for a per-device value, with one item for each device. Anything else
stands for one value.
"""

import math
import subprocess
import sys
import textwrap
import time
import zlib
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import parallel_device as pdev

ROOT = Path(__file__).resolve().parent.parent
DTYPES = ["float64", "float32", "float16", "int64", "int8", "uint16", "bool", "complex128"]
TOLERANCES = {16: 1e-2, 32: 1e-5, 64: 1e-12}
traces_everything = False  # --slow sets it


def is_in_sample(name, one_in):
    return traces_everything or zlib.crc32(name.encode()) % one_in == 0


def assert_same(actual, expected, *, exact=False):
    """Assert that two arrays have one shape and dtype, and the same values up to rounding."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if exact or expected.dtype.kind not in "fc":
        np.testing.assert_array_equal(actual, expected)
    elif not np.array_equal(actual, expected):
        tolerance = TOLERANCES[np.finfo(expected.dtype).bits]
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def check(device, tensor, expected, *, exact=False):
    """Assert where `tensor` lies, its kind, what it says of itself, and what it holds.

    `device` is a parallel device, or the name of a plain one.
    """
    assert isinstance(tensor, pdev.Tensor)
    claimed = (tensor.shapes, tensor.dtype)  # before any fetch could correct them
    if isinstance(device, str):
        assert str(tensor.device) == device
        parts = [np.asarray(tensor)]
    else:
        assert tensor.device == device
        assert tensor.replicated == (not isinstance(expected, list))
        parts = device.unpack(tensor)
        assert len(parts) == len(device)
        if tensor.replicated:  # reading one value need not visit every device
            copies = device.unpack(pdev.per_device(tensor))
            types = [name.partition(":")[0] for name in device._group.leaves]
            assert len({x.tobytes() for x in parts + copies[:1]}) == 1
            # The same bits within a type of device, and the same up to rounding across types.
            assert len(set(zip(types, [x.tobytes() for x in copies]))) == len(set(types))
            for copy in copies:
                assert_same(copy, parts[0])
    assert claimed == (tuple(part.shape for part in parts), parts[0].dtype)
    wanted = expected if isinstance(expected, list) else [expected] * len(parts)
    for part, value in zip(parts, wanted, strict=True):
        assert isinstance(part, np.ndarray)
        assert_same(part, value, exact=exact)


def check_op(device, fn, *operands, may_fail=False):
    """Assert that `fn` of tensors gives, on each device, what `fn` of that device's arrays gives.

    Lists are packed, and other operands are passed as they are. With `may_fail`, an exception
    from NumPy is an answer too, and the library must raise the same type. A traced call
    is checked as well.
    """
    expected, errors = [], []
    for i in range(len(device)):
        try:
            expected.append(fn(*(x[i] if isinstance(x, list) else x for x in operands)))
        except Exception as error:
            if not may_fail:
                raise
            errors.append(type(error))
    for call in fn, pdev.function(fn):
        tensors = [device.pack(x) if isinstance(x, list) else x for x in operands]
        if errors:
            with pytest.raises(tuple(errors)):
                device.unpack(call(*tensors))
        elif isinstance(expected[0], tuple | list):
            for result, values in zip(call(*tensors), zip(*expected), strict=True):
                check(device, result, list(values))
        else:
            check(device, call(*tensors), expected)


def distinct(shape, dtype="float64", seed=0):
    """An array in no order, whose values differ as far as its dtype allows, and by seed."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        values = rng.random(shape) < 0.5
    elif dtype.kind in "fc":
        real, imaginary = rng.uniform(0.25, 1.5, (2, *shape)) * rng.choice([-1, 1], (2, *shape))
        values = real + 1j * imaginary if dtype.kind == "c" else real
    else:
        size = math.prod(shape)
        values = rng.permutation(size + 200)[:size].reshape(shape) - 100 * (dtype.kind == "i")
    return np.asarray(values).astype(dtype)


def parts_of(shapes, dtype="float64", seed=0):
    """One array of distinct values for each shape."""
    return [distinct(shape, dtype, 100 * seed + i) for i, shape in enumerate(shapes)]


def arrays(*values, dtype=None):
    """A per-device value from literals."""
    return [np.array(value, dtype) for value in values]


def place(device, parts, form):
    """A tensor that holds `parts`, come by in one of the ways that decide its buffer or strides."""
    if form == "computed":
        tensor = device.pack(parts)
        return np.maximum(tensor, tensor)
    if form == "column":
        return device.pack([np.stack([np.zeros_like(p), p], axis=-1) for p in parts])[..., 1]
    if form == "reversed" and parts[0].ndim:
        return device.pack([p[::-1].copy() for p in parts])[::-1]
    if form == "transposed":
        return device.pack([p.T.copy() for p in parts]).T
    return device.pack(parts)


groups = st.integers(1, 5).map(lambda count: pdev.ParallelDevice(count))
dtypes = st.sampled_from(DTYPES)
forms = st.sampled_from(["packed", "computed", "column", "reversed", "transposed"])


def shapes(min_dims=0, min_side=0):
    """Small shapes. Empty ones show little, so they are the minority."""
    return st.sampled_from([1, 2, 1, min_side]).flatmap(
        lambda side: npst.array_shapes(min_dims=min_dims, max_dims=3, min_side=side, max_side=5)
    )


def axes(shape):
    return st.integers(-len(shape), len(shape) - 1)


@st.composite
def ragged(draw, count, shape, axis=0):
    """`count` shapes that are `shape` but for their lengths along `axis`, which may be 0."""
    axis %= len(shape)
    lengths = draw(st.lists(st.integers(0, 4), min_size=count, max_size=count))
    return [(*shape[:axis], length, *shape[axis + 1 :]) for length in lengths]


def run_python(*arguments, **options):
    """Run a new interpreter to its end, and return the finished process if it succeeded."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, **options)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr
    return done


def program(body):
    """The source of a program that has the usual imports."""
    return "import numpy as np\nimport parallel_device as pdev\n" + textwrap.dedent(body)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_ended(pids):
    deadline = time.monotonic() + 20
    while running := [pid for pid in pids if is_running(pid)]:
        assert time.monotonic() < deadline, f"still running: {running}"
        time.sleep(0.01)
