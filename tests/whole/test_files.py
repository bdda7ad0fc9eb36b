"""Files that each format's own library wrote, and that it reads back."""

import io
import sys
import tracemalloc
import uuid

import fsspec
import h5py
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import xarray as xr
import zarr
from whole_tools import compare

import parallel_device as pdev
from helpers import distinct

A = distinct((23, 5, 3))


def in_hdf5(path, a):
    with h5py.File(path, "w") as file:
        file.create_dataset("deep/er/a", data=a, chunks=(4, 2, 3), compression="gzip")


WRITERS = {
    "a.npy": np.save,
    "fortran.npy": lambda path, a: np.save(path, np.asfortranarray(a)),
    "big-endian.NPY": lambda path, a: np.save(path.open("wb"), a.astype(">f8")),
    "a.h5": in_hdf5,
    "big-endian.HDF5": lambda path, a: in_hdf5(path, a.astype(">f8")),
    "two.zarr": lambda path, a: zarr.create_array(path, data=a, chunks=(5, 2, 2), zarr_format=2),
    "three.zarr": lambda path, a: zarr.create_array(path, name="g/a", data=a, chunks=(7, 5, 1)),
    "a.safetensors": lambda path, a: safetensors.numpy.save_file({"a": a}, path),
}


@pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
@pytest.mark.parametrize("name", WRITERS)
def test_reading(devices, tmp_path, name):
    WRITERS[name](tmp_path / name, A)
    remote = f"memory://{uuid.uuid4()}/{name}"
    fsspec.filesystem("memory").put(str(tmp_path / name), remote, recursive=True)
    for path in (tmp_path / name, f"file://{tmp_path / name}/", remote):
        for axis in (0, 1, -1):
            x = pdev.read(path, axis=axis, device=devices(3))
            assert x.split == axis % 3
            compare(x, A)
    with devices(2):
        compare(pdev.read(tmp_path / name, dtype="f4"), A.astype("f4"))


@pytest.mark.parametrize("shape", [(5, 23, 3), (30, 5, 3)])
def test_a_device_that_has_another_array_at_the_path_gets_the_hosts(device, shape):
    path = f"memory://{uuid.uuid4()}/a.npy"
    device.run(pdev.write, path, np.zeros(shape))
    pdev.write(path, A)
    compare(pdev.read(path, device=device), A)


def test_several_arrays_and_their_keys(device, tmp_path):
    halves = A.astype(ml_dtypes.bfloat16)
    path = tmp_path / "w.safetensors"
    safetensors.numpy.save_file({"h.0/w": halves, "b": A[0, 0], "step": np.array(3)}, path)
    with device:
        found = pdev.read(path, dtype="float32", axis=1)
        compare(
            [found["h.0/w"], found["b"], found["step"]],
            [halves.astype("f4"), A[0, 0].astype("f4"), np.float32(3)],
        )
        with pytest.raises(TypeError, match='dtype="float32"'):
            pdev.read(path, "h.0/w")
        with pytest.raises(KeyError, match=r"no 'c'.*'b'"):
            pdev.read(path, "c")


@pytest.mark.parametrize("name", ["a.npy", "a.h5", "a.safetensors", "two.zarr"])
def test_a_damaged_file_is_named(device, tmp_path, name):
    WRITERS[name](tmp_path / name, A)
    victim = tmp_path / name / "1.0.0" if name.endswith("zarr") else tmp_path / name
    victim.write_bytes(victim.read_bytes()[:-20])
    with pytest.raises(OSError, match=f"{name} is damaged"):
        pdev.read(tmp_path / name, device=device)


def test_what_cannot_be_read(device, tmp_path, monkeypatch):
    np.save(tmp_path / "pickle.npy", np.array([print]))
    packed = xr.Dataset({"t": ("x", A.ravel())})
    packed.to_zarr(
        tmp_path / "p.zarr",
        encoding={"t": {"scale_factor": 0.01, "dtype": "i2", "_FillValue": -1}},
        consolidated=False,
    )
    in_hdf5(tmp_path / "a.h5", A)
    monkeypatch.setitem(sys.modules, "h5py", None)
    for name, error, text in [
        ("pickle.npy", TypeError, "dtype object"),
        ("p.zarr", ValueError, "with xarray"),
        ("a.h5", ImportError, "extra `h5py`"),
        ("none.npy", FileNotFoundError, "none.npy"),
        ("a.csv", ValueError, r"\.npy"),
    ]:
        with pytest.raises(error, match=text):
            pdev.read(tmp_path / name, device=device)


