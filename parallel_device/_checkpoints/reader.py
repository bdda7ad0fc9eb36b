"""`CheckpointReader`: one key at a time, on the host, from our format or TensorFlow's."""

from __future__ import annotations

import copy
import difflib
from collections import Counter
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from parallel_device._checkpoints import finding, manifest, reading
from parallel_device._checkpoints.checksums import CheckedReader, check_sizes
from parallel_device._checkpoints.folder import Folder, PathLike
from parallel_device._checkpoints.manifest import Stored
from pdev_core.base.arrays import DType, Shape
from pdev_core.base.errors import CheckpointError
from pdev_core.base.trees import Path


class Entry(Protocol):
    kind: str
    shapes: tuple[Shape, ...]

    @property
    def dtype(self) -> DType: ...

    @property
    def dtype_name(self) -> str:
        """There is a name even where NumPy has no such dtype."""

    def read(self) -> Any: ...


class _StoredEntry:
    def __init__(self, reader: CheckedReader, stored: Stored) -> None:
        self._reader, self._stored = reader, stored
        self.shapes, self.dtype, self.dtype_name = stored.shapes, stored.dtype, str(stored.dtype)
        spread = "per-device" if stored.per_device else "replicated"
        self.kind = "array" if stored.type == "array" else f"{spread} {stored.type}"

    def read(self) -> Any:
        stored = self._stored
        check_sizes(self._reader.folder, [part.file for part in stored.parts])
        arrays = reading.read_parts(self._reader, [stored])
        return arrays if stored.per_device else arrays[0]


class _ValueEntry:
    def __init__(self, value: Any) -> None:
        try:
            array = np.asarray(value)
        except ValueError:  # a ragged list
            array = np.empty(len(value), object)
        self._value = value
        self.kind = "NumPy generator" if isinstance(value, np.random.Generator) else "value"
        self.shapes: tuple[Shape, ...] = (array.shape,)
        self.dtype, self.dtype_name = array.dtype, str(array.dtype)

    def read(self) -> Any:
        return copy.deepcopy(self._value)


def _key(path: Path) -> Any:
    if len(path) == 1 and not isinstance(path[0], tuple):
        return path[0]
    return "/".join(map(str, path))


class CheckpointReader:
    """Reads a checkpoint's values one at a time, as NumPy arrays, with no device.

    It also opens a TensorFlow V2 checkpoint, by its prefix, its folder or its `.index` file.
    """

    def __init__(self, path: PathLike) -> None:
        where = Folder.at(path)
        self._url = where.url()
        self._entries: dict[Any, Entry] = {}
        self._by_path: dict[Path, Entry] = {}
        if folder := finding.find_ours(where):
            self._open_ours(folder)
        elif found := finding.find_tensorflows(where):
            from parallel_device._checkpoints import tensorflow  # its libraries are an extra

            self._entries.update(tensorflow.read_entries(*found))
        else:
            raise finding.not_found(where)

    def _open_ours(self, folder: Folder) -> None:
        leaves, reader = manifest.read(folder).leaves, CheckedReader(folder)
        uses = Counter(map(_key, leaves))
        for path, leaf in leaves.items():
            entry = _StoredEntry(reader, leaf) if isinstance(leaf, Stored) else _ValueEntry(leaf)
            is_clear = uses[_key(path)] == 1 or path == (_key(path),)
            self._entries[_key(path) if is_clear else path] = self._by_path[path] = entry

    def __repr__(self) -> str:
        return f"<CheckpointReader of {self._url}, with {len(self)} keys>"

    def keys(self) -> list[Any]:
        """A nested leaf's key is its path joined by "/", or a tuple where two would be the same."""
        return list(self._entries)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, key: Any) -> bool:
        return key in self._entries or key in self._by_path

    def _entry(self, key: Any) -> Entry:
        if key not in self:
            names = {str(known): known for known in self._entries}
            close = [repr(names[name]) for name in difflib.get_close_matches(str(key), names, 3)]
            hint = f"Did you mean {' or '.join(close)}?" if close else "See reader.keys()."
            raise CheckpointError(f"{self._url} has no key {key!r}. {hint}")
        return self._entries.get(key) or self._by_path[key]

    def shape(self, key: Any) -> tuple[Any, ...]:
        """As `Tensor.shape`: one device's shape, with None where devices differ."""
        shapes = self._entry(key).shapes
        if len(set(map(len, shapes))) > 1:
            raise CheckpointError(
                f"{key!r} has no one shape: its parts have {shapes}. Read them with reader[key]."
            )
        return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes))

    def dtype(self, key: Any) -> DType:
        return self._entry(key).dtype

    def __getitem__(self, key: Any) -> Any:
        """An array; a list of them for a per-device tensor; a number or string as it was saved."""
        return self._entry(key).read()
