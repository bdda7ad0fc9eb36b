"""Collectives against serial NumPy. Each `serial_*` function takes every device's array."""

from functools import partial
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import parallel_device as pdev
from helpers import (
    arrays,
    axes,
    check,
    distinct,
    dtypes,
    forms,
    groups,
    parts_of,
    place,
    ragged,
    shapes,
)

ops = st.sampled_from(["sum", "prod", "min", "max", "mean", "any", "all"])


def serial_all_reduce(parts, op="sum"):
    return getattr(np, op)(np.stack(parts), axis=0)


def serial_all_gather(parts, axis=None):
    return np.stack(parts) if axis is None else np.concatenate(parts, axis)


def serial_reduce_scatter(parts, op="sum", axis=0):
    return np.array_split(serial_all_reduce(parts, op), len(parts), axis)


def serial_broadcast(parts, root=0):
    return parts[root]


def serial_all_to_all(parts, split_axis=0, concat_axis=0):
    sent = [np.array_split(part, len(parts), split_axis) for part in parts]
    return [np.concatenate(received, concat_axis) for received in zip(*sent)]


def serial_permute_devices(parts, pairs):
    received = {target: parts[source] for source, target in pairs}
    return [received.get(i, np.zeros_like(part)) for i, part in enumerate(parts)]


def serial_shift(parts, offset=1, wrap=True):
    count = len(parts)
    pairs = [(i, (i + offset) % count if wrap else i + offset) for i in range(count)]
    return serial_permute_devices(parts, pairs)


def bounds(parts, axis):
    return pairwise(np.cumsum([0] + [part.shape[axis] for part in parts]))


def serial_halo(parts, width=1, axis=0, mode="constant", fill=0):
    widths = [(0, 0)] * parts[0].ndim
    widths[axis] = (width, width)
    options = {"constant_values": fill} if mode == "constant" else {}
    padded = np.pad(np.concatenate(parts, axis), widths, mode, **options)
    return [padded.take(np.arange(a, b + 2 * width), axis) for a, b in bounds(parts, axis)]


def serial_prefix_reduce(parts, op="sum", exclusive=False):
    stacked = np.stack(parts)
    return [getattr(np, op)(stacked[: i + 1 - exclusive], axis=0) for i in range(len(parts))]


def serial_global_index(parts, axis=0):
    return [np.arange(start, stop) for start, stop in bounds(parts, axis)]


SERIAL = {
    pdev.all_reduce: serial_all_reduce,
    pdev.all_gather: serial_all_gather,
    pdev.reduce_scatter: serial_reduce_scatter,
    pdev.broadcast: serial_broadcast,
    pdev.all_to_all: serial_all_to_all,
    pdev.permute_devices: serial_permute_devices,
    pdev.shift: serial_shift,
    pdev.halo: serial_halo,
    pdev.prefix_reduce: serial_prefix_reduce,
    pdev.global_index: serial_global_index,
}


def check_collective(device, collective, parts, form="packed", **options):
    t = place(device, parts, form)
    check(device, collective(t, **options), SERIAL[collective](parts, **options))
    check(device, t, parts, exact=True)


def required_options(collective, count):
    return {"pairs": [(count - 1, 0)]} if collective is pdev.permute_devices else {}


every_collective = pytest.mark.parametrize("collective", SERIAL, ids=lambda f: f.__name__)


@settings(max_examples=200)
@given(groups, shapes(), dtypes, forms, ops)
def test_all_reduce(device, shape, dtype, form, op):
    check_collective(device, pdev.all_reduce, parts_of([shape] * len(device), dtype), form, op=op)


@given(groups, shapes(), dtypes, forms)
def test_all_gather_stacks(device, shape, dtype, form):
    check_collective(device, pdev.all_gather, parts_of([shape] * len(device), dtype), form)


@pytest.mark.parametrize("collective", [pdev.all_gather, pdev.global_index])
@given(groups, shapes(min_dims=1), dtypes, forms, st.data())
def test_along_a_ragged_axis(collective, device, shape, dtype, form, data):
    axis = data.draw(axes(shape))
    parts = parts_of(data.draw(ragged(len(device), shape, axis)), dtype)
    check_collective(device, collective, parts, form, axis=axis)