def read_back(path, key):
    if path.endswith(".zarr"):
        return zarr.open(path, path=key, mode="r")[...]
    with fsspec.open(path) as file:
        return np.load(file) if path.endswith(".npy") else h5py.File(file)[key or "data"][...]


@pytest.mark.parametrize("name", ["a.npy", "a.h5", "a.zarr"])
@pytest.mark.parametrize("is_local", [True, False])
def test_writing(devices, tmp_path, name, is_local):
    path = f"{tmp_path if is_local else f'memory://{uuid.uuid4()}'}/new/{name}"
    device = devices(3)
    for a, axis in [(A, 0), (A[:2] > 0, 1), (A[:0], 0), (A.astype("c8"), 2)]:
        pdev.write(path, device.distribute(a, axis, [0, a.shape[axis], 0]))
        compare(read_back(path, None), a)
    if name != "a.npy":
        path = path.replace("/a.", "/b.")
        pdev.write(path, {"one": device.distribute(A), "g": {"two": device.replicate(2.0)}})
        pdev.write(path, device.distribute(-A), "one")
        compare([read_back(path, "one"), read_back(path, "g/two")], [-A, np.float64(2)])


@pytest.mark.parametrize("name", ["a.npy", "a.h5", "a.zarr"])
def test_a_write_that_fails_leaves_what_was_there(device, tmp_path, name):
    path, x = str(tmp_path / name), device.distribute(A)
    pdev.write(path, x)
    with pytest.raises(IndexError):
        pdev.write(path, x[device.distribute([0, 99])])
    compare(read_back(path, None), A)
    assert [one.name for one in tmp_path.iterdir()] == [name]


def test_a_folder_that_is_no_zarr_is_left_alone(device, tmp_path):
    (tmp_path / "a.zarr").mkdir()
    (tmp_path / "a.zarr" / "thesis.txt").touch()
    with pytest.raises(FileExistsError):
        pdev.write(tmp_path / "a.zarr", device.distribute(A))


def test_open_arrays_are_sent_piece_by_piece(device, tmp_path, monkeypatch):
    monkeypatch.setattr("pdev_collectives.whole.making.SLAB_BYTES", 500)
    in_hdf5(tmp_path / "a.h5", A)
    with h5py.File(tmp_path / "a.h5") as file:
        for source in (file["deep/er/a"], zarr.array(A, chunks=(3, 5, 3))):
            monkeypatch.setattr(type(source), "__array__", lambda *_: pytest.fail("read whole"))
            compare([device.distribute(source, 1), device.gather(device.shard(source))], [A, A])


@pytest.mark.parametrize("name", ["a.zarr", "a.h5"])
def test_a_dict_is_written_whole_or_not_at_all(device, tmp_path, name):
    x = device.distribute(A)
    pdev.write(tmp_path / name, {"u": x, "v": x})
    with pytest.raises(TypeError):
        pdev.write(tmp_path / name, {"u": x + 1, "v": object()})
    compare(pdev.read(tmp_path / name, "u"), A)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("version", [2, 3])
def test_an_array_that_is_replaced_keeps_its_labels(device, tmp_path, version):
    path, counts = tmp_path / "a.zarr", np.arange(12).reshape(4, 3)
    xr.Dataset({"u": (("t", "x"), counts / 2, {"units": "m"})}).to_zarr(path, zarr_format=version)
    pdev.write(path / "u", device.distribute(counts))
    pdev.write(path, device.distribute(xr.DataArray(counts[0], dims="x")), "v")
    expected = xr.Dataset({"u": (("t", "x"), counts, {"units": "m"}), "v": ("x", counts[0])})
    xr.testing.assert_identical(xr.open_zarr(path).load(), expected)


