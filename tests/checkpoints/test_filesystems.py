"""Paths as people type them, on each sort of filesystem."""

import functools
import http.server
import os
import pathlib
import shutil
import threading

import fsspec
import numpy as np
import pytest
from checkpoint_tools import (
    ROWS,
    ShelfFileSystem,
    assert_identical,
    assert_parts,
    exercise,
    set_hook,
)

import parallel_device as pdev
from helpers import program, run_python


@pytest.mark.parametrize("url", ["memory://runs/a", "shelf://runs/a", "file://{}/runs/a"])
def test_filesystems(url, tmp_path, device, devices):
    exercise(url.format(tmp_path), device, devices(3))


def test_a_scheme_whose_class_is_local_to_a_function(device, devices):
    class Private(ShelfFileSystem):
        protocol = "private"
        files = {}  # noqa: RUF012

    fsspec.register_implementation("private", Private, clobber=True)
    exercise("private://runs", device, devices(1))


def test_a_manifest_that_is_cut_as_it_is_replaced_loses_nothing(device):
    outcomes = []
    for writes in range(5):
        url = f"shelf://torn-{writes}"
        pdev.save(url, device.shard(ROWS))
        ShelfFileSystem.writes_left = writes
        try:
            pdev.save(url, device.shard(-ROWS))
        except pdev.CheckpointError as error:
            assert "the shelf is gone" in str(error)
        finally:
            ShelfFileSystem.writes_left = float("inf")
        whole = pdev.load(url, reshard=0).numpy()
        assert_identical(np.abs(whole), ROWS)
        outcomes.append(set(np.sign(whole[1:]).flat))
        pdev.save(url, 0)
        assert fsspec.filesystem("shelf").find(url) == [f"torn-{writes}/pdev-manifest.json"]
    # Two data files, the draft, and the manifest.
    assert outcomes == [{1}, {1}, {1}, {-1}, {-1}]


def test_a_manifest_that_cannot_be_read_for_now_keeps_its_files(monkeypatch):
    pdev.save("shelf://other", -ROWS)
    pdev.save("shelf://flaky", ROWS)
    files, opener = ShelfFileSystem.files, ShelfFileSystem._open
    (data,) = [name for name in files if name.startswith("other/") and name.endswith(".npz")]
    # What a save leaves if it is killed just before it replaces the manifest.
    files[data.replace("other", "flaky")] = files[data]
    draft = data.replace("other", "flaky").replace("-0.npz", ".draft")
    files[draft] = files["other/pdev-manifest.json"]

    def flaky(self, path, mode="rb", **options):
        if path.endswith(".json"):
            raise ConnectionError("try again")
        return opener(self, path, mode, **options)

    with monkeypatch.context() as patch, pytest.raises(pdev.CheckpointError, match="try again"):
        patch.setattr(ShelfFileSystem, "_open", flaky)
        pdev.save("shelf://flaky", 0)
    assert_identical(pdev.load("shelf://flaky"), ROWS)


@pytest.mark.parametrize("arrives", ["at once", "late"])
def test_a_connection_that_is_lost_as_the_manifest_is_sent(monkeypatch, arrives):
    url, files, opener = f"shelf://lost {arrives}", ShelfFileSystem.files, ShelfFileSystem._open
    manifest, sent = f"lost {arrives}/pdev-manifest.json", []

    def lose(self, path, mode="rb", **options):
        if path == manifest and mode == "wb":
            sent.extend(files[name] for name in self.find(url) if name.endswith(".draft"))
        if path == manifest and sent and (mode == "wb" or arrives == "at once"):
            raise TimeoutError("no answer")
        return opener(self, path, mode, **options)

    pdev.save(url, ROWS)
    with monkeypatch.context() as patch, pytest.raises(pdev.CheckpointError, match="no answer"):
        patch.setattr(ShelfFileSystem, "_open", lose)
        pdev.save(url, -ROWS)
    assert_identical(pdev.load(url), ROWS)
    (files[manifest],) = sent
    assert_identical(pdev.load(url), -ROWS)


def test_a_manifest_from_a_cache_takes_no_files_with_it(tmp_path, device):
    cached = f"simplecache::file://{tmp_path}"
    pdev.save(tmp_path, ROWS)
    pdev.load(cached)
    pdev.save(tmp_path, -ROWS)
    with pytest.raises(IndexError):
        pdev.save(cached, device.shard(ROWS)[device.pack([[0], [9]])])
    assert_identical(pdev.load(tmp_path), -ROWS)


