"""Strings, bytes and datetimes wherever data only moves, and other libraries' arrays."""

import datetime
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

import parallel_device as pdev
from helpers import assert_same, check, program, run_python

WORDS = ["", "naïve", "日本語 🙂", "a\0b", " ", "x", "line\nbreak", "last"]
LONG = [*WORDS[:5], "long " * 5000, *WORDS[6:]]
ELEMENTS = {
    "str": np.array(WORDS),
    "long str": np.array(LONG),
    "StringDType": np.array(LONG, "T"),
    "StringDType with None": np.array([None, *WORDS[1:]], np.dtypes.StringDType(na_object=None)),
    "bytes": np.array([word.encode() for word in WORDS]),
    "long bytes": np.array([word.encode() for word in LONG]),
    "datetime": np.array(
        ["NaT", *[f"19{i}9-01-02T03:04:05.000000006" for i in range(7)]], "M8[ns]"
    ),
    "timedelta": np.array(["NaT", *range(-3, 4)], "m8[h]"),
}
each_sort = pytest.mark.parametrize("elements", ELEMENTS.values(), ids=ELEMENTS)
each_shape = pytest.mark.parametrize("shape", [(8,), (1, 8), (8, 1), (4, 2)], ids=str)


def holds(device, tensor, parts):
    claimed = tensor.dtype, tensor.shapes
    got = device.unpack(tensor)
    assert claimed == (parts[0].dtype, tuple(part.shape for part in parts))
    assert [(x.dtype, x.tolist()) for x in got] == [(x.dtype, x.tolist()) for x in parts]


@each_sort
@each_shape
def test_transfers_and_indexing(devices, elements, shape):
    device, array = devices(3), elements.reshape(shape)
    parts, x = np.array_split(array, 3), device.shard(array)
    holds(device, x, parts)
    assert device.gather(x).tolist() == array.tolist()
    holds(device, device.run(lambda part: part[::-1], x), [part[::-1] for part in parts])
    one = pdev.asarray(array, device="cpu:4").to_device(device)
    holds(device, one, [array] * 3)
    holds(device, one.ravel()[device.device_ids], [elements[i, ...] for i in range(3)])
    holds(device, one.ravel()[[5, 0, 5]], [elements[[5, 0, 5]]] * 3)
    mask = np.arange(8).reshape(shape) % 3 == 2
    one[mask] = elements[5]
    holds(device, one, [np.where(mask, elements[5:6], array)] * 3)


@each_sort
@each_shape
def test_collectives_that_move_data(devices, elements, shape):
    device, array = devices(3), elements.reshape(shape)
    parts, x = np.array_split(array, 3), device.shard(array)
    holds(device, pdev.all_gather(x, 0), [array] * 3)
    holds(device, pdev.broadcast(x, 0), [parts[0]] * 3)
    holds(device, pdev.shift(x), [parts[2], *parts[:2]])
    holds(
        device, pdev.permute_devices(x, [(0, 1), (1, 0)]), [*parts[1::-1], np.zeros_like(parts[2])]
    )
    dealt = zip(*[np.array_split(part, 3) for part in parts])
    holds(device, pdev.all_to_all(x), [np.concatenate(pieces) for pieces in dealt])
    ends = np.cumsum([0, *map(len, parts)])
    rows = [np.arange(start - 1, stop + 1) for start, stop in pairwise(ends)]
    holds(device, pdev.halo(x, mode="wrap"), [array.take(r, 0, mode="wrap") for r in rows])
    holds(device, pdev.as_replicated(pdev.per_device(device.replicate(array))), [array] * 3)


@each_sort
def test_single_elements_move_too(device, elements):
    x = device.shard(elements)[1]
    holds(device, pdev.all_gather(x), [elements[[1, 5]]] * 2)
    holds(device, pdev.broadcast(x, 1), [elements[5, ...]] * 2)
    holds(device, pdev.shift(x), [elements[5, ...], elements[1, ...]])
    assert device.gather(x).tolist() == elements[[1, 5]].tolist()


@each_sort
def test_messages_inside_run(device, elements):
    def swap(x):
        pdev.send(x, 1 - pdev.device_id())
        return pdev.recv(1 - pdev.device_id()), pdev.all_gather(x, 0)

    swapped, whole = device.run(swap, device.shard(elements))
    holds(device, swapped, [elements[4:], elements[:4]])
    holds(device, whole, [elements] * 2)


