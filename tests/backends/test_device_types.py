"""Registering types, and what differs from `cpu`. `test_same_tests.py` has what does not."""

import os
import signal
import sys
from types import SimpleNamespace

import array_api_strict
import numpy as np
import pytest
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import parallel_device as pdev
from backends.kinds import Strict
from helpers import assert_same, check, check_op, distinct, parts_of
from pdev_core.backends import translating

SHIFTS = (np.left_shift, np.right_shift)

pdev.register_device_type("plain", array_api_strict)
pdev.register_device_type("Strict", Strict())


@pytest.fixture(scope="module")
def mixed():
    """A plain module, a type that refuses writes and conversions, and a CPU."""
    device = pdev.ParallelDevice(["plain:0", "/device:STRICT:1", "cpu:0"])
    assert device.components == ("plain:0", "strict:1", "cpu:0")
    yield device
    device.close()


@pytest.mark.parametrize(
    ("name", "namespace", "error", "text"),
    [
        ("cpu", "numpy", ValueError, "already has a meaning"),
        ("my:type", "numpy", ValueError, "a letter and then"),
        ("mine", "array-api-strict", ValueError, "not a module's name"),
        ("mine", 3, TypeError, "Array API module"),
    ],
)
def test_a_bad_registration(name, namespace, error, text):
    with pytest.raises(error, match=text):
        pdev.register_device_type(name, namespace)


def test_an_unknown_type_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"'tpu:0'.*cpu, gpu, .*plain.*register_device_type"):
        pdev.ParallelDevice(["tpu:0"])


def test_a_library_that_is_missing_or_is_no_namespace():
    pdev.register_device_type("absent", "no_such_library.numpy")
    with pytest.raises(ModuleNotFoundError, match="absent:0 needs no_such_library"):
        pdev.ParallelDevice(["cpu:0", "absent:0"])
    pdev.register_device_type("wrong", "json")
    with pytest.raises(pdev.PlacementError, match="wrong:0 cannot use json"):
        pdev.asarray(1, device="wrong:0")