def test_a_damaged_manifest_is_not_replaced_by_another_saves_draft():
    files = ShelfFileSystem.files
    pdev.save("shelf://stale", "old")
    stale = files["stale/pdev-manifest.json"]
    pdev.save("shelf://stale", "new")
    files[f"stale/pdev-{'0' * 16}.draft"] = stale
    files["stale/pdev-manifest.json"] += b"?"
    with pytest.raises(pdev.CheckpointError, match="corrupted"):
        pdev.load("shelf://stale")


def test_devices_write_and_read_their_own_parts(tmp_path, device):
    seen = []
    set_hook(lambda verb, path, *size: seen.append(path))
    try:
        pdev.save(f"watched://{tmp_path}", [device.shard(ROWS), device.replicate(ROWS)])
        assert_parts(device, pdev.load(f"watched://{tmp_path}", device)[0], np.split(ROWS, 2))
    finally:
        set_hook()
    assert {os.path.splitext(path)[1] for path in seen} == {".draft", ".json"}


def test_one_device_reaches_the_path_and_one_does_not(tmp_path, device):
    def lose_sight(blind):
        from checkpoint_tools import WatchedFileSystem

        if pdev.device_id() == 1:
            WatchedFileSystem.info = None if blind else WatchedFileSystem.__base__.info

    seen = set()
    set_hook(lambda verb, path, *size: seen.add((verb, path[-6:])))
    device.run(lose_sight, True)
    try:
        pdev.save(f"watched://{tmp_path}", device.shard(ROWS))
        assert_parts(device, pdev.load(f"watched://{tmp_path}", device), np.split(ROWS, 2))
        relayed = {event for event in seen if event[1].endswith(".npz")}
        pdev.save(tmp_path, device.replicate(ROWS))
        assert_parts(
            device, pdev.per_device(pdev.load(f"watched://{tmp_path}", device)), [ROWS] * 2
        )
    finally:
        set_hook()
        device.run(lose_sight, False)
    assert relayed == {(verb, "-2.npz") for verb in ("create", "write", "read")}


S3_PROGRAM = """
    device = pdev.ParallelDevice(2)
    device.device_ids  # the workers start while moto is imported

    import fsspec
    from moto.server import ThreadedMotoServer
    from checkpoint_tools import assert_parts, exercise

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    fsspec.config.conf["s3"] = {
        "key": "test",
        "secret": "test",
        "endpoint_url": "http://127.0.0.1:%d" % server.get_host_and_port()[1],
        "client_kwargs": {"region_name": "eu-west-1"},
    }
    s3 = fsspec.filesystem("s3")
    s3.mkdir("bucket")
    exercise("s3://bucket/runs", device, pdev.ParallelDevice(1))

    # The devices send their own parts, here in more than one upload each.
    opened, original = [], s3._open
    s3._open = lambda path, **options: opened.append(path) or original(path, **options)
    big = np.arange(2_400_000)
    pdev.save("s3://bucket", device.shard(big))
    assert opened and not any(path.endswith(".npz") for path in opened)
    assert_parts(device, pdev.load("s3://bucket", device), np.split(big, 2))

    import pytest
    graph = pdev.function(lambda x: x + 1).trace(pdev.ones(2))
    for url in ("s3://bukcet/run", "blockcache::s3://bukcet/run"):
        for use in (lambda url: pdev.save(url, 1), pdev.CheckpointManager, pdev.load, graph.save):
            with pytest.raises(pdev.CheckpointError, match="there is no bucket 'bukcet'"):
                use(url)
        for suffix in (".npy", ".zarr", ".h5"):
            with pytest.raises(FileNotFoundError, match="there is no bucket 'bukcet'"):
                pdev.write(url + suffix, big[:3])
    assert s3.ls("", refresh=True) == ["bucket"]

    graph.save("s3://bucket/new/lr::3[a]")
    assert s3.find("bucket/new") == ["bucket/new/lr::3[a]"]
    for count in (4, 4, 6):
        rows = np.random.rand(count)
        pdev.save("blockcache::s3://bucket/cached", device.shard(rows))
        assert_parts(device, pdev.load("blockcache::s3://bucket/cached", device), np.split(rows, 2))
        for name in ("x.npy", "x.zarr"):
            pdev.write(f"s3://bucket/{name}", rows)
            found = pdev.read(f"simplecache::s3://bucket/{name}", device=device)
            assert np.array_equal(found, rows)
    server.stop()
"""


def test_s3(tmp_path):
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(tmp_path),
        "PYTHONPATH": os.pathsep.join(map(str, pathlib.Path(__file__).parents[:2])),
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "eu-west-1",
    }
    run_python("-c", program(S3_PROGRAM), env=environment)


