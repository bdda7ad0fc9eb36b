"""What a tensor knows of itself: shapes, kind, components, and its value on the host."""

import pickle

import numpy as np
import pytest

import parallel_device as pdev
from helpers import arrays, assert_same, check, parts_of, run_python

READS = {
    "asarray": np.asarray,
    "float": float,
    "int": int,
    "complex": complex,
    "bool": bool,
    "item": lambda t: t.item(),
    "numpy": lambda t: t.numpy() if isinstance(t, pdev.Tensor) else t,
    "format": lambda t: f"{t:.3f}",
}
reads = pytest.mark.parametrize("read", READS.values(), ids=READS)


def test_a_ragged_tensor_is_ordinary(device):
    t = device.pack([[1, 2], [5]]) * 2
    assert (t.shape, t.shapes, t.ndim) == ((None,), ((2,), (1,)), 1)
    check(device, t, arrays([2, 4], [10]))


@pytest.mark.parametrize(
    ("shapes", "shape"),
    [([(2, 3), (2, 3)], (2, 3)), ([(2, 3), (0, 3)], (None, 3)), ([(2, 3), (2, 1)], (2, None))],
)
def test_shape_has_none_where_devices_differ(device, shapes, shape):
    assert device.pack(parts_of(shapes)).shape == shape


def test_shapes_that_depend_on_data(device):
    t = device.shard(np.array([1, -2, 3, 4, -5, -6]))
    assert t[t > 0].shape == (None,)
    assert t[t % 3 == 0].shape == (1,)
    check(device, t[t > 0] * 2, arrays([2, 6], [8]))


def test_with_mixed_ranks_only_shape_and_ndim_raise(device):
    parts = parts_of([(), (2, 3)])
    t = device.pack(parts)
    for name in ("shape", "ndim"):
        with pytest.raises((ValueError, pdev.Error)):
            getattr(t, name)
    check(device, t * 2, [p * 2 for p in parts])
    check(device, t.sum(), [p.sum() for p in parts])
    assert "(2, 3)" in repr(t)
    assert tuple(t.debug_info()["shapes"]) == ((), (2, 3))


def test_local_shape_is_accepted_wherever_a_shape_is(device):
    parts = parts_of([(2, 3), (1, 3)])
    t = device.pack(parts)
    shape = rows, columns = pdev.local_shape(t)
    assert (type(columns), columns) == (int, 3)
    check(device, rows, [2, 1])
    with device:
        check(device, pdev.ones(shape), [np.ones_like(p) for p in parts])
        check(device, pdev.full(rows, 7), arrays([7, 7], [7]))
        check(device, pdev.arange(rows), arrays([0, 1], [0]))
    check(device, t.ravel().reshape(shape), parts)
    check(device, t.reshape(columns, rows), [p.reshape(3, -1) for p in parts])
    check(device, np.broadcast_to(t[0], shape), [np.broadcast_to(p[0], p.shape) for p in parts])


@pytest.mark.parametrize(
    "use",
    [
        lambda t: pdev.zeros(t.shape),
        lambda t: t.reshape(t.shape),
        lambda t: pdev.arange(t.shape[0]),
    ],
    ids=["zeros", "reshape", "arange"],
)
def test_the_error_for_a_none_dimension_names_local_shape(device, use):
    with pytest.raises((TypeError, ValueError), match="local_shape"):
        use(device.shard(np.ones((3, 2))))


def test_a_dtype_that_depends_on_data_is_promoted(device):
    result = np.real_if_close(device.pack(arrays([1 + 0j], [2 + 3j])))
    check(device, result, arrays([1], [2 + 3j], dtype=complex))


@pytest.mark.parametrize("count", [1, 3])
def test_a_result_is_replicated_unless_an_input_is_per_device(devices, count):
    with devices(count) as device:
        one, many = pdev.ones(2), device.pack([np.ones(2)] * count)
        replicated = [one, one + one, one[:1], pdev.asarray([1]), np.sort(one), np.ones_like(one)]
        per_device = [many, many + one, many[:1], pdev.asarray(many), np.ones_like(many)]
        per_device += [one[device.device_ids * 0], device.shard(np.ones(count)), pdev.shift(many)]
    assert [t.replicated for t in replicated] == [True] * len(replicated)
    assert [t.replicated for t in per_device] == [False] * len(per_device)