def test_a_package_registers_under_the_entry_point(tmp_path, monkeypatch):
    folder = tmp_path / "example-1.0.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("Name: example\nVersion: 1.0\n")
    (folder / "entry_points.txt").write_text(
        "[parallel_device.device_types]\npackaged = backends.kinds:Strict\n"
        "broken = backends.kinds:Absent\nno-name = backends.kinds:Strict\nodd = os:getpid\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError, match=r"'broken' comes from backends\.kinds:Absent.*Repair"):
        pdev.ParallelDevice(["broken:0"])
    with pytest.raises(ImportError, match="'odd' comes from os:getpid"):
        pdev.ParallelDevice(["odd:0"])
    with pytest.raises(ValueError, match=r"The types are (?!.*no-name).*packaged"):
        pdev.ParallelDevice(["no-name:0"])
    device = pdev.ParallelDevice(["packaged:3"])
    where = device.run(lambda x: {"on": str(x.device)}, device.replicate(1.0))
    assert "device1" in str(device.unpack(where))
    device.close()


def test_run_gets_the_librarys_arrays_and_has_collectives(mixed):
    def fn(x, rng):
        xp = x.__array_namespace__()
        total, mean = pdev.all_reduce({"x": x})["x"], pdev.global_mean(x)
        assert type(total) is type(x)
        return xp is np, xp.sum(total) + mean, pdev.nn.relu(-x + 3), rng.random()

    with mixed:
        rng = pdev.random.default_rng(0)
    parts = list(np.arange(6.0).reshape(3, 2))
    is_numpy, totals, rectified, first = mixed.run(fn, mixed.pack(parts), rng)
    assert mixed.unpack(is_numpy) == [False, False, True]
    check(mixed, totals, [np.array(17.5)] * 3)
    check(mixed, rectified, [np.maximum(3 - part, 0) for part in parts])
    draws = [child.random(2) for child in np.random.default_rng(0).spawn(3)]
    check(mixed, np.stack([first, rng.random()]), draws, exact=True)


def test_recv_gives_the_receivers_arrays(mixed):
    def fn(x):
        rank = pdev.device_id()
        pdev.send({"x": x, "text": np.array(["a"]), "host": np.ones(1)}, (rank + 1) % 3)
        got = pdev.recv((rank - 1) % 3)
        return got["x"] + x, type(got["text"]) is np.ndarray, type(got["host"]) is np.ndarray

    sums, is_text_numpys, is_numpys = mixed.run(fn, mixed.pack([1.0, 2.0, 4.0]))
    assert mixed.unpack(sums) == [5, 3, 6]
    assert mixed.unpack(is_text_numpys) == [True] * 3
    assert mixed.unpack(is_numpys) == [False, True, True]  # the first hears from the cpu


def test_what_reaches_the_caller_is_numpys(mixed):
    table = mixed.replicate(np.eye(3))
    rows = mixed.map(lambda i, table: {"row": table[i, :]}, range(3), table)
    lists = mixed.unpack(mixed.run(lambda x: [x] * (1 + pdev.device_id()), table))
    assert all(type(row["row"]) is np.ndarray for row in rows)
    assert all(type(x) is np.ndarray for each in lists for x in each)
    assert_same([row["row"] for row in rows], np.eye(3))


def test_live_bytes_count_a_view_and_its_base_once(mixed):
    before = pdev.monitoring.read("live_bytes", device="strict:1")
    t = mixed.replicate(np.zeros(1000)) + 1
    half = pdev.stop_gradient(t[:500])
    assert pdev.monitoring.read("live_bytes", device="strict:1") - before == t.nbytes
    assert half.shape == (500,)


def test_a_dtype_that_the_standard_leaves_out(devices):
    pdev.register_device_type("numpy", "numpy")
    check_op(devices(["numpy:0"]), lambda x: x * x, parts_of([(3,)], "float16"))


def test_the_piece_sizes_name_constants_that_exist():
    for module, name in translating.PIECE_SIZES:
        assert type(getattr(sys.modules[module], name)) is int


def test_a_write_in_run_reaches_a_variable_and_no_other_tensor(mixed, devices):
    def fn(variable, tensor):
        variable[0] = tensor[0] = 7.0
        return tensor

    device = devices(["plain:0"])
    tensor = device.pack([np.zeros(2)])
    variable = pdev.Variable(tensor)
    check(device, device.run(fn, variable, tensor), [np.array([7.0, 0])])
    check(device, variable, [np.array([7.0, 0])])
    check(device, tensor, [np.zeros(2)])


def test_map_and_a_large_capture(mixed):
    table = np.arange(20_000)
    assert mixed.map(lambda i: int(table[i]), range(5)) == list(range(5))


def test_a_registered_kernel_is_written_in_numpy(mixed):
    softplus = pdev.register_op("softplus", lambda x: np.log1p(np.exp(x)).clip(0, 1))
    parts = parts_of([(2,), (3,), (0,)])
    check(mixed, softplus(mixed.pack(parts)), [np.log1p(np.exp(x)).clip(0, 1) for x in parts])


def test_a_registered_kernel_changes_only_a_copy(devices):
    device = devices(["strict:1"])
    x = device.pack([np.ones(2)])
    check(device, pdev.register_op("negate", lambda a: np.negative(a, out=a))(x), [-np.ones(2)])
    check(device, x, [np.ones(2)])


@pytest.mark.parametrize(
    ("fn", "error", "text"),
    [
        (lambda t: t.astype("float16"), TypeError, "lacks the dtype float16. Convert"),
        (lambda t: np.frexp(t)[0], NotImplementedError, "lacks frexp. Move"),
        (scipy.special.erf, NotImplementedError, "lacks the ufunc erf. Move"),
        (pdev.register_op("host", np.asarray), NotImplementedError, "lacks this op.* Move"),
    ],
)
def test_what_the_library_lacks_never_runs_on_the_cpu(mixed, fn, error, text):
    with pytest.raises(error, match=f"array_api_strict, on plain:0, {text}"):
        mixed.unpack(fn(mixed.shard(np.arange(6.0))))
    assert float(pdev.global_sum(mixed.device_ids)) == 3


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: np.cross(x[:, :3], x[:, 1:]),
        lambda x: np.roll(x, (1, 2), (0, 1)),
        lambda x: np.argwhere(x > 0),
        lambda x: np.unique(np.round(x), True, True, True),
        lambda x: np.histogram(x, 3),
        lambda x: np.nanpercentile(np.where(x > 1, np.nan, x), [40, 45], 1),
        lambda x: np.linspace(x[0], x[1], 3),
        lambda x: np.linspace(x[0] * 9, 20, 4, dtype=int),
        lambda x: np.ediff1d(x, to_end=7),
        lambda x: np.apply_along_axis(lambda row: row[::-1] * 2, 1, x),
        lambda x: np.pad(x, ((0, 3), (5, 1)), "reflect"),
        lambda x: np.delete(np.repeat(x, [1, 0, 2, 1], 1), [0, -1]),
        lambda x: np.linalg.solve(np.eye(4) * 9 + x[0], np.stack([x.T, -x.T])),
        lambda x: np.stack([f(x.astype("i1") * 9 - 1, k) for f in SHIFTS for k in (-1, 2, 8)]),
        lambda x: np.log(x, out=np.zeros_like(x), where=x > 0),
        lambda x: np.kron(np.cov(x), x),
        lambda x: np.fft.irfftn(np.fft.fft2(x)),
        lambda x: np.sort(np.maximum(x + 1j * x[::-1], 0.5j), None),
    ],
)
def test_functions_that_the_standard_does_not_have(mixed, fn):
    check_op(mixed, fn, parts_of([(3, 4), (2, 4), (5, 4)]))