@given(groups, shapes(min_dims=1), dtypes, forms, ops, st.data())
def test_reduce_scatter(device, shape, dtype, form, op, data):
    parts = parts_of([shape] * len(device), dtype)
    check_collective(device, pdev.reduce_scatter, parts, form, op=op, axis=data.draw(axes(shape)))


@given(groups, dtypes, forms, st.data())
def test_broadcast(device, dtype, form, data):
    shape, root = data.draw(shapes(min_dims=1)), data.draw(st.integers(0, len(device) - 1))
    parts = parts_of(data.draw(ragged(len(device), shape)), dtype)
    check_collective(device, pdev.broadcast, parts, form, root=root)


@given(groups, shapes(min_dims=1), dtypes, forms, st.data())
def test_all_to_all(device, shape, dtype, form, data):
    split, concat = data.draw(axes(shape)), data.draw(axes(shape))
    parts = parts_of(data.draw(ragged(len(device), shape, concat)), dtype)
    check_collective(device, pdev.all_to_all, parts, form, split_axis=split, concat_axis=concat)


@given(groups, forms, st.data())
def test_all_to_all_with_sizes(device, form, data):
    lengths = st.lists(st.integers(0, 3), min_size=len(device), max_size=len(device))
    sizes = arrays(*(data.draw(lengths) for _ in device.pids))
    parts = parts_of([(row.sum(), 2) for row in sizes])
    sent = [np.split(part, row.cumsum()[:-1]) for part, row in zip(parts, sizes)]
    result = pdev.all_to_all(place(device, parts, form), sizes=device.pack(sizes))
    check(device, result, [np.concatenate(received) for received in zip(*sent)])


@given(groups, shapes(min_dims=1), dtypes, forms, st.data())
def test_permute_devices(device, shape, dtype, form, data):
    sources, targets = (data.draw(st.permutations(range(len(device)))) for _ in range(2))
    pairs = list(zip(sources, targets))[data.draw(st.integers(0, len(device))) :]
    parts = parts_of(data.draw(ragged(len(device), shape)), dtype)
    check_collective(device, pdev.permute_devices, parts, form, pairs=pairs)


@given(groups, shapes(min_dims=1), dtypes, forms, st.integers(-6, 6), st.booleans(), st.data())
def test_shift(device, shape, dtype, form, offset, wrap, data):
    parts = parts_of(data.draw(ragged(len(device), shape)), dtype)
    check_collective(device, pdev.shift, parts, form, offset=offset, wrap=wrap)


@pytest.mark.parametrize("mode", ["constant", "wrap", "edge"])
@given(groups, shapes(min_dims=1), dtypes, forms, st.integers(0, 7), st.data())
def test_halo(mode, device, shape, dtype, form, width, data):
    axis = data.draw(axes(shape))
    parts = parts_of(data.draw(ragged(len(device), shape, axis)), dtype)
    assume(mode == "constant" or any(part.shape[axis] for part in parts))
    options = {"fill": data.draw(st.sampled_from([0, 7]))} if mode == "constant" else {}
    check_collective(device, pdev.halo, parts, form, width=width, axis=axis, mode=mode, **options)


@given(groups, shapes(), dtypes, forms, ops, st.booleans())
def test_prefix_reduce(device, shape, dtype, form, op, exclusive):
    exclusive &= op in ("sum", "prod", "any", "all")  # NumPy has no identity for the others
    parts = parts_of([shape] * len(device), dtype)
    check_collective(device, pdev.prefix_reduce, parts, form, op=op, exclusive=exclusive)


@pytest.mark.parametrize(
    ("op", "dtype", "expected"),
    [("min", "float32", [np.inf, 5, 3]), ("max", "int8", [-128, 5, 5])],
)
def test_the_identity_of_an_extreme(devices, op, dtype, expected):
    device = devices(3)
    result = pdev.prefix_reduce(device.pack([5, 3, 4], dtype=dtype), op, exclusive=True)
    check(device, result, arrays(*expected, dtype=dtype))