def test_strings_of_different_widths_share_the_widest(device):
    x = device.pack([["a"], ["longer", ""]])
    holds(device, pdev.all_gather(x, 0), [np.array(["a", "longer", ""])] * 2)
    holds(
        device,
        pdev.halo(x, fill="?"),
        [np.array(["?", "a", "longer"]), np.array(["a", "longer", "", "?"])],
    )


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pd.Series(["a", "bcd", ""]), np.array(["a", "bcd", ""])),
        (pd.Series(["a", "b", "a"], dtype="category"), np.array(["a", "b", "a"])),
        (pd.Series([1, None, 3], dtype="Float64"), np.array([1, np.nan, 3])),
        (pd.Series(np.arange(3).astype("M8[s]")), np.arange(3).astype("M8[s]")),
        (pd.DataFrame({"a": [0.5, 2], "b": [True, False]}), np.array([[0.5, 1], [2, 0]])),
        (pd.DataFrame({"a": [1, 2], "b": [3, 4]}).convert_dtypes(), np.array([[1, 3], [2, 4]])),
        (pd.Series([datetime.date(1970, 1, 2)] * 2), np.array([1, 1], "M8[D]")),
    ],
)
def test_pandas_columns_of_any_one_sort_shard(device, column, expected):
    check(device, device.shard(column), np.array_split(expected, 2))


@pytest.mark.parametrize(
    "mixed",
    [
        pd.DataFrame({"a": [1, 2], "b": ["x", "y"]}),
        pd.Series(["x", None]),
        pd.Series([[1], [2]]),
        pd.Series(pd.date_range("2020", periods=2, tz="UTC")),
    ],
)
def test_columns_that_would_lose_something_are_refused(device, mixed):
    with pytest.raises(TypeError, match="astype"):
        device.shard(mixed)


@pytest.mark.parametrize("rows", [5, 50_000], ids=["in a message", "in shared memory"])
@pytest.mark.parametrize("dtype", [">f8", ">i2", ">c8", ">U6", ">M8[s]"])
def test_big_endian_fortran_ordered_and_read_only_arrays(device, rows, dtype):
    array = np.asfortranarray((np.arange(rows * 3) % 999).reshape(rows, 3).astype(dtype))
    array.flags.writeable = False
    native = array.astype(array.dtype.newbyteorder("="))
    for axis in (0, 1):
        x = device.shard(array, axis)
        check(device, x, np.array_split(native, 2, axis))
        x[0] = x[1]
    assert_same(pdev.all_gather(device.shard(array), 0), native)
    assert_same(pdev.asarray(array), native)


def test_a_memory_map_of_over_two_gigabytes(tmp_path):
    """It runs apart, to weigh the caller. The file is sparse, and marked every 4,099th row."""
    source = program("""
        import resource

        mapped = np.memmap("rows", "uint8", "w+", shape=(2**21 + 1, 2**10))
        marked = np.arange(0, len(mapped), 4099)
        mapped[marked, -1], mapped[-1] = marked % 250 + 1, 255
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        device = pdev.ParallelDevice(2)
        x = device.shard(mapped)
        assert x.shapes == ((2**20 + 1, 2**10), (2**20, 2**10))
        assert device.unpack(x[-1].min()) == [0, 255]
        column = device.gather(x[:, -1])[:-1]
        assert np.array_equal(np.flatnonzero(column), marked)
        assert np.array_equal(column[marked], marked % 250 + 1)
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 200_000  # KiB
    """)
    run_python("-c", source, cwd=tmp_path)


def test_a_fortran_ordered_memory_map_is_not_held_either(tmp_path):
    source = program("""
        import resource

        mapped = np.memmap("columns", "uint8", "w+", shape=(2**14, 2**15), order="F")[:64]
        mapped[-1, ::4099] = np.arange(8) + 1
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        device = pdev.ParallelDevice(2)
        x = device.shard(mapped)
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 200_000  # of 524,288
        assert device.unpack(x[-1, ::4099])[1].tolist() == list(range(1, 9))
        assert device.unpack(np.count_nonzero(x)) == [0, 8]
    """)
    run_python("-c", source, cwd=tmp_path)
