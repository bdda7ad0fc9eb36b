"""What the tests of checkpoints share. Workers import this, so it leaves out pytest."""

import io
import json
import os
import signal
import zlib
from pathlib import Path

import fsspec
import numpy as np
from fsspec.implementations.local import LocalFileSystem

import parallel_device as pdev
from pdev_core.runtime.system.heap import heap

FIXTURES = Path(__file__).parent / "fixtures"
MANIFEST = "pdev-manifest.json"
ROWS = np.arange(12.0).reshape(6, 2)


def assert_identical(actual, expected):
    """One shape, dtype and content, down to the sign of a zero."""
    assert isinstance(actual, np.ndarray)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.hasobject:
        assert repr(actual.tolist()) == repr(expected.tolist())
    elif expected.dtype.char in "gG":  # these have bytes that mean nothing
        np.testing.assert_array_equal(actual, expected)
    else:
        assert actual.tobytes() == expected.tobytes()


def assert_parts(device, tensor, parts):
    assert tensor.device == device
    assert not tensor.replicated
    for actual, expected in zip(device.unpack(tensor), parts, strict=True):
        assert_identical(actual, np.asarray(expected))


def read_manifest(folder):
    return json.loads((folder / MANIFEST).read_text())


def write_manifest(folder, content):
    """With the right checksum, made as docs/internals/checkpoint-format.md says."""
    rest = {key: value for key, value in content.items() if key != "crc32"}
    body = (json.dumps(rest)[:-1] + ",\n").encode()
    (folder / MANIFEST).unlink(missing_ok=True)  # to truncate it would wait for the disk
    (folder / MANIFEST).write_bytes(body + b' "crc32": %d}\n' % zlib.crc32(body))


def assert_no_leftovers(folder):
    needed = [file["name"] for file in read_manifest(folder)["files"]]
    assert sorted(os.listdir(folder)) == sorted([MANIFEST, *needed])


def shared_addresses(*arrays):
    return np.array([heap._address_of(array) for array in arrays], int)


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


class WatchedFileSystem(LocalFileSystem):
    """Real local files, under watched://. Each process's `hook` hears of its reads and changes."""

    protocol = "watched"
    hook = staticmethod(lambda *event: None)

    def _open(self, path, mode="rb", **options):
        if "w" not in mode:
            file = super()._open(path, mode, **options)
            file.readinto = lambda to: self.hook("read", path, len(to)) or file.f.readinto(to)
            return file
        self.hook("create", path)
        file = super()._open(path, mode, **options)

        def write(data):
            for half in (data[: len(data) // 2], data[len(data) // 2 :]):
                self.hook("write", path)
                file.f.write(half)
                file.f.flush()

        file.write = write
        return file

    def mv(self, old, new):
        self.hook("rename", new)
        super().mv(old, new)

    def rm_file(self, path):
        self.hook("remove", path)
        super().rm_file(path)


class CallersFileSystem(WatchedFileSystem):
    """The same under callers://, but workers cannot have it, as if they were on another machine."""

    protocol = "callers"

    def __reduce__(self):
        raise TypeError("it stays in this process")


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


def set_hook(hook=lambda *event: None):
    WatchedFileSystem.hook = staticmethod(hook)


def kill(verb):
    os.kill(os.getpid(), signal.SIGKILL)


def fail_at(step, failure):
    """Call `failure` in place of this process's change number `step`, and of all after it."""
    changes = iter(range(step))

    def hook(verb, *_):
        if verb != "read" and next(changes, None) is None:
            failure(verb)

    set_hook(hook)


def register():
    for kind in (WatchedFileSystem, CallersFileSystem, ShelfFileSystem):
        fsspec.register_implementation(kind.protocol, kind, clobber=True)


register()