@every_collective
@pytest.mark.parametrize("form", ["packed", "computed", "reversed"])
@pytest.mark.parametrize(("count", "rows"), [(2, 1), (3, 833), (2, 4_201), (5, 4_201), (3, 90_001)])
def test_small_and_large_messages(devices, collective, form, count, rows):
    parts = parts_of([(rows, 3)] * count)  # 24 B, 20 kB, 100 kB and 2 MB on each device
    check_collective(devices(count), collective, parts, form, **required_options(collective, count))


def test_a_large_bucket_that_only_some_devices_hold_in_shared_memory(devices):
    device = devices(3)
    parts = parts_of([(200_003,)] * 3), parts_of([(150_001,)] * 3, "complex128")
    mixed = []
    for rank, packed in enumerate(map(device.pack, parts)):
        components = list(packed.components)
        components[rank] = components[rank] * 1  # an op's result is private to its worker
        mixed.append(device.pack(components))
    for total, values in zip(pdev.all_reduce(mixed), parts):
        check(device, total, values[0] + values[1] + values[2], exact=True)


@pytest.mark.parametrize("size", [5_003, 300_007])
@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        ("sum", "int8"),
        ("sum", "bool"),
        ("sum", "float32"),
        ("prod", "complex128"),
        ("mean", "float16"),
        ("mean", "int64"),
        ("min", "uint16"),
        ("any", "bool"),
        ("all", "int8"),
    ],
)
def test_large_reductions_follow_numpys_dtypes(devices, op, dtype, size):
    check_collective(devices(3), pdev.all_reduce, parts_of([(size,)] * 3, dtype), op=op)


@pytest.mark.parametrize(
    ("collective", "options"),
    [
        (pdev.all_gather, {"axis": 0}),
        (pdev.broadcast, {"root": 1}),
        (pdev.all_to_all, {}),
        (pdev.shift, {}),
        (pdev.halo, {"width": 5_000, "mode": "wrap"}),
    ],
)
def test_large_small_and_empty_shards_in_one_call(devices, collective, options):
    parts = parts_of([(2,), (200_000,), (0,), (3_000,)])
    check_collective(devices(4), collective, parts, "computed", **options)


def test_sixteen_devices(devices):
    device = devices(16)
    for collective in SERIAL:
        for size in (5, 20_001):
            parts = parts_of([(size,)] * 16)
            check_collective(device, collective, parts, **required_options(collective, 16))
    check(device, pdev.global_var(device.shard(np.arange(10))), np.arange(10).var())


@pytest.mark.parametrize("count", [2, 3])
def test_many_collectives_in_flight_keep_their_own_results(devices, count):
    device, rng = devices(count), np.random.default_rng(0)
    inputs = [parts_of([(size,)] * count, "int64") for size in (1, 2_500, 13_000, 70_000)]
    tensors = [device.pack(parts) for parts in inputs]
    collectives = [pdev.all_reduce, pdev.shift, pdev.broadcast, pdev.reduce_scatter]
    kept = []
    for step in range(300):
        which, collective = rng.integers(len(inputs)), rng.choice(collectives)
        result = collective(tensors[which])
        tensors[which] += 1  # a peer may still be reading this buffer
        if step % 5 == 0:  # the rest are dropped, and their buffers reused
            kept.append((result, SERIAL[collective](inputs[which])))
        inputs[which] = [part + 1 for part in inputs[which]]
    for result, expected in kept:
        check(device, result, expected)


def test_a_bucket_of_mixed_sizes_and_dtypes(devices):
    device = devices(3)
    specs = [((3,), "int8"), ((), "float64"), ((0, 2), "float32"), ((70_001,), "float32")]
    specs += [((5,), "bool"), ((3,), "float16"), ((2, 2), "complex128"), ((3_000,), "int64")]
    leaves = [parts_of([shape] * 3, dtype) for shape, dtype in specs]
    results = pdev.all_reduce([device.pack(parts) for parts in leaves])
    for result, parts in zip(results, leaves, strict=True):
        check(device, result, serial_all_reduce(parts))


