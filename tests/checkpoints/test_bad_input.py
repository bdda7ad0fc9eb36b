"""Each mistake or damage is a CheckpointError that names it, and changes nothing."""

import copy
import dataclasses
import os
import pickle
import re
import tracemalloc
from contextlib import suppress

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
from checkpoint_tools import MANIFEST, assert_parts, read_manifest, write_manifest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.dtypes import StringDType

import parallel_device as pdev


def refused(*words):
    return pytest.raises(pdev.CheckpointError, match=".*".join(map(re.escape, map(str, words))))


@pytest.fixture
def tree(tmp_path, device):
    """Variables that hold zeros, of which `tmp_path` has a checkpoint that holds ones."""
    rng = np.random.default_rng(0)
    tree = {
        "host": pdev.Variable(np.ones(3)),
        "rng": rng,
        "net": {"w": pdev.Variable(device.shard(np.ones((4, 2))))},
    }
    pdev.save(tmp_path, tree)
    variables = [tree["host"].assign(0), tree["net"]["w"].assign(0)]
    rng.random()
    state = rng.bit_generator.state
    yield tree
    assert [float(pdev.global_max(variable)) for variable in variables] == [0, 0]
    assert rng.bit_generator.state == state


DAMAGES = {
    "missing": (lambda file: file.unlink(), "is missing"),
    "cut": (lambda file: file.write_bytes(file.read_bytes()[:-9]), "Copy the checkpoint again"),
    "empty": (lambda file: file.write_bytes(b""), "Copy the checkpoint again"),
    "longer": (lambda file: file.write_bytes(file.read_bytes() + b"0"), "Copy the checkpoint"),
    "changed": (lambda file: file.write_bytes(file.read_bytes().replace(b"2", b"3")), "checksum"),
}


@pytest.mark.parametrize("scheme", ["", "callers://"])
@pytest.mark.parametrize("which", ["*-2.npz", MANIFEST])
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file(tmp_path, tree, scheme, which, damage):
    (file,) = tmp_path.glob(which)
    spoil, words = DAMAGES[damage]
    spoil(file)
    with refused(file.name, words):
        pdev.restore(f"{scheme}{tmp_path}", tree)
    with refused(file.name, words):
        pdev.CheckpointReader(tmp_path)["net/w"]
    pdev.save(tmp_path, 5)
    assert os.listdir(tmp_path) == [MANIFEST]


def test_no_changed_byte_goes_unseen(tmp_path):
    pdev.save(tmp_path, {"a": np.arange(3), "step": 7})
    for file in tmp_path.iterdir():
        good = file.read_bytes()
        with file.open("r+b", buffering=0) as opened:
            for at in range(len(good)):
                os.pwrite(opened.fileno(), bytes([good[at] ^ 1]), at)
                with refused(file.name):
                    pdev.load(tmp_path)
                os.pwrite(opened.fileno(), good[at : at + 1], at)


def test_a_newer_format(tmp_path, tree):
    (tmp_path / MANIFEST).write_text('{"format": "parallel-device checkpoint", "version": 2}')
    with refused(MANIFEST, "format 2", "Upgrade parallel-device"):
        pdev.restore(tmp_path, tree)


def test_keys_that_do_not_match(tmp_path, tree):
    with refused("tree['net']", "the checkpoint has no 'b'", "pdev.load"):
        pdev.restore(tmp_path, {**tree, "net": {**tree["net"], "b": 0}})
    with refused("the tree has no 'net'"):
        pdev.restore(tmp_path, {"host": tree["host"], "rng": tree["rng"]})
    with refused("tree['net']", "a dict with keys 'w' was saved", "a Variable"):
        pdev.restore(tmp_path, {**tree, "net": tree["net"]["w"]})
    with refused("tree['host']", "one value was saved", "a list"):
        pdev.restore(tmp_path, {**tree, "host": [tree["host"]]})
    with refused("tree['rng']", "the tree has a Variable"):
        pdev.restore(tmp_path, {**tree, "rng": tree["host"]})
    with refused("tree['host']", "NumPy generator"):
        pdev.restore(tmp_path, {**tree, "host": tree["rng"]})


