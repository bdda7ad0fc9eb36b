"""What is saved comes back: every dtype, kind and structure, on any number of devices."""

import collections
import dataclasses
import math
import os
import zipfile

import numpy as np
import pytest
from checkpoint_tools import (
    assert_identical,
    assert_parts,
    read_manifest,
    set_hook,
    shared_addresses,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from numpy.dtypes import StringDType

import parallel_device as pdev
from helpers import check, distinct, ragged, shapes

WORDS = ["", "a", "naïve", "日本語", "nul\0in\0", "long " * 20]
ARRAYS = [
    *(distinct((3, 2), code) for code in "?bBhHiIlLefdgFDG"),
    np.array([[np.nan, -0.0], [np.inf, 5e-324], [1, 2]]),
    np.array(WORDS).reshape(3, 2),
    np.array([word.encode() for word in WORDS]).reshape(3, 2),
    np.array(WORDS, StringDType()).reshape(3, 2),
    np.array([*WORDS[:5], None], StringDType(na_object=None)).reshape(3, 2),
    np.array([np.nan, *WORDS[:5]], StringDType(na_object=np.nan)).reshape(3, 2),
    np.array(["?", *WORDS[:5]], StringDType(na_object="?", coerce=False)).reshape(3, 2),
    np.array(["2020-02-29", "NaT", "1900-01-01"] * 2, "M8[D]").reshape(3, 2),
    np.arange(6).astype("m8[25us]").reshape(3, 2),
]
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Model:
    weights: object
    step: int = 0


@pytest.fixture(params=["", "callers://"], ids=["direct", "relayed"])
def path(request, tmp_path):
    """One that workers reach, and one that they do not."""
    return f"{request.param}{tmp_path}/checkpoint"


def test_every_dtype_and_kind(path, device, devices):
    def forms(a):
        ragged_parts = device.pack([a[:0], a])
        return a, pdev.asarray(a), device.replicate(a), ragged_parts, device.replicate(a[0, 1, ...])

    pdev.save(path, [forms(a) for a in ARRAYS])
    three = devices(3)
    same, other = pdev.load(path, device), pdev.load(path, three, reshard=0)
    for a, loaded, resharded, on_host in zip(ARRAYS, same, other, pdev.load(path, reshard=0)):
        assert_identical(loaded[0], a)
        for tensor, value in [(loaded[1], a), (loaded[2], a), (loaded[4], a[0, 1, ...])]:
            assert tensor.replicated
            assert_parts(device, pdev.per_device(tensor), [value, value])
        for tensor, value in [(resharded[2], a), (resharded[4], a[0, 1, ...])]:
            assert tensor.replicated
            assert_parts(three, pdev.per_device(tensor), [value] * 3)
        assert_parts(device, loaded[3], [a[:0], a])
        assert_parts(three, resharded[3], np.array_split(a, 3))
        assert str(on_host[3].device) == "host"
        assert_identical(on_host[3].numpy(), a)


def test_a_variable_restores_to_each_devices_value(path, device):
    variable = pdev.Variable(device.pack([-1.0, 3.0]))
    pdev.save(path, {"v": variable})
    variable.assign(0.0)
    assert pdev.restore(path, {"v": variable})["v"] is variable
    assert_parts(device, variable, [-1.0, 3.0])
    variable += 1
    assert_parts(device, variable, [0.0, 4.0])


@pytest.mark.parametrize("count", [1, 2, 3, 4, 7])
def test_shards_of_four_load_on_any_number(tmp_path, devices, count):
    wholes = {"six": np.arange(6), "three": np.arange(3)}
    pdev.save(tmp_path, devices(4).shard(wholes))
    target = devices(count)
    loaded = pdev.load(tmp_path, target, reshard=0)
    for key, whole in wholes.items():
        assert_parts(target, loaded[key], np.array_split(whole, count))


@settings(max_examples=40)
@given(data=st.data())
def test_resharding_is_joining_and_splitting(path, data):
    source, target = (pdev.ParallelDevice(data.draw(st.integers(1, 4))) for _ in range(2))
    shape = data.draw(shapes(min_dims=1))
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    dtype = data.draw(st.sampled_from(["int16", "complex128", "U3", StringDType()]))
    sizes = data.draw(ragged(len(source), shape, axis))
    parts = [distinct(size, "int8", seed).astype(dtype) for seed, size in enumerate(sizes)]
    pdev.save(path, source.pack(parts))
    expected = np.array_split(np.concatenate(parts, axis), len(target), axis)
    assert_parts(target, pdev.load(path, target, reshard=axis), expected)


@pytest.mark.parametrize(("shape", "axis"), [((3001, 997), 0), ((3001, 997), 1), ((2, 2600001), 1)])
def test_arrays_of_many_pieces(path, device, devices, shape, axis):
    whole = np.arange(math.prod(shape), dtype="int32").reshape(shape)
    pdev.save(path, {"x": device.shard(whole, axis), "flipped": device.replicate(whole).T[::-1]})
    three = devices(3)
    loaded = pdev.load(path, three, reshard=axis)
    assert_parts(three, loaded["x"], np.array_split(whole, 3, axis))
    assert_identical(loaded["flipped"].numpy(), whole.T[::-1])


def test_more_strings_than_one_batch(tmp_path):
    words = np.arange(70_000).astype(StringDType(na_object=None))
    words[-1] = None
    pdev.save(tmp_path, words)
    assert_identical(pdev.load(tmp_path), words)


def test_each_byte_is_read_about_once(tmp_path, device, devices):
    def count_reads():
        sizes = []
        set_hook(lambda verb, path, size: sizes.append(size))
        return collections.deque([sizes])

    big = np.zeros(24 << 20, "uint8")
    pdev.save(tmp_path, [devices(1).shard(big), device.replicate(big)])
    four = devices(4)
    counters = four.run(count_reads)
    try:
        pdev.load(f"watched://{tmp_path}", four, reshard=0)
    finally:
        four.run(set_hook)
    for (sizes,) in four.unpack(counters):
        assert 12 << 20 <= sum(sizes) <= 16 << 20


def test_a_replicated_tensor_is_loaded_once_for_all_devices(path, device, request):
    arrays = [distinct(shape) for shape in [(5000,), (0,), (), (7, 1001), (3,)]]
    pdev.save(path, device.replicate(arrays))
    loaded = pdev.load(path, device)
    variables = [pdev.Variable(x * 0) for x in loaded]
    pdev.restore(path, variables)
    if not request.config.getoption("--cluster"):
        addresses = device.run(shared_addresses, loaded[0], variables[3])
        assert_identical(*device.unpack(addresses))
    own = pdev.per_device(loaded[0])
    own[0] = device.device_ids
    variables[3] += 1
    assert [part[0] for part in device.unpack(own)] == [0, 1]
    check(device, variables[3], arrays[3] + 1)
    for tensor, array in zip(loaded, arrays):
        check(device, tensor, array, exact=True)


def test_a_save_lets_go_of_the_devices_arrays(path, devices):
    def address(array):
        return array.ctypes.data

    device = devices(["cpu:0", "cpu:1"])
    variable = pdev.Variable(device.shard(np.zeros(100_000)))
    variable += 1
    before = device.unpack(device.run(address, variable))
    pdev.save(path, variable)
    variable += 1  # This would copy an array that something else still held.
    assert device.unpack(device.run(address, variable)) == before


def test_mixed_ranks(path, device):
    parts = [np.array(1.0), np.ones((2, 2))]
    pdev.save(path, device.pack(parts))
    assert_parts(device, pdev.load(path, device), parts)


def test_a_tree_of_axes(tmp_path, device, devices):
    a = distinct((4, 6))
    rows, columns = device.shard(a), device.shard(a, 1)
    pdev.save(tmp_path, {"m": Pair(rows, [columns, rows]), "w": device.replicate(a), "step": 3})
    three = devices(3)
    for axes in (Pair(0, [1, 0]), (0, (-1, 0)), {"first": 0, "second": [1, 0]}):
        loaded = pdev.load(tmp_path, three, {"m": axes, "w": None, "step": None})
        assert_parts(three, loaded["m"]["first"], np.array_split(a, 3))
        assert_parts(three, loaded["m"]["second"][0], np.array_split(a, 3, 1))
        check(three, loaded["w"], a, exact=True)


def test_scalars_keep_their_places_under_one_axis_for_all(tmp_path, device):
    pdev.save(tmp_path, device.device_ids)
    assert_parts(device, pdev.load(tmp_path, device, reshard=0), [0, 1])


def test_nested_devices(path, devices):
    nested = devices([devices(["cpu:2", "cpu:0"]), devices(["cpu:1"])])
    pdev.save(path, nested.shard(np.arange(5)))
    again, flat = pdev.load(path, nested), devices(3)
    assert str(nested.unpack(again)) == "[[array([0, 1]), array([2, 3])], [array([4])]]"
    assert_parts(flat, pdev.load(path, flat), [[0, 1], [2, 3], [4]])


def test_a_tree_on_several_devices_restores_where_each_variable_is(path, device, devices):
    three = devices(3)
    homes = ["host", "cpu:1", device, three]
    tree = [pdev.Variable(pdev.full(2, i, device=home)) for i, home in enumerate(homes)]
    pdev.save(path, tree)
    for variable in tree:
        variable.assign(9)
    with device:
        pdev.restore(path, tree)
    for i, (home, variable) in enumerate(zip(homes, tree)):
        check(home, variable, np.full(2, i))


def test_load_places_as_the_scope_says(path, device):
    pdev.save(path, pdev.Variable(np.arange(3), trainable=False))
    with device:
        check(device, pdev.load(path), np.arange(3))
        for name in ("host", "cpu:1"):
            loaded = pdev.load(path, name)
            check(name, loaded, np.arange(3))
            assert isinstance(loaded, pdev.Variable)
            assert not loaded.trainable


def test_explicit_placement_and_a_sync_executor_allow_it(path, devices):
    strict = devices(2, placement="explicit", executor="sync")
    tree = [pdev.Variable(strict.shard(np.arange(4))), pdev.Variable(strict.replicate(1))]
    pdev.save(path, tree)
    tree[0] *= 0
    pdev.restore(path, tree)
    assert_parts(strict, tree[0], [[0, 1], [2, 3]])


def test_restore_reshards_into_the_variables_own_parts(path, device, devices):
    pdev.save(path, [devices(3).shard(np.arange(6)) for _ in range(2)] + [np.arange(6)] * 2)
    uneven, one, split, copies = tree = [
        pdev.Variable(device.pack([[0], [0] * 5])),
        pdev.Variable(device.replicate(np.zeros(6, int))),
        pdev.Variable(device.shard(np.zeros(6, int))),
        pdev.Variable(device.replicate(np.zeros(6, int)), replicated=False),
    ]
    pdev.restore(path, tree, reshard=0)
    assert_parts(device, uneven, [[0], [1, 2, 3, 4, 5]])
    check(device, one, np.arange(6))
    assert_parts(device, split, [[0, 1, 2], [3, 4, 5]])
    assert_parts(device, copies, [np.arange(6)] * 2)


def test_restore_keeps_the_trees_types_and_gives_other_leaves_as_saved(tmp_path, device):
    def state(value, step, history, best):
        model = Model(Pair(pdev.Variable(value), device.pack([value, 2 * value])), step)
        return collections.OrderedDict(model=model, history=history, best=best)

    pdev.save(tmp_path, state(1.5, 7, [{"loss": 0.5}, {"loss": 0.25}], np.ones(2)))
    given = state(0.0, 0, [], None)
    restored = pdev.restore(tmp_path, given)
    assert type(restored) is collections.OrderedDict
    assert restored["model"].weights.first is given["model"].weights.first
    assert float(restored["model"].weights.first) == 1.5
    assert_parts(device, restored["model"].weights.second, [1.5, 3.0])
    assert (restored["model"].step, given["model"].step) == (7, 0)
    assert restored["history"] == [{"loss": 0.5}, {"loss": 0.25}]
    assert_identical(restored["best"], np.ones(2))


def test_a_list_of_records_may_have_grown(tmp_path):
    logs = [[], [0.5], [0.5, 0.25], [{"loss": 1}], [{"loss": 1}, {"loss": 0}], None]
    for saved in logs:
        pdev.save(tmp_path, {"log": saved})
        for present in logs:
            assert pdev.restore(tmp_path, {"log": present}) == {"log": saved}


def test_named_tuples_and_dataclasses_load_as_dicts(tmp_path):
    pdev.save(tmp_path, Model(Pair(1, (2, None)), 3))
    assert pdev.load(tmp_path) == {"weights": {"first": 1, "second": (2, None)}, "step": 3}


def test_tied_variables_stay_tied(tmp_path, device):
    tied = pdev.Variable(device.replicate(np.ones(3)))
    pdev.save(tmp_path, {"in": tied, "out": tied})
    loaded = pdev.load(tmp_path, device)
    assert loaded["in"] is loaded["out"]
    assert len(read_manifest(tmp_path)["stored"]) == 1


def test_keys_come_back_and_never_become_paths(tmp_path):
    keys = [
        "a/b",
        "../up",
        "/",
        ".",
        "a b",
        "",
        "ключ",
        "\0\n",
        "\udc80",
        1,
        "1",
        -(2**70),
        (1, ""),
    ]
    pdev.save(tmp_path / "inner", {key: np.array(i) for i, key in enumerate(keys)})
    loaded = pdev.load(tmp_path / "inner")
    assert list(loaded.items()) == [(key, i) for i, key in enumerate(keys)]
    assert os.listdir(tmp_path) == ["inner"]
    (data,) = (tmp_path / "inner").glob("*.npz")
    with zipfile.ZipFile(data) as archive:
        assert archive.namelist() == [f"{i}.npy" for i in range(len(keys))]


def test_named_tuples_as_keys(tmp_path):
    tree = {Pair("layer", Pair(1, 2)): 3}
    pdev.save(tmp_path, tree)
    assert pdev.load(tmp_path) == pdev.restore(tmp_path, tree) == tree


KEYS = st.one_of(st.integers(), st.text(), st.booleans(), st.none(), st.binary())
NUMPY_SCALARS = st.sampled_from(["f4", "f8", "i1", "?", "c8", "M8[s]"]).flatmap(
    lambda code: npst.from_dtype(np.dtype(code))
)
TREES = st.recursive(
    st.one_of(KEYS, st.floats(), st.complex_numbers(), NUMPY_SCALARS),
    lambda inner: st.one_of(
        st.lists(inner), st.lists(inner).map(tuple), st.dictionaries(KEYS, inner)
    ),
    max_leaves=8,
)


@given(tree=TREES)
def test_plain_values_come_back_with_their_types(tree):
    pdev.save("memory://values", tree)
    assert repr(pdev.load("memory://values")) == repr(tree)
    assert repr(pdev.restore("memory://values", tree)) == repr(tree)


def test_arrays_of_any_layout(tmp_path):
    a = distinct((4, 6))
    np.save(tmp_path / "mapped.npy", a)
    mapped = np.load(tmp_path / "mapped.npy", mmap_mode="r")
    tree = [a.T, a[::-2, 1], a.astype(">f4"), np.broadcast_to(a[0], (3, 6)), mapped, a[:0]]
    pdev.save(tmp_path, tree)
    for loaded, saved in zip(pdev.load(tmp_path), tree, strict=True):
        assert_identical(loaded, saved)
        assert loaded.flags.writeable


@pytest.mark.parametrize("bits", ["MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"])
def test_numpy_generators_go_on_where_they_were(tmp_path, bits):
    rng = np.random.Generator(getattr(np.random, bits)(np.array([5, 6]))).spawn(2)[1]
    rng.random(3, "float32")
    rng.spawn(2)
    pdev.save(tmp_path, {"rng": rng})
    child = rng.spawn(1)[0].random()
    expected = rng.random(5, "float32")
    assert pdev.restore(tmp_path, {"rng": rng})["rng"] is rng
    assert_identical(rng.random(5, "float32"), expected)
    assert_identical(pdev.load(tmp_path)["rng"].random(5, "float32"), expected)
    assert [each.spawn(1)[0].random() for each in (rng, pdev.load(tmp_path)["rng"])] == [child] * 2