def test_a_file_keeps_its_attributes_its_mode_and_its_links(device, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("u", data=A).attrs.update(units="m", scale_factor=2.0)
    (tmp_path / "a.h5").chmod(0o640)
    (tmp_path / "link.h5").symlink_to("a.h5")
    pdev.write(tmp_path / "link.h5", device.distribute(A + 1), "u")
    assert (tmp_path / "a.h5").stat().st_mode & 0o777 == 0o640
    with h5py.File(tmp_path / "a.h5") as file:
        assert dict(file["u"].attrs) == {"units": "m"} and np.array_equal(file["u"], A + 1)


@pytest.mark.filterwarnings("ignore:unclosed file:ResourceWarning")  # fsspec leaks its block files.
@pytest.mark.parametrize("name", ["a.npy", "a.h5", "a.zarr"])
@pytest.mark.parametrize(
    "cache", ["blockcache", "filecache", "simplecache", "simplecache::filecache"]
)
def test_a_cache_never_hides_a_later_write(device, tmp_path, cache, name):
    cached, key = f"{cache}::file://{tmp_path / name}", None if name == "a.npy" else "u"
    for number, path in enumerate([cached, cached, tmp_path / name, cached]):
        a = A[: 20 + number // 2] + number
        pdev.write(path, device.distribute(a), key)
        compare([pdev.read(cached, one, device=device) for one in (key, None)], [a, a])


@pytest.mark.parametrize("is_lasting", [False, True])
def test_a_cache_still_serves_a_file_that_has_not_changed(
    device, tmp_path, monkeypatch, is_lasting
):
    if is_lasting:
        options = {"cache_storage": str(tmp_path)}
        monkeypatch.setitem(fsspec.config.conf, "simplecache", options)
    source, fetched = type(fsspec.filesystem("memory")), []
    get_file, path = source.get_file, f"memory://{uuid.uuid4()}/a.npy"
    monkeypatch.setattr(source, "get_file", lambda *args: fetched.append(get_file(*args)))
    for number in (1, 2):
        pdev.write(path, A * number)
        for _ in range(2):
            compare(pdev.read(f"simplecache::{path}", device=device), A * number)
        assert len(fetched) == number


@pytest.mark.parametrize(
    ("a", "dtype"),
    [(["a", "bcd", "ef"], str), ([100, 22222, 3], "S"), (np.arange(3).astype("M8[D]"), "M8")],
)
def test_a_dtype_with_no_length_or_unit_takes_the_files(device, tmp_path, a, dtype):
    np.save(tmp_path / "a.npy", a)
    found = np.asarray(pdev.read(tmp_path / "a.npy", dtype=dtype, device=device))
    np.testing.assert_array_equal(found, np.asarray(a).astype(dtype), strict=True)


@pytest.mark.parametrize("name", ["a.zarr", "a.h5"])
def test_numbers_as_keys(device, tmp_path, name):
    pdev.write(tmp_path / name, {0: {"w": A}, 1: -A})
    found = pdev.read(tmp_path / name, device=device)
    assert list(found) == ["0/w", "1"]
    compare(list(found.values()), [A, -A])


@pytest.mark.parametrize("name", ["a.zarr", "a.h5"])
@pytest.mark.parametrize("arrays", [{0: A, "0": -A}, {"a": {"b": A}, "a/b": -A}, {"a": A, "/a": A}])
def test_two_arrays_with_one_key_are_refused(tmp_path, name, arrays):
    with pytest.raises(ValueError, match="two arrays have the key"):
        pdev.write(tmp_path / name, arrays)
    assert not list(tmp_path.iterdir())


def test_a_dtype_that_a_format_or_numpy_lacks_is_named(device, tmp_path):
    path = tmp_path / "w.safetensors"
    safetensors.numpy.save_file({"small": A.astype(ml_dtypes.float8_e4m3fn), "w": A}, path)
    compare(pdev.read(path, "w", device=device), A)
    with pytest.raises(TypeError, match=r"'small' in .* is F8_E4M3"):
        pdev.read(path, device=device)
    for dtype in ("U3", "T", "M8[s]"):
        with pytest.raises(TypeError, match=r"a\.h5: convert it, or use \.zarr"):
            pdev.write(tmp_path / "a.h5", device.distribute(np.arange(4).astype(dtype)))
    assert not (tmp_path / "a.h5").exists()


def test_numpys_save_holds_only_a_few_rows(device, tmp_path):
    x = pdev.arange(12e6, distribute=0, device=device).reshape(-1, 1000).T
    tracemalloc.start()
    np.save(tmp_path / "a", x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 2
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), x)
    with open(tmp_path / "b.npy", "w+b") as file:
        np.save(file, device.distribute(A)[:0])
        np.save(file, device.distribute(A, 1))
        file.seek(0)
        compare([np.load(file), np.load(file)], [A[:0], A])
    with pytest.raises(IndexError):
        np.save(tmp_path / "b.npy", device.distribute(A)[device.distribute([0, 10**6])])
    assert np.load(tmp_path / "b.npy").shape == A[:0].shape


def test_an_array_of_few_long_rows_is_written_once(device, monkeypatch):
    monkeypatch.setattr("pdev_collectives.whole.making.SLAB_BYTES", 500)
    a, expected = np.arange(2000.0).reshape(2, 1000), io.BytesIO()
    np.save(expected, a)
    pdev.write("memory://wide.npy", device.distribute(a, 1))
    with fsspec.open("memory://wide.npy") as file:
        assert file.read() == expected.getvalue()
