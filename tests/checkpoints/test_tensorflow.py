"""Checkpoints that TensorFlow wrote: see make_tensorflow_fixtures.py."""

import os
import shutil
import sys
import tracemalloc
from contextlib import suppress

import fsspec
import google_crc32c
import ml_dtypes
import numpy as np
import pytest
from checkpoint_tools import FIXTURES, assert_identical
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorflow_tools import EXPECTED, varint, write_table

import parallel_device as pdev
from helpers import program, run_python
from parallel_device._checkpoints.tensorflow_index import masked, read_table, slice_key

ROOT = FIXTURES / "tensorflow"
TABLE = read_table((ROOT / "bundle/model.ckpt.index").read_bytes())
W = "w/.ATTRIBUTES/VARIABLE_VALUE"


@pytest.fixture
def bundle(tmp_path):
    return shutil.copytree(ROOT / "bundle", tmp_path / "bundle")


def read_all(path):
    reader = pdev.CheckpointReader(path)
    return {key: reader[key] for key in reader}


@pytest.mark.parametrize("name", ["bundle", "snappy"])
def test_every_tensor(name):
    reader = pdev.CheckpointReader(ROOT / name / "model.ckpt")
    assert reader.keys() == sorted(EXPECTED)
    for key, expected in EXPECTED.items():
        assert (reader.shape(key), reader.dtype(key)) == (expected.shape, expected.dtype)
        assert_identical(reader[key], expected)
    assert "tensorflow" not in sys.modules


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("run", [[10, -10]]),
        ("run/", [[10, -10]]),
        ("run/checkpoint", [[10, -10]]),
        ("run/ckpt-9", [[9, -9]]),
        ("run/ckpt-9.index", [[9, -9]]),
        ("run/ckpt-9.data-00000-of-00001", [[9, -9]]),
        ("saved_model", [4, 5]),
        ("saved_model/variables", [4, 5]),
    ],
)
def test_names_for_a_checkpoint(monkeypatch, path, expected):
    monkeypatch.chdir(ROOT)
    reader = pdev.CheckpointReader(path)
    monkeypatch.chdir("/")
    assert reader[W].tolist() == expected


def test_a_folder_that_was_moved_or_has_lost_its_note(tmp_path):
    run = shutil.copytree(ROOT / "run", tmp_path / "run")
    for file in run.glob("ckpt-9.*"):
        file.rename(run / file.name.replace("ckpt", "é"))
    (run / "checkpoint").write_text('model_checkpoint_path: "/gone/\\303\\251-9"\n')
    assert pdev.CheckpointReader(run)[W].tolist() == [[9, -9]]
    (run / "checkpoint").unlink()
    with pytest.raises(pdev.CheckpointError, match="several TensorFlow checkpoints: ckpt-10, é-9"):
        pdev.CheckpointReader(run)


def test_on_another_filesystem():
    fsspec.filesystem("memory").put(str(ROOT / "bundle"), "/bundle", recursive=True)
    assert_identical(pdev.CheckpointReader("memory://bundle")["grid"], EXPECTED["grid"])


def test_what_is_not_an_array_or_not_there():
    reader = pdev.CheckpointReader(ROOT / "run")
    (iterator,) = [key for key in reader if key.startswith("batches")]
    with pytest.raises(pdev.CheckpointError, match="variant, which is not an array"):
        reader[iterator]
    with pytest.raises(pdev.CheckpointError, match=f"no key 'w/VARIABLE_VALUE'.*'{W}'"):
        reader["w/VARIABLE_VALUE"]
    with pytest.raises(pdev.CheckpointError, match=r"TensorFlow checkpoint.*CheckpointReader"):
        pdev.load(ROOT / "run")


def test_without_the_extra():
    source = """
        import sys
        sys.modules["cramjam"] = None
        pdev.save("memory://ours", np.ones(1))
        assert pdev.CheckpointReader("memory://ours")[""] == 1
        try:
            pdev.CheckpointReader(sys.argv[1])
        except pdev.CheckpointError as error:
            print(error)
    """
    output = run_python("-c", program(source), ROOT / "run").stdout
    assert "needs cramjam" in output
    assert "parallel-device[tensorflow-checkpoints]" in output


def test_slice_keys():
    assert slice_key(b"v", [(100, 100), (0, -1)]).hex(" ") == "00 76 00 01 01 02 c0 64 c0 64 80 7f"
    assert slice_key(b"\0\xff", []).hex(" ") == "00 00 ff ff 00 00 01 00"