def test_a_registered_kernel_can_write_into_a_numpy_array(mixed):
    def kernel(x):
        total, out = np.zeros(()), np.zeros(x.shape)
        np.add(x, 1, out=out)
        first = out[:1]
        first += x[:1]
        first += x[:1]
        np.sum(x, out=total)
        return out + total

    parts = parts_of([(2,), (3,), (1,)])
    check(mixed, pdev.register_op("into", kernel)(mixed.pack(parts)), list(map(kernel, parts)))


@pytest.mark.parametrize(
    "fill",
    [
        lambda x, out: np.einsum("ij->j", x, out=out),
        lambda x, out: np.nanmedian(x, 0, out),
        lambda x, out: np.quantile(x, 0.25, 0, out, False, "lower"),
        lambda x, out: np.std(x, 0, None, out, 1),
    ],
)
def test_a_registered_kernel_can_pass_out(mixed, fill):
    def kernel(x):
        out = np.full_like(x[0], 7, None, "C")
        fill(x, out)
        return out

    parts = parts_of([(3, 4), (2, 4), (5, 4)])
    check(mixed, pdev.register_op("out", kernel)(mixed.pack(parts)), list(map(kernel, parts)))


@pytest.mark.parametrize(
    ("hooks", "text"),
    [
        ({"from_host": np.copy}, "`from_host` must give the library's array, not ndarray"),
        ({"to_host": lambda array: None}, "`to_host` must give what `from_host` took"),
        ({"like_numpy": True}, "`like_numpy` is true, but"),
    ],
)
def test_a_mistaken_hook_is_named_at_the_start(hooks, text):
    pdev.register_device_type("hooked", SimpleNamespace(namespace="array_api_strict", **hooks))
    with pytest.raises(pdev.PlacementError, match=f"hooked:0 cannot use .*{text}"):
        pdev.ParallelDevice(["hooked:0"])


def test_a_library_that_raises_as_it_loads(tmp_path, monkeypatch):
    (tmp_path / "damaged_library.py").write_text("raise OSError('libfoo.so is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    pdev.register_device_type("damaged", "damaged_library")
    with pytest.raises(ImportError, match=r"damaged:0 cannot import .*Repair.*libfoo"):
        pdev.ParallelDevice(["damaged:0"])


SHAPE = (3, 4, 2)
keys = st.one_of(
    npst.basic_indices(SHAPE, allow_newaxis=True),
    st.lists(
        st.sampled_from(
            [1, slice(None), slice(9, None, -2), np.array([1, 0, 1]), np.array([[-1], [0]])]
        ),
        min_size=1,
        max_size=3,
    ).map(tuple),
    st.just((distinct(SHAPE[:2], bool), None, 0)),
)


@settings(max_examples=25)
@given(keys)
def test_reads_and_writes_by_index_with_no_write_in_place(mixed, key):
    def fn(x):
        x = x.copy()
        view = x[::-1, 1]
        x[key] = x[key] * 2 + distinct(np.empty(SHAPE)[key].shape)
        np.add.at(x, key, 1)
        view[1:] -= 3
        return x, view

    check_op(mixed, fn, parts_of([SHAPE] * 3))


def test_a_checkpoint_moves_between_types(mixed, device, tmp_path):
    whole = distinct((7, 2))
    pdev.save(tmp_path / "a", {"rows": mixed.shard(whole), "one": mixed.replicate(whole)})
    pdev.save(tmp_path / "b", pdev.load(tmp_path / "a", device, reshard=0))
    loaded = pdev.load(tmp_path / "b", mixed, reshard=0)
    check(mixed, loaded["rows"] + 1, np.array_split(whole + 1, 3))
    check(mixed, loaded["one"], whole)
    assert "strict:1" in repr(loaded["rows"])


def test_restart_refills_across_types(devices):
    device = devices(["plain:20", "cpu:20"])
    t = device.replicate(np.arange(3.0)) + 1
    for rank in (1, 0):
        device.synchronize()
        os.kill(device.pids[rank], signal.SIGKILL)
        with pytest.raises(pdev.DeviceLostError):
            device.synchronize()
        device.restart()
        assert_same(device.unpack(pdev.per_device(t) * 2), [[2.0, 4, 6]] * 2)