@pytest.mark.parametrize(
    ("values", "dtype", "op", "expected"),
    [
        ([-1.5, 3.5], None, "sum", 2.0),
        ([7, 9], None, "prod", 63),
        ([120, 100], "int8", "sum", 220),
        ([True, True, False], None, "sum", 2),
        ([2**53, 1], "int64", "sum", 2**53 + 1),
        ([60000] * 4, "float16", "mean", np.float16(60000)),
        ([2048, 1, 1], "float16", "sum", np.float16(2050)),
    ],
)
@pytest.mark.parametrize("shape", [(), (100_000,)])
def test_known_values(devices, values, dtype, op, expected, shape):
    device = devices(len(values))
    t = device.pack([np.full(shape, value, dtype) for value in values])
    check(device, pdev.all_reduce(t, op), np.full(shape, expected), exact=True)


@pytest.mark.parametrize("op", ["max", "min", "sum"])
@pytest.mark.parametrize("size", [3, 50_000])
def test_a_nan_on_any_device_reaches_all(devices, op, size):
    parts = parts_of([(size,)] * 3)
    for i, part in enumerate(parts):
        part[-i] = np.nan
    check_collective(devices(3), pdev.all_reduce, parts, op=op)


@pytest.mark.parametrize("size", [50, 5_000, 300_000])
def test_a_rerun_gives_the_same_bits(devices, size):
    parts = [part * 10**i for i, part in enumerate(parts_of([(size,)] * 5, "float32"))]
    first = np.asarray(pdev.all_reduce(devices(5).pack(parts)))
    for device in (devices(5), devices([f"cpu:{i}" for i in (3, 1, 4, 0, 2)])):
        check(device, pdev.all_reduce(device.pack(parts)), first, exact=True)


@every_collective
@pytest.mark.parametrize("name", ["host", "cpu:1"])
def test_a_plain_device_is_a_group_of_one(collective, name):
    value, options = distinct((3, 2), "int8"), required_options(collective, 1)
    expected = SERIAL[collective]([value], **options)
    t = pdev.asarray(value, device=name)
    result = collective(t, **options)
    t += 1
    check(name, result, expected[0] if isinstance(expected, list) else expected)


@pytest.mark.parametrize(
    "collective", [pdev.all_reduce, pdev.all_gather, pdev.broadcast, pdev.shift, pdev.prefix_reduce]
)
@pytest.mark.parametrize("form", ["packed", "computed", "column"])
def test_zero_dimensions(devices, collective, form):
    check_collective(devices(3), collective, parts_of([()] * 3), form)


@pytest.mark.parametrize(
    "collective",
    [partial(pdev.all_gather, axis=0), pdev.reduce_scatter, pdev.all_to_all, pdev.halo],
)
def test_zero_dimensions_have_no_axis(device, collective):
    with pytest.raises((ValueError, IndexError)):
        collective(device.pack([1.0, 2.0]))


def test_shapes_that_are_known_only_on_the_devices(device):
    t = device.shard(np.array([1, -2, 3, 4, -5, -6]))
    check(device, pdev.all_gather(t[t > 0], axis=0), np.array([1, 3, 4]))
    check(device, pdev.global_index(t[t > 0]), arrays([0, 1], [2]))
    check(device, pdev.all_reduce(t[t % 3 == 0]), np.array([-3]))
    with pytest.raises(pdev.CollectiveError):
        np.asarray(pdev.all_reduce(t[t > 0]))
    check(device, pdev.all_reduce(t), np.array([5, -7, -3]))


@pytest.mark.parametrize("op", ["sum", "prod", "mean"])
@pytest.mark.parametrize("collective", [pdev.all_reduce, pdev.reduce_scatter])
def test_reducing_a_replicated_tensor_computes_what_it_says_and_warns(devices, collective, op):
    device, value = devices(3), distinct((4,))
    with pytest.warns(UserWarning):
        result = collective(device.replicate(value), op)
    check(device, result, SERIAL[collective]([value] * 3, op))


def test_other_collectives_of_a_replicated_tensor_do_not_warn(device):
    value = distinct((4,))
    t = device.replicate(value)
    check(device, pdev.all_reduce(t, "max"), value)
    check(device, pdev.broadcast(t, root=1), value)
    check(device, pdev.all_gather(t), np.stack([value, value]))
    check(device, pdev.all_reduce(pdev.per_device(t)), 2 * value)


def test_barrier(device):
    t = device.pack([1, 2])
    assert pdev.barrier() is None
    with device:
        assert pdev.barrier() is None
    check(device, pdev.all_reduce(t), 3)