def test_changing_kind(device):
    values = np.array([1.5, np.nan])
    one = device.replicate(values)
    many = pdev.per_device(one)
    check(device, many, [values, values])
    check(device, pdev.as_replicated(many), values)
    many += device.device_ids
    check(device, many, [values, values + 1])
    check(device, one, values)


@pytest.mark.parametrize("parts", [(1, 2), ([1, 2], [1, 3]), ([1], [1, 1]), ([1, 2], [[1, 2]])])
def test_as_replicated_checks_that_devices_agree(device, parts):
    with pytest.raises(pdev.DivergenceError):
        np.asarray(pdev.as_replicated(device.pack(arrays(*parts))))


@reads
@pytest.mark.parametrize("value", [2.71828, 0.0])
def test_reading_one_value(device, read, value):
    expected = read(np.array(value))
    plain = [pdev.asarray(value, device=name) for name in ("host", "cpu:1")]
    for t in (*plain, device.replicate(value), device.pack([value, value])):
        assert (type(read(t)), read(t)) == (type(expected), expected)


@reads
def test_reading_values_that_differ(device, read):
    with pytest.raises(pdev.DivergenceError, match=r"(?s)(?=.*unpack)(?=.*gather)(?=.*global_)"):
        read(device.pack([0.0, 2.0]))


def test_only_scalars_are_read_by_agreement(device):
    assert np.isnan(float(device.pack([np.nan, np.nan])))
    with pytest.raises(pdev.DivergenceError):
        np.asarray(device.pack([np.arange(3), np.arange(3)]))


def test_reading_follows_numpy(device):
    t = device.replicate(np.arange(3))
    assert_same(np.asarray(t, dtype="float32"), np.arange(3, dtype="float32"))
    assert [int(x) for x in t] == [0, 1, 2]
    assert len(t) == 3
    with pytest.raises(ValueError):
        bool(t)
    with pytest.raises(TypeError):
        float(t)


def test_repr_shows_kind_names_shapes_and_values(device):
    text = repr(device.pack([[11, 22], [33]]))
    for word in ("per-device", "cpu:0", "cpu:1", "(2,)", "(1,)", "11", "22", "33"):
        assert word in text
    text = repr(device.replicate([44, 55]))
    for word in ("replicated", "cpu:0", "cpu:1", "(2,)", "44", "55"):
        assert word in text
    assert len(repr(device.shard(np.arange(100_000)))) < 2000


def test_debug_info(device):
    info = device.shard(np.ones(3, "float32")).debug_info()
    assert set(info) >= {"device", "kind", "dtype", "shapes", "pids"}
    assert (info["kind"], np.dtype(info["dtype"])) == ("per-device", np.float32)
    assert (tuple(info["shapes"]), tuple(info["pids"])) == (((2,), (1,)), device.pids)
    assert device.replicate(1).debug_info()["kind"] == "replicated"
    assert str(pdev.ones(1, device="cpu:1").debug_info()["device"]) == "cpu:1"


@pytest.mark.parametrize("size", [4, 100_000])
@pytest.mark.parametrize("replicated", [False, True])
def test_components_are_tensors_of_their_own(device, replicated, size):
    values = np.arange(size)
    t = device.replicate(values) if replicated else device.pack([values, values])
    assert isinstance(t.components, tuple)
    first, second = t.components
    second += 5
    check(device, t, values if replicated else [values, values])
    t *= 2
    del t
    check("cpu:0", first, values)
    check("cpu:1", second, values + 5)


def test_a_pickle_names_the_function_that_released_versions_wrote():
    """It opens in an interpreter that has imported nothing."""
    pickled = pickle.dumps(pdev.arange(3.0), 0)
    assert pickled.startswith(b"cpdev_core.tensor\n_unpickled\n")
    shown = run_python("-c", f"import pickle; print((pickle.loads({pickled!r}) * 2).tolist())")
    assert shown.stdout == "[0.0, 2.0, 4.0]\n"