@pytest.mark.parametrize("saved", [None, [], [1.0], 1.0])
def test_a_variable_is_never_left_unrestored_in_silence(tmp_path, saved):
    pdev.save(tmp_path, {"w": saved})
    for template in (pdev.Variable(0.0), [pdev.Variable(0.0)]):
        with refused("tree['w']"):
            pdev.restore(tmp_path, {"w": template})


def test_variables_that_do_not_match(tmp_path, tree, device, devices):
    def restore_into(value, **options):
        pdev.restore(tmp_path, {**tree, "net": {"w": pdev.Variable(value)}}, **options)

    with refused("tree['net']['w']", "shape (2, 2)", "has shape (2, 3)"):
        restore_into(device.shard(np.ones((4, 3))))
    with refused("tree['net']['w']", "shape (2, 2)", "has shape (2, 2) | (2, 2) | (1, 2)"):
        restore_into(devices(3).shard(np.ones((5, 2))), reshard=0)
    with refused("tree['net']['w']", "float64", "float32"):
        restore_into(device.shard(np.ones((4, 2), "float32")))
    with refused("tree['net']['w']", "from 2 devices", "for 3", "reshard=0"):
        restore_into(devices(3).shard(np.ones((4, 2))))
    with refused("tree['net']['w']", "a replicated variable", "reshard=0"):
        restore_into(device.replicate(np.ones((2, 2))))


def test_a_variable_on_a_closed_device(tmp_path, tree, devices):
    other = devices(2)
    closed = pdev.Variable(other.shard(np.ones((4, 2))))
    other.close()
    with pytest.raises(pdev.PlacementError, match="closed"):
        pdev.restore(tmp_path, {**tree, "net": {"w": closed}})
    with pytest.raises(pdev.PlacementError, match="closed"):
        pdev.save(tmp_path, [tree["net"]["w"], closed])


def test_bad_resharding(tmp_path, device, devices):
    pdev.save(tmp_path, {"x": device.shard(np.ones((3, 2))), "ids": device.device_ids})
    with refused("tree['x']", "from 2 devices", "on host", "reshard=0"):
        pdev.load(tmp_path)
    with refused("tree['x']", "reshard=0"):
        pdev.load(tmp_path, devices(3), {"x": None, "ids": 0})
    with refused("tree['ids']", "Scalars have no axis", "CheckpointReader"):
        pdev.load(tmp_path, devices(3), 0)
    for axis in (1, 2, -3):
        with refused("tree['x']", "(2, 2) | (1, 2)", f"along axis {axis}"):
            pdev.load(tmp_path, device, axis)
    for wrong in (True, "rows", 0.0, {"x": [0]}):
        with refused("reshard has", "Give an axis"):
            pdev.load(tmp_path, device, wrong)
    with refused("reshard names 'y'", "'x', 'ids'"):
        pdev.load(tmp_path, device, {"y": 0})


def test_what_cannot_be_saved(tmp_path, device):
    pdev.save(tmp_path, "old")
    cycle = {}
    cycle["self"] = cycle
    for leaf, words in [
        (object(), "nothing is pickled"),
        ({1, 2}, "it is a set"),
        (device.replicate(len), "it is a Handle"),
        (np.array([None]), "dtype object"),
        (np.zeros(1, "i4,i4"), "dtype"),
        (np.zeros(1, ml_dtypes.float8_e5m2), "dtype float8_e5m2"),
        (np.ma.array([1]), "masked"),
        (pd.DataFrame({"id": [2**60 + 1], "x": [0.5]}), "integers would be rounded"),
        (np.array([], StringDType(na_object=3)), "na_object"),
        ({frozenset(): 1}, "a frozenset cannot be a key"),
        ({dataclasses.make_dataclass("Name", ["x"], frozen=True)(1): 1}, "a Name cannot be a key"),
    ]:
        with refused("cannot save tree['a'][1]", words):
            pdev.save(tmp_path, {"a": (np.ones(2), leaf)})
    with refused("holds itself"):
        pdev.save(tmp_path, cycle)
    assert pdev.load(tmp_path) == "old"
    pdev.save(tmp_path, pd.DataFrame({"id": [3], "x": [1e30]}))
    assert pdev.load(tmp_path).tolist() == [[3, 1e30]]


