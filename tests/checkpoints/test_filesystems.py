"""Paths as people type them, on each sort of filesystem."""

import io
import os
import pathlib
import shutil

import fsspec
import numpy as np
import pytest
from checkpoint_tools import assert_identical, assert_parts, set_hook

import parallel_device as pdev
from helpers import program, run_python

ROWS = np.arange(12.0).reshape(6, 2)


class ShelfFileSystem(fsspec.AbstractFileSystem):
    """The least that a user would write. It cannot rename, and a write shows as it is made."""

    protocol = "shelf"
    files = {}  # noqa: RUF012
    writes_left = float("inf")

    def ls(self, path, detail=True, **options):
        found = {}
        for name, data in self.files.items():
            if name == path:
                found[name] = {"name": name, "type": "file", "size": len(data)}
            elif name.startswith(f"{path}/" if path else ""):
                inner = "/".join(name.split("/")[: path.count("/") + 1 + bool(path)])
                kind = "file" if inner == name else "directory"
                found[inner] = {"name": inner, "type": kind, "size": len(data)}
        if not found:
            raise FileNotFoundError(path)
        return list(found.values()) if detail else list(found)

    def _open(self, path, mode="rb", **options):
        if mode == "rb":
            file = io.BytesIO(self.files[path])
            file.size = len(self.files[path])
            return file
        self.files[path] = b""

        class Appender(io.RawIOBase):
            def write(_, data):
                ShelfFileSystem.writes_left -= 1
                if self.writes_left < 0:
                    self.files[path] += bytes(data[: len(data) // 2])
                    raise ConnectionError("the shelf is gone")
                self.files[path] += bytes(data)

        return Appender()

    def _rm(self, path):
        del self.files[path]


fsspec.register_implementation("shelf", ShelfFileSystem, clobber=True)


def exercise(url, device, other):
    manager = pdev.CheckpointManager(url, keep=2)
    assert manager.latest_step is None
    for step in (1, 2, 3, 3):
        manager.save(step, {"x": device.shard(ROWS * step), "w": device.replicate(ROWS), "n": ROWS})
    assert manager.steps == [2, 3]
    loaded = pdev.load(f"{url}/step-3/", other, reshard=0)
    assert_parts(other, loaded["x"], np.array_split(ROWS * 3, len(other)))
    assert_identical(loaded["w"].numpy(), ROWS)
    assert_identical(pdev.CheckpointReader(f"{url}/step-2")["x"][1], ROWS[3:] * 2)
    fs, root = fsspec.url_to_fs(url)
    assert len(fs.find(root)) == 2 * 4  # a manifest, the host's file, and one for each device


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
    finally:
        set_hook()
        device.run(lose_sight, False)
    relayed = {event for event in seen if event[1].endswith(".npz")}
    assert relayed == {(verb, "-2.npz") for verb in ("create", "write", "read")}


S3_PROGRAM = """
    import fsspec
    from moto.server import ThreadedMotoServer
    from checkpoint_tools import assert_parts
    from test_filesystems import exercise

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
    device = pdev.ParallelDevice(2)
    exercise("s3://bucket/runs", device, pdev.ParallelDevice(1))

    # The devices send their own parts, here in more than one upload each.
    opened, original = [], s3._open
    s3._open = lambda path, **options: opened.append(path) or original(path, **options)
    big = np.arange(2_400_000)
    pdev.save("s3://bucket", device.shard(big))
    assert opened and not any(path.endswith(".npz") for path in opened)
    assert_parts(device, pdev.load("s3://bucket", device), np.split(big, 2))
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
