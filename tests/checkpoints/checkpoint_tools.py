"""What the tests of checkpoints share."""

import json
import os
import zlib
from pathlib import Path

import numpy as np
from fsspec.implementations.local import LocalFileSystem

FIXTURES = Path(__file__).parent / "fixtures"
MANIFEST = "pdev-manifest.json"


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
    """With the right checksum, made as docs/checkpoint-format.md says."""
    rest = {key: value for key, value in content.items() if key != "crc32"}
    body = (json.dumps(rest)[:-1] + ",\n").encode()
    (folder / MANIFEST).write_bytes(body + b' "crc32": %d}\n' % zlib.crc32(body))


def assert_no_leftovers(folder):
    needed = [file["name"] for file in read_manifest(folder)["files"]]
    assert sorted(os.listdir(folder)) == sorted([MANIFEST, *needed])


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


def set_hook(hook=lambda *event: None):
    WatchedFileSystem.hook = staticmethod(hook)


def fail_at(step, failure):
    """Call `failure` in place of this process's change number `step`, and of all after it."""
    changes = iter(range(step))

    def hook(verb, *_):
        if verb != "read" and next(changes, None) is None:
            failure(verb)

    set_hook(hook)


def register():
    import fsspec

    for kind in (WatchedFileSystem, CallersFileSystem):
        fsspec.register_implementation(kind.protocol, kind, clobber=True)


register()