def test_what_could_not_be_loaded_replaces_nothing(tmp_path):
    pdev.save(tmp_path, "old")
    with refused("seed sequence is too large"):
        pdev.save(tmp_path, np.random.default_rng(np.random.SeedSequence(0, pool_size=1025)))
    assert pdev.load(tmp_path) == "old"


def test_one_variable_cannot_take_two_values(tmp_path):
    pdev.save(tmp_path, {"in": np.ones(2), "out": np.full(2, 2.0)})
    tied = pdev.Variable(np.zeros(2))
    with refused("tree['out']", "in the tree twice", "Put None"):
        pdev.restore(tmp_path, {"in": tied, "out": tied})
    assert tied.tolist() == [0, 0]


def test_long_doubles_of_another_kind_of_machine(tmp_path):
    pdev.save(tmp_path, [np.ones(2, np.longdouble), np.clongdouble(1j) / 3])
    assert pdev.load(tmp_path)[1] == np.clongdouble(1j) / 3
    content = read_manifest(tmp_path)
    content["stored"][0]["dtype"]["mantissa_bits"] += 49
    write_manifest(tmp_path, content)
    with refused("long doubles", "float64"):
        pdev.load(tmp_path)


@pytest.mark.parametrize("at", [200, -1000])
def test_damage_in_one_devices_share_of_a_replicated_tensor(tmp_path, device, at):
    variable = pdev.Variable(device.replicate(np.ones(400_000)))
    pdev.save(tmp_path, variable)
    (file,) = tmp_path.glob("*.npz")
    with file.open("r+b") as opened:
        opened.seek(at % file.stat().st_size)
        opened.write(b"?")
    with refused(file.name, "checksum"):
        pdev.restore(tmp_path, variable.assign(0))
    assert float(pdev.all_reduce(pdev.per_device(variable)).max()) == 0


def test_bad_paths(tmp_path):
    (tmp_path / "file").write_text("mine")
    for path in (tmp_path / "file", tmp_path / "file" / "below"):
        with refused("cannot write", tmp_path / "file"):
            pdev.save(path, 1)
    assert (tmp_path / "file").read_text() == "mine"
    for path in (tmp_path, tmp_path / "absent", tmp_path / "file"):
        for opener in (pdev.load, pdev.CheckpointReader):
            with refused("no checkpoint at", path):
                opener(path)
    with refused("nosuch://x"):
        pdev.save("nosuch://x", 1)
    with refused("the path is empty"):
        pdev.save("", 1)
    with pytest.raises(TypeError, match="the path comes first"):
        pdev.save({"w": 1}, tmp_path)
    assert os.listdir(tmp_path) == ["file"]