@pytest.mark.parametrize("name", ["model.ckpt.index", "model.ckpt.data-00001-of-00003"])
def test_damaged_files(bundle, name):
    good = (bundle / name).read_bytes()
    flipped = [good[:at] + bytes([good[at] ^ 4]) + good[at + 1 :] for at in range(0, 800, 37)]
    for bad in [b"", good[:-1], good[: len(good) // 2], *flipped]:
        (bundle / name).write_bytes(bad)
        with pytest.raises(pdev.CheckpointError, match=name):
            read_all(bundle)
    os.remove(bundle / name)
    with pytest.raises(pdev.CheckpointError, match="missing"):
        read_all(bundle)


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(value)) + value


def entry(dtype, length, size, slices=()):
    extents = [field(7, field(1, field(1, start) + field(2, count))) for start, count in slices]
    shape = field(2, field(2, field(1, length)))
    return field(1, dtype) + shape + field(5, size) + b"".join(extents)


def bundle_of(folder, code, data):
    checksum = varint(6 << 3 | 5) + masked(google_crc32c.value(data)).to_bytes(4, "little")
    table = {b"": field(1, 1), b"x": entry(code, len(data), len(data)) + checksum}
    (folder / "a.index").write_bytes(write_table(table, False, bytes))
    (folder / "a.data-00000-of-00001").write_bytes(data)
    return pdev.CheckpointReader(folder)


NARROW = [
    "float8_e4m3fnuz",
    "float8_e4m3b11fnuz",
    "float8_e5m2fnuz",
    "int4",
    "uint4",
    "int2",
    "uint2",
]


@pytest.mark.parametrize(("code", "name"), list(enumerate(NARROW, 26)))
def test_narrow_dtypes_take_a_byte_each(tmp_path, code, name):
    expected = np.array([0, 1, 3 if name.startswith("u") else -2], getattr(ml_dtypes, name))
    assert_identical(bundle_of(tmp_path, code, expected.tobytes())["x"], expected)


def test_a_dtype_of_a_later_tensorflow(tmp_path):
    with pytest.raises(pdev.CheckpointError, match="type 77, which this parallel-device does not"):
        bundle_of(tmp_path, 77, b"abc")["x"]


HUGE = 1 << 30
LIES = {
    "shape": ({b"x": entry(4, HUGE, 4)}, "does not match its size"),
    "size": ({b"x": entry(4, HUGE, HUGE)}, "needs 1,073,741,824"),
    "strings": ({b"x": entry(7, HUGE, 8)}, "does not match its size"),
    "gap": (
        {b"x": entry(4, HUGE, 0, [(0, 2)]), slice_key(b"x", [(0, 2)]): entry(4, 2, 2)},
        "do not cover",
    ),
    "overlap": (
        {b"x": entry(4, 4, 0, [(0, 2), (0, 2)]), slice_key(b"x", [(0, 2)]): entry(4, 2, 2)},
        "overlap",
    ),
    "lost slice": ({b"x": entry(4, 4, 0, [(0, 4)])}, "a slice is missing"),
    "shard": ({b"x": entry(4, 1, 1) + field(3, 3)}, "shard that does not exist"),
    "big-endian": ({b"": field(1, 3) + field(2, 1)}, "big-endian"),
    "newer": ({b"": field(1, 3) + field(3, field(2, 2))}, "newer format"),
}


@pytest.mark.parametrize("lie", [*LIES, "snappy"])
def test_lies_are_refused_before_allocating(bundle, lie):
    entries, words = LIES.get(lie, ({}, "claims too many bytes"))
    spoil = bytes if entries else lambda block: varint(HUGE) + block[1:]
    table = write_table({b"": TABLE[b""], **entries}, True, spoil)
    (bundle / "model.ckpt.index").write_bytes(table)
    tracemalloc.start()
    try:
        with pytest.raises(pdev.CheckpointError, match=words):
            read_all(bundle)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


EDITS = st.lists(
    st.tuples(
        st.integers(0, 10_000),
        st.integers(0, 2),
        st.one_of(st.binary(max_size=2), st.sampled_from([2**31, 2**63, 2**64 - 1]).map(varint)),
    ),
    min_size=1,
    max_size=2,
)


def edited(data, edits):
    for at, count, replacement in edits:
        at %= len(data) + 1
        data = data[:at] + replacement + data[at + count :]
    return data


def read_what_can_be(bundle, keys=None):
    with suppress(pdev.CheckpointError):
        reader = pdev.CheckpointReader(bundle)
        for key in keys or reader:
            with suppress(pdev.CheckpointError):
                array = reader[key]
                assert (array.shape, array.dtype) == (reader.shape(key), reader.dtype(key))


@settings(max_examples=200)
@given(key=st.sampled_from(sorted(TABLE)), edits=EDITS)
def test_fuzzed_entries_read_or_are_refused(bundle, key, edits):
    table = write_table({**TABLE, key: edited(TABLE[key], edits)})
    (bundle / "model.ckpt.index").write_bytes(table)
    name = key.strip(b"\0").partition(b"\0")[0].decode()
    read_what_can_be(bundle, [name or "rows"])


@settings(max_examples=150)
@given(snappy=st.booleans(), which=st.integers(0, 9), edits=EDITS)
def test_fuzzed_blocks_read_or_are_refused(bundle, snappy, which, edits):
    count = iter(range(100))
    table = write_table(TABLE, snappy, lambda b: edited(b, edits) if next(count) == which else b)
    (bundle / "model.ckpt.index").write_bytes(table)
    read_what_can_be(bundle)


@given(edits=EDITS)
def test_fuzzed_strings_are_right_or_refused(bundle, edits):
    for file in (ROOT / "bundle").glob("*.data-*"):
        data = file.read_bytes()
        near = data.find(b"\xff" * 200) - 20
        if near > -21:
            start = max(near, 0)
            (bundle / file.name).write_bytes(
                data[:start] + edited(data[start:][:40], edits) + data[start + 40 :]
            )
    for key in ("dtypes/string", "words"):
        with suppress(pdev.CheckpointError):
            assert np.array_equal(pdev.CheckpointReader(bundle)[key], EXPECTED[key])