@pytest.mark.parametrize(
    "spelling",
    ["{}/a", "{}/a/", "a", "./a", "~/a", "a/pdev-manifest.json", "a/../a", pathlib.Path("~/a")],
)
def test_spellings_of_one_folder(tmp_path, monkeypatch, device, spelling):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    pdev.save(tmp_path / "a", 0)
    path = spelling.format(tmp_path) if isinstance(spelling, str) else spelling
    pdev.save(path, device.shard(ROWS))
    for where in (path, tmp_path / "a"):
        assert_parts(device, pdev.load(where, device), np.split(ROWS, 2))
    assert os.listdir(tmp_path) == ["a"]


@pytest.mark.parametrize("name", ["run[1]", "a b*?", "данные.npz", "{x}#%20", "lr::3", "new/a/b"])
def test_odd_names_are_only_names(tmp_path, device, name):
    for _ in range(2):
        pdev.save(tmp_path / name, device.shard(ROWS))
    assert len(os.listdir(tmp_path / name)) == 3
    assert_identical(pdev.load(tmp_path / name, reshard=0).numpy(), ROWS)


def adding(number):
    return pdev.function(lambda x: x + np.full(2, number)).trace(pdev.ones(2))


@pytest.mark.parametrize("scheme", ["", "file://", "memory://"])
@pytest.mark.parametrize("name", ["run[1]", "a*", "lr::3"])
def test_odd_names_of_graphs_and_arrays(tmp_path, device, scheme, name):
    files, url = fsspec.filesystem(scheme[:-3] or "file"), f"{scheme}{tmp_path}/{name}"
    for number in (1.0, 2.0):
        adding(number).save(url)
        assert np.asarray(pdev.load_function(url)(pdev.ones(2))).tolist() == [1 + number] * 2
        for suffix in (".npy", ".zarr"):
            pdev.write(url + suffix, ROWS * number)
            assert_identical(np.asarray(pdev.read(url + suffix, device=device)), ROWS * number)
    found = sorted(map(os.path.basename, files.ls(str(tmp_path), detail=False)))
    assert found == [name, f"{name}.npy", f"{name}.zarr"]


@pytest.mark.parametrize("cache", ["blockcache", "filecache", "simplecache"])
@pytest.mark.filterwarnings("ignore:unclosed file:ResourceWarning")  # fsspec leaks its block files.
def test_a_cache_never_hides_a_later_save(tmp_path, device, cache):
    cached = f"{cache}::file://{tmp_path}"
    for number, folder in enumerate([cached, cached, tmp_path, cached]):
        rows = np.tile(ROWS, number + 1)
        pdev.save(f"{folder}/a", device.shard(rows))
        assert_parts(device, pdev.load(f"{cached}/a", device), np.split(rows, 2))
        adding(float(number)).save(f"{folder}/f")
        assert float(pdev.load_function(f"{cached}/f")(pdev.ones(2))[0]) == 1 + number
    assert len(os.listdir(tmp_path / "a")) == 3


@pytest.fixture
def served(tmp_path):
    """The URL of `tmp_path` on Python's own server, which ignores Range, and the requests to it."""
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *args):
            requests.append((self.command, self.path))

    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.handle_error = lambda *args: None  # A client may hang up early.
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


def test_a_server_that_ignores_ranges(tmp_path, device, served):
    url, requests = served
    big = np.arange(4_000_000)
    pdev.save(tmp_path / "a", device.shard(big))
    assert_parts(device, pdev.load(f"{url}/a", device), np.split(big, 2))
    fetched = [path for verb, path in requests if verb == "GET" and path.endswith(".npz")]
    assert max(map(fetched.count, fetched)) == 2  # a probe and a download, and not one per piece
    assert_identical(pdev.CheckpointReader(f"{url}/a")[""][1], big[2_000_000:])

    for name in ("x.npy", "x.h5"):
        pdev.write(tmp_path / name, big)
        assert_identical(np.asarray(pdev.read(f"{url}/{name}", device=device)), big)
    adding(2.0).save(tmp_path / "f")
    assert float(pdev.load_function(f"{url}/f")(pdev.ones(2))[0]) == 3


def test_a_manager_stays_where_it_was_made(tmp_path, monkeypatch, device):
    monkeypatch.chdir(tmp_path)
    manager = pdev.CheckpointManager("runs")
    monkeypatch.chdir("/")
    manager.save(1, device.shard(ROWS))
    assert os.listdir(tmp_path / "runs") == ["step-1"]


def test_a_checkpoint_can_be_moved_and_zipped(tmp_path, device):
    pdev.save(tmp_path / "a", device.shard(ROWS))
    shutil.make_archive(tmp_path / "packed", "zip", tmp_path, "a")
    (tmp_path / "a").rename(tmp_path / "b")
    for path in (tmp_path / "b", f"zip://a::{tmp_path}/packed.zip"):
        assert_parts(device, pdev.load(path, device), np.split(ROWS, 2))
