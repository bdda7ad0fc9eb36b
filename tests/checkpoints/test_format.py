"""The format in docs/internals/checkpoint-format.md, the reader, and the command that lists."""

import itertools
import re
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
from checkpoint_tools import FIXTURES, MANIFEST, assert_identical, assert_parts, read_manifest
from numpy.dtypes import StringDType

import parallel_device as pdev
from helpers import run_python

FORMAT_1 = FIXTURES / "format-1"
WEIGHTS = np.array([[0.5, -1.0], [2.0, np.nan]], "float32")
WORDS = np.array(["é", None, "", "two words"], StringDType(na_object=None))
DAYS = np.array(["2020-02-29", "NaT"], "M8[D]")
VALUES = {
    "step": 7,
    "a/b": [0.1, float("inf"), None, True, "текст"],
    3: (1 - 2j, b"\0\xff", np.float16(1.5)),
}


def save_sample(path, device):
    """This wrote fixtures/format-1. That folder must never be written again."""
    with device:
        tree = {
            "net": {"w": pdev.Variable(WEIGHTS), "own": pdev.Variable(device.pack([-1, 3]), False)},
            "rows": device.pack([np.arange(6).reshape(3, 2), np.zeros((0, 2), int)]),
            "words": device.shard(WORDS),
            "days": DAYS,
            "rng": pdev.random.default_rng(11),
            "host rng": np.random.default_rng(12),
            "values": VALUES,
        }
    pdev.save(path, tree)


@pytest.fixture(scope="module", params=["committed", "new"])
def sample(request, tmp_path_factory):
    if request.param == "committed":
        return FORMAT_1
    save_sample(folder := tmp_path_factory.mktemp("sample"), pdev.ParallelDevice(2))
    return folder


def test_format_1_loads(sample, device):
    tree = pdev.load(sample, device)
    assert list(tree) == ["net", "rows", "words", "days", "rng", "host rng", "values"]
    assert [variable.trainable for variable in tree["net"].values()] == [True, False]
    assert_identical(tree["net"]["w"].numpy(), WEIGHTS)
    assert_parts(device, tree["net"]["own"], [-1, 3])
    assert_parts(device, tree["rows"], [np.arange(6).reshape(3, 2), np.zeros((0, 2), int)])
    assert_parts(device, tree["words"], np.split(WORDS, 2))
    assert_identical(tree["days"], DAYS)
    judges = np.random.default_rng(11).spawn(2)
    assert_parts(device, tree["rng"].random(2), [judge.random(2) for judge in judges])
    assert tree["host rng"].random() == np.random.default_rng(12).random()
    assert repr(tree["values"]) == repr(VALUES)


def test_numpy_alone_reads_it(sample):
    content = read_manifest(sample)

    def arrays(number):
        for part in content["stored"][number]["parts"]:
            with np.load(sample / part["file"], allow_pickle=False) as archive:
                yield [archive[member["name"]] for member in part["members"]]

    assert_identical(next(arrays(0))[0], WEIGHTS)
    assert len(content["stored"][0]["parts"]) == 1  # replicated, and stored once
    assert [array.item() for (array,) in arrays(1)] == [-1, 3]
    words = []
    for offsets, text, missing in arrays(3):
        pieces = [bytes(text[a:b]).decode() for a, b in itertools.pairwise(offsets)]
        words += [None if gone else piece for piece, gone in zip(pieces, missing)]
    assert words == WORDS.tolist()


def test_checksums_are_as_specified(tmp_path):
    pdev.save(tmp_path, np.arange(700_000))
    *lines, last = (tmp_path / MANIFEST).read_bytes().splitlines(keepends=True)
    assert last == b' "crc32": %d}\n' % zlib.crc32(b"".join(lines))
    (file,) = read_manifest(tmp_path)["files"]
    data = (tmp_path / file["name"]).read_bytes()
    assert file["crc32"] == [
        zlib.crc32(data[at:][: 1 << 20]) for at in range(0, len(data), 1 << 20)
    ]
    with zipfile.ZipFile(tmp_path / file["name"]) as archive:
        assert archive.testzip() is None


def test_the_reader(sample):
    reader = pdev.CheckpointReader(sample)
    assert reader.keys()[:5] == ["net/w", "net/own", "rows", "words", "days"]
    assert (reader.shape("net/w"), reader.dtype("net/w")) == ((2, 2), np.float32)
    assert_identical(reader["net/w"], WEIGHTS)
    assert_identical(reader["net", "w"], WEIGHTS)
    assert reader.shape("rows") == (None, 2)
    assert [part.shape for part in reader["rows"]] == [(3, 2), (0, 2)]
    assert (reader["values/step"], reader.shape("values/step")) == (7, ())
    assert "days" in reader
    with pytest.raises(pdev.CheckpointError, match=r"no key 'net/W'. Did you mean 'net/w'"):
        reader["net/W"]


def test_the_readers_keys_never_collide(tmp_path):
    tree = {"a/b": 0, "a": {"b": 1, 2: 2, "2": 3}, 4: 4, "4": 5, ("a", "b"): 6, "c": (7,)}
    pdev.save(tmp_path, tree)
    reader = pdev.CheckpointReader(tmp_path)
    assert [reader[key] for key in reader] == list(range(8))
    assert reader.keys()[:6] == ["a/b", ("a", "b"), ("a", 2), ("a", "2"), 4, "4"]


def listed(path):
    output = run_python("-m", "parallel_device", "inspect", path).stdout
    return [re.split(r"\s\s+", line) for line in output.splitlines()]


def test_inspect():
    assert listed(FORMAT_1)[:4] == [
        ["key", "shape", "dtype", "kind"],
        ["net/w", "(2, 2)", "float32", "replicated variable"],
        ["net/own", "2 x ()", "int64", "per-device variable"],
        ["rows", "(3, 2) | (0, 2)", "int64", "per-device tensor"],
    ]
    rows = listed(FIXTURES / "tensorflow/bundle")
    assert ["grid", "(4, 5)", "int32", "TensorFlow tensor in 3 slices"] in rows
    assert ["dtypes/string", "(3, 2)", "string", "TensorFlow tensor"] in rows


def peak_growth(work):
    def resident(field):
        return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10

    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    work()
    return resident("VmHWM") - before


@pytest.mark.parametrize("scheme", ["", "callers://"])
def test_the_callers_memory_stays_small(tmp_path, device, devices, scheme):
    path, one = f"{scheme}{tmp_path}", devices(1)
    tensor = pdev.per_device(pdev.ones((1000, 8000), device=device))  # 64 MB on each
    assert peak_growth(lambda: pdev.save(path, tensor)) < 50e6
    assert peak_growth(lambda: pdev.load(path, one, reshard=1)) < 50e6
    for file in tmp_path.iterdir():
        file.unlink()
