"""pack, unpack, shard, gather and replicate, and who owns an array afterwards."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import parallel_device as pdev
from helpers import (
    arrays,
    assert_same,
    axes,
    check,
    distinct,
    dtypes,
    forms,
    groups,
    parts_of,
    place,
    shapes,
)

SIZES = [3, 2_500, 13_000, 400_000]
layouts = st.sampled_from(
    [
        lambda a: a,
        lambda a: a.copy(order="F"),
        lambda a: a[..., ::-1] if a.ndim else a,
        lambda a: np.stack([a, a], axis=-1)[..., 1],
        lambda a: np.broadcast_to(a, (2, *a.shape)),
    ]
)


@given(groups, dtypes, layouts, st.data())
def test_pack_takes_any_shapes_and_strides(device, dtype, layout, data):
    parts = [layout(p) for p in parts_of([data.draw(shapes()) for _ in device.pids], dtype)]
    check(device, device.pack(parts), parts, exact=True)


@given(groups, shapes(min_dims=1), dtypes, layouts, st.data())
def test_shard_splits_as_numpy_does(device, shape, dtype, layout, data):
    whole = layout(distinct(shape, dtype))
    axis = data.draw(axes(whole.shape))
    t = device.shard(whole, axis=axis)
    check(device, t, np.array_split(whole, len(device), axis), exact=True)
    assert_same(device.gather(t, axis=axis), whole, exact=True)


@given(groups, shapes(min_dims=1), dtypes, forms)
def test_gather_reads_any_strides(device, shape, dtype, form):
    parts = parts_of([shape] * len(device), dtype)
    assert_same(device.gather(place(device, parts, form)), np.concatenate(parts), exact=True)


@given(groups, shapes(), dtypes, layouts)
def test_replicate_holds_one_value(device, shape, dtype, layout):
    value = layout(distinct(shape, dtype))
    t = device.replicate(value)
    check(device, t, value, exact=True)
    assert_same(device.gather(t), value, exact=True)


@pytest.mark.parametrize("repeats", [1, 20_000])
@pytest.mark.parametrize(
    "values",
    [
        np.array(["", "naïve", "日本語"]),
        np.array([b"a", b"", b"\x00b"]),
        np.array(["2001-02-03", "NaT", "1969-12-31"], "datetime64[ms]"),
        np.array([3, -4, 5], "timedelta64[h]"),
        np.array([np.nan, -np.inf, 5e-324]),
        np.array([2**64 - 1, 0, 2**63], "uint64"),
        np.array([1, 2, 3], "complex64") * 1j,
    ],
    ids=lambda values: str(values.dtype),
)
def test_every_sort_of_element_survives(device, values, repeats):
    values = np.tile(values, repeats)
    t = device.shard(values)
    check(device, t, np.array_split(values, 2), exact=True)
    check(device, pdev.all_gather(t, axis=0), values, exact=True)
    check(device, device.replicate(values), values, exact=True)


def test_the_other_byte_order_keeps_its_values(device):
    assert device.gather(device.shard(np.arange(5, dtype=">i4")) + 1).tolist() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([1, 2.5], None, "float64"),
        ([True, 3], None, "int64"),
        ([np.int8(-1), np.uint8(200)], None, "int16"),
        ([np.ones(2, "float32"), np.arange(3)], None, "float64"),
        ([[1, 2], [5]], None, "int64"),
        (["a", "long"], None, "U4"),
        ([1, 2], "float32", "float32"),
    ],
)
def test_pack_gives_all_devices_one_dtype(device, values, dtype, expected):
    check(device, device.pack(values, dtype=dtype), arrays(*values, dtype=expected))


def test_shard_shows_the_leaf_that_has_no_axis(device):
    with pytest.raises(np.exceptions.AxisError, match="cannot split 'train'"):
        device.shard({"x": np.ones(4), "name": "train"})


def test_tensors_can_be_packed_sharded_and_replicated(device):
    values = np.arange(5)
    t = pdev.asarray(values, device="cpu:1")
    check(device, device.pack([t, pdev.arange(2)]), [values, values[:2]])
    check(device, device.shard(t), np.array_split(values, 2))
    check(device, device.shard(device.replicate(t)), np.array_split(values, 2))
    check(device, device.pack(device.shard(values).components[::-1]), [values[3:], values[:3]])


@pytest.mark.parametrize("count", [0, 1, 3])
def test_pack_needs_one_value_for_each_device(device, count):
    with pytest.raises(ValueError, match=rf"(?s)(?=.*\b{count}\b)(?=.*\b2\b)"):
        device.pack([np.ones(7)] * count)


@pytest.mark.parametrize("axis", [2, -3])
def test_a_wrong_axis(device, axis):
    with pytest.raises(np.exceptions.AxisError):
        device.shard(np.ones((4, 4)), axis=axis)
    with pytest.raises(np.exceptions.AxisError):
        device.gather(device.shard(np.ones((4, 4))), axis=axis)


def test_gather_needs_shapes_that_join(device):
    with pytest.raises(ValueError):
        device.gather(device.pack(parts_of([(2, 3), (2, 4)])))


def test_data_frames_are_arrays(device):
    frame = pd.DataFrame({"a": [1, 2, 3], "b": [0.5, 1.5, 2.5]})
    check(device, device.shard(frame), np.array_split(frame.to_numpy(), 2))
    check(device, device.replicate(frame), frame.to_numpy())
    check(device, device.pack([frame["a"], frame["a"][:1]]), arrays([1, 2, 3], [1]))


@pytest.mark.parametrize("axis", [0, 1])
def test_memory_maps_are_arrays_read_at_the_call(device, tmp_path, axis):
    values = distinct((301, 101))
    np.save(tmp_path / "values.npy", values)
    mapped = np.load(tmp_path / "values.npy", mmap_mode="r+")
    t = device.shard(mapped[3:], axis=axis)
    mapped[:] = 0
    check(device, t, np.array_split(values[3:], 2, axis), exact=True)


def test_masked_and_object_arrays_are_refused(device):
    masked, objects = np.ma.array([1, 2], mask=[True, False]), np.array([{}, None])
    t = device.pack([1, 2])
    for call in (
        lambda: device.shard(masked),
        lambda: device.replicate(masked),
        lambda: device.pack([masked, masked]),
        lambda: t + masked,
        lambda: device.shard(objects),
        lambda: t + objects,
    ):
        with pytest.raises(TypeError):
            call()
    check(device, t, [1, 2])


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    "send",
    [
        lambda device, a: device.replicate(a),
        lambda device, a: device.shard(a),
        lambda device, a: device.pack([a[:1], a[1:]]),
        lambda device, a: device.replicate(0.0) + a,
        lambda device, a: pdev.asarray(a, device=device),
        lambda device, a: pdev.asarray(a).to_device(device),
    ],
    ids=["replicate", "shard", "pack", "operand", "asarray", "to_device"],
)
def test_a_host_array_is_read_at_the_call(device, send, size):
    values = np.arange(float(size))
    first = send(device, values)
    values += 1
    second = send(device, values)
    values[:] = -1
    assert_same(device.gather(first), np.arange(float(size)))
    assert_same(device.gather(second), np.arange(float(size)) + 1)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    "read",
    [
        lambda device, t: np.asarray(t),
        lambda device, t: t.numpy(),
        lambda device, t: device.gather(t),
        lambda device, t: device.unpack(t)[1],
    ],
    ids=["asarray", "numpy", "gather", "unpack"],
)
def test_an_array_that_was_read_is_the_callers_own(device, read, size):
    values = np.arange(float(size))
    t = device.replicate(values)
    changed, kept = read(device, t), read(device, t)
    changed[:] = -1
    check(device, t, values)
    t += 1
    check(device, t, values + 1)
    del t
    check(device, device.replicate(-values), -values)  # may reuse the buffer
    assert_same(kept, values)


def test_the_parts_of_a_replicated_tensor_are_separate_arrays(device):
    assert not np.shares_memory(*device.unpack(device.replicate(np.arange(3))))


def test_a_host_tensor_shares_nothing_with_arrays():
    values = np.arange(3)
    t = pdev.asarray(values)
    values[0] = np.asarray(t)[1] = t.numpy()[2] = -1
    kept = np.asarray(t)
    t += 1
    check("host", t, np.array([1, 2, 3]))
    assert_same(kept, [0, 1, 2])