def test_other_things_in_the_folder_stay(tmp_path, device):
    names = [
        "manifest.json",
        "data.npz",
        "pdev-notes.npz",
        "pdev-0-0.npz",
        "step-1/notes",
        "step-9",
    ]
    (tmp_path / "step-1").mkdir()
    for name in names:
        (tmp_path / name).write_text(name)
    manager = pdev.CheckpointManager(tmp_path, keep=1)
    for step in range(3):
        manager.save(step, device.device_ids)
        pdev.save(tmp_path, device.device_ids + step)
    assert [(tmp_path / name).read_text() for name in names] == names
    assert manager.steps == [2]
    assert_parts(device, pdev.load(tmp_path, device), [2, 3])


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_loading_runs_no_code(tmp_path):
    payload = pickle.dumps(Trap(str(tmp_path / "sprung"))).ljust(800)
    pdev.save(tmp_path, np.frombuffer(payload, "int64"))
    content = read_manifest(tmp_path)
    for dtype in ("|O", "O", "|O8", "|V8", "<i4,<i4", [["a", "O"]]):
        content["stored"][0]["dtype"] = dtype
        write_manifest(tmp_path, content)
        with refused(MANIFEST, "unknown dtype"):
            pdev.load(tmp_path)
    assert not (tmp_path / "sprung").exists()


def test_a_manifest_cannot_name_a_file_elsewhere(tmp_path):
    pdev.save(tmp_path / "a", np.ones(2))
    content = read_manifest(tmp_path / "a")
    name = f"../a/{content['files'][0]['name']}"
    content["files"][0]["name"] = content["stored"][0]["parts"][0]["file"] = name
    (tmp_path / "b").mkdir()
    write_manifest(tmp_path / "b", content)
    with refused(MANIFEST, "a file name that no save gives"):
        pdev.load(tmp_path / "b")


@pytest.mark.parametrize("lies", [1, 2, 3])
def test_sizes_beyond_the_file_are_refused_before_allocating(tmp_path, lies):
    pdev.save(tmp_path, np.ones(2, "uint8"))
    content = read_manifest(tmp_path)
    part = content["stored"][0]["parts"][0]
    part["shape"] = [1 << 30]
    if lies > 1:
        part["members"][0]["size"] = 1 << 30
    if lies > 2:
        content["files"][0].update(size=1 << 31, crc32=[0] * 2048)
    write_manifest(tmp_path, content)
    tracemalloc.start()
    try:
        with refused(["does not match its size", "larger than", "and must have"][lies - 1]):
            pdev.load(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def places(node, path=()):
    yield path
    if isinstance(node, (dict, list)):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield from places(node[key], (*path, key))


JSON = st.one_of(
    st.sampled_from([0, 1, 2, 3, -1, 2**31, 2**63, 2**200, 0.5, None, True, [], {}, [0, 2**62]]),
    st.sampled_from(["<U2", "|S0", ">i8", "<M8[x]", "<f3", "array", "generator", "per-device"]),
    st.sampled_from([{"stored": 0}, {"stored": 9}, {"dict": [[[], 1]]}, {"coerce": True}]),
    st.integers(0, 600),
    st.text(max_size=3),
)


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    folder, device = tmp_path_factory.mktemp("sample"), pdev.ParallelDevice(2)
    words = device.shard(np.array(["é", "bc", "d"], StringDType()))
    values = (1j, b"x", np.int8(1), float("nan"), np.random.default_rng(0))
    pdev.save(folder, {"s": words, "v": pdev.Variable(np.eye(2)), 3: [np.ones(0), values]})
    return folder, read_manifest(folder)


@settings(max_examples=250)
@given(data=st.data())
def test_fuzzed_manifests_load_or_are_refused(sample, data):
    folder, content = sample[0], copy.deepcopy(sample[1])
    for _ in range(data.draw(st.integers(1, 2))):
        *route, last = data.draw(st.sampled_from(list(places(content))[1:]))
        node = content
        for key in route:
            node = node[key]
        if data.draw(st.integers(0, 5)):
            node[last] = copy.deepcopy(data.draw(JSON))
        else:
            del node[last]
    write_manifest(folder, content)
    with suppress(pdev.CheckpointError):
        pdev.load(folder, reshard=0)
    with suppress(pdev.CheckpointError):
        reader = pdev.CheckpointReader(folder)
        for key in reader:
            value = reader[key]
            if isinstance(value, np.ndarray):
                assert (value.shape, value.dtype) == (reader.shape(key), reader.dtype(key))
