"""The manifest: the one file that says which data files are the checkpoint, and what they hold."""

from __future__ import annotations

import json
import math
import re
import zlib
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from parallel_device._checkpoints import trees
from parallel_device._checkpoints.checksums import BLOCK_BYTES, DataFile
from parallel_device._checkpoints.dtypes import dtype_from_json, is_strings
from parallel_device._checkpoints.folder import Folder, damaged
from pdev_core.base.arrays import DType, Shape, stand_in
from pdev_core.base.errors import CheckpointError
from pdev_core.ops.random.streams import WORDS

MANIFEST = "pdev-manifest.json"
FORMAT, VERSION = "parallel-device checkpoint", 1
TYPES = ("array", "tensor", "variable", "generator")

_OWN_FILE = re.compile(r"pdev-([0-9a-f]{16})(?:-\d+\.npz|\.draft)")


def data_name(save_id: str, number: int) -> str:
    return f"pdev-{save_id}-{number}.npz"


def draft_name(save_id: str) -> str:
    return f"pdev-{save_id}.draft"


class Member(NamedTuple):
    """An array in an .npz file, and where its bytes lie there."""

    name: str
    offset: int
    size: int


class Part(NamedTuple):
    shape: Shape
    file: DataFile
    members: Sequence[Member]


class Stored:
    """A leaf that lies in the data files: one part, or one for each device."""

    def __init__(self, entry: Any, files: dict[str, DataFile]) -> None:
        self.type: str = entry["type"]
        self.per_device: bool = entry["kind"] == "per-device"
        self.trainable = bool(entry.get("trainable", True))
        self.dtype: DType = dtype_from_json(entry["dtype"])
        self.parts = [self._part(part, files[part["file"]]) for part in entry["parts"]]
        self.shapes = tuple(part.shape for part in self.parts)
        self.axis: int | None = entry.get("axis")  # It is there for a global array.
        is_axis = type(self.axis) is int and all(0 <= self.axis < len(s) for s in self.shapes)
        _require(self.axis is None or (is_axis and self.per_device), "a wrong axis")
        _require(self.type in TYPES, "an unknown type")
        _require(self.per_device or entry["kind"] == "replicated", "an unknown kind")
        several = self.per_device and self.type != "array"
        _require(bool(self.parts) if several else len(self.parts) == 1, "a wrong number of parts")
        is_state = self.dtype == "<u8" and set(self.shapes) == {(WORDS,)}
        _require(is_state or self.type != "generator", "a generator with a wrong state")

    def _part(self, entry: Any, file: DataFile) -> Part:
        shape = tuple(map(_count, entry["shape"]))
        members = [
            Member(member["name"], _count(member["offset"]), _count(member["size"]))
            for member in entry["members"]
        ]
        count, sizes = math.prod(shape), [member.size for member in members]
        if is_strings(self.dtype):
            fits = len(sizes) == 3 and sizes[::2] == [8 * (count + 1), count]
        else:
            fits = sizes == [count * self.dtype.itemsize]
        _require(fits, "a shape that does not match its size")
        inside = all(member.offset + member.size <= file.size for member in members)
        _require(inside, f"an array that is larger than {file.name}")
        stand_in(shape, f"V{self.dtype.itemsize}" if not count else bool)  # NumPy's own limits
        return Part(shape, file, members)


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise ValueError(f"it has {otherwise}")


def _count(value: Any) -> int:
    _require(type(value) is int and value >= 0, f"{value!r:.40} in place of a size")
    return int(value)


class Manifest:
    def __init__(self, content: Any) -> None:
        self.id = content["id"]
        self.files: dict[str, DataFile] = {}
        for entry in content["files"]:
            file = DataFile(entry["name"], _count(entry["size"]), list(entry["crc32"]))
            _require(save_id_of(file.name) == self.id, "a file name that no save gives")
            _require(len(file.crc32) == -(-file.size // BLOCK_BYTES), "too few or many checksums")
            self.files[file.name] = file
        stored = [Stored(entry, self.files) for entry in content["stored"]]
        used: Counter[str] = Counter()
        for part in (part for leaf in stored for part in leaf.parts):
            used[part.file.name] += sum(member.size for member in part.members)
            _require(used[part.file.name] <= part.file.size, f"more than {part.file.name} holds")
        self.tree = trees.from_json(content["tree"], stored)
        self.leaves = dict(trees.leaves(self.tree))


def save_id_of(name: str) -> str | None:
    match = _OWN_FILE.fullmatch(name)
    return match[1] if match else None


def is_draft(name: str) -> bool:
    return name == draft_name(save_id_of(name) or "")


# The text


def _last_line(body: bytes) -> bytes:
    return b' "crc32": %d}\n' % zlib.crc32(body)


def to_text(content: dict[str, Any]) -> bytes:
    """JSON with a line for each file and stored leaf, and a last one that checks the rest."""
    lines = []
    for key, value in {"format": FORMAT, "version": VERSION, **content}.items():
        if key in ("files", "stored"):
            text = "[" + ",".join(f"\n  {json.dumps(entry)}" for entry in value) + "]"
        else:
            text = json.dumps(value)
        lines.append(f'"{key}": {text},\n')
    body = ("{" + " ".join(lines)).encode()
    return body + _last_line(body)


def _from_text(text: bytes, url: str) -> Any:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged(url, f"is cut short or corrupted ({error})") from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise damaged(url, "is not a checkpoint's manifest")
    version = content.get("version")
    if type(version) is int and version > VERSION:
        raise CheckpointError(
            f"{url} has format {version}, which is newer than this parallel-device reads "
            f"({VERSION}). Upgrade parallel-device."
        )
    text = text.replace(b"\r\n", b"\n")  # as git may check it out
    body = text[: text.rfind(b"\n", 0, -1) + 1]
    if version != VERSION or text != body + _last_line(body):
        raise damaged(url, "is corrupted or was edited: it fails its checksum")
    return content


def parse(text: bytes, url: str) -> Manifest:
    content = _from_text(text, url)
    try:
        return Manifest(content)
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise damaged(url, f"is not a valid manifest ({type(error).__name__}: {error})") from None


def exists(folder: Folder) -> bool:
    return folder.size(MANIFEST) is not None


def read(folder: Folder) -> Manifest:
    text = folder.read_whole(MANIFEST)
    try:
        return parse(text, folder.url(MANIFEST))
    except CheckpointError:
        # Where a file is not replaced in one step, a crash can cut the manifest short. Its draft
        # is whole until then.
        for name in filter(is_draft, folder.names()):
            if (whole := folder.read_whole(name)).startswith(text):
                with suppress(CheckpointError):
                    return parse(whole, folder.url(name))
        raise