@pytest.mark.parametrize(
    ("collective", "options", "error"),
    [
        (pdev.all_reduce, {"op": "median"}, ValueError),
        (pdev.reduce_scatter, {"op": "median"}, ValueError),
        (pdev.prefix_reduce, {"op": "median"}, ValueError),
        (pdev.broadcast, {"root": 2}, ValueError),
        (pdev.broadcast, {"root": -3}, ValueError),
        (pdev.halo, {"mode": "spiral"}, ValueError),
        (pdev.halo, {"width": -1}, ValueError),
        (pdev.all_gather, {"axis": 7}, np.exceptions.AxisError),
        (pdev.reduce_scatter, {"axis": -3}, np.exceptions.AxisError),
        (pdev.all_to_all, {"split_axis": 7}, np.exceptions.AxisError),
        (pdev.all_to_all, {"concat_axis": 7}, np.exceptions.AxisError),
        (pdev.halo, {"axis": 7}, np.exceptions.AxisError),
        (pdev.global_index, {"axis": 7}, np.exceptions.AxisError),
    ],
)
def test_a_wrong_option_raises_at_the_call_with_its_value(device, collective, options, error):
    parts = parts_of([(2, 2)] * 2)
    t = device.pack(parts)
    with pytest.raises(error, match=str(*options.values())):
        collective(t, **options)
    check(device, pdev.all_reduce(t), sum(parts))


@pytest.mark.parametrize("pairs", [[(0, 2)], [(5, 0)], [(0, 1), (1, 1)]], ids=str)
def test_wrong_pairs(device, pairs):
    with pytest.raises(ValueError):
        pdev.permute_devices(device.pack([1, 2]), pairs)


@pytest.mark.parametrize("sizes", [([1, 1], [2, 1]), ([1, 1], [3, -1]), ([2], [2])], ids=str)
def test_wrong_sizes(device, sizes):
    t = device.shard(np.arange(4))
    with pytest.raises((ValueError, pdev.CollectiveError)):
        device.unpack(pdev.all_to_all(t, sizes=device.pack(arrays(*sizes))))
    check(device, pdev.all_reduce(t), np.array([2, 4]))


@pytest.mark.parametrize(
    "collective", [pdev.all_reduce, pdev.reduce_scatter, pdev.prefix_reduce, pdev.all_gather]
)
@pytest.mark.parametrize("different", [[(3,), (1,)], [(2, 3), (3, 2)]], ids=str)
def test_shapes_that_differ_are_listed_at_the_call(device, collective, different):
    parts = parts_of(different)
    t = device.pack(parts)
    with pytest.raises(pdev.CollectiveError) as caught:
        collective(t)
    assert all(str(shape) in str(caught.value) for shape in different)
    check(device, pdev.all_reduce(t.sum()), sum(part.sum() for part in parts))


@pytest.mark.parametrize("dtype", ["f4", "c16", "i8", "?", "m8[s]"])
def test_many_devices_reduce_a_small_bucket_in_the_order_of_their_ranks(devices, dtype):
    device, rng = devices(5), np.random.default_rng(0)
    for op, ufunc in (("sum", np.add), ("max", np.maximum)):
        stacks = [
            (rng.normal(size=(5, *shape)) * 10.0 ** rng.integers(8, size=(5, *shape))).astype(dtype)
            for shape in [(), (1, 1), (2,), (0, 3), (3, 5), (7, 1)]
        ]
        stacks.append(np.full((5, 2), -0.0).astype(dtype))
        totals = pdev.all_reduce([device.pack(list(stack)) for stack in stacks], op)
        for total, stack in zip(totals, stacks):
            expected = ufunc.accumulate(stack)[-1]
            assert (total.shape, total.dtype) == (expected.shape, expected.dtype)
            assert np.asarray(total).tobytes() == expected.tobytes()


@pytest.mark.parametrize("collective", [pdev.halo, pdev.global_index])
def test_a_replicated_tensor_that_is_taken_for_shards_warns(device, collective):
    ones = device.replicate(np.ones(4))
    with pytest.warns(UserWarning, match="replicated tensor for 2 equal shards"):
        warned = collective(ones)
    check(device, collective(pdev.per_device(ones)), device.unpack(warned))
